//! The floor's bare loop: one write, and one fsync, for all that has arrived.

use std::fs::File;
use std::io::{self, IoSlice, Write};
use std::sync::atomic::Ordering::Relaxed;

use super::store::Store;
use super::{FloorState, Sockets, unless_blocked};
use crate::protocol::batch::Batch;

/// Receive buffers beyond this fall out of the processor's cache.
const BUFFER_BYTES: usize = 1 << 20;

struct ProducerBuffer {
    buffer: Vec<u8>,
    filled: usize,
    /// Frames that are written and not yet acknowledged. An acknowledgement is one byte.
    unsent_acks: usize,
}

pub(super) fn serve(traffic: &FloorState, sockets: &mut Sockets, file: &File) -> io::Result<()> {
    let frame_bytes = traffic.frame.len();
    let buffer_frames = (BUFFER_BYTES / frame_bytes).clamp(1, traffic.window + 1);
    let inbox = |_| ProducerBuffer {
        buffer: vec![0; buffer_frames * frame_bytes],
        filled: 0,
        unsent_acks: 0,
    };
    let mut inboxes: Vec<_> = (0..sockets.producers).map(inbox).collect();
    let mut sent = vec![0; sockets.streams.len() - sockets.producers];
    let acks = vec![0; traffic.window];
    let append_bytes = sockets.producers * buffer_frames * frame_bytes;
    let mut store = Store::new(file, traffic.syncs, sent.len(), append_bytes);
    while !traffic.stop.load(Relaxed) {
        sockets.wait(true, &traffic.server_cpu_ns)?;
        for (index, inbox) in inboxes.iter_mut().enumerate() {
            inbox.filled += sockets.read(index, &mut inbox.buffer[inbox.filled..])?;
        }
        let whole = inboxes
            .iter()
            .map(|inbox| &inbox.buffer[..inbox.filled / frame_bytes * frame_bytes]);
        let arrived: Vec<_> = whole
            .filter(|bytes| !bytes.is_empty())
            .map(IoSlice::new)
            .collect();
        for frame in arrived.iter().flat_map(|bytes| bytes.chunks(frame_bytes)) {
            Batch::parse(frame)
                .and_then(|batch| batch.verify_checksum())
                .map_err(io::Error::other)?;
        }
        store.append(&arrived)?;
        let readers = sockets.streams[sockets.producers..].iter_mut();
        for (stream, sent) in readers.zip(&mut sent) {
            while let length @ 1.. = unless_blocked(store.send(stream, *sent, &arrived))? {
                *sent += length as u64;
            }
        }
        for (inbox, stream) in inboxes.iter_mut().zip(&mut sockets.streams) {
            let frames = inbox.filled / frame_bytes;
            if frames > 0 {
                inbox
                    .buffer
                    .copy_within(frames * frame_bytes..inbox.filled, 0);
                inbox.filled %= frame_bytes;
                inbox.unsent_acks += frames;
            }
            if inbox.unsent_acks > 0 {
                inbox.unsent_acks -= unless_blocked(stream.write(&acks[..inbox.unsent_acks]))?;
            }
        }
    }
    Ok(())
}

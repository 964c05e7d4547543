//! The floor's bare loop. It uses the cheapest buffered system calls that were measured: one
//! `pwritev` into preallocated space for all that has arrived, and `sendfile` for all but small
//! sends.

use std::fs::File;
use std::io::{self, IoSlice, Write};
use std::sync::atomic::Ordering::Relaxed;

use super::{FloorState, Sockets, unless_blocked};
use crate::protocol::batch::Batch;
use crate::runtime::{preallocate, sendfile, write_vectored_at};

/// Below this, copying from memory costs less than `sendfile`.
const SENDFILE_FROM_BYTES: u64 = 64 << 10;
const PREALLOCATE_BYTES: u64 = 64 << 20;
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
    let (mut end, mut allocated) = (0, 0);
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
        let start = end;
        for frame in arrived.iter().flat_map(|bytes| bytes.chunks(frame_bytes)) {
            Batch::parse(frame)
                .and_then(|batch| batch.verify_checksum())
                .map_err(io::Error::other)?;
            end += frame_bytes as u64;
        }
        if end > allocated {
            // Only a hint: not every file system has it.
            let _ = preallocate(file, allocated, end - allocated + PREALLOCATE_BYTES);
            allocated = end + PREALLOCATE_BYTES;
        }
        write_all(file, &mut arrived.clone(), start)?;
        if traffic.syncs && end > start {
            file.sync_data()?;
        }
        for (stream, sent) in sockets.streams[sockets.producers..]
            .iter_mut()
            .zip(&mut sent)
        {
            let pending = end - *sent;
            *sent += match pending {
                0 => 0,
                ..SENDFILE_FROM_BYTES if *sent == start => {
                    unless_blocked(stream.write_vectored(&arrived))?
                }
                _ => unless_blocked(sendfile(stream, file, *sent, pending as usize))?,
            } as u64;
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

fn write_all(file: &File, mut slices: &mut [IoSlice<'_>], mut position: u64) -> io::Result<()> {
    while !slices.is_empty() {
        let written = write_vectored_at(file, slices, position)?;
        if written == 0 {
            return Err(io::ErrorKind::WriteZero.into());
        }
        position += written as u64;
        IoSlice::advance_slices(&mut slices, written);
    }
    Ok(())
}

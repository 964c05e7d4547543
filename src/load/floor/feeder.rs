//! The floor's load: producers that repeat one batch, and readers that discard what they get.

use std::io::{self, Write};
use std::sync::atomic::Ordering::Relaxed;

use super::{FloorState, Sockets, unless_blocked};

pub(super) fn feed(traffic: &FloorState, sockets: &mut Sockets) -> io::Result<()> {
    let frame_bytes = traffic.frame.len();
    // Small requests go out together, as they would from a client that pipelines.
    let frames = traffic
        .frame
        .repeat(((256 << 10) / frame_bytes).clamp(traffic.frames_per_request, traffic.window));
    let readers = (sockets.streams.len() - sockets.producers) as u64;
    // By producer: the bytes that it has sent, and the frames acknowledged.
    let mut progress = vec![(0, 0); sockets.producers];
    let mut scratch = vec![0; 256 << 10];
    let (mut acked, mut read_bytes, mut wrote) = (0, 0, true);
    while !traffic.stop.load(Relaxed) {
        sockets.wait(!wrote, &traffic.feeder_cpu_ns)?;
        wrote = false;
        for index in sockets.producers..sockets.streams.len() {
            while sockets.readable[index] {
                read_bytes += sockets.read(index, &mut scratch)? as u64;
            }
        }
        let read_frames = (read_bytes / frame_bytes as u64).checked_div(readers);
        let readers_keep_up = read_frames.is_none_or(|read| acked <= read + traffic.max_lag_frames);
        for (index, (sent_bytes, acked_frames)) in progress.iter_mut().enumerate() {
            let acks = sockets.read(index, &mut scratch)?;
            *acked_frames += acks;
            acked += acks as u64;
            let room = (*acked_frames + traffic.window) * frame_bytes - *sent_bytes;
            if room > 0 && readers_keep_up {
                let rest = &frames[*sent_bytes % frame_bytes..];
                let written =
                    unless_blocked(sockets.streams[index].write(&rest[..room.min(rest.len())]))?;
                *sent_bytes += written;
                wrote |= written > 0 && written < room;
            }
        }
        traffic.acked_frames.store(acked, Relaxed);
        traffic.read_bytes.store(read_bytes, Relaxed);
    }
    Ok(())
}

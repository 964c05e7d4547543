//! The send and receive buffers of one socket. Batches are sent from the buffers that they were
//! built in, and large responses stay in the buffers that received them, so neither is copied.

use std::collections::VecDeque;
use std::io::{self, IoSlice, Read, Write};

use bytes::{Bytes, BytesMut};

/// Below this, copying costs less than one more element of a vectored write.
const MIN_SHARED_BYTES: usize = 512;
const SLICES_PER_WRITE: usize = 64;
const STAGING_BYTES: usize = 16 << 10;
const MAX_READ_BYTES: usize = 256 << 10;
const SPARE_BUFFERS: usize = 4;
/// Larger than any response to a valid configuration, and smaller than the first four bytes of an
/// HTTP or SSH banner read as a length.
const LARGEST_FRAME_BYTES: usize = 1 << 30;

/// Requests that wait to be written.
#[derive(Default)]
pub(super) struct SendBuffer {
    /// All bytes except the shared parts.
    pub framing: Vec<u8>,
    framing_written: usize,
    /// Each part goes out before the byte of `framing` at its position.
    shared_parts: VecDeque<(usize, Bytes)>,
    /// How much of the first shared part is written.
    part_written: usize,
    shared_bytes: u64,
    /// Bytes of framing that were written and dropped.
    dropped_bytes: u64,
    /// Bytes written since the connection was made.
    pub written_bytes: u64,
}

impl SendBuffer {
    /// Queues `part`, by reference unless it is tiny.
    pub fn push_shared(&mut self, part: &Bytes) {
        if part.len() < MIN_SHARED_BYTES {
            self.framing.extend_from_slice(part);
        } else {
            self.shared_bytes += part.len() as u64;
            self.shared_parts
                .push_back((self.framing.len(), part.clone()));
        }
    }

    /// Bytes queued since the connection was made.
    pub fn queued_bytes(&self) -> u64 {
        self.dropped_bytes + self.framing.len() as u64 + self.shared_bytes
    }

    pub fn is_empty(&self) -> bool {
        self.written_bytes == self.queued_bytes()
    }

    /// Writes until nothing is left, or the socket fails or would block.
    pub fn write_to(&mut self, socket: &mut impl Write) -> io::Result<()> {
        while !self.is_empty() {
            match self.write_once(socket) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(written) => self.advance(written),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => {
                    self.drop_written();
                    return Err(error);
                }
            }
        }
        self.drop_written();
        Ok(())
    }

    fn write_once(&self, socket: &mut impl Write) -> io::Result<usize> {
        let (mut from, mut skip) = (self.framing_written, self.part_written);
        if self.shared_parts.is_empty() {
            return socket.write(&self.framing[from..]);
        }
        let mut slices = [IoSlice::new(&[]); SLICES_PER_WRITE + 1];
        let mut count = 0;
        for (position, part) in self.shared_parts.iter().take(SLICES_PER_WRITE / 2) {
            slices[count] = IoSlice::new(&self.framing[from..*position]);
            slices[count + 1] = IoSlice::new(&part[skip..]);
            (from, skip, count) = (*position, 0, count + 2);
        }
        let until = self
            .shared_parts
            .get(count / 2)
            .map_or(self.framing.len(), |next| next.0);
        slices[count] = IoSlice::new(&self.framing[from..until]);
        socket.write_vectored(&slices[..=count])
    }

    fn advance(&mut self, mut written: usize) {
        self.written_bytes += written as u64;
        while let Some((position, part)) = self.shared_parts.front() {
            let framing = written.min(position - self.framing_written);
            let of_part = (written - framing).min(part.len() - self.part_written);
            self.framing_written += framing;
            self.part_written += of_part;
            written -= framing + of_part;
            if self.part_written < part.len() {
                return;
            }
            self.part_written = 0;
            self.shared_parts.pop_front();
        }
        self.framing_written += written;
    }

    /// The buffer of a busy connection may never run empty, so written bytes are dropped after
    /// every write.
    fn drop_written(&mut self) {
        let written = std::mem::take(&mut self.framing_written);
        self.framing.drain(..written);
        self.dropped_bytes += written as u64;
        for (position, _) in &mut self.shared_parts {
            *position -= written;
        }
    }
}

/// Splits the bytes from a socket into frames.
#[derive(Default)]
pub(super) struct ReceiveBuffer {
    staging: Vec<u8>,
    staged: usize,
    /// Small frames are split off this buffer, which reuses their memory once they are dropped.
    small: BytesMut,
    large: Option<LargeFrame>,
    /// The buffers of earlier large frames, each free again once no view of it is left.
    spare: VecDeque<Bytes>,
}

struct LargeFrame {
    buffer: BytesMut,
    filled: usize,
    size: usize,
}

impl ReceiveBuffer {
    /// Reads once and passes on each whole frame, without its length. Returns whether the read
    /// filled all the room that it had, so that the socket may hold more.
    pub fn read_from(
        &mut self,
        socket: &mut impl Read,
        frames: &mut Vec<Bytes>,
    ) -> io::Result<bool> {
        self.staging.resize(STAGING_BYTES, 0);
        let (room, filled) = match &mut self.large {
            Some(frame) => (
                &mut frame.buffer[frame.filled..frame.size.min(frame.filled + MAX_READ_BYTES)],
                &mut frame.filled,
            ),
            None => (&mut self.staging[self.staged..], &mut self.staged),
        };
        let read = socket.read(room)?;
        if read == 0 {
            return Err(io::Error::new(
                io::ErrorKind::UnexpectedEof,
                "the broker closed the connection",
            ));
        }
        *filled += read;
        let maybe_more = read == room.len();
        if let Some(frame) = self.large.take_if(|frame| frame.filled == frame.size) {
            let whole = frame.buffer.freeze();
            frames.push(whole.slice(..frame.size));
            if self.spare.len() == SPARE_BUFFERS {
                self.spare.pop_front();
            }
            self.spare.push_back(whole);
        }
        self.cut(frames)?;
        Ok(maybe_more)
    }

    fn cut(&mut self, frames: &mut Vec<Bytes>) -> io::Result<()> {
        let mut start = 0;
        while let Some((length, rest)) = self.staging[start..self.staged].split_first_chunk() {
            let size = u32::from_be_bytes(*length) as usize;
            if !(4..=LARGEST_FRAME_BYTES).contains(&size) {
                return Err(io::ErrorKind::InvalidData.into());
            }
            if let Some(frame) = rest.get(..size) {
                self.small.extend_from_slice(frame);
                frames.push(self.small.split().freeze());
                start += 4 + size;
            } else if 4 + size > STAGING_BYTES {
                let mut buffer = buffer_of(size, &mut self.spare);
                buffer[..rest.len()].copy_from_slice(rest);
                self.large = Some(LargeFrame {
                    buffer,
                    filled: rest.len(),
                    size,
                });
                start = self.staged;
            } else {
                break;
            }
        }
        self.staging.copy_within(start..self.staged, 0);
        self.staged -= start;
        Ok(())
    }
}

/// An initialised buffer of at least `size` bytes. The latest is preferred, as it may be in cache.
fn buffer_of(size: usize, spare: &mut VecDeque<Bytes>) -> BytesMut {
    spare
        .iter()
        .rposition(|buffer| buffer.len() >= size && buffer.is_unique())
        .and_then(|index| spare.remove(index)?.try_into_mut().ok())
        .unwrap_or_else(|| BytesMut::zeroed(size.next_power_of_two()))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Moves a random few bytes at a time, and often would block.
    struct Trickle {
        bytes: VecDeque<u8>,
        random: fastrand::Rng,
    }

    impl Write for Trickle {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.write_vectored(&[IoSlice::new(bytes)])
        }

        fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
            if self.random.bool() {
                return Err(io::ErrorKind::WouldBlock.into());
            }
            let before = self.bytes.len();
            let bytes = slices.iter().flat_map(|slice| slice.iter());
            self.bytes.extend(bytes.take(1 << self.random.u32(0..17)));
            Ok(self.bytes.len() - before)
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    impl Read for Trickle {
        fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
            let limit = room.len().min(1 << self.random.u32(0..16));
            self.bytes.read(&mut room[..limit])
        }
    }

    #[test]
    fn frames_survive_short_writes_and_short_reads() {
        for seed in 0..10 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut socket = Trickle {
                bytes: VecDeque::new(),
                random: random.fork(),
            };
            let (mut send_buffer, mut sent) = (SendBuffer::default(), Vec::new());
            for _ in 0..100 {
                let size =
                    [4, 100, 600, 700, STAGING_BYTES - 4, STAGING_BYTES - 3][random.usize(..6)];
                let frame: Bytes = (0..size).map(|_| random.u8(..)).collect();
                send_buffer.framing.extend((size as u32).to_be_bytes());
                send_buffer.push_shared(&frame);
                sent.push(frame);
                if random.u64(..=seed * 8) == 0 {
                    let _ = send_buffer.write_to(&mut socket);
                }
            }
            while send_buffer.write_to(&mut socket).is_err() {}
            assert_eq!(send_buffer.written_bytes, socket.bytes.len() as u64);

            let (mut receive_buffer, mut received) = (ReceiveBuffer::default(), Vec::new());
            while !socket.bytes.is_empty() {
                receive_buffer
                    .read_from(&mut socket, &mut received)
                    .unwrap();
            }
            assert!(received == sent, "seed {seed}");
        }
    }

    #[test]
    fn a_large_buffer_is_reused_only_when_its_frame_is_dropped() {
        let mut receive_buffer = ReceiveBuffer::default();
        let mut receive = || {
            let bytes = [&100_000_u32.to_be_bytes()[..], &[7; 100_000]].concat();
            let (mut socket, mut frames) = (&bytes[..], Vec::new());
            while frames.is_empty() {
                receive_buffer.read_from(&mut socket, &mut frames).unwrap();
            }
            frames.remove(0)
        };
        let (first, second) = (receive(), receive());
        let address = first.as_ptr();
        assert_ne!(second.as_ptr(), address);
        drop(first);
        assert_eq!(receive().as_ptr(), address);
    }
}

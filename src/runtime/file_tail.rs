//! The last bytes of a file that grows by appends, while they are still in memory.
//!
//! The tail belongs to an open file, so every clone of that handle reads it, on any shard, as part of
//! the file. A handle that was opened separately does not see it.

use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};

use bytes::{Buf, Bytes, BytesMut};

#[derive(Debug, Default)]
pub struct FileTail(Mutex<Unwritten>);

#[derive(Debug, Default)]
struct Unwritten {
    /// Everything before this position is in the file.
    position: u64,
    bytes: BytesMut,
}

impl FileTail {
    fn lock(&self) -> MutexGuard<'_, Unwritten> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `position` is the end of the tail, or of the file if the tail is empty.
    pub fn append(&self, position: u64, parts: &[Bytes]) {
        let tail = &mut *self.lock();
        if tail.bytes.is_empty() {
            tail.position = position;
        }
        let end = tail.position + tail.bytes.len() as u64;
        assert_eq!(position, end, "a file's tail is not contiguous");
        (parts.iter()).for_each(|part| tail.bytes.extend_from_slice(part));
    }

    /// The tail's position and a copy of it, to write to the file. It stays readable meanwhile.
    pub fn unwritten(&self) -> (u64, Bytes) {
        let tail = self.lock();
        (tail.position, Bytes::copy_from_slice(&tail.bytes))
    }

    /// Frees the first bytes of the tail, which are now in the file.
    pub fn note_written(&self, size_bytes: usize) {
        let tail = &mut *self.lock();
        tail.position += size_bytes as u64;
        tail.bytes.advance(size_bytes);
        if tail.bytes.is_empty() {
            tail.bytes = BytesMut::new();
        }
    }

    /// How many of the `length` bytes at `position` come before the tail. For bytes that exist, the
    /// answer only grows.
    pub fn bytes_in_file(&self, position: u64, length: usize) -> usize {
        self.lock().bytes_in_file(position, length)
    }

    /// Appends a range to `buffer`, using `read_file` for what is not in the tail. Returns the bytes
    /// read, fewer only where the file ends.
    pub async fn read(
        &self,
        buffer: &mut BytesMut,
        position: u64,
        length: usize,
        read_file: impl AsyncFn(&mut BytesMut, u64, usize) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let mut done = 0;
        // The tail may be written to the file during a read, so it is consulted again after each.
        while done < length {
            let (position, wanted) = (position + done as u64, length - done);
            let in_file = {
                let tail = self.lock();
                match tail.bytes_in_file(position, wanted) {
                    0 => return Ok(done + tail.copy_to(buffer, position, wanted)),
                    in_file => in_file,
                }
            };
            let read = read_file(buffer, position, in_file).await?;
            done += read;
            if read < in_file {
                break;
            }
        }
        Ok(done)
    }
}

impl Unwritten {
    fn bytes_in_file(&self, position: u64, length: usize) -> usize {
        match self.bytes.is_empty() {
            true => length,
            false => self.position.saturating_sub(position).min(length as u64) as usize,
        }
    }

    fn copy_to(&self, buffer: &mut BytesMut, position: u64, length: usize) -> usize {
        let rest = self.bytes.get((position - self.position) as usize..);
        let found = rest.map_or(&[][..], |rest| &rest[..length.min(rest.len())]);
        buffer.extend_from_slice(found);
        found.len()
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use futures_lite::future::block_on;

    use super::*;

    /// With `is_written_meanwhile`, the tail goes to the file in the middle of the read.
    fn read(position: u64, length: usize, is_written_meanwhile: bool) -> BytesMut {
        let (file, tail) = (RefCell::new(b"abcd".to_vec()), FileTail::default());
        tail.append(4, &["ef".into(), "gh".into()]);
        let read_file = async |buffer: &mut BytesMut, position, length| {
            let mut file = file.borrow_mut();
            if is_written_meanwhile {
                let (_, bytes) = tail.unwritten();
                file.extend_from_slice(&bytes);
                tail.note_written(bytes.len());
            }
            let before = buffer.len();
            buffer.extend(file.iter().skip(position as usize).take(length));
            Ok(buffer.len() - before)
        };
        let mut buffer = BytesMut::new();
        let read = block_on(tail.read(&mut buffer, position, length, read_file));
        assert_eq!(read.unwrap(), buffer.len());
        buffer
    }

    #[test]
    fn every_range_reads_as_if_the_tail_were_in_the_file() {
        for (position, length) in (0..10).flat_map(|at| (0..10).map(move |length| (at, length))) {
            let expected = BytesMut::from_iter(b"abcdefgh".iter().skip(position).take(length));
            assert_eq!(read(position as u64, length, false), expected);
            assert_eq!(read(position as u64, length, true), expected);
        }
    }

    #[test]
    fn bytes_that_arrive_during_a_write_stay_in_the_tail() {
        let tail = FileTail::default();
        tail.append(7, &["ab".into()]);
        let (_, bytes) = tail.unwritten();
        tail.append(9, &["c".into()]);
        tail.note_written(bytes.len());
        assert_eq!(tail.unwritten(), (9, "c".into()));
    }
}

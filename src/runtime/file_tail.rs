//! The last bytes of a file that grows by appends, held in memory: those that are still to be written,
//! and those that were written past the page cache and may soon be read.
//!
//! The tail belongs to an open file, so every clone of that handle reads it, on any shard, as part of
//! the file. A handle that was opened separately does not see it.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use bytes::{Buf, Bytes, BytesMut};

use super::aligned_buffer;

/// A tail grows by chunks that double in size, up to this. A chunk is freed only as a whole.
const MAX_CHUNK_BYTES: usize = 128 << 10;

/// Where a read gets the bytes that both the tail and the file have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadSource {
    Cache,
    /// For a check of what is stored.
    File,
}

#[derive(Debug, Default)]
pub struct FileTail(Mutex<Contents>);

#[derive(Debug, Default)]
struct Contents {
    /// Contiguous pieces with their positions. They end at block boundaries, and `open` follows them.
    sealed: VecDeque<(u64, Bytes)>,
    open: BytesMut,
    /// The positions of all bytes held.
    held: Range<u64>,
    /// Everything before this position is in the file.
    written: u64,
    block_bytes: u64,
}

impl FileTail {
    fn lock(&self) -> MutexGuard<'_, Contents> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `position` is the end of the tail, or of the file if the tail is empty. The first append to an
    /// empty tail sets `block_bytes`. Above 1, each block's memory is aligned for direct I/O.
    pub fn append(&self, position: u64, parts: &[Bytes], block_bytes: usize) {
        let tail = &mut *self.lock();
        if tail.held.is_empty() {
            (tail.held, tail.written) = (position..position, position);
            tail.block_bytes = block_bytes as u64;
        }
        assert_eq!(position, tail.held.end, "a file's tail is not contiguous");
        let end = position + parts.iter().map(|part| part.len() as u64).sum::<u64>();
        for mut part in parts.iter().map(|part| &part[..]) {
            while !part.is_empty() {
                if tail.room_bytes() == 0 {
                    tail.start_chunk(end);
                }
                let taken = part.len().min(tail.room_bytes());
                tail.open.extend_from_slice(&part[..taken]);
                tail.held.end += taken as u64;
                part.advance(taken);
            }
        }
    }

    /// The positions of the bytes that the file lacks.
    pub fn unwritten(&self) -> Range<u64> {
        let tail = self.lock();
        tail.written..tail.held.end
    }

    /// The whole blocks that have unwritten bytes. The first may begin with written ones.
    pub fn unwritten_blocks(&self) -> Range<u64> {
        let tail = self.lock();
        let first_whole = tail.held.start.next_multiple_of(tail.block_bytes.max(1));
        tail.block_start(tail.written).max(first_whole)..tail.block_start(tail.held.end)
    }

    /// The bytes of a range, or none if it begins before the tail. At most the last block is copied.
    pub fn slices(&self, range: Range<u64>) -> Vec<Bytes> {
        let tail = &mut *self.lock();
        if !tail.held.contains(&range.start) || range.is_empty() {
            return Vec::new();
        }
        tail.seal();
        let pieces = tail.sealed_from(range.start);
        let pieces = pieces.take_while(|(position, _)| *position < range.end);
        let mut slices = Vec::from_iter(pieces.map(|(at, it)| it.slice(overlap(*at, it, &range))));
        let last = &tail.open[overlap(tail.open_position(), &tail.open, &range)];
        slices.extend((!last.is_empty()).then(|| Bytes::copy_from_slice(last)));
        slices
    }

    /// The file now has everything before `position`. Those bytes stay until they are evicted.
    pub fn note_written(&self, position: u64) {
        self.lock().written = position;
    }

    /// Frees what lies before `position` and is in the file.
    pub fn evict_below(&self, position: u64) {
        let tail = &mut *self.lock();
        let position = position.min(tail.written);
        if position >= tail.held.end {
            return *tail = Contents::default();
        }
        tail.seal();
        while let Some((at, piece)) =
            (tail.sealed).pop_front_if(|(at, piece)| *at + piece.len() as u64 <= position)
        {
            tail.held.start = at + piece.len() as u64;
        }
    }

    pub fn is_empty(&self) -> bool {
        self.lock().held.is_empty()
    }

    /// How many of the `length` bytes at `position` come before the tail. For bytes that exist, the
    /// answer only grows.
    pub fn bytes_before(&self, position: u64, length: usize) -> usize {
        self.lock().bytes_before(position, length)
    }

    /// Appends a range to `buffer`, using `read_file` for what is not in the tail. Returns the bytes
    /// read, fewer only where the file ends.
    pub async fn read(
        &self,
        buffer: &mut BytesMut,
        position: u64,
        length: usize,
        source: ReadSource,
        read_file: impl AsyncFn(&mut BytesMut, u64, usize) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let mut done = 0;
        // The tail may be evicted during a read, so it is consulted again after each.
        while done < length {
            let (position, wanted) = (position + done as u64, length - done);
            let in_file = {
                let tail = self.lock();
                let written = match source {
                    ReadSource::Cache => 0,
                    ReadSource::File => tail.written.saturating_sub(position).min(wanted as u64),
                };
                match tail.bytes_before(position, wanted).max(written as usize) {
                    0 => return Ok(done + tail.copy_to(buffer, position..position + wanted as u64)),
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

/// The indexes of the bytes of `piece`, which is at `position`, that lie in `range`.
fn overlap(position: u64, piece: &[u8], range: &Range<u64>) -> Range<usize> {
    let index = |at: u64| at.saturating_sub(position).min(piece.len() as u64) as usize;
    index(range.start)..index(range.end)
}

impl Contents {
    fn block_start(&self, position: u64) -> u64 {
        match self.block_bytes {
            ..=1 => position,
            block_bytes => position - position % block_bytes,
        }
    }

    fn open_position(&self) -> u64 {
        self.held.end - self.open.len() as u64
    }

    /// How much the open chunk still takes, so that it ends at a block boundary.
    fn room_bytes(&self) -> usize {
        let limit = self.block_start(self.open_position() + self.open.capacity() as u64);
        limit.saturating_sub(self.held.end) as usize
    }

    /// Makes the open chunk's whole blocks shareable.
    fn seal(&mut self) {
        let position = self.open_position();
        if let length @ 1.. = self.block_start(self.held.end).saturating_sub(position) {
            let piece = self.open.split_to(length as usize).freeze();
            self.sealed.push_back((position, piece));
        }
    }

    /// `end` is where the tail is about to end.
    fn start_chunk(&mut self, end: u64) {
        self.seal();
        let wanted = ((end - self.held.start) as usize).min(MAX_CHUNK_BYTES);
        self.open = match self.block_bytes as usize {
            1 => BytesMut::with_capacity(wanted),
            block_bytes => {
                // With the block that alignment may take, the allocation is a power of two.
                let capacity = wanted.max(4 * block_bytes).next_power_of_two() - block_bytes;
                let (mut chunk, skipped) =
                    (aligned_buffer(capacity), self.held.end % block_bytes as u64);
                chunk.resize(skipped as usize, 0);
                chunk.advance(skipped as usize);
                chunk
            }
        };
    }

    fn sealed_from(&self, position: u64) -> impl Iterator<Item = &(u64, Bytes)> {
        let is_before = |(at, piece): &(u64, Bytes)| at + piece.len() as u64 <= position;
        self.sealed.range(self.sealed.partition_point(is_before)..)
    }

    fn bytes_before(&self, position: u64, length: usize) -> usize {
        match self.held.is_empty() {
            true => length,
            false => self.held.start.saturating_sub(position).min(length as u64) as usize,
        }
    }

    fn copy_to(&self, buffer: &mut BytesMut, range: Range<u64>) -> usize {
        let before = buffer.len();
        let sealed = self.sealed_from(range.start).map(|(at, it)| (*at, &it[..]));
        let pieces = sealed.chain([(self.open_position(), &self.open[..])]);
        for (position, piece) in pieces.take_while(|(position, _)| *position < range.end) {
            buffer.extend_from_slice(&piece[overlap(position, piece, &range)]);
        }
        buffer.len() - before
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
        tail.append(4, &["ef".into()], 1);
        tail.append(6, &["g".into(), "h".into()], 1);
        let read_file = async |buffer: &mut BytesMut, position, length| {
            let mut file = file.borrow_mut();
            if is_written_meanwhile {
                file.extend(tail.slices(tail.unwritten()).concat());
                tail.note_written(8);
                tail.evict_below(8);
            }
            let before = buffer.len();
            buffer.extend(file.iter().skip(position as usize).take(length));
            Ok(buffer.len() - before)
        };
        let mut buffer = BytesMut::new();
        let read = block_on(tail.read(&mut buffer, position, length, ReadSource::Cache, read_file));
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
        tail.append(7, &["ab".into()], 1);
        let writing = tail.unwritten();
        tail.append(9, &["c".into()], 1);
        tail.note_written(writing.end);
        tail.evict_below(u64::MAX);
        assert_eq!(tail.unwritten(), 9..10);
        assert_eq!(tail.slices(9..10), ["c"]);
    }

    #[test]
    fn blocks_stay_aligned_and_intact_through_appends_writes_and_evictions() {
        let (mut rng, tail) = (fastrand::Rng::with_seed(1), FileTail::default());
        let mut file = vec![0; 1234];
        for _ in 0..300 {
            let most_bytes = 1 << rng.u32(1..19);
            let mut part = vec![0; rng.usize(1..most_bytes)];
            rng.fill(&mut part);
            tail.append(file.len() as u64, &[part.clone().into()], 4096);
            file.extend(part);
            let (unwritten, blocks) = (tail.unwritten(), tail.unwritten_blocks());
            assert_eq!(unwritten.end, file.len() as u64);
            for range in [&unwritten, &blocks]
                .into_iter()
                .filter(|it| !it.is_empty())
            {
                let expected = &file[range.start as usize..range.end as usize];
                assert!(tail.slices(range.clone()).concat() == expected);
            }
            for slice in tail.slices(blocks.clone()) {
                assert_eq!((slice.as_ptr().addr() % 4096, slice.len() % 4096), (0, 0));
            }
            assert!(blocks.start < unwritten.start + 4096 && unwritten.end < blocks.end + 4096);
            let ends = [
                unwritten.start,
                blocks.end.max(unwritten.start),
                unwritten.end,
            ];
            tail.note_written(ends[rng.usize(..3)]);
            tail.evict_below(unwritten.end.saturating_sub(rng.u64(..3) * 50_000));
        }
    }
}

//! The floor's file, written in the cheapest way that was measured for its promise and its readers.

use std::fs::File;
use std::io::{self, IoSlice, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use bytes::BytesMut;
use mio::net::TcpStream;

use crate::runtime::{
    Disk, RingDisk, aligned_buffer, preallocate, reopen_direct, sendfile, write_vectored_at,
};

/// Below this, copying from memory costs less than `sendfile`.
const SENDFILE_FROM_BYTES: u64 = 64 << 10;
const PREALLOCATE_BYTES: u64 = 64 << 20;
const BLOCK_BYTES: u64 = RingDisk::BLOCK_BYTES as u64;
/// With more readers, their copies from memory cost more than the page cache.
const MAX_DIRECT_READERS: usize = 3;

pub(super) struct Store<'a> {
    file: &'a File,
    syncs: bool,
    /// With direct I/O: that handle, and the last bytes of the file as a ring.
    direct: Option<(File, BytesMut)>,
    end: u64,
    allocated: u64,
    last_append: u64,
}

impl<'a> Store<'a> {
    /// No append is larger than `append_bytes`.
    pub fn new(file: &'a File, syncs: bool, readers: usize, append_bytes: usize) -> Self {
        let ring = |file| {
            let ring_bytes = (4 * append_bytes).next_multiple_of(1 << 20);
            let mut ring = aligned_buffer(ring_bytes);
            ring.resize(ring_bytes, 0);
            (file, ring)
        };
        let is_direct = syncs && readers <= MAX_DIRECT_READERS;
        Self {
            file,
            syncs,
            direct: is_direct.then(|| reopen_direct(file)).flatten().map(ring),
            end: 0,
            allocated: 0,
            last_append: 0,
        }
    }

    /// Makes the bytes durable, if the floor syncs.
    pub fn append(&mut self, parts: &[IoSlice<'_>]) -> io::Result<()> {
        let start = self.end;
        self.end += parts.iter().map(|part| part.len() as u64).sum::<u64>();
        self.last_append = start;
        if self.end == start {
            return Ok(());
        }
        if self.end > self.allocated {
            // Only a hint: not every file system has it.
            let length = self.end - self.allocated + PREALLOCATE_BYTES;
            let _ = preallocate(self.file, self.allocated, length);
            self.allocated += length;
        }
        match &mut self.direct {
            Some((file, ring)) => {
                let (mut position, ring_bytes) = (start, ring.len());
                for mut part in parts.iter().map(|part| &part[..]) {
                    while !part.is_empty() {
                        let run = run_of(position..position + part.len() as u64, ring_bytes);
                        let (copied, rest) = part.split_at(run.len());
                        ring[run].copy_from_slice(copied);
                        (position, part) = (position + copied.len() as u64, rest);
                    }
                }
                let mut blocks =
                    start - start % BLOCK_BYTES..self.end.next_multiple_of(BLOCK_BYTES);
                while !blocks.is_empty() {
                    let run = &ring[run_of(blocks.clone(), ring_bytes)];
                    file.write_all_at(run, blocks.start)?;
                    blocks.start += run.len() as u64;
                }
            }
            None => write_all(self.file, &mut parts.to_vec(), start)?,
        }
        match self.syncs {
            true => self.file.sync_data(),
            false => Ok(()),
        }
    }

    /// Sends some of what follows `position`. `parts` are those of the last append.
    pub fn send(
        &self,
        to: &mut TcpStream,
        position: u64,
        parts: &[IoSlice<'_>],
    ) -> io::Result<usize> {
        match (self.end - position, &self.direct) {
            (0, _) => Ok(0),
            (pending, Some((_, ring))) if pending <= ring.len() as u64 => {
                to.write(&ring[run_of(position..self.end, ring.len())])
            }
            (..SENDFILE_FROM_BYTES, _) if position == self.last_append => to.write_vectored(parts),
            (pending, _) => sendfile(to, self.file, position, pending as usize),
        }
    }
}

/// Where the start of a range of the file is in the ring, up to the ring's end.
fn run_of(range: Range<u64>, ring_bytes: usize) -> Range<usize> {
    let start = (range.start % ring_bytes as u64) as usize;
    start..ring_bytes.min(start + (range.end - range.start) as usize)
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

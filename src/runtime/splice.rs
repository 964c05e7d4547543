//! Zero-copy sends from a file to a socket: file to pipe to socket, by `splice` on the ring. What is
//! in the file's tail is sent from there.
//!
//! A shard has a bounded pool of pipes. At most half of them may wait on a full socket. Past that, a
//! sender closes its pipe and later splices the unsent bytes again, so slow readers cannot starve
//! the others.

use std::cell::{Cell, RefCell};
use std::io::{self, IoSlice, PipeReader, PipeWriter};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::rc::Rc;

use io_uring::opcode::Splice;
use io_uring::types::Fd;
use socket2::SockRef;

use super::socket::{send_flags, would_block};
use super::{
    DiskFile, IoMode, MAX_VECTORS, Permit, Semaphore, SharedFile, Socket, count, io_mode, ring,
    sendfile,
};

const PIPES_PER_SHARD: usize = 16;
/// The default of `fs.pipe-max-size`, the most that an unprivileged process may ask for.
const PIPE_BYTES: libc::c_int = 1 << 20;
const PAGE_BYTES: u64 = 4096;
/// Below this, the switch to a kernel worker is a large part of the cost. A range that is in the page
/// cache then goes by `sendfile`.
const RING_MIN_BYTES: u64 = 256 * 1024;
/// The most that one system call copies from a file's tail.
const TAIL_SEND_BYTES: u64 = 2 << 20;
/// The offset that `Splice` wants for a pipe or a socket.
const NO_OFFSET: i64 = -1;

struct Pipe {
    reader: PipeReader,
    writer: PipeWriter,
    capacity_bytes: u64,
}

thread_local! {
    static EMPTY_PIPES: RefCell<Vec<Rc<Pipe>>> = const { RefCell::new(Vec::new()) };
    static PIPE_PERMITS: Semaphore = Semaphore::new(PIPES_PER_SHARD);
    static WAITING_PIPES: Cell<usize> = const { Cell::new(0) };
}

pub(super) fn close_pipes() {
    EMPTY_PIPES.take();
}

async fn take_pipe() -> io::Result<(Rc<Pipe>, Permit)> {
    let permit = PIPE_PERMITS.with(Semaphore::clone).acquire(1).await;
    if let Some(pipe) = EMPTY_PIPES.with_borrow_mut(Vec::pop) {
        return Ok((pipe, permit));
    }
    let (reader, writer) = io::pipe()?;
    // SAFETY: neither call takes a pointer. If the first is refused, the pipe keeps its size.
    let capacity = unsafe {
        libc::fcntl(writer.as_raw_fd(), libc::F_SETPIPE_SZ, PIPE_BYTES);
        libc::fcntl(writer.as_raw_fd(), libc::F_GETPIPE_SZ)
    };
    let pipe = Pipe {
        reader,
        writer,
        capacity_bytes: u64::try_from(capacity).map_err(|_| io::Error::last_os_error())?,
    };
    Ok((Rc::new(pipe), permit))
}

/// Counts a pipe as waiting on a full socket until it is dropped.
struct WaitingPipe;

impl WaitingPipe {
    fn begin() -> Option<Self> {
        (WAITING_PIPES.get() < PIPES_PER_SHARD / 2).then(|| {
            WAITING_PIPES.set(WAITING_PIPES.get() + 1);
            Self
        })
    }
}

impl Drop for WaitingPipe {
    fn drop(&mut self) {
        WAITING_PIPES.set(WAITING_PIPES.get() - 1);
    }
}

fn truncated_file_error() -> io::Error {
    io::Error::other("the file ends inside the range being sent")
}

impl Socket {
    /// Sends the whole range. With `more`, its last packet may wait for what follows. After an error
    /// the stream is broken and must be closed.
    pub async fn send_file(
        &self,
        file: &SharedFile,
        range: Range<u64>,
        more: bool,
    ) -> io::Result<()> {
        let (mut position, end) = (range.start, range.end);
        let is_small = end - position < RING_MIN_BYTES;
        while position < end {
            let on_ring = || match io_mode() {
                IoMode::Uring => true,
                IoMode::Syscall => false,
                IoMode::Auto => !(is_small && file.is_likely_cached(position)),
            };
            let in_file = file
                .tail()
                .bytes_before(position, (end - position) as usize) as u64;
            let (sent, socket_is_full) = match position + in_file {
                _ if in_file == 0 => self.send_some_of_tail(file, position..end, more)?,
                stop if on_ring() => {
                    (self.splice_some(file, position..stop, more || stop < end)).await?
                }
                _ => self.sendfile_some(file, position, in_file)?,
            };
            position += sent;
            if socket_is_full {
                self.writable().await?;
            }
            super::yield_if_needed().await;
        }
        Ok(())
    }

    /// The kernel copies the bytes, so a slow reader holds none of the tail's memory.
    fn send_some_of_tail(
        &self,
        file: &SharedFile,
        range: Range<u64>,
        more: bool,
    ) -> io::Result<(u64, bool)> {
        let end = range.end.min(range.start + TAIL_SEND_BYTES);
        let slices = file.tail().slices(range.start..end);
        if slices.is_empty() {
            // Another shard may just have evicted them.
            let is_in_file = file.tail().bytes_before(range.start, 1) > 0;
            return is_in_file
                .then_some((0, false))
                .ok_or_else(truncated_file_error);
        }
        let vectors = Vec::from_iter(
            slices
                .iter()
                .take(MAX_VECTORS)
                .map(|slice| IoSlice::new(slice)),
        );
        let flags = send_flags(more || end < range.end);
        match SockRef::from(&*self.stream).send_vectored_with_flags(&vectors, flags) {
            Ok(sent) => {
                count(|counters| counters.tail_send_bytes += sent as u64);
                self.traffic.sent_bytes.update(|sum| sum + sent as u64);
                Ok((sent as u64, false))
            }
            Err(error) if would_block(&error) => Ok((0, true)),
            Err(error) => Err(error),
        }
    }

    fn sendfile_some(
        &self,
        file: &SharedFile,
        position: u64,
        length: u64,
    ) -> io::Result<(u64, bool)> {
        match sendfile(&*self.stream, file.std(), position, length as usize) {
            Ok(0) => Err(truncated_file_error()),
            Ok(sent) => {
                count(|counters| counters.sendfile_bytes += sent as u64);
                self.traffic.sent_bytes.update(|sum| sum + sent as u64);
                Ok((sent as u64, false))
            }
            Err(error) if would_block(&error) => Ok((0, true)),
            Err(error) => Err(error),
        }
    }

    /// Fills a pipe once and drains it. Returns the bytes sent, and whether it gave up on a full socket.
    async fn splice_some(
        &self,
        file: &SharedFile,
        Range {
            start: position,
            end,
        }: Range<u64>,
        more: bool,
    ) -> io::Result<(u64, bool)> {
        let (pipe, _permit) = take_pipe().await?;
        // A pipe holds whole pages, so the part of the first page before `position` takes room too.
        let wanted = (end - position).min(pipe.capacity_bytes - position % PAGE_BYTES) as u32;
        let (into_pipe, socket) = (Fd(pipe.writer.as_raw_fd()), Fd(self.stream.as_raw_fd()));
        let fill =
            Splice::new(Fd(file.fd()), position as i64, into_pipe, NO_OFFSET, wanted).build();
        let from_pipe = Fd(pipe.reader.as_raw_fd());
        let more = more || position + u64::from(wanted) < end;
        let flags = if more { libc::SPLICE_F_MORE } else { 0 };
        let drain = |length| {
            Splice::new(from_pipe, NO_OFFSET, socket, NO_OFFSET, length)
                .flags(flags)
                .build()
        };
        let keep = (file.clone(), pipe.clone(), self.stream.clone());
        // SAFETY: the operations hold all three descriptors, and point to no memory.
        let [filling, draining] = unsafe { ring::submit_linked(fill, drain(wanted), keep.clone()) };
        let mut drained = draining.await.0;
        let filled = match filling.await.0? {
            0 => return Err(truncated_file_error()),
            filled => filled as u32,
        };
        let mut sent = 0;
        loop {
            let socket_is_full = match drained {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(length) => {
                    count(|counters| counters.ring_splice_bytes += length as u64);
                    self.traffic.sent_bytes.update(|sum| sum + length as u64);
                    sent += length as u32;
                    true
                }
                Err(error) if would_block(&error) => true,
                // After a short fill, io_uring cancels the linked drain.
                Err(error) if error.raw_os_error() == Some(libc::ECANCELED) => false,
                Err(error) => return Err(error),
            };
            if sent == filled {
                EMPTY_PIPES.with_borrow_mut(|pipes| pipes.push(pipe));
                return Ok((sent.into(), false));
            }
            if socket_is_full {
                let Some(_waiting) = WaitingPipe::begin() else {
                    return Ok((sent.into(), true));
                };
                self.writable().await?;
            }
            // SAFETY: the operation holds all three descriptors, and points to no memory.
            drained = unsafe { ring::submit(drain(filled - sent), keep.clone()) }
                .await
                .0;
        }
    }
}

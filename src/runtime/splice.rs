//! Zero-copy sends from a file to a socket. What is in the page cache goes by `sendfile`, and what is
//! in the file's tail is sent from there. The rest goes file to pipe to socket, by `splice` on the
//! ring. A shard without pipes calls `sendfile` on an I/O thread instead.

use std::io::{self, IoSlice};
use std::net::TcpStream;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::rc::Rc;

use io_uring::opcode::Splice;
use io_uring::types::Fd;
use rustix::pipe::{SpliceFlags, splice};
use socket2::SockRef;

use super::file_ops::{FileHandle, on_thread};
use super::file_syscalls::{advise_sequential, is_in_page_cache};
use super::isolation::Operation;
use super::pipes::{self, PIPE_BYTES, Pipe, WaitingPipe};
use super::socket::{send_flags, would_block};
use super::{DiskFile, IoMode, MAX_VECTORS, SharedFile, Socket, count, io_mode, ring, sendfile};

/// Below this, asking the kernel whether a range is cached is a large part of the cost of sending it.
const ALWAYS_CHECKED_BYTES: u64 = 256 * 1024;
/// The most that one system call sends.
const MAX_SEND_BYTES: u64 = 2 << 20;
/// The offset that `Splice` wants for a pipe or a socket.
const NO_OFFSET: i64 = -1;

fn truncated_file_error() -> io::Error {
    io::Error::other("the file ends inside the range being sent")
}

/// Returns the bytes sent, and whether the socket is full.
fn sendfile_some(
    stream: &TcpStream,
    file: &SharedFile,
    range: Range<u64>,
) -> io::Result<(u64, bool)> {
    let (mut position, end) = (range.start, range.end);
    while position < end {
        match sendfile(stream, file.std(), position, (end - position) as usize) {
            Ok(0) => return Err(truncated_file_error()),
            Ok(sent) => position += sent as u64,
            Err(error) if would_block(&error) => break,
            Err(error) => return Err(error),
        }
    }
    Ok((position - range.start, position < end))
}

/// Whether the shard itself may call `sendfile`. That waits for no record to be read. It may queue
/// a read-ahead, which can wait for room in the device's queue, or for a block of the file's extents.
fn may_send_inline(file: &SharedFile, range: Range<u64>) -> bool {
    match io_mode() {
        // A write that hangs holds a lock that `sendfile` may wait for.
        _ if file.threads().is_some() => {
            !file.is_being_written() && is_in_page_cache(file.std(), range)
        }
        IoMode::Uring => false,
        IoMode::Syscall => true,
        IoMode::Auto | IoMode::Epoll => {
            let is_small = range.end - range.start < ALWAYS_CHECKED_BYTES;
            is_small && file.is_likely_cached(range.start) || is_in_page_cache(file.std(), range)
        }
    }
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
        while position < end {
            let wanted = (end - position).min(MAX_SEND_BYTES) as usize;
            let in_file = file.tail().bytes_before(position, wanted) as u64;
            let (sent, socket_is_full) = match position + in_file {
                _ if in_file == 0 => self.send_some_of_tail(file, position..end, more)?,
                stop if may_send_inline(file, position..stop) => {
                    self.note_sendfile(sendfile_some(&self.stream, file, position..stop)?)
                }
                stop => {
                    (self.send_without_blocking(file, position..stop, more || stop < end)).await?
                }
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
        let end = range.end.min(range.start + MAX_SEND_BYTES);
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

    fn note_sendfile(&self, outcome @ (sent, _): (u64, bool)) -> (u64, bool) {
        count(|counters| counters.sendfile_bytes += sent);
        self.traffic.sent_bytes.update(|sum| sum + sent);
        outcome
    }

    /// For bytes that may have to come from the disk.
    async fn send_without_blocking(
        &self,
        file: &SharedFile,
        range: Range<u64>,
        more: bool,
    ) -> io::Result<(u64, bool)> {
        // The reader's next ranges are then in the page cache before it asks for them.
        advise_sequential(file.std());
        if file.threads().is_none()
            && let Some((pipe, _permit)) = pipes::take().await
        {
            return self.splice_some(pipe, file, range, more).await;
        }
        let stream = self.stream.clone();
        let send = move |file: &SharedFile| sendfile_some(&stream, file, range);
        Ok(self.note_sendfile(on_thread(file, Operation::default(), send).await??))
    }

    /// Fills a pipe once and drains it. Returns the bytes sent, and whether it gave up on a full socket.
    async fn splice_some(
        &self,
        pipe: Rc<Pipe>,
        file: &SharedFile,
        Range {
            start: position,
            end,
        }: Range<u64>,
        more: bool,
    ) -> io::Result<(u64, bool)> {
        // A pipe holds whole pages, so the part of the first page before `position` takes room too.
        let wanted = (end - position).min(PIPE_BYTES - position % procfs::page_size()) as u32;
        let (into_pipe, socket) = (Fd(pipe.writer.as_raw_fd()), Fd(self.stream.as_raw_fd()));
        let fill =
            Splice::new(Fd(file.fd()), position as i64, into_pipe, NO_OFFSET, wanted).build();
        let from_pipe = Fd(pipe.reader.as_raw_fd());
        let more = more || position + u64::from(wanted) < end;
        let mut flags = SpliceFlags::empty();
        flags.set(SpliceFlags::MORE, more);
        let drain =
            Splice::new(from_pipe, NO_OFFSET, socket, NO_OFFSET, wanted).flags(flags.bits());
        let keep = (file.clone(), pipe.clone(), self.stream.clone());
        // SAFETY: the operations hold all three descriptors, and point to no memory.
        let [filling, draining] = unsafe { ring::submit_linked(fill, drain.build(), keep) };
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
                pipes::give_back_empty(pipe);
                return Ok((sent.into(), false));
            }
            if socket_is_full {
                let Some(_waiting) = WaitingPipe::begin() else {
                    return Ok((sent.into(), true));
                };
                self.writable().await?;
            }
            // The pipe's pages have been read, so this needs no kernel worker.
            let (length, flags) = ((filled - sent) as usize, flags | SpliceFlags::NONBLOCK);
            drained = splice(&pipe.reader, None, &*self.stream, None, length, flags)
                .map_err(io::Error::from);
        }
    }
}

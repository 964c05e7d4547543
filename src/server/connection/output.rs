//! Responses that wait to be sent: encoded bytes, with ranges of files between them.

use std::io;

use bytes::BytesMut;

use super::Connection;
use crate::runtime::{self, IoMode, Socket};
use crate::server::LogRange;
use crate::server::limits::Use;

/// Below this a copy through user space costs less than a splice's trip to a kernel worker.
const SPLICE_MIN_BYTES: usize = 64 * 1024;
/// Small ranges are gathered into sends of about this size.
const GATHER_BYTES: usize = 128 * 1024;
/// The connection reads no further request while this much waits behind what is being sent.
const BACKLOG_BYTES: usize = 64 * 1024;
/// An idle connection keeps no larger buffer.
const KEPT_BYTES: usize = 2048;

#[derive(Default)]
pub struct Output {
    pub bytes: BytesMut,
    /// Each range belongs before this index of `bytes`. In order.
    pub ranges: Vec<(usize, LogRange)>,
}

impl Output {
    pub(super) fn is_backlogged(&self) -> bool {
        self.bytes.len() >= BACKLOG_BYTES || !self.ranges.is_empty()
    }

    /// What an idle connection keeps is not counted.
    pub(super) fn held_bytes(&self) -> usize {
        let ranges = self.ranges.capacity() * size_of::<(usize, LogRange)>();
        usize::from(!self.bytes.is_empty()) * self.bytes.capacity() + ranges
    }

    /// Sends everything, and is then empty.
    pub(super) async fn send(&mut self, connection: &Connection) -> io::Result<()> {
        if self.ranges.is_empty() {
            let _charge = connection.holder.charge(connection.socket.sending_bytes());
            connection.socket.send(&self.bytes, false).await?;
        } else if let Some(plain) = connection.socket.unencrypted()
            && self.ranges.iter().all(|(_, range)| is_spliced(range))
        {
            Box::pin(self.send_spliced(connection, plain)).await?;
        } else {
            Box::pin(self.send_with_ranges(connection)).await?;
        }
        self.bytes.clear();
        if self.bytes.capacity() > KEPT_BYTES {
            self.bytes = BytesMut::new();
        }
        Ok(())
    }

    /// Takes no buffer, however long the client takes.
    async fn send_spliced(&mut self, connection: &Connection, socket: &Socket) -> io::Result<()> {
        let mut taken = 0;
        for (index, range) in std::mem::take(&mut self.ranges) {
            connection.note_activity();
            socket.send(&self.bytes[taken..index], true).await?;
            taken = index;
            let bytes = range.position..range.position + range.length as u64;
            let more = taken < self.bytes.len();
            socket.send_file(&range.file, bytes, more).await?;
        }
        socket.send(&self.bytes[taken..], false).await
    }

    async fn send_with_ranges(&mut self, connection: &Connection) -> io::Result<()> {
        let (socket, buffers) = (&connection.socket, &connection.shard.buffers);
        let held_bytes = 2 * GATHER_BYTES + socket.sending_bytes();
        let _permit = connection.holder.admit_send(held_bytes).await;
        let mut buffer = buffers.take(2 * GATHER_BYTES);
        let gathered = &mut buffer.bytes;
        let mut taken = 0;
        for (index, range) in std::mem::take(&mut self.ranges) {
            let framing = &self.bytes[taken..index];
            taken = index;
            let length = range.length;
            if gathered.len() + framing.len() > GATHER_BYTES {
                send_both(connection, gathered, framing, true).await?;
            } else {
                gathered.extend_from_slice(framing);
            }
            let Some(plain) = socket.unencrypted().filter(|_| is_spliced(&range)) else {
                gather(connection, gathered, &range).await?;
                continue;
            };
            send_both(connection, gathered, &[], true).await?;
            let bytes = range.position..range.position + length as u64;
            plain
                .send_file(&range.file, bytes, taken < self.bytes.len())
                .await?;
        }
        let rest = &self.bytes[taken..];
        if rest.len() <= gathered.capacity() - gathered.len() {
            gathered.extend_from_slice(rest);
            socket.send(gathered, false).await?;
        } else {
            send_both(connection, gathered, rest, false).await?;
        }
        buffers.give_back(buffer);
        connection.holder.transferred(Use::Send);
        Ok(())
    }
}

/// Reads `range` into `gathered`, which is sent whenever it is full. Only under TLS is a range ever
/// that large.
async fn gather(
    connection: &Connection,
    gathered: &mut BytesMut,
    range: &LogRange,
) -> io::Result<()> {
    let mut done = 0;
    while done < range.length {
        if gathered.len() >= 2 * GATHER_BYTES {
            send_both(connection, gathered, &[], true).await?;
        }
        let piece = (range.length - done).min(2 * GATHER_BYTES - gathered.len());
        let position = range.position + done as u64;
        if range.file.read_into(gathered, position, piece).await? < piece {
            return Err(io::Error::other(
                "the file ends inside the range being sent",
            ));
        }
        done += piece;
    }
    runtime::count(|counters| counters.gathered_bytes += done as u64);
    Ok(())
}

fn is_spliced(range: &LogRange) -> bool {
    range.length >= SPLICE_MIN_BYTES || runtime::io_mode() == IoMode::Uring
}

/// Sends and empties `gathered`, then sends `next`.
async fn send_both(
    connection: &Connection,
    gathered: &mut BytesMut,
    next: &[u8],
    more: bool,
) -> io::Result<()> {
    connection.note_activity();
    connection.socket.send(gathered, true).await?;
    gathered.clear();
    connection.socket.send(next, more).await
}

//! A connection's unsent responses: encoded bytes, interleaved with ranges of segment files.

use std::io;

use bytes::BytesMut;

use super::ClientConnection;
use crate::runtime::{self, IoMode, ReadSource, SharedFile, Socket};
use crate::server::limits::MemoryUse;
use crate::storage::FileRange;

/// Below this a copy through user space costs less than a splice's trip to a kernel worker.
const SPLICE_MIN_BYTES: usize = 64 * 1024;
/// Small ranges are gathered into sends of about this size.
const GATHER_BYTES: usize = 128 * 1024;
/// Backpressure: the connection reads no further request while this much is queued behind the
/// current send.
const BACKLOG_BYTES: usize = 64 * 1024;
/// The largest output buffer that an idle connection keeps.
const KEPT_BYTES: usize = 2048;

/// A run of whole or partial batches in a segment file.
pub type LogRange = FileRange<SharedFile>;

#[derive(Default)]
pub struct ResponseQueue {
    pub bytes: BytesMut,
    /// Each range is sent just before this index of `bytes`. Sorted by index.
    pub ranges: Vec<(usize, LogRange)>,
}

impl ResponseQueue {
    pub fn is_backlogged(&self) -> bool {
        self.bytes.len() >= BACKLOG_BYTES || !self.ranges.is_empty()
    }

    /// The memory to charge. The small buffer that an idle connection keeps is not counted.
    pub fn held_bytes(&self) -> usize {
        let ranges = self.ranges.capacity() * size_of::<(usize, LogRange)>();
        usize::from(!self.bytes.is_empty()) * self.bytes.capacity() + ranges
    }

    /// Sends everything, which leaves the output empty.
    pub async fn send(&mut self, connection: &ClientConnection) -> io::Result<()> {
        if self.ranges.is_empty() {
            let _charge = connection.memory.charge(connection.stream.sending_bytes());
            connection.stream.send(&self.bytes, false).await?;
        } else if let Some(plain) = connection.stream.unencrypted()
            && self.ranges.iter().all(|(_, it)| is_worth_a_call(it))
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

    /// Needs no pooled buffer, so a slow client holds none.
    async fn send_spliced(
        &mut self,
        connection: &ClientConnection,
        socket: &Socket,
    ) -> io::Result<()> {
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

    async fn send_with_ranges(&mut self, connection: &ClientConnection) -> io::Result<()> {
        let (stream, buffers) = (&connection.stream, &connection.shard.buffers);
        let held_bytes = 2 * GATHER_BYTES + stream.sending_bytes();
        let _permit = connection.memory.admit_send(held_bytes).await;
        let mut buffer = buffers.take(2 * GATHER_BYTES);
        let gathered = &mut buffer.bytes;
        let mut taken = 0;
        for (index, range) in std::mem::take(&mut self.ranges) {
            let framing = &self.bytes[taken..index];
            taken = index;
            if gathered.len() + framing.len() > GATHER_BYTES {
                send_both(connection, gathered, framing, true).await?;
            } else {
                gathered.extend_from_slice(framing);
            }
            match stream.unencrypted().filter(|_| is_worth_a_call(&range)) {
                Some(plain) => {
                    send_both(connection, gathered, &[], true).await?;
                    let bytes = range.position..range.position + range.length as u64;
                    let more = taken < self.bytes.len();
                    plain.send_file(&range.file, bytes, more).await?;
                }
                None => gather(connection, gathered, &range).await?,
            }
        }
        let rest = &self.bytes[taken..];
        if rest.len() <= gathered.capacity() - gathered.len() {
            gathered.extend_from_slice(rest);
            stream.send(gathered, false).await?;
        } else {
            send_both(connection, gathered, rest, false).await?;
        }
        buffers.give_back(buffer);
        connection.memory.transferred(MemoryUse::Send);
        Ok(())
    }
}

/// Reads `range` into `gathered`, and sends that whenever it is full.
async fn gather(
    connection: &ClientConnection,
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
        if range
            .file
            .read_into(gathered, ReadSource::Cache, position, piece)
            .await?
            < piece
        {
            return Err(io::Error::other(
                "the file ends inside the range being sent",
            ));
        }
        done += piece;
    }
    runtime::count(|counters| counters.gathered_bytes += done as u64);
    Ok(())
}

fn is_worth_a_call(range: &LogRange) -> bool {
    range.length >= SPLICE_MIN_BYTES || runtime::io_mode() == IoMode::Uring
}

/// Sends and empties `gathered`, then sends `next`.
async fn send_both(
    connection: &ClientConnection,
    gathered: &mut BytesMut,
    next: &[u8],
    more: bool,
) -> io::Result<()> {
    connection.note_activity();
    connection.stream.send(gathered, true).await?;
    gathered.clear();
    connection.stream.send(next, more).await
}

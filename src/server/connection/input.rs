//! Splits a connection's bytes into frames without copying, within the shard's memory budget.
//!
//! Small frames are read many at a time into a read-ahead buffer, always leaving room to complete
//! the last one. After a large frame only the next length prefix is read ahead, so that a following
//! large frame goes straight into a buffer of its size. Only the start of a large frame that
//! follows a small one is ever copied. When no read-ahead buffer is available, a small frame is
//! read like a large one: only once it has a memory permit.

use std::time::Duration;

use bytes::{Buf, Bytes};
use futures_lite::future;
use kafka_protocol::messages::ApiKey;

use super::{ClientConnection, CloseReason};
use crate::protocol::frame::LENGTH_BYTES;
use crate::runtime::{self, Permit};
use crate::server::limits::{BufferPool, MemoryUse, PooledBuffer, SMALL_FRAME_BYTES};

/// The space that a read-ahead leaves for the rest of its last frame, and the next length prefix.
const TAIL_BYTES: usize = SMALL_FRAME_BYTES + 2 * LENGTH_BYTES;
const MIN_READ_AHEAD_BYTES: usize = 32 * 1024;
const MAX_READ_AHEAD_BYTES: usize = 96 * 1024;
/// An incomplete frame holds memory, so it must arrive within this time, plus a second for each
/// MiB.
const RECEIVE_TIMEOUT: Duration = Duration::from_secs(30);

/// The inter-broker requests that a parked Produce may be waiting for. They may use the reserve
/// pools, since parked requests may hold all of the main ones.
const UNBLOCKING_APIS: [ApiKey; 3] = [
    ApiKey::Fetch,
    ApiKey::AddPartitionsToTxn,
    ApiKey::WriteTxnMarkers,
];

/// A request without its length prefix, and the permit for its memory.
pub struct Frame {
    pub bytes: Bytes,
    pub permit: Permit,
}

impl Frame {
    pub fn is(&self, api: ApiKey) -> bool {
        is_of(&self.bytes, api)
    }
}

fn is_of(frame: &[u8], api: ApiKey) -> bool {
    frame.starts_with(&(api as i16).to_be_bytes())
}

pub struct FrameReader<'a> {
    connection: &'a ClientConnection,
    buffers: &'a BufferPool,
    buffer: PooledBuffer,
    after_large_frame: bool,
}

impl<'a> FrameReader<'a> {
    /// `unread` comes before the stream's bytes.
    pub fn new(connection: &'a ClientConnection, unread: &[u8]) -> Self {
        let mut buffer = PooledBuffer::exact(unread.len());
        buffer.bytes.extend_from_slice(unread);
        Self {
            connection,
            buffers: &connection.shard.buffers,
            buffer,
            after_large_frame: !unread.is_empty(),
        }
    }

    /// Whether some of the next frame has been read ahead.
    pub fn has_more(&self) -> bool {
        !self.buffer.bytes.is_empty()
    }

    /// What has been read ahead, unless that is more than a length prefix.
    pub fn unread_prefix(&self) -> Option<&[u8]> {
        Some(&self.buffer.bytes[..]).filter(|it| it.len() <= LENGTH_BYTES)
    }

    pub async fn next_frame(&mut self, may_be_peer: bool) -> Result<Frame, CloseReason> {
        self.fill_small(LENGTH_BYTES).await?;
        let size = self.announced_size()?;
        let whole = LENGTH_BYTES + size;
        self.after_large_frame = size > SMALL_FRAME_BYTES;
        let reads_ahead = !self.after_large_frame && self.buffer.is_read_ahead();
        if self.buffer.bytes.len() < whole {
            let start = async {
                if reads_ahead {
                    return self.fill_small(whole).await;
                }
                // Wait for the body to start, so that a length prefix alone takes no permit.
                self.connection.stream.readable().await;
                Ok(())
            };
            future::or(start, receive_timeout(size)).await?;
        }
        let taken_bytes = match size {
            ..=SMALL_FRAME_BYTES => size,
            _ => BufferPool::size_for(whole + LENGTH_BYTES),
        };
        let purpose = MemoryUse::of_frame(taken_bytes);
        let permit = match self.connection.memory.try_admit(purpose, taken_bytes) {
            Some(permit) => permit,
            None => Box::pin(self.wait_for_permit(size, taken_bytes, may_be_peer)).await?,
        };
        if self.buffer.bytes.len() < whole {
            future::or(self.fill_admitted(size), receive_timeout(size)).await?;
        }
        self.connection.memory.transferred(purpose);
        self.buffer.bytes.advance(LENGTH_BYTES);
        let bytes = self.buffer.bytes.split_to(size).freeze();
        self.release_buffer();
        if self.buffer.bytes.len() >= LENGTH_BYTES && !self.buffer.is_read_ahead() {
            // The next length prefix must not keep this frame's buffer alive.
            let pooled = self.buffers.take_read_ahead(LENGTH_BYTES, &mut self.buffer);
            self.move_to(pooled.unwrap_or_else(|| PooledBuffer::exact(LENGTH_BYTES)));
        }
        Ok(Frame { bytes, permit })
    }

    fn announced_size(&self) -> Result<usize, CloseReason> {
        let claimed = (&self.buffer.bytes[..]).get_i32();
        let shard = &self.connection.shard;
        let allowed_bytes = shard.config().socket_request_max_bytes;
        let budget_bytes = shard.memory.budget.largest_request_bytes;
        let (setting, max_bytes) = match allowed_bytes <= budget_bytes {
            true => ("socket.request.max.bytes", allowed_bytes),
            false => ("memory.budget.bytes", budget_bytes),
        };
        let size = usize::try_from(claimed).ok();
        (size.filter(|&size| size <= max_bytes)).ok_or(CloseReason::BadLength {
            claimed,
            setting,
            max_bytes,
        })
    }

    async fn wait_for_permit(
        &mut self,
        size: usize,
        bytes: usize,
        may_be_peer: bool,
    ) -> Result<Permit, CloseReason> {
        let with_key = LENGTH_BYTES + size_of::<i16>().min(size);
        future::or(self.fill_small(with_key), receive_timeout(size)).await?;
        let frame = &self.buffer.bytes[LENGTH_BYTES..];
        let uses_reserve = may_be_peer && UNBLOCKING_APIS.iter().any(|api| is_of(frame, *api));
        let memory = &self.connection.memory;
        Ok((memory.admit(MemoryUse::of_frame(bytes), bytes, uses_reserve)).await)
    }

    async fn fill_small(&mut self, wanted: usize) -> Result<(), CloseReason> {
        while self.buffer.bytes.len() < wanted {
            self.connection.stream.readable().await;
            let held = self.buffer.bytes.len();
            let missing = wanted - held;
            if held <= LENGTH_BYTES && self.spare_bytes() < MIN_READ_AHEAD_BYTES + TAIL_BYTES {
                let capacity = held + MIN_READ_AHEAD_BYTES + TAIL_BYTES;
                let pooled = self.buffers.take_read_ahead(capacity, &mut self.buffer);
                self.move_to(pooled.unwrap_or_else(|| PooledBuffer::exact(wanted)));
            }
            if self.spare_bytes() < missing {
                self.move_to(PooledBuffer::exact(wanted));
            }
            let limit = if self.after_large_frame || !self.buffer.is_read_ahead() {
                missing
            } else {
                let ahead = self.spare_bytes().saturating_sub(TAIL_BYTES);
                let least = self.spare_bytes().min(missing + LENGTH_BYTES);
                ahead.min(MAX_READ_AHEAD_BYTES).max(least)
            };
            self.receive(limit)?;
            self.release_buffer();
        }
        Ok(())
    }

    /// Receives the rest of a frame of `size`, into a buffer with room for all of it.
    async fn fill_admitted(&mut self, size: usize) -> Result<(), CloseReason> {
        let with_next_length = LENGTH_BYTES + size + LENGTH_BYTES;
        while self.buffer.bytes.len() < LENGTH_BYTES + size {
            let held = self.buffer.bytes.len();
            let missing = LENGTH_BYTES + size - held;
            self.connection.stream.readable_for(missing).await;
            if self.buffer.bytes.capacity() < with_next_length {
                self.move_to(match size {
                    ..=SMALL_FRAME_BYTES => PooledBuffer::exact(with_next_length),
                    _ => self.buffers.take(with_next_length),
                });
            }
            self.receive(with_next_length - held)?;
        }
        Ok(())
    }

    fn receive(&mut self, limit: usize) -> Result<(), CloseReason> {
        self.connection.note_activity();
        self.connection
            .stream
            .try_receive(&mut self.buffer.bytes, limit)?;
        Ok(())
    }

    fn spare_bytes(&self) -> usize {
        self.buffer.bytes.capacity() - self.buffer.bytes.len()
    }

    fn move_to(&mut self, mut other: PooledBuffer) {
        let held = self.buffer.bytes.len();
        other.bytes.extend_from_slice(&self.buffer.bytes);
        runtime::count(|counters| {
            counters.copied_bytes += held.saturating_sub(LENGTH_BYTES) as u64
        });
        self.buffers
            .give_back(std::mem::replace(&mut self.buffer, other));
    }

    /// Returns the buffer to the pool unless it holds a whole length prefix. No receive timeout
    /// runs before that, so a client could otherwise keep a pooled buffer for ever.
    fn release_buffer(&mut self) {
        match self.buffer.bytes.len() {
            0 => self.buffers.give_back(std::mem::take(&mut self.buffer)),
            1..LENGTH_BYTES => self.move_to(PooledBuffer::exact(LENGTH_BYTES)),
            _ => {}
        }
    }
}

async fn receive_timeout(size: usize) -> Result<(), CloseReason> {
    runtime::sleep(RECEIVE_TIMEOUT + Duration::from_secs(size as u64 >> 20)).await;
    Err(CloseReason::Stalled)
}

//! Cuts a socket's bytes into frames without copying them.
//!
//! Small frames are read many at a time, but never so far that the last of them would not fit in the
//! buffer. After a large frame only the next length is read ahead, so the next large frame goes
//! straight into a buffer of its size. Only the start of a large frame that follows a small one is
//! ever moved.

use std::time::Duration;

use bytes::{Buf, Bytes};
use futures_lite::future;
use kafka_protocol::messages::ApiKey;

use super::buffers::{Buffer, Buffers, LARGEST_BUFFER_BYTES, SMALL_FRAME_BYTES};
use super::{Closed, Connection};
use crate::protocol::frame::LENGTH_BYTES;
use crate::runtime::{self, Permit};

/// Room that a read ahead leaves for the rest of its last frame, and the length after that.
const TAIL_BYTES: usize = SMALL_FRAME_BYTES + 2 * LENGTH_BYTES;
const MIN_READ_AHEAD_BYTES: usize = 32 * 1024;
const MAX_READ_AHEAD_BYTES: usize = 96 * 1024;
/// A large frame holds a part of the shard's budget, so it has this long to arrive, and a second more
/// for each MiB.
const ARRIVAL_LIMIT: Duration = Duration::from_secs(30);

/// The requests that a parked write may be waiting for.
const RELEASING: [ApiKey; 3] = [
    ApiKey::Fetch,
    ApiKey::AddPartitionsToTxn,
    ApiKey::WriteTxnMarkers,
];

/// A request's bytes, after its length, and the budget that they hold.
pub(super) struct Frame {
    pub bytes: Bytes,
    pub permit: Permit,
}

pub(super) struct Input<'a> {
    connection: &'a Connection,
    buffers: &'a Buffers,
    buffer: Buffer,
    after_large_frame: bool,
}

impl<'a> Input<'a> {
    pub fn new(connection: &'a Connection) -> Self {
        Self {
            connection,
            buffers: &connection.shard.buffers,
            buffer: Buffer::default(),
            after_large_frame: false,
        }
    }

    /// Whether some of the next frame has been read ahead.
    pub fn has_more(&self) -> bool {
        !self.buffer.bytes.is_empty()
    }

    pub async fn next_frame(&mut self) -> Result<Frame, Closed> {
        self.fill_small(LENGTH_BYTES).await?;
        let claimed = (&self.buffer.bytes[..]).get_i32();
        let max_bytes = self.connection.shard.config().socket_request_max_bytes;
        let size = usize::try_from(claimed)
            .ok()
            .filter(|&size| size <= max_bytes);
        let size = size.ok_or(Closed::BadLength { claimed, max_bytes })?;
        self.after_large_frame = size > SMALL_FRAME_BYTES;
        let permit = if self.after_large_frame {
            // Merely announcing an ordinary frame takes no budget from those that are being sent.
            if (2 * SMALL_FRAME_BYTES..=LARGEST_BUFFER_BYTES).contains(&size) {
                self.fill_large(SMALL_FRAME_BYTES, size).await?;
            }
            let permit = self.admit(size).await?;
            self.fill_large(LENGTH_BYTES + size, size).await?;
            permit
        } else {
            self.fill_small(LENGTH_BYTES + size).await?;
            self.admit(size).await?
        };
        self.buffer.bytes.advance(LENGTH_BYTES);
        let bytes = self.buffer.bytes.split_to(size).freeze();
        if self.buffer.bytes.is_empty() {
            self.release();
        }
        Ok(Frame { bytes, permit })
    }

    async fn admit(&mut self, size: usize) -> Result<Permit, Closed> {
        if let Some(permit) = self.buffers.try_admit(size) {
            return Ok(permit);
        }
        self.fill_small(LENGTH_BYTES + size_of::<i16>().min(size))
            .await?;
        let frame = &self.buffer.bytes[LENGTH_BYTES..];
        let is = |api: &ApiKey| frame.starts_with(&(*api as i16).to_be_bytes());
        Ok(self.buffers.admit(size, RELEASING.iter().any(is)).await)
    }

    async fn fill_small(&mut self, wanted: usize) -> Result<(), Closed> {
        while self.buffer.bytes.len() < wanted {
            self.connection.socket.readable().await;
            let missing = wanted - self.buffer.bytes.len();
            if self.buffer.bytes.len() <= LENGTH_BYTES {
                self.make_room(MIN_READ_AHEAD_BYTES + TAIL_BYTES);
            }
            let limit = if self.after_large_frame {
                missing
            } else {
                self.make_room(missing + LENGTH_BYTES);
                let ahead = self.room().saturating_sub(TAIL_BYTES);
                ahead.min(MAX_READ_AHEAD_BYTES).max(missing + LENGTH_BYTES)
            };
            self.receive(limit)?;
            if self.buffer.bytes.is_empty() {
                self.release();
            }
        }
        Ok(())
    }

    /// Receives the first `wanted` bytes of a frame of `size`, into a buffer with room for all of it.
    async fn fill_large(&mut self, wanted: usize, size: usize) -> Result<(), Closed> {
        let with_next_length = LENGTH_BYTES + size + LENGTH_BYTES;
        let end = if wanted > size {
            with_next_length
        } else {
            wanted
        };
        let fill = async {
            while self.buffer.bytes.len() < wanted {
                let held = self.buffer.bytes.len();
                self.connection.socket.readable_for(wanted - held).await;
                self.make_room(with_next_length - held);
                self.receive(end - held)?;
            }
            Ok(())
        };
        let too_slow = async {
            runtime::sleep(ARRIVAL_LIMIT + Duration::from_secs(size as u64 >> 20)).await;
            Err(Closed::Stalled)
        };
        future::or(fill, too_slow).await
    }

    fn receive(&mut self, limit: usize) -> Result<(), Closed> {
        self.connection.note_activity();
        self.connection
            .socket
            .try_receive(&mut self.buffer.bytes, limit)?;
        Ok(())
    }

    fn room(&self) -> usize {
        self.buffer.bytes.capacity() - self.buffer.bytes.len()
    }

    fn make_room(&mut self, room: usize) {
        if self.room() >= room {
            return;
        }
        let held = self.buffer.bytes.len();
        let mut roomier = self.buffers.take(held + room);
        roomier.bytes.extend_from_slice(&self.buffer.bytes);
        runtime::count(|counters| {
            counters.copied_bytes += held.saturating_sub(LENGTH_BYTES) as u64
        });
        self.buffers
            .give_back(std::mem::replace(&mut self.buffer, roomier));
    }

    fn release(&mut self) {
        self.buffers.give_back(std::mem::take(&mut self.buffer));
    }
}

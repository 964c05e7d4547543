//! Cuts a socket's bytes into frames without copying them, within the shard's memory budget.
//!
//! Small frames are read many at a time into a lent buffer, but never so far that the last of them
//! would not fit. After a large frame only the next length is read ahead, so the next large frame goes
//! straight into a buffer of its size. Only the start of a large frame that follows a small one is
//! ever moved. While no buffer can be borrowed, a small frame is read as a large one is: only once it
//! has been admitted.

use std::time::Duration;

use bytes::{Buf, Bytes};
use futures_lite::future;
use kafka_protocol::messages::ApiKey;

use super::buffers::{Buffer, Buffers, SMALL_FRAME_BYTES};
use super::{Closed, Connection};
use crate::protocol::frame::LENGTH_BYTES;
use crate::runtime::{self, Permit};
use crate::server::limits::Use;

/// Room that a read ahead leaves for the rest of its last frame, and the length after that.
const TAIL_BYTES: usize = SMALL_FRAME_BYTES + 2 * LENGTH_BYTES;
const MIN_READ_AHEAD_BYTES: usize = 32 * 1024;
const MAX_READ_AHEAD_BYTES: usize = 96 * 1024;
/// A frame holds a part of the shard's budget, so it has this long to arrive, and a second more for
/// each MiB.
const ARRIVAL_LIMIT: Duration = Duration::from_secs(30);

/// The requests of other brokers that a parked write may be waiting for.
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

impl Frame {
    pub fn is(&self, api: ApiKey) -> bool {
        is_of(&self.bytes, api)
    }
}

fn is_of(frame: &[u8], api: ApiKey) -> bool {
    frame.starts_with(&(api as i16).to_be_bytes())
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

    pub async fn next_frame(&mut self, may_be_peer: bool) -> Result<Frame, Closed> {
        self.fill_small(LENGTH_BYTES).await?;
        let size = self.announced_size()?;
        let whole = LENGTH_BYTES + size;
        self.after_large_frame = size > SMALL_FRAME_BYTES;
        let reads_ahead = !self.after_large_frame && self.buffer.is_lent();
        if self.buffer.bytes.len() < whole {
            let start = async {
                if reads_ahead {
                    return self.fill_small(whole).await;
                }
                // Merely announcing a frame takes no budget from those that are being sent.
                self.connection.socket.readable().await;
                Ok(())
            };
            future::or(start, too_slow(size)).await?;
        }
        let taken_bytes = match size {
            ..=SMALL_FRAME_BYTES => size,
            _ => Buffers::size_for(whole + LENGTH_BYTES),
        };
        let purpose = Use::of_frame(taken_bytes);
        let permit = match self.connection.holder.try_admit(purpose, taken_bytes) {
            Some(permit) => permit,
            None => Box::pin(self.wait_for_room(size, taken_bytes, may_be_peer)).await?,
        };
        if self.buffer.bytes.len() < whole {
            future::or(self.fill_admitted(size), too_slow(size)).await?;
        }
        self.connection.holder.transferred(purpose);
        self.buffer.bytes.advance(LENGTH_BYTES);
        let bytes = self.buffer.bytes.split_to(size).freeze();
        self.let_go();
        if self.buffer.bytes.len() >= LENGTH_BYTES && !self.buffer.is_lent() {
            // The next length must not hold on to this frame's buffer.
            let lent = self.buffers.lend(LENGTH_BYTES, &mut self.buffer);
            self.move_to(lent.unwrap_or_else(|| Buffer::exact(LENGTH_BYTES)));
        }
        Ok(Frame { bytes, permit })
    }

    fn announced_size(&self) -> Result<usize, Closed> {
        let claimed = (&self.buffer.bytes[..]).get_i32();
        let shard = &self.connection.shard;
        let allowed_bytes = shard.config().socket_request_max_bytes;
        let affordable_bytes = shard.memory.budget.largest_request_bytes;
        let (setting, max_bytes) = match allowed_bytes <= affordable_bytes {
            true => ("socket.request.max.bytes", allowed_bytes),
            false => ("memory.budget.bytes", affordable_bytes),
        };
        let size = usize::try_from(claimed).ok();
        (size.filter(|&size| size <= max_bytes)).ok_or(Closed::BadLength {
            claimed,
            setting,
            max_bytes,
        })
    }

    async fn wait_for_room(
        &mut self,
        size: usize,
        bytes: usize,
        may_be_peer: bool,
    ) -> Result<Permit, Closed> {
        let with_key = LENGTH_BYTES + size_of::<i16>().min(size);
        future::or(self.fill_small(with_key), too_slow(size)).await?;
        let frame = &self.buffer.bytes[LENGTH_BYTES..];
        let releases_writes = may_be_peer && RELEASING.iter().any(|api| is_of(frame, *api));
        let holder = &self.connection.holder;
        Ok((holder.admit(Use::of_frame(bytes), bytes, releases_writes)).await)
    }

    async fn fill_small(&mut self, wanted: usize) -> Result<(), Closed> {
        while self.buffer.bytes.len() < wanted {
            self.connection.socket.readable().await;
            let held = self.buffer.bytes.len();
            let missing = wanted - held;
            if held <= LENGTH_BYTES && self.room() < MIN_READ_AHEAD_BYTES + TAIL_BYTES {
                let capacity = held + MIN_READ_AHEAD_BYTES + TAIL_BYTES;
                let lent = self.buffers.lend(capacity, &mut self.buffer);
                self.move_to(lent.unwrap_or_else(|| Buffer::exact(wanted)));
            }
            if self.room() < missing {
                self.move_to(Buffer::exact(wanted));
            }
            let limit = if self.after_large_frame || !self.buffer.is_lent() {
                missing
            } else {
                let ahead = self.room().saturating_sub(TAIL_BYTES);
                let least = self.room().min(missing + LENGTH_BYTES);
                ahead.min(MAX_READ_AHEAD_BYTES).max(least)
            };
            self.receive(limit)?;
            self.let_go();
        }
        Ok(())
    }

    /// Receives the rest of a frame of `size`, into a buffer with room for all of it.
    async fn fill_admitted(&mut self, size: usize) -> Result<(), Closed> {
        let with_next_length = LENGTH_BYTES + size + LENGTH_BYTES;
        while self.buffer.bytes.len() < LENGTH_BYTES + size {
            let held = self.buffer.bytes.len();
            let missing = LENGTH_BYTES + size - held;
            self.connection.socket.readable_for(missing).await;
            if self.buffer.bytes.capacity() < with_next_length {
                self.move_to(match size {
                    ..=SMALL_FRAME_BYTES => Buffer::exact(with_next_length),
                    _ => self.buffers.take(with_next_length),
                });
            }
            self.receive(with_next_length - held)?;
        }
        Ok(())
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

    fn move_to(&mut self, mut other: Buffer) {
        let held = self.buffer.bytes.len();
        other.bytes.extend_from_slice(&self.buffer.bytes);
        runtime::count(|counters| {
            counters.copied_bytes += held.saturating_sub(LENGTH_BYTES) as u64
        });
        self.buffers
            .give_back(std::mem::replace(&mut self.buffer, other));
    }

    /// There is no time limit until a length is whole, so until then nothing of the pool's is held.
    fn let_go(&mut self) {
        match self.buffer.bytes.len() {
            0 => self.buffers.give_back(std::mem::take(&mut self.buffer)),
            1..LENGTH_BYTES => self.move_to(Buffer::exact(LENGTH_BYTES)),
            _ => {}
        }
    }
}

async fn too_slow(size: usize) -> Result<(), Closed> {
    runtime::sleep(ARRIVAL_LIMIT + Duration::from_secs(size as u64 >> 20)).await;
    Err(Closed::Stalled)
}

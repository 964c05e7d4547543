//! Validates a batch without letting a high compression ratio stall the shard.
//!
//! A few KiB can decompress to 128 MiB of records, and validation cannot yield. So the shard
//! decompresses only up to a limit. A batch that exceeds it is validated again on a background thread,
//! one batch at a time. That thread also does all compression at high levels.

use bytes::Bytes;

use crate::protocol::batch::{self, BatchError, BatchRules, ValidBatch};
use crate::protocol::codec::{CodecError, MAX_DECOMPRESSED_BYTES};
use crate::runtime;
use crate::server::shard::Shard;

const MAX_INLINE_RATIO: usize = 32;
const MIN_INLINE_BYTES: usize = 2 << 20;
const MAX_INLINE_BYTES: usize = 16 << 20;

/// The most that the shard itself decompresses, for a batch of this size.
pub(super) fn inline_limit_bytes(batch_bytes: usize) -> usize {
    (MAX_INLINE_RATIO * batch_bytes).clamp(MIN_INLINE_BYTES, MAX_INLINE_BYTES)
}

/// `rules` must be limited by [`inline_limit_bytes`].
pub(super) async fn validate(
    shard: &Shard,
    records: Bytes,
    rules: &BatchRules,
    now_ms: i64,
) -> Result<ValidBatch, BatchError> {
    if !rules.compresses_slowly() {
        match batch::validate(records.clone(), rules, now_ms) {
            Err(BatchError::Codec(CodecError::TooLarge)) => {}
            checked => return checked,
        }
    }
    let mut rules = *rules;
    rules.max_decompressed_bytes = MAX_DECOMPRESSED_BYTES;
    Box::pin(async move {
        let _permit = shard.memory.dense_batches.acquire(1).await;
        runtime::compute(move || batch::validate(records, &rules, now_ms)).await
    })
    .await
}

//! Checks a batch without letting it keep the shard from its other connections.
//!
//! A few KiB can decompress to 128 MiB of records, and a check cannot give way. So the shard stops at
//! what an ordinary batch of that size would hold, and leaves the rest to a thread, one batch at a time.

use bytes::Bytes;

use crate::protocol::batch::{self, BatchError, BatchRules, ValidBatch};
use crate::protocol::codec::{CodecError, MAX_DECOMPRESSED_BYTES};
use crate::runtime;
use crate::server::shard::Shard;

const ORDINARY_RATIO: usize = 32;
const LEAST_ALLOWANCE_BYTES: usize = 2 << 20;
const LARGEST_ALLOWANCE_BYTES: usize = 16 << 20;

/// What the shard itself decompresses of a batch of this size.
pub(super) fn allowance_bytes(batch_bytes: usize) -> usize {
    (ORDINARY_RATIO * batch_bytes).clamp(LEAST_ALLOWANCE_BYTES, LARGEST_ALLOWANCE_BYTES)
}

/// `rules` must be limited by [`allowance_bytes`].
pub(super) async fn validate(
    shard: &Shard,
    records: Bytes,
    mut rules: BatchRules,
    now_ms: i64,
) -> Result<ValidBatch, BatchError> {
    match batch::validate(records.clone(), &rules, now_ms) {
        Err(BatchError::Codec(CodecError::TooLarge)) => {}
        checked => return checked,
    }
    rules.max_decompressed_bytes = MAX_DECOMPRESSED_BYTES;
    Box::pin(async move {
        let _turn = shard.memory.dense_batches.acquire(1).await;
        runtime::compute(move || batch::validate(records, &rules, now_ms)).await
    })
    .await
}

//! The memory budget, and how it is divided between the shards and their uses.

use super::buffers::LARGEST_BUFFER_BYTES;
use crate::config::BrokerConfig;

/// The assumed memory of an idle connection: its task and its small queues.
pub const CONNECTION_BYTES: usize = 8192;
/// The same with TLS, which adds keys and records that were read ahead.
const TLS_CONNECTION_BYTES: usize = 48 << 10;
const MIN_SHARD_BYTES: usize = 16 << 20;
/// Larger pools than these would not make a shard faster.
const MAX_FRAME_POOL_BYTES: usize = 384 << 20;
const MAX_BUFFER_POOL_BYTES: usize = 64 << 20;
/// Even the smallest budget allows a request with several batches of the default maximum size.
const MIN_REQUEST_LIMIT_BYTES: usize = 4 << 20;
/// Two full responses, so that a leader that stalls in the middle of one does not hold up the others.
const MIN_FETCHED_BYTES: usize = 2 * LARGEST_BUFFER_BYTES;
/// The kernel lets each socket's buffers grow to several MiB, and cgroup v2 charges them to the
/// container. Below this budget, a hundred busy clients could fill the rest of its limit.
const MIN_BUDGET_FOR_GROWING_SOCKETS: usize = 1_000_000_000;
/// Kafka's default. The kernel doubles it.
const FIXED_SOCKET_BUFFER_BYTES: usize = 100 << 10;

/// `total_bytes` is for the broker. The other fields are for each shard.
#[derive(Clone, Copy, Debug)]
pub struct MemoryBudget {
    pub total_bytes: usize,
    /// For requests that are being received or written.
    pub frame_bytes: usize,
    /// For decoded requests, recompressed batches and responses.
    pub work_bytes: usize,
    /// For the buffers that Fetch responses are gathered in.
    pub send_bytes: usize,
    /// For what followers have fetched and not yet written.
    pub fetched_bytes: usize,
    pub read_ahead_bytes: usize,
    pub pool_bytes: usize,
    pub session_bytes: usize,
    pub compaction_bytes: usize,
    /// For appends that the journal or their segments have yet to write.
    pub journal_bytes: usize,
    /// For uploads to the remote store, and as much again for downloads.
    pub transfer_bytes: usize,
    /// Limits a request both as received and once decoded.
    pub largest_request_bytes: usize,
}

fn given(bytes: i64) -> Option<usize> {
    usize::try_from(bytes).ok().filter(|&bytes| bytes > 0)
}

impl MemoryBudget {
    /// How many shards can each have their least share. There is always room for one.
    pub fn max_shards(config: &BrokerConfig, default_bytes: usize) -> usize {
        (given(config.memory_budget_bytes).unwrap_or(default_bytes) / MIN_SHARD_BYTES).max(1)
    }

    pub fn new(config: &BrokerConfig, default_bytes: usize, shards: usize) -> Self {
        let shard = (given(config.memory_budget_bytes).unwrap_or(default_bytes) / shards)
            .clamp(MIN_SHARD_BYTES, usize::MAX / 2 / shards);
        let queued = given(config.queued_max_request_bytes).map(|bytes| bytes / shards);
        Self {
            total_bytes: shard * shards,
            frame_bytes: queued.unwrap_or(MAX_FRAME_POOL_BYTES).min(shard / 4),
            work_bytes: shard / 8,
            send_bytes: shard / 16,
            fetched_bytes: (shard / 8).clamp(MIN_FETCHED_BYTES, MAX_FRAME_POOL_BYTES),
            read_ahead_bytes: MAX_BUFFER_POOL_BYTES.min(shard / 16),
            pool_bytes: MAX_BUFFER_POOL_BYTES.min(shard / 16),
            session_bytes: shard / 16,
            compaction_bytes: shard / 16,
            journal_bytes: shard / 16,
            transfer_bytes: (shard / 32).min(2 * MAX_BUFFER_POOL_BYTES),
            largest_request_bytes: MIN_REQUEST_LIMIT_BYTES.max(shard / 8),
        }
    }

    /// The size of a client socket's two buffers, if the kernel may not choose it.
    pub fn socket_buffer_bytes(&self) -> Option<usize> {
        (self.total_bytes < MIN_BUDGET_FOR_GROWING_SOCKETS).then_some(FIXED_SOCKET_BUFFER_BYTES)
    }

    /// The default of `max.connections`: as many as fit in a quarter of the budget.
    pub fn max_connections(&self, with_tls: bool) -> usize {
        let each_bytes = match with_tls {
            true => TLS_CONNECTION_BYTES,
            false => CONNECTION_BYTES,
        };
        self.total_bytes / 4 / each_bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::server::limits::BufferPool;

    #[test]
    fn the_minimum_budget_holds_full_responses_from_two_leaders() {
        let config = BrokerConfig::default();
        let response = BufferPool::size_for(config.replica_fetch_response_max_bytes as usize);
        assert!(MemoryBudget::new(&config, 1, 8).fetched_bytes >= 2 * response);
    }
}

//! The memory budget, and how it is divided between the shards and their uses.

use crate::config::BrokerConfig;
use crate::server::connection::LARGEST_BUFFER_BYTES;

/// What an idle connection is taken to cost: its task, and the small queues that it keeps.
pub const CONNECTION_BYTES: usize = 8192;
/// With its keys, and the records that it has read too far.
const TLS_CONNECTION_BYTES: usize = 48 << 10;
const LEAST_SHARD_BYTES: usize = 16 << 20;
/// More than these would make no shard faster.
const AMPLE_FRAME_BYTES: usize = 384 << 20;
const AMPLE_BUFFER_BYTES: usize = 64 << 20;
/// Under any budget there is room for a request with several batches of the default largest size.
const LEAST_REQUEST_BYTES: usize = 4 << 20;
/// Two full responses, so that a leader that stalls in the middle of one does not hold up the others.
const LEAST_FETCHED_BYTES: usize = 2 * LARGEST_BUFFER_BYTES;

/// All but the first field are one shard's.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub total_bytes: usize,
    /// For requests that are being received or written.
    pub frame_bytes: usize,
    /// For decoded requests, recompressed batches and replies.
    pub work_bytes: usize,
    /// For the buffers that Fetch responses are gathered in.
    pub send_bytes: usize,
    /// For what followers have fetched and not yet written.
    pub fetched_bytes: usize,
    pub read_ahead_bytes: usize,
    pub pool_bytes: usize,
    pub session_bytes: usize,
    pub compaction_bytes: usize,
    /// Binds a request as it is sent, and again once it is decoded.
    pub largest_request_bytes: usize,
}

impl Budget {
    pub fn new(config: &BrokerConfig, default_bytes: usize, shards: usize) -> Self {
        let given = |bytes: i64| usize::try_from(bytes).ok().filter(|&bytes| bytes > 0);
        let shard = (given(config.memory_budget_bytes).unwrap_or(default_bytes) / shards)
            .clamp(LEAST_SHARD_BYTES, usize::MAX / 2 / shards);
        let queued = given(config.queued_max_request_bytes).map(|bytes| bytes / shards);
        Self {
            total_bytes: shard * shards,
            frame_bytes: queued.unwrap_or(AMPLE_FRAME_BYTES).min(shard / 4),
            work_bytes: shard / 8,
            send_bytes: shard / 16,
            fetched_bytes: (shard / 8).clamp(LEAST_FETCHED_BYTES, AMPLE_FRAME_BYTES),
            read_ahead_bytes: AMPLE_BUFFER_BYTES.min(shard / 16),
            pool_bytes: AMPLE_BUFFER_BYTES.min(shard / 16),
            session_bytes: shard / 16,
            compaction_bytes: shard / 16,
            largest_request_bytes: LEAST_REQUEST_BYTES.max(shard / 8),
        }
    }

    /// How many there is room for.
    pub fn connections(&self, with_tls: bool) -> usize {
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
    use crate::server::connection::Buffers;

    #[test]
    fn the_least_budget_holds_full_responses_from_two_leaders() {
        let config = BrokerConfig::default();
        let response = Buffers::size_for(config.replica_fetch_response_max_bytes as usize);
        assert!(Budget::new(&config, 1, 8).fetched_bytes >= 2 * response);
    }
}

//! What a broker asks of the leader of another partition on behalf of share groups.

use serde::{Deserialize, Serialize};

use crate::coordinator::share::{ShareKey, ShareState, StateCall};
use crate::protocol::ErrorCode;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum LeaderCall {
    /// For a partition of `__share_group_state`.
    State(ShareKey, StateCall),
    /// A record batch for a dead-letter topic, in base64.
    DeadLetters(String),
}

/// Only `Load` and `Describe` give a state.
pub type LeaderReply = Result<Option<ShareState>, ErrorCode>;

/// Whether a call may succeed if it is repeated, with newer metadata.
pub fn is_transient(code: ErrorCode) -> bool {
    use ErrorCode::*;
    !matches!(code, FencedLeaderEpoch | FencedStateEpoch)
        && (code.is_retriable() || code == BrokerNotAvailable)
}

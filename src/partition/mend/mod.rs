//! Mends a damaged log with batches from the partition's other replicas.

mod offline;
mod online;
mod peers;

use std::time::Duration;

pub(super) use self::offline::mend_offline_log;
pub(super) use self::online::{must_give_up_log, start_mending};
pub use self::peers::ANY_REPLICA;
pub(super) use self::peers::read_for_peer;

/// The backoff after an attempt in which no peer could supply the missing batches.
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(5);

//! The state that all shards of a broker share.

use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::auth::PasswordVerifier;
use super::limits::{ConnectionLimiter, MemoryBudget, SharedQuotaTracker};
use crate::config::BrokerConfig;
use crate::partition::SharedState;
use crate::quorum::Control;
use crate::remote::Bucket;
use crate::runtime::{IsolatedDisk, Mailbox};
use crate::security::Listeners;
use crate::storage::data_dir::LogDirInfo;

/// Immutable, but for atomic counters and a few briefly locked tables.
pub struct Node {
    pub config: Arc<BrokerConfig>,
    pub metadata_dir: PathBuf,
    pub log_dirs: Vec<LogDirInfo>,
    pub records_homes: bool,
    /// One for each of `log_dirs` if there are several, and otherwise none.
    pub isolated_disks: Vec<Arc<IsolatedDisk>>,
    pub control: Control,
    /// Indexed by shard, as are the next two.
    pub mailboxes: Vec<Mailbox>,
    pub connection_counts: Vec<AtomicUsize>,
    pub busy_fractions: Mutex<Vec<f64>>,
    pub budget: MemoryBudget,
    pub connection_limiter: Arc<ConnectionLimiter>,
    pub quota_tracker: SharedQuotaTracker,
    pub fetch_sessions: AtomicUsize,
    pub share_sessions: AtomicUsize,
    pub replicas: Arc<SharedState>,
    pub remote_store: Option<Bucket>,
    pub listeners: Listeners,
    pub passwords: PasswordVerifier,
}

impl Node {
    /// How much of the time each shard is awake, by the last window and the connections' moves since.
    pub fn busy_fractions(&self) -> MutexGuard<'_, Vec<f64>> {
        (self.busy_fractions.lock()).unwrap_or_else(PoisonError::into_inner)
    }
}

//! The options of a run that are not part of its workload.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::local_broker::LocalBroker;
use crate::client::ConnectionConfig;

/// Where and how a workload is run.
pub struct RunSetup {
    /// Its request timeout is also how long to wait for a broker that makes no progress.
    pub connection: ConnectionConfig,
    pub broker: LocalBroker,
    /// The broker and its data are deleted when the run ends, so its topics need no deleting.
    pub broker_is_disposable: bool,
    /// One thread of the generator runs on each.
    pub cores: Vec<usize>,
    pub topic: Option<String>,
    pub keep: bool,
    pub histogram_log: Option<PathBuf>,
    /// Set by a signal. The first ends the writing, and a second the reading.
    pub interrupted: Arc<AtomicBool>,
}

impl RunSetup {
    pub(super) fn is_interrupted(&self) -> bool {
        self.interrupted.load(Relaxed)
    }
}

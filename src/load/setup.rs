//! The options of a run that are not part of its workload.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::Token;
use super::local_broker::LocalBroker;
use crate::client::ConnectionConfig;

/// Where and how a workload is run.
#[derive(Clone)]
pub struct RunSetup {
    /// Its request timeout is also how long to wait for a broker that makes no progress.
    pub connection: ConnectionConfig,
    pub broker: LocalBroker,
    /// The broker and its data are deleted when the run ends, so its topics need no deleting.
    pub broker_is_disposable: bool,
    /// One thread of the generator runs on each.
    pub cores: Vec<usize>,
    /// The addresses of the workers that make the load instead, and their token.
    pub workers: Option<(Vec<String>, Token)>,
    pub topic: Option<String>,
    pub keep: bool,
    pub histogram_log: Option<PathBuf>,
    /// Set by a signal. The first ends the writing, and a second the reading.
    pub interrupted: Arc<AtomicBool>,
}

impl RunSetup {
    /// For a broker of which only the address is known.
    pub fn new(connection: ConnectionConfig, cores: Vec<usize>) -> Self {
        Self {
            connection,
            broker: LocalBroker::default(),
            broker_is_disposable: false,
            cores,
            workers: None,
            topic: None,
            keep: false,
            histogram_log: None,
            interrupted: Arc::default(),
        }
    }

    pub(super) fn is_interrupted(&self) -> bool {
        self.interrupted.load(Relaxed)
    }
}

//! The metadata in a stopped node's directory.

use std::io;
use std::sync::Arc;

use super::error::QuorumStartError;
use super::journal_check;
use super::store::RaftLog;
use super::types::RaftId;
use crate::config::BrokerConfig;
use crate::metadata::ClusterImage;
use crate::storage::DataDir;

/// The state at the end of the node's log, committed or not.
pub struct StoredMetadata {
    pub image: ClusterImage,
    /// Each with its `HOST:PORT`, which is empty for a lone broker.
    pub voters: Vec<(RaftId, String)>,
    /// Of the last entry.
    pub term: u64,
    pub index: u64,
}

impl StoredMetadata {
    /// Refuses what a start would refuse, and writes nothing. This blocks.
    pub fn read(data_dir: &DataDir, config: &Arc<BrokerConfig>) -> Result<Self, QuorumStartError> {
        journal_check::check(data_dir, config.is_alone())?;
        let path = data_dir.metadata_path();
        let read = || {
            let log = RaftLog::read(&path).map_err(io::Error::other)?;
            let (image, members) = log.apply_all(ClusterImage::empty(config.clone()))?;
            let located = |id| Some((id, members.get_node(&id)?.addr.clone()));
            let last = log.last_log_id();
            Ok(Self {
                image,
                voters: members.voter_ids().filter_map(located).collect(),
                term: last.map_or(0, |it| it.committed_leader_id().term),
                index: last.map_or(0, |it| it.index()),
            })
        };
        read().map_err(|cause| QuorumStartError::Metadata { path, cause })
    }
}

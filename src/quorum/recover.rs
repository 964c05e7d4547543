//! `hayase cluster recover`: makes a stopped node the only voter of its cluster, and excludes the
//! cluster's other nodes.
//!
//! The cluster keeps its id. A [`Recovered`] record distinguishes it from the cluster before the
//! recovery, and every message between nodes carries the sender's latest such record.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::unix::fs::{MetadataExt, fchown};
use std::sync::Arc;

use openraft::{BasicNode, Membership, StoredMembership};
use tracing::warn;

use super::journal;
use super::journal_check;
use super::member::LocalMember;
use super::state::QuorumState;
use super::state_file::JournalPosition;
use super::store::{RaftLog, Snapshot, first_frames};
use super::types::{LogId, MetadataBatch, RaftId, SnapshotMeta, Term, Vote};
use super::wire::{NodeStatus, QuorumCall, QuorumReply, QuorumRequest};
use crate::metadata::record::Recovered;
use crate::metadata::{ClusterImage, Outcome, Record, RecoveredMetadata, Refusal};
use crate::protocol::{ErrorCode, NodeId};
use crate::storage::DataDir;

/// What a recovery would do to a data directory.
pub struct QuorumRecovery<'a> {
    data_dir: &'a DataDir,
    /// The metadata as the directory has it, committed or not.
    pub before: ClusterImage,
    pub after: RecoveredMetadata,
    pub voters: BTreeSet<NodeId>,
    /// The records of the last change, the only one that may not have been committed.
    pub last_change: Arc<[Record]>,
    /// Whether the directory once had later metadata.
    pub is_outdated: bool,
    /// False for a single broker, or an already recovered one, that can start without a recovery.
    pub is_needed: bool,
    /// The new snapshot's log id, which is above any that the directory has had.
    last: LogId,
}

impl<'a> QuorumRecovery<'a> {
    /// Writes nothing.
    pub fn plan(data_dir: &'a DataDir) -> io::Result<Self> {
        let log = RaftLog::read(&data_dir.metadata_path()).map_err(io::Error::other)?;
        let (before, members) = log.apply_all(ClusterImage::empty(Arc::default()))?;
        if before.cluster_id().is_empty() {
            return Err(io::Error::other(
                "it belongs to no cluster yet; recover from another node",
            ));
        }
        if before.node(data_dir.node()).is_some_and(|it| !it.is_broker)
            && before.topics().next().is_some()
        {
            return Err(io::Error::other(
                "it is a dedicated controller's, which holds no partitions; recover from a broker",
            ));
        }
        let node_id = RaftId {
            node: data_dir.node(),
            directory: data_dir.id(),
        };
        let reached = JournalPosition::read(&data_dir.quorum_state_path());
        let term = log.position().term.max(reached.term) + 1;
        let broker_epoch = data_dir.clean_shutdown_epoch().unwrap_or(0).unsigned_abs();
        let index = log.end().max(reached.log_end).max(broker_epoch);
        let is_outdated = journal_check::is_outdated(&log, data_dir);
        let has_others = members.nodes().any(|(id, _)| *id != node_id);
        Ok(Self {
            after: RecoveredMetadata::plan(&before, node_id.node, |topic, index| {
                data_dir.has_partition(&topic.name, index, topic.id)
            }),
            voters: members.voter_ids().map(|id| id.node).collect(),
            last_change: log.last_change(),
            is_needed: is_outdated || has_others || before.has_several_brokers(),
            last: LogId::new(Term { term, node_id }, index),
            data_dir,
            before,
            is_outdated,
        })
    }

    /// Replaces the journal with one rename, so that the recovery is atomic.
    pub fn execute(&self) -> io::Result<()> {
        let leader_id = *self.last.committed_leader_id();
        let nodes = BTreeMap::from([(leader_id.node_id, BasicNode::new(""))]);
        let voters = vec![BTreeSet::from([leader_id.node_id])];
        let members = Membership::new(voters, nodes).map_err(io::Error::other)?;
        let meta = SnapshotMeta {
            last_log_id: Some(self.last),
            last_membership: StoredMembership::new(Some(self.last), members),
        };
        let snapshot = MetadataBatch(self.after.image.to_records().into());
        let committed = true;
        let frames = first_frames(
            Vote {
                leader_id,
                committed,
            },
            Snapshot { meta, snapshot },
        );
        let path = self.data_dir.metadata_path();
        let old = path.metadata()?;
        let file = journal::replace(&path, &frames)?;
        // The command may run as root, and only the file's owner can read it.
        fchown(&file, Some(old.uid()), Some(old.gid()))?;
        file.sync_all()
    }
}

/// How many recoveries a node knows of.
pub fn generation(recovery: Option<&Recovered>) -> u32 {
    recovery.map_or(0, |recovery| recovery.generation)
}

/// The message for a `node` that `recovery` has excluded.
pub fn exclusion(node: NodeId, recovery: &Recovered) -> String {
    format!(
        "the cluster was recovered on node {} with `hayase cluster recover`, and the data directory \
         of node {node} is no part of that; move it away, and start the node with an empty one",
        recovery.node
    )
}

impl QuorumState {
    /// Answers a node that `recovery` has excluded, so that the node stops with the reason.
    ///
    /// Such nodes may have a majority among themselves, and would ignore a plain refusal. So this
    /// node claims to be their controller, which makes them join it or send it their heartbeats.
    pub fn reject_excluded_node(
        &self,
        member: &LocalMember,
        request: QuorumRequest,
        recovery: &Recovered,
    ) -> QuorumReply {
        let reason = exclusion(request.from.node, recovery);
        if self.may_log_refusal() {
            warn!("refused node {}: {reason}", request.from.node);
        }
        match (request.call, request.to) {
            (QuorumCall::Hello, _) => QuorumReply::Hello(NodeStatus {
                leader: Some((self.id, self.address.clone())),
                ..self.status(member)
            }),
            (QuorumCall::Join { .. }, _) => QuorumReply::MustStop(reason),
            (QuorumCall::Append { vote, .. }, Some(node_id)) => {
                let term = Vote::from(vote).leader_id.term + 1;
                let higher = Vote {
                    leader_id: Term { term, node_id },
                    committed: true,
                };
                QuorumReply::Vote((&higher).into())
            }
            (QuorumCall::Submit { .. }, _) => QuorumReply::Decided {
                outcome: Outcome::Refused(Refusal::new(ErrorCode::InconsistentClusterId, reason)),
                version: 0,
            },
            _ => QuorumReply::Refused(reason),
        }
    }
}

//! The file that `hayase migrate from-kafka` leaves for a node's first start, and the founding of a
//! cluster from it.
//!
//! Kafka stores no high watermark, so no controller knows whether its copy of the metadata is the
//! latest. The voters compare their copies as Kafka's own election would. The winner installs its
//! copy as the new cluster's first snapshot, and Raft brings that to every other node.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;

use openraft::{BasicNode, Membership, StoredMembership};
use rkyv::{Archive, Deserialize, Serialize};

use super::journal;
use super::store::{RaftLog, Snapshot, first_frames};
use super::types::{LogId, MetadataBatch, RaftId, SnapshotMeta, Term, Vote};
use super::wire::{ImportStatus, KraftPosition};
use crate::metadata::Record;
use crate::metadata::record::{ClusterCreated, ClusterNamed, Envelope, decode, encode};
use crate::protocol::{NodeId, TopicId};
use crate::storage::DataDir;
use crate::storage::data_dir::names::IMPORT;
use crate::storage::data_dir::{read_if_exists, sync_parent_dir};
use crate::storage::snapshot::{decode_checksummed, encode_checksummed};

const VERSION: i16 = 1;

#[derive(Archive, Serialize, Deserialize, Debug)]
pub struct Import {
    /// Kafka's.
    pub cluster_id: String,
    /// Only a voter's copy is kept.
    pub metadata: Option<ImportedMetadata>,
}

#[derive(Archive, Serialize, Deserialize, Debug)]
pub struct ImportedMetadata {
    pub position: KraftPosition,
    /// The node id and `HOST:PORT` of each voter of a dynamic quorum.
    pub voters: Vec<(i32, String)>,
    pub records: Vec<Envelope>,
}

impl Import {
    pub fn encode(&self) -> Vec<u8> {
        encode_checksummed(VERSION, |out| out.extend(encode(self)))
    }

    /// The import in this metadata directory. This blocks.
    pub fn read(dir: &Path) -> io::Result<Option<Self>> {
        let parse = |bytes: Vec<u8>| {
            let body = decode_checksummed(VERSION, &bytes).map_err(io::Error::other)?;
            decode(body).map_err(io::Error::other)
        };
        read_if_exists(&dir.join(IMPORT))?.map(parse).transpose()
    }

    /// Call once the journal has the cluster's metadata. This blocks.
    pub(super) fn remove(dir: &Path) -> io::Result<()> {
        let path = dir.join(IMPORT);
        std::fs::remove_file(&path).and_then(|()| sync_parent_dir(&path))
    }

    pub(super) fn status(&self) -> ImportStatus {
        ImportStatus {
            cluster_id: self.cluster_id.clone(),
            position: self.metadata.as_ref().map(|it| it.position),
        }
    }

    pub(super) fn voters(&self) -> &[(i32, String)] {
        self.metadata.as_ref().map_or(&[], |it| &it.voters)
    }

    /// Whether the cluster with this internal id was founded from the same Kafka cluster.
    pub(super) fn is_of(&self, cluster: &str) -> bool {
        (cluster.rsplit_once('.')).is_some_and(|(kafka_id, _)| kafka_id == self.cluster_id)
    }

    /// Gives a lone broker its first metadata, before Raft starts. This blocks.
    pub(super) fn found_alone(&self, data_dir: &DataDir) -> io::Result<()> {
        let path = data_dir.metadata_path();
        if !RaftLog::read(&path).map_err(io::Error::other)?.is_empty() {
            return Ok(());
        }
        let (node, directory) = (data_dir.node(), data_dir.id());
        let only_voter = BTreeMap::from([(RaftId { node, directory }, BasicNode::new(""))]);
        let (vote, snapshot) = self.to_snapshot(only_voter)?;
        journal::replace(&path, &first_frames(vote, snapshot)).map(drop)
    }

    /// The first snapshot of a cluster with these voters, and a vote of the snapshot's term.
    pub(super) fn to_snapshot(
        &self,
        voters: BTreeMap<RaftId, BasicNode>,
    ) -> io::Result<(Vote, Snapshot)> {
        let imported = self.metadata.as_ref().ok_or_else(|| {
            io::Error::other("the node was no controller in Kafka, so it cannot start alone")
        })?;
        // Clients see Kafka's id. The nodes add a random part, to tell one take-over from the next.
        let (name, unique) = (self.cluster_id.clone(), TopicId::random());
        let cluster_id = format!("{name}.{unique}");
        let mut records = vec![
            ClusterCreated { cluster_id }.into(),
            ClusterNamed { name }.into(),
        ];
        let mut index = 0;
        for envelope in &imported.records {
            let record = envelope.to_record().map_err(io::Error::other)?;
            if let Record::KafkaOrigin(origin) = &record {
                index = origin.first_index;
            }
            records.push(record);
        }
        // Kafka wrote this term, so none of the voters leads in it.
        let node_id = RaftId {
            node: NodeId(-1),
            ..RaftId::default()
        };
        let leader_id = Term { term: 1, node_id };
        let last = Some(LogId::new(leader_id, index));
        let ids = vec![BTreeSet::from_iter(voters.keys().copied())];
        let members = Membership::new(ids, voters).map_err(io::Error::other)?;
        let meta = SnapshotMeta {
            last_log_id: last,
            last_membership: StoredMembership::new(last, members),
        };
        let (snapshot, committed) = (MetadataBatch(records.into()), true);
        Ok((
            Vote {
                leader_id,
                committed,
            },
            Snapshot { meta, snapshot },
        ))
    }
}

//! Kafka's files in a log directory, beside the partition folders.

use std::path::{Path, PathBuf};

use uuid::Uuid;

use super::error::{AtPath, MigrateError};
use crate::protocol::{NodeId, TopicId};
use crate::storage::data_dir::names::{META, META_MARK};
use crate::storage::data_dir::{last_value, read_if_exists};
use crate::storage::kafka::FileEdit;

pub const METADATA_LOG: &str = "__cluster_metadata-0";
pub const BOOTSTRAP: &str = "bootstrap.checkpoint";
pub const CLEAN_SHUTDOWN: &str = ".kafka_cleanshutdown";
pub const CLEANER_CHECKPOINT: &str = "cleaner-offset-checkpoint";
pub const LOCK: &str = ".lock";

/// Where a take-over keeps one of Kafka's files.
pub fn backup(dir: &Path, name: &str) -> PathBuf {
    dir.join(name).with_added_extension("kafka")
}

/// The contents of Kafka's `meta.properties`.
#[derive(Clone, Debug)]
pub struct MetaProperties {
    pub cluster_id: String,
    pub node: NodeId,
    pub directory: Uuid,
}

impl MetaProperties {
    /// The file's bytes, if it is Kafka's own: it exists, and Hayase has not written it.
    pub fn read(dir: &Path) -> Result<Option<Vec<u8>>, MigrateError> {
        let path = dir.join(META);
        let bytes = read_if_exists(&path).at(&path)?;
        Ok(bytes.filter(|bytes| !bytes.starts_with(META_MARK.as_bytes())))
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, &'static str> {
        let value = |key| last_value(bytes, key);
        match &*value("version") {
            "1" => {}
            "" | "0" => {
                return Err("it is from a cluster with ZooKeeper; migrate that to KRaft first");
            }
            _ => return Err("it has a version that Kafka 3.9 to 4.4 do not write"),
        }
        let cluster_id = Some(value("cluster.id")).filter(|id| !id.is_empty());
        let directory = match &*value("directory.id") {
            // Kafka adds the id at its next start, and any will do.
            "" => Some(TopicId::random()),
            given => TopicId::parse(given),
        };
        Ok(Self {
            cluster_id: cluster_id.ok_or("it has no cluster.id")?,
            node: NodeId(
                value("node.id")
                    .parse()
                    .or(Err("it has no valid node.id"))?,
            ),
            directory: directory.ok_or("it has no valid directory.id")?.0,
        })
    }

    pub fn to_text(&self) -> String {
        let (node, directory) = (self.node, TopicId(self.directory));
        let cluster_id = self.cluster_id.replace('\\', "\\\\");
        format!("version=1\ncluster.id={cluster_id}\nnode.id={node}\ndirectory.id={directory}\n")
    }

    /// Replaces the file with one that Kafka fails on, and that `kafka-storage.sh format` does not
    /// take for an empty directory's.
    pub fn poison(dir: &Path) -> FileEdit {
        let version = "none; Hayase has this directory, see hayase migrate to-kafka";
        FileEdit::commit(dir.join(META), format!("{META_MARK}version={version}\n"))
    }
}

/// `Some` if Kafka stopped cleanly in this directory, with its broker epoch or -1.
pub fn read_clean_shutdown(dir: &Path) -> Result<Option<i64>, MigrateError> {
    let path = dir.join(CLEAN_SHUTDOWN);
    let epoch = |bytes: Vec<u8>| {
        let marker: serde_json::Value = serde_json::from_slice(&bytes).unwrap_or_default();
        marker["brokerEpoch"].as_i64().unwrap_or(-1)
    };
    Ok(read_if_exists(&path).at(&path)?.map(epoch))
}

/// Tells Kafka that the logs need no recovery. With the epoch of the broker's registration, it also
/// tells the controller that they have lost nothing.
pub fn write_clean_shutdown(dir: &Path, broker_epoch: Option<i64>) -> FileEdit {
    let marker = serde_json::json!({"version": 0, "brokerEpoch": broker_epoch.unwrap_or(-1)});
    FileEdit::write(dir.join(CLEAN_SHUTDOWN), marker.to_string())
}

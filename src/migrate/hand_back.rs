//! Hands one of our nodes to Kafka. On a node that has not joined a cluster since its take-over,
//! that is an undo.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::error::{AtPath, MigrateError};
use super::kafka_files::{
    BOOTSTRAP, CLEAN_SHUTDOWN, METADATA_LOG, MetaProperties, backup, write_clean_shutdown,
};
use super::kraft::{self, KraftVoter};
use super::logs::{self, LogDir};
use super::node::{NodeDirs, on_shard};
use super::redo::{Direction, Redo, count_step};
use super::report::{Report, Summary, count_metadata};
use super::{export, replicas};
use crate::config::BrokerConfig;
use crate::metadata::ClusterImage;
use crate::protocol::PartitionId;
use crate::quorum::{Import, RaftId, StoredMetadata, split_address};
use crate::runtime::canonical_host_name;
use crate::storage::data_dir::names::{META, MIGRATION, QUORUM_STATE};
use crate::storage::data_dir::{names_in, partitions_in};
use crate::storage::kafka::FileEdit;
use crate::storage::{DataDir, replica_dirs};

pub struct HandBack {
    pub report: Report,
    dirs: NodeDirs,
    /// It holds the locks.
    data_dir: DataDir,
    image: ClusterImage,
    /// The edits that give the node Kafka's metadata.
    metadata: Vec<FileEdit>,
}

impl HandBack {
    /// Writes nothing.
    pub fn plan(config: Arc<BrokerConfig>, dirs: &NodeDirs) -> Result<Self, MigrateError> {
        let data_dir = DataDir::open_existing(&dirs.metadata).map_err(MigrateError::new)?;
        check_settings(&config, dirs, &data_dir)?;
        let stored = StoredMetadata::read(&data_dir, &config).map_err(MigrateError::new)?;
        let folder = dirs.metadata.join(METADATA_LOG);
        let mut metadata = vec![FileEdit::remove_file(folder.clone())];
        let (mut report, is_controller) = (Report::default(), config.has_role("controller"));
        report
            .actions
            .push("close each log, and write Kafka's checkpoints".to_owned());

        let (cluster_id, in_cluster) = if stored.image.cluster_id().is_empty() {
            let import = Import::read(&dirs.metadata).at(&dirs.metadata)?;
            let import = import
                .ok_or("it belongs to no cluster yet")
                .at(&dirs.metadata)?;
            // A broker fetches the metadata anew, which is right whether or not the others have run.
            let kept = [METADATA_LOG, BOOTSTRAP]
                .into_iter()
                .skip((!is_controller).into());
            metadata.extend(kept.map(|name| {
                FileEdit::rename(backup(&dirs.metadata, name), dirs.metadata.join(name))
            }));
            report
                .actions
                .push("undo the take-over, since this node has joined no cluster".to_owned());
            if is_controller && config.voter_count() > 1 {
                let note = "if Hayase has served on other nodes, start it here before you go on";
                report.notes.push(note.to_owned());
            }
            (import.cluster_id, Vec::new())
        } else {
            replicas::check(&stored.image, &data_dir)?;
            report.notes.extend((!config.is_alone()).then(|| {
                "damage in a log shows only under --execute. Convert brokers before controllers, so \
                 that Hayase can still mend it, and start no Kafka until every node is done"
                    .to_owned()
            }));
            let kafka = export::to_kafka(&stored.image, &mut report.notes)?;
            if is_controller {
                let (log, quorum) = export::epochs(&stored.image, stored.term, stored.index)?;
                let voters = dynamic_voters(&config, &stored)?;
                metadata.extend(kraft::create_folder(&folder, &kafka, &voters, log, quorum)?);
                report.actions.push(format!(
                    "write a new metadata log for Kafka, in epoch {log}"
                ));
            }
            (
                stored.image.public_cluster_id().to_owned(),
                count_metadata(&kafka),
            )
        };
        // A broker's is empty.
        metadata.push(FileEdit::create_dir(folder));
        report
            .actions
            .push("remove Hayase's own files; no segment is copied".to_owned());
        let replicas = data_dir.partitions().at(&dirs.metadata)?.len();
        report.summary = Summary {
            cluster_id,
            node: config.node_id.0,
            is_controller,
            in_cluster,
            on_node: vec![(dirs.logs.len(), "log dir"), (replicas, "replica")],
        };
        Ok(Self {
            report,
            dirs: dirs.clone(),
            data_dir,
            image: stored.image,
            metadata,
        })
    }

    pub fn execute(self) -> Result<(), MigrateError> {
        let clean_epoch = self.data_dir.clean_shutdown_epoch();
        let log_dirs = self.dirs.logs.iter().map(|path| self.log_dir(path));
        let (log_dirs, image) = (log_dirs.collect::<Result<Vec<_>, _>>()?, self.image.clone());
        count_step();
        let mut edits = on_shard(move || async move {
            let mut edits = Vec::new();
            for dir in &log_dirs {
                edits.extend(logs::release_all(dir, &image).await?);
                edits.push(write_clean_shutdown(&dir.path, clean_epoch));
            }
            Ok(edits)
        })?;
        edits.extend(self.metadata.iter().cloned());
        let mut removals = Vec::new();
        for dir in self.dirs.all() {
            let own = names_in(dir)
                .at(dir)?
                .into_iter()
                .filter(|name| is_own_file(name));
            removals.extend(own.map(|name| FileEdit::remove_file(dir.join(name))));
            let backups = [META, BOOTSTRAP, CLEAN_SHUTDOWN].map(|name| backup(dir, name));
            removals.extend(
                backups
                    .into_iter()
                    .filter(|it| it.exists())
                    .map(FileEdit::remove_file),
            );
            // Kafka does not start beside a folder that is not a partition's.
            removals.push(FileEdit::remove_dir(backup(dir, METADATA_LOG)));
        }
        let poisons = self.dirs.all().map(MetaProperties::poison).collect();
        // The last edit, in the metadata directory, is the one after which Kafka starts.
        let identities = self.dirs.all().rev().map(|dir| self.meta_properties(dir));
        let redo = Redo {
            direction: Direction::ToKafka,
            dirs: self.dirs.all().map(PathBuf::from).collect(),
            phases: vec![poisons, edits, removals, identities.collect()],
        };
        redo.execute()
    }

    fn log_dir(&self, path: &Path) -> Result<LogDir, MigrateError> {
        let mut outdated = partitions_in(path).at(path)?;
        outdated.retain(|(name, index)| {
            let id = self.image.topic_id(name).map(|topic| PartitionId {
                topic,
                index: *index,
            });
            id.is_some_and(|id| {
                self.data_dir
                    .home_of(name, id)
                    .is_none_or(|it| it.path != path)
            })
        });
        Ok(LogDir {
            path: path.to_owned(),
            clean_shutdown: self.data_dir.clean_shutdown_epoch().is_some(),
            outdated,
        })
    }

    /// A directory keeps its id in both brokers. The voters of a dynamic quorum are known by theirs.
    fn meta_properties(&self, dir: &Path) -> FileEdit {
        let listed = self.data_dir.log_dirs().find(|it| it.path == dir);
        let meta = MetaProperties {
            cluster_id: self.report.summary.cluster_id.clone(),
            node: self.data_dir.node(),
            directory: listed.map_or(self.data_dir.id(), |it| it.id),
        };
        FileEdit::commit(dir.join(META), meta.to_text())
    }
}

/// Kafka will go by the settings, so they must describe what Hayase has.
fn check_settings(
    config: &BrokerConfig,
    dirs: &NodeDirs,
    data_dir: &DataDir,
) -> Result<(), MigrateError> {
    if data_dir.node() != config.node_id {
        let problem = format!(
            "it belongs to node {}, and node.id is {}",
            data_dir.node(),
            config.node_id
        );
        return Err(problem).at(&dirs.metadata);
    }
    if let Some(used) = data_dir
        .log_dirs()
        .find(|used| dirs.all().all(|dir| dir != used.path))
        && config.is_broker()
    {
        return Err("Hayase has used this directory, and log.dirs lacks it").at(&used.path);
    }
    let is_new = |dir: &&Path| data_dir.log_dirs().all(|used| used.path != *dir);
    match dirs.all().skip(1).find(is_new) {
        Some(new) => Err("Hayase has not used this directory; leave it out of log.dirs").at(new),
        None => Ok(()),
    }
}

/// Empty if the settings list the voters.
fn dynamic_voters(
    config: &BrokerConfig,
    stored: &StoredMetadata,
) -> Result<Vec<KraftVoter>, MigrateError> {
    if !config.controller_quorum_voters.is_empty() {
        return Ok(Vec::new());
    }
    let to_kafka = |(id, address): &(RaftId, String)| {
        // A lone broker stores no address.
        let own = || {
            let listener = config.controller_listener()?;
            Some(config.controller_address(listener.port, &[], canonical_host_name))
        };
        let (host, port) = split_address(address).or_else(own).ok_or_else(|| {
            MigrateError::new("Kafka needs a controller listener; set controller.listener.names")
        })?;
        Ok(KraftVoter {
            node: id.node.0,
            directory: id.directory.into_bytes(),
            endpoints: vec![(config.controller_listener_name(), host, port)],
        })
    };
    stored.voters.iter().map(to_kafka).collect()
}

/// Whether only Hayase keeps a file of this name beside the partition folders.
fn is_own_file(name: &str) -> bool {
    let prefixes = [
        "hayase.",
        ".hayase_",
        "journal.",
        "synced-offsets.",
        "scrub-offset-checkpoint",
        replica_dirs::FILE,
    ];
    name != MIGRATION && (name == QUORUM_STATE || prefixes.iter().any(|it| name.starts_with(it)))
}

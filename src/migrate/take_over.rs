//! Plans the take-over of one of Kafka's nodes. Nothing here writes.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use uuid::Uuid;

use super::error::{AtPath, MigrateError};
use super::folders::{self, KafkaLogDir};
use super::import;
use super::kafka_files::{
    BOOTSTRAP, CLEAN_SHUTDOWN, METADATA_LOG, MetaProperties, backup, read_clean_shutdown,
};
use super::kraft::{self, KraftLog};
use super::node::{NodeDirs, check_owner, on_shard};
use super::redo::{Direction, Redo};
use super::report::{Report, Summary, count_metadata};
use crate::config::BrokerConfig;
use crate::quorum::{Import, ImportedMetadata, KraftPosition, address};
use crate::storage::data_dir::names::{self, IMPORT, META, METADATA};
use crate::storage::data_dir::{clean_shutdown_text, identity_files};
use crate::storage::kafka::FileEdit;

/// One of Kafka's directories, with its `meta.properties` as read and as parsed.
struct Formatted<'a> {
    path: &'a Path,
    bytes: Vec<u8>,
    meta: MetaProperties,
}

pub fn plan(config: Arc<BrokerConfig>, dirs: &NodeDirs) -> Result<(Report, Redo), MigrateError> {
    let formatted = read_meta_properties(&config, dirs)?;
    let (cluster_id, node) = (formatted[0].meta.cluster_id.clone(), config.node_id);
    let id_of = |path: &Path| -> Uuid {
        let found = formatted.iter().find(|dir| dir.path == path);
        found.expect("every directory was read").meta.directory
    };
    let log = kraft::read_folder(&dirs.metadata.join(METADATA_LOG))?;
    let mut notes = Vec::new();
    let metadata = import_metadata(&config, &log, &mut notes)?;
    let is_voter = metadata.is_some();

    let mut log_dirs = Vec::new();
    for path in &dirs.logs {
        let (id, clean_shutdown) = (id_of(path), read_clean_shutdown(path)?);
        let path = path.clone();
        log_dirs.push(KafkaLogDir {
            path,
            id,
            clean_shutdown,
        });
    }
    // The controller trusts a broker's logs only if all of them were closed by one run.
    let epochs = BTreeSet::from_iter(log_dirs.iter().map(|dir| dir.clean_shutdown));
    let clean_epoch = epochs
        .first()
        .copied()
        .flatten()
        .filter(|it| epochs.len() == 1 && *it >= 0);
    if config.is_broker() && epochs.contains(&None) {
        notes.push("Kafka did not stop cleanly, so the end of each log was checked".to_owned());
    }
    let (in_cluster, image) = (count_metadata(&log.image), log.image);
    let is_only_voter = config.voter_count() == 1 && log.voters.len() <= 1 && is_voter;
    let adopted = on_shard(move || folders::adopt_all(config, log_dirs, image))?;
    if is_only_voter && adopted.replicas > 0 && log.end.0 == 0 {
        let problem = "it is empty, and no other controller has a copy";
        return Err(problem).at(&dirs.metadata.join(METADATA_LOG));
    }
    notes.extend(adopted.notes);

    let logs = Vec::from_iter(dirs.logs.iter().map(|path| (&**path, id_of(path))));
    let identities = identity_files(node, (&dirs.metadata, id_of(&dirs.metadata)), &logs);
    let mut own_files = adopted.edits;
    own_files.extend(
        identities
            .into_iter()
            .map(|(path, text)| FileEdit::write(path, text)),
    );
    own_files.extend(clean_epoch.map(|epoch| {
        FileEdit::write(
            dirs.metadata.join(names::CLEAN_SHUTDOWN),
            clean_shutdown_text(epoch),
        )
    }));
    let import = Import {
        cluster_id: cluster_id.clone(),
        metadata,
    };
    own_files.push(FileEdit::write_private(
        dirs.metadata.join(IMPORT),
        import.encode(),
    ));
    // Kafka cannot create its metadata log, even after a tool has formatted the directory anew.
    let notice = "Hayase has this directory. To give it back, run `hayase migrate to-kafka`.\n";
    own_files.push(FileEdit::write(dirs.metadata.join(METADATA_LOG), notice));

    let redo = Redo {
        direction: Direction::FromKafka,
        dirs: dirs.all().map(PathBuf::from).collect(),
        phases: vec![[fence(&formatted), adopted.renames].concat(), own_files],
    };
    let mut actions = vec![
        "keep Kafka from starting here, and give its own files the suffix .kafka".to_owned(),
        "start a new, empty segment in each log; no segment is copied".to_owned(),
    ];
    actions.extend(is_voter.then(|| {
        let (epoch, end) = (log.epoch, log.end);
        format!("offer this copy of the metadata (epoch {epoch}, offset {end}) at the first start")
    }));
    let summary = Summary {
        cluster_id,
        node: node.0,
        is_controller: is_voter,
        in_cluster,
        on_node: vec![
            (dirs.logs.len(), "log dir"),
            (adopted.replicas, "replica"),
            (adopted.size_bytes as usize, "byte"),
        ],
    };
    let report = Report {
        summary,
        notes,
        actions,
    };
    Ok((report, redo))
}

/// Each directory, that of the metadata first. Fails unless they are all this node's.
fn read_meta_properties<'a>(
    config: &BrokerConfig,
    dirs: &'a NodeDirs,
) -> Result<Vec<Formatted<'a>>, MigrateError> {
    let mut all: Vec<Formatted<'_>> = Vec::new();
    for path in dirs.all() {
        let file = path.join(META);
        let missing = format!("it has no {META} of Kafka's; mount its disk, or correct log.dirs");
        let bytes = MetaProperties::read(path)?.ok_or(missing).at(path)?;
        check_owner(&file, &file.metadata().at(&file)?)?;
        let meta = MetaProperties::parse(&bytes).at(&file)?;
        let is_taken = |name: &PathBuf| name.symlink_metadata().is_ok();
        let leftover = [path.join(METADATA), backup(path, METADATA_LOG)]
            .into_iter()
            .find(is_taken);
        let problem = if meta.node != config.node_id {
            format!(
                "it belongs to node {}, and node.id is {}",
                meta.node, config.node_id
            )
        } else if let Some(first) = all
            .first()
            .filter(|it| it.meta.cluster_id != meta.cluster_id)
        {
            let (found, other) = (&meta.cluster_id, first.path.display());
            format!(
                "it belongs to cluster {found}, and {other} to {}",
                first.meta.cluster_id
            )
        } else if let Some(other) = all.iter().find(|it| it.meta.directory == meta.directory) {
            format!("it has the same directory.id as {}", other.path.display())
        } else if path != dirs.metadata && path.join(METADATA_LOG).exists() {
            format!("it holds {METADATA_LOG}, so it must be metadata.log.dir")
        } else if let Some(leftover) = leftover {
            format!(
                "{} is left from an earlier use by Hayase; move it away",
                leftover.display()
            )
        } else {
            all.push(Formatted { path, bytes, meta });
            continue;
        };
        return Err(problem).at(path);
    }
    Ok(all)
}

/// `None` unless this node is a voter. Every node checks its copy, so that each gives the refusals.
fn import_metadata(
    config: &Arc<BrokerConfig>,
    log: &KraftLog,
    notes: &mut Vec<String>,
) -> Result<Option<ImportedMetadata>, MigrateError> {
    let records = import::to_records(log, config, notes)?;
    let is_voter = match config.has_dynamic_quorum() {
        true => log
            .voters
            .iter()
            .any(|voter| voter.node == config.node_id.0),
        false => config.has_role("controller"),
    };
    let in_log = BTreeSet::from_iter(log.voters.iter().map(|voter| voter.node));
    let mut listed = BTreeSet::from_iter(config.controller_quorum_voters.iter().map(|it| it.id.0));
    listed.extend(config.is_alone().then_some(config.node_id.0));
    // Only a majority of Kafka's own voters is sure to have every committed record.
    if is_voter && !listed.is_empty() && !in_log.is_empty() && listed != in_log {
        return Err(MigrateError::new(format!(
            "Kafka's voters are the nodes {in_log:?}, and by these settings they are {listed:?}; \
             list them all in controller.quorum.bootstrap.servers, and in no other setting"
        )));
    }
    let listener = config.controller_listener_name();
    let voters = log.voters.iter().filter(|_| config.has_dynamic_quorum());
    let voters = voters.filter_map(|voter| {
        let named = (voter.endpoints.iter()).find(|it| it.0.eq_ignore_ascii_case(&listener));
        let (_, host, port) = named.or(voter.endpoints.first())?;
        Some((voter.node, address(host, *port)))
    });
    Ok(is_voter.then(|| ImportedMetadata {
        position: KraftPosition {
            epoch: log.epoch.0,
            end_offset: log.end.0,
        },
        voters: voters.collect(),
        records: records.iter().map(|record| record.to_envelope()).collect(),
    }))
}

/// The first edit is the one after which Kafka no longer starts.
fn fence(formatted: &[Formatted<'_>]) -> Vec<FileEdit> {
    let mut edits = Vec::from_iter(formatted.iter().map(|dir| MetaProperties::poison(dir.path)));
    for Formatted { path, bytes, .. } in formatted {
        edits.push(FileEdit::write(backup(path, META), &**bytes));
        for name in [METADATA_LOG, BOOTSTRAP, CLEAN_SHUTDOWN] {
            let (from, to) = (path.join(name), backup(path, name));
            edits.extend(from.exists().then(|| match name {
                METADATA_LOG => FileEdit::rename(from, to),
                _ => FileEdit::rename_over(from, to),
            }));
        }
    }
    edits
}

//! The files in the folder `__cluster_metadata-0`.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use super::control::KraftVoter;
use super::image::KraftImage;
use super::reader::KraftLog;
use super::writer::{bootstrap_snapshot, segment};
use crate::migrate::error::{AtPath, MigrateError};
use crate::protocol::{LeaderEpoch, Offset};
use crate::storage::data_dir::read_if_exists;
use crate::storage::folder::parse_file_name;
use crate::storage::kafka::FileEdit;

const QUORUM_STATE: &str = "quorum-state";

/// Reads the newest snapshot and the log after it.
pub fn read_folder(folder: &Path) -> Result<KraftLog, MigrateError> {
    let (mut snapshots, mut segments) = (Vec::new(), Vec::new());
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            return Err("it is missing; correct metadata.log.dir, or start Kafka here once")
                .at(folder);
        }
        entries => entries.at(folder)?,
    };
    for entry in entries {
        let entry = entry.at(folder)?;
        let name = entry.file_name().to_string_lossy().into_owned();
        snapshots.extend(parse_snapshot_name(&name).map(|id| (id, entry.path())));
        if let Some((base, "log")) = parse_file_name(&name) {
            segments.push((base, entry.path()));
        }
    }
    let mut log = match snapshots.into_iter().max() {
        Some(((end, epoch), path)) => {
            KraftLog::from_snapshot(&fs::read(&path).at(&path)?, end, epoch).at(&path)?
        }
        None => KraftLog::default(),
    };
    segments.sort_unstable();
    let begun = segments.partition_point(|(base, _)| *base <= log.end);
    for (number, (base, path)) in segments.iter().enumerate().skip(begun.saturating_sub(1)) {
        if *base > log.end {
            return Err(format!(
                "the metadata from offset {} to it is missing",
                log.end
            ))
            .at(path);
        }
        let is_last = number + 1 == segments.len();
        log.read_segment(&fs::read(path).at(path)?, is_last)
            .at(path)?;
    }
    // A damaged epoch in the last batch would make this copy pass for the latest.
    let path = folder.join(QUORUM_STATE);
    let state = read_if_exists(&path).at(&path)?.unwrap_or_default();
    let state: serde_json::Value = serde_json::from_slice(&state).unwrap_or_default();
    match state["leaderEpoch"].as_i64() {
        Some(known) if known < log.epoch.0.into() => Err(format!(
            "it has epoch {known}, and the log has {}",
            log.epoch
        ))
        .at(&path),
        _ => Ok(log),
    }
}

fn parse_snapshot_name(name: &str) -> Option<(Offset, LeaderEpoch)> {
    let (end, epoch) = name.strip_suffix(".checkpoint")?.split_once('-')?;
    Some((Offset(end.parse().ok()?), LeaderEpoch(epoch.parse().ok()?)))
}

/// The edits that create a controller's folder, with `image` as a log of the epoch `log_epoch`. The
/// controller's first election comes after `quorum_epoch`. `voters` is empty for a static quorum.
pub fn create_folder(
    folder: &Path,
    image: &KraftImage,
    voters: &[KraftVoter],
    log_epoch: LeaderEpoch,
    quorum_epoch: LeaderEpoch,
) -> Result<Vec<FileEdit>, MigrateError> {
    let quorum_state = serde_json::json!({
        "leaderId": -1,
        "leaderEpoch": quorum_epoch.0,
        "votedId": -1,
        "votedDirectoryId": "AAAAAAAAAAAAAAAAAAAAAA",
        "data_version": 1,
    });
    let log = segment(image, log_epoch).at(folder)?;
    let mut edits = vec![
        FileEdit::create_dir(folder.to_owned()),
        FileEdit::write_private(folder.join("00000000000000000000.log"), log),
        FileEdit::write(folder.join(QUORUM_STATE), quorum_state.to_string()),
    ];
    if !voters.is_empty() {
        let path = folder.join("00000000000000000000-0000000000.checkpoint");
        edits.push(FileEdit::write(
            path,
            bootstrap_snapshot(voters).at(folder)?,
        ));
    }
    Ok(edits)
}

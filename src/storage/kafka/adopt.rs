//! Works out the files that make one of Kafka's partition folders a log of ours. Nothing here writes.
//!
//! The state comes from Kafka's newest producer snapshot, its leader epoch checkpoint and its
//! `.txnindex` files, and from a scan of the batches after that snapshot. It is saved at the start of
//! a new, empty segment, so that opening the log reads none of Kafka's segments.

use std::path::{Path, PathBuf};

use super::edit::FileEdit;
use super::files::KafkaFiles;
use super::release::own_file_removals;
use super::tail::{AdoptError, ScannedSegment, TailScan};
use crate::config::TopicConfig;
use crate::protocol::Offset;
use crate::runtime::Disk;
use crate::storage::bounds::{BOUNDS_FILE, Bounds};
use crate::storage::checkpoint::Checkpoint;
use crate::storage::epochs::{EPOCHS_FILE, LeaderEpochCache};
use crate::storage::error::LogError;
use crate::storage::folder::{Folder, LOG, file_name};
use crate::storage::producers::Producer;
use crate::storage::snapshot::{
    RESUME, Resume, ResumePoint, SNAPSHOT, encode_snapshot, parse_snapshot,
};
use crate::storage::transactions::{AbortedTxn, TXNINDEX};

/// What a folder holds, and how it must change.
#[derive(Debug, Default)]
pub struct Adoption {
    pub log_start: Offset,
    pub log_end: Offset,
    pub size_bytes: u64,
    /// The bytes of a torn write at the end, which the edits cut off as Kafka's recovery would.
    pub torn_bytes: u64,
    /// Whether the flushed part was read too, because Kafka's files gave no state to start from.
    pub was_scanned_whole: bool,
    pub edits: Vec<FileEdit>,
}

/// Reads the folder at `dir`. The edits are for the time when it is at `final_dir`. `checkpoint` is
/// what Kafka's files in the log directory say of it.
pub async fn adopt<D: Disk>(
    disk: D,
    dir: PathBuf,
    final_dir: &Path,
    config: &TopicConfig,
    checkpoint: Checkpoint,
    now_ms: i64,
) -> Result<Adoption, AdoptError> {
    let files = KafkaFiles::list(Folder { disk, dir }).await?;
    let mut edits = files.clean_up(final_dir);
    let bases = files.offsets(LOG);
    let scan = TailScan {
        files: &files,
        flushed: match checkpoint.clean_shutdown {
            true => Offset(i64::MAX),
            false => checkpoint.recovery_point,
        },
        interval_bytes: config.index_interval_bytes,
        now_ms,
    };
    // Old messages precede the first batch of magic 2, so the start of each segment shows them.
    for &base in &bases {
        scan.check_format(base, 0).await?;
    }
    let (mut state, scanned) = recover(&scan, &bases).await?;
    let end = scanned.last().map_or(Offset(0), |last| last.end);
    if end < checkpoint.recovery_point {
        let flushed = checkpoint.recovery_point;
        let reason = format!("it ends at offset {end}, and Kafka had flushed it to {flushed}");
        return Err(LogError::damaged(files.folder.dir, 0, reason).into());
    }
    let Some(last) = scanned.last() else {
        let empty = Adoption::default();
        return Ok(Adoption { edits, ..empty });
    };

    let (log_end, path) = (last.end, |at, suffix| final_dir.join(file_name(at, suffix)));
    let sizes = bases
        .iter()
        .filter_map(|&base| Some((base, files.size_bytes(base, LOG)?)));
    let all_bytes: u64 = sizes.clone().map(|(_, size)| size).sum();
    let earlier = sizes.filter(|(base, _)| *base < last.base);
    let size_bytes = earlier.map(|(_, size)| size).sum::<u64>() + last.good_bytes;
    for (offset, suffix) in files.all() {
        let is_stale = match suffix {
            SNAPSHOT => offset > log_end,
            TXNINDEX => state.transactions.index_of(offset).is_none(),
            _ => offset > last.base,
        };
        edits.extend(is_stale.then(|| FileEdit::remove_file(path(offset, suffix))));
    }
    edits.extend(own_file_removals(&files.entries, final_dir));
    if last.is_torn {
        edits.push(FileEdit::write_from(
            path(last.base, LOG),
            last.good_bytes,
            [],
        ));
    }
    for segment in &scanned {
        edits.extend(segment.index_tails.iter().map(|tail| {
            FileEdit::write_from(path(segment.base, tail.suffix), tail.position, &*tail.bytes)
        }));
    }
    for index in &state.transactions.aborted {
        let bytes = Vec::from_iter(index.entries.iter().flat_map(AbortedTxn::encode));
        if files.read(index.segment, TXNINDEX).await? != bytes {
            edits.push(FileEdit::write(path(index.segment, TXNINDEX), bytes));
        }
    }

    let log_start = checkpoint.log_start.max(bases[0]).min(log_end);
    if log_end.0 > 0 {
        let point = ResumePoint::segment_start(log_end);
        let resume = Resume::encode(&point, &state.epochs, &state.producers, &state.transactions);
        // Kafka does not record where compaction has left gaps: on a follower they can be anywhere.
        let bounds = Bounds {
            log_start,
            gaps_below: log_end,
            ..Bounds::default()
        };
        edits.extend([
            FileEdit::write(path(log_end, LOG), []),
            FileEdit::write(path(log_end, SNAPSHOT), encode_snapshot(&state.producers)),
            FileEdit::write(path(log_end, RESUME), resume),
            FileEdit::write(final_dir.join(BOUNDS_FILE), bounds.to_text()),
        ]);
    }
    let flushed_end = scan.flushed.min(log_end);
    let was_scanned_whole = state.point.offset <= bases[0] && bases[0] < flushed_end;
    Ok(Adoption {
        log_start,
        log_end,
        size_bytes,
        was_scanned_whole,
        torn_bytes: all_bytes - size_bytes,
        edits,
    })
}

/// The state at the log end, and the segments that were scanned for it.
async fn recover<D: Disk>(
    scan: &TailScan<'_, D>,
    bases: &[Offset],
) -> Result<(Resume, Vec<ScannedSegment>), AdoptError> {
    let first = bases.first().copied().unwrap_or_default();
    let mut snapshots = scan.files.offsets(SNAPSHOT);
    snapshots.retain(|offset| (first..=scan.flushed.max(first)).contains(offset));
    for &offset in snapshots.iter().rev() {
        if let Some(mut state) = saved_state(scan, bases, offset).await? {
            let scanned = scan_from(scan, bases, &mut state).await?;
            if scanned.last().is_some_and(|last| last.end >= offset) {
                return Ok((state, scanned));
            }
        }
    }
    let mut state = Resume::default();
    let scanned = scan_from(scan, bases, &mut state).await?;
    Ok((state, scanned))
}

async fn scan_from<D: Disk>(
    scan: &TailScan<'_, D>,
    bases: &[Offset],
    state: &mut Resume,
) -> Result<Vec<ScannedSegment>, AdoptError> {
    let begun = bases.partition_point(|base| *base <= state.point.offset);
    let mut scanned: Vec<ScannedSegment> = Vec::new();
    for &base in &bases[begun.saturating_sub(1)..] {
        match scanned.last() {
            Some(last) if last.is_torn => break,
            Some(last) if last.end > base => {
                let file = scan.files.folder.path(&file_name(base, LOG));
                let reason = format!("the segment before it ends at offset {}", last.end);
                return Err(LogError::damaged(file, 0, reason).into());
            }
            _ => scanned.push(scan.scan(base, state).await?),
        }
    }
    Ok(scanned)
}

/// The state that Kafka has saved for `offset`. `None` if any of its files is unusable.
async fn saved_state<D: Disk>(
    scan: &TailScan<'_, D>,
    bases: &[Offset],
    offset: Offset,
) -> Result<Option<Resume>, LogError> {
    let (files, mut state) = (scan.files, Resume::default());
    state.point.offset = offset;
    let Ok(entries) = parse_snapshot(&files.read(offset, SNAPSHOT).await?) else {
        return Ok(None);
    };
    for entry in entries {
        let producer = Producer::from_snapshot(&entry, offset, scan.now_ms);
        if let Some(start) = producer.transaction_start {
            state.transactions.begin(entry.producer_id, start);
        }
        state.producers.by_id.insert(entry.producer_id, producer);
    }
    if bases.first().is_none_or(|first| *first >= offset) {
        return Ok(Some(state));
    }

    let text = files.folder.read(EPOCHS_FILE).await?.unwrap_or_default();
    let Some(epochs) = LeaderEpochCache::parse(&text) else {
        return Ok(None);
    };
    state.epochs = epochs;
    state.epochs.truncate_from_end(offset);
    for (number, &base) in bases.iter().enumerate().filter(|(_, base)| **base < offset) {
        let is_complete = bases.get(number + 1).is_some_and(|next| *next <= offset);
        let mut earliest = base;
        for bytes in files.read(base, TXNINDEX).await?.chunks(AbortedTxn::BYTES) {
            let is_next = |it: &AbortedTxn| (earliest..offset).contains(&it.last_offset);
            match AbortedTxn::parse(bytes).filter(is_next) {
                Some(aborted) => {
                    earliest = aborted.last_offset + 1;
                    state.transactions.push_aborted(base, aborted);
                }
                None if is_complete => return Ok(None),
                // The scan finds the later ones.
                None => break,
            }
        }
    }
    Ok(Some(state))
}

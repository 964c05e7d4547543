//! Checks each partition's catalogue of remote segments against the store and the committed records.

use hayase::metadata::{ClusterImage, RemoteSegment};
use hayase::protocol::batch::Batches;
use hayase::remote::{Manifest, PartitionFolder, RemoteError, Store, read_topic};

use crate::broker::SimStore;
use crate::executor::poll_once;
use crate::oracle::{Checked, Invariant, Violation, ensure};
use crate::progress::Step;
use crate::quorum::{TOPICS, partition_id};
use crate::records;
use crate::sim::{Sim, place_of, trace};

fn folder_of(partition: usize) -> PartitionFolder {
    PartitionFolder::new(TOPICS[0], partition_id(partition))
}

/// Call when the quorum has committed `image`.
pub fn check_catalogue(sim: &mut Sim, image: &ClusterImage) -> Checked {
    for partition in sim.plan.tiered_partitions() {
        let topic = image.topic(TOPICS[0]);
        let Some(new) = topic.and_then(|it| it.remote_logs.get(&(partition as i32))) else {
            continue;
        };
        let history = &mut sim.oracle.partitions[partition];
        let old = std::mem::replace(&mut history.remote, new.clone());
        if (old.start, old.end) == (new.start, new.end) {
            continue;
        }
        let leader = history.state.as_ref().unwrap().leader.unwrap();
        history.may_forget_below = history.may_forget_below.max(new.start);
        let (start, end) = (new.start, new.end);
        trace!(sim, "the remote log of t-{partition} is {start}..{end}");
        if start > old.start {
            sim.progress.note(Step::RemoteStartMoved);
            sim.oracle.partitions[partition].check_removed(leader, old.start..start, sim.now_ms)?;
        }
        let history = &mut sim.oracle.partitions[partition];
        ensure!(
            end <= history.committed_end()
                || history.may_lose
                || history.mirror(leader).has_been_unreadable,
            Tiering,
            "t-{partition} has uploaded up to {end}, which is not committed"
        );
        for segment in new.segments_from(old.end) {
            sim.progress.note(Step::Uploaded);
            check_segment(sim, partition, segment)?;
            // A leader that has lost the snapshot, or has no room for it, uploads without it.
            let has_cause = sim.oracle.was_damaged[place_of(leader)] || sim.plan.directories > 0;
            if !segment.has_snapshot && has_cause {
                let below = &mut sim.oracle.partitions[partition].may_forget_below;
                *below = segment.end.max(*below);
            }
        }
    }
    Ok(())
}

/// Call when these objects have been written or deleted.
pub(super) fn check_changed_objects(sim: &Sim, keys: &[String]) -> Checked {
    for partition in sim.plan.tiered_partitions() {
        for segment in sim.oracle.partitions[partition].remote.segments() {
            let name = segment.name.to_string();
            if keys.iter().any(|key| key.contains(&name)) {
                check_segment(sim, partition, segment)?;
            }
        }
    }
    Ok(())
}

/// Every object of the segment is in the store, and they hold the committed records.
fn check_segment(sim: &Sim, partition: usize, segment: &RemoteSegment) -> Checked {
    let store = SimStore::for_checks(sim);
    let (name, folder) = (segment.name, folder_of(partition).of_segment(segment));
    let read = async {
        let (manifest, mut bytes) = (Manifest::read(&store, &folder).await?, Vec::new());
        for (file, &crc) in &manifest.files {
            let key = format!("{folder}/{file}");
            if crc32c::crc32c(&store.get(&key).await?) != crc {
                return Err(RemoteError::Corrupt(key));
            }
        }
        for chunk in &manifest.chunks {
            let keep = async |_, pieces: Vec<bytes::Bytes>| {
                bytes.extend(pieces.concat());
                Ok::<_, RemoteError>(())
            };
            manifest.read_chunk(&store, (&folder, chunk), keep).await?;
        }
        Ok(bytes)
    };
    let bytes = poll_once(read).unwrap().map_err(|error| Violation {
        invariant: Invariant::Tiering,
        detail: format!("t-{partition} lists a segment, but {error}"),
    })?;
    let (history, mut entries) = (&sim.oracle.partitions[partition], Vec::new());
    for batch in Batches::new(&bytes).map(Result::unwrap) {
        records::decode(&batch, name.from, |offset, it| entries.push((offset, it)));
    }
    // An upload that was found again serves only the offsets below the local log.
    entries.retain(|it| it.0 < segment.end);
    // An unclean election may leave offsets without records.
    ensure!(
        history.may_lose || (entries.iter().map(|it| it.0.0)).eq(name.from.0..segment.end.0),
        Tiering,
        "the segment {name} of t-{partition} does not have each offset up to {}",
        segment.end
    );
    for (offset, entry) in entries {
        ensure!(
            history.committed(offset).is_none_or(|it| it == entry)
                && history.remote.epoch_at(offset) == Some(entry.epoch),
            Tiering,
            "the segment {name} of t-{partition} has {entry} at offset {offset}, which is not what was committed"
        );
    }
    Ok(())
}

/// How the store still differs from the catalogue.
pub(super) fn find_untidy(sim: &Sim, partition: usize) -> Option<String> {
    let store = SimStore::for_checks(sim);
    let remote = &sim.oracle.partitions[partition].remote;
    if sim.store.writes_in_flight > 0 {
        return Some("keeps writing to the store".into());
    }
    let uploads = poll_once(folder_of(partition).uploads(&store)).unwrap();
    let mut uploads = uploads.unwrap().into_iter();
    if let Some(name) = uploads.find(|it| it.from < remote.end && remote.segment(*it).is_none()) {
        return Some(format!("has the obsolete upload {name}"));
    }
    // The store may also have an upload that is finished, and is not recorded.
    let restored = match poll_once(read_topic(&store, TOPICS[0])).unwrap() {
        Ok(mut topic) => topic.logs.swap_remove(partition),
        Err(error) => return Some(format!("cannot be restored: {error}")),
    };
    let names = restored.segments.iter().map(|it| it.name);
    let is_same = restored.start == remote.start
        && (names.take(remote.len())).eq(remote.segments().map(|it| it.name));
    (!is_same).then(|| format!("would be restored as {restored:?}"))
}

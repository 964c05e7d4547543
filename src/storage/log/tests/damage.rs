//! Holes in a log: found by a survey, filled from a peer, or given up by a repair.

use std::fmt;

use fastrand::Rng;

use super::model::for_each_seed;
use super::*;
use crate::protocol::batch::Marker;
use crate::storage::DamageMap;
use crate::storage::mend::{MendError, MendPlan, PeerReplica};
use crate::storage::repair::{Repair, RepairInput};

const LATEST: LeaderEpoch = LeaderEpoch(9);

struct Other(SimLog);

impl fmt::Display for Other {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the peer")
    }
}

impl PeerReplica for Other {
    async fn read(&mut self, offset: Offset) -> Result<Bytes, MendError> {
        match self.0.verify(offset, 250).await {
            Ok(Some(VerifiedRange { range, .. })) => Ok(range
                .file
                .read_at(range.position, range.length)
                .await
                .unwrap()),
            Ok(None) | Err(ReadError::OutOfRange) => Ok(Bytes::new()),
            Err(_) => Err(MendError::Unavailable),
        }
    }

    fn is_complete(&self) -> bool {
        true
    }
}

/// Batches of one to three records, in epochs 1, 3, 5 and so on, and a clean shutdown.
fn written(seed: u64) -> Rig {
    let (mut rig, mut rng) = (Rig::small(), Rng::with_seed(seed));
    let log = rig.open();
    for number in 0..45 {
        let items = vec![item(NOW_MS + number, "k", Some("a value")); rng.usize(1..=3)];
        let epoch = LeaderEpoch(1 + number as i32 / 12 * 2);
        block_on(log.append(vec![batch(&items)], epoch, NOW_MS));
    }
    rig.close(log);
    rig
}

fn joined(rig: &Rig) -> Vec<u8> {
    let each = |base| rig.bytes(&path(base, "log"));
    rig.offsets("log").into_iter().flat_map(each).collect()
}

/// True if no more than one bit was harmed.
fn harm(rig: &Rig, rng: &mut Rng) -> bool {
    let file = path(rng.choice(rig.offsets("log")).unwrap(), "log");
    let at = rng.usize(..rig.bytes(&file).len().max(1));
    let kind = rng.u8(..6);
    match kind {
        0 => rig.remove(&file),
        1 => rig.edit(&file, |bytes| bytes.truncate(at)),
        2 => rig.edit(&file, |bytes| {
            bytes
                .iter_mut()
                .skip(at)
                .take(200)
                .for_each(|it| *it = 0xa5)
        }),
        _ => rig.edit(&file, |bytes| {
            bytes
                .iter_mut()
                .skip(at)
                .take(1)
                .for_each(|it| *it ^= 1 << rng.u8(..8))
        }),
    }
    kind > 2
}

fn survey(rig: &Rig) -> DamageMap<SimDisk> {
    block_on(DamageMap::scan(
        rig.disk.clone(),
        DIR.into(),
        rig.checkpoint,
        LATEST,
    ))
    .unwrap()
}

fn plan(rig: &Rig) -> Repair<SimDisk> {
    let known = RepairInput {
        topic: TOPIC,
        is_compacted: rig.config.cleanup_policy.compact,
        leader_epoch: LATEST,
        checkpoint: rig.checkpoint,
        assigned_end: Offset(0),
        least_next_offset: Offset(0),
        commits_in_doubt: false,
    };
    block_on(Repair::plan(rig.disk.clone(), DIR.into(), known)).unwrap()
}

fn repaired(rig: &Rig) -> SimLog {
    block_on(plan(rig).execute(NOW_MS)).unwrap();
    assert!(plan(rig).is_unnecessary(), "{:?}", plan(rig).findings());
    let log = rig.open();
    block_on(log.resolve_lost_tail(Some(LATEST), NOW_MS)).unwrap();
    log
}

/// As the broker's scrub does.
fn scrub(log: &SimLog) {
    if let Err(LogError::Damaged(_)) = block_on(log.verify_files_exist()) {
        assert!(log.end_of_hole(Offset(0)).is_some());
    }
    let mut next = Some(log.log_start());
    while let Some(from) = next {
        next = match block_on(log.verify(from, 300)) {
            Ok(verified) => verified.map(|it| it.end),
            Err(ReadError::Storage(LogError::Damaged(damage))) => {
                block_on(log.map_holes(&damage)).unwrap();
                Some(log.end_of_hole(from).expect("the damage is a hole"))
            }
            Err(error) => panic!("{error}"),
        };
    }
}

#[test]
fn any_harm_is_found_and_a_peer_restores_the_very_bytes() {
    for_each_seed(400, |seed| {
        let (rig, mut rng) = (written(seed), Rng::with_seed(seed));
        let (whole, peers) = (joined(&rig), &mut [Other(written(seed).open())]);
        assert!(MendPlan::of(&survey(&rig)).is_none());
        for _ in 0..rng.u8(1..=2) {
            harm(&rig, &mut rng);
        }
        let survey = survey(&rig);
        let mut mending = MendPlan::of(&survey).expect("the harm is found");
        block_on(mending.mend(peers, 1000)).unwrap();
        assert!(joined(&rig) == whole);
        assert_eq!(read_all(&rig.open()), read_all(&peers[0].0));
    });
}

#[test]
fn an_open_log_is_mended_in_place() {
    for_each_seed(400, |seed| {
        let (rig, mut rng) = (written(seed), Rng::with_seed(seed));
        let (whole, peers) = (joined(&rig), &mut [Other(written(seed).open())]);
        let is_open = rng.bool().then(|| rig.open());
        harm(&rig, &mut rng);
        let Some(log) = is_open.or_else(|| rig.try_open(NOW_MS).ok()) else {
            return;
        };
        if block_on(log.verify_files_exist()).is_err() && log.has_failed() {
            return;
        }
        scrub(&log);
        assert!(log.end_of_hole(Offset(0)).is_some());
        block_on(log.mend(peers)).unwrap();
        scrub(&log);
        assert_eq!(log.end_of_hole(Offset(0)), None);
        assert!(joined(&rig) == whole);
        assert_eq!(read_all(&log), read_all(&peers[0].0));
    });
}

#[test]
fn a_repair_keeps_every_record_that_it_does_not_report_as_lost() {
    for_each_seed(400, |seed| {
        let (rig, mut rng) = (written(seed), Rng::with_seed(seed));
        let whole = written(seed).open();
        let is_one_bit = harm(&rig, &mut rng);
        let lost: Vec<_> = plan(&rig)
            .findings()
            .into_iter()
            .map(|it| it.lost)
            .collect();
        let count: i64 = lost.iter().map(|lost| lost.end - lost.start).sum();
        assert!(!is_one_bit || count <= 3, "{lost:?}");
        let log = repaired(&rig);
        let mut kept = read_all(&whole);
        kept.retain(|record| !lost.iter().any(|lost| lost.contains(&Offset(record.0))));
        assert_eq!((read_all(&log), log.log_end()), (kept, whole.log_end()));
        scrub(&log);
        assert_eq!(log.end_of_hole(Offset(0)), None);
    });
}

#[test]
fn a_peer_with_other_records_at_those_offsets_mends_nothing() {
    let write = |epochs: [i32; 3]| {
        let rig = Rig::small();
        let log = rig.open();
        for epoch in epochs {
            block_on(log.append(
                vec![one(NOW_MS + i64::from(epoch))],
                LeaderEpoch(epoch),
                NOW_MS,
            ));
        }
        block_on(log.flush()).unwrap();
        (rig, log)
    };
    // The peer led in epoch 1, and wrote what was never committed.
    let ((rig, _), (_, deposed)) = (write([1, 2, 2]), write([1, 1, 1]));
    rig.edit(&path(0, "log"), |bytes| bytes[190] ^= 1);
    let (harmed, survey) = (joined(&rig), survey(&rig));
    let mended = block_on(
        MendPlan::of(&survey)
            .unwrap()
            .mend(&mut [Other(deposed)], 1000),
    );
    assert!(matches!(mended, Err(MendError::Mismatch)) && joined(&rig) == harmed);
}

fn compacted(passes: usize) -> Rig {
    let mut rig = Rig::small();
    rig.config.cleanup_policy = COMPACT;
    let log = rig.open();
    for number in 0..75 {
        let key = if number % 5 == 0 { 0 } else { number };
        append(
            &log,
            batch(&[item(NOW_MS, &format!("{key:02}"), Some(&"v".repeat(30)))]),
        )
        .unwrap();
    }
    for _ in 0..passes {
        block_on(log.compact(END, 1 << 20, NOW_MS, async |_| {})).unwrap();
    }
    rig.close(log);
    rig
}

#[test]
fn a_lost_compacted_segment_is_no_gap_and_only_an_equally_compacted_peer_replaces_it() {
    let rig = compacted(1);
    let (whole, base) = (joined(&rig), rig.offsets("log")[2]);
    for suffix in ["log", "index", "timeindex"] {
        rig.remove(&path(base, suffix));
    }
    assert!(matches!(rig.try_open(NOW_MS), Err(LogError::Damaged(_))));
    let survey = survey(&rig);
    let mend = |passes| {
        block_on(
            MendPlan::of(&survey)
                .unwrap()
                .mend(&mut [Other(compacted(passes).open())], 1000),
        )
    };
    assert!(matches!(mend(0), Err(MendError::Mismatch)));
    mend(1).unwrap();
    assert!(joined(&rig) == whole);
}

#[test]
fn a_repair_without_the_bounds_of_a_compacted_log_loses_nothing() {
    let rig = compacted(1);
    rig.remove(&Path::new(DIR).join("log-bounds"));
    assert_eq!(read_all(&repaired(&rig)), read_all(&compacted(1).open()));
}

/// One producer's transactions of one record each, and one plain record. Gives where the first marker is.
fn transactions(log: &SimLog, commits: &[bool]) -> usize {
    let mut positions = Vec::new();
    for (producer_epoch, &commit) in (0..).zip(commits) {
        let mut records = builder_of(&[item(NOW_MS, "k", Some("v"))], Compression::None);
        records.set_producer(ProducerId(1), producer_epoch, 0);
        records.set_transactional();
        append(log, records.finish_valid()).unwrap();
        positions.push(log.size_bytes() as usize);
        let marker = Marker {
            producer_id: ProducerId(1),
            producer_epoch,
            coordinator_epoch: 0,
            commit,
            bumps_epoch: false,
        };
        append(log, marker.to_batch(NOW_MS)).unwrap();
    }
    fill(log, 1);
    positions[0]
}

/// The first offsets of the aborted transactions, by the batches alone. None may be open.
fn aborted_after_repair(rig: &Rig) -> Vec<i64> {
    drop(repaired(rig));
    for offset in rig.offsets("resume") {
        rig.remove(&path(offset, "resume"));
    }
    let log = rig.open();
    assert_eq!(log.last_stable_offset(log.log_end()), log.log_end());
    let read = block_on(log.read_committed(Offset(0)..END, 999, true));
    Vec::from_iter(read.unwrap().unwrap().1.iter().map(|it| it.first_offset.0))
}

#[test]
fn a_marker_that_is_lost_still_ends_its_transaction_as_it_did() {
    let cases: [(&[bool], _, &[i64]); 5] = [
        (&[true], false, &[]),
        (&[false], false, &[0]),
        (&[false], true, &[0]),
        (&[true, false], false, &[2]),
        (&[false, true], false, &[0]),
    ];
    for (commits, loses_index, aborted) in cases {
        let mut rig = Rig::small();
        let log = rig.open();
        let at = transactions(&log, commits);
        rig.close(log);
        rig.edit(&path(0, "log"), |bytes| bytes[at..at + 70].fill(0xa5));
        if loses_index {
            rig.remove(&path(0, "txnindex"));
        }
        assert_eq!(aborted_after_repair(&rig), aborted, "{commits:?}");
    }
}

#[test]
fn a_marker_of_which_no_file_knows_is_put_right_or_named_as_in_doubt() {
    let crashed = |commits| {
        let mut rig = Rig::small();
        let log = rig.open();
        let at = transactions(&log, commits);
        block_on(log.flush()).unwrap();
        rig.note_checkpoint(&log);
        (rig, at)
    };
    for bit in 0..78 * 8 {
        let (rig, at) = crashed(&[true, false]);
        rig.edit(&path(0, "log"), |it| it[at + bit / 8] ^= 1 << (bit % 8));
        assert!(plan(&rig).transactions_in_doubt().is_empty(), "{bit}");
        assert_eq!(aborted_after_repair(&rig), [2], "{bit}");
    }
    for commits in [&[true][..], &[true, true]] {
        let (rig, at) = crashed(commits);
        rig.edit(&path(0, "log"), |bytes| bytes[at..at + 70].fill(0xa5));
        let doubt = plan(&rig).transactions_in_doubt()[0].to_string();
        assert!(doubt.contains("from offset 0") && doubt.contains("aborted"));
        assert_eq!(aborted_after_repair(&rig), [0]);
    }
}

#[test]
fn a_repair_does_not_renumber_segments_that_have_changed_places() {
    let mut rig = Rig::small();
    let log = rig.open();
    fill(&log, 30);
    rig.close(log);
    let [first, last] = [0, 20].map(|base| rig.bytes(&path(base, "log")));
    rig.edit(&path(0, "log"), |bytes| *bytes = last);
    rig.edit(&path(20, "log"), |bytes| *bytes = first);
    let lost = plan(&rig).findings().into_iter();
    let lost: Vec<_> = lost.map(|it| it.lost.start.0..it.lost.end.0).collect();
    assert_eq!(lost, [0..10, 20..30]);
}

#[test]
fn a_moved_offset_in_a_compacted_log_is_no_gap() {
    let whole = joined(&compacted(1));
    for victim in [3, usize::MAX] {
        let rig = compacted(1);
        let file = path(rig.offsets("log")[1], "log");
        let stored = rig.bytes(&file);
        let batches: Vec<_> = Batches::new(&stored).flatten().collect();
        let (before, victim) = batches.split_at(victim.min(batches.len() - 1));
        let position: usize = before.iter().map(|it| it.bytes().len()).sum();
        rig.edit(&file, |bytes| bytes[position + 7] ^= 32);
        let log = rig.open();
        let read = block_on(log.read(victim[0].header.base_offset, END, 1, true));
        assert!(matches!(read, Err(ReadError::Storage(_))));
        scrub(&log);
        block_on(log.mend(&mut [Other(compacted(1).open())])).unwrap();
        assert!(joined(&rig) == whole);
    }
}

#[test]
fn a_follower_takes_no_batch_whose_offset_has_moved() {
    for victim in 0..5 {
        let mut records = joined(&written(1))[..600].to_vec();
        let batches: Vec<_> = Batches::new(&records).flatten().take(5).collect();
        let offset = batches[victim].header.base_offset;
        let size = |count| batches[..count].iter().map(|it| it.bytes().len()).sum();
        let (position, end): (usize, usize) = (size(victim), size(5));
        records.truncate(end);
        records[position + 6] ^= 1;
        let log = Rig::small().open();
        let _ = block_on(log.append_fetched(records.into(), LATEST, NOW_MS));
        assert_eq!(log.log_end(), offset);
    }
}

#[test]
fn a_raised_epoch_after_a_crash_is_damage_and_costs_no_record() {
    let rig = Rig::small();
    let log = rig.open();
    fill(&log, 5);
    block_on(log.flush()).unwrap();
    let whole = read_all(&log);
    rig.edit(&path(0, "log"), |bytes| {
        bytes[2 * ONE_BYTES as usize + 15] ^= 8
    });
    assert!(matches!(rig.try_open(NOW_MS), Err(LogError::Damaged(_))));
    let log = repaired(&rig);
    assert_eq!(read_all(&log), whole);
    scrub(&log);
    assert_eq!(log.end_of_hole(Offset(0)), None);
}

#[test]
fn a_compacted_log_goes_on_above_its_lost_end_however_old_it_is() {
    let mut rig = compacted(1);
    rig.config.delete_retention_ms = 0;
    rig.remove(&path(*rig.offsets("log").last().unwrap(), "log"));
    assert_eq!(repaired(&rig).log_end(), Offset(75));
}

#[test]
fn every_fault_that_keeps_a_log_closed_can_be_repaired() {
    let restore_an_older_segment = |rig: &mut Rig| {
        let older = compacted(0).bytes(&path(0, "log"));
        rig.edit(&path(0, "log"), |bytes| *bytes = older);
    };
    let spoil_the_lost_tail = |rig: &mut Rig| {
        rig.remove(&path(*rig.offsets("log").last().unwrap(), "log"));
        block_on(plan(rig).execute(NOW_MS)).unwrap();
        rig.edit(&Path::new(DIR).join("log-lost-tail"), |it| it[20] ^= 1);
    };
    let faults: [fn(&mut Rig); 2] = [restore_an_older_segment, spoil_the_lost_tail];
    for fault in faults {
        let mut rig = compacted(1);
        fault(&mut rig);
        assert!(matches!(rig.try_open(NOW_MS), Err(LogError::Damaged(_))));
        assert!(!plan(&rig).is_unnecessary());
        assert!(read_all(&repaired(&rig)).len() > 50);
    }
}

#[test]
fn deleted_records_do_not_come_back_without_the_bounds() {
    let mut rig = Rig::small();
    let log = rig.open();
    fill(&log, 8);
    block_on(log.delete_before(Offset(5))).unwrap();
    rig.close(log);
    rig.remove(&Path::new(DIR).join("log-bounds"));
    assert!(matches!(rig.try_open(NOW_MS), Err(LogError::Damaged(_))));
    let log = repaired(&rig);
    assert_eq!((log.log_start(), log.log_end()), (Offset(5), Offset(8)));
}

#[test]
fn a_repair_gives_up_only_the_page_that_the_disk_cannot_read() {
    let mut rig = Rig::new(0, |_| {});
    let log = rig.open();
    fill(&log, 300);
    let size_bytes = log.size_bytes();
    rig.close(log);
    rig.disk.faults().bad_sector = Some((10_000, size_bytes));
    let lost = plan(&rig).findings().remove(0).lost;
    assert!(lost.contains(&Offset(10_000 / ONE_BYTES as i64)));
    assert!(lost.end - lost.start <= 4096 / ONE_BYTES as i64 + 2);
    let log = repaired(&rig);
    assert_eq!(read_all(&log).len() as i64, 300 - (lost.end - lost.start));
}

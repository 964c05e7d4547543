//! Holes in a log: mapped, mended from a peer, or given up by a repair.

use std::fmt;

use fastrand::Rng;

use super::model::for_each_seed;
use super::*;
use crate::protocol::batch::Marker;
use crate::storage::DamageMap;
use crate::storage::mend::{MendError, MendPlan, PeerReplica};
use crate::storage::repair::{Repair, RepairInput};

pub(super) const LATEST: LeaderEpoch = LeaderEpoch(9);

pub(super) struct TestPeer(pub SimLog);

impl fmt::Display for TestPeer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the peer")
    }
}

impl PeerReplica for TestPeer {
    async fn read(&mut self, offset: Offset) -> Result<Bytes, MendError> {
        match self.0.read_verified(offset, 250).await {
            Ok(Some(bytes)) => Ok(bytes),
            Ok(None) | Err(ReadError::OutOfRange) => Ok(Bytes::new()),
            Err(_) => Err(MendError::Unavailable),
        }
    }

    fn is_complete(&self) -> bool {
        true
    }
}

/// Batches of one to three records, in epochs 1, 3, 5 and so on, and a clean shutdown.
pub(super) fn written(seed: u64) -> Fixture {
    let (mut fixture, mut rng) = (Fixture::small(), Rng::with_seed(seed));
    let log = fixture.open();
    for number in 0..45 {
        let items = vec![item(NOW_MS + number, "k", Some("a value")); rng.usize(1..=3)];
        let epoch = LeaderEpoch(1 + number as i32 / 12 * 2);
        block_on(log.append(vec![batch(&items)], epoch, NOW_MS));
    }
    fixture.close(log);
    fixture
}

pub(super) fn all_segment_bytes(fixture: &Fixture) -> Vec<u8> {
    let each = |base| fixture.bytes(&path(base, "log"));
    fixture.offsets("log").into_iter().flat_map(each).collect()
}

/// Damages a random segment. Returns whether at most one bit changed.
fn corrupt(fixture: &Fixture, rng: &mut Rng) -> bool {
    let file = path(rng.choice(fixture.offsets("log")).unwrap(), "log");
    let at = rng.usize(..fixture.bytes(&file).len().max(1));
    let kind = rng.u8(..6);
    match kind {
        0 => fixture.remove(&file),
        1 => fixture.edit(&file, |bytes| bytes.truncate(at)),
        2 => fixture.edit(&file, |bytes| {
            bytes
                .iter_mut()
                .skip(at)
                .take(200)
                .for_each(|it| *it = 0xa5)
        }),
        _ => fixture.edit(&file, |bytes| {
            bytes
                .iter_mut()
                .skip(at)
                .take(1)
                .for_each(|it| *it ^= 1 << rng.u8(..8))
        }),
    }
    kind > 2
}

pub(super) fn damage_map(fixture: &Fixture) -> DamageMap<SimDisk> {
    block_on(DamageMap::scan(
        fixture.disk.clone(),
        DIR.into(),
        fixture.checkpoint,
        LATEST,
    ))
    .unwrap()
}

fn plan(fixture: &Fixture) -> Repair<SimDisk> {
    let input = RepairInput {
        topic: TOPIC,
        is_compacted: fixture.config.cleanup_policy.compact,
        leader_epoch: LATEST,
        checkpoint: fixture.checkpoint,
        assigned_end: Offset(0),
        least_next_offset: Offset(0),
        commits_in_doubt: false,
    };
    block_on(Repair::plan(fixture.disk.clone(), DIR.into(), input)).unwrap()
}

fn repaired(fixture: &Fixture) -> SimLog {
    block_on(plan(fixture).execute(NOW_MS)).unwrap();
    assert!(
        plan(fixture).is_unnecessary(),
        "{:?}",
        plan(fixture).findings()
    );
    let log = fixture.open();
    block_on(log.resolve_lost_tail(Some(LATEST), NOW_MS)).unwrap();
    log
}

/// Verifies the whole log and maps its holes, as the broker's scrub does.
pub(super) fn scrub(log: &SimLog) {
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
fn any_damage_is_found_and_a_peer_restores_identical_bytes() {
    for_each_seed(400, |seed| {
        let (fixture, mut rng) = (written(seed), Rng::with_seed(seed));
        let (whole, peers) = (
            all_segment_bytes(&fixture),
            &mut [TestPeer(written(seed).open())],
        );
        assert!(MendPlan::of(&damage_map(&fixture)).is_none());
        for _ in 0..rng.u8(1..=2) {
            corrupt(&fixture, &mut rng);
        }
        let damage_map = damage_map(&fixture);
        let mut mend_plan = MendPlan::of(&damage_map).expect("the harm is found");
        block_on(mend_plan.mend(peers, 1000)).unwrap();
        assert!(all_segment_bytes(&fixture) == whole);
        assert_eq!(read_all(&fixture.open()), read_all(&peers[0].0));
    });
}

#[test]
fn an_open_log_is_mended_in_place() {
    for_each_seed(400, |seed| {
        let (fixture, mut rng) = (written(seed), Rng::with_seed(seed));
        let (whole, peers) = (
            all_segment_bytes(&fixture),
            &mut [TestPeer(written(seed).open())],
        );
        let is_open = rng.bool().then(|| fixture.open());
        corrupt(&fixture, &mut rng);
        let Some(log) = is_open.or_else(|| fixture.try_open(NOW_MS).ok()) else {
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
        assert!(all_segment_bytes(&fixture) == whole);
        assert_eq!(read_all(&log), read_all(&peers[0].0));
    });
}

#[test]
fn a_repair_keeps_every_record_that_it_does_not_report_as_lost() {
    for_each_seed(400, |seed| {
        let (fixture, mut rng) = (written(seed), Rng::with_seed(seed));
        let whole = written(seed).open();
        let is_one_bit = corrupt(&fixture, &mut rng);
        let lost: Vec<_> = plan(&fixture)
            .findings()
            .into_iter()
            .map(|it| it.lost)
            .collect();
        let count: i64 = lost.iter().map(|lost| lost.end - lost.start).sum();
        assert!(!is_one_bit || count <= 3, "{lost:?}");
        let log = repaired(&fixture);
        let mut kept = read_all(&whole);
        kept.retain(|record| !lost.iter().any(|lost| lost.contains(&Offset(record.0))));
        assert_eq!((read_all(&log), log.log_end()), (kept, whole.log_end()));
        scrub(&log);
        assert_eq!(log.end_of_hole(Offset(0)), None);
    });
}

/// Damages the second batch, and mends it from a peer. All batches have the same bytes.
fn mend_between(own_epochs: &[i32], peer_epochs: &[i32]) -> Result<(), MendError> {
    let write = |epochs: &[i32]| {
        let mut fixture = Fixture::small();
        let log = fixture.open();
        for epoch in epochs {
            block_on(log.append(vec![one(NOW_MS)], LeaderEpoch(*epoch), NOW_MS));
        }
        block_on(log.flush()).unwrap();
        fixture.note_checkpoint(&log);
        (fixture, log)
    };
    let ((fixture, _), (_, peer)) = (write(own_epochs), write(peer_epochs));
    fixture.edit(&path(0, "log"), |bytes| bytes[190] ^= 1);
    let damage_map = damage_map(&fixture);
    let mut plan = MendPlan::of(&damage_map).unwrap();
    block_on(plan.mend(&mut [TestPeer(peer)], 1000))
}

#[test]
fn a_peer_that_ends_with_the_damaged_batch_mends_it() {
    mend_between(&[1, 1, 3], &[1, 1]).unwrap();
}

#[test]
fn a_retry_that_a_later_leader_stored_at_the_same_offset_mends_nothing() {
    let mended = mend_between(&[1, 1], &[2, 2]);
    assert!(matches!(mended, Err(MendError::Mismatch)));
    mend_between(&[1, 2], &[1, 2]).unwrap();
}

#[test]
fn a_peer_with_other_records_at_those_offsets_mends_nothing() {
    let write = |epochs: [i32; 3]| {
        let fixture = Fixture::small();
        let log = fixture.open();
        for epoch in epochs {
            block_on(log.append(
                vec![one(NOW_MS + i64::from(epoch))],
                LeaderEpoch(epoch),
                NOW_MS,
            ));
        }
        block_on(log.flush()).unwrap();
        (fixture, log)
    };
    // The peer led in epoch 1, and wrote what was never committed.
    let ((fixture, _), (_, deposed)) = (write([1, 2, 2]), write([1, 1, 1]));
    fixture.edit(&path(0, "log"), |bytes| bytes[190] ^= 1);
    let (corrupted, damage_map) = (all_segment_bytes(&fixture), damage_map(&fixture));
    let mended = block_on(
        MendPlan::of(&damage_map)
            .unwrap()
            .mend(&mut [TestPeer(deposed)], 1000),
    );
    assert!(matches!(mended, Err(MendError::Mismatch)) && all_segment_bytes(&fixture) == corrupted);
}

pub(super) fn compacted(passes: usize) -> Fixture {
    let mut fixture = Fixture::small();
    fixture.config.cleanup_policy = COMPACT;
    let log = fixture.open();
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
    fixture.close(log);
    fixture
}

#[test]
fn a_lost_compacted_segment_is_no_gap_and_only_an_equally_compacted_peer_replaces_it() {
    let fixture = compacted(1);
    let (whole, base) = (all_segment_bytes(&fixture), fixture.offsets("log")[2]);
    for suffix in ["log", "index", "timeindex"] {
        fixture.remove(&path(base, suffix));
    }
    assert!(matches!(
        fixture.try_open(NOW_MS),
        Err(LogError::Damaged(_))
    ));
    let damage_map = damage_map(&fixture);
    let mend = |passes| {
        block_on(
            MendPlan::of(&damage_map)
                .unwrap()
                .mend(&mut [TestPeer(compacted(passes).open())], 1000),
        )
    };
    assert!(matches!(mend(0), Err(MendError::Mismatch)));
    mend(1).unwrap();
    assert!(all_segment_bytes(&fixture) == whole);
}

/// Answers this many reads from its first log, and the rest from its second.
struct ChangingPeer(usize, [TestPeer; 2]);

impl fmt::Display for ChangingPeer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.1[0].fmt(f)
    }
}

impl PeerReplica for ChangingPeer {
    async fn read(&mut self, offset: Offset) -> Result<Bytes, MendError> {
        let has_changed = self.0 == 0;
        self.0 = self.0.saturating_sub(1);
        self.1[usize::from(has_changed)].read(offset).await
    }

    fn is_complete(&self) -> bool {
        true
    }
}

#[test]
fn a_peer_that_compacts_during_a_mend_leaves_only_original_batches() {
    for reads in 0..12 {
        let (fixture, mut later) = (compacted(1), compacted(1));
        let file = path(fixture.offsets("log")[2], "log");
        let whole = fixture.bytes(&file);
        let log = later.open();
        for key in (0..40).map(|key| format!("{:02}", 2 * key + 1)) {
            append(&log, batch(&[item(NOW_MS, &key, Some(&"v".repeat(30)))])).unwrap();
        }
        block_on(log.compact(END, 1 << 20, NOW_MS, async |_| {})).unwrap();
        later.close(log);
        fixture.edit(&file, Vec::clear);
        let logs = [compacted(1).open(), later.open()].map(TestPeer);
        let damage_map = damage_map(&fixture);
        let mut plan = MendPlan::of(&damage_map).unwrap();
        let mended = block_on(plan.mend(&mut [ChangingPeer(reads, logs)], 1000));
        assert!(whole.starts_with(&fixture.bytes(&file)), "{reads}");
        assert_eq!(mended.is_ok(), fixture.bytes(&file) == whole);
    }
}

#[test]
fn a_hole_without_offsets_is_given_up_once_a_peer_has_answered() {
    struct UnaskedPeer(TestPeer, bool);
    impl std::fmt::Display for UnaskedPeer {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            self.0.fmt(f)
        }
    }
    impl PeerReplica for UnaskedPeer {
        async fn read(&mut self, offset: Offset) -> Result<Bytes, MendError> {
            self.1 = true;
            self.0.read(offset).await
        }

        fn is_complete(&self) -> bool {
            self.1
        }
    }
    let fixture = compacted(1);
    let segment = path(fixture.offsets("log")[2], "log");
    let file = block_on(fixture.disk.open(&segment, OpenMode::Existing)).unwrap();
    let size_bytes = block_on(file.size_bytes()).unwrap();
    block_on(file.truncate(size_bytes + 80)).unwrap();
    let (damage_map, peer) = (damage_map(&fixture), TestPeer(compacted(1).open()));
    let mut plan = MendPlan::of(&damage_map).unwrap();
    let mended = block_on(plan.mend(&mut [UnaskedPeer(peer, false)], 1000));
    assert!(matches!(mended, Err(MendError::Mismatch)), "{mended:?}");
}

#[test]
fn a_repair_without_the_bounds_of_a_compacted_log_loses_nothing() {
    let fixture = compacted(1);
    fixture.remove(&Path::new(DIR).join("log-bounds"));
    assert_eq!(
        read_all(&repaired(&fixture)),
        read_all(&compacted(1).open())
    );
}

/// One producer's transactions of one record each, and one plain record. Returns the first marker's
/// position.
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
fn aborted_after_repair(fixture: &Fixture) -> Vec<i64> {
    drop(repaired(fixture));
    for offset in fixture.offsets("resume") {
        fixture.remove(&path(offset, "resume"));
    }
    let log = fixture.open();
    assert_eq!(log.last_stable_offset(log.log_end()), log.log_end());
    let read = block_on(log.read_committed(Offset(0)..END, 999, true));
    Vec::from_iter(read.unwrap().unwrap().1.iter().map(|it| it.first_offset.0))
}

#[test]
fn a_repair_restores_a_lost_marker_with_its_outcome() {
    let cases: [(&[bool], _, &[i64]); 5] = [
        (&[true], false, &[]),
        (&[false], false, &[0]),
        (&[false], true, &[0]),
        (&[true, false], false, &[2]),
        (&[false, true], false, &[0]),
    ];
    for (commits, loses_index, aborted) in cases {
        let mut fixture = Fixture::small();
        let log = fixture.open();
        let at = transactions(&log, commits);
        fixture.close(log);
        fixture.edit(&path(0, "log"), |bytes| bytes[at..at + 70].fill(0xa5));
        if loses_index {
            fixture.remove(&path(0, "txnindex"));
        }
        assert_eq!(aborted_after_repair(&fixture), aborted, "{commits:?}");
    }
}

#[test]
fn an_unrecorded_marker_is_corrected_or_reported_as_in_doubt() {
    let crashed = |commits| {
        let mut fixture = Fixture::small();
        let log = fixture.open();
        let at = transactions(&log, commits);
        block_on(log.flush()).unwrap();
        fixture.note_checkpoint(&log);
        (fixture, at)
    };
    for bit in 0..78 * 8 {
        let (fixture, at) = crashed(&[true, false]);
        fixture.edit(&path(0, "log"), |it| it[at + bit / 8] ^= 1 << (bit % 8));
        assert!(plan(&fixture).transactions_in_doubt().is_empty(), "{bit}");
        assert_eq!(aborted_after_repair(&fixture), [2], "{bit}");
    }
    for commits in [&[true][..], &[true, true]] {
        let (fixture, at) = crashed(commits);
        fixture.edit(&path(0, "log"), |bytes| bytes[at..at + 70].fill(0xa5));
        let doubt = plan(&fixture).transactions_in_doubt()[0].to_string();
        assert!(doubt.contains("from offset 0") && doubt.contains("aborted"));
        assert_eq!(aborted_after_repair(&fixture), [0]);
    }
}

#[test]
fn a_repair_does_not_renumber_swapped_segment_files() {
    let mut fixture = Fixture::small();
    let log = fixture.open();
    fill(&log, 30);
    fixture.close(log);
    let [first, last] = [0, 20].map(|base| fixture.bytes(&path(base, "log")));
    fixture.edit(&path(0, "log"), |bytes| *bytes = last);
    fixture.edit(&path(20, "log"), |bytes| *bytes = first);
    let lost = plan(&fixture).findings().into_iter();
    let lost: Vec<_> = lost.map(|it| it.lost.start.0..it.lost.end.0).collect();
    assert_eq!(lost, [0..10, 20..30]);
}

#[test]
fn a_raised_epoch_after_a_crash_is_damage_and_costs_no_record() {
    let fixture = Fixture::small();
    let log = fixture.open();
    fill(&log, 5);
    block_on(log.flush()).unwrap();
    let whole = read_all(&log);
    fixture.edit(&path(0, "log"), |bytes| {
        bytes[2 * ONE_BYTES as usize + 15] ^= 8
    });
    assert!(matches!(
        fixture.try_open(NOW_MS),
        Err(LogError::Damaged(_))
    ));
    let log = repaired(&fixture);
    assert_eq!(read_all(&log), whole);
    scrub(&log);
    assert_eq!(log.end_of_hole(Offset(0)), None);
}

#[test]
fn a_repaired_compacted_log_continues_above_its_lost_tail_at_any_age() {
    let mut fixture = compacted(1);
    fixture.config.delete_retention_ms = 0;
    fixture.remove(&path(*fixture.offsets("log").last().unwrap(), "log"));
    assert_eq!(repaired(&fixture).log_end(), Offset(75));
}

#[test]
fn every_fault_that_stops_a_log_from_opening_can_be_repaired() {
    let restore_an_older_segment = |fixture: &mut Fixture| {
        let older = compacted(0).bytes(&path(0, "log"));
        fixture.edit(&path(0, "log"), |bytes| *bytes = older);
    };
    let corrupt_the_lost_tail = |fixture: &mut Fixture| {
        fixture.remove(&path(*fixture.offsets("log").last().unwrap(), "log"));
        block_on(plan(fixture).execute(NOW_MS)).unwrap();
        fixture.edit(&Path::new(DIR).join("log-lost-tail"), |it| it[20] ^= 1);
    };
    let faults: [fn(&mut Fixture); 2] = [restore_an_older_segment, corrupt_the_lost_tail];
    for fault in faults {
        let mut fixture = compacted(1);
        fault(&mut fixture);
        assert!(matches!(
            fixture.try_open(NOW_MS),
            Err(LogError::Damaged(_))
        ));
        assert!(!plan(&fixture).is_unnecessary());
        assert!(read_all(&repaired(&fixture)).len() > 50);
    }
}

#[test]
fn deleted_records_stay_deleted_when_log_bounds_is_lost() {
    let mut fixture = Fixture::small();
    let log = fixture.open();
    fill(&log, 8);
    block_on(log.delete_before(Offset(5))).unwrap();
    fixture.close(log);
    fixture.remove(&Path::new(DIR).join("log-bounds"));
    assert!(matches!(
        fixture.try_open(NOW_MS),
        Err(LogError::Damaged(_))
    ));
    let log = repaired(&fixture);
    assert_eq!((log.log_start(), log.log_end()), (Offset(5), Offset(8)));
}

#[test]
fn a_repair_gives_up_only_the_page_that_the_disk_cannot_read() {
    let mut fixture = Fixture::new(0, |_| {});
    let log = fixture.open();
    fill(&log, 300);
    let size_bytes = log.size_bytes();
    fixture.close(log);
    fixture.disk.faults().bad_sector = Some((10_000, size_bytes));
    let lost = plan(&fixture).findings().remove(0).lost;
    assert!(lost.contains(&Offset(10_000 / ONE_BYTES as i64)));
    assert!(lost.end - lost.start <= 4096 / ONE_BYTES as i64 + 2);
    let log = repaired(&fixture);
    assert_eq!(read_all(&log).len() as i64, 300 - (lost.end - lost.start));
}

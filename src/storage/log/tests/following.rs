//! A follower's appends, truncations and restarts: by example, and in seeded runs with power cuts.

use std::collections::BTreeMap;

use fastrand::Rng;
use futures_lite::future::zip;

use super::model::for_each_seed;
use super::*;
use crate::storage::error::CopyError;
use crate::storage::sim::Faults;

pub(super) const LATEST: LeaderEpoch = LeaderEpoch(i32::MAX);

/// The batch as a leader stores it.
pub(super) fn with_offset_and_epoch(mut batch: ValidBatch, offset: i64, epoch: i32) -> ValidBatch {
    (batch.header.base_offset, batch.header.leader_epoch) = (Offset(offset), LeaderEpoch(epoch));
    batch
}

pub(super) fn wire(batches: &[ValidBatch]) -> Bytes {
    let parts = batches.iter();
    let parts = parts.map(|batch| [&batch.header.encode()[..], &batch.records].concat());
    parts.collect::<Vec<_>>().concat().into()
}

fn copy(log: &SimLog, batches: &[ValidBatch]) -> Result<(), CopyError> {
    block_on(copy_all(log, batches))
}

/// A final batch after a gap is accepted only from a second fetch.
async fn copy_all(log: &SimLog, batches: &[ValidBatch]) -> Result<(), CopyError> {
    log.append_fetched(wire(batches), LATEST, NOW_MS).await?;
    match batches {
        [.., _, last] if last.header.last_offset() >= log.log_end() => {
            let again = wire(std::slice::from_ref(last));
            log.append_fetched(again, LATEST, NOW_MS).await
        }
        _ => Ok(()),
    }
}

fn ones(offsets: impl IntoIterator<Item = i64>, epoch: i32) -> Vec<ValidBatch> {
    let place = |offset| with_offset_and_epoch(one(NOW_MS), offset, epoch);
    offsets.into_iter().map(place).collect()
}

#[test]
fn fetched_batches_are_stored_byte_for_byte_with_one_write() {
    let fixture = Fixture::small();
    let log = fixture.open();
    copy(&log, &ones(0..1, 3)).unwrap();
    fixture.disk.take_counts();
    let bytes = wire(&ones(1..6, 4));
    let cut_short = bytes.slice(..bytes.len() - 1);
    block_on(log.append_fetched(cut_short, LeaderEpoch(4), NOW_MS)).unwrap();
    assert_eq!(fixture.disk.take_counts().operations, 1);
    assert_eq!(fixture.bytes(&path(0, "log"))[100..], bytes[..400]);
    assert_eq!(log.last_epoch(), Some(LeaderEpoch(4)));
    assert_eq!(log.end_of_epoch(LeaderEpoch(3)).unwrap().1, Offset(1));
}

#[test]
fn a_bad_checksum_a_later_epoch_and_a_repeated_offset_are_refused() {
    let log = Fixture::small().open();
    let mut flipped = wire(&ones(0..2, 0)).to_vec();
    flipped[199] ^= 1;
    let refused = block_on(log.append_fetched(flipped.into(), LATEST, NOW_MS));
    assert!(matches!(refused, Err(CopyError::Corrupt(_))));
    let later = wire(&[ones(1..2, 1), ones(2..3, 2)].concat());
    let refused = block_on(log.append_fetched(later, LeaderEpoch(1), NOW_MS));
    assert!(matches!(refused, Err(CopyError::LaterEpoch { .. })));
    for offset in [1, -5, i64::MAX] {
        let refused = copy(&log, &ones([offset], 1));
        assert!(matches!(refused, Err(CopyError::Misplaced { .. })));
    }
    assert_eq!(offsets_of(&log), [0, 1]);
}

#[test]
fn an_epoch_without_records_is_replaced_by_fetches_and_by_recovery() {
    let mut fixture = Fixture::small();
    let log = fixture.open();
    copy(&log, &ones(0..2, 1)).unwrap();
    block_on(log.begin_epoch(LeaderEpoch(5)));
    fixture.close(log);
    let log = fixture.open();
    assert_eq!(log.last_epoch(), Some(LeaderEpoch(1)));
    copy(&log, &ones(2..4, 3)).unwrap();
    assert_eq!(log.last_epoch(), Some(LeaderEpoch(3)));
    assert_eq!(fixture.open().last_epoch(), Some(LeaderEpoch(3)));
}

#[test]
fn a_restarted_log_takes_a_first_batch_that_begins_below_its_start() {
    let mut fixture = Fixture::small();
    let log = fixture.open();
    fill(&log, 3);
    block_on(log.restart_at(Offset(52), NOW_MS)).unwrap();
    assert_eq!((log.log_start().0, log.log_end().0), (52, 52));
    assert_eq!((log.last_epoch(), log.size_bytes()), (None, 0));
    fixture.note_checkpoint(&log);
    copy(
        &log,
        &[with_offset_and_epoch(from_producer(1, 0, 0, 4), 50, 2)],
    )
    .unwrap();
    assert_eq!(offsets_of(&log), [50, 51, 52, 53]);
    fixture.disk.cut_power();
    assert_eq!(fixture.open().log_start(), Offset(50));
}

#[test]
fn a_truncation_never_changes_the_bytes_of_a_range_in_flight() {
    for offset in [0, 4, 10, 14] {
        let fixture = Fixture::small();
        let log = fixture.open();
        copy(&log, &ones(0..18, 0)).unwrap();
        let range = block_on(log.read(Offset(offset), END, 300, true));
        let range = range.unwrap().unwrap();
        let read = || block_on(range.file.read_at(range.position, range.length)).unwrap();
        let before = read();
        block_on(log.truncate(Offset(offset), NOW_MS)).unwrap();
        copy(&log, &ones(offset..20, 1)).unwrap();
        assert!(before.starts_with(&read()));
        assert_eq!(fixture.disk.take_counts().split_pages, 0);
        assert_eq!(offsets_of(&log), Vec::from_iter(0..20));
    }
}

#[test]
fn a_checkpoint_is_trusted_again_once_it_passes_the_end_before_a_truncation() {
    let mut fixture = Fixture::new(0, |_| {});
    let log = fixture.open();
    copy(&log, &ones(0..5, 0)).unwrap();
    block_on(log.flush()).unwrap();
    fixture.note_checkpoint(&log);
    block_on(log.truncate(Offset(2), NOW_MS)).unwrap();
    fixture.disk.cut_power();
    let log = fixture.open();
    assert_eq!(offsets_of(&log), [0, 1]);
    copy(&log, &ones(2..7, 1)).unwrap();
    block_on(log.flush()).unwrap();
    fixture.note_checkpoint(&log);
    fixture.edit(&path(2, "log"), |bytes| bytes.truncate(400));
    assert!(matches!(
        fixture.try_open(NOW_MS),
        Err(LogError::Damaged(_))
    ));
}

#[test]
fn a_truncation_lowers_a_log_start_that_only_the_file_has() {
    let fixture = Fixture::small();
    let log = fixture.open();
    copy(&log, &ones(0..5, 0)).unwrap();
    let bounds = Bounds {
        log_start: Offset(4),
        ..Bounds::default()
    };
    block_on(bounds.write(&log.folder)).unwrap();
    block_on(log.truncate(Offset(3), NOW_MS)).unwrap();
    assert_eq!(fixture.open().log_end(), Offset(3));
}

#[test]
fn a_corrupt_offset_among_gaps_truncates_nothing_and_keeps_the_log_end() {
    let ten = batch(&vec![item(NOW_MS, "k", None); 10]);
    let (file, size_bytes) = (path(0, "log"), ten.header.size_bytes());
    // From 26, one bit makes the first batch end where the gaps do. Only `.resume` reveals that.
    for (first, is_closed) in [(32, false), (32, true), (26, true)] {
        for (victim, bit) in (0..3).flat_map(|victim| (0..8).map(move |bit| (victim, bit))) {
            let mut fixture = Fixture::new(0, |_| {});
            let log = fixture.open();
            let batches =
                [first, 50, 100].map(|offset| with_offset_and_epoch(ten.clone(), offset, 0));
            copy(&log, &batches).unwrap();
            if is_closed {
                fixture.close(log);
            }
            fixture.edit(&file, |bytes| bytes[victim * size_bytes + 7] ^= 1 << bit);
            let (corrupted, case) = (fixture.bytes(&file), (first, is_closed, victim, bit));
            match fixture.try_open(NOW_MS) {
                Err(LogError::Damaged(_)) => {}
                opened => assert_eq!(opened.unwrap().log_end(), Offset(110), "{case:?}"),
            }
            assert!(fixture.bytes(&file) == corrupted, "{case:?}");
        }
    }
}

#[test]
fn a_truncation_stops_a_compaction_in_progress() {
    let mut fixture = Fixture::small();
    fixture.config.cleanup_policy = COMPACT;
    let log = fixture.open();
    copy(&log, &ones(0..45, 0)).unwrap();
    let has_begun = std::cell::Cell::new(false);
    let pass = log.compact(Offset(40), 1 << 20, NOW_MS, async |_| has_begun.set(true));
    let truncate = async {
        while !has_begun.get() {
            futures_lite::future::yield_now().await;
        }
        log.truncate(Offset(42), NOW_MS).await
    };
    let (pass, truncated) = block_on(zip(pass, truncate));
    assert!(matches!(pass, Err(LogError::Closed)));
    truncated.unwrap();
    assert_eq!(offsets_of(&log), Vec::from_iter(0..42));
}

#[test]
fn delete_records_that_waits_for_a_truncation_stays_within_the_log() {
    let fixture = Fixture::small();
    let log = fixture.open();
    copy(&log, &ones(0..8, 0)).unwrap();
    block_on(log.flush()).unwrap();
    let (truncated, deleted) = block_on(zip(
        log.truncate(Offset(3), NOW_MS),
        log.delete_before(Offset(6)),
    ));
    truncated.unwrap();
    assert!(matches!(deleted, Err(ReadError::OutOfRange)));
    assert_eq!(offsets_of(&fixture.open()), [0, 1, 2]);
}

/// What a follower's log should hold.
#[derive(Clone, Default)]
struct ExpectedLog {
    batches: Vec<ValidBatch>,
    end: i64,
}

impl ExpectedLog {
    /// Without the batches that reach `offset`.
    fn truncated(&self, offset: i64) -> Self {
        let is_kept = |batch: &&ValidBatch| batch.header.last_offset().0 < offset;
        let batches: Vec<_> = self.batches.iter().filter(is_kept).cloned().collect();
        let first_lost = self.batches.get(batches.len());
        let end = first_lost.map_or(offset, |lost| lost.header.base_offset.0.min(offset));
        Self { batches, end }
    }

    fn matches(&self, log: &SimLog) -> bool {
        let is_served = |header: &BatchHeader| header.last_offset() >= log.log_start();
        let headers = self.batches.iter().map(|batch| batch.header);
        log.log_end().0 == self.end && headers.filter(is_served).eq(stored_headers(log))
    }

    fn check_state(&self, log: &SimLog) {
        let mut last_of = BTreeMap::new();
        for ValidBatch { header, .. } in &self.batches {
            if header.base_offset >= log.log_start() {
                assert_eq!(log.epoch_at(header.base_offset), Some(header.leader_epoch));
                last_of.insert(header.producer_id, header);
            }
        }
        let state = log.state.borrow();
        for header in last_of.values().filter(|last| last.has_producer_id()) {
            assert!(state.producers.is_last_batch(header), "a producer is lost");
        }
        let mut seen = state.producers.by_id.values().flat_map(|at| &at.batches);
        assert!(seen.all(|seen| seen.last_offset() < state.end));
    }
}

/// The log may end in a gap, where [`read_batches`] would wait.
fn stored_headers(log: &SimLog) -> Vec<BatchHeader> {
    let (mut headers, mut next) = (Vec::new(), log.log_start());
    loop {
        let batches = decode(&block_on(fetch(log, next, 700)).unwrap());
        let Some((last, _)) = batches.last() else {
            return headers;
        };
        next = last.last_offset() + 1;
        headers.extend(batches.iter().map(|batch| batch.0));
    }
}

fn next_batches(rng: &mut Rng, mut offset: i64, epoch: i32, has_gaps: bool) -> Vec<ValidBatch> {
    let next = |_| {
        offset += match rng.u8(..40) {
            0 if has_gaps => 3 << 30,
            1..8 if has_gaps => rng.i64(1..5),
            _ => 0,
        };
        let batch = from_producer(rng.i64(-1..3), 0, rng.i32(0..1 << 30), rng.usize(1..4));
        let batch = with_offset_and_epoch(batch, offset, epoch);
        offset = batch.header.last_offset().0 + 1;
        batch
    };
    (0..5).map(next).collect()
}

fn run(seed: u64) {
    let mut rng = Rng::with_seed(!seed);
    let mut fixture = Fixture::new(seed, |config| {
        config.segment_bytes = [300, 1200, 6000][rng.usize(..3)];
        config.index_interval_bytes = [0, 200, 4096][rng.usize(..3)];
    });
    let (mut log, mut expected, mut epoch) = (fixture.open(), ExpectedLog::default(), 0);
    for _ in 0..80 {
        let mut faults = Faults::default();
        match rng.u8(..10) {
            0..3 => faults.operations_left = Some(rng.u64(..70)),
            3 => faults.writes = 0.1,
            4 => faults.capacity_bytes = Some(fixture.disk.used_bytes() + rng.u64(..300)),
            5 => faults.syncs = 0.1,
            _ => {}
        }
        *fixture.disk.faults() = faults;
        let (start, durable) = (log.log_start().0, log.recovery_point().0);
        let (offset, action) = (rng.i64(start - 1..=expected.end).max(0), rng.u8(..12));
        let near_end = (expected.end - rng.i64(1..12)).max(offset);
        // The log may come to any durable prefix of `expected`, or to exactly `truncated`.
        let mut truncated = None;
        let act = async {
            match action {
                0..3 => {
                    epoch += 1;
                    let offset = if action == 0 { offset } else { near_end };
                    let mut shorter = expected.truncated(offset);
                    if shorter.end < start {
                        shorter.batches.clear();
                        shorter.end = if offset < start { offset } else { shorter.end };
                    }
                    truncated = Some(shorter);
                    log.truncate(Offset(offset), NOW_MS).await.is_ok()
                }
                3 => {
                    let end = offset + rng.i64(0..40);
                    let batches = Vec::new();
                    truncated = Some(ExpectedLog { batches, end });
                    log.restart_at(Offset(end), NOW_MS).await.is_ok()
                }
                4 => log.flush().await.is_ok(),
                5 => {
                    log.delete_before(Offset(offset)).await.is_ok()
                        && log.apply_retention(Offset(offset), NOW_MS).await.is_ok()
                }
                _ => {
                    let batches =
                        next_batches(&mut rng, expected.end, epoch, seed.is_multiple_of(2));
                    expected.end = batches[4].header.last_offset().0 + 1;
                    expected.batches.extend(batches.clone());
                    let copied = copy_all(&log, &batches).await;
                    assert!(matches!(copied, Ok(()) | Err(CopyError::Storage(_))));
                    copied.is_ok()
                }
            }
        };
        let concurrent = async {
            let _ = fetch(&log, Offset(near_end), 500).await;
            if seed.is_multiple_of(3) {
                let _ = log.flush_rolled().await;
            }
        };
        let (succeeded, ()) = block_on(zip(act, concurrent));
        *fixture.disk.faults() = Faults::default();
        let mut durable = durable.max(log.recovery_point().0);
        if succeeded && let Some(truncated) = truncated.take() {
            assert!(truncated.end == expected.end || log.recovery_point().0 == truncated.end);
            (durable, expected) = (log.recovery_point().0, truncated);
        }
        if rng.u8(..6) == 0 {
            fixture.note_checkpoint(&log);
        }
        let restarts = log.has_failed() || rng.u8(..if succeeded { 8 } else { 2 }) == 0;
        if restarts {
            drop(log);
            log = reopen(&fixture, &mut rng);
        }
        let end = log.log_end().0;
        expected = match truncated.filter(|truncated| truncated.matches(&log)) {
            Some(truncated) => truncated,
            None => {
                assert!(end >= durable, "it ends at {end}, before {durable}");
                assert!(end == expected.end || (end < expected.end && (restarts || !succeeded)));
                expected.truncated(end)
            }
        };
        assert!(expected.matches(&log), "the log has other batches");
        expected.check_state(&log);
        // A failed write's bytes could otherwise reappear after the next crash.
        block_on(log.truncate_trailing_bytes()).unwrap();
        if !succeeded {
            sync_active_file(&log);
        }
    }
}

/// Opens the log after a crash or a power cut, sometimes with further crashes during recovery.
pub(super) fn reopen(fixture: &Fixture, rng: &mut Rng) -> SimLog {
    loop {
        if rng.bool() {
            fixture.disk.cut_power();
        }
        let operations_left = (rng.u8(..3) == 0).then(|| rng.u64(..40));
        fixture.disk.faults().operations_left = operations_left;
        let opened = fixture.try_open(NOW_MS);
        *fixture.disk.faults() = Faults::default();
        match opened {
            Ok(log) => return log,
            Err(LogError::Io { .. }) if operations_left.is_some() => {}
            Err(error) => panic!("the log does not open: {error}"),
        }
    }
}

#[test]
fn a_follower_survives_a_crash_at_any_step_with_any_stale_checkpoint() {
    for_each_seed(100, run);
}

#[test]
fn a_truncation_does_not_take_a_changed_epoch_from_the_disk() {
    let fixture = Fixture::small();
    let log = fixture.open();
    fill(&log, 5);
    let file = block_on(fixture.disk.open(&path(0, "log"), OpenMode::Existing)).unwrap();
    block_on(file.write_at(2 * ONE_BYTES + 14, vec![vec![1].into()])).unwrap();
    block_on(log.truncate(Offset(3), NOW_MS)).unwrap();
    assert_eq!(log.epoch_at(Offset(2)), Some(LeaderEpoch(0)));
    let verified = block_on(log.verify(Offset(2), 1));
    assert!(matches!(
        verified,
        Err(ReadError::Storage(LogError::Damaged(_)))
    ));
}

#[test]
fn a_segment_that_is_lost_during_a_truncation_is_damage() {
    let mut fixture = Fixture::small();
    let log = fixture.open();
    fill(&log, 5);
    block_on(log.flush()).unwrap();
    fixture.note_checkpoint(&log);
    fixture.remove(&path(0, "log"));
    assert!(block_on(log.truncate(Offset(3), NOW_MS)).is_err());
    assert!(matches!(
        fixture.try_open(NOW_MS),
        Err(LogError::Damaged(_))
    ));
}

#[test]
fn a_damaged_header_does_not_move_a_truncation() {
    let fixture = Fixture::small();
    let log = fixture.open();
    fill(&log, 9);
    // The batch at offset 1 now claims eight more offsets.
    let file = block_on(fixture.disk.open(&path(0, "log"), OpenMode::Existing)).unwrap();
    block_on(file.write_at(ONE_BYTES + 26, vec![vec![8].into()])).unwrap();
    let truncated = block_on(log.truncate(Offset(2), NOW_MS));
    assert!(matches!(truncated, Err(LogError::Damaged(_))));
    assert_eq!(log.log_end(), Offset(9));
}

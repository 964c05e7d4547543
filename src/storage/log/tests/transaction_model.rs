//! Seeded runs of interleaved transactions, under every fault and kind of maintenance, against a
//! list of batches. Each has one record, so its index in the list is its offset.

use std::collections::BTreeMap;
use std::ops::Range;

use fastrand::Rng;
use futures_lite::future::zip;

use super::following::{LATEST, reopen, wire, with_offset_and_epoch};
use super::model::for_each_seed;
use super::transactions::{marker, read_committed, transactional};
use super::*;
use crate::storage::sim::Faults;
use crate::storage::transactions::TXNINDEX;

#[derive(Clone, Copy)]
enum ModelBatch {
    Plain { key: u8 },
    Transactional { producer: i64, key: u8 },
    End { producer: i64, commit: bool },
}

impl ModelBatch {
    fn random(rng: &mut Rng) -> Self {
        let (producer, key, commit) = (rng.i64(0..3), rng.u8(..8), rng.bool());
        match rng.u8(..8) {
            0 => Self::Plain { key },
            1..5 => Self::Transactional { producer, key },
            _ => Self::End { producer, commit },
        }
    }

    fn to_batch(self, now_ms: i64) -> ValidBatch {
        let record = |key: u8| item(now_ms, &key.to_string(), Some("v"));
        match self {
            Self::Plain { key } => batch(&[record(key)]),
            Self::Transactional { producer, key } => transactional(producer, 0, -1, record(key)),
            Self::End { producer, commit } => marker(producer, 0, commit).to_batch(now_ms),
        }
    }
}

/// What the committed part of a log should show.
#[derive(Default)]
struct Expected {
    /// The keys of the records that are in no transaction or in a committed one, by offset.
    visible: BTreeMap<i64, u8>,
    /// The records of the transactions that have not ended, by producer.
    open: BTreeMap<i64, BTreeMap<i64, u8>>,
}

impl Expected {
    fn of(entries: &[ModelBatch]) -> Self {
        let mut all = Self::default();
        for (offset, entry) in (0..).zip(entries) {
            match *entry {
                ModelBatch::Plain { key } => _ = all.visible.insert(offset, key),
                ModelBatch::Transactional { producer, key } => {
                    all.open.entry(producer).or_default().insert(offset, key);
                }
                ModelBatch::End { producer, commit } => {
                    let records = all.open.remove(&producer).filter(|_| commit);
                    all.visible.extend(records.into_iter().flatten());
                }
            }
        }
        all
    }

    fn check(&self, log: &SimLog, committed: i64, max_bytes: usize) {
        let (start, stable) = (log.log_start().0, log.last_stable_offset(Offset(committed)));
        let first_open = |from| {
            let firsts = self.open.values().filter_map(|it| it.range(from..).next());
            firsts.map(|at| *at.0).min().unwrap_or(committed)
        };
        // Recovery may not know of a transaction's deleted records.
        let allowed = first_open(0).max(start)..=first_open(start);
        assert!(
            allowed.contains(&stable.0),
            "{stable} is not in {allowed:?}"
        );

        let shown = read_committed(log, stable, max_bytes);
        let due = || self.visible.range(start..stable.0);
        if log.config().cleanup_policy.compact {
            let is_visible = |offset| self.visible.contains_key(offset);
            assert!(shown.iter().all(is_visible), "an aborted record is shown");
            let latest: BTreeMap<_, _> = due().map(|(offset, key)| (key, offset)).collect();
            let is_shown = |offset| shown.contains(offset);
            assert!(latest.into_values().all(is_shown), "a key's value is lost");
        } else {
            assert_eq!(shown, Vec::from_iter(due().map(|at| *at.0)));
        }
    }
}

/// Appends as a leader or as a follower. `entries` grows even if the append fails.
async fn append_some(
    log: &SimLog,
    entries: &mut Vec<ModelBatch>,
    rng: &mut Rng,
    now_ms: i64,
) -> bool {
    let first = entries.len();
    entries.extend((0..rng.u8(1..6)).map(|_| ModelBatch::random(rng)));
    let place =
        |offset: usize| with_offset_and_epoch(entries[offset].to_batch(now_ms), offset as i64, 0);
    let batches: Vec<_> = (first..entries.len()).map(place).collect();
    if rng.bool() {
        let copied = log.append_fetched(wire(&batches), LATEST, now_ms).await;
        return copied.is_ok();
    }
    let results = log.append(batches, LeaderEpoch(0), now_ms).await;
    let is_allowed = |result: &_| matches!(result, Ok(_) | Err(AppendError::Storage(_)));
    assert!(results.iter().all(is_allowed), "{results:?}");
    results.iter().all(Result::is_ok)
}

async fn maintain(log: &SimLog, committed: Range<i64>, mut rng: Rng, now_ms: i64) {
    let stable = log.last_stable_offset(Offset(committed.end));
    let outcome = match rng.u8(..12) {
        0..4 => log.flush().await.map(drop),
        4..6 => log.flush_rolled().await,
        6 => log.apply_retention(stable, now_ms).await.map(drop),
        7 if rng.bool() => {
            let offset = Offset(rng.i64(committed.start..=committed.end));
            return drop(log.delete_before(offset).await);
        }
        _ if log.config().cleanup_policy.compact => {
            let memory_bytes = [1, 1 << 20][rng.usize(..2)];
            let pass = log.compact(stable, memory_bytes, now_ms, async |_| {});
            pass.await.map(drop)
        }
        _ => Ok(()),
    };
    if let Err(error @ LogError::Damaged(_)) = outcome {
        assert!(log.has_failed(), "{error}");
    }
}

fn run(seed: u64) {
    let mut rng = Rng::with_seed(!seed);
    let mut fixture = Fixture::new(seed, |config| {
        config.segment_bytes = [400, 1200, 4000][rng.usize(..3)];
        config.cleanup_policy.compact = seed.is_multiple_of(2);
        config.retention_ms = [-1, 400][rng.usize(..2)];
        config.delete_retention_ms = [0, 100][rng.usize(..2)];
    });
    let (mut log, mut entries, mut committed) = (fixture.open(), Vec::new(), 0);
    for now_ms in (NOW_MS..).step_by(10).take(100) {
        let mut faults = Faults::default();
        match rng.u8(..16) {
            0..3 => faults.operations_left = Some(rng.u64(..90)),
            3 => faults.writes = 0.2,
            4 => faults.capacity_bytes = Some(fixture.disk.used_bytes() + rng.u64(..300)),
            5 => faults.syncs = 0.2,
            _ => {}
        }
        *fixture.disk.faults() = faults;
        let concurrent = maintain(&log, log.log_start().0..committed, rng.fork(), now_ms);
        let act = async {
            match rng.u8(..10) {
                0 => {
                    let offset = Offset(rng.i64(committed..=log.log_end().0));
                    log.truncate(offset, now_ms).await.is_ok()
                }
                _ => append_some(&log, &mut entries, &mut rng, now_ms).await,
            }
        };
        let (succeeded, ()) = block_on(zip(act, concurrent));
        *fixture.disk.faults() = Faults::default();
        if rng.u8(..6) == 0 {
            fixture.note_checkpoint(&log);
        }
        if !succeeded || log.has_failed() || rng.u8(..10) == 0 {
            if rng.u8(..4) == 0 {
                let _ = block_on(log.close());
            }
            drop(log);
            if let Some(segment) = rng
                .choice(fixture.offsets(TXNINDEX))
                .filter(|_| rng.u8(..4) == 0)
            {
                fixture.remove(&path(segment, TXNINDEX));
            }
            log = reopen(&fixture, &mut rng);
            // A failed write's bytes could otherwise reappear after the next crash.
            sync_active_file(&log);
        }
        assert!((committed..=entries.len() as i64).contains(&log.log_end().0));
        entries.truncate(log.log_end().0 as usize);
        // No other replica makes up for a loss here, so only durable records count as committed.
        committed = committed.max(log.recovery_point().0 - rng.i64(0..4));
        let expected = Expected::of(&entries[..committed as usize]);
        expected.check(&log, committed, rng.usize(..2000));
    }
}

#[test]
fn read_committed_shows_exactly_the_committed_records_through_any_crash() {
    for_each_seed(30, run);
}

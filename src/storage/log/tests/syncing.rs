//! Fsyncs concurrent with appends: failures, and backpressure when they lag.

use futures_lite::future::{yield_now, zip};

use super::model::for_each_seed;
use super::*;
use crate::storage::log::flush::MAX_PENDING_ROLLED;
use crate::storage::sim::Faults;

/// Yields `steps` times before starting `future`.
async fn after<T>(steps: u64, future: impl Future<Output = T>) -> T {
    for _ in 0..steps {
        yield_now().await;
    }
    future.await
}

/// Fails an fsync, and at random the rewrite that follows. Returns the end of the reopened log.
fn end_after_a_failed_sync(fixture: &Fixture, log: &SimLog) -> Offset {
    *fixture.disk.faults() = Faults {
        syncs: 1.0,
        writes: 0.5,
        ..Faults::default()
    };
    assert!(block_on(log.flush()).is_err());
    *fixture.disk.faults() = Faults::default();
    fixture.open().log_end()
}

#[test]
fn a_failed_fsync_truncates_nothing_that_was_synced_during_a_roll() {
    for_each_seed(200, |seed| {
        let fixture = Fixture {
            disk: SimDisk::new(seed),
            ..Fixture::small()
        };
        let log = fixture.open();
        fill(&log, 10);
        let rolling = log.append(vec![one(NOW_MS)], LeaderEpoch(0), NOW_MS);
        block_on(zip(after(seed % 8, log.flush()), rolling))
            .0
            .unwrap();
        fill(&log, 1);
        assert!(end_after_a_failed_sync(&fixture, &log) >= Offset(10));
    });
}

#[test]
fn a_failed_fsync_truncates_nothing_that_an_earlier_run_synced_after_its_checkpoint() {
    for_each_seed(50, |seed| {
        let fixture = Fixture::new(seed, |_| {});
        let log = fixture.open();
        fill(&log, 3);
        block_on(log.flush()).unwrap();
        let log = fixture.open();
        fill(&log, 1);
        assert!(end_after_a_failed_sync(&fixture, &log) >= Offset(3));
    });
}

#[test]
fn no_append_succeeds_once_a_sync_has_failed() {
    for_each_seed(100, |seed| {
        let fixture = Fixture::new(seed, |_| {});
        let log = fixture.open();
        fill(&log, 3);
        fixture.disk.faults().syncs = 1.0;
        fixture.disk.take_counts();
        let appending = async {
            let results = log.append(vec![one(NOW_MS)], LeaderEpoch(0), NOW_MS).await;
            assert_eq!(
                results[0].is_ok(),
                fixture.disk.take_counts().file_syncs == 0
            );
        };
        assert!(
            block_on(zip(log.flush(), after(seed % 4, appending)))
                .0
                .is_err()
        );

        fixture.disk.faults().syncs = 0.0;
        block_on(fixture.open().flush()).unwrap();
        fixture.disk.cut_power();
        assert_eq!(
            offsets_of(&fixture.open()),
            Vec::from_iter(0..log.log_end().0)
        );
    });
}

#[test]
fn rolling_on_every_batch_keeps_few_files_open_with_or_without_a_background_flush() {
    for_each_seed(10, |seed| {
        let fixture = Fixture::new(seed, |config| config.segment_ms = 1);
        let log = fixture.open();
        let batches = (0..40).map(|number| one(NOW_MS + 10 * number)).collect();
        let background = async {
            while seed % 2 == 0 && log.log_end() < Offset(40) {
                after(1, log.flush_rolled()).await.unwrap();
            }
        };
        let watching = async {
            while log.log_end() < Offset(40) {
                assert!(log.state.borrow().rolled.len() <= MAX_PENDING_ROLLED + 1);
                // Also open: the active segment, and an index or snapshot for each task.
                assert!(fixture.disk.open_files() <= MAX_PENDING_ROLLED + 4);
                yield_now().await;
            }
        };
        block_on(zip(
            log.append(batches, LeaderEpoch(0), NOW_MS),
            zip(background, watching),
        ));
        assert_eq!(fixture.offsets("log"), Vec::from_iter(0..40));
    });
}

#[test]
fn rolls_on_a_full_disk_hold_few_files_and_writes_resume() {
    let fixture = Fixture::new(0, |config| config.segment_bytes = ONE_BYTES as u32);
    let log = fixture.open();
    fill(&log, 1);
    for _ in 0..40 {
        // There is never room for both the batch and a snapshot.
        fixture.disk.faults().capacity_bytes = Some(fixture.disk.used_bytes());
        assert!(append(&log, one(NOW_MS)).is_err());
        fixture.disk.faults().capacity_bytes = Some(fixture.disk.used_bytes() + ONE_BYTES);
        fill(&log, 1);
        let rolled = &log.state.borrow().rolled;
        assert!(rolled.iter().filter(|at| at.capture.is_some()).count() <= MAX_PENDING_ROLLED);
        assert!(fixture.disk.open_files() <= MAX_PENDING_ROLLED + 1);
    }
    fixture.disk.faults().capacity_bytes = None;
    fill(&log, 1);
    assert!(!log.has_rolled_segments_to_flush());
    assert_eq!(offsets_of(&fixture.open()), Vec::from_iter(0..42));
}

#[test]
fn recovery_makes_bytes_durable_whose_failed_fsync_nobody_saw() {
    for flush_messages in [1, i64::MAX] {
        let mut fixture = Fixture::new(0, |config| config.flush_messages = flush_messages);
        let log = fixture.open();
        fill(&log, 3);
        fixture.disk.faults().syncs = 1.0;
        let segment = log.state.borrow().active.segment.clone();
        assert!(block_on(block_on(segment.file()).unwrap().sync_data()).is_err());
        fixture.disk.faults().syncs = 0.0;

        let log = fixture.open();
        assert_eq!(block_on(log.flush()).unwrap(), Offset(3));
        fixture.note_checkpoint(&log);
        fixture.disk.cut_power();
        assert_eq!(offsets_of(&fixture.open()), [0, 1, 2]);
    }
}

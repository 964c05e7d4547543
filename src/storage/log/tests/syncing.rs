//! Syncs beside appends: when they fail, and when they fall behind.

use futures_lite::future::{yield_now, zip};

use super::model::for_each_seed;
use super::*;
use crate::storage::log::flush::MAX_PENDING_ROLLED;
use crate::storage::sim::Faults;

/// Lets other tasks take so many steps before `future` starts.
async fn after<T>(steps: u64, future: impl Future<Output = T>) -> T {
    for _ in 0..steps {
        yield_now().await;
    }
    future.await
}

/// Fails a sync, and by chance the rewrite but not the cut. Gives the end of the reopened log.
fn end_after_a_failed_sync(rig: &Rig, log: &SimLog) -> Offset {
    *rig.disk.faults() = Faults {
        syncs: 1.0,
        writes: 0.5,
        ..Faults::default()
    };
    assert!(block_on(log.flush()).is_err());
    *rig.disk.faults() = Faults::default();
    rig.open().log_end()
}

#[test]
fn a_failed_sync_cuts_nothing_that_was_synced_during_a_roll() {
    for_each_seed(200, |seed| {
        let rig = Rig {
            disk: SimDisk::new(seed),
            ..Rig::small()
        };
        let log = rig.open();
        fill(&log, 10);
        let rolling = log.append(vec![one(NOW_MS)], LeaderEpoch(0), NOW_MS);
        block_on(zip(after(seed % 8, log.flush()), rolling))
            .0
            .unwrap();
        fill(&log, 1);
        assert!(end_after_a_failed_sync(&rig, &log) >= Offset(10));
    });
}

#[test]
fn a_failed_sync_cuts_nothing_that_an_earlier_run_synced_after_its_checkpoint() {
    for_each_seed(50, |seed| {
        let rig = Rig::new(seed, |_| {});
        let log = rig.open();
        fill(&log, 3);
        block_on(log.flush()).unwrap();
        let log = rig.open();
        fill(&log, 1);
        assert!(end_after_a_failed_sync(&rig, &log) >= Offset(3));
    });
}

#[test]
fn no_append_succeeds_once_a_sync_has_failed() {
    for_each_seed(100, |seed| {
        let rig = Rig::new(seed, |_| {});
        let log = rig.open();
        fill(&log, 3);
        rig.disk.faults().syncs = 1.0;
        rig.disk.take_counts();
        let appending = async {
            let results = log.append(vec![one(NOW_MS)], LeaderEpoch(0), NOW_MS).await;
            assert_eq!(results[0].is_ok(), rig.disk.take_counts().file_syncs == 0);
        };
        assert!(
            block_on(zip(log.flush(), after(seed % 4, appending)))
                .0
                .is_err()
        );

        rig.disk.faults().syncs = 0.0;
        block_on(rig.open().flush()).unwrap();
        rig.disk.cut_power();
        assert_eq!(offsets_of(&rig.open()), Vec::from_iter(0..log.log_end().0));
    });
}

#[test]
fn a_roll_for_every_batch_holds_few_files_with_or_without_the_background() {
    for_each_seed(10, |seed| {
        let rig = Rig::new(seed, |config| config.segment_ms = 1);
        let log = rig.open();
        let batches = (0..40).map(|number| one(NOW_MS + 10 * number)).collect();
        let background = async {
            while seed % 2 == 0 && log.log_end() < Offset(40) {
                after(1, log.flush_rolled()).await.unwrap();
            }
        };
        let watching = async {
            while log.log_end() < Offset(40) {
                assert!(log.state.borrow().rolled.len() <= MAX_PENDING_ROLLED + 1);
                // Beside those: the active segment, and an index or snapshot for each task.
                assert!(rig.disk.open_files() <= MAX_PENDING_ROLLED + 4);
                yield_now().await;
            }
        };
        block_on(zip(
            log.append(batches, LeaderEpoch(0), NOW_MS),
            zip(background, watching),
        ));
        assert_eq!(rig.offsets("log"), Vec::from_iter(0..40));
    });
}

#[test]
fn rolls_on_a_full_disk_hold_few_files_and_writes_resume() {
    let rig = Rig::new(0, |config| config.segment_bytes = ONE_BYTES as u32);
    let log = rig.open();
    fill(&log, 1);
    for _ in 0..40 {
        // There is never room for both the batch and a snapshot.
        rig.disk.faults().capacity_bytes = Some(rig.disk.used_bytes());
        assert!(append(&log, one(NOW_MS)).is_err());
        rig.disk.faults().capacity_bytes = Some(rig.disk.used_bytes() + ONE_BYTES);
        fill(&log, 1);
        let rolled = &log.state.borrow().rolled;
        assert!(rolled.iter().filter(|at| at.capture.is_some()).count() <= MAX_PENDING_ROLLED);
        assert!(rig.disk.open_files() <= MAX_PENDING_ROLLED + 1);
    }
    rig.disk.faults().capacity_bytes = None;
    fill(&log, 1);
    assert!(!log.has_rolled_segments_to_flush());
    assert_eq!(offsets_of(&rig.open()), Vec::from_iter(0..42));
}

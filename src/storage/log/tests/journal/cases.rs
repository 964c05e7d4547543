//! Single cases of writing through the journal, and of replaying it.

use super::*;
use crate::storage::synced::PreviousSyncedOffsets;

#[test]
fn writes_to_several_logs_share_one_sync() {
    let machine = Machine::new(0);
    let run = machine.start();
    run.warm_up();
    machine.disk.take_counts();
    for index in 0..2 {
        append(&run.log(index).unwrap(), one(NOW_MS)).unwrap();
    }
    block_on(run.journal.commit_next());
    for index in 0..2 {
        let durable = block_on(run.log(index).unwrap().wait_for_journal());
        assert_eq!(durable, Some(Offset(3)));
    }
    assert_eq!(machine.disk.take_counts().file_syncs, 1);
}

#[test]
fn a_large_write_is_not_journaled_and_later_ones_wait_for_its_fsync() {
    let machine = Machine::new(0);
    let run = machine.start();
    run.warm_up();
    let log = run.log(0).unwrap();
    append(&log, batch(&[record(1, 300)])).unwrap();
    append(&log, one(NOW_MS)).unwrap();
    block_on(run.journal.commit_next());
    assert_eq!(block_on(log.wait_for_journal()), None);
    assert_eq!(log.checkpoint().recovery_point, Offset(2));
}

#[test]
fn a_failed_frame_is_made_up_for_by_an_fsync_of_the_log() {
    let machine = Machine::new(0);
    let run = machine.start();
    run.warm_up();
    let log = run.log(0).unwrap();
    append(&log, one(NOW_MS)).unwrap();
    machine.disk.faults().syncs = 1.0;
    block_on(run.journal.commit_next());
    machine.disk.faults().syncs = 0.0;
    assert_eq!(block_on(log.wait_for_journal()), None);
    assert_eq!(block_on(log.flush()).unwrap(), Offset(3));
}

#[test]
fn a_failed_log_keeps_its_records_and_does_not_stop_the_journal() {
    let machine = Machine::new(0);
    let run = machine.start();
    run.warm_up();
    run.write_one_frame(0);
    *machine.disk.faults() = crate::storage::sim::Faults {
        writes: 1.0,
        syncs: 1.0,
        ..Default::default()
    };
    assert!(block_on(run.log(0).unwrap().flush()).is_err());
    *machine.disk.faults() = Default::default();
    let (mut journaled, log) = (0, run.log(1).unwrap());
    run.drive(async {
        for _ in 0..200 {
            run.write(1, &[20]).await.unwrap();
            journaled += u32::from(log.recovery_point() < log.log_end());
        }
    });
    assert!(
        journaled > 60,
        "{journaled} writes went through the journal"
    );
    assert!(machine.journal_files().len() <= LIMITS.max_files + 1);
    machine.disk.cut_power();
    machine.verify();
}

#[test]
fn a_damaged_frame_before_a_good_one_is_damage_and_no_torn_tail() {
    let machine = Machine::new(0);
    let run = machine.start();
    run.warm_up();
    let size_bytes = run.log(0).unwrap().size_bytes();
    (0..2).for_each(|_| run.write_one_frame(0));
    let open = |path: &Path| block_on(machine.disk.open(path, OpenMode::Existing)).unwrap();
    block_on(open(&path(0, "log")).truncate(size_bytes)).unwrap();
    let journal = open(&machine.journal_files()[0]);
    block_on(journal.write_at(100, vec![vec![0xff].into()])).unwrap();
    machine.start();
    let mut fixture = Fixture::new(0, |_| {});
    (fixture.disk, fixture.checkpoint) =
        (machine.disk.clone(), machine.models[0].borrow().checkpoint);
    assert_eq!(fixture.checkpoint.recovery_point, Offset(4));
    assert!(matches!(
        fixture.try_open(NOW_MS),
        Err(LogError::Damaged(_))
    ));
}

#[test]
fn a_clean_stop_leaves_neither_journal_nor_markers() {
    let machine = Machine::new(0);
    let run = machine.start();
    run.warm_up();
    (0..LOGS).for_each(|index| run.write_one_frame(index));
    assert_eq!(machine.journal_files().len(), 1);
    (0..LOGS).for_each(|index| block_on(run.log(index).unwrap().close()).unwrap());
    block_on(run.journal.files.close());
    assert_eq!(machine.journal_files(), [] as [PathBuf; 0]);
    for (_, folder) in (0..LOGS).map(folder_of) {
        assert!(!block_on(Replay::is_needed(&machine.disk, &folder)).unwrap());
    }
}

/// Writes to the first log until its writes are deferred, and gives the file's length before them.
fn defer_two_writes(run: &Run<'_>) -> u64 {
    run.warm_up();
    // Otherwise the log would count as busy, and write directly.
    run.machine.now_ms.update(|now_ms| now_ms + 2000);
    run.write_one_frame(0);
    let size_bytes = run.log(0).unwrap().size_bytes();
    (0..2).for_each(|_| run.write_one_frame(0));
    assert_eq!(stored_bytes(&run.machine.disk), size_bytes);
    size_bytes
}

fn stored_bytes(disk: &SimDisk) -> u64 {
    let file = block_on(disk.open(&path(0, "log"), OpenMode::Existing)).unwrap();
    block_on(file.size_bytes()).unwrap()
}

#[test]
fn deferred_writes_are_readable_at_once_and_reach_the_segment_in_one_write() {
    let machine = Machine::new(0);
    let run = machine.start();
    defer_two_writes(&run);
    let log = run.log(0).unwrap();
    assert_eq!(read_all(&log).len(), 5);
    machine.disk.take_counts();
    block_on(log.write_tail(TailPart::All)).unwrap();
    assert_eq!(machine.disk.take_counts().writes, 1);
    assert_eq!(stored_bytes(&machine.disk), log.size_bytes());
}

#[test]
fn deferred_writes_reach_the_segment_on_a_disk_that_has_filled_since() {
    let machine = Machine::new(0);
    let run = machine.start();
    defer_two_writes(&run);
    machine.disk.faults().capacity_bytes = Some(0);
    let log = run.log(0).unwrap();
    assert_eq!(block_on(log.flush()).unwrap(), Offset(5));
    assert_eq!(stored_bytes(&machine.disk), log.size_bytes());
}

#[test]
fn a_stray_folder_gets_its_records() {
    let machine = Machine::new(0);
    defer_two_writes(&machine.start());
    let (disk, folder) = (&machine.disk, folder_of(0).1);
    let stray = Path::new("/").join(crate::storage::folder::stray_name("t", 0));
    block_on(disk.rename(&folder, &stray)).unwrap();
    let mut replay = block_on(Replay::run_all(disk.clone(), Path::new("/"), vec![])).unwrap();
    block_on(replay.finish());
    assert!(!block_on(replay.remove_files(|_| true)).unwrap());
    block_on(disk.rename(&stray, &folder)).unwrap();
    machine.verify();
}

#[test]
fn the_journal_is_kept_for_a_missing_folder_only_while_its_partition_exists() {
    let machine = Machine::new(0);
    defer_two_writes(&machine.start());
    block_on(machine.disk.remove_dir_all(&folder_of(0).1)).unwrap();
    let mut replay = block_on(machine.replay(0..LOGS));
    assert!(block_on(replay.remove_files(|_| true)).unwrap());
    assert!(!block_on(replay.remove_files(|_| false)).unwrap());
    assert_eq!(machine.journal_files(), [] as [PathBuf; 0]);
}

#[test]
fn an_unreadable_block_of_the_journal_costs_no_other_frame() {
    let machine = Machine::new(0);
    defer_two_writes(&machine.start());
    machine.disk.faults().bad_sector = Some((LIMITS.file_bytes - 1, LIMITS.file_bytes));
    let run = machine.start();
    assert_eq!(block_on(run.open(0)).unwrap().log_end(), Offset(5));
}

#[test]
fn an_expired_journal_keeps_no_record() {
    let machine = Machine::new(0);
    let run = machine.start();
    run.warm_up();
    let has_records = || {
        machine.journal_files().iter().any(|path| {
            let file = block_on(machine.disk.open(path, OpenMode::Existing)).unwrap();
            (block_on(file.read_at(0, 1 << 20)).unwrap().iter()).any(|byte| *byte != 0)
        })
    };
    run.drive(async {
        for _ in 0..30 {
            run.write(0, &[20]).await.unwrap();
        }
        assert!(machine.disk.observe(has_records));
        run.journal.files.expire();
        run.journal.files.retire_expired();
        for _ in 0..500 {
            yield_now().await;
        }
    });
    assert!(!has_records());
    machine.disk.cut_power();
    machine.verify();
}

#[test]
fn a_last_frame_that_is_damaged_after_a_kill_is_no_torn_tail() {
    let machine = Machine::new(0);
    defer_two_writes(&machine.start());
    let disk = &machine.disk;
    let journal = block_on(disk.open(&machine.journal_files()[0], OpenMode::Existing)).unwrap();
    let bytes = block_on(journal.read_at(0, 1 << 20)).unwrap();
    let last = bytes.iter().rposition(|byte| *byte != 0).unwrap();
    block_on(journal.write_at(last as u64, vec![vec![0].into()])).unwrap();
    machine.start();
    let mut fixture = Fixture::new(0, |_| {});
    (fixture.disk, fixture.checkpoint) = (disk.clone(), machine.models[0].borrow().checkpoint);
    assert_eq!(fixture.checkpoint.recovery_point, Offset(4));
    let synced = block_on(PreviousSyncedOffsets::read(disk.clone(), Path::new("/"))).unwrap();
    fixture.checkpoint.recovery_point = synced.offsets[&folder_of(0).0];
    assert_eq!(fixture.checkpoint.recovery_point, Offset(5));
    assert!(matches!(
        fixture.try_open(NOW_MS),
        Err(LogError::Damaged(_))
    ));
}

#[test]
fn a_frame_in_flight_gives_a_closed_log_no_synced_offset() {
    let machine = Machine::new(0);
    let run = machine.start();
    run.warm_up();
    let log = run.log(0).unwrap();
    append(&log, one(NOW_MS)).unwrap();
    block_on(log.abandon());
    block_on(run.journal.commit_next());
    let synced = block_on(PreviousSyncedOffsets::read(
        machine.disk.clone(),
        Path::new("/"),
    ));
    assert_eq!(synced.unwrap().offsets, BTreeMap::new());
}

#[test]
fn a_journal_that_is_not_reclaimed_runs_out_before_it_is_full() {
    let machine = Machine::new(0);
    let run = machine.start();
    run.warm_up();
    let (files, log) = (&run.journal.files, run.log(0).unwrap());
    let is_running_out = |_| {
        run.write_one_frame(0);
        machine.now_ms.update(|now_ms| now_ms + 2000);
        let is_full = files.is_running_out();
        block_on(files.grow_when_needed().or(async {
            for _ in 0..100 {
                yield_now().await;
            }
            Ok(())
        }))
        .unwrap();
        is_full
    };
    // Four frames fill a file, and the third of four files leaves only one.
    assert_eq!((0..12).position(is_running_out), Some(8));
    assert!(log.recovery_point() < log.log_end());
}

#[test]
fn a_full_journal_counts_the_writes_that_it_turns_away() {
    let machine = Machine::new(0);
    let run = machine.start();
    run.warm_up();
    let (before, log) = (run.journal.usage(), run.log(0).unwrap());
    // No frame is committed, so the pending ones reach their limit.
    (0..1000).for_each(|_| _ = append(&log, one(NOW_MS)).unwrap());
    let after = run.journal.usage();
    assert!(after.overflows > before.overflows && after.appends > before.appends);
    assert!(after.overflows + after.appends <= before.overflows + before.appends + 1000);
}

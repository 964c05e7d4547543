//! Taking a folder over from Kafka. The folders are our own logs, without the files that Kafka lacks.

use std::fs;

use super::transactions::{marker, read_committed, transactional};
use super::*;
use crate::storage::kafka::{AdoptError, Adoption, adopt, release};
use crate::storage::log::aborts::LISTED_ABORTS;

impl Fixture {
    fn remove_own_files(&self) {
        let is_own = |name: &&String| name.starts_with("log-") || name.ends_with(".resume");
        let names = self.names();
        (names.iter().filter(is_own)).for_each(|name| self.remove(&Path::new(DIR).join(name)));
    }

    fn put(&self, path: &Path, bytes: Vec<u8>) {
        let file = block_on(self.disk.open(path, OpenMode::Replace)).unwrap();
        block_on(file.write_at(0, vec![bytes.into()])).unwrap();
    }

    /// Edits work on real files, so the folder is copied out of the simulated disk and back. They
    /// are made twice, as after a crash.
    fn take_over(&mut self) -> Result<Adoption, AdoptError> {
        self.remove_own_files();
        let (real, disk) = (tempfile::tempdir().unwrap(), self.disk.clone());
        let adoption = adopt(
            disk,
            DIR.into(),
            real.path(),
            &self.config,
            self.checkpoint,
            NOW_MS,
        );
        let adoption = block_on(adoption)?;
        for name in self.names() {
            let path = Path::new(DIR).join(&name);
            fs::write(real.path().join(name), self.bytes(&path)).unwrap();
            self.remove(&path);
        }
        (adoption.edits.iter().chain(&adoption.edits)).for_each(|edit| edit.apply().unwrap());
        for entry in fs::read_dir(real.path()).unwrap().map(Result::unwrap) {
            self.put(
                &Path::new(DIR).join(entry.file_name()),
                fs::read(entry.path()).unwrap(),
            );
        }
        self.checkpoint.recovery_point = adoption.log_end;
        Ok(adoption)
    }
}

fn write(log: &SimLog, id: i64) -> i64 {
    append(log, transactional(id, 0, -1, item(NOW_MS, "k", Some("v")))).unwrap()
}

fn end(log: &SimLog, id: i64, commit: bool) {
    append(log, marker(id, 0, commit).to_batch(NOW_MS)).unwrap();
}

/// Plain records around aborted, committed and open transactions, and an idempotent producer.
fn mixed_log(fixture: &Fixture) -> SimLog {
    let log = fixture.open();
    for round in 0..3 {
        fill(&log, 7);
        _ = (write(&log, 1), write(&log, 2));
        end(&log, 1, false);
        end(&log, 2, true);
        append(&log, from_producer(3, 0, 2 * round, 2)).unwrap();
        block_on(log.flush_rolled()).unwrap();
    }
    write(&log, 1);
    fill(&log, 2);
    log
}

fn state_of(log: &SimLog) -> impl PartialEq + std::fmt::Debug + use<> {
    let stable = log.last_stable_offset(log.log_end());
    let shown = read_committed(log, stable, 1 << 20);
    (
        read_all(log),
        stable,
        shown,
        log.producers(),
        log.epoch_at(Offset(0)),
    )
}

#[test]
fn a_log_keeps_its_records_producers_and_transactions_after_a_stop_or_a_crash() {
    for is_clean in [true, false] {
        let mut fixture = Fixture::small();
        let log = mixed_log(&fixture);
        let (before, log_end) = (state_of(&log), log.log_end());
        block_on(log.begin_epoch(LeaderEpoch(0)));
        match is_clean {
            true => fixture.close(log),
            false => fixture.note_checkpoint(&log),
        }
        assert_eq!(fixture.take_over().unwrap().log_end, log_end);
        assert_eq!(fixture.offsets("log").last(), Some(&log_end.0));
        let log = fixture.open();
        assert_eq!(state_of(&log), before);
        let gap = append(&log, from_producer(3, 0, 7, 1));
        assert!(gap.is_err() && append(&log, from_producer(3, 0, 6, 1)).is_ok());
    }
}

#[test]
fn after_a_clean_stop_neither_the_take_over_nor_the_next_start_reads_old_batches() {
    let mut fixture = Fixture::small();
    let log = fixture.open();
    fill(&log, 29);
    fixture.close(log);
    for base in [0, 10, 20] {
        fixture.edit(&path(base, "log"), |bytes| bytes[100..500].fill(0xff));
    }
    assert_eq!(fixture.take_over().unwrap().log_end, Offset(29));
    assert_eq!(fixture.open().log_end(), Offset(29));
}

#[test]
fn a_torn_tail_is_cut_and_damage_below_the_recovery_point_is_refused() {
    let torn = |recovery_point| {
        let mut fixture = Fixture::small();
        let log = fixture.open();
        fill(&log, 25);
        fixture.close(log);
        fixture.remove(&path(25, "snapshot"));
        fixture.edit(&path(20, "log"), |bytes| bytes[380..].fill(0));
        fixture.edit(&path(20, "index"), |bytes| bytes.resize(8000, 0));
        fixture.checkpoint.clean_shutdown = false;
        fixture.checkpoint.recovery_point = Offset(recovery_point);
        fixture
    };
    let mut fixture = torn(20);
    assert_eq!(fixture.take_over().unwrap().torn_bytes, 200);
    assert!(fixture.bytes(&path(20, "index")).len() <= 8);
    assert_eq!(offsets_of(&fixture.open()), Vec::from_iter(0..23));
    let refusal = torn(25).take_over().unwrap_err();
    assert!(
        matches!(refusal, AdoptError::Log(LogError::Damaged(_))),
        "{refusal}"
    );
}

#[test]
fn a_log_that_ends_before_its_recovery_point_is_refused() {
    let losses: [fn(&Fixture); 3] = [
        |fixture| fixture.edit(&path(10, "log"), |bytes| bytes.truncate(300)),
        |fixture| fixture.remove(&path(10, "log")),
        |fixture| {
            [0, 10]
                .iter()
                .for_each(|base| fixture.remove(&path(*base, "log")))
        },
    ];
    for lose in losses {
        let mut fixture = Fixture::small();
        let log = fixture.open();
        fill(&log, 15);
        fixture.close(log);
        lose(&fixture);
        let refusal = fixture.take_over().unwrap_err().to_string();
        assert!(refusal.contains("had flushed it to 15"), "{refusal}");
    }
}

#[test]
fn a_log_without_its_leader_epochs_is_read_whole() {
    for has_epochs in [true, false] {
        let mut fixture = Fixture::small();
        let log = fixture.open();
        fill(&log, 15);
        fixture.close(log);
        if !has_epochs {
            fixture.remove(&Path::new(DIR).join("leader-epoch-checkpoint"));
        }
        assert_eq!(fixture.take_over().unwrap().was_scanned_whole, !has_epochs);
        assert_eq!(fixture.open().epoch_at(Offset(3)), Some(LeaderEpoch(0)));
    }
}

#[test]
fn an_old_message_format_is_refused_and_never_cut_as_a_torn_tail() {
    let length_crc_and_magic = [0, 0, 0, 22, 1, 2, 3, 4, 1];
    let message = [&[0; 8][..], &length_crc_and_magic, &[0; 17]].concat();
    for (base, position) in [(0, 0), (10, 500)] {
        let mut fixture = Fixture::small();
        let log = fixture.open();
        fill(&log, 15);
        fixture.close(log);
        fixture.edit(&path(base, "log"), |bytes| {
            drop(bytes.splice(position.., message.clone()))
        });
        fixture.checkpoint = Checkpoint::default();
        assert!(matches!(fixture.take_over(), Err(AdoptError::OldFormat(_))));
    }
}

#[test]
fn kafkas_interrupted_compaction_is_finished_only_if_every_file_was_written() {
    for (index_suffix, expected) in [("index.swap", 12), ("index.cleaned", 30)] {
        let mut fixture = Fixture::small();
        let log = fixture.open();
        fill(&log, 30);
        fixture.close(log);
        let last_of = |base| fixture.bytes(&path(base, "log")).split_off(900);
        fixture.put(&path(0, "log.swap"), [last_of(0), last_of(10)].concat());
        fixture.put(&path(0, index_suffix), Vec::new());
        fixture.put(&path(5, "log.deleted"), vec![1; 50]);
        fixture.take_over().unwrap();
        assert!(
            fixture
                .names()
                .iter()
                .all(|name| name.matches('.').count() < 2)
        );
        assert_eq!(offsets_of(&fixture.open()).len(), expected);
    }
}

#[test]
fn deleted_records_stay_deleted_both_ways() {
    let mut fixture = Fixture::small();
    let log = fixture.open();
    fill(&log, 15);
    block_on(log.delete_before(Offset(4))).unwrap();
    fixture.close(log);
    fixture.take_over().unwrap();
    let (disk, config) = (fixture.disk.clone(), Arc::new(fixture.config.clone()));
    let released = release(disk, DIR.into(), TOPIC, config, fixture.checkpoint, NOW_MS);
    let released = block_on(released).unwrap();
    assert_eq!(
        (released.log_start, released.log_end),
        (Offset(4), Offset(15))
    );
}

#[test]
fn kafka_gets_a_snapshot_from_before_the_batches_that_may_be_retried() {
    let log = Fixture::new(0, |_| {}).open();
    append(&log, from_producer(9, 0, 0, 1)).unwrap();
    assert_eq!(log.kafkas_snapshot_offset(), log.log_end());
    let (aborted, open) = (write(&log, 1), write(&log, 2));
    let bases =
        Vec::from_iter((0..7).map(|sequence| append(&log, from_producer(3, 0, sequence, 1))));
    end(&log, 1, false);
    let offset = log.kafkas_snapshot_offset();
    assert_eq!(offset.0, *bases[2].as_ref().unwrap());
    let entries = log.snapshot_before(offset).into_iter();
    let entries = entries.map(|it| (it.producer_id.0, it.last_offset.0, it.transaction_start.0));
    assert_eq!(
        Vec::from_iter(entries),
        [(1, aborted, aborted), (2, open, open), (9, 0, -1)]
    );
}

#[test]
fn a_read_of_kafkas_segments_lists_a_bounded_number_of_aborts() {
    let mut fixture = Fixture::new(0, |_| {});
    let log = fixture.open();
    for _ in 0..3 * LISTED_ABORTS {
        write(&log, 1);
        end(&log, 1, false);
    }
    fixture.close(log);
    fixture.take_over().unwrap();
    let log = fixture.open();
    let read = block_on(log.read_committed(Offset(0)..log.log_end(), usize::MAX, true));
    assert_eq!(read.unwrap().unwrap().1.len(), LISTED_ABORTS);
    assert_eq!(read_committed(&log, log.log_end(), 1 << 20), [0_i64; 0]);
}

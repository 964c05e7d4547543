//! Direct writes, and the tail cache that serves their readers.

use super::*;

/// Writes to the first log until it is busy, and so writes directly.
fn busy_log(run: &Run<'_>) -> Rc<SimLog> {
    run.warm_up();
    (0..2).for_each(|_| block_on(run.write(0, &[200])).unwrap());
    run.machine.disk.take_counts();
    run.log(0).unwrap()
}

/// Reads the last batch, and gives how many reads of the disk that took.
fn read_last(machine: &Machine, log: &SimLog) -> u64 {
    let read = log.read(log.log_end() + -1, log.log_end(), 1 << 20, true);
    let range = block_on(read).unwrap().unwrap();
    machine.disk.take_counts();
    let bytes = block_on(range.file.read_at(range.position, range.length)).unwrap();
    assert_eq!(bytes.len(), range.length);
    machine.disk.take_counts().reads
}

#[test]
fn a_large_write_goes_to_the_disk_once_and_is_read_from_memory() {
    let machine = Machine::new(0);
    let run = machine.start();
    let log = busy_log(&run);
    block_on(run.write(0, &[300])).unwrap();
    let counts = machine.disk.take_counts();
    assert_eq!((counts.direct_segment_writes, counts.file_syncs), (1, 1));
    assert_eq!(read_last(&machine, &log), 0);
    let file = block_on(machine.disk.open(&path(0, "log"), OpenMode::Existing)).unwrap();
    assert_eq!(block_on(file.size_bytes()).unwrap(), log.size_bytes());
    machine.disk.cut_power();
    machine.verify();
}

#[test]
fn a_reader_that_misses_the_cache_gets_the_next_writes_into_the_page_cache() {
    let machine = Machine::new(0);
    let run = machine.start();
    let log = busy_log(&run);
    block_on(run.journal.cache.expire_after(async || {}));
    assert_eq!(read_last(&machine, &log), 1);
    block_on(run.write(0, &[300])).unwrap();
    assert_eq!(machine.disk.take_counts().direct_segment_writes, 0);
    machine.verify();
}

#[test]
fn a_full_disk_rejects_a_large_write_and_leaves_the_log_working() {
    let machine = Machine::new(0);
    let run = machine.start();
    let log = busy_log(&run);
    machine.disk.faults().capacity_bytes = Some(0);
    let accepted = (0..10).take_while(|_| block_on(run.write(0, &[200])).is_ok());
    assert!(accepted.count() < 10 && !log.has_failed());
    machine.disk.faults().capacity_bytes = None;
    block_on(run.write(0, &[200])).unwrap();
    machine.disk.cut_power();
    machine.verify();
}

#[test]
fn verifying_finds_damage_under_the_cache() {
    // The base offset, and the last byte.
    for from_end in [true, false] {
        let machine = Machine::new(0);
        let run = machine.start();
        let log = busy_log(&run);
        let (offset, start) = (log.log_end(), log.size_bytes());
        block_on(run.write(0, &[300])).unwrap();
        let position = if from_end {
            log.size_bytes() - 1
        } else {
            start + 7
        };
        let file = block_on(machine.disk.open(&path(0, "log"), OpenMode::Existing)).unwrap();
        block_on(file.write_at(position, vec![vec![0x55].into()])).unwrap();
        assert_eq!(read_last(&machine, &log), 0);
        let found = block_on(log.verify(offset, 0)).map(drop);
        assert!(
            matches!(found, Err(ReadError::Storage(LogError::Damaged(_)))),
            "{found:?}"
        );
    }
}

//! Opening a log after a crash, and after damage to its files.

use fastrand::Rng;

use super::model::for_each_seed;
use super::*;
use crate::storage::error::Damage;
use crate::storage::folder::PARTITION_METADATA_FILE;
use crate::storage::snapshot::{
    PREFIX_BYTES, RESUME_VERSION, Resume, SnapshotError, encode_checksummed,
};

fn damage(result: Result<SimLog, LogError>) -> Damage {
    match result {
        Err(LogError::Damaged(damage)) => damage,
        Err(other) => panic!("{other}"),
        Ok(log) => panic!("it opened, and ends at {}", log.log_end()),
    }
}

#[test]
fn a_bad_batch_is_a_torn_tail_above_the_recovery_point_and_damage_below_it() {
    for_each_seed(300, |seed| {
        let (mut fixture, mut rng) = (Fixture::small(), Rng::with_seed(seed));
        let log = fixture.open();
        let flushed = rng.i64(0..=28);
        fill(&log, flushed as usize);
        block_on(log.flush()).unwrap();
        fixture.note_checkpoint(&log);
        fill(&log, 28 - flushed as usize);
        drop(log);

        let victim = rng.i64(0..28);
        let (file, position) = (
            path(victim / 10 * 10, "log"),
            victim as u64 % 10 * ONE_BYTES,
        );
        // Bytes 12 to 15 are the leader epoch, which Kafka's checksum leaves out.
        let within = rng
            .choice((0..12).chain(16..100).collect::<Vec<_>>())
            .unwrap();
        let at = position as usize + within;
        let kind = rng.u8(..4);
        fixture.edit(&file, |bytes| match kind {
            0 => bytes.truncate(at),
            1 => bytes.truncate(position as usize),
            // Like a sector that was never written.
            2 => bytes[position as usize..][..ONE_BYTES as usize].fill(0),
            _ => bytes[at] ^= 1 << rng.u8(..8),
        });
        let corrupted = fixture.bytes(&file);
        // A crash never flips a bit, but in a file's last batch a flip looks like a torn write.
        let is_bit_flip = kind == 3 && ![9, 19, 27].contains(&victim);
        if victim >= flushed && is_bit_flip && fixture.try_open(NOW_MS).is_ok() {
            // The batch's part of some sector is all zeros, which looks like a torn write.
            let mut pieces = (position..position + ONE_BYTES).collect::<Vec<_>>();
            pieces.retain(|at| corrupted[*at as usize] != 0);
            pieces.dedup_by_key(|at| *at / SimDisk::SECTOR_BYTES);
            let spanned = (position + ONE_BYTES).div_ceil(SimDisk::SECTOR_BYTES)
                - position / SimDisk::SECTOR_BYTES;
            assert!((pieces.len() as u64) < spanned);
        } else if victim < flushed || is_bit_flip {
            let found = damage(fixture.try_open(NOW_MS));
            assert_eq!((&found.file, found.position), (&file, position));
            assert_eq!(
                (fixture.bytes(&file), fixture.offsets("log")),
                (corrupted, vec![0, 10, 20])
            );
        } else {
            let log = fixture.open();
            fill(&log, 2);
            assert_eq!(offsets_of(&log), Vec::from_iter(0..victim + 2));
        }
    });
}

#[test]
fn after_a_clean_shutdown_nothing_is_torn_even_without_a_checkpoint() {
    let mut fixture = Fixture::small();
    let log = fixture.open();
    fill(&log, 5);
    fixture.close(log);
    fixture.edit(&path(0, "log"), |bytes| bytes.truncate(450));
    assert_eq!(damage(fixture.try_open(NOW_MS)).position, 400);
    fixture.checkpoint.recovery_point = Offset(0);
    assert_eq!(damage(fixture.try_open(NOW_MS)).position, 400);
    // The `.resume` file proves that a batch is missing.
    fixture.edit(&path(0, "log"), |bytes| bytes.truncate(400));
    assert_eq!(damage(fixture.try_open(NOW_MS)).position, 400);
}

#[test]
fn damage_in_an_old_segment_fails_only_the_reads_that_reach_it() {
    let mut fixture = Fixture::small();
    let log = fixture.open();
    fill(&log, 45);
    fixture.close(log);
    fixture.edit(&path(0, "log"), |bytes| bytes[416] = 9);
    fixture.remove(&path(20, "log"));
    let log = fixture.open();
    let fault = |offset| match block_on(fetch(&log, Offset(offset), 1)) {
        Err(ReadError::Storage(LogError::Damaged(damage))) => Some((damage.file, damage.position)),
        other => other.map(|_| None).unwrap(),
    };
    assert_eq!(fault(4), Some((path(0, "log"), 400)));
    fixture.disk.take_counts();
    assert_eq!(fault(4), Some((path(0, "log"), 400)));
    assert_eq!(fixture.disk.take_counts().reads, 0, "it was scanned again");
    assert_eq!(fault(25), Some((path(10, "log"), 1000)));
    assert_eq!(
        [fault(8), fault(15), fault(30), fault(44)],
        [None, None, None, None]
    );
    assert_eq!(fixture.bytes(&path(0, "log")).len(), 1000);
}

#[test]
fn a_folder_is_opened_only_for_its_own_topic() {
    let mut fixture = Fixture::small();
    let log = fixture.open();
    fill(&log, 1);
    fixture.close(log);
    let (identity, other) = (
        Path::new(DIR).join(PARTITION_METADATA_FILE),
        TopicId::random(),
    );
    fixture.edit(&identity, |text| {
        *text = format!("version: 0\ntopic_id: {other}").into()
    });
    assert!(matches!(fixture.try_open(NOW_MS), Err(LogError::OtherTopic(id)) if id == other));
    fixture.remove(&identity);
    assert_eq!(damage(fixture.try_open(NOW_MS)).file, identity);
    block_on(fixture.disk.remove_dir_all(Path::new(DIR))).unwrap();
    assert!(
        damage(fixture.try_open(NOW_MS))
            .reason
            .contains("flushed to offset 1")
    );
}

#[test]
fn a_restart_scans_only_what_was_not_known_to_be_flushed() {
    let mut fixture = Fixture::new(0, |config| config.segment_bytes = 3 << 20);
    let large = batch(&[item(NOW_MS, "k", Some(&"v".repeat(20_000)))]);
    let log = fixture.open();
    append(&log, from_producer(1, 0, 0, 1)).unwrap();
    block_on(log.append(vec![large.clone(); 260], LeaderEpoch(2), NOW_MS + 60_000));
    block_on(log.flush_rolled()).unwrap();
    block_on(log.append(vec![large.clone()], LeaderEpoch(2), NOW_MS + 120_000));
    block_on(log.flush()).unwrap();
    assert!(log.has_rolled_segments_to_flush());
    block_on(log.flush_rolled()).unwrap();
    assert_eq!(fixture.offsets("resume"), [157, 262]);
    block_on(log.append(vec![large; 3], LeaderEpoch(4), NOW_MS + 120_000));
    block_on(log.flush()).unwrap();
    fixture.disk.cut_power();

    for max_bytes in [150_000, 60_000] {
        fixture.disk.take_counts();
        let log = fixture.open();
        assert!(fixture.disk.take_counts().read_bytes < max_bytes);
        assert_eq!(log.log_end(), Offset(265));
        assert_eq!(append(&log, from_producer(1, 0, 0, 1)).unwrap(), 0);
        assert_eq!(
            log.end_of_epoch(LeaderEpoch(3)),
            Some((LeaderEpoch(2), Offset(262)))
        );
        assert_eq!(read_all(&log).len(), 265);
        fixture.close(log);
    }
    assert_eq!(fixture.offsets("resume"), [157, 265]);
}

/// No checksum covers a batch's offset, and the scan of a large segment starts at its last index entry.
#[test]
fn a_corrupt_offset_where_a_scan_starts_midway_is_damage_and_truncates_nothing() {
    let large = batch(&[item(NOW_MS, "k", Some(&"v".repeat(100_000)))]);
    let (file, position) = (path(0, "log"), 3 * large.header.size_bytes());
    for later_batches in [5, 0] {
        let mut fixture = Fixture::new(0, |_| {});
        let log = fixture.open();
        block_on(log.append(vec![large.clone(); 3], LeaderEpoch(0), NOW_MS));
        fill(&log, 1 + later_batches);
        fixture.close(log);
        for bit in (0..64).rev() {
            let flip = |bytes: &mut Vec<u8>| bytes[position + 7 - bit / 8] ^= 1 << (bit % 8);
            fixture.edit(&file, flip);
            let corrupted = fixture.bytes(&file);
            assert_eq!(damage(fixture.try_open(NOW_MS)).position, position as u64);
            assert!(fixture.bytes(&file) == corrupted, "bit {bit}");
            fixture.edit(&file, flip);
        }
        assert_eq!(read_all(&fixture.open()).len(), 4 + later_batches);
    }
}

#[test]
fn batches_that_reach_the_resume_point_at_another_position_are_damage() {
    let mut fixture = Fixture::small();
    let log = fixture.open();
    fill(&log, 8);
    fixture.close(log);
    // One whole batch takes all eight offsets, and so what follows it looks like a torn tail.
    let wide = batch(&vec![item(NOW_MS, "k", None); 8]);
    let other = Fixture::small();
    append(&other.open(), wide).unwrap();
    let (file, start) = (path(0, "log"), other.bytes(&path(0, "log")));
    fixture.edit(&file, |bytes| bytes[..start.len()].copy_from_slice(&start));
    assert_eq!(damage(fixture.try_open(NOW_MS)).position, 0);
    assert_eq!(fixture.bytes(&file).len(), 800);
}

#[test]
fn indexes_that_reach_beyond_their_resume_point_are_rebuilt() {
    let mut fixture = Fixture::small();
    let log = fixture.open();
    fill(&log, 8);
    fixture.close(log);
    fixture.edit(&path(8, "resume"), |bytes| {
        let mut body = bytes.split_off(PREFIX_BYTES);
        let position = 800_u64.to_be_bytes();
        let at = body.windows(8).position(|it| it == position).unwrap();
        body[at..at + 8].copy_from_slice(&100_u64.to_be_bytes());
        *bytes = encode_checksummed(RESUME_VERSION, |out| out.extend(body));
    });
    let log = fixture.open();
    fill(&log, 1);
    assert_eq!(offsets_of(&log), Vec::from_iter(0..9));
}

#[test]
fn a_checkpointed_log_start_deletes_nothing() {
    let mut fixture = Fixture::small();
    let log = fixture.open();
    fill(&log, 35);
    block_on(log.delete_before(Offset(3))).unwrap();
    fixture.close(log);
    for wrong in [20, 23, 93] {
        fixture.checkpoint.log_start = Offset(wrong);
        let log = fixture.open();
        assert_eq!(block_on(log.apply_retention(END, NOW_MS)).unwrap(), 0);
        assert_eq!(offsets_of(&log), Vec::from_iter(3..35));
    }
}

#[test]
fn a_log_that_starts_later_than_retention_left_it_is_damaged() {
    let mut fixture = Fixture::small();
    fixture.config.retention_bytes = 25 * ONE_BYTES as i64;
    let log = fixture.open();
    fill(&log, 35);
    assert_eq!(block_on(log.apply_retention(END, NOW_MS)).unwrap(), 1);
    fixture.disk.cut_power();
    assert_eq!(fixture.open().log_start(), Offset(10));
    fixture.remove(&path(10, "log"));
    assert_eq!(damage(fixture.try_open(NOW_MS)).file, path(10, "log"));
}

#[test]
fn a_bad_header_costs_one_scan_and_blocks_neither_earlier_records_nor_retention() {
    // The index has entries for 3, 6 and 9.
    for (victim, keeps_index) in [(0, true), (4, true), (9, true), (4, false)] {
        let mut fixture = Fixture::small();
        fixture.config.retention_ms = 1000;
        let log = fixture.open();
        fill(&log, 25);
        fixture.close(log);
        fixture.edit(&path(0, "log"), |bytes| bytes[victim * 100 + 16] = 9);
        if !keeps_index {
            fixture.remove(&path(0, "index"));
        }
        let log = fixture.try_open(NOW_MS + 1000).unwrap();
        let victim = victim as i64;
        assert!(block_on(fetch(&log, Offset(victim), 1)).is_err());
        for offset in 0..10 {
            fixture.disk.take_counts();
            match block_on(log.read(Offset(offset), END, 9999, true)) {
                Err(ReadError::Storage(LogError::Damaged(damage))) => {
                    assert_eq!(offset, victim);
                    assert_eq!(damage.position, victim as u64 * ONE_BYTES);
                }
                range => {
                    let range = range.unwrap().unwrap();
                    let end = if offset < victim { victim } else { 10 };
                    assert_eq!(range.position, offset as u64 * ONE_BYTES);
                    assert_eq!(range.length as u64, (end - offset) as u64 * ONE_BYTES);
                }
            }
            assert!(fixture.disk.take_counts().reads <= 1);
        }
        let time_of = |offset| block_on(log.offset_for_time(NOW_MS + offset, END));
        assert!(time_of(victim).is_err());
        assert_eq!(time_of(15).unwrap().unwrap().offset, Offset(15));
        let removed = |now_ms| block_on(log.apply_retention(END, now_ms)).unwrap();
        assert_eq!((removed(NOW_MS + 1010), removed(NOW_MS + 1011)), (0, 1));
    }
}

#[test]
fn a_resume_file_that_breaks_an_invariant_is_ignored_despite_its_checksum() {
    // The positions of the segment's base offset, and of the second leader epoch.
    for (position, value) in [(8 + 7, 9), (56 + 12 + 3, 0)] {
        let mut fixture = Fixture::small();
        let log = fixture.open();
        for epoch in [1, 2] {
            block_on(log.append(vec![one(NOW_MS)], LeaderEpoch(epoch), NOW_MS));
        }
        fixture.close(log);
        fixture.edit(&path(2, "resume"), |bytes| {
            let mut body = bytes.split_off(PREFIX_BYTES);
            body[position] = value;
            *bytes = encode_checksummed(RESUME_VERSION, |out| out.extend(body));
            assert_eq!(Resume::parse(bytes).unwrap_err(), SnapshotError::Order);
        });
        let log = fixture.open();
        block_on(log.begin_epoch(LeaderEpoch(3)));
        assert_eq!(log.last_epoch(), Some(LeaderEpoch(2)));
    }
}

#[test]
fn a_segment_whose_offsets_would_overflow_is_damage() {
    let fixture = Fixture::small();
    block_on(fixture.open().restart_at(Offset(5), NOW_MS)).unwrap();
    for name in fixture.names().iter().filter(|it| it.starts_with("log-")) {
        fixture.remove(&Path::new(DIR).join(name));
    }
    let last = path(i64::MAX - 9, "log");
    block_on(fixture.disk.rename(&path(5, "log"), &last)).unwrap();
    assert_eq!(damage(fixture.try_open(NOW_MS)).file, last);
}

#[test]
fn a_negative_epoch_in_the_first_batch_is_damage() {
    let fixture = Fixture::small();
    fill(&fixture.open(), 3);
    fixture.edit(&path(0, "log"), |bytes| bytes[12] ^= 0x80);
    assert!(matches!(
        fixture.try_open(NOW_MS),
        Err(LogError::Damaged(_))
    ));
}

#[test]
fn a_failed_first_write_to_an_emptied_log_leaves_its_topic_id() {
    for operations in 0..8 {
        let fixture = Fixture::small();
        let log = fixture.open();
        append(&log, one(NOW_MS)).unwrap();
        block_on(log.restart_at(Offset(0), NOW_MS)).unwrap();
        let metadata = Path::new(DIR).join("partition.metadata");
        let size_bytes = || {
            let file = block_on(fixture.disk.open(&metadata, OpenMode::Existing)).unwrap();
            block_on(file.size_bytes()).unwrap()
        };
        let before = size_bytes();
        fixture.disk.faults().operations_left = Some(operations);
        let _ = append(&log, one(NOW_MS));
        fixture.disk.faults().operations_left = None;
        assert_eq!(size_bytes(), before);
    }
}

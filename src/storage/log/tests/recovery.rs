//! Opening a log after a crash, and after harm to its files.

use fastrand::Rng;

use super::model::for_each_seed;
use super::*;
use crate::storage::error::Damage;
use crate::storage::folder::PARTITION_METADATA_FILE;
use crate::storage::snapshot::{PREFIX_BYTES, RESUME_VERSION, encode_checksummed};

fn damage(result: Result<SimLog, LogError>) -> Damage {
    match result {
        Err(LogError::Damaged(damage)) => damage,
        Err(other) => panic!("{other}"),
        Ok(log) => panic!("it opened, and ends at {}", log.log_end()),
    }
}

#[test]
fn harm_past_the_recovery_point_is_a_torn_tail_and_before_it_is_damage() {
    for_each_seed(300, |seed| {
        let (mut rig, mut rng) = (Rig::small(), Rng::with_seed(seed));
        let log = rig.open();
        let flushed = rng.i64(0..=28);
        fill(&log, flushed as usize);
        block_on(log.flush()).unwrap();
        rig.note_checkpoint(&log);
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
        rig.edit(&file, |bytes| match kind {
            0 => bytes.truncate(at),
            1 => bytes.truncate(position as usize),
            // As a sector that was never written.
            2 => bytes[position as usize..][..ONE_BYTES as usize].fill(0),
            _ => bytes[at] ^= 1 << rng.u8(..8),
        });
        let harmed = rig.bytes(&file);
        // No crash flips a bit. In a file's last batch that cannot be told.
        let is_rot = kind == 3 && ![9, 19, 27].contains(&victim);
        if victim >= flushed && is_rot && rig.try_open(NOW_MS).is_ok() {
            // The batch has a piece of a sector that is all zeros anyway.
            let mut pieces = (position..position + ONE_BYTES).collect::<Vec<_>>();
            pieces.retain(|at| harmed[*at as usize] != 0);
            pieces.dedup_by_key(|at| *at / SimDisk::SECTOR_BYTES);
            let spanned = (position + ONE_BYTES).div_ceil(SimDisk::SECTOR_BYTES)
                - position / SimDisk::SECTOR_BYTES;
            assert!((pieces.len() as u64) < spanned);
        } else if victim < flushed || is_rot {
            let found = damage(rig.try_open(NOW_MS));
            assert_eq!((&found.file, found.position), (&file, position));
            assert_eq!(
                (rig.bytes(&file), rig.offsets("log")),
                (harmed, vec![0, 10, 20])
            );
        } else {
            let log = rig.open();
            fill(&log, 2);
            assert_eq!(offsets_of(&log), Vec::from_iter(0..victim + 2));
        }
    });
}

#[test]
fn after_a_clean_shutdown_nothing_is_torn_even_without_a_checkpoint() {
    let mut rig = Rig::small();
    let log = rig.open();
    fill(&log, 5);
    rig.close(log);
    rig.edit(&path(0, "log"), |bytes| bytes.truncate(450));
    assert_eq!(damage(rig.try_open(NOW_MS)).position, 400);
    rig.checkpoint.recovery_point = Offset(0);
    assert_eq!(damage(rig.try_open(NOW_MS)).position, 400);
    // The `.resume` file knows of the batch that is gone.
    rig.edit(&path(0, "log"), |bytes| bytes.truncate(400));
    assert_eq!(damage(rig.try_open(NOW_MS)).position, 400);
}

#[test]
fn damage_in_an_old_segment_is_named_to_its_readers_alone() {
    let mut rig = Rig::small();
    let log = rig.open();
    fill(&log, 45);
    rig.close(log);
    rig.edit(&path(0, "log"), |bytes| bytes[416] = 9);
    rig.remove(&path(20, "log"));
    let log = rig.open();
    let fault = |offset| match block_on(fetch(&log, Offset(offset), 1)) {
        Err(ReadError::Storage(LogError::Damaged(damage))) => Some((damage.file, damage.position)),
        other => other.map(|_| None).unwrap(),
    };
    assert_eq!(fault(4), Some((path(0, "log"), 400)));
    rig.disk.take_counts();
    assert_eq!(fault(4), Some((path(0, "log"), 400)));
    assert_eq!(rig.disk.take_counts().reads, 0, "it was scanned again");
    assert_eq!(fault(25), Some((path(10, "log"), 1000)));
    assert_eq!(
        [fault(8), fault(15), fault(30), fault(44)],
        [None, None, None, None]
    );
    assert_eq!(rig.bytes(&path(0, "log")).len(), 1000);
}

#[test]
fn a_folder_is_opened_only_for_its_own_topic() {
    let mut rig = Rig::small();
    let log = rig.open();
    fill(&log, 1);
    rig.close(log);
    let (identity, other) = (
        Path::new(DIR).join(PARTITION_METADATA_FILE),
        TopicId::random(),
    );
    rig.edit(&identity, |text| {
        *text = format!("version: 0\ntopic_id: {other}").into()
    });
    assert!(matches!(rig.try_open(NOW_MS), Err(LogError::OtherTopic(id)) if id == other));
    rig.remove(&identity);
    assert_eq!(damage(rig.try_open(NOW_MS)).file, identity);
    block_on(rig.disk.remove_dir_all(Path::new(DIR))).unwrap();
    assert!(
        damage(rig.try_open(NOW_MS))
            .reason
            .contains("flushed to offset 1")
    );
}

#[test]
fn a_restart_scans_only_what_was_not_known_to_be_flushed() {
    let mut rig = Rig::new(0, |config| config.segment_bytes = 3 << 20);
    let large = batch(&[item(NOW_MS, "k", Some(&"v".repeat(20_000)))]);
    let log = rig.open();
    append(&log, from_producer(1, 0, 0, 1)).unwrap();
    block_on(log.append(vec![large.clone(); 260], LeaderEpoch(2), NOW_MS + 60_000));
    block_on(log.flush_rolled()).unwrap();
    block_on(log.append(vec![large.clone()], LeaderEpoch(2), NOW_MS + 120_000));
    block_on(log.flush()).unwrap();
    assert!(log.has_rolled_segments_to_flush());
    block_on(log.flush_rolled()).unwrap();
    assert_eq!(rig.offsets("resume"), [157, 262]);
    block_on(log.append(vec![large; 3], LeaderEpoch(4), NOW_MS + 120_000));
    block_on(log.flush()).unwrap();
    rig.disk.cut_power();

    for most_bytes in [150_000, 60_000] {
        rig.disk.take_counts();
        let log = rig.open();
        assert!(rig.disk.take_counts().read_bytes < most_bytes);
        assert_eq!(log.log_end(), Offset(265));
        assert_eq!(append(&log, from_producer(1, 0, 0, 1)).unwrap(), 0);
        assert_eq!(
            log.end_of_epoch(LeaderEpoch(3)),
            Some((LeaderEpoch(2), Offset(262)))
        );
        assert_eq!(read_all(&log).len(), 265);
        rig.close(log);
    }
    assert_eq!(rig.offsets("resume"), [157, 265]);
}

/// No checksum covers a batch's offset, and the scan of a large segment starts at its last index entry.
#[test]
fn a_wrong_offset_where_a_scan_starts_midway_is_damage_and_cuts_nothing() {
    let large = batch(&[item(NOW_MS, "k", Some(&"v".repeat(100_000)))]);
    let (file, position) = (path(0, "log"), 3 * large.header.size_bytes());
    for later_batches in [5, 0] {
        let mut rig = Rig::new(0, |_| {});
        let log = rig.open();
        block_on(log.append(vec![large.clone(); 3], LeaderEpoch(0), NOW_MS));
        fill(&log, 1 + later_batches);
        rig.close(log);
        for bit in (0..64).rev() {
            let flip = |bytes: &mut Vec<u8>| bytes[position + 7 - bit / 8] ^= 1 << (bit % 8);
            rig.edit(&file, flip);
            let harmed = rig.bytes(&file);
            assert_eq!(damage(rig.try_open(NOW_MS)).position, position as u64);
            assert!(rig.bytes(&file) == harmed, "bit {bit}");
            rig.edit(&file, flip);
        }
        assert_eq!(read_all(&rig.open()).len(), 4 + later_batches);
    }
}

#[test]
fn batches_that_reach_the_resume_point_at_another_position_are_damage() {
    let mut rig = Rig::small();
    let log = rig.open();
    fill(&log, 8);
    rig.close(log);
    // One whole batch takes all eight offsets, and so what follows it looks like a torn tail.
    let wide = batch(&vec![item(NOW_MS, "k", None); 8]);
    let other = Rig::small();
    append(&other.open(), wide).unwrap();
    let (file, start) = (path(0, "log"), other.bytes(&path(0, "log")));
    rig.edit(&file, |bytes| bytes[..start.len()].copy_from_slice(&start));
    assert_eq!(damage(rig.try_open(NOW_MS)).position, 0);
    assert_eq!(rig.bytes(&file).len(), 800);
}

#[test]
fn indexes_that_reach_beyond_their_resume_point_are_rebuilt() {
    let mut rig = Rig::small();
    let log = rig.open();
    fill(&log, 8);
    rig.close(log);
    rig.edit(&path(8, "resume"), |bytes| {
        let mut body = bytes.split_off(PREFIX_BYTES);
        let position = 800_u64.to_be_bytes();
        let at = body.windows(8).position(|it| it == position).unwrap();
        body[at..at + 8].copy_from_slice(&100_u64.to_be_bytes());
        *bytes = encode_checksummed(RESUME_VERSION, |out| out.extend(body));
    });
    let log = rig.open();
    fill(&log, 1);
    assert_eq!(offsets_of(&log), Vec::from_iter(0..9));
}

#[test]
fn a_checkpointed_log_start_deletes_nothing() {
    let mut rig = Rig::small();
    let log = rig.open();
    fill(&log, 35);
    block_on(log.delete_before(Offset(3))).unwrap();
    rig.close(log);
    for wrong in [20, 23, 93] {
        rig.checkpoint.log_start = Offset(wrong);
        let log = rig.open();
        assert_eq!(block_on(log.apply_retention(END, NOW_MS)).unwrap(), 0);
        assert_eq!(offsets_of(&log), Vec::from_iter(3..35));
    }
}

#[test]
fn a_log_that_starts_later_than_retention_left_it_is_damaged() {
    let mut rig = Rig::small();
    rig.config.retention_bytes = 25 * ONE_BYTES as i64;
    let log = rig.open();
    fill(&log, 35);
    assert_eq!(block_on(log.apply_retention(END, NOW_MS)).unwrap(), 1);
    rig.disk.cut_power();
    assert_eq!(rig.open().log_start(), Offset(10));
    rig.remove(&path(10, "log"));
    assert_eq!(damage(rig.try_open(NOW_MS)).file, path(10, "log"));
}

#[test]
fn a_bad_header_costs_one_scan_and_holds_up_neither_earlier_records_nor_retention() {
    // The index has entries for 3, 6 and 9.
    for (victim, keeps_index) in [(0, true), (4, true), (9, true), (4, false)] {
        let mut rig = Rig::small();
        rig.config.retention_ms = 1000;
        let log = rig.open();
        fill(&log, 25);
        rig.close(log);
        rig.edit(&path(0, "log"), |bytes| bytes[victim * 100 + 16] = 9);
        if !keeps_index {
            rig.remove(&path(0, "index"));
        }
        let log = rig.try_open(NOW_MS + 1000).unwrap();
        let victim = victim as i64;
        assert!(block_on(fetch(&log, Offset(victim), 1)).is_err());
        for offset in 0..10 {
            rig.disk.take_counts();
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
            assert!(rig.disk.take_counts().reads <= 1);
        }
        let time_of = |offset| block_on(log.offset_for_time(NOW_MS + offset, END));
        assert!(time_of(victim).is_err());
        assert_eq!(time_of(15).unwrap().unwrap().offset, Offset(15));
        let removed = |now_ms| block_on(log.apply_retention(END, now_ms)).unwrap();
        assert_eq!((removed(NOW_MS + 1010), removed(NOW_MS + 1011)), (0, 1));
    }
}

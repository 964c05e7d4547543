//! Batches whose base offset is damaged, which no checksum shows.

use super::damage::{LATEST, TestPeer, all_segment_bytes, compacted, scrub, written};
use super::*;

#[test]
fn a_corrupt_base_offset_is_not_taken_for_a_compaction_gap() {
    let whole = all_segment_bytes(&compacted(1));
    for victim in [3, usize::MAX] {
        let fixture = compacted(1);
        let file = path(fixture.offsets("log")[1], "log");
        let stored = fixture.bytes(&file);
        let batches: Vec<_> = Batches::new(&stored).flatten().collect();
        let (before, victim) = batches.split_at(victim.min(batches.len() - 1));
        let position: usize = before.iter().map(|it| it.bytes().len()).sum();
        fixture.edit(&file, |bytes| bytes[position + 7] ^= 32);
        let log = fixture.open();
        let read = block_on(log.read(victim[0].header.base_offset, END, 1, true));
        assert!(matches!(read, Err(ReadError::Storage(_))));
        scrub(&log);
        block_on(log.mend(&mut [TestPeer(compacted(1).open())])).unwrap();
        assert!(all_segment_bytes(&fixture) == whole);
    }
}

#[test]
fn a_batch_with_a_changed_base_offset_is_served_at_no_offset() {
    let whole = all_segment_bytes(&written(1));
    let whole: Vec<_> = Batches::new(&whole).flatten().collect();
    for (victim, bit) in (0..4).flat_map(|victim| (0..4).map(move |bit| (victim, bit))) {
        let position: usize = whole[..victim].iter().map(|it| it.bytes().len()).sum();
        for offset in (0..24).map(Offset) {
            let fixture = written(1);
            let log = fixture.open();
            fixture.edit(&path(0, "log"), |bytes| bytes[position + 7] ^= 1 << bit);
            let ranges = [
                block_on(log.verify(offset, 1)).map(|found| found.unwrap().range),
                block_on(log.read(offset, END, 1, true)).map(Option::unwrap),
            ];
            let holder = whole.iter().find(|it| it.header.last_offset() >= offset);
            for range in ranges.into_iter().flatten() {
                let served = block_on(range.file.read_at(range.position, range.length)).unwrap();
                assert!(served == holder.unwrap().bytes(), "{victim} {bit} {offset}");
            }
        }
    }
}

#[test]
fn the_batch_after_a_hole_at_the_start_of_a_segment_is_served() {
    let fixture = written(1);
    let stored = fixture.bytes(&path(0, "log"));
    let first = Batches::new(&stored).flatten().next().unwrap();
    fixture.edit(&path(0, "log"), |bytes| {
        drop(bytes.drain(..first.bytes().len()))
    });
    let log = fixture.open();
    scrub(&log);
    let next = first.header.last_offset() + 1;
    assert_eq!(log.end_of_hole(Offset(0)), Some(next));
    assert_eq!(
        block_on(log.read(next, END, 1, true))
            .unwrap()
            .unwrap()
            .position,
        0
    );
}

#[test]
fn a_follower_refuses_a_batch_with_a_corrupt_base_offset() {
    for victim in 0..5 {
        let mut records = all_segment_bytes(&written(1))[..600].to_vec();
        let batches: Vec<_> = Batches::new(&records).flatten().take(5).collect();
        let offset = batches[victim].header.base_offset;
        let size = |count| batches[..count].iter().map(|it| it.bytes().len()).sum();
        let (position, end): (usize, usize) = (size(victim), size(5));
        records.truncate(end);
        records[position + 6] ^= 1;
        let log = Fixture::small().open();
        let _ = block_on(log.append_fetched(records.into(), LATEST, NOW_MS));
        assert_eq!(log.log_end(), offset);
    }
}

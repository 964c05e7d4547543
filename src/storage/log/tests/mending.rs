//! Mending at the end of a segment, where a hole has no good batch after it.

use super::damage::{TestPeer, damage_map, scrub};
use super::*;
use crate::storage::mend::MendPlan;

fn grow(log: &SimLog, end: i64) {
    for offset in log.log_end().0..end {
        append(log, one(NOW_MS + offset)).unwrap();
    }
}

fn peer_with(end: i64) -> [TestPeer; 1] {
    let log = Fixture::small().open();
    grow(&log, end);
    [TestPeer(log)]
}

#[test]
fn records_that_were_appended_after_a_hole_was_found_outlast_its_mending() {
    let fixture = Fixture::small();
    let log = fixture.open();
    grow(&log, 4);
    fixture.edit(&path(0, "log"), |bytes| *bytes.last_mut().unwrap() ^= 1);
    scrub(&log);
    grow(&log, 12);
    let peers = &mut peer_with(12);
    block_on(log.mend(peers)).unwrap();
    assert_eq!(read_all(&log), read_all(&peers[0].0));
}

#[test]
fn a_log_that_was_mended_only_in_part_still_refuses_to_open() {
    let mut fixture = Fixture::small();
    let log = fixture.open();
    grow(&log, 11);
    block_on(log.flush_rolled()).unwrap();
    fixture.checkpoint = log.checkpoint();
    block_on(log.abandon());
    for base in [0, 10] {
        fixture.remove(&path(base, "log"));
    }
    let damage_map = damage_map(&fixture);
    let mut plan = MendPlan::of(&damage_map).unwrap();
    assert!(block_on(plan.mend(&mut peer_with(4), 1000)).is_err());
    assert!(matches!(
        fixture.try_open(NOW_MS),
        Err(LogError::Damaged(_))
    ));
}

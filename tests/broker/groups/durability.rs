//! What groups keep through `kill -9`, a change of core count, compaction, damage and a failing disk.

use std::sync::atomic::{AtomicI64, Ordering};

use super::*;
use crate::volume::Volume;

#[test]
fn members_offsets_and_deletions_survive_kill_9_and_another_core_count() {
    let mut broker = start(&[]);
    // Their ids put them in four different partitions of the offsets topic.
    let mut members = ["a", "b", "c", "d"].map(|group| Member::new(&broker, group).settle());
    for (member, offset) in members.iter_mut().zip(10..) {
        assert_eq!(member.commit(2, offset), None);
    }
    let mut deleted = Member::new(&broker, "deleted").settle();
    assert_eq!((deleted.commit(0, 1), deleted.leave(5)), (None, None));
    assert_eq!(deleted.delete_group(2), None);

    for (cores, round) in [1, 2].into_iter().zip(0..) {
        broker.set_cores(cores);
        broker.kill_and_restart();
        for (member, offset) in members.iter_mut().zip(10 + round..) {
            member.client = broker.client();
            assert_eq!(member.offsets(), [(2, offset)]);
            assert_eq!((member.heartbeat(4), member.sync(5)), (None, "mine".into()));
            assert_eq!(member.commit(2, offset + 1), None);
        }
        assert_eq!(
            list(&mut broker.client(), 5, ListGroupsRequest::default()),
            ["a", "b", "c", "d"]
        );
        assert_eq!(Member::new(&broker, "deleted").offsets(), []);
    }
}

#[test]
fn a_replaced_static_member_stays_fenced_after_a_restart() {
    let mut broker = start(&[]);
    let [mut old, mut new] = [(); 2].map(|()| {
        let mut member = Member::new(&broker, "g");
        member.instance_id = Some(text("worker"));
        member.settle()
    });
    assert_eq!((old.generation, new.generation), (1, 1));
    broker.kill_and_restart();
    (old.client, new.client) = (broker.client(), broker.client());
    assert_eq!(new.offsets(), []);
    assert_eq!(
        (old.heartbeat(4), new.heartbeat(4)),
        (Some(FencedInstanceId), None)
    );
    assert_eq!(old.commit(0, 1), Some(FencedInstanceId));
}

#[test]
fn no_acknowledged_commit_is_lost_to_kill_9_under_load() {
    let mut broker = start(&[("offsets.topic.num.partitions", "2")]);
    let groups = ["a", "b", "c", "d"].map(|group| (group, AtomicI64::new(0)));
    for round in 1..=3 {
        std::thread::scope(|scope| {
            for (group, acknowledged) in &groups {
                let mut tool = Member::new(&broker, group);
                tool.offsets();
                scope.spawn(move || {
                    for offset in (acknowledged.load(Ordering::SeqCst) + 1..).take(100_000) {
                        let request = tool.commit_request(TOPIC, 0, offset);
                        let Ok(response) = tool.client.try_call(9, &request) else {
                            return;
                        };
                        assert_eq!(response.topics[0].partitions[0].error_code, 0);
                        acknowledged.store(offset, Ordering::SeqCst);
                    }
                });
            }
            wait_until("commits", || {
                groups
                    .iter()
                    .all(|(_, n)| n.load(Ordering::SeqCst) > 50 * round)
            });
            broker.kill();
        });
        broker.start_again();
        for (group, acknowledged) in &groups {
            let acknowledged = acknowledged.load(Ordering::SeqCst);
            let stored = Member::new(&broker, group).offsets()[0].1;
            assert!(
                (acknowledged..=acknowledged + 1).contains(&stored),
                "{stored} {acknowledged}"
            );
        }
    }
}

#[test]
fn a_compacted_offsets_topic_loads_the_same_groups() {
    let mut broker = start(&[
        ("offsets.topic.num.partitions", "1"),
        ("offsets.topic.segment.bytes", "1048576"),
        ("log.cleaner.backoff.ms", "50"),
    ]);
    let mut early = Member::new(&broker, "early").settle();
    assert_eq!(early.commit(3, 33), None);
    let mut deleted = Member::new(&broker, "deleted");
    assert_eq!(
        (deleted.commit(0, 1), deleted.delete_group(2)),
        (None, None)
    );
    let mut busy = Member::new(&broker, "busy");
    for offset in 1..=600 {
        let mut request = busy.commit_request(TOPIC, 0, offset);
        request.topics[0].partitions[0].committed_metadata = Some(text(&"m".repeat(4096)));
        assert_eq!(busy.send_commit(9, &request), None);
    }
    wait_until("compaction", || {
        busy.client.read_all(OFFSETS_TOPIC, 0).len() < 400
    });

    broker.kill_and_restart();
    early.client = broker.client();
    assert_eq!((early.offsets(), early.heartbeat(4)), (vec![(3, 33)], None));
    assert_eq!(Member::new(&broker, "busy").offsets(), [(0, 600)]);
    assert_eq!(
        list(&mut early.client, 5, ListGroupsRequest::default()),
        ["busy", "early"]
    );
}

#[test]
fn a_damaged_offsets_partition_gives_errors_and_never_a_missing_offset() {
    let mut broker = start(&[("offsets.topic.num.partitions", "2")]);
    // "b" belongs to partition 0 and "a" to partition 1.
    for group in ["a", "b", "b"] {
        assert_eq!(Member::new(&broker, group).commit(0, 7), None);
    }
    broker.stop();
    let segment = broker
        .data_dir()
        .join("__consumer_offsets-0/00000000000000000000.log");
    let mut bytes = std::fs::read(&segment).unwrap();
    bytes[90] ^= 1;
    std::fs::write(&segment, bytes).unwrap();
    broker.start_again();

    assert_eq!(Member::new(&broker, "a").offsets(), [(0, 7)]);
    let request = OffsetFetchRequest::default().with_group_id(group_id("b"));
    wait_until("the refusal", || {
        let error = error_of(broker.client().call(7, &request).error_code);
        error.expect("an answer from a damaged log") == NotCoordinator
    });
    broker.wait_for_log("__consumer_offsets-0");
}

#[test]
fn a_full_disk_refuses_commits_and_disturbs_nothing_else() {
    let Some(volume) = Volume::tmpfs() else {
        return;
    };
    let mut broker = start_from(Broker::builder().data_dir(volume.path().join("data")), &[]);
    let mut member = Member::new(&broker, "g").settle();
    assert_eq!(member.commit(0, 0), None);
    volume.fill();
    // Space that the log has reserved lasts a while.
    let refused = (1..20_000).find_map(|offset| {
        let mut request = member.commit_request(TOPIC, 0, offset);
        request.topics[0].partitions[0].committed_metadata = Some(text(&"m".repeat(4096)));
        Some((offset, member.send_commit(9, &request)?))
    });
    let (offset, error) = refused.unwrap();
    assert_eq!(error, NotCoordinator);
    assert_eq!(
        (member.offsets(), member.heartbeat(4)),
        (vec![(0, offset - 1)], None)
    );

    volume.make_room();
    wait_until("commits to resume", || member.commit(1, 1).is_none());
    broker.kill_and_restart();
    assert_eq!(
        Member::new(&broker, "g").offsets(),
        [(0, offset - 1), (1, 1)]
    );
}

#[test]
fn a_commit_survives_a_power_cut_whatever_the_flush_settings() {
    let Some(volume) = Volume::xfs() else { return };
    let builder = Broker::builder().data_dir(volume.path().join("data"));
    let mut broker = start_from(builder, &[("log.flush.interval.messages", "1000")]);
    (broker.client()).set_topic_config(OFFSETS_TOPIC, "flush.messages", Some("1000"));
    let mut member = Member::new(&broker, "g").settle();
    assert_eq!(member.commit(0, 1), None);
    volume.cut_power();
    assert!(member.commit(0, 2).unwrap().is_retriable());
    broker.kill();
    volume.remount();
    broker.start_again();
    member.client = broker.client();
    assert_eq!(
        (member.offsets(), member.heartbeat(4)),
        (vec![(0, 1)], None)
    );
}

#[test]
fn a_coordinator_that_loses_its_partition_answers_what_was_parked() {
    let broker = start(&[]);
    let mut first = Member::new(&broker, "g").settle();
    let mut second = Member::new(&broker, "g");
    let joining = second.send_join(3);
    first.await_rebalance();
    let request = DeleteTopicsRequest::default().with_topic_names(vec![topic_name(OFFSETS_TOPIC)]);
    assert_eq!(first.client.call(5, &request).responses[0].error_code, 0);
    assert_eq!(
        error_of(second.receive_join(3, joining).error_code),
        Some(NotCoordinator)
    );

    let request = FindCoordinatorRequest::default().with_key(text("g"));
    assert_eq!(first.client.call(0, &request).error_code, 0);
    assert_eq!(first.heartbeat(4), Some(UnknownMemberId));
    assert_eq!(second.settle().generation, 1);
}

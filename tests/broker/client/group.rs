//! The high-level consumer: sharing, handing over, committing, and staying or leaving in time.

use std::time::{Duration, Instant};

use hayase::client::{
    Admin, Assignor, ErrorKind, GroupConfig, GroupConsumer, OffsetReset, Position,
};

use super::{BRIEFLY, create, number_in, start, write_numbers};
use crate::support::{DEADLINE, wait_until};
use crate::transactions::producer::{Producer, TOPIC, V2};

pub(super) fn join(address: &str, adjust: impl FnOnce(&mut GroupConfig)) -> GroupConsumer {
    let mut config = GroupConfig::new(address, "g");
    (config.consumer.reset, config.heartbeat_interval) =
        (OffsetReset::Earliest, Duration::from_millis(50));
    adjust(&mut config);
    let mut member = GroupConsumer::connect(config).unwrap();
    member.subscribe(["t"]).unwrap();
    member
}

pub(super) fn next(member: &mut GroupConsumer) -> i32 {
    number_in(&member.poll(DEADLINE).unwrap().expect("a record"))
}

pub(super) fn partitions(member: &GroupConsumer) -> Vec<i32> {
    member
        .assignment()
        .iter()
        .map(|each| each.partition)
        .collect()
}

pub(super) fn committed(admin: &mut Admin) -> Vec<i64> {
    admin
        .committed_offsets("g")
        .unwrap()
        .into_iter()
        .map(|(_, offset)| offset)
        .collect()
}

/// Polls each member in turn, noting what they read, until `done`.
pub(super) fn poll_until(
    members: &mut [GroupConsumer],
    read: &mut Vec<i32>,
    done: impl Fn(&[GroupConsumer], &[i32]) -> bool,
) {
    wait_until("the members get there", || {
        for member in members.iter_mut() {
            while let Some(record) = member.poll(BRIEFLY).unwrap() {
                read.push(number_in(&record));
            }
        }
        done(members, read)
    });
}

#[test]
fn partitions_change_hands_without_a_record_lost_or_read_twice() {
    for (assignor, shares) in [
        (Assignor::Range, [[0, 1], [2, 3]]),
        (Assignor::RoundRobin, [[0, 2], [1, 3]]),
    ] {
        let (_broker, address) = start();
        create(&address, "t", 4);
        write_numbers(&address, "t", 4, 0..40);
        let join = || join(&address, |config| config.assignors = vec![assignor]);
        let (mut members, mut read) = (vec![join()], Vec::new());
        read.extend((0..15).map(|_| next(&mut members[0])));

        members.push(join());
        poll_until(&mut members, &mut read, |members, _| {
            members.iter().all(|member| member.assignment().len() == 2)
        });
        let mut actual: Vec<_> = members.iter().map(partitions).collect();
        actual.sort();
        assert_eq!(actual, shares);
        write_numbers(&address, "t", 4, 40..80);
        poll_until(&mut members, &mut read, |_, read| read.len() >= 80);

        members.remove(0).close().unwrap();
        write_numbers(&address, "t", 4, 80..120);
        poll_until(&mut members, &mut read, |_, read| read.len() >= 120);
        read.sort();
        assert_eq!(read, (0..120).collect::<Vec<_>>());
    }
}

#[test]
fn a_commit_covers_exactly_what_was_polled_and_a_drop_commits_nothing() {
    let (_broker, address) = start();
    let mut admin = create(&address, "t", 1);
    write_numbers(&address, "t", 1, 0..10);
    let mut manual = join(&address, |config| config.auto_commit = None);
    assert_eq!([next(&mut manual), next(&mut manual)], [0, 1]);
    manual.commit().unwrap();
    assert_eq!(next(&mut manual), 2);
    manual.close().unwrap();
    assert_eq!(committed(&mut admin), [2]);

    assert_eq!(next(&mut join(&address, |_| {})), 2);
    assert_eq!(committed(&mut admin), [2]);
    assert_eq!(admin.group("g").unwrap().state, "Empty");

    let mut automatic = join(&address, |config| config.auto_commit = Some(BRIEFLY));
    wait_until("an automatic commit", || {
        automatic.poll(BRIEFLY).is_ok() && committed(&mut admin) == [10]
    });
}

#[test]
fn a_member_waits_for_the_offsets_of_an_open_transaction() {
    let (broker, address) = start();
    let mut admin = create(&address, TOPIC, 1);
    write_numbers(&address, TOPIC, 1, 0..10);
    assert_eq!(committed(&mut admin), [0; 0]);
    let mut client = broker.client();
    let mut producer = Producer::start(&mut client, "p", V2, 900_000);
    producer.write_offset(&mut client, 7);

    let mut member = join(&address, |_| {});
    wait_until("the member to be assigned", || {
        assert!(member.poll(BRIEFLY).unwrap().is_none());
        admin.group("g").is_ok_and(|group| group.state == "Stable")
    });
    assert!(member.poll(20 * BRIEFLY).unwrap().is_none());
    assert_eq!(committed(&mut admin), [0; 0], "an admin does not wait");
    producer.end(&mut client, true).unwrap();
    assert_eq!(next(&mut member), 7);
}

#[test]
fn heartbeats_go_on_while_the_caller_is_busy() {
    const SESSION: Duration = Duration::from_secs(3);
    let (_broker, address) = start();
    let mut admin = create(&address, "t", 1);
    write_numbers(&address, "t", 1, 0..2);
    let mut member = join(&address, |config| config.session_timeout = SESSION);
    assert_eq!(next(&mut member), 0);
    let (generation, busy_since) = (member.generation().unwrap(), Instant::now());
    wait_until("more than a session has passed", || {
        assert_eq!(admin.group("g").unwrap().members.len(), 1);
        busy_since.elapsed() > SESSION + SESSION / 2
    });
    assert_eq!(
        (next(&mut member), member.generation()),
        (1, Some(generation))
    );
}

#[test]
fn a_member_that_stops_polling_leaves_and_cannot_commit() {
    let (_broker, address) = start();
    let mut admin = create(&address, "t", 1);
    write_numbers(&address, "t", 1, 0..2);
    let mut member = join(&address, |config| {
        config.max_poll_interval = Duration::from_secs(2)
    });
    assert_eq!(next(&mut member), 0);
    wait_until("it has left", || {
        admin.group("g").unwrap().members.is_empty()
    });
    assert_eq!(member.commit().unwrap_err().code(), Some(22));
    assert_eq!(
        next(&mut member),
        0,
        "it joins again, at the committed offset"
    );
}

#[test]
fn a_member_waits_for_its_topic_and_outlasts_a_restart() {
    let (mut broker, address) = start();
    let (mut members, mut read) = ([join(&address, |_| {})], Vec::new());
    poll_until(&mut members, &mut read, |members, _| {
        members[0].generation().is_some()
    });
    write_numbers(&address, "t", 1, 0..1);
    assert_eq!(next(&mut members[0]), 0);
    members[0].commit().unwrap();
    broker.kill_and_restart();
    write_numbers(&address, "t", 1, 1..2);
    assert_eq!(next(&mut members[0]), 1);
    members[0].commit().unwrap();
}

#[test]
fn refusals_reach_the_caller() {
    let (_broker, address) = start();
    write_numbers(&address, "t", 1, 0..2);
    let mut eternal = join(&address, |config| {
        config.session_timeout = Duration::from_secs(86_400)
    });
    assert_eq!(eternal.poll(DEADLINE).unwrap_err().code(), Some(26));

    let mut strict = join(&address, |config| config.consumer.reset = OffsetReset::Fail);
    assert_eq!(
        strict.poll(DEADLINE).unwrap_err().kind(),
        ErrorKind::NoOffset
    );
    strict.seek("t", 0, Position::Offset(1)).unwrap();
    assert_eq!(next(&mut strict), 1);

    strict.subscribe(["t", "no spaces"]).unwrap();
    assert_eq!(strict.poll(DEADLINE).unwrap_err().code(), Some(17));
}

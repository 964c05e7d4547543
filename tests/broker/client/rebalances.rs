//! KIP-848 members, and rebalance callbacks under both protocols.

use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use hayase::client::{
    GroupConfig, GroupConsumer, GroupProtocol, Position, Rebalance, TopicPartition,
};

use super::group::{committed, join, next, partitions, poll_until};
use super::{BRIEFLY, create, start, write_numbers};
use crate::support::wait_until;

const PROTOCOLS: [GroupProtocol; 2] = [GroupProtocol::Classic, GroupProtocol::Consumer];

/// A member that commits only in its callback, and the changes that it is told of.
fn observed(
    address: &str,
    adjust: impl FnOnce(&mut GroupConfig),
) -> (GroupConsumer, Receiver<Rebalance>) {
    let mut member = join(address, |config| {
        config.auto_commit = None;
        adjust(config);
    });
    let (sender, changes) = channel();
    member.on_rebalance(move |member, change| {
        assert!(member.poll(BRIEFLY).is_err());
        sender.send(change.clone()).unwrap();
        match change {
            Rebalance::Revoked(_) => member.commit(),
            _ => Ok(()),
        }
    });
    (member, changes)
}

fn of_t(numbers: impl IntoIterator<Item = i32>) -> Vec<TopicPartition> {
    numbers
        .into_iter()
        .map(|number| TopicPartition::new("t", number))
        .collect()
}

#[test]
fn a_commit_in_the_callback_hands_partitions_over_without_a_record_read_twice() {
    for protocol in PROTOCOLS {
        let (_broker, address) = start();
        let mut admin = create(&address, "t", 4);
        write_numbers(&address, "t", 4, 0..40);
        let (first, changes) = observed(&address, |config| config.protocol = protocol);
        let (mut members, mut read) = (vec![first], Vec::new());
        read.extend((0..15).map(|_| next(&mut members[0])));

        let (second, _changes) = observed(&address, |config| config.protocol = protocol);
        members.push(second);
        poll_until(&mut members, &mut read, |members, _| {
            members
                .iter()
                .all(|it| it.assignment().len() == 2 && it.generation().is_some())
        });
        let (kept, moved) = (of_t(partitions(&members[0])), of_t(partitions(&members[1])));
        write_numbers(&address, "t", 4, 40..80);
        poll_until(&mut members, &mut read, |_, read| read.len() >= 80);
        members.remove(0).close().unwrap();
        let mut expected = vec![Rebalance::Assigned(of_t(0..4))];
        match protocol {
            GroupProtocol::Classic => expected.extend([
                Rebalance::Revoked(of_t(0..4)),
                Rebalance::Assigned(kept.clone()),
            ]),
            _ => expected.push(Rebalance::Revoked(moved)),
        }
        expected.push(Rebalance::Revoked(kept));
        assert_eq!(Vec::from_iter(changes.try_iter()), expected);

        write_numbers(&address, "t", 4, 80..120);
        poll_until(&mut members, &mut read, |_, read| read.len() >= 120);
        read.sort();
        assert_eq!(read, Vec::from_iter(0..120));
        members.remove(0).close().unwrap();
        assert_eq!(committed(&mut admin), [30; 4]);
        assert_eq!(admin.group("g").unwrap().state, "Empty");
    }
}

#[test]
fn a_member_that_stopped_polling_is_told_of_its_loss_and_rejoins() {
    for protocol in PROTOCOLS {
        let (_broker, address) = start();
        let mut admin = create(&address, "t", 1);
        write_numbers(&address, "t", 1, 0..2);
        let (mut member, changes) = observed(&address, |config| {
            (config.protocol, config.max_poll_interval) = (protocol, Duration::from_secs(2));
        });
        assert_eq!(next(&mut member), 0);
        wait_until("it leaves", || admin.group("g").unwrap().state == "Empty");
        assert!(member.commit().is_err());
        assert_eq!(next(&mut member), 0);
        let expected = [Rebalance::Assigned, Rebalance::Lost, Rebalance::Assigned];
        assert_eq!(
            Vec::from_iter(changes.try_iter()),
            expected.map(|it| it(of_t([0])))
        );
    }
}

#[test]
fn a_seek_in_the_callback_decides_the_first_record() {
    for protocol in PROTOCOLS {
        let (_broker, address) = start();
        create(&address, "t", 1);
        write_numbers(&address, "t", 1, 0..10);
        let mut member = join(&address, |config| config.protocol = protocol);
        member.on_rebalance(|member, _| member.seek("t", 0, Position::Offset(7)));
        assert_eq!(next(&mut member), 7);
    }
}

#[test]
fn a_kip_848_member_follows_its_subscription_and_outlasts_a_restart() {
    let (mut broker, address) = start();
    let mut admin = create(&address, "t", 1);
    write_numbers(&address, "t", 1, 0..1);
    let mut member = join(&address, |config| config.protocol = GroupProtocol::Consumer);
    assert_eq!(next(&mut member), 0);

    member.subscribe(["later"]).unwrap();
    wait_until("the old topic is committed and given up", || {
        member.poll(BRIEFLY).is_ok()
            && member.assignment().is_empty()
            && committed(&mut admin) == [1]
    });
    broker.kill();
    broker.start_again();
    create(&address, "later", 1);
    write_numbers(&address, "later", 1, 5..6);
    assert_eq!(next(&mut member), 5);
    member.close().unwrap();
    assert_eq!(committed(&mut admin), [1, 1]);
}

#[test]
fn an_unknown_server_assignor_is_reported() {
    let (_broker, address) = start();
    let mut member = join(&address, |config| {
        (config.protocol, config.server_assignor) = (GroupProtocol::Consumer, Some("odd".into()));
    });
    let error = member.poll(crate::support::DEADLINE).unwrap_err();
    assert!(
        error.to_string().contains("unsupported assignor"),
        "{error}"
    );
}

//! TxnOffsetCommit, and OffsetFetch while a transaction is open.

use kafka_protocol::messages::txn_offset_commit_request::*;
use kafka_protocol::messages::*;

use super::commits::fetching;
use super::consumer_groups::Consumer;
use super::groups::{Member, ready_group};
use super::run::Topic;
use super::transactional_ids::Producer;
use super::{Run, Scene, versions};
use crate::support::{message, text};

pub const SCENES: &[Scene] = &[
    ("transactional-offsets", offsets),
    ("transactional-members", members),
];

/// Commits `offset` for the topic's first partition, and for its third, which does not exist.
fn committing(
    by: &Producer,
    member: &Member,
    topic: &Topic,
    offset: i64,
) -> TxnOffsetCommitRequest {
    let partitions = [0, 2].map(|index| {
        message!(TxnOffsetCommitRequestPartition; partition_index: index, committed_offset: offset)
    });
    message!(TxnOffsetCommitRequest;
        transactional_id: by.name.clone(), producer_id: by.id, producer_epoch: by.epoch,
        group_id: member.group.clone(), member_id: member.id.clone(),
        generation_id_or_member_epoch: member.generation, group_instance_id: member.instance.clone(),
        topics: vec![message!(TxnOffsetCommitRequestTopic;
            name: topic.name.clone(), topic_id: topic.id, partitions: partitions.into())])
}

fn add(run: &mut Run, producer: &Producer, group: &GroupId) {
    let request = message!(AddOffsetsToTxnRequest;
        transactional_id: producer.name.clone(), producer_id: producer.id,
        producer_epoch: producer.epoch, group_id: group.clone());
    assert_eq!(run.client.call(0, &request).error_code, 0);
}

fn offsets(run: &mut Run) {
    let (topic, missing) = (run.topic("t", 2, &[]), run.missing_topic());
    let nobody = Member::new(&ready_group(run, "g"));
    for version in versions::<TxnOffsetCommitRequest>() {
        let producer = Producer::new(run, &format!("p{version}")).restarted(run);
        let commit = |by: &Producer| committing(by, &nobody, &topic, version.into());
        if version < 5 {
            run.ask("not added", version, &commit(&producer));
            add(run, &producer, &nobody.group);
        }
        run.ask("commit", version, &commit(&producer));
        run.ask(
            "old epoch",
            version,
            &commit(&producer.at(producer.epoch - 1)),
        );
        run.ask("other id", version, &commit(&producer.with_other_id()));
        let elsewhere = committing(&producer, &nobody, &missing, 1);
        run.ask("missing topic", version, &elsewhere);
        let fetch = |run: &mut Run, step: &str| {
            for (fetch_version, named) in
                [(7, Some(&topic.name)), (7, None), (9, Some(&topic.name))]
            {
                for stable in [false, true] {
                    let request =
                        fetching(fetch_version, &nobody.group, named).with_require_stable(stable);
                    let step = format!(
                        "{step} {version}, named {}, stable {stable}",
                        named.is_some()
                    );
                    run.ask(&step, fetch_version, &request);
                }
            }
        };
        fetch(run, "open");
        let end_version = if version < 5 { 3 } else { 5 };
        producer.ask(
            run,
            &format!("end {version}"),
            end_version,
            &producer.end(version % 3 != 1),
        );
        fetch(run, "ended");
        run.ask("late", version, &commit(&producer));
    }
}

fn members(run: &mut Run) {
    let topic = run.topic("t", 2, &[]);
    let mut classic = Member::new(&ready_group(run, "classic"));
    classic.instance = Some(text("i"));
    classic.found(run, "member");
    let mut consumer = Consumer::new(&ready_group(run, "consumer"), "a", &topic);
    consumer.catch_up(run);
    let absent = Member {
        group: ready_group(run, "absent"),
        ..classic.clone()
    };
    let producer = Producer::new(run, "p");
    for (kind, member) in [
        ("classic", classic),
        ("consumer", consumer.member(0)),
        ("absent", absent),
    ] {
        add(run, &producer, &member.group);
        let senders = [
            ("stranger", member.called("who")),
            ("older", member.aged(1)),
            ("newer", member.aged(-1)),
            ("current", member.clone()),
            ("nobody", Member::new(&member.group)),
        ];
        for (step, sender) in senders {
            let request = committing(&producer, &sender, &topic, 1);
            for version in [3, 5, 6] {
                run.ask(&format!("{kind}, {step}"), version, &request);
            }
        }
    }
    producer.ask(run, "abort", 3, &producer.end(false));
}

//! ShareFetch and ShareAcknowledge.

use kafka_protocol::messages::*;

use super::groups::ready_group;
use super::run::{Topic, UNKNOWN_ID};
use super::{Run, Scene, THEN_MS, versions};
use crate::support::{batch_of, message, text, wait_until};

pub const SCENES: &[Scene] = &[
    ("share-deliveries", deliveries),
    ("share-refusals", refusals),
];

const GROUP_RESOURCE: i8 = 32;

/// First offset, last offset and types.
type Ack<'a> = (i64, i64, &'a [i8]);

struct Member {
    group: GroupId,
    id: &'static str,
    topic: uuid::Uuid,
    version: i16,
    epoch: i32,
}

/// Builds either request, since their fields have the same names.
macro_rules! request {
    ($member:ident, $acks:ident, $request:ident, $module:ident, $topic:ident, $partition:ident) => {{
        let batches = $acks.iter().map(|&(first, last, types)| {
            message!($module::AcknowledgementBatch;
                first_offset: first, last_offset: last, acknowledge_types: types.to_vec())
        });
        let partition = message!($module::$partition; acknowledgement_batches: batches.collect());
        $member.epoch += 1;
        message!($request;
            group_id: Some($member.group.clone()), member_id: Some(text($member.id)),
            share_session_epoch: $member.epoch - 1,
            topics: vec![message!($module::$topic; topic_id: $member.topic, partitions: vec![partition])])
    }};
}

impl Member {
    /// Its group has state for the topic, and starts at the beginning.
    fn joined(run: &mut Run, name: &str, topic: &Topic, version: i16) -> Self {
        let group = ready_group(run, name);
        (run.client).set_config(
            GROUP_RESOURCE,
            &group,
            "share.auto.offset.reset",
            Some("earliest"),
        );
        run.client.set_config(
            GROUP_RESOURCE,
            &group,
            "share.assignment.interval.ms",
            Some("0"),
        );
        run.settle();
        let mut request = message!(ShareGroupHeartbeatRequest;
            group_id: group.clone(), member_id: text("a"), subscribed_topic_names: Some(vec![topic.name.clone()]));
        wait_until("an assignment", || {
            let reply = run.client.call(1, &request);
            request.member_epoch = reply.member_epoch;
            (reply.assignment).is_some_and(|it| !it.topic_partitions.is_empty())
        });
        Self {
            group,
            id: "a",
            topic: topic.id,
            version,
            epoch: 0,
        }
    }

    fn other(&self, id: &'static str) -> Self {
        Self {
            group: self.group.clone(),
            id,
            epoch: 0,
            ..*self
        }
    }

    fn fetching(&mut self, max_records: i32, acks: &[Ack]) -> ShareFetchRequest {
        let request = request!(
            self,
            acks,
            ShareFetchRequest,
            share_fetch_request,
            FetchTopic,
            FetchPartition
        );
        (request.with_max_records(max_records).with_batch_size(500))
            .with_max_wait_ms(if max_records > 0 { 20_000 } else { 0 })
            .with_min_bytes(i32::from(max_records > 0))
            .with_max_bytes(if max_records > 0 { 1 << 20 } else { 0 })
    }

    fn acknowledging(&mut self, acks: &[Ack]) -> ShareAcknowledgeRequest {
        request!(
            self,
            acks,
            ShareAcknowledgeRequest,
            share_acknowledge_request,
            AcknowledgeTopic,
            AcknowledgePartition
        )
    }

    fn fetch(&mut self, run: &mut Run, step: &str, max_records: i32, acks: &[Ack]) {
        run.ask(step, self.version, &self.fetching(max_records, acks));
    }

    fn acknowledge(&mut self, run: &mut Run, step: &str, acks: &[Ack]) {
        run.ask(step, self.version, &self.acknowledging(acks));
    }
}

/// Four batches of three records.
fn filled(run: &mut Run) -> Topic {
    let topic = run.topic("t", 1, &[]);
    for _ in 0..4 {
        (run.client).append(
            &topic.name,
            0,
            batch_of(Default::default(), THEN_MS, &["a", "b", "c"]),
        );
    }
    topic
}

fn deliveries(run: &mut Run) {
    let topic = filled(run);
    for version in versions::<ShareFetchRequest>() {
        let mut a = Member::joined(run, &format!("g{version}"), &topic, version);
        let mut b = a.other("b");
        a.fetch(run, "rounded up to a batch", 4, &[]);
        b.fetch(run, "the next batch", 3, &[]);
        a.acknowledge(run, "of each kind", &[(0, 2, &[1]), (3, 5, &[3, 0, 2])]);
        b.fetch(run, "the released one", 1, &[(6, 8, &[1])]);
        a.acknowledge(run, "below the start", &[(0, 2, &[1])]);
        if version >= 2 {
            run.ask(
                "exactly two",
                version,
                &a.fetching(2, &[]).with_share_acquire_mode(1),
            );
            run.ask(
                "renew",
                version,
                &a.acknowledging(&[(9, 10, &[4])]).with_is_renew_ack(true),
            );
            run.ask(
                "renew in a fetch",
                version,
                &a.fetching(0, &[(9, 10, &[4])]).with_is_renew_ack(true),
            );
        }
        run.ask(
            "close by a fetch",
            version,
            &b.fetching(0, &[(5, 5, &[1])]).with_share_session_epoch(-1),
        );
        b.acknowledge(run, "after the close", &[]);
        run.ask(
            "close",
            version,
            &a.acknowledging(&[])
                .with_share_session_epoch(-1)
                .with_topics(Vec::new()),
        );
    }
}

fn refusals(run: &mut Run) {
    let topic = filled(run);
    let mut a = Member::joined(run, "g", &topic, 2);
    let mut b = a.other("b");
    a.other("c")
        .fetch(run, "opening with acknowledgements", 0, &[(0, 0, &[1])]);
    a.other("c")
        .acknowledge(run, "opening by acknowledging", &[]);
    run.ask(
        "no session",
        2,
        &a.other("c").fetching(0, &[]).with_share_session_epoch(5),
    );
    run.ask(
        "closing no session",
        2,
        &a.other("c").fetching(0, &[]).with_share_session_epoch(-1),
    );
    run.ask(
        "no group id",
        2,
        &a.other("c").fetching(0, &[]).with_group_id(None),
    );
    a.other("").fetch(run, "no member id", 0, &[]);
    a.other("0123456789012345678901234567890123456")
        .fetch(run, "a long member id", 0, &[]);
    let mut lost = Member {
        topic: UNKNOWN_ID,
        ..a.other("c")
    };
    run.ask(
        "an unknown topic",
        2,
        &lost.fetching(1, &[]).with_max_wait_ms(0),
    );
    lost.acknowledge(run, "acknowledging in it", &[(0, 0, &[1])]);
    let mut request = a.other("d").fetching(1, &[]).with_max_wait_ms(0);
    request.topics[0].partitions[0].partition_index = 7;
    run.ask("an unknown partition", 2, &request);

    a.fetch(run, "first", 3, &[]);
    b.fetch(run, "second", 3, &[]);
    let bad: [(&str, &[Ack]); 9] = [
        ("reversed", &[(2, 1, &[1])]),
        ("out of order", &[(1, 2, &[1]), (0, 0, &[1])]),
        ("no types", &[(0, 2, &[])]),
        ("too few types", &[(0, 2, &[1, 1])]),
        ("an unknown type", &[(0, 2, &[9])]),
        ("a renewal that is not declared", &[(0, 2, &[4])]),
        ("another member's", &[(3, 5, &[1])]),
        ("partly another member's", &[(0, 2, &[1]), (3, 3, &[1])]),
        ("never acquired", &[(9, 11, &[1])]),
    ];
    bad.into_iter()
        .for_each(|(step, acks)| a.acknowledge(run, step, acks));
    a.fetch(run, "refused in a fetch", 0, &[(3, 5, &[1])]);
    run.ask(
        "a wrong epoch",
        2,
        &a.other("a").acknowledging(&[]).with_share_session_epoch(99),
    );
    a.acknowledge(run, "nothing has changed", &[(1, 2, &[1])]);
    a.acknowledge(run, "twice", &[(1, 2, &[1])]);
    run.ask(
        "a renewal that fetches",
        2,
        &a.fetching(1, &[(0, 0, &[4])]).with_is_renew_ack(true),
    );
}

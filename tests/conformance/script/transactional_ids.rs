//! The transaction coordinator: its own APIs, in both protocols.

use std::fmt::Debug;

use hayase::protocol::ErrorCode;
use kafka_protocol::messages::add_partitions_to_txn_request::*;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;

use super::groups::ready_group;
use super::{Run, Scene, versions};
use crate::support::{error_of, message, text, wait_for, wait_until};

pub const SCENES: &[Scene] = &[
    ("transactional-ids", ids),
    ("adding-to-transactions", adding),
    ("ending-transactions", ending),
    ("describing-transactions", describing),
];

#[derive(Clone)]
pub struct Producer {
    pub name: TransactionalId,
    pub id: ProducerId,
    pub epoch: i16,
}

impl Producer {
    /// A transactional id that is unknown to its coordinator, which is ready.
    fn unknown(run: &mut Run, short: &str) -> Self {
        let name = TransactionalId(run.group(short).0);
        let find = message!(FindCoordinatorRequest; key: name.0.clone(), key_type: 1);
        wait_until("a coordinator", || {
            run.client.call(1, &find).error_code == 0
        });
        let (id, epoch) = (ProducerId(-1), -1);
        let producer = Self { name, id, epoch };
        wait_until("it to load", || {
            let state = &run.client.call(0, &producer.describe()).transaction_states[0];
            error_of(state.error_code) == Some(ErrorCode::TransactionalIdNotFound)
        });
        producer
    }

    pub fn new(run: &mut Run, short: &str) -> Self {
        Self::unknown(run, short).restarted(run)
    }

    pub fn restarted(&self, run: &mut Run) -> Self {
        let init = self.init().with_producer_id((-1).into());
        let init = init.with_producer_epoch(-1);
        let reply = wait_for("a producer id", || {
            Some(run.client.call(4, &init)).filter(|it| it.error_code == 0)
        });
        Self {
            id: reply.producer_id,
            ..self.at(reply.producer_epoch)
        }
    }

    pub fn at(&self, epoch: i16) -> Self {
        Self {
            epoch,
            ..self.clone()
        }
    }

    pub fn with_other_id(&self) -> Self {
        Self {
            id: ProducerId(self.id.0 + 1),
            ..self.clone()
        }
    }

    fn init(&self) -> InitProducerIdRequest {
        message!(InitProducerIdRequest;
            transactional_id: Some(self.name.clone()), transaction_timeout_ms: 60_000,
            producer_id: self.id, producer_epoch: self.epoch)
    }

    fn add(&self, version: i16, topic: &TopicName, indexes: &[i32]) -> AddPartitionsToTxnRequest {
        let topics = vec![
            message!(AddPartitionsToTxnTopic; name: topic.clone(), partitions: indexes.into()),
        ];
        match version {
            ..4 => message!(AddPartitionsToTxnRequest;
                v3_and_below_transactional_id: self.name.clone(), v3_and_below_producer_id: self.id,
                v3_and_below_producer_epoch: self.epoch, v3_and_below_topics: topics),
            _ => message!(AddPartitionsToTxnRequest;
                transactions: vec![message!(AddPartitionsToTxnTransaction;
                    transactional_id: self.name.clone(), producer_id: self.id,
                    producer_epoch: self.epoch, topics: topics)]),
        }
    }

    pub fn begin(&self, run: &mut Run, topic: &TopicName) {
        run.client.call(3, &self.add(3, topic, &[0]));
    }

    pub fn end(&self, commit: bool) -> EndTxnRequest {
        message!(EndTxnRequest;
            transactional_id: self.name.clone(), producer_id: self.id, producer_epoch: self.epoch,
            committed: commit)
    }

    fn describe(&self) -> DescribeTransactionsRequest {
        message!(DescribeTransactionsRequest; transactional_ids: vec![self.name.clone()])
    }

    /// Asks, and then waits for any markers.
    pub fn ask<R: Request<Response: Debug + Default>>(
        &self,
        run: &mut Run,
        step: &str,
        version: i16,
        request: &R,
    ) {
        run.ask(step, version, request);
        wait_until("the markers", || {
            let state = &run.client.call(0, &self.describe()).transaction_states[0];
            !state.transaction_state.starts_with("Prepare")
        });
    }

    fn show(&self, run: &mut Run, step: &str) {
        run.ask_then(step, 0, &self.describe(), |_, reply| {
            for state in &mut reply.transaction_states {
                state.transaction_start_time_ms = state.transaction_start_time_ms.signum();
                (state.topics.iter_mut()).for_each(|it| it.partitions.sort_unstable());
            }
        });
    }
}

fn ids(run: &mut Run) {
    let topic = run.topic("t", 1, &[]).name;
    let unknown = Producer::unknown(run, "a");
    for version in 1..=*versions::<FindCoordinatorRequest>().end() {
        let find = match version {
            ..4 => message!(FindCoordinatorRequest; key: unknown.name.0.clone()),
            _ => message!(FindCoordinatorRequest; coordinator_keys: vec![unknown.name.0.clone()]),
        };
        run.ask("find", version, &find.with_key_type(1));
    }
    let first = unknown.restarted(run);
    for version in versions::<InitProducerIdRequest>() {
        run.ask("start", version, &unknown.init());
    }
    for version in 3..=*versions::<InitProducerIdRequest>().end() {
        run.ask("replaced", version, &first.init());
        let current = unknown.restarted(run);
        run.ask("raise", version, &current.init());
        run.ask("raise again", version, &current.init());
        run.ask("other id", version, &current.with_other_id().init());
    }
    for timeout_ms in [-1, 0, 900_000, 900_001] {
        let request = unknown.init().with_transaction_timeout_ms(timeout_ms);
        run.ask(&format!("time-out {timeout_ms}"), 5, &request);
    }
    let forgotten = Producer {
        name: Producer::unknown(run, "b").name,
        ..first.at(5)
    };
    run.ask("unknown, with an epoch", 5, &forgotten.init());
    let old = Producer::new(run, "c");
    old.begin(run, &topic);
    let new = old.restarted(run);
    new.show(run, "after fencing");
}

fn adding(run: &mut Run) {
    let (topic, missing) = (run.topic("t", 3, &[]).name, run.missing_topic().name);
    let group = ready_group(run, "g");
    let unknown = Producer::unknown(run, "unknown");
    let producer = Producer::new(run, "a").restarted(run);
    let wrong = [
        ("old epoch", producer.at(0)),
        ("future epoch", producer.at(2)),
        ("other id", producer.with_other_id()),
        ("unknown id", unknown),
        (
            "empty id",
            Producer {
                name: text("").into(),
                ..producer.clone()
            },
        ),
    ];
    for version in versions::<AddPartitionsToTxnRequest>() {
        let add = |topic, indexes| producer.add(version, topic, indexes);
        run.ask("add", version, &add(&topic, &[0, 1]));
        run.ask("beyond the topic", version, &add(&topic, &[2, 3]));
        run.ask("missing topic", version, &add(&missing, &[0]));
        for (step, wrong) in &wrong {
            run.ask(step, version, &wrong.add(version, &topic, &[0]));
        }
        if version >= 4 {
            let verifiers = [("right", producer.clone())]
                .into_iter()
                .chain(wrong.clone());
            for (step, verifier) in verifiers {
                let mut request = verifier.add(version, &topic, &[1, 2]);
                request.transactions[0].verify_only = true;
                run.ask(&format!("verify, {step}"), version, &request);
            }
        }
    }
    let internal = TopicName(text("__consumer_offsets"));
    run.ask("internal topic", 3, &producer.add(3, &internal, &[0]));
    producer.show(run, "added");
    let mut both = producer.add(5, &topic, &[2]);
    let second = Producer::new(run, "b").at(9).add(5, &topic, &[0]);
    both.transactions.extend(second.transactions);
    run.ask("two transactions", 5, &both);
    for version in versions::<AddOffsetsToTxnRequest>() {
        for (step, it) in wrong.iter().chain([&("right", producer.clone())]) {
            let request = message!(AddOffsetsToTxnRequest;
                transactional_id: it.name.clone(), producer_id: it.id, producer_epoch: it.epoch,
                group_id: group.clone());
            run.ask(&format!("offsets, {step}"), version, &request);
        }
    }
    producer.ask(run, "abort", 3, &producer.end(false));
}

fn ending(run: &mut Run) {
    let topic = run.topic("t", 1, &[]).name;
    let unknown = Producer::unknown(run, "unknown");
    for version in versions::<EndTxnRequest>() {
        run.ask("unknown id", version, &unknown.end(true));
        for (commit, verb) in [(true, "commit"), (false, "abort")] {
            let producer = Producer::new(run, &format!("{verb}{version}"));
            let ask = |run: &mut Run, step: &str, request: EndTxnRequest| {
                producer.ask(run, &format!("{verb} {step}"), version, &request);
            };
            ask(run, "nothing", producer.end(commit));
            let (old, producer) = (&producer, producer.restarted(run));
            producer.begin(run, &topic);
            ask(run, "by an old epoch", old.end(commit));
            ask(run, "by another id", producer.with_other_id().end(commit));
            ask(run, "rightly", producer.end(commit));
            ask(run, "again", producer.end(commit));
            ask(run, "and the opposite", producer.end(!commit));
            producer.show(run, &format!("after {verb} {version}"));
            let next = producer.at(producer.epoch + 1);
            ask(run, "by the next epoch", next.end(commit));
        }
    }
}

fn describing(run: &mut Run) {
    let topic = run.topic("t", 1, &[]).name;
    let [idle, busy] = ["idle", "busy"].map(|short| Producer::new(run, short));
    busy.begin(run, &topic);
    idle.show(run, "idle");
    busy.show(run, "busy");
    Producer::unknown(run, "unknown").show(run, "unknown");
    let empty = message!(DescribeTransactionsRequest; transactional_ids: vec![text("").into()]);
    run.ask("empty id", 0, &empty);
    let all = ListTransactionsRequest::default;
    wait_until("every coordinator to load", || {
        run.client.call(0, &all()).error_code == 0
    });
    let mut list = |step: &str, version, request: ListTransactionsRequest| {
        run.ask_then(step, version, &request, |run, reply| {
            (reply.transaction_states).retain(|it| run.owns(&it.transactional_id));
        });
    };
    for version in versions::<ListTransactionsRequest>() {
        list("all", version, all());
        let states = ["Ongoing", "Dead", "ongoing"].map(text).into();
        list("by state", version, all().with_state_filters(states));
        list(
            "by id",
            version,
            all().with_producer_id_filters(vec![idle.id]),
        );
    }
    list("by no state", 0, all().with_state_filters(vec![text("?")]));
    list("by duration", 1, all().with_duration_filter(3_600_000));
    for pattern in [".*bus[a-z]", "busy", "", "("] {
        let request = all().with_transactional_id_pattern(Some(text(pattern)));
        list(&format!("by pattern '{pattern}'"), 2, request);
    }
    busy.ask(run, "abort", 3, &busy.end(false));
}

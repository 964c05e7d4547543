//! Groups under the consumer protocol, and their moves from and to the classic one.
//!
//! When a broker runs its assignor is its own affair. So a member first beats unrecorded until the
//! targets are up to date, and what it is told after that is compared.

use kafka_protocol::messages::consumer_group_describe_response::DescribedGroup;
use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;
use kafka_protocol::messages::*;

use super::commits::{committing, fetching};
use super::groups::{Member, describing, ready_group};
use super::run::Topic;
use super::{Run, Scene, versions};
use crate::support::{message, text, wait_until};

pub const SCENES: &[Scene] = &[
    ("consumer-life", life),
    ("consumer-refusals", refusals),
    ("consumer-hand-over", hand_over),
    ("consumer-regex", regex),
    ("consumer-migration", migration),
];

/// It holds its next heartbeat, which says everything.
#[derive(Clone)]
pub struct Consumer(ConsumerGroupHeartbeatRequest);

impl Consumer {
    pub fn new(group: &GroupId, id: &str, topic: &Topic) -> Self {
        Self(message!(ConsumerGroupHeartbeatRequest;
            group_id: group.clone(), member_id: text(id), rebalance_timeout_ms: 120_000,
            subscribed_topic_names: Some(vec![topic.name.clone()]), topic_partitions: Some(vec![])))
    }

    /// Static members' order, and so their ranges, are the same on any broker.
    fn instance(group: &GroupId, id: &str, instance: &str, topic: &Topic) -> Self {
        let request = Self::new(group, id, topic).0;
        Self(
            (request.with_instance_id(Some(text(instance))))
                .with_server_assignor(Some(text("range"))),
        )
    }

    pub fn at(&self, epoch: i32) -> ConsumerGroupHeartbeatRequest {
        self.0.clone().with_member_epoch(epoch)
    }

    /// For commits.
    pub fn member(&self, epochs_ago: i32) -> Member {
        Member {
            id: self.0.member_id.clone(),
            generation: self.0.member_epoch - epochs_ago,
            ..Member::new(&self.0.group_id)
        }
    }

    fn learn(&mut self, reply: &mut ConsumerGroupHeartbeatResponse) {
        self.0.member_epoch = reply.member_epoch;
        let topics = reply
            .assignment
            .iter_mut()
            .flat_map(|it| &mut it.topic_partitions);
        let owned = topics.map(|topic| {
            topic.partitions.sort_unstable();
            message!(TopicPartitions; topic_id: topic.topic_id, partitions: topic.partitions.clone())
        });
        self.0.topic_partitions = Some(owned.collect());
    }

    fn beat(&mut self, run: &mut Run, step: &str, version: i16) {
        run.ask_then(step, version, &self.0.clone(), |_, reply| self.learn(reply));
    }

    fn beat_until(&mut self, run: &mut Run, is_done: impl Fn(&Self, DescribedGroup) -> bool) {
        wait_until("the group to get there", || {
            let mut reply = run.client.call(1, &self.0);
            assert_eq!(reply.error_code, 0);
            self.learn(&mut reply);
            is_done(
                self,
                run.client.call(1, &self.describing()).groups.remove(0),
            )
        });
    }

    pub fn catch_up(&mut self, run: &mut Run) {
        self.beat_until(run, |me, group| me.0.member_epoch == group.group_epoch);
    }

    pub fn describing(&self) -> ConsumerGroupDescribeRequest {
        message!(ConsumerGroupDescribeRequest;
            group_ids: vec![self.0.group_id.clone()], include_authorized_operations: true)
    }

    fn show(&self, run: &mut Run, step: &str, version: i16) {
        run.ask_then(step, version, &self.describing(), |_, reply| {
            for member in &mut reply.groups[0].members {
                for assignment in [&mut member.assignment, &mut member.target_assignment] {
                    let topics = assignment.topic_partitions.iter_mut();
                    topics.for_each(|topic| topic.partitions.sort_unstable());
                }
            }
        });
    }
}

pub fn list(run: &mut Run, step: &str) {
    run.ask_then(step, 5, &ListGroupsRequest::default(), |run, reply| {
        reply.groups.retain(|group| run.owns(&group.group_id))
    });
}

pub fn deleting(group: &GroupId) -> DeleteGroupsRequest {
    message!(DeleteGroupsRequest; groups_names: vec![group.clone()])
}

fn life(run: &mut Run) {
    let topic = run.topic("t", 2, &[]);
    for version in versions::<ConsumerGroupHeartbeatRequest>() {
        let group = ready_group(run, &format!("g{version}"));
        let mut a = Consumer::new(&group, "a", &topic);
        a.show(run, "missing", version);
        a.catch_up(run);
        a.beat(run, "full", version);
        let brief = message!(ConsumerGroupHeartbeatRequest;
            group_id: group.clone(), member_id: text("a"), member_epoch: a.0.member_epoch);
        run.ask("brief", version, &brief);
        a.show(run, "stable", version);
        list(run, &format!("listed {version}"));
        run.ask("as classic", 5 + version, &describing(&group));
        run.ask("delete while live", version, &deleting(&group));
        run.ask("leave", version, &a.at(-1));
        run.ask("leave again", version, &a.at(-1));
        a.show(run, "empty", version);
        run.ask("delete", version, &deleting(&group));
        run.ask("leave no group", version, &a.at(-1));
        run.ask("beat in no group", version, &a.0);
    }
}

fn refusals(run: &mut Run) {
    let topic = run.topic("t", 1, &[]);
    let mut a = Consumer::new(&ready_group(run, "g"), "a", &topic);
    a.catch_up(run);
    let join = || {
        a.at(0)
            .with_member_id(text("b"))
            .with_topic_partitions(Some(vec![]))
    };
    let requests = [
        ("no member id", join().with_member_id(text(""))),
        ("empty instance", join().with_instance_id(Some(text("")))),
        ("empty rack", join().with_rack_id(Some(text("")))),
        ("no time-out", join().with_rebalance_timeout_ms(-1)),
        ("no subscription", join().with_subscribed_topic_names(None)),
        ("owning", a.at(0)),
        (
            "assignor",
            join().with_server_assignor(Some(text("sticky"))),
        ),
        ("regex", join().with_subscribed_topic_regex(Some(text("(")))),
        ("stranger", join().with_member_epoch(1)),
        (
            "unknown instance",
            a.0.clone().with_instance_id(Some(text("i"))),
        ),
        ("ahead", a.at(9)),
        ("away", a.at(-2)),
        ("below", a.at(-3)),
    ];
    for (step, request) in requests {
        run.ask(step, 1, &request);
    }
    let offsets = [(0, 1, None)];
    run.ask(
        "old commit",
        8,
        &committing(&a.member(0), &topic.name, &offsets),
    );
    let outsider = Member::new(&a.0.group_id);
    for (step, member) in [
        ("now", a.member(0)),
        ("before", a.member(1)),
        ("later", a.member(-1)),
        ("outsider", outsider),
    ] {
        run.ask(
            &format!("commit {step}"),
            9,
            &committing(&member, &topic.name, &offsets),
        );
        let mut fetch = fetching(9, &member.group, None);
        (fetch.groups[0].member_id, fetch.groups[0].member_epoch) =
            (Some(member.id), member.generation);
        run.ask(&format!("fetch {step}"), 9, &fetch);
    }
    run.ask_then(
        "id from the broker",
        0,
        &join().with_member_id(text("")),
        |run, reply| {
            run.alias(reply.member_id.as_deref().unwrap(), "made up");
            (reply.member_epoch, reply.assignment) = (reply.member_epoch.signum(), None);
        },
    );
}

fn hand_over(run: &mut Run) {
    let (topic, group) = (run.topic("t", 3, &[]), ready_group(run, "g"));
    let [mut a, mut b, mut heir] = [("a", "1"), ("b", "2"), ("heir", "2")]
        .map(|(id, instance)| Consumer::instance(&group, id, instance, &topic));
    a.catch_up(run);
    b.catch_up(run);
    b.beat(run, "waiting", 1);
    a.beat(run, "told to give up", 1);
    a.show(run, "revoking", 1);
    let commit = |run: &mut Run, step, member: Member, index| {
        run.ask(
            step,
            9,
            &committing(&member, &topic.name, &[(index, 1, None)]),
        );
    };
    commit(run, "commit while revoking", a.member(0), 2);
    run.ask("let go", 1, &a.0.clone().with_subscribed_topic_names(None));
    a.beat(run, "missed the answer", 1);
    commit(run, "old epoch, kept", a.member(1), 0);
    commit(run, "old epoch, given up", a.member(1), 2);
    b.beat(run, "given", 1);

    run.ask("instance in use", 1, &heir.0);
    run.ask("away", 1, &b.at(-2));
    a.show(run, "one away", 1);
    heir.beat(run, "back", 1);
    run.ask("replaced", 1, &b.0);
    let by_instance = Member {
        instance: Some(text("2")),
        ..Member::new(&group)
    };
    run.ask("removed", 5, &by_instance.leaving(5));
    a.catch_up(run);
    a.show(run, "alone again", 1);
}

fn regex(run: &mut Run) {
    let [topic, _, _] = ["t1", "t2", "t12"].map(|name| run.topic(name, 1, &[]));
    let mut a = Consumer::new(&ready_group(run, "g"), "a", &topic);
    a.0.subscribed_topic_names = None;
    a.0.subscribed_topic_regex = Some(text(&format!(
        r"\Q{}\E[\d-.]",
        topic.name.trim_end_matches('1')
    )));
    a.beat_until(run, |me, _| {
        me.0.topic_partitions
            .as_ref()
            .is_some_and(|it| it.len() == 2)
    });
    run.ask_then("matched", 1, &a.0, |_, reply| reply.member_epoch = 0);
}

fn migration(run: &mut Run) {
    let (topic, group) = (run.topic("t", 1, &[]), ready_group(run, "g"));
    let mut old = Member::new(&group);
    let mut new = Consumer::new(&group, "new", &topic);
    old.found(run, "founder");
    new.show(run, "classic", 1);
    run.ask("assignment unreadable", 1, &new.0);
    run.client.call(0, &old.leaving(0));

    new.catch_up(run);
    let mut old = Member::new(&group);
    old.join(run, "invited", 9, "old");
    run.client.call(9, &old.joining());
    new.catch_up(run);
    old.join(run, "joined", 9, "old");
    run.ask("sync", 5, &old.syncing(&[]));
    run.ask("heartbeat", 4, &old.beating());
    new.show(run, "mixed", 1);
    run.ask("last of its kind leaves", 1, &new.at(-1));
    list(run, "downgraded");
    run.ask("heartbeat after", 4, &old.beating());
    old.join(run, "leads", 9, "old");
}

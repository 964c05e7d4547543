//! Membership of classic groups: finding the coordinator, joining, rebalancing, leaving.

use bytes::Bytes;
use hayase::protocol::frame::encode_consumer_payload;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;

use super::{Run, Scene, versions};
use crate::support::{message, text, wait_until};

pub const SCENES: &[Scene] = &[
    ("find-coordinator", find_coordinator),
    ("group-life", life),
    ("group-refusals", refusals),
    ("rebalance", rebalance),
    ("static-members", static_members),
    ("list-groups", list),
];

/// Waits until the offsets topic exists and this group's part of it is loaded.
pub fn await_coordinator(run: &mut Run, group: &GroupId) {
    let find = message!(FindCoordinatorRequest; key: group.0.clone());
    wait_until("a coordinator", || {
        run.client.call(0, &find).error_code == 0
    });
    wait_until("the coordinator to load", || {
        run.client.call(0, &describing(group)).groups[0].error_code == 0
    });
}

pub fn ready_group(run: &mut Run, short: &str) -> GroupId {
    let group = run.group(short);
    await_coordinator(run, &group);
    group
}

pub fn describing(group: &GroupId) -> DescribeGroupsRequest {
    message!(DescribeGroupsRequest; groups: vec![group.clone()])
}

/// What a client remembers between requests.
#[derive(Clone)]
pub struct Member {
    pub group: GroupId,
    pub id: StrBytes,
    pub instance: Option<StrBytes>,
    pub generation: i32,
    pub topic: StrBytes,
}

impl Member {
    pub fn new(group: &GroupId) -> Self {
        let (id, topic) = (text(""), text("topic"));
        Self {
            group: group.clone(),
            id,
            instance: None,
            generation: -1,
            topic,
        }
    }

    pub fn joining(&self) -> JoinGroupRequest {
        let subscription = message!(ConsumerProtocolSubscription; topics: vec![self.topic.clone()]);
        let metadata = encode_consumer_payload(0, &subscription).unwrap();
        message!(JoinGroupRequest;
            group_id: self.group.clone(), member_id: self.id.clone(),
            group_instance_id: self.instance.clone(), protocol_type: text("consumer"),
            session_timeout_ms: 120_000, rebalance_timeout_ms: 120_000,
            protocols: vec![message!(JoinGroupRequestProtocol; name: text("range"), metadata: metadata)])
    }

    fn learn(&mut self, run: &mut Run, alias: &str, reply: &JoinGroupResponse) {
        run.alias(&reply.member_id, alias);
        (self.id, self.generation) = (reply.member_id.clone(), reply.generation_id);
    }

    /// Sends one JoinGroup, which must not have to wait for another member.
    pub fn join(&mut self, run: &mut Run, step: &str, version: i16, alias: &str) {
        run.ask_then(step, version, &self.joining(), |run, reply| {
            self.learn(run, alias, reply)
        });
    }

    pub fn syncing(&self, assignments: &[(&Member, &'static str)]) -> SyncGroupRequest {
        let each = assignments.iter().map(|(member, share)| {
            message!(SyncGroupRequestAssignment;
            member_id: member.id.clone(), assignment: Bytes::from(*share))
        });
        message!(SyncGroupRequest;
            group_id: self.group.clone(), member_id: self.id.clone(), generation_id: self.generation,
            group_instance_id: self.instance.clone(), assignments: each.collect(),
            protocol_type: Some(text("consumer")), protocol_name: Some(text("range")))
    }

    pub fn beating(&self) -> HeartbeatRequest {
        message!(HeartbeatRequest; group_id: self.group.clone(), member_id: self.id.clone(),
            generation_id: self.generation, group_instance_id: self.instance.clone())
    }

    pub fn leaving(&self, version: i16) -> LeaveGroupRequest {
        let request = message!(LeaveGroupRequest; group_id: self.group.clone());
        if version < 3 {
            return request.with_member_id(self.id.clone());
        }
        request.with_members(vec![message!(MemberIdentity;
            member_id: self.id.clone(), group_instance_id: self.instance.clone())])
    }

    pub fn called(&self, id: &str) -> Self {
        Self {
            id: text(id),
            ..self.clone()
        }
    }

    pub fn aged(&self, generations: i32) -> Self {
        Self {
            generation: self.generation - generations,
            ..self.clone()
        }
    }

    /// Joins an empty group and makes it stable.
    pub fn found(&mut self, run: &mut Run, alias: &str) {
        let reply = run
            .client
            .call(if self.instance.is_some() { 5 } else { 3 }, &self.joining());
        self.learn(run, alias, &reply);
        assert_eq!(
            run.client
                .call(5, &self.syncing(&[(self, "all")]))
                .error_code,
            0
        );
    }
}

fn find_coordinator(run: &mut Run) {
    let group = ready_group(run, "g").0;
    for version in versions::<FindCoordinatorRequest>() {
        let request = match version {
            ..4 => message!(FindCoordinatorRequest; key: group.clone()),
            _ => message!(FindCoordinatorRequest; coordinator_keys: vec![group.clone(), text("")]),
        };
        run.ask("group", version, &request);
        if version >= 1 {
            run.ask("unknown key type", version, &request.with_key_type(9));
        }
    }
    run.ask("no keys", 4, &FindCoordinatorRequest::default());
}

fn life(run: &mut Run) {
    for version in versions::<JoinGroupRequest>() {
        let group = ready_group(run, &format!("v{version}"));
        let step = |what: &str| format!("{what} after join {version}");
        let mut member = Member::new(&group);
        if version >= 4 {
            member.join(run, "ask for an id", version, "member");
        }
        member.join(run, "join", version, "member");
        run.ask(
            &step("describe unsynced"),
            version.min(6),
            &describing(&group),
        );
        run.ask(
            &step("sync"),
            version.min(5),
            &member.syncing(&[(&member, "share")]),
        );
        run.ask(&step("heartbeat"), version.min(4), &member.beating());
        run.ask(&step("describe"), version.min(6), &describing(&group));
        let deleting = message!(DeleteGroupsRequest; groups_names: vec![group.clone()]);
        run.ask(&step("delete in use"), version.min(3), &deleting);
        run.ask(&step("leave"), version.min(5), &member.leaving(version));
        run.ask(&step("describe empty"), version.min(6), &describing(&group));
        run.ask(&step("delete"), version.min(3), &deleting);
        run.ask(
            &step("describe deleted"),
            version.min(6),
            &describing(&group),
        );
        run.ask(&step("delete again"), version.min(3), &deleting);
    }
}

fn refusals(run: &mut Run) {
    let mut member = Member::new(&ready_group(run, "g"));
    member.found(run, "member");
    let (newcomer, stranger) = (member.called(""), member.called("stranger"));
    let nowhere = Member {
        group: ready_group(run, "none"),
        ..stranger.clone()
    };
    let nameless = Member {
        group: GroupId::default(),
        ..stranger.clone()
    };
    for version in [0, 6, 9] {
        let mut other_protocol = newcomer.joining();
        other_protocol.protocols[0].name = text("other");
        run.ask("no common protocol", version, &other_protocol);
        run.ask(
            "other type",
            version,
            &newcomer.joining().with_protocol_type(text("connect")),
        );
        run.ask(
            "no protocols",
            version,
            &newcomer.joining().with_protocols(Vec::new()),
        );
        run.ask(
            "short session",
            version,
            &newcomer.joining().with_session_timeout_ms(5999),
        );
        run.ask(
            "long session",
            version,
            &newcomer.joining().with_session_timeout_ms(1_800_001),
        );
    }
    for (who, member) in [
        ("stranger", &stranger),
        ("nowhere", &nowhere),
        ("nameless", &nameless),
    ] {
        for version in [0, 9] {
            run.ask(&format!("join, {who}"), version, &member.joining());
            run.ask(
                &format!("sync, {who}"),
                version.min(5),
                &member.syncing(&[]),
            );
            run.ask(
                &format!("heartbeat, {who}"),
                version.min(4),
                &member.beating(),
            );
            run.ask(
                &format!("leave, {who}"),
                version.min(5),
                &member.leaving(version),
            );
        }
    }
    run.ask("stale heartbeat", 4, &member.aged(1).beating());
    run.ask("stale sync", 5, &member.aged(1).syncing(&[]));
    run.ask("sync again", 5, &member.syncing(&[(&member, "ignored")]));
    run.ask(
        "sync another protocol",
        5,
        &member.syncing(&[]).with_protocol_name(Some(text("x"))),
    );
    run.ask(
        "operations",
        6,
        &describing(&member.group).with_include_authorized_operations(true),
    );
    run.ask("describe nameless", 6, &describing(&nameless.group));
    run.ask(
        "delete nameless",
        2,
        &message!(DeleteGroupsRequest; groups_names: vec![nameless.group]),
    );
}

fn rebalance(run: &mut Run) {
    let group = ready_group(run, "g");
    let topic = run.topic("t", 1, &[]).name;
    let commit = |member: &Member| super::commits::committing(member, &topic, &[(0, 5, None)]);
    let (mut first, mut second) = (Member::new(&group), Member::new(&group));
    first.found(run, "first");
    second.join(run, "ask for an id", 9, "second");
    run.ask("heartbeat beside a pending member", 4, &first.beating());

    let mut other = run.connect();
    let joining = other.send(9, &second.joining());
    wait_until("the rebalance", || {
        run.client.call(4, &first.beating()).error_code != 0
    });
    run.ask("heartbeat while preparing", 4, &first.beating());
    run.ask("sync while preparing", 5, &first.syncing(&[]));
    run.ask("commit while preparing", 9, &commit(&first));
    run.ask("describe while preparing", 6, &describing(&group));
    first.join(run, "leader joins", 9, "first");
    let reply = other.receive::<JoinGroupRequest>(9, joining);
    second.learn(run, "second", &reply);
    run.record::<JoinGroupRequest>("follower joins", 9, &reply);

    let syncing = other.send(5, &second.syncing(&[]));
    run.ask("heartbeat while completing", 4, &first.beating());
    run.ask("commit while completing", 9, &commit(&first));
    run.ask("leader syncs", 5, &first.syncing(&[(&first, "all")]));
    let reply = other.receive::<SyncGroupRequest>(5, syncing);
    run.record::<SyncGroupRequest>("follower gets no share", 5, &reply);
    run.ask("describe", 6, &describing(&group));
    run.ask("stale commit", 9, &commit(&first.aged(1)));
    second.join(run, "follower joins unchanged", 9, "second");
    run.ask("heartbeat after that", 4, &first.beating());

    run.ask("leader leaves", 5, &first.leaving(5));
    run.ask("heartbeat after leaving", 4, &first.beating());
    second.join(run, "follower takes over", 9, "second");
    let mut pending = Member::new(&group);
    pending.join(run, "another asks for an id", 9, "pending");
    run.ask("pending member leaves", 5, &pending.leaving(5));
}

fn static_members(run: &mut Run) {
    for version in [5, 9] {
        let group = ready_group(run, &format!("v{version}"));
        let step = |what: &str| format!("{what} after join {version}");
        let fresh = Member {
            instance: Some(text("instance")),
            ..Member::new(&group)
        };
        let (mut old, mut new) = (fresh.clone(), fresh.clone());
        old.join(run, "join", version, "old");
        run.ask(&step("sync"), 5, &old.syncing(&[(&old, "share")]));
        new.join(run, "replace", version, "new");
        run.ask(&step("new syncs"), 5, &new.syncing(&[]));
        run.ask(&step("describe"), 6, &describing(&group));
        run.ask(&step("old heartbeat"), 4, &old.beating());
        run.ask(&step("old syncs"), 5, &old.syncing(&[]));
        run.ask("old joins", version, &old.joining());
        run.ask(&step("old leaves"), 5, &old.leaving(5));
        run.ask(&step("removed by instance"), 5, &fresh.leaving(5));
        run.ask(&step("removed again"), 5, &fresh.leaving(5));
    }
}

fn list(run: &mut Run) {
    Member::new(&ready_group(run, "stable")).found(run, "member");
    let simple = Member::new(&ready_group(run, "simple"));
    let topic = run.topic("t", 1, &[]).name;
    run.client.call(
        9,
        &super::commits::committing(&simple, &topic, &[(0, 1, None)]),
    );
    let all = ListGroupsRequest::default();
    wait_until("every coordinator to load", || {
        run.client.call(0, &all).error_code == 0
    });
    let mut ask = |step, version, request: ListGroupsRequest| {
        run.ask_then(step, version, &request, |run, reply| {
            reply.groups.retain(|group| run.owns(&group.group_id));
        });
    };
    for version in versions::<ListGroupsRequest>() {
        ask("all", version, all.clone());
    }
    ask(
        "by state",
        4,
        all.clone().with_states_filter(vec![text("stable")]),
    );
    ask(
        "by unknown state",
        4,
        all.clone().with_states_filter(vec![text("odd")]),
    );
    ask(
        "by type",
        5,
        all.clone().with_types_filter(vec![text("Classic")]),
    );
    ask(
        "by another type",
        5,
        all.with_types_filter(vec![text("consumer")]),
    );
}

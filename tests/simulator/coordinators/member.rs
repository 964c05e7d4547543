//! A member of the group, in either protocol, that commits offsets and now and then is replaced.
//!
//! It works on its partitions for one session from the sending of its last heartbeat that the
//! rightful coordinator answered. Kafka's protocols promise a member no more.

use std::sync::Arc;

use hayase::protocol::ErrorCode;
use hayase::protocol::frame::{decode_consumer_payload, encode_consumer_payload};
use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;
use kafka_protocol::messages::consumer_protocol_assignment::TopicPartition;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;

use super::channel::Channel;
use super::{Answer, Call, GROUP, INPUT, OFFSETS, Outcome, SESSION_MS, committing};
use crate::node::Node;
use crate::progress::Step;
use crate::sim::Sim;

/// Longer than faults last. A member that overruns it is put out within its session, and is not told.
const REVOCATION_MS: i32 = 12_000;

#[derive(Clone, Default)]
enum Stage {
    #[default]
    Joining,
    /// With the members, if it leads them.
    Syncing(Vec<StrBytes>),
    Stable,
    Leaving,
}

#[derive(Default)]
struct Membership {
    is_classic: bool,
    id: StrBytes,
    /// Or the generation.
    epoch: i32,
    stage: Stage,
    owned: Vec<i32>,
    lease_ms: i64,
    /// The ledger's number for the commit on its way.
    note: Option<u32>,
}

pub struct Member {
    channel: Channel,
    classic_in_4: u8,
    connection: u64,
    membership: Membership,
}

impl Member {
    pub fn new(sim: &mut Sim, place: usize, classic_in_4: u8) -> Self {
        let mut member = Self {
            channel: Channel::new(sim, place),
            classic_in_4,
            connection: 0,
            membership: Membership::default(),
        };
        member.restart(sim);
        member
    }

    fn restart(&mut self, sim: &mut Sim) {
        self.membership = Membership::default();
        self.membership.is_classic = sim.rng.u8(..4) < self.classic_in_4;
        if !self.membership.is_classic {
            self.membership.id = format!("m{}", sim.new_id()).into();
        }
    }

    pub fn holds(&self, now_ms: i64) -> &[i32] {
        match now_ms < self.membership.lease_ms {
            true => &self.membership.owned,
            false => &[],
        }
    }

    pub fn handle_alarm(&mut self, sim: &mut Sim, nodes: &[Node], set_for_ms: i64) {
        let Some(timed_out) = self.channel.fire(set_for_ms) else {
            return;
        };
        self.connection += u64::from(timed_out);
        // A JoinGroup that arrives late would speak for a member that has since taken partitions.
        let has_stray = match self.membership.stage {
            Stage::Joining => timed_out && self.membership.is_classic,
            Stage::Leaving => timed_out,
            _ => false,
        };
        if has_stray || sim.chance(10) {
            self.restart(sim);
        } else if sim.chance(20) && matches!(self.membership.stage, Stage::Stable) {
            (self.membership.stage, self.membership.owned) = (Stage::Leaving, Vec::new());
        }
        let commits = matches!(self.membership.stage, Stage::Stable) && sim.chance(300);
        self.membership.note = commits.then(|| sim.oracle.ledger.begin_commit());
        let call = self.call();
        let (timeout_ms, may_be_duplicated) = match call {
            Call::Join(_) => (2 * SESSION_MS, false),
            Call::Sync(_) => (SESSION_MS, true),
            Call::ConsumerHeartbeat(..) => (300, false),
            _ => (300, true),
        };
        (self.channel).call(sim, nodes, (OFFSETS, call), timeout_ms, may_be_duplicated);
    }

    fn call(&self) -> Call {
        let Membership { epoch, id, .. } = &self.membership;
        if let Some(note) = self.membership.note {
            let request = committing(note).with_member_id(id.clone());
            let request = request.with_generation_id_or_member_epoch(*epoch);
            return Call::Commit(None, Arc::new(request));
        }
        match &self.membership.stage {
            _ if !self.membership.is_classic => {
                Call::ConsumerHeartbeat(self.beat(), self.connection)
            }
            Stage::Joining => Call::Join(joining(id)),
            Stage::Syncing(members) => Call::Sync(
                SyncGroupRequest::default()
                    .with_group_id(GROUP.into())
                    .with_member_id(id.clone())
                    .with_generation_id(*epoch)
                    .with_assignments(share_out(members, *epoch)),
            ),
            Stage::Stable => Call::Heartbeat(
                HeartbeatRequest::default()
                    .with_group_id(GROUP.into())
                    .with_member_id(id.clone())
                    .with_generation_id(*epoch),
            ),
            Stage::Leaving => Call::Leave(id.clone()),
        }
    }

    fn beat(&self) -> ConsumerGroupHeartbeatRequest {
        let owned = TopicPartitions::default()
            .with_topic_id(INPUT.1.0)
            .with_partitions(self.membership.owned.clone());
        let owned = Some(owned).filter(|it| !it.partitions.is_empty());
        ConsumerGroupHeartbeatRequest::default()
            .with_group_id(GROUP.into())
            .with_member_id(self.membership.id.clone())
            .with_member_epoch(match self.membership.stage {
                Stage::Joining => 0,
                Stage::Leaving => -1,
                _ => self.membership.epoch,
            })
            .with_rebalance_timeout_ms(REVOCATION_MS)
            .with_subscribed_topic_names(Some(vec![TopicName(INPUT.0.into())]))
            .with_topic_partitions(Some(owned.into_iter().collect()))
    }

    pub fn handle_answer(&mut self, sim: &mut Sim, id: u64, outcome: Outcome, is_current: bool) {
        use ErrorCode::*;
        if !self.channel.accept(id) {
            return;
        }
        self.channel.wait(sim, 250);
        let membership = &mut self.membership;
        if let Some(note) = membership.note.take() {
            if outcome.is_ok() {
                sim.progress.note(Step::OffsetCommitted);
                sim.oracle.ledger.acknowledge_commit(note);
            }
            return;
        }
        let before = membership.owned.clone();
        match outcome {
            _ if matches!(membership.stage, Stage::Leaving) => return self.restart(sim),
            Ok(Answer::Joined(joined)) => {
                membership.id = joined.member_id;
                if joined.error_code == 0 {
                    let members = joined.members.into_iter().map(|it| it.member_id);
                    (membership.epoch, membership.stage) =
                        (joined.generation_id, Stage::Syncing(members.collect()));
                }
                return;
            }
            // A leader's SyncGroup from before a failover can meet a generation of the same number.
            // Java's consumer fails on the missing assignment.
            Ok(Answer::Synced(bytes)) if bytes.is_empty() => return self.restart(sim),
            Ok(Answer::Synced(bytes)) => {
                let decoded = decode_consumer_payload::<ConsumerProtocolAssignment>(bytes);
                let topics = decoded.into_iter().flat_map(|it| it.1.assigned_partitions);
                membership.owned = topics.flat_map(|it| it.partitions).collect();
            }
            Ok(Answer::Beat(beat)) => {
                membership.epoch = beat.member_epoch;
                if let Some(assignment) = beat.assignment {
                    let topics = assignment.topic_partitions.into_iter();
                    membership.owned = topics.flat_map(|it| it.partitions).collect();
                }
            }
            Ok(_) => {}
            Err(UnknownMemberId) if membership.is_classic => return self.restart(sim),
            Err(
                RebalanceInProgress | IllegalGeneration | UnknownMemberId | FencedMemberEpoch
                | GroupIdNotFound,
            ) => return (membership.stage, membership.owned) = Default::default(),
            Err(_) => return,
        }
        if membership.owned.iter().any(|it| !before.contains(it)) {
            sim.progress.note(match membership.is_classic {
                true => Step::AssignedByLeader,
                false => Step::AssignedByBroker,
            });
        }
        membership.stage = Stage::Stable;
        if is_current {
            membership.lease_ms = self.channel.sent_ms + SESSION_MS;
        }
    }
}

fn joining(id: &StrBytes) -> JoinGroupRequest {
    let subscription = ConsumerProtocolSubscription::default().with_topics(vec![INPUT.0.into()]);
    let protocol = JoinGroupRequestProtocol::default()
        .with_name("turns".into())
        .with_metadata(encode_consumer_payload(0, &subscription).unwrap());
    JoinGroupRequest::default()
        .with_group_id(GROUP.into())
        .with_member_id(id.clone())
        .with_session_timeout_ms(SESSION_MS as i32)
        .with_rebalance_timeout_ms(SESSION_MS as i32)
        .with_protocol_type("consumer".into())
        .with_protocols(vec![protocol])
}

/// Each generation moves every partition.
fn share_out(members: &[StrBytes], generation: i32) -> Vec<SyncGroupRequestAssignment> {
    let share = |(place, id): (usize, &StrBytes)| {
        let is_its = |index: &i32| (index + generation) as usize % members.len() == place;
        let topic = TopicPartition::default()
            .with_topic(TopicName(INPUT.0.into()))
            .with_partitions((0..INPUT.2 as i32).filter(is_its).collect());
        let assignment =
            ConsumerProtocolAssignment::default().with_assigned_partitions(vec![topic]);
        SyncGroupRequestAssignment::default()
            .with_member_id(id.clone())
            .with_assignment(encode_consumer_payload(0, &assignment).unwrap())
    };
    members.iter().enumerate().map(share).collect()
}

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

use super::line::Line;
use super::{Answer, Call, GROUP, INPUT, OFFSETS, Outcome, SESSION_MS, committing};
use crate::env::Env;
use crate::node::Node;
use crate::progress::Step;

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
struct Life {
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
    line: Line,
    classic_in_4: u8,
    connection: u64,
    life: Life,
}

impl Member {
    pub fn new(env: &mut Env, place: usize, classic_in_4: u8) -> Self {
        let mut member = Self {
            line: Line::new(env, place),
            classic_in_4,
            connection: 0,
            life: Life::default(),
        };
        member.restart(env);
        member
    }

    fn restart(&mut self, env: &mut Env) {
        self.life = Life::default();
        self.life.is_classic = env.rng.u8(..4) < self.classic_in_4;
        if !self.life.is_classic {
            self.life.id = format!("m{}", env.new_id()).into();
        }
    }

    pub fn holds(&self, now_ms: i64) -> &[i32] {
        match now_ms < self.life.lease_ms {
            true => &self.life.owned,
            false => &[],
        }
    }

    pub fn handle_alarm(&mut self, env: &mut Env, nodes: &[Node], set_for_ms: i64) {
        let Some(timed_out) = self.line.ring(set_for_ms) else {
            return;
        };
        self.connection += u64::from(timed_out);
        // A JoinGroup that arrives late would speak for a member that has since taken partitions.
        let has_stray = match self.life.stage {
            Stage::Joining => timed_out && self.life.is_classic,
            Stage::Leaving => timed_out,
            _ => false,
        };
        if has_stray || env.mishap(10) {
            self.restart(env);
        } else if env.mishap(20) && matches!(self.life.stage, Stage::Stable) {
            (self.life.stage, self.life.owned) = (Stage::Leaving, Vec::new());
        }
        let commits = matches!(self.life.stage, Stage::Stable) && env.mishap(300);
        self.life.note = commits.then(|| env.oracle.ledger.begin_commit());
        let call = self.call();
        let (patience_ms, may_be_duplicated) = match call {
            Call::Join(_) => (2 * SESSION_MS, false),
            Call::Sync(_) => (SESSION_MS, true),
            Call::ConsumerHeartbeat(..) => (300, false),
            _ => (300, true),
        };
        (self.line).call(env, nodes, (OFFSETS, call), patience_ms, may_be_duplicated);
    }

    fn call(&self) -> Call {
        let Life { epoch, id, .. } = &self.life;
        if let Some(note) = self.life.note {
            let request = committing(note).with_member_id(id.clone());
            let request = request.with_generation_id_or_member_epoch(*epoch);
            return Call::Commit(None, Arc::new(request));
        }
        match &self.life.stage {
            _ if !self.life.is_classic => Call::ConsumerHeartbeat(self.beat(), self.connection),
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
            .with_partitions(self.life.owned.clone());
        let owned = Some(owned).filter(|it| !it.partitions.is_empty());
        ConsumerGroupHeartbeatRequest::default()
            .with_group_id(GROUP.into())
            .with_member_id(self.life.id.clone())
            .with_member_epoch(match self.life.stage {
                Stage::Joining => 0,
                Stage::Leaving => -1,
                _ => self.life.epoch,
            })
            .with_rebalance_timeout_ms(REVOCATION_MS)
            .with_subscribed_topic_names(Some(vec![TopicName(INPUT.0.into())]))
            .with_topic_partitions(Some(owned.into_iter().collect()))
    }

    pub fn handle_answer(&mut self, env: &mut Env, id: u64, outcome: Outcome, is_current: bool) {
        use ErrorCode::*;
        if !self.line.accept(id) {
            return;
        }
        self.line.rest(env, 250);
        let life = &mut self.life;
        if let Some(note) = life.note.take() {
            if outcome.is_ok() {
                env.progress.note(Step::OffsetCommitted);
                env.oracle.ledger.acknowledge_commit(note);
            }
            return;
        }
        let before = life.owned.clone();
        match outcome {
            _ if matches!(life.stage, Stage::Leaving) => return self.restart(env),
            Ok(Answer::Joined(joined)) => {
                life.id = joined.member_id;
                if joined.error_code == 0 {
                    let members = joined.members.into_iter().map(|it| it.member_id);
                    (life.epoch, life.stage) =
                        (joined.generation_id, Stage::Syncing(members.collect()));
                }
                return;
            }
            Ok(Answer::Synced(bytes)) => {
                let decoded = decode_consumer_payload::<ConsumerProtocolAssignment>(bytes);
                let topics = decoded.into_iter().flat_map(|it| it.1.assigned_partitions);
                life.owned = topics.flat_map(|it| it.partitions).collect();
            }
            Ok(Answer::Beat(beat)) => {
                life.epoch = beat.member_epoch;
                if let Some(assignment) = beat.assignment {
                    let topics = assignment.topic_partitions.into_iter();
                    life.owned = topics.flat_map(|it| it.partitions).collect();
                }
            }
            Ok(_) => {}
            Err(UnknownMemberId) if life.is_classic => return self.restart(env),
            Err(
                RebalanceInProgress | IllegalGeneration | UnknownMemberId | FencedMemberEpoch
                | GroupIdNotFound,
            ) => return (life.stage, life.owned) = Default::default(),
            Err(_) => return,
        }
        if life.owned.iter().any(|it| !before.contains(it)) {
            env.progress.note(match life.is_classic {
                true => Step::AssignedByLeader,
                false => Step::AssignedByBroker,
            });
        }
        life.stage = Stage::Stable;
        if is_current {
            life.lease_ms = self.line.sent_ms + SESSION_MS;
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

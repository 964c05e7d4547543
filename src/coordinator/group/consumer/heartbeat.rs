//! ConsumerGroupHeartbeat, with which a member joins, reports its subscription and owned
//! partitions, and leaves.

use std::sync::Arc;

use kafka_protocol::messages::consumer_group_heartbeat_response::{Assignment, TopicPartitions};
use kafka_protocol::messages::{ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::ConsumerGroup;
use super::matcher::RegexMatcher;
use crate::coordinator::group::activity::Reason;
use crate::coordinator::group::record::consumer::{
    ConsumerGroupRecord, CurrentAssignment, MemberProfile, PartitionEpochs, Subscription,
    TopicIdPartitions,
};
use crate::coordinator::group::{GroupError, GroupSettings};
use crate::coordinator::{Now, by_topic, own};
use crate::log_throttle::warn_throttled;
use crate::protocol::pattern::Pattern;
use crate::protocol::{ErrorCode, TopicId};
use crate::security::acl::Authorizer;

const JOIN_EPOCH: i32 = 0;
const LEAVE_EPOCH: i32 = -1;
/// A static member leaves temporarily and keeps its assignment. This is also its member epoch
/// meanwhile.
const STATIC_LEAVE_EPOCH: i32 = -2;
/// How long a client may take to start on a new partition and report it as owned.
const OWNERSHIP_REPORT_MS: i64 = 10_000;

/// A ConsumerGroupHeartbeat request, with its version and the client's identity.
#[derive(Clone)]
pub struct ConsumerHeartbeat {
    pub request: ConsumerGroupHeartbeatRequest,
    pub version: i16,
    pub client_id: StrBytes,
    pub client_host: StrBytes,
    /// Higher for a connection that was opened later.
    pub connection: u64,
    /// `None` if the sender may see every topic.
    pub authorizer: Option<Authorizer>,
}

impl GroupError {
    pub(in crate::coordinator::group) fn response(self) -> ConsumerGroupHeartbeatResponse {
        ConsumerGroupHeartbeatResponse::default()
            .with_error_code(self.0.code())
            .with_error_message(self.message())
    }
}

pub(in crate::coordinator::group) fn compile(regex: &StrBytes) -> Result<Pattern, GroupError> {
    Pattern::new(regex).map_err(|message| GroupError(ErrorCode::InvalidRegularExpression, message))
}

impl ConsumerHeartbeat {
    pub(in crate::coordinator::group) fn joins(&self) -> bool {
        self.request.member_epoch == JOIN_EPOCH
    }

    /// Validates the fields that do not depend on the group's state.
    pub(in crate::coordinator::group) fn check(
        &self,
        settings: &GroupSettings,
    ) -> Result<(), GroupError> {
        let request = &self.request;
        let is_blank = |text: &StrBytes| text.trim().is_empty();
        let owns_nothing = (request.topic_partitions.as_ref()).is_some_and(Vec::is_empty);
        let problem = match request.member_epoch {
            // In version 0 the broker generates member ids.
            epoch if is_blank(&request.member_id) && (self.version > 0 || epoch != JOIN_EPOCH) => {
                "The member id is empty."
            }
            _ if is_blank(&request.group_id) => "The group id is empty.",
            _ if request.instance_id.as_ref().is_some_and(is_blank) => "The instance id is empty.",
            _ if request.rack_id.as_ref().is_some_and(is_blank) => "The rack id is empty.",
            JOIN_EPOCH if request.rebalance_timeout_ms < 0 => "A join needs a rebalance time-out.",
            JOIN_EPOCH if !owns_nothing => "A join needs an empty list of owned partitions.",
            JOIN_EPOCH if !self.subscribes() => "A join needs topic names or a regular expression.",
            STATIC_LEAVE_EPOCH if request.instance_id.is_none() => {
                "Only a static member can keep its place."
            }
            ..STATIC_LEAVE_EPOCH => "The member epoch is below -2.",
            _ => return self.check_assignor(settings),
        };
        Err(GroupError(ErrorCode::InvalidRequest, problem.into()))
    }

    fn check_assignor(&self, settings: &GroupSettings) -> Result<(), GroupError> {
        let offered = settings.consumer.assignors.iter().map(|it| it.name());
        match self.request.server_assignor.as_deref() {
            Some(name) if !offered.clone().any(|it| it == name) => {
                let offered = offered.collect::<Vec<_>>().join(", ");
                let message =
                    format!("There is no assignor {name:.100}. This broker has: {offered}.");
                Err(GroupError(ErrorCode::UnsupportedAssignor, message))
            }
            _ => Ok(()),
        }
    }

    pub(in crate::coordinator::group) fn regex(&self) -> Option<&StrBytes> {
        (self.request.subscribed_topic_regex.as_ref()).filter(|regex| !regex.is_empty())
    }

    fn subscribes(&self) -> bool {
        self.request.subscribed_topic_names.is_some()
            || self.request.subscribed_topic_regex.is_some()
    }

    fn owned(&self) -> Option<TopicIdPartitions> {
        let topics = self.request.topic_partitions.as_ref()?.iter();
        let partitions = topics.flat_map(|topic| {
            (topic.partitions.iter()).map(|&index| (TopicId(topic.topic_id), index))
        });
        Some(partitions.collect())
    }

    /// An omitted field keeps its value from `old`. On a join, the rack, the assignor and a partial
    /// subscription start from their defaults.
    fn profile(&self, old: &MemberProfile) -> MemberProfile {
        let request = &self.request;
        let blank = MemberProfile::default();
        let past = if self.joins() { &blank } else { old };
        let field = |new: &Option<StrBytes>, old: &Option<StrBytes>| {
            new.as_deref().map(own).or_else(|| old.clone())
        };
        let subscription = self.subscribes().then(|| Subscription {
            names: match &request.subscribed_topic_names {
                Some(names) => names.iter().map(|name| own(name)).collect(),
                None => past.subscription.names.clone(),
            },
            regex: match &request.subscribed_topic_regex {
                Some(regex) => own(regex),
                None => past.subscription.regex.clone(),
            },
        });
        MemberProfile {
            instance_id: field(&request.instance_id, &old.instance_id),
            rack_id: field(&request.rack_id, &past.rack_id),
            client_id: own(&self.client_id),
            client_host: own(&self.client_host),
            subscription: subscription.map_or_else(|| old.subscription.clone(), Arc::new),
            rebalance_timeout_ms: match request.rebalance_timeout_ms {
                ..0 => old.rebalance_timeout_ms,
                given => given,
            },
            assignor: field(&request.server_assignor, &past.assignor),
            classic: None,
        }
    }
}

impl ConsumerGroup {
    /// `heartbeat` has passed its `check`. `random_uuid` becomes the member id, if the sender needs one.
    pub fn heartbeat(
        &mut self,
        heartbeat: &ConsumerHeartbeat,
        random_uuid: Uuid,
        settings: &GroupSettings,
        now: Now<'_>,
    ) -> Result<ConsumerGroupHeartbeatResponse, GroupError> {
        let request = &heartbeat.request;
        self.check_connection(heartbeat)?;
        if request.member_epoch < JOIN_EPOCH {
            return self.leave(heartbeat, now);
        }
        let owned = heartbeat.owned();
        let (id, replaced) = match heartbeat.joins() {
            true => self.admit(heartbeat, random_uuid, settings)?,
            false => (self.current_member(heartbeat, owned.as_ref())?, None),
        };
        if let Some(regex) = heartbeat
            .regex()
            .filter(|it| !self.patterns.contains_key(*it))
        {
            self.patterns
                .insert(own(regex), RegexMatcher::new(compile(regex)?));
        }
        if let Some(old) = replaced {
            self.replace(&old, &id);
        }
        self.update_topic_access(&id, &heartbeat.authorizer, now);
        let before = self.live.current_assignment(&id);
        let old = self.live.profiles.get(&id).cloned().unwrap_or_default();
        let has_lost_topics = self.set_profile(&id, heartbeat.profile(&old), &None, now);
        self.renew_session(&id, settings, now);
        if let Some(session) = self.sessions.get_mut(&id) {
            (session.connection, session.rejected_connection) = (Some(heartbeat.connection), None);
        }
        self.update_targets(settings, now);
        // A client sends a full request after any error, when it may have missed a response.
        let is_full_request =
            request.rebalance_timeout_ms >= 0 && heartbeat.subscribes() && owned.is_some();
        let owned = owned.or_else(|| self.implicitly_owned(&id, now));
        self.reconcile(&id, request.member_epoch, owned.as_ref(), has_lost_topics);
        let current = self.live.current_assignment(&id);
        self.time_revocation(&id, &before, owned.as_ref(), now);

        let has_changed = request.member_epoch != before.epoch
            || (!Arc::ptr_eq(&before, &current)
                && !before.assigned.keys().eq(current.assigned.keys()));
        Ok(ConsumerGroupHeartbeatResponse::default()
            .with_member_id(Some(id))
            .with_member_epoch(current.epoch)
            .with_heartbeat_interval_ms(settings.consumer.heartbeat_interval_ms)
            .with_assignment(
                (is_full_request || has_changed).then(|| assignment(&current.assigned)),
            ))
    }

    /// A client reports its owned partitions only when they change. A client that never started on
    /// the partitions to revoke may therefore never acknowledge, so after a delay its silence
    /// counts as the acknowledgement.
    fn implicitly_owned(&self, id: &StrBytes, now: Now<'_>) -> Option<TopicIdPartitions> {
        let implicit_revocation_ms = self.sessions.get(id)?.implicit_revocation_ms?;
        (implicit_revocation_ms <= now.monotonic_ms).then(|| {
            self.live
                .current_assignment(id)
                .assigned
                .keys()
                .copied()
                .collect()
        })
    }

    /// Updates the revocation timers after a heartbeat that reported `owned`. `before` is the
    /// member's assignment before that heartbeat.
    fn time_revocation(
        &mut self,
        id: &StrBytes,
        before: &CurrentAssignment,
        owned: Option<&TopicIdPartitions>,
        now: Now<'_>,
    ) {
        let revoking = &self.live.current_assignment(id).revoking;
        if *revoking != before.revoking || revoking.is_empty() {
            self.stop_rebalance_timer(id);
        }
        if !revoking.is_empty() {
            self.start_rebalance_timer(id, now);
        }
        if let (Some(session), Some(owned)) = (self.sessions.get_mut(id), owned) {
            let has_none = revoking.keys().all(|it| !owned.contains(it));
            session.implicit_revocation_ms = (session.rebalance_deadline_ms.filter(|_| has_none))
                .map(|ends_ms| {
                    ends_ms
                        .midpoint(now.monotonic_ms)
                        .min(now.monotonic_ms + OWNERSHIP_REPORT_MS)
                });
        }
    }

    /// After a request timeout a client reconnects, and the abandoned heartbeat may still arrive
    /// after later ones. It could release a partition that was assigned to the member since. So the
    /// first heartbeat on an older connection is rejected, and a second proves that the connection
    /// is in use. A coordinator that has just loaded knows no connection, so it rejects a first
    /// heartbeat that has an old epoch.
    fn check_connection(&mut self, heartbeat: &ConsumerHeartbeat) -> Result<(), GroupError> {
        let (id, epoch) = (&heartbeat.request.member_id, heartbeat.request.member_epoch);
        let has_old_epoch = || epoch > JOIN_EPOCH && epoch < self.live.current_assignment(id).epoch;
        if let Some(session) = self.sessions.get_mut(id)
            && (session.connection).map_or_else(has_old_epoch, |last| heartbeat.connection < last)
            && session.rejected_connection.replace(heartbeat.connection)
                != Some(heartbeat.connection)
        {
            let message = "This heartbeat may be from an abandoned connection. Send it again.";
            return Err(GroupError(
                ErrorCode::CoordinatorLoadInProgress,
                message.into(),
            ));
        }
        Ok(())
    }

    /// The id of a joining member, and the id of the static member that it replaces, if any.
    fn admit(
        &self,
        heartbeat: &ConsumerHeartbeat,
        random_uuid: Uuid,
        settings: &GroupSettings,
    ) -> Result<(StrBytes, Option<StrBytes>), GroupError> {
        let id = match heartbeat.request.member_id.trim() {
            // Kafka's form of a member id is that of a topic id.
            "" => TopicId(random_uuid).to_string().into(),
            _ => own(&heartbeat.request.member_id),
        };
        let instance_id = heartbeat.request.instance_id.as_ref();
        if !self.has_room_for(&id, instance_id, settings) {
            let limit = settings.consumer.max_members;
            warn_throttled!("refused a group's new member: group.consumer.max.size is {limit}");
            let message =
                format!("The group has {limit} members, as group.consumer.max.size allows.");
            return Err(GroupError(ErrorCode::GroupMaxSizeReached, message));
        }
        let Some(holder) = instance_id.and_then(|instance| self.index.instances.get(instance))
        else {
            return Ok((id, None));
        };
        // A classic static member sends no request when it stops.
        let is_classic = (self.live.profiles.get(holder)).is_some_and(|it| it.classic.is_some());
        let has_gone =
            is_classic || self.live.current_assignment(holder).epoch == STATIC_LEAVE_EPOCH;
        if *holder == id {
            let replaced = has_gone.then(|| id.clone());
            Ok((id, replaced))
        } else if has_gone && !self.live.profiles.contains_key(&id) {
            Ok((id, Some(holder.clone())))
        } else {
            let message = format!(
                "Member {:.100} still has this instance id.",
                holder.as_str()
            );
            Err(GroupError(ErrorCode::UnreleasedInstanceId, message))
        }
    }

    fn sender(&self, heartbeat: &ConsumerHeartbeat) -> Result<StrBytes, GroupError> {
        match self.member(
            &heartbeat.request.member_id,
            heartbeat.request.instance_id.as_ref(),
        ) {
            Ok((id, _)) => Ok(id),
            Err(error @ ErrorCode::FencedInstanceId) => Err(GroupError(
                error,
                "Another member has this instance id.".into(),
            )),
            Err(error) => Err(GroupError(error, "The group has no such member.".into())),
        }
    }

    fn current_member(
        &self,
        heartbeat: &ConsumerHeartbeat,
        owned: Option<&TopicIdPartitions>,
    ) -> Result<StrBytes, GroupError> {
        let id = self.sender(heartbeat)?;
        let (epoch, current) = (
            heartbeat.request.member_epoch,
            self.live.current_assignment(&id),
        );
        let missed_response = epoch == current.previous_epoch
            && epoch < current.epoch
            && owned.is_some_and(|owned| owned.iter().all(|it| current.since(it).is_some()));
        if epoch == current.epoch || missed_response {
            return Ok(id);
        }
        let message = format!(
            "The member is in epoch {}, not {epoch}. It must give up its partitions and join again.",
            current.epoch
        );
        Err(GroupError(ErrorCode::FencedMemberEpoch, message))
    }

    fn leave(
        &mut self,
        heartbeat: &ConsumerHeartbeat,
        now: Now<'_>,
    ) -> Result<ConsumerGroupHeartbeatResponse, GroupError> {
        let id = self.sender(heartbeat)?;
        if heartbeat.request.member_epoch == LEAVE_EPOCH {
            let profile = self.live.profiles.get(&id).cloned().unwrap_or_default();
            self.remove(&id);
            self.after_departures(vec![Reason::left(profile.name(&id))], now);
        } else {
            let away = CurrentAssignment {
                epoch: STATIC_LEAVE_EPOCH,
                assigned: self.live.current_assignment(&id).assigned.clone(),
                ..CurrentAssignment::default()
            };
            self.change(ConsumerGroupRecord::CurrentAssignment(
                id.clone(),
                Some(Arc::new(away)),
            ));
            self.stop_rebalance_timer(&id);
        }
        Ok(ConsumerGroupHeartbeatResponse::default()
            .with_member_id(Some(id))
            .with_member_epoch(heartbeat.request.member_epoch))
    }
}

fn assignment(assigned: &PartitionEpochs) -> Assignment {
    let topics = by_topic(assigned.keys()).into_iter().map(|(id, indexes)| {
        TopicPartitions::default()
            .with_topic_id(id.0)
            .with_partitions(indexes)
    });
    Assignment::default().with_topic_partitions(topics.collect())
}

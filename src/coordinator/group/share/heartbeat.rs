//! ShareGroupHeartbeat, with which a member joins, reports its subscription, gets its assignment,
//! and leaves.

use std::sync::Arc;

use kafka_protocol::messages::share_group_heartbeat_response::{Assignment, TopicPartitions};
use kafka_protocol::messages::{ShareGroupHeartbeatRequest, ShareGroupHeartbeatResponse};
use kafka_protocol::protocol::StrBytes;

use super::{ShareGroup, StateChange};
use crate::coordinator::group::GroupError;
use crate::coordinator::group::activity::Reason;
use crate::coordinator::group::record::consumer::{
    ConsumerGroupRecord, CurrentAssignment, MemberProfile, PartitionEpochs, Subscription,
};
use crate::coordinator::group::settings::ShareSettings;
use crate::coordinator::{Now, by_topic, own};
use crate::log_throttle::warn_throttled;
use crate::protocol::ErrorCode;

const JOIN_EPOCH: i32 = 0;
const LEAVE_EPOCH: i32 = -1;
/// The length of a UUID in its usual form.
const MAX_MEMBER_ID_CHARS: usize = 36;
/// The shortest heartbeat interval, for a member whose first partitions are on their way.
const WAITING_INTERVAL_MS: i64 = 100;

/// A ShareGroupHeartbeat request, with the client's identity.
#[derive(Clone)]
pub struct ShareHeartbeat {
    pub request: ShareGroupHeartbeatRequest,
    pub client_id: StrBytes,
    pub client_host: StrBytes,
}

pub struct ShareHeartbeatReply {
    pub response: ShareGroupHeartbeatResponse,
    /// Subscribed partitions whose state the handler must initialize.
    pub initialize: Option<StateChange>,
}

impl ShareHeartbeat {
    pub(in crate::coordinator::group) fn joins(&self) -> bool {
        self.request.member_epoch == JOIN_EPOCH
    }

    /// Validates the fields that do not depend on the group's state.
    pub(in crate::coordinator::group) fn check(&self) -> Result<(), GroupError> {
        let request = &self.request;
        let is_blank = |text: &StrBytes| text.trim().is_empty();
        let names_nothing = (request.subscribed_topic_names.as_ref()).is_none_or(Vec::is_empty);
        let problem = match request.member_epoch {
            _ if is_blank(&request.member_id) => "The member id is empty.",
            _ if request.member_id.chars().count() > MAX_MEMBER_ID_CHARS => {
                "The member id has more than 36 characters."
            }
            _ if is_blank(&request.group_id) => "The group id is empty.",
            _ if request.rack_id.as_ref().is_some_and(is_blank) => "The rack id is empty.",
            JOIN_EPOCH if names_nothing => "A join needs topic names.",
            epoch if epoch < LEAVE_EPOCH => "The member epoch is below -1.",
            _ => return Ok(()),
        };
        Err(GroupError(ErrorCode::InvalidRequest, problem.into()))
    }

    /// An omitted field keeps its value from `old`.
    fn profile(&self, old: &MemberProfile) -> MemberProfile {
        let names = self.request.subscribed_topic_names.as_ref();
        let subscription = names.map(|names| Subscription {
            names: names.iter().map(|name| own(name)).collect(),
            regex: StrBytes::default(),
        });
        MemberProfile {
            rack_id: (self.request.rack_id.as_deref().map(own)).or_else(|| old.rack_id.clone()),
            client_id: own(&self.client_id),
            client_host: own(&self.client_host),
            subscription: subscription.map_or_else(|| old.subscription.clone(), Arc::new),
            ..MemberProfile::default()
        }
    }
}

impl ShareGroup {
    /// `heartbeat` has passed its `check`.
    pub fn heartbeat(
        &mut self,
        heartbeat: &ShareHeartbeat,
        settings: &ShareSettings,
        now: Now<'_>,
    ) -> Result<ShareHeartbeatReply, GroupError> {
        let (request, id) = (&heartbeat.request, self.sender(heartbeat, settings)?);
        let response = ShareGroupHeartbeatResponse::default().with_member_id(Some(id.clone()));
        if request.member_epoch == LEAVE_EPOCH {
            let reason = Reason::left(self.profile(&id).name(&id));
            self.remove(&[id], reason, now);
            return Ok(ShareHeartbeatReply {
                response: response.with_member_epoch(LEAVE_EPOCH),
                initialize: None,
            });
        }
        let ends_ms = now.monotonic_ms + settings.session_timeout_ms;
        self.sessions.insert(id.clone(), ends_ms);
        self.due_ms = Some(self.due_ms.map_or(ends_ms, |ms| ms.min(ends_ms)));

        let before = self.live.members.current_assignment(&id);
        let (subscription, has_resubscribed) = self.update_profile(&id, heartbeat, now);
        self.update_targets(settings, now);
        if has_resubscribed || before.epoch != self.target_epoch() {
            self.reconcile(&id, &subscription, now);
        }
        let current = self.live.members.current_assignment(&id);
        // A client repeats its subscription after any error, when it may have missed a response.
        let needs_assignment = request.subscribed_topic_names.is_some()
            || request.member_epoch != before.epoch
            || (!Arc::ptr_eq(&before, &current) && before.assigned != current.assigned);
        let initialize = self.initialize_subscribed(now);
        let response = response
            .with_member_epoch(current.epoch)
            .with_heartbeat_interval_ms(self.heartbeat_interval_ms(&current, settings, now))
            .with_assignment(needs_assignment.then(|| assignment(&current.assigned)));
        Ok(ShareHeartbeatReply {
            response,
            initialize,
        })
    }

    /// The id of a member that may send `heartbeat`. It pins no receive buffer.
    fn sender(
        &self,
        heartbeat: &ShareHeartbeat,
        settings: &ShareSettings,
    ) -> Result<StrBytes, GroupError> {
        let (request, members) = (&heartbeat.request, &self.live.members);
        let Some((id, _)) = members.profiles.get_key_value(&request.member_id) else {
            let limit = settings.max_members;
            if !heartbeat.joins() {
                let message = "The group has no such member.";
                return Err(GroupError(ErrorCode::UnknownMemberId, message.into()));
            }
            if members.profiles.len() >= limit {
                warn_throttled!("refused a group's new member: group.share.max.size is {limit}");
                let message =
                    format!("The group has {limit} members, as group.share.max.size allows.");
                return Err(GroupError(ErrorCode::GroupMaxSizeReached, message));
            }
            return Ok(own(&request.member_id));
        };
        let (epoch, current) = (request.member_epoch, members.current_assignment(id));
        if epoch <= JOIN_EPOCH || epoch == current.epoch || epoch == current.previous_epoch {
            return Ok(id.clone());
        }
        let message = format!(
            "The member is in epoch {}, not {epoch}. It must join again.",
            current.epoch
        );
        Err(GroupError(ErrorCode::FencedMemberEpoch, message))
    }

    /// Adds or updates a member. Returns its subscription, and whether that has changed.
    fn update_profile(
        &mut self,
        id: &StrBytes,
        heartbeat: &ShareHeartbeat,
        now: Now<'_>,
    ) -> (Arc<Subscription>, bool) {
        let (is_new, old) = (
            !self.live.members.profiles.contains_key(id),
            self.profile(id),
        );
        let new = Arc::new(heartbeat.profile(&old));
        let subscription = new.subscription.clone();
        if new != old {
            let profile = Some(new.clone());
            self.change(ConsumerGroupRecord::MemberProfile(id.clone(), profile));
        }
        let has_changed = subscription != old.subscription;
        if has_changed {
            let reason = if is_new {
                Reason::joined
            } else {
                Reason::resubscribed
            };
            self.bump_epoch(reason(new.name(id)), now);
        }
        (subscription, has_changed)
    }

    /// Gives the member its target, less the topics that it has unsubscribed from since the
    /// assignor ran.
    fn reconcile(&mut self, id: &StrBytes, subscription: &Subscription, now: Now<'_>) {
        let (members, epoch) = (&self.live.members, self.target_epoch());
        let (old, target) = (members.current_assignment(id), members.target_of(id));
        let wanted = target.iter().filter(|(topic, _)| {
            (now.topics.name_of(*topic))
                .is_some_and(|name| subscription.names.contains(name.as_bytes()))
        });
        let new = CurrentAssignment {
            epoch,
            previous_epoch: match old.epoch == epoch {
                true => old.previous_epoch,
                false => old.epoch,
            },
            assigned: wanted.map(|&partition| (partition, 0)).collect(),
            ..CurrentAssignment::default()
        };
        if new != *old {
            let current = Some(Arc::new(new));
            self.change(ConsumerGroupRecord::CurrentAssignment(id.clone(), current));
        }
    }

    /// A member without partitions is asked back for when the assignor or the initialization may
    /// have some for it, so that it does not idle for a whole interval.
    fn heartbeat_interval_ms(
        &self,
        current: &CurrentAssignment,
        settings: &ShareSettings,
        now: Now<'_>,
    ) -> i32 {
        let ready_ms = match current.assigned.is_empty() {
            true if self.target_epoch() < self.epoch() => self.next_assignment_ms,
            true if self.lacks_state => self.next_initialization_ms,
            _ => return settings.heartbeat_interval_ms,
        };
        let wait_ms = (ready_ms - now.monotonic_ms).max(WAITING_INTERVAL_MS);
        wait_ms.min(settings.heartbeat_interval_ms.into()) as i32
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

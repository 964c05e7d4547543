//! ConsumerGroupHeartbeat, by which a member joins, says what it wants and has, and leaves.

use std::sync::Arc;

use kafka_protocol::messages::consumer_group_heartbeat_response::{Assignment, TopicPartitions};
use kafka_protocol::messages::{ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::Consumers;
use super::matcher::Matcher;
use crate::coordinator::group::GroupSettings;
use crate::coordinator::group::record::consumer::{
    Change, Held, Holding, Partitions, Profile, Subscription,
};
use crate::coordinator::{Now, by_topic, own};
use crate::log_throttle::warn_throttled;
use crate::protocol::pattern::Pattern;
use crate::protocol::{ErrorCode, TopicId};
use crate::security::acl::Authorizer;

const JOIN: i32 = 0;
const LEAVE: i32 = -1;
/// A static member leaves, and its place is kept. It is also that member's epoch meanwhile.
const AWAY: i32 = -2;
/// How long a client may take to start on a partition and say so.
const TAKING_MS: i64 = 10_000;

/// A ConsumerGroupHeartbeat, with what its connection adds.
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

/// An error, with words for whoever reads the client's log.
#[derive(Debug)]
pub(in crate::coordinator::group) struct Refusal(pub ErrorCode, pub String);

impl Refusal {
    pub fn response(self) -> ConsumerGroupHeartbeatResponse {
        ConsumerGroupHeartbeatResponse::default()
            .with_error_code(self.0.code())
            .with_error_message(Some(self.1.into()))
    }
}

pub(in crate::coordinator::group) fn compile(regex: &StrBytes) -> Result<Pattern, Refusal> {
    Pattern::new(regex).map_err(|words| Refusal(ErrorCode::InvalidRegularExpression, words))
}

impl ConsumerHeartbeat {
    pub(in crate::coordinator::group) fn joins(&self) -> bool {
        self.request.member_epoch == JOIN
    }

    /// All that can be told without the group.
    pub(in crate::coordinator::group) fn check(
        &self,
        settings: &GroupSettings,
    ) -> Result<(), Refusal> {
        let request = &self.request;
        let is_blank = |text: &StrBytes| text.trim().is_empty();
        let owns_nothing = (request.topic_partitions.as_ref()).is_some_and(Vec::is_empty);
        let problem = match request.member_epoch {
            // Version 0 leaves the making of ids to the broker.
            epoch if is_blank(&request.member_id) && (self.version > 0 || epoch != JOIN) => {
                "The member id is empty."
            }
            _ if is_blank(&request.group_id) => "The group id is empty.",
            _ if request.instance_id.as_ref().is_some_and(is_blank) => "The instance id is empty.",
            _ if request.rack_id.as_ref().is_some_and(is_blank) => "The rack id is empty.",
            JOIN if request.rebalance_timeout_ms < 0 => "A join needs a rebalance time-out.",
            JOIN if !owns_nothing => "A join needs an empty list of owned partitions.",
            JOIN if !self.subscribes() => "A join needs topic names or a regular expression.",
            AWAY if request.instance_id.is_none() => "Only a static member can keep its place.",
            ..AWAY => "The member epoch is below -2.",
            _ => return self.check_assignor(settings),
        };
        Err(Refusal(ErrorCode::InvalidRequest, problem.into()))
    }

    fn check_assignor(&self, settings: &GroupSettings) -> Result<(), Refusal> {
        let offered = settings.consumer.assignors.iter().map(|it| it.name());
        match self.request.server_assignor.as_deref() {
            Some(name) if !offered.clone().any(|it| it == name) => {
                let offered = offered.collect::<Vec<_>>().join(", ");
                let words =
                    format!("There is no assignor {name:.100}. This broker has: {offered}.");
                Err(Refusal(ErrorCode::UnsupportedAssignor, words))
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

    fn owned(&self) -> Option<Partitions> {
        let topics = self.request.topic_partitions.as_ref()?.iter();
        let partitions = topics.flat_map(|topic| {
            (topic.partitions.iter()).map(|&index| (TopicId(topic.topic_id), index))
        });
        Some(partitions.collect())
    }

    /// A field that is left out is as it was. A join has no past.
    fn profile(&self, old: &Profile) -> Profile {
        let request = &self.request;
        let blank = Profile::default();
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
        Profile {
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

impl Consumers {
    /// `beat` has passed its `check`. `unique` becomes the member id, if the sender needs one.
    pub fn heartbeat(
        &mut self,
        beat: &ConsumerHeartbeat,
        unique: Uuid,
        settings: &GroupSettings,
        now: Now<'_>,
    ) -> Result<ConsumerGroupHeartbeatResponse, Refusal> {
        let request = &beat.request;
        self.check_connection(beat)?;
        if request.member_epoch < JOIN {
            return self.leave(beat, now);
        }
        let owned = beat.owned();
        let (id, replaced) = match beat.joins() {
            true => self.admit(beat, unique, settings)?,
            false => (self.current_member(beat, owned.as_ref())?, None),
        };
        if let Some(regex) = beat.regex().filter(|it| !self.patterns.contains_key(*it)) {
            self.patterns
                .insert(own(regex), Matcher::new(compile(regex)?));
        }
        if let Some(old) = replaced {
            self.replace(&old, &id);
        }
        self.learn_sight(&id, &beat.authorizer, now);
        let before = self.live.holding(&id);
        let old = self.live.profiles.get(&id).cloned().unwrap_or_default();
        let has_lost_topics = self.set_profile(&id, beat.profile(&old), now);
        self.hear(&id, settings, now);
        if let Some(contact) = self.contacts.get_mut(&id) {
            (contact.connection, contact.doubted) = (beat.connection, None);
        }
        self.update_targets(settings, now);
        // A client says everything again after any error, when it may have missed an answer.
        let says_all = request.rebalance_timeout_ms >= 0 && beat.subscribes() && owned.is_some();
        let owned = owned.or_else(|| self.owned_by_silence(&id, now));
        self.reconcile(&id, request.member_epoch, owned.as_ref(), has_lost_topics);
        let holding = self.live.holding(&id);
        self.time_revocation(&id, &before, owned.as_ref(), now);

        let is_news = request.member_epoch != before.epoch
            || (!Arc::ptr_eq(&before, &holding)
                && !before.assigned.keys().eq(holding.assigned.keys()));
        Ok(ConsumerGroupHeartbeatResponse::default()
            .with_member_id(Some(id))
            .with_member_epoch(holding.epoch)
            .with_heartbeat_interval_ms(settings.consumer.heartbeat_interval_ms)
            .with_assignment((says_all || is_news).then(|| assignment(&holding.assigned))))
    }

    /// A client reports what it owns only when that changes. So one that never took the partitions that
    /// it is told to give up may never answer.
    fn owned_by_silence(&self, id: &StrBytes, now: Now<'_>) -> Option<Partitions> {
        let lets_go_ms = self.contacts.get(id)?.lets_go_ms?;
        (lets_go_ms <= now.monotonic_ms)
            .then(|| self.live.holding(id).assigned.keys().copied().collect())
    }

    /// Follows a heartbeat that reported `owned`, and found the member holding `before`.
    fn time_revocation(
        &mut self,
        id: &StrBytes,
        before: &Holding,
        owned: Option<&Partitions>,
        now: Now<'_>,
    ) {
        let revoking = &self.live.holding(id).revoking;
        if *revoking != before.revoking || revoking.is_empty() {
            self.note_action(id);
        }
        if !revoking.is_empty() {
            self.expect_action(id, now);
        }
        if let (Some(contact), Some(owned)) = (self.contacts.get_mut(id), owned) {
            let has_none = revoking.keys().all(|it| !owned.contains(it));
            contact.lets_go_ms = (contact.must_act_ms.filter(|_| has_none)).map(|ends_ms| {
                ends_ms
                    .midpoint(now.monotonic_ms)
                    .min(now.monotonic_ms + TAKING_MS)
            });
        }
    }

    /// A client that gives up on a request opens a new connection, and the request may still arrive
    /// after later ones. It could then free a partition that the member has been given since. So an
    /// older connection has to prove by a second heartbeat that it is still in use.
    fn check_connection(&mut self, beat: &ConsumerHeartbeat) -> Result<(), Refusal> {
        if let Some(contact) = self.contacts.get_mut(&beat.request.member_id)
            && beat.connection < contact.connection
            && contact.doubted.replace(beat.connection) != Some(beat.connection)
        {
            let words =
                "The member has been heard on a newer connection. Send the heartbeat again.";
            return Err(Refusal(ErrorCode::CoordinatorLoadInProgress, words.into()));
        }
        Ok(())
    }

    /// The id of one who joins, and the static member whose place it takes.
    fn admit(
        &self,
        beat: &ConsumerHeartbeat,
        unique: Uuid,
        settings: &GroupSettings,
    ) -> Result<(StrBytes, Option<StrBytes>), Refusal> {
        let id = match beat.request.member_id.trim() {
            // Kafka's form of a member id is that of a topic id.
            "" => TopicId(unique).to_string().into(),
            _ => own(&beat.request.member_id),
        };
        let instance_id = beat.request.instance_id.as_ref();
        if !self.has_room_for(&id, instance_id, settings) {
            let most = settings.consumer.max_members;
            warn_throttled!("refused a group's new member: group.consumer.max.size is {most}");
            let words = format!("The group has {most} members, as group.consumer.max.size allows.");
            return Err(Refusal(ErrorCode::GroupMaxSizeReached, words));
        }
        let Some(holder) = instance_id.and_then(|instance| self.index.instances.get(instance))
        else {
            return Ok((id, None));
        };
        // A classic member does not say when it goes.
        let is_classic = (self.live.profiles.get(holder)).is_some_and(|it| it.classic.is_some());
        let has_gone = is_classic || self.live.holding(holder).epoch == AWAY;
        if *holder == id {
            let replaced = has_gone.then(|| id.clone());
            Ok((id, replaced))
        } else if has_gone && !self.live.profiles.contains_key(&id) {
            Ok((id, Some(holder.clone())))
        } else {
            let words = format!(
                "Member {:.100} still has this instance id.",
                holder.as_str()
            );
            Err(Refusal(ErrorCode::UnreleasedInstanceId, words))
        }
    }

    fn sender(&self, beat: &ConsumerHeartbeat) -> Result<StrBytes, Refusal> {
        match self.member(&beat.request.member_id, beat.request.instance_id.as_ref()) {
            Ok((id, _)) => Ok(id),
            Err(error @ ErrorCode::FencedInstanceId) => Err(Refusal(
                error,
                "Another member has this instance id.".into(),
            )),
            Err(error) => Err(Refusal(error, "The group has no such member.".into())),
        }
    }

    fn current_member(
        &self,
        beat: &ConsumerHeartbeat,
        owned: Option<&Partitions>,
    ) -> Result<StrBytes, Refusal> {
        let id = self.sender(beat)?;
        let (epoch, holding) = (beat.request.member_epoch, self.live.holding(&id));
        let missed_an_answer = epoch == holding.previous_epoch
            && epoch < holding.epoch
            && owned.is_some_and(|owned| owned.iter().all(|it| holding.since(it).is_some()));
        if epoch == holding.epoch || missed_an_answer {
            return Ok(id);
        }
        let words = format!(
            "The member is in epoch {}, not {epoch}. It must give up its partitions and join again.",
            holding.epoch
        );
        Err(Refusal(ErrorCode::FencedMemberEpoch, words))
    }

    fn leave(
        &mut self,
        beat: &ConsumerHeartbeat,
        now: Now<'_>,
    ) -> Result<ConsumerGroupHeartbeatResponse, Refusal> {
        let id = self.sender(beat)?;
        if beat.request.member_epoch == LEAVE {
            self.remove(&id);
            self.after_departures(now);
        } else {
            let away = Holding {
                epoch: AWAY,
                assigned: self.live.holding(&id).assigned.clone(),
                ..Holding::default()
            };
            self.change(Change::Holding(id.clone(), Some(Arc::new(away))));
            self.note_action(&id);
        }
        Ok(ConsumerGroupHeartbeatResponse::default()
            .with_member_id(Some(id))
            .with_member_epoch(beat.request.member_epoch))
    }
}

fn assignment(assigned: &Held) -> Assignment {
    let topics = by_topic(assigned.keys()).into_iter().map(|(id, indexes)| {
        TopicPartitions::default()
            .with_topic_id(id.0)
            .with_partitions(indexes)
    });
    Assignment::default().with_topic_partitions(topics.collect())
}

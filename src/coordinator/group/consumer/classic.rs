//! Members that use the classic protocol inside a consumer group.
//!
//! Such a member's generation is its member epoch, and it is never the leader. Heartbeat returns
//! REBALANCE_IN_PROGRESS whenever the member has a reconciliation step to take, JoinGroup takes the
//! step, and SyncGroup returns the result.

use std::iter;
use std::sync::Arc;

use bytes::Bytes;
use kafka_protocol::messages::consumer_protocol_assignment::TopicPartition;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::{
    ConsumerProtocolAssignment, ConsumerProtocolSubscription, HeartbeatRequest, JoinGroupResponse,
    SyncGroupRequest, SyncGroupResponse, TopicName,
};
use kafka_protocol::protocol::StrBytes;
use uuid::Uuid;

use super::ConsumerGroup;
use crate::coordinator::group::GroupSettings;
use crate::coordinator::group::activity::Reason;
use crate::coordinator::group::classic::{self, CONSUMER, ClassicJoin, select_protocol};
use crate::coordinator::group::offsets::has_partition;
use crate::coordinator::group::record::MemberProtocol;
use crate::coordinator::group::record::consumer::{
    ClassicProfile, MemberProfile, ReconciliationState, Subscription, TopicIdPartitions,
};
use crate::coordinator::{Now, TopicLookup, by_topic, own};
use crate::protocol::ErrorCode;
use crate::protocol::frame::{decode_consumer_payload, encode_consumer_payload};

impl ConsumerGroup {
    /// `random_uuid` goes into the member id, if the sender needs one.
    pub fn classic_join(
        &mut self,
        join: &ClassicJoin,
        random_uuid: Uuid,
        settings: &GroupSettings,
        now: Now<'_>,
    ) -> Result<JoinGroupResponse, ErrorCode> {
        let request = &join.request;
        let instance_id = request.group_instance_id.as_ref();
        let lacks_member_id = request.member_id.is_empty();
        let id = match lacks_member_id {
            true => join.new_member_id(random_uuid),
            false => own(&request.member_id),
        };
        if !self.has_room_for(&id, instance_id, settings) {
            return Err(ErrorCode::GroupMaxSizeReached);
        }
        let migration = settings.consumer.migration;
        let is_allowed =
            migration.upgrade || migration.downgrade || self.live.profiles.contains_key(&id);
        let offer = join.profile();
        let offers = iter::once(&offer.protocols[..]).chain(self.classic_offers());
        let fits = select_protocol(offers, None).is_some()
            && is_allowed
            && request.protocol_type == CONSUMER;
        let protocol = offer.protocols.first().map(|it| it.name.clone());
        let (profile, owned) = (to_member_profile(&offer, now.topics).filter(|_| fits))
            .ok_or(ErrorCode::InconsistentGroupProtocol)?;
        match instance_id.map(|instance| self.index.instances.get(instance).cloned()) {
            None if lacks_member_id && join.version >= 4 => {
                return Ok(classic::member_id_required(id));
            }
            Some(Some(holder)) if lacks_member_id => self.replace(&holder, &id),
            Some(_) if !lacks_member_id => drop(self.member(&id, instance_id)?),
            _ => {}
        }
        self.set_profile(&id, profile, &request.reason, now);
        self.renew_session(&id, settings, now);
        self.update_targets(settings, now);
        self.reconcile(&id, 0, Some(&owned), true);
        self.stop_rebalance_timer(&id);
        self.start_rebalance_timer(&id, now);
        Ok(JoinGroupResponse::default()
            .with_generation_id(self.live.current_assignment(&id).epoch)
            .with_protocol_type(Some(CONSUMER))
            .with_protocol_name(protocol)
            .with_member_id(id))
    }

    pub fn classic_sync(
        &mut self,
        request: &SyncGroupRequest,
        settings: &GroupSettings,
        now: Now<'_>,
    ) -> Result<SyncGroupResponse, ErrorCode> {
        let instance_id = request.group_instance_id.as_ref();
        let (id, profile) =
            self.classic_member(&request.member_id, instance_id, request.generation_id)?;
        // JoinGroup returned the member's first protocol, unless the member joined before the
        // upgrade.
        let mut offered = profile.classic.iter().flat_map(|it| &it.protocols);
        let named = request.protocol_name.as_ref();
        let protocol = offered.find(|it| named.is_none_or(|name| *name == it.name));
        let protocol = protocol.ok_or(ErrorCode::InconsistentGroupProtocol)?;
        let response = SyncGroupResponse::default()
            .with_protocol_type(Some(CONSUMER))
            .with_protocol_name(Some(protocol.name.clone()));
        if !classic::protocol_matches(request, &response) {
            return Err(ErrorCode::InconsistentGroupProtocol);
        }
        self.renew_session(&id, settings, now);
        let current = self.live.current_assignment(&id);
        // A member that must revoke partitions first needs this response, to learn which.
        if current.epoch < self.live.target.epoch
            && current.state != ReconciliationState::UnrevokedPartitions
        {
            self.start_rebalance_timer(&id, now);
            return Err(ErrorCode::RebalanceInProgress);
        }
        self.stop_rebalance_timer(&id);
        Ok(response.with_assignment(self.classic_assignment(&id, protocol, now.topics)))
    }

    /// If `may_change` is false, the target assignment is left as it is.
    pub fn classic_heartbeat(
        &mut self,
        request: &HeartbeatRequest,
        may_change: bool,
        settings: &GroupSettings,
        now: Now<'_>,
    ) -> Result<(), ErrorCode> {
        let instance_id = request.group_instance_id.as_ref();
        let (id, _) =
            self.classic_member(&request.member_id, instance_id, request.generation_id)?;
        self.renew_session(&id, settings, now);
        if may_change {
            self.update_targets(settings, now);
        }
        let current = self.live.current_assignment(&id);
        let has_step = match current.state {
            _ if current.epoch < self.live.target.epoch => true,
            ReconciliationState::Stable => false,
            ReconciliationState::UnrevokedPartitions => true,
            // An eager member revokes everything at each join, so it rejoins only once all of its
            // missing partitions are free.
            ReconciliationState::UnreleasedPartitions => (self.live.target_of(&id).iter())
                .all(|it| current.assigned.contains_key(it) || !self.index.is_owned(it)),
        };
        if has_step {
            self.start_rebalance_timer(&id, now);
            return Err(ErrorCode::RebalanceInProgress);
        }
        Ok(())
    }

    /// An administrator removes members of either protocol this way.
    pub fn classic_leave(
        &mut self,
        leaving: &[MemberIdentity],
        now: Now<'_>,
    ) -> Vec<Result<(), ErrorCode>> {
        let mut departures = Vec::new();
        let outcomes = leaving.iter().map(|who| {
            let instance_id = who.group_instance_id.as_ref();
            let id = match instance_id.and_then(|instance| self.index.instances.get(instance)) {
                Some(id) if who.member_id.is_empty() => id,
                _ => &who.member_id,
            };
            let (id, profile) = self.member(id, instance_id)?;
            departures.push(Reason::left(profile.name(&id)).with_clients_reason(&who.reason));
            self.remove(&id);
            Ok(())
        });
        let outcomes: Vec<_> = outcomes.collect();
        self.after_departures(departures, now);
        outcomes
    }

    pub(super) fn classic_offers(&self) -> impl Iterator<Item = &[MemberProtocol]> + Clone {
        let profiles = self.live.profiles.values();
        profiles.filter_map(|it| Some(&it.classic.as_ref()?.protocols[..]))
    }

    /// Encodes the member's assignment in the version of its subscription.
    pub(super) fn classic_assignment(
        &self,
        id: &StrBytes,
        protocol: &MemberProtocol,
        topics: &dyn TopicLookup,
    ) -> Bytes {
        let assigned = by_topic(self.live.current_assignment(id).assigned.keys());
        let assigned = assigned.into_iter().filter_map(|(id, indexes)| {
            let topic = TopicPartition::default().with_topic(TopicName(own(topics.name_of(id)?)));
            Some(topic.with_partitions(indexes))
        });
        let assignment = ConsumerProtocolAssignment::default()
            .with_assigned_partitions(assigned.collect())
            .with_user_data(None);
        let version = subscription_of(protocol).map_or(0, |(version, _)| version);
        encode_consumer_payload(version, &assignment).unwrap_or_default()
    }

    fn classic_member(
        &self,
        id: &StrBytes,
        instance_id: Option<&StrBytes>,
        generation: i32,
    ) -> Result<(StrBytes, Arc<MemberProfile>), ErrorCode> {
        let (id, profile) = self.member(id, instance_id)?;
        profile.classic.as_ref().ok_or(ErrorCode::UnknownMemberId)?;
        match self.live.current_assignment(&id).epoch == generation {
            true => Ok((id, profile)),
            false => Err(ErrorCode::IllegalGeneration),
        }
    }
}

fn subscription_of(protocol: &MemberProtocol) -> Option<(i16, ConsumerProtocolSubscription)> {
    decode_consumer_payload(protocol.metadata.clone()).ok()
}

/// Converts a classic member's JoinGroup fields to a consumer-group profile and its owned
/// partitions. `None` if its metadata is not a consumer subscription.
pub(super) fn to_member_profile(
    offer: &classic::JoinProfile,
    topics: &dyn TopicLookup,
) -> Option<(MemberProfile, TopicIdPartitions)> {
    let (_, subscription) = subscription_of(offer.protocols.first()?)?;
    let profile = MemberProfile {
        instance_id: offer.instance_id.clone(),
        rack_id: subscription.rack_id.filter(|rack| !rack.is_empty()),
        client_id: offer.client_id.clone(),
        client_host: offer.client_host.clone(),
        subscription: Arc::new(Subscription {
            names: subscription.topics.into_iter().collect(),
            regex: StrBytes::default(),
        }),
        rebalance_timeout_ms: offer.rebalance_timeout_ms,
        assignor: None,
        classic: Some(ClassicProfile {
            session_timeout_ms: offer.session_timeout_ms,
            protocols: offer.protocols.clone(),
        }),
    };
    let owned = subscription.owned_partitions.iter();
    let owned = by_id(owned.map(|it| (&it.topic, &it.partitions)), topics);
    Some((profile, owned))
}

/// Leaves out the partitions that do not exist.
pub(super) fn by_id<'a>(
    named: impl Iterator<Item = (&'a TopicName, &'a Vec<i32>)>,
    topics: &dyn TopicLookup,
) -> TopicIdPartitions {
    let mut partitions = TopicIdPartitions::new();
    for (name, indexes) in named {
        if let found @ Some((id, _)) = topics.find(name) {
            let indexes = indexes.iter().filter(|&&it| has_partition(found, it));
            partitions.extend(indexes.map(|&index| (id, index)));
        }
    }
    partitions
}

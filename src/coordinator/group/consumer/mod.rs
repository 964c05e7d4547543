//! The membership of a group under the consumer protocol (KIP-848).
//!
//! A change of members, subscriptions or topics bumps the group epoch, and an assignor then
//! computes each member's target assignment. A member reconciles towards its target at its
//! heartbeats: it first revokes the partitions that it loses, and gets a new partition once no
//! other member owns it.
//!
//! Members do not wait for each other, so their writes are pipelined. Every change is a record,
//! applied to the `live` tables at once and to the `stored` tables when the log acknowledges it. A
//! response waits until all earlier changes are stored. If a write fails, the group rolls back to
//! the stored tables.

pub(super) mod assignor;
mod classic;
mod heartbeat;
mod index;
mod matcher;
mod metadata_hash;
mod migration;
mod reconcile;
mod target;
mod view;

use std::collections::BTreeMap;
use std::mem::take;
use std::sync::Arc;

use kafka_protocol::protocol::StrBytes;

use self::index::MemberIndex;
use self::matcher::{RegexMatcher, TopicAccess};
use super::GroupSettings;
use super::activity::{Activity, Reason, Timeout};
use super::pipeline::WritePipeline;
use super::record::GroupRecord;
use super::record::consumer::{
    ConsumerGroupRecord, MemberProfile, ReconciliationState, TargetEpoch,
};
use super::tables::{GroupTables, member_tombstones};
use crate::coordinator::Now;
use crate::protocol::ErrorCode;

pub use heartbeat::ConsumerHeartbeat;
pub(super) use heartbeat::compile;
pub(super) use migration::upgrade;

/// The backoff after a failed downgrade.
const DOWNGRADE_BACKOFF_MS: i64 = 1000;

/// A member's state that is not stored in the log. Times are on the monotonic clock.
#[derive(Default)]
struct MemberSession {
    session_ends_ms: i64,
    /// The member is removed at this time unless it has revoked its partitions or, if classic, has
    /// joined or synced.
    rebalance_deadline_ms: Option<i64>,
    /// From this time, partitions that the member never reported as owned count as revoked.
    implicit_revocation_ms: Option<i64>,
    /// The connection of its last heartbeat, if it has sent one since the group was loaded.
    connection: Option<u64>,
    /// An older connection on which one heartbeat has been refused.
    rejected_connection: Option<u64>,
    topic_access: TopicAccess,
}

impl MemberSession {
    fn deadline_ms(&self) -> i64 {
        (self.session_ends_ms).min(self.rebalance_deadline_ms.unwrap_or(i64::MAX))
    }
}

/// To load a group, `store` its records and then `resume` it.
#[derive(Default)]
pub(super) struct ConsumerGroup {
    stored: GroupTables,
    live: GroupTables,
    index: MemberIndex,
    sessions: BTreeMap<StrBytes, MemberSession>,
    /// No member's deadline is earlier.
    due_ms: Option<i64>,
    patterns: BTreeMap<StrBytes, RegexMatcher>,
    /// False if the cluster's topics may have changed since `refresh_topics` last ran.
    are_topics_current: bool,
    next_assignment_ms: i64,
    next_downgrade_ms: i64,
    pub pipeline: WritePipeline,
    pub activity: Activity,
}

impl ConsumerGroup {
    /// Applies a record that the log has acknowledged.
    pub fn store(&mut self, change: ConsumerGroupRecord) {
        self.stored.apply(change);
    }

    /// Rebuilds the live tables from the stored tables and the `unacknowledged` records. Members that
    /// had no session get a full session timeout.
    pub fn resume<'a>(
        &mut self,
        unacknowledged: impl Iterator<Item = &'a GroupRecord>,
        settings: &GroupSettings,
        now: Now<'_>,
    ) {
        self.live = self.stored.clone();
        for record in unacknowledged {
            if let GroupRecord::Consumer(change) = record {
                self.live.apply(change.clone());
            }
        }
        self.index = MemberIndex::of(&self.live);
        self.are_topics_current = false;
        let mut known = take(&mut self.sessions);
        for (id, profile) in &self.live.profiles {
            let mut session = known.remove(id).unwrap_or_else(|| MemberSession {
                session_ends_ms: now.monotonic_ms + session_timeout_ms(profile, settings),
                ..MemberSession::default()
            });
            let ends_ms = now.monotonic_ms + i64::from(profile.rebalance_timeout_ms);
            session.rebalance_deadline_ms = (self.live.current_assignment(id).state
                == ReconciliationState::UnrevokedPartitions)
                .then(|| session.rebalance_deadline_ms.unwrap_or(ends_ms));
            session.implicit_revocation_ms = None;
            self.sessions.insert(id.clone(), session);
        }
        self.due_ms = self.sessions.values().map(MemberSession::deadline_ms).min();
        self.compile_patterns();
    }

    pub fn delay_downgrade(&mut self, now: Now<'_>) {
        self.next_downgrade_ms = now.monotonic_ms + DOWNGRADE_BACKOFF_MS;
    }

    pub fn is_empty(&self) -> bool {
        self.live.profiles.is_empty()
    }

    pub fn tombstones(&self) -> impl Iterator<Item = GroupRecord> {
        self.live.tombstones().map(GroupRecord::Consumer)
    }

    /// When `tick` may next have work.
    pub fn deadline_ms(&self) -> Option<i64> {
        self.due_ms
    }

    /// Removes the members whose session or rebalance timeout has expired.
    pub fn tick(&mut self, settings: &GroupSettings, now: Now<'_>) {
        let late = (self.sessions.iter()).filter(|(_, it)| it.deadline_ms() <= now.monotonic_ms);
        let late = late.map(|(id, session)| {
            let profile = self.live.profiles.get(id).cloned().unwrap_or_default();
            let step = (profile.classic.as_ref()).map_or("revoke its partitions", |_| "rejoin");
            let timeout = match session.session_ends_ms == session.deadline_ms() {
                true => Timeout::Session(session_timeout_ms(&profile, settings)),
                false => Timeout::Rebalance(step, profile.rebalance_timeout_ms.into()),
            };
            (id.clone(), self.activity.expire(profile.name(id), timeout))
        });
        let (late, departures): (Vec<_>, _) = late.unzip();
        late.iter().for_each(|id| self.remove(id));
        self.after_departures(departures, now);
        self.due_ms = self.sessions.values().map(MemberSession::deadline_ms).min();
    }

    fn change(&mut self, change: ConsumerGroupRecord) {
        self.index.update(&self.live, &change);
        self.live.apply(change.clone());
        self.pipeline.push(GroupRecord::Consumer(change));
    }

    /// The member `id`, unless another member has fenced it by taking its instance id. The returned
    /// id is the group's copy, which pins no receive buffer.
    fn member(
        &self,
        id: &StrBytes,
        instance_id: Option<&StrBytes>,
    ) -> Result<(StrBytes, Arc<MemberProfile>), ErrorCode> {
        match instance_id.map(|instance| self.index.instances.get(instance)) {
            Some(None) => Err(ErrorCode::UnknownMemberId),
            Some(Some(holder)) if holder != id => Err(ErrorCode::FencedInstanceId),
            _ => (self.live.profiles.get_key_value(id))
                .map(|(id, profile)| (id.clone(), profile.clone()))
                .ok_or(ErrorCode::UnknownMemberId),
        }
    }

    /// Whether the size limit admits `id`, which may be a member already or replace a static one.
    fn has_room_for(
        &self,
        id: &StrBytes,
        instance_id: Option<&StrBytes>,
        settings: &GroupSettings,
    ) -> bool {
        self.live.profiles.len() < settings.consumer.max_members
            || self.live.profiles.contains_key(id)
            || instance_id.is_some_and(|instance| self.index.instances.contains_key(instance))
    }

    /// Gives the profile and the target of the static member `old` to `new`, and frees its
    /// partitions for `new` to take.
    fn replace(&mut self, old: &StrBytes, new: &StrBytes) {
        let profile = self.live.profiles.get(old).cloned();
        let target = self.live.target_of(old);
        self.remove(old);
        self.change(ConsumerGroupRecord::MemberProfile(new.clone(), profile));
        self.change(ConsumerGroupRecord::Target(new.clone(), Some(target)));
    }

    fn remove(&mut self, id: &StrBytes) {
        self.sessions.remove(id);
        for tombstone in member_tombstones(id) {
            self.change(tombstone);
        }
    }

    fn after_departures(&mut self, departures: Vec<Reason>, now: Now<'_>) {
        let Some(reason) = Reason::of_all(departures) else {
            return;
        };
        self.bump_epoch(reason, now);
        // The retention of an empty group's offsets starts at this record's timestamp.
        if self.is_empty() {
            // No member is left to share an assignor run with, so the next member need not wait.
            self.next_assignment_ms = now.monotonic_ms;
            self.change(ConsumerGroupRecord::TargetEpoch(Some(TargetEpoch {
                epoch: self.live.group.epoch,
                assigned_at_ms: now.wall_ms,
            })));
        }
    }

    fn renew_session(&mut self, id: &StrBytes, settings: &GroupSettings, now: Now<'_>) {
        if let Some(profile) = self.live.profiles.get(id) {
            let ends_ms = now.monotonic_ms + session_timeout_ms(profile, settings);
            self.sessions.entry(id.clone()).or_default().session_ends_ms = ends_ms;
            self.wake_by(ends_ms);
        }
    }

    /// Starts the member's rebalance timeout, unless it is running already.
    fn start_rebalance_timer(&mut self, id: &StrBytes, now: Now<'_>) {
        if let (Some(profile), Some(session)) =
            (self.live.profiles.get(id), self.sessions.get_mut(id))
        {
            let ends_ms = now.monotonic_ms + i64::from(profile.rebalance_timeout_ms);
            session.rebalance_deadline_ms.get_or_insert(ends_ms);
            self.wake_by(ends_ms);
        }
    }

    fn stop_rebalance_timer(&mut self, id: &StrBytes) {
        if let Some(session) = self.sessions.get_mut(id) {
            session.rebalance_deadline_ms = None;
        }
    }

    fn wake_by(&mut self, deadline_ms: i64) {
        self.due_ms = Some(self.due_ms.map_or(deadline_ms, |ms| ms.min(deadline_ms)));
    }
}

fn session_timeout_ms(profile: &MemberProfile, settings: &GroupSettings) -> i64 {
    let classic = profile.classic.as_ref();
    classic.map_or(settings.consumer.session_timeout_ms, |classic| {
        classic.session_timeout_ms.into()
    })
}

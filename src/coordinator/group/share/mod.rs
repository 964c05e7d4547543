//! The membership of a share group (KIP-932), and the list of the partitions in which it has state.
//!
//! Epochs and targets work as in a consumer group, but members share partitions, so a member takes
//! its whole target at once and revokes nothing. Writes are pipelined in the same way: a change
//! applies to the `live` tables at once, and a failed write rolls them back to the `stored` ones.

pub(super) mod assignor;
mod heartbeat;
mod state;
mod target;
mod view;

use std::collections::BTreeMap;
use std::mem::take;
use std::sync::{Arc, Weak};

use kafka_protocol::protocol::StrBytes;

use super::activity::{Activity, Reason, Timeout};
use super::pipeline::WritePipeline;
use super::record::GroupRecord;
use super::record::consumer::{ConsumerGroupRecord, MemberProfile, TargetEpoch};
use super::record::share::{ShareGroupRecord, ShareTopics};
use super::settings::ShareSettings;
use super::tables::{GroupTables, member_tombstones};
use crate::coordinator::Now;

pub use heartbeat::{ShareHeartbeat, ShareHeartbeatReply};
pub use state::{StateChange, StateLock};

/// The group epoch and the target epoch of a new group. Member epoch 0 is for joining.
const FIRST_EPOCH: i32 = 1;

#[derive(Clone, Default)]
struct ShareTables {
    members: GroupTables,
    topics: Option<Arc<ShareTopics>>,
}

impl ShareTables {
    fn apply(&mut self, change: ShareGroupRecord) {
        match change {
            ShareGroupRecord::Membership(change) => self.members.apply(change),
            ShareGroupRecord::Topics(topics) => self.topics = topics,
        }
    }

    fn topics(&self) -> Arc<ShareTopics> {
        self.topics.clone().unwrap_or_default()
    }
}

/// To load a group, `store` its records and then `resume` it. Times are on the monotonic clock.
#[derive(Default)]
pub(super) struct ShareGroup {
    stored: ShareTables,
    live: ShareTables,
    pub pipeline: WritePipeline,
    pub activity: Activity,
    /// When each member's session ends.
    sessions: BTreeMap<StrBytes, i64>,
    /// No session ends earlier.
    due_ms: Option<i64>,
    /// The number of members that subscribe to each topic name.
    subscribers: BTreeMap<StrBytes, usize>,
    /// False if the cluster's topics or their state may have changed since `refresh_topics` ran.
    are_topics_current: bool,
    /// Whether `refresh_topics` found a subscribed partition that is not initialized.
    lacks_state: bool,
    next_assignment_ms: i64,
    next_initialization_ms: i64,
    /// Alive while a handler holds the group's [`StateLock`].
    state_lock: Weak<()>,
}

impl ShareGroup {
    /// Applies a record that the log has acknowledged.
    pub fn store(&mut self, change: ShareGroupRecord) {
        self.stored.apply(change);
    }

    pub fn stored_topics(&self) -> Arc<ShareTopics> {
        self.stored.topics()
    }

    /// Rebuilds the live tables from the stored tables and the `unacknowledged` records. Members
    /// that had no session get a full session timeout.
    pub fn resume<'a>(
        &mut self,
        unacknowledged: impl Iterator<Item = &'a GroupRecord>,
        settings: &ShareSettings,
        now: Now<'_>,
    ) {
        self.live = self.stored.clone();
        for record in unacknowledged {
            if let GroupRecord::Share(change) = record {
                self.live.apply(change.clone());
            }
        }
        self.are_topics_current = false;
        self.subscribers.clear();
        let (known, full_ms) = (take(&mut self.sessions), settings.session_timeout_ms);
        for (id, profile) in &self.live.members.profiles {
            let ends_ms = known.get(id).copied().unwrap_or(now.monotonic_ms + full_ms);
            self.sessions.insert(id.clone(), ends_ms);
            for name in &profile.subscription.names {
                *self.subscribers.entry(name.clone()).or_default() += 1;
            }
        }
        self.due_ms = self.sessions.values().copied().min();
    }

    /// False for a new group whose first request changed nothing, or whose first write failed.
    pub fn exists(&self) -> bool {
        self.live.members.group.epoch != 0 || self.live.topics.is_some() || !self.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        self.live.members.profiles.is_empty()
    }

    /// The group epoch's comes last, as it ends the group.
    pub fn tombstones(&self) -> impl Iterator<Item = GroupRecord> {
        let membership = (self.live.members.tombstones()).map(ShareGroupRecord::Membership);
        ([ShareGroupRecord::Topics(None)]
            .into_iter()
            .chain(membership))
        .map(GroupRecord::Share)
    }

    /// When `tick` may next have work.
    pub fn deadline_ms(&self) -> Option<i64> {
        self.due_ms
    }

    /// Removes the members whose session has expired.
    pub fn tick(&mut self, settings: &ShareSettings, now: Now<'_>) {
        let late = (self.sessions.iter()).filter(|(_, ends_ms)| **ends_ms <= now.monotonic_ms);
        let late: Vec<_> = late.map(|(id, _)| id.clone()).collect();
        let departures = late.iter().map(|id| {
            let (profile, timeout) = (
                self.profile(id),
                Timeout::Session(settings.session_timeout_ms),
            );
            self.activity.expire(profile.name(id), timeout)
        });
        if let Some(reason) = Reason::of_all(departures.collect()) {
            self.remove(&late, reason, now);
        }
        self.due_ms = self.sessions.values().copied().min();
    }

    /// The default, if there is no such member.
    fn profile(&self, id: &StrBytes) -> Arc<MemberProfile> {
        self.live
            .members
            .profiles
            .get(id)
            .cloned()
            .unwrap_or_default()
    }

    fn epoch(&self) -> i32 {
        self.live.members.group.epoch.max(FIRST_EPOCH)
    }

    fn target_epoch(&self) -> i32 {
        self.live.members.target.epoch.max(FIRST_EPOCH)
    }

    fn write(&mut self, change: ShareGroupRecord) {
        self.live.apply(change.clone());
        self.pipeline.push(GroupRecord::Share(change));
    }

    fn change(&mut self, change: ConsumerGroupRecord) {
        if let ConsumerGroupRecord::MemberProfile(id, new) = &change {
            for name in new.iter().flat_map(|it| &it.subscription.names) {
                *self.subscribers.entry(name.clone()).or_default() += 1;
            }
            let old = self.live.members.profiles.get(id);
            for name in old.iter().flat_map(|it| &it.subscription.names) {
                match self.subscribers.get_mut(name) {
                    Some(count @ 2..) => *count -= 1,
                    _ => drop(self.subscribers.remove(name)),
                }
            }
        }
        self.write(ShareGroupRecord::Membership(change));
    }

    fn remove(&mut self, members: &[StrBytes], reason: Reason, now: Now<'_>) {
        for id in members {
            self.sessions.remove(id);
            member_tombstones(id)
                .into_iter()
                .for_each(|it| self.change(it));
        }
        self.bump_epoch(reason, now);
        if self.is_empty() {
            self.assign_nothing(now);
        }
    }

    /// Brings an empty group's target epoch up to date. Its next member need not wait for the
    /// assignment interval.
    fn assign_nothing(&mut self, now: Now<'_>) {
        self.next_assignment_ms = now.monotonic_ms;
        self.change(ConsumerGroupRecord::TargetEpoch(Some(TargetEpoch {
            epoch: self.epoch(),
            assigned_at_ms: 0,
        })));
    }
}

//! The membership of a group under the consumer protocol (KIP-848).
//!
//! A change of members, subscriptions or topics raises the group epoch, and an assignor then gives
//! each member a target. Each member moves towards its own at its heartbeats: it first gives up what
//! it loses, and gets a partition once nobody holds it.
//!
//! Members do not wait for each other, so neither do their writes. Every change is a record that
//! the `live` tables take at once and the `stored` ones when the log has it. An answer waits until
//! all changes before it are stored. If one is refused, the group goes back to the stored tables.

pub(super) mod assignor;
mod classic;
mod heartbeat;
mod index;
mod matcher;
mod migration;
mod reconcile;
mod tables;
mod target;
mod view;

use std::collections::{BTreeMap, VecDeque};
use std::mem::take;
use std::sync::Arc;

use kafka_protocol::protocol::StrBytes;

use self::index::Index;
use self::matcher::{Matcher, Sight};
use self::tables::{Tables, member_tombstones};
use super::GroupSettings;
use super::record::GroupRecord;
use super::record::consumer::{Change, Profile, Progress, TargetEpoch};
use crate::coordinator::{Now, ReplySender, answer};
use crate::protocol::ErrorCode;

pub use heartbeat::ConsumerHeartbeat;
pub(super) use heartbeat::{Refusal, compile};
pub(super) use migration::upgrade;

/// How long after a failed write the group does not try to become a classic one.
const RETRY_MS: i64 = 1000;

/// Sends an answer, or the error of the write that it waited for.
type Answer = Box<dyn FnOnce(Result<(), ErrorCode>)>;

/// What is known of a member and not stored. Times are on the steady clock.
#[derive(Default)]
struct Contact {
    session_ends_ms: i64,
    /// When it is put out, unless it has given up its partitions or, if classic, joined or synced.
    must_act_ms: Option<i64>,
    /// When its silence starts to count as letting go of partitions that it never said it had.
    lets_go_ms: Option<i64>,
    /// The connection of its last heartbeat.
    connection: u64,
    /// An older connection on which one heartbeat has been refused.
    doubted: Option<u64>,
    sight: Sight,
}

impl Contact {
    fn deadline_ms(&self) -> i64 {
        (self.session_ends_ms).min(self.must_act_ms.unwrap_or(i64::MAX))
    }
}

/// Give a new one its records with `store`, and `resume` it. Follow every event with `take_records`.
#[derive(Default)]
pub(super) struct Consumers {
    stored: Tables,
    live: Tables,
    index: Index,
    contacts: BTreeMap<StrBytes, Contact>,
    /// No member's deadline is earlier.
    due_ms: Option<i64>,
    patterns: BTreeMap<StrBytes, Matcher>,
    /// False if the cluster's topics may have changed since the group last looked.
    knows_topics: bool,
    next_assignment_ms: i64,
    next_downgrade_ms: i64,
    /// Of the present event.
    changes: Vec<GroupRecord>,
    answers: Vec<Answer>,
    /// For each write that has not ended, the answers that wait for it.
    waiting: VecDeque<Vec<Answer>>,
}

impl Consumers {
    /// Takes a record that the log has.
    pub fn store(&mut self, change: Change) {
        self.stored.apply(change);
    }

    /// Starts from what is stored and what is `on_its_way`. Members that were not there a moment
    /// ago get a whole session.
    pub fn resume<'a>(
        &mut self,
        on_its_way: impl Iterator<Item = &'a GroupRecord>,
        settings: &GroupSettings,
        now: Now<'_>,
    ) {
        self.live = self.stored.clone();
        for record in on_its_way {
            if let GroupRecord::Consumer(change) = record {
                self.live.apply(change.clone());
            }
        }
        self.index = Index::of(&self.live);
        self.knows_topics = false;
        let mut known = take(&mut self.contacts);
        for (id, profile) in &self.live.profiles {
            let mut contact = known.remove(id).unwrap_or_else(|| Contact {
                session_ends_ms: now.monotonic_ms + session_timeout_ms(profile, settings),
                ..Contact::default()
            });
            let ends_ms = now.monotonic_ms + i64::from(profile.rebalance_timeout_ms);
            contact.must_act_ms = (self.live.holding(id).progress == Progress::Revoking)
                .then(|| contact.must_act_ms.unwrap_or(ends_ms));
            contact.lets_go_ms = None;
            self.contacts.insert(id.clone(), contact);
        }
        self.due_ms = self.contacts.values().map(Contact::deadline_ms).min();
        self.learn_patterns();
    }

    /// Answers the present event's request once all that has happened so far is stored.
    pub fn answer<T: 'static>(&mut self, reply: ReplySender<T>, outcome: Result<T, ErrorCode>) {
        (self.answers).push(Box::new(move |stored| answer(reply, stored.and(outcome))));
    }

    /// Ends an event. If it calls for a write, `write_ended` or `write_refused` must follow.
    pub fn take_records(&mut self) -> Vec<GroupRecord> {
        let answers = take(&mut self.answers);
        if !self.changes.is_empty() {
            self.waiting.push_back(answers);
        } else if let Some(last) = self.waiting.back_mut() {
            last.extend(answers);
        } else {
            answers.into_iter().for_each(|answer| answer(Ok(())));
        }
        take(&mut self.changes)
    }

    /// For the oldest write.
    pub fn write_ended(&mut self, outcome: Result<(), ErrorCode>) {
        let answers = self.waiting.pop_front().into_iter().flatten();
        answers.for_each(|answer| answer(outcome));
    }

    /// For the newest write, if it was never queued.
    pub fn write_refused(&mut self, error: ErrorCode) {
        let answers = self.waiting.pop_back().into_iter().flatten();
        answers.for_each(|answer| answer(Err(error)));
    }

    pub fn put_off_downgrade(&mut self, now: Now<'_>) {
        self.next_downgrade_ms = now.monotonic_ms + RETRY_MS;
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

    /// Puts out the members whose time is up.
    pub fn tick(&mut self, now: Now<'_>) {
        let late = (self.contacts.iter()).filter(|(_, it)| it.deadline_ms() <= now.monotonic_ms);
        let late: Vec<_> = late.map(|(id, _)| id.clone()).collect();
        late.iter().for_each(|id| self.remove(id));
        if !late.is_empty() {
            self.after_departures(now);
        }
        self.due_ms = self.contacts.values().map(Contact::deadline_ms).min();
    }

    fn change(&mut self, change: Change) {
        self.index.follow(&self.live, &change);
        self.live.apply(change.clone());
        self.changes.push(GroupRecord::Consumer(change));
    }

    /// The member called `id` with its id as we hold it, unless another has taken over its instance id.
    fn member(
        &self,
        id: &StrBytes,
        instance_id: Option<&StrBytes>,
    ) -> Result<(StrBytes, Arc<Profile>), ErrorCode> {
        match instance_id.map(|instance| self.index.instances.get(instance)) {
            Some(None) => Err(ErrorCode::UnknownMemberId),
            Some(Some(holder)) if holder != id => Err(ErrorCode::FencedInstanceId),
            _ => (self.live.profiles.get_key_value(id))
                .map(|(id, profile)| (id.clone(), profile.clone()))
                .ok_or(ErrorCode::UnknownMemberId),
        }
    }

    /// Whether there is room for `id`, who may be a member or may take the place of one.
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
        self.change(Change::Profile(new.clone(), profile));
        self.change(Change::Target(new.clone(), Some(target)));
    }

    fn remove(&mut self, id: &StrBytes) {
        self.contacts.remove(id);
        for tombstone in member_tombstones(id) {
            self.change(tombstone);
        }
    }

    fn after_departures(&mut self, now: Now<'_>) {
        self.raise_epoch(now);
        // The time of this record is when the retention of an empty group's offsets starts.
        if self.is_empty() {
            // Nobody is left to share a run of the assignor with the next member.
            self.next_assignment_ms = now.monotonic_ms;
            self.change(Change::TargetEpoch(Some(TargetEpoch {
                epoch: self.live.group.epoch,
                made_ms: now.wall_ms,
            })));
        }
    }

    fn hear(&mut self, id: &StrBytes, settings: &GroupSettings, now: Now<'_>) {
        if let Some(profile) = self.live.profiles.get(id) {
            let ends_ms = now.monotonic_ms + session_timeout_ms(profile, settings);
            self.contacts.entry(id.clone()).or_default().session_ends_ms = ends_ms;
            self.wake_by(ends_ms);
        }
    }

    /// Gives the member its rebalance time-out to act, unless that is running already.
    fn expect_action(&mut self, id: &StrBytes, now: Now<'_>) {
        if let (Some(profile), Some(contact)) =
            (self.live.profiles.get(id), self.contacts.get_mut(id))
        {
            let ends_ms = now.monotonic_ms + i64::from(profile.rebalance_timeout_ms);
            contact.must_act_ms.get_or_insert(ends_ms);
            self.wake_by(ends_ms);
        }
    }

    fn note_action(&mut self, id: &StrBytes) {
        if let Some(contact) = self.contacts.get_mut(id) {
            contact.must_act_ms = None;
        }
    }

    fn wake_by(&mut self, deadline_ms: i64) {
        self.due_ms = Some(self.due_ms.map_or(deadline_ms, |ms| ms.min(deadline_ms)));
    }
}

fn session_timeout_ms(profile: &Profile, settings: &GroupSettings) -> i64 {
    let classic = profile.classic.as_ref();
    classic.map_or(settings.consumer.session_timeout_ms, |classic| {
        classic.session_timeout_ms.into()
    })
}

//! Tracks the partitions in which a share group has state in `__share_group_state`.
//!
//! State is initialized or deleted in three steps. The group stores its intent and hands out a
//! [`StateChange`], the request's handler calls the state coordinators, and the group stores the
//! outcome. After a crash between the steps, the group therefore still lists all that may exist.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::ShareGroup;
use crate::coordinator::group::GroupError;
use crate::coordinator::group::activity::Reason;
use crate::coordinator::group::record::share::{ShareGroupRecord, ShareTopics};
use crate::coordinator::{Now, own};
use crate::protocol::{ErrorCode, PartitionId, TopicId};

/// The backoff after a failed initialization.
const INITIALIZATION_BACKOFF_MS: i64 = 1000;

/// Work for the state coordinators.
pub struct StateChange {
    /// Sorted.
    pub partitions: Vec<PartitionId>,
    /// The group epoch.
    pub state_epoch: i32,
    pub lock: StateLock,
}

/// A group has one change of state at a time, or a deletion could overtake a later initialization.
/// Return the lock with the outcome. Dropping it abandons the change.
pub struct StateLock(Arc<()>);

impl ShareGroup {
    /// Begins to initialize the subscribed partitions that have no state, if there are any.
    pub(super) fn initialize_subscribed(&mut self, now: Now<'_>) -> Option<StateChange> {
        if !self.lacks_state || self.is_locked() || now.monotonic_ms < self.next_initialization_ms {
            return None;
        }
        let (known, mut partitions) = (self.live.topics(), Vec::new());
        for (topic, size) in (self.subscribers.keys()).filter_map(|name| now.topics.find(name)) {
            let initialized = known.get(&topic).map(|it| &it.initialized);
            let missing = (0..size as i32).filter(|it| initialized.is_none_or(|i| !i.contains(it)));
            partitions.extend(missing.map(|index| PartitionId { topic, index }));
        }
        partitions.sort_unstable();
        Some(self.begin_initialization(partitions, now))
    }

    /// Begins to replace the state of `partitions`, under a new epoch that fences the old state.
    pub fn begin_reset(
        &mut self,
        partitions: BTreeSet<PartitionId>,
        now: Now<'_>,
    ) -> Result<StateChange, GroupError> {
        self.check_idle()?;
        if !partitions.is_empty() {
            self.bump_epoch(Reason::other("its offsets are reset"), now);
            self.assign_nothing(now);
        }
        Ok(self.begin_initialization(partitions.into_iter().collect(), now))
    }

    fn begin_initialization(&mut self, partitions: Vec<PartitionId>, now: Now<'_>) -> StateChange {
        self.update_topics(|topics| {
            for id in &partitions {
                let Some(name) = now.topics.name_of(id.topic) else {
                    continue;
                };
                let topic = topics.entry(id.topic).or_default();
                if topic.name.as_str() != name {
                    topic.name = own(name);
                }
                topic.is_deleting = false;
                if !topic.initialized.contains(&id.index) {
                    topic.initializing.insert(id.index);
                }
            }
        });
        self.lock(partitions)
    }

    /// `done` now have state. The others stay listed as initializing, since they may have it too.
    pub fn end_initialization(
        &mut self,
        lock: StateLock,
        done: &[PartitionId],
        now: Now<'_>,
    ) -> Result<(), ErrorCode> {
        self.unlock(lock)?;
        self.update_topics(|topics| {
            for id in done {
                if let Some(topic) = topics.get_mut(&id.topic) {
                    topic.initializing.remove(&id.index);
                    topic.initialized.insert(id.index);
                }
            }
        });
        if (self.live.topics().values()).any(|topic| !topic.initializing.is_empty()) {
            self.next_initialization_ms = now.monotonic_ms + INITIALIZATION_BACKOFF_MS;
        }
        Ok(())
    }

    /// Begins to delete the group's state in `only`, or in all topics. The change leaves out the
    /// topics in which the group has none.
    pub fn begin_deletion(
        &mut self,
        only: Option<&BTreeSet<TopicId>>,
        now: Now<'_>,
    ) -> Result<StateChange, GroupError> {
        self.check_idle()?;
        self.forget_deleted_topics(now);
        let mut partitions = Vec::new();
        self.update_topics(|topics| {
            let named = (topics.iter_mut()).filter(|(id, _)| only.is_none_or(|it| it.contains(id)));
            for (&topic, known) in named {
                known.initializing.clear();
                known.initialized.clear();
                known.is_deleting = true;
                // The record lists no partitions for a deleting topic, so a retry could not know them.
                let found = now.topics.name_of(topic).and_then(|it| now.topics.find(it));
                let size = found.map_or(0, |(_, size)| size as i32);
                partitions.extend((0..size).map(|index| PartitionId { topic, index }));
            }
        });
        Ok(self.lock(partitions))
    }

    /// No state is left in the topics `done`.
    pub fn end_deletion(&mut self, lock: StateLock, done: &[TopicId]) -> Result<(), ErrorCode> {
        self.unlock(lock)?;
        self.update_topics(|topics| done.iter().for_each(|id| drop(topics.remove(id))));
        Ok(())
    }

    /// The state coordinators drop a deleted topic's state by themselves.
    pub fn forget_deleted_topics(&mut self, now: Now<'_>) {
        self.update_topics(|topics| topics.retain(|&id, _| now.topics.name_of(id).is_some()));
    }

    /// Whether deleting the group could leave state behind.
    pub fn may_have_state(&self) -> bool {
        self.is_locked() || !self.live.topics().is_empty()
    }

    fn update_topics(&mut self, update: impl FnOnce(&mut ShareTopics)) {
        let old = self.live.topics();
        let mut new = ShareTopics::clone(&old);
        update(&mut new);
        if new != *old {
            self.are_topics_current = false;
            self.write(ShareGroupRecord::Topics(Some(Arc::new(new))));
        }
    }

    /// An admin request needs a group without members, and with no other change under way.
    fn check_idle(&self) -> Result<(), GroupError> {
        if !self.is_empty() {
            let message = "The group has members. Stop its consumers first.";
            return Err(GroupError(ErrorCode::NonEmptyGroup, message.into()));
        }
        if self.is_locked() {
            let message = "Another change of the group's offsets is under way. Try again.";
            return Err(GroupError(
                ErrorCode::CoordinatorLoadInProgress,
                message.into(),
            ));
        }
        Ok(())
    }

    fn is_locked(&self) -> bool {
        self.state_lock.strong_count() > 0
    }

    fn lock(&mut self, partitions: Vec<PartitionId>) -> StateChange {
        assert!(!self.is_locked(), "one change of state at a time");
        let lock = StateLock(Arc::default());
        self.state_lock = Arc::downgrade(&lock.0);
        StateChange {
            partitions,
            state_epoch: self.epoch(),
            lock,
        }
    }

    /// Fails for a lock from before the coordinator was loaded: other changes may have come between.
    fn unlock(&mut self, lock: StateLock) -> Result<(), ErrorCode> {
        let is_current = self.state_lock.ptr_eq(&Arc::downgrade(&lock.0));
        is_current.then_some(()).ok_or(ErrorCode::NotCoordinator)
    }
}

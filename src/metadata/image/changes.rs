//! Finds the topics that differ between two images, in time that does not depend on the others.

use std::sync::Arc;

use rpds::ListSync;

use super::ClusterImage;
use crate::metadata::Topic;
use crate::protocol::TopicId;

/// The history holds this many more changes than there are topics.
const SPARE_CHANGES: usize = 1000;

/// The ids of the topics that were last changed, newest first. An image shares the end of this list
/// with each image that it was made from.
#[derive(Clone, Default)]
pub(super) struct TopicHistory(ListSync<TopicId>);

impl std::fmt::Debug for TopicHistory {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("TopicHistory").finish_non_exhaustive()
    }
}

impl TopicHistory {
    /// A full history starts afresh. That costs its readers one comparison of all `topic_count`
    /// topics, after at least as many changes.
    pub fn push(&mut self, id: TopicId, topic_count: usize) {
        if self.0.len() > topic_count + SPARE_CHANGES {
            *self = Self::default();
        }
        self.0.push_front_mut(id);
    }

    /// `None` unless this history continues `old`.
    fn since(&self, old: &Self) -> Option<Vec<TopicId>> {
        let mut ids = self.0.iter();
        let newer = Vec::from_iter(ids.by_ref().take(self.0.len().checked_sub(old.0.len())?));
        // The same id could be there by chance, but not at the same address.
        std::ptr::eq(ids.next()?, old.0.first()?).then(|| newer.into_iter().copied().collect())
    }
}

/// A topic in two images, at least one of which has it.
pub struct TopicChange<'a> {
    pub id: TopicId,
    pub old: Option<&'a Arc<Topic>>,
    pub new: Option<&'a Arc<Topic>>,
}

impl<'a> TopicChange<'a> {
    pub fn deleted(&self) -> Option<&'a Arc<Topic>> {
        self.old.filter(|_| self.new.is_none())
    }

    /// Whether the topic was created, deleted or given more partitions.
    pub fn changes_size(&self) -> bool {
        let size = |topic: &Arc<Topic>| topic.partitions.len();
        self.old.map(size) != self.new.map(size)
    }
}

impl ClusterImage {
    /// The topics that are not the same as in `old`, by id.
    pub fn changes_since<'a>(&'a self, old: &'a Self) -> Vec<TopicChange<'a>> {
        let all = || old.topics().chain(self.topics()).map(|it| it.id).collect();
        let mut ids = self.history.since(&old.history).unwrap_or_else(all);
        ids.sort_unstable();
        ids.dedup();
        let changes = ids.into_iter().map(|id| TopicChange {
            id,
            old: old.topic_by_id(id),
            new: self.topic_by_id(id),
        });
        let differs = |it: &TopicChange<'_>| it.old.map(Arc::as_ptr) != it.new.map(Arc::as_ptr);
        changes.filter(differs).collect()
    }
}

//! Finds the topics that differ between two images, in time that does not depend on the others.

use std::sync::Arc;

use super::ClusterImage;
use crate::metadata::Topic;
use crate::protocol::TopicId;

/// The history holds this many more changes than there are topics.
const SPARE_CHANGES: usize = 1000;

/// The ids of the topics that were last changed, newest first. An image shares the end of this list
/// with each image that it was made from.
#[derive(Clone, Default)]
pub(super) struct TopicHistory {
    newest: Option<Arc<Entry>>,
    length: usize,
}

struct Entry {
    id: TopicId,
    older: Option<Arc<Entry>>,
}

/// Without recursion, even if two threads let go of a list at once. The lists of rpds lack that.
impl Drop for Entry {
    fn drop(&mut self) {
        while let Some(mut older) = self.older.take().and_then(Arc::into_inner) {
            self.older = older.older.take();
        }
    }
}

impl std::fmt::Debug for TopicHistory {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("TopicHistory").finish_non_exhaustive()
    }
}

impl TopicHistory {
    /// A full history starts afresh. That costs its readers one comparison of all `topic_count`
    /// topics, after at least as many changes.
    pub fn push(&mut self, id: TopicId, topic_count: usize) {
        if self.length > topic_count + SPARE_CHANGES {
            *self = Self::default();
        }
        let older = self.newest.take();
        self.newest = Some(Arc::new(Entry { id, older }));
        self.length += 1;
    }

    /// `None` unless this history continues `old`.
    fn since(&self, old: &Self) -> Option<Vec<TopicId>> {
        let mut entries = std::iter::successors(self.newest.as_ref(), |it| it.older.as_ref());
        let newer = entries.by_ref().take(self.length.checked_sub(old.length)?);
        let ids = newer.map(|entry| entry.id).collect();
        Arc::ptr_eq(entries.next()?, old.newest.as_ref()?).then_some(ids)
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

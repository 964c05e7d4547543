//! A group member and its consumer on one thread.

use std::time::Instant;

use super::super::{ConsumerEngine, Poller};
use super::GroupMember;
use crate::client::{Error, GroupConfig, Record};

pub(crate) struct GroupEngine {
    member: GroupMember,
    consumer: ConsumerEngine,
    error: Option<Error>,
}

impl GroupEngine {
    pub(crate) fn new(
        poller: &mut Poller,
        config: GroupConfig,
        topics: &[&str],
    ) -> Result<Self, Error> {
        let consumer = ConsumerEngine::new(poller, config.consumer.clone())?;
        let mut member = GroupMember::new(poller, config)?;
        member.subscribe(topics.iter().map(|&topic| topic.to_owned()).collect())?;
        Ok(Self {
            member,
            consumer,
            error: None,
        })
    }

    /// Call only when every record returned so far has been processed.
    pub(crate) fn drive(&mut self, poller: &mut Poller, now: Instant) {
        self.member.drive(poller, now);
        while let Some(step) = self.member.reconcile(&mut self.consumer, now).transpose() {
            self.error = step.err().or(self.error.take());
        }
        self.member.drive(poller, now);
        self.consumer.drive(poller, now);
    }

    /// Visits the records of one batch. Returns false if none is buffered.
    pub(crate) fn read_batch(&mut self, visit: impl FnMut(Record<'_>)) -> Result<bool, Error> {
        self.error
            .take()
            .map_or_else(|| self.consumer.read_batch(visit), Err)
    }

    pub(crate) fn consumer(&self) -> &ConsumerEngine {
        &self.consumer
    }

    pub(crate) fn generation(&self) -> Option<i32> {
        self.member.generation()
    }

    /// Commits, if commits are automatic, and leaves. Drive it until [`Self::has_left`].
    pub(crate) fn leave(&mut self) {
        self.member.close(&mut self.consumer, true, Instant::now());
    }

    pub(crate) fn has_left(&self) -> bool {
        self.member.has_left()
    }
}

//! The writes of a consumer group or a share group, whose membership runs ahead of the log, and the
//! responses that wait for them.

use std::collections::VecDeque;
use std::mem::take;

use super::record::GroupRecord;
use crate::coordinator::{ReplySender, answer};
use crate::protocol::ErrorCode;

/// Sends a response, or the error of the write that the response waited for.
type DeferredReply = Box<dyn FnOnce(Result<(), ErrorCode>)>;

/// Call `take_records` after every event.
#[derive(Default)]
pub(super) struct WritePipeline {
    /// The records and replies of the current event.
    changes: Vec<GroupRecord>,
    answers: Vec<DeferredReply>,
    /// The replies that wait for each unacknowledged write, oldest first.
    waiting: VecDeque<Vec<DeferredReply>>,
}

impl WritePipeline {
    pub fn push(&mut self, record: GroupRecord) {
        self.changes.push(record);
    }

    /// Replies to the current request once every change so far is stored.
    pub fn answer<T: 'static>(&mut self, reply: ReplySender<T>, outcome: Result<T, ErrorCode>) {
        (self.answers).push(Box::new(move |stored| answer(reply, stored.and(outcome))));
    }

    /// Ends an event. If it returns records, `write_ended` or `write_refused` must follow.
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

    /// Completes the oldest write.
    pub fn write_ended(&mut self, outcome: Result<(), ErrorCode>) {
        let answers = self.waiting.pop_front().into_iter().flatten();
        answers.for_each(|answer| answer(outcome));
    }

    /// Fails the newest write, which could not be queued.
    pub fn write_refused(&mut self, error: ErrorCode) {
        let answers = self.waiting.pop_back().into_iter().flatten();
        answers.for_each(|answer| answer(Err(error)));
    }
}

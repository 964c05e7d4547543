//! The group coordinator's side of the contract with its host: loading, timers and writes.

use std::collections::BTreeSet;
use std::error::Error;

use super::{AfterGroupWrite, GroupCoordinator};
use crate::config::BrokerConfig;
use crate::coordinator::group::record::GroupRecord;
use crate::coordinator::{Now, StateMachine, WriteBatch};
use crate::metadata::OFFSETS_TOPIC;
use crate::protocol::batch::{Batch, Marker};
use crate::protocol::{ErrorCode, LeaderEpoch};
use crate::safety_rule::SafetyRule;

impl StateMachine for GroupCoordinator {
    const TOPIC: &str = OFFSETS_TOPIC;

    fn new(config: &BrokerConfig, _: LeaderEpoch, seed: u64) -> Self {
        Self::with_settings(config.into(), seed)
    }

    fn write_timeout_ms(config: &BrokerConfig) -> i32 {
        config.offsets_commit_timeout_ms
    }

    fn replay_batch(
        &mut self,
        batch: &Batch<'_>,
        scratch: &mut Vec<u8>,
    ) -> Result<(), Box<dyn Error>> {
        let header = &batch.header;
        if header.is_control() {
            // Compaction empties a marker once its transaction has no records left.
            if let Some(marker) = Marker::read(batch) {
                self.replay_marker(marker.producer_id, marker.commit);
            }
            return Ok(());
        }
        for record in batch.records(scratch)? {
            let record = record?;
            let key = record.key.unwrap_or_default();
            if GroupRecord::is_kafkas_own(key) {
                continue;
            }
            let (group, change) = GroupRecord::decode(key, record.value)?;
            match header.is_transactional() {
                true => self.replay_pending(header.producer_id, &group, change),
                false
                    if !SafetyRule::StoredMembership.holds()
                        && matches!(change, GroupRecord::Group(_) | GroupRecord::Consumer(_)) => {}
                false => self.replay(&group, change),
            }
        }
        Ok(())
    }

    fn set_max_batch_bytes(&mut self, max_batch_bytes: usize) {
        self.writes.max_batch_bytes = max_batch_bytes;
    }

    /// Restored members get a full session timeout from now.
    fn start(&mut self, now: Now<'_>) {
        self.retention_check_ms =
            (now.monotonic_ms).saturating_add(self.settings.retention_check_interval_ms);
        for id in self.group_ids() {
            if let Some(group) = self.groups.get_mut(&id) {
                group.classic.resume(&self.settings, now);
            }
            self.resume_consumer_group(&id, now);
            self.resume_share_group(&id, now);
            self.after_change(&id, now);
        }
        self.forget_deleted_topics(self.group_ids(), now);
    }

    fn deadline_ms(&self) -> i64 {
        let first = self.timers.first().map_or(i64::MAX, |(due_ms, _)| *due_ms);
        first.min(self.retention_check_ms)
    }

    fn tick(&mut self, now: Now<'_>) {
        while let Some((due_ms, id)) = self.timers.first().cloned()
            && due_ms <= now.monotonic_ms
        {
            self.timers.pop_first();
            if let Some(group) = self.groups.get_mut(&id) {
                group.timer_ms = None;
                match (&mut group.consumer_group, &mut group.share_group) {
                    (Some(consumer_group), _) => {
                        consumer_group.tick(&self.settings.of_group(&id, now), now)
                    }
                    (_, Some(share_group)) => {
                        share_group.tick(&self.settings.share.of_group(&id, now), now)
                    }
                    _ => group.classic.tick(&self.settings, now),
                }
            }
            self.after_change(&id, now);
        }
        if self.retention_check_ms <= now.monotonic_ms {
            self.retention_check_ms =
                (now.monotonic_ms).saturating_add(self.settings.retention_check_interval_ms);
            self.transactions.drop_unused_guards();
            self.expire(now);
        }
    }

    fn has_batch(&self) -> bool {
        self.writes.has_batch()
    }

    fn take_batch(&mut self) -> Option<WriteBatch> {
        self.writes.take_batch()
    }

    fn batch_ended(&mut self, outcome: Result<(), ErrorCode>, now: Now<'_>) {
        if outcome.is_ok() {
            while let Some(write) = self.writes.pop_ended() {
                self.finish(write, outcome, now);
            }
            return;
        }
        let mut failed: Vec<_> = std::iter::from_fn(|| self.writes.pop_ended()).collect();
        // The later writes of a consumer group or share group build on the failed ones, and fail too.
        let ahead = (failed.iter())
            .filter(|write| matches!(write.then, AfterGroupWrite::MembershipChanged));
        let ahead: BTreeSet<_> = ahead.map(|write| write.group.clone()).collect();
        failed.extend(self.writes.cancel(&ahead));
        for id in &ahead {
            self.resume_consumer_group(id, now);
            self.resume_share_group(id, now);
        }
        failed
            .into_iter()
            .for_each(|write| self.finish(write, outcome, now));
        ahead.iter().for_each(|id| self.after_change(id, now));
    }
}

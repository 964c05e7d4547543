//! Reconciliation: how a member's current assignment moves towards its target, and which offsets
//! the member may commit.

use std::sync::Arc;

use kafka_protocol::messages::OffsetCommitRequest;
use kafka_protocol::protocol::StrBytes;

use super::ConsumerGroup;
use crate::coordinator::TopicLookup;
use crate::coordinator::group::offsets::has_partition;
use crate::coordinator::group::record::consumer::{
    ConsumerGroupRecord, CurrentAssignment, PartitionEpochs, ReconciliationState, TopicIdPartition,
    TopicIdPartitions,
};
use crate::protocol::ErrorCode;

/// The first OffsetCommit in which the generation may be a member epoch.
const COMMIT_WITH_EPOCH: i16 = 9;

impl CurrentAssignment {
    /// The epoch in which the member was assigned `partition`, if it owns it.
    pub(super) fn since(&self, partition: &TopicIdPartition) -> Option<i32> {
        (self
            .assigned
            .get(partition)
            .or(self.revoking.get(partition)))
        .copied()
    }
}

impl ConsumerGroup {
    /// Takes one reconciliation step. `epoch` and `owned` are what the member reported, with `None`
    /// for unchanged. Epoch 0 means that the member owns only `owned`, and is not about to start on
    /// any other partition. `has_new_target` is set if the target changed without a new epoch.
    pub(super) fn reconcile(
        &mut self,
        id: &StrBytes,
        epoch: i32,
        owned: Option<&TopicIdPartitions>,
        has_new_target: bool,
    ) {
        let (old, target_epoch) = (self.live.current_assignment(id), self.live.target.epoch);
        let still_has = |held: &PartitionEpochs| {
            (held.keys()).any(|it| owned.is_none_or(|owned| owned.contains(it)))
        };
        let is_reconciled = old.state == ReconciliationState::Stable && old.epoch == target_epoch;
        if still_has(&old.revoking) || (is_reconciled && !has_new_target) {
            return;
        }
        let target = self.live.target_of(id);
        let (mut assigned, mut revoking): (PartitionEpochs, PartitionEpochs) =
            (old.assigned.iter().map(|(&it, &since)| (it, since)))
                .partition(|(it, _)| target.contains(it));
        let mut state = ReconciliationState::UnrevokedPartitions;
        // A partition that is missing from `owned` is not necessarily revoked: the client may be
        // about to start on it.
        let may_take = revoking.values().any(|&since| since <= epoch);
        if !may_take && !still_has(&revoking) {
            revoking.clear();
            state = ReconciliationState::Stable;
            for &partition in target.iter().filter(|it| !old.assigned.contains_key(it)) {
                if self.index.is_owned(&partition) && !old.revoking.contains_key(&partition) {
                    state = ReconciliationState::UnreleasedPartitions;
                } else {
                    assigned.insert(partition, target_epoch);
                }
            }
        }
        let stays = state == ReconciliationState::UnrevokedPartitions || old.epoch == target_epoch;
        let new = CurrentAssignment {
            epoch: if stays { old.epoch } else { target_epoch },
            previous_epoch: if stays { old.previous_epoch } else { epoch },
            state,
            assigned,
            revoking,
        };
        if new != *old {
            self.change(ConsumerGroupRecord::CurrentAssignment(
                id.clone(),
                Some(Arc::new(new)),
            ));
        }
    }

    /// Whether the sender may commit these offsets. `version` is `None` in a transaction.
    ///
    /// A member's epoch can be bumped while its commit is in flight. An older epoch is valid for
    /// the partitions that the member has owned since that epoch (KIP-1251).
    pub fn validate_commit(
        &self,
        request: &OffsetCommitRequest,
        version: Option<i16>,
        topics: &dyn TopicLookup,
    ) -> Result<(), ErrorCode> {
        let epoch = request.generation_id_or_member_epoch;
        if epoch < 0 && self.is_empty() {
            return Ok(());
        }
        let (id, profile) = self.member(&request.member_id, None)?;
        let is_classic = profile.classic.is_some();
        if !is_classic && version.is_some_and(|version| version < COMMIT_WITH_EPOCH) {
            return Err(ErrorCode::UnsupportedVersion);
        }
        let current = self.live.current_assignment(&id);
        let has_owned_all = || {
            request.topics.iter().all(|topic| {
                let found = topics.find(&topic.name);
                let indexes = topic.partitions.iter().map(|it| it.partition_index);
                indexes.filter(|&it| has_partition(found, it)).all(|index| {
                    let since = found.and_then(|(id, _)| current.since(&(id, index)));
                    since.is_some_and(|since| since <= epoch)
                })
            })
        };
        if epoch >= 0 && (epoch == current.epoch || (epoch < current.epoch && has_owned_all())) {
            Ok(())
        } else {
            Err(stale(is_classic))
        }
    }

    /// Validates the member id and epoch of an OffsetFetch. An admin client sends neither.
    pub fn validate_fetch(&self, id: Option<&StrBytes>, epoch: i32) -> Result<(), ErrorCode> {
        if id.is_none() && epoch < 0 {
            return Ok(());
        }
        let (id, profile) = self.member(id.ok_or(ErrorCode::UnknownMemberId)?, None)?;
        match self.live.current_assignment(&id).epoch == epoch {
            true => Ok(()),
            false => Err(stale(profile.classic.is_some())),
        }
    }
}

fn stale(knows_only_generations: bool) -> ErrorCode {
    match knows_only_generations {
        true => ErrorCode::IllegalGeneration,
        false => ErrorCode::StaleMemberEpoch,
    }
}

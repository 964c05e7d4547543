//! Who holds which partition: how a member moves towards its target, and what it may commit.

use std::sync::Arc;

use kafka_protocol::messages::OffsetCommitRequest;
use kafka_protocol::protocol::StrBytes;

use super::Consumers;
use crate::coordinator::TopicLookup;
use crate::coordinator::group::offsets::has_partition;
use crate::coordinator::group::record::consumer::{
    Change, Held, Holding, Partition, Partitions, Progress,
};
use crate::protocol::ErrorCode;

/// The first OffsetCommit in which the generation may be a member epoch.
const COMMIT_WITH_EPOCH: i16 = 9;

impl Holding {
    /// The epoch in which the member got `partition`, if it holds it.
    pub(super) fn since(&self, partition: &Partition) -> Option<i32> {
        (self
            .assigned
            .get(partition)
            .or(self.revoking.get(partition)))
        .copied()
    }
}

impl Consumers {
    /// Takes the member one step further. It says that it is in `epoch` and has `owned`, where
    /// `None` is no news. Epoch 0 says that it has nothing else, and is about to take nothing.
    /// `has_new_target` tells of a target that changed within its epoch.
    pub(super) fn reconcile(
        &mut self,
        id: &StrBytes,
        epoch: i32,
        owned: Option<&Partitions>,
        has_new_target: bool,
    ) {
        let (old, target_epoch) = (self.live.holding(id), self.live.target.epoch);
        let still_has =
            |held: &Held| (held.keys()).any(|it| owned.is_none_or(|owned| owned.contains(it)));
        let has_arrived = old.progress == Progress::Stable && old.epoch == target_epoch;
        if still_has(&old.revoking) || (has_arrived && !has_new_target) {
            return;
        }
        let target = self.live.target_of(id);
        let (mut assigned, mut revoking): (Held, Held) =
            (old.assigned.iter().map(|(&it, &since)| (it, since)))
                .partition(|(it, _)| target.contains(it));
        let mut progress = Progress::Revoking;
        // Not yet having a partition is not letting go: a client may be just about to take it.
        let may_take = revoking.values().any(|&since| since <= epoch);
        if !may_take && !still_has(&revoking) {
            revoking.clear();
            progress = Progress::Stable;
            for &partition in target.iter().filter(|it| !old.assigned.contains_key(it)) {
                if self.index.is_held(&partition) && !old.revoking.contains_key(&partition) {
                    progress = Progress::Waiting;
                } else {
                    assigned.insert(partition, target_epoch);
                }
            }
        }
        let stays = progress == Progress::Revoking || old.epoch == target_epoch;
        let new = Holding {
            epoch: if stays { old.epoch } else { target_epoch },
            previous_epoch: if stays { old.previous_epoch } else { epoch },
            progress,
            assigned,
            revoking,
        };
        if new != *old {
            self.change(Change::Holding(id.clone(), Some(Arc::new(new))));
        }
    }

    /// Whether the sender may commit these offsets. `version` is `None` in a transaction.
    ///
    /// A member's epoch can rise while its commit is on its way. An older epoch is good for the
    /// partitions that the member has held ever since (KIP-1251).
    pub fn admit_commit(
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
        let holding = self.live.holding(&id);
        let has_held_all = || {
            request.topics.iter().all(|topic| {
                let found = topics.find(&topic.name);
                let indexes = topic.partitions.iter().map(|it| it.partition_index);
                indexes.filter(|&it| has_partition(found, it)).all(|index| {
                    let since = found.and_then(|(id, _)| holding.since(&(id, index)));
                    since.is_some_and(|since| since <= epoch)
                })
            })
        };
        if epoch >= 0 && (epoch == holding.epoch || (epoch < holding.epoch && has_held_all())) {
            Ok(())
        } else {
            Err(stale(is_classic))
        }
    }

    /// Whether the sender of an OffsetFetch is who it says. An administrator says nothing.
    pub fn admit_fetch(&self, id: Option<&StrBytes>, epoch: i32) -> Result<(), ErrorCode> {
        if id.is_none() && epoch < 0 {
            return Ok(());
        }
        let (id, profile) = self.member(id.ok_or(ErrorCode::UnknownMemberId)?, None)?;
        match self.live.holding(&id).epoch == epoch {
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

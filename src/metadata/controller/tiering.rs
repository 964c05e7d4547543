//! Turns tiering on and off, and keeps the catalogues of remote logs.

use super::draft::Draft;
use crate::config::Overrides;
use crate::metadata::{
    MAX_REMOTE_SEGMENTS, NewTopic, Refusal, RemoteChange, RemoteLog, RemoteSegment, RestoredLog,
    Topic, is_internal, record,
};
use crate::protocol::{ErrorCode, LeaderEpoch, Offset, PartitionId, TopicId};

impl Draft {
    fn check_may_tier(&self, name: &str) -> Result<(), Refusal> {
        let problem = if is_internal(name) {
            "An internal topic cannot be tiered."
        } else if !self.image.local().remote_storage_system_enable {
            "Tiered storage is off: set remote.log.storage.system.enable=true on every node."
        } else if !self.image.has_format_2() {
            "Tiered storage can be used once all nodes have run this release together."
        } else {
            return Ok(());
        };
        Err(Refusal::new(ErrorCode::InvalidConfig, problem))
    }

    pub(super) fn check_new_tiering(
        &self,
        new: &NewTopic,
        overrides: &Overrides,
    ) -> Result<(), Refusal> {
        let is_tiered = !overrides.is_empty() && self.topic_config(overrides).is_tiered;
        if is_tiered {
            self.check_may_tier(&new.name)?;
        }
        if new.restored.len() > if is_tiered { new.size() } else { 0 } {
            let problem = "A restored topic must be tiered, and have all its partitions.";
            return Err(Refusal::new(ErrorCode::InvalidConfig, problem));
        }
        self.check_room(new.restored.iter().map(|it| it.segments.len()).sum())?;
        (new.restored.iter()).try_for_each(|it| check_order(&it.segments, Offset(0), it.generation))
    }

    pub(super) fn restore_remote_logs(&mut self, topic: TopicId, restored: &[RestoredLog]) {
        for (index, restored) in (0..).zip(restored) {
            let (id, mut empty) = (PartitionId { topic, index }, RemoteLog::default());
            empty.generation = restored.generation;
            self.push(empty.bounds(id, restored.start));
            (restored.segments.iter()).for_each(|segment| self.push(segment.to_record(id)));
        }
    }

    /// Call before `topic` is given these overrides.
    pub(super) fn change_tiering(
        &mut self,
        topic: &Topic,
        overrides: &Overrides,
    ) -> Result<(), Refusal> {
        let new = self.topic_config(overrides);
        match (topic.config.is_tiered, new.is_tiered) {
            (false, true) => self.check_may_tier(&topic.name)?,
            (true, false) if !new.remote_delete_on_disable => {
                let problem = "Turning remote.storage.enable off deletes the remote records, so it \
                    needs remote.log.delete.on.disable=true. To keep them and upload no more, set \
                    remote.log.copy.disable=true.";
                return Err(Refusal::new(ErrorCode::InvalidConfig, problem));
            }
            (true, false) => {
                for index in 0..topic.partitions.len() as i32 {
                    let old = topic.remote_logs.get(&index);
                    let (id, mut empty) = (
                        PartitionId {
                            topic: topic.id,
                            index,
                        },
                        RemoteLog::default(),
                    );
                    empty.generation = old.map_or(0, |it| it.generation) + 1;
                    self.push(empty.bounds(id, Offset(0)));
                }
            }
            _ => {}
        }
        Ok(())
    }

    pub(super) fn change_remote_log(
        &mut self,
        id: PartitionId,
        leader_epoch: LeaderEpoch,
        generation: u32,
        change: &RemoteChange,
    ) -> Result<(), Refusal> {
        let (topic, state) = (self.image.partition(id)).ok_or_else(Refusal::unknown_topic_id)?;
        let log = topic
            .remote_logs
            .get(&id.index)
            .cloned()
            .unwrap_or_default();
        if (state.leader_epoch, log.generation) != (leader_epoch, generation)
            || !topic.config.is_tiered
        {
            let problem = "The partition's leader or its tiering has changed.";
            return Err(Refusal::new(ErrorCode::NotLeaderOrFollower, problem));
        }
        match change {
            RemoteChange::Add(segments) => {
                self.check_room(segments.len())?;
                check_order(segments, log.end, generation)?;
                if let Some(first) = segments.first().filter(|it| it.name.from > log.end) {
                    self.push(log.bounds(id, first.name.from));
                }
                (segments.iter()).for_each(|segment| self.push(segment.to_record(id)));
            }
            &RemoteChange::Trim(start) if start > log.start => self.push(log.bounds(id, start)),
            RemoteChange::Trim(_) => {}
            RemoteChange::Copied(name) => {
                if let Some(segment) = log.segment(*name) {
                    self.push(record::RemoteSegment {
                        source: None,
                        ..segment.to_record(id)
                    });
                }
            }
        }
        Ok(())
    }

    fn check_room(&self, added: usize) -> Result<(), Refusal> {
        if self.image.remote_segment_count() + added > MAX_REMOTE_SEGMENTS {
            let problem = format!("A cluster has at most {MAX_REMOTE_SEGMENTS} remote segments.");
            return Err(Refusal::new(ErrorCode::PolicyViolation, problem));
        }
        Ok(())
    }

    pub(super) fn begin_remote_deletion(&mut self, topic: &Topic) {
        if topic.config.is_tiered || !topic.remote_logs.is_empty() {
            self.push(record::RemoteDeletion {
                topic: topic.id.0.into_bytes(),
                name: topic.name.to_string(),
                is_done: false,
            });
        }
    }

    pub(super) fn finish_remote_deletion(&mut self, topic: TopicId) {
        if let Some(name) = self.image.remote_deletions().get(&topic).cloned() {
            let (topic, is_done) = (topic.0.into_bytes(), true);
            self.push(record::RemoteDeletion {
                topic,
                name,
                is_done,
            });
        }
    }
}

fn check_order(segments: &[RemoteSegment], lowest: Offset, generation: u32) -> Result<(), Refusal> {
    let fits = |it: &RemoteSegment| {
        (lowest..it.end).contains(&it.name.from) && it.name.generation == generation
    };
    if segments.iter().all(fits) && segments.is_sorted_by(|a, b| a.end == b.name.from) {
        return Ok(());
    }
    let problem = "The segments do not continue the remote log.";
    Err(Refusal::new(ErrorCode::InvalidRequest, problem))
}

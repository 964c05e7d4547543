//! A follower's side of a fetch session: what the leader has been told, and how to tell it the rest.
//! No I/O.

use bytes::Bytes;
use foldhash::HashMap;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic, ForgottenTopic};
use kafka_protocol::messages::fetch_response::PartitionData;

use crate::protocol::{ErrorCode, LeaderEpoch, Offset, PartitionId};
use crate::replication::{FetchPosition, FetchReply};

/// What to ask of one partition, and for how many bytes. `None` takes it out of the session.
pub(super) type Change = (PartitionId, Option<(FetchPosition, i32)>);

#[derive(Default)]
pub(super) struct FollowerFetchSession {
    /// Both are 0 until the leader has opened the session.
    id: i32,
    epoch: i32,
    asked: HashMap<PartitionId, FetchPosition>,
}

impl FollowerFetchSession {
    pub fn asked(&self, id: PartitionId) -> Option<FetchPosition> {
        self.asked.get(&id).copied()
    }

    /// A request that names only what has changed. `None` if there is nothing to fetch.
    pub fn request(&mut self, mut changes: Vec<Change>) -> Option<FetchRequest> {
        let mut request = FetchRequest::default()
            .with_session_id(self.id)
            .with_session_epoch(self.epoch);
        changes.sort_unstable_by_key(|(id, _)| id.topic);
        for (id, wanted) in changes {
            let topic = id.topic.0;
            let Some((position, max_bytes)) = wanted else {
                if self.asked.remove(&id).is_some() {
                    let forgotten = &mut request.forgotten_topics_data;
                    match forgotten.last_mut().filter(|last| last.topic_id == topic) {
                        Some(last) => last.partitions.push(id.index),
                        None => forgotten.push(
                            ForgottenTopic::default()
                                .with_topic_id(topic)
                                .with_partitions(vec![id.index]),
                        ),
                    }
                }
                continue;
            };
            if self.asked.insert(id, position) == Some(position) {
                continue;
            }
            let partition = FetchPartition::default()
                .with_partition(id.index)
                .with_current_leader_epoch(position.leader_epoch.0)
                .with_fetch_offset(position.offset.0)
                .with_last_fetched_epoch(position.last_epoch.0)
                .with_log_start_offset(position.log_start.0)
                .with_partition_max_bytes(max_bytes);
            let topics = &mut request.topics;
            match topics.last_mut().filter(|last| last.topic_id == topic) {
                Some(last) => last.partitions.push(partition),
                None => topics.push(
                    FetchTopic::default()
                        .with_topic_id(topic)
                        .with_partitions(vec![partition]),
                ),
            }
        }
        if self.asked.is_empty() {
            *self = Self::default();
            return None;
        }
        Some(request)
    }

    /// Takes the id in a response. False if the leader keeps no session, and must be told all again.
    pub fn advance(&mut self, id: i32) -> bool {
        match id {
            0 => *self = Self::default(),
            _ => (self.id, self.epoch) = (id, self.epoch.checked_add(1).unwrap_or(1)),
        }
        id != 0
    }
}

/// What the leader has said of one partition.
pub(super) fn reply_in(data: PartitionData) -> Result<(FetchReply, Bytes), ErrorCode> {
    let log_start = Offset(data.log_start_offset);
    let reply = match ErrorCode::try_from_code(data.error_code) {
        Some(ErrorCode::OffsetOutOfRange) if log_start.0 >= 0 => {
            FetchReply::OutOfRange { log_start }
        }
        Some(ErrorCode::OffsetMovedToTieredStorage) if log_start.0 >= 0 => {
            FetchReply::MovedToRemote { log_start }
        }
        Some(code) => return Err(code),
        None if data.diverging_epoch.end_offset >= 0 => FetchReply::Diverging {
            epoch: LeaderEpoch(data.diverging_epoch.epoch),
            end: Offset(data.diverging_epoch.end_offset),
        },
        None => FetchReply::Records {
            high_watermark: Offset(data.high_watermark),
            log_start,
        },
    };
    Ok((reply, data.records.unwrap_or_default()))
}

#[cfg(test)]
mod tests {
    use uuid::Uuid;

    use super::*;
    use crate::protocol::{NodeId, TopicId};

    fn change(index: i32, offset: Option<i64>) -> Change {
        let position = |offset| FetchPosition {
            leader: NodeId(1),
            leader_epoch: LeaderEpoch(0),
            offset: Offset(offset),
            last_epoch: LeaderEpoch(0),
            log_start: Offset(0),
        };
        let topic = TopicId(Uuid::from_u128(7));
        let wanted = offset.map(|offset| (position(offset), 100));
        (PartitionId { topic, index }, wanted)
    }

    #[test]
    fn a_request_names_only_the_partitions_that_changed() {
        let mut session = FollowerFetchSession::default();
        let all = (0..100).map(|index| change(index, Some(0)));
        let full = session.request(all.collect()).unwrap();
        assert_eq!(
            (full.session_epoch, full.topics[0].partitions.len()),
            (0, 100)
        );
        assert!(session.advance(42));

        let changes = vec![change(1, Some(0)), change(2, Some(5)), change(3, None)];
        let next = session.request(changes).unwrap();
        assert_eq!((next.session_id, next.session_epoch), (42, 1));
        let named = next.topics[0].partitions.iter().map(|at| at.partition);
        assert_eq!(named.collect::<Vec<_>>(), [2]);
        assert_eq!(next.forgotten_topics_data[0].partitions, [3]);
    }

    #[test]
    fn a_session_that_has_lost_its_last_partition_starts_afresh() {
        let mut session = FollowerFetchSession::default();
        session.request(vec![change(0, Some(0))]).unwrap();
        session.advance(42);
        assert!(session.request(vec![change(0, None)]).is_none());
        let next = session.request(vec![change(0, Some(0))]).unwrap();
        assert_eq!((next.session_id, next.session_epoch), (0, 0));
    }
}

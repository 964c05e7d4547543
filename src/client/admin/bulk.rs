//! All groups and many partitions at once, in requests of up to a thousand each.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Instant;

use foldhash::HashMap;
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestGroup;
use kafka_protocol::messages::offset_fetch_response::OffsetFetchResponseGroup;
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, DescribeGroupsRequest, GroupId, ListGroupsRequest,
    ListOffsetsRequest, OffsetFetchRequest, ShareGroupDescribeRequest,
};

use super::share_groups::{read_share_offsets, share_offsets_request};
use super::{Admin, AdminTarget, GroupInfo, GroupKind, ITEMS_PER_REQUEST, ShareOffset};
use crate::client::engine::cluster::RETRY_BACKOFF;
use crate::client::engine::wire::{EARLIEST, LATEST, text};
use crate::client::{Error, TopicPartition};
use crate::protocol::ErrorCode;

pub(crate) struct GroupOffsets {
    pub info: GroupInfo,
    /// A committed offset is a `start_offset` without a `lag`.
    pub offsets: Vec<ShareOffset>,
    /// Why its members, and perhaps its offsets, are missing.
    pub error: Option<Error>,
}

impl GroupOffsets {
    fn failed(group: &ListedGroup, error: Error) -> Self {
        Self {
            info: GroupInfo::of_listed(group),
            offsets: Vec::new(),
            error: Some(error),
        }
    }

    /// For a group of a kind that cannot be described.
    fn without_members(group: &ListedGroup, offsets: Vec<ShareOffset>) -> Self {
        let kind = &group.group_type;
        let why = format!("the members of a group of type {kind} cannot be described");
        Self {
            offsets,
            ..Self::failed(group, Error::config(why))
        }
    }
}

/// By group id. A group that a reply had an error for is left out.
type ByGroup<T> = HashMap<String, T>;

fn committed((partition, offset): (TopicPartition, i64)) -> ShareOffset {
    ShareOffset {
        partition,
        start_offset: Some(offset),
        lag: None,
    }
}

impl Admin {
    /// One group of any kind. If it does not exist, the error's code is 69.
    pub(crate) fn group_offsets(&mut self, id: &str) -> Result<GroupOffsets, Error> {
        let missing = match self.described_group_offsets(id) {
            Err(error) if error.refused_with() == Some(ErrorCode::GroupIdNotFound) => error,
            outcome => return outcome,
        };
        // Kafka answers so for a group of another kind too, and only ListGroups tells the two apart.
        let listed = self.ask_once(AdminTarget::Coordinator(id), &ListGroupsRequest::default());
        let group = (listed.iter().flat_map(|reply| &reply.groups))
            .find(|it| it.group_id.as_str() == id && !GroupKind::of_listed(it).can_be_described())
            .ok_or(missing)?;
        let offsets = self.committed_offsets(id)?.into_iter().map(committed);
        Ok(GroupOffsets::without_members(group, offsets.collect()))
    }

    fn described_group_offsets(&mut self, id: &str) -> Result<GroupOffsets, Error> {
        let info = self.group(id)?;
        let offsets = match info.kind {
            GroupKind::Share => self.share_offsets(id)?,
            _ => Vec::from_iter(self.committed_offsets(id)?.into_iter().map(committed)),
        };
        Ok(GroupOffsets {
            info,
            offsets,
            error: None,
        })
    }

    /// Ordered by id. The broker that lists a group is its coordinator, so none is looked up.
    /// A group for which `known_error` has an error is not asked about.
    pub(crate) fn all_group_offsets(
        &mut self,
        known_error: impl Fn(&str) -> Option<Error>,
    ) -> Result<Vec<GroupOffsets>, Error> {
        let mut all = BTreeMap::new();
        for (broker, mut listed) in self.listed_groups()? {
            listed.retain(|each| {
                let Some(error) = known_error(&each.group_id) else {
                    return true;
                };
                all.insert(each.group_id.to_string(), GroupOffsets::failed(each, error));
                false
            });
            listed.sort_by_key(GroupKind::of_listed);
            let same_kind =
                listed.chunk_by(|a, b| GroupKind::of_listed(a) == GroupKind::of_listed(b));
            for groups in same_kind.flat_map(|it| it.chunks(ITEMS_PER_REQUEST)) {
                let described = self.describe_listed(broker, groups)?;
                all.extend(described.into_iter().map(|it| (it.info.id.clone(), it)));
            }
        }
        Ok(all.into_values().collect())
    }

    /// `listed` are of one kind, and `broker` coordinates them.
    fn describe_listed(
        &mut self,
        broker: i32,
        listed: &[ListedGroup],
    ) -> Result<Vec<GroupOffsets>, Error> {
        let kind = GroupKind::of_listed(&listed[0]);
        let ids = Vec::from_iter(listed.iter().map(|it| it.group_id.clone()));
        let mut offsets = self.offsets_of(broker, kind, &ids).unwrap_or_default();
        let mut infos = self.infos_of(broker, kind, ids).unwrap_or_default();
        let mut groups = Vec::new();
        for each in listed {
            let id = each.group_id.as_str();
            let described = match (infos.remove(id), offsets.remove(id)) {
                (Some(info), Some(offsets)) => Ok(GroupOffsets {
                    info,
                    offsets,
                    error: None,
                }),
                (None, offsets) if !kind.can_be_described() => Ok(GroupOffsets::without_members(
                    each,
                    offsets.unwrap_or_default(),
                )),
                // It has moved or changed its kind, or the broker is too old for batches.
                _ => self.described_group_offsets(id),
            };
            groups.push(match described {
                Ok(group) => group,
                Err(error) if error.refused_with() == Some(ErrorCode::GroupIdNotFound) => continue,
                // Each further group would wait as long.
                Err(error) if error.is_transient() => return Err(error),
                Err(error) => GroupOffsets::failed(each, error),
            });
        }
        Ok(groups)
    }

    fn infos_of(
        &mut self,
        broker: i32,
        kind: GroupKind,
        ids: Vec<GroupId>,
    ) -> Result<ByGroup<GroupInfo>, Error> {
        let target = AdminTarget::Broker(broker);
        let infos: Vec<_> = match kind {
            GroupKind::Classic => {
                let request = DescribeGroupsRequest::default().with_groups(ids);
                let groups = self.ask_once(target, &request)?.groups.into_iter();
                groups.flat_map(GroupInfo::of_classic).collect()
            }
            GroupKind::Consumer => {
                let request = ConsumerGroupDescribeRequest::default().with_group_ids(ids);
                let groups = self.ask_once(target, &request)?.groups.into_iter();
                groups.flat_map(GroupInfo::of_consumer).collect()
            }
            GroupKind::Share => {
                let request = ShareGroupDescribeRequest::default().with_group_ids(ids);
                let groups = self.ask_once(target, &request)?.groups.into_iter();
                groups.flat_map(GroupInfo::of_share).collect()
            }
            GroupKind::Streams | GroupKind::Other => Vec::new(),
        };
        Ok(infos.into_iter().map(|it| (it.id.clone(), it)).collect())
    }

    fn offsets_of(
        &mut self,
        broker: i32,
        kind: GroupKind,
        ids: &[GroupId],
    ) -> Result<ByGroup<Vec<ShareOffset>>, Error> {
        let target = AdminTarget::Broker(broker);
        if kind == GroupKind::Share {
            let groups = self.ask_once(target, &share_offsets_request(ids))?.groups;
            let read = (groups.iter())
                .filter_map(|it| Some((it.group_id.to_string(), read_share_offsets(it).ok()?)));
            return Ok(read.collect());
        }
        let group = |id: &GroupId| {
            let group = OffsetFetchRequestGroup::default().with_group_id(id.clone());
            group.with_topics(None)
        };
        let request = OffsetFetchRequest::default().with_groups(ids.iter().map(group).collect());
        let groups = self.ask_once(target, &request)?.groups;
        let read =
            (groups.iter()).filter_map(|it| Some((it.group_id.to_string(), read_committed(it)?)));
        Ok(read.collect())
    }

    /// From the log start offset to the high watermark, for those of `partitions` that exist, may be
    /// described, and have a leader that answers within the timeout.
    pub(crate) fn log_ranges(
        &mut self,
        partitions: &BTreeSet<&TopicPartition>,
    ) -> Result<BTreeMap<TopicPartition, Range<i64>>, Error> {
        let deadline = Instant::now() + self.config.request_timeout;
        let mut ranges = BTreeMap::new();
        let mut wanted = Vec::from_iter(partitions.iter().copied());
        while !wanted.is_empty() {
            for (leader, led) in self.by_leader(std::mem::take(&mut wanted))? {
                for chunk in led.chunks(ITEMS_PER_REQUEST) {
                    let found = self
                        .list_offsets(leader, chunk, EARLIEST)
                        .and_then(|starts| {
                            let ends = self.list_offsets(leader, chunk, LATEST)?;
                            let range =
                                |(start, end): (Result<_, _>, Result<_, _>)| Ok(start?..end?);
                            Ok(Vec::from_iter(starts.into_iter().zip(ends).map(range)))
                        });
                    let is_silent = found.is_err() && Instant::now() >= deadline;
                    let found = found.unwrap_or_else(|error| vec![Err(error); chunk.len()]);
                    for (&each, range) in chunk.iter().zip(found) {
                        match range {
                            Ok(range) => _ = ranges.insert(each.clone(), range),
                            // A damaged log would keep every other answer waiting.
                            Err(error) if error.is_damage() => {}
                            Err(error) => wanted.extend(error.is_transient().then_some(each)),
                        }
                    }
                    if is_silent {
                        break;
                    }
                }
            }
            if wanted.is_empty() || Instant::now() + RETRY_BACKOFF >= deadline {
                break;
            }
            std::thread::sleep(RETRY_BACKOFF);
        }
        Ok(ranges)
    }

    /// Each leader's share of `partitions`, in order. One without a leader is left out.
    pub(super) fn by_leader<'a>(
        &mut self,
        mut partitions: Vec<&'a TopicPartition>,
    ) -> Result<BTreeMap<i32, Vec<&'a TopicPartition>>, Error> {
        partitions.sort();
        let topics = self.topics_named(partitions.iter().map(|it| it.topic.as_str()))?;
        let leader_of = |each: &TopicPartition| {
            let known = &topics.get(&each.topic)?.partitions;
            known.get(usize::try_from(each.partition).ok()?)?.leader
        };
        let mut led = BTreeMap::<_, Vec<_>>::new();
        for each in partitions {
            if let Some(leader) = leader_of(each) {
                led.entry(leader).or_default().push(each);
            }
        }
        Ok(led)
    }

    /// The offset of each of the sorted `partitions`.
    fn list_offsets(
        &mut self,
        leader: i32,
        partitions: &[&TopicPartition],
        timestamp: i64,
    ) -> Result<Vec<Result<i64, Error>>, Error> {
        let topics = partitions.chunk_by(|a, b| a.topic == b.topic).map(|run| {
            let partitions = run.iter().map(|each| {
                ListOffsetsPartition::default()
                    .with_partition_index(each.partition)
                    .with_timestamp(timestamp)
            });
            ListOffsetsTopic::default()
                .with_name(text(&run[0].topic))
                .with_partitions(partitions.collect())
        });
        let request = ListOffsetsRequest::default()
            .with_replica_id((-1).into())
            .with_topics(topics.collect());
        let reply = self.ask_once(AdminTarget::Broker(leader), &request)?;
        let mut answers = HashMap::default();
        for topic in &reply.topics {
            let name = topic.name.as_str();
            answers.extend((topic.partitions.iter()).map(|it| ((name, it.partition_index), it)));
        }
        let offset = |each: &&TopicPartition| {
            let answer = (answers.get(&(each.topic.as_str(), each.partition)))
                .ok_or_else(|| Error::protocol("ListOffsets left the partition out"))?;
            Error::check(answer.error_code, None).map(|()| answer.offset)
        };
        Ok(partitions.iter().map(offset).collect())
    }
}

/// `None` if the reply has an error.
fn read_committed(group: &OffsetFetchResponseGroup) -> Option<Vec<ShareOffset>> {
    let mut offsets = Vec::new();
    for topic in &group.topics {
        for each in &topic.partitions {
            Error::check(each.error_code, None).ok()?;
            let partition = TopicPartition::new(topic.name.as_str(), each.partition_index);
            let offset = each.committed_offset;
            offsets.extend((offset >= 0).then(|| committed((partition, offset))));
        }
    }
    (group.error_code == 0).then_some(offsets)
}

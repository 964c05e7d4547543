//! Topics, their settings and their offsets.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::delete_records_request::{
    DeleteRecordsPartition, DeleteRecordsTopic,
};
use kafka_protocol::messages::metadata_response::MetadataResponseTopic;
use kafka_protocol::messages::{
    CreatePartitionsRequest, CreateTopicsRequest, DeleteRecordsRequest, DeleteTopicsRequest,
};

use super::{
    Admin, AdminTarget, ConfigResource, Effect, ITEMS_PER_REQUEST, Setting, allows, check_change,
    ids, only,
};
use crate::client::engine::cluster::{RETRY_BACKOFF, metadata_request};
use crate::client::engine::wire::text;
use crate::client::engine::{ConsumerEngine, Poller};
use crate::client::{ConsumerConfig, Error, ErrorKind, IsolationLevel, Position, TopicPartition};
use crate::protocol::{ErrorCode, TopicId};
use crate::security::acl::Operation;

const BROKER_DEFAULT: i16 = -1;

/// A topic to create. What is not set is the broker's default.
#[derive(Clone, Debug)]
pub struct NewTopic {
    name: String,
    partitions: i32,
    replication_factor: i16,
    config: Vec<(String, String)>,
}

impl NewTopic {
    /// A topic of this name.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            partitions: BROKER_DEFAULT.into(),
            replication_factor: BROKER_DEFAULT,
            config: Vec::new(),
        }
    }

    /// Sets the number of partitions.
    #[must_use]
    pub fn partitions(self, partitions: i32) -> Self {
        Self { partitions, ..self }
    }

    /// Sets the number of copies of each partition.
    #[must_use]
    pub fn replication_factor(self, replication_factor: i16) -> Self {
        Self {
            replication_factor,
            ..self
        }
    }

    /// Adds one of Kafka's topic settings, such as `retention.ms`.
    #[must_use]
    pub fn config(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.config.push((name.into(), value.into()));
        self
    }

    fn request(&self, timeout_ms: i32) -> CreateTopicsRequest {
        let configs = (self.config.iter()).map(|(name, value)| {
            CreatableTopicConfig::default()
                .with_name(text(name))
                .with_value(Some(text(value)))
        });
        let creatable = CreatableTopic::default()
            .with_name(text(&self.name))
            .with_num_partitions(self.partitions)
            .with_replication_factor(self.replication_factor)
            .with_configs(configs.collect());
        CreateTopicsRequest::default()
            .with_topics(vec![creatable])
            .with_timeout_ms(timeout_ms)
    }
}

/// A topic and its partitions.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TopicInfo {
    /// Its name.
    pub name: String,
    /// Its id as Kafka's tools print it, unless the broker is too old to have one.
    pub id: Option<String>,
    /// Whether the cluster keeps it for itself.
    pub internal: bool,
    /// Ordered by index.
    pub partitions: Vec<PartitionInfo>,
}

/// Where a partition lives. Brokers are named by id.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PartitionInfo {
    /// Its number, from 0.
    pub index: i32,
    /// Its leader, if it has one.
    pub leader: Option<i32>,
    /// The brokers that keep a copy.
    pub replicas: Vec<i32>,
    /// The in-sync replicas (ISR).
    pub in_sync: Vec<i32>,
    pub(crate) leader_epoch: i32,
}

impl PartitionInfo {
    /// One without a leader does not count.
    pub(crate) fn is_under_replicated(&self) -> bool {
        self.leader.is_some() && self.in_sync.len() < self.replicas.len()
    }
}

impl TopicInfo {
    pub(crate) fn topic_partitions(&self) -> impl Iterator<Item = TopicPartition> {
        (self.partitions.iter()).map(|it| TopicPartition::new(&self.name, it.index))
    }

    fn read(topic: MetadataResponseTopic) -> Result<Self, Error> {
        Error::check(topic.error_code, None)?;
        let mut partitions: Vec<_> = (topic.partitions.iter())
            .map(|partition| PartitionInfo {
                index: partition.partition_index,
                leader: Some(*partition.leader_id).filter(|id| *id >= 0),
                replicas: ids(&partition.replica_nodes),
                in_sync: ids(&partition.isr_nodes),
                leader_epoch: partition.leader_epoch,
            })
            .collect();
        partitions.sort_by_key(|partition| partition.index);
        Ok(Self {
            name: topic.name.unwrap_or_default().to_string(),
            id: (!topic.topic_id.is_nil()).then(|| TopicId(topic.topic_id).to_string()),
            internal: topic.is_internal,
            partitions,
        })
    }
}

fn about(name: &str) -> impl Fn(Error) -> Error {
    move |error| error.about(format_args!("topic {name}"))
}

impl Admin {
    /// All topics, ordered by name.
    pub fn topics(&mut self) -> Result<Vec<TopicInfo>, Error> {
        let request = metadata_request(None::<std::iter::Empty<_>>);
        let reply = self.call(AdminTarget::Any, Effect::Idempotent, &request, Ok)?;
        // A topic that is being created or deleted is listed with an error.
        let mut topics: Vec<_> = reply.topics.into_iter().flat_map(TopicInfo::read).collect();
        topics.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(topics)
    }

    /// Those of `names` that exist and may be described.
    pub(crate) fn topics_named<'a>(
        &mut self,
        names: impl Iterator<Item = &'a str>,
    ) -> Result<BTreeMap<String, TopicInfo>, Error> {
        let topics = self
            .metadata_of(names, false)?
            .into_iter()
            .flat_map(TopicInfo::read);
        Ok(topics.map(|topic| (topic.name.clone(), topic)).collect())
    }

    /// Those of `names` that this user may not read. Unlike a fetch, this puts no denial in a
    /// broker's log.
    pub(crate) fn unreadable_topics<'a>(
        &mut self,
        names: impl Iterator<Item = &'a str>,
    ) -> Result<BTreeSet<String>, Error> {
        let topics = match self.metadata_of(names, true) {
            Err(error) if error.kind() == ErrorKind::Unsupported => Vec::new(),
            topics => topics?,
        };
        let denied = (topics.into_iter())
            .filter(|it| !allows(it.topic_authorized_operations, Operation::Read));
        Ok(denied.filter_map(|it| Some(it.name?.to_string())).collect())
    }

    fn metadata_of<'a>(
        &mut self,
        names: impl Iterator<Item = &'a str>,
        with_operations: bool,
    ) -> Result<Vec<MetadataResponseTopic>, Error> {
        let mut topics = Vec::new();
        for names in Vec::from_iter(BTreeSet::from_iter(names)).chunks(ITEMS_PER_REQUEST) {
            let request = metadata_request(Some(names.iter().copied()))
                .with_include_topic_authorized_operations(with_operations);
            topics.extend(
                self.call(AdminTarget::Any, Effect::Idempotent, &request, Ok)?
                    .topics,
            );
        }
        Ok(topics)
    }

    /// The first, if the topic exists, may be described, and has one.
    pub(crate) fn leaderless_partition(
        &mut self,
        topic: &str,
    ) -> Result<Option<TopicPartition>, Error> {
        let found = self.topics_named([topic].into_iter())?;
        let mut partitions = found.values().flat_map(|it| &it.partitions);
        let down = partitions.find(|it| it.leader.is_none());
        Ok(down.map(|it| TopicPartition::new(topic, it.index)))
    }

    /// One topic. If it does not exist, the error's [code](Error::code) is 3.
    pub fn topic(&mut self, name: &str) -> Result<TopicInfo, Error> {
        let request = metadata_request(Some([name].into_iter()));
        self.call(AdminTarget::Any, Effect::Idempotent, &request, |reply| {
            TopicInfo::read(only(reply.topics)?)
        })
        .map_err(about(name))
    }

    /// Creates a topic, and waits until each partition has a leader. If it exists, the error's
    /// [code](Error::code) is 36.
    pub fn create_topic(&mut self, topic: &NewTopic) -> Result<(), Error> {
        let request = topic.request(self.timeout_ms());
        self.call(
            AdminTarget::Controller,
            Effect::NotIdempotent,
            &request,
            |reply| {
                only(reply.topics).and_then(|result| {
                    check_change(result.error_code, result.error_message.as_deref())
                })
            },
        )
        .map_err(about(&topic.name))?;
        self.await_leaders(&topic.name, 0)
    }

    /// Asks whether the topic could be created. Returns the numbers of partitions and replicas that
    /// it would get, unless the broker is too old to say.
    pub(crate) fn validate_topic(
        &mut self,
        topic: &NewTopic,
    ) -> Result<Option<(usize, usize)>, Error> {
        let request = topic.request(self.timeout_ms()).with_validate_only(true);
        self.call(
            AdminTarget::Controller,
            Effect::Idempotent,
            &request,
            |reply| {
                let result = only(reply.topics)?;
                Error::check(result.error_code, result.error_message.as_deref())?;
                let partitions = usize::try_from(result.num_partitions).ok();
                Ok(partitions.zip(usize::try_from(result.replication_factor).ok()))
            },
        )
    }

    /// Raises a topic's number of partitions to `partitions`. Keys will map to other partitions
    /// than before.
    pub fn grow_topic(&mut self, name: &str, partitions: i32) -> Result<(), Error> {
        let before = self.topic(name)?.partitions.len();
        let topic = CreatePartitionsTopic::default()
            .with_name(text(name))
            .with_count(partitions)
            .with_assignments(None);
        let request = CreatePartitionsRequest::default()
            .with_topics(vec![topic])
            .with_timeout_ms(self.timeout_ms());
        self.call(
            AdminTarget::Controller,
            Effect::NotIdempotent,
            &request,
            |reply| {
                only(reply.results).and_then(|result| {
                    check_change(result.error_code, result.error_message.as_deref())
                })
            },
        )
        .map_err(about(name))?;
        self.await_leaders(name, before)
    }

    /// Brokers learn of a change some time after the controller has made it.
    fn await_leaders(&mut self, name: &str, first_new: usize) -> Result<(), Error> {
        let deadline = Instant::now() + self.config.request_timeout;
        while Instant::now() < deadline {
            let partitions = match self.topic(name) {
                Err(error) if error.is_unknown_topic() => Vec::new(),
                outcome => outcome?.partitions,
            };
            if partitions.len() > first_new
                && partitions[first_new..]
                    .iter()
                    .all(|partition| partition.leader.is_some())
            {
                return Ok(());
            }
            std::thread::sleep(RETRY_BACKOFF);
        }
        Err(about(name)(Error::timeout(
            "waiting for the leaders of the new partitions",
            None,
        )))
    }

    /// Deletes a topic and all its records.
    pub fn delete_topic(&mut self, name: &str) -> Result<(), Error> {
        let request = DeleteTopicsRequest::default()
            .with_topic_names(vec![text(name)])
            .with_timeout_ms(self.timeout_ms());
        self.call(
            AdminTarget::Controller,
            Effect::NotIdempotent,
            &request,
            |reply| {
                only(reply.responses).and_then(|result| {
                    check_change(result.error_code, result.error_message.as_deref())
                })
            },
        )
        .map_err(about(name))
    }

    /// All settings of a topic, ordered by name.
    pub fn topic_config(&mut self, name: &str) -> Result<Vec<Setting>, Error> {
        self.config(ConfigResource::Topic(name))
    }

    /// Changes the named settings of a topic, all or none. A value of `None` returns a setting to
    /// the broker's default.
    pub fn alter_topic_config(
        &mut self,
        name: &str,
        changes: &[(&str, Option<&str>)],
    ) -> Result<(), Error> {
        self.change_config(ConfigResource::Topic(name), changes)
    }

    /// Deletes each partition's records before its offset. After an error, those of other partitions
    /// may be gone.
    pub(crate) fn delete_records(
        &mut self,
        before: &BTreeMap<&TopicPartition, i64>,
    ) -> Result<(), Error> {
        let by_leader = self.by_leader(before.keys().copied().collect())?;
        if by_leader.values().map(Vec::len).sum::<usize>() < before.len() {
            return Err(Error::refusal(ErrorCode::LeaderNotAvailable, None));
        }
        for (leader, led) in by_leader {
            for chunk in led.chunks(ITEMS_PER_REQUEST) {
                let topics = chunk.chunk_by(|a, b| a.topic == b.topic).map(|run| {
                    let partitions = run.iter().map(|each| {
                        DeleteRecordsPartition::default()
                            .with_partition_index(each.partition)
                            .with_offset(before[each])
                    });
                    DeleteRecordsTopic::default()
                        .with_name(text(&run[0].topic))
                        .with_partitions(partitions.collect())
                });
                let request = DeleteRecordsRequest::default()
                    .with_topics(topics.collect())
                    .with_timeout_ms(self.timeout_ms());
                self.call(
                    AdminTarget::Broker(leader),
                    Effect::Idempotent,
                    &request,
                    |reply| {
                        reply.topics.iter().try_for_each(|topic| {
                            topic.partitions.iter().try_for_each(|each| {
                                let is_refused =
                                    each.error_code == ErrorCode::PolicyViolation.code();
                                let why = is_refused
                                    .then_some("the topic's cleanup.policy must include delete");
                                Error::check(each.error_code, why)
                                    .map_err(|error| error.at(&topic.name, each.partition_index))
                            })
                        })
                    },
                )?;
            }
        }
        Ok(())
    }

    /// The offset of `position` in each of `partitions`, in their order.
    pub fn offsets(
        &mut self,
        partitions: &[TopicPartition],
        position: Position,
    ) -> Result<Vec<i64>, Error> {
        self.offsets_under(IsolationLevel::ReadUncommitted, partitions, position)
    }

    /// [`Self::offsets`], as a consumer with this isolation level finds them.
    pub(crate) fn offsets_under(
        &mut self,
        isolation_level: IsolationLevel,
        partitions: &[TopicPartition],
        position: Position,
    ) -> Result<Vec<i64>, Error> {
        let mut config = ConsumerConfig::new(self.config.clone());
        config.isolation_level = isolation_level;
        let mut poller = Poller::new()?;
        let mut engine = ConsumerEngine::new(&mut poller, config)?.without_fetching();
        engine.assign_all(&mut poller, partitions.iter().map(|it| (it, position)))?;
        partitions
            .iter()
            .map(|each| engine.await_position(&mut poller, &each.topic, each.partition))
            .collect()
    }
}

//! What a broker says of its directories and the replicas in them.

use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use kafka_protocol::messages::alter_replica_log_dirs_request::{
    AlterReplicaLogDir, AlterReplicaLogDirTopic,
};
use kafka_protocol::messages::describe_log_dirs_request::DescribableLogDirTopic;
use kafka_protocol::messages::{
    AlterReplicaLogDirsRequest, DescribeLogDirsRequest, DescribeLogDirsResponse,
};

use super::{Admin, AdminTarget, Effect, TopicInfo, only};
use crate::client::engine::wire::text;
use crate::client::{Error, TopicPartition};
use crate::protocol::{DAMAGED_REPLICAS_TAG, TRAFFIC_TAG};

const LIVE_BROKER_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct LogDirUse {
    pub path: String,
    pub is_online: bool,
    /// The total and the usable bytes of its file system.
    pub space: Option<(u64, u64)>,
    pub replicas: Vec<ReplicaUse>,
    /// The unfinished copies of replicas that are moving here from another directory.
    pub arriving: Vec<ReplicaUse>,
}

pub(crate) struct ReplicaUse {
    pub partition: TopicPartition,
    pub size_bytes: u64,
    /// Bytes a second. Only Hayase reports these two.
    pub write_rate: u64,
    pub read_rate: u64,
}

impl Admin {
    /// Asks about no replica, in one short attempt: a broker that has died a moment ago still counts
    /// as live.
    fn probe_log_dirs(&mut self, id: i32) -> Result<DescribeLogDirsResponse, Error> {
        let request = DescribeLogDirsRequest::default().with_topics(Some(Vec::new()));
        let deadline = Instant::now() + self.config.request_timeout.min(LIVE_BROKER_TIMEOUT);
        let link = self.route(AdminTarget::Broker(id), deadline)?;
        let reply = self.exchange(link, Effect::Idempotent, &request, deadline)?;
        Error::check(reply.error_code, None).map(|()| reply)
    }

    /// The replicas on one live broker that are damaged or offline. Only Hayase reports them.
    pub(crate) fn damaged_replicas(&mut self, id: i32) -> Result<Vec<TopicPartition>, Error> {
        let reply = self.probe_log_dirs(id)?;
        let lists = (reply.results.iter())
            .filter_map(|directory| directory.unknown_tagged_fields.get(&DAMAGED_REPLICAS_TAG));
        let names = lists.flat_map(|list| str::from_utf8(list).unwrap_or_default().lines());
        let parse = |name: &str| {
            let (topic, index) = name.rsplit_once('-')?;
            Some(TopicPartition::new(topic, index.parse().ok()?))
        };
        Ok(names.filter_map(parse).collect())
    }

    /// The directories of one broker that are online.
    pub(crate) fn log_dirs(&mut self, id: i32) -> Result<Vec<LogDirUse>, Error> {
        let (target, request) = (AdminTarget::Broker(id), log_dirs_request(None));
        let dirs = self.call(target, Effect::Idempotent, &request, read_log_dirs);
        let dirs = dirs.map_err(|error| error.about(format_args!("broker {id}")))?;
        Ok(dirs.into_iter().filter(|dir| dir.is_online).collect())
    }

    /// All directories of one broker, with the replicas of one topic or of all. There are no retries,
    /// and only a broker that answers a probe gets the whole timeout.
    pub(crate) fn log_dirs_once(
        &mut self,
        id: i32,
        only: Option<&TopicInfo>,
    ) -> Result<Vec<LogDirUse>, Error> {
        let reply = (self.probe_log_dirs(id))
            .and_then(|_| self.ask_once(AdminTarget::Broker(id), &log_dirs_request(only)));
        (reply.and_then(read_log_dirs)).map_err(|error| error.about(format_args!("broker {id}")))
    }

    /// Starts moving a broker's replica to another of its directories.
    pub(crate) fn move_to_dir(
        &mut self,
        id: i32,
        partition: &TopicPartition,
        path: &str,
    ) -> Result<(), Error> {
        let topic = AlterReplicaLogDirTopic::default()
            .with_name(text(&partition.topic))
            .with_partitions(vec![partition.partition]);
        let dir = AlterReplicaLogDir::default()
            .with_path(text(path))
            .with_topics(vec![topic]);
        let request = AlterReplicaLogDirsRequest::default().with_dirs(vec![dir]);
        self.call(
            AdminTarget::Broker(id),
            Effect::Idempotent,
            &request,
            |reply| Error::check(only(only(reply.results)?.partitions)?.error_code, None),
        )
        .map_err(|error| error.at(&partition.topic, partition.partition))
    }
}

fn log_dirs_request(only: Option<&TopicInfo>) -> DescribeLogDirsRequest {
    let topics = only.map(|topic| {
        let numbers = topic.partitions.iter().map(|it| it.index).collect();
        let asked = DescribableLogDirTopic::default().with_topic(text(&topic.name));
        vec![asked.with_partitions(numbers)]
    });
    let mut request = DescribeLogDirsRequest::default().with_topics(topics);
    (request.unknown_tagged_fields).insert(TRAFFIC_TAG, Bytes::new());
    request
}

fn read_log_dirs(reply: DescribeLogDirsResponse) -> Result<Vec<LogDirUse>, Error> {
    Error::check(reply.error_code, None)?;
    let described = reply.results.into_iter().map(|mut dir| {
        let mut rates = (dir.unknown_tagged_fields.remove(&TRAFFIC_TAG)).unwrap_or_default();
        let (mut replicas, mut arriving) = (Vec::new(), Vec::new());
        for topic in &dir.topics {
            for each in &topic.partitions {
                let [write_rate, read_rate] = [(); 2].map(|()| rates.try_get_u64().unwrap_or(0));
                let list = if each.is_future_key {
                    &mut arriving
                } else {
                    &mut replicas
                };
                list.push(ReplicaUse {
                    partition: TopicPartition::new(topic.name.as_str(), each.partition_index),
                    size_bytes: each.partition_size.try_into().unwrap_or(0),
                    write_rate,
                    read_rate,
                });
            }
        }
        let known = |bytes: i64| u64::try_from(bytes).ok();
        LogDirUse {
            path: dir.log_dir.to_string(),
            is_online: dir.error_code == 0,
            space: known(dir.total_bytes).zip(known(dir.usable_bytes)),
            replicas,
            arriving,
        }
    });
    Ok(described.collect())
}

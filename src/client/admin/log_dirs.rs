//! What a broker says of its directories and the replicas in them. Only the command line uses this.

use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use kafka_protocol::messages::DescribeLogDirsRequest;

use super::{Admin, AdminTarget, Effect};
use crate::client::{Error, TopicPartition};
use crate::protocol::{DAMAGED_REPLICAS_TAG, TRAFFIC_TAG};

const LIVE_BROKER_TIMEOUT: Duration = Duration::from_secs(5);

/// A directory that is online.
pub(crate) struct LogDirUse {
    /// The total and the usable bytes of its file system.
    pub space: Option<(u64, u64)>,
    pub replicas: Vec<ReplicaUse>,
}

pub(crate) struct ReplicaUse {
    pub partition: TopicPartition,
    pub size_bytes: u64,
    /// Bytes a second. Only Hayase reports these two.
    pub write_rate: u64,
    pub read_rate: u64,
}

impl Admin {
    /// The replicas on one live broker that are damaged or offline. Only Hayase reports them.
    pub(crate) fn damaged_replicas(&mut self, id: i32) -> Result<Vec<TopicPartition>, Error> {
        let request = DescribeLogDirsRequest::default().with_topics(Some(Vec::new()));
        // One attempt: a broker that has died a moment ago still counts as live.
        let deadline = Instant::now() + self.config.request_timeout.min(LIVE_BROKER_TIMEOUT);
        let link = self.route(AdminTarget::Broker(id), deadline)?;
        let reply = self.exchange(link, Effect::Idempotent, &request, deadline)?;
        Error::check(reply.error_code, None)?;
        let lists = (reply.results.iter())
            .filter_map(|directory| directory.unknown_tagged_fields.get(&DAMAGED_REPLICAS_TAG));
        let names = lists.flat_map(|list| str::from_utf8(list).unwrap_or_default().lines());
        let parse = |name: &str| {
            let (topic, index) = name.rsplit_once('-')?;
            Some(TopicPartition::new(topic, index.parse().ok()?))
        };
        Ok(names.filter_map(parse).collect())
    }

    pub(crate) fn log_dirs(&mut self, id: i32) -> Result<Vec<LogDirUse>, Error> {
        let mut request = DescribeLogDirsRequest::default().with_topics(None);
        (request.unknown_tagged_fields).insert(TRAFFIC_TAG, Bytes::new());
        let target = AdminTarget::Broker(id);
        let dirs = self.call(target, Effect::Idempotent, &request, |reply| {
            Error::check(reply.error_code, None).map(|()| reply.results)
        });
        let dirs = dirs.map_err(|error| error.about(format_args!("broker {id}")))?;
        let online = dirs.into_iter().filter(|dir| dir.error_code == 0);
        let described = online.map(|mut dir| {
            let mut rates = (dir.unknown_tagged_fields.remove(&TRAFFIC_TAG)).unwrap_or_default();
            let mut replicas = Vec::new();
            for topic in &dir.topics {
                for each in &topic.partitions {
                    let [write_rate, read_rate] =
                        [(); 2].map(|()| rates.try_get_u64().unwrap_or(0));
                    replicas.extend((!each.is_future_key).then(|| ReplicaUse {
                        partition: TopicPartition::new(topic.name.as_str(), each.partition_index),
                        size_bytes: each.partition_size.try_into().unwrap_or(0),
                        write_rate,
                        read_rate,
                    }));
                }
            }
            let known = |bytes: i64| u64::try_from(bytes).ok();
            let space = known(dir.total_bytes).zip(known(dir.usable_bytes));
            LogDirUse { space, replicas }
        });
        Ok(described.collect())
    }
}

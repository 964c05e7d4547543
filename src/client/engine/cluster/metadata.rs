//! Metadata refresh: when to send a Metadata request, and how to apply its response or error.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{MetadataRequest, MetadataResponse};

use super::super::connection::MAX_BACKOFF;
use super::super::topics::TopicKey;
use super::super::wire::{self, ResponseFrame};
use super::{ClusterClient, LinkId, METADATA_MAX_AGE, RETRY_BACKOFF, RequestTag};
use crate::client::{Error, ErrorKind};
use crate::protocol::NodeId;

impl<T> ClusterClient<T> {
    pub(in crate::client::engine) fn topic(&mut self, name: &str) -> TopicKey {
        self.topics.find(name).unwrap_or_else(|| {
            self.refresh_metadata();
            self.wake();
            // A new topic skips the backoff between Metadata requests.
            self.metadata_at = None;
            self.topics.add(name)
        })
    }

    /// The keys of a subscription's topics. Fails if one of them is known to be unreadable.
    pub(in crate::client::engine) fn subscription(
        &mut self,
        names: &BTreeSet<String>,
    ) -> Result<Vec<TopicKey>, Error> {
        if names.is_empty() {
            return Err(Error::config("a subscription needs at least one topic"));
        }
        let look_up = |name: &String| {
            let key = self.topic(name);
            self.partition_count(key).map(|_| key)
        };
        names.iter().map(look_up).collect()
    }

    /// Requests a refresh. Returns the first metadata version that will be newer than this call.
    pub(in crate::client::engine) fn refresh_metadata(&mut self) -> u64 {
        self.auth_error = None;
        if !std::mem::replace(&mut self.metadata_wanted, true) {
            self.wake();
        }
        self.metadata_version + 1 + u64::from(self.metadata_in_flight)
    }

    /// Whether the metadata has reached `version`. If not, requests a refresh.
    pub(in crate::client::engine) fn has_metadata(&mut self, version: u64) -> Result<bool, Error> {
        if self.metadata_version >= version {
            return Ok(true);
        }
        if let Some(auth_error) = &self.auth_error {
            return Err(auth_error.clone());
        }
        self.refresh_unless_in_flight();
        Ok(false)
    }

    /// Requests a refresh unless one is in flight. The caller asks again if that one is not enough.
    fn refresh_unless_in_flight(&mut self) {
        if !self.metadata_in_flight {
            self.refresh_metadata();
        }
    }

    /// Clears a stale authentication error, so that the caller waits for a new attempt instead of
    /// failing with an error that may be hours old.
    fn clear_stale_auth_error(&mut self) {
        let is_old = |at: Instant| at.elapsed() > MAX_BACKOFF;
        if self.auth_error.is_some() && self.metadata_at.is_some_and(is_old) {
            self.topics.clear_auth_errors();
            self.refresh_metadata();
        }
    }

    /// `None` until the topic is known, in which case this requests a refresh.
    pub(in crate::client::engine) fn partition_count(
        &mut self,
        topic: TopicKey,
    ) -> Result<Option<i32>, Error> {
        let known = &self.topics[topic];
        if known.error.is_none() && !known.leaders.is_empty() {
            return Ok(Some(known.leaders.len() as i32));
        }
        self.clear_stale_auth_error();
        let error = self.topics[topic].error.clone();
        self.refresh_unless_in_flight();
        match error {
            Some(error) if !error.is_transient() => return Err(error),
            Some(error) => self.last_error = Some(error),
            None => {}
        }
        Ok(None)
    }

    pub(in crate::client::engine) fn no_such_partition(
        &self,
        topic: TopicKey,
        partition: i32,
    ) -> Error {
        let known = &self.topics[topic];
        Error::no_such_partition(&known.name, partition, known.leaders.len())
    }

    /// The link to a partition's leader, and the leader epoch. Requests a refresh if there is no
    /// leader.
    pub(in crate::client::engine) fn leader(
        &mut self,
        topic: TopicKey,
        partition: i32,
    ) -> Option<(LinkId, i32)> {
        let found = self.topics[topic]
            .leader(partition)
            .and_then(|(node, epoch)| {
                let (_, link) = self.brokers.iter().find(|(broker, _)| *broker == node)?;
                Some((*link, epoch))
            });
        if found.is_none() {
            self.clear_stale_auth_error();
            self.metadata_wanted = true;
        }
        found
    }

    /// Sends a Metadata request if one is due. Returns when to check again.
    pub(super) fn send_metadata_if_due(&mut self, now: Instant) -> Instant {
        let pause = if self.metadata_wanted {
            RETRY_BACKOFF
        } else if self.auth_error.is_some() {
            return now + METADATA_MAX_AGE;
        } else {
            METADATA_MAX_AGE
        };
        let due = self.metadata_at.map_or(now, |at| at + pause);
        if due > now && !self.metadata_in_flight {
            return due;
        }
        if !self.metadata_in_flight && self.ensure_connected(LinkId::ANY) {
            let names = self
                .topics
                .iter()
                .filter(|topic| topic.valid)
                .map(|topic| topic.name.as_str());
            // A response does not say that it auto-created a topic, so creation is allowed only
            // after a topic was found missing.
            let creates = self.create_topics && self.topics.iter().any(|topic| topic.is_missing);
            let request = metadata_request(Some(names)).with_allow_auto_topic_creation(creates);
            self.send_tagged(
                LinkId::ANY,
                RequestTag::Metadata,
                Duration::ZERO,
                now,
                (self.version_of::<MetadataRequest>(LinkId::ANY)).map(|it| (it, request)),
            );
            (
                self.metadata_wanted,
                self.metadata_in_flight,
                self.metadata_at,
            ) = (false, true, Some(now));
        }
        // Until then, the connection's events and timeouts wake the engine.
        now + METADATA_MAX_AGE
    }

    pub(super) fn on_metadata(&mut self, outcome: Result<ResponseFrame, Error>, now: Instant) {
        self.metadata_in_flight = false;
        if let Err(error) =
            outcome.and_then(|body| self.apply(&body.decode::<MetadataRequest>()?, now))
        {
            if !error.is_transient() {
                self.disconnect(LinkId::ANY);
                self.rotate();
            }
            if error.kind() == ErrorKind::Authentication {
                self.topics.fail_unknown(&error);
                self.auth_error = Some(error.clone());
            } else {
                self.metadata_wanted = true;
            }
            self.last_error = Some(error);
        }
    }

    fn apply(&mut self, reply: &MetadataResponse, now: Instant) -> Result<(), Error> {
        if reply.brokers.is_empty() {
            self.rotate();
            return Err(Error::new(ErrorKind::Io, "the cluster has no live broker"));
        }
        self.brokers.clear();
        for broker in &reply.brokers {
            let link = self.link_to(*broker.node_id, &broker.host, broker.port, now);
            self.brokers.push((NodeId(*broker.node_id), link));
        }
        reply
            .topics
            .iter()
            .for_each(|topic| self.topics.update(topic));
        self.metadata_version += 1;
        self.auth_error = None;
        self.consecutive_failures = 0;
        Ok(())
    }
}

/// Asks about the named topics, or with `None` about all, and creates none.
pub(in crate::client) fn metadata_request<'a>(
    names: Option<impl Iterator<Item = &'a str>>,
) -> MetadataRequest {
    let topic = |name| MetadataRequestTopic::default().with_name(Some(wire::text(name)));
    MetadataRequest::default()
        .with_topics(names.map(|names| names.map(topic).collect()))
        .with_allow_auto_topic_creation(false)
}

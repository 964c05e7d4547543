//! When a client asks for metadata, and what it does with the answer or the refusal.

use std::time::{Duration, Instant};

use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{MetadataRequest, MetadataResponse};

use super::super::connection::LONGEST_BACKOFF;
use super::super::topics::TopicKey;
use super::super::wire::{self, Body};
use super::{Cluster, Link, METADATA_MAX_AGE, RETRY_PAUSE, Tag};
use crate::client::{Error, ErrorKind};
use crate::protocol::NodeId;

impl<T> Cluster<T> {
    pub(in crate::client::engine) fn topic(&mut self, name: &str) -> TopicKey {
        self.topics.find(name).unwrap_or_else(|| {
            self.refresh_metadata();
            self.wake();
            // A new name need not wait out the pause between look-ups.
            self.metadata_at = None;
            self.topics.add(name)
        })
    }

    /// Returns the metadata version from which on the metadata is newer than this call.
    pub(in crate::client::engine) fn refresh_metadata(&mut self) -> u64 {
        self.refusal = None;
        if !std::mem::replace(&mut self.metadata_wanted, true) {
            self.wake();
        }
        self.metadata_version + 1 + u64::from(self.metadata_in_flight)
    }

    /// Whether the metadata has reached that version. Asking keeps the look-ups going.
    pub(in crate::client::engine) fn has_metadata(&mut self, version: u64) -> Result<bool, Error> {
        if self.metadata_version >= version {
            return Ok(true);
        }
        if let Some(refusal) = &self.refusal {
            return Err(refusal.clone());
        }
        self.keep_looking_up();
        Ok(false)
    }

    /// For a caller that asks again if the look-up in flight does not bring what it needs.
    fn keep_looking_up(&mut self) {
        if !self.metadata_in_flight {
            self.refresh_metadata();
        }
    }

    /// Has the caller wait for a new attempt, and not fail with a refusal that may be hours old.
    fn forget_old_refusal(&mut self) {
        let is_old = |at: Instant| at.elapsed() > LONGEST_BACKOFF;
        if self.refusal.is_some() && self.metadata_at.is_some_and(is_old) {
            self.topics.forget_refusals();
            self.refresh_metadata();
        }
    }

    /// `None` until the topic is known. Asking keeps the look-ups going.
    pub(in crate::client::engine) fn partition_count(
        &mut self,
        topic: TopicKey,
    ) -> Result<Option<i32>, Error> {
        let known = &self.topics[topic];
        if known.error.is_none() && !known.leaders.is_empty() {
            return Ok(Some(known.leaders.len() as i32));
        }
        self.forget_old_refusal();
        let error = self.topics[topic].error.clone();
        self.keep_looking_up();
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
        let message = format!(
            "no such partition; the topic has {}, counted from 0",
            known.leaders.len()
        );
        Error::new(ErrorKind::UnknownPartition, message).at(&known.name, partition)
    }

    /// The link to a partition's leader and that leader's epoch. Without one, it asks again.
    pub(in crate::client::engine) fn leader(
        &mut self,
        topic: TopicKey,
        partition: i32,
    ) -> Option<(Link, i32)> {
        let found = self.topics[topic]
            .leader(partition)
            .and_then(|(node, epoch)| {
                let (_, link) = self.brokers.iter().find(|(broker, _)| *broker == node)?;
                Some((*link, epoch))
            });
        if found.is_none() {
            self.forget_old_refusal();
            self.metadata_wanted = true;
        }
        found
    }

    /// Returns when metadata next needs attention.
    pub(super) fn look_up_metadata(&mut self, now: Instant) -> Instant {
        let pause = if self.metadata_wanted {
            RETRY_PAUSE
        } else if self.refusal.is_some() {
            return now + METADATA_MAX_AGE;
        } else {
            METADATA_MAX_AGE
        };
        let due = self.metadata_at.map_or(now, |at| at + pause);
        if due > now && !self.metadata_in_flight {
            return due;
        }
        if !self.metadata_in_flight && self.demand(Link::ANY) {
            let names = self
                .topics
                .iter()
                .filter(|topic| topic.valid)
                .map(|topic| topic.name.as_str());
            // A reply does not say that it created a topic, so each is first found to be missing.
            let creates = self.create_topics && self.topics.iter().any(|topic| topic.is_missing);
            let request = metadata_request(Some(names)).with_allow_auto_topic_creation(creates);
            self.send_tagged(Link::ANY, Tag::Metadata, Duration::ZERO, now, |_| request);
            (
                self.metadata_wanted,
                self.metadata_in_flight,
                self.metadata_at,
            ) = (false, true, Some(now));
        }
        // Until then the connection's events and time-outs bring the turns.
        now + METADATA_MAX_AGE
    }

    pub(super) fn end_look_up(&mut self, outcome: Result<Body, Error>, now: Instant) {
        self.metadata_in_flight = false;
        if let Err(error) =
            outcome.and_then(|body| self.apply(&body.decode::<MetadataRequest>()?, now))
        {
            if !error.is_transient() {
                self.disconnect(Link::ANY);
                self.rotate();
            }
            if error.kind() == ErrorKind::Authentication {
                self.topics.fail_unknown(&error);
                self.refusal = Some(error.clone());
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
        self.refusal = None;
        self.fruitless = 0;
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

//! The producer's turn: applying responses, and draining ready batches into Produce requests.

use std::time::{Duration, Instant};

use kafka_protocol::messages::{InitProducerIdRequest, ProduceRequest};

use super::super::cluster::{LinkId, RETRY_BACKOFF};
use super::super::connection::Expect;
use super::super::wire::ResponseFrame;
use super::super::{Poller, no_later_than};
use super::ProducerEngine;
use super::batch::ProducerIdentity;
use super::queue::PartitionQueue;
use super::request::{self, ProducerRequest, RequestBatch};
use crate::client::{Acks, Error, ErrorKind};
use crate::protocol::ProducerId;

/// The request that is being gathered for one broker.
#[derive(Default)]
pub(super) struct RequestBuilder {
    parts: Vec<RequestBatch>,
    size_bytes: usize,
    /// A batch's linger has ended. Others for the same broker go with it, or a producer with many
    /// partitions would send a request for each.
    lingered: bool,
}

impl ProducerEngine {
    /// Reads what has arrived and writes what is ready, without blocking.
    pub(crate) fn drive(&mut self, poller: &mut Poller, now: Instant) {
        if self.cluster.is_quiet(poller, now) {
            return;
        }
        self.cluster.receive(poller, now);
        while let Some((sent, reply)) = self.cluster.next_reply(now) {
            match sent {
                ProducerRequest::InitProducerId => self.on_identity(reply, now),
                ProducerRequest::Batches(link, parts) => self.on_produced(link, parts, reply, now),
                ProducerRequest::Transaction => self.on_transaction_reply(reply, now),
            }
        }
        self.forming
            .resize_with(self.cluster.link_count(), RequestBuilder::default);
        let mut due = None;
        self.check_queues(now, &mut due);
        if self.check_transaction().is_err() {
            // A batch that has just expired fails those of the queues before its own, too.
            self.check_queues(now, &mut due);
        }
        while self.gather(now, &mut due) {
            self.send_gathered(now);
        }
        self.forming
            .iter_mut()
            .for_each(|forming| forming.lingered = false);
        match &mut self.transactions {
            Some(manager) => {
                manager.drive(&mut self.cluster, !self.listed.is_empty(), now, &mut due)
            }
            None => self.ask_for_identity(now, &mut due),
        }
        if self.cluster.donate_metadata_socket(poller) {
            due = Some(now);
        }
        self.cluster.transmit(poller, now, due);
    }

    fn on_transaction_reply(&mut self, reply: Result<ResponseFrame, Error>, now: Instant) {
        let Some(manager) = &mut self.transactions else {
            return;
        };
        manager.on_reply(&mut self.cluster, reply, now);
        if self.identity != manager.identity() {
            self.identity = manager.identity();
            self.queues
                .iter_mut()
                .for_each(PartitionQueue::forget_identity);
        }
    }

    fn ask_for_identity(&mut self, now: Instant, due: &mut Option<Instant>) {
        let needed = self.config.idempotent && self.identity.is_none() && !self.listed.is_empty();
        let Some(at) = self.ask_identity_at.filter(|_| needed) else {
            return;
        };
        if now < at {
            no_later_than(due, at);
        } else if let Some(link) = self.ready_leader() {
            self.ask_identity_at = None;
            let request = InitProducerIdRequest::default().with_transactional_id(None);
            self.cluster.send(
                link,
                ProducerRequest::InitProducerId,
                Duration::ZERO,
                now,
                |_| request,
            );
        }
    }

    /// Any broker serves InitProducerId, and using one that has batches waiting saves a connection.
    fn ready_leader(&mut self) -> Option<LinkId> {
        self.listed.iter().find_map(|&index| {
            let queue = &self.queues[index];
            let (link, _) = self.cluster.leader(queue.topic, queue.partition)?;
            self.cluster.ensure_connected(link).then_some(link)
        })
    }

    fn on_identity(&mut self, reply: Result<ResponseFrame, Error>, now: Instant) {
        self.ask_identity_at = Some(now + RETRY_BACKOFF);
        let identity = reply
            .and_then(ResponseFrame::decode::<InitProducerIdRequest>)
            .and_then(|reply| {
                Error::check(reply.error_code, None)?;
                Ok(ProducerIdentity {
                    id: ProducerId(*reply.producer_id),
                    epoch: reply.producer_epoch,
                    is_transactional: false,
                })
            });
        match identity.map_err(|error| error.about("cannot get a producer id")) {
            Ok(identity) => self.identity = Some(identity),
            Err(error) if error.is_transient() => self.cluster.set_last_error(Some(&error)),
            Err(error) => {
                let waiting = self.queues.iter_mut().filter(|queue| !queue.has_identity());
                waiting.for_each(|queue| queue.abandon(&error));
            }
        }
    }

    fn on_produced(
        &mut self,
        link: LinkId,
        mut parts: Vec<RequestBatch>,
        reply: Result<ResponseFrame, Error>,
        now: Instant,
    ) {
        let malformed = || Error::protocol("the reply to Produce is malformed");
        let unmentioned = reply.and_then(|body| match self.config.acks {
            Acks::None => Ok(0),
            _ => request::read(&body.bytes, body.version, &self.cluster.topics, &mut parts)
                .ok_or_else(malformed),
        });
        self.cluster.set_last_error(None);
        if let Ok(throttle_ms @ 1..) = unmentioned {
            self.cluster.throttle(link, throttle_ms, now);
            let message = format!("a quota holds this client back for {throttle_ms} ms");
            self.cluster
                .set_last_error(Some(&Error::new(ErrorKind::Timeout, message)));
        }
        for part in parts.drain(..) {
            let attempt = part.attempt.unwrap_or_else(|| match &unmentioned {
                Ok(_) if self.config.acks == Acks::None => Ok(None),
                Ok(_) => Err(malformed()),
                Err(error) => Err(error.clone()),
            });
            if let Some(error) = attempt.as_ref().err().filter(|error| error.is_transient()) {
                self.cluster.refresh_metadata();
                self.cluster.set_last_error(Some(error));
            }
            let queue = &mut self.queues[part.queue];
            match (
                queue.settle(part.batch, attempt, now),
                &mut self.transactions,
            ) {
                (None, _) => {}
                (Some((spent, _)), None) => _ = self.identity.take_if(|it| *it == spent),
                (Some((_, cause)), Some(manager)) => {
                    manager
                        .fail(&cause.at(&self.cluster.topics[queue.topic].name, queue.partition));
                }
            }
            self.collect(part.queue);
        }
        self.spare_parts.push(parts);
    }

    /// Expires batches past the delivery timeout, unlists empty queues, and marks the brokers with
    /// a batch whose linger has ended.
    fn check_queues(&mut self, now: Instant, due: &mut Option<Instant>) {
        let mut listed = std::mem::take(&mut self.listed);
        listed.retain(|&index| {
            let queue = &mut self.queues[index];
            let topic = &self.cluster.topics[queue.topic];
            let failure = self.transactions.as_deref().and_then(|it| it.error());
            if let Some(error) = failure.or(topic.fatal_error()) {
                queue.abandon(error);
            }
            let obstacle = topic.error.as_ref().or(self.cluster.last_error());
            if let Some(expiry) = queue.expire(self.config.delivery_timeout, now, obstacle) {
                no_later_than(due, expiry);
            }
            self.collect(index);
            let queue = &mut self.queues[index];
            queue.listed = !queue.batches.is_empty();
            if let Some(open) = queue.batches.back().filter(|last| !last.full) {
                let ends = open.opened_at + self.config.linger;
                if now < ends && open.id >= self.flushed_below {
                    no_later_than(due, ends);
                } else if let Some((link, _)) = self.cluster.leader(queue.topic, queue.partition)
                    && let Ok(Some(next)) = queue.next(link, self.config.idempotent, now)
                {
                    self.forming[link.0].lingered |= !next.full;
                }
            }
            queue.listed
        });
        self.listed = listed;
    }

    /// Takes up to one batch from each queue. Returns whether it took any.
    fn gather(&mut self, now: Instant, due: &mut Option<Instant>) -> bool {
        let Self {
            config,
            cluster,
            queues,
            forming,
            pool,
            served,
            identity,
            flushed_below,
            transactions,
            ..
        } = self;
        self.listed.retain(|&index| {
            let queue = &mut queues[index];
            if (transactions.as_ref()).is_some_and(|it| !it.may_send(queue.transaction.1)) {
                return true;
            }
            let Some((link, _)) = cluster.leader(queue.topic, queue.partition) else {
                return true;
            };
            if !cluster.ensure_connected(link) || cluster.in_flight(link) >= config.max_in_flight {
                return true;
            }
            let lacks_identity = config.idempotent && identity.is_none() && !queue.has_identity();
            let request = &mut forming[link.0];
            let batch = match queue.next(link, config.idempotent, now) {
                Ok(Some(batch)) if !lacks_identity => batch,
                Ok(_) => return true,
                Err(retry_at) => {
                    no_later_than(due, retry_at);
                    return true;
                }
            };
            let ready = batch.full
                || request.lingered
                || batch.id < *flushed_below
                || now >= batch.opened_at + config.linger;
            let fits = request.parts.len() < config.request_batches
                && request.size_bytes + batch.size_bytes <= config.request_bytes;
            if !ready || !(fits || request.parts.is_empty()) {
                return true;
            }
            let (batch, bytes) = queue.send(link, *identity, |buffer| pool.put(buffer));
            request.size_bytes += bytes.len();
            request.parts.push(RequestBatch {
                queue: index,
                topic: queue.topic,
                partition: queue.partition,
                batch,
                bytes,
                attempt: None,
            });
            served.push(index);
            false
        });
        let any = !self.served.is_empty();
        self.listed.append(&mut self.served);
        any
    }

    fn send_gathered(&mut self, now: Instant) {
        for (index, forming) in self
            .forming
            .iter_mut()
            .enumerate()
            .filter(|(_, forming)| !forming.parts.is_empty())
        {
            let mut parts = std::mem::replace(
                &mut forming.parts,
                self.spare_parts.pop().unwrap_or_default(),
            );
            (forming.size_bytes, forming.lingered) = (0, false);
            parts.sort_unstable_by_key(|part| (part.topic, part.partition));
            let (acks, timeout) = (self.config.acks, self.config.connection.request_timeout);
            let transactional_id = self.transactions.as_ref().map(|it| it.id.as_str());
            let expect = if acks == Acks::None {
                Expect::NoReply
            } else {
                Expect::Reply(Duration::ZERO)
            };
            self.cluster.send_raw::<ProduceRequest>(
                LinkId(index),
                ProducerRequest::Batches(LinkId(index), parts),
                expect,
                now,
                |send_buffer, sent, topics| {
                    if let ProducerRequest::Batches(_, parts) = sent {
                        request::write(send_buffer, transactional_id, acks, timeout, topics, parts);
                    }
                },
            );
        }
    }
}

//! Administration: blocking calls, each routed to the right broker and retried while it is safe.

mod acls;
mod groups;
mod placement;
mod topics;
mod users;

use std::fmt;
use std::time::{Duration, Instant};

use kafka_protocol::messages::{BrokerId, FindCoordinatorRequest, MetadataResponse};

pub use self::groups::{GroupInfo, MemberInfo};
pub use self::topics::{NewTopic, PartitionInfo, Setting, TopicInfo};
use super::engine::Poller;
use super::engine::cluster::{Cluster, Link, RETRY_PAUSE, metadata_request};
use super::engine::wire::{Call, text};
use super::{ConnectionConfig, Error, ErrorKind};
use crate::protocol::{ErrorCode, NOTHING_CHANGED};

/// A cluster and its live brokers.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ClusterInfo {
    /// The cluster's id.
    pub id: Option<String>,
    /// Ordered by id.
    pub brokers: Vec<BrokerInfo>,
}

/// A broker, as it advertises itself.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BrokerInfo {
    /// Its `node.id`.
    pub id: i32,
    /// Its host name or address.
    pub host: String,
    /// Its port.
    pub port: u16,
    /// Its rack, if it has one.
    pub rack: Option<String>,
}

#[derive(Clone, Copy)]
enum Target<'a> {
    Any,
    Controller,
    Broker(i32),
    Coordinator(&'a str),
}

/// Whether making a request twice is the same as making it once.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Effect {
    Repeatable,
    /// A second attempt would be refused for the first one's success, so a lost reply is reported.
    Once,
}

/// Manages topics and consumer groups.
///
/// Each call blocks, and retries passing faults until the
/// [`request_timeout`](ConnectionConfig::request_timeout) is over.
pub struct Admin {
    config: ConnectionConfig,
    poller: Poller,
    cluster: Cluster<()>,
}

impl Admin {
    /// Connects. It fails if none of the bootstrap servers answers.
    pub fn connect(config: impl Into<ConnectionConfig>) -> Result<Self, Error> {
        let (config, mut poller) = (config.into(), Poller::new()?);
        let mut cluster = Cluster::new(&mut poller, config.clone(), false)?;
        cluster.bootstrap(&mut poller)?;
        Ok(Self {
            config,
            poller,
            cluster,
        })
    }

    /// The cluster's id and brokers.
    pub fn cluster(&mut self) -> Result<ClusterInfo, Error> {
        let reply = self.call(
            Target::Any,
            Effect::Repeatable,
            &metadata_request(Some([].into_iter())),
            Ok,
        )?;
        let mut brokers: Vec<_> = (reply.brokers.iter())
            .map(|broker| BrokerInfo {
                id: *broker.node_id,
                host: broker.host.to_string(),
                port: broker.port as u16,
                rack: broker.rack.as_ref().map(ToString::to_string),
            })
            .collect();
        brokers.sort_by_key(|broker| broker.id);
        Ok(ClusterInfo {
            id: reply.cluster_id.map(|id| id.to_string()),
            brokers,
        })
    }

    /// Sends `request` until `read` accepts the reply, or refuses it for a lasting reason.
    fn call<R: Call + Clone, T>(
        &mut self,
        target: Target<'_>,
        effect: Effect,
        request: &R,
        mut read: impl FnMut(R::Response) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let deadline = Instant::now() + self.config.request_timeout;
        loop {
            let outcome = self
                .route(target, deadline)
                .and_then(|link| self.exchange(link, effect, request, deadline));
            match outcome.and_then(&mut read) {
                // The broker has done the waiting. Another attempt, cut short by the deadline, would
                // hide its reason and leave the outcome unknown.
                Err(error)
                    if effect == Effect::Once
                        && error.refused_with() == Some(ErrorCode::RequestTimedOut) =>
                {
                    return Err(error);
                }
                // To a producer a missing topic is one that is about to appear. Here it is the answer.
                Err(error)
                    if error.is_transient()
                        && !error.is_unknown_topic()
                        && !error.outcome_unknown() =>
                {
                    if Instant::now() + RETRY_PAUSE >= deadline {
                        return Err(match error.kind() {
                            ErrorKind::Timeout => error,
                            _ => Error::timeout("retrying", Some(&error)),
                        });
                    }
                    std::thread::sleep(RETRY_PAUSE);
                }
                outcome => return outcome,
            }
        }
    }

    fn route(&mut self, target: Target<'_>, deadline: Instant) -> Result<Link, Error> {
        let (node, host, port) = match target {
            Target::Any => return Ok(Link::ANY),
            Target::Coordinator(group) => {
                let request = FindCoordinatorRequest::default().with_key(text(group));
                let reply = self.exchange(Link::ANY, Effect::Repeatable, &request, deadline)?;
                Error::check(reply.error_code, reply.error_message.as_deref())?;
                (reply.node_id, reply.host, reply.port)
            }
            Target::Controller | Target::Broker(_) => {
                let request = metadata_request(Some([].into_iter()));
                let MetadataResponse {
                    brokers,
                    controller_id,
                    ..
                } = self.exchange(Link::ANY, Effect::Repeatable, &request, deadline)?;
                let wanted = if let Target::Broker(id) = target {
                    id
                } else {
                    *controller_id
                };
                let broker = (brokers.into_iter().find(|broker| broker.node_id == wanted))
                    .ok_or_else(|| {
                        let message = match wanted {
                            ..0 => "the cluster has no controller".to_owned(),
                            _ => format!("broker {wanted} is not live"),
                        };
                        Error::new(ErrorKind::Io, message)
                    })?;
                (broker.node_id, broker.host, broker.port)
            }
        };
        Ok(self.cluster.link_to(*node, &host, port, Instant::now()))
    }

    /// One attempt: connects if need be, sends, and waits for the reply.
    fn exchange<R: Call + Clone>(
        &mut self,
        link: Link,
        effect: Effect,
        request: &R,
        deadline: Instant,
    ) -> Result<R::Response, Error> {
        // A connection that the broker closed while this client was idle must be noticed first.
        self.poller.wait(Duration::ZERO)?;
        self.cluster.receive(&mut self.poller, Instant::now());
        self.cluster.note(None);
        let mut sent = false;
        loop {
            let now = Instant::now();
            if sent && now >= deadline {
                self.cluster.disconnect(link);
            }
            if let Some(((), reply)) = self.cluster.next_reply(now) {
                return match reply {
                    Ok(body) => body.decode::<R>(),
                    Err(error) if !error.is_transient() => Err(error),
                    Err(_) if now >= deadline => Err(Error::timeout("waiting for a reply", None)
                        .with_outcome_unknown(effect == Effect::Once)),
                    Err(error) => Err(error.with_outcome_unknown(effect == Effect::Once)),
                };
            }
            if !sent && self.cluster.demand(link) {
                self.cluster
                    .send(link, (), Duration::ZERO, now, |_| request.clone());
                sent = true;
            } else if !sent && let Some(error) = self.cluster.last_error() {
                return Err(error.clone());
            } else if now >= deadline {
                return Err(Error::timeout("connecting", None));
            }
            self.cluster.transmit(&mut self.poller, now, Some(deadline));
            self.poller.wait(self.config.request_timeout)?;
            self.cluster.receive(&mut self.poller, Instant::now());
        }
    }

    fn timeout_ms(&self) -> i32 {
        self.config.request_timeout.as_millis() as i32
    }
}

impl fmt::Debug for Admin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Admin")
            .field("config", &self.config)
            .finish_non_exhaustive()
    }
}

/// A controller that runs out of time goes on with the change, unless it says otherwise.
fn check_change(code: i16, explanation: Option<&str>) -> Result<(), Error> {
    let is_unknown = code == ErrorCode::RequestTimedOut.code()
        && !explanation.is_some_and(|text| text.starts_with(NOTHING_CHANGED));
    Error::check(code, explanation).map_err(|error| error.with_outcome_unknown(is_unknown))
}

fn ids(brokers: &[BrokerId]) -> Vec<i32> {
    brokers.iter().map(|id| id.0).collect()
}

/// The result for the one thing that a request named.
fn only<T>(results: Vec<T>) -> Result<T, Error> {
    results
        .into_iter()
        .next()
        .ok_or_else(|| Error::protocol("the broker's reply has no result"))
}

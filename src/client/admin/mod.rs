//! Administration: blocking calls, each routed to the right broker and retried while it is safe.

mod acls;
mod bulk;
mod configs;
mod groups;
mod log_dirs;
mod placement;
mod quorum;
mod quotas;
mod share_groups;
mod topics;
mod transactions;
mod users;

use std::fmt;
use std::time::{Duration, Instant};

use kafka_protocol::messages::{BrokerId, FindCoordinatorRequest, MetadataResponse};

pub(crate) use self::bulk::GroupOffsets;
pub(crate) use self::configs::ConfigResource;
pub use self::configs::Setting;
pub(crate) use self::groups::GroupKind;
pub use self::groups::{GroupInfo, MemberInfo};
pub(crate) use self::log_dirs::{LogDirUse, ReplicaUse};
pub(crate) use self::placement::{DescribedCluster, Election};
pub(crate) use self::quorum::{QuorumInfo, QuorumMember};
pub(crate) use self::quotas::{Quota, QuotaEntity};
pub use self::share_groups::ShareOffset;
pub use self::topics::{NewTopic, PartitionInfo, TopicInfo};
pub(crate) use self::transactions::{ActiveProducer, TransactionInfo};
use super::engine::Poller;
use super::engine::cluster::{
    ClusterClient, LinkId, RETRY_BACKOFF, join_address, metadata_request,
};
use super::engine::wire::{ClientRequest, text};
use super::{ConnectionConfig, Error, ErrorKind};
use crate::protocol::{ErrorCode, NOTHING_CHANGED};
use crate::security::acl::Operation;

/// How many topics, partitions or groups one request names at most.
const ITEMS_PER_REQUEST: usize = 1000;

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

impl BrokerInfo {
    pub(crate) fn address(&self) -> String {
        join_address(&self.host, self.port.into())
    }
}

#[derive(Clone, Copy)]
enum AdminTarget<'a> {
    Any,
    /// The broker that Metadata names as such. If that is out of reach, any: brokers forward changes.
    Controller,
    Broker(i32),
    Coordinator(&'a str),
    TransactionCoordinator(&'a str),
}

/// Whether a request may be retried after a lost response.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Effect {
    Idempotent,
    /// A retry would fail if the first attempt succeeded, so a lost response is reported instead.
    NotIdempotent,
}

/// Manages topics, consumer groups and share groups.
///
/// Each call blocks, and retries transient errors until the
/// [`request_timeout`](ConnectionConfig::request_timeout) expires.
pub struct Admin {
    config: ConnectionConfig,
    poller: Poller,
    cluster: ClusterClient<()>,
}

impl Admin {
    /// Connects. It fails if none of the bootstrap servers answers.
    pub fn connect(config: impl Into<ConnectionConfig>) -> Result<Self, Error> {
        let (config, mut poller) = (config.into(), Poller::new()?);
        let mut cluster = ClusterClient::new(&mut poller, config.clone(), false)?;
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
            AdminTarget::Any,
            Effect::Idempotent,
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

    /// Fails at once for a broker that a call would wait for until its timeout.
    pub(crate) fn require_live_broker(&mut self, id: i32) -> Result<(), Error> {
        let live = Vec::from_iter(self.cluster()?.brokers.iter().map(|it| it.id));
        match live.contains(&id) {
            true => Ok(()),
            false => Err(Error::config(format!(
                "broker {id} is not live; the live ones are {live:?}"
            ))),
        }
    }

    /// The settings that it connected with.
    pub(crate) fn connection(&self) -> &ConnectionConfig {
        &self.config
    }

    /// One attempt at an idempotent request.
    fn ask_once<R: ClientRequest + Clone>(
        &mut self,
        target: AdminTarget<'_>,
        request: &R,
    ) -> Result<R::Response, Error> {
        let deadline = Instant::now() + self.config.request_timeout;
        let link = self.route(target, deadline)?;
        self.exchange(link, Effect::Idempotent, request, deadline)
    }

    /// Each live broker's id and answer.
    fn ask_each_broker<R: ClientRequest + Clone, T>(
        &mut self,
        request: &R,
        mut read: impl FnMut(R::Response) -> Result<T, Error>,
    ) -> Result<Vec<(i32, T)>, Error> {
        let brokers = self.cluster()?.brokers;
        let ask = |broker: BrokerInfo| {
            let target = AdminTarget::Broker(broker.id);
            Ok((
                broker.id,
                self.call(target, Effect::Idempotent, request, &mut read)?,
            ))
        };
        brokers.into_iter().map(ask).collect()
    }

    /// Sends `request` until `read` accepts the response or returns an error that is not retriable.
    fn call<R: ClientRequest + Clone, T>(
        &mut self,
        wanted: AdminTarget<'_>,
        effect: Effect,
        request: &R,
        mut read: impl FnMut(R::Response) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let deadline = Instant::now() + self.config.request_timeout;
        let (mut target, mut obstacle) = (wanted, None::<Error>);
        loop {
            let outcome = self
                .route(target, deadline)
                .and_then(|link| self.exchange(link, effect, request, deadline));
            match outcome.and_then(&mut read) {
                // The broker has already waited for the timeout. A retry, cut short by the
                // deadline, would hide the broker's reason and leave the outcome unknown.
                Err(error)
                    if effect == Effect::NotIdempotent
                        && error.refused_with() == Some(ErrorCode::RequestTimedOut) =>
                {
                    return Err(error);
                }
                // UNKNOWN_TOPIC_OR_PARTITION is retriable for a producer, but final for an admin
                // call.
                Err(error)
                    if error.is_transient()
                        && !error.is_unknown_topic()
                        && !error.outcome_unknown() =>
                {
                    if Instant::now() + RETRY_BACKOFF >= deadline {
                        return Err(match (error.kind(), obstacle) {
                            (ErrorKind::Timeout, None) => error,
                            (ErrorKind::Timeout, Some(earlier)) => {
                                error.with_hint(format_args!("before that, {earlier}"))
                            }
                            _ => Error::timeout("retrying", Some(&error)),
                        });
                    }
                    target = match (wanted, error.refused_with()) {
                        (AdminTarget::Controller, None) => AdminTarget::Any,
                        // Brokers that use ZooKeeper do not forward.
                        (_, Some(ErrorCode::NotController)) => wanted,
                        _ => target,
                    };
                    obstacle = Some(error);
                    std::thread::sleep(RETRY_BACKOFF);
                }
                outcome => return outcome,
            }
        }
    }

    fn route(&mut self, target: AdminTarget<'_>, deadline: Instant) -> Result<LinkId, Error> {
        let (node, host, port) = match target {
            AdminTarget::Any => return Ok(LinkId::ANY),
            AdminTarget::Coordinator(key) | AdminTarget::TransactionCoordinator(key) => {
                let key_type = matches!(target, AdminTarget::TransactionCoordinator(_)).into();
                let request = FindCoordinatorRequest::default()
                    .with_key(text(key))
                    .with_key_type(key_type);
                let reply = self.exchange(LinkId::ANY, Effect::Idempotent, &request, deadline)?;
                Error::check(reply.error_code, reply.error_message.as_deref())?;
                (reply.node_id, reply.host, reply.port)
            }
            AdminTarget::Controller | AdminTarget::Broker(_) => {
                let request = metadata_request(Some([].into_iter()));
                let MetadataResponse {
                    brokers,
                    controller_id,
                    ..
                } = self.exchange(LinkId::ANY, Effect::Idempotent, &request, deadline)?;
                let wanted = if let AdminTarget::Broker(id) = target {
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
    fn exchange<R: ClientRequest + Clone>(
        &mut self,
        link: LinkId,
        effect: Effect,
        request: &R,
        deadline: Instant,
    ) -> Result<R::Response, Error> {
        // A connection that the broker closed while this client was idle must be noticed first.
        self.poller.wait(Duration::ZERO)?;
        self.cluster.receive(&mut self.poller, Instant::now());
        self.cluster.set_last_error(None);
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
                    Err(_) if now >= deadline => Err(self
                        .timeout("waiting for a reply from", link)
                        .with_outcome_unknown(effect == Effect::NotIdempotent)),
                    Err(error) => Err(error.with_outcome_unknown(effect == Effect::NotIdempotent)),
                };
            }
            if !sent && self.cluster.ensure_connected(link) {
                self.cluster.send_built(link, (), now, request.clone());
                sent = true;
            } else if !sent && let Some(error) = self.cluster.last_error() {
                return Err(error.clone());
            } else if now >= deadline {
                return Err(self.timeout("connecting to", link));
            }
            self.cluster.transmit(&mut self.poller, now, Some(deadline));
            self.poller.wait(self.config.request_timeout)?;
            self.cluster.receive(&mut self.poller, Instant::now());
        }
    }

    fn timeout(&self, doing: &str, link: LinkId) -> Error {
        Error::timeout(&format!("{doing} {}", self.cluster.address(link)), None)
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

/// REQUEST_TIMED_OUT leaves the outcome unknown: the controller continues with the change, unless
/// its message says that nothing changed.
fn check_change(code: i16, explanation: Option<&str>) -> Result<(), Error> {
    let is_unknown = code == ErrorCode::RequestTimedOut.code()
        && !explanation.is_some_and(|text| text.starts_with(NOTHING_CHANGED));
    Error::check(code, explanation).map_err(|error| error.with_outcome_unknown(is_unknown))
}

/// Whether a reply's authorized operations have this one. A broker that does not say allows all.
fn allows(operations: i32, operation: Operation) -> bool {
    operations == i32::MIN || operations & 1 << operation as u32 != 0
}

fn ids(brokers: &[BrokerId]) -> Vec<i32> {
    brokers.iter().map(|id| id.0).collect()
}

/// The only result of a request that named one resource.
fn only<T>(results: Vec<T>) -> Result<T, Error> {
    results
        .into_iter()
        .next()
        .ok_or_else(|| Error::protocol("the broker's reply has no result"))
}

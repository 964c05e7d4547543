//! Calls to other nodes: their addresses, and a pool of connections to each.
//!
//! Each call has a connection to itself, so a large snapshot or a slow commit delays no heartbeat.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::select_ok;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::task::coop::unconstrained;
use tokio::time::Instant;

use super::channel::{self, Channel, IDLE_TIMEOUT, within};
use super::journal::JournalFrame;
use super::lock::lock;
use super::types::RaftId;
use super::wire::{self, NodeStatus, QuorumCall, QuorumReply, QuorumRequest};
use crate::config::BrokerConfig;
use crate::metadata::record::Recovered;
use crate::security::Listener;

pub const STATUS_TIMEOUT: Duration = Duration::from_millis(500);
const MAX_IDLE_PER_PEER: usize = 8;
/// TCP would wait a second, and then ever longer, to retransmit a lost SYN.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const NEXT_ADDRESS_DELAY: Duration = Duration::from_millis(20);

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
pub enum CallError {
    /// The peer never received the call, or refused it.
    #[error("{0}")]
    NotDone(String),
    /// The peer may have acted on the call.
    #[error("{0}")]
    Unanswered(String),
}

/// A connection that is kept for the next call, and when it was last used.
type IdleConnection = (Channel, Instant);

pub struct QuorumPeers {
    me: RaftId,
    config: Arc<BrokerConfig>,
    pub security: Arc<Listener>,
    cluster: Mutex<(String, Option<Recovered>)>,
    /// The addresses in the Raft membership.
    addresses: Mutex<BTreeMap<RaftId, String>>,
    idle: Mutex<HashMap<String, Vec<IdleConnection>>>,
    /// Simulates a network partition.
    #[cfg(test)]
    pub is_cut_off: std::sync::atomic::AtomicBool,
}

pub fn address(host: &str, port: u16) -> String {
    match host.contains(':') {
        true => format!("[{host}]:{port}"),
        false => format!("{host}:{port}"),
    }
}

/// The host and the port of an [`address`].
pub fn split_address(address: &str) -> Option<(String, u16)> {
    let (host, port) = address.rsplit_once(':')?;
    Some((host.trim_matches(['[', ']']).to_owned(), port.parse().ok()?))
}

impl QuorumPeers {
    pub fn new(me: RaftId, config: Arc<BrokerConfig>, security: Arc<Listener>) -> Self {
        Self {
            me,
            config,
            security,
            cluster: Mutex::default(),
            addresses: Mutex::default(),
            idle: Mutex::default(),
            #[cfg(test)]
            is_cut_off: false.into(),
        }
    }

    /// The cluster id, or an empty string while it is not known.
    pub fn cluster(&self) -> String {
        lock(&self.cluster).0.clone()
    }

    /// The last recovery of this node's cluster.
    pub fn recovery(&self) -> Option<Recovered> {
        lock(&self.cluster).1.clone()
    }

    pub fn set_cluster(&self, id: String, recovery: Option<Recovered>) {
        *lock(&self.cluster) = (id, recovery);
    }

    pub fn set_addresses(&self, addresses: BTreeMap<RaftId, String>) {
        *lock(&self.addresses) = addresses;
    }

    /// `controller.quorum.voters` overrides the Raft membership, so that a voter can change its
    /// address while there is no majority.
    pub fn address_of(&self, id: RaftId) -> Option<String> {
        match self.config.voter(id.node) {
            Some(voter) => Some(address(&voter.host, voter.port)),
            None => lock(&self.addresses).get(&id).cloned(),
        }
    }

    /// Sorted.
    pub fn bootstrap_servers(&self) -> Vec<String> {
        let servers = self.config.bootstrap_servers().into_iter();
        Vec::from_iter(BTreeSet::from_iter(
            servers.map(|it| address(&it.host, it.port)),
        ))
    }

    #[cfg(test)]
    pub fn check_connected(&self) -> Result<(), String> {
        match self.is_cut_off.load(std::sync::atomic::Ordering::Relaxed) {
            true => Err("cut off".into()),
            false => Ok(()),
        }
    }

    pub async fn call(
        self: &Arc<Self>,
        to: RaftId,
        call: QuorumCall,
        attached: &[JournalFrame],
        max_wait: Duration,
    ) -> Result<QuorumReply, CallError> {
        let unknown = || CallError::NotDone(format!("node {} has no known address", to.node));
        let address = self.address_of(to).ok_or_else(unknown)?;
        self.call_at(address, Some(to), call, attached, max_wait)
            .await
    }

    /// Asks the node at `address` for its status.
    pub async fn fetch_status(
        self: &Arc<Self>,
        address: String,
        max_wait: Duration,
    ) -> Result<NodeStatus, CallError> {
        let reply = self.call_at(address, None, QuorumCall::Hello, &[], max_wait);
        match reply.await? {
            QuorumReply::Hello(status) => Ok(status),
            other => Err(unexpected(&other)),
        }
    }

    pub async fn call_at(
        self: &Arc<Self>,
        address: String,
        to: Option<RaftId>,
        call: QuorumCall,
        attached: &[JournalFrame],
        max_wait: Duration,
    ) -> Result<QuorumReply, CallError> {
        #[cfg(test)]
        self.check_connected().map_err(CallError::NotDone)?;
        let request = QuorumRequest {
            cluster: self.cluster(),
            recovery: self.recovery(),
            from: self.me,
            to,
            call,
        };
        let bytes = wire::encode(&request, attached)
            .map_err(|error| CallError::NotDone(error.to_string()))?;
        // The exchange outlives a caller that gives up, so a late reply does not cost the connection.
        let (peers, deadline) = (self.clone(), Instant::now() + max_wait);
        let exchange = async move { peers.exchange(&address, &bytes, deadline).await };
        match tokio::spawn(exchange).await {
            Ok(Ok(QuorumReply::Refused(reason))) => Err(CallError::NotDone(reason)),
            Ok(result) => result,
            Err(error) => Err(CallError::Unanswered(error.to_string())),
        }
    }

    async fn exchange(
        &self,
        address: &str,
        request: &[u8],
        deadline: Instant,
    ) -> Result<QuorumReply, CallError> {
        let about = |error: io::Error| format!("{address}: {}", channel::describe(&error));
        let mut stream = match self.take_idle(address) {
            Some(stream) => stream,
            None => {
                let dial = async {
                    channel::connect(connect(address).await?, address, &self.security).await
                };
                let connected = within(deadline, dial).await;
                connected.map_err(|error| CallError::NotDone(about(error)))?
            }
        };
        let replied = within(deadline, async {
            channel::write(&mut stream, request).await?;
            wire::read(&mut stream).await
        });
        let replied = replied.await;
        let mut idle = lock(&self.idle);
        match replied {
            Ok((reply, _)) => {
                let pool = idle.entry(address.to_owned()).or_default();
                if pool.len() < MAX_IDLE_PER_PEER {
                    pool.push((stream, Instant::now()));
                }
                Ok(reply)
            }
            Err(error) => {
                // Whatever broke this connection has most likely broken the others.
                idle.remove(address);
                Err(CallError::Unanswered(about(error)))
            }
        }
    }

    /// Skips connections that are known to be closed: a command sent on one would have an unknown
    /// outcome.
    fn take_idle(&self, address: &str) -> Option<Channel> {
        let mut idle = lock(&self.idle);
        idle.retain(|_, pool| {
            pool.retain_mut(|(stream, since)| {
                let is_quiet = unconstrained(stream.read_u8()).now_or_never().is_none();
                since.elapsed() < IDLE_TIMEOUT / 2 && is_quiet
            });
            !pool.is_empty()
        });
        Some(idle.get_mut(address)?.pop()?.0)
    }
}

pub fn unexpected(reply: &QuorumReply) -> CallError {
    CallError::Unanswered(format!("the reply does not fit the call: {reply:?}"))
}

/// Tries all of the host's addresses at once, since a call may have time for only one attempt.
async fn connect(address: &str) -> io::Result<TcpStream> {
    let addresses = tokio::net::lookup_host(address).await?;
    let deadline = Instant::now() + CONNECT_TIMEOUT;
    let attempts = Vec::from_iter((0..).zip(addresses).map(|(index, address)| {
        Box::pin(async move {
            // So that the first address usually wins, and is the only one that is dialled.
            if index > 0 {
                tokio::time::sleep(NEXT_ADDRESS_DELAY * index).await;
            }
            within(deadline, connect_to(address)).await
        })
    }));
    if attempts.is_empty() {
        return Err(ErrorKind::AddrNotAvailable.into());
    }
    Ok(select_ok(attempts).await?.0)
}

async fn connect_to(address: SocketAddr) -> io::Result<TcpStream> {
    let stream = TcpStream::connect(address).await?;
    // Connecting to a free local port can connect a socket to itself, which would occupy that port.
    if stream.local_addr()? == stream.peer_addr()? {
        socket2::SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
        return Err(ErrorKind::ConnectionRefused.into());
    }
    stream.set_nodelay(true)?;
    Ok(stream)
}

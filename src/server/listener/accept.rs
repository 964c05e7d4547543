//! Binds the listeners, and distributes their connections among the shards.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures_lite::FutureExt;
use socket2::{Domain, SockRef, Socket, Type};
use tracing::warn;

use super::client_sockets::ClientSockets;
use super::request_loops::{self, Arrival};
use crate::config::{CREATION_RATE, Endpoint};
use crate::runtime::{self, Acceptor};
use crate::server::limits::{CONNECTION_BYTES, ConnectionPermit, ExceededLimit};
use crate::server::shard::Shard;
use crate::server::view::ShardId;

/// After `kill -9`, the kernel can hold the port until it has torn down the dead broker's rings.
const BIND_TIMEOUT: Duration = Duration::from_secs(2);
const BACKLOG: i32 = 4096;
/// As in Kafka, the longest that `max.connection.creation.rate` delays one connection.
const MAX_ACCEPT_DELAY: Duration = Duration::from_secs(1);
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

/// Binds the port. With `listen` off, connections are refused until [`listen`] is called, so that
/// clients do not hang on a broker that may take long to start.
pub fn bind(endpoint: &Endpoint, listen: bool) -> io::Result<TcpListener> {
    let deadline = Instant::now() + BIND_TIMEOUT;
    loop {
        match bind_once(endpoint) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse && Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(10));
            }
            Ok(socket) if listen => return self::listen(&socket).map(|()| socket),
            result => return result,
        }
    }
}

pub fn listen(socket: &TcpListener) -> io::Result<()> {
    SockRef::from(socket).listen(BACKLOG)
}

/// The connections that it accepts inherit the sizes, and the kernel no longer grows them.
pub fn fix_buffers(socket: &TcpListener, size_bytes: usize) -> io::Result<()> {
    SockRef::from(socket).set_recv_buffer_size(size_bytes)?;
    SockRef::from(socket).set_send_buffer_size(size_bytes)
}

/// With the endpoint's own address, if it has one: the socket for 0.0.0.0 has that of IPv6.
pub fn bound_address((socket, endpoint): (&TcpListener, &Endpoint)) -> io::Result<SocketAddr> {
    let bound = socket.local_addr()?;
    Ok(SocketAddr::new(
        endpoint.host.parse().unwrap_or(bound.ip()),
        bound.port(),
    ))
}

fn bind_once(Endpoint { host, port, .. }: &Endpoint) -> io::Result<TcpListener> {
    // As in Java, 0.0.0.0 takes IPv6 too.
    if host.is_empty() || host.parse() == Ok(Ipv4Addr::UNSPECIFIED) {
        return match bind_address((Ipv6Addr::UNSPECIFIED, *port).into()) {
            Err(error) if error.kind() != io::ErrorKind::AddrInUse => {
                bind_address((Ipv4Addr::UNSPECIFIED, *port).into())
            }
            result => result,
        };
    }
    // Like Java, prefer IPv4 for a name that has both kinds of address.
    let address = (host.as_str(), *port)
        .to_socket_addrs()?
        .min_by_key(SocketAddr::is_ipv6);
    bind_address(address.ok_or(io::ErrorKind::AddrNotAvailable)?)
}

fn bind_address(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    Ok(socket.into())
}

/// Assigns each new connection to the shard with the fewest, or closes it if it exceeds a limit.
/// `index` is the listener's in `listeners`.
pub async fn accept(
    shard: Rc<Shard>,
    acceptor: Acceptor,
    index: usize,
    sockets: Arc<ClientSockets>,
) {
    let (config, mut failing) = (shard.config(), false);
    let name: Arc<str> = config.listeners[index].name.as_str().into();
    let is_inter_broker = *name == *config.inter_broker_listener();
    let is_for_peers = !config.is_alone() && is_inter_broker;
    // As in Kafka, rates that all listeners share spare an inter-broker listener that clients do not need.
    let is_protected = is_inter_broker && config.listeners.len() > 1;
    loop {
        runtime::yield_if_needed().await;
        let (stream, peer) = match acceptor.accept().await {
            Ok(accepted) => accepted,
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
            Err(error) => {
                if !std::mem::replace(&mut failing, true) {
                    warn!(
                        "listener {name} cannot accept connections, and will keep trying: {error}"
                    );
                }
                runtime::sleep(ACCEPT_BACKOFF).await;
                continue;
            }
        };
        failing = false;
        let Some(stream) = sockets.register(stream) else {
            continue;
        };
        let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
        let permit = match shard
            .node
            .connection_limiter
            .admit((peer.ip(), index), is_for_peers)
        {
            Ok(permit) => permit,
            Err(limit) => {
                limit.log(peer.ip());
                continue;
            }
        };
        let (tracker, image) = (&shard.node.quota_tracker, shard.image());
        if !is_protected && let Err(delay) = tracker.admit_address(image.quotas(), peer.ip()) {
            ExceededLimit::Rate.log(peer.ip());
            // Closing it at once would only have the client come back sooner.
            runtime::spawn(async move {
                runtime::sleep(delay).await;
                drop((stream, permit));
            });
            continue;
        }
        let shared = (!is_protected).then_some(image.local().max_connection_creation_rate as usize);
        let rates = [
            (None, shared),
            (Some(index), image.local().limit_of(&name, CREATION_RATE)),
        ];
        let delays = rates.into_iter().filter_map(|(sharers, rate)| {
            let rate = rate.filter(|rate| *rate < i32::MAX as usize)?;
            Some(tracker.record_connection(sharers, rate as f64))
        });
        if let Some(delay) = delays.max().filter(|delay| !delay.is_zero()) {
            drop(image);
            runtime::sleep(delay.min(MAX_ACCEPT_DELAY)).await;
        }
        let counts = &shard.node.connection_counts;
        let least_loaded = shard
            .shard_ids()
            .min_by_key(|id| counts[id.0].load(Relaxed));
        let arrival = Arrival::Accepted(stream, peer, name.clone());
        serve_on(&shard, least_loaded.unwrap_or(shard.id), arrival, permit);
    }
}

fn serve_on(from: &Shard, target: ShardId, arrival: Arrival, permit: ConnectionPermit) {
    from.node.connection_counts[target.0].fetch_add(1, Relaxed);
    from.post(target, move |shard| {
        runtime::spawn(async move {
            let expired = async {
                permit.expired().await;
                None
            };
            let moving =
                (pin!(request_loops::serve(shard.clone(), arrival, &permit)).or(expired)).await;
            shard.buffers.note_freed(CONNECTION_BYTES);
            shard.node.connection_counts[target.0].fetch_sub(1, Relaxed);
            if let Some(moving) = moving {
                serve_on(&shard, moving.reader.target, Arrival::Moved(moving), permit);
            }
        });
    });
}

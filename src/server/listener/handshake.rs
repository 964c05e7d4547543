//! Authenticates a connection: the TLS handshake, then the SASL login, and any repetition of that.
//!
//! An unauthenticated client has a deadline, may send only small frames, gets responses only to
//! ApiVersions and SASL requests, and uses none of the shard's buffers or memory budget. No byte
//! past the login is read.

use std::cell::Cell;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use bytes::Bytes;
use rustls::pki_types::CertificateDer;
use tracing::{debug, warn};

use super::login::{SaslLogin, rejection};
use crate::runtime::{self, Socket};
use crate::security::{Identity, Listener, Principal, Protocol};
use crate::server::connection::{ClientConnection, FrameReader};
use crate::server::shard::Shard;
use crate::server::stats::Event;
use crate::server::stream::{self, Stream};

/// For each shard, so that unauthenticated clients cannot flood the log.
const WARNINGS_PER_SECOND: u32 = 10;

thread_local! {
    /// The second of the last warning, and the number of warnings in that second.
    static WARNED: Cell<(i64, u32)> = const { Cell::new((0, 0)) };
}

/// `None` if the client is rejected or disconnects.
pub async fn authenticate(
    shard: &Shard,
    socket: Socket,
    peer: SocketAddr,
    listener: &str,
) -> Option<(Stream, Identity)> {
    let listener = shard.node.listeners.named(listener)?;
    let settings = &listener.settings;
    if settings.protocol == Protocol::Plaintext {
        let identity = listener.identity(Principal::anonymous(), false);
        return Some((Stream::without_tls(socket), identity));
    }
    let handshake = async move {
        let stream = Stream::accept(socket, listener).await?;
        let identity = identify(shard, listener, &stream, peer, stream.peer_certificate()).await?;
        Ok((stream, identity))
    };
    Box::pin(within_timeout(listener, peer, handshake))
        .await
        .ok()
}

/// For a connection to the controller listener, whose TLS handshake the control thread has done.
pub async fn authenticate_relayed(
    shard: &Shard,
    socket: Socket,
    peer: SocketAddr,
    certificate: Option<CertificateDer<'static>>,
) -> Option<(Stream, Identity)> {
    let (listener, stream) = (&shard.node.listeners.quorum, Stream::without_tls(socket));
    let handshake = async {
        let identity = identify(shard, listener, &stream, peer, certificate).await?;
        // This listener may trust more certificates than any that clients are meant to use.
        let (settings, config) = (&listener.settings, shard.config());
        let is_under_acls = config.has_authorizer() && !identity.principal.is_anonymous();
        let is_super_user = config.super_users.contains(identity.principal.name());
        if !settings.protocol.has_sasl() && !is_under_acls && !is_super_user {
            identity.require_node().map_err(rejection)?;
        }
        Ok(identity)
    };
    let identity = within_timeout(listener, peer, handshake).await.ok()?;
    Some((stream, identity))
}

/// Renews the connection's session (KIP-368). `handshake` is the request that has begun that.
pub async fn reauthenticate(
    connection: &ClientConnection,
    handshake: Bytes,
    input: &mut FrameReader<'_>,
) -> io::Result<()> {
    let (shard, peer) = (&*connection.shard, connection.peer);
    let listener = shard.node.listeners.named(&connection.listener);
    let listener = listener.expect("the connection was accepted on it");
    let mut login = SaslLogin::new(shard, listener, &connection.stream, peer);
    login.renew(&connection.identity, handshake, input);
    // The failure has been logged.
    let renewed = within_timeout(listener, peer, login.log_in()).await;
    let session = renewed.map_err(|_| ErrorKind::ConnectionAborted)?.session;
    connection.session_end.set(session.map(|it| it.ends_at));
    Ok(())
}

async fn identify(
    shard: &Shard,
    listener: &Listener,
    stream: &Stream,
    peer: SocketAddr,
    certificate: Option<CertificateDer<'static>>,
) -> io::Result<Identity> {
    match listener.settings.protocol.has_sasl() {
        true => SaslLogin::new(shard, listener, stream, peer).log_in().await,
        false => listener.identify(certificate.as_ref()).map_err(rejection),
    }
}

/// Also counts and logs the outcome.
async fn within_timeout<T>(
    listener: &Listener,
    peer: SocketAddr,
    handshake: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    let result = stream::with_timeout(listener.settings.setup_timeout, handshake).await;
    match &result {
        Ok(_) => Event::HandshakeSucceeded.count(),
        Err(error) => log_failure(peer, &listener.settings.name, error),
    }
    result
}

fn log_failure(peer: SocketAddr, listener: &str, error: &io::Error) {
    let reason = match error.kind() {
        ErrorKind::InvalidData => error.to_string(),
        ErrorKind::TimedOut => "it took longer than socket.connection.setup.timeout.ms".to_owned(),
        _ => return debug!("{peer} left before it was admitted: {error}"),
    };
    Event::HandshakeFailed.count();
    let (now, (second, count)) = (runtime::steady_ms() / 1000, WARNED.get());
    let count = if second == now { count + 1 } else { 1 };
    WARNED.set((now, count));
    if count <= WARNINGS_PER_SECOND {
        warn!("refused {peer} on listener {listener}: {reason}");
    }
}

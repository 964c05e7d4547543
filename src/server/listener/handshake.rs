//! Authenticates a new connection: the TLS handshake, then the SASL login.
//!
//! An unauthenticated client has a deadline, may send only small frames, gets responses only to
//! ApiVersions and SASL requests, and uses none of the shard's buffers or memory budget. No byte
//! past the login is read.

use std::cell::Cell;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use futures_lite::FutureExt;
use kafka_protocol::messages::{
    ApiKey, SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest,
    SaslHandshakeResponse,
};
use kafka_protocol::protocol::{Encodable, HeaderVersion};
use tracing::{debug, warn};

use crate::config::is_wholly_unresolved;
use crate::protocol::ErrorCode;
use crate::protocol::frame::{self, FrameError, LENGTH_BYTES, RawRequest};
use crate::runtime::{self, Socket};
use crate::security::sasl::{EnabledMechanism, SaslError, ServerExchange, ServerStep, StoredUsers};
use crate::security::{Identity, Listener, Principal, Protocol};
use crate::server::api;
use crate::server::shard::Shard;
use crate::server::stats::Event;
use crate::server::stream::{self, Stream};

/// The buffer grows in steps of this size, as the bytes arrive.
const READ_BYTES: usize = 1024;
/// A client repeats ApiVersions after each unsupported version. The limit keeps unread responses
/// from piling up.
const MAX_VERSION_REQUESTS: usize = 8;
/// For each shard, so that unauthenticated clients cannot flood the log.
const WARNINGS_PER_SECOND: u32 = 10;
/// How long a rejected client has to read the error. kafka-python discards a response that arrives
/// together with the end of the stream.
const CLOSE_DELAY: Duration = Duration::from_millis(250);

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
        let identity = match settings.protocol.has_sasl() {
            true => {
                let login = SaslLogin {
                    shard,
                    listener,
                    stream: &stream,
                    peer,
                };
                login.log_in().await?
            }
            false => (listener.identify(stream.peer_certificate().as_ref())).map_err(rejection)?,
        };
        Ok((stream, identity))
    };
    let result = Box::pin(stream::with_timeout(settings.setup_timeout, handshake)).await;
    match &result {
        Ok(_) => Event::HandshakeSucceeded.count(),
        Err(error) => log_failure(peer, &settings.name, error),
    }
    result.ok()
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

fn rejection(reason: impl ToString) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, reason.to_string())
}

struct SaslLogin<'a> {
    shard: &'a Shard,
    listener: &'a Listener,
    stream: &'a Stream,
    peer: SocketAddr,
}

impl<'a> SaslLogin<'a> {
    async fn log_in(&self) -> io::Result<Identity> {
        let (enabled, is_framed) = self.negotiate_mechanism().await?;
        let mut exchange = ServerExchange::new(enabled);
        loop {
            let (request, token) = match is_framed {
                true => {
                    let request = self.next_request(ApiKey::SaslAuthenticate).await?;
                    let body = frame::decode_body::<SaslAuthenticateRequest>(&request);
                    (Some(request), body.map_err(rejection)?.auth_bytes)
                }
                false => (None, self.next_frame().await?),
            };
            let arrived = Instant::now();
            let step = async { Ok(self.step(&mut exchange, &token).await) };
            // A client that disconnects leaves the queue of password checks.
            let left = async {
                self.stream.hung_up().await;
                Err(rejection("it left before its password was checked"))
            };
            let error = match step.or(left).await? {
                Ok((reply, identity)) => {
                    self.send_token(request, reply).await?;
                    match identity {
                        Some(identity) => return Ok(identity),
                        None => continue,
                    }
                }
                Err(error) => error,
            };
            // The delay counts from the token's arrival, so that timing does not reveal how much
            // was checked.
            let delay = self.listener.settings.failure_delay;
            (runtime::sleep_until(arrived + delay).or(self.stream.hung_up())).await;
            if let Some(request) = request {
                let response = SaslAuthenticateResponse::default()
                    .with_error_code(ErrorCode::SaslAuthenticationFailed.code())
                    .with_error_message(Some(format!("Authentication failed: {error}").into()));
                // The failure is logged even if the client has disconnected.
                let _ = self.respond(&request, &response).await;
                let leaves = self.receive(1);
                let _ = stream::with_timeout(CLOSE_DELAY, leaves).await;
            }
            return Err(rejection(format_args!(
                "{} failed: {error}",
                enabled.mechanism
            )));
        }
    }

    /// Returns the reply to a token, and the client's identity if the exchange is complete.
    async fn step(
        &self,
        exchange: &mut ServerExchange<'_>,
        token: &[u8],
    ) -> Result<(Vec<u8>, Option<Identity>), SaslError> {
        let step = {
            let image = self.shard.image();
            let stored = StoredUsers {
                find: &|user| image.credentials(user),
                decoys: image.decoys(),
                decoy_secret: image.decoy_secret(),
            };
            exchange.step(token, &stored)?
        };
        let (reply, principal, is_configured) = match step {
            ServerStep::Challenge(challenge) => return Ok((challenge, None)),
            ServerStep::Done {
                reply,
                principal,
                is_configured,
            } => (reply, principal, is_configured),
            ServerStep::Check(check) => {
                let (principal, password) = (check.principal.clone(), check.password.expose());
                // Reject a password that is the text of a config placeholder: an earlier release
                // may have stored it, and anyone who can read the settings knows it. The exception
                // is `bootstrap.user`, which has such a password only if a config provider returned
                // it.
                if is_wholly_unresolved(password)
                    && self.shard.config().first_user() != Some((principal.name(), password))
                {
                    return Err(SaslError::Placeholder);
                }
                if !self.shard.node.passwords.check(self.peer.ip(), check).await {
                    return Err(SaslError::Credentials);
                }
                (Vec::new(), principal, false)
            }
        };
        Ok((
            reply,
            Some(self.listener.identity(principal, is_configured)),
        ))
    }

    /// Also returns whether tokens come in SaslAuthenticate requests. After a version 0 handshake
    /// they come as raw frames.
    async fn negotiate_mechanism(&self) -> io::Result<(&'a EnabledMechanism, bool)> {
        let request = self.next_request(ApiKey::SaslHandshake).await?;
        let asked = frame::decode_body::<SaslHandshakeRequest>(&request).map_err(rejection)?;
        let enabled = self.listener.enabled_mechanism(&asked.mechanism);
        let names = self.listener.enabled_mechanisms.iter();
        let names = names.map(|enabled| enabled.mechanism.name().into());
        let response = SaslHandshakeResponse::default()
            .with_error_code(enabled.map_or(ErrorCode::UnsupportedSaslMechanism.code(), |_| 0))
            .with_mechanisms(names.collect());
        self.respond(&request, &response).await?;
        let enabled =
            enabled.ok_or_else(|| rejection("its mechanism is not in sasl.enabled.mechanisms"))?;
        Ok((enabled, request.version > 0))
    }

    /// Reads a request of the `expected` API, answering any ApiVersions requests before it.
    async fn next_request(&self, expected: ApiKey) -> io::Result<RawRequest> {
        for _ in 0..=MAX_VERSION_REQUESTS {
            match frame::parse_request(self.next_frame().await?) {
                Ok(request) if request.api == expected => return Ok(request),
                Ok(request) if request.api == ApiKey::ApiVersions => {
                    let body = frame::decode_body(&request).map_err(rejection)?;
                    let response = api::api_versions(request.version, body);
                    self.respond(&request, &response).await?;
                }
                Ok(RawRequest { api, .. }) => {
                    return Err(rejection(format_args!(
                        "it sent {api:?} in place of {expected:?}; it must log in by SASL first"
                    )));
                }
                Err(FrameError::NewerApiVersions { correlation_id }) => {
                    let mut out = BytesMut::new();
                    frame::encode_newer_api_versions(&mut out, correlation_id)
                        .map_err(rejection)?;
                    self.stream.send(&out, false).await?;
                }
                Err(error) => return Err(rejection(error)),
            }
        }
        Err(rejection("it keeps sending ApiVersions"))
    }

    async fn next_frame(&self) -> io::Result<Bytes> {
        let max_bytes = self.listener.settings.max_login_bytes;
        let claimed = self.receive(LENGTH_BYTES).await?.get_u32() as usize;
        if claimed > max_bytes {
            // The header of a TLS handshake record, read as a length.
            return Err(match claimed >> 16 {
                0x1603 => rejection("it speaks TLS, and this listener does not"),
                _ => rejection(format_args!(
                    "it announced {claimed} bytes; sasl.server.max.receive.size is {max_bytes}"
                )),
            });
        }
        self.receive(claimed).await
    }

    async fn receive(&self, size: usize) -> io::Result<Bytes> {
        let mut bytes = BytesMut::new();
        while bytes.len() < size {
            runtime::yield_if_needed().await;
            self.stream.readable().await;
            let wanted = (size - bytes.len()).min(READ_BYTES);
            bytes.reserve(wanted);
            self.stream.try_receive(&mut bytes, wanted)?;
        }
        Ok(bytes.freeze())
    }

    async fn send_token(&self, request: Option<RawRequest>, token: Vec<u8>) -> io::Result<()> {
        if let Some(request) = request {
            let response = SaslAuthenticateResponse::default().with_auth_bytes(token.into());
            return self.respond(&request, &response).await;
        }
        let mut out = BytesMut::new();
        out.put_u32(token.len() as u32);
        out.put_slice(&token);
        self.stream.send(&out, false).await
    }

    async fn respond(
        &self,
        request: &RawRequest,
        response: &(impl Encodable + HeaderVersion),
    ) -> io::Result<()> {
        let mut out = BytesMut::new();
        let (id, version) = (request.correlation_id, request.version);
        frame::encode_response(&mut out, id, version, response).map_err(rejection)?;
        self.stream.send(&out, false).await
    }
}

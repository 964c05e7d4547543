//! What comes before a connection is served: the TLS handshake and the SASL login.
//!
//! Until then a peer has a deadline, may send only small frames, gets answers only to ApiVersions and
//! SASL requests, and holds nothing of the shard's buffers or budget. No byte past the login is read.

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

/// Memory is taken in steps of this size, as the bytes arrive.
const READ_BYTES: usize = 1024;
/// A client asks again after each version that we lack. More answers than this could pile up unread.
const MAX_VERSION_REQUESTS: usize = 8;
/// For each shard, so that strangers cannot fill the log.
const WARNINGS_PER_SECOND: u32 = 10;
/// How long a refused peer has to read why. kafka-python drops a reply that comes with the end.
const TIME_TO_READ: Duration = Duration::from_millis(250);

thread_local! {
    /// The second in which the last warning fell, and how many did.
    static WARNED: Cell<(i64, u32)> = const { Cell::new((0, 0)) };
}

/// Gives nothing for a peer that is refused or leaves.
pub async fn admit(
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
    let pass = async move {
        let stream = Stream::accept(socket, listener).await?;
        let identity = match settings.protocol.has_sasl() {
            true => {
                let gate = Gate {
                    shard,
                    listener,
                    stream: &stream,
                    peer,
                };
                gate.log_in().await?
            }
            false => (listener.identify(stream.peer_certificate().as_ref())).map_err(refusal)?,
        };
        Ok((stream, identity))
    };
    let passed = Box::pin(stream::within(settings.setup_timeout, pass)).await;
    match &passed {
        Ok(_) => Event::Admitted.count(),
        Err(error) => report(peer, &settings.name, error),
    }
    passed.ok()
}

fn report(peer: SocketAddr, listener: &str, error: &io::Error) {
    let reason = match error.kind() {
        ErrorKind::InvalidData => error.to_string(),
        ErrorKind::TimedOut => "it took longer than socket.connection.setup.timeout.ms".to_owned(),
        _ => return debug!("{peer} left before it was admitted: {error}"),
    };
    Event::NotAdmitted.count();
    let (now, (second, count)) = (runtime::steady_ms() / 1000, WARNED.get());
    let count = if second == now { count + 1 } else { 1 };
    WARNED.set((now, count));
    if count <= WARNINGS_PER_SECOND {
        warn!("refused {peer} on listener {listener}: {reason}");
    }
}

fn refusal(reason: impl ToString) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, reason.to_string())
}

struct Gate<'a> {
    shard: &'a Shard,
    listener: &'a Listener,
    stream: &'a Stream,
    peer: SocketAddr,
}

impl<'a> Gate<'a> {
    async fn log_in(&self) -> io::Result<Identity> {
        let (offer, is_framed) = self.agree_on_mechanism().await?;
        let mut exchange = ServerExchange::new(offer);
        loop {
            let (request, token) = match is_framed {
                true => {
                    let request = self.next_request(ApiKey::SaslAuthenticate).await?;
                    let body = frame::decode_body::<SaslAuthenticateRequest>(&request);
                    (Some(request), body.map_err(refusal)?.auth_bytes)
                }
                false => (None, self.next_frame().await?),
            };
            let arrived = Instant::now();
            let step = async { Ok(self.step(&mut exchange, &token).await) };
            // A peer that gives up also gives up its place in the queue.
            let left = async {
                self.stream.hung_up().await;
                Err(refusal("it left before its password was checked"))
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
            // Counted from the token, so that the time does not tell how much was checked.
            let delay = self.listener.settings.failure_delay;
            (runtime::sleep_until(arrived + delay).or(self.stream.hung_up())).await;
            if let Some(request) = request {
                let response = SaslAuthenticateResponse::default()
                    .with_error_code(ErrorCode::SaslAuthenticationFailed.code())
                    .with_error_message(Some(format!("Authentication failed: {error}").into()));
                // A peer that has left is reported all the same.
                let _ = self.respond(&request, &response).await;
                let leaves = self.receive(1);
                let _ = stream::within(TIME_TO_READ, leaves).await;
            }
            return Err(refusal(format_args!("{} failed: {error}", offer.mechanism)));
        }
    }

    /// The reply to a token, and who the peer is if that was the last.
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
                // An earlier release may have stored it, and whoever reads the settings knows it.
                // Only a provider can give `bootstrap.user` such a password, and that is on purpose.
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

    /// Also says whether the tokens come inside requests. After version 0 they come bare.
    async fn agree_on_mechanism(&self) -> io::Result<(&'a EnabledMechanism, bool)> {
        let request = self.next_request(ApiKey::SaslHandshake).await?;
        let asked = frame::decode_body::<SaslHandshakeRequest>(&request).map_err(refusal)?;
        let offer = self.listener.enabled_mechanism(&asked.mechanism);
        let offered = self.listener.enabled_mechanisms.iter();
        let offered = offered.map(|offer| offer.mechanism.name().into());
        let response = SaslHandshakeResponse::default()
            .with_error_code(offer.map_or(ErrorCode::UnsupportedSaslMechanism.code(), |_| 0))
            .with_mechanisms(offered.collect());
        self.respond(&request, &response).await?;
        let offer =
            offer.ok_or_else(|| refusal("its mechanism is not in sasl.enabled.mechanisms"))?;
        Ok((offer, request.version > 0))
    }

    /// The next request but ApiVersions, which is answered on the way.
    async fn next_request(&self, expected: ApiKey) -> io::Result<RawRequest> {
        for _ in 0..=MAX_VERSION_REQUESTS {
            match frame::parse_request(self.next_frame().await?) {
                Ok(request) if request.api == expected => return Ok(request),
                Ok(request) if request.api == ApiKey::ApiVersions => {
                    let body = frame::decode_body(&request).map_err(refusal)?;
                    let response = api::api_versions(request.version, body);
                    self.respond(&request, &response).await?;
                }
                Ok(RawRequest { api, .. }) => {
                    return Err(refusal(format_args!(
                        "it sent {api:?} in place of {expected:?}; it must log in by SASL first"
                    )));
                }
                Err(FrameError::NewerApiVersions { correlation_id }) => {
                    let mut out = BytesMut::new();
                    frame::encode_newer_api_versions(&mut out, correlation_id).map_err(refusal)?;
                    self.stream.send(&out, false).await?;
                }
                Err(error) => return Err(refusal(error)),
            }
        }
        Err(refusal("it keeps sending ApiVersions"))
    }

    async fn next_frame(&self) -> io::Result<Bytes> {
        let max_bytes = self.listener.settings.max_login_bytes;
        let claimed = self.receive(LENGTH_BYTES).await?.get_u32() as usize;
        if claimed > max_bytes {
            // The header of a TLS handshake record, read as a length.
            return Err(match claimed >> 16 {
                0x1603 => refusal("it speaks TLS, and this listener does not"),
                _ => refusal(format_args!(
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
        frame::encode_response(&mut out, id, version, response).map_err(refusal)?;
        self.stream.send(&out, false).await
    }
}

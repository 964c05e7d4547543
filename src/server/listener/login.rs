//! The broker's side of a SASL login, in Kafka's requests.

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

use crate::config::is_wholly_unresolved;
use crate::protocol::ErrorCode;
use crate::protocol::frame::{self, FrameError, LENGTH_BYTES, RawRequest};
use crate::runtime;
use crate::security::sasl::{EnabledMechanism, SaslError, ServerExchange, ServerStep, StoredUsers};
use crate::security::{Identity, Listener};
use crate::server::api;
use crate::server::connection::FrameReader;
use crate::server::shard::Shard;
use crate::server::stream::{self, Stream};

/// The buffer grows in steps of this size, as the bytes arrive.
const READ_BYTES: usize = 1024;
/// A client repeats ApiVersions after each unsupported version. The limit keeps unread responses
/// from piling up.
const MAX_VERSION_REQUESTS: usize = 8;
/// How long a rejected client has to read the error. kafka-python discards a response that arrives
/// together with the end of the stream.
const CLOSE_DELAY: Duration = Duration::from_millis(250);

pub(super) fn rejection(reason: impl ToString) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, reason.to_string())
}

pub(super) struct SaslLogin<'a, 'r> {
    shard: &'a Shard,
    listener: &'a Listener,
    stream: &'a Stream,
    peer: SocketAddr,
    renewal: Option<Renewal<'a, 'r>>,
}

/// A login on a connection that has one already.
struct Renewal<'a, 'r> {
    identity: &'a Identity,
    /// The first request, until it is taken.
    handshake: Option<Bytes>,
    input: &'a mut FrameReader<'r>,
}

impl<'a, 'r> SaslLogin<'a, 'r> {
    pub fn new(
        shard: &'a Shard,
        listener: &'a Listener,
        stream: &'a Stream,
        peer: SocketAddr,
    ) -> Self {
        Self {
            shard,
            listener,
            stream,
            peer,
            renewal: None,
        }
    }

    pub fn renew(
        &mut self,
        identity: &'a Identity,
        handshake: Bytes,
        input: &'a mut FrameReader<'r>,
    ) {
        self.renewal = Some(Renewal {
            identity,
            handshake: Some(handshake),
            input,
        });
    }

    pub async fn log_in(&mut self) -> io::Result<Identity> {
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
            let step = async { Ok(self.step(enabled, &mut exchange, &token).await) };
            // A client that disconnects leaves the queue of password checks.
            let left = async {
                self.stream.hung_up().await;
                Err(rejection("it left before its password was checked"))
            };
            let error = match step.or(left).await? {
                Ok((reply, identity)) => {
                    self.send_token(request, reply, identity.as_ref()).await?;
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
        enabled: &EnabledMechanism,
        exchange: &mut ServerExchange<'_>,
        token: &[u8],
    ) -> Result<(Vec<u8>, Option<Identity>), SaslError> {
        let step = |exchange: &mut ServerExchange<'_>| {
            let image = self.shard.image();
            let stored = StoredUsers {
                find: &|user| image.credentials(user),
                decoys: image.decoys(),
                decoy_secret: image.decoy_secret(),
            };
            exchange.step(token, &stored)
        };
        let (reply, user, lifetime) = loop {
            break match step(exchange)? {
                ServerStep::Retry(pause) => {
                    runtime::sleep(pause).await;
                    continue;
                }
                ServerStep::Challenge(challenge) => return Ok((challenge, None)),
                ServerStep::Done {
                    reply,
                    principal,
                    is_configured,
                    lifetime,
                } => (reply, (principal, is_configured), lifetime),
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
                    (Vec::new(), (principal, false), None)
                }
            };
        };
        let identity = self.listener.logged_in(enabled, user, lifetime);
        let user_of = |it: &Identity| (it.principal.clone(), it.session.map(|it| it.mechanism));
        match &self.renewal {
            Some(old) if user_of(old.identity) != user_of(&identity) => Err(SaslError::OtherUser),
            _ => Ok((reply, Some(identity))),
        }
    }

    /// Also returns whether tokens come in SaslAuthenticate requests. After a version 0 handshake
    /// they come as raw frames.
    async fn negotiate_mechanism(&mut self) -> io::Result<(&'a EnabledMechanism, bool)> {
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
    async fn next_request(&mut self, expected: ApiKey) -> io::Result<RawRequest> {
        for _ in 0..=MAX_VERSION_REQUESTS {
            match frame::parse_request(self.next_frame().await?) {
                Ok(request) if request.api == expected => return Ok(request),
                Ok(request) if request.api == ApiKey::ApiVersions => {
                    let body = frame::decode_body(&request).map_err(rejection)?;
                    let is_on_controller =
                        std::ptr::eq(self.listener, &*self.shard.node.listeners.quorum);
                    let response = api::api_versions(
                        &self.shard.image(),
                        is_on_controller,
                        request.version,
                        body,
                    );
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

    async fn next_frame(&mut self) -> io::Result<Bytes> {
        let max_bytes = self.listener.settings.max_login_bytes;
        if let Some(Renewal {
            handshake, input, ..
        }) = &mut self.renewal
        {
            if let Some(first) = handshake.take() {
                return Ok(first);
            }
            let frame = input.next_frame(false).await.map_err(io::Error::other)?;
            return match frame.bytes.len() <= max_bytes {
                true => Ok(Bytes::copy_from_slice(&frame.bytes)),
                false => Err(rejection("it exceeded sasl.server.max.receive.size")),
            };
        }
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

    async fn send_token(
        &self,
        request: Option<RawRequest>,
        token: Vec<u8>,
        identity: Option<&Identity>,
    ) -> io::Result<()> {
        if let Some(request) = request {
            let left = identity
                .and_then(|it| it.session)
                .map(|it| it.ends_at - Instant::now());
            // 0 would mean that the session has no end.
            let lifetime_ms = left.map_or(0, |left| (left.as_millis() as i64).max(1));
            let response = SaslAuthenticateResponse::default()
                .with_auth_bytes(token.into())
                .with_session_lifetime_ms(lifetime_ms);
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

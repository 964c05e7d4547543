//! TLS and SASL for connections between nodes, whose messages only nodes may send.
//!
//! The quorum must work before there is any metadata, and it carries the stored credentials. So a
//! peer authenticates here only by its certificate, or as a user in this node's static settings.

use std::io;
use std::time::Duration;

use rustls::pki_types::CertificateDer;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use tokio_rustls::TlsAcceptor;

use super::journal::JournalFrame;
use super::wire::{self, QuorumLogin, QuorumReply, invalid};
use crate::security::sasl::{
    self, ClientExchange, SaslError, ServerExchange, ServerStep, StoredUsers,
};
use crate::security::{Identity, Listener, Protocol, tls};

/// After this long without a request, the node that accepted a connection closes it.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// The frame kind of a SASL token.
const TOKEN: u16 = u16::MAX;

pub trait Duplex: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Duplex for T {}

pub type Channel = BufReader<Box<dyn Duplex>>;

fn channel(stream: impl Duplex + 'static) -> Channel {
    BufReader::new(Box::new(stream))
}

pub async fn write(channel: &mut Channel, message: &[u8]) -> io::Result<()> {
    channel.write_all(message).await?;
    channel.flush().await
}

/// The error's message, with advice if it is a TLS error.
pub fn describe(error: &io::Error) -> String {
    let of_tls = error.get_ref().and_then(|inner| inner.downcast_ref());
    of_tls.map_or_else(|| error.to_string(), tls::explain)
}

fn attach(body: Vec<u8>) -> [JournalFrame; 1] {
    [JournalFrame { kind: TOKEN, body }]
}

fn token(attached: &[JournalFrame]) -> &[u8] {
    attached.first().map_or(&[], |frame| &frame.body)
}

/// The client's side: TLS handshake and login. `address` is the `HOST:PORT` that `stream` is
/// connected to.
pub async fn connect(stream: TcpStream, address: &str, listener: &Listener) -> io::Result<Channel> {
    let mut channel = match listener.tls_connector() {
        None => channel(stream),
        Some(connector) => {
            let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
            let stream = connector.connect_over(host, stream)?.await?;
            let shown = stream.get_ref().1.peer_certificates();
            (listener.check_server_is_node(shown.and_then(<[_]>::first))).map_err(invalid)?;
            channel(stream)
        }
    };
    if let Some(login) = &listener.login {
        let max_bytes = listener.settings.max_login_bytes;
        log_in(&mut channel, login, max_bytes).await?;
    }
    Ok(channel)
}

/// This protocol has its own framing and no SaslHandshake, so it drives the token exchange
/// directly.
async fn log_in(channel: &mut Channel, login: &sasl::Login, max_bytes: usize) -> io::Result<()> {
    let mechanism = login.mechanism.name().to_owned();
    let message = QuorumLogin { mechanism };
    let (mut exchange, first) = ClientExchange::start(login).map_err(invalid)?;
    let mut next = Some(first);
    while let Some(ours) = next {
        write(channel, &wire::encode(&message, &attach(ours))?).await?;
        next = match wire::read_at_most(channel, max_bytes).await? {
            (QuorumReply::Done, theirs) => exchange.step(token(&theirs)).map_err(invalid)?,
            (QuorumReply::Refused(reason), _) => {
                return Err(invalid(format!("cannot log in: {}", reason.escape_debug())));
            }
            _ => return Err(invalid("cannot log in: the reply does not fit")),
        };
    }
    Ok(())
}

pub enum Accepted {
    /// With the end of its token, if it has logged in with one.
    Node(Channel, Option<Instant>),
    /// A peer that speaks Kafka's protocol, and has yet to be authenticated.
    KafkaClient(Channel, Option<CertificateDer<'static>>),
}

/// The server's side: TLS handshake and authentication. An `InvalidData` error says why the peer
/// was refused.
pub async fn accept(stream: TcpStream, listener: &Listener) -> io::Result<Accepted> {
    stream.set_nodelay(true)?;
    let settings = &listener.settings;
    let set_up = async {
        let (mut channel, certificate) = match listener.tls_server() {
            None => (channel(stream), None),
            Some(config) => {
                let stream = TlsAcceptor::from(config.usual).accept(stream).await?;
                let shown = stream.get_ref().1.peer_certificates();
                let certificate = shown.and_then(<[_]>::first).cloned();
                (channel(stream), certificate)
            }
        };
        // A request of Kafka's starts with its length, and no node's message with a 0.
        if channel.fill_buf().await?.first() == Some(&0) {
            return Ok(Accepted::KafkaClient(channel, certificate));
        }
        let known =
            (!settings.protocol.has_sasl()).then(|| listener.identify(certificate.as_ref()));
        authenticate(channel, known, listener).await
    };
    match settings.protocol {
        Protocol::Plaintext => within(Instant::now() + IDLE_TIMEOUT, set_up).await,
        _ => within(Instant::now() + settings.setup_timeout, set_up).await,
    }
}

/// `known` is the identity from the peer's certificate, on a listener without SASL.
async fn authenticate(
    mut channel: Channel,
    known: Option<Result<Identity, String>>,
    listener: &Listener,
) -> io::Result<Accepted> {
    let checked = match known.map(|identity| identity?.require_node()) {
        None => serve_login(&mut channel, listener).await,
        Some(Ok(())) => Ok(None),
        Some(Err(reason)) => {
            // Closing with the request unread would reset the connection, and the peer would never
            // see the reason.
            let max_bytes = listener.settings.max_login_bytes;
            let _ = wire::read_at_most::<serde::de::IgnoredAny>(&mut channel, max_bytes).await;
            Err(invalid(reason))
        }
    };
    if let Err(error) = &checked
        && error.kind() == io::ErrorKind::InvalidData
    {
        let refusal = wire::encode(&QuorumReply::Refused(error.to_string()), &[])?;
        let _ = write(&mut channel, &refusal).await;
    }
    checked.map(|ends_at| Accepted::Node(channel, ends_at))
}

async fn serve_login(channel: &mut Channel, listener: &Listener) -> io::Result<Option<Instant>> {
    let mut exchange = None;
    loop {
        let read =
            wire::read_at_most::<QuorumLogin>(channel, listener.settings.max_login_bytes).await;
        let (QuorumLogin { mechanism }, attached) = read.map_err(|error| match error.kind() {
            io::ErrorKind::InvalidData => invalid("this port is for nodes, which log in by SASL"),
            _ => error,
        })?;
        let offer = listener.enabled_mechanism(&mechanism);
        let offer = offer.ok_or_else(|| invalid("its SASL mechanism is not enabled here"))?;
        let exchange = exchange.get_or_insert_with(|| ServerExchange::new(offer));
        let not_before = Instant::now() + listener.settings.failure_delay;
        let step = loop {
            let step = exchange.step(token(&attached), &StoredUsers::none());
            match step {
                Ok(ServerStep::Retry(pause)) => sleep(pause).await,
                step => break step,
            }
        };
        let (reply, is_last, lifetime) = match step {
            Ok(ServerStep::Challenge(challenge)) => (challenge, false, None),
            Ok(ServerStep::Done {
                reply,
                principal,
                is_configured,
                lifetime,
            }) => {
                let identity = listener.logged_in(offer, (principal, is_configured), lifetime);
                identity.require_node().map_err(invalid)?;
                (reply, true, lifetime)
            }
            failed => {
                let error = failed.err().unwrap_or(SaslError::Credentials);
                sleep_until(not_before).await;
                return Err(invalid(error));
            }
        };
        write(channel, &wire::encode(&QuorumReply::Done, &attach(reply))?).await?;
        if is_last {
            return Ok(lifetime.map(|it| Instant::now() + it));
        }
    }
}

pub async fn within<T>(
    deadline: Instant,
    work: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    let late = || io::Error::new(io::ErrorKind::TimedOut, "no answer in time");
    (timeout_at(deadline, work).await).unwrap_or_else(|_| Err(late()))
}

//! The listener: where the console may listen, TLS, and the limits on connections.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustls::pki_types::CertificateDer;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use super::guard::Guard;
use super::metrics::MetricsSource;
use super::routes::Routes;
use super::sessions::Sessions;
use super::snapshot::Sampling;
use crate::client::ConnectionConfig;
use crate::security::SecurityError;
use crate::security::sasl::Mechanism;
use crate::security::tls::{ClientAuth, TlsSettings};

/// Further connections wait in the kernel's queue.
const MAX_CONNECTIONS: usize = 256;
/// Room for the longest URL that hyper takes, and cookies.
const MAX_HEAD_BYTES: usize = 128 << 10;
/// For a TLS handshake, for a request's head, and for an idle connection.
const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
/// After this, a connection is closed once its response is sent, or after as long again.
const CONNECTION_LIFETIME: Duration = Duration::from_secs(60 * 60);
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);
const EXPIRY_INTERVAL: Duration = Duration::from_secs(10);
const CERTIFICATE_KEY: &str = "ssl.certificate.location";

pub struct ConsoleSettings {
    pub connection: ConnectionConfig,
    pub listen: SocketAddr,
    pub tls: Option<TlsFiles>,
    /// If set, everybody must log in as a Kafka user with this mechanism.
    pub login: Option<Mechanism>,
    pub is_read_only: bool,
    /// The `HOST:PORT` of brokers' metrics.
    pub metrics: Vec<String>,
    pub sampling: Sampling,
}

/// The paths of PEM files. Without a key file, the key is in the certificate's.
pub struct TlsFiles {
    pub certificate: String,
    pub key: Option<String>,
}

/// A console that has its port, and serves nothing yet.
pub struct Console {
    settings: ConsoleSettings,
    listener: TcpListener,
    guard: Guard,
    acceptor: Option<TlsAcceptor>,
}

impl TlsFiles {
    fn load(&self) -> Result<(TlsAcceptor, Option<CertificateDer<'static>>), SecurityError> {
        let settings = TlsSettings::read(&|key| match key {
            CERTIFICATE_KEY => Some(&self.certificate),
            "ssl.key.location" => self.key.as_deref(),
            _ => None,
        })?;
        let material = settings.open()?;
        let acceptor = material.server(ClientAuth::None)?.usual.into();
        Ok((acceptor, material.certificate().cloned()))
    }
}

impl Console {
    pub fn bind(settings: ConsoleSettings) -> Result<Self, String> {
        let address = settings.listen;
        if !address.ip().is_loopback() && (settings.tls.is_none() || settings.login.is_none()) {
            return Err(format!(
                "{address} is open to other machines, so the console needs --tls-cert, --tls-key \
                 and --login; or leave it on loopback, and forward its port with ssh"
            ));
        }
        let tls = settings.tls.as_ref().map(TlsFiles::load).transpose();
        let tls = tls.map_err(|error| match error.key.as_str() {
            "ssl.key.location" => format!("--tls-key: {}", error.problem),
            _ => format!("--tls-cert: {}", error.problem),
        })?;
        let (acceptor, certificate) = tls.unzip();
        let certificate = certificate.flatten();
        let listener = TcpListener::bind(address)
            .map_err(|cause| format!("the console cannot listen on {address}: {cause}"))?;
        Ok(Self {
            settings,
            listener,
            guard: Guard { certificate },
            acceptor,
        })
    }

    /// Serves on threads of its own until the process ends. Returns its URL.
    pub fn start(self) -> io::Result<String> {
        let (settings, address) = (self.settings, self.listener.local_addr()?);
        let (url, refresh) = (
            format!("{}://{address}/", self.guard.scheme()),
            settings.sampling.interval,
        );
        let metrics = (settings.metrics.into_iter()).map(|it| MetricsSource::start(it, refresh));
        let routes = Arc::new(Routes {
            guard: self.guard,
            sessions: Sessions::new(settings.connection, settings.login, settings.sampling)?,
            metrics: metrics.collect::<io::Result<_>>()?,
            is_read_only: settings.is_read_only,
            refresh,
            port: address.port(),
        });
        let runtime = (tokio::runtime::Builder::new_current_thread().enable_all()).build()?;
        self.listener.set_nonblocking(true)?;
        let listener = runtime.block_on(async { self.listener.try_into() })?;
        runtime.spawn(expire_sessions(routes.clone()));
        let serve = move || runtime.block_on(accept(listener, self.acceptor, routes));
        (std::thread::Builder::new().name("hayase-console".into())).spawn(serve)?;
        Ok(url)
    }
}

async fn expire_sessions(routes: Arc<Routes>) {
    loop {
        sleep(EXPIRY_INTERVAL).await;
        routes.sessions.expire();
    }
}

async fn accept(listener: tokio::net::TcpListener, tls: Option<TlsAcceptor>, routes: Arc<Routes>) {
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(permit) = permits.clone().acquire_owned().await {
        let Ok((stream, peer)) = listener.accept().await else {
            sleep(ACCEPT_BACKOFF).await;
            continue;
        };
        let (tls, routes) = (tls.clone(), routes.clone());
        // Errors on a connection are the browser's, and are not logged.
        tokio::spawn(async move {
            let _ = stream.set_nodelay(true);
            match tls {
                None => serve(stream, peer.ip(), routes).await,
                Some(tls) => {
                    if let Ok(Ok(stream)) = timeout(HEAD_TIMEOUT, tls.accept(stream)).await {
                        serve(stream, peer.ip(), routes).await;
                    }
                }
            }
            drop(permit);
        });
    }
}

async fn serve(stream: impl AsyncRead + AsyncWrite + Unpin, peer: IpAddr, routes: Arc<Routes>) {
    let service = service_fn(|request| routes.clone().answer(peer, request));
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEAD_TIMEOUT)
        .max_buf_size(MAX_HEAD_BYTES)
        .serve_connection(TokioIo::new(stream), service);
    let mut connection = std::pin::pin!(connection);
    if timeout(CONNECTION_LIFETIME, &mut connection).await.is_err() {
        connection.as_mut().graceful_shutdown();
        let _ = timeout(CONNECTION_LIFETIME, connection).await;
    }
}

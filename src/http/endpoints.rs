//! The HTTP listener. It shares a thread with Raft, so connections are limited in number, size and
//! time.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tracing::error;

use super::monitor::BrokerMonitor;
use super::scrape::Scraper;
use crate::runtime::steady_ms;

/// A further connection closes the oldest, so that idle ones cannot lock out a health check.
const MAX_CONNECTIONS: usize = 32;
const MAX_HEAD_BYTES: usize = 8192;
const HEADER_TIMEOUT: Duration = Duration::from_secs(5);
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Runs until the control thread ends. `socket` must be listening and non-blocking.
pub async fn serve(monitor: Arc<BrokerMonitor>, socket: std::net::TcpListener) {
    let listener = match TcpListener::from_std(socket) {
        Ok(listener) => listener,
        Err(cause) => return error!("cannot serve HTTP: {cause}"),
    };
    tokio::spawn(monitor.clone().keep_probing());
    let scraper = Scraper::start(monitor.clone());
    let mut connections = VecDeque::<JoinHandle<()>>::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_BACKOFF).await;
            continue;
        };
        connections.retain(|connection| !connection.is_finished());
        let is_full = connections.len() == MAX_CONNECTIONS;
        if let Some(oldest) = connections.pop_front_if(|_| is_full) {
            oldest.abort();
        }
        let (monitor, scraper) = (monitor.clone(), scraper.clone());
        connections.push_back(tokio::spawn(serve_connection(stream, monitor, scraper)));
        tokio::task::yield_now().await;
    }
}

async fn serve_connection(stream: TcpStream, monitor: Arc<BrokerMonitor>, scraper: Scraper) {
    let service = service_fn(|request| answer(request, &monitor, &scraper));
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEADER_TIMEOUT)
        .max_buf_size(MAX_HEAD_BYTES)
        .keep_alive(false)
        .half_close(true)
        .serve_connection(TokioIo::new(stream), service);
    // Errors here are the client's, and are not logged.
    let _ = timeout(CONNECTION_TIMEOUT, connection).await;
}

async fn answer(
    request: Request<Incoming>,
    monitor: &BrokerMonitor,
    scraper: &Scraper,
) -> Result<Response<Full<Bytes>>, Infallible> {
    if ![Method::GET, Method::HEAD].contains(request.method()) {
        let mut response = plain(StatusCode::METHOD_NOT_ALLOWED, "use GET");
        (response.headers_mut()).insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
        return Ok(response);
    }
    let status = |outcome: Result<(), String>| match outcome {
        Ok(()) => plain(StatusCode::OK, "ok"),
        Err(reason) => plain(StatusCode::SERVICE_UNAVAILABLE, &reason),
    };
    Ok(match request.uri().path() {
        "/healthz" => status(monitor.health(steady_ms())),
        "/readyz" => status(monitor.readiness(steady_ms())),
        "/metrics" => match scraper.page().await {
            Some(page) => response(StatusCode::OK, OPEN_METRICS, page),
            None => status(Err("stopping".into())),
        },
        _ => plain(StatusCode::NOT_FOUND, "try /metrics, /healthz or /readyz"),
    })
}

fn plain(status: StatusCode, line: &str) -> Response<Full<Bytes>> {
    let body = format!("{line}\n").into();
    response(status, "text/plain; charset=utf-8", body)
}

fn response(status: StatusCode, kind: &'static str, body: Bytes) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::new(body));
    *response.status_mut() = status;
    (response.headers_mut()).insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}

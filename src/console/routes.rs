//! Checks each request, calls its handler, and makes the response.

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::poll_fn;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, Limited, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::header::{CONTENT_DISPOSITION, CONTENT_TYPE, COOKIE, HeaderName, SET_COOKIE};
use hyper::http::request::Parts;
use hyper::{Method, Request, Response, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::api::{changes, overview, record, scan, tail};
use super::assets;
use super::error::ApiError;
use super::guard::Guard;
use super::metrics::MetricsSource;
use super::sessions::{Session, Sessions};
use crate::security::Secret;

/// Room for a record of Kafka's default limit, with JSON's escapes.
const MAX_BODY_BYTES: usize = 2 << 20;
const MAX_LOGIN_BYTES: usize = 4 << 10;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);
const JSON: &str = "application/json";
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
                      connect-src 'self'; base-uri 'none'; form-action 'none'; \
                      frame-ancestors 'none'; require-trusted-types-for 'script'";
const COMMON_HEADERS: [(&str, &str); 6] = [
    ("cache-control", "no-store"),
    ("content-security-policy", POLICY),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
];

type Reply = Response<UnsyncBoxBody<Bytes, Infallible>>;

pub struct Routes {
    pub guard: Guard,
    pub sessions: Sessions,
    pub metrics: Vec<MetricsSource>,
    pub is_read_only: bool,
    pub refresh: Duration,
    /// It names the cookie, since a browser does not keep the cookies of two ports apart.
    pub port: u16,
}

#[derive(Deserialize)]
struct Credentials {
    user: String,
    password: String,
}

impl Routes {
    pub async fn answer(
        self: Arc<Self>,
        peer: IpAddr,
        request: Request<Incoming>,
    ) -> Result<Reply, Infallible> {
        let mut reply = self
            .try_answer(peer, request)
            .await
            .unwrap_or_else(|error| {
                let mut reply = json_reply(&json!({"error": error.message}));
                *reply.status_mut() = error.status;
                reply
            });
        for (name, value) in COMMON_HEADERS {
            reply = with_header(reply, HeaderName::from_static(name), value);
        }
        Ok(reply)
    }

    async fn try_answer(
        self: Arc<Self>,
        peer: IpAddr,
        request: Request<Incoming>,
    ) -> Result<Reply, ApiError> {
        let (head, body) = request.into_parts();
        self.guard.check_host(&head.headers)?;
        if let (&Method::GET | &Method::HEAD, Some((kind, content))) =
            (&head.method, assets::find(head.uri.path()))
        {
            return Ok(reply(kind, content.into()));
        }
        self.guard.check_origin(&head.headers)?;
        let session = self.sessions.find(self.token(&head));
        let max_bytes = session.as_ref().map_or(MAX_LOGIN_BYTES, |_| MAX_BODY_BYTES);
        let body = match head.method {
            Method::POST => read_body(&head, body, max_bytes).await?,
            _ => Bytes::new(),
        };
        let handler =
            tokio::task::spawn_blocking(move || self.dispatch(peer, &head, &body, session));
        (handler.await).map_err(|error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, error))?
    }

    fn dispatch(
        &self,
        peer: IpAddr,
        head: &Parts,
        body: &[u8],
        session: Option<Arc<Session>>,
    ) -> Result<Reply, ApiError> {
        let unknown = || ApiError::not_found("there is no such page");
        let name = head.uri.path().strip_prefix("/api/").ok_or_else(unknown)?;
        let route = (head.method.as_str(), name);
        let session = match (route, session) {
            (("GET", "session"), session) => return Ok(self.describe(session.as_deref())),
            (("POST", "login"), _) => return self.log_in(peer, from_json(body)?),
            (("POST", "logout"), _) => return self.log_out(head),
            (_, None) => return Err(ApiError::new(StatusCode::UNAUTHORIZED, "log in first")),
            (_, Some(session)) => session,
        };
        let user = &*session.user;
        let json = match route {
            ("GET", "cluster") => overview::cluster(user, &self.metrics),
            ("GET", "topics") => overview::topics(user, &query(head)?),
            ("GET", "topic") => overview::topic(user, &query(head)?),
            ("GET", "partitions") => overview::partitions(user, &query(head)?, &query(head)?),
            ("GET", "settings") => overview::settings(user, &query(head)?),
            ("GET", "groups") => overview::groups(user, &query(head)?, &query(head)?),
            ("GET", "group") => overview::group(user, &query(head)?),
            ("GET", "offsets") => overview::offsets(user, &query(head)?, &query(head)?),
            ("GET", "members") => overview::members(user, &query(head)?, &query(head)?),
            ("GET", "record") => record::show(user, &query(head)?),
            ("GET", "download") => return Ok(download(record::download(user, &query(head)?)?)),
            ("GET", "tail") => return Ok(lines(tail::start(&session, query(head)?)?)),
            // It only reads, but the place to resume from may be too long for a URL.
            ("POST", "records") => scan::page(user, &from_json(body)?),
            ("POST", _) if self.is_read_only => {
                Err(ApiError::forbidden("the console is read-only"))
            }
            ("POST", "preview/create-topic") => changes::create_topic(user, from_json(body)?),
            ("POST", "preview/alter-setting") => changes::alter_setting(user, from_json(body)?),
            ("POST", "preview/produce") => changes::produce(user, from_json(body)?),
            ("POST", "preview/reset-offsets") => changes::reset_offsets(user, from_json(body)?),
            ("POST", "apply") => changes::apply(user, &from_json(body)?),
            _ => Err(unknown()),
        };
        Ok(json_reply(&json?))
    }

    fn describe(&self, session: Option<&Session>) -> Reply {
        json_reply(&json!({
            "user": session.and_then(|session| session.name.as_ref()),
            "needs_login": session.is_none(),
            "read_only": self.is_read_only,
            "refresh_ms": self.refresh.as_millis(),
        }))
    }

    fn log_in(
        &self,
        peer: IpAddr,
        Credentials { user, password }: Credentials,
    ) -> Result<Reply, ApiError> {
        let token = (self.sessions.logins()?).log_in(peer, user, Secret::new(password))?;
        Ok(self.set_cookie(&token))
    }

    fn log_out(&self, head: &Parts) -> Result<Reply, ApiError> {
        (self.sessions.logins()?).log_out(self.token(head).unwrap_or_default());
        Ok(self.set_cookie("; Max-Age=0"))
    }

    /// With the prefix `__Host-`, a browser lets no other host of the domain set it.
    fn cookie_name(&self) -> String {
        let prefix = self.guard.certificate.as_ref().map_or("", |_| "__Host-");
        format!("{prefix}hayase-{}", self.port)
    }

    fn set_cookie(&self, value: &str) -> Reply {
        let secure = self.guard.certificate.as_ref().map_or("", |_| "; Secure");
        let name = self.cookie_name();
        let cookie = format!("{name}={value}; Path=/; HttpOnly; SameSite=Strict{secure}");
        with_header(json_reply(&json!({})), SET_COOKIE, &cookie)
    }

    fn token<'a>(&self, head: &'a Parts) -> Option<&'a str> {
        let start = self.cookie_name() + "=";
        // Other programs' cookies for this host need not be text.
        let cookies = head.headers.get(COOKIE)?.as_bytes().split(|it| *it == b';');
        (cookies.flat_map(str::from_utf8)).find_map(|cookie| cookie.trim().strip_prefix(&start))
    }
}

async fn read_body(head: &Parts, body: Incoming, max_bytes: usize) -> Result<Bytes, ApiError> {
    // No form of another site can send this type.
    let kind = head.headers.get(CONTENT_TYPE);
    if !kind.is_some_and(|kind| kind.as_bytes().starts_with(JSON.as_bytes())) {
        let why = format!("the Content-Type must be {JSON}");
        return Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, why));
    }
    match tokio::time::timeout(BODY_TIMEOUT, Limited::new(body, max_bytes).collect()).await {
        Ok(Ok(body)) => Ok(body.to_bytes()),
        Ok(Err(error)) if error.is::<http_body_util::LengthLimitError>() => {
            let why = format!("the request is larger than {} KiB", max_bytes >> 10);
            Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, why))
        }
        Ok(Err(error)) => Err(ApiError::invalid(error)),
        Err(error) => Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, error)),
    }
}

fn query<T: DeserializeOwned>(head: &Parts) -> Result<T, ApiError> {
    serde_urlencoded::from_str(head.uri.query().unwrap_or_default()).map_err(ApiError::invalid)
}

fn from_json<T: DeserializeOwned>(body: &[u8]) -> Result<T, ApiError> {
    serde_json::from_slice(body).map_err(ApiError::invalid)
}

fn with_header(mut reply: Reply, name: HeaderName, value: &str) -> Reply {
    reply
        .headers_mut()
        .extend(value.parse().map(|it| (name, it)));
    reply
}

fn reply(kind: &str, body: Bytes) -> Reply {
    with_header(
        Response::new(Full::new(body).boxed_unsync()),
        CONTENT_TYPE,
        kind,
    )
}

fn json_reply(json: &Value) -> Reply {
    reply(JSON, json.to_string().into())
}

fn download(file: record::Download) -> Reply {
    let disposition = format!("attachment; filename=\"{}\"", file.name);
    let reply = reply("application/octet-stream", file.content.into());
    with_header(reply, CONTENT_DISPOSITION, &disposition)
}

fn lines(mut updates: tokio::sync::mpsc::Receiver<Value>) -> Reply {
    let frame = |update| Ok(Frame::data(Bytes::from(format!("{update}\n"))));
    let frames = poll_fn(move |cx| updates.poll_recv(cx).map(|update| update.map(frame)));
    let reply = Response::new(StreamBody::new(frames).boxed_unsync());
    with_header(reply, CONTENT_TYPE, "application/x-ndjson")
}

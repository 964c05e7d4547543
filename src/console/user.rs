//! All that the console keeps for one Kafka user. It is read with that user's own connections, and
//! shared with no other.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use hyper::StatusCode;
use serde_json::{Value, json};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use uuid::Uuid;

use super::error::ApiError;
use super::sampler::Sampler;
use super::snapshot::{Sampling, Snapshot};
use crate::client::{Admin, ConnectionConfig, Error, ErrorKind};

const MAX_CALLS: usize = 8;
const MAX_TAILS: usize = 8;
const MAX_PREVIEWS: usize = 16;
const PREVIEW_LIFETIME: Duration = Duration::from_secs(10 * 60);
/// How long a request waits for the first sample, or for the one that shows its change.
const SAMPLE_WAIT: Duration = Duration::from_secs(5);

/// Makes a change that has been previewed, and says what it did.
pub type Change = Box<dyn FnOnce(&mut Admin) -> Result<String, ApiError> + Send>;

pub struct User {
    connection: ConnectionConfig,
    sampler: Sampler<Snapshot, Error>,
    calls: Arc<Semaphore>,
    tails: Arc<Semaphore>,
    /// By token, oldest first.
    previews: Mutex<VecDeque<(String, Instant, Change)>>,
}

impl User {
    pub fn start(connection: ConnectionConfig, sampling: Sampling) -> io::Result<Self> {
        let own = connection.clone();
        let sampler = Sampler::start(sampling.interval, move |previous| {
            Snapshot::take(&own, sampling, previous.unwrap_or(&Snapshot::default()))
        })?;
        Ok(Self {
            connection,
            sampler,
            calls: Arc::new(Semaphore::new(MAX_CALLS)),
            tails: Arc::new(Semaphore::new(MAX_TAILS)),
            previews: Mutex::default(),
        })
    }

    /// Whether the cluster has stopped accepting the user's password.
    pub fn is_refused(&self) -> bool {
        (self.sampler.error()).is_some_and(|error| error.kind() == ErrorKind::Authentication)
    }

    /// Answers from the last good sample, and adds how old that is and why there is no newer.
    pub fn with_snapshot(
        &self,
        answer: impl FnOnce(&Snapshot) -> Result<Value, ApiError>,
    ) -> Result<Value, ApiError> {
        let reading = self.sampler.read(SAMPLE_WAIT);
        let no_answer = || format!("{} has yet to answer", self.connection.bootstrap_servers);
        let failure = reading.error.map(|error| error.to_string());
        let Some(snapshot) = reading.sample else {
            // The first sample of a large cluster is slow, and that is no outage.
            let waiting = || ApiError::new(StatusCode::GATEWAY_TIMEOUT, no_answer());
            return Err(failure.map_or_else(waiting, ApiError::unreachable));
        };
        let error = failure.or_else(|| reading.is_overdue.then(no_answer));
        let mut reply = answer(&snapshot).map_err(|refusal| match &error {
            // The topic or group may be newer than the sample.
            Some(error) if refusal.status == StatusCode::NOT_FOUND => ApiError::unreachable(error),
            _ => refusal,
        })?;
        reply["sample"] =
            json!({"at_ms": snapshot.at_ms, "error": error, "warnings": snapshot.warnings});
        Ok(reply)
    }

    /// Runs `call` on a new connection, unless the user has too many under way.
    pub fn with_admin<T>(
        &self,
        call: impl FnOnce(&mut Admin) -> Result<T, ApiError>,
    ) -> Result<T, ApiError> {
        let busy = |_| ApiError::busy(format!("{MAX_CALLS} requests are under way; try again"));
        let _permit = self.calls.try_acquire().map_err(busy)?;
        call(&mut Admin::connect(self.connection.clone())?)
    }

    pub fn tail_permit(&self) -> Result<OwnedSemaphorePermit, ApiError> {
        let busy = |_| ApiError::busy(format!("{MAX_TAILS} live tails are open; stop one first"));
        self.tails.clone().try_acquire_owned().map_err(busy)
    }

    /// Keeps a change until it is applied, and returns the token for that.
    pub fn propose(&self, change: Change) -> String {
        let token = Uuid::new_v4().simple().to_string();
        let mut previews = self.previews.lock().unwrap_or_else(PoisonError::into_inner);
        if previews.len() == MAX_PREVIEWS {
            previews.pop_front();
        }
        previews.push_back((token.clone(), Instant::now(), change));
        token
    }

    /// A token serves once, so a repeated request cannot produce a record twice.
    pub fn apply(&self, token: &str) -> Result<String, ApiError> {
        let message = self.with_admin(|admin| {
            let mut previews = self.previews.lock().unwrap_or_else(PoisonError::into_inner);
            previews.retain(|(_, made_at, _)| made_at.elapsed() < PREVIEW_LIFETIME);
            let index = previews.iter().position(|(it, ..)| it == token);
            let Some((.., change)) = index.and_then(|index| previews.remove(index)) else {
                let why = "this preview has expired or was applied already; preview it again";
                return Err(ApiError::new(StatusCode::CONFLICT, why));
            };
            drop(previews);
            change(admin)
        })?;
        self.sampler.hurry(SAMPLE_WAIT);
        Ok(message)
    }
}

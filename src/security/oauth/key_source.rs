//! Keeps the issuer's keys up to date: at an interval, and sooner if a token fits none of them.

use std::io;
use std::sync::mpsc::{self, RecvTimeoutError, SyncSender};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use tracing::warn;

use super::endpoint::{Endpoint, FetchError};
use super::jwt::KeySet;

/// Anyone can send a token with an unknown key, so this bounds the load on the issuer.
const MIN_INTERVAL: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone, Default)]
pub(super) struct FetchedKeys {
    /// From the last fetch that succeeded.
    pub keys: Arc<KeySet>,
    /// When the last finished attempt began.
    pub attempted_at: Option<Instant>,
}

/// Its thread ends when this is dropped.
pub(super) struct KeySource {
    fetched: Arc<Mutex<FetchedKeys>>,
    wake: SyncSender<()>,
}

pub(super) fn fetch(endpoint: &Endpoint) -> Result<KeySet, FetchError> {
    KeySet::parse(&endpoint.fetch(None)?).map_err(FetchError::Refused)
}

impl KeySource {
    pub fn start(endpoint: Endpoint, interval: Duration, first: KeySet) -> io::Result<Self> {
        let mut has_failed = first.is_empty();
        let fetched = Arc::new(Mutex::new(FetchedKeys {
            keys: first.into(),
            attempted_at: None,
        }));
        let ((wake, woken), shared) = (mpsc::sync_channel(1), fetched.clone());
        let refresh = move || {
            loop {
                let pause = match has_failed {
                    true => interval.min(RETRY_INTERVAL),
                    false => interval,
                };
                if woken.recv_timeout(pause) == Err(RecvTimeoutError::Disconnected) {
                    return;
                }
                let (began, keys) = (Instant::now(), fetch(&endpoint));
                if let (Err(error), false) = (&keys, has_failed) {
                    warn!("cannot refresh the JWKS, so its last keys stay in use: {error}");
                }
                has_failed = keys.is_err();
                {
                    let mut fetched = shared.lock().unwrap_or_else(PoisonError::into_inner);
                    fetched.attempted_at = Some(began);
                    if let Ok(keys) = keys {
                        fetched.keys = keys.into();
                    }
                }
                thread::sleep(MIN_INTERVAL.min(interval));
            }
        };
        (thread::Builder::new().name("hayase-jwks".into())).spawn(refresh)?;
        Ok(Self { fetched, wake })
    }

    pub fn current(&self) -> FetchedKeys {
        (self.fetched.lock().unwrap_or_else(PoisonError::into_inner)).clone()
    }

    pub fn refresh_soon(&self) {
        _ = self.wake.try_send(());
    }
}

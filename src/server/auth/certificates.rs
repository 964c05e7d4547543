//! The thread that reloads TLS key stores and trust stores when they change.
//!
//! It compares contents, so a file may be rewritten, renamed or relinked. A change takes effect
//! once two polls in a row agree, since a half-written file can be valid PEM. Open connections keep
//! their old certificates.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use tracing::{info, warn};

use crate::security::tls::StoreContents;
use crate::security::{Listener, Listeners, SecurityError};

const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// The thread ends when this is dropped.
pub struct CertificateReloader {
    _stop: mpsc::Sender<()>,
}

impl CertificateReloader {
    pub fn start(listeners: &Listeners) -> io::Result<Self> {
        let all = listeners.clients.iter().chain([&listeners.quorum]);
        let secured = all.filter(|listener| listener.settings.tls.is_some());
        let mut watched: Vec<_> = secured.cloned().map(ReloadState::new).collect();
        let (_stop, stopped) = mpsc::channel();
        if !watched.is_empty() {
            let thread = std::thread::Builder::new().name("hayase-tls".into());
            thread.spawn(move || {
                while stopped.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                    watched.iter_mut().for_each(ReloadState::poll);
                }
            })?;
        }
        Ok(Self { _stop })
    }
}

struct ReloadState {
    listener: Arc<Listener>,
    seen: Option<Result<StoreContents, SecurityError>>,
    is_handled: bool,
}

impl ReloadState {
    fn new(listener: Arc<Listener>) -> Self {
        Self {
            listener,
            seen: None,
            is_handled: false,
        }
    }

    fn poll(&mut self) {
        let settings = &self.listener.settings;
        let now = settings.tls.as_ref().map(|tls| tls.read_stores());
        if now != self.seen {
            (self.seen, self.is_handled) = (now, false);
            return;
        }
        let is_due = !std::mem::replace(&mut self.is_handled, true);
        let Some(now) = now.filter(|_| is_due) else {
            return;
        };
        let (name, before) = (&settings.name, self.listener.own_principal());
        match now.and_then(|contents| self.listener.reload(contents)) {
            Ok(true) => info!("listener {name} has reloaded its certificates"),
            Ok(false) => {}
            Err(error) => warn!("listener {name} keeps its old certificates: {error}"),
        }
        if let (Some(before), Some(now)) = (before, self.listener.own_principal())
            && before != now
        {
            warn!(
                "on listener {name} this node was {before} and is now {now}; unless both are in \
                 super.users on every node, the nodes will refuse each other"
            );
        }
    }
}

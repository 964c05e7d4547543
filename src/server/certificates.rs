//! The thread that notices new key stores and trust stores.
//!
//! It compares contents, so it does not matter whether a file is rewritten, renamed or relinked. A
//! change counts once two looks in a row agree, since half of a file can be valid PEM. Connections
//! that are open keep what they were made with.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use tracing::{info, warn};

use crate::security::tls::StoreContents;
use crate::security::{Listener, Listeners, SecurityError};

const INTERVAL: Duration = Duration::from_secs(1);

/// The thread ends when this is dropped.
pub struct Reloader {
    _stop: mpsc::Sender<()>,
}

impl Reloader {
    pub fn start(listeners: &Listeners) -> io::Result<Self> {
        let all = listeners.clients.iter().chain([&listeners.quorum]);
        let secured = all.filter(|listener| listener.settings.tls.is_some());
        let mut watched: Vec<_> = secured.cloned().map(Watched::new).collect();
        let (_stop, stopped) = mpsc::channel();
        if !watched.is_empty() {
            let thread = std::thread::Builder::new().name("hayase-tls".into());
            thread.spawn(move || {
                while stopped.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                    watched.iter_mut().for_each(Watched::look);
                }
            })?;
        }
        Ok(Self { _stop })
    }
}

struct Watched {
    listener: Arc<Listener>,
    seen: Option<Result<StoreContents, SecurityError>>,
    is_dealt_with: bool,
}

impl Watched {
    fn new(listener: Arc<Listener>) -> Self {
        Self {
            listener,
            seen: None,
            is_dealt_with: false,
        }
    }

    fn look(&mut self) {
        let settings = &self.listener.settings;
        let now = settings.tls.as_ref().map(|tls| tls.read_stores());
        if now != self.seen {
            (self.seen, self.is_dealt_with) = (now, false);
            return;
        }
        let is_due = !std::mem::replace(&mut self.is_dealt_with, true);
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

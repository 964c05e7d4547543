//! Keeps the listeners in step with the dynamic configs, and with the files of their TLS stores.
//!
//! Files are compared by their contents, so one may be rewritten, renamed or relinked. Such a change
//! takes effect once two polls in a row agree, since a half-written file can be valid PEM. Open
//! connections keep their old certificates.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use tracing::{info, warn};

use super::limits::ConnectionLimits;
use super::node::Node;
use crate::config::BrokerConfig;
use crate::security::Listener;
use crate::security::tls::{StoreContents, TlsSettings};

const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Whether this broker could go from the settings `old` to `new`. This blocks.
pub fn check(node: &Node, old: &BrokerConfig, new: &BrokerConfig) -> Result<(), String> {
    ConnectionLimits::new(new)?;
    (new.check_cordoned_dirs()).map_err(|problem| format!("cordoned.log.dirs: {problem}"))?;
    let added = (new.dynamic.keys()).filter(|key| !old.dynamic.contains_key(*key));
    if let Some(key) = added.into_iter().find(|key| !new.has_listener_of(key)) {
        return Err(format!("{key}: this broker has no such listener"));
    }
    let secured = node.listeners.all().filter(|it| it.settings.tls.is_some());
    for listener in secured.filter(|_| changes_stores(old, new)) {
        let tls = new.tls_settings(&listener.settings.name);
        let checked = tls.and_then(|tls| listener.check_stores(&tls));
        checked.map_err(|error| new.resolved.redact(&error.to_string()))?;
    }
    Ok(())
}

pub fn changes_stores(old: &BrokerConfig, new: &BrokerConfig) -> bool {
    let [old, new] =
        [old, new].map(|it| it.dynamic.iter().filter(|(key, _)| key.contains(".ssl.")));
    old.ne(new)
}

/// The thread that does this work. It ends when this is dropped.
pub struct Reconfigurer {
    /// `None` stops the thread.
    events: mpsc::Sender<Option<Arc<BrokerConfig>>>,
    thread: Option<std::thread::JoinHandle<()>>,
}

impl Reconfigurer {
    /// Returns once the stored dynamic configs are in effect.
    pub fn start(node: Arc<Node>) -> io::Result<Self> {
        let (mut images, (events, received)) = (node.control.images(), mpsc::channel());
        let mut config = images.borrow_and_update().local().clone();
        let mut state = State {
            config: node.config.clone(),
            watched: node.listeners.all().filter_map(Watched::new).collect(),
            node: node.clone(),
        };
        state
            .watched
            .iter_mut()
            .for_each(|it| it.configure(&node.config));
        state.apply(config.clone());
        let changes = events.clone();
        node.control.spawn(async move {
            while images.changed().await.is_ok() {
                let latest = images.borrow_and_update().local().clone();
                if !Arc::ptr_eq(&latest, &config) {
                    config = latest.clone();
                    _ = changes.send(Some(latest));
                }
            }
        });
        let pause = if state.watched.is_empty() {
            Duration::MAX
        } else {
            POLL_INTERVAL
        };
        let run = move || {
            loop {
                match received.recv_timeout(pause) {
                    Ok(Some(config)) => state.apply(config),
                    Err(RecvTimeoutError::Timeout) => state
                        .watched
                        .iter_mut()
                        .for_each(|it| it.poll(&state.config)),
                    Ok(None) | Err(RecvTimeoutError::Disconnected) => return,
                }
            }
        };
        let thread = Some(
            std::thread::Builder::new()
                .name("hayase-config".into())
                .spawn(run)?,
        );
        Ok(Self { events, thread })
    }
}

impl Drop for Reconfigurer {
    fn drop(&mut self) {
        _ = self.events.send(None);
        self.thread.take().map(|thread| thread.join());
    }
}

struct State {
    node: Arc<Node>,
    config: Arc<BrokerConfig>,
    watched: Vec<Watched>,
}

impl State {
    fn apply(&mut self, config: Arc<BrokerConfig>) {
        let old = std::mem::replace(&mut self.config, config.clone());
        if old.dynamic == config.dynamic {
            return;
        }
        match ConnectionLimits::new(&config) {
            Ok(limits) => self.node.connection_limiter.set_limits(limits),
            Err(problem) => warn!("the limits on connections stay as they were: {problem}"),
        }
        if changes_stores(&old, &config) {
            for watched in &mut self.watched {
                watched.configure(&config);
                watched.reload(&config);
            }
        }
    }
}

/// A listener with TLS.
struct Watched {
    listener: Arc<Listener>,
    tls: Option<TlsSettings>,
    seen: Option<StoreContents>,
    is_handled: bool,
}

impl Watched {
    fn new(listener: &Arc<Listener>) -> Option<Self> {
        listener.settings.tls.is_some().then(|| Self {
            listener: listener.clone(),
            tls: None,
            seen: None,
            is_handled: false,
        })
    }

    fn configure(&mut self, config: &BrokerConfig) {
        let name = &self.listener.settings.name;
        match config.tls_settings(name) {
            Ok(tls) => self.tls = Some(tls),
            Err(error) => warn!("listener {name} keeps its old TLS settings: {error}"),
        }
    }

    fn poll(&mut self, config: &BrokerConfig) {
        let now = self.tls.as_ref().map(TlsSettings::read_stores);
        if now != self.seen {
            (self.seen, self.is_handled) = (now, false);
        } else if !std::mem::replace(&mut self.is_handled, true)
            && let Some(now) = now.filter(|now| !self.listener.has_loaded(now))
        {
            self.load(config, now);
        }
    }

    fn reload(&self, config: &BrokerConfig) {
        (self.tls.iter()).for_each(|tls| self.load(config, tls.read_stores()));
    }

    fn load(&self, config: &BrokerConfig, contents: StoreContents) {
        let (name, before) = (&self.listener.settings.name, self.listener.own_principal());
        match self
            .tls
            .as_ref()
            .map(|tls| self.listener.reload(tls, contents))
        {
            Some(Err(error)) => {
                let error = config.resolved.redact(&error.to_string());
                warn!("listener {name} keeps its old certificates: {error}");
            }
            _ => info!("listener {name} has reloaded its certificates"),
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

//! The limits on the number of connections.
//!
//! A broker cannot be told from a client before its first request. So a few connections to the
//! inter-broker listener get a provisional permit beyond the limits, and are closed unless that
//! request comes from a broker.

use std::cell::Cell;
use std::collections::HashMap;
use std::future::pending;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::config::{BrokerConfig, MAX_CONNECTIONS};
use crate::log_throttle::warn_throttled;
use crate::runtime;
use crate::server::stats::Event;
use crate::storage::{DescriptorPermit, DescriptorPool};

const MAX_PROVISIONAL: usize = 16;
const PROVISIONAL_TIMEOUT: Duration = Duration::from_secs(2);
/// A bound is needed because, without authentication, any client can claim to be a broker.
const MAX_BEYOND_LIMITS: usize = 1024;

/// The limit that a new connection would exceed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ExceededLimit {
    #[error("the broker has {0} connections, all that max.connections allows")]
    Total(usize),
    #[error("the listener has {0} connections, all that its max.connections allows")]
    Listener(usize),
    #[error("that address has exceeded its connection_creation_rate")]
    Rate,
    #[error("that address has {0} connections, all that max.connections.per.ip allows it")]
    Address(usize),
    #[error(
        "the limit on open files leaves no room for it. Raise the limit: `ulimit -n`, LimitNOFILE= \
         in systemd, or --ulimit nofile= in Docker"
    )]
    OpenFiles,
}

impl ExceededLimit {
    /// Each arm has its own throttle, so that a flood against one limit does not hide the others.
    pub fn log(self, address: IpAddr) {
        Event::Refused.count();
        match self {
            Self::Rate => warn_throttled!("refused a connection from {address}: {self}"),
            Self::Total(_) | Self::Listener(_) => {
                warn_throttled!("refused a connection from {address}: {self}")
            }
            Self::Address(_) => warn_throttled!("refused a connection from {address}: {self}"),
            Self::OpenFiles => warn_throttled!("refused a connection from {address}: {self}"),
        }
    }
}

/// Shared by all shards, and locked only when a connection begins or ends.
pub struct ConnectionLimiter {
    /// For a `max.connections` of -1.
    default_max: usize,
    pub descriptors: DescriptorPool,
    counts: Mutex<ConnectionCounts>,
}

#[derive(Default)]
pub struct ConnectionLimits {
    total: Option<usize>,
    /// In the order of `listeners`, and then the controller listener's.
    by_listener: Vec<Option<usize>>,
    per_address: usize,
    overrides: HashMap<IpAddr, usize>,
}

impl ConnectionLimits {
    /// May block on DNS. The error is a message for the operator.
    pub fn new(config: &BrokerConfig) -> Result<Self, String> {
        let overrides = (config.connection_overrides())
            .map_err(|problem| format!("max.connections.per.ip.overrides: {problem}"))?;
        if config.max_connections_per_ip == 0 && overrides.is_empty() {
            return Err("max.connections.per.ip may be 0 only with \
                        max.connections.per.ip.overrides"
                .into());
        }
        let controller = config.controller_listener();
        let listeners = config.listeners.iter().chain(&controller);
        Ok(Self {
            total: usize::try_from(config.max_connections).ok(),
            by_listener: (listeners.map(|it| config.limit_of(&it.name, MAX_CONNECTIONS))).collect(),
            per_address: config.max_connections_per_ip,
            overrides,
        })
    }
}

#[derive(Default)]
struct ConnectionCounts {
    limits: ConnectionLimits,
    within_limits: usize,
    by_listener: HashMap<usize, usize>,
    by_address: HashMap<IpAddr, usize>,
    /// Includes the provisional connections.
    beyond_limits: usize,
    provisional: usize,
}

#[derive(Clone, Copy)]
enum PermitState {
    WithinLimits,
    Provisional(ExceededLimit),
    Peer,
}

/// Counts one connection against the limits, until it is dropped.
pub struct ConnectionPermit {
    limiter: Arc<ConnectionLimiter>,
    address: IpAddr,
    listener: usize,
    state: Cell<PermitState>,
    _descriptor: Option<DescriptorPermit>,
}

impl ConnectionLimiter {
    /// May block on DNS. The error is a message for the operator.
    pub fn new(
        config: &BrokerConfig,
        default_max: usize,
        descriptors: DescriptorPool,
    ) -> Result<Arc<Self>, String> {
        let limiter = Self {
            default_max,
            descriptors,
            counts: Mutex::default(),
        };
        limiter.set_limits(ConnectionLimits::new(config)?);
        Ok(Arc::new(limiter))
    }

    fn counts(&self) -> MutexGuard<'_, ConnectionCounts> {
        self.counts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Open connections stay, even beyond the new limits.
    pub fn set_limits(&self, limits: ConnectionLimits) {
        self.counts().limits = limits;
    }

    pub fn max_connections(&self) -> usize {
        self.counts().limits.total.unwrap_or(self.default_max)
    }

    /// `listener` is an index into `listeners`.
    pub fn admit(
        self: &Arc<Self>,
        (address, listener): (IpAddr, usize),
        may_be_peer: bool,
    ) -> Result<ConnectionPermit, ExceededLimit> {
        let mut counts = self.counts();
        let limits = &counts.limits;
        let max = *(limits.overrides.get(&address)).unwrap_or(&limits.per_address);
        let total = limits.total.unwrap_or(self.default_max);
        let on_listener = counts.by_listener.get(&listener).copied().unwrap_or(0);
        let of_listener = limits.by_listener.get(listener).copied().flatten();
        let within_limits = if counts.by_address.get(&address).copied().unwrap_or(0) >= max {
            Err(ExceededLimit::Address(max))
        } else if counts.within_limits >= total {
            Err(ExceededLimit::Total(total))
        } else if let Some(max) = of_listener.filter(|max| on_listener >= *max) {
            Err(ExceededLimit::Listener(max))
        } else {
            self.descriptors
                .for_client()
                .ok_or(ExceededLimit::OpenFiles)
        };
        let has_room =
            counts.provisional < MAX_PROVISIONAL && counts.beyond_limits < MAX_BEYOND_LIMITS;
        let (state, descriptor) = match within_limits {
            Ok(descriptor) => {
                counts.within_limits += 1;
                *counts.by_listener.entry(listener).or_default() += 1;
                *counts.by_address.entry(address).or_default() += 1;
                (PermitState::WithinLimits, Some(descriptor))
            }
            Err(limit) if may_be_peer && has_room => {
                counts.beyond_limits += 1;
                counts.provisional += 1;
                (PermitState::Provisional(limit), self.descriptors.any())
            }
            Err(limit) => return Err(limit),
        };
        Ok(ConnectionPermit {
            limiter: self.clone(),
            address,
            listener,
            state: Cell::new(state),
            _descriptor: descriptor,
        })
    }
}

impl ConnectionPermit {
    /// Confirms or rejects a provisional permit, once the first request has identified the client.
    pub fn confirm(&self, is_peer: bool) -> Result<(), ExceededLimit> {
        if let PermitState::Provisional(limit) = self.state.get() {
            if !is_peer {
                return Err(limit);
            }
            self.limiter.counts().provisional -= 1;
            self.state.set(PermitState::Peer);
        }
        Ok(())
    }

    /// Completes if the permit is still provisional after [`PROVISIONAL_TIMEOUT`].
    pub async fn expired(&self) {
        if let PermitState::Provisional(_) = self.state.get() {
            runtime::sleep(PROVISIONAL_TIMEOUT).await;
        }
        match self.state.get() {
            PermitState::Provisional(limit) => limit.log(self.address),
            PermitState::WithinLimits | PermitState::Peer => pending().await,
        }
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        let mut counts = self.limiter.counts();
        match self.state.get() {
            PermitState::WithinLimits => {
                counts.within_limits -= 1;
                counts
                    .by_listener
                    .entry(self.listener)
                    .and_modify(|count| *count -= 1);
                if let Some(count @ 2..) = counts.by_address.remove(&self.address) {
                    counts.by_address.insert(self.address, count - 1);
                }
            }
            PermitState::Provisional(_) => {
                counts.beyond_limits -= 1;
                counts.provisional -= 1;
            }
            PermitState::Peer => counts.beyond_limits -= 1,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ADDRESS: IpAddr = IpAddr::V4(std::net::Ipv4Addr::LOCALHOST);

    #[test]
    fn overrides_take_both_kinds_of_address() {
        let read_overrides = |list: &str| {
            let max_connections_per_ip_overrides = Some(list.to_owned());
            let config = BrokerConfig {
                max_connections_per_ip_overrides,
                ..BrokerConfig::default()
            };
            config.connection_overrides()
        };
        let overrides = read_overrides("127.0.0.1:3,::1:4,[::2]:0").unwrap();
        let max = |address: &str| overrides[&address.parse().unwrap()];
        assert_eq!(["127.0.0.1", "::1", "::2"].map(max), [3, 4, 0]);
        for bad in ["127.0.0.1", "127.0.0.1:-1", "127.0.0.1:x"] {
            assert!(read_overrides(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn provisional_permits_are_bounded_and_every_permit_is_released() {
        let config = BrokerConfig {
            max_connections: 1,
            ..BrokerConfig::default()
        };
        let limiter = ConnectionLimiter::new(&config, 100, DescriptorPool::new(1024, 1)).unwrap();
        let admit = || limiter.admit((ADDRESS, 0), true);
        let permits: Vec<_> = std::iter::from_fn(|| admit().ok()).collect();
        assert_eq!(permits.len(), 1 + MAX_PROVISIONAL);
        assert_eq!(permits[0].confirm(false), Ok(()));
        assert_eq!(permits[1].confirm(false), Err(ExceededLimit::Total(1)));
        assert_eq!(permits[2].confirm(true), Ok(()));
        assert!(limiter.admit((ADDRESS, 0), false).is_err() && admit().is_ok());
        drop(permits);
        let counts = limiter.counts();
        let left = counts.within_limits + counts.beyond_limits + counts.provisional;
        assert_eq!((left, counts.by_address.len()), (0, 0));
    }
}

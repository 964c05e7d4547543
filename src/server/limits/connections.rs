//! Which connections are let in.
//!
//! Another broker cannot be told from a client before its first request. So a few connections to the
//! inter-broker listener are let in beyond the limits, on trial, and closed unless they are a broker's.

use std::cell::Cell;
use std::collections::HashMap;
use std::future::pending;
use std::net::{IpAddr, ToSocketAddrs};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::config::BrokerConfig;
use crate::log_throttle::warn_throttled;
use crate::runtime;
use crate::server::stats::Event;
use crate::storage::{DescriptorPermit, DescriptorPool};

const MOST_ON_TRIAL: usize = 16;
const TRIAL: Duration = Duration::from_secs(2);
/// Where nothing authenticates, any client can call itself a broker.
const MOST_BEYOND_LIMITS: usize = 1024;

/// The limit that a connection is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the broker has {0} connections, all that max.connections allows")]
    Total(usize),
    #[error("that address has {0} connections, all that max.connections.per.ip allows it")]
    Address(usize),
    #[error(
        "the limit on open files leaves no room for it. Raise the limit: `ulimit -n`, LimitNOFILE= \
         in systemd, or --ulimit nofile= in Docker"
    )]
    OpenFiles,
}

impl Refusal {
    /// One arm for each limit, so that a flood against one does not hide the others.
    pub fn log(self, address: IpAddr) {
        Event::Refused.count();
        match self {
            Self::Total(_) => warn_throttled!("refused a connection from {address}: {self}"),
            Self::Address(_) => warn_throttled!("refused a connection from {address}: {self}"),
            Self::OpenFiles => warn_throttled!("refused a connection from {address}: {self}"),
        }
    }
}

/// Shared by all shards, and locked only when a connection begins or ends.
pub struct Connections {
    pub most: usize,
    most_per_address: usize,
    overrides: HashMap<IpAddr, usize>,
    pub descriptors: DescriptorPool,
    counts: Mutex<Counts>,
}

#[derive(Default)]
struct Counts {
    within_limits: usize,
    by_address: HashMap<IpAddr, usize>,
    /// Includes those on trial.
    beyond_limits: usize,
    on_trial: usize,
}

#[derive(Clone, Copy)]
enum Standing {
    WithinLimits,
    OnTrial(Refusal),
    Peer,
}

/// A connection's place, which it gives up when this is dropped.
pub struct Pass {
    connections: Arc<Connections>,
    address: IpAddr,
    standing: Cell<Standing>,
    _descriptor: Option<DescriptorPermit>,
}

impl Connections {
    /// May look up host names. The error says what to mend.
    pub fn new(
        config: &BrokerConfig,
        affordable: usize,
        descriptors: DescriptorPool,
    ) -> Result<Arc<Self>, String> {
        let overrides = config.max_connections_per_ip_overrides.as_deref();
        let overrides = read_overrides(overrides.unwrap_or_default())
            .map_err(|problem| format!("max.connections.per.ip.overrides: {problem}"))?;
        if config.max_connections_per_ip == 0 && overrides.is_empty() {
            return Err("max.connections.per.ip may be 0 only with \
                        max.connections.per.ip.overrides"
                .into());
        }
        Ok(Arc::new(Self {
            most: usize::try_from(config.max_connections).unwrap_or(affordable),
            most_per_address: config.max_connections_per_ip,
            overrides,
            descriptors,
            counts: Mutex::default(),
        }))
    }

    fn counts(&self) -> MutexGuard<'_, Counts> {
        self.counts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn admit(self: &Arc<Self>, address: IpAddr, may_be_peer: bool) -> Result<Pass, Refusal> {
        let mut counts = self.counts();
        let most = *(self.overrides.get(&address)).unwrap_or(&self.most_per_address);
        let verdict = if counts.by_address.get(&address).copied().unwrap_or(0) >= most {
            Err(Refusal::Address(most))
        } else if counts.within_limits >= self.most {
            Err(Refusal::Total(self.most))
        } else {
            self.descriptors.for_client().ok_or(Refusal::OpenFiles)
        };
        let has_room = counts.on_trial < MOST_ON_TRIAL && counts.beyond_limits < MOST_BEYOND_LIMITS;
        let (standing, descriptor) = match verdict {
            Ok(descriptor) => {
                counts.within_limits += 1;
                *counts.by_address.entry(address).or_default() += 1;
                (Standing::WithinLimits, Some(descriptor))
            }
            Err(refusal) if may_be_peer && has_room => {
                counts.beyond_limits += 1;
                counts.on_trial += 1;
                (Standing::OnTrial(refusal), self.descriptors.any())
            }
            Err(refusal) => return Err(refusal),
        };
        Ok(Pass {
            connections: self.clone(),
            address,
            standing: Cell::new(standing),
            _descriptor: descriptor,
        })
    }
}

impl Pass {
    /// Call when the first request has shown who is there.
    pub fn settle(&self, is_peer: bool) -> Result<(), Refusal> {
        if let Standing::OnTrial(refusal) = self.standing.get() {
            if !is_peer {
                return Err(refusal);
            }
            self.connections.counts().on_trial -= 1;
            self.standing.set(Standing::Peer);
        }
        Ok(())
    }

    /// Completes if the connection has been on trial for too long.
    pub async fn lapsed(&self) {
        if let Standing::OnTrial(_) = self.standing.get() {
            runtime::sleep(TRIAL).await;
        }
        match self.standing.get() {
            Standing::OnTrial(refusal) => refusal.log(self.address),
            Standing::WithinLimits | Standing::Peer => pending().await,
        }
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        let mut counts = self.connections.counts();
        match self.standing.get() {
            Standing::WithinLimits => {
                counts.within_limits -= 1;
                if let Some(count @ 2..) = counts.by_address.remove(&self.address) {
                    counts.by_address.insert(self.address, count - 1);
                }
            }
            Standing::OnTrial(_) => {
                counts.beyond_limits -= 1;
                counts.on_trial -= 1;
            }
            Standing::Peer => counts.beyond_limits -= 1,
        }
    }
}

fn read_overrides(list: &str) -> Result<HashMap<IpAddr, usize>, String> {
    let mut overrides = HashMap::new();
    for item in list.split(',').filter(|item| !item.is_empty()) {
        let (host, most) = (item.rsplit_once(':'))
            .and_then(|(host, most)| Some((host, most.trim().parse::<usize>().ok()?)))
            .ok_or_else(|| format!("{item:?} is not HOST:COUNT"))?;
        let addresses = (host.trim().trim_matches(['[', ']']), 0)
            .to_socket_addrs()
            .map_err(|error| format!("cannot look up {host:?}: {error}"))?;
        overrides.extend(addresses.map(|address| (address.ip().to_canonical(), most)));
    }
    Ok(overrides)
}

#[cfg(test)]
mod tests {
    use super::*;

    const ADDRESS: IpAddr = IpAddr::V4(std::net::Ipv4Addr::LOCALHOST);

    #[test]
    fn overrides_take_both_kinds_of_address() {
        let overrides = read_overrides("127.0.0.1:3,::1:4,[::2]:0").unwrap();
        let most = |address: &str| overrides[&address.parse().unwrap()];
        assert_eq!(["127.0.0.1", "::1", "::2"].map(most), [3, 4, 0]);
        for bad in ["127.0.0.1", "127.0.0.1:-1", "127.0.0.1:x"] {
            assert!(read_overrides(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn few_are_on_trial_and_every_place_is_given_back() {
        let config = BrokerConfig {
            max_connections: 1,
            ..BrokerConfig::default()
        };
        let connections = Connections::new(&config, 100, DescriptorPool::new(1024, 1)).unwrap();
        let admit = || connections.admit(ADDRESS, true);
        let passes: Vec<_> = std::iter::from_fn(|| admit().ok()).collect();
        assert_eq!(passes.len(), 1 + MOST_ON_TRIAL);
        assert_eq!(passes[0].settle(false), Ok(()));
        assert_eq!(passes[1].settle(false), Err(Refusal::Total(1)));
        assert_eq!(passes[2].settle(true), Ok(()));
        assert!(connections.admit(ADDRESS, false).is_err() && admit().is_ok());
        drop(passes);
        let counts = connections.counts();
        let left = counts.within_limits + counts.beyond_limits + counts.on_trial;
        assert_eq!((left, counts.by_address.len()), (0, 0));
    }
}

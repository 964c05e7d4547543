//! What makes brokers on this machine a cluster: their ids, ports, voter list, cores and memory.

use std::fmt::Display;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use super::launcher::{ReservedPort, ServeCommand};
use super::{Error, cannot};
use crate::runtime::{confine_child, default_budget_bytes};

const MAX_VOTERS: usize = 3;
/// The share is given as a variable, so that a flag overrides it.
const BUDGET_VARIABLE: &str = "HAYASE_MEMORY_BUDGET_BYTES";

/// The addresses of brokers on loopback, whose node ids are their index plus one.
pub struct LocalCluster {
    listeners: Vec<SocketAddr>,
    /// Empty for a lone broker.
    voters: Vec<SocketAddr>,
    reservations: Vec<ReservedPort>,
}

impl LocalCluster {
    /// Clients' ports count up from `first_port`. If that is 0 they are free ones, as the voters' are.
    pub fn new(brokers: usize, first_port: u16) -> Result<Self, Error> {
        let mut cluster = Self {
            listeners: Vec::new(),
            voters: Vec::new(),
            reservations: Vec::new(),
        };
        for index in 0..brokers {
            let listener = match (first_port, u16::try_from(usize::from(first_port) + index)) {
                (0, _) => cluster.reserve()?,
                (_, Ok(port)) => (Ipv4Addr::LOCALHOST, port).into(),
                _ => {
                    let problem = format!("there are not {brokers} ports from {first_port} on");
                    return Err(Error(problem));
                }
            };
            cluster.listeners.push(listener);
            if brokers > 1 && index < MAX_VOTERS {
                let voter = cluster.reserve()?;
                cluster.voters.push(voter);
            }
        }
        Ok(cluster)
    }

    fn reserve(&mut self) -> Result<SocketAddr, Error> {
        let port = ReservedPort::new().map_err(cannot("find a free port"))?;
        Ok(self.reservations.push_mut(port).address())
    }

    pub fn bootstrap_servers(&self) -> String {
        let addresses: Vec<_> = self.listeners.iter().map(ToString::to_string).collect();
        addresses.join(",")
    }

    /// The command that runs one of the brokers, on its share of `cores`. The broker is killed when
    /// the thread that spawns it ends, and Ctrl-C at the terminal does not reach it.
    pub fn command(
        &self,
        index: usize,
        binary: &Path,
        data_dir: &Path,
        cores: &[usize],
        settings: impl IntoIterator<Item = (impl Display, impl Display)>,
    ) -> Result<Command, Error> {
        let mut serve = ServeCommand::new(binary, data_dir).listen(self.listeners[index]);
        if !self.voters.is_empty() {
            let entry = |(address, id)| format!("{id}@{address}");
            let voters: Vec<_> = self.voters.iter().zip(1..).map(entry).collect();
            serve = serve.settings([
                ("node.id", (index + 1).to_string()),
                ("controller.quorum.voters", voters.join(",")),
            ]);
        }
        let mut command = serve.settings(settings).build();
        if !self.voters.is_empty() && std::env::var_os(BUDGET_VARIABLE).is_none() {
            let share_bytes = default_budget_bytes() / self.listeners.len();
            command.env(BUDGET_VARIABLE, share_bytes.to_string());
        }
        command.process_group(0);
        confine_child(&mut command, share_of(cores, index, self.listeners.len()))
            .map_err(cannot("choose a broker's cores"))?;
        Ok(command)
    }
}

/// Brokers share a core only if there are too few.
fn share_of(cores: &[usize], index: usize, brokers: usize) -> &[usize] {
    let from = cores.len() * index / brokers;
    let to = (cores.len() * (index + 1) / brokers).max(from + 1);
    cores.get(from..to).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_broker_gets_a_core_and_every_core_a_broker() {
        let shares =
            |cores: &'static [usize]| [0, 1, 2].map(|index| share_of(cores, index, 3).to_vec());
        assert_eq!(shares(&[4]), [[4], [4], [4]]);
        assert_eq!(shares(&[4, 7]), [[4], [4], [7]]);
        assert_eq!(shares(&[0, 1, 2, 3]), [vec![0], vec![1], vec![2, 3]]);
    }
}

//! The voter list, and where a node listens for the other nodes.

use super::listeners::{self, Endpoint};
use super::setting::items;
use super::table::BrokerConfig;
use crate::protocol::NodeId;

/// An entry of `controller.quorum.voters`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Voter {
    pub id: NodeId,
    pub host: String,
    pub port: u16,
}

pub(super) fn parse(list: &str) -> Result<Vec<Voter>, String> {
    let mut voters: Vec<Voter> = Vec::new();
    for item in items(list) {
        let parts = item.split_once('@').and_then(|(id, address)| {
            let id = id.parse().ok().filter(|&id| id >= 0)?;
            Some((NodeId(id), Endpoint::parse(&format!("VOTER://{address}"))?))
        });
        let Some((id, Endpoint { host, port, .. })) = parts else {
            return Err(format!(
                "{item:?} is not of the form ID@HOST:PORT, as 1@localhost:9093 is"
            ));
        };
        if voters.iter().any(|other| other.id == id) {
            return Err(format!("node {id} is listed twice"));
        }
        if (voters.iter()).any(|other| other.host == host && other.port == port) {
            return Err(format!("two voters have the address of {item}"));
        }
        if port == 0 || host.is_empty() {
            return Err(format!(
                "{item} needs a host and a port that other nodes can connect to"
            ));
        }
        voters.push(Voter { id, host, port });
    }
    Ok(voters)
}

impl BrokerConfig {
    /// Whether this broker runs without a voter list, and so without any other node.
    pub fn is_alone(&self) -> bool {
        self.controller_quorum_voters.is_empty()
    }

    pub fn voter_count(&self) -> usize {
        self.controller_quorum_voters.len().max(1)
    }

    pub fn voter(&self, id: NodeId) -> Option<&Voter> {
        (self.controller_quorum_voters.iter()).find(|voter| voter.id == id)
    }

    /// The name of the listener through which followers fetch.
    pub fn inter_broker_listener(&self) -> &str {
        match (&self.inter_broker_listener_name, self.listeners.first()) {
            (Some(name), _) => name,
            (None, first) => first.map_or("", |first| &first.name),
        }
    }

    /// The first of `controller.listener.names`, in upper case.
    pub fn controller_listener_name(&self) -> String {
        let names = self.start_up.get("controller.listener.names");
        let first = names.and_then(|names| items(names).next());
        first.unwrap_or("CONTROLLER").to_ascii_uppercase()
    }

    /// The controller listener among those of the setting `key`, as it was given.
    fn controller_entry(&self, key: &str) -> Option<Endpoint> {
        self.start_up.get("controller.listener.names")?;
        let name = self.controller_listener_name();
        let given = listeners::parse(self.start_up.get(key)?).ok()?;
        given.into_iter().find(|endpoint| endpoint.name == name)
    }

    /// Where to accept the other nodes: the controller listener, else this node's entry in the
    /// voter list, else a free port beside the inter-broker listener.
    pub fn controller_listener(&self) -> Option<Endpoint> {
        if self.is_alone() {
            return None;
        }
        let name = self.controller_listener_name();
        self.controller_entry("listeners").or_else(|| {
            let (host, port) = match self.voter(self.node_id) {
                Some(voter) => (voter.host.clone(), voter.port),
                None => {
                    let is_inter = |other: &&Endpoint| other.name == self.inter_broker_listener();
                    (self.listeners.iter().find(is_inter)?.host.clone(), 0)
                }
            };
            Some(Endpoint { name, host, port })
        })
    }

    /// The host and port at which other nodes reach the controller listener, which got
    /// `bound_port`. `endpoints` are what clients are told.
    pub fn controller_address(&self, bound_port: u16, endpoints: &[Endpoint]) -> (String, u16) {
        if let Some(voter) = self.voter(self.node_id) {
            return (voter.host.clone(), voter.port);
        }
        let given = (self.controller_entry("advertised.listeners"))
            .or_else(|| self.controller_entry("listeners"));
        let port = given.as_ref().map_or(0, |given| given.port);
        let is_inter = |other: &&Endpoint| other.name == self.inter_broker_listener();
        let named = given.as_ref().filter(|given| !given.is_wildcard());
        let host = named.or(endpoints.iter().find(is_inter));
        (
            host.map(|host| host.host.clone()).unwrap_or_default(),
            if port == 0 { bound_port } else { port },
        )
    }
}

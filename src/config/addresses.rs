//! The addresses that follow from the settings: where a node listens, and what it advertises to
//! clients and to other nodes.

use std::cell::LazyCell;
use std::net::SocketAddr;

use super::list::items;
use super::listeners::{self, Endpoint};
use super::table::BrokerConfig;
use super::voters::Voter;
use crate::protocol::NodeId;

impl BrokerConfig {
    pub fn http_endpoint(&self) -> Result<Option<Endpoint>, String> {
        let parse = |address| {
            Endpoint::parse(&format!("HTTP://{address}")).ok_or_else(|| {
                format!("--http or `http.address`: {address:?} is not of the form HOST:PORT")
            })
        };
        self.http_address.as_ref().map(parse).transpose()
    }

    /// The advertised endpoint of each of `listeners`, in order.
    ///
    /// `bound` has the addresses that those listeners got, in the same order. `host_name` gives this
    /// machine's, and stands in for a host that means every interface.
    pub fn advertised_endpoints(
        &self,
        bound: &[SocketAddr],
        host_name: impl FnOnce() -> String,
    ) -> Vec<Endpoint> {
        let host_name = LazyCell::new(host_name);
        let advertise = |(listener, bound): (&Endpoint, &SocketAddr)| {
            let chosen = self
                .advertised_listeners
                .iter()
                .find(|other| other.name == listener.name);
            let mut endpoint = chosen.unwrap_or(listener).clone();
            if endpoint.port == 0 {
                endpoint.port = bound.port();
            }
            // A name such as `0` turns out to mean every interface only once it is bound.
            if endpoint.is_wildcard() || (chosen.is_none() && bound.ip().is_unspecified()) {
                endpoint.host = String::clone(&host_name);
            }
            endpoint
        };
        self.listeners.iter().zip(bound).map(advertise).collect()
    }

    /// Whether this is a lone broker: one without a voter list, and so without any other node.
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

    /// The host and port at which other nodes reach the controller listener, which is bound to
    /// `bound_port`. `endpoints` are the advertised client listeners.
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

//! The addresses that follow from the settings: where a node listens, and what it advertises to
//! clients and to other nodes.

use std::cell::LazyCell;
use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use super::list::items;
use super::listeners::{self, Endpoint};
use super::table::BrokerConfig;
use super::unsupported::RACK_SELECTOR;
use super::voters::{self, Voter};
use crate::protocol::NodeId;

impl BrokerConfig {
    pub fn http_endpoint(&self) -> Result<Option<Endpoint>, String> {
        let parse = |address| {
            Endpoint::parse(&format!("HTTP://{address}"))
                .ok_or_else(|| format!("{address:?} is not of the form HOST:PORT"))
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

    /// The number of connections that each of some addresses may have. This may block on DNS.
    pub fn connection_overrides(&self) -> Result<HashMap<IpAddr, usize>, String> {
        let mut overrides = HashMap::new();
        for item in items(
            self.max_connections_per_ip_overrides
                .as_deref()
                .unwrap_or_default(),
        ) {
            let (host, max) = (item.rsplit_once(':'))
                .and_then(|(host, max)| Some((host, max.trim().parse::<usize>().ok()?)))
                .ok_or_else(|| format!("{item:?} is not HOST:COUNT"))?;
            let addresses = (host.trim().trim_matches(['[', ']']), 0)
                .to_socket_addrs()
                .map_err(|error| format!("cannot look up {host:?}: {error}"))?;
            overrides.extend(addresses.map(|address| (address.ip().to_canonical(), max)));
        }
        Ok(overrides)
    }

    /// Whether this is a lone broker, which has no other node.
    #[inline]
    pub fn is_alone(&self) -> bool {
        self.controller_quorum_voters.is_empty()
            && self.controller_quorum_bootstrap_servers.is_none()
    }

    /// Whether the voters change on request, and not by a list in the settings.
    pub fn has_dynamic_quorum(&self) -> bool {
        self.controller_quorum_voters.is_empty() && !self.is_alone()
    }

    fn given_roles(&self) -> Option<&String> {
        self.start_up
            .get("process.roles")
            .filter(|it| !it.is_empty())
    }

    /// Without `process.roles` a node is a broker, and may vote if others can find it after a restart.
    pub fn has_role(&self, role: &str) -> bool {
        match self.given_roles() {
            Some(roles) => items(roles).any(|it| it == role),
            None => {
                role == "broker" || !self.has_dynamic_quorum() || self.has_fixed_controller_port()
            }
        }
    }

    pub(super) fn has_fixed_controller_port(&self) -> bool {
        self.controller_entry("listeners")
            .is_some_and(|it| it.port != 0)
    }

    /// False for a dedicated controller.
    pub fn is_broker(&self) -> bool {
        self.has_role("broker")
    }

    pub fn has_rack_selector(&self) -> bool {
        self.replica_selector_class.as_deref() == Some(RACK_SELECTOR)
    }

    pub fn bootstrap_servers(&self) -> Vec<Endpoint> {
        let list = self.controller_quorum_bootstrap_servers.as_deref();
        voters::parse_addresses(list.unwrap_or_default()).unwrap_or_default()
    }

    /// Kafka's stock file names its own node as the only bootstrap server, and means a lone broker.
    /// `--listen` may have replaced that file's controller listener.
    pub(super) fn names_only_itself(&self) -> bool {
        let own = self.controller_entry("listeners");
        let is_own = |it: &Endpoint| it.is_loopback() && own.is_none_or(|own| own.port == it.port);
        let has_both_roles = self.is_broker() && self.has_role("controller");
        has_both_roles && matches!(&self.bootstrap_servers()[..], [only] if is_own(only))
    }

    /// How many voters a new cluster has.
    pub fn voter_count(&self) -> usize {
        match self.controller_quorum_voters.len() {
            0 => self.bootstrap_servers().len().max(1),
            listed => listed,
        }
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
    /// voter list, else a free port beside the inter-broker listener. A lone broker has only the first.
    pub fn controller_listener(&self) -> Option<Endpoint> {
        if self.is_alone() {
            return self.controller_entry("listeners");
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
    pub fn controller_address(
        &self,
        bound_port: u16,
        endpoints: &[Endpoint],
        host_name: impl FnOnce() -> String,
    ) -> (String, u16) {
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
            host.map_or_else(host_name, |host| host.host.clone()),
            if port == 0 { bound_port } else { port },
        )
    }
}

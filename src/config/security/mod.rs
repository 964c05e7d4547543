//! Builds each listener's security settings, for incoming and for outgoing connections, from
//! Kafka's keys.

mod checks;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

pub(super) use self::checks::{check, check_value};
use super::list::items;
use super::security_keys::*;
use super::table::BrokerConfig;
use crate::security::sasl::{Jaas, Login, Mechanism};
use crate::security::tls::{self, ClientAuth, MappingRules};
use crate::security::{
    Listener, ListenerSettings, Listeners, NodeAccess, Principal, Protocol, SecurityError,
};

/// The settings of every listener. No file has been read for them.
struct ListenerPlan {
    clients: Vec<ListenerSettings>,
    quorum: Option<ListenerSettings>,
}

impl BrokerConfig {
    /// Reads the key stores and the trust stores.
    pub fn open_listeners(&self) -> Result<Listeners, SecurityError> {
        let ListenerPlan { clients, quorum } = self.plan()?;
        let open = |settings: ListenerSettings| {
            let name = settings.name.clone();
            let opened = Listener::new(settings).map(Arc::new);
            opened.map_err(|error| ListenerScope::new(self, &[&name]).locate(error))
        };
        let clients = clients.into_iter().map(open);
        let clients = clients.collect::<Result<Vec<_>, _>>()?;
        let is_inter = |it: &&Arc<Listener>| it.settings.name == self.inter_broker_listener();
        Ok(Listeners {
            inter_broker: clients.iter().find(is_inter).cloned().unwrap_or_default(),
            quorum: quorum.map(open).transpose()?.unwrap_or_default(),
            clients,
        })
    }

    /// A listener's protocol, from `listener.security.protocol.map` or else from its name.
    pub(super) fn protocol_of(&self, listener: &str) -> Result<Option<Protocol>, SecurityError> {
        let mut protocol = Protocol::parse(listener);
        for item in self.start_up.get(MAP).into_iter().flat_map(|it| items(it)) {
            let pair = item.split_once(':');
            let pair = pair.and_then(|(name, it)| Some((name.trim(), Protocol::parse(it.trim())?)));
            let (name, mapped) = pair.ok_or_else(|| {
                let known = Protocol::NAMES.join(", ");
                SecurityError::new(
                    MAP,
                    format!("{item:?} is not NAME:PROTOCOL with one of {known}"),
                )
            })?;
            if name.eq_ignore_ascii_case(listener) {
                protocol = Some(mapped);
            }
        }
        Ok(protocol)
    }

    fn plan(&self) -> Result<ListenerPlan, SecurityError> {
        let protocol = |name: &str| {
            let problem = format!("listener {name} has no protocol; add {name}:PLAINTEXT to {MAP}");
            (self.protocol_of(name)?).ok_or_else(|| SecurityError::new("listeners", problem))
        };
        let inter_broker = self.inter_broker_listener();
        let mut clients = Vec::new();
        for name in self.listeners.iter().map(|it| it.name.as_str()) {
            let connects_to_nodes = name == inter_broker && !self.is_alone();
            let mechanism = connects_to_nodes.then_some(&[INTER_BROKER_MECHANISM][..]);
            clients.push(ListenerScope::new(self, &[name]).settings(protocol(name)?, mechanism)?);
        }
        if clients.iter().any(ListenerSettings::identifies) {
            for other in clients.iter_mut().filter(|it| it.name != inter_broker) {
                other.nodes = NodeAccess::Nobody;
            }
        }
        let quorum = (!self.is_alone()).then(|| {
            let name = self.controller_listener_name();
            let mechanism = Some(&[CONTROLLER_MECHANISM, INTER_BROKER_MECHANISM][..]);
            // Unless it is given a protocol, the quorum is as well protected as replication is.
            match self.protocol_of(&name)? {
                Some(own) => ListenerScope::new(self, &[&name]).settings(own, mechanism),
                None => ListenerScope::new(self, &[&name, inter_broker])
                    .settings(protocol(inter_broker)?, mechanism),
            }
        });
        let quorum = quorum.transpose()?;
        Ok(ListenerPlan { clients, quorum })
    }

    fn node_principals(&self) -> Vec<Principal> {
        self.super_users.names().map(Principal::user).collect()
    }
}

/// The settings as one listener sees them.
struct ListenerScope<'a> {
    config: &'a BrokerConfig,
    /// The listener's name, and then that of any listener whose settings it inherits.
    names: &'a [&'a str],
}

impl<'a> ListenerScope<'a> {
    fn new(config: &'a BrokerConfig, names: &'a [&'a str]) -> Self {
        Self { config, names }
    }

    /// The key and the value, if the setting has a listener prefix for one of `names`.
    fn own(&self, key: &str) -> Option<(&'a String, &'a String)> {
        let given = |name: &&str| self.config.start_up.get_key_value(&scoped(name, key));
        self.names.iter().find_map(given)
    }

    fn given(&self, key: &str) -> Option<(&'a String, &'a String)> {
        (self.own(key)).or_else(|| self.config.start_up.get_key_value(key))
    }

    fn get(&self, key: &str) -> Option<&'a str> {
        let default = || ROWS.iter().find(|row| row.key.name == key)?.key.default;
        (self.given(key).map(|(_, value)| value.as_str())).or_else(default)
    }

    fn number(&self, key: &str) -> u64 {
        let number = self.get(key).and_then(|value| value.parse().ok());
        number.expect("the row has a default, and allows only such numbers")
    }

    /// Rewrites the error to name the key as the operator wrote it.
    fn locate(&self, error: SecurityError) -> SecurityError {
        let key = self.own(&error.key).map_or(&error.key, |(key, _)| key);
        SecurityError::new(
            key,
            format!("listener {}: {}", self.names[0], error.problem),
        )
    }

    /// If this node connects to other nodes on this listener, `mechanism_keys` has the keys that choose the
    /// SASL mechanism.
    fn settings(
        &self,
        protocol: Protocol,
        mechanism_keys: Option<&[&str]>,
    ) -> Result<ListenerSettings, SecurityError> {
        let mut settings = ListenerSettings {
            name: self.names[0].to_owned(),
            protocol,
            connects_to_nodes: mechanism_keys.is_some(),
            max_login_bytes: self.number(MAX_LOGIN_BYTES) as usize,
            setup_timeout: Duration::from_millis(self.number(SETUP_TIMEOUT).min(i32::MAX as u64)),
            failure_delay: Duration::from_millis(self.number(FAILURE_DELAY)),
            ..ListenerSettings::default()
        };
        if protocol.has_tls() {
            (self.add_tls(&mut settings)).map_err(|error| self.locate(error))?;
        }
        if protocol.has_sasl() {
            (self.add_sasl(&mut settings, mechanism_keys)).map_err(|error| self.locate(error))?;
        }
        if settings.identifies() {
            settings.nodes = NodeAccess::Proven(self.config.node_principals());
        }
        Ok(settings)
    }

    fn add_tls(&self, settings: &mut ListenerSettings) -> Result<(), SecurityError> {
        settings.tls = Some(tls::TlsSettings::read(&|key| self.get(key))?);
        let rules = MappingRules::parse(self.get(RULES).unwrap_or_default());
        settings.rules = rules.map_err(|problem| SecurityError::new(RULES, problem))?;
        // As in Kafka, the setting for all listeners does not reach those with SASL.
        let client_auth = match settings.protocol.has_sasl() {
            true => self.own(CLIENT_AUTH),
            false => self.given(CLIENT_AUTH),
        };
        settings.client_auth = match client_auth.map(|(_, value)| value.as_str()) {
            Some("required") => ClientAuth::Required,
            Some("requested") => ClientAuth::Requested,
            _ => ClientAuth::None,
        };
        Ok(())
    }

    fn add_sasl(
        &self,
        settings: &mut ListenerSettings,
        mechanism_keys: Option<&[&str]>,
    ) -> Result<(), SecurityError> {
        let enabled = items(self.get(MECHANISMS).unwrap_or_default());
        let mut logins = BTreeMap::new();
        for mechanism in enabled.filter_map(Mechanism::from_name) {
            let jaas = self.jaas(mechanism)?;
            let login = |(user, password)| Login::new(mechanism, user, password);
            logins.extend(jaas.login.map(|it| (mechanism.name(), login(it))));
            settings.mechanisms.push((mechanism, jaas.users));
        }
        if settings.mechanisms.is_empty() {
            return Err(SecurityError::new(MECHANISMS, "it needs a mechanism"));
        }
        let Some(keys) = mechanism_keys else {
            return Ok(());
        };
        // Sorted by name, the stronger mechanisms come last.
        let login = match keys.iter().find_map(|key| self.get(key)) {
            Some(chosen) => logins.remove(chosen),
            None => logins.into_values().next_back(),
        };
        let login = login.ok_or_else(|| {
            let problem = format!(
                "nodes log in to each other here, so it needs a username and a password for a \
                 mechanism that is in {MECHANISMS}, and is {} if that is set",
                keys[0]
            );
            SecurityError::new(JAAS, problem)
        })?;
        // Every node accepts its own login, so a new cluster needs no stored credential.
        let mut offers = settings.mechanisms.iter_mut();
        if let Some((_, users)) = offers.find(|(mechanism, _)| *mechanism == login.mechanism) {
            (users.entry(login.user.clone())).or_insert_with(|| login.password.clone());
        }
        settings.login = Some(login);
        Ok(())
    }

    fn jaas(&self, mechanism: Mechanism) -> Result<Jaas, SecurityError> {
        let given = (self.own(&format!("{mechanism}.{JAAS}"))).or_else(|| self.given(JAAS));
        match given.filter(|(_, line)| !line.is_empty()) {
            Some((key, line)) => Jaas::parse(line).map_err(|it| SecurityError::new(key, it)),
            None => Ok(Jaas::default()),
        }
    }
}

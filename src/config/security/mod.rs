//! Builds each listener's security settings, for incoming and for outgoing connections, from
//! Kafka's keys.

mod checks;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

pub(super) use self::checks::{check, check_value, report};
use super::list::items;
use super::listeners::Endpoint;
use super::security_keys::*;
use super::table::BrokerConfig;
use crate::security::oauth::{TokenSettings, ValidatorSettings};
use crate::security::sasl::{JAAS_FILE, Jaas, JaasFile, Login, Mechanism};
use crate::security::tls::{self, ClientAuth, MappingRules};
use crate::security::{
    Listener, ListenerSettings, Listeners, MechanismSettings, NodeAccess, NodeLogin, Principal,
    Protocol, SecurityError,
};

/// The section of a JAAS file that brokers read.
const SERVER_SECTION: &str = "KafkaServer";
/// A longer limit, of over 30 years, counts as none.
const MAX_SESSION_MS: u64 = 1 << 40;

/// The settings of every listener, as far as they are valid. No store has been read for them.
struct ListenerPlan {
    clients: Vec<ListenerSettings>,
    quorum: Option<ListenerSettings>,
    errors: Vec<SecurityError>,
}

impl BrokerConfig {
    /// Reads the stores, and asks any OAuth issuer. Reports the problems of all listeners.
    pub fn open_listeners(&self) -> Result<Listeners, Vec<SecurityError>> {
        let ListenerPlan {
            clients,
            quorum,
            mut errors,
        } = self.plan();
        let mut open = |settings: ListenerSettings| {
            let name = settings.name.clone();
            let locate = |error| ListenerScope::new(self, &[&name]).locate(error);
            let opened = Listener::new(settings).map(Arc::new);
            (opened.map_err(|found| errors.extend(found.into_iter().map(locate)))).ok()
        };
        let clients = Vec::from_iter(clients.into_iter().filter_map(&mut open));
        let quorum = quorum.and_then(open);
        let is_inter = |it: &&Arc<Listener>| it.settings.name == self.inter_broker_listener();
        let listeners = Listeners {
            inter_broker: clients.iter().find(is_inter).cloned().unwrap_or_default(),
            has_controller_listener: quorum.is_some(),
            quorum: quorum.unwrap_or_default(),
            clients,
        };
        errors.is_empty().then_some(listeners).ok_or(errors)
    }

    /// The `ssl.*` settings of a listener that has TLS, with the dynamic ones among them.
    pub fn tls_settings(&self, listener: &str) -> Result<tls::TlsSettings, SecurityError> {
        let inherits =
            listener == self.controller_listener_name() && self.protocol_of(listener)?.is_none();
        let names = [listener, self.inter_broker_listener()];
        let scope = ListenerScope::new(self, &names[..1 + usize::from(inherits)]);
        tls::TlsSettings::read(&|key| scope.get(key))
    }

    /// False for a canonical key that is for a listener which this node lacks.
    pub fn has_listener_of(&self, key: &str) -> bool {
        checks::names_known_listener(self, key)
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

    fn plan(&self) -> ListenerPlan {
        let mut errors = Vec::new();
        let mut settings = |names: &[&str], mechanism_keys| {
            let name = names[names.len() - 1];
            let problem = format!("listener {name} has no protocol; add {name}:PLAINTEXT to {MAP}");
            let protocol = match self.protocol_of(name) {
                Ok(None) if name.is_empty() => Ok(Protocol::Plaintext),
                Ok(None) => Err(SecurityError::new("listeners", problem)),
                found => found.map(Option::unwrap_or_default),
            };
            let protocol = protocol.map_err(|error| errors.push(error)).ok()?;
            Some(ListenerScope::new(self, names).settings(protocol, mechanism_keys, &mut errors))
        };
        let (inter_broker, has_peers) = (self.inter_broker_listener(), !self.is_alone());
        let mut clients = Vec::new();
        for name in self.listeners.iter().map(|it| it.name.as_str()) {
            let connects_to_nodes = name == inter_broker && has_peers;
            clients.extend(settings(
                &[name],
                connects_to_nodes.then_some(&[INTER_BROKER_MECHANISM][..]),
            ));
        }
        if clients.iter().any(ListenerSettings::identifies) {
            for other in clients.iter_mut().filter(|it| it.name != inter_broker) {
                other.nodes = NodeAccess::Nobody;
            }
        }
        let mut quorum = self
            .controller_listener()
            .and_then(|Endpoint { name, .. }| {
                let mechanism =
                    has_peers.then_some(&[CONTROLLER_MECHANISM, INTER_BROKER_MECHANISM][..]);
                // Unless it is given a protocol, the quorum is as well protected as replication is.
                match self.protocol_of(&name) {
                    Ok(None) => settings(&[&name, inter_broker], mechanism),
                    _ => settings(&[&name], mechanism),
                }
            });
        quorum.take_if(|it| !has_peers && !it.authenticates() && !self.is_open_anyway(&clients));
        ListenerPlan {
            clients,
            quorum,
            errors,
        }
    }

    /// Whether all who can reach the controller listener can also reach an unauthenticated client
    /// listener. A lone broker needs its controller listener only for Kafka's tools, so it opens no
    /// way around its logins for that.
    fn is_open_anyway(&self, clients: &[ListenerSettings]) -> bool {
        let Some(controller) = self.controller_listener() else {
            return false;
        };
        let covers = |it: &Endpoint| {
            it.is_wildcard() || it.host == controller.host || controller.is_loopback()
        };
        let is_open = |endpoint: &&Endpoint| {
            (clients.iter()).any(|it| it.name == endpoint.name && !it.authenticates())
        };
        self.listeners.iter().filter(is_open).any(covers)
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
        let BrokerConfig {
            dynamic, start_up, ..
        } = self.config;
        let given = |name: &&str| {
            let key = scoped(name, key);
            dynamic.get_key_value(&key).or(start_up.get_key_value(&key))
        };
        self.names.iter().find_map(given)
    }

    fn given(&self, key: &str) -> Option<(&'a String, &'a String)> {
        (self.own(key)).or_else(|| self.config.start_up.get_key_value(key))
    }

    fn get(&self, key: &str) -> Option<&'a str> {
        let default = || ROWS.iter().find(|row| row.key.name == key)?.key.default;
        (self.given(key).map(|(_, value)| value.as_str())).or_else(default)
    }

    /// A key can also be given for one mechanism of the listener.
    fn get_for(&self, mechanism: Mechanism, key: &str) -> Option<&'a str> {
        let own = self.own(&format!("{mechanism}.{key}"));
        own.map(|(_, value)| value.as_str()).or(self.get(key))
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
        errors: &mut Vec<SecurityError>,
    ) -> ListenerSettings {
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
            errors.extend(self.add_tls(&mut settings).err().map(|it| self.locate(it)));
        }
        if protocol.has_sasl() {
            let added = self.add_sasl(&mut settings, mechanism_keys);
            errors.extend(added.err().map(|it| self.locate(it)));
        }
        if settings.identifies() {
            settings.nodes = NodeAccess::Proven(self.config.node_principals());
        }
        settings
    }

    fn add_tls(&self, settings: &mut ListenerSettings) -> Result<(), SecurityError> {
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
        settings.tls = Some(tls::TlsSettings::read(&|key| self.get(key))?);
        let rules = MappingRules::parse(self.get(RULES).unwrap_or_default());
        settings.rules = rules.map_err(|problem| SecurityError::new(RULES, problem))?;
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
            let (jaas, get) = (self.jaas(mechanism)?, |key: &str| {
                self.get_for(mechanism, key)
            });
            let is_oauth = mechanism == Mechanism::OAuthBearer;
            let validator = is_oauth
                .then(|| ValidatorSettings::read(&get, &jaas.oauth))
                .transpose()?;
            let is_chosen = |key: &&str| self.get(key) == Some(mechanism.name());
            if is_oauth && mechanism_keys.is_some_and(|keys| keys.iter().any(is_chosen)) {
                let tokens = TokenSettings::read(&get, &jaas.oauth)?;
                logins.insert(mechanism.name(), NodeLogin::Tokens(tokens));
            }
            let login =
                |(user, password)| NodeLogin::Password(Login::new(mechanism, user, password));
            logins.extend(jaas.login.map(|it| (mechanism.name(), login(it))));
            let max_session_ms = get(MAX_SESSION).and_then(|it| it.parse::<u64>().ok());
            let max_session_ms = max_session_ms.filter(|ms| (1..=MAX_SESSION_MS).contains(ms));
            settings.mechanisms.push(MechanismSettings {
                mechanism,
                users: jaas.users,
                validator,
                max_session: max_session_ms.map(Duration::from_millis),
            });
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
        if let NodeLogin::Password(login) = &login
            && let Some(offer) =
                (settings.mechanisms.iter_mut()).find(|it| it.mechanism == login.mechanism)
        {
            (offer.users.entry(login.user.clone())).or_insert_with(|| login.password.clone());
        }
        settings.login = Some(login);
        Ok(())
    }

    fn jaas(&self, mechanism: Mechanism) -> Result<Jaas, SecurityError> {
        let given = (self.own(&format!("{mechanism}.{JAAS}"))).or_else(|| self.given(JAAS));
        if let Some((key, line)) = given.filter(|(_, line)| !line.is_empty()) {
            return Jaas::parse(line).map_err(|it| SecurityError::new(key, it));
        }
        let Some(path) = self.get(JAAS_FILE).filter(|path| !path.is_empty()) else {
            return Ok(Jaas::default());
        };
        let file = JaasFile::read(path).map_err(|it| SecurityError::new(JAAS_FILE, it))?;
        let own = self
            .names
            .iter()
            .map(|it| format!("{}.{SERVER_SECTION}", it.to_ascii_lowercase()));
        let sections = Vec::from_iter(own.chain([SERVER_SECTION.to_owned()]));
        let sections = Vec::from_iter(sections.iter().map(String::as_str));
        (file.module(&sections, mechanism)).map_err(|it| SecurityError::new(JAAS_FILE, it))
    }
}

//! What each listener demands of a peer, whom it takes for a node, and how this node gets in at the
//! same listener of another.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustls::ServerConfig;
use rustls::pki_types::CertificateDer;

use super::sasl::{self, EnabledMechanism, Login};
use super::tls::{self, ClientAuth, Connector, MappingRules, StoreContents};
use super::{Principal, Protocol, Secret, SecurityError};

/// Who may act as a node on a listener.
#[derive(Default)]
pub enum Nodes {
    Nobody,
    #[default]
    Everybody,
    /// Whoever proves this node's own principal or one of these, by a certificate or as a user of
    /// the broker's settings. A stored credential never counts, since a client may have written it.
    Proven(Vec<Principal>),
}

/// The default is PLAINTEXT.
#[derive(Default)]
pub struct ListenerSettings {
    pub name: String,
    pub protocol: Protocol,
    pub tls: Option<tls::Settings>,
    pub client_auth: ClientAuth,
    pub rules: MappingRules,
    /// Each with the users and passwords that the settings give for it.
    pub mechanisms: Vec<(sasl::Mechanism, BTreeMap<String, Secret>)>,
    /// Whether this node connects to the same listener of others.
    pub dials: bool,
    /// How it logs in there.
    pub login: Option<Login>,
    pub nodes: Nodes,
    /// The largest frame from a peer that has not logged in.
    pub max_login_bytes: usize,
    /// For the handshake and the login together.
    pub setup_timeout: Duration,
    /// How long after its last token a failed login is told so.
    pub failure_delay: Duration,
}

impl ListenerSettings {
    /// Whether a peer can prove who it is.
    pub fn identifies(&self) -> bool {
        self.protocol.has_sasl() || self.client_auth != ClientAuth::None
    }

    /// Whether a peer must.
    pub fn authenticates(&self) -> bool {
        self.protocol.has_sasl() || self.client_auth == ClientAuth::Required
    }
}

/// Who is at the other end of a connection.
#[derive(Clone, Debug)]
pub struct Identity {
    pub principal: Principal,
    pub is_node: bool,
    /// Whether it logged in with a credential in the metadata.
    pub is_stored_user: bool,
}

/// What was made of the stores when they were last read.
struct Loaded {
    contents: StoreContents,
    server: Arc<ServerConfig>,
    connector: Option<Connector>,
    own_principal: Option<Principal>,
}

#[derive(Default)]
pub struct Listener {
    pub settings: ListenerSettings,
    pub enabled_mechanisms: Vec<EnabledMechanism>,
    /// Locked only to start a connection.
    loaded: Option<Mutex<Loaded>>,
}

impl Listener {
    /// Reads its stores.
    pub fn new(settings: ListenerSettings) -> Result<Self, SecurityError> {
        let load = |tls: &tls::Settings| load(&settings, tls, tls.read_stores()?);
        let enabled_mechanism =
            |(mechanism, users): &(_, _)| EnabledMechanism::new(*mechanism, users);
        Ok(Self {
            loaded: settings.tls.as_ref().map(load).transpose()?.map(Mutex::new),
            enabled_mechanisms: settings.mechanisms.iter().map(enabled_mechanism).collect(),
            settings,
        })
    }

    fn loaded(&self) -> Option<MutexGuard<'_, Loaded>> {
        let locked = self.loaded.as_ref()?.lock();
        Some(locked.unwrap_or_else(PoisonError::into_inner))
    }

    /// Has new connections use `contents`, and says whether that is a change.
    pub fn reload(&self, contents: StoreContents) -> Result<bool, SecurityError> {
        let is_new = self.loaded().is_some_and(|it| it.contents != contents);
        let Some(tls) = self.settings.tls.as_ref().filter(|_| is_new) else {
            return Ok(false);
        };
        let new = load(&self.settings, tls, contents)?;
        if let Some(mut loaded) = self.loaded() {
            *loaded = new;
        }
        Ok(true)
    }

    pub fn tls_server(&self) -> Option<Arc<ServerConfig>> {
        Some(self.loaded()?.server.clone())
    }

    pub fn tls_connector(&self) -> Option<Connector> {
        self.loaded()?.connector.clone()
    }

    pub fn enabled_mechanism(&self, mechanism: &str) -> Option<&EnabledMechanism> {
        (self.enabled_mechanisms.iter())
            .find(|enabled_mechanism| enabled_mechanism.mechanism.name() == mechanism)
    }

    /// Who a peer is on a listener without SASL, where it has shown this certificate or none.
    pub fn identify(&self, certificate: Option<&CertificateDer<'_>>) -> Result<Identity, String> {
        let principal = certificate.map(|it| self.settings.rules.principal(it));
        let principal = principal.transpose()?.unwrap_or_else(Principal::anonymous);
        Ok(self.identity(principal, true))
    }

    /// `is_configured` says that no credential in the metadata had a part in it.
    pub fn identity(&self, principal: Principal, is_configured: bool) -> Identity {
        let is_node = match &self.settings.nodes {
            Nodes::Nobody => false,
            Nodes::Everybody => true,
            Nodes::Proven(_) if !is_configured || principal.is_anonymous() => false,
            Nodes::Proven(others) => {
                others.contains(&principal) || self.own_principal().as_ref() == Some(&principal)
            }
        };
        Identity {
            principal,
            is_node,
            is_stored_user: self.settings.protocol.has_sasl() && !is_configured,
        }
    }

    /// What other nodes know this one as.
    pub fn own_principal(&self) -> Option<Principal> {
        match &self.settings.login {
            Some(login) => Some(Principal::user(login.user.as_str())),
            None => self.loaded()?.own_principal.clone(),
        }
    }

    /// Where nodes know each other by certificates, the one that was dialled must show a node's too.
    pub fn check_server_is_node(
        &self,
        certificate: Option<&CertificateDer<'_>>,
    ) -> Result<(), String> {
        if self.settings.protocol.has_sasl() || !self.settings.identifies() {
            return Ok(());
        }
        self.identify(certificate)?.require_node()
    }
}

impl Identity {
    pub fn require_node(&self) -> Result<(), String> {
        match self.is_node {
            true => Ok(()),
            false => Err(format!(
                "{:?} is not a node: nodes share one principal, or are all in super.users",
                self.principal.to_string()
            )),
        }
    }
}

fn load(
    settings: &ListenerSettings,
    tls: &tls::Settings,
    contents: StoreContents,
) -> Result<Loaded, SecurityError> {
    let material = tls.load(&contents)?;
    let is_known_by_it = settings.dials && settings.identifies() && settings.login.is_none();
    let own = material.certificate().filter(|_| is_known_by_it);
    let own_principal = own.map(|it| settings.rules.principal(it)).transpose();
    Ok(Loaded {
        server: material.server(settings.client_auth)?,
        connector: settings.dials.then(|| material.connector()).transpose()?,
        own_principal: own_principal.map_err(|it| SecurityError::new(tls::KEYSTORE, it))?,
        contents,
    })
}

/// All of a node's listeners.
pub struct Listeners {
    /// Those for clients, in the order of `listeners`.
    pub clients: Vec<Arc<Listener>>,
    /// The one of them that followers use.
    pub inter_broker: Arc<Listener>,
    /// A lone broker's is never used.
    pub quorum: Arc<Listener>,
}

impl Listeners {
    pub fn named(&self, name: &str) -> Option<&Listener> {
        let found = self.clients.iter().find(|it| it.settings.name == name);
        found.map(Arc::as_ref)
    }
}

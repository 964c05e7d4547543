//! A listener's security: how peers authenticate, which of them count as nodes of the cluster, and
//! how this node authenticates to the same listener on other nodes.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustls::pki_types::CertificateDer;

use super::sasl::{self, EnabledMechanism, Login};
use super::tls::{self, ClientAuth, Connector, MappingRules, StoreContents};
use super::{Principal, Protocol, Secret, SecurityError};

/// Who may act as a node on a listener.
#[derive(Default)]
pub enum NodeAccess {
    Nobody,
    #[default]
    Everybody,
    /// A peer that authenticates as this node's own principal or as one of these, by a certificate
    /// or as a user in the static settings. A stored credential never counts, since a client may
    /// have created it.
    Proven(Vec<Principal>),
}

/// The default is PLAINTEXT.
#[derive(Default)]
pub struct ListenerSettings {
    pub name: String,
    pub protocol: Protocol,
    pub tls: Option<tls::TlsSettings>,
    pub client_auth: ClientAuth,
    pub rules: MappingRules,
    /// The enabled mechanisms, each with its static users and their passwords.
    pub mechanisms: Vec<(sasl::Mechanism, BTreeMap<String, Secret>)>,
    /// Whether this node connects to the same listener on other nodes.
    pub connects_to_nodes: bool,
    /// This node's SASL login for those connections.
    pub login: Option<Login>,
    pub nodes: NodeAccess,
    /// The largest frame from a peer that has not logged in.
    pub max_login_bytes: usize,
    /// The timeout for the TLS handshake and the login together.
    pub setup_timeout: Duration,
    /// How long after the last token the reply to a failed login is sent.
    pub failure_delay: Duration,
}

impl ListenerSettings {
    /// Whether a peer can authenticate.
    pub fn identifies(&self) -> bool {
        self.protocol.has_sasl() || self.client_auth != ClientAuth::None
    }

    /// Whether a peer must authenticate.
    pub fn authenticates(&self) -> bool {
        self.protocol.has_sasl() || self.client_auth == ClientAuth::Required
    }
}

/// Who is at the other end of a connection.
#[derive(Clone, Debug)]
pub struct Identity {
    pub principal: Principal,
    pub is_node: bool,
    /// Whether the peer logged in with a credential in the metadata.
    pub is_stored_user: bool,
}

/// The TLS configuration built from the stores when they were last read.
struct LoadedTls {
    contents: StoreContents,
    server: tls::TlsServer,
    connector: Option<Connector>,
    own_principal: Option<Principal>,
}

#[derive(Default)]
pub struct Listener {
    pub settings: ListenerSettings,
    pub enabled_mechanisms: Vec<EnabledMechanism>,
    /// Locked only to start a connection.
    loaded: Option<Mutex<LoadedTls>>,
}

impl Listener {
    /// Reads the key store and the trust store.
    pub fn new(settings: ListenerSettings) -> Result<Self, SecurityError> {
        let load = |tls: &tls::TlsSettings| load(&settings, tls, tls.read_stores()?);
        let enabled_mechanism =
            |(mechanism, users): &(_, _)| EnabledMechanism::new(*mechanism, users);
        Ok(Self {
            loaded: settings.tls.as_ref().map(load).transpose()?.map(Mutex::new),
            enabled_mechanisms: settings.mechanisms.iter().map(enabled_mechanism).collect(),
            settings,
        })
    }

    fn loaded(&self) -> Option<MutexGuard<'_, LoadedTls>> {
        let locked = self.loaded.as_ref()?.lock();
        Some(locked.unwrap_or_else(PoisonError::into_inner))
    }

    /// Makes new connections use `contents`. Returns whether the contents have changed.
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

    pub fn tls_server(&self) -> Option<tls::TlsServer> {
        Some(self.loaded()?.server.clone())
    }

    pub fn tls_connector(&self) -> Option<Connector> {
        self.loaded()?.connector.clone()
    }

    pub fn enabled_mechanism(&self, mechanism: &str) -> Option<&EnabledMechanism> {
        (self.enabled_mechanisms.iter())
            .find(|enabled_mechanism| enabled_mechanism.mechanism.name() == mechanism)
    }

    /// The identity of a peer on a listener without SASL, from its certificate if it has presented
    /// one.
    pub fn identify(&self, certificate: Option<&CertificateDer<'_>>) -> Result<Identity, String> {
        let principal = certificate.map(|it| self.settings.rules.principal(it));
        let principal = principal.transpose()?.unwrap_or_else(Principal::anonymous);
        Ok(self.identity(principal, true))
    }

    /// `is_configured` means that the peer authenticated without a credential from the metadata.
    pub fn identity(&self, principal: Principal, is_configured: bool) -> Identity {
        let is_node = match &self.settings.nodes {
            NodeAccess::Nobody => false,
            NodeAccess::Everybody => true,
            NodeAccess::Proven(_) if !is_configured || principal.is_anonymous() => false,
            NodeAccess::Proven(others) => {
                others.contains(&principal) || self.own_principal().as_ref() == Some(&principal)
            }
        };
        Identity {
            principal,
            is_node,
            is_stored_user: self.settings.protocol.has_sasl() && !is_configured,
        }
    }

    /// The principal as which this node authenticates to other nodes.
    pub fn own_principal(&self) -> Option<Principal> {
        match &self.settings.login {
            Some(login) => Some(Principal::user(login.user.as_str())),
            None => self.loaded()?.own_principal.clone(),
        }
    }

    /// If nodes authenticate by certificate, the server of an outgoing connection must present a
    /// node's certificate too.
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
    tls: &tls::TlsSettings,
    contents: StoreContents,
) -> Result<LoadedTls, SecurityError> {
    let material = tls.load(&contents)?;
    let is_known_by_it =
        settings.connects_to_nodes && settings.identifies() && settings.login.is_none();
    let own = material.certificate().filter(|_| is_known_by_it);
    let own_principal = own.map(|it| settings.rules.principal(it)).transpose();
    Ok(LoadedTls {
        server: material.server(settings.client_auth)?,
        connector: settings
            .connects_to_nodes
            .then(|| material.connector())
            .transpose()?,
        own_principal: own_principal.map_err(|it| SecurityError::new(tls::KEYSTORE, it))?,
        contents,
    })
}

/// All of a node's listeners.
pub struct Listeners {
    /// The client listeners, in the order of `listeners`.
    pub clients: Vec<Arc<Listener>>,
    /// The client listener that followers use.
    pub inter_broker: Arc<Listener>,
    /// The controller listener. Unused on a lone broker.
    pub quorum: Arc<Listener>,
}

impl Listeners {
    pub fn named(&self, name: &str) -> Option<&Listener> {
        let found = self.clients.iter().find(|it| it.settings.name == name);
        found.map(Arc::as_ref)
    }
}

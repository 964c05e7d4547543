//! A listener's security: how peers authenticate, which of them count as nodes of the cluster, and
//! how this node authenticates to the same listener on other nodes.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustls::pki_types::CertificateDer;

use super::oauth::{TokenSettings, TokenSource, Validator, ValidatorSettings};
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

pub struct MechanismSettings {
    pub mechanism: sasl::Mechanism,
    /// The static users and their passwords.
    pub users: BTreeMap<String, Secret>,
    /// For OAUTHBEARER.
    pub validator: Option<ValidatorSettings>,
    pub max_session: Option<Duration>,
}

pub enum NodeLogin {
    Password(Login),
    Tokens(TokenSettings),
}

/// The default is PLAINTEXT.
#[derive(Default)]
pub struct ListenerSettings {
    pub name: String,
    pub protocol: Protocol,
    pub tls: Option<tls::TlsSettings>,
    pub client_auth: ClientAuth,
    pub rules: MappingRules,
    pub mechanisms: Vec<MechanismSettings>,
    /// Whether this node connects to the same listener on other nodes.
    pub connects_to_nodes: bool,
    /// This node's SASL login for those connections.
    pub login: Option<NodeLogin>,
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
    /// `None` if the login has no end.
    pub session: Option<Session>,
}

/// A SASL login that must be repeated.
#[derive(Clone, Copy, Debug)]
pub struct Session {
    pub mechanism: sasl::Mechanism,
    pub ends_at: Instant,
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
    /// This node's SASL login on other nodes.
    pub login: Option<Login>,
    /// Locked only to start a connection.
    loaded: Option<Mutex<LoadedTls>>,
}

impl Listener {
    /// Reads the stores, and asks any OAuth issuer for its keys and a token. Reports every problem.
    pub fn new(settings: ListenerSettings) -> Result<Self, Vec<SecurityError>> {
        let mut errors = Vec::new();
        let loaded = (settings.tls.as_ref()).map(|tls| load(&settings, tls, tls.read_stores()));
        let loaded = loaded.and_then(|it| it.map_err(|found| errors.extend(found)).ok());
        let enabled_mechanisms = Vec::from_iter(settings.mechanisms.iter().map(|it| {
            let mut enabled = EnabledMechanism::new(it.mechanism, &it.users);
            let validator = it.validator.clone().map(Validator::start);
            enabled.validator = validator.and_then(|it| it.map_err(|it| errors.push(it)).ok());
            enabled.max_session = it.max_session;
            enabled
        }));
        let login = settings.login.as_ref().and_then(|login| match login {
            NodeLogin::Password(login) => Some(login.clone()),
            NodeLogin::Tokens(tokens) => {
                let source = TokenSource::start(tokens.clone());
                source
                    .map(Login::with_tokens)
                    .map_err(|it| errors.push(it))
                    .ok()
            }
        });
        let listener = Self {
            loaded: loaded.map(Mutex::new),
            enabled_mechanisms,
            login,
            settings,
        };
        errors.is_empty().then_some(listener).ok_or(errors)
    }

    fn loaded(&self) -> Option<MutexGuard<'_, LoadedTls>> {
        let locked = self.loaded.as_ref()?.lock();
        Some(locked.unwrap_or_else(PoisonError::into_inner))
    }

    /// Whether the stores held `contents` when they were last loaded.
    pub fn has_loaded(&self, contents: &StoreContents) -> bool {
        self.loaded().is_some_and(|it| it.contents == *contents)
    }

    /// Checks that the stores of `tls` could take the place of the listener's. This blocks.
    pub fn check_stores(&self, tls: &tls::TlsSettings) -> Result<(), SecurityError> {
        let material = tls.open()?;
        let new = configure(&self.settings, &material, tls.read_stores())?;
        // Nodes that refuse each other have no quorum by which to undo the change.
        if let Some(own) = new.own_principal
            && self.own_principal().as_ref() != Some(&own)
            && !self.is_listed_node(&own)
        {
            let problem =
                format!("the other nodes would refuse {own}; add it to super.users first");
            return Err(SecurityError::new(tls::KEYSTORE, problem));
        }
        match self.settings.connects_to_nodes {
            true => material.check_own_is_trusted(),
            false => Ok(()),
        }
    }

    /// Makes new connections use `contents`, which are those of the stores of `tls`.
    pub fn reload(
        &self,
        tls: &tls::TlsSettings,
        contents: StoreContents,
    ) -> Result<(), SecurityError> {
        let new = load(&self.settings, tls, contents).map_err(|mut errors| errors.remove(0))?;
        if let Some(mut loaded) = self.loaded() {
            *loaded = new;
        }
        Ok(())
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
            session: None,
        }
    }

    /// The identity of a peer that has logged in. A token has a `lifetime`.
    pub fn logged_in(
        &self,
        enabled: &EnabledMechanism,
        (principal, is_configured): (Principal, bool),
        lifetime: Option<Duration>,
    ) -> Identity {
        // An issuer may have a user with the name that the nodes have chosen for themselves.
        let may_be_node = lifetime.is_none() || self.is_listed_node(&principal);
        let identity = self.identity(principal, is_configured);
        let lifetime = lifetime.into_iter().chain(enabled.max_session).min();
        Identity {
            is_node: identity.is_node && may_be_node,
            session: lifetime.map(|lifetime| Session {
                mechanism: enabled.mechanism,
                ends_at: Instant::now() + lifetime,
            }),
            ..identity
        }
    }

    fn is_listed_node(&self, principal: &Principal) -> bool {
        matches!(&self.settings.nodes, NodeAccess::Proven(all) if all.contains(principal))
    }

    /// The principal as which this node authenticates to other nodes.
    pub fn own_principal(&self) -> Option<Principal> {
        match &self.settings.login {
            Some(NodeLogin::Password(login)) => Some(Principal::user(login.user.as_str())),
            // Only `super.users` makes a token's user a node.
            Some(NodeLogin::Tokens(_)) => None,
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
) -> Result<LoadedTls, Vec<SecurityError>> {
    configure(settings, &tls.load(&contents)?, contents).map_err(|error| vec![error])
}

fn configure(
    settings: &ListenerSettings,
    material: &tls::KeyMaterial<'_>,
    contents: StoreContents,
) -> Result<LoadedTls, SecurityError> {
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
    /// The controller listener.
    pub quorum: Arc<Listener>,
    /// False if a lone broker does not open that.
    pub has_controller_listener: bool,
}

impl Listeners {
    pub fn all(&self) -> impl Iterator<Item = &Arc<Listener>> {
        self.clients.iter().chain([&self.quorum])
    }

    pub fn named(&self, name: &str) -> Option<&Listener> {
        self.all()
            .find(|it| it.settings.name == name)
            .map(Arc::as_ref)
    }
}

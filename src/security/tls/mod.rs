//! TLS on rustls, from Kafka's `ssl.*` settings.

mod certificate;
mod der;
mod explain;
mod formats;
#[cfg(feature = "unstable-internals")]
pub(super) mod fuzz;
mod names;
mod pem;
mod rules;
mod session;
mod stores;
#[cfg(test)]
mod tests;
mod verifier;

use std::sync::Arc;
use std::{fmt, io};

use rustls::client::{ClientConnection, UnbufferedClientConnection};
use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::kx_group;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use rustls::{
    ClientConfig, NamedGroup, ServerConfig, SupportedCipherSuite, SupportedProtocolVersion,
};

pub use self::explain::explain;
pub use self::pem::is_cut_short;
pub use self::rules::MappingRules;
pub use self::session::{MAX_RECORD_BYTES, TlsSession};
pub(super) use self::stores::KEYSTORE;
pub use self::stores::StoreContents;
use self::stores::{Stores, TRUSTSTORE};
use self::verifier::{PeerVerifier, Trusted};
use super::{SecurityError, SettingLookup};

const PROTOCOLS: &str = "ssl.enabled.protocols";
const SUITES: &str = "ssl.cipher.suites";
const IDENTIFICATION: &str = "ssl.endpoint.identification.algorithm";

/// What [`TlsSettings::read`] looks at. The last three are librdkafka's.
pub(super) const KEYS: [&str; 16] = [
    PROTOCOLS,
    SUITES,
    IDENTIFICATION,
    KEYSTORE,
    "ssl.keystore.type",
    "ssl.keystore.key",
    "ssl.keystore.certificate.chain",
    "ssl.keystore.password",
    "ssl.key.password",
    TRUSTSTORE,
    "ssl.truststore.type",
    "ssl.truststore.certificates",
    "ssl.truststore.password",
    "ssl.ca.location",
    "ssl.certificate.location",
    "ssl.key.location",
];

/// Whether a listener asks for a certificate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ClientAuth {
    #[default]
    None,
    Requested,
    Required,
}

/// The `ssl.*` settings of a listener or a client. No file has been read for them yet.
pub struct TlsSettings {
    stores: Stores,
    versions: Vec<&'static SupportedProtocolVersion>,
    provider: Arc<CryptoProvider>,
    checks_host_name: bool,
}

impl TlsSettings {
    pub fn read(get: SettingLookup<'_>) -> Result<Self, SecurityError> {
        let version = |name| match name {
            "TLSv1.2" => Ok(&TLS12),
            "TLSv1.3" => Ok(&TLS13),
            _ => Err(SecurityError::new(PROTOCOLS, "expected TLSv1.2 or TLSv1.3")),
        };
        let mut versions = (items(get(PROTOCOLS)).map(version)).collect::<Result<Vec<_>, _>>()?;
        if versions.is_empty() {
            versions = vec![&TLS13, &TLS12];
        }
        // rustls deprecates ring for lacking post-quantum key exchange. The manual mentions that
        // limit.
        #[allow(deprecated)]
        let mut provider = rustls::crypto::ring::default_provider();
        // A client sends a key share for the first.
        provider.kx_groups = vec![kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1];
        let suite = |name| find_suite(&provider.cipher_suites, name);
        let suites = (items(get(SUITES)).map(suite)).collect::<Result<Vec<_>, _>>()?;
        if !suites.is_empty() {
            provider.cipher_suites = suites;
        }
        let checks_host_name = match get(IDENTIFICATION).map(str::to_ascii_lowercase).as_deref() {
            None | Some("https") => true,
            Some("" | "none") => false,
            Some(_) => return Err(SecurityError::new(IDENTIFICATION, "expected https or none")),
        };
        Ok(Self {
            stores: Stores::read(get)?,
            versions,
            provider: Arc::new(provider),
            checks_host_name,
        })
    }

    /// Disables TLS 1.3, as the setting `key` requires.
    pub(super) fn keep_to_tls_1_2(&mut self, key: &str) -> Result<(), SecurityError> {
        self.versions.retain(|version| **version == TLS12);
        if self.versions.is_empty() {
            let problem = format!("TLSv1.2 is not among {PROTOCOLS}");
            return Err(SecurityError::new(key, problem));
        }
        Ok(())
    }

    /// Reads the stores' current contents. This blocks.
    pub fn read_stores(&self) -> StoreContents {
        self.stores.contents()
    }

    /// Reports the problems of both stores.
    pub fn load(&self, contents: &StoreContents) -> Result<KeyMaterial<'_>, Vec<SecurityError>> {
        let own = self.stores.certified_key(contents, &self.provider);
        match (own, self.stores.trusted(contents)) {
            (Ok(own), Ok(trusted)) => Ok(KeyMaterial {
                settings: self,
                own: own.map(Arc::new),
                trusted: trusted.map(Arc::new),
            }),
            (own, trusted) => Err(own.err().into_iter().chain(trusted.err()).collect()),
        }
    }

    /// Reads and loads the stores. This blocks.
    pub fn open(&self) -> Result<KeyMaterial<'_>, SecurityError> {
        (self.load(&self.read_stores())).map_err(|mut errors| errors.remove(0))
    }
}

fn items(list: Option<&str>) -> impl Iterator<Item = &str> {
    let items = list.unwrap_or_default().split(',').map(str::trim);
    items.filter(|item| !item.is_empty())
}

/// Finds a cipher suite by its IANA name, which is also Java's.
fn find_suite(
    suites: &[SupportedCipherSuite],
    wanted: &str,
) -> Result<SupportedCipherSuite, SecurityError> {
    let name =
        |suite: &SupportedCipherSuite| format!("{:?}", suite.suite()).replace("TLS13", "TLS");
    let found = suites.iter().copied().find(|suite| name(suite) == wanted);
    found.ok_or_else(|| {
        let names = suites.iter().map(name).collect::<Vec<_>>().join(", ");
        SecurityError::new(SUITES, format!("{wanted:?} is not one of {names}"))
    })
}

fn no_common_suite(_: rustls::Error) -> SecurityError {
    SecurityError::new(SUITES, format!("none of these fits {PROTOCOLS}"))
}

/// The keys and certificates of some [`TlsSettings`], checked.
pub struct KeyMaterial<'a> {
    settings: &'a TlsSettings,
    own: Option<Arc<CertifiedKey>>,
    trusted: Option<Arc<Trusted>>,
}

impl KeyMaterial<'_> {
    pub fn certificate(&self) -> Option<&CertificateDer<'static>> {
        self.own.as_ref()?.cert.first()
    }

    pub fn server(&self, client_auth: ClientAuth) -> Result<TlsServer, SecurityError> {
        let provider = &self.settings.provider;
        let missing = "a TLS listener needs a store with its private key and its certificates";
        let own = self.own.clone();
        let own = own.ok_or_else(|| SecurityError::new(KEYSTORE, missing))?;
        let verifier: Arc<dyn ClientCertVerifier> = match (client_auth, self.trusted.clone()) {
            (ClientAuth::None, _) => WebPkiClientVerifier::no_client_auth(),
            // The system's CAs would accept anybody's certificate.
            (_, None) => {
                let missing = "ssl.client.auth needs the authorities that sign the clients";
                return Err(SecurityError::new(TRUSTSTORE, missing));
            }
            (_, Some(trusted)) => self.verifier(trusted, client_auth == ClientAuth::Required),
        };
        let config = |provider: Arc<CryptoProvider>| {
            let mut config = ServerConfig::builder_with_provider(provider)
                .with_protocol_versions(&self.settings.versions)
                .map_err(no_common_suite)?
                .with_client_cert_verifier(verifier.clone())
                .with_cert_resolver(Arc::new(SingleCertAndKey::from(own.clone())));
            // Connections are long-lived. Without session resumption each one is verified in full,
            // and shards share no cache.
            config.session_storage = Arc::new(NoServerSessionStorage {});
            config.send_tls13_tickets = 0;
            Ok(Arc::new(config))
        };
        let mut fast = CryptoProvider::clone(provider);
        (fast.kx_groups).retain(|group| group.name() != NamedGroup::secp384r1);
        Ok(TlsServer {
            usual: config(fast.into())?,
            with_p384: config(provider.clone())?,
        })
    }

    fn verifier(&self, trusted: Arc<Trusted>, requires_certificate: bool) -> Arc<PeerVerifier> {
        Arc::new(PeerVerifier {
            trusted,
            algorithms: self.settings.provider.signature_verification_algorithms,
            checks_host_name: self.settings.checks_host_name,
            requires_certificate,
        })
    }

    fn trusted_for_servers(&self) -> Result<Arc<Trusted>, SecurityError> {
        (self.trusted.clone()).map_or_else(|| stores::system_roots().map(Arc::new), Ok)
    }

    /// Other nodes have a trust store like this one, and must accept this node's certificate.
    pub(super) fn check_own_is_trusted(&self) -> Result<(), SecurityError> {
        let Some([own, chain @ ..]) = self.own.as_ref().map(|it| &it.cert[..]) else {
            return Ok(());
        };
        let verified = self
            .verifier(self.trusted_for_servers()?, true)
            .verify_issuer(own, chain);
        verified.map_err(|error| {
            SecurityError::new(
                TRUSTSTORE,
                format!(
                    "it must accept this node's own certificate: {}",
                    explain(&error)
                ),
            )
        })
    }

    pub fn connector(&self) -> Result<Connector, SecurityError> {
        let builder = ClientConfig::builder_with_provider(self.settings.provider.clone())
            .with_protocol_versions(&self.settings.versions)
            .map_err(no_common_suite)?
            .dangerous()
            .with_custom_certificate_verifier(self.verifier(self.trusted_for_servers()?, true));
        Ok(Connector(Arc::new(match self.own.clone() {
            Some(own) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(own))),
            None => builder.with_no_client_auth(),
        })))
    }
}

/// A listener's configurations.
///
/// rustls picks P-384 for the key exchange whenever both sides have it. That costs nearly every client
/// a second round trip, and the broker three times the CPU. So only a client with no other gets it.
#[derive(Clone, Debug)]
pub struct TlsServer {
    pub usual: Arc<ServerConfig>,
    with_p384: Arc<ServerConfig>,
}

/// Starts the client's side of connections.
#[derive(Clone)]
pub struct Connector(Arc<ClientConfig>);

impl Connector {
    pub fn connect(&self, host: &str) -> io::Result<ClientConnection> {
        ClientConnection::new(self.0.clone(), server_name(host)?).map_err(io::Error::other)
    }

    /// For a shard, which supplies its own buffers.
    pub fn session(&self, host: &str) -> io::Result<TlsSession> {
        let connection = UnbufferedClientConnection::new(self.0.clone(), server_name(host)?);
        Ok(TlsSession::client(connection.map_err(io::Error::other)?))
    }

    /// For the control thread.
    #[cfg(feature = "broker")]
    pub fn connect_over<S>(&self, host: &str, stream: S) -> io::Result<tokio_rustls::Connect<S>>
    where
        S: tokio::io::AsyncRead + tokio::io::AsyncWrite + Unpin,
    {
        let connector = tokio_rustls::TlsConnector::from(self.0.clone());
        Ok(connector.connect(server_name(host)?, stream))
    }
}

impl fmt::Debug for Connector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connector").finish_non_exhaustive()
    }
}

fn server_name(host: &str) -> io::Result<ServerName<'static>> {
    let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned());
    name.map_err(|_| io::Error::other(format!("no certificate can name the host {host:?}")))
}

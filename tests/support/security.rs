//! Certificates made for one test, and clients that use TLS and SASL.

use std::fs;
use std::io;
use std::net::SocketAddr;

use hayase::security::ClientSecurity;
use hayase::security::sasl::{ClientLogin, Login, LoginError, LoginRequest};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, Issuer, KeyPair,
};
use tempfile::TempDir;

use super::{Client, error_of};

/// A certificate authority, with a directory for its files.
pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    directory: TempDir,
}

fn named(name: &str, hosts: &[&str]) -> CertificateParams {
    let hosts: Vec<_> = hosts.iter().map(ToString::to_string).collect();
    let mut params = CertificateParams::new(hosts).unwrap();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params
}

impl Authority {
    pub fn new() -> Self {
        let mut params = named(&format!("authority {}", fastrand::u64(..)), &[]);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let key = KeyPair::generate().unwrap();
        let certificate = params.self_signed(&key).unwrap().pem();
        let authority = Self {
            issuer: Issuer::new(params, key),
            directory: TempDir::with_prefix("hayase-test-").unwrap(),
        };
        fs::write(authority.trust_file(), certificate).unwrap();
        authority
    }

    /// A place for a file of the test's own.
    pub fn path(&self, name: &str) -> String {
        self.directory.path().join(name).display().to_string()
    }

    pub fn trust_file(&self) -> String {
        self.path("authority.pem")
    }

    /// The path of a key store for `CN=name`, good for a client and for a server on loopback.
    pub fn issue(&self, name: &str) -> String {
        self.issue_for(name, &["127.0.0.1", "localhost"])
    }

    pub fn issue_for(&self, name: &str, hosts: &[&str]) -> String {
        let key = KeyPair::generate().unwrap();
        let certificate = named(name, hosts).signed_by(&key, &self.issuer).unwrap();
        let path = self.path(&format!("{}.pem", fastrand::u64(..)));
        fs::write(&path, key.serialize_pem() + &certificate.pem()).unwrap();
        path
    }

    /// For an SSL listener whose certificate this authority has signed.
    #[track_caller]
    pub fn client(&self, key_store: Option<&str>) -> ClientSecurity {
        security(&[
            ("security.protocol", "SSL"),
            ("ssl.truststore.location", &self.trust_file()),
            ("ssl.keystore.location", key_store.unwrap_or_default()),
        ])
    }
}

/// From Kafka's client properties.
#[track_caller]
pub fn security(properties: &[(&str, &str)]) -> ClientSecurity {
    let owned = properties.iter().map(|&(k, v)| (k.into(), v.into()));
    ClientSecurity::from_properties(&owned.collect()).unwrap()
}

/// For a SASL_PLAINTEXT listener.
#[track_caller]
pub fn login(mechanism: &str, user: &str, password: &str) -> ClientSecurity {
    security(&[
        ("security.protocol", "SASL_PLAINTEXT"),
        ("sasl.mechanism", mechanism),
        ("sasl.jaas.config", &jaas(user, password)),
    ])
}

/// The `sasl.jaas.config` of a client or a node.
pub fn jaas(user: &str, password: &str) -> String {
    let module = "org.apache.kafka.common.security.scram.ScramLoginModule";
    format!("{module} required username=\"{user}\" password=\"{password}\";")
}

/// The `sasl.jaas.config` of a broker that accepts these users, with no credential stored.
pub fn accepting(users: &[(&str, &str)]) -> String {
    let module = "org.apache.kafka.common.security.plain.PlainLoginModule";
    let option = |(user, password): &(&str, &str)| format!(" user_{user}=\"{password}\"");
    let options: String = users.iter().map(option).collect();
    format!("{module} required{options};")
}

impl Client {
    /// A refused login is an error with the broker's code and message.
    pub fn try_connect_as(address: SocketAddr, security: &ClientSecurity) -> io::Result<Self> {
        let mut client = Self::try_connect(address)?;
        if let Some(connector) = &security.tls {
            client.start_tls(connector.connect(&address.ip().to_string())?)?;
        }
        if let Some(login) = &security.login {
            client.log_in(login, 2)?;
        }
        Ok(client)
    }

    /// With this version of SaslAuthenticate.
    pub fn log_in(&mut self, login: &Login, version: i16) -> io::Result<()> {
        let (mut state, first) = ClientLogin::start(login);
        let mut next = Some(first);
        while let Some(request) = next {
            let progress = match request {
                LoginRequest::Handshake(it) => state.handle_handshake(self.try_call(1, &it)?),
                LoginRequest::Authenticate(it) => {
                    state.handle_authenticate(self.try_call(version, &it)?)
                }
            };
            next = progress.map_err(with_error_code)?;
        }
        Ok(())
    }
}

fn with_error_code(error: LoginError) -> io::Error {
    let name = |code| format!("{:?}", error_of(code).unwrap());
    io::Error::other(match error {
        LoginError::Handshake { error_code, .. } => name(error_code),
        LoginError::Authenticate {
            error_code,
            message,
        } => format!("{}: {}", name(error_code), message.unwrap_or_default()),
        LoginError::Exchange(error) => error.to_string(),
    })
}

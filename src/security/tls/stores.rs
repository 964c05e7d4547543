//! Finds and reads the key store and the trust store that the settings name.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use rustls::Error;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::CertifiedKey;

use super::certificate::Certificate;
use super::formats::{self, KeyEntries, Passwords};
use super::verifier::{Trusted, rewritten};
use crate::security::{Secret, SecurityError, SettingLookup, files};

pub const KEYSTORE: &str = "ssl.keystore.location";
pub(super) const TRUSTSTORE: &str = "ssl.truststore.location";
const TYPES: [&str; 3] = ["JKS", "PKCS12", "PEM"];
/// What a mounted Kubernetes TLS secret holds.
const TLS_SECRET_FILES: [&str; 2] = ["tls.key", "tls.crt"];
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

enum Location {
    File(PathBuf),
    Inline(Secret),
}

/// A setting that gives a store, or a part of one.
struct Source {
    key: &'static str,
    location: Location,
}

pub(super) struct Stores {
    /// The sources of one private key and its certificate chain. May be empty.
    own: Vec<Source>,
    trusted: Option<Source>,
    store_password: Option<Secret>,
    key_password: Option<Secret>,
    trust_password: Option<Secret>,
}

/// The bytes of each source at one time, or why it could not be read.
#[derive(Clone, PartialEq, Eq)]
pub struct StoreContents {
    own: Result<Vec<Vec<u8>>, SecurityError>,
    trusted: Option<Result<Vec<u8>, SecurityError>>,
}

impl Stores {
    pub fn read(get: SettingLookup<'_>) -> Result<Self, SecurityError> {
        let given = |key: &str| get(key).filter(|value| !value.is_empty());
        let sources = |keys: &[&'static str]| {
            let source = |&key: &&'static str| {
                let location = match key.ends_with(".location") {
                    true => Location::File(given(key)?.into()),
                    false => Location::Inline(Secret::new(given(key)?)),
                };
                Some(Source { key, location })
            };
            keys.iter().filter_map(source).collect::<Vec<_>>()
        };
        let own = sources(&[
            KEYSTORE,
            "ssl.keystore.key",
            "ssl.keystore.certificate.chain",
            "ssl.key.location",
            "ssl.certificate.location",
        ]);
        let mut trusted = sources(&[TRUSTSTORE, "ssl.truststore.certificates", "ssl.ca.location"]);
        let whole = own.iter().take_while(|_| given(KEYSTORE).is_some());
        for list in [Vec::from_iter(whole), Vec::from_iter(&trusted)] {
            if let [first, second, ..] = list[..] {
                return Err(second.error(format_args!("give this or {}, not both", first.key)));
            }
        }
        for key in ["ssl.keystore.type", "ssl.truststore.type"] {
            if given(key).is_some_and(|it| !TYPES.contains(&&*it.to_ascii_uppercase())) {
                return Err(SecurityError::expected(key, &TYPES));
            }
        }
        Ok(Self {
            own,
            trusted: trusted.pop(),
            store_password: given("ssl.keystore.password").map(Secret::new),
            key_password: given("ssl.key.password").map(Secret::new),
            trust_password: given("ssl.truststore.password").map(Secret::new),
        })
    }

    pub fn contents(&self) -> StoreContents {
        StoreContents {
            own: self.own.iter().map(Source::bytes).collect(),
            trusted: self.trusted.as_ref().map(Source::bytes),
        }
    }

    pub fn certified_key(
        &self,
        contents: &StoreContents,
        provider: &CryptoProvider,
    ) -> Result<Option<CertifiedKey>, SecurityError> {
        let Some(first) = self.own.first() else {
            return Ok(None);
        };
        let passwords = Passwords {
            store: self.store_password.as_ref().map(Secret::expose),
            key: self.key_password.as_ref().map(Secret::expose),
        };
        let (mut keys, mut chain) = (Vec::new(), Vec::new());
        for (source, bytes) in self.own.iter().zip(contents.own.clone()?) {
            let entries = formats::key_entries(&bytes, passwords);
            let entries: KeyEntries = entries.map_err(|error| source.error(error))?;
            keys.extend(entries.keys);
            chain.extend(entries.chain);
        }
        let (Some(key), [], [own, ..]) = (keys.pop(), &keys[..], &chain[..]) else {
            return Err(first.error("expected one private key and its certificates"));
        };
        let key = match (&key, Certificate::parse(own)) {
            (PrivateKeyDer::Pkcs8(bytes), Ok(own)) => (own.completed_key(bytes.secret_pkcs8_der()))
                .map_or(key, |it| PrivateKeyDer::Pkcs8(it.into())),
            _ => key,
        };
        let checked = rewritten(own, None)
            .and_then(|own| CertifiedKey::from_der(vec![own.der], key, provider))
            .map_err(|error| match error {
                Error::InconsistentKeys(_) => {
                    first.error("the private key does not belong to the first certificate")
                }
                Error::General(_) => first.error(
                    "the private key must be RSA of 2048 to 4096 bits, ECDSA on P-256 or P-384, \
                     or Ed25519",
                ),
                error => first.error(super::explain(&error)),
            })?;
        Ok(Some(CertifiedKey::new(chain, checked.key)))
    }

    pub fn trusted(&self, contents: &StoreContents) -> Result<Option<Trusted>, SecurityError> {
        let password = self.trust_password.as_ref().map(Secret::expose);
        let given = self.trusted.as_ref().zip(contents.trusted.clone());
        (given.map(|(source, bytes)| source.trusted(&bytes?, password))).transpose()
    }
}

/// The system's CA bundle.
pub(super) fn system_roots() -> Result<Trusted, SecurityError> {
    let missing = "this machine has no bundle of authorities, so name a trust store here";
    let usual = || SYSTEM_BUNDLES.iter().find(|path| Path::new(path).exists());
    let bundle = std::env::var_os("SSL_CERT_FILE").or_else(|| usual().map(Into::into));
    let bundle = bundle.ok_or_else(|| SecurityError::new(TRUSTSTORE, missing))?;
    let (key, location) = (TRUSTSTORE, Location::File(bundle.into()));
    let source = Source { key, location };
    source.trusted(&source.bytes()?, None)
}

impl Source {
    fn error(&self, problem: impl Display) -> SecurityError {
        match &self.location {
            Location::File(path) => SecurityError::new(self.key, format!("{path:?}: {problem}")),
            Location::Inline(_) => SecurityError::new(self.key, problem),
        }
    }

    fn bytes(&self) -> Result<Vec<u8>, SecurityError> {
        let read = |name: &str, path: &Path| {
            files::read(path).map_err(|it| self.error(format_args!("cannot read {name}: {it}")))
        };
        match &self.location {
            Location::Inline(text) => Ok(text.expose().into()),
            Location::File(path) if path.to_string_lossy().contains("-----BEGIN") => Err(
                SecurityError::new(self.key, "expected a file's name, not PEM"),
            ),
            Location::File(path) if self.key == KEYSTORE && path.is_dir() => {
                let [key, chain] = TLS_SECRET_FILES.map(|name| read(name, &path.join(name)));
                Ok([key?, chain?].join(&b'\n'))
            }
            Location::File(path) => read("it", path),
        }
    }

    fn trusted(&self, bytes: &[u8], password: Option<&str>) -> Result<Trusted, SecurityError> {
        let certificates = formats::trusted_certificates(bytes, password);
        let certificates = certificates.map_err(|error| self.error(error))?;
        Trusted::new(certificates).ok_or_else(|| self.error("it holds no certificate"))
    }
}

//! Reads the key store and the trust store, and explains how to convert Java's stores to PEM.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use rustls::{Error, RootCertStore};

use super::pem::{self, PemError};
use crate::security::{Secret, SecurityError, SettingLookup};

pub const KEYSTORE: &str = "ssl.keystore.location";
pub(super) const TRUSTSTORE: &str = "ssl.truststore.location";
const MAX_FILE_BYTES: u64 = 16 << 20;
/// What a mounted Kubernetes TLS secret holds.
const TLS_SECRET_FILES: [&str; 2] = ["tls.key", "tls.crt"];
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

enum PemLocation {
    File(PathBuf),
    Inline(Secret),
}

/// A setting that gives PEM text.
struct PemSource {
    key: &'static str,
    location: PemLocation,
}

pub(super) struct Stores {
    /// The sources of one private key and its certificate chain. May be empty.
    own: Vec<PemSource>,
    /// The source of the trusted CAs. At most one.
    trusted: Vec<PemSource>,
    /// The error for a setting that only Java's stores need. It is reported last, since errors
    /// about the files are more helpful.
    java_store_error: Option<SecurityError>,
}

/// The bytes of each source at one time.
#[derive(Clone, PartialEq, Eq)]
pub struct StoreContents {
    own: Vec<Vec<u8>>,
    trusted: Vec<Vec<u8>>,
}

impl Stores {
    pub fn read(get: SettingLookup<'_>) -> Result<Self, SecurityError> {
        let given = |key: &str| get(key).filter(|value| !value.is_empty());
        let sources = |keys: &[&'static str]| {
            let source = |&key: &&'static str| {
                let location = match key.ends_with(".location") {
                    true => PemLocation::File(given(key)?.into()),
                    false => PemLocation::Inline(Secret::new(given(key)?)),
                };
                Some(PemSource { key, location })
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
        let trusted = sources(&[TRUSTSTORE, "ssl.truststore.certificates", "ssl.ca.location"]);
        let whole = own.iter().take_while(|_| given(KEYSTORE).is_some());
        for list in [Vec::from_iter(whole), Vec::from_iter(&trusted)] {
            if let [first, second, ..] = list[..] {
                return Err(second.error(format_args!("give this or {}, not both", first.key)));
            }
        }
        let wrong_type = ["ssl.keystore.type", "ssl.truststore.type"]
            .into_iter()
            .find(|key| given(key).is_some_and(|kind| !kind.eq_ignore_ascii_case("PEM")))
            .map(|key| SecurityError::new(key, "only PEM is read; set this to PEM"));
        let password = [
            "ssl.keystore.password",
            "ssl.key.password",
            "ssl.truststore.password",
        ];
        let password = (password.into_iter().find(|key| given(key).is_some()))
            .map(|key| SecurityError::new(key, "unencrypted PEM has no password; remove this"));
        Ok(Self {
            own,
            trusted,
            java_store_error: wrong_type.or(password),
        })
    }

    pub fn contents(&self) -> Result<StoreContents, SecurityError> {
        let read = |sources: &[PemSource]| {
            sources
                .iter()
                .map(PemSource::bytes)
                .collect::<Result<_, _>>()
        };
        Ok(StoreContents {
            own: read(&self.own)?,
            trusted: read(&self.trusted)?,
        })
    }

    pub fn certified_key(
        &self,
        contents: &StoreContents,
        provider: &CryptoProvider,
    ) -> Result<Option<CertifiedKey>, SecurityError> {
        let Some(first) = self.own.first() else {
            return Ok(None);
        };
        let (chain, mut keys) = parse(&self.own, &contents.own)?;
        let (Some(key), [], [_, ..]) = (keys.pop(), &keys[..], &chain[..]) else {
            return Err(first.error("expected one private key and its certificates, in PEM"));
        };
        let certified = CertifiedKey::from_der(chain, key, provider);
        certified.map(Some).map_err(|error| match error {
            Error::InconsistentKeys(_) => {
                first.error("the private key does not belong to the first certificate")
            }
            Error::General(_) => first.error(
                "the private key must be RSA of 2048 to 4096 bits, ECDSA on P-256 or P-384, or Ed25519",
            ),
            error => first.error(super::explain(&error)),
        })
    }

    /// Call it after [`Self::certified_key`].
    pub fn roots(&self, contents: &StoreContents) -> Result<Option<RootCertStore>, SecurityError> {
        let (certificates, _) = parse(&self.trusted, &contents.trusted)?;
        if let Some(java_store_error) = &self.java_store_error {
            return Err(java_store_error.clone());
        }
        let roots = self.trusted.first().map(|source| {
            let mut roots = RootCertStore::empty();
            for certificate in certificates {
                let added = roots.add(certificate);
                added.map_err(|error| source.error(format_args!("{error}")))?;
            }
            match roots.is_empty() {
                true => Err(source.error("it holds no certificate in PEM")),
                false => Ok(roots),
            }
        });
        roots.transpose()
    }
}

/// The system's CA bundle.
pub(super) fn system_roots() -> Result<RootCertStore, SecurityError> {
    let missing = "this machine has no bundle of authorities, so name a PEM file here";
    let usual = || SYSTEM_BUNDLES.iter().find(|path| Path::new(path).exists());
    let bundle = std::env::var_os("SSL_CERT_FILE").or_else(|| usual().map(Into::into));
    let bundle = bundle.ok_or_else(|| SecurityError::new(TRUSTSTORE, missing))?;
    let (key, location) = (TRUSTSTORE, PemLocation::File(bundle.into()));
    let source = PemSource { key, location };
    let bytes = source.bytes()?;
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(parse(&[source], &[bytes])?.0);
    Ok(roots)
}

type Parsed = (Vec<CertificateDer<'static>>, Vec<PrivateKeyDer<'static>>);

fn parse(sources: &[PemSource], contents: &[Vec<u8>]) -> Result<Parsed, SecurityError> {
    let (mut certificates, mut keys) = (Vec::new(), Vec::new());
    for (source, bytes) in sources.iter().zip(contents) {
        source.refuse_java_store(bytes)?;
        let text = String::from_utf8_lossy(bytes);
        for (label, der) in pem::sections(&text).map_err(|error| source.unreadable(error))? {
            match label {
                "CERTIFICATE" => certificates.push(der.into()),
                "PRIVATE KEY" => keys.push(PrivateKeyDer::Pkcs8(der.into())),
                "RSA PRIVATE KEY" => keys.push(PrivateKeyDer::Pkcs1(der.into())),
                "EC PRIVATE KEY" => keys.push(PrivateKeyDer::Sec1(der.into())),
                _ => {}
            }
        }
    }
    Ok((certificates, keys))
}

impl PemSource {
    fn error(&self, problem: impl Display) -> SecurityError {
        match &self.location {
            PemLocation::File(path) => SecurityError::new(self.key, format!("{path:?}: {problem}")),
            PemLocation::Inline(_) => SecurityError::new(self.key, problem),
        }
    }

    fn bytes(&self) -> Result<Vec<u8>, SecurityError> {
        let path = match &self.location {
            PemLocation::Inline(text) => return Ok(text.expose().into()),
            PemLocation::File(path) if path.to_string_lossy().contains("-----BEGIN") => {
                return Err(SecurityError::new(
                    self.key,
                    "expected a file's name, not PEM",
                ));
            }
            PemLocation::File(path) => path,
        };
        let files = match self.key == KEYSTORE && path.is_dir() {
            true => Vec::from(TLS_SECRET_FILES.map(|name| (name, path.join(name)))),
            false => vec![("it", path.clone())],
        };
        let mut bytes = Vec::new();
        for (name, path) in files {
            let read =
                File::open(path).and_then(|it| it.take(MAX_FILE_BYTES).read_to_end(&mut bytes));
            read.map_err(|error| self.error(format_args!("cannot read {name}: {error}")))?;
            bytes.push(b'\n');
        }
        Ok(bytes)
    }

    /// The file's name as one word for a shell, with `suffix` added.
    fn quoted(&self, suffix: &str) -> String {
        let name = match &self.location {
            PemLocation::File(path) => path.to_string_lossy(),
            PemLocation::Inline(_) => "key".into(),
        };
        format!("'{}{suffix}'", name.replace('\'', r"'\''"))
    }

    fn conversion(&self, what: &str, command: String) -> SecurityError {
        self.error(format_args!(
            "{what}. Convert it, use the new file with the type PEM, and remove the passwords: \
             {command}"
        ))
    }

    fn refuse_java_store(&self, bytes: &[u8]) -> Result<(), SecurityError> {
        let is_jks = match bytes {
            [0xfe, 0xed, 0xfe, 0xed, ..] | [0xce, 0xce, 0xce, 0xce, ..] => true,
            [0x30, 0x82, _, _, 2, 1, 3, ..]
            | [0x30, 0x83, _, _, _, 2, 1, 3, ..]
            | [0x30, 0x80, 2, 1, 3, ..] => false,
            _ => return Ok(()),
        };
        let (old, between, new) = (self.quoted(""), self.quoted(".p12"), self.quoted(".pem"));
        let command = match (is_jks, self.key == TRUSTSTORE) {
            (true, true) => format!("keytool -list -rfc -keystore {old} > {new}"),
            (false, true) => format!("openssl pkcs12 -in {old} -nokeys -out {new}"),
            (true, false) => format!(
                "keytool -importkeystore -srckeystore {old} -destkeystore {between} \
                 -deststoretype PKCS12 && openssl pkcs12 -in {between} -nodes -out {new}"
            ),
            (false, false) => format!("openssl pkcs12 -in {old} -nodes -out {new}"),
        };
        let kind = if is_jks { "JKS" } else { "PKCS12" };
        Err(self.conversion(&format!("this is a {kind} store"), command))
    }

    fn unreadable(&self, error: PemError) -> SecurityError {
        let (old, new) = (self.quoted(""), self.quoted(".pem"));
        match error {
            PemError::Damaged => self.error("a PEM section is damaged or cut short"),
            PemError::Encrypted => self.conversion(
                "the private key is encrypted",
                format!(
                    "openssl pkey -in {old} -out {new} && \
                     sed -n '/BEGIN CERTIFICATE/,/END CERTIFICATE/p' {old} >> {new}"
                ),
            ),
        }
    }
}

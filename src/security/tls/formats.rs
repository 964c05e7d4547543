//! Takes the keys and certificates out of a store in PEM, JKS or PKCS12. The contents decide which it
//! is, since Java also opens a PKCS12 file under the type JKS.

use jks::decoder::Decoder;
use p12_keystore::{KeyStore, Pkcs12Archive, Pkcs12ImportPolicy};
use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA1_OUTPUT_LEN, digest};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use x509_cert::der::oid::ObjectIdentifier;
use x509_cert::der::{Encode, Tag};

use super::der::{self, explicit, sequence};
use super::pem;
use crate::security::files;

/// What Java hashes between a JKS store's password and its contents.
const JKS_SALT: &[u8] = b"Mighty Aphrodite";

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum FormatError {
    #[error("a PEM section is damaged or cut short")]
    DamagedPem,
    #[error("the store is damaged or cut short")]
    DamagedStore,
    #[error("its password is wrong or missing, or the file is damaged")]
    StorePassword,
    #[error("the private key is encrypted, and ssl.key.password is wrong or missing")]
    KeyPassword,
    #[error(
        "the private key has OpenSSL's old kind of encryption, which Kafka does not read either; \
         convert it with `openssl pkcs8 -topk8`"
    )]
    OldEncryption,
    #[error(
        "this is a JCEKS store; convert it with `keytool -importkeystore -deststoretype PKCS12`"
    )]
    Jceks,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Passwords<'a> {
    pub store: Option<&'a str>,
    pub key: Option<&'a str>,
}

/// Private keys, and certificates with the key's own first.
#[derive(Default)]
pub(super) struct KeyEntries {
    pub keys: Vec<PrivateKeyDer<'static>>,
    pub chain: Vec<CertificateDer<'static>>,
}

enum Format {
    Pem,
    Jks,
    Pkcs12,
}

fn format_of(bytes: &[u8]) -> Result<Format, FormatError> {
    match bytes {
        [0xfe, 0xed, 0xfe, 0xed, ..] => Ok(Format::Jks),
        [0xce, 0xce, 0xce, 0xce, ..] => Err(FormatError::Jceks),
        [0x30, 0x80..=0x84, ..] | [0x30, _, 2, 1, 3, ..] => Ok(Format::Pkcs12),
        _ => Ok(Format::Pem),
    }
}

/// Of a Java store with several keys, this gives the first by alias.
pub(super) fn key_entries(bytes: &[u8], passwords: Passwords) -> Result<KeyEntries, FormatError> {
    let (key, chain): (_, Vec<_>) = match format_of(bytes)? {
        Format::Pem => return pem_entries(bytes, Some(passwords.key.unwrap_or_default())),
        Format::Jks => {
            let password = passwords.store.ok_or(FormatError::StorePassword)?;
            let mut entries = jks_entries(bytes, Some(password))?.into_iter();
            let Some((key, chain)) = entries.find_map(|it| Some((it.key?, it.chain))) else {
                return Ok(KeyEntries::default());
            };
            let password = utf16(passwords.key.unwrap_or(password));
            let key = jks::keyprotector::decrypt(&key, &password, <[u8]>::to_vec);
            (key.map_err(|_| FormatError::KeyPassword)?, chain)
        }
        Format::Pkcs12 => {
            let password = passwords.store.or(passwords.key).unwrap_or_default();
            let store = KeyStore::from_pkcs12(bytes, password, Pkcs12ImportPolicy::Strict);
            let store = store.map_err(pkcs12_error)?;
            let Some((_, entry)) = store.private_key_chain() else {
                return Ok(KeyEntries::default());
            };
            let chain = entry.certs().iter().map(|it| it.as_der().to_vec());
            (entry.key().as_der().to_vec(), chain.collect())
        }
    };
    Ok(KeyEntries {
        keys: vec![PrivateKeyDer::Pkcs8(key.into())],
        chain: chain.into_iter().map(Into::into).collect(),
    })
}

/// As in Java, a key's own certificate is trusted, and the rest of its chain is not.
pub(super) fn trusted_certificates(
    bytes: &[u8],
    password: Option<&str>,
) -> Result<Vec<CertificateDer<'static>>, FormatError> {
    Ok(match format_of(bytes)? {
        Format::Pem => pem_entries(bytes, None)?.chain,
        Format::Jks => {
            let entries = jks_entries(bytes, password)?.into_iter();
            (entries
                .flat_map(|it| it.chain.into_iter().take(1))
                .map(Into::into))
            .collect()
        }
        Format::Pkcs12 => {
            let archive = Pkcs12Archive::from_pkcs12(bytes, password.unwrap_or_default());
            let Pkcs12Archive { keys, certs, .. } = archive.map_err(pkcs12_error)?;
            // OpenSSL does not mark the certificates of a trust store as Java does.
            (certs.into_iter())
                .filter(|it| keys.is_empty() || it.trusted || it.local_key_id.is_some())
                .map(|it| it.cert.as_der().to_vec().into())
                .collect()
        }
    })
}

fn pkcs12_error(error: p12_keystore::error::Error) -> FormatError {
    match error {
        p12_keystore::error::Error::DerError(_) => FormatError::DamagedStore,
        _ => FormatError::StorePassword,
    }
}

fn utf16(password: &str) -> Vec<u8> {
    password.encode_utf16().flat_map(u16::to_be_bytes).collect()
}

struct JksEntry {
    alias: String,
    /// Encrypted.
    key: Option<Vec<u8>>,
    chain: Vec<Vec<u8>>,
}

/// The library's own `read_entry` allocates by the number of certificates that the file claims.
fn jks_entry(decoder: &mut Decoder<'_, &[u8]>, version: u32) -> jks::Result<JksEntry> {
    const KEY_TAG: u32 = 1;
    let (tag, alias, _created) = (
        decoder.read_u32()?,
        decoder.read_string()?,
        decoder.read_u64()?,
    );
    // A key is framed as a certificate of the first version is.
    let (key, count) = match tag {
        KEY_TAG => (
            Some(decoder.read_certificate(1)?.content),
            decoder.read_u32()?,
        ),
        _ => (None, 1),
    };
    let chain = (0..count).map(|_| Ok(decoder.read_certificate(version)?.content));
    Ok(JksEntry {
        alias,
        key,
        chain: chain.collect::<jks::Result<_>>()?,
    })
}

/// Sorted by alias. As in Java, a store is not checked for changes unless it has a password.
fn jks_entries(bytes: &[u8], password: Option<&str>) -> Result<Vec<JksEntry>, FormatError> {
    let split = bytes.split_last_chunk::<SHA1_OUTPUT_LEN>();
    let (mut body, stored_hash) = split.ok_or(FormatError::DamagedStore)?;
    let hash = |it| {
        digest(
            &SHA1_FOR_LEGACY_USE_ONLY,
            &[&utf16(it), JKS_SALT, body].concat(),
        )
    };
    if password.is_some_and(|password| hash(password).as_ref() != stored_hash) {
        return Err(FormatError::StorePassword);
    }
    let mut decoder = Decoder::new(&mut body);
    let mut read = || -> jks::Result<Vec<_>> {
        let (_magic, version) = (decoder.read_u32()?, decoder.read_u32()?);
        (0..decoder.read_u32()?)
            .map(|_| jks_entry(&mut decoder, version))
            .collect()
    };
    let mut entries = read().map_err(|_| FormatError::DamagedStore)?;
    entries.sort_by(|a, b| a.alias.cmp(&b.alias));
    Ok(entries)
}

/// Without a password, encrypted keys are skipped.
fn pem_entries(bytes: &[u8], password: Option<&str>) -> Result<KeyEntries, FormatError> {
    let (text, mut entries) = (files::text(bytes), KeyEntries::default());
    if password.is_some() && text.contains("Proc-Type: 4,ENCRYPTED") {
        return Err(FormatError::OldEncryption);
    }
    for (label, der) in pem::sections(&text).ok_or(FormatError::DamagedPem)? {
        entries.keys.push(match (label, password) {
            ("CERTIFICATE", _) => {
                entries.chain.push(der.into());
                continue;
            }
            ("PRIVATE KEY", _) => PrivateKeyDer::Pkcs8(der.into()),
            ("RSA PRIVATE KEY", _) => PrivateKeyDer::Pkcs1(der.into()),
            ("EC PRIVATE KEY", _) => PrivateKeyDer::Sec1(der.into()),
            ("ENCRYPTED PRIVATE KEY", Some(password)) => {
                let key = decrypt_pkcs8(&der, password).ok_or(FormatError::KeyPassword)?;
                PrivateKeyDer::Pkcs8(key.into())
            }
            _ => continue,
        });
    }
    Ok(entries)
}

/// Wraps the key in a PKCS12 store. That library alone knows both OpenSSL's default encryption and
/// PBE-SHA1-3DES, which Kafka's users are told to choose.
fn decrypt_pkcs8(encrypted: &[u8], password: &str) -> Option<Vec<u8>> {
    const DATA: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.113549.1.7.1");
    const KEY_BAG: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.113549.1.12.10.1.2");
    let typed = |kind: ObjectIdentifier, content: &[u8]| {
        sequence(&[&kind.to_der()?, &der::value(explicit(0), &[content])?])
    };
    let data_of = |item: &[u8]| typed(DATA, &der::value(Tag::OctetString, &[&sequence(&[item])?])?);
    let store = || {
        let safes = data_of(&data_of(&typed(KEY_BAG, encrypted)?)?)?;
        sequence(&[&3_u8.to_der()?, &safes])
    };
    let archive = Pkcs12Archive::from_pkcs12(&store().ok()?, password).ok()?;
    Some(archive.keys.first()?.key.as_der().to_vec())
}

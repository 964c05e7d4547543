//! Certificates that Java accepts and webpki does not: those of X.509 version 1, authorities that act
//! as peers, and servers that are named only by a common name or a loose wildcard.
//!
//! Such a certificate is rewritten into one that webpki accepts and that says the same. webpki then
//! checks all else, and the issuer's signature is verified against the original.

use rustls::pki_types::{
    AlgorithmIdentifier, CertificateDer, InvalidSignature, SignatureVerificationAlgorithm,
};
use x509_cert::der::asn1::{Ia5String, OctetString};
use x509_cert::der::oid::{AssociatedOid, ObjectIdentifier};
use x509_cert::der::{Any, Decode, Encode, ErrorKind, Result, Tag, Tagged};
use x509_cert::ext::Extension;
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::ext::pkix::{BasicConstraints, SubjectAltName};
use x509_cert::name::Name;

use super::der::{self, explicit, sequence};
use super::names::attribute_text;

const COMMON_NAME: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.5.4.3");
/// How version 3 is encoded.
const VERSION_3: u8 = 2;

pub(super) struct Certificate {
    /// The part that the issuer has signed, as it was given.
    signed: Vec<u8>,
    /// The signature's algorithm, and the signature.
    signature: Vec<u8>,
    has_version: bool,
    /// The serial number, algorithm, issuer, validity, subject and public key.
    fields: [Any; 6],
    extensions: Vec<Extension>,
}

/// A certificate as webpki is to see it.
pub(super) struct Rewritten {
    pub der: CertificateDer<'static>,
    signed: Vec<u8>,
    originally_signed: Vec<u8>,
}

impl Certificate {
    pub fn parse(der: &[u8]) -> Result<Self> {
        let [signed, algorithm, signature] = &Vec::<Any>::from_der(der)?[..] else {
            return Err(ErrorKind::Failed.into());
        };
        let mut fields: Vec<Any> = signed.decode_as()?;
        let has_version = fields.first().is_some_and(|it| it.tag() == explicit(0));
        let extensions = fields.pop_if(|it| it.tag() == explicit(3));
        let extensions = extensions.map(|it| Vec::from_der(it.value())).transpose()?;
        let fields = fields.into_iter().skip(has_version.into()).take(6);
        Ok(Self {
            signed: signed.to_der()?,
            signature: [algorithm.to_der()?, signature.to_der()?].concat(),
            has_version,
            fields: (Vec::from_iter(fields).try_into()).map_err(|_| ErrorKind::Failed)?,
            extensions: extensions.unwrap_or_default(),
        })
    }

    fn extension<T: AssociatedOid + for<'a> Decode<'a>>(&self) -> Option<T> {
        let found = self.extensions.iter().find(|it| it.extn_id == T::OID)?;
        T::from_der(found.extn_value.as_bytes()).ok()
    }

    /// Whether Java lets it vouch for others, once it is in a trust store.
    pub fn is_authority(&self) -> bool {
        let [_, _, issuer, _, subject, _] = &self.fields;
        let constraints = self.extension::<BasicConstraints>();
        constraints.is_some_and(|it| it.ca) || !self.has_version && issuer == subject
    }

    /// Adds `host` to the alternative names, if Java would take the certificate to name it.
    pub fn spell_out_host(&mut self, host: &str) -> Result<()> {
        let mut names = self.extension::<SubjectAltName>().unwrap_or_default();
        let mut patterns = Vec::from_iter(names.0.iter().filter_map(|name| match name {
            GeneralName::DnsName(name) => Some(name.to_string()),
            _ => None,
        }));
        if patterns.is_empty() {
            let subject = Name::from_der(&self.fields[4].to_der()?)?;
            let common_name = subject.iter().filter(|it| it.oid == COMMON_NAME).last();
            patterns.extend(common_name.and_then(attribute_text));
        }
        if patterns.iter().any(|pattern| matches_host(pattern, host)) {
            names.0.push(GeneralName::DnsName(Ia5String::new(host)?));
            (self.extensions).retain(|it| it.extn_id != SubjectAltName::OID);
            self.extensions.push(Extension {
                extn_id: SubjectAltName::OID,
                critical: false,
                extn_value: OctetString::new(names.to_der()?)?,
            });
        }
        Ok(())
    }

    /// Adds this certificate's public key to an EC key that lacks it. keytool leaves it out, and ring
    /// needs it, and then checks that the two belong together.
    pub fn completed_key(&self, pkcs8: &[u8]) -> Result<Vec<u8>> {
        let (outer, public): (Vec<Any>, Vec<Any>) =
            (Vec::from_der(pkcs8)?, self.fields[5].decode_as()?);
        let ([version, algorithm, key, ..], [_, point]) = (&outer[..], &public[..]) else {
            return Err(ErrorKind::Failed.into());
        };
        let mut parts = Vec::<Any>::from_der(key.value())?;
        if parts.get(1).map(Any::tag) != Some(Tag::OctetString)
            || parts.iter().any(|it| it.tag() == explicit(1))
        {
            return Ok(pkcs8.to_vec());
        }
        parts.push(Any::new(explicit(1), point.to_der()?)?);
        let key = der::value(Tag::OctetString, &[&parts.to_der()?])?;
        sequence(&[&version.to_der()?, &algorithm.to_der()?, &key])
    }

    /// As version 3, and no authority.
    pub fn rewrite(mut self) -> Result<Rewritten> {
        (self.extensions).retain(|it| it.extn_id != BasicConstraints::OID);
        let mut parts = der::value(explicit(0), &[&VERSION_3.to_der()?])?;
        for field in &self.fields {
            field.encode_to_vec(&mut parts)?;
        }
        if !self.extensions.is_empty() {
            parts.extend(der::value(explicit(3), &[&self.extensions.to_der()?])?);
        }
        let signed = sequence(&[&parts])?;
        Ok(Rewritten {
            der: sequence(&[&signed, &self.signature])?.into(),
            signed,
            originally_signed: self.signed,
        })
    }
}

/// A `*` stands for any part of the first label, and needs a label after it.
fn matches_host(pattern: &str, host: &str) -> bool {
    let (pattern, host) = (pattern.to_ascii_lowercase(), host.to_ascii_lowercase());
    let by_wildcard = || {
        let ((wild, domain), (label, rest)) = (pattern.split_once('.')?, host.split_once('.')?);
        let (start, end) = wild.split_once('*')?;
        Some(domain == rest && label.strip_prefix(start)?.ends_with(end))
    };
    pattern == host || by_wildcard() == Some(true)
}

/// Verifies the signature of a rewritten certificate against the original.
pub(super) struct AgainstOriginal<'a>(
    pub &'a Rewritten,
    pub &'a dyn SignatureVerificationAlgorithm,
);

impl std::fmt::Debug for AgainstOriginal<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.1.fmt(f)
    }
}

impl SignatureVerificationAlgorithm for AgainstOriginal<'_> {
    fn verify_signature(
        &self,
        public_key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> std::result::Result<(), InvalidSignature> {
        let message = match message == self.0.signed {
            true => &self.0.originally_signed,
            false => message,
        };
        self.1.verify_signature(public_key, message, signature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        self.1.public_key_alg_id()
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.1.signature_alg_id()
    }
}

//! Fuzzes the rewriting of a peer's certificate, which happens before it is trusted.

use x509_cert::der::oid::AssociatedOid;
use x509_cert::der::{Encode, Tag};
use x509_cert::ext::pkix::{BasicConstraints, SubjectAltName};

use super::certificate::Certificate;
use super::der::{explicit, sequence, value};
use super::verifier::rewritten;

const HOST: &str = "broker.example";

pub fn run(input: &[u8]) -> bool {
    let Ok(once) = rewritten(input, Some(HOST)) else {
        return false;
    };
    assert!(!Certificate::parse(&once.der).unwrap().is_authority());
    assert_eq!(rewritten(&once.der, None).unwrap().der, once.der);
    let has = |bytes: &[u8], part: &str| memchr::memmem::find(bytes, part.as_bytes()).is_some();
    // A BMPString has a 0 in front of each of those letters.
    let letters = Vec::from_iter(
        input
            .iter()
            .filter(|it| **it != 0)
            .map(u8::to_ascii_lowercase),
    );
    assert!(!has(&once.der, HOST) || has(&letters, ".example") || has(input, HOST));
    true
}

/// One of version 1, and an authority with a wildcard. Only their outer structure is valid.
pub fn seeds() -> Vec<Vec<u8>> {
    let seeds = || -> x509_cert::der::Result<_> {
        let common_name = [
            &[6, 3, 0x55, 4, 3][..],
            &value(Tag::Utf8String, &[HOST.as_bytes()])?,
        ];
        let name = sequence(&[&value(Tag::Set, &[&sequence(&common_name)?])?])?;
        let empty = sequence(&[])?;
        let fields = [&1_u8.to_der()?[..], &empty, &name, &empty, &name, &empty].concat();
        let extension = |id: &[u8], content: &[u8]| {
            sequence(&[id, &value(Tag::OctetString, &[&sequence(&[content])?])?])
        };
        let extensions = sequence(&[
            &extension(&BasicConstraints::OID.to_der()?, &true.to_der()?)?,
            &extension(&SubjectAltName::OID.to_der()?, b"\x82\x0ab*.example")?,
        ])?;
        let version = value(explicit(0), &[&2_u8.to_der()?])?;
        let version_3 = [version, fields.clone(), value(explicit(3), &[&extensions])?].concat();
        let certificate = |signed: Vec<u8>| sequence(&[&sequence(&[&signed])?, &empty, &[3, 1, 0]]);
        Ok(vec![certificate(fields)?, certificate(version_3)?])
    };
    seeds().unwrap()
}

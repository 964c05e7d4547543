//! Assembles DER values from parts that are already encoded.

use x509_cert::der::{self, Any, Encode, Tag, TagNumber};

pub(super) fn value(tag: Tag, parts: &[&[u8]]) -> der::Result<Vec<u8>> {
    Any::new(tag, parts.concat())?.to_der()
}

pub(super) fn sequence(parts: &[&[u8]]) -> der::Result<Vec<u8>> {
    value(Tag::Sequence, parts)
}

/// The tag that ASN.1 writes as `[number] EXPLICIT`.
pub(super) const fn explicit(number: u32) -> Tag {
    Tag::ContextSpecific {
        constructed: true,
        number: TagNumber(number),
    }
}

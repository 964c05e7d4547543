//! A certificate's subject as Java writes it by RFC 2253, which is what ACLs for Kafka hold.

use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use x509_cert::attr::AttributeTypeAndValue;
use x509_cert::der::{Decode, Encode, Tag, Tagged};
use x509_cert::name::Name;

/// Any other attribute, including an e-mail address, is written as its OID and hex.
const KEYWORDS: [(&str, &str); 9] = [
    ("2.5.4.3", "CN"),
    ("2.5.4.6", "C"),
    ("2.5.4.7", "L"),
    ("2.5.4.8", "ST"),
    ("2.5.4.9", "STREET"),
    ("2.5.4.10", "O"),
    ("2.5.4.11", "OU"),
    ("0.9.2342.19200300.100.1.1", "UID"),
    ("0.9.2342.19200300.100.1.25", "DC"),
];

pub(super) fn subject(certificate: &CertificateDer<'_>) -> Option<String> {
    // This extracts the subject with the same parser that has checked the signature.
    let mut store = RootCertStore::empty();
    store.add(certificate.clone()).ok()?;
    let name = Name::from_der(store.subjects().first()?.as_ref()).ok()?;
    let mut parts = Vec::new();
    for part in name.iter_rdn() {
        let attributes: Option<Vec<_>> = part.iter().map(attribute).collect();
        parts.push(attributes?.join("+"));
    }
    parts.reverse();
    Some(parts.join(","))
}

pub(super) fn attribute_text(attribute: &AttributeTypeAndValue) -> Option<String> {
    let bytes = attribute.value.value();
    match attribute.value.tag() {
        Tag::Utf8String | Tag::PrintableString | Tag::Ia5String => {
            String::from_utf8(bytes.to_vec()).ok()
        }
        Tag::TeletexString => Some(bytes.iter().copied().map(char::from).collect()),
        Tag::BmpString => match bytes.as_chunks() {
            (units, []) => char::decode_utf16(units.iter().copied().map(u16::from_be_bytes))
                .map(Result::ok)
                .collect(),
            _ => None,
        },
        _ => None,
    }
}

fn attribute(attribute: &AttributeTypeAndValue) -> Option<String> {
    let (number, text) = (attribute.oid.to_string(), attribute_text(attribute));
    let keyword = KEYWORDS.iter().find(|(known, _)| *known == number);
    if let (Some((_, keyword)), Some(text)) = (keyword, text) {
        return Some(format!("{keyword}={}", escape(&text)));
    }
    let der = attribute.value.to_der().ok()?;
    let hex: String = der.iter().map(|byte| format!("{byte:02x}")).collect();
    let label = keyword.map_or(number.as_str(), |(_, keyword)| keyword);
    Some(format!("{label}=#{hex}"))
}

fn escape(text: &str) -> String {
    const BLANK: [char; 2] = [' ', '\r'];
    let start = text.len() - text.trim_start_matches(BLANK).len();
    let inner = start..text.trim_end_matches(BLANK).len();
    let mut escaped = String::new();
    for (index, c) in text.char_indices() {
        match c {
            '\0' => escaped.push_str("\\00"),
            _ if ",=+<>#;\"\\".contains(c) || !inner.contains(&index) => escaped.extend(['\\', c]),
            _ => escaped.push(c),
        }
    }
    escaped
}

//! Splits PEM text into its sections.
//!
//! A properties file joins the lines of a value, so unlike other readers this needs no line breaks.

use base64::prelude::{BASE64_STANDARD as BASE64, Engine};

const BEGIN: &str = "-----BEGIN ";
const END: &str = "-----END ";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PemError {
    Damaged,
    Encrypted,
}

/// Each section's label and bytes. Text between sections is ignored.
pub(super) fn sections(text: &str) -> Result<Vec<(&str, Vec<u8>)>, PemError> {
    text.split(BEGIN).skip(1).map(section).collect()
}

fn section(text: &str) -> Result<(&str, Vec<u8>), PemError> {
    let (label, rest) = text.split_once("-----").ok_or(PemError::Damaged)?;
    let end = format!("{END}{label}-----");
    let (body, _) = rest.split_once(&end).ok_or(PemError::Damaged)?;
    if label.starts_with("ENCRYPTED") || body.contains("4,ENCRYPTED") {
        return Err(PemError::Encrypted);
    }
    let bytes = BASE64.decode(body.split_whitespace().collect::<String>());
    Ok((label, bytes.map_err(|_| PemError::Damaged)?))
}

/// Whether a section begins and does not end.
pub fn is_cut_short(text: &str) -> bool {
    text.matches(BEGIN).count() > text.matches(END).count()
}

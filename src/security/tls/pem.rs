//! Splits PEM text into its sections.
//!
//! A properties file joins the lines of a value, so unlike other readers this needs no line breaks.

use base64::prelude::{BASE64_STANDARD as BASE64, Engine};

const BEGIN: &str = "-----BEGIN ";
const END: &str = "-----END ";

/// Each section's label and bytes, or `None` if one is damaged. Text between sections is ignored.
pub(super) fn sections(text: &str) -> Option<Vec<(&str, Vec<u8>)>> {
    text.split(BEGIN).skip(1).map(section).collect()
}

fn section(text: &str) -> Option<(&str, Vec<u8>)> {
    let (label, rest) = text.split_once("-----")?;
    let (body, _) = rest.split_once(&format!("{END}{label}-----"))?;
    let bytes = BASE64.decode(body.split_whitespace().collect::<String>());
    Some((label, bytes.ok()?))
}

/// Whether a section begins and does not end.
pub fn is_cut_short(text: &str) -> bool {
    text.matches(BEGIN).count() > text.matches(END).count()
}

//! Keeps resolved placeholder values out of messages and DescribeConfigs. A placeholder under the
//! wrong key puts a secret in a setting that is not otherwise treated as one.

use std::collections::BTreeMap;

use super::list::items;

/// Shorter text would match by chance, and is no secret.
const SHORTEST_HIDDEN_BYTES: usize = 4;

/// The values that config providers have resolved.
#[derive(Clone, Default)]
pub struct ResolvedPlaceholders {
    /// The settings that have placeholders, as they were written.
    pub(super) written: BTreeMap<String, String>,
    /// Each resolved text, in the forms that a message may quote, with its placeholder.
    texts: Vec<(String, String)>,
    /// The environment variables whose value is the password in `bootstrap.user`.
    pub(super) first_password_variables: Vec<String>,
}

impl ResolvedPlaceholders {
    /// Makes [`Self::redact`] replace `value` with `placeholder`.
    pub(super) fn note(&mut self, placeholder: &str, value: &str) {
        for text in items(value).chain([value.trim()]) {
            if text.len() >= SHORTEST_HIDDEN_BYTES {
                let quoted = format!("{text:?}");
                let forms = [text, &quoted[1..quoted.len() - 1]];
                (self.texts).extend(forms.map(|form| (form.to_owned(), placeholder.to_owned())));
            }
        }
    }

    /// Whether any part of this setting came from a provider.
    pub fn has(&self, key: &str) -> bool {
        self.written.contains_key(key)
    }

    /// The value with its placeholders, if it has any.
    pub(super) fn as_written(&self, key: &str) -> Option<&str> {
        self.written.get(key).map(String::as_str)
    }

    /// `message`, with placeholders in place of what they stood for.
    pub fn redact(&self, message: &str) -> String {
        let (mut redacted, mut rest) = (String::new(), message);
        while let Some(next) = rest.chars().next() {
            // Listeners' names are shown in upper case.
            let is_next = |(text, _): &&(String, String)| {
                (rest.get(..text.len())).is_some_and(|start| start.eq_ignore_ascii_case(text))
            };
            let longest = self
                .texts
                .iter()
                .filter(is_next)
                .max_by_key(|it| it.0.len());
            let (shown, length) = match longest {
                Some((text, placeholder)) => (placeholder.as_str(), text.len()),
                None => (&rest[..next.len_utf8()], next.len_utf8()),
            };
            redacted.push_str(shown);
            rest = &rest[length..];
        }
        redacted
    }
}

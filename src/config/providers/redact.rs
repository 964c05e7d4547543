//! Keeps what providers gave out of messages and of DescribeConfigs. A placeholder under the wrong
//! key puts a secret where nothing else would take it for one.

use std::collections::BTreeMap;

use super::holds_password;
use crate::config::layers::ConfigDescription;
use crate::config::setting::{ValueType, items};

/// Shorter text would match by chance, and is no secret.
const SHORTEST_HIDDEN_BYTES: usize = 4;

/// What config providers have given.
#[derive(Clone, Default)]
pub struct Resolved {
    /// The settings that have placeholders, as they were written.
    pub(super) written: BTreeMap<String, String>,
    /// Each text as a message may have it, and its placeholder.
    texts: Vec<(String, String)>,
    /// The environment variables whose value is the password in `bootstrap.user`.
    pub(in crate::config) first_password_variables: Vec<String>,
}

impl Resolved {
    pub(super) fn note(&mut self, key: &str, placeholder: &str, value: &str) {
        // No message repeats a password. To replace a word that equals one would give it away.
        if holds_password(key) {
            return;
        }
        for text in items(value).chain([value.trim()]) {
            if text.len() >= SHORTEST_HIDDEN_BYTES {
                let quoted = format!("{text:?}");
                let forms = [text, &quoted[1..quoted.len() - 1]];
                (self.texts).extend(forms.map(|form| (form.to_owned(), placeholder.to_owned())));
            }
        }
    }

    /// Whether a provider gave any part of this setting.
    pub fn has(&self, key: &str) -> bool {
        self.written.contains_key(key)
    }

    /// The value with its placeholders, if it has any.
    pub(in crate::config) fn as_written(&self, key: &str) -> Option<&str> {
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

    /// Makes free text from a provider sensitive. Every client is told the rack in any case.
    pub fn conceal(&self, mut descriptions: Vec<ConfigDescription>) -> Vec<ConfigDescription> {
        for description in &mut descriptions {
            let is_free_text = matches!(description.kind, ValueType::Text | ValueType::List);
            if is_free_text && self.has(description.name) && description.name != "broker.rack" {
                description.conceal();
            }
        }
        descriptions
    }
}

//! Resolves placeholders, `${provider:key}` and `${provider:path:key}`, in the settings of a broker
//! or a client.
//!
//! Kafka leaves a placeholder that it cannot resolve in the value, where it may become a password.
//! Here that is an error.

mod provider;
mod redact;

use std::collections::BTreeMap;

use self::provider::{ALLOW_LIST_KEYS, Provider};
pub use self::redact::Resolved;
use super::setting::items;
use super::unknown::{excerpt, normalized};
use crate::security::SecurityError;

/// Lists the providers' names. The keys that configure each start with it too.
pub const PROVIDERS_KEY: &str = "config.providers";
/// What people call Kafka's providers. Text after any other name may be part of a password.
const USUAL_NAMES: [&str; 4] = ["env", "file", "dir", "directory"];

/// The providers of one broker or client, by name.
pub struct Providers {
    by_name: BTreeMap<String, Provider>,
    /// What they have given so far.
    pub resolved: Resolved,
}

/// The parts of a placeholder, split as Kafka splits it.
struct Placeholder<'a> {
    /// From `${` to `}`.
    text: &'a str,
    provider: &'a str,
    path: &'a str,
    key: &'a str,
}

/// The text before the first placeholder, that placeholder, and the text after it.
fn split_at_placeholder(text: &str) -> Option<(&str, Placeholder<'_>, &str)> {
    let mut searched = 0;
    loop {
        let start = searched + text[searched..].find("${")?;
        searched = start + text[start..].find('}')? + 1;
        if let Some((provider, rest)) = text[start + 2..searched - 1].split_once(':') {
            let (path, key) = rest.split_once(':').unwrap_or(("", rest));
            let placeholder = Placeholder {
                text: &text[start..searched],
                provider,
                path,
                key,
            };
            return Some((&text[..start], placeholder, &text[searched..]));
        }
    }
}

/// Whether a password is more likely a placeholder, or a shell's `${NAME}`, that nothing replaced.
pub fn is_unresolved(password: &str) -> bool {
    split_at_placeholder(password).is_some() || is_variable(password)
}

fn is_variable(text: &str) -> bool {
    let name = text.strip_prefix("${").and_then(|it| it.strip_suffix('}'));
    name.is_some_and(is_name)
}

fn is_name(text: &str) -> bool {
    let fits = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    !text.is_empty() && text.bytes().all(fits)
}

/// Whether `given` is `key`, as a file or as an environment variable spells it.
fn spells(given: &str, key: &str) -> bool {
    given == key || given == normalized(key)
}

impl Providers {
    /// Whether [`Self::new`] answers for this key. It does for an allow-list with a misspelt prefix.
    pub fn is_setting(key: &str) -> bool {
        let rest = key.strip_prefix(PROVIDERS_KEY);
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
            || ALLOW_LIST_KEYS
                .iter()
                .any(|list| key.ends_with(&format!(".param.{list}")))
    }

    /// From all of the keys and values, weakest first.
    pub fn new<'a>(
        settings: impl Iterator<Item = (&'a str, &'a str)>,
    ) -> Result<Self, SecurityError> {
        let settings = Vec::from_iter(settings.filter(|(key, _)| Self::is_setting(key)));
        let find = |key: &str| settings.iter().rfind(|(given, _)| spells(given, key));
        let (mut by_name, mut read) = (BTreeMap::new(), vec![PROVIDERS_KEY.to_owned()]);
        for name in items(find(PROVIDERS_KEY).map_or("", |(_, names)| names)) {
            let class_key = format!("{PROVIDERS_KEY}.{name}.class");
            let Some((given, class)) = find(&class_key) else {
                continue;
            };
            let mut provider = Provider::new(class).map_err(|it| SecurityError::new(given, it))?;
            let list_key = format!("{PROVIDERS_KEY}.{name}.param.{}", provider.allow_list_key());
            if let Some((given, list)) = find(&list_key) {
                (provider.restrict(list.trim())).map_err(|it| SecurityError::new(given, it))?;
            }
            by_name.insert(name.to_owned(), provider);
            read.extend([class_key, list_key]);
        }
        // A provider that has a class and is not listed is off. Any other key may be an allow-list.
        let is_read = |given: &str| read.iter().any(|key| spells(given, key));
        let classes = settings.iter().filter(|(key, _)| !is_read(key));
        let off = Vec::from_iter(classes.filter_map(|(key, _)| key.strip_suffix("class")));
        let is_off = |key: &str| off.iter().any(|prefix| key.starts_with(prefix));
        if let Some((key, _)) = (settings.iter()).find(|(key, _)| !is_read(key) && !is_off(key)) {
            let problem = "no provider has this setting; one for variables takes \
                           config.providers.NAME.param.allowlist.pattern, and one for files \
                           config.providers.NAME.param.allowed.paths";
            return Err(SecurityError::new(key, problem));
        }
        Ok(Self {
            by_name,
            resolved: Resolved::default(),
        })
    }

    /// The value of the setting `key` without placeholders. As in Kafka, what a provider gives is
    /// not searched for more. An error shows no provider's value.
    pub fn resolve(&mut self, key: &str, value: &str) -> Result<String, String> {
        if Self::is_setting(key) {
            return Ok(value.to_owned());
        }
        self.refuse_slips(key, value)?;
        let (mut resolved, mut rest) = (String::new(), value);
        while let Some((before, placeholder, after)) = split_at_placeholder(rest) {
            let given = self.look_up(&placeholder)?;
            self.resolved.note(key, placeholder.text, &given);
            resolved.extend([before, &given]);
            rest = after;
        }
        if rest.len() < value.len() {
            (self.resolved.written).insert(key.to_owned(), value.to_owned());
        }
        Ok(resolved + rest)
    }

    fn look_up(&mut self, placeholder: &Placeholder<'_>) -> Result<String, String> {
        let (name, text) = (placeholder.provider, excerpt(placeholder.text));
        let given = match self.by_name.get_mut(name) {
            Some(provider) => provider.get(placeholder.path, placeholder.key),
            None if USUAL_NAMES.contains(&name) => Err(format!(
                "there is no such provider; list {name} in {PROVIDERS_KEY}, and set \
                 {PROVIDERS_KEY}.{name}.class"
            )),
            None => {
                let name = Some(excerpt(name)).filter(|name| is_name(name));
                return Err(format!(
                    "cannot resolve ${{{}:...}}: there is no such provider in {PROVIDERS_KEY}",
                    name.unwrap_or("...")
                ));
            }
        };
        given.map_err(|cause| format!("cannot resolve {}: {cause}", text.escape_debug()))
    }

    /// Refuses what was meant as a placeholder but is plain text to Kafka.
    fn refuse_slips(&self, key: &str, value: &str) -> Result<(), String> {
        let unclosed = value.rsplit('}').next().unwrap_or_default();
        let mut names = self.by_name.keys().map(String::as_str).chain(USUAL_NAMES);
        if let Some(name) = names.find(|name| unclosed.contains(&format!("${{{name}:"))) {
            return Err(format!("a placeholder of {name} has no closing }}"));
        }
        let has_password = ["password", "jaas.config", "bootstrap.user"];
        let mut words = value.split(['"', '\'', '=', ';', ':', ' ']);
        if has_password.iter().any(|end| key.ends_with(end)) && words.any(is_variable) {
            return Err("${NAME} names no provider; a variable is written ${env:NAME}".to_owned());
        }
        Ok(())
    }
}

//! Resolves placeholders, `${provider:key}` and `${provider:path:key}`, in the settings of a broker
//! or a client.
//!
//! Kafka leaves a placeholder that it cannot resolve in the value, where it may become a password.
//! Here that is an error.

mod placeholder;
mod provider;

use std::collections::BTreeMap;

use self::placeholder::{Placeholder, is_name, split_at_placeholder};
pub(super) use self::placeholder::{SPELLINGS, with_variable_syntax};
pub use self::placeholder::{is_unresolved, is_wholly_unresolved};
use self::provider::{ALLOW_LIST_KEYS, Provider};
use super::list::items;
use super::protective::protects;
use super::resolved::ResolvedPlaceholders;
use super::rows;
use super::security_keys;
use super::table::PROVIDERS_KEY;
use super::unknown::{excerpt, known_name, normalized};
use crate::security::SecurityError;

/// The customary names of Kafka's providers. Errors quote only these, since text after any other
/// name may be part of a password.
const USUAL_NAMES: [&str; 4] = ["env", "file", "dir", "directory"];

/// The providers of one broker or client, by name.
pub struct Providers {
    by_name: BTreeMap<String, Provider>,
    /// What the providers have resolved so far.
    pub resolved: ResolvedPlaceholders,
}

/// Whether the value of this key, a broker's or a client's, is or contains a password.
fn holds_password(key: &str) -> bool {
    rows::is_secret(&security_keys::canonical(key))
        || key.ends_with("password")
        || key.ends_with("client.secret")
        || key.ends_with(security_keys::JAAS)
}

/// Whether an empty value of this key would disable a protection, or fall back to a default.
fn must_not_be_empty(key: &str) -> bool {
    let key = security_keys::canonical(key);
    let name = known_name(&key).unwrap_or(&key);
    protects(name) && !["super.users", "bootstrap.user"].contains(&name)
}

/// Whether `given` is `key`, as a file or as an environment variable spells it.
fn spells(given: &str, key: &str) -> bool {
    given == key || given == normalized(key)
}

impl Providers {
    /// Whether [`Self::new`] is responsible for this key. That includes an allow-list with a
    /// misspelt prefix.
    pub fn is_setting(key: &str) -> bool {
        let rest = key.strip_prefix(PROVIDERS_KEY);
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
            || ALLOW_LIST_KEYS
                .iter()
                .any(|list| key.ends_with(&format!(".param.{list}")))
    }

    /// Builds the providers from all keys and values, lowest precedence first.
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
        // A provider that has a class but is not listed is disabled. Any other unread key may be a
        // misspelt allow-list, and so is an error.
        let is_read = |given: &str| read.iter().any(|key| spells(given, key));
        let classes = settings.iter().filter(|(key, _)| !is_read(key));
        let off = classes.filter_map(|(key, _)| key.strip_suffix(".class"));
        let off = Vec::from_iter(off.filter(|prefix| *prefix != PROVIDERS_KEY));
        let is_off = |key: &str| {
            let mut rests = off.iter().filter_map(|prefix| key.strip_prefix(prefix));
            rests.any(|rest| rest == ".class" || rest.starts_with(".param."))
        };
        if let Some((key, _)) = (settings.iter()).find(|(key, _)| !is_read(key) && !is_off(key)) {
            let problem = "no provider has this setting; one for variables takes \
                           config.providers.NAME.param.allowlist.pattern, and one for files \
                           config.providers.NAME.param.allowed.paths";
            return Err(SecurityError::new(key, problem));
        }
        Ok(Self {
            by_name,
            resolved: ResolvedPlaceholders::default(),
        })
    }

    /// The value of the setting `key` with its placeholders resolved. As in Kafka, a provider's
    /// value is not searched for more placeholders. Errors never show a provider's value.
    pub fn resolve(&mut self, key: &str, value: &str) -> Result<String, String> {
        if Self::is_setting(key) {
            return Ok(value.to_owned());
        }
        self.refuse_unclosed(value)?;
        let (mut resolved, mut rest) = (String::new(), value);
        while let Some((before, placeholder, after)) = split_at_placeholder(rest) {
            refuse_variables(key, before)?;
            let given = self.look_up(&placeholder)?;
            // A whole JAAS line or PEM text may have spaces around it.
            if key.ends_with("password") || holds_password(key) && value.trim() != placeholder.text
            {
                refuse_padding(&placeholder, &given)?;
            }
            // No message quotes a password. Redacting a word that happens to equal one would reveal it.
            if !holds_password(key) {
                self.resolved.note(placeholder.text, &given);
            }
            resolved.extend([before, &given]);
            rest = after;
        }
        refuse_variables(key, rest)?;
        resolved.push_str(rest);
        if rest.len() < value.len() {
            if resolved.trim().is_empty() && must_not_be_empty(key) {
                return Err(format!(
                    "{} is empty; give it a value, or remove this setting to run without it",
                    excerpt(value.trim()).escape_debug()
                ));
            }
            (self.resolved.written).insert(key.to_owned(), value.to_owned());
        }
        Ok(resolved)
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
    fn refuse_unclosed(&self, value: &str) -> Result<(), String> {
        let unclosed = value.rsplit('}').next().unwrap_or_default();
        let mut names = self.by_name.keys().map(String::as_str).chain(USUAL_NAMES);
        if let Some(name) = names.find(|name| unclosed.contains(&format!("${{{name}:"))) {
            return Err(format!("a placeholder of {name} has no closing }}"));
        }
        Ok(())
    }
}

/// Refuses a shell-style variable in a password. `literal` is a part of the value of `key` that
/// came from no provider.
fn refuse_variables(key: &str, literal: &str) -> Result<(), &'static str> {
    match is_unresolved(literal) && holds_password(key) {
        true => Err(
            "${NAME} or $(NAME) names no provider; a variable is written ${env:NAME}, and a \
             password that really looks like this must come from a provider",
        ),
        false => Ok(()),
    }
}

/// Refuses white space around a password. Some clients keep it and some trim it, so logins would
/// fail without explanation.
fn refuse_padding(placeholder: &Placeholder<'_>, given: &str) -> Result<(), String> {
    let line = given.trim_end_matches(['\r', '\n']);
    match line == line.trim() {
        true => Ok(()),
        false => Err(format!(
            "the value of {} starts or ends with white space, which would be part of the \
             password; remove it",
            excerpt(placeholder.text).escape_debug()
        )),
    }
}

//! `ssl.principal.mapping.rules`: from a certificate's subject to a principal.

use regex::bytes::{Regex, RegexBuilder};
use rustls::pki_types::CertificateDer;

use super::names;
use crate::security::Principal;

const FORM: &str = "expected a list of RULE:PATTERN/REPLACEMENT/, each with an optional L or U \
                    after it, and DEFAULT";

enum MappingRule {
    /// The subject as it is.
    Default,
    Rewrite {
        pattern: Regex,
        replacement: String,
        case: Option<fn(&str) -> String>,
    },
}

/// The first rule that matches decides.
pub struct MappingRules(Vec<MappingRule>);

impl Default for MappingRules {
    fn default() -> Self {
        Self(vec![MappingRule::Default])
    }
}

impl MappingRules {
    pub fn parse(mut list: &str) -> Result<Self, String> {
        let mut rules = Vec::new();
        loop {
            list = list.trim_start();
            rules.push(match list.strip_prefix("DEFAULT") {
                Some(rest) => {
                    list = rest;
                    MappingRule::Default
                }
                None => rewrite(&mut list)?,
            });
            match list.trim() {
                "" | "," => return Ok(Self(rules)),
                rest => list = rest.strip_prefix(',').ok_or(FORM)?,
            }
        }
    }

    /// The error says why the certificate maps to no principal.
    pub fn principal(&self, certificate: &CertificateDer<'_>) -> Result<Principal, String> {
        let subject = names::subject(certificate).ok_or("its subject cannot be read")?;
        // Certificates without a subject would all be the same user.
        match self.apply(&subject).filter(|name| !name.is_empty()) {
            Some(name) => Ok(Principal::user(name)),
            None => Err(format!(
                "ssl.principal.mapping.rules give no name for the certificate's subject {subject:?}"
            )),
        }
    }

    pub(super) fn apply(&self, subject: &str) -> Option<String> {
        self.0.iter().find_map(|rule| {
            let MappingRule::Rewrite {
                pattern,
                replacement,
                case,
            } = rule
            else {
                return Some(subject.to_owned());
            };
            let mut name = Vec::new();
            (pattern.captures(subject.as_bytes())?).expand(replacement.as_bytes(), &mut name);
            let name = String::from_utf8(name).ok()?;
            Some(case.map(|case| case(&name)).unwrap_or(name))
        })
    }
}

/// Takes one `RULE:` off the front.
fn rewrite(list: &mut &str) -> Result<MappingRule, String> {
    let rest = list.strip_prefix("RULE:").ok_or(FORM)?;
    let (pattern, rest) = until_slash(rest).ok_or(FORM)?;
    let (replacement, rest) = until_slash(rest).ok_or(FORM)?;
    let case: Option<fn(&str) -> String> = match rest.chars().next() {
        Some('L') => Some(str::to_lowercase),
        Some('U') => Some(str::to_uppercase),
        _ => None,
    };
    *list = &rest[usize::from(case.is_some())..];
    // As in Java, classes such as `\w` are ASCII, and the whole subject must match.
    let mut builder = RegexBuilder::new(&format!("^(?:{pattern})$"));
    let pattern = (builder.unicode(false).build())
        .map_err(|_| format!("{pattern:?} is not a pattern, or it looks around or refers back"))?;
    let replacement = translate(replacement, pattern.captures_len());
    Ok(MappingRule::Rewrite {
        pattern,
        replacement,
        case,
    })
}

fn until_slash(text: &str) -> Option<(&str, &str)> {
    let mut chars = text.char_indices();
    loop {
        match chars.next()? {
            (index, '/') => return Some((&text[..index], &text[index + 1..])),
            (_, '\\') => drop(chars.next()),
            _ => {}
        }
    }
}

/// From Java's notation for a replacement to the regex crate's. A group that the pattern does not
/// have stays as it is written, as in Kafka.
fn translate(mut java: &str, groups: usize) -> String {
    let mut ours = String::new();
    while let Some(index) = java.find(['\\', '$']) {
        let (before, sign, rest) = (&java[..index], &java[index..=index], &java[index + 1..]);
        ours.push_str(before);
        let is_group = |end: &usize| rest[..*end].parse().is_ok_and(|it: usize| it < groups);
        let digits = rest.bytes().take_while(u8::is_ascii_digit).count();
        let (piece, taken) = match (sign, (1..=digits).rfind(is_group), rest.chars().next()) {
            ("$", Some(end), _) => (format!("${{{}}}", &rest[..end]), end),
            ("$", _, Some('{')) => ("$".to_owned(), 0),
            ("\\", _, Some(c)) => (c.to_string().replace('$', "$$"), c.len_utf8()),
            _ => (sign.replace('$', "$$"), 0),
        };
        ours.push_str(&piece);
        java = &rest[taken..];
    }
    ours + java
}

//! Parses `sasl.jaas.config`. Any part of it may be a password, so no error message quotes it.

use std::collections::BTreeMap;

use crate::security::Secret;

const MODULES: [&str; 2] = ["PlainLoginModule", "ScramLoginModule"];
const FLAGS: [&str; 4] = ["required", "requisite", "sufficient", "optional"];
const FORM: &str = "expected org.apache.kafka.common.security.scram.ScramLoginModule required \
                    username=\"NAME\" password=\"PASSWORD\";";

#[derive(Debug, Default)]
pub struct Jaas {
    /// The `username` and `password` options.
    pub login: Option<(String, Secret)>,
    /// The `user_NAME="PASSWORD"` options.
    pub users: BTreeMap<String, Secret>,
}

impl Jaas {
    pub fn parse(mut line: &str) -> Result<Self, &'static str> {
        let rest = &mut line;
        let (module, flag) = (word(rest).ok_or(FORM)?, word(rest).ok_or(FORM)?);
        if !FLAGS.iter().any(|known| known.eq_ignore_ascii_case(&flag)) {
            return Err(FORM);
        }
        if !MODULES.contains(&module.rsplit('.').next().unwrap_or_default()) {
            return Err("the only login modules are Kafka's PlainLoginModule and ScramLoginModule");
        }
        let (mut jaas, mut user, mut password) = (Self::default(), None, None);
        while rest.trim() != ";" {
            let option = word(rest).ok_or(FORM)?;
            *rest = rest.trim_start().strip_prefix('=').ok_or(FORM)?;
            let before = *rest;
            let value = word(rest).ok_or(FORM)?;
            if value.is_empty() || value.contains('\0') {
                return Err("a user name or password is empty, or holds a NUL");
            }
            if before[..before.len() - rest.len()]
                .trim_start()
                .contains(['\n', '\r'])
            {
                return Err("a quoted value holds a line break, as when its file ends in one");
            }
            match (option.as_str(), option.strip_prefix("user_")) {
                ("username", _) => user = Some(value),
                ("password", _) => password = Some(Secret::new(value)),
                (_, Some(name)) => drop(jaas.users.insert(name.to_owned(), Secret::new(value))),
                _ => return Err("the only options are username, password and user_NAME"),
            }
        }
        if user.is_some() != password.is_some() {
            return Err("it needs both a username and a password");
        }
        jaas.login = user.zip(password);
        Ok(jaas)
    }
}

/// Takes a bare word, or a quoted one with Java's escapes, off the front.
fn word(rest: &mut &str) -> Option<String> {
    let text = rest.trim_start();
    let mut chars = text.chars();
    let Some(quote @ ('"' | '\'')) = chars.next() else {
        let end = text.find(|c: char| c.is_whitespace() || "=;\"'".contains(c));
        let (word, after) = text.split_at(end.unwrap_or(text.len()));
        *rest = after;
        return (!word.is_empty()).then(|| word.to_owned());
    };
    let mut word = String::new();
    loop {
        word.push(match chars.next()? {
            c if c == quote => break,
            '\\' => match chars.next()? {
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                c => c,
            },
            c => c,
        });
    }
    *rest = chars.as_str();
    Some(word)
}

//! Parses `sasl.jaas.config` and JAAS files. Any part of them may be a password, so no error message
//! quotes one.

use std::collections::BTreeMap;
use std::path::Path;

use super::Mechanism;
use crate::security::{Secret, files};

/// The setting, and Java's system property, that names a JAAS file.
pub const JAAS_FILE: &str = "java.security.auth.login.config";
const FLAGS: [&str; 4] = ["required", "requisite", "sufficient", "optional"];
const FORM: &str = "expected org.apache.kafka.common.security.scram.ScramLoginModule required \
                    username=\"NAME\" password=\"PASSWORD\";";
const PLAIN_MODULE: &str = "PlainLoginModule";
const SCRAM_MODULE: &str = "ScramLoginModule";
const OAUTH_MODULE: &str = "OAuthBearerLoginModule";

/// The options of one login module.
#[derive(Debug, Default)]
pub struct Jaas {
    /// The `username` and `password` options.
    pub login: Option<(String, Secret)>,
    /// The `user_NAME="PASSWORD"` options.
    pub users: BTreeMap<String, Secret>,
    /// All options of the OAuth module.
    pub oauth: BTreeMap<String, Secret>,
}

/// A login module as it is written.
struct Module {
    /// Without its package.
    class: String,
    options: Vec<(String, String)>,
}

/// The modules of each section of a JAAS file.
pub struct JaasFile(BTreeMap<String, Vec<Module>>);

impl Jaas {
    pub fn parse(mut line: &str) -> Result<Self, &'static str> {
        let module = Module::parse(&mut line)?;
        match skip_blanks(line) {
            "" => module.interpret(),
            _ => Err(FORM),
        }
    }
}

impl JaasFile {
    /// The file that options for a JVM, as in `KAFKA_OPTS`, name.
    pub fn named_in(jvm_options: &str) -> Option<&str> {
        let option = format!("-D{JAAS_FILE}=");
        let mut options = jvm_options.split_whitespace();
        let path = options.rfind(|it| it.contains(&option))?.split_once('=')?.1;
        Some(path.trim_matches(['"', '\'']).trim_start_matches('='))
    }

    pub fn read(path: &str) -> Result<Self, String> {
        let bytes = files::read(Path::new(path.strip_prefix("file:").unwrap_or(path)));
        let bytes = bytes.map_err(|error| format!("cannot read {path:?}: {error}"))?;
        Self::parse(&files::text(&bytes)).map_err(|problem| format!("{path:?} {problem}"))
    }

    pub fn parse(text: &str) -> Result<Self, String> {
        let (mut sections, mut rest) = (BTreeMap::new(), text);
        let mut read = |rest: &mut &str| {
            while !skip_blanks(rest).is_empty() {
                let name = word(rest).filter(|_| take(rest, '{'));
                let name = name.ok_or("expected a section, such as KafkaServer { ... };")?;
                let mut modules = Vec::new();
                while !take(rest, '}') {
                    modules.push(Module::parse(rest)?);
                }
                take(rest, ';');
                if sections.insert(name, modules).is_some() {
                    return Err("two sections have this name");
                }
            }
            Ok(())
        };
        read(&mut rest).map_err(|problem| {
            let line = 1 + text[..text.len() - rest.len()].matches('\n').count();
            format!("line {line}: {problem}")
        })?;
        Ok(Self(sections))
    }

    /// The module for `mechanism` in the first of `sections` that exists.
    pub fn module(&self, sections: &[&str], mechanism: Mechanism) -> Result<Jaas, &'static str> {
        let classes: &[&str] = match mechanism {
            // Java logs in by either mechanism with either module's password.
            Mechanism::Plain => &[PLAIN_MODULE, SCRAM_MODULE],
            Mechanism::Scram(_) => &[SCRAM_MODULE, PLAIN_MODULE],
            Mechanism::OAuthBearer => &[OAUTH_MODULE],
        };
        let modules = sections.iter().find_map(|name| self.0.get(*name));
        let modules = modules.map_or(&[][..], Vec::as_slice);
        let find = |class: &&str| modules.iter().find(|it| it.class == *class);
        let Some(module) = classes.iter().find_map(find) else {
            return Ok(Jaas::default());
        };
        // Java would put a system property there. The text itself must not become a password.
        let is_reference = |it: &str| {
            it.split_once("${")
                .is_some_and(|(_, rest)| rest.contains('}'))
        };
        if module.options.iter().any(|(_, value)| is_reference(value)) {
            return Err(
                "${...} is not replaced in a JAAS file; use a placeholder in sasl.jaas.config",
            );
        }
        let mut jaas = module.interpret()?;
        // As in Kafka, a file's list of users is for PLAIN alone.
        if (mechanism, &*module.class) != (Mechanism::Plain, PLAIN_MODULE) {
            jaas.users.clear();
        }
        Ok(jaas)
    }
}

impl Module {
    fn parse(rest: &mut &str) -> Result<Self, &'static str> {
        let (class, flag) = (word(rest).ok_or(FORM)?, word(rest).ok_or(FORM)?);
        if !FLAGS.iter().any(|known| known.eq_ignore_ascii_case(&flag)) {
            return Err(FORM);
        }
        let mut options = Vec::new();
        while !take(rest, ';') {
            let option = word(rest).filter(|_| take(rest, '=')).ok_or(FORM)?;
            let before = skip_blanks(rest);
            if before.starts_with(['“', '‘', '”', '’']) {
                return Err("a value has typographic quotes; use \" in their place");
            }
            let value = word(rest).ok_or(FORM)?;
            if before[..before.len() - rest.len()].contains(['\n', '\r']) {
                return Err("a quoted value holds a line break, as when its file ends in one");
            }
            options.push((option, value));
        }
        let class = class.rsplit('.').next().unwrap_or_default().to_owned();
        Ok(Self { class, options })
    }

    fn interpret(&self) -> Result<Jaas, &'static str> {
        let (mut jaas, mut user, mut password) = (Jaas::default(), None, None);
        let options = self.options.iter().cloned();
        if self.class == OAUTH_MODULE {
            jaas.oauth = options.map(|(name, it)| (name, Secret::new(it))).collect();
            return Ok(jaas);
        }
        if ![PLAIN_MODULE, SCRAM_MODULE].contains(&&*self.class) {
            return Err("the only login modules are Kafka's for PLAIN, SCRAM and OAUTHBEARER");
        }
        for (option, value) in options {
            if value.is_empty() || value.contains('\0') {
                return Err("a user name or password is empty, or holds a NUL");
            }
            match (option.as_str(), option.strip_prefix("user_")) {
                ("username", _) => user = Some(value),
                ("password", _) => password = Some(Secret::new(value)),
                (_, Some(name)) => drop(jaas.users.insert(name.to_owned(), Secret::new(value))),
                ("serviceName" | "debug", _) => {}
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

/// Skips white space and Java's two kinds of comment.
fn skip_blanks(mut text: &str) -> &str {
    loop {
        text = text.trim_start();
        let after = match text.split_at_checked(2) {
            Some(("//", comment)) => comment.split_once(['\n', '\r']),
            Some(("/*", comment)) => comment.split_once("*/"),
            _ => return text,
        };
        text = after.map_or("", |(_, after)| after);
    }
}

/// Takes `mark` off the front, if it is there.
fn take(rest: &mut &str, mark: char) -> bool {
    let after = skip_blanks(rest).strip_prefix(mark);
    after.map(|after| *rest = after).is_some()
}

/// Takes a bare word, or a quoted one with Java's escapes, off the front.
fn word(rest: &mut &str) -> Option<String> {
    let text = skip_blanks(rest);
    let mut chars = text.chars();
    let Some(quote @ ('"' | '\'')) = chars.next() else {
        let end = text.find(|c: char| c.is_whitespace() || "=;\"'{".contains(c));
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

//! `hayase user`: the users that log in with SASL, and their passwords.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::path::PathBuf;

use encoding_rs::{Encoding, UTF_8};
use serde_json::json;

use super::Failure;
use super::options::AdminArgs;
use super::output::{Output, Stop, delete_each, json, table};
use crate::client::Admin;
use crate::config::is_unresolved;
use crate::escape::escaped;
use crate::security::Secret;
use crate::security::scram::{MAX_ITERATIONS, MIN_ITERATIONS, Mechanism};

const LONGEST_PASSWORD_BYTES: u64 = 4096;

pub(super) const EXAMPLES: &str = "\
Examples:
  hayase user create alice --command-config admin.properties     asks for the password
  hayase user set-password alice < password.txt
  hayase user list
  hayase user delete alice";

#[derive(clap::Subcommand)]
pub(super) enum Action {
    /// Create a user. The password is asked for, or read from standard input
    #[command(
        after_help = "Example:\n  hayase user create alice --password-file /run/secrets/alice"
    )]
    Create(NewPassword),
    /// Change a user's password. Its open connections go on
    #[command(after_help = "Example:\n  hayase user set-password alice")]
    SetPassword(NewPassword),
    /// List the users
    #[command(after_help = "Example:\n  hayase user list --json | jq -r '.[].name'")]
    List,
    /// Delete users. Their connections are closed, and their ACLs stay
    #[command(after_help = "Example:\n  hayase user delete alice bob")]
    Delete {
        /// The users' names
        #[arg(required = true)]
        users: Vec<String>,
    },
}

#[derive(clap::Args)]
pub(super) struct NewPassword {
    /// The user's name, without "User:"
    user: String,
    /// Read the password from this file
    #[arg(long, value_name = "FILE")]
    password_file: Option<PathBuf>,
    /// SCRAM-SHA-256 or SCRAM-SHA-512: a new user's only mechanism, or one to add [default: both, or those that the user has]
    #[arg(long, value_parser = parse_mechanism)]
    mechanism: Option<Mechanism>,
    /// How often the password is hashed [default: 4096, or as before]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(i64::from(MIN_ITERATIONS)..=i64::from(MAX_ITERATIONS)))]
    iterations: Option<u32>,
}

fn parse_mechanism(name: &str) -> Result<Mechanism, &'static str> {
    Mechanism::from_name(&name.to_ascii_uppercase())
        .ok_or("expected SCRAM-SHA-256 or SCRAM-SHA-512")
}

pub(super) fn run(args: AdminArgs<Action>) -> Result<(), Failure> {
    args.run(|action, admin, out, as_json| match action {
        Action::Create(new) => {
            if !admin.users(Some(&new.user))?.is_empty() {
                return Err(Stop::Failed(format!(
                    "user {} exists already; `hayase user set-password` changes its password",
                    new.user
                )));
            }
            let is_wanted = |each: &Mechanism| new.mechanism.is_none_or(|only| only == *each);
            let wanted = Mechanism::ALL.into_iter().filter(is_wanted);
            let credentials = Vec::from_iter(wanted.map(|mechanism| (mechanism, 0)));
            new.store(admin, &credentials, "Created", out, as_json)
        }
        Action::SetPassword(new) => {
            let credentials = admin.user(&new.user)?.credentials;
            new.store(admin, &credentials, "Set the password of", out, as_json)
        }
        Action::List => list(admin, out, as_json),
        Action::Delete { users } => {
            delete_each("user", &users, out, as_json, |user| admin.delete_user(user))
        }
    })
}

impl NewPassword {
    /// Sets every mechanism of `existing`, so that no old password goes on working, and that of
    /// `--mechanism`. The iterations of `existing` apply without `--iterations`.
    fn store(
        &self,
        admin: &mut Admin,
        existing: &[(Mechanism, i32)],
        verb: &str,
        out: &mut Output,
        as_json: bool,
    ) -> Result<(), Stop> {
        let password = (self.password())
            .map_err(|error| Stop::Failed(format!("cannot read the password: {error}")))?;
        let mut stored = Vec::new();
        for mechanism in Mechanism::ALL {
            let before = existing.iter().find(|(each, _)| *each == mechanism);
            if before.is_none() && self.mechanism != Some(mechanism) {
                continue;
            }
            let before = before.map_or(0, |(_, iterations)| *iterations as u32);
            let iterations =
                (self.iterations).unwrap_or(before.clamp(MIN_ITERATIONS, MAX_ITERATIONS));
            (admin.set_password(&self.user, &password, mechanism, iterations)).map_err(
                |error| match stored.first() {
                    Some(done) => {
                        Stop::Failed(format!("only {done} has the new password: {error}"))
                    }
                    None => error.into(),
                },
            )?;
            stored.push(mechanism.name());
        }
        if as_json {
            return Ok(json(
                out,
                &json!({ "name": self.user, "mechanisms": stored }),
            )?);
        }
        let (user, stored) = (escaped(&self.user), stored.join(" and "));
        Ok(writeln!(out, "{verb} user {user}, for {stored}.")?)
    }

    /// The password is never an argument, because every user of the machine can see those.
    fn password(&self) -> io::Result<Secret> {
        match &self.password_file {
            Some(path) => File::open(path)
                .and_then(read_password)
                .map_err(|error| io::Error::other(format!("{}: {error}", path.display()))),
            None if io::stdin().is_terminal() => ask_for_password(),
            None => read_password(io::stdin()),
        }
    }
}

fn ask_for_password() -> io::Result<Secret> {
    let terminal = console::Term::stderr();
    let ask = |prompt| {
        terminal
            .write_str(prompt)
            .and_then(|()| terminal.read_secure_line())
    };
    let password = ask("Password: ")?;
    if password != ask("Again: ")? {
        return Err(io::Error::other("the two differ"));
    }
    read_password(password.as_bytes())
}

/// One line. Its end and a byte-order mark are the editor's, and not part of the password.
fn read_password(source: impl Read) -> io::Result<Secret> {
    let mut bytes = Vec::new();
    (source.take(LONGEST_PASSWORD_BYTES + 1)).read_to_end(&mut bytes)?;
    let encoding = Encoding::for_bom(&bytes).map_or(UTF_8, |(encoding, _)| encoding);
    let (text, is_malformed) = encoding.decode_with_bom_removal(&bytes);
    let password = text.trim_end_matches(['\r', '\n']);
    Err(io::Error::other(match password {
        _ if bytes.len() as u64 > LONGEST_PASSWORD_BYTES => "it is longer than 4,096 bytes",
        _ if is_malformed => "it is not UTF-8",
        "" => "it is empty",
        _ if password.contains(['\r', '\n', '\0']) => "it is not one line of text",
        _ if is_unresolved(password) => "it holds a placeholder, and those are not resolved here",
        _ => return Ok(Secret::new(password)),
    }))
}

fn list(admin: &mut Admin, out: &mut Output, as_json: bool) -> Result<(), Stop> {
    let users = admin.users(None)?;
    if as_json {
        let entries = users.iter().map(|user| {
            let credentials = user.credentials.iter().map(|(mechanism, iterations)| {
                json!({ "mechanism": mechanism.name(), "iterations": iterations })
            });
            json!({ "name": user.name, "credentials": credentials.collect::<Vec<_>>() })
        });
        return Ok(json(out, &entries.collect::<Vec<_>>())?);
    }
    let rows = users.iter().flat_map(|user| {
        user.credentials.iter().map(|(mechanism, iterations)| {
            [
                user.name.clone(),
                mechanism.to_string(),
                iterations.to_string(),
            ]
        })
    });
    Ok(table(out, ["USER", "MECHANISM", "ITERATIONS"], rows)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_is_one_line_however_it_was_saved() {
        let read = |bytes: &[u8]| read_password(bytes).map(|it| it.expose().to_owned()).ok();
        let utf_16 = b"\xff\xfe \0p\0 \0\r\0\n\0";
        for saved in [
            &b" p "[..],
            b" p \n",
            b" p \r\n\r\n",
            b"\xef\xbb\xbf p \n",
            utf_16,
        ] {
            assert_eq!(read(saved).as_deref(), Some(" p "), "{saved:?}");
        }
        for bad in [&b""[..], b"\n", b"a\nb", b"a\0", b"caf\xe9", &[b'a'; 4097]] {
            assert_eq!(read(bad), None, "{bad:?}");
        }
    }
}

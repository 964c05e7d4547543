//! `hayase profile`: keeping the address and the login of a cluster under a name.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};

use serde_json::json;

use super::Failure;
use super::options::{is_secret, parse_setting_pair, read_profile, setting_changes};
use super::output::{Output, Stop, json, or_dash, table, with_output};
use super::profiles::{Profiles, cannot, problem, read_text};
use crate::client::{Error, is_a_name};
use crate::config::read_properties;
use crate::escape::escaped;

const EXAMPLES: &str = "\
Examples:
  hayase profile create prod -b h1,h2,h3 --command-config client.properties
  hayase topic list --profile prod
  hayase profile use prod            from now on, also without --profile
  hayase profile set prod request.timeout.ms=10s";

const SERVERS: &str = "bootstrap.servers";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    #[command(subcommand)]
    action: Action,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Store a cluster's address and client properties
    Create {
        /// The profile's name
        name: String,
        /// The brokers, separated by commas
        #[arg(
            short,
            long,
            value_name = "HOST[:PORT]",
            required_unless_present = "command_config"
        )]
        bootstrap_server: Option<String>,
        /// Kafka client properties to copy, for TLS and SASL
        #[arg(long, value_name = "FILE")]
        command_config: Option<PathBuf>,
    },
    /// List the profiles
    List,
    /// Show a profile's file and properties, without its secrets
    Describe {
        /// The profile's name
        name: String,
    },
    /// Change a profile's properties
    Set {
        /// The profile's name
        name: String,
        /// Kafka client properties. For a password, edit the file or give a placeholder
        #[arg(value_name = "NAME=VALUE", value_parser = parse_setting_pair, required_unless_present = "unset")]
        properties: Vec<(String, String)>,
        /// Remove a property (repeatable)
        #[arg(long, value_name = "NAME")]
        unset: Vec<String>,
    },
    /// Choose the profile for commands that name no cluster
    Use {
        /// The profile's name
        #[arg(required_unless_present = "none")]
        name: Option<String>,
        /// Use none, and so 127.0.0.1:9092
        #[arg(long, conflicts_with = "name")]
        none: bool,
    },
    /// Delete a profile
    Delete {
        /// The profile's name
        name: String,
    },
}

pub(super) fn run(args: Args) -> Result<(), Failure> {
    with_output(|out| {
        let profiles = Profiles::locate()?;
        let (name, done) = match args.action {
            Action::List => return list(&profiles, out, args.json),
            Action::Describe { name } => return describe(&profiles, &name, out, args.json),
            Action::Create {
                name,
                bootstrap_server,
                command_config,
            } => {
                create(
                    &profiles,
                    &name,
                    bootstrap_server.as_deref(),
                    command_config.as_deref(),
                )?;
                let done = format!(
                    "Created profile {name}. `hayase profile use {name}` makes it the default."
                );
                (Some(name), done)
            }
            Action::Set {
                name,
                properties,
                unset,
            } => {
                let is_exposed =
                    |(key, value): &&(String, String)| is_secret(key) && !value.contains("${");
                let path = profiles.find(&name)?;
                if let Some((key, _)) = properties.iter().find(is_exposed) {
                    let path = path.display();
                    return Err(Stop::Failed(format!(
                        "other local users can read a command's arguments, so write {key} into {path}"
                    )));
                }
                save(
                    &profiles,
                    &path,
                    &read_text(&path)?,
                    &setting_changes(&properties, &unset),
                )?;
                (Some(name.clone()), format!("Altered profile {name}."))
            }
            Action::Use { name, .. } => {
                name.as_deref()
                    .map(|name| profiles.find(name))
                    .transpose()?;
                profiles.set_current(name.as_deref())?;
                let used = name
                    .as_ref()
                    .map_or("no profile".to_owned(), |name| format!("profile {name}"));
                (name, format!("Using {used}."))
            }
            Action::Delete { name } => {
                let path = profiles.find(&name)?;
                if profiles.current()?.as_ref() == Some(&name) {
                    profiles.set_current(None)?;
                }
                std::fs::remove_file(&path).map_err(cannot("delete", &path))?;
                (Some(name.clone()), format!("Deleted profile {name}."))
            }
        };
        Ok(match args.json {
            true => json(out, &json!({ "name": name })),
            false => writeln!(out, "{}", escaped(done)),
        }?)
    })
}

fn properties(text: &str) -> Result<BTreeMap<String, String>, Error> {
    let all = read_properties(text.as_bytes()).map_err(problem)?;
    Ok(all.into_iter().map(|it| (it.key, it.value)).collect())
}

fn create(
    profiles: &Profiles,
    name: &str,
    servers: Option<&str>,
    file: Option<&Path>,
) -> Result<(), Error> {
    let path = profiles.path(name)?;
    if path.exists() {
        return Err(problem(format_args!(
            "profile {name} exists already; `hayase profile set` changes it"
        )));
    }
    let text = file.map(read_text).transpose()?.unwrap_or_default();
    // Given again, so that their paths become absolute.
    let copied = properties(&text)?;
    let paths = copied
        .iter()
        .filter(|(key, value)| is_relative_path(key, value));
    let changes = (paths.map(|(key, value)| (key.as_str(), Some(value.as_str()))))
        .chain(servers.map(|servers| (SERVERS, Some(servers))));
    save(profiles, &path, &text, &Vec::from_iter(changes))
}

fn is_relative_path(key: &str, value: &str) -> bool {
    key.ends_with(".location") && !value.trim().is_empty() && !value.trim().starts_with(['/', '$'])
}

/// Stores `text` with `changes` applied, and keeps its other lines as they are.
fn save(
    profiles: &Profiles,
    path: &Path,
    text: &str,
    changes: &[(&str, Option<&str>)],
) -> Result<(), Error> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let mut lines = Vec::from_iter(text.lines().map(Some));
    let old = read_properties(text.as_bytes()).map_err(problem)?;
    for each in old
        .iter()
        .filter(|it| changes.iter().any(|(key, _)| *key == it.key))
    {
        for line in &mut lines[each.line - 1..] {
            if !line.take().is_some_and(is_continued) {
                break;
            }
        }
    }
    let mut kept = Vec::from_iter(lines.into_iter().flatten());
    kept.extend(
        kept.last()
            .is_some_and(|last| is_continued(last))
            .then_some(""),
    );
    let mut text = String::from_iter(kept.iter().map(|line| format!("{line}\n")));
    for (key, value) in changes
        .iter()
        .filter_map(|(key, value)| Some((*key, (*value)?)))
    {
        text += &property_line(key, value).map_err(cannot("write", path))?;
    }
    // Placeholders may name variables that are set only when the profile is used.
    let has_placeholder = text.contains("${");
    profiles.write(path, &text, |draft| match has_placeholder {
        true => Ok(()),
        false => read_profile(draft, "the profile").map(drop),
    })
}

fn is_continued(line: &str) -> bool {
    line.bytes().rev().take_while(|byte| *byte == b'\\').count() % 2 == 1
}

fn property_line(key: &str, value: &str) -> std::io::Result<String> {
    // A profile is used from any directory.
    let value = match is_relative_path(key, value) {
        true => std::path::absolute(value.trim())?.display().to_string(),
        false => value.to_owned(),
    };
    let mut line = Vec::new();
    let mut writer =
        java_properties::PropertiesWriter::new_with_encoding(&mut line, encoding_rs::UTF_8);
    (writer.write(key, &value).and_then(|()| writer.finish())).map_err(std::io::Error::other)?;
    Ok(String::from_utf8_lossy(&line).into_owned())
}

fn list(profiles: &Profiles, out: &mut Output, as_json: bool) -> Result<(), Stop> {
    let (current, mut all) = (profiles.current()?, Vec::new());
    for name in profiles.names()? {
        // A file that cannot be read is listed all the same, and says why when it is used.
        let read = profiles
            .path(&name)
            .and_then(|path| properties(&read_text(&path)?));
        let [servers, protocol] = [SERVERS, "security.protocol"]
            .map(|key| Some(read.as_ref().ok()?.get(key)?.trim().to_owned()));
        all.push((current.as_ref() == Some(&name), name, servers, protocol));
    }
    if as_json {
        let entries = all.iter().map(|(is_current, name, servers, protocol)| {
            json!({ "name": name, "current": is_current, "bootstrap_servers": servers, "security_protocol": protocol })
        });
        return Ok(json(out, &Vec::from_iter(entries))?);
    }
    let rows = all
        .into_iter()
        .map(|(is_current, name, servers, protocol)| {
            [
                name,
                or_dash(is_current.then_some("yes")),
                or_dash(servers),
                or_dash(protocol),
            ]
        });
    Ok(table(
        out,
        ["PROFILE", "IN-USE", "BROKERS", "SECURITY"],
        rows,
    )?)
}

fn describe(profiles: &Profiles, name: &str, out: &mut Output, as_json: bool) -> Result<(), Stop> {
    let path = profiles.find(name)?;
    let mut shown = properties(&read_text(&path)?)?;
    // A key that does not look like a property name may be part of a secret.
    shown.retain(|key, _| is_a_name(key));
    for (_, value) in shown.iter_mut().filter(|(key, _)| is_secret(key)) {
        "(hidden)".clone_into(value);
    }
    if as_json {
        return Ok(json(
            out,
            &json!({ "name": name, "path": path.to_string_lossy(), "properties": shown }),
        )?);
    }
    writeln!(
        out,
        "{}\n",
        escaped(format_args!("Profile {name}, in {}", path.display()))
    )?;
    Ok(table(
        out,
        ["PROPERTY", "VALUE"],
        shown.into_iter().map(<[String; 2]>::from),
    )?)
}

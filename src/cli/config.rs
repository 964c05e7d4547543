//! `hayase config`: the settings of topics, groups and brokers, and log levels.

use std::io::Write;

use serde_json::json;

use super::Failure;
use super::options::{AdminArgs, is_secret, parse_setting_pair, setting_changes};
use super::output::{Output, Stop, json, or_dash, table};
use crate::client::{Admin, ConfigResource, Error, Setting};
use crate::escape::escaped;
use crate::tools::names::{nearest, with_nearest};
use crate::tools::values::format_setting;

pub(super) const EXAMPLES: &str = "\
Examples:
  hayase config describe --broker 1 --all
  hayase config set --topic orders retention.ms=7d segment.bytes=256MiB
  hayase config set --cluster max.connections.per.ip=100
  hayase config set --loggers 1 hayase.quorum=DEBUG
  hayase config unset --group billing consumer.session.timeout.ms";

const HIDDEN: &str = "(hidden)";

#[derive(clap::Subcommand)]
pub(super) enum Action {
    /// Show the settings that are set there, or the named ones
    #[command(after_help = "Example:\n  hayase config describe --topic orders retention.ms")]
    Describe {
        #[command(flatten)]
        resource: ResourceArgs,
        /// Settings, by Kafka's names
        names: Vec<String>,
        /// Include inherited settings and defaults
        #[arg(short, long, conflicts_with = "names")]
        all: bool,
    },
    /// Change settings, all or none
    #[command(after_help = "Example:\n  hayase config set --topic orders retention.ms=7d")]
    Set {
        #[command(flatten)]
        resource: ResourceArgs,
        /// Settings, by Kafka's names. Durations and sizes may have units
        #[arg(required = true, value_name = "NAME=VALUE", value_parser = parse_setting_pair)]
        settings: Vec<(String, String)>,
    },
    /// Return settings to what they inherit
    #[command(after_help = "Example:\n  hayase config unset --topic orders retention.ms")]
    Unset {
        #[command(flatten)]
        resource: ResourceArgs,
        /// Settings, by Kafka's names
        #[arg(required = true)]
        names: Vec<String>,
    },
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub(super) struct ResourceArgs {
    /// A topic's settings
    #[arg(short, long, value_name = "NAME")]
    topic: Option<String>,
    /// A group's settings. It need not exist yet
    #[arg(short, long, value_name = "ID")]
    group: Option<String>,
    /// One broker's settings
    #[arg(long, value_name = "ID", value_parser = clap::value_parser!(i32).range(0..))]
    broker: Option<i32>,
    /// The defaults for all brokers
    #[arg(long)]
    cluster: bool,
    /// One broker's log levels, which last until it stops
    #[arg(long, value_name = "ID", value_parser = clap::value_parser!(i32).range(0..))]
    loggers: Option<i32>,
}

impl ResourceArgs {
    fn resource(&self) -> ConfigResource<'_> {
        (self.topic.as_deref().map(ConfigResource::Topic))
            .or(self.group.as_deref().map(ConfigResource::Group))
            .or(self.broker.map(ConfigResource::Broker))
            .or(self.loggers.map(ConfigResource::Loggers))
            .unwrap_or(ConfigResource::Cluster)
    }

    fn settings(&self, admin: &mut Admin) -> Result<Vec<Setting>, Error> {
        if let Some(id) = self.broker.or(self.loggers) {
            admin.require_live_broker(id)?;
        }
        let topic = self.topic.as_deref().unwrap_or_default();
        (admin.config(self.resource())).map_err(|error| with_nearest(admin, topic, error))
    }
}

pub(super) fn run(args: AdminArgs<Action>) -> Result<(), Failure> {
    args.run(|action, admin, out, as_json| match action {
        Action::Describe {
            resource,
            names,
            all,
        } => describe(resource.settings(admin)?, &names, all, out, as_json),
        Action::Set { resource, settings } => change(
            admin,
            &resource,
            &setting_changes(&settings, &[]),
            out,
            as_json,
        ),
        Action::Unset { resource, names } => change(
            admin,
            &resource,
            &setting_changes(&[], &names),
            out,
            as_json,
        ),
    })
}

pub(super) fn shown(setting: &Setting) -> String {
    match setting.is_sensitive {
        true => HIDDEN.to_owned(),
        false => or_dash((setting.value.as_ref()).map(|it| format_setting(&setting.name, it))),
    }
}

fn describe(
    mut settings: Vec<Setting>,
    names: &[String],
    all: bool,
    out: &mut Output,
    as_json: bool,
) -> Result<(), Stop> {
    let known = || settings.iter().map(|it| it.name.as_str());
    if let Some(name) = names.iter().find(|name| known().all(|it| it != *name)) {
        let hint = nearest(name, known()).map(|meant| format!("; did you mean {meant}?"));
        return Err(Stop::Failed(format!(
            "it has no setting {name}{}",
            hint.unwrap_or_default()
        )));
    }
    settings.retain(|it| all || names.contains(&it.name) || names.is_empty() && it.overridden);
    if as_json {
        let entries = (settings.iter()).map(|it| {
            json!({ "name": it.name, "value": it.value, "source": it.source, "sensitive": it.is_sensitive })
        });
        return Ok(json(out, &Vec::from_iter(entries))?);
    }
    let rows = (settings.iter()).map(|it| [it.name.clone(), shown(it), it.source.to_owned()]);
    Ok(table(out, ["SETTING", "VALUE", "FROM"], rows)?)
}

fn change(
    admin: &mut Admin,
    resource: &ResourceArgs,
    changes: &[(&str, Option<&str>)],
    out: &mut Output,
    as_json: bool,
) -> Result<(), Stop> {
    let before = resource.settings(admin)?;
    admin.change_config(resource.resource(), changes)?;
    let changes = changes.iter().map(|&(name, new)| {
        let old = before.iter().find(|it| it.name == name);
        let hides = is_secret(name) || old.is_some_and(|it| it.is_sensitive);
        (name, old, new.map(|new| if hides { HIDDEN } else { new }))
    });
    if as_json {
        let entries = changes.map(|(name, old, new)| {
            json!({ "name": name, "old_value": old.and_then(|it| it.value.as_ref()), "new_value": new })
        });
        return Ok(json(out, &Vec::from_iter(entries))?);
    }
    let rows = changes.map(|(name, old, new)| {
        let new = new.map_or("(inherited)".to_owned(), |new| {
            or_dash(Some(format_setting(name, new)))
        });
        [name.to_owned(), or_dash(old.map(shown)), new]
    });
    table(out, ["SETTING", "OLD", "NEW"], rows)?;
    Ok(writeln!(
        out,
        "\nAltered {}.",
        escaped(resource.resource())
    )?)
}

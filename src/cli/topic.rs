//! `hayase topic`: creating, showing, changing and deleting topics.

use std::io::Write;

use serde_json::json;

use super::config::shown;
use super::options::{AdminArgs, parse_setting_pair, setting_changes};
use super::output::{Output, Stop, delete_each, ids, json, or_dash, print_note, table};
use super::progress::with_progress;
use super::{Failure, trim};
use crate::client::{Admin, Error, NewTopic, TopicInfo};
use crate::config::RESTORE_FROM_KEY;
use crate::escape::escaped;
use crate::protocol::ErrorCode;
use crate::tools::names::{find_topic, with_nearest};
use crate::tools::sizes::Sizes;
use crate::tools::values::format_size;

pub(super) const EXAMPLES: &str = "\
Examples:
  hayase topic create orders --partitions 12 --config retention.ms=1d
  hayase topic list
  hayase topic describe orders --json
  hayase topic alter orders --partitions 24 --unset retention.ms
  hayase topic trim orders --before 2026-01-31 --execute
  hayase topic delete orders";

#[derive(clap::Subcommand)]
pub(super) enum Action {
    /// Create a topic
    #[command(after_help = "Example:\n  hayase topic create prices -p 6 -c cleanup.policy=compact")]
    Create(Create),
    /// List the topics, and their sizes
    #[command(after_help = "Example:\n  hayase topic list --json | jq -r '.[].name'")]
    List {
        /// Include the cluster's own topics
        #[arg(short, long)]
        all: bool,
    },
    /// Show a topic's partitions, offsets and settings
    #[command(after_help = "Example:\n  hayase topic describe orders --all")]
    Describe {
        /// The topic's name
        topic: String,
        /// Include the settings that it inherits from the broker
        #[arg(short, long)]
        all: bool,
    },
    /// Add partitions or change settings
    #[command(after_help = "Example:\n  hayase topic alter orders -c retention.bytes=10GiB")]
    Alter(Alter),
    /// Bring a tiered topic back from the remote store, at its offsets
    #[command(after_help = "Example:\n  hayase topic restore orders -r 3")]
    Restore(Restore),
    /// Delete the records before a position. Without --execute, only show the plan
    #[command(after_help = "Example:\n  hayase topic trim orders --before 7d --execute")]
    Trim(trim::Args),
    /// Delete topics and all their records
    #[command(after_help = "Example:\n  hayase topic delete orders prices")]
    Delete {
        /// The topics' names
        #[arg(required = true)]
        topics: Vec<String>,
    },
}

#[derive(clap::Args)]
pub(super) struct Create {
    /// The topic's name
    topic: String,
    /// The number of partitions [default: the broker's]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(i32).range(1..))]
    partitions: Option<i32>,
    /// The number of copies of each partition [default: the broker's]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(i16).range(1..))]
    replication_factor: Option<i16>,
    /// A setting, by Kafka's name (repeatable)
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = parse_setting_pair)]
    config: Vec<(String, String)>,
    /// Succeed without a change if the topic exists
    #[arg(long)]
    if_not_exists: bool,
}

#[derive(clap::Args)]
pub(super) struct Restore {
    /// The name of the new topic
    topic: String,
    /// The topic in the store, with its id if several have that name [default: the same name]
    #[arg(long, value_name = "TOPIC[/ID]")]
    from: Option<String>,
    /// The number of copies of each partition [default: the broker's]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(i16).range(1..))]
    replication_factor: Option<i16>,
    /// A setting in place of the one that the topic had (repeatable)
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = parse_setting_pair)]
    config: Vec<(String, String)>,
}

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("changes").required(true).multiple(true)))]
pub(super) struct Alter {
    /// The topic's name
    topic: String,
    /// Raise the number of partitions to this. Keys will map to other partitions than before
    #[arg(short, long, group = "changes", value_name = "N", value_parser = clap::value_parser!(i32).range(1..))]
    partitions: Option<i32>,
    /// Set a setting, by Kafka's name (repeatable)
    #[arg(short, long, group = "changes", value_name = "NAME=VALUE", value_parser = parse_setting_pair)]
    config: Vec<(String, String)>,
    /// Return a setting to the broker's default (repeatable)
    #[arg(long, group = "changes", value_name = "NAME")]
    unset: Vec<String>,
}

pub(super) fn run(args: AdminArgs<Action>) -> Result<(), Failure> {
    args.run(|action, admin, out, as_json| match action {
        Action::Create(create) => create.run(admin, out, as_json),
        Action::Restore(restore) => restore.run(admin, out, as_json),
        Action::List { all } => list(admin, all, out, as_json),
        Action::Describe { topic, all } => describe(admin, &topic, all, out, as_json),
        Action::Alter(alter) => alter.run(admin, out, as_json),
        Action::Trim(trim) => trim.run(admin, out, as_json),
        Action::Delete { topics } => delete_each("topic", &topics, out, as_json, |topic| {
            admin
                .delete_topic(topic)
                .map_err(|error| with_nearest(admin, topic, error))
        }),
    })
}

impl Create {
    fn run(self, admin: &mut Admin, out: &mut Output, as_json: bool) -> Result<(), Stop> {
        let mut topic = NewTopic::new(&self.topic);
        if let Some(partitions) = self.partitions {
            topic = topic.partitions(partitions);
        }
        if let Some(factor) = self.replication_factor {
            topic = topic.replication_factor(factor);
        }
        let topic = self
            .config
            .into_iter()
            .fold(topic, |topic, (name, value)| topic.config(name, value));
        let created = match with_progress("Creating the topic", || admin.create_topic(&topic)) {
            Err(error)
                if self.if_not_exists
                    && error.refused_with() == Some(ErrorCode::TopicAlreadyExists) =>
            {
                false
            }
            outcome => outcome.map(|()| true)?,
        };
        if as_json {
            json(out, &json!({ "name": self.topic, "created": created }))?;
        } else if created {
            writeln!(out, "Created topic {}.", escaped(&self.topic))?;
        } else {
            writeln!(out, "Topic {} exists already.", escaped(&self.topic))?;
        }
        Ok(())
    }
}

impl Restore {
    fn run(mut self, admin: &mut Admin, out: &mut Output, as_json: bool) -> Result<(), Stop> {
        let source = self.from.unwrap_or_else(|| self.topic.clone());
        self.config.push((RESTORE_FROM_KEY.to_owned(), source));
        let create = Create {
            topic: self.topic,
            partitions: None,
            replication_factor: self.replication_factor,
            config: self.config,
            if_not_exists: false,
        };
        create.run(admin, out, as_json)
    }
}

impl Alter {
    fn run(self, admin: &mut Admin, out: &mut Output, as_json: bool) -> Result<(), Stop> {
        // Settings go first: they can be undone, and new partitions cannot.
        let changes = setting_changes(&self.config, &self.unset);
        if !changes.is_empty() {
            (admin.alter_topic_config(&self.topic, &changes))
                .map_err(|error| with_nearest(admin, &self.topic, error))?;
        }
        if let Some(partitions) = self.partitions {
            with_progress("Adding partitions", || {
                admin.grow_topic(&self.topic, partitions)
            })
            .map_err(|error| match changes.len() {
                0 => with_nearest(admin, &self.topic, error).into(),
                _ => Stop::Failed(format!(
                    "the settings were changed, but not the partitions: {error}"
                )),
            })?;
        }
        if as_json {
            return Ok(json(out, &json!({ "name": self.topic, "altered": true }))?);
        }
        Ok(writeln!(out, "Altered topic {}.", escaped(&self.topic))?)
    }
}

fn replication_factor(topic: &TopicInfo) -> usize {
    topic
        .partitions
        .first()
        .map_or(0, |first| first.replicas.len())
}

fn sizes(admin: &mut Admin, only: Option<&TopicInfo>) -> Result<Sizes, Error> {
    let sizes = with_progress("Asking for sizes", || Sizes::gather(admin, only))?;
    // Users who may not describe the cluster are common, and would see this at every call.
    if let Some(error) = sizes.failures.iter().find(|it| !it.is_denial()) {
        print_note(format_args!("warning: sizes may be missing: {error}"));
    }
    Ok(sizes)
}

fn list(admin: &mut Admin, all: bool, out: &mut Output, as_json: bool) -> Result<(), Stop> {
    let topics = admin
        .topics()?
        .into_iter()
        .filter(|topic| all || !topic.internal);
    let sizes = sizes(admin, None)?;
    if as_json {
        let entry = |topic: TopicInfo| {
            json!({
                "name": topic.name,
                "partitions": topic.partitions.len(),
                "replication_factor": replication_factor(&topic),
                "internal": topic.internal,
                "size_bytes": sizes.topic(&topic),
                "all_replicas_bytes": sizes.all_replicas(&topic.name),
            })
        };
        return Ok(json(out, &topics.map(entry).collect::<Vec<_>>())?);
    }
    let row = |topic: TopicInfo| {
        [
            topic.name.clone(),
            topic.partitions.len().to_string(),
            replication_factor(&topic).to_string(),
            or_dash(sizes.topic(&topic).map(format_size)),
        ]
    };
    Ok(table(
        out,
        ["TOPIC", "PARTITIONS", "REPLICAS", "SIZE"],
        topics.map(row),
    )?)
}

fn describe(
    admin: &mut Admin,
    name: &str,
    all: bool,
    out: &mut Output,
    as_json: bool,
) -> Result<(), Stop> {
    let topic = find_topic(admin, name)?;
    let mut settings = admin.topic_config(name)?;
    settings.retain(|setting| all || setting.overridden);
    let sizes = sizes(admin, Some(&topic))?;
    let all = Vec::from_iter(topic.topic_partitions());
    let logs = admin.log_ranges(&all.iter().collect())?;
    let bounds = (all.iter()).map(|it| logs.get(it).map(|log| (log.start, log.end)).unzip());
    let partitions = topic.partitions.iter().zip(bounds);
    if as_json {
        let partitions = partitions.map(|(partition, (start, end))| {
            json!({
                "partition": partition.index,
                "leader": partition.leader,
                "replicas": partition.replicas,
                "in_sync": partition.in_sync,
                "start_offset": start,
                "end_offset": end,
                "size_bytes": sizes.partition(name, partition),
            })
        });
        let config: serde_json::Map<_, _> = settings
            .into_iter()
            .map(|setting| (setting.name, setting.value.into()))
            .collect();
        let partitions: Vec<_> = partitions.collect();
        let report = json!({ "name": topic.name, "id": topic.id, "internal": topic.internal, "partitions": partitions, "config": config });
        return Ok(json(out, &report)?);
    }
    writeln!(
        out,
        "Topic {}, id {}\n",
        escaped(&topic.name),
        or_dash(topic.id.as_ref())
    )?;
    let rows = partitions.map(|(partition, (start, end))| {
        [
            partition.index.to_string(),
            or_dash(partition.leader),
            ids(&partition.replicas),
            ids(&partition.in_sync),
            or_dash(start),
            or_dash(end),
            or_dash(sizes.partition(name, partition).map(format_size)),
        ]
    });
    table(
        out,
        [
            "PARTITION",
            "LEADER",
            "REPLICAS",
            "IN-SYNC",
            "START",
            "END",
            "SIZE",
        ],
        rows,
    )?;
    if !settings.is_empty() {
        writeln!(out)?;
        let source = |overridden| if overridden { "topic" } else { "broker" }.to_owned();
        let rows = settings.into_iter().map(|setting| {
            [
                setting.name.clone(),
                shown(&setting),
                source(setting.overridden),
            ]
        });
        table(out, ["SETTING", "VALUE", "FROM"], rows)?;
    }
    Ok(())
}

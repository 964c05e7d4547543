//! `hayase group`: consumer groups and share groups, their members and their lag.

mod describe;
mod reset;

use std::io::Write;

use serde_json::json;

use self::describe::LagArgs;
use self::reset::{Reset, Skip};
use super::Failure;
use super::options::{AdminArgs, parse_setting_pair, setting_changes};
use super::output::{delete_each, json};
use crate::escape::escaped;
use crate::tools::names::with_nearest;

pub(super) const EXAMPLES: &str = "\
Examples:
  hayase group list
  hayase group describe billing
  hayase group reset billing --to 2h              show what going back two hours would do
  hayase group reset billing --to 2h --execute    and do it
  hayase group skip billing                       show the next record, to move past it
  hayase group alter mailers -c share.auto.offset.reset=earliest
  hayase group delete billing";

#[derive(clap::Subcommand)]
pub(super) enum Action {
    /// List the groups, and their lag
    #[command(after_help = "Example:\n  hayase group list --json | jq -r '.[].id'")]
    List(LagArgs),
    /// Show a group's members, and each partition's offsets and lag
    #[command(after_help = "Example:\n  hayase group describe billing --json | jq .lag")]
    Describe {
        /// The group's id
        group: String,
        #[command(flatten)]
        lag: LagArgs,
    },
    /// Move the offsets of a group that has no members. Without --execute, only show the plan
    #[command(
        after_help = "Example:\n  hayase group reset billing --topic orders --to start --execute"
    )]
    Reset(Reset),
    /// Move a group that has no members past its next record in one partition. Without --execute,
    /// only show that record
    #[command(
        after_help = "Example:\n  hayase group skip billing --topic orders -p 3 --offset 1200 --execute"
    )]
    Skip(Skip),
    /// Change the settings of a group, which need not exist yet
    #[command(
        after_help = "Example:\n  hayase group alter mailers -c share.delivery.count.limit=3",
        group(clap::ArgGroup::new("changes").required(true).multiple(true))
    )]
    Alter {
        /// The group's id
        group: String,
        /// Set a setting, by Kafka's name (repeatable)
        #[arg(short, long, group = "changes", value_name = "NAME=VALUE", value_parser = parse_setting_pair)]
        config: Vec<(String, String)>,
        /// Return a setting to the broker's default (repeatable)
        #[arg(long, group = "changes", value_name = "NAME")]
        unset: Vec<String>,
    },
    /// Delete groups that have no members, and their offsets
    #[command(after_help = "Example:\n  hayase group delete billing audit")]
    Delete {
        /// The groups' ids
        #[arg(required = true)]
        groups: Vec<String>,
    },
}

pub(super) fn run(args: AdminArgs<Action>) -> Result<(), Failure> {
    args.run(|action, admin, out, as_json| match action {
        Action::List(lag) => lag.list(admin, out, as_json),
        Action::Skip(skip) => skip.run(admin, out, as_json),
        Action::Describe { group, lag } => lag.describe(admin, &group, out, as_json),
        Action::Reset(reset) => reset.run(admin, out, as_json),
        Action::Alter {
            group,
            config,
            unset,
        } => {
            admin.alter_group_config(&group, &setting_changes(&config, &unset))?;
            match as_json {
                true => Ok(json(out, &json!({ "id": group, "altered": true }))?),
                false => Ok(writeln!(out, "Altered group {}.", escaped(&group))?),
            }
        }
        Action::Delete { groups } => delete_each("group", &groups, out, as_json, |group| {
            admin
                .delete_group(group)
                .map_err(|error| with_nearest(admin, group, error))
        }),
    })
}

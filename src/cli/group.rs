//! `hayase group`: consumer groups, their members and their lag.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;

use serde::Serialize;
use serde_json::json;

use super::Failure;
use super::options::{Managing, parse_position};
use super::output::{Output, Stop, delete_each, json, or_dash, table};
use crate::client::{Admin, Error, GroupInfo, Position, TopicPartition};
use crate::plain::escaped;
use crate::protocol::ErrorCode;

pub(super) const EXAMPLES: &str = "\
Examples:
  hayase group list
  hayase group describe billing
  hayase group reset billing --to 2h              show what going back two hours would do
  hayase group reset billing --to 2h --execute    and do it
  hayase group delete billing";

#[derive(clap::Subcommand)]
pub(super) enum Action {
    /// List the groups
    #[command(after_help = "Example:\n  hayase group list --json | jq -r '.[].id'")]
    List,
    /// Show a group's members, and each partition's owner and lag
    #[command(after_help = "Example:\n  hayase group describe billing --json | jq .lag")]
    Describe {
        /// The group's id
        group: String,
    },
    /// Move the offsets of a group that has no members. Without --execute, only show the plan
    #[command(
        after_help = "Example:\n  hayase group reset billing --topic orders --to start --execute"
    )]
    Reset(Reset),
    /// Delete groups that have no members, and their offsets
    #[command(after_help = "Example:\n  hayase group delete billing audit")]
    Delete {
        /// The groups' ids
        #[arg(required = true)]
        groups: Vec<String>,
    },
}

#[derive(clap::Args)]
pub(super) struct Reset {
    /// The group's id
    group: String,
    /// start, end, an offset, a UTC time (2026-01-31T12:00:00Z), @MILLISECONDS or an age (15m)
    #[arg(long, value_name = "POSITION", value_parser = parse_position)]
    to: Position,
    /// A topic to reset (repeatable) [default: all that the group has offsets for]
    #[arg(short, long)]
    topic: Vec<String>,
    /// Only these partitions of the topics, separated by commas
    #[arg(
        short,
        long,
        value_name = "N",
        value_delimiter = ',',
        requires = "topic"
    )]
    partition: Vec<i32>,
    /// Carry the plan out
    #[arg(long)]
    execute: bool,
}

pub(super) fn run(args: Managing<Action>) -> Result<(), Failure> {
    args.run(|action, admin, out, as_json| match action {
        Action::List => list(admin, out, as_json),
        Action::Describe { group } => describe(admin, &group, out, as_json),
        Action::Reset(reset) => reset.run(admin, out, as_json),
        Action::Delete { groups } => delete_each("group", &groups, out, as_json, |group| {
            admin.delete_group(group)
        }),
    })
}

fn find(admin: &mut Admin, id: &str) -> Result<Option<GroupInfo>, Error> {
    match admin.group(id) {
        Err(error) if error.code() == Some(ErrorCode::GroupIdNotFound.code()) => Ok(None),
        outcome => outcome.map(Some),
    }
}

fn list(admin: &mut Admin, out: &mut Output, as_json: bool) -> Result<(), Stop> {
    let mut groups = Vec::new();
    for id in admin.groups()? {
        // It may have gone since, or be a share or streams group of Kafka's.
        let (state, members) = find(admin, &id)?
            .map(|group| (group.state, group.members.len()))
            .unzip();
        groups.push((id, state, members));
    }
    if as_json {
        let entries = groups
            .iter()
            .map(|(id, state, members)| json!({ "id": id, "state": state, "members": members }));
        return Ok(json(out, &entries.collect::<Vec<_>>())?);
    }
    let rows = groups
        .into_iter()
        .map(|(id, state, members)| [id, or_dash(state), or_dash(members)]);
    Ok(table(out, ["GROUP", "STATE", "MEMBERS"], rows)?)
}

#[derive(Serialize)]
struct Progress<'a> {
    topic: &'a str,
    partition: i32,
    committed_offset: Option<i64>,
    end_offset: Option<i64>,
    lag: Option<i64>,
    owner: Option<&'a str>,
}

impl Progress<'_> {
    /// A log that was repaired, or had an unclean election, gives those offsets out again.
    fn warn_if_beyond_end(&self) {
        if let Some((committed, end)) = self.committed_offset.zip(self.end_offset)
            && committed > end
        {
            let (topic, partition) = (escaped(self.topic), self.partition);
            eprintln!(
                "warning: {topic}-{partition} ends at {end}, before the committed offset {committed}, \
                 so the group may skip new records; see `hayase group reset`"
            );
        }
    }
}

fn describe(admin: &mut Admin, id: &str, out: &mut Output, as_json: bool) -> Result<(), Stop> {
    let group = admin.group(id)?;
    let committed: BTreeMap<_, _> = admin.committed_offsets(id)?.into_iter().collect();
    let owners: BTreeMap<_, _> = (group.members.iter())
        .flat_map(|member| {
            member
                .partitions
                .iter()
                .map(|partition| (partition, member.id.as_str()))
        })
        .collect();
    let partitions: BTreeSet<_> = committed.keys().chain(owners.keys().copied()).collect();
    let ends = end_offsets(admin, &partitions)?;
    let progress: Vec<_> = (partitions.into_iter())
        .map(|partition| {
            let (committed_offset, end_offset) = (
                committed.get(partition).copied(),
                ends.get(partition).copied(),
            );
            Progress {
                topic: &partition.topic,
                partition: partition.partition,
                committed_offset,
                end_offset,
                lag: end_offset
                    .zip(committed_offset)
                    .map(|(end, committed)| end.saturating_sub(committed).max(0)),
                owner: owners.get(partition).copied(),
            }
        })
        .collect();
    progress.iter().for_each(Progress::warn_if_beyond_end);
    let lag: i64 = progress.iter().filter_map(|each| each.lag).sum();
    if as_json {
        let members = group.members.iter().map(|member| {
            json!({ "id": member.id, "instance_id": member.instance_id, "client_id": member.client_id, "host": member.host })
        });
        let members: Vec<_> = members.collect();
        let assignor = Some(&group.assignor).filter(|name| !name.is_empty());
        let report = json!({ "id": id, "state": group.state, "assignor": assignor, "lag": lag, "members": members, "partitions": progress });
        return Ok(json(out, &report)?);
    }
    let assignor = or_dash(Some(&group.assignor));
    writeln!(
        out,
        "{}",
        escaped(format_args!(
            "Group {id}: {}, assignor {assignor}, lag {lag}",
            group.state
        ))
    )?;
    if !group.members.is_empty() {
        writeln!(out)?;
        let rows = group.members.iter().map(|member| {
            [
                member.id.clone(),
                or_dash(member.instance_id.as_ref()),
                or_dash(Some(&member.client_id)),
                member.host.clone(),
                member.partitions.len().to_string(),
            ]
        });
        table(
            out,
            ["MEMBER", "INSTANCE", "CLIENT", "HOST", "PARTITIONS"],
            rows,
        )?;
    }
    writeln!(out)?;
    let rows = progress.iter().map(|each| {
        [
            each.topic.to_owned(),
            each.partition.to_string(),
            or_dash(each.committed_offset),
            or_dash(each.end_offset),
            or_dash(each.lag),
            or_dash(each.owner),
        ]
    });
    Ok(table(
        out,
        ["TOPIC", "PARTITION", "COMMITTED", "END", "LAG", "OWNER"],
        rows,
    )?)
}

/// The ends of those of `partitions` that still exist, have a leader and may be described.
fn end_offsets(
    admin: &mut Admin,
    partitions: &BTreeSet<&TopicPartition>,
) -> Result<BTreeMap<TopicPartition, i64>, Error> {
    let mut reachable = Vec::new();
    for name in partitions
        .iter()
        .map(|partition| &partition.topic)
        .collect::<BTreeSet<_>>()
    {
        let known = match admin.topic(name) {
            Err(error) if error.is_unknown_topic() => continue,
            Err(error) if error.code() == Some(ErrorCode::TopicAuthorizationFailed.code()) => {
                continue;
            }
            outcome => outcome?.partitions,
        };
        let led = known.iter().filter(|partition| partition.leader.is_some());
        reachable.extend(
            led.map(|partition| TopicPartition::new(name, partition.index))
                .filter(|each| partitions.contains(each)),
        );
    }
    let ends = admin.offsets(&reachable, Position::End)?;
    Ok(reachable.into_iter().zip(ends).collect())
}

/// All partitions of `topics`, or if `numbers` has any, those. In order, and each once.
pub(super) fn select_partitions(
    admin: &mut Admin,
    topics: &[String],
    numbers: &[i32],
) -> Result<Vec<TopicPartition>, Error> {
    let mut selected = BTreeSet::new();
    for topic in topics {
        let all: Vec<_> = admin
            .topic(topic)?
            .partitions
            .iter()
            .map(|partition| partition.index)
            .collect();
        let numbers = if numbers.is_empty() { &all } else { numbers };
        selected.extend(
            numbers
                .iter()
                .map(|&number| TopicPartition::new(topic, number)),
        );
    }
    Ok(selected.into_iter().collect())
}

impl Reset {
    fn run(self, admin: &mut Admin, out: &mut Output, as_json: bool) -> Result<(), Stop> {
        let members = find(admin, &self.group)?.map_or(0, |group| group.members.len());
        if members > 0 {
            return Err(Stop::Failed(format!(
                "group {} has {members} active member(s); stop them first",
                self.group
            )));
        }
        let current: BTreeMap<_, _> = admin.committed_offsets(&self.group)?.into_iter().collect();
        let plan = self.plan(admin, &current)?;
        let changes = plan
            .iter()
            .map(|(partition, new)| (partition, current.get(partition), new));
        if !as_json {
            let rows = changes.clone().map(|(each, old, new)| {
                [
                    each.topic.clone(),
                    each.partition.to_string(),
                    or_dash(old),
                    new.to_string(),
                ]
            });
            let shown = table(out, ["TOPIC", "PARTITION", "CURRENT", "NEW"], rows)
                .and_then(|()| out.flush());
            // Exit code 0 must never hide a reset that was asked for and not made.
            shown.map_err(|error| match self.execute {
                true => Stop::Failed(format!(
                    "nothing was changed, as the plan could not be shown: {error}"
                )),
                false => error.into(),
            })?;
        }
        if self.execute {
            admin.commit_offsets(&self.group, &plan)?;
        }
        if as_json {
            let entries = changes.map(|(each, old, new)| {
                json!({ "topic": each.topic, "partition": each.partition, "current_offset": old, "new_offset": new })
            });
            json(
                out,
                &json!({ "id": self.group, "executed": self.execute, "partitions": entries.collect::<Vec<_>>() }),
            )?;
        } else if self.execute {
            writeln!(out, "\nReset group {}.", escaped(&self.group))?;
        } else {
            writeln!(
                out,
                "\nNothing was changed. Add --execute to carry this out."
            )?;
        }
        Ok(())
    }

    fn plan(
        &self,
        admin: &mut Admin,
        current: &BTreeMap<TopicPartition, i64>,
    ) -> Result<Vec<(TopicPartition, i64)>, Stop> {
        let partitions = match self.topic.as_slice() {
            [] => current.keys().cloned().collect(),
            topics => select_partitions(admin, topics, &self.partition)?,
        };
        if partitions.is_empty() {
            return Err(Stop::Failed(format!(
                "group {} has no offsets; name a topic with --topic",
                self.group
            )));
        }
        let offsets = match self.to {
            // An offset outside the log would only make the members reset again, by their own rule.
            Position::Offset(offset) => {
                let bounds = admin
                    .offsets(&partitions, Position::Start)?
                    .into_iter()
                    .zip(admin.offsets(&partitions, Position::End)?);
                bounds
                    .map(|(start, end)| offset.max(start).min(end))
                    .collect()
            }
            position => admin.offsets(&partitions, position)?,
        };
        Ok(partitions.into_iter().zip(offsets).collect())
    }
}

//! `hayase group`: consumer groups and share groups, their members and their lag.

mod share;

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::ops::Range;

use serde::Serialize;
use serde_json::json;

use super::Failure;
use super::options::{AdminArgs, parse_pair, parse_position, setting_changes};
use super::output::{Output, Stop, delete_each, json, or_dash, print_note, table};
use crate::client::{Admin, Error, GroupInfo, Position, TopicPartition};
use crate::coordinator::group::lag_of;
use crate::escape::escaped;
use crate::protocol::ErrorCode;

pub(super) const EXAMPLES: &str = "\
Examples:
  hayase group list
  hayase group describe billing
  hayase group reset billing --to 2h              show what going back two hours would do
  hayase group reset billing --to 2h --execute    and do it
  hayase group alter mailers -c share.auto.offset.reset=earliest
  hayase group delete billing";

/// The years 2001 to 2099, in seconds after the Unix epoch.
const PLAUSIBLE_TIMES: Range<i64> = 1_000_000_000..4_100_000_000;

#[derive(clap::Subcommand)]
pub(super) enum Action {
    /// List the groups
    #[command(after_help = "Example:\n  hayase group list --json | jq -r '.[].id'")]
    List,
    /// Show a group's members, and each partition's offsets and lag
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
    /// Change the settings of a group, which need not exist yet
    #[command(
        after_help = "Example:\n  hayase group alter mailers -c share.delivery.count.limit=3",
        group(clap::ArgGroup::new("changes").required(true).multiple(true))
    )]
    Alter {
        /// The group's id
        group: String,
        /// Set a setting, by Kafka's name (repeatable)
        #[arg(short, long, group = "changes", value_name = "NAME=VALUE", value_parser = parse_pair)]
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
    /// Create the group if it does not exist
    #[arg(long, requires = "topic")]
    create: bool,
    /// The group is a share group, or is to be created as one
    #[arg(long)]
    share: bool,
    /// Carry the plan out
    #[arg(long)]
    execute: bool,
}

pub(super) fn run(args: AdminArgs<Action>) -> Result<(), Failure> {
    args.run(|action, admin, out, as_json| match action {
        Action::List => list(admin, out, as_json),
        Action::Describe { group } => describe(admin, &group, out, as_json),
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

/// A group that only stores offsets has no protocol type.
fn type_of(group: &GroupInfo) -> &str {
    match group.protocol_type.as_str() {
        "" => "consumer",
        named => named,
    }
}

fn list(admin: &mut Admin, out: &mut Output, as_json: bool) -> Result<(), Stop> {
    let mut groups = Vec::new();
    for id in admin.groups()? {
        // It may have gone since, or be a streams group of Kafka's.
        groups.push((find(admin, &id)?, id));
    }
    let groups = groups.iter().map(|(group, id)| {
        let group = group.as_ref();
        let (state, members) = group.map(|it| (&it.state, it.members.len())).unzip();
        (id, state, members, group.map(type_of))
    });
    if as_json {
        let entries = groups.map(|(id, state, members, kind)| {
            json!({ "id": id, "state": state, "members": members, "type": kind })
        });
        return Ok(json(out, &entries.collect::<Vec<_>>())?);
    }
    let rows = groups.map(|(id, state, members, kind)| {
        [id.clone(), or_dash(state), or_dash(members), or_dash(kind)]
    });
    Ok(table(out, ["GROUP", "STATE", "MEMBERS", "TYPE"], rows)?)
}

#[derive(Serialize)]
struct PartitionLag<'a> {
    topic: &'a str,
    partition: i32,
    committed_offset: Option<i64>,
    start_offset: Option<i64>,
    end_offset: Option<i64>,
    /// `None` if it is unknown.
    lag: Option<i64>,
    owner: Option<&'a str>,
}

impl PartitionLag<'_> {
    fn warn_if_outside_log(&self) {
        let (Some(committed), Some(start), Some(end)) =
            (self.committed_offset, self.start_offset, self.end_offset)
        else {
            return;
        };
        let partition = TopicPartition::new(self.topic, self.partition);
        if committed > end {
            // After an unclean election a log gives those offsets out again.
            print_note(format_args!(
                "warning: {partition} ends at {end}, before the committed offset {committed}, \
                 so the group may skip new records; see `hayase group reset`"
            ));
        } else if committed < start {
            print_note(format_args!(
                "warning: {partition} starts at {start}, after the committed offset {committed}, \
                 so the records in between were deleted before the group read them"
            ));
        }
    }
}

fn describe(admin: &mut Admin, id: &str, out: &mut Output, as_json: bool) -> Result<(), Stop> {
    let group = admin.group(id)?;
    if group.is_share_group() {
        return share::describe(admin, &group, out, as_json);
    }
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
    let logs = reachable_logs(admin, &partitions)?;
    let progress: Vec<_> = (partitions.into_iter())
        .map(|partition| {
            let (committed_offset, log) = (committed.get(partition).copied(), logs.get(partition));
            PartitionLag {
                topic: &partition.topic,
                partition: partition.partition,
                committed_offset,
                start_offset: log.map(|log| log.start),
                end_offset: log.map(|log| log.end),
                lag: log.and_then(|log| lag_of(committed_offset, log)),
                owner: owners.get(partition).copied(),
            }
        })
        .collect();
    progress.iter().for_each(PartitionLag::warn_if_outside_log);
    let headings = ["TOPIC", "PARTITION", "COMMITTED", "END", "LAG", "OWNER"];
    let row = |each: &PartitionLag<'_>| {
        [
            each.topic.to_owned(),
            each.partition.to_string(),
            or_dash(each.committed_offset),
            or_dash(each.end_offset),
            or_unknown(each.lag),
            or_dash(each.owner),
        ]
    };
    print_description(
        &group,
        &progress,
        |it| it.lag,
        (headings, row),
        out,
        as_json,
    )
}

/// Prints a group's total lag, its members, and its `progress` in each partition.
fn print_description<P: Serialize>(
    group: &GroupInfo,
    progress: &[P],
    lag_of: fn(&P) -> Option<i64>,
    (headings, row): ([&str; 6], impl Fn(&P) -> [String; 6]),
    out: &mut Output,
    as_json: bool,
) -> Result<(), Stop> {
    let id = &group.id;
    let known_lag: i64 = progress.iter().filter_map(lag_of).sum();
    let is_known = !progress.is_empty() && progress.iter().all(|each| lag_of(each).is_some());
    let lag = is_known.then_some(known_lag);
    if as_json {
        let members = group.members.iter().map(|member| {
            json!({ "id": member.id, "instance_id": member.instance_id, "client_id": member.client_id, "host": member.host })
        });
        let members: Vec<_> = members.collect();
        let assignor = Some(&group.assignor).filter(|name| !name.is_empty());
        let report = json!({ "id": id, "type": type_of(group), "state": group.state, "assignor": assignor, "lag": lag, "known_lag": known_lag, "members": members, "partitions": progress });
        return Ok(json(out, &report)?);
    }
    let assignor = or_dash(Some(&group.assignor));
    let lag = match lag {
        None if known_lag > 0 => format!("unknown (at least {known_lag})"),
        lag => or_unknown(lag),
    };
    let noun = if group.is_share_group() {
        "Share group"
    } else {
        "Group"
    };
    writeln!(
        out,
        "{}",
        escaped(format_args!(
            "{noun} {id}: {}, assignor {assignor}, lag {lag}",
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
    Ok(table(out, headings, progress.iter().map(row))?)
}

fn or_unknown(lag: Option<i64>) -> String {
    lag.map_or_else(|| "unknown".to_owned(), |lag| lag.to_string())
}

/// The start and the end of each of `partitions`, in their order.
fn log_ranges(admin: &mut Admin, partitions: &[TopicPartition]) -> Result<Vec<Range<i64>>, Error> {
    let starts = admin.offsets(partitions, Position::Start)?;
    let ends = admin.offsets(partitions, Position::End)?;
    Ok(starts
        .into_iter()
        .zip(ends)
        .map(|(start, end)| start..end)
        .collect())
}

/// The ranges of those of `partitions` that still exist, have a leader and may be described.
fn reachable_logs(
    admin: &mut Admin,
    partitions: &BTreeSet<&TopicPartition>,
) -> Result<BTreeMap<TopicPartition, Range<i64>>, Error> {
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
    let logs = log_ranges(admin, &reachable)?;
    Ok(reachable.into_iter().zip(logs).collect())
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
        let group = find(admin, &self.group)?;
        if group.is_none() && !self.create {
            return Err(Stop::Failed(format!(
                "group {} was not found; to create it, add --create and name a topic with --topic",
                self.group
            )));
        }
        let is_share = group.as_ref().map_or(self.share, GroupInfo::is_share_group);
        if self.share && !is_share {
            return Err(Stop::Failed(format!(
                "group {} is not a share group",
                self.group
            )));
        }
        let members = group.as_ref().map_or(0, |group| group.members.len());
        if members > 0 {
            return Err(Stop::Failed(format!(
                "group {} has {members} active member(s); stop them first",
                self.group
            )));
        }
        let current: BTreeMap<_, _> = match (is_share, group) {
            (true, None) => BTreeMap::new(),
            (true, Some(_)) => (admin.share_offsets(&self.group)?.into_iter())
                .map(|it| (it.partition, it.start_offset))
                .collect(),
            (false, _) => (admin.committed_offsets(&self.group)?.into_iter())
                .map(|(partition, offset)| (partition, Some(offset)))
                .collect(),
        };
        let plan = self.plan(admin, &current)?;
        let changes = plan
            .iter()
            .map(|(partition, new)| (partition, current.get(partition).copied().flatten(), new));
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
        if self.execute && is_share {
            admin.alter_share_offsets(&self.group, &plan)?;
        } else if self.execute {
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
        current: &BTreeMap<TopicPartition, Option<i64>>,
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
        let logs = log_ranges(admin, &partitions)?;
        let offsets = match self.to {
            Position::Offset(offset) => {
                if logs.iter().all(|log| offset > log.end) {
                    refuse_timestamp(offset)?;
                }
                // An offset outside the log would only trigger the members' `auto.offset.reset`.
                let within = |log: &Range<i64>| offset.max(log.start).min(log.end);
                logs.iter().map(within).collect()
            }
            Position::Start => logs.iter().map(|log| log.start).collect(),
            Position::End => logs.iter().map(|log| log.end).collect(),
            time => admin.offsets(&partitions, time)?,
        };
        for ((partition, log), &new) in partitions.iter().zip(&logs).zip(&offsets) {
            self.warn_if_outside_log(partition, log, new);
        }
        Ok(partitions.into_iter().zip(offsets).collect())
    }

    fn warn_if_outside_log(&self, partition: &TopicPartition, log: &Range<i64>, new: i64) {
        let (reason, bound) = match self.to {
            Position::Offset(offset) if offset > new => {
                (format!("offset {offset} is past the end"), "end")
            }
            Position::Offset(offset) if offset < new => {
                (format!("offset {offset} is before the start"), "start")
            }
            Position::Time(_) if new >= log.end => {
                ("no record is from that time or later".to_owned(), "end")
            }
            Position::Time(_) if new <= log.start => (
                "the oldest record kept is from that time or later".to_owned(),
                "start",
            ),
            _ => return,
        };
        print_note(format_args!(
            "warning: {partition}: {reason}, so the new offset is the {bound} of the log, {new}"
        ));
    }
}

/// Rejects an offset past every log end that looks like a timestamp. Treated as an offset, it would
/// skip every unread record.
fn refuse_timestamp(offset: i64) -> Result<(), Stop> {
    let per_second = [1, 1_000, 1_000_000, 1_000_000_000];
    let is_time = |per_second: &i64| PLAUSIBLE_TIMES.contains(&(offset / per_second));
    let Some(per_second) = per_second.into_iter().find(is_time) else {
        return Ok(());
    };
    let time_ms = i128::from(offset) * 1000 / i128::from(per_second);
    Err(Stop::Failed(format!(
        "offset {offset} is past the end, and looks like a timestamp; use --to @{time_ms} for that time, or --to end"
    )))
}

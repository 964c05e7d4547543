//! `hayase group reset` and `skip`: moving a group's offsets.

use std::io::Write;

use serde_json::{Value, json};

use crate::cli::options::POSITION_HELP;
use crate::cli::output::{Output, PlanReport, Stop, or_dash, print_note, table};
use crate::client::{Admin, IsolationLevel, Position, TopicPartition};
use crate::escape::escaped;
use crate::tools::lag;
use crate::tools::record::OwnedRecord;
use crate::tools::reset::{ResetError, ResetPlan, ResetRequest, Target};
use crate::tools::values::{format_size, format_time, parse_position};

/// How much of a skipped record's key and value is shown.
const SHOWN_BYTES: usize = 400;
const LISTED_PARTITIONS: usize = 8;

#[derive(clap::Args)]
pub(in crate::cli) struct Reset {
    /// The group's id
    group: String,
    #[arg(long, value_name = "POSITION", value_parser = parse_position, help = POSITION_HELP)]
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

#[derive(clap::Args)]
pub(in crate::cli) struct Skip {
    /// The group's id
    group: String,
    /// The record's topic, if the group is behind in several
    #[arg(short, long)]
    topic: Option<String>,
    /// The record's partition, if the group is behind in several
    #[arg(short, long, value_name = "N")]
    partition: Option<i32>,
    /// Refuse unless the record has this offset, so that a second run skips no second record
    #[arg(short, long, value_name = "N")]
    offset: Option<i64>,
    /// That of the group's members. With read_committed, an aborted record is not the next one
    #[arg(long, value_name = "LEVEL", default_value_t = IsolationLevel::ReadUncommitted)]
    isolation_level: IsolationLevel,
    /// Carry the plan out
    #[arg(long)]
    execute: bool,
}

impl From<ResetError> for Stop {
    fn from(error: ResetError) -> Self {
        Self::Failed(match error {
            ResetError::NoSuchGroup(error) => {
                format!("{error} (to create it, add --create and name a topic with --topic)")
            }
            ResetError::NoOffsets(_) => format!("{error}; name a topic with --topic"),
            error => error.to_string(),
        })
    }
}

impl Reset {
    pub(super) fn run(
        self,
        admin: &mut Admin,
        out: &mut Output,
        as_json: bool,
    ) -> Result<(), Stop> {
        let request = ResetRequest {
            group: self.group,
            target: Target::To(self.to),
            topics: self.topic,
            partitions: self.partition,
            create: self.create,
            share: self.share,
        };
        let plan = request.plan(admin)?;
        report(&plan, self.execute, "--execute", admin, out, as_json)
    }
}

impl Skip {
    pub(super) fn run(
        self,
        admin: &mut Admin,
        out: &mut Output,
        as_json: bool,
    ) -> Result<(), Stop> {
        let TopicPartition { topic, partition } = self.only_partition_behind(admin)?;
        let request = ResetRequest {
            group: self.group,
            target: Target::PastNextRecord(self.isolation_level),
            topics: vec![topic],
            partitions: vec![partition],
            create: false,
            share: false,
        };
        let plan = request.plan(admin)?;
        let next = plan.changes[0].new.offset - 1;
        if let Some(asked) = self.offset.filter(|asked| *asked != next) {
            let advice = match asked > next {
                true => format!(
                    "to pass over all up to {asked}, use `hayase group reset --to {}`",
                    asked.saturating_add(1)
                ),
                false => format!("it is past {asked} already"),
            };
            return Err(Stop::Failed(format!(
                "the group's next record is at offset {next}; {advice}"
            )));
        }
        let flags = match self.offset {
            Some(_) => "--execute".to_owned(),
            None => format!("--offset {next} --execute"),
        };
        report(&plan, self.execute, &flags, admin, out, as_json)
    }

    fn only_partition_behind(&self, admin: &mut Admin) -> Result<TopicPartition, Stop> {
        let group = lag::one_group(admin, &self.group)?;
        if let (Some(topic), Some(partition)) = (&self.topic, self.partition) {
            return Ok(TopicPartition::new(topic, partition));
        }
        let behind = group.partitions.iter().filter(|each| {
            (self.topic.as_ref()).is_none_or(|it| *it == each.partition.topic)
                && (self.partition).is_none_or(|it| it == each.partition.partition)
                && each.offset.is_some()
                && each.lag != Some(0)
        });
        let problem = match &Vec::from_iter(behind.map(|each| &each.partition))[..] {
            [only] => return Ok((*only).clone()),
            [] => "is behind in no such partition; see `hayase group describe`".to_owned(),
            several => {
                let listed = several.iter().take(LISTED_PARTITIONS);
                format!(
                    "is behind in {} partitions, such as {}; choose one with --topic and --partition",
                    several.len(),
                    Vec::from_iter(listed.map(ToString::to_string)).join(", ")
                )
            }
        };
        Err(Stop::Failed(format!("group {} {problem}", self.group)))
    }
}

fn report(
    plan: &ResetPlan,
    execute: bool,
    flags: &str,
    admin: &mut Admin,
    out: &mut Output,
    as_json: bool,
) -> Result<(), Stop> {
    if plan.members > 0 {
        let refusal = ResetError::HasMembers(plan.group.clone(), plan.members);
        match execute {
            true => return Err(refusal.into()),
            false => print_note(format_args!("warning: {refusal}")),
        }
    }
    for warning in plan.changes.iter().filter_map(|it| it.new.warning.as_ref()) {
        print_note(format_args!("warning: {warning}"));
    }
    let entries = plan.changes.iter().map(|each| {
        let TopicPartition { topic, partition } = &each.new.partition;
        let mut entry = json!({ "topic": topic, "partition": partition, "current_offset": each.current, "new_offset": each.new.offset });
        if let Some(record) = &each.skipped {
            entry["skipped"] = Value::Object(record.to_json());
        }
        entry
    });
    let report = PlanReport {
        execute,
        flags,
        json: as_json.then(|| json!({ "id": plan.group, "partitions": Vec::from_iter(entries) })),
        done: format!("Reset group {}.", plan.group),
    };
    report.run(
        out,
        |out| print_plan(plan, out),
        || Ok(plan.execute(admin)?),
    )
}

fn print_plan(plan: &ResetPlan, out: &mut Output) -> std::io::Result<()> {
    for record in plan.changes.iter().filter_map(|it| it.skipped.as_ref()) {
        print_record(record, out)?;
    }
    let rows = plan.changes.iter().map(|each| {
        [
            each.new.partition.topic.clone(),
            each.new.partition.partition.to_string(),
            or_dash(each.current),
            each.new.offset.to_string(),
        ]
    });
    table(out, ["TOPIC", "PARTITION", "CURRENT", "NEW"], rows)
}

fn print_record(record: &OwnedRecord, out: &mut Output) -> std::io::Result<()> {
    let (offset, time) = (
        or_dash(record.offset),
        or_dash(record.timestamp_ms.map(format_time)),
    );
    writeln!(out, "The record to skip, at offset {offset}, from {time}:")?;
    for (name, bytes) in [("key:  ", &record.key), ("value:", &record.value)] {
        let text = bytes.as_deref().map_or("(null)".to_owned(), |bytes| {
            let shown = String::from_utf8_lossy(&bytes[..bytes.len().min(SHOWN_BYTES)]);
            match bytes.len() > SHOWN_BYTES {
                true => format!("{shown}... ({})", format_size(bytes.len() as u64)),
                false => shown.into_owned(),
            }
        });
        writeln!(out, "  {name} {}", escaped(text))?;
    }
    writeln!(out)
}

//! `hayase topic trim`: deleting the oldest records of a topic.

use serde_json::json;

use super::output::{Output, PlanReport, Stop, print_note, table};
use super::progress::with_progress;
use crate::client::{Admin, Position};
use crate::runtime::now_ms;
use crate::tools::names::select_partitions;
use crate::tools::reset::{LooksLikeTimestamp, Resolved, resolve};
use crate::tools::values::parse_position;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The topic's name
    topic: String,
    /// The first record to keep: an offset, a date, a time or an age (7d). `end` keeps none
    #[arg(long, value_name = "POSITION", value_parser = parse_position)]
    before: Position,
    /// Only these partitions, separated by commas
    #[arg(short, long, value_name = "N", value_delimiter = ',')]
    partition: Vec<i32>,
    /// Carry the plan out
    #[arg(long)]
    execute: bool,
}

impl From<LooksLikeTimestamp> for Stop {
    fn from(error: LooksLikeTimestamp) -> Self {
        Self::Failed(error.to_string())
    }
}

impl Args {
    pub fn run(self, admin: &mut Admin, out: &mut Output, as_json: bool) -> Result<(), Stop> {
        if let Position::Time(time_ms) = self.before
            && time_ms > now_ms()
        {
            return Err(Stop::Failed(
                "that time is in the future; to delete every record, use --before end".into(),
            ));
        }
        let partitions =
            select_partitions(admin, std::slice::from_ref(&self.topic), &self.partition)?;
        let cuts = resolve::<Stop>(admin, partitions, self.before)?;
        if let Position::Offset(offset) = self.before
            && let Some(short) = cuts.iter().find(|it| offset > it.log.end)
        {
            return Err(Stop::Failed(format!(
                "offset {offset} is past the end of {}, {}; choose partitions with --partition, or \
                 delete every record with --before end",
                short.partition, short.log.end
            )));
        }
        let emptied = (cuts.iter()).filter(|it| it.offset == it.log.end && !it.log.is_empty());
        for warning in emptied.filter_map(|it| it.warning.as_ref()) {
            print_note(format_args!("warning: {warning}"));
        }
        let deleted = |each: &Resolved| each.offset - each.log.start;
        let entries = cuts.iter().map(|each| {
            json!({ "partition": each.partition.partition, "start_offset": each.log.start, "new_start_offset": each.offset, "end_offset": each.log.end })
        });
        let report = PlanReport {
            execute: self.execute,
            flags: "--execute",
            json: as_json
                .then(|| json!({ "name": self.topic, "partitions": Vec::from_iter(entries) })),
            done: format!("Trimmed topic {}.", self.topic),
        };
        let rows = cuts.iter().map(|each| {
            let (partition, log) = (each.partition.partition.into(), &each.log);
            [
                partition,
                log.start,
                each.offset,
                deleted(each),
                log.end - each.offset,
            ]
            .map(|it| it.to_string())
        });
        let wanted = cuts.iter().filter(|each| deleted(each) > 0);
        let wanted = wanted.map(|each| (&each.partition, each.offset)).collect();
        report.run(
            out,
            |out| {
                table(
                    out,
                    ["PARTITION", "START", "NEW-START", "DELETED", "KEPT"],
                    rows,
                )
            },
            || Ok(with_progress("Trimming", || admin.delete_records(&wanted))?),
        )
    }
}

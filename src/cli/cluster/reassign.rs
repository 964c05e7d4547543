//! `hayase cluster reassign`: putting one partition on chosen brokers.

use serde_json::json;

use super::moves::{apply, parse_rate, refuse_while_moving};
use super::plan::Move;
use crate::cli::output::{Output, PlanReport, Stop, ids, table};
use crate::client::Admin;
use crate::tools::names::select_partitions;

#[derive(clap::Args)]
pub(in crate::cli) struct Args {
    /// The topic's name
    topic: String,
    /// The partition
    #[arg(short, long, value_name = "N")]
    partition: i32,
    /// Its new replicas, the preferred leader first, separated by commas
    #[arg(long, required = true, value_name = "IDS", value_delimiter = ',')]
    to: Vec<i32>,
    /// The most bytes a second that a broker sends or fetches for the move, such as 50MiB
    #[arg(long, value_name = "RATE", value_parser = parse_rate)]
    throttle: Option<u64>,
    /// Carry the plan out, and wait for it
    #[arg(long)]
    execute: bool,
}

impl Args {
    pub(super) fn run(
        self,
        admin: &mut Admin,
        out: &mut Output,
        as_json: bool,
    ) -> Result<(), Stop> {
        refuse_while_moving(admin)?;
        let partition = select_partitions(admin, &[self.topic], &[self.partition])?.remove(0);
        let mut known = admin.topic(&partition.topic)?.partitions.into_iter();
        let from = known
            .find(|it| it.index == self.partition)
            .map(|it| it.replicas)
            .unwrap_or_default();
        for (index, id) in self.to.iter().enumerate() {
            if self.to[..index].contains(id) {
                return Err(Stop::Usage(format!("--to names broker {id} twice")));
            }
            if !from.contains(id) {
                admin.require_live_broker(*id)?;
            }
        }
        let report = PlanReport {
            execute: self.execute,
            flags: "--execute",
            json: as_json.then(|| json!({ "topic": partition.topic, "partition": self.partition, "from": from, "to": self.to })),
            done: "Done.".to_owned(),
        };
        let row = [
            partition.topic.clone(),
            self.partition.to_string(),
            ids(&from),
            ids(&self.to),
        ];
        let moves = [Move::new(partition, from, self.to)];
        report.run(
            out,
            |out| table(out, ["TOPIC", "PARTITION", "FROM", "TO"], [row]),
            || apply(admin, &moves, self.throttle),
        )
    }
}

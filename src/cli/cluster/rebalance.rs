//! `hayase cluster rebalance`: shows a plan and applies it, or has the controller do that from now on.

use std::collections::BTreeSet;
use std::io::Write;

use serde_json::json;

use super::moves::{apply, cancel_all, parse_rate, refuse_while_moving};
use super::plan::Plan;
use crate::cli::output::{Output, Stop, counted, json};
use crate::client::{Admin, ConfigResource};
use crate::config::{AUTO_REBALANCE, Edit};
use crate::metadata::balance::Goals;
use crate::tools::names::find_topic;

const PLAN_FLAGS: [&str; 6] = [
    "remove",
    "topic",
    "min_replicas",
    "max_disk_percent",
    "throttle",
    "execute",
];

#[derive(clap::Args)]
pub(in crate::cli) struct Args {
    /// Empty these brokers, which may be down
    #[arg(long, value_name = "ID,...", value_delimiter = ',')]
    remove: Vec<i32>,
    /// Move only these topics [default: all]
    #[arg(short, long, value_name = "TOPIC,...", value_delimiter = ',')]
    topic: Vec<String>,
    /// Add replicas to the partitions that have fewer than this
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u16).range(1..))]
    min_replicas: u16,
    /// Move replicas off a disk that is fuller than this
    #[arg(long, value_name = "N", default_value = "85", value_parser = clap::value_parser!(u32).range(10..=100))]
    max_disk_percent: u32,
    /// The most that each broker sends or receives for the moves in a second, such as 50MiB
    #[arg(long, value_name = "BYTES", value_parser = parse_rate)]
    throttle: Option<u64>,
    /// Apply the plan and wait for it. Ctrl-C cancels the moves that have not finished
    #[arg(long)]
    execute: bool,
    /// Instead, cancel every move in progress and clear every replication throttle
    #[arg(long, conflicts_with_all = PLAN_FLAGS)]
    cancel: bool,
    /// Instead, have the controller rebalance by itself from now on, or stop that
    #[arg(long, value_parser = ["on", "off"], conflicts_with_all = PLAN_FLAGS, conflicts_with = "cancel")]
    auto: Option<String>,
}

impl Args {
    pub(super) fn run(
        self,
        admin: &mut Admin,
        out: &mut Output,
        as_json: bool,
    ) -> Result<(), Stop> {
        if self.cancel {
            return cancel(admin, out, as_json);
        }
        if let Some(state) = &self.auto {
            return set_automatic(admin, state == "on", out, as_json);
        }
        let plan = self.plan(admin)?;
        let printed = match as_json {
            true => Ok(()),
            false => plan.print(out).and_then(|()| out.flush()),
        };
        // A closed pipe ends in success, so it must not keep the plan from being applied.
        if self.execute && !plan.moves.is_empty() {
            apply(admin, &plan.moves, self.throttle)?;
        }
        printed?;
        match (as_json, plan.moves.is_empty(), self.execute) {
            (true, ..) => json(out, &plan.to_json(self.execute))?,
            (_, true, _) => {}
            (.., true) => writeln!(out, "Done.")?,
            (.., false) => writeln!(out, "Nothing has changed: add --execute to apply this.")?,
        }
        Ok(())
    }

    fn plan(&self, admin: &mut Admin) -> Result<Plan, Stop> {
        refuse_while_moving(admin)?;
        let topics = match &self.topic[..] {
            [] => admin.topics()?,
            names => (names.iter().collect::<BTreeSet<_>>().into_iter())
                .map(|name| find_topic(admin, name))
                .collect::<Result<_, _>>()?,
        };
        let goals = Goals {
            min_replicas: self.min_replicas.into(),
            max_disk_percent: self.max_disk_percent,
            is_urgent_only: false,
        };
        Plan::new(admin, &topics, &self.remove, goals)
    }
}

fn set_automatic(
    admin: &mut Admin,
    is_on: bool,
    out: &mut Output,
    as_json: bool,
) -> Result<(), Stop> {
    // Kafka would store the setting, and ignore it. It lists such a one without its value.
    if let Some(broker) = admin.cluster()?.brokers.first() {
        let settings = admin.config(ConfigResource::Broker(broker.id))?;
        if !(settings.iter()).any(|it| it.name == AUTO_REBALANCE && it.value.is_some()) {
            let problem = format!("broker {} has no automatic rebalancing", broker.id);
            return Err(Stop::Failed(format!(
                "{problem}: it needs a Hayase cluster"
            )));
        }
    }
    admin.edit_cluster_config(AUTO_REBALANCE, &Edit::Set(is_on.to_string()))?;
    if as_json {
        return Ok(json(out, &json!({ "automatic": is_on }))?);
    }
    let state = if is_on { "on" } else { "off" };
    Ok(writeln!(out, "Automatic rebalancing is {state}.")?)
}

fn cancel(admin: &mut Admin, out: &mut Output, as_json: bool) -> Result<(), Stop> {
    let cancelled = cancel_all(admin)?;
    if as_json {
        return Ok(json(out, &json!({ "cancelled": cancelled }))?);
    }
    let cancelled = counted(cancelled, "move");
    Ok(writeln!(
        out,
        "Cancelled {cancelled}, and cleared the throttles."
    )?)
}

//! `hayase cluster`: seeing a cluster, and changing which brokers hold what.

mod describe;
mod drain;
mod plan;
mod rebalance;
mod recover;
mod tree;

use std::io::Write;

use serde_json::json;

use super::Failure;
use super::options::AdminArgs;
use super::output::{Output, Stop, counted, json, with_output};
use crate::client::Admin;

pub(super) const EXAMPLES: &str = "\
Examples:
  hayase cluster describe
  hayase cluster tree /brokers/topics/orders
  hayase cluster rebalance --remove 4 --throttle 50MiB --execute
  hayase cluster drain 2
  hayase cluster unregister 4
  hayase cluster recover --data-dir /srv/hayase";

#[derive(clap::Subcommand)]
pub(super) enum Action {
    /// Show the brokers, the controller, and the partitions that lack a leader or a replica
    #[command(after_help = "Example:\n  until hayase cluster describe --check; do sleep 1; done")]
    Describe {
        /// Fail unless there is a controller, every broker is live and every replica is in sync
        #[arg(long)]
        check: bool,
    },
    /// Show the live state in the layout that Kafka kept in ZooKeeper
    #[command(after_help = "Example:\n  hayase cluster tree /consumers/billing/offsets")]
    Tree {
        /// Where to start
        #[arg(default_value = "/")]
        path: String,
    },
    /// Plan an even spread of replicas, leaders, bytes and traffic, and with --execute apply it
    #[command(after_help = "Example:\n  hayase cluster rebalance --throttle 50MiB --execute")]
    Rebalance(rebalance::Args),
    /// Take leadership off a broker for maintenance, until --undo
    #[command(after_help = "Example:\n  hayase cluster drain 2\n  hayase cluster drain 2 --undo")]
    Drain(drain::Args),
    /// Make the cluster forget a broker that has been emptied and stopped
    #[command(after_help = "Example:\n  hayase cluster unregister 4")]
    Unregister {
        /// Its node.id
        #[arg(value_parser = clap::value_parser!(i32).range(0..))]
        id: i32,
        /// Even if partitions still list it as a replica
        #[arg(long)]
        force: bool,
    },
    /// Show what a stopped node keeps of a cluster that has lost most voters, and with --execute go on with it
    #[command(after_help = "Example:\n  hayase cluster recover --data-dir /srv/hayase --execute")]
    Recover(recover::Args),
}

pub(super) fn run(args: AdminArgs<Action>) -> Result<(), Failure> {
    if let (Action::Recover(recover), as_json) = args.offline() {
        return with_output(|out| recover.run(out, as_json));
    }
    args.run(|action, admin, out, as_json| match action {
        Action::Describe { check } => describe::run(admin, check, out, as_json),
        Action::Tree { path } => tree::run(admin, &path, out, as_json),
        Action::Rebalance(rebalance) => rebalance.run(admin, out, as_json),
        Action::Drain(drain) => drain.run(admin, out, as_json),
        Action::Unregister { id, force } => unregister(admin, id, force, out, as_json),
        Action::Recover(_) => unreachable!("it needs no broker"),
    })
}

fn unregister(
    admin: &mut Admin,
    id: i32,
    force: bool,
    out: &mut Output,
    as_json: bool,
) -> Result<(), Stop> {
    let refuse = |reason: &str| Err(Stop::Failed(format!("broker {id} {reason}")));
    let brokers = admin.describe_cluster()?.brokers;
    match brokers.iter().find(|broker| broker.info.id == id) {
        None => return refuse("is not registered"),
        Some(broker) if !broker.is_fenced => return refuse("is running: stop it first"),
        Some(_) => {}
    }
    let topics = admin.topics()?;
    let partitions = topics.iter().flat_map(|topic| &topic.partitions);
    let held = partitions
        .filter(|each| each.replicas.contains(&id))
        .count();
    if held > 0 && !force {
        return refuse(&format!(
            "still has {}: move them with `hayase cluster rebalance --remove {id}`",
            counted(held, "replica")
        ));
    }
    admin.unregister_broker(id)?;
    if as_json {
        return Ok(json(out, &json!({ "unregistered": id }))?);
    }
    Ok(writeln!(out, "Unregistered broker {id}.")?)
}

//! `hayase cluster`: seeing a cluster, and changing which brokers hold what.

mod describe;
mod dirs;
mod drain;
mod elect;
mod moves;
mod plan;
mod reassign;
mod rebalance;
mod recover;
mod tree;
mod voters;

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
  hayase cluster elect --execute
  hayase cluster dirs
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
        /// List every such partition, and not only the first ten
        #[arg(short, long)]
        all: bool,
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
    /// Plan to put one partition on chosen brokers, and with --execute move it
    #[command(after_help = "Example:\n  hayase cluster reassign orders -p 0 --to 4,2,3 --execute")]
    Reassign(reassign::Args),
    /// Plan to elect preferred leaders, or with --unclean any, and with --execute elect them
    #[command(
        after_help = "Example:\n  hayase cluster elect --unclean --topic orders -p 0 --execute"
    )]
    Elect(elect::Args),
    /// Show the brokers' log directories, or where a topic's replicas are
    #[command(after_help = "Example:\n  hayase cluster dirs --topic orders")]
    Dirs(dirs::List),
    /// Plan to move a replica to another directory of its broker, and with --execute begin
    #[command(
        after_help = "Example:\n  hayase cluster move-dir orders -p 0 --broker 1 --to /mnt/b/hayase --execute"
    )]
    MoveDir(dirs::Move),
    /// Show the voters and the observers of the metadata quorum
    #[command(after_help = "Example:\n  hayase cluster quorum --json | jq .controller")]
    Quorum,
    /// Make a running controller a voter, with --execute
    #[command(after_help = "Example:\n  hayase cluster add-voter 4 --execute")]
    AddVoter(voters::NewVoter),
    /// Take a node's vote away, with --execute
    #[command(after_help = "Example:\n  hayase cluster remove-voter 3 --execute")]
    RemoveVoter(voters::Voter),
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
        Action::Describe { check, all } => describe::run(admin, check, all, out, as_json),
        Action::Elect(elect) => elect.run(admin, out, as_json),
        Action::Reassign(reassign) => reassign.run(admin, out, as_json),
        Action::Dirs(dirs) => dirs.run(admin, out, as_json),
        Action::MoveDir(moved) => moved.run(admin, out, as_json),
        Action::Quorum => voters::describe(admin, out, as_json),
        Action::AddVoter(voter) => voter.add(admin, out, as_json),
        Action::RemoveVoter(voter) => voter.remove(admin, out, as_json),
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

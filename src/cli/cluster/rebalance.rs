//! `hayase cluster rebalance`: shows a plan, applies it under a replication throttle, and clears
//! the throttle.

use std::collections::BTreeSet;
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use serde_json::json;

use super::plan::{Move, Plan};
use crate::cli::output::{Output, Stop, counted, json};
use crate::cli::progress::Progress;
use crate::client::{Admin, ConfigResource, Error, TopicPartition};
use crate::config::{AUTO_REBALANCE, Edit};
use crate::load::Size;
use crate::metadata::balance::Goals;
use crate::runtime::stop_signals;
use crate::tools::names::find_topic;

const RATE_KEYS: [&str; 2] = [
    "leader.replication.throttled.rate",
    "follower.replication.throttled.rate",
];
const REPLICA_KEYS: [&str; 2] = [
    "leader.replication.throttled.replicas",
    "follower.replication.throttled.replicas",
];
const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// How long a broker may take to learn what the controller has done.
const METADATA_PROPAGATION_TIMEOUT: Duration = Duration::from_secs(30);
const CLEANUP_HINT: &str = "`hayase cluster rebalance --cancel` ends all moves and throttles";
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

pub(super) fn parse_rate(text: &str) -> Result<u64, String> {
    match text.parse::<Size>()?.0 {
        rate @ 1024.. => Ok(rate.min(i64::MAX as u64)),
        _ => Err("the least is 1KiB".to_owned()),
    }
}

impl Args {
    pub(super) fn run(
        self,
        admin: &mut Admin,
        out: &mut Output,
        as_json: bool,
    ) -> Result<(), Stop> {
        if self.cancel {
            return cancel_all(admin, out, as_json);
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
    admin.edit_cluster_config(AUTO_REBALANCE, &Edit::Set(is_on.to_string()))?;
    if as_json {
        return Ok(json(out, &json!({ "automatic": is_on }))?);
    }
    let state = if is_on { "on" } else { "off" };
    Ok(writeln!(out, "Automatic rebalancing is {state}.")?)
}

pub(super) fn refuse_while_moving(admin: &mut Admin) -> Result<(), Stop> {
    match admin.reassignments()?.len() {
        0 => Ok(()),
        moving => {
            let moving = counted(moving, "move");
            Err(Stop::Failed(format!(
                "wait for the {moving} in progress; {CLEANUP_HINT}"
            )))
        }
    }
}

pub(super) fn apply(admin: &mut Admin, moves: &[Move], throttle: Option<u64>) -> Result<(), Stop> {
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in stop_signals() {
        // A second signal exits without the cleanup.
        signal_hook::flag::register_conditional_shutdown(signal, 1, Arc::clone(&interrupted))
            .and_then(|_| signal_hook::flag::register(signal, Arc::clone(&interrupted)))
            .map_err(|error| Stop::Failed(format!("cannot catch signals: {error}")))?;
    }
    let mut throttled = Throttled::default();
    let outcome = throttle
        .map_or(Ok(()), |rate| throttled.set(admin, moves, rate))
        .map_err(Stop::from)
        .and_then(|()| execute_moves(admin, moves, &interrupted));
    // The throttle stays for as long as any of the moves may go on.
    let cleaned_up = match &outcome {
        Ok(()) => Ok(()),
        Err(_) => cancel(admin, |partition| is_among(moves, partition)).map(drop),
    }
    .and_then(|()| throttled.clear(admin));
    let failure = match (outcome, cleaned_up) {
        (Err(Stop::Failed(cause)), Ok(())) => {
            format!("{cause}; the moves that had not finished were cancelled")
        }
        (Err(Stop::Failed(cause)), Err(error)) => {
            format!("{cause}; moves may still be in progress ({error}); {CLEANUP_HINT}")
        }
        (_, Err(error)) => {
            format!("the moves are done, but a throttle is left ({error}); {CLEANUP_HINT}")
        }
        (outcome, Ok(())) => return outcome,
    };
    Err(Stop::Failed(failure))
}

/// A plan is ordered by partition.
fn is_among(moves: &[Move], partition: &TopicPartition) -> bool {
    moves
        .binary_search_by(|each| each.partition.cmp(partition))
        .is_ok()
}

fn execute_moves(admin: &mut Admin, moves: &[Move], interrupted: &AtomicBool) -> Result<(), Stop> {
    let targets = moves.iter().map(|m| (&m.partition, Some(&m.to[..])));
    admin.reassign(&targets.collect::<Vec<_>>())?;
    let mut moved_at = Instant::now();
    let progress = Progress::counting("Moving", "partitions", Some(moves.len() as u64));
    loop {
        let mut moving = admin.reassignments()?;
        moving.retain(|each| is_among(moves, &each.partition));
        if !moving.is_empty() {
            moved_at = Instant::now();
        } else {
            match first_misplaced(admin, moves)? {
                None => break,
                Some(partition) if moved_at.elapsed() > METADATA_PROPAGATION_TIMEOUT => {
                    let cause = format!("the move of {partition} was changed by someone else");
                    return Err(Stop::Failed(cause));
                }
                Some(_) => {}
            }
        }
        if interrupted.load(Ordering::Relaxed) {
            return Err(Stop::Failed("interrupted".to_owned()));
        }
        progress.set(moves.len().saturating_sub(moving.len()) as u64);
        std::thread::sleep(POLL_INTERVAL);
    }
    let partitions: Vec<_> = moves.iter().map(|each| &each.partition).collect();
    Ok(admin.elect_preferred(&partitions)?)
}

/// A partition that still exists and is not where the plan puts it.
fn first_misplaced<'a>(
    admin: &mut Admin,
    moves: &'a [Move],
) -> Result<Option<&'a TopicPartition>, Error> {
    let topics = admin.topics()?;
    let replicas = |partition: &TopicPartition| {
        let topic = topics.binary_search_by(|topic| topic.name.cmp(&partition.topic));
        let partitions = &topics[topic.ok()?].partitions;
        Some(&partitions.get(partition.partition as usize)?.replicas)
    };
    let is_misplaced = |each: &&Move| replicas(&each.partition).is_some_and(|now| *now != each.to);
    Ok(moves.iter().find(is_misplaced).map(|each| &each.partition))
}

/// Returns how many moves were in progress.
fn cancel(admin: &mut Admin, is_ours: impl Fn(&TopicPartition) -> bool) -> Result<usize, Error> {
    let moving = admin.reassignments()?;
    let ours = moving.iter().filter(|each| is_ours(&each.partition));
    let cancellations: Vec<_> = ours.map(|each| (&each.partition, None)).collect();
    admin.reassign(&cancellations)?;
    Ok(cancellations.len())
}

fn cancel_all(admin: &mut Admin, out: &mut Output, as_json: bool) -> Result<(), Stop> {
    let cancelled = cancel(admin, |_| true)?;
    let everything = Throttled {
        topics: admin.topics()?.into_iter().map(|each| each.name).collect(),
        brokers: admin.cluster()?.brokers.iter().map(|b| b.id).collect(),
    };
    everything.clear(admin)?;
    if as_json {
        return Ok(json(out, &json!({ "cancelled": cancelled }))?);
    }
    let cancelled = counted(cancelled, "move");
    Ok(writeln!(
        out,
        "Cancelled {cancelled}, and cleared the throttles."
    )?)
}

/// The topics and brokers that may have a throttle. Each is recorded before its request is sent,
/// because the change may apply even if the response is lost.
#[derive(Default)]
struct Throttled {
    topics: Vec<String>,
    brokers: Vec<i32>,
}

impl Throttled {
    fn set(&mut self, admin: &mut Admin, moves: &[Move], rate: u64) -> Result<(), Error> {
        let copying: Vec<_> = moves.iter().filter(|m| m.added().count() > 0).collect();
        let mut involved = BTreeSet::new();
        for moves in copying.chunk_by(|a, b| a.partition.topic == b.partition.topic) {
            let (mut senders, mut receivers) = (Vec::new(), Vec::new());
            for each in moves {
                let entry = |id: &i32| format!("{}:{id}", each.partition.partition);
                senders.extend(each.from.iter().map(entry));
                receivers.extend(each.added().map(entry));
                involved.extend(each.from.iter().chain(&each.to).copied());
            }
            let (senders, receivers) = (senders.join(","), receivers.join(","));
            let topic = &moves[0].partition.topic;
            self.topics.push(topic.clone());
            let lists = [
                (REPLICA_KEYS[0], Some(senders.as_str())),
                (REPLICA_KEYS[1], Some(receivers.as_str())),
            ];
            admin.alter_topic_config(topic, &lists)?;
        }
        let rate = rate.to_string();
        for broker in admin.cluster()?.brokers {
            if involved.contains(&broker.id) {
                self.brokers.push(broker.id);
                admin.change_config(
                    ConfigResource::Broker(broker.id),
                    &RATE_KEYS.map(|key| (key, Some(&*rate))),
                )?;
            }
        }
        Ok(())
    }

    /// Topics go first: without their lists, a rate that is left on a broker slows nothing.
    fn clear(&self, admin: &mut Admin) -> Result<(), Error> {
        for topic in &self.topics {
            match admin.alter_topic_config(topic, &REPLICA_KEYS.map(|key| (key, None))) {
                Err(error) if error.is_unknown_topic() => {}
                outcome => outcome?,
            }
        }
        let cleared = (self.brokers.iter()).map(|id| {
            admin.change_config(
                ConfigResource::Broker(*id),
                &RATE_KEYS.map(|key| (key, None)),
            )
        });
        cleared.collect::<Vec<_>>().into_iter().collect()
    }
}

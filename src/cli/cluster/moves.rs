//! Moves replicas between brokers under a replication throttle, waits, and clears the throttle.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::plan::Move;
use crate::cli::output::{Stop, counted};
use crate::cli::progress::Progress;
use crate::client::{Admin, ConfigResource, Error, TopicPartition};
use crate::load::Size;
use crate::runtime::stop_signals;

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

pub(super) fn parse_rate(text: &str) -> Result<u64, String> {
    match text.parse::<Size>()?.0 {
        rate @ 1024.. => Ok(rate.min(i64::MAX as u64)),
        _ => Err("the least is 1KiB".to_owned()),
    }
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

/// Cancels every move and clears every throttle. Returns how many moves were in progress.
pub(super) fn cancel_all(admin: &mut Admin) -> Result<usize, Error> {
    let cancelled = cancel(admin, |_| true)?;
    let everything = Throttled {
        topics: admin.topics()?.into_iter().map(|each| each.name).collect(),
        brokers: admin.cluster()?.brokers.iter().map(|b| b.id).collect(),
    };
    everything.clear(admin).map(|()| cancelled)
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

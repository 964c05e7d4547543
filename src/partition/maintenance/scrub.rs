//! Verifies every stored batch of the broker, one partition after another, at a steady pace.
//!
//! It runs on the first manager, and each step on the partition's own. Its position is checkpointed,
//! so that a broker that restarts often still gets to its last partition.

use std::cmp::Ordering;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tracing::{debug, warn};

use crate::partition::env::{Environment, Managers, ReplicaEvent};
use crate::partition::manager::ReplicaManager;
use crate::partition::state::Partition;
use crate::protocol::{Offset, PartitionId};
use crate::storage::{LogError, ReadError, checkpoint};

const FILE: &str = "scrub-offset-checkpoint";
const FIRST_DELAY: Duration = Duration::from_secs(1);
const MIN_INTERVAL: Duration = Duration::from_secs(15);
/// The interval between passes is so many times as long as a pass, up to `log.scrub.interval.ms`.
const INTERVAL_FACTOR: u32 = 20;
const SAVE_INTERVAL: Duration = Duration::from_secs(2);
const STEP_BYTES: u64 = 1 << 20;
/// What a step counts for, however little it reads.
const MIN_STEP_BYTES: u64 = 8 << 10;
/// A shorter pause is put off until it has grown, since it would cost more than it is worth.
const MIN_PAUSE: Duration = Duration::from_millis(20);

/// A topic's name, a partition's index, and the first offset that is still to be verified.
type ScrubPosition = (Arc<str>, i32, Offset);

struct ScrubStep {
    read_bytes: u64,
    /// Where to go on, and the log end. `None` if nothing is left.
    next: Option<(Offset, Offset)>,
}

pub(super) async fn run<E: Environment<Manager = ReplicaManager<E>>>(first: Rc<ReplicaManager<E>>) {
    let env = first.env();
    let max_interval = Duration::from_millis(first.broker_config().log_scrub_interval_ms);
    env.sleep(FIRST_DELAY.min(max_interval)).await;
    let path = first.context.config.metadata_dir.join(FILE);
    let saved = (checkpoint::read(&env.disk(), &path).await).unwrap_or_default();
    let mut resumed =
        (saved.into_iter().next()).map(|(topic, index, at)| (topic.into(), index, at));
    loop {
        let (began, is_partial) = (env.instant(), resumed.is_some());
        let pass = ScrubPass {
            first: &first,
            due: began,
            saved: began,
            has_file: is_partial,
        };
        pass.run(resumed.take()).await;
        env.record(ReplicaEvent::ScrubPassEnded);
        let took = env.instant() - began;
        debug!("scrubbed every log in {took:.1?}");
        let interval = match is_partial {
            // What lies before the saved position has not been verified since the start.
            true => FIRST_DELAY,
            false => (took * INTERVAL_FACTOR).max(MIN_INTERVAL),
        };
        env.sleep(interval.min(max_interval)).await;
    }
}

struct ScrubPass<'a, E: Environment> {
    first: &'a ReplicaManager<E>,
    /// When the configured rate allows for the bytes read so far.
    due: Instant,
    saved: Instant,
    has_file: bool,
}

impl<E: Environment<Manager = ReplicaManager<E>>> ScrubPass<'_, E> {
    async fn run(mut self, resumed: Option<ScrubPosition>) {
        let (first_topic, first_index, first_offset) = resumed.unwrap_or_default();
        let (image, node) = (self.first.context.image(), self.first.context.node_id());
        let mut topics = Vec::from_iter(image.topics().filter(|it| it.name >= first_topic));
        topics.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        for topic in topics {
            let states = (0..).zip(&topic.partitions);
            for (index, _) in states.filter(|(_, state)| state.replicas.contains(&node)) {
                let from = match (&topic.name, index).cmp(&(&first_topic, first_index)) {
                    Ordering::Less => continue,
                    Ordering::Equal => first_offset,
                    Ordering::Greater => Offset(0),
                };
                let id = PartitionId {
                    topic: topic.id,
                    index,
                };
                self.scrub(id, &topic.name, from).await;
            }
        }
        if self.has_file {
            self.save(None).await;
        }
    }

    /// Stops where the log ends now, or a busy partition would hold up the pass for ever.
    async fn scrub(&mut self, id: PartitionId, name: &Arc<str>, mut from: Offset) {
        let (env, mut end) = (self.first.env(), None);
        while end.is_none_or(|end| from < end) {
            if env.instant() - self.saved >= SAVE_INTERVAL {
                self.save(Some((name.clone(), id.index, from))).await;
            }
            let is_first = end.is_none();
            let work = move |owner: Rc<ReplicaManager<E>>| async move {
                verify_step(&*owner.partition(id)?, from, is_first).await
            };
            let step = env.call_managers(Managers::OwnerOf(id), work).await.pop();
            let Some(step) = step.flatten() else {
                return;
            };
            self.pace(step.read_bytes).await;
            let Some((next, log_end)) = step.next else {
                return;
            };
            from = next;
            end.get_or_insert(log_end);
        }
    }

    async fn pace(&mut self, read_bytes: u64) {
        let (env, now) = (self.first.env(), self.first.env().instant());
        let rate = self.first.broker_config().log_scrub_bytes_per_second as f64;
        let cost = Duration::from_secs_f64(read_bytes.max(MIN_STEP_BYTES) as f64 / rate);
        // Time lost to a busy disk is not made up for.
        self.due = self.due.max(now - MIN_PAUSE) + cost;
        if self.due >= now + MIN_PAUSE {
            env.sleep(self.due - now).await;
        }
    }

    async fn save(&mut self, position: Option<ScrubPosition>) {
        let (env, path) = (
            self.first.env(),
            self.first.context.config.metadata_dir.join(FILE),
        );
        if let Err(error) =
            checkpoint::write(&env.disk(), &path, checkpoint::encode(position)).await
            && !error.is_disk_full()
        {
            warn!("cannot note how far the scrub has come: {error}");
        }
        (self.saved, self.has_file) = (env.instant(), true);
    }
}

/// `None` if the log is not open.
async fn verify_step<E: Environment>(
    partition: &Partition<E>,
    from: Offset,
    is_first: bool,
) -> Option<ScrubStep> {
    let log = partition.log().ok()?;
    if is_first && let Err(error) = log.verify_files_exist().await {
        partition.report_log_error(&error);
    }
    let from = from.max(log.log_start());
    let (read_bytes, next) = match log.verify(from, STEP_BYTES).await {
        Ok(Some(verified)) => {
            let read_bytes = verified.range.length as u64;
            partition.env().record(ReplicaEvent::Scrubbed(read_bytes));
            (read_bytes, Some(verified.end))
        }
        Ok(None) | Err(ReadError::OutOfRange) => (0, None),
        Err(ReadError::Storage(error)) => {
            // The scrub goes on behind the hole, so it has to know where that ends.
            if let LogError::Damaged(damage) = &error {
                let _ = log.map_holes(damage).await;
            } else if !matches!(error, LogError::Closed) {
                warn!("cannot scrub {partition}: {error}");
            }
            partition.report_log_error(&error);
            let next = Some(log.end_of_fault(from)).filter(|next| *next > from);
            (STEP_BYTES, next)
        }
    };
    Some(ScrubStep {
        read_bytes,
        next: next.map(|next| (next, log.log_end())),
    })
}

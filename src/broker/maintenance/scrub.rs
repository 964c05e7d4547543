//! Checks every stored batch of the broker, one partition after another, at a steady pace.
//!
//! It runs on the first shard, and each step on the partition's owner. Where it has come to is
//! written down, so that a broker that is restarted often still gets to its last partition.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tracing::{debug, warn};

use crate::broker::partition::Partition;
use crate::broker::shard::Shard;
use crate::broker::watch::Event;
use crate::protocol::{ErrorCode, Offset};
use crate::runtime::{self, RingDisk};
use crate::storage::{LogError, ReadError, checkpoint};

const FILE: &str = "scrub-offset-checkpoint";
const FIRST_REST: Duration = Duration::from_secs(1);
const LEAST_REST: Duration = Duration::from_secs(15);
/// So many times as long as a pass took, up to `log.scrub.interval.ms`.
const REST_FACTOR: u32 = 20;
const SAVE_INTERVAL: Duration = Duration::from_secs(2);
const STEP_BYTES: u64 = 1 << 20;
/// What a step counts for, however little it reads.
const LEAST_STEP_BYTES: u64 = 8 << 10;
/// A shorter pause is saved up, since it would cost more than it is worth.
const LEAST_PAUSE: Duration = Duration::from_millis(20);

/// A topic's name, a partition's index, and the first offset that is still to be checked.
type Cursor = (Arc<str>, i32, Offset);

struct Step {
    read_bytes: u64,
    /// Where to go on, and the log's end. `None` if nothing is left.
    next: Option<(Offset, Offset)>,
}

pub(super) async fn run(shard: Rc<Shard>) {
    let longest_rest = Duration::from_millis(shard.config().log_scrub_interval_ms);
    runtime::sleep(FIRST_REST.min(longest_rest)).await;
    let path = shard.node.data_dir.join(FILE);
    let saved = checkpoint::read(&RingDisk, &path).await.unwrap_or_default();
    let mut resumed =
        (saved.into_iter().next()).map(|(topic, index, at)| (topic.into(), index, at));
    loop {
        let began = Instant::now();
        let is_partial = resumed.is_some();
        Pass::new(&shard, is_partial).run(resumed.take()).await;
        Event::Scrubbed.count();
        debug!("scrubbed every log in {:.1?}", began.elapsed());
        let rest = (began.elapsed() * REST_FACTOR).max(LEAST_REST);
        // What lies before the cursor has not been seen since the start.
        runtime::sleep(if is_partial { FIRST_REST } else { rest }.min(longest_rest)).await;
    }
}

struct Pass<'a> {
    shard: &'a Rc<Shard>,
    /// When the bytes read so far are due.
    due: Instant,
    saved: Instant,
    has_file: bool,
}

impl<'a> Pass<'a> {
    fn new(shard: &'a Rc<Shard>, has_file: bool) -> Self {
        Self {
            shard,
            due: Instant::now(),
            saved: Instant::now(),
            has_file,
        }
    }

    async fn run(mut self, resumed: Option<Cursor>) {
        let (first_topic, first_index, first_offset) = resumed.unwrap_or_default();
        let topics = self
            .shard
            .view()
            .topics
            .values()
            .cloned()
            .collect::<Vec<_>>();
        let mut topics =
            Vec::from_iter(topics.into_iter().filter(|it| it.topic.name >= first_topic));
        topics.sort_unstable_by(|a, b| a.topic.name.cmp(&b.topic.name));
        for hosted in topics {
            let name = &hosted.topic.name;
            let indexes = (0..).zip(hosted.owners.iter());
            for (index, _) in indexes.filter(|(_, owner)| owner.is_some()) {
                let from = match (name, index).cmp(&(&first_topic, first_index)) {
                    std::cmp::Ordering::Less => continue,
                    std::cmp::Ordering::Equal => first_offset,
                    std::cmp::Ordering::Greater => Offset(0),
                };
                self.scrub((name.clone(), index, from)).await;
            }
        }
        if self.has_file {
            self.save(None).await;
        }
    }

    /// Up to where the log ends now, or a busy one would hold the pass up for ever.
    async fn scrub(&mut self, mut cursor: Cursor) {
        let mut end = None;
        while end.is_none_or(|end| cursor.2 < end) {
            let Ok(route) = self.shard.view().route(&cursor.0, cursor.1) else {
                return;
            };
            if self.saved.elapsed() >= SAVE_INTERVAL {
                self.save(Some(cursor.clone())).await;
            }
            let is_first = end.is_none();
            let work = move |partition, from| step(partition, from, is_first);
            let stepped = self.shard.on_partitions(vec![(route, cursor.2)], work);
            let Some(Ok(step)) = stepped.await.pop() else {
                return;
            };
            self.pace(step.read_bytes).await;
            let Some((next, log_end)) = step.next else {
                return;
            };
            cursor.2 = next;
            end.get_or_insert(log_end);
        }
    }

    async fn pace(&mut self, read_bytes: u64) {
        let rate = self.shard.config().log_scrub_bytes_per_second as f64;
        let cost = Duration::from_secs_f64(read_bytes.max(LEAST_STEP_BYTES) as f64 / rate);
        // Time lost to a busy disk is not made up for.
        self.due = self.due.max(Instant::now() - LEAST_PAUSE) + cost;
        if self.due >= Instant::now() + LEAST_PAUSE {
            runtime::sleep_until(self.due).await;
        }
    }

    async fn save(&mut self, cursor: Option<Cursor>) {
        let path = self.shard.node.data_dir.join(FILE);
        if let Err(error) = checkpoint::write(&RingDisk, &path, cursor).await
            && !error.is_disk_full()
        {
            warn!("cannot note how far the scrub has come: {error}");
        }
        (self.saved, self.has_file) = (Instant::now(), true);
    }
}

async fn step(partition: Rc<Partition>, from: Offset, is_first: bool) -> Result<Step, ErrorCode> {
    let log = partition.log()?;
    if is_first && let Err(fault) = log.verify_files_exist().await {
        partition.notice_fault(&fault);
    }
    let from = from.max(log.log_start());
    let (read_bytes, next) = match log.verify(from, STEP_BYTES).await {
        Ok(Some(verified)) => (verified.range.length as u64, Some(verified.end)),
        Ok(None) | Err(ReadError::OutOfRange) => (0, None),
        Err(ReadError::Storage(fault)) => {
            // The scrub goes on behind the hole, so it has to know where that ends.
            if let LogError::Damaged(damage) = &fault {
                let _ = log.map_holes(damage).await;
            } else if !matches!(fault, LogError::Closed) {
                warn!("cannot scrub {partition}: {fault}");
            }
            partition.notice_fault(&fault);
            (
                STEP_BYTES,
                Some(log.end_of_fault(from)).filter(|next| *next > from),
            )
        }
    };
    Ok(Step {
        read_bytes,
        next: next.map(|next| (next, log.log_end())),
    })
}

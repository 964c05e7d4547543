//! The blocking low-level consumer: an engine that the caller's thread drives.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, Instant};

use super::background::deadline_after;
use super::engine::{ConsumerEngine, Poller};
use super::{ConsumerConfig, Error, OffsetJump, Position, Record, TopicPartition};

/// How often sockets are polled while buffered records are returned, so that the next response has
/// arrived when the buffer runs out.
pub(super) const SOCKET_CHECK_INTERVAL: Duration = Duration::from_micros(500);
/// A partition can end on a transaction marker, which ends no wait for a record.
const END_CHECK_INTERVAL: Duration = Duration::from_millis(5);

/// Reads the partitions that it is told to, and leaves the keeping of offsets to its caller.
///
/// It starts no thread. It follows leader changes and outlasts broker restarts by itself. Its
/// [isolation level](ConsumerConfig::isolation_level) decides whether it reads aborted transactions.
pub struct Consumer {
    pub(super) engine: ConsumerEngine,
    pub(super) poller: Poller,
    checked_at: Instant,
}

impl Consumer {
    /// Connects. It fails if none of the bootstrap servers answers.
    pub fn connect(config: ConsumerConfig) -> Result<Self, Error> {
        let mut poller = Poller::new()?;
        let mut engine = ConsumerEngine::new(&mut poller, config)?;
        engine.bootstrap(&mut poller)?;
        Ok(Self {
            engine,
            poller,
            checked_at: Instant::now(),
        })
    }

    /// Asks how many partitions a topic has. It fails if there is no such topic.
    pub fn partition_count(&mut self, topic: &str) -> Result<i32, Error> {
        self.engine.count_partitions(&mut self.poller, topic)
    }

    /// Adds a partition to those that are read. It fails if there is no such partition.
    ///
    /// A position other than an offset is looked up by the next [`poll`](Self::poll) or
    /// [`position`](Self::position).
    pub fn assign(&mut self, topic: &str, partition: i32, from: Position) -> Result<(), Error> {
        self.engine
            .require_partition(&mut self.poller, topic, partition)?;
        self.engine.assign(topic, partition, from);
        Ok(())
    }

    /// Stops reading a partition, and drops what is buffered for it.
    pub fn unassign(&mut self, topic: &str, partition: i32) {
        self.engine.unassign(topic, partition);
    }

    /// The partitions that are read, in order.
    pub fn assignment(&self) -> Vec<TopicPartition> {
        self.engine.assignment()
    }

    /// Moves within an assigned partition. No record from before the move is returned after it.
    pub fn seek(&mut self, topic: &str, partition: i32, to: Position) -> Result<(), Error> {
        self.engine.require_assigned(topic, partition)?;
        self.engine.assign(topic, partition, to);
        Ok(())
    }

    /// The offset to resume an assigned partition from. It waits for a pending lookup.
    pub fn position(&mut self, topic: &str, partition: i32) -> Result<i64, Error> {
        self.engine.require_assigned(topic, partition)?;
        self.engine
            .await_position(&mut self.poller, topic, partition)
    }

    /// The next record, or `None` if `timeout` passes without one. Records are fetched in bulk and
    /// ahead of need, so most calls return at once.
    ///
    /// An error that names a [partition](Error::partition) stops that partition until the next
    /// [`seek`](Self::seek). The others go on. A [damaged](super::ErrorKind::Corrupt) batch is
    /// reported once and then fetched again, so its partition goes on once the broker has mended it.
    pub fn poll(&mut self, timeout: Duration) -> Result<Option<Record<'_>>, Error> {
        match self.await_record(timeout, |_, _| Ok(Some(Duration::MAX)))? {
            true => self.engine.take_record().map(Some),
            false => Ok(None),
        }
    }

    /// The error that keeps some partition from being read, such as a broker that is down or a
    /// corrupt batch. The consumer keeps retrying, and meanwhile [`poll`](Self::poll) returns
    /// nothing from that partition.
    pub fn obstacle(&self) -> Option<Error> {
        self.engine.obstacle()
    }

    /// The oldest report, not yet taken, that a position was moved other than by reading or
    /// [`seek`](Self::seek). It is there before the first record after the jump is returned.
    /// Each is also logged as a warning through `tracing`.
    pub fn take_jump(&mut self) -> Option<OffsetJump> {
        self.engine.take_jump()
    }

    /// Connects a consumer that reads only up to `ends`, or to the end of the batch that holds one.
    pub(crate) fn connect_until(
        mut config: ConsumerConfig,
        ends: BTreeMap<TopicPartition, i64>,
    ) -> Result<Self, Error> {
        config.expect_no_new_records();
        let mut consumer = Self::connect(config)?;
        consumer.stop_at(ends);
        Ok(consumer)
    }

    /// Like [`assign`](Self::assign) for each, with one metadata request for all.
    pub(crate) fn assign_all<'a>(
        &mut self,
        starts: impl Iterator<Item = (&'a TopicPartition, Position)> + Clone,
    ) -> Result<(), Error> {
        self.engine.assign_all(&mut self.poller, starts)
    }

    /// Whether there is a record to [take](Self::take_record). With `has_end`, it does not wait once
    /// every partition has ended.
    pub(crate) fn await_record_or_end(
        &mut self,
        timeout: Duration,
        has_end: bool,
    ) -> Result<bool, Error> {
        let mut await_record = |wait| {
            let found = self.await_record(wait, |_, _| Ok(Some(Duration::MAX)))?;
            Ok::<_, Error>((found, !found && has_end && self.has_ended()))
        };
        let deadline = deadline_after(Instant::now(), timeout);
        let mut wait = if has_end { Duration::ZERO } else { timeout };
        loop {
            let (found, has_ended) = await_record(wait)?;
            if found || has_ended {
                return Ok(found);
            }
            match deadline.checked_duration_since(Instant::now()) {
                Some(left) => wait = left.min(END_CHECK_INTERVAL),
                None => return Ok(false),
            }
        }
    }

    pub(crate) fn take_record(&mut self) -> Result<Record<'_>, Error> {
        self.engine.take_record()
    }

    /// Returns no records from these offsets on. Call before assigning any partition.
    pub(crate) fn stop_at(&mut self, ends: BTreeMap<TopicPartition, i64>) {
        self.engine.stop_at(ends);
    }

    /// Whether every assigned partition has got to its end.
    pub(crate) fn has_ended(&self) -> bool {
        self.engine.has_ended()
    }

    /// Whether there is a record to take. `between` runs before every check for one, and returns the
    /// longest wait that it allows, or `None` to give up.
    pub(super) fn await_record(
        &mut self,
        timeout: Duration,
        mut between: impl FnMut(&mut ConsumerEngine, Instant) -> Result<Option<Duration>, Error>,
    ) -> Result<bool, Error> {
        let mut now = Instant::now();
        let deadline = deadline_after(now, timeout);
        let mut has_waited = now >= self.checked_at + SOCKET_CHECK_INTERVAL;
        if has_waited {
            self.poller.wait(Duration::ZERO)?;
            self.checked_at = now;
        }
        loop {
            let Some(allowed) = between(&mut self.engine, now)? else {
                return Ok(false);
            };
            self.engine.drive(&mut self.poller, now);
            let found = self.engine.has_record()?;
            // Finishing a reply makes room for another fetch.
            self.engine.drive(&mut self.poller, now);
            if found || has_waited && now >= deadline {
                return Ok(found);
            }
            self.poller
                .wait(allowed.min(deadline.saturating_duration_since(now)))?;
            now = Instant::now();
            (has_waited, self.checked_at) = (true, now);
        }
    }
}

impl fmt::Debug for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Consumer")
            .field("assignment", &self.assignment())
            .finish_non_exhaustive()
    }
}

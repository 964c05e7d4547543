//! The blocking producer: an engine, and a background thread that drives it.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::background::{Background, BackgroundTask};
use super::engine::{Poller, ProducerEngine, QueuedRecord, SendError};
use super::{Error, ProducerConfig, ProducerRecord};

/// For each piece of a batch, the index of its first record, and that record's offset or the failure.
/// Only a batch that was split has several.
type Pieces = Vec<(usize, Result<Option<i64>, Error>)>;

/// Shared by the deliveries of all records of a batch, and set once its last piece has an outcome.
type Outcome = Arc<OnceLock<Pieces>>;

pub(super) struct ProducerShared {
    pub engine: ProducerEngine,
    /// By batch, with the pieces that have been reported so far.
    outcomes: BTreeMap<u64, (Outcome, Pieces)>,
    /// The first failure since the last flush.
    failure: Option<Error>,
}

impl BackgroundTask for ProducerShared {
    fn drive(&mut self, poller: &mut Poller, now: Instant) {
        self.engine.drive(poller, now);
        self.engine.take_acks(|ack| {
            if let Err(error) = &ack.result {
                self.failure.get_or_insert_with(|| error.clone());
            }
            if let Entry::Occupied(mut pending) = self.outcomes.entry(ack.batch) {
                pending.get_mut().1.push((ack.first_record, ack.result));
                if ack.is_last_piece {
                    let (outcome, pieces) = pending.remove();
                    outcome.get_or_init(|| pieces);
                }
            }
        });
    }

    fn due(&self) -> Instant {
        self.engine.due()
    }
}

/// Writes records to topics. Threads can share one.
///
/// [`send`](Self::send) only queues a record. A thread of the producer's own batches, compresses,
/// sends and retries. With the default settings, the records of one partition are written in the
/// order of sending and at most once, whatever happens to connections and leaders.
///
/// Dropping it waits for what is queued, like [`flush`](Self::flush), but cannot report a failure.
pub struct Producer {
    pub(super) background: Background<ProducerShared>,
    delivery_timeout: Duration,
}

impl Producer {
    /// Connects. It fails if none of the bootstrap servers answers.
    pub fn connect(config: ProducerConfig) -> Result<Self, Error> {
        let mut poller = Poller::new()?;
        Self::start(ProducerEngine::new(&mut poller, config)?, poller)
    }

    pub(super) fn start(mut engine: ProducerEngine, mut poller: Poller) -> Result<Self, Error> {
        engine.bootstrap(&mut poller)?;
        let delivery_timeout = engine.delivery_timeout();
        let state = ProducerShared {
            engine,
            outcomes: BTreeMap::new(),
            failure: None,
        };
        Ok(Self {
            background: Background::start("hayase-producer", state, poller)?,
            delivery_timeout,
        })
    }

    /// Queues a record. It blocks only while the topic is looked up or the buffer is full.
    ///
    /// The partition is the record's own; else the [`Partitioner`](super::Partitioner)'s choice;
    /// else [`partition_for_key`](super::partition_for_key); else the next in turn of those that
    /// have a leader.
    ///
    /// After an error the record is not queued. Later failures are reported by the [`Delivery`],
    /// which may be dropped, and by [`flush`](Self::flush).
    pub fn send(&self, topic: &str, record: ProducerRecord<'_>) -> Result<Delivery, Error> {
        let queued = self.background.until(self.delivery_timeout, |state, now| {
            let topic = state.engine.topic(topic);
            match state.engine.send(topic, &record, 0, now) {
                Ok(QueuedRecord {
                    partition,
                    batch,
                    index,
                }) => {
                    let outcome = Arc::clone(&state.outcomes.entry(batch).or_default().0);
                    Some(Ok(Delivery {
                        outcome,
                        partition,
                        index,
                    }))
                }
                Err(SendError::Busy) => None,
                Err(SendError::Failed(error)) => Some(Err(error)),
            }
        });
        queued.unwrap_or_else(|| {
            Err(self
                .background
                .with(|state| Error::timeout("queueing a record", state.engine.last_error())))
        })
    }

    /// Whether the topic was missing and has been created, since the last call.
    pub(crate) fn take_creation(&self, topic: &str) -> bool {
        self.with_engine(|engine| engine.take_creation(topic))
    }

    pub(super) fn with_engine<T>(&self, change: impl FnOnce(&mut ProducerEngine) -> T) -> T {
        self.background.with(|state| change(&mut state.engine))
    }

    /// Sends all that is queued without lingering, and waits for the outcomes. It returns the
    /// first failure of any record since the last flush.
    pub fn flush(&self) -> Result<(), Error> {
        let below = self.with_engine(ProducerEngine::flush);
        // Every batch has its outcome within the delivery and request timeouts.
        let failure = self.background.until(Duration::MAX, |state, _| {
            let done = state.outcomes.range(..below).next().is_none();
            done.then(|| state.failure.take())
        });
        failure.flatten().map_or(Ok(()), Err)
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        // Deliveries still learn of failures.
        let _ = self.flush();
    }
}

impl fmt::Debug for Producer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Producer").finish_non_exhaustive()
    }
}

/// The future outcome of one record.
#[derive(Clone, Debug)]
pub struct Delivery {
    outcome: Outcome,
    partition: i32,
    index: usize,
}

impl Delivery {
    /// Waits until the record is acknowledged or has failed. After a failure,
    /// [`Error::outcome_unknown`] says whether it may be in the log all the same.
    pub fn wait(&self) -> Result<Receipt, Error> {
        let pieces = self.outcome.wait();
        let (first_record, result) = &pieces[pieces.partition_point(|it| it.0 <= self.index) - 1];
        Ok(Receipt {
            partition: self.partition,
            offset: (result.clone()?).map(|first| first + (self.index - first_record) as i64),
        })
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        self.outcome.get().is_some()
    }
}

/// Where a record was written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Receipt {
    /// Its partition.
    pub partition: i32,
    /// Its offset, if the broker said. With [`Acks::None`](super::Acks::None) it never does.
    pub offset: Option<i64>,
}

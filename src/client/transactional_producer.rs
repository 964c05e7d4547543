//! The blocking producer with transactions.

use std::fmt;
use std::time::Duration;

use super::engine::{GroupOffsets, OffsetAndEpoch, Poller, ProducerEngine};
use super::{
    Delivery, Error, GroupConsumer, Producer, ProducerRecord, TopicPartition, TransactionalConfig,
};

/// Writes records, and commits a group's offsets, all together or not at all. Consumers see that
/// with [`IsolationLevel::ReadCommitted`](super::IsolationLevel::ReadCommitted).
///
/// ```no_run
/// use hayase::client::{ProducerRecord, TransactionalConfig, TransactionalProducer};
///
/// let config = TransactionalConfig::new("127.0.0.1:9092", "transfers-1");
/// let mut producer = TransactionalProducer::connect(config)?;
/// let transaction = producer.begin()?;
/// transaction.send("debits", ProducerRecord::new().value("10"))?;
/// transaction.send("credits", ProducerRecord::new().value("10"))?;
/// transaction.commit()?;
/// # Ok::<(), hayase::client::Error>(())
/// ```
pub struct TransactionalProducer {
    producer: Producer,
}

impl TransactionalProducer {
    /// Connects, fences any earlier producer with the same transactional id, and waits until that
    /// producer's last transaction has ended.
    pub fn connect(config: TransactionalConfig) -> Result<Self, Error> {
        let mut poller = Poller::new()?;
        let engine = ProducerEngine::transactional(&mut poller, config)?;
        let connected = Self {
            producer: Producer::start(engine, poller)?,
        };
        connected.await_outcome()?;
        Ok(connected)
    }

    /// Begins a transaction, which sends nothing yet. It fails if this producer has been fenced, or
    /// could not end its last transaction. Only a new one can then go on.
    pub fn begin(&mut self) -> Result<Transaction<'_>, Error> {
        self.producer
            .with_engine(|engine| engine.check_transaction())?;
        Ok(Transaction {
            owner: self,
            has_ended: false,
        })
    }

    fn await_outcome(&self) -> Result<(), Error> {
        // Every step ends within the delivery and request timeouts.
        let outcome = (self.producer.background).until(Duration::MAX, |state, _| {
            state.engine.take_transaction_outcome()
        });
        outcome.unwrap_or_else(|| Err(Error::timeout("waiting for the coordinator", None)))
    }
}

impl fmt::Debug for TransactionalProducer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TransactionalProducer")
            .finish_non_exhaustive()
    }
}

/// An open transaction. Threads can share one. Dropping it aborts it.
#[derive(Debug)]
pub struct Transaction<'a> {
    owner: &'a TransactionalProducer,
    has_ended: bool,
}

impl Transaction<'_> {
    /// As [`Producer::send`]. After any error, here or in a [`Delivery`], the transaction can no
    /// longer commit.
    pub fn send(&self, topic: &str, record: ProducerRecord<'_>) -> Result<Delivery, Error> {
        self.or_fail(self.owner.producer.send(topic, record))
    }

    /// Makes the commit of all that `consumer` has polled a part of the transaction. The transaction
    /// fails if the member has lost partitions since it polled those records; then call
    /// [`GroupConsumer::rewind`]. Its `auto_commit` must be `None`.
    pub fn send_positions(&self, consumer: &mut GroupConsumer) -> Result<(), Error> {
        self.add_offsets(self.or_fail(consumer.group_offsets())?)
    }

    /// Makes the commit of these offsets a part of the transaction, for a group without members.
    /// Each is the offset of the next record to read.
    pub fn send_offsets(
        &self,
        group: &str,
        offsets: &[(TopicPartition, i64)],
    ) -> Result<(), Error> {
        self.add_offsets(GroupOffsets {
            group: group.to_owned(),
            member_id: String::new(),
            generation: -1,
            offsets: OffsetAndEpoch::without_epochs(offsets),
        })
    }

    fn add_offsets(&self, offsets: GroupOffsets) -> Result<(), Error> {
        (self.owner.producer).with_engine(|engine| engine.send_offsets(offsets))
    }

    fn or_fail<T>(&self, result: Result<T, Error>) -> Result<T, Error> {
        let producer = &self.owner.producer;
        result.inspect_err(|error| producer.with_engine(|engine| engine.fail_transaction(error)))
    }

    /// Sends all that is queued, and commits. After an error nothing is committed, unless
    /// [`Error::outcome_unknown`] says that all of it may be.
    pub fn commit(mut self) -> Result<(), Error> {
        self.end(true)
    }

    /// Aborts. Records that are still queued are sent first.
    pub fn abort(mut self) -> Result<(), Error> {
        self.end(false)
    }

    fn end(&mut self, commits: bool) -> Result<(), Error> {
        self.has_ended = true;
        (self.owner.producer).with_engine(|engine| engine.end_transaction(commits));
        self.owner.await_outcome()
    }
}

impl Drop for Transaction<'_> {
    fn drop(&mut self) {
        if !self.has_ended {
            // The next `begin` reports a failure.
            let _ = self.end(false);
        }
    }
}

//! The three ways in which `hayase consume` reads, behind one interface.

use std::io::{self, Write};
use std::time::Duration;

use crate::cli::output::Output;
use crate::client::{
    AcknowledgeType, Error, GroupConsumer, OffsetJump, Record, RecordLock, ShareConsumer,
};
use crate::tools::range::{Polled, RangeReader};

pub(super) enum AnyConsumer {
    Partitions(RangeReader),
    Group(GroupConsumer),
    Share(ShareWorker),
}

pub(super) struct ShareWorker {
    consumer: ShareConsumer,
    /// Of the records that were polled, and may still be in the output buffer.
    locks: Vec<RecordLock>,
    /// With `--count`, the records still wanted. Any more would be released, at the cost of one of
    /// their delivery attempts.
    wanted: Option<u64>,
    max_records: usize,
}

impl ShareWorker {
    pub fn new(consumer: ShareConsumer, wanted: Option<u64>, max_records: usize) -> Self {
        Self {
            consumer,
            locks: Vec::new(),
            wanted,
            max_records,
        }
    }

    fn poll(&mut self, timeout: Duration) -> Result<Option<Record<'_>>, Error> {
        if let Some(wanted) = self.wanted {
            (self.consumer).set_max_records(wanted.clamp(1, self.max_records as u64) as usize);
        }
        Ok(self.consumer.poll(timeout)?.map(|acquired| {
            let record = *acquired;
            self.locks.push(acquired.into_lock());
            self.wanted = self.wanted.map(|wanted| wanted.saturating_sub(1));
            record
        }))
    }

    fn accept_polled(&mut self) {
        for lock in self.locks.drain(..) {
            self.consumer.acknowledge(lock, AcknowledgeType::Accept);
        }
    }
}

impl AnyConsumer {
    pub fn poll(&mut self, timeout: Duration) -> Result<Polled<'_>, Error> {
        let record = match self {
            Self::Partitions(reader) => return reader.poll(timeout),
            Self::Group(consumer) => consumer.poll(timeout)?,
            Self::Share(worker) => worker.poll(timeout)?,
        };
        Ok(record.map_or(Polled::Idle, Polled::Record))
    }

    /// Accepts a share group's records before the next fetch, so that the acknowledgements ride on it.
    pub fn accept_before_fetching(&mut self, out: &mut Output) -> io::Result<()> {
        if let Self::Share(worker) = self
            && !worker.consumer.has_buffered()
        {
            out.flush()?;
            worker.accept_polled();
        }
        Ok(())
    }

    /// The output must have been flushed.
    pub fn commit(&mut self) -> Result<(), Error> {
        match self {
            Self::Partitions(_) => Ok(()),
            Self::Group(consumer) => consumer.commit(),
            Self::Share(worker) => {
                worker.accept_polled();
                worker.consumer.commit()
            }
        }
    }

    pub fn obstacle(&self) -> Option<Error> {
        match self {
            Self::Partitions(consumer) => consumer.obstacle(),
            Self::Group(consumer) => consumer.obstacle(),
            Self::Share(worker) => worker.consumer.obstacle(),
        }
    }

    pub fn take_jump(&mut self) -> Option<OffsetJump> {
        match self {
            Self::Partitions(consumer) => consumer.take_jump(),
            Self::Group(consumer) => consumer.take_jump(),
            Self::Share(_) => None,
        }
    }

    /// A reader of partitions says so in [`Self::poll`] instead.
    pub fn has_group_ended(&self) -> bool {
        matches!(self, Self::Group(consumer) if consumer.has_ended())
    }

    /// How many offsets there are to read, if that is known.
    pub fn offset_count(&self) -> Option<u64> {
        match self {
            Self::Partitions(reader) => reader.offset_count(),
            _ => None,
        }
    }
}

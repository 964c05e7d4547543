//! The blocking share consumer: a fetcher on its caller's thread, and a group member on a thread of
//! its own.

use std::collections::VecDeque;
use std::fmt;
use std::time::{Duration, Instant};

use super::background::{Background, BackgroundTask, deadline_after};
use super::consumer::SOCKET_CHECK_INTERVAL;
use super::engine::share::{self, AcknowledgementOutcome, ShareFetcher, ShareMember};
use super::engine::{Poller, PollerWaker};
use super::group_consumer::LEAVE_TIMEOUT;
use super::{
    AcknowledgeType, Error, FailedAcknowledgement, RecordLock, ShareConfig, ShareRecord,
    TopicPartition,
};

const MAX_QUEUED_FAILURES: usize = 10_000;

struct MemberShared {
    member: ShareMember,
    reader: PollerWaker,
}

impl BackgroundTask for MemberShared {
    fn drive(&mut self, poller: &mut Poller, now: Instant) {
        self.member.drive(poller, now);
        if self.member.needs_reader() {
            self.reader.wake();
        }
    }

    fn due(&self) -> Instant {
        self.member.due()
    }
}

/// Takes records from topics as from a queue, as a member of a share group (KIP-932). Any number of
/// members can read one partition, and each record goes to one of them at a time, in no fixed order.
///
/// Delivery is at least once: a record comes again unless it is [acknowledged](Self::acknowledge)
/// within the group's lock duration. Where the group starts, and whether it reads aborted
/// transactions, are [settings of the group](super::Admin::alter_group_config).
///
/// ```no_run
/// use std::time::Duration;
///
/// use hayase::client::{AcknowledgeType, ShareConfig, ShareConsumer};
///
/// let mut worker = ShareConsumer::connect(ShareConfig::new("127.0.0.1:9092", "mailers"))?;
/// worker.subscribe(["mail"])?;
/// while let Some(record) = worker.poll(Duration::from_secs(30))? {
///     println!("attempt {}: {:?}", record.delivery_count(), record.value());
///     let lock = record.into_lock();
///     worker.acknowledge(lock, AcknowledgeType::Accept);
/// }
/// worker.close()?;
/// # Ok::<(), hayase::client::Error>(())
/// ```
pub struct ShareConsumer {
    fetcher: ShareFetcher,
    poller: Poller,
    checked_at: Instant,
    background: Background<MemberShared>,
    /// A long poll still resets the `max_poll_interval` timer this often.
    check_in_interval: Duration,
    /// A request may have to wait for a long-polling ShareFetch, and then for its own response.
    settle_timeout: Duration,
    failures: VecDeque<FailedAcknowledgement>,
    /// Since the last commit.
    first_failure: Option<Error>,
    failed_renewals: Vec<AcknowledgementOutcome>,
    is_closed: bool,
}

impl ShareConsumer {
    /// Connects. It fails if none of the bootstrap servers answers.
    pub fn connect(config: ShareConfig) -> Result<Self, Error> {
        let (mut poller, mut member_poller) = (Poller::new()?, Poller::new()?);
        let (member, mut fetcher) =
            share::engines(&mut poller, Some(&mut member_poller), config.clone())?;
        fetcher.bootstrap(&mut poller)?;
        let reader = poller.waker();
        let state = MemberShared { member, reader };
        Ok(Self {
            fetcher,
            poller,
            checked_at: Instant::now(),
            background: Background::start("hayase-share", state, member_poller)?,
            check_in_interval: config.max_poll_interval / 2,
            settle_timeout: config.fetch_max_wait + 2 * config.connection.request_timeout,
            failures: VecDeque::new(),
            first_failure: None,
            failed_renewals: Vec::new(),
            is_closed: false,
        })
    }

    /// Replaces the topics to read. The next [`poll`](Self::poll) joins the group with them. A
    /// topic that does not exist is read once it does. Records already acquired are still returned.
    pub fn subscribe(
        &mut self,
        topics: impl IntoIterator<Item: Into<String>>,
    ) -> Result<(), Error> {
        let topics = topics.into_iter().map(Into::into).collect();
        self.fetcher.subscribe(&topics)?;
        self.background.with(|state| state.member.subscribe(topics));
        Ok(())
    }

    /// The next record, or `None` if `timeout` passes without one. Once all acquired records have
    /// been returned, it acquires up to [`max_records`](ShareConfig::max_records) more from each
    /// leader. After any error, polling can go on.
    pub fn poll(&mut self, timeout: Duration) -> Result<Option<ShareRecord<'_>>, Error> {
        if !self.await_record(timeout)? {
            return Ok(None);
        }
        let (record, acquisition, delivery_count) = self.fetcher.take_record();
        Ok(Some(ShareRecord {
            record,
            acquisition,
            delivery_count,
        }))
    }

    fn await_record(&mut self, timeout: Duration) -> Result<bool, Error> {
        let mut now = Instant::now();
        let deadline = deadline_after(now, timeout);
        let mut has_waited = now >= self.checked_at + SOCKET_CHECK_INTERVAL;
        if has_waited {
            self.poller.wait(Duration::ZERO)?;
            self.checked_at = now;
        }
        self.fetcher.set_fetching(true);
        loop {
            (self.background).with(|state| state.member.check_in(&mut self.fetcher, now));
            self.drive(now);
            if self.fetcher.has_record(now)? {
                return Ok(true);
            }
            // The buffer may only now have turned out to be empty.
            self.drive(now);
            if has_waited && now >= deadline {
                return Ok(false);
            }
            let left = deadline.saturating_duration_since(now);
            self.poller.wait(match self.fetcher.has_buffered() {
                true => Duration::ZERO,
                false => left.min(self.check_in_interval),
            })?;
            now = Instant::now();
            (has_waited, self.checked_at) = (true, now);
        }
    }

    fn drive(&mut self, now: Instant) {
        self.fetcher.drive(&mut self.poller, now);
        self.collect_failures();
    }

    fn collect_failures(&mut self) {
        while let Some(outcome) = self.fetcher.take_outcome() {
            match &outcome.result {
                Err(_) if outcome.is_renewal() => self.failed_renewals.push(outcome),
                // The caller did not make these, and the offsets come again.
                Err(_) if outcome.is_gap() => {}
                Err(error) => {
                    self.first_failure.get_or_insert_with(|| error.clone());
                    if self.failures.len() == MAX_QUEUED_FAILURES {
                        self.failures.pop_front();
                    }
                    self.failures.push_back(FailedAcknowledgement {
                        offsets: outcome.offsets(),
                        error: error.clone(),
                    });
                }
                Ok(()) => {}
            }
        }
    }

    /// Drives the fetcher, without acquiring more, until `is_done`.
    fn settle(
        &mut self,
        timeout: Duration,
        is_done: fn(&ShareFetcher) -> bool,
    ) -> Result<(), Error> {
        self.fetcher.set_fetching(false);
        self.poller.wait(Duration::ZERO)?;
        let deadline = Instant::now() + timeout;
        loop {
            let now = Instant::now();
            self.drive(now);
            if is_done(&self.fetcher) {
                return Ok(());
            }
            if now >= deadline {
                let error = Error::timeout("acknowledging", self.fetcher.obstacle().as_ref());
                return Err(error.with_outcome_unknown(true));
            }
            self.poller.wait(deadline - now)?;
        }
    }

    /// Says what becomes of a record, without waiting. The acknowledgement rides on the next fetch,
    /// or is sent by a later [`poll`](Self::poll) once it is 100 ms old, or by
    /// [`commit`](Self::commit).
    pub fn acknowledge(&mut self, lock: RecordLock, kind: AcknowledgeType) {
        (self.fetcher).acknowledge(&lock.acquisition, lock.offset, kind);
        self.collect_failures();
    }

    /// Sends all acknowledgements, and waits for the answers. The error is the first failure since
    /// the last commit. After `Ok`, no record that was accepted or rejected since then comes again.
    pub fn commit(&mut self) -> Result<(), Error> {
        self.fetcher.commit();
        self.settle(self.settle_timeout, ShareFetcher::is_settled)?;
        self.first_failure.take().map_or(Ok(()), Err)
    }

    /// The oldest failure that has not been taken, of the last 10,000.
    pub fn take_failure(&mut self) -> Option<FailedAcknowledgement> {
        self.failures.pop_front()
    }

    /// Restarts the timers of `locks`, for records that take longer than the
    /// [lock duration](Self::lock_duration), and waits for the answers. The error is the first
    /// failure. It needs Kafka 4.2.
    pub fn renew<'a>(
        &mut self,
        locks: impl IntoIterator<Item = &'a mut RecordLock>,
    ) -> Result<(), Error> {
        let locks = Vec::from_iter(locks);
        self.failed_renewals.clear();
        for lock in &locks {
            self.fetcher.renew(&lock.acquisition, lock.offset);
        }
        self.fetcher.commit();
        self.settle(self.settle_timeout, ShareFetcher::is_settled)?;
        let (now, failed) = (Instant::now(), std::mem::take(&mut self.failed_renewals));
        for lock in locks {
            if let Some(duration) = self.lock_duration()
                && !(failed.iter()).any(|it| it.covers(&lock.acquisition, lock.offset))
            {
                lock.acquisition.expires_at = now + duration;
            }
        }
        failed.into_iter().try_for_each(|outcome| outcome.result)
    }

    /// How long the group lets a member hold a record. `None` before the first fetch.
    pub fn lock_duration(&self) -> Option<Duration> {
        self.fetcher.lock_duration()
    }

    /// The partitions that this member fetches, as of the last poll, in order. Other members may
    /// have them too.
    pub fn assignment(&self) -> Vec<TopicPartition> {
        self.fetcher.assignment()
    }

    /// The error that keeps the consumer from joining its group or from fetching, if the last
    /// attempt failed.
    pub fn obstacle(&self) -> Option<Error> {
        self.background
            .with(|state| state.member.last_error().cloned())
            .or_else(|| self.fetcher.obstacle())
    }

    /// Whether it holds records that have not been polled.
    pub(crate) fn has_buffered(&self) -> bool {
        self.fetcher.has_buffered()
    }

    /// Replaces [`ShareConfig::max_records`], within its bounds.
    pub(crate) fn set_max_records(&mut self, max_records: usize) {
        self.fetcher.set_max_records(max_records);
    }

    /// Commits, releases every record that was not acknowledged, and leaves the group. Dropping the
    /// consumer does the same, but waits for at most 5 s and reports nothing.
    pub fn close(mut self) -> Result<(), Error> {
        self.close_sessions(self.settle_timeout)?;
        self.first_failure.take().map_or(Ok(()), Err)
    }

    fn close_sessions(&mut self, timeout: Duration) -> Result<(), Error> {
        self.is_closed = true;
        self.fetcher.close();
        self.settle(timeout, ShareFetcher::is_closed)
    }
}

impl Drop for ShareConsumer {
    fn drop(&mut self) {
        let deadline = Instant::now() + LEAVE_TIMEOUT;
        if !self.is_closed {
            // If this fails, closing the connections releases the records.
            let _ = self.close_sessions(LEAVE_TIMEOUT);
        }
        self.background.with(|state| state.member.close());
        let left = deadline.saturating_duration_since(Instant::now());
        (self.background).until(left, |state, _| state.member.has_left().then_some(()));
    }
}

impl fmt::Debug for ShareConsumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShareConsumer")
            .field("assignment", &self.assignment())
            .finish_non_exhaustive()
    }
}

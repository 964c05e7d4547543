//! Fetches one manager's partitions of one leader, in one fetch session.
//!
//! Only partitions that have changed are looked at. One that is slow to write, has had an error or is
//! throttled leaves the session for that time, and the others go on.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_lite::FutureExt;
use kafka_protocol::messages::fetch_request::ReplicaState;
use kafka_protocol::messages::{BrokerId, FetchRequest, FetchResponse};
use tracing::{debug, info, warn};

use super::failures::{FailureRun, LastWarning};
use super::session::{FollowerFetchSession, reply_in};
use crate::config::Endpoint;
use crate::partition::env::{Environment, FixedMap, FixedSet};
use crate::partition::follow;
use crate::partition::manager::ReplicaManager;
use crate::partition::state::Partition;
use crate::partition::throttle::ThrottleSide;
use crate::protocol::{ErrorCode, LeaderEpoch, NodeId, PartitionId, TopicId};
use crate::replication::{FetchPosition, FetchReply};
use crate::runtime::{Permit, Signal};

/// A follower often hears of a new leader just before that leader does.
const FIRST_BACKOFF: Duration = Duration::from_millis(5);
/// How long the next fetch waits for the last one's writes, while other partitions could go on.
const WRITE_WAIT: Duration = Duration::from_millis(10);
/// After a network fault, starting afresh is quicker than TCP's backoff. A leader that is merely slow
/// gets twice as long each time, up to `replica.socket.timeout.ms`.
const FIRST_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum FetchState {
    #[default]
    Fetching,
    Writing,
    /// After an error or for a throttle. A new leader epoch ends it.
    Delayed(LeaderEpoch),
}

#[derive(Default)]
struct FetchedPartition {
    state: FetchState,
    /// The last backoff after an error, until a fetch succeeds.
    backoff: Duration,
    failures: Option<FailureRun>,
}

pub(super) struct ReplicaFetcher<E: Environment> {
    manager: Rc<ReplicaManager<E>>,
    leader: NodeId,
    partitions: RefCell<FixedMap<PartitionId, FetchedPartition>>,
    /// The partitions whose position in the fetch session may be out of date.
    changed: RefCell<FixedSet<PartitionId>>,
    writes_in_flight: Cell<usize>,
    signal: Signal,
    /// One warning covers all the partitions that fail.
    copy_warning: LastWarning,
}

impl<E: Environment> ReplicaFetcher<E> {
    pub fn start(manager: Rc<ReplicaManager<E>>, leader: NodeId) -> Rc<Self> {
        let fetcher = Rc::new(Self {
            manager,
            leader,
            partitions: RefCell::default(),
            changed: RefCell::default(),
            writes_in_flight: Cell::new(0),
            signal: Signal::default(),
            copy_warning: LastWarning::default(),
        });
        let this = fetcher.clone();
        fetcher.manager.env().spawn(async move {
            let is_unused = || this.partitions.borrow().is_empty();
            this.signal.wait_until(is_unused).or(this.run()).await;
        });
        fetcher
    }

    /// Adds the partition, or looks at its position again.
    pub fn add(&self, id: PartitionId) {
        self.partitions.borrow_mut().entry(id).or_default();
        self.mark_changed(id);
    }

    /// False if that was the last partition, which ends the fetcher.
    pub fn remove(&self, id: PartitionId) -> bool {
        if self.partitions.borrow_mut().remove(&id).is_some() {
            self.mark_changed(id);
        }
        !self.partitions.borrow().is_empty()
    }

    fn mark_changed(&self, id: PartitionId) {
        self.changed.borrow_mut().insert(id);
        self.signal.notify();
    }

    fn mark_all_changed(&self) {
        let partitions = self.partitions.borrow();
        self.changed.borrow_mut().extend(partitions.keys().copied());
    }

    async fn run(self: &Rc<Self>) {
        let (context, config) = (&self.manager.context, self.manager.broker_config());
        let (env, leader) = (&context.env, self.leader);
        let max_timeout = Duration::from_millis(config.replica_socket_timeout_ms);
        let max_wait = Duration::from_millis(config.replica_fetch_wait_max_ms as u64);
        let (mut backoff, mut timeout) = (Duration::ZERO, FIRST_TIMEOUT);
        let (mut failures, warning) = (None, LastWarning::default());
        loop {
            let registration = self.leaders_registration();
            let fetching = async {
                let mut peer = (env.open_peer(leader, max_wait + timeout.min(max_timeout))).await?;
                let mut session = FollowerFetchSession::default();
                self.mark_all_changed();
                loop {
                    if let Err(error) = self.fetch(&mut peer, &mut session).await {
                        if error.kind() == io::ErrorKind::TimedOut {
                            timeout = (timeout * 2).min(max_timeout);
                        }
                        return Err(error);
                    }
                    if !std::mem::take(&mut backoff).is_zero() {
                        info!("fetching from node {leader} again");
                        (timeout, failures) = (FIRST_TIMEOUT, None);
                    }
                }
            };
            // A machine that has lost power sends no reset, so its new registration is the first sign.
            let restarted = async {
                let has_restarted = || self.leaders_registration() != registration;
                context.image_changed.wait_until(has_restarted).await;
                Ok(())
            };
            if let Err(error) = fetching.or(restarted).await {
                let now_ms = env.steady_ms();
                match FailureRun::extend(&mut failures, config, now_ms) {
                    Some(seconds) if warning.is_due(now_ms) => {
                        warn!("cannot fetch from node {leader} for {seconds} s now: {error}");
                    }
                    _ if backoff.is_zero() => {
                        info!("cannot fetch from node {leader}, and will try again: {error}");
                    }
                    _ => debug!("cannot fetch from node {leader}: {error}"),
                }
                backoff = self.next_backoff(backoff);
                let new_metadata = context.image_changed.notified();
                env.sleep(backoff).or(new_metadata).await;
            }
        }
    }

    /// The leader's address and broker epoch.
    fn leaders_registration(&self) -> Option<(Endpoint, i64)> {
        let image = self.manager.context.image();
        let broker = image.broker(self.leader)?;
        let endpoint = broker.endpoint(self.manager.broker_config().inter_broker_listener())?;
        Some((endpoint, broker.epoch()))
    }

    async fn fetch(
        self: &Rc<Self>,
        peer: &mut E::Peer,
        session: &mut FollowerFetchSession,
    ) -> io::Result<()> {
        let request = loop {
            self.wait_for_writes().await;
            match self.build_request(session) {
                Some(request) => break request,
                None => self.signal.notified().await,
            }
        };
        let has_moved = |id: &PartitionId| {
            (self.position(*id)).is_some_and(|(_, position)| session.asked(*id) != Some(position))
        };
        let interrupt = (self.signal).wait_until(|| self.changed.borrow().iter().any(has_moved));
        let env = self.manager.env();
        let (response, permit) = env.fetch_from_leader(peer, &request, interrupt).await?;
        if let Some(code) = ErrorCode::try_from_code(response.error_code) {
            return Err(io::Error::other(code));
        }
        let session_id = response.session_id;
        self.dispatch(session, response, Rc::new(permit));
        if !session.advance(session_id) {
            self.mark_all_changed();
        }
        Ok(())
    }

    async fn wait_for_writes(&self) {
        let (signal, writes) = (&self.signal, &self.writes_in_flight);
        let others_have_waited = async {
            self.manager.env().sleep(WRITE_WAIT).await;
            let has_others = || writes.get() < self.partitions.borrow().len();
            signal.wait_until(has_others).await;
        };
        let written = signal.wait_until(|| writes.get() == 0);
        written.or(others_have_waited).await;
    }

    /// Where the partition is to be fetched from, if it is to be fetched now.
    fn position(&self, id: PartitionId) -> Option<(Rc<Partition<E>>, FetchPosition)> {
        let state = self.partitions.borrow().get(&id)?.state;
        let partition = self.manager.partition(id)?;
        let position = follow::next_fetch(&partition)?;
        let is_due = position.leader == self.leader
            && state != FetchState::Writing
            && state != FetchState::Delayed(position.leader_epoch);
        is_due.then_some((partition, position))
    }

    fn build_request(&self, session: &mut FollowerFetchSession) -> Option<FetchRequest> {
        let config = self.manager.broker_config();
        let change = |id| {
            let wanted = self.position(id).map(|(partition, position)| {
                let most = config.replica_fetch_max_bytes as usize;
                let throttle =
                    partition.throttle(ThrottleSide::Follower, partition.context.node_id());
                let throttle = throttle.filter(|_| !partition.is_in_isr());
                (position, throttle.map_or(most, |it| it.limit(most)) as i32)
            });
            (id, wanted)
        };
        let changes = self.changed.take().into_iter().map(change).collect();
        let replica = ReplicaState::default()
            .with_replica_id(BrokerId(config.node_id.0))
            .with_replica_epoch(self.manager.env().broker_epoch());
        let request = session.request(changes)?;
        Some(
            request
                .with_replica_state(replica)
                .with_max_wait_ms(config.replica_fetch_wait_max_ms)
                .with_min_bytes(1)
                .with_max_bytes(config.replica_fetch_response_max_bytes),
        )
    }

    /// Starts a task for each partition of the response.
    fn dispatch(
        self: &Rc<Self>,
        session: &FollowerFetchSession,
        response: FetchResponse,
        permit: Rc<Permit>,
    ) {
        for answered in response.responses {
            let topic = TopicId(answered.topic_id);
            for data in answered.partitions {
                let index = data.partition_index;
                let id = PartitionId { topic, index };
                if let Some((asked, partition)) = session.asked(id).zip(self.manager.partition(id))
                    && self.set_state(id, FetchState::Writing)
                {
                    self.changed.borrow_mut().insert(id);
                    self.writes_in_flight.update(|count| count + 1);
                    let (this, reply, permit) = (self.clone(), reply_in(data), permit.clone());
                    let apply = async move { this.apply(&partition, asked, reply, permit).await };
                    self.manager.env().spawn(apply);
                }
            }
        }
    }

    /// False if the partition is no longer this fetcher's.
    fn set_state(&self, id: PartitionId, state: FetchState) -> bool {
        let mut partitions = self.partitions.borrow_mut();
        partitions.get_mut(&id).map(|it| it.state = state).is_some()
    }

    /// Gives the partition its reply, and puts it back in the session after any backoff or throttle.
    async fn apply(
        &self,
        partition: &Partition<E>,
        asked: FetchPosition,
        reply: Result<(FetchReply, Bytes), ErrorCode>,
        permit: Rc<Permit>,
    ) {
        let (id, env) = (partition.id, self.manager.env());
        let throttle = || partition.throttle(ThrottleSide::Follower, partition.context.node_id());
        let result = match reply {
            Ok((reply, records)) => {
                if let Some(throttle) = throttle() {
                    throttle.charge(records.len(), partition.is_in_isr(), env.instant());
                }
                follow::enqueue_reply(partition, asked, reply, records).await
            }
            Err(code) => Err(code),
        };
        drop(permit);
        self.writes_in_flight.update(|count| count - 1);
        let throttle_delay =
            || (throttle().filter(|_| !partition.is_in_isr()))?.delay(env.instant());
        let mut delay = self
            .backoff_after(partition, result)
            .or_else(throttle_delay);
        let delayed = FetchState::Delayed(asked.leader_epoch);
        if !self.set_state(id, delay.map_or(FetchState::Fetching, |_| delayed)) {
            // The partition has gone to another leader, whose fetcher waits for this write.
            self.manager.context.queues.fetch_changes.push(id);
        }
        self.mark_changed(id);
        let is_delayed =
            || (self.partitions.borrow().get(&id)).is_some_and(|it| it.state == delayed);
        while let Some(duration) = delay {
            env.sleep(duration).await;
            delay = throttle_delay().filter(|_| is_delayed());
            if delay.is_none() && is_delayed() {
                self.set_state(id, FetchState::Fetching);
                self.mark_changed(id);
            }
        }
    }

    fn backoff_after(
        &self,
        partition: &Partition<E>,
        result: Result<(), ErrorCode>,
    ) -> Option<Duration> {
        let mut partitions = self.partitions.borrow_mut();
        let fetched = partitions.get_mut(&partition.id)?;
        let Err(code) = result else {
            (fetched.backoff, fetched.failures) = (Duration::ZERO, None);
            return None;
        };
        let (backoff, now_ms) = (
            self.next_backoff(fetched.backoff),
            self.manager.env().steady_ms(),
        );
        fetched.backoff = backoff;
        let config = self.manager.broker_config();
        if let Some(seconds) = FailureRun::extend(&mut fetched.failures, config, now_ms)
            && self.copy_warning.is_due(now_ms)
        {
            let failing = partitions
                .values()
                .filter(|it| it.failures.is_some())
                .count();
            warn!(
                failing,
                "cannot copy {partition} from node {} for {seconds} s now: {code}", self.leader
            );
        }
        Some(backoff)
    }

    fn next_backoff(&self, last: Duration) -> Duration {
        let max_ms = self.manager.broker_config().replica_fetch_backoff_ms;
        (last * 2)
            .min(Duration::from_millis(max_ms))
            .max(FIRST_BACKOFF)
    }
}

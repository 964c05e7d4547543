//! Fetches this shard's partitions of one leader, over one connection.
//!
//! Only partitions with news are looked at. One that is slow to write, has failed or is throttled
//! leaves the session for that time, and the others go on.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use foldhash::{HashMap, HashSet};
use futures_lite::FutureExt;
use kafka_protocol::messages::fetch_request::ReplicaState;
use kafka_protocol::messages::{BrokerId, FetchRequest, FetchResponse};
use tracing::{debug, info, warn};

use super::link::Link;
use super::session::{Session, reply_in};
use crate::broker::partition::Partition;
use crate::broker::shard::Shard;
use crate::broker::throttle::Side;
use crate::config::Endpoint;
use crate::protocol::{ErrorCode, LeaderEpoch, NodeId, PartitionId, TopicId};
use crate::replication::{FetchPosition, FetchReply};
use crate::runtime::{self, Permit, Signal};

/// A follower often hears of a new leader just before that leader does.
const FIRST_PAUSE: Duration = Duration::from_millis(5);
/// How long the next fetch waits for the last one's writes, while other partitions could go on.
const WRITE_WAIT: Duration = Duration::from_millis(10);
/// After a network fault a new connection is quicker than TCP's back-off. A leader that is merely slow
/// gets twice as long each time, up to `replica.socket.timeout.ms`.
const FIRST_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Activity {
    #[default]
    Fetching,
    Writing,
    /// After an error or for a throttle. A new leader epoch ends it.
    Resting(LeaderEpoch),
}

#[derive(Default)]
struct Entry {
    activity: Activity,
    /// The last pause after an error, until a fetch succeeds.
    pause: Duration,
}

pub(super) struct Fetcher {
    leader: NodeId,
    entries: RefCell<HashMap<PartitionId, Entry>>,
    /// The partitions of which the session may not know the latest.
    changed: RefCell<HashSet<PartitionId>>,
    writes: Cell<usize>,
    signal: Signal,
}

impl Fetcher {
    pub fn start(shard: &Rc<Shard>, leader: NodeId) -> Rc<Self> {
        let fetcher = Rc::new(Self {
            leader,
            entries: RefCell::default(),
            changed: RefCell::default(),
            writes: Cell::new(0),
            signal: Signal::default(),
        });
        let (this, shard) = (fetcher.clone(), shard.clone());
        runtime::spawn(async move {
            let unneeded = this.signal.wait_until(|| this.entries.borrow().is_empty());
            unneeded.or(this.run(&shard)).await;
        });
        fetcher
    }

    /// Adds the partition, or has another look at it.
    pub fn take_on(&self, id: PartitionId) {
        self.entries.borrow_mut().entry(id).or_default();
        self.note_change(id);
    }

    /// False if that was the last partition, which ends the fetcher.
    pub fn release(&self, id: PartitionId) -> bool {
        if self.entries.borrow_mut().remove(&id).is_some() {
            self.note_change(id);
        }
        !self.entries.borrow().is_empty()
    }

    fn note_change(&self, id: PartitionId) {
        self.changed.borrow_mut().insert(id);
        self.signal.notify();
    }

    async fn run(self: &Rc<Self>, shard: &Rc<Shard>) {
        let (config, leader) = (shard.config(), self.leader);
        let longest = Duration::from_millis(config.replica_socket_timeout_ms);
        let (mut pause, mut patience) = (Duration::ZERO, FIRST_PATIENCE);
        loop {
            let registration = self.registration(shard);
            let mut fetch = async || -> io::Result<()> {
                let unlisted = || io::Error::other("it has no listener for brokers");
                let (endpoint, _) = registration.as_ref().ok_or_else(unlisted)?;
                let wait = Duration::from_millis(config.replica_fetch_wait_max_ms as u64);
                let mut link = Link::connect(shard, endpoint, wait + patience.min(longest)).await?;
                let mut session = Session::default();
                self.note_all_changed();
                loop {
                    if let Err(error) = self.fetch(shard, &mut link, &mut session).await {
                        if error.kind() == io::ErrorKind::TimedOut {
                            patience = (patience * 2).min(longest);
                        }
                        return Err(error);
                    }
                    if !std::mem::take(&mut pause).is_zero() {
                        info!("fetching from node {leader} again");
                        patience = FIRST_PATIENCE;
                    }
                }
            };
            // The connection to a machine that has lost power may never say that it is dead.
            let has_restarted = || self.registration(shard) != registration;
            let restarted = async {
                shard.view_changed.wait_until(has_restarted).await;
                Ok(())
            };
            let ended = fetch().or(restarted).await;
            if let Err(error) = ended {
                match pause.is_zero() {
                    true => warn!("cannot fetch from node {leader}, and will try again: {error}"),
                    false => debug!("cannot fetch from node {leader}: {error}"),
                }
                pause = next_pause(shard, pause);
                let news = shard.view_changed.notified();
                runtime::sleep(pause).or(news).await;
            }
        }
    }

    /// Where the leader is, and its broker epoch.
    fn registration(&self, shard: &Shard) -> Option<(Endpoint, i64)> {
        let image = shard.image();
        let broker = image.broker(self.leader)?;
        let endpoint = broker.endpoint(shard.config().inter_broker_listener())?;
        Some((endpoint, broker.epoch()))
    }

    fn note_all_changed(&self) {
        let entries = self.entries.borrow();
        self.changed.borrow_mut().extend(entries.keys().copied());
    }

    async fn fetch(
        self: &Rc<Self>,
        shard: &Rc<Shard>,
        link: &mut Link,
        session: &mut Session,
    ) -> io::Result<()> {
        let request = loop {
            self.let_writes_end().await;
            match self.request(shard, session) {
                Some(request) => break request,
                None => self.signal.notified().await,
            }
        };
        let is_new = |id: &PartitionId| {
            let wanted = self.wanted(shard, *id);
            wanted.is_some_and(|(_, position)| session.asked(*id) != Some(position))
        };
        let has_news = || self.changed.borrow().iter().any(is_new);
        let hurry = self.signal.wait_until(has_news);
        let (response, permit) = link.fetch(&request, shard, hurry).await?;
        if let Some(code) = ErrorCode::try_from_code(response.error_code) {
            return Err(io::Error::other(code));
        }
        let session_id = response.session_id;
        self.hand_out(shard, session, response, Rc::new(permit));
        if !session.advance(session_id) {
            self.note_all_changed();
        }
        Ok(())
    }

    async fn let_writes_end(&self) {
        let (signal, writes) = (&self.signal, &self.writes);
        let others_have_waited = async {
            runtime::sleep(WRITE_WAIT).await;
            let has_others = || writes.get() < self.entries.borrow().len();
            signal.wait_until(has_others).await;
        };
        let written = signal.wait_until(|| writes.get() == 0);
        written.or(others_have_waited).await;
    }

    fn wanted(&self, shard: &Shard, id: PartitionId) -> Option<(Rc<Partition>, FetchPosition)> {
        let activity = self.entries.borrow().get(&id)?.activity;
        let partition = shard.partition(id)?;
        let position = partition.next_fetch()?;
        let is_wanted = position.leader == self.leader
            && activity != Activity::Writing
            && activity != Activity::Resting(position.leader_epoch);
        is_wanted.then_some((partition, position))
    }

    fn request(&self, shard: &Shard, session: &mut Session) -> Option<FetchRequest> {
        let config = shard.config();
        let change = |id| {
            let wanted = self.wanted(shard, id).map(|(partition, position)| {
                let most = config.replica_fetch_max_bytes as usize;
                let max_bytes = Side::Follower.portion(&partition, partition.is_in_sync(), most);
                (position, max_bytes as i32)
            });
            (id, wanted)
        };
        let changes = self.changed.take().into_iter().map(change).collect();
        let replica = ReplicaState::default()
            .with_replica_id(BrokerId(shard.node_id().0))
            .with_replica_epoch(shard.node.control.broker_epoch());
        let request = session.request(changes)?;
        Some(
            request
                .with_replica_state(replica)
                .with_max_wait_ms(config.replica_fetch_wait_max_ms)
                .with_min_bytes(1)
                .with_max_bytes(config.replica_fetch_response_max_bytes),
        )
    }

    fn hand_out(
        self: &Rc<Self>,
        shard: &Rc<Shard>,
        session: &Session,
        response: FetchResponse,
        permit: Rc<Permit>,
    ) {
        for answered in response.responses {
            let topic = TopicId(answered.topic_id);
            for data in answered.partitions {
                let index = data.partition_index;
                let id = PartitionId { topic, index };
                if let Some((asked, partition)) = session.asked(id).zip(shard.partition(id))
                    && self.set_activity(id, Activity::Writing)
                {
                    self.changed.borrow_mut().insert(id);
                    self.writes.set(self.writes.get() + 1);
                    let (this, shard, reply) = (self.clone(), shard.clone(), reply_in(data));
                    let permit = permit.clone();
                    runtime::spawn(async move {
                        this.apply(&shard, &partition, asked, reply, permit).await;
                    });
                }
            }
        }
    }

    /// False if the partition is no longer this fetcher's.
    fn set_activity(&self, id: PartitionId, activity: Activity) -> bool {
        let mut entries = self.entries.borrow_mut();
        let entry = entries.get_mut(&id);
        entry.map(|entry| entry.activity = activity).is_some()
    }

    /// Gives the partition its reply, and lets it fetch again when it may.
    async fn apply(
        &self,
        shard: &Rc<Shard>,
        partition: &Partition,
        asked: FetchPosition,
        reply: Result<(FetchReply, Bytes), ErrorCode>,
        permit: Rc<Permit>,
    ) {
        let (id, side) = (partition.id, Side::Follower);
        let result = match reply {
            Ok((reply, records)) => {
                side.charge(partition, partition.is_in_sync(), records.len());
                partition.handle_fetched(asked, reply, records).await
            }
            Err(code) => Err(code),
        };
        drop(permit);
        self.writes.set(self.writes.get() - 1);
        let throttled = || side.delay(partition, partition.is_in_sync());
        let mut pause = self
            .pause_after(shard, partition, result)
            .or_else(throttled);
        let resting = Activity::Resting(asked.leader_epoch);
        self.set_activity(id, pause.map_or(Activity::Fetching, |_| resting));
        // The partition may have gone to another leader, whose fetcher waits for this write.
        super::notice(shard, id);
        self.signal.notify();
        let is_resting =
            || (self.entries.borrow().get(&id)).is_some_and(|at| at.activity == resting);
        while let Some(length) = pause {
            runtime::sleep(length).await;
            pause = throttled().filter(|_| is_resting());
            if pause.is_none() && is_resting() {
                self.set_activity(id, Activity::Fetching);
                self.note_change(id);
            }
        }
    }

    fn pause_after(
        &self,
        shard: &Shard,
        partition: &Partition,
        result: Result<(), ErrorCode>,
    ) -> Option<Duration> {
        let mut entries = self.entries.borrow_mut();
        let pause = &mut entries.get_mut(&partition.id)?.pause;
        let Err(code) = result else {
            *pause = Duration::ZERO;
            return None;
        };
        let before = std::mem::replace(pause, next_pause(shard, *pause));
        // Errors are usual while metadata spreads, so only one that lasts is reported.
        if before < *pause && next_pause(shard, *pause) == *pause {
            warn!("cannot copy {partition} from node {}: {code}", self.leader);
        }
        Some(*pause)
    }
}

fn next_pause(shard: &Shard, last: Duration) -> Duration {
    let longest = Duration::from_millis(shard.config().replica_fetch_backoff_ms);
    (last * 2).min(longest).max(FIRST_PAUSE)
}

//! The rules of replication, one test each, on a log that is only a list of epochs.

mod commit;
mod isr;
mod truncation;

use super::*;
use crate::metadata::PartitionState;
use crate::protocol::{ErrorCode, LeaderEpoch, NodeId, Offset};

const LAG_MS: i64 = 10_000;
const DEADLINE_MS: i64 = 5_000;
const BROKER_EPOCH: i64 = 7;
const ACTIVE_BROKER: BrokerStatus = BrokerStatus {
    broker_epoch: BROKER_EPOCH,
    is_active: true,
};

#[derive(Default)]
struct FakeLog {
    start: i64,
    synced: i64,
    /// The epoch of each record, from offset 0.
    records: Vec<i32>,
    /// The epoch that this replica leads in.
    begun: Option<i32>,
}

impl LogView for FakeLog {
    fn log_start(&self) -> Offset {
        Offset(self.start)
    }

    fn log_end(&self) -> Offset {
        Offset(self.records.len() as i64)
    }

    fn recovery_point(&self) -> Offset {
        Offset(self.synced)
    }

    fn transactional_end(&self) -> Offset {
        Offset(0)
    }

    fn epoch_at(&self, offset: Offset) -> Option<LeaderEpoch> {
        let epoch = self.records.get(usize::try_from(offset.0).ok()?).copied();
        epoch.or(self.begun).map(LeaderEpoch)
    }

    fn end_of_epoch(&self, epoch: LeaderEpoch) -> Option<(LeaderEpoch, Offset)> {
        let known = || self.records.iter().copied().chain(self.begun);
        known().find(|&known| known >= epoch.0)?;
        let found = known().filter(|&known| known <= epoch.0).max();
        let end = self.records.partition_point(|&known| known <= epoch.0);
        Some((found.map_or(epoch, LeaderEpoch), Offset(end as i64)))
    }
}

/// One of the replicas 1, 2 and 3. Each waiter is the offset of its record.
struct Node {
    replica: Replica<i64>,
    log: FakeLog,
    settings: ReplicaSettings,
    partition_epoch: i32,
    now_ms: i64,
}

fn state(leader: Option<i32>, epoch: i32, partition_epoch: i32, isr: &[i32]) -> PartitionState {
    PartitionState {
        leader: leader.map(NodeId),
        leader_epoch: LeaderEpoch(epoch),
        partition_epoch,
        replicas: [1, 2, 3].map(NodeId).into(),
        isr: isr.iter().copied().map(NodeId).collect(),
        elr: Vec::new(),
        last_known_elr: Vec::new(),
        adding: Vec::new(),
        removing: Vec::new(),
    }
}

impl Node {
    fn new(id: i32, records: &[i32]) -> Self {
        Self::flushing(id, records, i64::MAX, i64::MAX)
    }

    fn flushing(id: i32, records: &[i32], messages: i64, interval_ms: i64) -> Self {
        let settings = ReplicaSettings {
            flush: FlushPolicy {
                messages,
                interval_ms,
            },
            min_isr: 2,
            lag_max_ms: LAG_MS,
        };
        let log = FakeLog {
            records: records.to_vec(),
            ..FakeLog::default()
        };
        Self {
            replica: Replica::new(NodeId(id), settings, &log, Offset(0), 0),
            log,
            settings,
            partition_epoch: 0,
            now_ms: 0,
        }
    }

    /// Node 1, leading an empty log in epoch 1.
    fn leading(isr: &[i32]) -> Self {
        Self::new(1, &[]).with_metadata(1, 1, isr)
    }

    fn with_metadata(mut self, leader: i32, epoch: i32, isr: &[i32]) -> Self {
        self.set_metadata(leader, epoch, isr);
        self
    }

    fn set_metadata(&mut self, leader: i32, epoch: i32, isr: &[i32]) {
        self.partition_epoch += 1;
        self.apply(&state(Some(leader), epoch, self.partition_epoch, isr));
    }

    fn apply(&mut self, state: &PartitionState) {
        if let Some(epoch) = self.replica.epoch_to_begin(state) {
            self.log.begun = Some(epoch.0);
        }
        self.replica.handle_state(state, self.settings, self.now_ms);
    }

    fn write(&mut self, acks: Acks) {
        let epoch = self.replica.check_write(acks).unwrap();
        let offset = self.log.log_end();
        self.log.records.push(epoch.0);
        self.replica.handle_written(&self.log, self.now_ms);
        let deadline_ms = self.now_ms + DEADLINE_MS;
        self.replica.wait_for(offset, acks, deadline_ms, offset.0);
    }

    /// The record at `offset` is sent again.
    fn retry(&mut self, offset: i64, acks: Acks) {
        self.replica.handle_written(&self.log, self.now_ms);
        (self.replica).wait_for(Offset(offset), acks, DEADLINE_MS, offset);
    }

    fn sync(&mut self) {
        self.replica.handle_sync_started();
        self.log.synced = self.log.log_end().0;
        self.replica.handle_synced(self.log.log_end());
    }

    /// The fetch of a follower whose log is this one's, up to `offset`.
    fn fetch_of(&self, follower: i32, offset: i64) -> FollowerFetch {
        let last_epoch = self.log.epoch_at(Offset(offset - 1));
        FollowerFetch {
            follower: NodeId(follower),
            broker_epoch: BROKER_EPOCH,
            position: FetchPosition {
                leader: NodeId(1),
                leader_epoch: self.replica.leader_epoch(),
                offset: Offset(offset),
                last_epoch: last_epoch.unwrap_or(NO_EPOCH),
                log_start: Offset(0),
            },
        }
    }

    fn serve(
        &mut self,
        fetch: FollowerFetch,
        broker_status: BrokerStatus,
    ) -> Result<FetchReply, ErrorCode> {
        (self.replica).handle_fetch(&fetch, broker_status, &self.log, self.now_ms)
    }

    fn fetched(&mut self, follower: i32, offset: i64) {
        let reply = self.serve(self.fetch_of(follower, offset), ACTIVE_BROKER);
        assert!(matches!(reply, Ok(FetchReply::Records { .. })), "{reply:?}");
    }

    /// Lets time pass, ticking only when the replica asks for it.
    fn wait_until(&mut self, now_ms: i64) {
        let is_due = |due_ms: &i64| *due_ms <= now_ms;
        while let Some(due_ms) = self.replica.next_deadline_ms().filter(is_due) {
            self.now_ms = self.now_ms.max(due_ms);
            self.replica.tick(self.now_ms);
        }
        self.now_ms = now_ms;
    }

    fn answers(&mut self) -> Vec<(i64, Result<(), ErrorCode>)> {
        std::iter::from_fn(|| self.replica.poll_answer()).collect()
    }

    fn high_watermark(&self) -> i64 {
        self.replica.high_watermark().0
    }
}

//! Scenarios of one transactional id, in which the test controls the log, the partitions and the
//! clock.

mod failures;
mod formats;
mod protocols;

use tokio::sync::oneshot::{self, Receiver};

use super::TransactionProtocol::{V1, V2};
use super::coordinator::MAX_DEFER_MS;
use super::*;
use crate::coordinator::{Now, ProducerIdAndEpoch, StateMachine, TopicLookup, WriteBatch};
use crate::protocol::ErrorCode::{self, *};
use crate::protocol::batch::{Batch, Marker, ValidBatch};
use crate::protocol::fields::EncodedRecord;
use crate::protocol::{LeaderEpoch, ProducerId, TopicId};
use kafka_protocol::protocol::StrBytes;

const ID: StrBytes = StrBytes::from_static_str("id");
const TIMEOUT_MS: i32 = 10_000;
const SETTINGS: TransactionSettings = TransactionSettings {
    max_ids: usize::MAX,
    max_timeout_ms: 60_000,
    timeout_check_interval_ms: 1_000,
    id_expiration_ms: 100_000,
    expiration_check_interval_ms: 1_000,
};

type Pending<T = ProducerIdAndEpoch> = Receiver<Result<T, ErrorCode>>;

/// With this many partitions.
struct OneTopic(usize);

impl TopicLookup for OneTopic {
    fn find(&self, _: &str) -> Option<(TopicId, usize)> {
        Some((TopicId(uuid::Uuid::max()), self.0))
    }

    fn name_of(&self, _: TopicId) -> Option<&str> {
        unreachable!("transactions name their topics")
    }

    fn all(&self) -> Box<dyn Iterator<Item = (&str, (TopicId, usize))> + '_> {
        unreachable!("transactions name their topics")
    }
}

struct Rig {
    coordinator: TransactionCoordinator,
    log: Vec<WriteBatch>,
    /// The markers that were written, with their partitions.
    markers: Vec<(i32, Marker)>,
    topics: OneTopic,
    monotonic_ms: i64,
    wall_ms: i64,
    last_id: i64,
}

fn partitions(indexes: &[i32]) -> TopicPartitionSet {
    indexes.iter().map(|&index| ("t".into(), index)).collect()
}

fn epoch(producer: ProducerIdAndEpoch, epoch: i16) -> ProducerIdAndEpoch {
    ProducerIdAndEpoch { epoch, ..producer }
}

fn add_request(producer: ProducerIdAndEpoch, indexes: &[i32]) -> TransactionRequest {
    TransactionRequest::Add {
        producer,
        partitions: partitions(indexes),
        protocol: V1,
    }
}

impl Rig {
    fn new() -> Self {
        let mut rig = Self {
            coordinator: TransactionCoordinator::with_settings(SETTINGS, LeaderEpoch(0)),
            log: Vec::new(),
            markers: Vec::new(),
            topics: OneTopic(4),
            monotonic_ms: 0,
            wall_ms: 1_000_000,
            last_id: 0,
        };
        rig.load(0);
        rig
    }

    /// With a producer whose transaction has partitions 0 and 1.
    fn begun() -> (Self, ProducerIdAndEpoch) {
        let mut rig = Self::new();
        let producer = rig.init(None).unwrap();
        rig.add(producer, &[0, 1]).unwrap();
        (rig, producer)
    }

    /// With a producer at this epoch.
    fn at_epoch(number: i16) -> (Self, ProducerIdAndEpoch) {
        let mut rig = Self::new();
        let producer = epoch(rig.init(None).unwrap(), number);
        let stored = TransactionMetadata {
            producer,
            ..rig.stored().clone()
        };
        let record = record::encode(&ID, Some(&stored)).unwrap();
        rig.log.push(WriteBatch::Plain(vec![record]));
        rig.load(0);
        (rig, producer)
    }

    fn step(&mut self, event: impl FnOnce(&mut TransactionCoordinator, Now<'_>)) {
        let now = Now {
            wall_ms: self.wall_ms,
            expiry_ms: self.wall_ms,
            monotonic_ms: self.monotonic_ms,
            topics: &self.topics,
        };
        event(&mut self.coordinator, now);
    }

    fn load(&mut self, leader_epoch: i32) {
        self.coordinator =
            TransactionCoordinator::with_settings(SETTINGS, LeaderEpoch(leader_epoch));
        for batch in &self.log {
            let ValidBatch {
                header, records, ..
            } = batch.clone().build(0);
            let bytes = [&header.encode()[..], &records].concat();
            let batch = Batch::parse(&bytes).unwrap();
            (self.coordinator.replay_batch(&batch, &mut Vec::new())).unwrap();
        }
        self.step(TransactionCoordinator::start);
    }

    fn pass(&mut self, ms: i64) {
        self.monotonic_ms += ms;
        self.wall_ms += ms;
        if self.coordinator.deadline_ms() <= self.monotonic_ms {
            self.step(TransactionCoordinator::tick);
        }
    }

    /// Ends the next batch, if there is one.
    fn write(&mut self, outcome: Result<(), ErrorCode>) -> bool {
        let Some(batch) = self.coordinator.take_batch() else {
            return false;
        };
        self.log.extend(outcome.map(|()| batch));
        self.step(|it, now| it.batch_ended(outcome, now));
        true
    }

    /// Completes the pending markers with `outcome`, and returns them.
    fn mark(&mut self, outcome: impl Fn(i32) -> Result<(), ErrorCode>) -> Vec<(i32, Marker)> {
        let mut sent = Vec::new();
        for markers in self.coordinator.take_markers() {
            for partition in markers.partitions {
                let (entry, outcome) = ((partition.1, markers.marker), outcome(partition.1));
                sent.push(entry);
                self.markers.extend(outcome.map(|()| entry));
                self.step(|it, now| it.marker_ended(&markers.id, partition, outcome, now));
            }
        }
        sent
    }

    fn settle(&mut self) {
        while self.write(Ok(())) || !self.mark(|_| Ok(())).is_empty() {}
    }

    fn send(&mut self, request: TransactionRequest) -> Pending {
        let (reply, pending) = oneshot::channel();
        self.step(|it, now| it.handle(&ID, request, reply, now));
        pending
    }

    fn ask(&mut self, request: TransactionRequest) -> Result<ProducerIdAndEpoch, ErrorCode> {
        let mut pending = self.send(request);
        self.settle();
        pending.try_recv().unwrap()
    }

    fn unused_id(&mut self) -> ProducerId {
        self.last_id += 1;
        ProducerId(self.last_id)
    }

    fn init_request(&mut self, current: Option<ProducerIdAndEpoch>) -> TransactionRequest {
        TransactionRequest::Init {
            timeout_ms: TIMEOUT_MS,
            current,
            unused_id: self.unused_id(),
        }
    }

    fn ending(
        &mut self,
        producer: ProducerIdAndEpoch,
        commit: bool,
        protocol: TransactionProtocol,
    ) -> TransactionRequest {
        TransactionRequest::End {
            producer,
            commit,
            protocol,
            unused_id: Some(self.unused_id()),
        }
    }

    fn init(
        &mut self,
        current: Option<ProducerIdAndEpoch>,
    ) -> Result<ProducerIdAndEpoch, ErrorCode> {
        let request = self.init_request(current);
        self.ask(request)
    }

    fn add(
        &mut self,
        producer: ProducerIdAndEpoch,
        indexes: &[i32],
    ) -> Result<ProducerIdAndEpoch, ErrorCode> {
        self.ask(add_request(producer, indexes))
    }

    fn end(
        &mut self,
        by: ProducerIdAndEpoch,
        commit: bool,
        how: TransactionProtocol,
    ) -> Result<ProducerIdAndEpoch, ErrorCode> {
        let request = self.ending(by, commit, how);
        self.ask(request)
    }

    /// Stores and answers an EndTxn, but sends no marker.
    fn decide(
        &mut self,
        producer: ProducerIdAndEpoch,
        commit: bool,
        protocol: TransactionProtocol,
    ) -> ProducerIdAndEpoch {
        let request = self.ending(producer, commit, protocol);
        let mut pending = self.send(request);
        self.write(Ok(()));
        pending.try_recv().unwrap().unwrap()
    }

    fn verify(&mut self, producer: ProducerIdAndEpoch, indexes: &[i32]) -> Pending<Vec<bool>> {
        let (reply, pending) = oneshot::channel();
        (self.coordinator).verify(&ID, producer, &partitions(indexes), reply);
        pending
    }

    fn stored(&self) -> &TransactionMetadata {
        self.coordinator.describe(&ID).unwrap()
    }

    /// The partition, producer epoch and outcome of each marker written since the last call.
    fn marked(&mut self) -> Vec<(i32, i16, bool)> {
        let markers = self.markers.drain(..);
        (markers.map(|(index, it)| (index, it.producer_epoch, it.commit))).collect()
    }
}

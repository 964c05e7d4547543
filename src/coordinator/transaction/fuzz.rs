//! Fuzzes the records of `__transaction_state`, and the coordinator that is loaded from them.

use super::record::{decode, encode};
use super::{
    TransactionCoordinator, TransactionMetadata, TransactionProtocol, TransactionSettings,
    TransactionState,
};
use crate::coordinator::fuzz::{from_records, moments};
use crate::coordinator::{ProducerIdAndEpoch, StateMachine};
use crate::fuzz_input::Stored;
use crate::protocol::batch::{Batch, BatchBuilder, Compression};
use crate::protocol::{LeaderEpoch, ProducerId};

const SETTINGS: TransactionSettings = TransactionSettings {
    max_ids: 100,
    max_timeout_ms: 900_000,
    timeout_check_interval_ms: 1000,
    id_expiration_ms: 86_400_000,
    expiration_check_interval_ms: 1000,
};

pub fn run(records: &[Stored<'_>]) -> bool {
    let mut builder = BatchBuilder::new(Compression::None);
    for &(key, value) in records {
        let Ok((id, transaction)) = decode(key, value) else {
            return false;
        };
        let encoded = encode(&id, transaction.as_ref()).unwrap();
        let (id, again) = decode(&encoded.key, encoded.value.as_deref()).unwrap();
        assert_eq!(encode(&id, again.as_ref()), Ok(encoded));
        builder.push(0, Some(key), value, &[]);
    }
    let (mut coordinator, log) = (
        TransactionCoordinator::with_settings(SETTINGS, LeaderEpoch(3)),
        builder.finish(),
    );
    let replayed = coordinator.replay_batch(&Batch::parse(&log).unwrap(), &mut Vec::new());
    replayed.unwrap();
    coordinator.start(moments()[0]);
    for now in moments() {
        coordinator.tick(now);
        while coordinator.take_batch().is_some() {
            coordinator.batch_ended(Ok(()), now);
        }
    }
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    let producer = |id, epoch| ProducerIdAndEpoch {
        id: ProducerId(id),
        epoch,
    };
    let seed = |state| {
        let transaction = TransactionMetadata {
            producer: producer(5, 2),
            previous_producer: Some(producer(4, 1)),
            next_id: Some(ProducerId(6)),
            timeout_ms: 60_000,
            state,
            partitions: [("t".into(), 0), ("t".into(), 2)].into(),
            updated_ms: moments()[0].wall_ms,
            started_ms: moments()[0].wall_ms,
            protocol: TransactionProtocol::V2,
            marker_epoch: 1,
        };
        from_records(&[encode("x", Some(&transaction)), encode("y", None)].map(Result::unwrap))
    };
    TransactionState::ALL.map(seed).into()
}

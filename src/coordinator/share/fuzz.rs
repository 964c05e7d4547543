//! Loads a share coordinator from arbitrary records, and checks that what it writes reads back the same.

use super::record::{self, ShareRecord, Snapshot};
use super::state::{DeliveryState, StateBatch};
use super::{NO_START, ShareCoordinator, ShareKey, ShareState};
use crate::config::BrokerConfig;
use crate::coordinator::StateMachine;
use crate::coordinator::fuzz::{TOPIC, from_records, moments};
use crate::protocol::{LeaderEpoch, Offset, PartitionId};

pub(crate) fn run(records: &[(&[u8], Option<&[u8]>)]) -> bool {
    let mut is_accepted = true;
    let mut coordinator = ShareCoordinator::new(&BrokerConfig::default(), LeaderEpoch(0), 0);
    for &(key, value) in records {
        is_accepted &= coordinator.replay(key, value).is_ok();
        if let Ok((key, ShareRecord::Snapshot(mut snapshot))) = record::decode(key, value) {
            snapshot.state.merge(NO_START, &[]);
            let batches = &snapshot.state.batches;
            assert!(batches.windows(2).all(|pair| pair[0].last < pair[1].first));
            if key.group.len() <= i16::MAX as usize {
                let encoded = record::encode(&key, &snapshot, None, 0);
                let decoded = record::decode(&encoded.key, encoded.value.as_deref());
                assert_eq!(decoded, Ok((key, ShareRecord::Snapshot(snapshot))));
            }
        }
    }
    for now in moments() {
        coordinator.start(now);
        coordinator.tick(now);
    }
    is_accepted
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let partition = PartitionId {
        topic: TOPIC.0,
        index: 1,
    };
    let key = ShareKey {
        group: "g".into(),
        partition,
    };
    let (first, last, state, deliveries) = (Offset(7), Offset(9), DeliveryState::Acknowledged, 2);
    let batches = vec![StateBatch {
        first,
        last,
        state,
        deliveries,
    }];
    let state = ShareState {
        batches,
        ..ShareState::starting_at(1, Offset(5))
    };
    let snapshot = Snapshot {
        epoch: 0,
        created_ms: 0,
        state,
    };
    vec![from_records(&[
        record::encode(&key, &snapshot, None, 0),
        record::encode(&key, &snapshot, Some(&snapshot.state.batches), 0),
        record::tombstone(&key),
    ])]
}

//! The metadata with which one surviving broker continues after the quorum is lost for good.

use std::sync::Arc;

use uuid::Uuid;

use super::draft::Draft;
use crate::metadata::{ClusterImage, PartitionState, Topic, record};
use crate::protocol::NodeId;

/// The lost nodes may have continued without the survivor. Clients ignore a leader whose epoch is
/// below one that they have seen, and two producers must not share an id. So epochs and producer
/// ids skip far ahead.
const EPOCH_GAP: i32 = 1_000_000;
const PRODUCER_ID_GAP: i64 = 1_000_000_000;

/// The state of the survivor's replica of a partition, according to its own metadata.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LocalCopy {
    InSync,
    OutOfSync,
    Absent,
}

pub struct RecoveredMetadata {
    pub image: ClusterImage,
    /// Every topic by name, with each of its partitions in order.
    pub copies: Vec<(Arc<str>, Vec<LocalCopy>)>,
}

impl RecoveredMetadata {
    /// Makes `survivor` the only broker, and the only replica of each partition that it has. That
    /// also lowers their minimum ISR to 1. The other partitions are left without a leader.
    pub fn plan(
        before: &ClusterImage,
        survivor: NodeId,
        has_folder: impl Fn(&Topic, i32) -> bool,
    ) -> Self {
        let mut draft = Draft::new(before);
        let mut copies = Vec::new();
        for topic in before.topics_by_name() {
            let take_over = |(index, old): (i32, &PartitionState)| {
                let is_stored = has_folder(topic, index);
                let mut state = old.clone();
                state.leader_epoch.0 = old.leader_epoch.0.saturating_add(EPOCH_GAP);
                state.partition_epoch = old.partition_epoch.saturating_add(EPOCH_GAP);
                if is_stored || old.replicas.contains(&survivor) {
                    state = PartitionState {
                        leader: Some(survivor),
                        replicas: vec![survivor],
                        isr: vec![survivor],
                        elr: Vec::new(),
                        last_known_elr: Vec::new(),
                        adding: Vec::new(),
                        removing: Vec::new(),
                        ..state
                    };
                }
                draft.push(state.to_record(topic.id, index.cast_unsigned()));
                match old.isr.contains(&survivor) || old.elr.contains(&survivor) {
                    _ if !is_stored => LocalCopy::Absent,
                    true => LocalCopy::InSync,
                    false => LocalCopy::OutOfSync,
                }
            };
            let of_topic = (0..).zip(&topic.partitions).map(take_over).collect();
            copies.push((topic.name.clone(), of_topic));
        }

        let brokers = before.nodes().map(|broker| broker.id);
        let lost: Vec<_> = brokers.filter(|&node| node != survivor).collect();
        draft.fence(&lost, "the cluster goes on without it");
        for node in lost {
            draft.unregister(node).expect("the broker was just fenced");
        }
        draft.set_voter_count(1);
        let next = before.next_producer_id() + PRODUCER_ID_GAP;
        draft.push(record::ProducerIds { next });
        draft.push(record::Recovered {
            generation: before.recovery().map_or(0, |last| last.generation) + 1,
            id: Uuid::new_v4().into_bytes(),
            node: survivor.0,
        });
        let image = draft.image;
        Self { image, copies }
    }
}

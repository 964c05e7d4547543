//! Refuses to hand back a replica that Kafka would take for whole, and that may not be. Hayase would
//! find that out at its next start, but Kafka cannot. Nothing here writes.

use super::error::MigrateError;
use crate::metadata::ClusterImage;
use crate::protocol::PartitionId;
use crate::storage::DataDir;
use crate::storage::folder::partition_name;
use crate::storage::lost::LOST_TAIL_FILE;

pub fn check(image: &ClusterImage, data_dir: &DataDir) -> Result<(), MigrateError> {
    let (node, has_crashed) = (data_dir.node(), data_dir.clean_shutdown_epoch().is_none());
    for topic in image.topics_by_name() {
        for (index, state) in (0..).zip(&topic.partitions) {
            let (name, is_trusted) = (
                partition_name(&topic.name, index),
                state.in_isr_or_elr(node),
            );
            let id = PartitionId {
                topic: topic.id,
                index,
            };
            let home = data_dir
                .home_of(&topic.name, id)
                .filter(|_| state.replicas.contains(&node));
            let may_lack_tail = has_crashed && topic.config.flush_messages > 1;
            let problem = if home
                .is_some_and(|it| it.path.join(&name).join(LOST_TAIL_FILE).exists())
            {
                "has offsets that a repair gave up, which Kafka would reuse"
            } else if is_trusted && !data_dir.has_partition(&topic.name, index, topic.id) {
                "is missing"
            } else if is_trusted && may_lack_tail && state.replicas.len() > 1 {
                "may have lost unsynced records in a crash, which only Hayase can recover from the \
                 other replicas"
            } else {
                continue;
            };
            return Err(MigrateError::new(format!(
                "the replica {name} {problem}; start Hayase on all nodes, and stop it cleanly first"
            )));
        }
    }
    Ok(())
}

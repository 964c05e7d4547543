//! The topics and groups of a run. Only what the run created is ever deleted.

use super::workload::Consume;
use super::{Error, RunSetup, Workload, cannot};
use crate::client::{self, Admin, NewTopic, Position, TopicPartition};
use crate::protocol::ErrorCode;

/// Kafka's default `max.message.bytes`, rounded down.
const USUAL_BATCH_LIMIT_BYTES: usize = 1 << 20;

#[derive(Default)]
pub(super) struct RunTopics {
    pub names: Vec<String>,
    /// By topic, then by partition.
    pub partitions: Vec<TopicPartition>,
    /// Where each partition ended before the run.
    pub start_offsets: Vec<i64>,
    /// By reader, then by topic. Empty unless the run consumes through groups.
    pub groups: Vec<String>,
    created: Vec<String>,
}

impl RunTopics {
    /// Creates what is missing. A topic that exists gives the workload its partition count.
    /// After an error, [`Self::remove`] still undoes what was done.
    pub fn prepare(
        &mut self,
        admin: &mut Admin,
        workload: &mut Workload,
        setup: &RunSetup,
        run_id: u64,
    ) -> Result<(), Error> {
        let run_name = format!("hayase-bench-{:08x}", run_id as u32);
        let stem = setup.topic.as_ref().unwrap_or(&run_name);
        for index in 0..workload.topics {
            if setup.is_interrupted() {
                return Err(Error("interrupted".to_owned()));
            }
            let name = if workload.topics == 1 {
                stem.clone()
            } else {
                format!("{stem}-{index}")
            };
            match admin.create_topic(&new_topic(&name, workload)) {
                Ok(()) => self.created.push(name.clone()),
                Err(error) if exists(admin, &name, &error) => {
                    let partitions = admin.topic(&name)?.partitions.len();
                    if index > 0 && partitions != workload.partitions {
                        return Err(Error(format!(
                            "{name} has {partitions} partitions, but the topics before it have {}",
                            workload.partitions
                        )));
                    }
                    workload.partitions = partitions;
                    workload.notes.push(format!("{name} exists, and is used with its own settings and {partitions} partitions"));
                }
                Err(error) => return Err(error.into()),
            }
            self.partitions.extend(
                (0..workload.partitions).map(|index| TopicPartition::new(&name, index as i32)),
            );
            self.names.push(name);
        }
        self.start_offsets = admin.offsets(&self.partitions, Position::End)?;
        if workload.consume == Consume::Group {
            let starts: Vec<_> = self
                .partitions
                .iter()
                .cloned()
                .zip(self.start_offsets.iter().copied())
                .collect();
            let subscriptions =
                (0..workload.readers()).flat_map(|_| starts.chunks(workload.partitions));
            for (subscription, starts) in subscriptions.enumerate() {
                let group = format!("{run_name}-{subscription}");
                admin
                    .commit_offsets(&group, starts)
                    .map_err(cannot("set up a consumer group"))?;
                self.groups.push(group);
            }
        }
        Ok(())
    }

    /// How many of the run's records retention has deleted.
    pub fn deleted_records(&self, admin: &mut Admin) -> Result<u64, Error> {
        let starts = admin.offsets(&self.partitions, Position::Start)?;
        let moved = starts
            .iter()
            .zip(&self.start_offsets)
            .map(|(now, before)| now.saturating_sub(*before));
        Ok(moved.map(|count| count.max(0) as u64).sum())
    }

    /// Deletes what the run created, and says what is left.
    pub fn remove(&self, admin: &mut Admin, keep: bool) -> Option<String> {
        if keep {
            let kept: Vec<_> = self
                .created
                .iter()
                .chain(&self.groups)
                .map(String::as_str)
                .collect();
            return (!kept.is_empty()).then(|| format!("kept {}", kept.join(", ")));
        }
        let groups = self
            .groups
            .iter()
            .try_for_each(|group| admin.delete_group(group));
        for (index, name) in self.created.iter().enumerate() {
            if let Err(error) = admin.delete_topic(name) {
                return Some(format!(
                    "could not delete {}: {error}",
                    self.created[index..].join(", ")
                ));
            }
        }
        groups
            .err()
            .map(|error| format!("could not delete the run's groups: {error}"))
    }
}

/// A user who may use a topic need not be allowed to create it.
fn exists(admin: &mut Admin, name: &str, refusal: &client::Error) -> bool {
    match refusal.code().and_then(ErrorCode::try_from_code) {
        Some(ErrorCode::TopicAlreadyExists) => true,
        Some(ErrorCode::TopicAuthorizationFailed) => admin.topic(name).is_ok(),
        _ => false,
    }
}

fn new_topic(name: &str, workload: &Workload) -> NewTopic {
    let mut topic = NewTopic::new(name).partitions(workload.partitions as i32);
    if workload.replication_factor > 0 {
        topic = topic.replication_factor(workload.replication_factor.into());
    }
    let batch_bytes = (workload.batch_size.0 as usize).max(workload.stored_record_bytes() + 128);
    if batch_bytes > USUAL_BATCH_LIMIT_BYTES
        && !workload.topic_config.contains_key("max.message.bytes")
    {
        // Compressing random bytes makes them larger.
        topic = topic.config(
            "max.message.bytes",
            (batch_bytes + batch_bytes / 4).to_string(),
        );
    }
    workload
        .topic_config
        .iter()
        .fold(topic, |topic, (key, value)| topic.config(key, value))
}

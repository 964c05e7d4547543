//! The topics and groups of a run. Only what the run created is ever deleted.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::report::INTERRUPTED;
use super::workload::Consume;
use super::{Error, RunSetup, Workload, cannot};
use crate::client::{Admin, NewTopic, Position, TopicPartition};
use crate::protocol::ErrorCode;

/// Kafka's default `max.message.bytes`, rounded down.
const USUAL_BATCH_LIMIT_BYTES: usize = 1 << 20;
const CREATION_PATIENCE: Duration = Duration::from_secs(5);
const RECORD_LOCKS: &str = "share.partition.max.record.locks";

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct RunTopics {
    pub run_id: u64,
    pub names: Vec<String>,
    /// Whether the user chose the names.
    pub may_have_other_writers: bool,
    /// By topic, then by partition.
    #[serde(skip)]
    pub partitions: Vec<TopicPartition>,
    /// Where the readers start.
    pub start_offsets: Vec<i64>,
    /// Where each partition ended before the run.
    pub end_offsets: Vec<i64>,
    /// By reader, then by topic. Empty unless the run consumes through groups.
    pub groups: Vec<String>,
    groups_have_settings: bool,
    created: Vec<String>,
}

impl RunTopics {
    pub fn new(setup: &RunSetup) -> Self {
        Self {
            run_id: fastrand::u64(..),
            may_have_other_writers: setup.topic.is_some(),
            ..Self::default()
        }
    }

    /// The start of the names of the run's own topics, groups and transactional ids.
    pub fn run_name(&self) -> String {
        format!("hayase-bench-{:08x}", self.run_id as u32)
    }

    /// Creates what is missing. A topic that exists gives the workload its partition count.
    /// After an error, [`Self::remove`] still undoes what was done.
    pub fn prepare(
        &mut self,
        admin: &mut Admin,
        workload: &mut Workload,
        setup: &RunSetup,
    ) -> Result<(), Error> {
        let run_name = self.run_name();
        if workload.only_reads() && setup.topic.is_none() {
            return Err(Error(
                "a run without producers needs a --topic to read".to_owned(),
            ));
        }
        let stem = setup.topic.as_ref().unwrap_or(&run_name);
        for index in 0..workload.topics {
            if setup.is_interrupted() {
                return Err(Error(INTERRUPTED.to_owned()));
            }
            let name = if workload.topics == 1 {
                stem.clone()
            } else {
                format!("{stem}-{index}")
            };
            if !workload.only_reads() && create(admin, &name, workload)? {
                self.created.push(name.clone());
            } else {
                let partitions = partition_count(admin, &name, workload)?;
                if index > 0 && partitions != workload.partitions {
                    return Err(Error(format!(
                        "{name} has {partitions} partitions, but the topics before it have {}",
                        workload.partitions
                    )));
                }
                workload.partitions = partitions;
                workload.notes.push(format!(
                    "{name} exists, and is used with its own settings and {partitions} partitions"
                ));
            }
            self.partitions.extend(
                (0..workload.partitions).map(|index| TopicPartition::new(&name, index as i32)),
            );
            self.names.push(name);
        }
        self.end_offsets = admin.offsets(&self.partitions, Position::End)?;
        self.start_offsets = match workload.reads_old_records() {
            true => admin.offsets(&self.partitions, Position::Start)?,
            false => self.end_offsets.clone(),
        };
        if workload.reads_old_records() && self.start_offsets == self.end_offsets {
            return Err(Error(format!(
                "{stem} is empty: to read what others write from now on, add --read-from end"
            )));
        }
        if workload.consume != Consume::Assign {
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
                match workload.is_queue() {
                    true => admin.alter_share_offsets(&group, starts),
                    false => admin.commit_offsets(&group, starts),
                }
                .map_err(cannot("set up a group"))?;
                self.groups.push(group.clone());
                if workload.is_queue() && workload.record_locks > 0 {
                    let locks = workload.record_locks.to_string();
                    admin.alter_group_config(&group, &[(RECORD_LOCKS, Some(&locks))])?;
                    self.groups_have_settings = true;
                }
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
    pub fn remove(&self, admin: &mut Admin, keep: bool, has_other_writers: bool) -> Option<String> {
        if keep {
            let kept: Vec<_> = self
                .created
                .iter()
                .chain(&self.groups)
                .map(String::as_str)
                .collect();
            return (!kept.is_empty()).then(|| format!("kept {}", kept.join(", ")));
        }
        let groups = self.groups.iter().try_for_each(|group| {
            // A group's settings outlive the group.
            if self.groups_have_settings {
                admin.alter_group_config(group, &[(RECORD_LOCKS, None)])?;
            }
            admin.delete_group(group)
        });
        if has_other_writers && !self.created.is_empty() {
            return Some(format!(
                "kept {}, which others write to",
                self.created.join(", ")
            ));
        }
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

/// False if the topic exists. A user who may use a topic need not be allowed to create it.
fn create(admin: &mut Admin, name: &str, workload: &Workload) -> Result<bool, Error> {
    let Err(refusal) = admin.create_topic(&new_topic(name, workload)) else {
        return Ok(true);
    };
    match refusal.refused_with() {
        Some(ErrorCode::TopicAlreadyExists) => Ok(false),
        Some(ErrorCode::TopicAuthorizationFailed) if admin.topic(name).is_ok() => Ok(false),
        _ => Err(refusal.into()),
    }
}

/// If another run has only just created the topic, not every broker knows it yet.
fn partition_count(admin: &mut Admin, name: &str, workload: &Workload) -> Result<usize, Error> {
    let deadline = Instant::now() + CREATION_PATIENCE;
    loop {
        match admin.topic(name) {
            Err(error)
                if error.is_unknown_topic()
                    && !workload.only_reads()
                    && Instant::now() < deadline =>
            {
                std::thread::sleep(Duration::from_millis(50));
            }
            described => return Ok(described?.partitions.len()),
        }
    }
}

fn new_topic(name: &str, workload: &Workload) -> NewTopic {
    let mut topic = NewTopic::new(name).partitions(workload.partitions as i32);
    if workload.replication_factor > 0 {
        topic = topic.replication_factor(workload.replication_factor.into());
    }
    let batch_bytes = (workload.batch_size.0 as usize).max(workload.largest_record_bytes() + 128);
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

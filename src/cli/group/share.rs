//! `hayase group describe` for a share group.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{or_unknown, print_description, reachable_logs};
use crate::cli::output::{Output, Stop, or_dash};
use crate::client::{Admin, GroupInfo, TopicPartition};

#[derive(Serialize)]
struct SharePartition<'a> {
    topic: &'a str,
    partition: i32,
    /// The group's, and not the log's.
    share_start_offset: Option<i64>,
    end_offset: Option<i64>,
    /// `None` if it is unknown.
    lag: Option<i64>,
    members: Vec<&'a str>,
}

impl<'a> SharePartition<'a> {
    fn new(partition: &'a TopicPartition) -> Self {
        Self {
            topic: &partition.topic,
            partition: partition.partition,
            share_start_offset: None,
            end_offset: None,
            lag: None,
            members: Vec::new(),
        }
    }
}

pub(super) fn describe(
    admin: &mut Admin,
    group: &GroupInfo,
    out: &mut Output,
    as_json: bool,
) -> Result<(), Stop> {
    let offsets = admin.share_offsets(&group.id)?;
    let mut partitions = BTreeMap::new();
    for each in &offsets {
        let progress = SharePartition {
            share_start_offset: each.start_offset,
            lag: each.lag,
            ..SharePartition::new(&each.partition)
        };
        partitions.insert(&each.partition, progress);
    }
    for member in &group.members {
        for partition in &member.partitions {
            let progress = partitions
                .entry(partition)
                .or_insert_with(|| SharePartition::new(partition));
            progress.members.push(&member.id);
        }
    }
    let logs = reachable_logs(admin, &partitions.keys().copied().collect())?;
    for (partition, progress) in &mut partitions {
        progress.end_offset = logs.get(partition).map(|log| log.end);
    }
    let progress = Vec::from_iter(partitions.into_values());
    let headings = ["TOPIC", "PARTITION", "START", "END", "LAG", "MEMBERS"];
    let row = |each: &SharePartition<'_>| {
        [
            each.topic.to_owned(),
            each.partition.to_string(),
            or_dash(each.share_start_offset),
            or_dash(each.end_offset),
            or_unknown(each.lag),
            each.members.len().to_string(),
        ]
    };
    print_description(group, &progress, |it| it.lag, (headings, row), out, as_json)
}

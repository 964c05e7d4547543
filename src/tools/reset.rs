//! Moving a group's offsets: first a plan, which changes nothing, and then its execution.

use std::collections::BTreeMap;
use std::ops::Range;

use super::names::{select_partitions, with_nearest};
use super::range::record_from;
use super::record::OwnedRecord;
use crate::client::{Admin, Error, IsolationLevel, Position, TopicPartition};
use crate::protocol::ErrorCode;

/// The years 2001 to 2099, in seconds after the Unix epoch.
const PLAUSIBLE_TIMES: Range<i64> = 1_000_000_000..4_100_000_000;

/// Where a group is to go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// An offset outside the log becomes its start or its end.
    To(Position),
    /// Just past the next record that a member with this isolation level would get. That may be more
    /// than one offset on, after compaction or a transaction.
    PastNextRecord(IsolationLevel),
}

#[derive(Clone, Debug)]
pub struct ResetRequest {
    pub group: String,
    pub target: Target,
    /// If empty, all partitions that the group has offsets for.
    pub topics: Vec<String>,
    /// If not empty, only these partitions of the topics.
    pub partitions: Vec<i32>,
    /// Whether a group that does not exist is to be created.
    pub create: bool,
    /// Whether it must be a share group, or is to be created as one.
    pub share: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum ResetError {
    /// It names the nearest group.
    #[error(transparent)]
    NoSuchGroup(Error),
    #[error("group {0} is not a share group")]
    NotShareGroup(String),
    #[error("group {0} has {1} active member(s); stop them first")]
    HasMembers(String, usize),
    /// For a group whose members cannot be counted, with its state.
    #[error("group {0} is {1}, and not Empty; stop its members first")]
    NotEmpty(String, String),
    #[error("group {0} has no offsets")]
    NoOffsets(String),
    #[error("the group has no offset in {0}, so its next record is not known")]
    NoOffset(TopicPartition),
    #[error("the group has read all of {0}, so there is no record to skip")]
    NothingToSkip(TopicPartition),
    #[error("the group's offset in {0} has changed since the plan was made")]
    Outdated(TopicPartition),
    #[error(transparent)]
    Timestamp(#[from] LooksLikeTimestamp),
    #[error(transparent)]
    Client(#[from] Error),
}

/// An offset past every log's end that was probably meant as a time. Taken for an offset, it would
/// pass over every record.
#[derive(Debug, thiserror::Error)]
#[error(
    "offset {offset} is past the end, and looks like a timestamp; for that time write @{time_ms}"
)]
pub struct LooksLikeTimestamp {
    pub offset: i64,
    pub time_ms: i64,
}

/// A position, looked up in one partition.
#[derive(Clone, Debug)]
pub struct Resolved {
    pub partition: TopicPartition,
    /// From the log start offset to the high watermark.
    pub log: Range<i64>,
    /// Within `log`, or at its end.
    pub offset: i64,
    /// Why the offset is the log's start or end, if that is not what was asked for.
    pub warning: Option<String>,
}

#[derive(Clone, Debug)]
pub struct OffsetChange {
    pub current: Option<i64>,
    pub new: Resolved,
    /// The record that [`Target::PastNextRecord`] passes over.
    pub skipped: Option<OwnedRecord>,
}

#[derive(Clone, Debug)]
pub struct ResetPlan {
    pub group: String,
    pub is_share_group: bool,
    /// The plan can be made while the group has members, but not carried out.
    pub members: usize,
    /// Ordered by partition.
    pub changes: Vec<OffsetChange>,
}

type Offsets = BTreeMap<TopicPartition, Option<i64>>;

/// Whether the group is a share group, its number of members, and its offsets.
fn current_state(admin: &mut Admin, id: &str) -> Result<(bool, usize, Offsets), ResetError> {
    let group = admin.group_offsets(id).map_err(|error| {
        match error.refused_with() == Some(ErrorCode::GroupIdNotFound) {
            true => ResetError::NoSuchGroup(error),
            false => error.into(),
        }
    })?;
    if group.error.is_some() && group.info.state != "Empty" {
        return Err(ResetError::NotEmpty(group.info.id, group.info.state));
    }
    let offsets = (group.offsets.into_iter()).map(|it| (it.partition, it.start_offset));
    let members = group.info.members.len();
    Ok((group.info.is_share_group(), members, offsets.collect()))
}

impl ResetRequest {
    pub fn plan(&self, admin: &mut Admin) -> Result<ResetPlan, ResetError> {
        let group = self.group.clone();
        let (is_share_group, members, current) = match current_state(admin, &group) {
            Err(ResetError::NoSuchGroup(_)) if self.create => (self.share, 0, Offsets::new()),
            Err(ResetError::NoSuchGroup(error)) => {
                return Err(ResetError::NoSuchGroup(with_nearest(admin, &group, error)));
            }
            state => state?,
        };
        if self.share && !is_share_group {
            return Err(ResetError::NotShareGroup(group));
        }
        let partitions = match self.topics.as_slice() {
            [] => current.keys().cloned().collect(),
            topics => select_partitions(admin, topics, &self.partitions)?,
        };
        if partitions.is_empty() {
            return Err(match members {
                0 => ResetError::NoOffsets(group),
                _ => ResetError::HasMembers(group, members),
            });
        }
        let position = match self.target {
            Target::To(position) => position,
            Target::PastNextRecord(_) => Position::End,
        };
        let mut changes = Vec::new();
        for new in resolve::<ResetError>(admin, partitions, position)? {
            let mut change = OffsetChange {
                current: current.get(&new.partition).copied().flatten(),
                new,
                skipped: None,
            };
            if let Target::PastNextRecord(isolation_level) = self.target {
                change.pass_next_record(admin, isolation_level)?;
            }
            changes.push(change);
        }
        Ok(ResetPlan {
            group,
            is_share_group,
            members,
            changes,
        })
    }
}

impl OffsetChange {
    fn pass_next_record(
        &mut self,
        admin: &mut Admin,
        isolation_level: IsolationLevel,
    ) -> Result<(), ResetError> {
        let partition = || self.new.partition.clone();
        let current = (self.current).ok_or_else(|| ResetError::NoOffset(partition()))?;
        let next = record_from(admin, partition(), current, isolation_level, |record| {
            (record.offset(), OwnedRecord::from(record))
        })?;
        let (offset, record) = next.ok_or_else(|| ResetError::NothingToSkip(partition()))?;
        (self.new.offset, self.skipped) = (offset + 1, Some(record));
        Ok(())
    }
}

impl ResetPlan {
    /// Stores the new offsets. It refuses if the group has members, or if an offset is no longer
    /// what the plan shows as current.
    pub fn execute(&self, admin: &mut Admin) -> Result<(), ResetError> {
        let (members, current) = match current_state(admin, &self.group) {
            Err(ResetError::NoSuchGroup(_)) => (0, Offsets::new()),
            state => state.map(|(_, members, current)| (members, current))?,
        };
        if members > 0 {
            return Err(ResetError::HasMembers(self.group.clone(), members));
        }
        let mut offsets = Vec::new();
        for OffsetChange {
            current: shown,
            new,
            ..
        } in &self.changes
        {
            if current.get(&new.partition).copied().flatten() != *shown {
                return Err(ResetError::Outdated(new.partition.clone()));
            }
            offsets.push((new.partition.clone(), new.offset));
        }
        Ok(match self.is_share_group {
            true => admin.alter_share_offsets(&self.group, &offsets),
            false => admin.commit_offsets(&self.group, &offsets),
        }?)
    }
}

/// Looks `position` up in each of `partitions`, in their order.
pub fn resolve<E: From<Error> + From<LooksLikeTimestamp>>(
    admin: &mut Admin,
    partitions: Vec<TopicPartition>,
    position: Position,
) -> Result<Vec<Resolved>, E> {
    let starts = admin.offsets(&partitions, Position::Start)?;
    let ends = admin.offsets(&partitions, Position::End)?;
    let offsets = match position {
        Position::Offset(offset) => {
            if ends.iter().all(|end| offset > *end) {
                refuse_timestamp(offset)?;
            }
            vec![offset; partitions.len()]
        }
        Position::Start => starts.clone(),
        Position::End => ends.clone(),
        time => admin.offsets(&partitions, time)?,
    };
    let resolved = partitions.into_iter().enumerate().map(|(it, partition)| {
        // An offset outside the log would only trigger the members' `auto.offset.reset`.
        let (log, offset) = (
            starts[it]..ends[it],
            offsets[it].max(starts[it]).min(ends[it]),
        );
        let warning = bound_reached(position, &log, offset).map(|(reason, bound)| {
            format!("{partition}: {reason}, so the new offset is the {bound} of the log, {offset}")
        });
        Resolved {
            partition,
            log,
            offset,
            warning,
        }
    });
    Ok(resolved.collect())
}

fn bound_reached(asked: Position, log: &Range<i64>, found: i64) -> Option<(String, &'static str)> {
    Some(match asked {
        Position::Offset(offset) if offset > found => {
            (format!("offset {offset} is past the end"), "end")
        }
        Position::Offset(offset) if offset < found => {
            (format!("offset {offset} is before the start"), "start")
        }
        // An empty log has only one position, whatever the time.
        Position::Time(_) if log.is_empty() => return None,
        Position::Time(_) if found >= log.end => {
            ("no record is from that time or later".to_owned(), "end")
        }
        Position::Time(_) if found <= log.start => {
            let reason = "the oldest record kept is from that time or later";
            (reason.to_owned(), "start")
        }
        _ => return None,
    })
}

fn refuse_timestamp(offset: i64) -> Result<(), LooksLikeTimestamp> {
    let per_second = [1, 1_000, 1_000_000, 1_000_000_000];
    let is_time = |per_second: &i64| PLAUSIBLE_TIMES.contains(&(offset / per_second));
    per_second
        .into_iter()
        .find(is_time)
        .map_or(Ok(()), |per_second| {
            let time_ms = (i128::from(offset) * 1000 / i128::from(per_second)) as i64;
            Err(LooksLikeTimestamp { offset, time_ms })
        })
}

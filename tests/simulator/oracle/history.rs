//! What has been committed in one partition, and the checks of each replica's log against that.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use hayase::metadata::{PartitionState, RemoteLog};
use hayase::protocol::{LeaderEpoch, NodeId, Offset, ProducerId};
use hayase::storage::Log;
use hayase::storage::sim::SimDisk;

use super::{Checked, ensure};
use crate::coordinators::TRANSACTIONS;
use crate::plan::{Cleanup, Plan, Regime};
use crate::records::{Entry, KEYS, Value};
use crate::sim::{MOST_NODES, START_MS, node_at, place_of};

/// What has been read back from one replica's log.
#[derive(Default)]
pub struct Mirror {
    /// By offset. `None` for a record that was gone when the log was read.
    pub entries: Vec<Option<Entry>>,
    /// The log is known to have the committed records below this.
    agreed: usize,
    /// The log is open, and `entries` is up to date.
    pub is_current: bool,
    /// The log has been closed or damaged, so it may have committed records that were never read.
    pub has_been_unreadable: bool,
    /// A fault has changed the files since they were last seen to be whole. Until then `entries` says
    /// what they held before.
    pub is_damaged: bool,
    /// Its disk failed fsyncs while it was damaged, so a power cut may bring the damage back.
    pub may_lose_mended_bytes: bool,
    /// The batch in which a bit was flipped, until that is mended.
    pub flipped_at: Option<Offset>,
    /// It started empty, and has not been in the ISR since.
    pub is_first_copy: bool,
}

impl Mirror {
    pub fn end(&self) -> Offset {
        Offset(self.entries.len() as i64)
    }

    pub fn truncate(&mut self, end: Offset) {
        self.entries.truncate(end.0 as usize);
        self.agreed = self.agreed.min(self.entries.len());
    }

    /// The first offset at which this log ends or departs from `committed`.
    fn agreement_with(&mut self, committed: &[Entry]) -> usize {
        let pairs = self.entries.iter().zip(committed).skip(self.agreed);
        let agreeing = pairs.take_while(|(own, entry)| own.is_none_or(|own| own == **entry));
        self.agreed += agreeing.count();
        self.agreed
    }

    fn describe(&self, offset: usize) -> String {
        let entry = self.entries.get(offset).copied().flatten();
        entry.map_or("nothing".into(), |entry| entry.to_string())
    }
}

/// What is committed of one idempotent producer.
#[derive(Clone, Copy, Default)]
struct ProducerHistory {
    next_number: u32,
    /// The offset of its highest record.
    last_offset: usize,
}

pub struct History {
    index: usize,
    cleanup: Cleanup,
    max_producers: usize,
    /// Whether the faults are more than replication promises to survive.
    pub may_lose: bool,
    /// The only copy is damaged. What is served must be right, but the partition may stay offline.
    pub is_beyond_repair: bool,
    pub has_lost_folder: bool,
    pub has_been_damaged: bool,
    /// The newest that the quorum has committed.
    pub state: Option<PartitionState>,
    mirrors: [Mirror; MOST_NODES],
    committed: Vec<Entry>,
    producers: BTreeMap<u32, ProducerHistory>,
    /// The producers that a log has rightly forgotten, so that it could not tell their retries.
    forgotten: BTreeSet<u32>,
    /// By key, the offset of its latest committed record.
    latest: [Option<usize>; KEYS],
    /// Keys whose tombstone expired while a first copy was under way. A real first copy takes far less
    /// than `delete.retention.ms`.
    outrun_keys: [bool; KEYS],
    consumed: BTreeMap<Offset, Value>,
    /// Acknowledgements of offsets that the observer had not been able to read yet.
    unchecked_acks: Vec<(Offset, Value)>,
    /// Records below this were deleted on request, or were beyond `retention.bytes`.
    pub deletable_below: Offset,
    /// The highest local log start of any replica.
    pub highest_start: Offset,
    /// A new replica need not know the producers of the records below this.
    pub may_forget_below: Offset,
    /// The newest that the quorum has committed.
    pub remote: RemoteLog,
}

impl History {
    pub fn new(plan: &Plan, index: usize) -> Self {
        Self {
            index,
            cleanup: plan.cleanup_of(index),
            max_producers: plan.max_producers,
            may_lose: plan.regime == Regime::Reckless,
            is_beyond_repair: false,
            has_lost_folder: false,
            has_been_damaged: false,
            state: None,
            mirrors: Default::default(),
            committed: Vec::new(),
            producers: BTreeMap::new(),
            forgotten: BTreeSet::new(),
            latest: Default::default(),
            outrun_keys: Default::default(),
            consumed: BTreeMap::new(),
            unchecked_acks: Vec::new(),
            deletable_below: Offset(0),
            highest_start: Offset(0),
            may_forget_below: Offset(0),
            remote: RemoteLog::default(),
        }
    }

    pub fn mirror(&mut self, node: NodeId) -> &mut Mirror {
        &mut self.mirrors[place_of(node)]
    }

    pub fn committed_end(&self) -> Offset {
        Offset(self.committed.len() as i64)
    }

    pub fn committed(&self, offset: Offset) -> Option<Entry> {
        self.committed.get(offset.0 as usize).copied()
    }

    pub fn is_current(&self, epoch: LeaderEpoch) -> bool {
        (self.state.as_ref()).is_some_and(|state| state.leader_epoch == epoch)
    }

    /// Damage to deleted records is never mended, and can still keep a log from opening.
    pub fn has_hidden_damage(&self, node: NodeId) -> bool {
        let flipped_at = self.mirrors[place_of(node)].flipped_at;
        flipped_at.is_some_and(|offset| offset < self.deletable_below.max(self.remote.end))
    }

    pub fn note_lost_folder(&mut self, node: NodeId) {
        self.has_lost_folder = true;
        self.mirror(node).is_damaged = false;
    }

    /// A replica that is down is checked when it has opened its log again. It has registered by
    /// then, which is the controller's chance to take it out of the ISR.
    pub fn check_electable(&mut self) -> Checked {
        let Some(state) = self.state.as_ref().filter(|_| !self.may_lose) else {
            return Ok(());
        };
        for &node in state.isr.iter().chain(&state.elr).chain(&state.leader) {
            let log = &mut self.mirrors[place_of(node)];
            if !log.is_current {
                continue;
            }
            log.is_first_copy = false;
            let offset = log.agreement_with(&self.committed);
            ensure!(
                offset == self.committed.len(),
                Durability,
                "n{node} can lead t-{} and has {} at offset {offset}, where {} was committed",
                self.index,
                log.describe(offset),
                self.committed[offset]
            );
        }
        Ok(())
    }

    /// `node` holds that the records below `high_watermark` are committed.
    pub fn check_committed(&mut self, node: NodeId, high_watermark: Offset) -> Checked {
        let (index, below) = (self.index, high_watermark.0 as usize);
        ensure!(
            high_watermark <= self.mirror(node).end(),
            Agreement,
            "the high watermark of t-{index} on n{node}, {below}, is past its log"
        );
        if self.may_lose {
            return Ok(());
        }
        for offset in self.committed.len()..below {
            let entry = self.mirror(node).entries[offset];
            self.commit(node, entry.expect("only committed records are removed"))?;
        }
        let log = &mut self.mirrors[place_of(node)];
        let offset = log.agreement_with(&self.committed);
        ensure!(
            offset >= below,
            Agreement,
            "n{node} has {} at offset {offset} of t-{index}, below its high watermark, and {} was committed",
            log.describe(offset),
            self.committed[offset]
        );
        Ok(())
    }

    fn commit(&mut self, node: NodeId, entry: Entry) -> Checked {
        let (offset, Value { producer, number }) = (self.committed.len(), entry.value);
        if entry.is_idempotent {
            let known = self.producers.get(&producer).copied().unwrap_or_default();
            if number < known.next_number && self.may_have_forgotten(producer, known) {
                self.forgotten.insert(producer);
            } else {
                ensure!(
                    number == known.next_number,
                    Order,
                    "n{node} commits {entry} at offset {offset} of t-{}, and {} is due",
                    self.index,
                    known.next_number
                );
                let (next_number, last_offset) = (number + 1, offset);
                (self.producers).insert(
                    producer,
                    ProducerHistory {
                        next_number,
                        last_offset,
                    },
                );
            }
        }
        if let Some(key) = entry.key {
            self.latest[usize::from(key)] = Some(offset);
        }
        self.committed.push(entry);
        Ok(())
    }

    /// Its records have been deleted, or enough others have written since to evict it.
    fn may_have_forgotten(&self, producer: u32, known: ProducerHistory) -> bool {
        let since = self.committed[known.last_offset..].iter();
        let writers = BTreeSet::from_iter(
            since
                .filter(|it| it.is_idempotent)
                .map(|it| it.value.producer),
        );
        self.forgotten.contains(&producer)
            || (known.last_offset as i64) < self.may_forget_below.0
            || writers.len() > self.max_producers
    }

    /// A replica that could be elected must be able to tell each producer's retries, also if it has
    /// never had that producer's records.
    pub fn check_producers(&self, node: NodeId, log: &Log<SimDisk>) -> Checked {
        let is_electable = self.mirrors[place_of(node)].is_current
            && self.max_producers == usize::MAX
            && (self.state.as_ref()).is_some_and(|it| it.isr.contains(&node));
        for (&producer, &known) in self.producers.iter().filter(|_| is_electable) {
            ensure!(
                log.knows_producer(ProducerId(producer.into()))
                    || self.may_have_forgotten(producer, known),
                Order,
                "n{node} can lead t-{} and does not know producer {producer}, which wrote offset {}",
                self.index,
                known.last_offset
            );
        }
        Ok(())
    }

    /// Call when a leader's log has grown.
    pub fn note_size_of(&mut self, leader: NodeId) {
        let Cleanup::RetentionBytes(limit) = self.cleanup else {
            return;
        };
        let mut kept_bytes = 0;
        let mut entries = self.mirrors[place_of(leader)].entries.iter().enumerate();
        let last_needed = entries.rposition(|(offset, entry)| {
            let offset = Offset(offset as i64);
            let remote = self.committed(offset).filter(|_| offset < self.remote.end);
            kept_bytes += entry.or(remote).map_or(0, |it| it.size_bytes);
            kept_bytes >= limit
        });
        self.deletable_below = self
            .deletable_below
            .max(Offset(last_needed.unwrap_or(0) as i64));
    }

    /// `node` does not have these records, and holds them to be deleted or compacted.
    pub fn check_removed(&mut self, node: NodeId, offsets: Range<Offset>, now_ms: i64) -> Checked {
        for offset in offsets.start.0 as usize..offsets.end.0 as usize {
            let entry = self.committed.get(offset).copied();
            let may_be_gone = match (self.cleanup, entry) {
                _ if (offset as i64) < self.deletable_below.0 => true,
                _ if self.may_lose && self.has_lost_folder => true,
                (Cleanup::None, _) => false,
                _ if self.may_lose => true,
                (Cleanup::RetentionMs(ms), Some(entry)) => {
                    let is_old = |it: &Entry| it.timestamp_ms + ms < START_MS + now_ms;
                    // The age of lost records is estimated from the first record after them.
                    let mut after = self.committed[offset..]
                        .iter()
                        .take((offsets.end.0 as usize + 1) - offset);
                    is_old(&entry) || self.has_been_damaged && after.any(is_old)
                }
                // The coordinators' checks show whether they need what is gone.
                (Cleanup::Compact, Some(_)) if self.index >= TRANSACTIONS => true,
                (Cleanup::Compact, Some(entry)) => self.check_compacted(node, offset, entry),
                _ => false,
            };
            ensure!(
                may_be_gone,
                Retention,
                "n{node} has dropped offset {offset} of t-{}, which nothing allows",
                self.index
            );
        }
        Ok(())
    }

    fn check_compacted(&mut self, node: NodeId, offset: usize, entry: Entry) -> bool {
        let key = usize::from(entry.key.unwrap());
        let log = &self.mirrors[place_of(node)];
        if entry.is_tombstone && log.is_first_copy {
            self.outrun_keys[key] |= log.entries.iter().flatten().any(|it| it.key == entry.key);
        }
        entry.is_tombstone || self.latest[key] > Some(offset)
    }

    /// `offset` is `None` if the producer was only told that its batch is a duplicate.
    pub fn check_acknowledged(
        &mut self,
        node: NodeId,
        offset: Option<Offset>,
        value: Value,
    ) -> Checked {
        let has_unread_log = self.mirror(node).has_been_unreadable;
        match offset {
            Some(offset) if offset >= self.committed_end() && has_unread_log => {
                self.unchecked_acks.push((offset, value));
                Ok(())
            }
            _ => self.check_is_committed(offset, value),
        }
    }

    fn check_is_committed(&self, offset: Option<Offset>, value: Value) -> Checked {
        let found = match offset {
            Some(offset) => self.committed.get(offset.0 as usize),
            None => self.committed.iter().rfind(|it| it.value == value),
        };
        let found = found.map(|it| it.value);
        ensure!(
            self.may_lose || found == Some(value),
            Durability,
            "{value:?} was acknowledged at offset {offset:?} of t-{}, where {found:?} is committed",
            self.index
        );
        Ok(())
    }

    pub fn check_consumed(&mut self, offset: Offset, value: Value) -> Checked {
        let first = *self.consumed.entry(offset).or_insert(value);
        ensure!(
            self.may_lose || first == value,
            StableReads,
            "offset {offset} of t-{} has shown {first:?} and {value:?}",
            self.index
        );
        Ok(())
    }

    /// The leader of `epoch` would answer `latest` to ListOffsets. A stale leader may be behind.
    pub fn check_latest_offset(&self, epoch: LeaderEpoch, latest: Offset) -> Checked {
        ensure!(
            !self.is_current(epoch) || latest >= self.committed_end(),
            StableReads,
            "the latest offset of t-{} went back from {} to {latest}",
            self.index,
            self.committed.len()
        );
        Ok(())
    }

    /// What must hold at rest, however much was lost.
    pub fn check_at_rest(&self) -> Checked {
        let index = self.index;
        let logs = || ((0..).map(node_at).zip(&self.mirrors)).filter(|(_, log)| log.is_current);
        for &(offset, value) in &self.unchecked_acks {
            self.check_is_committed(Some(offset), value)?;
        }
        let may_forget = self.highest_start > Offset(0) || self.max_producers < usize::MAX;
        for (node, log) in logs() {
            let mut last_numbers = BTreeMap::new();
            for entry in log.entries.iter().flatten().filter(|it| it.is_idempotent) {
                let producer = entry.value.producer;
                let last = last_numbers.insert(producer, entry.value.number);
                ensure!(
                    last < Some(entry.value.number)
                        || self.forgotten.contains(&producer)
                        || self.may_lose && may_forget,
                    Order,
                    "t-{index} on n{node} has {entry} after {last:?}"
                );
            }
            self.check_keys(node, log)?;
            for (other_node, other) in logs().filter(|other| other.0 > node) {
                let mut pairs = log.entries.iter().zip(&other.entries);
                let differing = pairs.position(|(a, b)| a.is_some() && b.is_some() && a != b);
                ensure!(
                    differing.is_none(),
                    Agreement,
                    "t-{index} differs between n{node} and n{other_node} at offset {differing:?}"
                );
            }
        }
        Ok(())
    }

    /// Each key ends with its latest committed record, or has none left if that is a tombstone.
    fn check_keys(&self, node: NodeId, log: &Mirror) -> Checked {
        for (key, latest) in (0..).zip(self.latest) {
            let Some(latest) = latest.filter(|_| !self.outrun_keys[usize::from(key)]) else {
                continue;
            };
            let last =
                (log.entries.iter()).rposition(|it| it.is_some_and(|it| it.key == Some(key)));
            ensure!(
                last == Some(latest) || last.is_none() && self.committed[latest].is_tombstone,
                Compaction,
                "key {key} of t-{} ends at offset {last:?} on n{node}, and was last written at {latest}",
                self.index
            );
        }
        Ok(())
    }
}

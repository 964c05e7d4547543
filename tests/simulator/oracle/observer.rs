//! Watches one replica, and shows the oracle every change to its log. It only reads.

use std::rc::{Rc, Weak};

use hayase::protocol::batch::Batches;
use hayase::protocol::{LeaderEpoch, NodeId, Offset};
use hayase::runtime::DiskFile;
use hayase::storage::sim::SimDisk;
use hayase::storage::{Log, LogError, ReadError};

use super::{Checked, Violation, ensure};
use crate::broker::{Process, Replica};
use crate::executor::poll_once;
use crate::plan::SESSION_TIMEOUT_MS;
use crate::progress::Step;
use crate::records::{self, Entry};
use crate::sim::{Sim, trace};

/// How long after its check a round of retention may still move the log start.
const RETENTION_ROUND_MS: i64 = 300;

#[derive(Clone, Copy, PartialEq, Eq)]
struct Offsets {
    start: Offset,
    end: Offset,
    high_watermark: Offset,
    /// As ListOffsets would give it, with the leader epoch.
    latest: Option<(LeaderEpoch, Offset)>,
}

pub struct Observer {
    node: NodeId,
    partition: usize,
    log: Weak<Log<SimDisk>>,
    /// What the oracle has been shown of `log`.
    seen: Option<Offsets>,
    /// Whether this opening of the log has been the leader's.
    has_led: bool,
    /// How many coordinators have been loaded from it.
    pub generation: u64,
}

/// Why a log could not be read now.
enum Unreadable {
    /// It is being truncated, or a lock is held.
    Busy,
    Damaged(String),
}

/// The records of the batches from `from` on in one segment, and where those batches end.
fn read(log: &Log<SimDisk>, from: Offset) -> Result<(Vec<(Offset, Entry)>, Offset), Unreadable> {
    let range = match poll_once(log.read(from, log.log_end(), 1 << 20, true)) {
        None | Some(Err(ReadError::Storage(LogError::Closed))) => return Err(Unreadable::Busy),
        Some(Err(error)) => return Err(Unreadable::Damaged(error.to_string())),
        Some(Ok(None)) => return Ok((Vec::new(), log.log_end())),
        Some(Ok(Some(range))) => range,
    };
    let bytes = poll_once(range.file.read_at(range.position, range.length));
    let (bytes, mut entries, mut end) = (bytes.unwrap().unwrap(), Vec::new(), from);
    for batch in Batches::new(&bytes) {
        let batch = batch.and_then(|batch| batch.verify_checksum().map(|()| batch));
        let batch = batch.map_err(|error| Unreadable::Damaged(error.to_string()))?;
        if !(end..log.log_end()).contains(&batch.header.last_offset()) {
            return Err(Unreadable::Damaged(format!(
                "a batch is misplaced after {end}"
            )));
        }
        records::decode(&batch, end, |offset, entry| entries.push((offset, entry)));
        end = batch.header.last_offset() + 1;
    }
    match end > from {
        true => Ok((entries, end)),
        false => Err(Unreadable::Damaged(format!("no whole batch is at {from}"))),
    }
}

impl Observer {
    pub fn new(node: NodeId, partition: usize) -> Self {
        Self {
            node,
            partition,
            log: Weak::new(),
            seen: None,
            has_led: false,
            generation: 0,
        }
    }

    /// The log is no longer open.
    pub fn close(&mut self, sim: &mut Sim) {
        let mirror = sim.oracle.partitions[self.partition].mirror(self.node);
        mirror.is_current = false;
        mirror.has_been_unreadable |= self.seen.is_some();
        *self = Self::new(self.node, self.partition);
    }

    pub fn observe(&mut self, sim: &mut Sim, process: &Process, disk: &SimDisk) -> Checked {
        let replica = process.replica(self.partition);
        let log = replica.as_ref().and_then(|it| it.log().ok());
        // The last acknowledgements go out in the same turn in which the log is given up.
        if let (None, Some(replica), Some(old)) = (&log, &replica, self.log.upgrade()) {
            self.look_at(sim, replica, &old, disk)?;
        }
        let Some((replica, log)) = replica.as_ref().zip(log) else {
            if self.log.as_ptr() != Weak::new().as_ptr() {
                if replica.is_some_and(|it| it.is_impaired()) {
                    sim.progress.note(Step::LogFailure);
                }
                trace!(sim, "n{} closes t-{}", self.node, self.partition);
                self.close(sim);
            }
            return Ok(());
        };
        if self.log.as_ptr() != Rc::as_ptr(&log) {
            self.open(sim, &log);
        }
        self.look_at(sim, replica, &log, disk)
    }

    fn look_at(
        &mut self,
        sim: &mut Sim,
        replica: &Replica,
        log: &Log<SimDisk>,
        disk: &SimDisk,
    ) -> Checked {
        self.has_led |= replica.leader_log().is_ok();
        let now = Offsets {
            start: log.log_start(),
            end: log.log_end(),
            high_watermark: replica.high_watermark(),
            latest: (replica.latest_offset().ok()).map(|it| (replica.leader_epoch(), it)),
        };
        match self.seen == Some(now) {
            true => Ok(()),
            false => disk.observe(|| self.show(sim, replica, log, now)),
        }
    }

    fn open(&mut self, sim: &mut Sim, log: &Rc<Log<SimDisk>>) {
        self.close(sim);
        self.log = Rc::downgrade(log);
        trace!(sim, "n{} opens t-{}", self.node, self.partition);
        let mirror = sim.oracle.partitions[self.partition].mirror(self.node);
        if log.log_end() < mirror.end() {
            sim.progress.note(Step::RecordsLostInCrash);
        }
        // An empty log may have been restarted at a later offset, by a plan that its opening applied.
        let is_empty = log.log_start() == log.log_end();
        mirror.truncate(if mirror.is_damaged && !is_empty {
            log.log_end()
        } else {
            Offset(0)
        });
    }

    fn show(
        &mut self,
        sim: &mut Sim,
        replica: &Replica,
        log: &Log<SimDisk>,
        now: Offsets,
    ) -> Checked {
        let (node, partition, Offsets { start, end, .. }) = (self.node, self.partition, now);
        let mirror = sim.oracle.partitions[partition].mirror(node);
        let old_start = self.seen.map_or(Offset(0), |it| it.start);
        let is_restart = |old: Offsets| {
            start < old.start
                || start > mirror.end()
                || start > old.start
                    && start > old.high_watermark
                    && start == end
                    && now.latest.is_none()
        };
        if self.seen.is_some_and(is_restart) {
            sim.progress.note(Step::RestartAtOffset);
            mirror.truncate(Offset(0));
        } else if end < mirror.end() {
            sim.progress.note(Step::Truncation);
            mirror.truncate(end);
        }
        // A truncation and the next write can fall into one step.
        let is_replaced = |offset: usize, entry: &Option<Entry>| {
            let offset = Offset(offset as i64);
            offset >= start && entry.is_some_and(|it| log.epoch_at(offset) != Some(it.epoch))
        };
        while let Some(last) = mirror.entries.last()
            && self.seen.is_some()
            && is_replaced(mirror.entries.len() - 1, last)
        {
            mirror.truncate(mirror.end() + -1);
        }
        mirror.is_first_copy |= start == end;
        if self.read_news(sim, log)?.is_err() {
            sim.oracle.partitions[partition]
                .mirror(node)
                .has_been_unreadable = true;
            return Ok(());
        }
        let old = self.seen.replace(now);
        let high_watermark = now.high_watermark;
        trace!(
            sim,
            "n{node} holds {start}..{end} of t-{partition}, high watermark {high_watermark}"
        );
        if now.latest.is_some() || self.has_led {
            sim.oracle.partitions[partition].note_size_of(node);
        }
        if start > old_start {
            self.check_new_start(sim, replica, old.is_none(), old_start..start)?;
        }
        let history = &mut sim.oracle.partitions[partition];
        // During a truncation the high watermark follows the log end only at the end.
        let is_unchanged = old.is_some_and(|it| it.high_watermark == high_watermark);
        history.check_committed(
            node,
            if is_unchanged {
                high_watermark.min(end)
            } else {
                high_watermark
            },
        )?;
        history.check_electable()?;
        (now.latest).map_or(Ok(()), |(epoch, latest)| {
            history.check_latest_offset(epoch, latest)
        })
    }

    fn check_new_start(
        &self,
        sim: &mut Sim,
        replica: &Replica,
        is_opening: bool,
        removed: std::ops::Range<Offset>,
    ) -> Checked {
        let (node, partition, start) = (self.node, self.partition, removed.end);
        let (isolated_ms, is_punctual) = (sim.isolated_ms(node), sim.plan.is_punctual());
        let history = &mut sim.oracle.partitions[partition];
        let is_uploaded = start <= history.remote.end;
        if !is_uploaded {
            let removed = removed.start.max(history.remote.end)..start;
            history.check_removed(node, removed, sim.now_ms)?;
            history.may_forget_below = history.may_forget_below.max(start);
        } else if start > history.remote.start.max(removed.start)
            && !is_opening
            && history.mirror(node).entries[start.0 as usize - 1].is_none()
        {
            sim.progress.note(Step::RestartFromRemote);
        }
        let is_highest = start > history.highest_start;
        if is_highest {
            history.highest_start = start;
            sim.progress.note(Step::LogStartMoved);
        }
        // A crash may have cut the leader's own deletion short, and compaction can empty a segment.
        if is_opening || is_uploaded || !sim.plan.cleanup_of(partition).is_retention() {
            return Ok(());
        }
        ensure!(
            self.has_led || !is_highest,
            Retention,
            "n{node} starts t-{partition} at {start}, later than any leader"
        );
        let leader = history.state.as_ref().unwrap().leader;
        let is_stale = leader.is_some_and(|it| it != node)
            && replica.leader_log().is_ok()
            && isolated_ms > SESSION_TIMEOUT_MS + RETENTION_ROUND_MS;
        ensure!(
            !(is_stale && is_punctual && start > history.deletable_below && sim.plan.min_isr > 1),
            Retention,
            "n{node} applies retention to t-{partition}, though it has been cut off for {isolated_ms} ms"
        );
        Ok(())
    }

    /// Extends the mirror to the log end. The inner error means that this has to wait.
    fn read_news(&self, sim: &mut Sim, log: &Log<SimDisk>) -> Result<Result<(), ()>, Violation> {
        let (node, partition) = (self.node, self.partition);
        let history = &mut sim.oracle.partitions[partition];
        let mirror = history.mirror(node);
        mirror.is_current = false;
        let below_start = mirror.entries.len().max(log.log_start().0 as usize);
        mirror.entries.resize(below_start, None);
        while history.mirror(node).end() < log.log_end() {
            let (entries, end) = match read(log, history.mirror(node).end()) {
                Ok(read) => read,
                Err(Unreadable::Busy) => return Ok(Err(())),
                // Bytes that could not be synced may have been cut off.
                Err(_) if log.has_failed() => return Ok(Err(())),
                Err(Unreadable::Damaged(error)) => {
                    let mirror = history.mirror(node);
                    mirror.is_damaged |= mirror.may_lose_mended_bytes;
                    let is_expected = mirror.is_damaged;
                    ensure!(is_expected, Storage, "t-{partition} on n{node}: {error}");
                    return Ok(Err(()));
                }
            };
            let entries = entries
                .into_iter()
                .map(|(offset, entry)| (offset, Some(entry)));
            for (offset, entry) in entries.chain([(end, None)]) {
                let gap = history.mirror(node).end()..offset;
                if !gap.is_empty() {
                    sim.progress.note(Step::Compacted);
                    history.check_removed(node, gap, sim.now_ms)?;
                }
                let entries = &mut history.mirror(node).entries;
                entries.resize(offset.0 as usize, None);
                entries.extend(entry.map(Some));
            }
        }
        history.mirror(node).is_current = true;
        Ok(Ok(()))
    }

    /// Whether a damaged log has been mended: all of it reads as it did before the damage.
    pub fn is_whole(&self, sim: &mut Sim, disk: &SimDisk) -> bool {
        let may_lose = sim.oracle.partitions[self.partition].may_lose;
        let mirror = sim.oracle.partitions[self.partition].mirror(self.node);
        let Some(log) = self.log.upgrade().filter(|_| mirror.is_current) else {
            return false;
        };
        let (mut next, mut count) = (log.log_start(), 0);
        while mirror.is_damaged && next < log.log_end() {
            let is_known = |(offset, entry): &(Offset, Entry)| {
                mirror.entries[offset.0 as usize].is_none_or(|known| known == *entry)
            };
            match disk.observe(|| read(&log, next)) {
                Ok((entries, end)) if entries.iter().all(is_known) => {
                    (next, count) = (end, count + entries.len() as i64);
                }
                _ => return false,
            }
        }
        let may_have_gaps = may_lose || log.config().cleanup_policy.compact;
        let has_files = || crate::damage::stored_bytes(disk, self.partition) >= log.size_bytes();
        mirror.is_damaged &=
            !((may_have_gaps || count == log.log_end() - log.log_start()) && has_files());
        (mirror.flipped_at).take_if(|offset| !mirror.is_damaged && *offset >= log.log_start());
        !mirror.is_damaged
    }

    /// Reads all of the log from its disk once more.
    pub fn read_again(&mut self, sim: &mut Sim, process: &Process, disk: &SimDisk) -> Checked {
        sim.oracle.partitions[self.partition]
            .mirror(self.node)
            .truncate(Offset(0));
        self.seen = None;
        self.observe(sim, process, disk)
    }
}

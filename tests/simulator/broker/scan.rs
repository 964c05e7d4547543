//! Reads a tiered partition from its start to its end, as a consumer at its leader would, and checks
//! every record. Nothing is lost on the way here, so it sees more remote records than `Consumer`.

use std::rc::Rc;

use hayase::partition::offset_for_time;
use hayase::protocol::Offset;
use hayase::protocol::batch::Batches;
use hayase::runtime::DiskFile;
use kafka_protocol::messages::fetch_response::PartitionData;

use super::Process;
use crate::coordinators::audit;
use crate::oracle::{Checked, ensure};
use crate::plan::{Load, pick};
use crate::progress::Step;
use crate::records;
use crate::sim::{START_MS, Sim, place_of, trace};
use crate::tiering::Scan;

/// The time between two fetches while a chunk is being downloaded.
const POLL_MS: i64 = 25;
const READ_COMMITTED: i8 = 1;

impl Process {
    /// Does nothing unless this process leads the partition, and has finished its last scan.
    pub fn start_scan(self: &Rc<Self>, partition: usize) {
        let leads = (self.replica(partition)).is_some_and(|it| it.leader_log().is_ok());
        if leads && !self.is_scanning[partition].replace(true) {
            let process = self.clone();
            self.executor.spawn(async move {
                // Its chunk keeps a place in the cache for seconds, which would hold up the last scan.
                if !process.machine.sim.borrow().faults_are_over {
                    process.search_by_time(partition).await;
                }
                process.scan(partition).await;
                process.is_scanning[partition].set(false);
            });
        }
    }

    /// `None` if the check fails, which ends the run.
    fn check(&self, check: impl FnOnce(&mut Sim) -> Checked) -> Option<()> {
        let sim = &mut *self.machine.sim.borrow_mut();
        check(sim)
            .map_err(|it| sim.oracle.violation = Some(it))
            .ok()
    }

    fn was_damaged(&self) -> bool {
        self.machine.sim.borrow().oracle.was_damaged[place_of(self.id)]
    }

    /// `None` if it is given up, as after a change of leader.
    async fn scan(&self, partition: usize) -> Option<()> {
        let (node, replica, shared) = (self.id, self.replica(partition)?, &self.machine.sim);
        let is_after_faults = shared.borrow().faults_are_over;
        let has_transactions = shared.borrow().plan.load == Load::Coordinators;
        let max_bytes = pick(&mut shared.borrow_mut().rng, &[1, 300, 1 << 20]);
        let (mut next, mut shown) = (Offset(0), Vec::new());
        loop {
            let log = replica.leader_log().ok()?;
            let (start, end) = (replica.log_start(&log), replica.last_stable_offset(&log));
            self.check(|sim| {
                sim.oracle.partitions[partition].check_removed(node, next..start, sim.now_ms)
            })?;
            next = next.max(start);
            if next >= end {
                break;
            }
            drop(log);
            let read = (self.read(partition, next, max_bytes, has_transactions)).await?;
            let (may_be_wrong, mut data) = (!read.is_remote, PartitionData::default());
            let Some(range) = read.into_wire(&mut data, READ_COMMITTED) else {
                self.executor.sleep(POLL_MS).await;
                continue;
            };
            let bytes = range.file.read_at(range.position, range.length).await;
            let bytes = bytes.ok().filter(|it| it.len() == range.length)?;
            let checked = check_batches(&shared.borrow(), partition, next, &bytes);
            // Damage to a local log is sent as it is until it is found.
            if checked.is_err() && may_be_wrong && self.was_damaged() {
                return None;
            }
            self.check(|_| checked)?;
            let aborted = data.aborted_transactions.into_iter().flatten();
            let aborted = Vec::from_iter(aborted.map(|it| (it.first_offset, it.producer_id.0)));
            if !may_be_wrong {
                let progress = &mut shared.borrow_mut().progress;
                progress.note(Step::RemoteRead);
                (aborted.iter()).for_each(|_| progress.note(Step::RemoteAbortRead));
            }
            next = audit::show_committed(&bytes, aborted, next, &mut shown);
        }
        self.check(|sim| {
            trace!(sim, "n{node} has served all of t-{partition} below {next}");
            if has_transactions {
                sim.oracle.ledger.check_records(partition, &shown, false)?;
            }
            if is_after_faults {
                sim.store.scans[partition] = Some(Scan { end: next, shown });
            }
            Ok(())
        })
    }

    async fn search_by_time(&self, partition: usize) -> Option<()> {
        let replica = self.replica(partition)?;
        let (log, below) = (replica.leader_log().ok()?, replica.high_watermark());
        let now_ms = self.executor.now_ms();
        let time_ms = START_MS + self.machine.sim.borrow_mut().rng.i64(0..=now_ms);
        let found = offset_for_time(&replica, &log, time_ms, below).await.ok()?;
        let found = found.map(|it| it.offset);
        let start = replica.log_start(&*replica.leader_log().ok()?);
        let is_remote = found.is_some_and(|it| it < log.log_start());
        let was_damaged = self.was_damaged();
        self.check(|sim| {
            let history = &sim.oracle.partitions[partition];
            // The time of a marker is not known here.
            let is_late = |offset| {
                let entry = history.committed(offset).filter(|it| it.timestamp_ms > 0);
                entry.map(|it| it.timestamp_ms >= time_ms)
            };
            let mut before = (start.0..found.unwrap_or(below).0).map(Offset);
            let missed = before.find(|it| is_late(*it) == Some(true));
            ensure!(
                was_damaged || missed.is_none() && found.and_then(is_late) != Some(false),
                Tiering,
                "a search of t-{partition} for time {time_ms} gives {found:?}, and misses {missed:?}"
            );
            if is_remote {
                sim.progress.note(Step::RemoteSearch);
            }
            Ok(())
        })
    }
}

/// The batches are whole, and have the committed records from `from` on, without a gap.
fn check_batches(sim: &Sim, partition: usize, from: Offset, bytes: &[u8]) -> Checked {
    let (history, mut entries) = (&sim.oracle.partitions[partition], Vec::new());
    for batch in Batches::new(bytes) {
        let batch = batch.ok().filter(|it| it.verify_checksum().is_ok());
        ensure!(batch.is_some(), Tiering, "t-{partition} serves a bad batch");
        records::decode(&batch.unwrap(), from, |at, it| entries.push((at, it)));
    }
    // An unclean election may leave offsets without records.
    if history.may_lose {
        return Ok(());
    }
    ensure!(!entries.is_empty(), Tiering, "t-{partition} lacks {from}");
    for (due, (offset, entry)) in (from.0..).map(Offset).zip(entries) {
        ensure!(
            offset == due && history.committed(due).is_none_or(|it| it == entry),
            Tiering,
            "asked for offset {due}, t-{partition} serves {entry} at {offset}"
        );
    }
    Ok(())
}

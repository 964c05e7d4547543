//! Damage in an open log: how reads come to notice it, and how it is mended while the log is served.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt;
use tracing::{error, info, warn};

use super::Partition;
use super::faults::Loss;
use crate::broker::shard::Shard;
use crate::broker::watch::Event;
use crate::protocol::{ErrorCode, Offset};
use crate::runtime::{self, RingDisk, Signal, steady_ms};
use crate::storage::mend::{MendError, has_no_hole};
use crate::storage::{Damage, DamageMap, Log, LogError, ReadError};

pub(super) const FIRST_RETRY: Duration = Duration::from_millis(250);
pub(super) const LAST_RETRY: Duration = Duration::from_secs(5);
/// A fetch that waits or is cut short also asks for the same offset a few times.
const HARMLESS_ASKS: u32 = 2;
const REMEMBERED_ASKS: usize = 8;
/// Many consumers of one partition look the same as one that is stuck.
const CHECK_INTERVAL_MS: i64 = 1000;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Condition {
    #[default]
    Whole,
    /// It has holes, or is being examined for them.
    Damaged,
    /// Only a new copy of the whole log will do.
    BeyondMending,
}

/// What is known of the damage to one replica.
#[derive(Default)]
pub(super) struct Faults {
    condition: Cell<Condition>,
    /// What reads have met, in segments that are still to be examined.
    reports: RefCell<VecDeque<Damage>>,
    reported: Signal,
    is_attended: Cell<bool>,
    /// The offsets that were read last, and how often each.
    asks: RefCell<[(Offset, u32); REMEMBERED_ASKS]>,
    next_check_ms: Cell<i64>,
    /// Of a log that will not open. Its good parts can still mend other replicas.
    survey: RefCell<Option<Rc<DamageMap<RingDisk>>>>,
}

impl Faults {
    pub fn survey(&self) -> Option<Rc<DamageMap<RingDisk>>> {
        self.survey.borrow().clone()
    }

    pub fn set_survey(&self, survey: Option<Rc<DamageMap<RingDisk>>>) {
        self.survey.replace(survey);
    }

    /// The log has been closed. The next one starts with a clean slate.
    pub fn forget(&self) {
        self.condition.take();
        self.reports.take();
    }

    fn count_ask(&self, offset: Offset) -> u32 {
        let asks = &mut *self.asks.borrow_mut();
        let known = asks.iter().position(|ask| ask.0 == offset);
        let count = known.map_or(1, |at| asks[at].1.saturating_add(1));
        asks[..=known.unwrap_or(REMEMBERED_ASKS - 1)].rotate_right(1);
        asks[0] = (offset, count);
        count
    }
}

impl Partition {
    /// Whether the open log is known to lack records.
    fn is_damaged(&self) -> bool {
        self.faults.condition.get() != Condition::Whole
    }

    /// Whether the log is damaged, missing, or waits to be opened again.
    pub fn is_impaired(&self) -> bool {
        self.is_damaged() || self.log().err() == Some(ErrorCode::KafkaStorageError)
    }

    pub(super) fn must_give_up_log(&self) -> bool {
        let is_beyond_mending = self.faults.condition.get() == Condition::BeyondMending;
        is_beyond_mending && !self.is_trusted() && self.has_whole_peer()
    }

    /// Call after any error from the open log.
    pub fn notice_fault(&self, fault: &LogError) {
        match fault {
            LogError::Damaged(damage) => self.notice_damage(damage.clone()),
            _ if fault.is_unreadable() => {
                self.faults.condition.set(Condition::BeyondMending);
                self.attend();
            }
            _ => {}
        }
        self.work.notify();
    }

    pub(super) fn notice_damage(&self, damage: Damage) {
        let reports = &mut *self.faults.reports.borrow_mut();
        if reports.iter().all(|known| known.file != damage.file) {
            reports.push_back(damage);
            self.attend();
        }
    }

    /// Call when records from `offset` on are sent. They go unchecked, and a reader that finds them
    /// wrong asks again, so a batch that is asked for again and again is checked now.
    pub fn notice_read(&self, offset: Offset) {
        let faults = &self.faults;
        if faults.count_ask(offset) <= HARMLESS_ASKS || steady_ms() < faults.next_check_ms.get() {
            return;
        }
        faults.next_check_ms.set(steady_ms() + CHECK_INTERVAL_MS);
        if let (Ok(log), Some(partition)) = (self.log(), Shard::current().partition(self.id)) {
            runtime::spawn(async move {
                if let Err(ReadError::Storage(fault)) = log.verify(offset, 0).await {
                    partition.notice_fault(&fault);
                }
            });
        }
    }

    fn attend(&self) {
        let shard = Shard::current();
        self.faults.reported.notify();
        if let Some(partition) = shard.partition(self.id)
            && !self.faults.is_attended.replace(true)
        {
            runtime::spawn(async move {
                partition.heal(&shard).await;
                partition.faults.is_attended.set(false);
            });
        }
    }

    /// Runs for as long as the open log has damage.
    async fn heal(&self, shard: &Shard) {
        let (faults, mut pause) = (&self.faults, FIRST_RETRY);
        let (mut retry_ms, mut checked) = (0, Offset(0));
        while let Ok(log) = self.log() {
            let has_news = self.examine(&log).await;
            if faults.condition.get() == Condition::BeyondMending {
                if self.is_trusted() && self.can_be_spared(shard, &log, &mut checked).await {
                    self.confess(shard, Loss::Whole).await;
                }
                self.work.notify();
            } else if log.end_of_hole(Offset(0)).is_none() {
                if faults.condition.take() != Condition::Whole {
                    info!("{self} is whole again");
                }
                return;
            } else if has_news || steady_ms() >= retry_ms {
                if self.mend(shard, &log, pause).await {
                    continue;
                }
                pause = (pause * 2).min(LAST_RETRY);
                retry_ms = steady_ms() + pause.as_millis() as i64;
            }
            let reported = faults
                .reported
                .wait_until(|| !faults.reports.borrow().is_empty());
            reported.or(runtime::sleep(pause)).await;
        }
        faults.reports.take();
    }

    /// Two compacted logs may both have holes that neither can fill for the other. Leaving the ISR
    /// would then stop the writes, and mend nothing. The peer has no hole below `checked`.
    async fn can_be_spared(
        &self,
        shard: &Shard,
        log: &Log<RingDisk>,
        checked: &mut Offset,
    ) -> bool {
        if !self.has_whole_peer() || !self.config().cleanup_policy.compact {
            return self.has_whole_peer();
        }
        let mut rest = log.log_start().max(*checked)..self.high_watermark();
        let is_whole = has_no_hole(&mut self.peers(shard)[0], &mut rest).await;
        *checked = rest.start;
        is_whole && self.has_whole_peer()
    }

    /// Goes through the segments that have been reported. True if the log has turned out to be damaged.
    async fn examine(&self, log: &Log<RingDisk>) -> bool {
        let faults = &self.faults;
        let first = || faults.reports.borrow().front().cloned();
        while let Some(damage) = first() {
            match log.map_holes(&damage).await {
                Ok(()) | Err(LogError::Closed) => {}
                Err(fault) => {
                    error!("cannot examine {self}: {fault}");
                    self.notice_fault(&fault);
                }
            }
            faults.reports.borrow_mut().pop_front();
        }
        let is_news = !self.is_damaged() && log.end_of_hole(Offset(0)).is_some();
        if is_news && self.log().is_ok_and(|open| std::ptr::eq(&*open, log)) {
            Event::DamageFound.count();
            faults.condition.set(Condition::Damaged);
        }
        is_news
    }

    async fn mend(&self, shard: &Shard, log: &Log<RingDisk>, pause: Duration) -> bool {
        let _turn = shard.mends.acquire(1).await;
        let obstacle = match log.mend(&mut self.peers(shard)).await {
            Ok(()) => {
                Event::Mended.count();
                self.wake_readers();
                return true;
            }
            Err(obstacle) => obstacle,
        };
        match obstacle {
            MendError::Storage(LogError::Closed | LogError::Failed) => {}
            MendError::Unavailable if pause > FIRST_RETRY => {}
            MendError::Unavailable => error!(
                "{self} is damaged, and {obstacle}. The rest of it is served. If no copy is left, \
                 `hayase repair` accepts the loss"
            ),
            // The whole log would not fit either.
            MendError::Storage(fault) if fault.is_disk_full() => {
                warn!("cannot mend {self}: {fault}")
            }
            MendError::Mismatch | MendError::Storage(_) => {
                warn!("{self} cannot be mended, and waits for a whole copy: {obstacle}");
                self.faults.condition.set(Condition::BeyondMending);
                return true;
            }
        }
        false
    }
}

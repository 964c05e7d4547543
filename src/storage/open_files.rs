//! Shares out the files that one shard may have open, across all of its logs.
//!
//! A log with a [`Seat`] holds its active segment open. When the lasting seats are all taken, a log
//! borrows one to write, and gives it back once that is synced: a file that is closed with unsynced
//! bytes could lose the error of their write-back. Every other segment is opened on demand.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Weak;
use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tracing::warn;

pub(super) const OPEN_SEGMENTS_PER_SHARD: usize = 128;
/// For a shard's rings and pipes, and its first connections.
const SET_ASIDE: usize = 100;

/// Holds a file that it can open again.
pub(super) trait Release {
    /// Whether the file was used since the last call.
    fn take_used(&self) -> bool;

    fn release(&self);
}

struct Budget {
    files: usize,
    lasting_seats: Arc<Semaphore>,
    lent_seats: Arc<Semaphore>,
    brief_uses: Arc<Semaphore>,
    has_warned: bool,
    /// The segments that were opened on demand, and how many ever were.
    holders: VecDeque<Weak<dyn Release>>,
    admitted: u64,
}

impl Budget {
    /// What is not given out here is left to connections.
    fn new(files: usize) -> Self {
        let seats = |count| Arc::new(Semaphore::new(count));
        Self {
            files,
            lasting_seats: seats((files.saturating_sub(SET_ASIDE) / 5 * 3).max(files / 4)),
            lent_seats: seats((files / 32).max(1)),
            brief_uses: seats((files / 32).max(1)),
            has_warned: false,
            holders: VecDeque::new(),
            admitted: 0,
        }
    }

    fn on_demand(&self) -> usize {
        (self.files / 16).max(2)
    }
}

const MOST_FILES: usize = 1 << 28;

thread_local! {
    static BUDGET: RefCell<Budget> = RefCell::new(Budget::new(MOST_FILES));
}

/// Gives this thread's logs their part of the limit on open files. It comes before any is opened.
pub fn limit_open_files(files: u64) {
    BUDGET.set(Budget::new(files.min(MOST_FILES as u64) as usize));
}

/// The right to hold an active segment open.
pub(super) struct Seat {
    pub is_lent: bool,
    _permit: OwnedSemaphorePermit,
}

impl Seat {
    pub fn lasting() -> Option<Self> {
        BUDGET.with_borrow_mut(|budget| {
            let permit = budget.lasting_seats.clone().try_acquire_owned().ok();
            if permit.is_none() && !std::mem::replace(&mut budget.has_warned, true) {
                warn!(
                    "a shard has too many partitions for its {} of the limit on open files. The \
                     rest are slow, as they close and sync their files after each write. Raise the \
                     limit: `ulimit -n`, LimitNOFILE= in systemd, or --ulimit nofile= in Docker",
                    budget.files
                );
            }
            permit.map(|_permit| Self {
                is_lent: false,
                _permit,
            })
        })
    }

    /// A lasting seat if one has come free, and otherwise the next that can be borrowed.
    pub async fn any() -> Self {
        match Self::lasting() {
            Some(seat) => seat,
            None => Self {
                is_lent: true,
                _permit: acquire(|budget| &budget.lent_seats).await,
            },
        }
    }
}

async fn acquire(pick: fn(&Budget) -> &Arc<Semaphore>) -> OwnedSemaphorePermit {
    let semaphore = BUDGET.with_borrow(|budget| pick(budget).clone());
    semaphore.acquire_owned().await.expect("it is never closed")
}

/// Held while a small file or a folder is open to be written or synced, which every log may want at
/// once. Its holder must not wait for another.
pub(super) async fn brief_use() -> OwnedSemaphorePermit {
    acquire(|budget| &budget.brief_uses).await
}

/// Counts `holder` in, and has one that was not used lately let go if there are too many.
pub(super) fn admit(holder: Weak<dyn Release>) {
    BUDGET.with_borrow_mut(|budget| {
        let most = budget.on_demand().min(OPEN_SEGMENTS_PER_SHARD);
        let holders = &mut budget.holders;
        while holders.len() >= most {
            let Some(oldest) = holders.pop_front() else {
                break;
            };
            match oldest.upgrade() {
                Some(live) if live.take_used() => holders.push_back(oldest),
                Some(live) => live.release(),
                None => {}
            }
        }
        holders.push_back(holder);
        budget.admitted += 1;
    });
}

/// A range holds its file until it is sent, so one fetch may have only so many segments opened.
pub struct ReadAllowance {
    until_admitted: u64,
}

impl Default for ReadAllowance {
    fn default() -> Self {
        let until_admitted = BUDGET.with_borrow(|it| it.admitted + it.on_demand() as u64);
        Self { until_admitted }
    }
}

impl ReadAllowance {
    pub fn is_spent(&self) -> bool {
        BUDGET.with_borrow(|budget| budget.admitted >= self.until_admitted)
    }
}

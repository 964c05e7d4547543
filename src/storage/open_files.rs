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
/// The part of that which is not for connections.
const FOR_RUNTIME: usize = 80;

/// What the limit on open files leaves for lasting seats and connections, which share it. Clients
/// cannot take the last eighth, so new partitions still find seats.
#[derive(Clone)]
pub struct Descriptors {
    free: Arc<Semaphore>,
    kept_from_clients: usize,
    files_per_shard: usize,
}

pub type Descriptor = OwnedSemaphorePermit;

impl Descriptors {
    pub fn new(limit: u64, shards: usize) -> Self {
        let files = limit.min(MOST_FILES as u64) as usize / shards;
        let on_demand = on_demand(files).min(OPEN_SEGMENTS_PER_SHARD);
        let others = FOR_RUNTIME + 2 * brief_seats(files) + on_demand;
        let least = lasting_seats(files) + files / 8;
        let shared = shards * files.saturating_sub(others).max(least);
        Self {
            free: Arc::new(Semaphore::new(shared)),
            kept_from_clients: shared / 8,
            files_per_shard: files,
        }
    }

    pub fn any(&self) -> Option<Descriptor> {
        self.free.clone().try_acquire_owned().ok()
    }

    pub fn for_client(&self) -> Option<Descriptor> {
        let has_room = self.free.available_permits() > self.kept_from_clients;
        has_room.then(|| self.any())?
    }
}

fn lasting_seats(files: usize) -> usize {
    (files.saturating_sub(SET_ASIDE) / 5 * 3).max(files / 4)
}

fn brief_seats(files: usize) -> usize {
    (files / 32).max(1)
}

fn on_demand(files: usize) -> usize {
    (files / 16).max(2)
}

/// Holds a file that it can open again.
pub(super) trait Release {
    /// Whether the file was used since the last call.
    fn take_used(&self) -> bool;

    fn release(&self);
}

struct Budget {
    files: usize,
    descriptors: Descriptors,
    lasting_seats: Arc<Semaphore>,
    lent_seats: Arc<Semaphore>,
    brief_uses: Arc<Semaphore>,
    has_warned: bool,
    /// The segments that were opened on demand, and how many ever were.
    holders: VecDeque<Weak<dyn Release>>,
    admitted: u64,
}

impl Budget {
    fn new(descriptors: Descriptors) -> Self {
        let files = descriptors.files_per_shard;
        let seats = |count| Arc::new(Semaphore::new(count));
        Self {
            files,
            descriptors,
            lasting_seats: seats(lasting_seats(files)),
            lent_seats: seats(brief_seats(files)),
            brief_uses: seats(brief_seats(files)),
            has_warned: false,
            holders: VecDeque::new(),
            admitted: 0,
        }
    }

    fn on_demand(&self) -> usize {
        on_demand(self.files)
    }
}

const MOST_FILES: usize = 1 << 28;

thread_local! {
    static BUDGET: RefCell<Budget> = RefCell::new(Budget::new(Descriptors::new(u64::MAX, 1)));
}

/// Gives this thread's logs their part of the limit on open files. It comes before any is opened.
pub fn limit_open_files(descriptors: Descriptors) {
    BUDGET.set(Budget::new(descriptors));
}

/// The right to hold an active segment open.
pub(super) struct Seat {
    pub is_lent: bool,
    _permit: OwnedSemaphorePermit,
    _descriptor: Option<Descriptor>,
}

impl Seat {
    pub fn lasting() -> Option<Self> {
        BUDGET.with_borrow_mut(|budget| {
            let permit = budget.lasting_seats.clone().try_acquire_owned().ok();
            let permit = permit.and_then(|seat| Some((seat, budget.descriptors.any()?)));
            if permit.is_none() && !std::mem::replace(&mut budget.has_warned, true) {
                warn!(
                    "a shard has too many partitions and connections for its {} of the limit on open \
                     files. Further partitions are slow, as they close and sync their files after each \
                     write. Raise the limit: `ulimit -n`, LimitNOFILE= in systemd, or --ulimit nofile= \
                     in Docker",
                    budget.files
                );
            }
            permit.map(|(_permit, descriptor)| Self {
                is_lent: false,
                _permit,
                _descriptor: Some(descriptor),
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
                _descriptor: None,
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

//! A shard's bounded pool of pipes, for splicing.
//!
//! At most half of them may wait on a full socket. Past that, a sender closes its pipe and later
//! splices the unsent bytes again, so slow readers cannot starve the others.

use std::cell::{Cell, RefCell};
use std::io::{self, PipeReader, PipeWriter};
use std::rc::Rc;

use rustix::pipe::fcntl_setpipe_size;

use super::{Permit, Semaphore};

/// The default of `fs.pipe-max-size`, the most that an unprivileged process may ask for.
pub(super) const PIPE_BYTES: u64 = 1 << 20;
const MAX_PIPES: usize = 16;
/// With fewer, readers would mostly wait for each other.
const MIN_PIPES: usize = 4;
const SOFT_LIMIT: &str = "/proc/sys/fs/pipe-user-pages-soft";
const DEFAULT_SOFT_LIMIT_PAGES: u64 = 16_384;

pub(super) struct Pipe {
    pub reader: PipeReader,
    pub writer: PipeWriter,
}

thread_local! {
    static SHARE: Cell<usize> = const { Cell::new(0) };
    static PERMITS: Semaphore = Semaphore::new(SHARE.get());
    static EMPTY: RefCell<Vec<Rc<Pipe>>> = const { RefCell::new(Vec::new()) };
    static WAITING: Cell<usize> = const { Cell::new(0) };
}

/// How many pipes each of a broker's shards may have.
///
/// Past the soft limit, every new pipe of the user holds only two pages. That includes the one
/// inside `sendfile`. So a broker takes at most a quarter of the limit.
pub(super) fn share_of(shard_count: usize) -> usize {
    let limit = std::fs::read_to_string(SOFT_LIMIT).unwrap_or_default();
    let limit_bytes = match limit.trim().parse().unwrap_or(DEFAULT_SOFT_LIMIT_PAGES) {
        0 => u64::MAX,
        pages => pages.saturating_mul(procfs::page_size()),
    };
    match (limit_bytes / 4 / PIPE_BYTES) as usize / shard_count.max(1) {
        ..MIN_PIPES => 0,
        count => count.min(MAX_PIPES),
    }
}

pub(super) fn install(share: usize) {
    SHARE.set(share);
}

pub(super) fn uninstall() {
    EMPTY.take();
}

/// An empty pipe of [`PIPE_BYTES`]. `None` if the shard can have none of that size.
pub(super) async fn take() -> Option<(Rc<Pipe>, Permit)> {
    if SHARE.get() == 0 {
        return None;
    }
    let permit = PERMITS.with(Semaphore::clone).acquire(1).await;
    let pipe = EMPTY.with_borrow_mut(Vec::pop).or_else(|| {
        let (reader, writer) = io::pipe().ok()?;
        fcntl_setpipe_size(&writer, PIPE_BYTES as usize).ok()?;
        Some(Rc::new(Pipe { reader, writer }))
    });
    Some((pipe?, permit))
}

pub(super) fn give_back_empty(pipe: Rc<Pipe>) {
    EMPTY.with_borrow_mut(|pipes| pipes.push(pipe));
}

/// Counts a pipe as waiting on a full socket until it is dropped.
pub(super) struct WaitingPipe(());

impl WaitingPipe {
    pub fn begin() -> Option<Self> {
        (WAITING.get() < SHARE.get() / 2).then(|| {
            WAITING.set(WAITING.get() + 1);
            Self(())
        })
    }
}

impl Drop for WaitingPipe {
    fn drop(&mut self) {
        WAITING.set(WAITING.get() - 1);
    }
}

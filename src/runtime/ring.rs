//! The shard's own io_uring, called "the ring". It submits operations, wakes the tasks that wait for
//! them, and keeps each operation's memory and descriptors alive until the operation completes.

use std::any::Any;
use std::cell::RefCell;
use std::future::Future;
use std::io;
use std::os::fd::RawFd;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use io_uring::types::{Fd, SubmitArgs, Timespec};
use io_uring::{EnterFlags, IoUring, cqueue, opcode, squeue};
use slab::Slab;

use super::counters::RingUse;
use super::pending_events::PendingEvents;
use super::workers::MAX_WORKERS;

const SUBMISSION_ENTRIES: u32 = 256;
const COMPLETION_ENTRIES: u32 = 2048;
/// The `user_data` of cancellations, whose own results do not matter.
const IGNORED: u64 = u64::MAX;

enum OpState {
    Waiting(Option<Waker>),
    Done(i32),
    Multishot {
        pending: PendingEvents,
        armed: bool,
    },
    /// The future was dropped. This keeps the operation's buffers and descriptors until it completes.
    Orphan(#[expect(dead_code, reason = "held only to be dropped")] Box<dyn Any>),
}

struct Ring {
    ring: IoUring,
    slots: Slab<OpState>,
    /// Dropped only once the ring is no longer borrowed, since a destructor may use it.
    finished_orphans: Vec<OpState>,
    submitted: u64,
}

thread_local! {
    static RING: RefCell<Option<Ring>> = const { RefCell::new(None) };
}

fn with_ring<T>(use_ring: impl FnOnce(&mut Ring) -> T) -> T {
    RING.with_borrow_mut(|ring| use_ring(ring.as_mut().expect("ring I/O runs on a shard")))
}

/// Creates this thread's ring, with its kernel workers pinned to `core`.
pub(super) fn install(core: Option<usize>) -> io::Result<()> {
    let mut plain = IoUring::builder();
    plain.setup_cqsize(COMPLETION_ENTRIES);
    // From Linux 6.1, completions run inside `io_uring_enter` instead of interrupting the shard.
    let ring = plain
        .clone()
        .setup_single_issuer()
        .setup_defer_taskrun()
        .setup_taskrun_flag()
        .build(SUBMISSION_ENTRIES)
        .or_else(|_| plain.build(SUBMISSION_ENTRIES))?;
    let submitter = ring.submitter();
    if let Some(core) = core {
        submitter.register_iowq_aff(&super::host::cpu_set(core)?)?;
    }
    // The kernel's default is four for each CPU.
    submitter.register_iowq_max_workers(&mut [MAX_WORKERS as u32, 0])?;
    RING.set(Some(Ring {
        ring,
        slots: Slab::new(),
        finished_orphans: Vec::new(),
        submitted: 0,
    }));
    Ok(())
}

/// Waits until every orphan has completed, then closes the ring. All tasks must have ended.
pub(super) fn uninstall() {
    while with_ring(|ring| {
        ring.slots
            .iter()
            .any(|(_, s)| matches!(s, OpState::Orphan(_)))
    }) {
        turn(None);
    }
    RING.take();
}

pub(super) fn usage() -> RingUse {
    let is_waiting = |(_, slot): &(_, &OpState)| matches!(slot, OpState::Waiting(_));
    with_ring(|ring| RingUse {
        submitted: ring.submitted,
        in_flight: ring.slots.iter().filter(is_waiting).count() as u64,
    })
}

/// Submits what is queued and wakes the tasks whose operations have completed.
pub(super) fn turn(timeout: Option<Duration>) {
    let orphans = with_ring(|ring| {
        ring.enter(timeout);
        ring.reap();
        std::mem::take(&mut ring.finished_orphans)
    });
    drop(orphans);
}

impl Ring {
    fn enter(&mut self, timeout: Option<Duration>) {
        let queue = self.ring.submission();
        let queued = queue.len() as u32;
        let kernel_has_work = queue.taskrun() || queue.cq_overflow();
        drop(queue);
        let submitter = self.ring.submitter();
        let result = match timeout {
            Some(Duration::ZERO) if queued == 0 && !kernel_has_work => return,
            // SAFETY: there is no argument, and every queued entry was vouched for by `push`'s caller.
            Some(Duration::ZERO) => unsafe {
                submitter.enter::<libc::sigset_t>(queued, 0, EnterFlags::GETEVENTS.bits(), None)
            },
            Some(limit) => {
                submitter.submit_with_args(1, &SubmitArgs::new().timespec(&Timespec::from(limit)))
            }
            None => submitter.submit_and_wait(1),
        };
        if let Err(error) = result {
            let transient = [
                libc::ETIME,
                libc::EINTR,
                libc::EBUSY,
                libc::EAGAIN,
                libc::ENOMEM,
            ];
            let code = error.raw_os_error().unwrap_or_default();
            assert!(transient.contains(&code), "io_uring_enter failed: {error}");
        }
    }

    fn reap(&mut self) {
        for completion in self.ring.completion() {
            if completion.user_data() == IGNORED {
                continue;
            }
            let key = completion.user_data() as usize;
            let more = cqueue::more(completion.flags());
            let waker = match &mut self.slots[key] {
                OpState::Waiting(waker) => {
                    let waker = waker.take();
                    self.slots[key] = OpState::Done(completion.result());
                    waker
                }
                OpState::Multishot { pending, armed } => {
                    *armed = more;
                    // A failed poll counts as readable, so that the read reports the error.
                    pending.add(u32::try_from(completion.result()).unwrap_or(libc::POLLIN as u32));
                    None
                }
                OpState::Orphan(_) if more => None,
                OpState::Orphan(_) => {
                    self.finished_orphans.push(self.slots.remove(key));
                    None
                }
                OpState::Done(_) => unreachable!("an operation completes once"),
            };
            if let Some(waker) = waker {
                waker.wake();
            }
        }
    }

    /// Queues `entries` so that they reach the kernel in one submission, as linked entries must.
    ///
    /// # Safety
    /// What the entries point to must stay valid until they complete.
    unsafe fn push(&mut self, entries: &[squeue::Entry]) {
        self.submitted += entries.len() as u64;
        // SAFETY: the caller guarantees that what the entries point to stays valid.
        while unsafe { self.ring.submission().push_multiple(entries) }.is_err() {
            self.enter(Some(Duration::ZERO));
            self.reap();
        }
    }

    fn cancel(&mut self, key: usize, keep: Box<dyn Any>) {
        self.slots[key] = OpState::Orphan(keep);
        let entry = opcode::AsyncCancel::new(key as u64).build();
        // SAFETY: a cancellation points to nothing.
        unsafe { self.push(&[entry.user_data(IGNORED)]) };
        // Submitted at once, so that a poll that is still queued finds its descriptor open.
        self.enter(Some(Duration::ZERO));
    }
}

/// An operation in flight. It resolves to the kernel's result and the resources `K` that it kept alive.
pub(super) struct Op<K: 'static> {
    key: usize,
    keep: Option<K>,
}

/// Starts an operation.
///
/// # Safety
/// `keep` must own every descriptor that `entry` names and all memory that it points to, and that
/// memory must not move when `keep` does.
pub(super) unsafe fn submit<K>(entry: squeue::Entry, keep: K) -> Op<K> {
    with_ring(|ring| {
        let key = ring.slots.insert(OpState::Waiting(None));
        // SAFETY: the `Op`, or its orphan slot, holds `keep` until the entry completes.
        unsafe { ring.push(&[entry.user_data(key as u64)]) };
        Op {
            key,
            keep: Some(keep),
        }
    })
}

/// Starts `second` once `first` has completed in full. Otherwise `second` fails with `ECANCELED`.
///
/// # Safety
/// As for [`submit`], for both entries.
pub(super) unsafe fn submit_linked<K: Clone>(
    first: squeue::Entry,
    second: squeue::Entry,
    keep: K,
) -> [Op<K>; 2] {
    with_ring(|ring| {
        let keys = [(); 2].map(|()| ring.slots.insert(OpState::Waiting(None)));
        let first = first.flags(squeue::Flags::IO_LINK);
        let entries = [
            first.user_data(keys[0] as u64),
            second.user_data(keys[1] as u64),
        ];
        // SAFETY: each `Op`, or its orphan slot, holds a `keep` until its entry completes.
        unsafe { ring.push(&entries) };
        keys.map(|key| Op {
            key,
            keep: Some(keep.clone()),
        })
    })
}

impl<K: Unpin> Future for Op<K> {
    type Output = (io::Result<usize>, K);

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        assert!(self.keep.is_some(), "polled after it completed");
        let key = self.key;
        let result = with_ring(|ring| match &mut ring.slots[key] {
            OpState::Waiting(waker) => {
                *waker = Some(cx.waker().clone());
                None
            }
            &mut OpState::Done(result) => {
                ring.slots.remove(key);
                Some(result)
            }
            _ => unreachable!("the slot belongs to this operation"),
        });
        match result.and_then(|result| Some((result, self.keep.take()?))) {
            Some((result, keep)) => {
                let error = |_| io::Error::from_raw_os_error(-result);
                Poll::Ready((usize::try_from(result).map_err(error), keep))
            }
            None => Poll::Pending,
        }
    }
}

impl<K> Drop for Op<K> {
    fn drop(&mut self) {
        let Some(keep) = self.keep.take() else { return };
        if with_ring(|ring| matches!(ring.slots[self.key], OpState::Done(_))) {
            with_ring(|ring| ring.slots.remove(self.key));
        } else {
            with_ring(|ring| ring.cancel(self.key, Box::new(keep)));
        }
    }
}

/// A multishot poll, which reports each time that a descriptor becomes readable or its peer hangs up.
///
/// Its owner must drop it before closing the descriptor.
pub(super) struct PollWatch {
    key: usize,
    fd: RawFd,
}

impl PollWatch {
    pub(super) fn new(fd: RawFd) -> Self {
        let slot = OpState::Multishot {
            pending: PendingEvents::default(),
            armed: false,
        };
        let key = with_ring(|ring| ring.slots.insert(slot));
        Self { key, fd }
    }

    pub(super) fn poll_events(&self, cx: &Context<'_>) -> Poll<u32> {
        with_ring(|ring| {
            let OpState::Multishot { pending, armed } = &mut ring.slots[self.key] else {
                unreachable!("the slot belongs to this watch");
            };
            if let ready @ Poll::Ready(_) = pending.poll(cx) {
                return ready;
            }
            if !std::mem::replace(armed, true) {
                let interest = (libc::POLLIN | libc::POLLRDHUP) as u32;
                let poll = opcode::PollAdd::new(Fd(self.fd), interest).multi(true);
                // SAFETY: a poll points to no memory, and dropping the watch submits it, so the
                // kernel looks the descriptor up before it is closed.
                unsafe { ring.push(&[poll.build().user_data(self.key as u64)]) };
            }
            Poll::Pending
        })
    }
}

impl Drop for PollWatch {
    fn drop(&mut self) {
        with_ring(|ring| {
            if matches!(ring.slots[self.key], OpState::Multishot { armed: true, .. }) {
                ring.cancel(self.key, Box::new(()));
            } else {
                ring.slots.remove(self.key);
            }
        });
    }
}

//! The shard's own io_uring: submits operations, wakes the tasks that wait for them, and keeps each
//! operation's memory and descriptors alive until the kernel has finished with them.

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

const SUBMISSION_ENTRIES: u32 = 256;
const COMPLETION_ENTRIES: u32 = 2048;
/// Buffered writes, splices and fsyncs share the kernel's workers. Its default of four per CPU would
/// let a burst of fsyncs hold up the rest.
const KERNEL_WORKERS: u32 = 64;
/// The `user_data` of cancellations, whose own results do not matter.
const IGNORED: u64 = u64::MAX;

enum Slot {
    Waiting(Option<Waker>),
    Done(i32),
    /// A repeating poll. `events` gathers what happened since its owner last looked.
    Watch {
        events: u32,
        armed: bool,
        waker: Option<Waker>,
    },
    /// The future was dropped. What the kernel may still touch stays here until it completes.
    Orphan(#[expect(dead_code, reason = "held only to be dropped")] Box<dyn Any>),
}

struct Ring {
    ring: IoUring,
    slots: Slab<Slot>,
    /// Dropped only once the ring is no longer borrowed, since a destructor may use it.
    finished_orphans: Vec<Slot>,
    submitted: u64,
}

thread_local! {
    static RING: RefCell<Option<Ring>> = const { RefCell::new(None) };
}

fn with_ring<T>(use_ring: impl FnOnce(&mut Ring) -> T) -> T {
    RING.with_borrow_mut(|ring| use_ring(ring.as_mut().expect("ring I/O runs on a shard")))
}

/// Gives this thread its ring, with the kernel's workers on `core`.
pub(super) fn install(core: usize) -> io::Result<()> {
    let mut plain = IoUring::builder();
    plain.setup_cqsize(COMPLETION_ENTRIES);
    // From Linux 6.1, completions are processed when we ask, instead of interrupting the shard.
    let ring = plain
        .clone()
        .setup_single_issuer()
        .setup_defer_taskrun()
        .setup_taskrun_flag()
        .build(SUBMISSION_ENTRIES)
        .or_else(|_| plain.build(SUBMISSION_ENTRIES))?;
    let submitter = ring.submitter();
    submitter.register_iowq_aff(&super::host::cpu_set(core)?)?;
    submitter.register_iowq_max_workers(&mut [KERNEL_WORKERS, 0])?;
    RING.set(Some(Ring {
        ring,
        slots: Slab::new(),
        finished_orphans: Vec::new(),
        submitted: 0,
    }));
    Ok(())
}

/// Waits until the kernel has let go of every orphan, then closes the ring. All tasks have ended.
pub(super) fn uninstall() {
    while with_ring(|ring| ring.slots.iter().any(|(_, s)| matches!(s, Slot::Orphan(_)))) {
        turn(Wait::Forever);
    }
    RING.take();
}

#[derive(Clone, Copy, Debug, Default)]
pub struct RingUse {
    /// Entries queued since the shard started.
    pub submitted: u64,
    /// Operations that a task waits for. The polls of sockets are not among them.
    pub in_flight: u64,
}

/// This shard's.
pub fn ring_use() -> RingUse {
    let is_waiting = |(_, slot): &(_, &Slot)| matches!(slot, Slot::Waiting(_));
    with_ring(|ring| RingUse {
        submitted: ring.submitted,
        in_flight: ring.slots.iter().filter(is_waiting).count() as u64,
    })
}

/// How long [`turn`] may sleep when nothing has completed.
#[derive(Clone, Copy)]
pub(super) enum Wait {
    No,
    For(Duration),
    Forever,
}

/// Submits what is queued and wakes the tasks whose operations have completed.
pub(super) fn turn(wait: Wait) {
    let orphans = with_ring(|ring| {
        ring.enter(wait);
        ring.reap();
        std::mem::take(&mut ring.finished_orphans)
    });
    drop(orphans);
}

impl Ring {
    fn enter(&mut self, wait: Wait) {
        let queue = self.ring.submission();
        let queued = queue.len() as u32;
        let kernel_has_work = queue.taskrun() || queue.cq_overflow();
        drop(queue);
        let submitter = self.ring.submitter();
        let result = match wait {
            Wait::No if queued == 0 && !kernel_has_work => return,
            // SAFETY: there is no argument, and every queued entry was vouched for by `push`'s caller.
            Wait::No => unsafe {
                submitter.enter::<libc::sigset_t>(queued, 0, EnterFlags::GETEVENTS.bits(), None)
            },
            Wait::For(limit) => {
                submitter.submit_with_args(1, &SubmitArgs::new().timespec(&Timespec::from(limit)))
            }
            Wait::Forever => submitter.submit_and_wait(1),
        };
        if let Err(error) = result {
            let passing = [
                libc::ETIME,
                libc::EINTR,
                libc::EBUSY,
                libc::EAGAIN,
                libc::ENOMEM,
            ];
            let code = error.raw_os_error().unwrap_or_default();
            assert!(passing.contains(&code), "io_uring_enter failed: {error}");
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
                Slot::Waiting(waker) => {
                    let waker = waker.take();
                    self.slots[key] = Slot::Done(completion.result());
                    waker
                }
                Slot::Watch {
                    events,
                    armed,
                    waker,
                } => {
                    // A poll that failed counts as readable: the read finds out what is wrong.
                    *events |= u32::try_from(completion.result()).unwrap_or(libc::POLLIN as u32);
                    *armed = more;
                    waker.take()
                }
                Slot::Orphan(_) if more => None,
                Slot::Orphan(_) => {
                    self.finished_orphans.push(self.slots.remove(key));
                    None
                }
                Slot::Done(_) => unreachable!("an operation completes once"),
            };
            if let Some(waker) = waker {
                waker.wake();
            }
        }
    }

    /// Queues `entries` so that they reach the kernel in one submission, as a link needs.
    ///
    /// # Safety
    /// What the entries point to must stay valid until they complete.
    unsafe fn push(&mut self, entries: &[squeue::Entry]) {
        self.submitted += entries.len() as u64;
        // SAFETY: passed on from the caller.
        while unsafe { self.ring.submission().push_multiple(entries) }.is_err() {
            self.enter(Wait::No);
            self.reap();
        }
    }

    fn abandon(&mut self, key: usize, keep: Box<dyn Any>) {
        self.slots[key] = Slot::Orphan(keep);
        let cancel = opcode::AsyncCancel::new(key as u64).build();
        // SAFETY: a cancellation points to nothing.
        unsafe { self.push(&[cancel.user_data(IGNORED)]) };
        // Submitted at once, so that a poll that is still queued finds its descriptor open.
        self.enter(Wait::No);
    }
}

/// An operation in flight. It gives the kernel's result, and `K` back.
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
        let key = ring.slots.insert(Slot::Waiting(None));
        // SAFETY: the `Op`, or its orphan slot, holds `keep` until the entry completes.
        unsafe { ring.push(&[entry.user_data(key as u64)]) };
        Op {
            key,
            keep: Some(keep),
        }
    })
}

/// Starts `second` once `first` has done all of its work. If not, `second` gives `ECANCELED`.
///
/// # Safety
/// As for [`submit`], for both entries.
pub(super) unsafe fn submit_linked<K: Clone>(
    first: squeue::Entry,
    second: squeue::Entry,
    keep: K,
) -> [Op<K>; 2] {
    with_ring(|ring| {
        let keys = [(); 2].map(|()| ring.slots.insert(Slot::Waiting(None)));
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
            Slot::Waiting(waker) => {
                *waker = Some(cx.waker().clone());
                None
            }
            &mut Slot::Done(result) => {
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
        if with_ring(|ring| matches!(ring.slots[self.key], Slot::Done(_))) {
            with_ring(|ring| ring.slots.remove(self.key));
        } else {
            with_ring(|ring| ring.abandon(self.key, Box::new(keep)));
        }
    }
}

/// Reports each time that a descriptor becomes readable or its peer hangs up.
///
/// Its owner must drop it before closing the descriptor.
pub(super) struct Watch {
    key: usize,
    fd: RawFd,
}

impl Watch {
    pub(super) fn new(fd: RawFd) -> Self {
        let slot = Slot::Watch {
            events: 0,
            armed: false,
            waker: None,
        };
        let key = with_ring(|ring| ring.slots.insert(slot));
        Self { key, fd }
    }

    /// Takes the `poll(2)` events seen since the last call. One task at a time may wait.
    pub(super) fn poll_events(&self, cx: &Context<'_>) -> Poll<u32> {
        with_ring(|ring| {
            let Slot::Watch {
                events,
                armed,
                waker,
            } = &mut ring.slots[self.key]
            else {
                unreachable!("the slot belongs to this watch");
            };
            if *events != 0 {
                return Poll::Ready(std::mem::take(events));
            }
            *waker = Some(cx.waker().clone());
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

impl Drop for Watch {
    fn drop(&mut self) {
        with_ring(|ring| {
            if matches!(ring.slots[self.key], Slot::Watch { armed: true, .. }) {
                ring.abandon(self.key, Box::new(()));
            } else {
                ring.slots.remove(self.key);
            }
        });
    }
}

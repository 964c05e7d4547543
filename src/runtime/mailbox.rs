//! A shard's mailbox: the queue through which any thread sends it work and replies.
//!
//! Sending never blocks and never drops a message, so two shards cannot deadlock. Backpressure is
//! applied where requests are admitted. Messages from one thread arrive in order. A task's waker never
//! leaves its shard, since glommio's idle reactor would not deliver a wake-up from another thread.

use std::any::Any;
use std::cell::{OnceCell, RefCell};
use std::fs::File;
use std::future::{Future, poll_fn};
use std::io::{self, Write};
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};

use crossbeam_queue::SegQueue;
use slab::Slab;

/// The most messages handled in one turn of the event loop.
const DRAIN_LIMIT: usize = 1024;

type ReplyValue = Option<Box<dyn Any + Send>>;

enum MailboxMessage {
    Run(Box<dyn FnOnce() + Send>),
    Reply(usize, ReplyValue),
}

struct MailboxState {
    queue: SegQueue<MailboxMessage>,
    asleep: AtomicBool,
    /// Wakes the shard. It is never read: each write is an edge for the driver.
    eventfd: File,
}

/// Sends to one shard from any thread.
#[derive(Clone)]
pub struct Mailbox(Arc<MailboxState>);

enum ReplyState {
    Waiting(Option<Waker>),
    Arrived(ReplyValue),
    Abandoned,
}

thread_local! {
    static OWN_MAILBOX: OnceCell<Mailbox> = const { OnceCell::new() };
    /// The shards that this one has woken in its current turn, and whether it has sent them more since.
    static WOKEN: RefCell<Vec<(Mailbox, bool)>> = const { RefCell::new(Vec::new()) };
    static REPLIES: RefCell<Slab<ReplyState>> = const { RefCell::new(Slab::new()) };
}

pub(super) fn install(mailbox: Mailbox) {
    OWN_MAILBOX.with(|own| drop(own.set(mailbox)));
}

impl Mailbox {
    pub(super) fn new() -> io::Result<Self> {
        // SAFETY: the call takes no pointer.
        let fd = unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) };
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(Self(Arc::new(MailboxState {
            queue: SegQueue::new(),
            asleep: AtomicBool::new(false),
            // SAFETY: the descriptor is new, and nothing else owns it.
            eventfd: unsafe { File::from_raw_fd(fd) },
        })))
    }

    /// Has the shard run `work`, which must not take long.
    pub fn post(&self, work: impl FnOnce() + Send + 'static) {
        self.send(MailboxMessage::Run(Box::new(work)));
    }

    /// The number of queued messages.
    pub fn depth(&self) -> usize {
        self.0.queue.len()
    }

    /// A shard wakes a receiver at its first message, and defers further wake-ups to the end of its
    /// turn. A wake-up costs more than most messages, and the receiver would sleep again after each.
    fn send(&self, message: MailboxMessage) {
        self.0.queue.push(message);
        if !self.is_asleep() {
            return;
        }
        let is_shard = OWN_MAILBOX.try_with(|own| own.get().is_some()) == Ok(true);
        if !is_shard || WOKEN.try_with(|woken| self.defer_wake(&mut woken.borrow_mut())) != Ok(true)
        {
            self.wake();
        }
    }

    fn defer_wake(&self, woken: &mut Vec<(Self, bool)>) -> bool {
        match woken.iter_mut().find(|(it, _)| Arc::ptr_eq(&it.0, &self.0)) {
            Some((_, has_more)) => *has_more = true,
            None => {
                woken.push((self.clone(), false));
                return false;
            }
        }
        true
    }

    fn is_asleep(&self) -> bool {
        // Pairs with the fence in `announce_sleep`: either we see it asleep, or it sees the message.
        fence(Ordering::SeqCst);
        self.0.asleep.load(Ordering::Relaxed)
    }

    fn wake(&self) {
        if self.0.asleep.swap(false, Ordering::Relaxed) {
            // Fails only after 2^64 writes.
            let _ = (&self.0.eventfd).write(&1_u64.to_ne_bytes());
        }
    }

    pub(super) fn eventfd(&self) -> RawFd {
        self.0.eventfd.as_raw_fd()
    }

    /// Asks senders to write to the eventfd. Returns false if a message is queued, so the shard must not sleep.
    pub(super) fn announce_sleep(&self) -> bool {
        self.0.asleep.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        let empty = self.0.queue.is_empty();
        if !empty {
            self.announce_awake();
        }
        empty
    }

    pub(super) fn announce_awake(&self) {
        self.0.asleep.store(false, Ordering::Relaxed);
    }

    pub(super) fn drain(&self) {
        for message in std::iter::from_fn(|| self.0.queue.pop()).take(DRAIN_LIMIT) {
            super::count(|counters| counters.messages += 1);
            match message {
                MailboxMessage::Run(work) => work(),
                MailboxMessage::Reply(key, value) => deliver(key, value),
            }
        }
    }
}

/// Wakes the shards that have been sent more since this one woke them.
pub(super) fn end_turn() {
    WOKEN.with_borrow_mut(|woken| {
        let waiting = woken.drain(..).filter(|(_, has_more)| *has_more);
        waiting.for_each(|(mailbox, _)| mailbox.wake());
    });
}

fn deliver(key: usize, value: ReplyValue) {
    let unwanted = REPLIES.with_borrow_mut(|replies| {
        let ReplyState::Waiting(waker) = &mut replies[key] else {
            replies.remove(key);
            return value;
        };
        if let Some(waker) = waker.take() {
            waker.wake();
        }
        replies[key] = ReplyState::Arrived(value);
        None
    });
    drop(unwanted);
}

/// A one-shot channel from any thread to the calling shard.
pub fn reply<T: Send + 'static>() -> (RemoteSender<T>, RemoteReceiver<T>) {
    let mailbox =
        OWN_MAILBOX.with(|own| own.get().expect("replies are awaited on a shard").clone());
    let key = REPLIES.with_borrow_mut(|replies| replies.insert(ReplyState::Waiting(None)));
    let sender = RemoteSender {
        mailbox,
        key,
        value: None,
    };
    let receiver = RemoteReceiver {
        key: Some(key),
        on_this_shard: PhantomData,
    };
    (sender, receiver)
}

/// The sending half. If it is dropped unused, the receiver resolves to `None`.
pub struct RemoteSender<T: Send + 'static> {
    mailbox: Mailbox,
    key: usize,
    value: Option<Box<T>>,
}

impl<T: Send + 'static> RemoteSender<T> {
    pub fn send(mut self, value: T) {
        self.value = Some(Box::new(value));
    }
}

impl<T: Send + 'static> Drop for RemoteSender<T> {
    fn drop(&mut self) {
        let value = self.value.take().map(|value| value as Box<dyn Any + Send>);
        self.mailbox.send(MailboxMessage::Reply(self.key, value));
    }
}

/// The receiving half, which stays on its shard.
pub struct RemoteReceiver<T> {
    key: Option<usize>,
    on_this_shard: PhantomData<*const T>,
}

impl<T: 'static> Future for RemoteReceiver<T> {
    type Output = Option<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<T>> {
        let key = self.key.expect("polled after it completed");
        REPLIES.with_borrow_mut(|replies| {
            if let ReplyState::Waiting(waker) = &mut replies[key] {
                *waker = Some(cx.waker().clone());
                return Poll::Pending;
            }
            self.key = None;
            let ReplyState::Arrived(value) = replies.remove(key) else {
                unreachable!("only dropping the receiver abandons it");
            };
            Poll::Ready(value.map(|value| *value.downcast().expect("both halves have one type")))
        })
    }
}

impl<T> Drop for RemoteReceiver<T> {
    fn drop(&mut self) {
        let Some(key) = self.key else { return };
        let previous = REPLIES.with_borrow_mut(|replies| match replies[key] {
            ReplyState::Waiting(_) => std::mem::replace(&mut replies[key], ReplyState::Abandoned),
            _ => replies.remove(key),
        });
        drop(previous);
    }
}

/// Awaits a future that another thread wakes, such as a channel from the control plane. The future gets
/// a waker that goes through the mailbox.
pub async fn bridge<F: Future>(future: F) -> F::Output {
    struct MailboxWaker(Mutex<Option<RemoteSender<()>>>);

    impl Wake for MailboxWaker {
        fn wake(self: Arc<Self>) {
            drop(self.0.lock().map(|mut reply| reply.take()));
        }
    }

    let mut future = pin!(future);
    loop {
        let (reply, woken) = reply();
        let waker = Waker::from(Arc::new(MailboxWaker(Mutex::new(Some(reply)))));
        let poll = poll_fn(|_| Poll::Ready(future.as_mut().poll(&mut Context::from_waker(&waker))));
        if let Poll::Ready(output) = poll.await {
            return output;
        }
        woken.await;
    }
}

//! A shard's inbox, and the answers that come back through it.
//!
//! Sending never waits and never drops, so two shards cannot block each other; the bound on what is
//! in flight is kept where requests are admitted. Messages from one thread arrive in order. A task's
//! waker never leaves its shard.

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

/// The most messages handled between two looks at the ring.
const DRAIN_LIMIT: usize = 1024;

type Value = Option<Box<dyn Any + Send>>;

enum Message {
    Run(Box<dyn FnOnce() + Send>),
    Reply(usize, Value),
}

struct Inbox {
    queue: SegQueue<Message>,
    asleep: AtomicBool,
    /// An eventfd. It is never read: each write is an edge for the ring's poll.
    doorbell: File,
}

/// The way to reach one shard from any thread.
#[derive(Clone)]
pub struct Mailbox(Arc<Inbox>);

enum Awaited {
    Waiting(Option<Waker>),
    Arrived(Value),
    Abandoned,
}

thread_local! {
    static OWN: OnceCell<Mailbox> = const { OnceCell::new() };
    /// The shards that this one has woken in its present turn, and whether it has sent them more since.
    static WOKEN: RefCell<Vec<(Mailbox, bool)>> = const { RefCell::new(Vec::new()) };
    static AWAITED: RefCell<Slab<Awaited>> = const { RefCell::new(Slab::new()) };
}

pub(super) fn install(mailbox: Mailbox) {
    OWN.with(|own| drop(own.set(mailbox)));
}

impl Mailbox {
    pub(super) fn new() -> io::Result<Self> {
        // SAFETY: the call takes no pointer.
        let fd = unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) };
        if fd < 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(Self(Arc::new(Inbox {
            queue: SegQueue::new(),
            asleep: AtomicBool::new(false),
            // SAFETY: the descriptor is new, and nothing else owns it.
            doorbell: unsafe { File::from_raw_fd(fd) },
        })))
    }

    /// Has the shard run `work`, which must not take long.
    pub fn post(&self, work: impl FnOnce() + Send + 'static) {
        self.send(Message::Run(Box::new(work)));
    }

    /// How many messages wait.
    pub fn depth(&self) -> usize {
        self.0.queue.len()
    }

    /// A shard wakes another at once, and then not again before its turn ends. Waking costs more than
    /// most messages do, and the other would go back to sleep after each.
    fn send(&self, message: Message) {
        self.0.queue.push(message);
        if !self.is_asleep() {
            return;
        }
        let is_shard = OWN.try_with(|own| own.get().is_some()) == Ok(true);
        if !is_shard || WOKEN.try_with(|woken| self.can_wait(&mut woken.borrow_mut())) != Ok(true) {
            self.ring();
        }
    }

    fn can_wait(&self, woken: &mut Vec<(Self, bool)>) -> bool {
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

    fn ring(&self) {
        if self.0.asleep.swap(false, Ordering::Relaxed) {
            // Fails only after 2^64 rings.
            let _ = (&self.0.doorbell).write(&1_u64.to_ne_bytes());
        }
    }

    pub(super) fn doorbell(&self) -> RawFd {
        self.0.doorbell.as_raw_fd()
    }

    /// Asks senders to ring the doorbell. Returns false if there is a message, and so no sleep.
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
                Message::Run(work) => work(),
                Message::Reply(key, value) => deliver(key, value),
            }
        }
    }
}

/// Wakes the shards that have been sent more since this one woke them.
pub(super) fn end_turn() {
    WOKEN.with_borrow_mut(|woken| {
        let waiting = woken.drain(..).filter(|(_, has_more)| *has_more);
        waiting.for_each(|(mailbox, _)| mailbox.ring());
    });
}

fn deliver(key: usize, value: Value) {
    let unwanted = AWAITED.with_borrow_mut(|awaited| {
        let Awaited::Waiting(waker) = &mut awaited[key] else {
            awaited.remove(key);
            return value;
        };
        if let Some(waker) = waker.take() {
            waker.wake();
        }
        awaited[key] = Awaited::Arrived(value);
        None
    });
    drop(unwanted);
}

/// A way for any thread to send this shard one value.
pub fn reply<T: Send + 'static>() -> (Reply<T>, Answer<T>) {
    let mailbox = OWN.with(|own| own.get().expect("answers are awaited on a shard").clone());
    let key = AWAITED.with_borrow_mut(|awaited| awaited.insert(Awaited::Waiting(None)));
    let reply = Reply {
        mailbox,
        key,
        value: None,
    };
    let answer = Answer {
        key: Some(key),
        on_this_shard: PhantomData,
    };
    (reply, answer)
}

/// The sending half. Dropping it unused gives the other half `None`.
pub struct Reply<T: Send + 'static> {
    mailbox: Mailbox,
    key: usize,
    value: Option<Box<T>>,
}

impl<T: Send + 'static> Reply<T> {
    pub fn send(mut self, value: T) {
        self.value = Some(Box::new(value));
    }
}

impl<T: Send + 'static> Drop for Reply<T> {
    fn drop(&mut self) {
        let value = self.value.take().map(|value| value as Box<dyn Any + Send>);
        self.mailbox.send(Message::Reply(self.key, value));
    }
}

/// The waiting half.
pub struct Answer<T> {
    key: Option<usize>,
    on_this_shard: PhantomData<*const T>,
}

impl<T: 'static> Future for Answer<T> {
    type Output = Option<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<T>> {
        let key = self.key.expect("polled after it completed");
        AWAITED.with_borrow_mut(|awaited| {
            if let Awaited::Waiting(waker) = &mut awaited[key] {
                *waker = Some(cx.waker().clone());
                return Poll::Pending;
            }
            self.key = None;
            let Awaited::Arrived(value) = awaited.remove(key) else {
                unreachable!("only dropping the answer abandons it");
            };
            Poll::Ready(value.map(|value| *value.downcast().expect("both halves have one type")))
        })
    }
}

impl<T> Drop for Answer<T> {
    fn drop(&mut self) {
        let Some(key) = self.key else { return };
        let previous = AWAITED.with_borrow_mut(|awaited| match awaited[key] {
            Awaited::Waiting(_) => std::mem::replace(&mut awaited[key], Awaited::Abandoned),
            _ => awaited.remove(key),
        });
        drop(previous);
    }
}

/// Awaits a future that another thread wakes, such as a channel from the control plane.
pub async fn bridge<F: Future>(future: F) -> F::Output {
    struct Relay(Mutex<Option<Reply<()>>>);

    impl Wake for Relay {
        fn wake(self: Arc<Self>) {
            drop(self.0.lock().map(|mut reply| reply.take()));
        }
    }

    let mut future = pin!(future);
    loop {
        let (reply, woken) = reply();
        let waker = Waker::from(Arc::new(Relay(Mutex::new(Some(reply)))));
        let poll = poll_fn(|_| Poll::Ready(future.as_mut().poll(&mut Context::from_waker(&waker))));
        if let Poll::Ready(output) = poll.await {
            return output;
        }
        woken.await;
    }
}

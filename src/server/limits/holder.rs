//! What one connection holds of its shard's [`Memory`]. None of this reads the clock.

use std::cell::Cell;
use std::rc::Rc;

use super::eviction::Progress;
use super::memory::{Memory, Use};
use crate::runtime::{Permit, Signal, Traffic};

/// Followers do badly without sessions, so together they have this many times the clients' part.
const PEERS_SESSION_FACTOR: usize = 4;

/// A permit that is held until the other end has sent, or taken, some bytes.
#[derive(Clone, Copy)]
pub(super) struct Transfer {
    pub purpose: Use,
    pub is_from_reserve: bool,
    pub bytes: usize,
    pub progress: Option<Progress>,
}

pub struct Holder {
    memory: Rc<Memory>,
    key: usize,
    pub(super) traffic: Rc<Traffic>,
    /// Another broker of the cluster. It is set before anything is charged.
    pub is_peer: Cell<bool>,
    /// With any request but Produce.
    pub is_handling: Cell<bool>,
    pub is_sending: Cell<bool>,
    pub(super) waits_for_buffer: Cell<bool>,
    session_bytes: Cell<usize>,
    pub(super) work_bytes: Cell<usize>,
    pub(super) work_progress: Cell<Option<Progress>>,
    /// Inwards and outwards.
    pub(super) transfers: [Cell<Option<Transfer>>; 2],
    pub(super) is_evicted: Cell<bool>,
    pub(super) evicted: Signal,
}

impl Holder {
    pub fn new(memory: &Rc<Memory>, traffic: Rc<Traffic>) -> Rc<Self> {
        Rc::new_cyclic(|holder| Self {
            memory: memory.clone(),
            key: memory.holders.borrow_mut().insert(holder.clone()),
            traffic,
            is_peer: Cell::new(false),
            is_handling: Cell::new(false),
            is_sending: Cell::new(false),
            waits_for_buffer: Cell::new(false),
            session_bytes: Cell::new(0),
            work_bytes: Cell::new(0),
            work_progress: Cell::new(None),
            transfers: Default::default(),
            is_evicted: Cell::new(false),
            evicted: Signal::default(),
        })
    }

    /// Room for `bytes`, if that needs no wait. Until [`Holder::transferred`], the connection answers
    /// for the time that it takes.
    pub fn try_admit(&self, purpose: Use, bytes: usize) -> Option<Permit> {
        let [part, _] = &self.memory.parts[purpose as usize];
        let permit = part.permits.try_acquire(bytes)?;
        self.begin_transfer(purpose, false, bytes);
        Some(permit)
    }

    /// Waits until there is room for what [`Holder::try_admit`] has refused.
    pub async fn admit(&self, purpose: Use, bytes: usize, releases_writes: bool) -> Permit {
        let part = &self.memory.parts[purpose as usize][usize::from(releases_writes)];
        let _place = self.memory.join(&part.queue);
        let permit = part.permits.acquire(bytes).await;
        self.begin_transfer(purpose, releases_writes, bytes);
        permit
    }

    /// Room for the buffers that a reply is sent from.
    pub async fn admit_send(&self, bytes: usize) -> Permit {
        if let Some(permit) = self.try_admit(Use::Send, bytes) {
            return permit;
        }
        self.waits_for_buffer.set(true);
        let permit = self.admit(Use::Send, bytes, self.is_peer.get()).await;
        self.waits_for_buffer.set(false);
        self.work_progress.set(None);
        permit
    }

    fn begin_transfer(&self, purpose: Use, is_from_reserve: bool, bytes: usize) {
        self.transfers[usize::from(purpose == Use::Send)].set(Some(Transfer {
            purpose,
            is_from_reserve,
            bytes,
            progress: None,
        }));
    }

    pub fn transferred(&self, purpose: Use) {
        self.transfers[usize::from(purpose == Use::Send)].set(None);
    }

    /// Waits until the shard can afford another request.
    pub async fn room(&self) {
        let memory = &*self.memory;
        if self.is_peer.get() {
            (memory.freed.wait_until(|| !memory.is_full_for_peers())).await;
        } else if memory.is_full() || memory.work_queue.waiting.get() > 0 {
            // Boxed, or every idle connection would have room for it.
            Box::pin(async {
                let _place = memory.join(&memory.work_queue);
                let _turn = memory.turnstile.acquire(1).await;
                memory.freed.wait_until(|| !memory.is_full()).await;
            })
            .await;
        }
    }

    /// Counts `bytes` against the connection until the result is dropped.
    pub fn charge(self: &Rc<Self>, bytes: usize) -> Charge {
        let mut charge = Charge {
            holder: self.clone(),
            bytes: 0,
        };
        charge.set(bytes);
        charge
    }

    /// Whether the connection may remember this much from one fetch to the next. If not, it is taken
    /// to remember nothing.
    pub fn try_keep_session(&self, bytes: usize) -> bool {
        let is_peer = self.is_peer.get();
        let all = &self.memory.session_bytes[usize::from(is_peer)];
        let factor = if is_peer { PEERS_SESSION_FACTOR } else { 1 };
        let others = all.get() - self.session_bytes.get();
        let may = others + bytes <= factor * self.memory.budget.session_bytes;
        self.session_bytes.set(if may { bytes } else { 0 });
        all.set(others + self.session_bytes.get());
        may
    }

    /// Completes when the connection has to make way.
    pub fn evicted(&self) -> impl Future<Output = ()> {
        self.evicted.wait_until(|| self.is_evicted.get())
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        self.try_keep_session(0);
        self.memory.holders.borrow_mut().remove(self.key);
    }
}

/// Memory that a connection's request or reply takes.
pub struct Charge {
    holder: Rc<Holder>,
    bytes: usize,
}

impl Charge {
    pub fn set(&mut self, bytes: usize) {
        let before = std::mem::replace(&mut self.bytes, bytes);
        if bytes == before {
            return;
        }
        let (holder, memory) = (&*self.holder, &*self.holder.memory);
        let (was_full, was_full_for_peers) = (memory.is_full(), memory.is_full_for_peers());
        let of_peers = holder.is_peer.get().then_some(&memory.peers_work_bytes);
        for sum in [&holder.work_bytes, &memory.work_bytes]
            .into_iter()
            .chain(of_peers)
        {
            sum.set(sum.get() + bytes - before);
        }
        // A client that reads no reply is not excused by sending further requests.
        if bytes < before && !holder.is_sending.get() {
            holder.work_progress.set(None);
        }
        if !was_full && memory.is_full() {
            memory.pressed.notify();
        } else if was_full && !memory.is_full() || was_full_for_peers && !memory.is_full_for_peers()
        {
            memory.freed.notify();
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

//! One connection's use of its shard's [`ShardMemory`]. Nothing here reads the clock.

use std::cell::Cell;
use std::rc::Rc;

use super::eviction::TransferProgress;
use super::memory::{MemoryUse, ShardMemory};
use crate::runtime::{Permit, Signal, Traffic};

/// Replication is slow without fetch sessions, so peers together get this multiple of the clients'
/// session budget.
const PEERS_SESSION_FACTOR: usize = 4;

/// A permit that is held until the client has sent or read some bytes.
#[derive(Clone, Copy)]
pub(super) struct Transfer {
    pub purpose: MemoryUse,
    pub is_from_reserve: bool,
    pub bytes: usize,
    pub progress: Option<TransferProgress>,
}

pub struct ConnectionMemory {
    memory: Rc<ShardMemory>,
    key: usize,
    pub(super) traffic: Rc<Traffic>,
    /// Whether the client is another broker. Set before anything is charged.
    pub is_peer: Cell<bool>,
    /// Whether a request other than Produce is being handled.
    pub is_handling: Cell<bool>,
    pub is_sending: Cell<bool>,
    pub(super) waits_for_buffer: Cell<bool>,
    session_bytes: Cell<usize>,
    share_session_bytes: Cell<usize>,
    pub(super) work_bytes: Cell<usize>,
    pub(super) work_progress: Cell<Option<TransferProgress>>,
    /// The receive and the send in progress.
    pub(super) transfers: [Cell<Option<Transfer>>; 2],
    pub(super) is_evicted: Cell<bool>,
    pub(super) evicted: Signal,
}

impl ConnectionMemory {
    pub fn new(memory: &Rc<ShardMemory>, traffic: Rc<Traffic>) -> Rc<Self> {
        Rc::new_cyclic(|connection| Self {
            memory: memory.clone(),
            key: memory.connections.borrow_mut().insert(connection.clone()),
            traffic,
            is_peer: Cell::new(false),
            is_handling: Cell::new(false),
            is_sending: Cell::new(false),
            waits_for_buffer: Cell::new(false),
            session_bytes: Cell::new(0),
            share_session_bytes: Cell::new(0),
            work_bytes: Cell::new(0),
            work_progress: Cell::new(None),
            transfers: Default::default(),
            is_evicted: Cell::new(false),
            evicted: Signal::default(),
        })
    }

    /// A permit for `bytes`, if one is available now. The connection may be evicted for stalling
    /// until it calls [`ConnectionMemory::transferred`].
    pub fn try_admit(&self, purpose: MemoryUse, bytes: usize) -> Option<Permit> {
        let [pool, _] = &self.memory.pools[purpose as usize];
        let permit = pool.permits.try_acquire(bytes)?;
        self.begin_transfer(purpose, false, bytes);
        Some(permit)
    }

    /// Waits for a permit, after [`ConnectionMemory::try_admit`] has failed.
    pub async fn admit(&self, purpose: MemoryUse, bytes: usize, uses_reserve: bool) -> Permit {
        let pool = &self.memory.pools[purpose as usize][usize::from(uses_reserve)];
        let _waiting = self.memory.join(&pool.queue);
        let permit = pool.permits.acquire(bytes).await;
        self.begin_transfer(purpose, uses_reserve, bytes);
        permit
    }

    /// A permit for the buffers that a response is sent from.
    pub async fn admit_send(&self, bytes: usize) -> Permit {
        if let Some(permit) = self.try_admit(MemoryUse::Send, bytes) {
            return permit;
        }
        self.waits_for_buffer.set(true);
        let permit = self.admit(MemoryUse::Send, bytes, self.is_peer.get()).await;
        self.waits_for_buffer.set(false);
        self.work_progress.set(None);
        permit
    }

    fn begin_transfer(&self, purpose: MemoryUse, is_from_reserve: bool, bytes: usize) {
        self.transfers[usize::from(purpose == MemoryUse::Send)].set(Some(Transfer {
            purpose,
            is_from_reserve,
            bytes,
            progress: None,
        }));
    }

    pub fn transferred(&self, purpose: MemoryUse) {
        self.transfers[usize::from(purpose == MemoryUse::Send)].set(None);
    }

    /// Waits until the work budget allows another request.
    pub async fn wait_for_budget(&self) {
        let memory = &*self.memory;
        if self.is_peer.get() {
            (memory.freed.wait_until(|| !memory.is_full_for_peers())).await;
        } else if memory.is_full() || memory.work_queue.waiting.get() > 0 {
            // Boxed, to keep an idle connection's future small.
            Box::pin(async {
                let _waiting = memory.join(&memory.work_queue);
                let _guard = memory.work_lock.acquire(1).await;
                memory.freed.wait_until(|| !memory.is_full()).await;
            })
            .await;
        }
    }

    /// Counts `bytes` against the connection until the result is dropped.
    pub fn charge(self: &Rc<Self>, bytes: usize) -> MemoryCharge {
        let mut charge = MemoryCharge {
            connection: self.clone(),
            bytes: 0,
        };
        charge.set(bytes);
        charge
    }

    /// Reserves `bytes` for the connection's fetch sessions. On failure the reservation drops to
    /// zero, and the caller must drop the sessions.
    pub fn try_keep_session(&self, bytes: usize) -> bool {
        self.try_keep(&self.session_bytes, bytes)
    }

    /// The same for its share sessions.
    pub fn try_keep_share_sessions(&self, bytes: usize) -> bool {
        self.try_keep(&self.share_session_bytes, bytes)
    }

    fn try_keep(&self, kept: &Cell<usize>, bytes: usize) -> bool {
        let is_peer = self.is_peer.get();
        let all = &self.memory.session_bytes[usize::from(is_peer)];
        let factor = if is_peer { PEERS_SESSION_FACTOR } else { 1 };
        let others = all.get() - kept.get();
        let may = others + bytes <= factor * self.memory.budget.session_bytes;
        kept.set(if may { bytes } else { 0 });
        all.set(others + kept.get());
        may
    }

    /// Completes when the connection has been evicted.
    pub fn evicted(&self) -> impl Future<Output = ()> {
        self.evicted.wait_until(|| self.is_evicted.get())
    }
}

impl Drop for ConnectionMemory {
    fn drop(&mut self) {
        self.try_keep_session(0);
        self.try_keep_share_sessions(0);
        self.memory.connections.borrow_mut().remove(self.key);
    }
}

/// The memory of one request or response, counted against the work budget until it is dropped.
pub struct MemoryCharge {
    connection: Rc<ConnectionMemory>,
    bytes: usize,
}

impl MemoryCharge {
    pub fn set(&mut self, bytes: usize) {
        let before = std::mem::replace(&mut self.bytes, bytes);
        if bytes == before {
            return;
        }
        let (connection, memory) = (&*self.connection, &*self.connection.memory);
        let (was_full, was_full_for_peers) = (memory.is_full(), memory.is_full_for_peers());
        let of_peers = connection.is_peer.get().then_some(&memory.peers_work_bytes);
        for sum in [&connection.work_bytes, &memory.work_bytes]
            .into_iter()
            .chain(of_peers)
        {
            sum.set(sum.get() + bytes - before);
        }
        // Finishing a request counts as progress only if no response is waiting to be read.
        if bytes < before && !connection.is_sending.get() {
            connection.work_progress.set(None);
        }
        if !was_full && memory.is_full() {
            memory.under_pressure.notify();
        } else if was_full && !memory.is_full() || was_full_for_peers && !memory.is_full_for_peers()
        {
            memory.freed.notify();
        }
    }
}

impl Drop for MemoryCharge {
    fn drop(&mut self) {
        self.set(0);
    }
}

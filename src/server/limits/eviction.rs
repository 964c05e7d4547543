//! Closes connections that hold memory and make no progress, while others wait for that memory.
//!
//! A connection that waits for the broker (for the disk, followers or a buffer) is not evicted:
//! that is backpressure. Without memory pressure nothing is evicted, and no timer runs.

use std::cmp::Reverse;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use super::connection_memory::ConnectionMemory;
use super::memory::{MemoryUse, ShardMemory, WaitQueue};
use crate::runtime;

const CHECK_INTERVAL: Duration = Duration::from_millis(25);
/// A connection must transfer `STEP_BYTES` within this time.
const STALL_TIMEOUT: Duration = Duration::from_secs(1);
const STEP_BYTES: u64 = 64 << 10;
/// The shortest timeout for a connection that transfers nothing: about an intercontinental round
/// trip.
const MIN_IDLE_TIMEOUT: Duration = Duration::from_millis(200);
/// A wait queue of up to this length does not shorten the timeout.
const SHORT_QUEUE: usize = 2;

/// A connection's byte count and the time, at its last byte and at its last whole step.
#[derive(Clone, Copy)]
pub(super) struct TransferProgress {
    last_byte: (u64, Instant),
    last_step: (u64, Instant),
}

impl TransferProgress {
    fn observe(known: Option<Self>, bytes: u64, now: Instant) -> Self {
        let seen = (bytes, now);
        let kept = |mark: Option<(u64, Instant)>, step| {
            (mark.filter(|(before, _)| bytes - before < step)).unwrap_or(seen)
        };
        Self {
            last_byte: kept(known.map(|it| it.last_byte), 1),
            last_step: kept(known.map(|it| it.last_step), STEP_BYTES),
        }
    }
}

/// A connection whose progress depends on its client, not on the broker.
struct EvictionCandidate<'a> {
    connection: &'a ConnectionMemory,
    progress: TransferProgress,
    /// Whether it is sending or receiving, as opposed to holding a parked request.
    is_transferring: bool,
}

impl ShardMemory {
    /// Runs for as long as the shard does.
    pub async fn run_eviction(self: Rc<Self>) {
        loop {
            self.under_pressure
                .wait_until(|| self.is_under_pressure())
                .await;
            runtime::sleep(CHECK_INTERVAL).await;
            self.evict(Instant::now());
        }
    }

    pub(super) fn queues(&self) -> impl Iterator<Item = &WaitQueue> {
        let for_permits = self.pools.iter().flatten().map(|pool| &pool.queue);
        for_permits.chain([&self.work_queue])
    }

    fn is_under_pressure(&self) -> bool {
        self.is_full() || self.queues().any(|queue| queue.waiting.get() > 0)
    }

    fn evict(&self, now: Instant) {
        for queue in self.queues().filter(|queue| queue.waiting.get() == 0) {
            queue.peak.set(0);
        }
        let is_busy = |connection: &Rc<ConnectionMemory>| {
            connection.work_bytes.get() > 0
                || connection.transfers.iter().any(|it| it.get().is_some())
        };
        let connections: Vec<_> = (self.connections.borrow().iter())
            .filter_map(|(_, connection)| Weak::upgrade(connection).filter(is_busy))
            .collect();
        self.evict_slow_transfers(&connections, now);
        self.evict_largest(connections, now);
    }

    fn evict_slow_transfers(&self, connections: &[Rc<ConnectionMemory>], now: Instant) {
        let mut by_pool: [[(Vec<EvictionCandidate<'_>>, usize); 2]; 4] = Default::default();
        for connection in connections {
            for cell in &connection.transfers {
                let Some(mut transfer) = cell.get() else {
                    continue;
                };
                let moved = match transfer.purpose {
                    MemoryUse::Send => &connection.traffic.sent_bytes,
                    _ => &connection.traffic.received_bytes,
                };
                let progress = TransferProgress::observe(transfer.progress, moved.get(), now);
                transfer.progress = Some(progress);
                cell.set(Some(transfer));
                let (candidates, held_bytes) =
                    &mut by_pool[transfer.purpose as usize][usize::from(transfer.is_from_reserve)];
                *held_bytes += transfer.bytes;
                candidates.push(EvictionCandidate {
                    connection,
                    progress,
                    is_transferring: true,
                });
            }
        }
        let pools = self.pools.iter().flatten();
        for (pool, (candidates, held_bytes)) in pools.zip(by_pool.iter().flatten()) {
            if pool.queue.waiting.get() > 0 && *held_bytes > pool.eviction_threshold_bytes {
                evict_overdue(candidates, &pool.queue, now);
            }
        }
    }

    /// Considers only the largest connections, enough to free half of the work budget. So the many
    /// small requests that are parked in a rebalance are not evicted for the large ones.
    fn evict_largest(&self, mut connections: Vec<Rc<ConnectionMemory>>, now: Instant) {
        if !self.is_full() {
            return;
        }
        connections.sort_unstable_by_key(|connection| Reverse(connection.work_bytes.get()));
        let (mut candidates, mut left_bytes) = (Vec::new(), self.work_bytes.get());
        for connection in &connections {
            let is_among_largest = left_bytes > self.budget.work_bytes / 2;
            left_bytes -= connection.work_bytes.get();
            let is_transferring = connection.is_sending.get() && !connection.waits_for_buffer.get();
            let known = &connection.work_progress;
            if connection.work_bytes.get() == 0 || !is_transferring && !connection.is_handling.get()
            {
                known.set(None);
                continue;
            }
            let progress =
                TransferProgress::observe(known.get(), connection.traffic.sent_bytes.get(), now);
            known.set(Some(progress));
            if is_among_largest {
                candidates.push(EvictionCandidate {
                    connection,
                    progress,
                    is_transferring,
                });
            }
        }
        evict_overdue(&candidates, &self.work_queue, now);
    }
}

/// Evicts the candidates that have stalled. The waiters may be just as idle once they get a permit,
/// so a longer queue shortens the idle timeout, and the last waiter is still served soon.
fn evict_overdue(candidates: &[EvictionCandidate<'_>], queue: &WaitQueue, now: Instant) {
    let turns = queue.peak.get() / candidates.len().max(SHORT_QUEUE);
    let idle_timeout = MIN_IDLE_TIMEOUT.max(STALL_TIMEOUT / turns.max(1) as u32);
    for candidate in candidates {
        let (connection, progress) = (candidate.connection, candidate.progress);
        let has_idle_timeout = candidate.is_transferring && !connection.is_peer.get();
        if now >= progress.last_step.1 + STALL_TIMEOUT
            || has_idle_timeout && now >= progress.last_byte.1 + idle_timeout
        {
            connection.is_evicted.set(true);
            connection.evicted.notify();
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::{block_on, poll_once};

    use super::*;
    use crate::config::BrokerConfig;
    use crate::server::limits::MemoryBudget;

    const MIB: usize = 1 << 20;

    /// 32 MiB for frames of each size, 48 MiB for work, and 24 MiB for sending and for sessions.
    fn memory() -> Rc<ShardMemory> {
        ShardMemory::new(MemoryBudget::new(&BrokerConfig::default(), 384 * MIB, 1))
    }

    fn connections<const N: usize>(memory: &Rc<ShardMemory>) -> [Rc<ConnectionMemory>; N] {
        [(); N].map(|()| ConnectionMemory::new(memory, Rc::default()))
    }

    fn evicted<const N: usize>(connections: [&Rc<ConnectionMemory>; N]) -> [bool; N] {
        connections.map(|connection| connection.is_evicted.get())
    }

    fn is_ready(future: impl Future) -> bool {
        block_on(poll_once(future)).is_some()
    }

    fn waiting<F: Future>(future: F) -> std::pin::Pin<Box<F>> {
        let mut future = Box::pin(future);
        assert!(!is_ready(&mut future));
        future
    }

    #[test]
    fn a_long_queue_evicts_a_silent_sender_first_then_a_trickle_but_not_a_slow_link() {
        let (memory, start) = (memory(), Instant::now());
        let [silent, trickling, slow, other] = connections(&memory);
        let senders = [&silent, &trickling, &slow];
        let _permits = senders.map(|it| it.try_admit(MemoryUse::HugeFrame, 10 * MIB).unwrap());
        let _queue =
            [(); 100].map(|()| waiting(other.admit(MemoryUse::HugeFrame, 10 * MIB, false)));
        for tenth in 0..30 {
            trickling.traffic.received_bytes.set(100 * tenth);
            slow.traffic.received_bytes.set(10_000 * tenth);
            memory.evict(start + STALL_TIMEOUT / 10 * tenth as u32);
            assert_eq!(evicted(senders), [tenth >= 2, tenth >= 10, false]);
        }
    }

    #[test]
    fn a_stalled_sender_stays_unless_it_is_what_others_wait_for() {
        let (memory, start) = (memory(), Instant::now());
        let [alone, stalled, writing, other] = connections(&memory);
        let _alone = alone.try_admit(MemoryUse::HugeFrame, 32 * MIB).unwrap();
        let _arriving = stalled.try_admit(MemoryUse::PooledFrame, 4 * MIB).unwrap();
        let _written = writing.try_admit(MemoryUse::PooledFrame, 28 * MIB).unwrap();
        writing.transferred(MemoryUse::PooledFrame);
        let _queue = waiting(other.admit(MemoryUse::PooledFrame, MIB, false));
        memory.evict(start);
        memory.evict(start + 5 * STALL_TIMEOUT);
        assert_eq!(evicted([&alone, &stalled, &writing]), [false; 3]);
    }

    #[test]
    fn the_largest_unread_response_is_evicted() {
        let (memory, start) = (memory(), Instant::now());
        let [unread, read, parked, client] = connections(&memory);
        unread.is_sending.set(true);
        read.is_sending.set(true);
        parked.is_handling.set(true);
        let charges = [(&unread, 21 * MIB), (&read, 24 * MIB), (&parked, 4 * MIB)];
        let [reply, _others @ ..] = charges.map(|(connection, bytes)| connection.charge(bytes));
        let wait_for_budget = waiting(client.wait_for_budget());
        memory.evict(start);
        read.traffic.sent_bytes.set(STEP_BYTES);
        memory.evict(start + STALL_TIMEOUT);
        assert_eq!(evicted([&unread, &read, &parked]), [true, false, false]);
        drop(reply);
        assert!(is_ready(wait_for_budget));
    }

    #[test]
    fn connections_that_wait_for_the_broker_stay_and_block_no_peer() {
        let (memory, start) = (memory(), Instant::now());
        let [producer, consumer, sender, client, peer] = connections(&memory);
        peer.is_peer.set(true);
        consumer.is_sending.set(true);
        let _buffers = sender.try_admit(MemoryUse::Send, 24 * MIB).unwrap();
        let _queue = (waiting(consumer.admit_send(MIB)), producer.charge(60 * MIB));
        let _reply = consumer.charge(60 * MIB);
        let _room = waiting(client.wait_for_budget());
        assert!(is_ready(peer.wait_for_budget()) && is_ready(peer.admit_send(MIB)));
        memory.evict(start);
        memory.evict(start + 5 * STALL_TIMEOUT);
        assert_eq!(
            evicted([&producer, &consumer, &sender]),
            [false, false, true]
        );

        let own = peer.charge(12 * MIB);
        let wait_for_budget = waiting(peer.wait_for_budget());
        drop(own);
        assert!(is_ready(wait_for_budget));
    }

    #[test]
    fn clients_and_peers_have_separate_fetch_session_budgets() {
        let [first, second, peer] = connections(&memory());
        peer.is_peer.set(true);
        assert!(first.try_keep_session(24 * MIB) && !second.try_keep_session(1));
        assert!(peer.try_keep_session(90 * MIB));
        drop(first);
        assert!(second.try_keep_session(24 * MIB));
    }
}

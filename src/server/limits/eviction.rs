//! Closes the connections that hold memory and make no progress, while others wait for it.
//!
//! A connection that waits for the broker, as for a disk, for followers or for a buffer, keeps what
//! it has: that is back-pressure. With no pressure nothing is evicted, and no timer runs.

use std::cmp::Reverse;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use super::holder::Holder;
use super::memory::{Memory, Queue, Use};
use crate::runtime;

const TICK: Duration = Duration::from_millis(25);
/// A connection has this long to move a step.
const GRACE: Duration = Duration::from_secs(1);
const STEP_BYTES: u64 = 64 << 10;
/// One that moves nothing at all may have as little as a round trip across the world.
const SHORTEST_SILENCE: Duration = Duration::from_millis(200);
/// A queue no longer than this is no reason for haste.
const SHORT_QUEUE: usize = 2;

/// A connection's count of bytes, and since when it has stood there.
#[derive(Clone, Copy)]
pub(super) struct Progress {
    last_byte: (u64, Instant),
    last_step: (u64, Instant),
}

impl Progress {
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

/// A holder whose other end is to blame if it stands still.
struct Suspect<'a> {
    holder: &'a Holder,
    progress: Progress,
    /// Whether it has bytes to move, rather than a request that waits.
    is_transferring: bool,
}

impl Memory {
    /// Runs for as long as the shard does.
    pub async fn relieve(self: Rc<Self>) {
        loop {
            self.pressed.wait_until(|| self.is_pressed()).await;
            runtime::sleep(TICK).await;
            self.evict(Instant::now());
        }
    }

    pub(super) fn queues(&self) -> impl Iterator<Item = &Queue> {
        let for_permits = self.parts.iter().flatten().map(|part| &part.queue);
        for_permits.chain([&self.work_queue])
    }

    fn is_pressed(&self) -> bool {
        self.is_full() || self.queues().any(|queue| queue.waiting.get() > 0)
    }

    fn evict(&self, now: Instant) {
        for queue in self.queues().filter(|queue| queue.waiting.get() == 0) {
            queue.longest.set(0);
        }
        let is_busy = |holder: &Rc<Holder>| {
            holder.work_bytes.get() > 0 || holder.transfers.iter().any(|it| it.get().is_some())
        };
        let holders: Vec<_> = (self.holders.borrow().iter())
            .filter_map(|(_, holder)| Weak::upgrade(holder).filter(is_busy))
            .collect();
        self.evict_slow_transfers(&holders, now);
        self.evict_largest(holders, now);
    }

    fn evict_slow_transfers(&self, holders: &[Rc<Holder>], now: Instant) {
        let mut by_part: [[(Vec<Suspect<'_>>, usize); 2]; 4] = Default::default();
        for holder in holders {
            for cell in &holder.transfers {
                let Some(mut transfer) = cell.get() else {
                    continue;
                };
                let moved = match transfer.purpose {
                    Use::Send => &holder.traffic.sent_bytes,
                    _ => &holder.traffic.received_bytes,
                };
                let progress = Progress::observe(transfer.progress, moved.get(), now);
                transfer.progress = Some(progress);
                cell.set(Some(transfer));
                let (suspects, held_bytes) =
                    &mut by_part[transfer.purpose as usize][usize::from(transfer.is_from_reserve)];
                *held_bytes += transfer.bytes;
                suspects.push(Suspect {
                    holder,
                    progress,
                    is_transferring: true,
                });
            }
        }
        let parts = self.parts.iter().flatten();
        for (part, (suspects, held_bytes)) in parts.zip(by_part.iter().flatten()) {
            if part.queue.waiting.get() > 0 && *held_bytes > part.harmless_bytes {
                evict_overdue(suspects, &part.queue, now);
            }
        }
    }

    /// Looks only at the largest holders that together would free half of the part. While those come
    /// and go, the many small ones that wait for a rebalance are not to blame.
    fn evict_largest(&self, mut holders: Vec<Rc<Holder>>, now: Instant) {
        if !self.is_full() {
            return;
        }
        holders.sort_unstable_by_key(|holder| Reverse(holder.work_bytes.get()));
        let (mut suspects, mut left_bytes) = (Vec::new(), self.work_bytes.get());
        for holder in &holders {
            let is_among_largest = left_bytes > self.budget.work_bytes / 2;
            left_bytes -= holder.work_bytes.get();
            let is_transferring = holder.is_sending.get() && !holder.waits_for_buffer.get();
            let known = &holder.work_progress;
            if holder.work_bytes.get() == 0 || !is_transferring && !holder.is_handling.get() {
                known.set(None);
                continue;
            }
            let progress = Progress::observe(known.get(), holder.traffic.sent_bytes.get(), now);
            known.set(Some(progress));
            if is_among_largest {
                suspects.push(Suspect {
                    holder,
                    progress,
                    is_transferring,
                });
            }
        }
        evict_overdue(&suspects, &self.work_queue, now);
    }
}

/// Those in the queue may be as silent as those that they wait for. The longer it is, the sooner each
/// has to give up its turn, so that the last still gets one soon.
fn evict_overdue(suspects: &[Suspect<'_>], queue: &Queue, now: Instant) {
    let turns = queue.longest.get() / suspects.len().max(SHORT_QUEUE);
    let silence = SHORTEST_SILENCE.max(GRACE / turns.max(1) as u32);
    for suspect in suspects {
        let (holder, progress) = (suspect.holder, suspect.progress);
        let may_be_hurried = suspect.is_transferring && !holder.is_peer.get();
        if now >= progress.last_step.1 + GRACE
            || may_be_hurried && now >= progress.last_byte.1 + silence
        {
            holder.is_evicted.set(true);
            holder.evicted.notify();
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::{block_on, poll_once};

    use super::*;
    use crate::config::BrokerConfig;
    use crate::server::limits::Budget;

    const MIB: usize = 1 << 20;

    /// 32 MiB for frames of each size, 48 MiB for work, and 24 MiB for sending and for sessions.
    fn memory() -> Rc<Memory> {
        Memory::new(Budget::new(&BrokerConfig::default(), 384 * MIB, 1))
    }

    fn holders<const N: usize>(memory: &Rc<Memory>) -> [Rc<Holder>; N] {
        [(); N].map(|()| Holder::new(memory, Rc::default()))
    }

    fn evicted<const N: usize>(holders: [&Rc<Holder>; N]) -> [bool; N] {
        holders.map(|holder| holder.is_evicted.get())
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
    fn with_a_long_queue_a_silent_sender_goes_soon_a_trickle_later_and_a_slow_link_stays() {
        let (memory, start) = (memory(), Instant::now());
        let [silent, trickling, slow, other] = holders(&memory);
        let senders = [&silent, &trickling, &slow];
        let _permits = senders.map(|it| it.try_admit(Use::HugeFrame, 10 * MIB).unwrap());
        let _queue = [(); 100].map(|()| waiting(other.admit(Use::HugeFrame, 10 * MIB, false)));
        for tenth in 0..30 {
            trickling.traffic.received_bytes.set(100 * tenth);
            slow.traffic.received_bytes.set(10_000 * tenth);
            memory.evict(start + GRACE / 10 * tenth as u32);
            assert_eq!(evicted(senders), [tenth >= 2, tenth >= 10, false]);
        }
    }

    #[test]
    fn a_stalled_sender_stays_unless_it_is_what_others_wait_for() {
        let (memory, start) = (memory(), Instant::now());
        let [alone, stalled, writing, other] = holders(&memory);
        let _alone = alone.try_admit(Use::HugeFrame, 32 * MIB).unwrap();
        let _arriving = stalled.try_admit(Use::PooledFrame, 4 * MIB).unwrap();
        let _written = writing.try_admit(Use::PooledFrame, 28 * MIB).unwrap();
        writing.transferred(Use::PooledFrame);
        let _queue = waiting(other.admit(Use::PooledFrame, MIB, false));
        memory.evict(start);
        memory.evict(start + 5 * GRACE);
        assert_eq!(evicted([&alone, &stalled, &writing]), [false; 3]);
    }

    #[test]
    fn the_largest_reply_that_is_not_read_goes() {
        let (memory, start) = (memory(), Instant::now());
        let [unread, read, parked, client] = holders(&memory);
        unread.is_sending.set(true);
        read.is_sending.set(true);
        parked.is_handling.set(true);
        let charges = [(&unread, 21 * MIB), (&read, 24 * MIB), (&parked, 4 * MIB)];
        let [reply, _others @ ..] = charges.map(|(holder, bytes)| holder.charge(bytes));
        let room = waiting(client.room());
        memory.evict(start);
        read.traffic.sent_bytes.set(STEP_BYTES);
        memory.evict(start + GRACE);
        assert_eq!(evicted([&unread, &read, &parked]), [true, false, false]);
        drop(reply);
        assert!(is_ready(room));
    }

    #[test]
    fn those_that_wait_for_the_broker_stay_and_hold_up_no_peer() {
        let (memory, start) = (memory(), Instant::now());
        let [producer, consumer, sender, client, peer] = holders(&memory);
        peer.is_peer.set(true);
        consumer.is_sending.set(true);
        let _buffers = sender.try_admit(Use::Send, 24 * MIB).unwrap();
        let _queue = (waiting(consumer.admit_send(MIB)), producer.charge(60 * MIB));
        let _reply = consumer.charge(60 * MIB);
        let _room = waiting(client.room());
        assert!(is_ready(peer.room()) && is_ready(peer.admit_send(MIB)));
        memory.evict(start);
        memory.evict(start + 5 * GRACE);
        assert_eq!(
            evicted([&producer, &consumer, &sender]),
            [false, false, true]
        );

        let own = peer.charge(12 * MIB);
        let room = waiting(peer.room());
        drop(own);
        assert!(is_ready(room));
    }

    #[test]
    fn clients_sessions_leave_peers_theirs() {
        let [first, second, peer] = holders(&memory());
        peer.is_peer.set(true);
        assert!(first.try_keep_session(24 * MIB) && !second.try_keep_session(1));
        assert!(peer.try_keep_session(90 * MIB));
        drop(first);
        assert!(second.try_keep_session(24 * MIB));
    }
}

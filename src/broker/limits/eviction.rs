//! Closes the connections that hold memory and make no progress, while others wait for it.
//!
//! A connection that waits for the broker, as for a disk or for followers, keeps its frames: that is
//! back-pressure. With no pressure nothing is evicted, and no timer runs.

use std::cmp::Reverse;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use super::memory::{Holder, Memory, Queue};
use crate::runtime;

const TICK: Duration = Duration::from_millis(25);
const LONGEST_GRACE: Duration = Duration::from_secs(1);
const SHORTEST_GRACE: Duration = Duration::from_millis(50);
/// A queue no longer than this is no reason for haste.
const SHORT_QUEUE: usize = 2;

impl Memory {
    /// Runs for as long as the shard does.
    pub async fn relieve(self: Rc<Self>) {
        loop {
            self.pressed.wait_until(|| self.is_pressed()).await;
            runtime::sleep(TICK).await;
            self.evict(Instant::now());
        }
    }

    fn queues(&self) -> impl Iterator<Item = &Queue> {
        let of_frames = self.parts.iter().map(|part| &part.queue);
        of_frames.chain([&self.work_queue])
    }

    fn is_pressed(&self) -> bool {
        self.is_full() || self.queues().any(|queue| queue.waiting.get() > 0)
    }

    fn evict(&self, now: Instant) {
        for queue in self.queues().filter(|queue| queue.waiting.get() == 0) {
            queue.longest.set(0);
        }
        let is_busy = |it: &Rc<Holder>| it.work_bytes.get() > 0 || it.arrival.get().is_some();
        let holders: Vec<_> = (self.holders.borrow().iter())
            .filter_map(|(_, holder)| Weak::upgrade(holder).filter(is_busy))
            .collect();
        for part in 0..self.parts.len() {
            self.evict_slow_senders(part, &holders, now);
        }
        self.evict_largest(holders, now);
    }

    fn evict_slow_senders(&self, index: usize, holders: &[Rc<Holder>], now: Instant) {
        let part = &self.parts[index];
        if part.queue.waiting.get() == 0 {
            return;
        }
        let (mut senders, mut held_bytes) = (Vec::new(), 0);
        for holder in holders {
            if let Some(mut arrival) = holder.arrival.get().filter(|it| it.part == index) {
                senders.push((holder, *arrival.stuck.get_or_insert(now)));
                held_bytes += arrival.bytes;
                holder.arrival.set(Some(arrival));
            }
        }
        if held_bytes > part.harmless_bytes {
            evict_overdue(&senders, &part.queue, now);
        }
    }

    /// Looks only at the largest holders that together would free half of the part. While those come
    /// and go, the many small ones that wait for records or for a rebalance are not to blame.
    fn evict_largest(&self, mut holders: Vec<Rc<Holder>>, now: Instant) {
        if !self.is_full() {
            return;
        }
        holders.sort_unstable_by_key(|holder| Reverse(holder.work_bytes.get()));
        let (mut largest, mut left_bytes) = (Vec::new(), self.work_bytes.get());
        for holder in holders.iter().filter(|holder| holder.work_bytes.get() > 0) {
            let since = holder.work_stuck.get().unwrap_or(now);
            holder.work_stuck.set(Some(since));
            if left_bytes > self.budget.work_bytes / 2 {
                left_bytes -= holder.work_bytes.get();
                largest.push((holder, since));
            }
        }
        evict_overdue(&largest, &self.work_queue, now);
    }
}

/// Those in the queue may be as slow as those that they wait for. The longer it is, the sooner each
/// has to give up its turn, so that the last still gets one soon.
fn evict_overdue(suspects: &[(&Rc<Holder>, Instant)], queue: &Queue, now: Instant) {
    let turns = queue.longest.get() / suspects.len().max(SHORT_QUEUE);
    let hurried = SHORTEST_GRACE.max(LONGEST_GRACE / turns.max(1) as u32);
    for &(holder, since) in suspects {
        let grace = match holder.is_peer.get() {
            true => LONGEST_GRACE,
            false => hurried,
        };
        if now >= since + grace {
            holder.is_evicted.set(true);
            holder.evicted.notify();
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::{block_on, poll_once};

    use super::*;
    use crate::broker::limits::Budget;
    use crate::config::BrokerConfig;

    const MIB: usize = 1 << 20;

    /// 32 MiB for frames of each size, and 48 MiB for work.
    fn memory() -> Rc<Memory> {
        let limit_bytes = Some(768 << 20);
        Memory::new(Budget::new(&BrokerConfig::default(), limit_bytes, 1))
    }

    fn holders<const N: usize>(memory: &Rc<Memory>) -> [Rc<Holder>; N] {
        [(); N].map(|()| memory.holder())
    }

    fn evicted<const N: usize>(holders: [&Rc<Holder>; N]) -> [bool; N] {
        holders.map(|holder| holder.is_evicted.get())
    }

    fn is_ready(future: impl Future) -> bool {
        block_on(poll_once(future)).is_some()
    }

    #[test]
    fn a_stalled_frame_goes_only_when_another_waits_and_one_that_arrives_stays() {
        let (memory, start) = (memory(), Instant::now());
        let [stalled, trickling, arriving, waiting] = holders(&memory);
        let senders = [&stalled, &trickling, &arriving];
        let _permits = senders.map(|it| it.try_admit(10 * MIB).unwrap());
        memory.evict(start);
        memory.evict(start + 5 * LONGEST_GRACE);
        assert_eq!(evicted(senders), [false; 3]);

        let mut admitted = Box::pin(waiting.admit(10 * MIB, false));
        assert!(!is_ready(&mut admitted));
        memory.evict(start + 6 * LONGEST_GRACE);
        trickling.note_received(100_000);
        arriving.note_received(3 * MIB);
        memory.evict(start + 7 * LONGEST_GRACE);
        assert_eq!(evicted(senders), [true, true, false]);
    }

    #[test]
    fn a_slow_sender_stays_when_the_wait_is_for_frames_that_are_being_written() {
        let (memory, start) = (memory(), Instant::now());
        let [slow, writing, waiting] = holders(&memory);
        let _arriving = slow.try_admit(4 * MIB).unwrap();
        let _written = [(); 7].map(|()| writing.try_admit(4 * MIB).unwrap());
        writing.arrived();
        let mut admitted = Box::pin(waiting.admit(MIB, false));
        assert!(!is_ready(&mut admitted));
        memory.evict(start);
        memory.evict(start + 5 * LONGEST_GRACE);
        assert_eq!(evicted([&slow, &writing]), [false; 2]);
    }

    #[test]
    fn the_largest_reply_that_is_not_read_goes_and_a_peer_does_not_wait_for_that() {
        let (memory, start) = (memory(), Instant::now());
        let [unread, read, parked, client, peer] = holders(&memory);
        peer.is_peer.set(true);
        let charges = [(&unread, 20 * MIB), (&read, 25 * MIB), (&parked, 4 * MIB)];
        let [reply, _others @ ..] = charges.map(|(holder, bytes)| holder.charge(bytes));
        let mut room = Box::pin(client.room());
        assert!(!is_ready(&mut room) && is_ready(peer.room()));

        memory.evict(start);
        read.note_sent();
        memory.evict(start + LONGEST_GRACE);
        assert_eq!(evicted([&unread, &read, &parked]), [true, false, false]);
        drop(reply);
        assert!(is_ready(&mut room));
    }
}

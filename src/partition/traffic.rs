//! Counts one replica's traffic: all of its load, by which shards are balanced, and its clients' byte
//! rates, by which brokers are. No I/O.

use std::cell::Cell;

/// Traffic counts for less by a factor of e in this time.
const DECAY_MS: f64 = 300_000.0;
/// A shorter measurement is spread over this time, so that one burst does not pass for a high rate.
const SHORTEST_MS: f64 = 10_000.0;
/// A batch or a read costs about as much CPU time as this many of its bytes.
const OPERATION_BYTES: u64 = 4096;

/// The load of so many appended batches or reads, of `size_bytes` in all. It is in bytes.
pub fn load_of(operations: usize, size_bytes: usize) -> u64 {
    operations as u64 * OPERATION_BYTES + size_bytes as u64
}

/// Counting bytes only adds. The clock is read when they are sampled.
#[derive(Clone, Default)]
pub(super) struct TrafficMeter {
    load: Cell<u64>,
    /// Written and read by clients since the last sample.
    new_bytes: [Cell<u64>; 2],
    decayed_bytes: Cell<[f64; 2]>,
    decayed_ms: Cell<f64>,
    sampled_ms: Cell<i64>,
}

impl TrafficMeter {
    pub fn new(now_ms: i64) -> Self {
        Self {
            sampled_ms: Cell::new(now_ms),
            ..Self::default()
        }
    }

    /// For any read or append, also those of replication.
    pub fn add_load(&self, operations: usize, size_bytes: usize) {
        (self.load).update(|load| load + load_of(operations, size_bytes));
    }

    /// The load since the last call.
    pub fn take_load(&self) -> u64 {
        self.load.take()
    }

    pub fn note_write(&self, bytes: u64) {
        self.new_bytes[0].update(|sum| sum + bytes);
    }

    pub fn note_read(&self, bytes: u64) {
        self.new_bytes[1].update(|sum| sum + bytes);
    }

    /// For a change of leader, after which the traffic is measured elsewhere or has just come here.
    pub fn restart(&self, now_ms: i64) {
        self.sample(now_ms);
        self.decayed_bytes.take();
        self.decayed_ms.take();
    }

    /// The bytes a second that have been written, and read.
    pub fn sample(&self, now_ms: i64) -> [u64; 2] {
        let elapsed_ms = (now_ms - self.sampled_ms.replace(now_ms)) as f64;
        let kept = (-elapsed_ms / DECAY_MS).exp();
        self.decayed_ms.update(|ms| ms * kept + elapsed_ms);
        let add =
            |old: [f64; 2]| [0, 1].map(|it| old[it] * kept + self.new_bytes[it].take() as f64);
        self.decayed_bytes.update(add);
        let seconds = self.decayed_ms.get().max(SHORTEST_MS) / 1000.0;
        (self.decayed_bytes.get()).map(|bytes| (bytes / seconds).round() as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_steady_rate_shows_at_once_and_an_old_one_fades() {
        let (meter, mut now_ms) = (TrafficMeter::new(5), 5);
        let mut ten_seconds_of = |written, read| {
            meter.note_write(written);
            meter.note_read(read);
            now_ms += 10_000;
            meter.sample(now_ms)
        };
        assert!((0..200).all(|_| ten_seconds_of(10_000, 30_000) == [1000, 3000]));
        let after_five_minutes = (0..30).fold([0; 2], |_, _| ten_seconds_of(0, 30_000));
        assert_eq!(after_five_minutes, [368, 3000]);
        meter.restart(now_ms);
        assert_eq!(meter.sample(now_ms), [0, 0]);
    }
}

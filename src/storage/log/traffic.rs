//! Decides from a log's recent traffic whether it writes past the page cache. No I/O.
//!
//! Direct writes spare the kernel allocating, clearing and reclaiming a page for every byte. They
//! pay only for a busy log, whose readers are few and find their bytes in the tail cache.

const PERIOD_MS: i64 = 1000;
/// How long a log keeps to the page cache after a reason for that.
const BUFFERED_MS: i64 = 5000;
/// Each reader costs a copy from the tail cache, and none from the page cache. Two followers and a
/// consumer stay below this.
const MAX_READERS: f64 = 3.5;

#[derive(Default)]
pub(super) struct Traffic {
    period_start_ms: i64,
    written_bytes: u64,
    read_bytes: u64,
    was_busy: bool,
    needs_page_cache: bool,
    buffered_until_ms: i64,
}

impl Traffic {
    /// Whether this write should be direct. A log is busy if it gets `busy_bytes` in a period.
    pub fn note_write(&mut self, size_bytes: u64, busy_bytes: u64, now_ms: i64) -> bool {
        let age_ms = now_ms.saturating_sub(self.period_start_ms);
        if !(0..PERIOD_MS).contains(&age_ms) {
            self.was_busy = self.written_bytes >= busy_bytes && age_ms < 2 * PERIOD_MS;
            (self.period_start_ms, self.written_bytes, self.read_bytes) = (now_ms, 0, 0);
        }
        let counted_bytes = self.written_bytes.max(4 * busy_bytes);
        if std::mem::take(&mut self.needs_page_cache)
            || self.read_bytes as f64 > MAX_READERS * counted_bytes as f64
        {
            self.buffered_until_ms = now_ms.saturating_add(BUFFERED_MS);
        }
        self.written_bytes += size_bytes;
        let left_ms = self.buffered_until_ms.saturating_sub(now_ms);
        (self.was_busy || self.written_bytes >= busy_bytes) && !(1..=BUFFERED_MS).contains(&left_ms)
    }

    pub fn note_read(&mut self, size_bytes: u64) {
        self.read_bytes += size_bytes;
    }

    /// A reader lags behind the tail cache, or direct writes do not work.
    pub fn use_page_cache(&mut self) {
        self.needs_page_cache = true;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The times at which the decision changes, with 100 bytes written every 10 ms for 10 s.
    fn changes(busy_bytes: u64, after_write: impl Fn(&mut Traffic, i64)) -> Vec<i64> {
        let (mut traffic, mut was_direct) = (Traffic::default(), false);
        let has_changed = |now_ms: &i64| {
            let is_direct = traffic.note_write(100, busy_bytes, *now_ms);
            after_write(&mut traffic, *now_ms);
            std::mem::replace(&mut was_direct, is_direct) != is_direct
        };
        (0..10_000).step_by(10).filter(has_changed).collect()
    }

    #[test]
    fn only_a_busy_log_writes_directly() {
        assert_eq!(changes(500, |_, _| {}), [40]);
        assert!(changes(10_001, |_, _| {}).is_empty());
    }

    #[test]
    fn three_readers_are_served_from_the_tail_and_four_from_the_page_cache() {
        assert_eq!(changes(500, |it, _| it.note_read(300)), [40]);
        assert_eq!(changes(500, |it, _| it.note_read(400)), [40, 180]);
    }

    #[test]
    fn a_lagging_reader_has_the_page_cache_used_for_a_while() {
        let lag = |it: &mut Traffic, now_ms| _ = (now_ms == 1000).then(|| it.use_page_cache());
        assert_eq!(changes(500, lag), [40, 1010, 6010]);
    }
}

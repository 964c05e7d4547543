//! Decides when a connection moves to the shard that owns its partitions. No I/O.
//!
//! That saves two messages for each request, but also gives one core the work of two. So a connection
//! moves only to a shard with time to spare, and goes back if that shard is saturated later.

use std::cell::Cell;

use super::view::ShardId;

/// For how many windows a connection follows no partition: at first, after it has followed one, and
/// after it has gone back.
const FIRST_REST: u64 = 2;
const REST_AFTER_MOVE: u64 = 6;
const REST_AFTER_RETURN: u64 = 30;
/// The least load in a window, which is about ten small requests.
const MIN_LOAD: u64 = 40 << 10;
/// These are fractions of a shard's time. The distance between the first two prevents oscillation.
const MAX_BUSY_AFTER_MOVE: f64 = 0.6;
const SATURATED: f64 = 0.85;
const MIN_GAIN_OF_RETURN: f64 = 0.25;

/// What one shard's connections compare themselves with.
#[derive(Default)]
pub struct ShardTraffic {
    window: Cell<u64>,
    /// The fraction of the last window for which the shard was awake.
    busy: Cell<f64>,
    /// The [load](crate::partition::load_of) of all its connections so far.
    load: Cell<u64>,
}

impl ShardTraffic {
    /// Call on all shards at once, so that each connection decides by the others' moves.
    pub fn begin_window(&self, busy: f64) {
        self.busy.set(busy);
        self.window.update(|number| number + 1);
    }

    fn window(&self) -> u64 {
        self.window.get()
    }
}

/// Where one connection's traffic goes.
#[derive(Clone, Copy)]
pub struct Affinity {
    accepted_on: ShardId,
    rests_until_window: u64,
    tally: Tally,
}

/// The traffic of one window, as a Boyer-Moore majority vote.
#[derive(Clone, Copy)]
struct Tally {
    window: u64,
    shard_load_at_start: u64,
    load: u64,
    leading: ShardId,
    /// At least this much of `load` is for `leading`.
    lead: u64,
}

impl Tally {
    fn new(here: ShardId, traffic: &ShardTraffic) -> Self {
        Self {
            window: traffic.window(),
            shard_load_at_start: traffic.load.get(),
            load: 0,
            leading: here,
            lead: 0,
        }
    }
}

impl Affinity {
    pub fn new(here: ShardId, traffic: &ShardTraffic) -> Self {
        Self {
            accepted_on: here,
            rests_until_window: traffic.window() + FIRST_REST,
            tally: Tally::new(here, traffic),
        }
    }

    /// Forgets the traffic so far. Call after a move, and in place of [`Self::end_window`] to stay.
    pub fn restart_window(&mut self, here: ShardId, traffic: &ShardTraffic) {
        self.tally = Tally::new(here, traffic);
    }

    /// Counts a batch or a read for a partition of `owner`.
    pub fn note(&mut self, owner: ShardId, load: u64, traffic: &ShardTraffic) {
        traffic.load.update(|sum| sum + load);
        let tally = &mut self.tally;
        tally.load += load;
        if owner == tally.leading {
            tally.lead += load;
        } else if load <= tally.lead {
            tally.lead -= load;
        } else {
            (tally.leading, tally.lead) = (owner, load - tally.lead);
        }
    }

    pub fn has_window_ended(&self, traffic: &ShardTraffic) -> bool {
        traffic.window() > self.tally.window
    }

    /// Gives the shard to move to. `busy` has the fraction of the time that each shard is awake, and
    /// is changed to what that move will make it.
    pub fn end_window(
        &mut self,
        here: ShardId,
        traffic: &ShardTraffic,
        busy: &mut [f64],
    ) -> Option<ShardId> {
        let tally = std::mem::replace(&mut self.tally, Tally::new(here, traffic));
        if tally.load < MIN_LOAD {
            return None;
        }
        // It errs on the high side, since a shard also works for its partitions.
        let shard_load = traffic.load.get() - tally.shard_load_at_start;
        let cost = traffic.busy.get() * tally.load as f64 / shard_load as f64;
        let must_return = busy[here.0] >= SATURATED
            && busy[self.accepted_on.0] <= busy[here.0] - MIN_GAIN_OF_RETURN;
        let may_follow = tally.leading != here
            && tally.lead >= tally.load / 5 * 4
            && traffic.window() >= self.rests_until_window
            && busy[tally.leading.0] + cost <= MAX_BUSY_AFTER_MOVE.max(busy[here.0]);
        let (target, rest) = match (may_follow, must_return) {
            (true, _) => (tally.leading, REST_AFTER_MOVE),
            (_, true) => (self.accepted_on, REST_AFTER_RETURN),
            _ => return None,
        };
        self.rests_until_window = traffic.window() + rest;
        busy[here.0] -= cost;
        busy[target.0] += cost;
        Some(target)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Connections that were accepted on shard 0 of three.
    struct Broker {
        traffic: [ShardTraffic; 3],
        connections: Vec<(ShardId, Affinity)>,
    }

    impl Broker {
        fn new(count: usize) -> Self {
            let traffic: [ShardTraffic; 3] = Default::default();
            let connections = vec![(ShardId(0), Affinity::new(ShardId(0), &traffic[0])); count];
            Self {
                traffic,
                connections,
            }
        }

        /// In each window, each connection has one request for each of `owners`. `busy` is given the
        /// number of connections on each shard. Gives the number of moves.
        fn run(
            &mut self,
            windows: u64,
            owners: &[usize],
            busy: impl Fn([f64; 3]) -> [f64; 3],
        ) -> u64 {
            let mut moves = 0;
            for _ in 0..windows {
                let mut busy = busy(self.counts().map(|it| it as f64));
                for (here, affinity) in &mut self.connections {
                    let note =
                        |it: &_| affinity.note(ShardId(*it), MIN_LOAD, &self.traffic[here.0]);
                    owners.iter().for_each(note);
                }
                (self.traffic.iter().zip(busy)).for_each(|(it, busy)| it.begin_window(busy));
                for (here, affinity) in &mut self.connections {
                    assert!(affinity.has_window_ended(&self.traffic[here.0]));
                    if let Some(to) = affinity.end_window(*here, &self.traffic[here.0], &mut busy) {
                        affinity.restart_window(to, &self.traffic[to.0]);
                        (*here, moves) = (to, moves + 1);
                    }
                }
            }
            moves
        }

        fn counts(&self) -> [usize; 3] {
            [0, 1, 2].map(|shard| self.connections.iter().filter(|it| it.0.0 == shard).count())
        }
    }

    fn idle(_: [f64; 3]) -> [f64; 3] {
        [0.0; 3]
    }

    #[test]
    fn a_connection_follows_nine_tenths_of_its_traffic_after_a_whole_window() {
        let mut broker = Broker::new(1);
        let mostly = [1, 2, 2, 2, 2, 2, 2, 2, 2, 2];
        assert_eq!(broker.run(1, &mostly, idle), 0);
        assert_eq!(broker.run(100, &mostly, idle), 1);
        assert_eq!(broker.counts(), [0, 0, 1]);
    }

    #[test]
    fn one_with_local_mixed_or_no_traffic_stays() {
        for owners in [&[0][..], &[1, 2], &[0, 1, 1, 1], &[]] {
            assert_eq!(Broker::new(1).run(100, owners, idle), 0, "{owners:?}");
        }
    }

    #[test]
    fn traffic_that_changes_sides_in_every_window_is_not_chased() {
        let mut broker = Broker::new(1);
        let moves: u64 = (0..60).map(|at| broker.run(1, &[at % 2], idle)).sum();
        assert!((1..=60 / REST_AFTER_MOVE).contains(&moves), "{moves}");
    }

    #[test]
    fn the_readers_of_one_partition_do_not_all_crowd_onto_its_shard() {
        let mut broker = Broker::new(10);
        let busy = |[a, b, c]: [f64; 3]| [0.08 * a, 0.3 + 0.08 * b, c];
        assert_eq!(broker.run(1000, &[1], busy), 3);
        assert_eq!(broker.counts(), [7, 3, 0]);
    }

    #[test]
    fn connections_go_back_when_their_shard_is_saturated_and_then_stay() {
        let mut broker = Broker::new(10);
        assert_eq!(broker.run(10, &[1], idle), 10);
        let busy = |[a, b, c]: [f64; 3]| [0.08 * a, 0.2 + 0.08 * b, c];
        assert_eq!(broker.run(1000, &[1], busy), 2);
        assert_eq!(broker.counts(), [2, 8, 0]);
    }
}

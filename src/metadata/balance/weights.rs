//! Evens out bytes and traffic, by trading heavy replicas or leaderships for light ones. No count
//! becomes less even, so this and `counts` never undo each other.
//!
//! Weights are in *steps*: a tenth of the mean broker's bytes, or of its traffic. Two brokers start
//! to trade when they are two steps apart, and stop at one. A trade must gain more than an error
//! of one step could explain, so noise in the measurements does not reverse it.

use std::array;
use std::collections::{HashMap, VecDeque};

use super::layout::{Layout, Part, Role};

/// Bytes, and traffic.
type Weight = [f64; 2];

const STEPS_IN_MEAN: f64 = 10.0;
/// Smaller differences are not worth a move, however small the mean is.
const LEAST_STEP: Weight = [1024.0 * 1024.0, 64.0 * 1024.0];
const START_GAP: f64 = 2.0;
const END_GAP: f64 = 1.0;
/// A trade must shift this share of the heavy side's weight, and of the mean replica's.
const LEAST_SHARE: f64 = 0.25;
/// How many of the lightest partitions are tried against each heavy one.
const PARTNERS: usize = 4;

struct Weights {
    of_part: Vec<Weight>,
    of_host: Vec<Weight>,
    mean_of_host: Weight,
    mean_of_part: Weight,
}

impl Weights {
    fn new(layout: &Layout) -> Self {
        let raw = |part: &Part| match layout.role {
            Role::Replica => [
                part.load.size_bytes,
                part.load.replica_rate(part.hosts.len()),
            ],
            Role::Leader => [0, part.load.leader_rate(part.hosts.len())],
        };
        let mut of_part = Vec::from_iter(layout.parts.iter().map(|it| raw(it).map(|n| n as f64)));
        let mut of_host = vec![[0.0; 2]; layout.hosts.len()];
        for (part, weight) in layout.parts.iter().zip(&of_part) {
            for &host in part.holders(layout.role) {
                of_host[host] = plus(of_host[host], *weight);
            }
        }
        let sum = of_host.iter().copied().fold([0.0; 2], plus);
        let mean = |count: f64| sum.map(|it| it / count.max(1.0));
        let mean_of_host = mean(of_host.len() as f64);
        let in_steps = |weight: Weight| {
            array::from_fn(|it| weight[it] / LEAST_STEP[it].max(mean_of_host[it] / STEPS_IN_MEAN))
        };
        (of_part.iter_mut().chain(&mut of_host)).for_each(|it| *it = in_steps(*it));
        Self {
            of_part,
            of_host,
            mean_of_host: in_steps(mean_of_host),
            mean_of_part: in_steps(mean(layout.total.iter().sum::<u32>().into())),
        }
    }

    fn gap(&self, from: usize, to: usize) -> Weight {
        minus(self.of_host[from], self.of_host[to])
    }

    /// The net weight that passes to the taker.
    fn traded(&self, heavy: usize, light: Option<usize>) -> Weight {
        let returned = light.map_or([0.0; 2], |light| self.of_part[light]);
        minus(self.of_part[heavy], returned)
    }

    fn is_worth_it(&self, pair: Pair, heavy: usize, light: Option<usize>) -> bool {
        let Pair { from, to, measure } = pair;
        let (gap, traded) = (self.gap(from, to), self.traded(heavy, light));
        // Half of what the sum of the hosts' squared weights falls by, less the allowance for errors.
        let gain = |it: usize| traded[it] * (gap[it] - traded[it]) - END_GAP * traded[it].abs();
        let least = LEAST_SHARE * self.of_part[heavy][measure].max(self.mean_of_part[measure]);
        traded[measure] >= least && gain(0) + gain(1) > 0.0
    }
}

fn plus(a: Weight, b: Weight) -> Weight {
    array::from_fn(|it| a[it] + b[it])
}

fn minus(a: Weight, b: Weight) -> Weight {
    array::from_fn(|it| a[it] - b[it])
}

/// A giver, a taker, and the index in a [`Weight`] at which the giver has more.
#[derive(Clone, Copy)]
struct Pair {
    from: usize,
    to: usize,
    measure: usize,
}

impl Layout {
    /// Makes one pass. Returns whether anything has changed.
    pub(super) fn even_out_weights(&mut self) -> bool {
        let mut weights = Weights::new(self);
        // Trades that stop at the mean come first, since nothing that they move has to move again.
        [true, false].into_iter().any(|stops_at_mean| {
            let has_changed = [0, 1].map(|it| self.trade_all(&mut weights, it, stops_at_mean));
            has_changed.contains(&true)
        })
    }

    fn trade_all(&mut self, weights: &mut Weights, measure: usize, stops_at_mean: bool) -> bool {
        let mut by_weight = Vec::from_iter(0..self.hosts.len());
        sort_by_weight(&mut by_weight, &weights.of_host, measure);
        let (mut held, mut has_changed) = (None, false);
        for &from in by_weight.iter().rev() {
            for &to in &by_weight {
                let is_apart = |weights: &Weights, gap: f64| {
                    let [more, less] = [from, to].map(|host| weights.of_host[host][measure]);
                    let mean = weights.mean_of_host[measure];
                    more - less > gap && (!stops_at_mean || more > mean && less < mean)
                };
                if !is_apart(weights, START_GAP) {
                    continue;
                }
                let held = held.get_or_insert_with(|| {
                    let mut held = self.movable(0..self.parts.len());
                    (held.iter_mut()).for_each(|it| sort_by_weight(it, &weights.of_part, measure));
                    held
                });
                let pair = Pair { from, to, measure };
                has_changed |= self.trade(weights, pair, held, |it| is_apart(it, END_GAP));
            }
        }
        has_changed
    }

    /// `held` has each host's partitions, lightest first.
    fn trade(
        &mut self,
        weights: &mut Weights,
        pair: Pair,
        held: &[Vec<usize>],
        is_apart: impl Fn(&Weights) -> bool,
    ) -> bool {
        let Pair { from, to, .. } = pair;
        let (mut partners, mut has_changed) = (None, false);
        for &heavy in held[from].iter().rev() {
            if !is_apart(weights) {
                break;
            }
            let part = &self.parts[heavy];
            if !self.can_shift(part, from, to) {
                continue;
            }
            let partners = partners.get_or_insert_with(|| Partners::new(self, pair, &held[to]));
            let fits = |light: &Option<usize>| {
                let light = light.map(|light| &self.parts[light]);
                self.has_room(part, to, self.ceiling, light.map_or(0.0, Part::size_bytes))
                    && light
                        .is_none_or(|it| self.has_room(it, from, self.ceiling, part.size_bytes()))
            };
            let found = (partners.lightest_for(self, pair, part))
                .find(|light| weights.is_worth_it(pair, heavy, *light) && fits(light));
            let Some(light) = found else {
                continue;
            };
            self.shift(heavy, from, to);
            if let Some(light) = light {
                self.shift(light, to, from);
            }
            let traded = weights.traded(heavy, light);
            weights.of_host[from] = minus(weights.of_host[from], traded);
            weights.of_host[to] = plus(weights.of_host[to], traded);
            has_changed = true;
        }
        has_changed
    }
}

fn sort_by_weight(indexes: &mut [usize], weights: &[Weight], measure: usize) {
    indexes.sort_by(|a, b| weights[*a][measure].total_cmp(&weights[*b][measure]));
}

/// What the taker could give in return, lightest first.
struct Partners {
    by_topic: HashMap<usize, VecDeque<usize>>,
    /// Those whose topics stay even if nothing of the same topic comes back.
    spare: VecDeque<usize>,
}

impl Partners {
    fn new(layout: &Layout, Pair { from, to, .. }: Pair, held: &[usize]) -> Self {
        let (mut by_topic, mut spare) = (HashMap::<_, VecDeque<_>>::new(), VecDeque::new());
        for &index in held {
            let part = &layout.parts[index];
            if layout.can_shift(part, to, from) {
                by_topic.entry(part.topic).or_default().push_back(index);
                spare.extend(layout.keeps_topic_even(part, to, from).then_some(index));
            }
        }
        Self { by_topic, spare }
    }

    /// The returns for `heavy` that leave every count as even as it is. `None` is no return at all.
    fn lightest_for(
        &mut self,
        layout: &Layout,
        Pair { from, to, .. }: Pair,
        heavy: &Part,
    ) -> impl Iterator<Item = Option<usize>> + use<> {
        let is_left = |index: &usize| layout.can_shift(&layout.parts[*index], to, from);
        let mut found = Vec::new();
        if layout.keeps_topic_even(heavy, from, to) {
            found.extend((layout.total[from] > layout.total[to]).then_some(None));
            let is_spare = |it: &usize| layout.keeps_topic_even(&layout.parts[*it], to, from);
            found.extend(first_valid(&mut self.spare, |it| {
                is_left(it) && is_spare(it)
            }));
        }
        if let Some(of_topic) = self.by_topic.get_mut(&heavy.topic) {
            found.extend(first_valid(of_topic, is_left));
        }
        found.into_iter()
    }
}

/// Drops the entries that earlier trades have made invalid, until the first [`PARTNERS`] are valid.
fn first_valid(
    list: &mut VecDeque<usize>,
    is_valid: impl Fn(&usize) -> bool,
) -> impl Iterator<Item = Option<usize>> {
    let mut valid = 0;
    while valid < PARTNERS.min(list.len()) {
        match is_valid(&list[valid]) {
            true => valid += 1,
            false => _ = list.remove(valid),
        }
    }
    list.iter().take(valid).copied().map(Some)
}

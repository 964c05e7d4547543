//! The order in which a producer uses a workload's keys.

use crate::load::Workload;
use crate::load::workload::HOT_KEY_SHARE;

pub(super) struct KeySequence {
    count: u32,
    pub current: u32,
    /// With skew, a key is `count` times a uniform number to this power. The share of the hottest
    /// keys then holds among those keys too.
    exponent: Option<f64>,
    random: fastrand::Rng,
}

impl KeySequence {
    /// `None` if records have no keys.
    pub fn new(workload: &Workload) -> Option<Self> {
        let (count, skew) = (workload.keys.0 as u32, workload.key_skew);
        (count > 0).then(|| Self {
            count,
            current: fastrand::u32(..count),
            exponent: (skew > 0.0).then(|| HOT_KEY_SHARE.ln() / skew.ln()),
            random: fastrand::Rng::new(),
        })
    }

    #[inline]
    pub fn advance(&mut self) {
        self.current = match self.exponent {
            Some(exponent) => (f64::from(self.count) * self.random.f64().powf(exponent)) as u32,
            None if self.current + 1 < self.count => self.current + 1,
            None => 0,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of 100,000 records, the thousands whose key is below each bound.
    fn shares(skew: &str) -> [usize; 3] {
        let workload = Workload::with(&[("keys", "1k"), ("key-skew", skew)]);
        let mut keys = KeySequence::new(&workload).unwrap();
        keys.random.seed(1);
        let drawn = Vec::from_iter((0..100_000).map(|_| {
            keys.advance();
            keys.current
        }));
        [40, 200, 1000].map(|bound| (drawn.iter().filter(|key| **key < bound).count() + 500) / 1000)
    }

    #[test]
    fn the_hottest_fifth_of_the_keys_gets_its_share() {
        assert_eq!(shares("0.8"), [64, 80, 100]);
        assert_eq!(shares("0"), [4, 20, 100]);
    }
}

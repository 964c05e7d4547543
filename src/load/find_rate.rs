//! The search for the highest rate that stays within the bounds. No I/O.

/// The search ends when the rate that passed is this close to one that did not.
const PRECISION: f64 = 1.05;
/// A rate is confirmed by a run of this many times the duration.
pub const CONFIRMING_FACTOR: u32 = 3;
const CONFIRMATIONS: usize = 6;
/// After a failed confirmation, the next is at this share of its rate.
const RETREAT: f64 = 0.85;
/// The lowest rate that is tried is the first one divided by this.
const LOWEST_FRACTION: u64 = 4096;

/// `passes` makes one run at a rate, and is told whether that run confirms. The last runs only fill
/// in the curve of latency.
pub fn find_rate<E>(
    first_rate: u64,
    mut passes: impl FnMut(u64, bool) -> Result<bool, E>,
) -> Result<Option<u64>, E> {
    let (mut passed, mut failed, mut tried) = (None, None, Vec::new());
    let mut rate = first_rate.max(1);
    let mut best = loop {
        tried.push(rate);
        *if passes(rate, false)? {
            &mut passed
        } else {
            &mut failed
        } = Some(rate);
        rate = match (passed, failed) {
            (Some(low), Some(high)) => match (low as f64 * high as f64).sqrt() as u64 {
                middle if middle > low && high as f64 > PRECISION * low as f64 => middle,
                _ => break low,
            },
            (Some(low), None) if low < 4 * first_rate => low + low.div_ceil(4),
            (Some(low), None) => break low,
            // Latency may rise again at low rates, as when transactions take long to fill.
            (None, _) if tried.len() < 3 && rate > 2 => rate * 2 / 3,
            (None, _) if rate / 4 >= (first_rate / LOWEST_FRACTION).max(1) => rate / 4,
            (None, _) => return Ok(None),
        };
    };
    for _ in 0..CONFIRMATIONS {
        if passes(best, true)? {
            for rate in [1, 2, 3].map(|quarters| best * quarters / 4) {
                if rate > 0 && tried.iter().all(|it| it.abs_diff(rate) > best / 8) {
                    passes(rate, false)?;
                }
            }
            return Ok(Some(best));
        }
        best = ((best as f64 * RETREAT) as u64).max(1);
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With a broker that keeps the bounds up to `brief` in a short run, and `lasting` in a long one.
    fn search(brief: u64, lasting: u64) -> (Option<u64>, usize) {
        let mut runs = 0;
        let found = find_rate::<()>(100_000, |rate, confirms| {
            runs += 1;
            Ok(rate <= if confirms { lasting } else { brief })
        });
        (found.unwrap(), runs)
    }

    #[test]
    fn the_limit_is_found_to_within_five_percent_in_few_runs() {
        for limit in [50, 777, 20_000, 99_999, 100_000, 170_000] {
            let (found, runs) = search(limit, limit);
            assert!(
                (limit * 100 / 105..=limit).contains(&found.unwrap()) && runs <= 18,
                "{limit}: {found:?} {runs}"
            );
        }
    }

    #[test]
    fn only_a_rate_that_a_long_run_keeps_counts() {
        assert!((34_000..=40_000).contains(&search(60_000, 40_000).0.unwrap()));
        assert_eq!(search(60_000, 100).0, None);
        assert_eq!(search(0, 0).0, None);
    }
}

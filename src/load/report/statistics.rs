//! Summaries of repeated runs, and whether two sets of them differ.

pub(super) fn median(values: &[f64]) -> Option<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let upper = *sorted.get(sorted.len() / 2)?;
    Some(upper.midpoint(sorted[(sorted.len() - 1) / 2]))
}

/// Half the range, as a share of the median. One run has none.
pub(super) fn spread(values: &[f64]) -> Option<f64> {
    let median = median(values).filter(|median| *median > 0.0 && values.len() > 1)?;
    let (least, most) = values
        .iter()
        .fold((median, median), |(least, most), value| {
            (value.min(least), value.max(most))
        });
    Some((most - least) / 2.0 / median)
}

/// The 97.5th percentile of Student's t. Between the tabulated rows it errs on the wide side.
fn t_value(degrees_of_freedom: usize) -> f64 {
    const FIRST: [f64; 10] = [
        12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228,
    ];
    match degrees_of_freedom {
        ..15 => FIRST[degrees_of_freedom.min(10) - 1],
        15..30 => 2.131,
        30.. => 2.042,
    }
}

/// The 95% confidence interval of `candidate / base`, from two or more pairs of runs.
///
/// Runs are paired in order, so a machine that drifts between rounds does not widen the interval.
/// It is a t-interval on the logarithms of the pairs' ratios.
pub(super) fn ratio_interval(base: &[f64], candidate: &[f64]) -> Option<(f64, f64)> {
    if base.len() != candidate.len()
        || base.len() < 2
        || base.iter().chain(candidate).any(|rate| *rate <= 0.0)
    {
        return None;
    }
    let logs: Vec<f64> = base
        .iter()
        .zip(candidate)
        .map(|(base, candidate)| (candidate / base).ln())
        .collect();
    let count = logs.len() as f64;
    let mean = logs.iter().sum::<f64>() / count;
    let variance = logs.iter().map(|log| (log - mean).powi(2)).sum::<f64>() / (count - 1.0);
    let margin = t_value(logs.len() - 1) * (variance / count).sqrt();
    Some(((mean - margin).exp(), (mean + margin).exp()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn medians_and_spreads() {
        assert_eq!(median(&[]), None);
        assert_eq!(median(&[9.0, 1.0, 2.0]), Some(2.0));
        assert_eq!(median(&[4.0, 1.0, 2.0, 9.0]), Some(3.0));
        assert_eq!(spread(&[90.0, 100.0, 130.0]), Some(0.2));
        assert_eq!(spread(&[90.0]), None);
    }

    #[test]
    fn an_interval_needs_pairs_and_ignores_drift_that_they_share() {
        assert_eq!(ratio_interval(&[1.0], &[1.0]), None);
        assert_eq!(ratio_interval(&[1.0, 2.0], &[1.0, 2.0, 3.0]), None);
        let (low, high) = ratio_interval(&[10.0, 40.0, 90.0], &[5.0, 20.0, 45.0]).unwrap();
        assert!((low - 0.5).abs() < 1e-9 && (high - 0.5).abs() < 1e-9);
    }

    /// The intervals of 2,000 trials of five rounds, in which each run is off by up to 20%.
    fn trials(ratio: f64) -> impl Iterator<Item = (f64, f64)> {
        let mut random = fastrand::Rng::with_seed(1);
        (0..2000).map(move |_| {
            let mut runs = |rate: f64| [(); 5].map(|()| rate * (0.8 + 0.4 * random.f64()));
            ratio_interval(&runs(1.0), &runs(ratio)).unwrap()
        })
    }

    #[test]
    fn the_interval_holds_the_true_ratio_19_times_in_20() {
        let held = trials(0.9)
            .filter(|(low, high)| (*low..=*high).contains(&0.9))
            .count();
        assert!((1860..=1940).contains(&held), "{held}");
    }

    #[test]
    fn noise_is_never_called_a_loss_and_a_halving_nearly_always_is() {
        assert_eq!(trials(1.0).filter(|(_, high)| *high < 0.75).count(), 0);
        assert!(trials(0.5).filter(|(_, high)| *high < 0.75).count() > 1900);
    }
}

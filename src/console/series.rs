//! The recent history of one value, for a chart.

use serde::Serialize;

const WINDOW_SECONDS: u32 = 30 * 60;
const MAX_POINTS: usize = 300;

/// Times in seconds after the Unix epoch, and values. A value that stays the same takes two points,
/// so idle topics and groups cost almost nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Series(Vec<(u32, Option<f32>)>);

impl Series {
    /// This history and one more value, which is `None` if it is unknown.
    pub fn with(&self, at_ms: i64, value: Option<f64>) -> Self {
        let (now, value) = ((at_ms / 1000) as u32, value.map(|value| value as f32));
        let start = now.saturating_sub(WINDOW_SECONDS);
        // Points that are not earlier are replaced, which also covers a clock that was set back.
        let earlier = &self.0[..self.0.partition_point(|(at, _)| *at < now)];
        let expired = earlier.partition_point(|(at, _)| *at <= start);
        let excess = earlier.len().saturating_sub(MAX_POINTS - 1);
        // The last expired point may begin a constant stretch, so it moves to the window's start.
        let kept = earlier[expired.saturating_sub(1).max(excess)..].iter();
        let mut points = Vec::from_iter(kept.map(|&(at, value)| (at.max(start), value)));
        if matches!(points[..], [.., (_, first), (_, second)] if first == value && second == value)
        {
            points.pop();
        }
        points.push((now, value));
        Self(points)
    }

    pub fn latest(&self) -> Option<f32> {
        self.0.last()?.1
    }

    /// At most `count` of its points, evenly spread and with the latest.
    pub fn thinned(&self, count: usize) -> Self {
        let step = self.0.len().div_ceil(count).max(1);
        Self(self.0.iter().rev().step_by(step).rev().copied().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn series(points: impl IntoIterator<Item = (i64, f64)>) -> Series {
        let add = |series: Series, (at, value)| series.with(at * 1000, Some(value));
        points.into_iter().fold(Series::default(), add)
    }

    #[test]
    fn a_constant_value_takes_two_points_that_span_the_window() {
        let constant = series((0..5000).map(|at| (at, 7.0)));
        assert_eq!(constant.0, [(3199, Some(7.0)), (4999, Some(7.0))]);
    }

    #[test]
    fn a_changing_value_keeps_its_latest_points() {
        let rising = series((0..1000).map(|at| (at, at as f64)));
        assert_eq!((rising.0.len(), rising.0[0].0), (MAX_POINTS, 700));
        assert_eq!(
            rising.thinned(2).0,
            [(849, Some(849.0)), (999, Some(999.0))]
        );
    }

    #[test]
    fn times_rise_though_the_clock_is_set_back() {
        let points = series([(10, 1.0), (20, 2.0), (30, 3.0), (20, 4.0)]).0;
        assert_eq!(points, [(10, Some(1.0)), (20, Some(4.0))]);
    }
}

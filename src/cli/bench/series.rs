//! Several runs in one command: a sweep over settings, and the search for the highest rate.

use super::super::Failure;
use super::super::output::print_note;
use super::output::one_line;
use super::run_args::RunArgs;
use super::target::Target;
use crate::load::{
    Bounds, CONFIRMING_FACTOR, Count, HighestRate, Series, Sweep, SweepCase, Workload, find_rate,
};
use crate::table::TableFormat;

#[derive(clap::Args)]
pub(super) struct SeriesArgs {
    /// Run once for each value of a workload key; if repeated, for each combination
    #[arg(long, value_name = "KEY=A,B,C", conflicts_with = "histogram_log")]
    pub sweep: Vec<Sweep>,
    /// Find the highest rate that is kept within the bounds, such as --max-p99
    #[arg(long, conflicts_with_all = ["histogram_log", "rate"])]
    pub find_rate: bool,
}

struct SeriesRunner<'a> {
    target: &'a Target,
    bounds: &'a Bounds,
    series: Series,
}

impl SeriesArgs {
    pub fn is_single(&self) -> bool {
        self.sweep.is_empty() && !self.find_rate
    }

    /// The runs so far are reported even if one could not be made.
    pub fn run(
        &self,
        cases: Vec<SweepCase>,
        target: &Target,
        bounds: &Bounds,
        args: &RunArgs,
    ) -> Result<(), Failure> {
        let mut keys = Vec::from_iter(self.sweep.iter().map(|it| it.key.clone()));
        if self.find_rate {
            let is_unsuited = |it: &SweepCase| it.workload.backlog.0 > 0;
            if keys.iter().any(|key| key == "rate") || cases.iter().any(is_unsuited) {
                return Err(Failure::new(
                    "--find-rate takes no backlog, and no sweep of the rate",
                ));
            }
            keys.push("rate".to_owned());
        }
        let mut percentiles = Vec::from_iter(bounds.bounded_percentiles());
        percentiles.extend(percentiles.is_empty().then_some("p99"));
        let series = Series {
            keys,
            highest_rates: Vec::new(),
            runs: Vec::new(),
            percentiles,
        };
        let mut runner = SeriesRunner {
            target,
            bounds,
            series,
        };
        let outcome = cases.into_iter().try_for_each(|case| match self.find_rate {
            true => runner.search(case),
            false => runner.measure(&case.name, case.workload).map(drop),
        });
        let series = runner.series;
        if series.runs.is_empty() {
            return outcome;
        }
        let written = args.write(
            &series.render(TableFormat::Text),
            series.to_json(),
            series.render(TableFormat::Html),
        );
        let unmet = match self.find_rate {
            true => (series.highest_rates.iter())
                .find(|it| it.records_per_sec.is_none())
                .map(HighestRate::in_words),
            false => match series
                .runs
                .iter()
                .filter(|it| it.verdict().is_some())
                .count()
            {
                0 => None,
                count => Some(format!(
                    "{count} of {} runs failed, or broke a bound",
                    series.runs.len()
                )),
            },
        };
        outcome.and(unmet.map_or(written, |it| Err(one_line(it))))
    }
}

impl SeriesRunner<'_> {
    /// Returns whether the run passed.
    fn measure(&mut self, name: &str, workload: Workload) -> Result<bool, Failure> {
        let mut report = self.target.measure(workload)?;
        self.bounds.judge(&mut report);
        let (verdict, is_last) = (report.verdict(), report.ends_series());
        let words = verdict
            .clone()
            .unwrap_or_else(|| format!("{:.0} records/s", report.rate()));
        print_note(format_args!("{name}: {words}"));
        self.series.runs.push(report);
        match is_last {
            true => Err(one_line(words)),
            false => Ok(verdict.is_none()),
        }
    }

    fn search(&mut self, SweepCase { name, workload }: SweepCase) -> Result<(), Failure> {
        let prefix = if name.is_empty() {
            String::new()
        } else {
            format!("{name}, ")
        };
        let peak = self.target.measure(workload.at_peak_rate())?;
        let (peak_rate, failure) = (peak.rate(), peak.failure());
        self.series.runs.push(peak);
        failure.map_or(Ok(()), |it| Err(one_line(it)))?;
        print_note(format_args!("{prefix}peak: {peak_rate:.0} records/s"));
        let mut confirmed_secs = 0.0;
        let records_per_sec = find_rate(peak_rate as u64, |rate, confirms| {
            let mut workload = Workload {
                rate: Count(rate),
                ..workload.clone()
            };
            workload.duration.0 *= if confirms { CONFIRMING_FACTOR } else { 1 };
            let passes = self.measure(
                &format!("{prefix}rate={rate} for {}", workload.duration),
                workload,
            )?;
            if let Some(run) = self.series.runs.last().filter(|_| confirms && passes) {
                confirmed_secs = run.measured_secs;
            }
            Ok::<_, Failure>(passes)
        })?;
        self.series.highest_rates.push(HighestRate {
            case: name,
            records_per_sec,
            confirmed_secs,
        });
        Ok(())
    }
}

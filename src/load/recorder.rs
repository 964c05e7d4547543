//! What is kept while a run goes on: the progress line, the timeline and the latency histograms.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};
use indicatif::ProgressBar;

use super::generator::{Latencies, RunState};
use super::report::{LatencySummary, Report, TimelinePoint, amount};
use super::{Error, MIB, cannot, lock};

const MAX_POINTS: usize = 1024;
const LOG_EVERY: Duration = Duration::from_secs(1);

pub(super) struct Recorder<'a> {
    shared: &'a RunState<'a>,
    /// Draws nothing unless standard error is a terminal.
    progress: ProgressBar,
    timeline: Vec<TimelinePoint>,
    point_every: Duration,
    total: Latencies,
    log: Option<BufWriter<File>>,
    logged_at: Instant,
}

impl<'a> Recorder<'a> {
    pub fn new(shared: &'a RunState<'a>) -> Result<Self, Error> {
        let open = |path| -> std::io::Result<_> {
            let mut log = BufWriter::new(File::create(path)?);
            let now = SystemTime::now();
            IntervalLogWriterBuilder::new()
                .add_comment("Latency in microseconds, from when each record was due")
                .with_start_time(now)
                .with_base_time(now)
                .begin_log_with(&mut log, &mut V2DeflateSerializer::new())?;
            Ok(log)
        };
        let path = shared.setup.histogram_log.as_ref();
        Ok(Self {
            shared,
            progress: ProgressBar::new_spinner(),
            timeline: vec![TimelinePoint::default()],
            point_every: Duration::from_millis(250),
            total: Latencies::default(),
            log: path
                .map(|path| open(path).map_err(cannot(format!("write {}", path.display()))))
                .transpose()?,
            logged_at: shared.epoch,
        })
    }

    /// Call often. `activity` is shown on the progress line.
    pub fn tick(&mut self, activity: &str) -> Result<(), Error> {
        let now = Instant::now();
        let point = TimelinePoint {
            secs: (now - self.shared.epoch).as_secs_f64(),
            acked: self.shared.acked.load(Relaxed),
            consumed: self.shared.consumed.load(Relaxed),
        };
        let last = self.timeline.last().copied().unwrap_or_default();
        if point.secs - last.secs >= self.point_every.as_secs_f64() {
            let (written, read) = point.rates_since(last);
            let mib = written * self.shared.workload.record_size.0 as f64 / MIB;
            self.progress.set_message(format!(
                "{:.0} s, {activity}: writing {} records/s ({} MiB/s), reading {} records/s",
                point.secs,
                amount(written),
                amount(mib),
                amount(read),
            ));
            self.progress.tick();
            self.timeline.push(point);
            if self.timeline.len() > MAX_POINTS {
                self.timeline = self.timeline.iter().copied().step_by(2).collect();
                self.point_every *= 2;
            }
        }
        if now >= self.logged_at + LOG_EVERY {
            self.close_interval(now)?;
        }
        Ok(())
    }

    fn close_interval(&mut self, now: Instant) -> Result<(), Error> {
        let mut interval = Latencies::default();
        std::mem::swap(&mut interval, &mut lock(&self.shared.latencies));
        let start = std::mem::replace(&mut self.logged_at, now);
        let logged = self.log.as_mut().map_or(Ok(()), |log| {
            let mut serializer = V2DeflateSerializer::new();
            let mut writer = IntervalLogWriterBuilder::new()
                .begin_log_with(log, &mut serializer)
                .map_err(|e| e.to_string())?;
            for (tag, histogram) in [
                ("produce", &interval.produce),
                ("end-to-end", &interval.end_to_end),
            ] {
                if !histogram.is_empty() {
                    writer
                        .write_histogram(
                            histogram,
                            start - self.shared.epoch,
                            now - start,
                            Tag::new(tag),
                        )
                        .map_err(|e| e.to_string())?;
                }
            }
            log.flush().map_err(|e| e.to_string())
        });
        self.total.take_from(&mut interval);
        logged.map_err(cannot("write the histogram log"))
    }

    /// Call it once the generator's threads have ended.
    pub fn finish(mut self, report: &mut Report) -> Result<(), Error> {
        self.progress.finish_and_clear();
        let logged = self.close_interval(Instant::now());
        report.produce_latency_us = LatencySummary::of(&self.total.produce);
        report.end_to_end_latency_us = LatencySummary::of(&self.total.end_to_end);
        report.timeline = self.timeline;
        logged
    }
}

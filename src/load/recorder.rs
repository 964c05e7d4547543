//! What is kept while a run goes on: the progress line, the timeline and the latency histograms.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};
use indicatif::ProgressBar;

use super::generator::{Latencies, PUBLISH_INTERVAL, RunState};
use super::report::{IntervalLatency, LatencySummary, Report, TimelinePoint, amount};
use super::{Error, MIB, cannot};

const MAX_POINTS: usize = 1024;
/// By then every thread has published an interval's latencies.
const PUBLISH_DELAY: Duration = Duration::from_millis(30);
const LOG_EVERY: Duration = Duration::from_secs(1);

pub(super) struct Recorder<'a> {
    shared: &'a RunState<'a>,
    /// Draws nothing unless standard error is a terminal.
    progress: ProgressBar,
    timeline: Vec<TimelinePoint>,
    /// When the next point is due, since the epoch.
    point_at: Duration,
    /// How many points have been taken, and how many go into one of the timeline.
    added: usize,
    stride: usize,
    unlogged: Latencies,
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
            point_at: PUBLISH_INTERVAL,
            added: 0,
            stride: 1,
            unlogged: Latencies::default(),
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
        let elapsed = (now - self.shared.epoch).saturating_sub(PUBLISH_DELAY);
        if elapsed < self.point_at {
            return Ok(());
        }
        self.point_at = PUBLISH_INTERVAL * (elapsed.div_duration_f64(PUBLISH_INTERVAL) as u32 + 1);
        let (last, point) = (self.timeline[self.timeline.len() - 1], self.add_point(now));
        let (written, read) = point.rates_since(last);
        let mib = written * self.shared.workload.record_size.mean_bytes() / MIB;
        self.progress.set_message(format!(
            "{:.0} s, {activity}: writing {} records/s ({} MiB/s), reading {} records/s",
            point.secs,
            amount(written),
            amount(mib),
            amount(read),
        ));
        self.progress.tick();
        if now + PUBLISH_INTERVAL / 2 >= self.logged_at + LOG_EVERY {
            self.close_interval(now)?;
        }
        Ok(())
    }

    fn add_point(&mut self, now: Instant) -> TimelinePoint {
        let mut latencies = self.shared.take_latencies().unwrap_or_default();
        let point = TimelinePoint {
            secs: (now - self.shared.epoch).as_secs_f64(),
            acked: self.shared.totals.acked.load(Relaxed),
            consumed: self.shared.totals.consumed.load(Relaxed),
            produce_latency_us: IntervalLatency::of(&latencies.produce),
            end_to_end_latency_us: IntervalLatency::of(&latencies.end_to_end),
        };
        self.unlogged.take_from(&mut latencies);
        // A long run keeps fewer points, each with the worst latencies of those that it stands for.
        match self.timeline.last_mut() {
            Some(last) if !self.added.is_multiple_of(self.stride) => {
                *last = last.followed_by(point)
            }
            _ => self.timeline.push(point),
        }
        self.added += 1;
        if self.timeline.len() > MAX_POINTS && self.added.is_multiple_of(2 * self.stride) {
            let pairs = self.timeline[1..]
                .chunks_exact(2)
                .map(|it| it[0].followed_by(it[1]));
            self.timeline = [TimelinePoint::default()]
                .into_iter()
                .chain(pairs)
                .collect();
            self.stride *= 2;
        }
        point
    }

    fn close_interval(&mut self, now: Instant) -> Result<(), Error> {
        let start = std::mem::replace(&mut self.logged_at, now);
        let logged = self.log.as_mut().map_or(Ok(()), |log| {
            let mut serializer = V2DeflateSerializer::new();
            let mut writer = IntervalLogWriterBuilder::new()
                .begin_log_with(log, &mut serializer)
                .map_err(|e| e.to_string())?;
            for (tag, histogram) in [
                ("produce", &self.unlogged.produce),
                ("end-to-end", &self.unlogged.end_to_end),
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
        self.total.take_from(&mut self.unlogged);
        logged.map_err(cannot("write the histogram log"))
    }

    /// Call it once the generator's threads have ended.
    pub fn finish(mut self, report: &mut Report) -> Result<(), Error> {
        self.progress.finish_and_clear();
        let now = Instant::now();
        self.add_point(now);
        let logged = self.close_interval(now);
        report.produce_latency_us = LatencySummary::of(&self.total.produce);
        report.end_to_end_latency_us = LatencySummary::of(&self.total.end_to_end);
        report.timeline = self.timeline;
        logged
    }
}

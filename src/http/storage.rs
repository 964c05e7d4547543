//! The metrics of the journal, syncs, compaction and the scrub, apart from plain counts of events.

use std::fmt;

use super::encoder::MetricsEncoder;
use super::sample::ShardSample;
use crate::server::stats::ShardCounts;
use crate::storage::journal::JournalUsage;

pub(super) fn encode<'a>(
    out: &mut MetricsEncoder<'_>,
    counts: &ShardCounts,
    samples: impl Iterator<Item = &'a ShardSample> + Clone,
) -> fmt::Result {
    let syncs = [("journal", counts.journal_syncs), ("log", counts.log_syncs)];
    let help = "How long a frame of the journal, or a log by itself, took to become durable.";
    out.latencies(
        "hayase_sync_duration_seconds",
        help,
        syncs.map(|(file, it)| ([("file", file)], it)),
    )?;

    let journals = samples.clone().flat_map(|it| &it.journals);
    let sum = |value: fn(&JournalUsage) -> u64| journals.clone().map(value).sum::<u64>();
    let help = "Writes to logs that the journal has taken.";
    out.counter("hayase_journal_appends", help, sum(|it| it.appends))?;
    out.counter(
        "hayase_journal_bytes",
        "Their size.",
        sum(|it| it.appended_bytes),
    )?;
    let help = "Those that it had no room for.";
    out.counter("hayase_journal_overflows", help, sum(|it| it.overflows))?;
    let fullest =
        (journals.map(|it| it.used_bytes as f64 / it.max_bytes as f64)).fold(0.0, f64::max);
    let help = "The share of the fullest journal's files that cannot be written again yet.";
    out.gauge("hayase_journal_used_ratio", help, fullest)?;

    let dirty_bytes: u64 = samples.map(|it| it.dirty_bytes).sum();
    let help = "The size of compacted logs' closed segments that have not been compacted yet.";
    out.gauge("hayase_compaction_dirty_bytes", help, dirty_bytes)?;
    let help = "When the scrub last completed a pass, or 0.";
    out.gauge(
        "hayase_scrub_completed_time_seconds",
        help,
        counts.scrub_ended_ms as f64 / 1e3,
    )
}

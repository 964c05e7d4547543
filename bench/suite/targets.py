"""The speed targets, and whether a comparison's medians meet them. No I/O."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from .session import Report, amount, cpu_us_per_record, median, rate, table, work

# By workload and label.
Runs = dict[tuple[str, str], list[Report]]
Figure = Callable[[Report], float]

# `latency` at half of the peak rate that Kafka reached with it.
HALF_PEAK = "latency-half-peak"
# Hayase with fsync turned off.
UNSYNCED = "unsynced"
AGAINST_UNSYNCED = {"unbatched": 0.8, "keyed": 0.8}
# Common shapes of traffic, which have the general target of twice Kafka's work.
EVERYDAY = ["java-defaults", "skewed", "large-records", "one-partition", "connections", "topics"]
WORK_TARGETS = {
    "bulk": 2,
    "fan-out": 2,
    "backlog": 1.5,
    "small": 3,
    "compressed": 2.5,
    "unbatched": 12,
    "keyed": 10,
    "replicated": 4,
    "queue": 3,
    "queue-200": 3,
    **dict.fromkeys(EVERYDAY, 2),
}
RATE_TARGETS = {"bulk": 1.5, "durable-1": 3, "durable-100": 15}
FLOOR_TARGET = 1.15
# How many times lower than Kafka's the end-to-end latency is to be.
LATENCY_TARGETS = {"latency": {"p99": 4}, HALF_PEAK: {"p99": 3, "p999": 3}}


@dataclass
class Row:
    """`bound` is on the ratio to `other`, or on Hayase's own figure if there is no other."""

    subject: str
    measure: str
    hayase: float
    other: float | None
    bound: float
    more_is_better: bool = False
    against: str = "Kafka"
    note: str = ""

    @property
    def judged(self) -> float:
        return self.hayase if self.other is None else self.hayase / self.other

    @property
    def is_met(self) -> bool:
        return self.judged >= self.bound if self.more_is_better else self.judged <= self.bound

    def cells(self) -> list[str]:
        side = "at least" if self.more_is_better else "at most"
        if self.other is None:
            target, other, ratio = f"under {self.bound:g}", "", ""
        else:
            bound = f"1/{1 / self.bound:g} of" if self.bound < 0.5 else f"{self.bound:g}×"
            target = f"{side} {bound} {self.against}"
            other = amount(self.other)
            ratio = f"1/{amount(1 / self.judged)}" if self.judged < 0.5 else f"{self.judged:.2f}"
        verdict = "yes" if self.is_met else "**no**"
        words = [self.subject, self.measure, target, verdict, self.note]
        return [*words, amount(self.hayase), other, ratio]


def limit(reports: list[Report]) -> str:
    return str(statistics.mode(report["limit"] for report in reports))


def is_paced(report: Report) -> bool:
    return bool(report["fixed_rate"] and not report["drains_backlog"])


def latency_ms(kind: str, percentile: str) -> Figure:
    return lambda report: float(report[f"{kind}_latency_us"][percentile] / 1000)


def against_kafka(runs: Runs, workload: str, figure: Figure, bound: float) -> Row:
    ours, theirs = runs[workload, "hayase"], runs[workload, "kafka"]
    note = f"limit: {limit(ours)} (Kafka: {limit(theirs)})"
    if figure is work:
        rates = f"{amount(median(ours, rate))} against {amount(median(theirs, rate))}"
        note = f"{rates} records/s; {note}"
    measure = "work" if figure is work else "records/s"
    figures = median(ours, figure), median(theirs, figure)
    return Row(workload, measure, *figures, bound, more_is_better=True, note=note)


def throughput(runs: Runs, paired: list[str]) -> Iterator[Row]:
    for workload in paired:
        if bound := WORK_TARGETS.get(workload):
            yield against_kafka(runs, workload, work, bound)
        if bound := RATE_TARGETS.get(workload):
            yield against_kafka(runs, workload, rate, bound)
        if (bound := AGAINST_UNSYNCED.get(workload)) and (workload, UNSYNCED) in runs:
            ours, other = (median(runs[workload, it], work) for it in ("hayase", UNSYNCED))
            yield Row(workload, "work with syncs", ours, other, bound, True, "that without")
        if workload == "bulk" and ("bulk", "floor") in runs:
            ours, floor = (
                median(runs["bulk", it], cpu_us_per_record) for it in ("hayase", "floor")
            )
            yield Row("bulk", "CPU µs a record", ours, floor, FLOOR_TARGET, against="the floor")


def latency(runs: Runs, paired: list[str], sync_ms: float | None) -> Iterator[Row]:
    for workload in (it for it in paired if it in LATENCY_TARGETS):
        sides = runs[workload, "hayase"], runs[workload, "kafka"]
        note = f"at {sides[0][0]['settings']['rate']:,} records/s"
        if workload == "latency" and sync_ms:
            ours, theirs = (median(side, latency_ms("end_to_end", "p50")) for side in sides)
            against, measure = "Kafka's plus one sync", "end-to-end p50, ms"
            synced = f"{note}; a sync takes {amount(sync_ms)} ms"
            yield Row(workload, measure, ours, theirs + sync_ms, 1, against=against, note=synced)
        for percentile, factor in LATENCY_TARGETS[workload].items():
            ours, theirs = (median(side, latency_ms("end_to_end", percentile)) for side in sides)
            measure = f"end-to-end {percentile.replace('999', '99.9')}, ms"
            yield Row(workload, measure, ours, theirs, 1 / factor, note=note)


def live_traffic(runs: Runs) -> Iterator[Row]:
    # The readers of a backlog reach the live records last, so only the writes have a latency.
    for subject, loaded, kind, activity, bound in [
        ("retention", "retention-paced", "end_to_end", "deleting", 2),
        ("backlog", "backlog", "produce", "draining", 1.5),
    ]:
        busy, calm = runs.get((loaded, "hayase")), runs.get((f"{subject}-none", "hayase"))
        if busy and calm:
            p99, measure = latency_ms(kind, "p99"), f"live {kind.replace('_', '-')} p99, ms"
            against = f"that without {activity}"
            figures = median(busy, p99), median(calm, p99)
            yield Row(subject, measure, *figures, bound, against=against)


def never_behind(runs: Runs, paired: list[str]) -> Iterator[Row]:
    """The workload that is furthest behind, or least ahead. A fixed rate is no result."""
    at_peak = [it for it in paired if not is_paced(runs[it, "hayase"][0])]
    for figure, workloads in (rate, at_peak), (work, paired):
        rows = [against_kafka(runs, workload, figure, 1) for workload in workloads]
        if worst := min(rows, key=lambda row: row.judged, default=None):
            behind = [row.subject for row in rows if not row.is_met]
            worst.note = f"lowest in {worst.subject}"
            worst.note += f"; behind in {', '.join(behind)}" if behind else ""
            worst.subject = "every workload"
            yield worst


def footprint(figures: dict[str, float]) -> Iterator[Row]:
    for measure, ours, theirs, bound in [
        ("ready, s", "hayase_ready_s", "kafka_ready_s", 1 / 20),
        ("idle RSS, MiB", "hayase_idle_rss_mib", None, 32),
        ("RSS under bulk, MiB", "hayase_bulk_rss_mib", "kafka_bulk_rss_mib", 1 / 10),
        ("idle CPU, %", "idle_cpu_percent", None, 0.5),
        ("idle CPU in a cluster, %", "cluster_idle_cpu_percent", None, 2),
    ]:
        if ours in figures and (not theirs or theirs in figures):
            note = "the busiest of 3 brokers, 1,000 partitions" if "cluster" in ours else ""
            other = figures[theirs] if theirs else None
            yield Row("footprint", measure, figures[ours], other, bound, note=note)


def judge(runs: Runs, figures: dict[str, float]) -> list[Row]:
    """A row for each target that was measured."""
    paired = [it for it, label in runs if label == "hayase" and (it, "kafka") in runs]
    return [
        *throughput(runs, paired),
        *latency(runs, paired, figures.get("sync_ms")),
        *live_traffic(runs),
        *never_behind(runs, paired),
        *footprint(figures),
    ]


def render_runs(runs: Runs) -> str:
    """Every run's work, and at a fixed rate its p99 and the time that the machine's host took."""

    def listed(reports: list[Report], figure: Figure) -> str:
        return "; ".join(amount(figure(report)) for report in reports)

    def stolen_ms(report: Report) -> float:
        return 1000 * float(report.get("stolen_secs") or 0)

    rows = []
    for (workload, label), reports in runs.items():
        paced = [report for report in reports if is_paced(report)]
        tail = listed(paced, latency_ms("end_to_end", "p99")), listed(paced, stolen_ms)
        rows.append([workload, label, listed(reports, work), *tail])
    header = ["Workload", "Broker", "Work in each run", "End-to-end p99, ms", "Stolen ms"]
    return table(header, rows, 2)


def render(rows: list[Row]) -> str:
    header = ["Workload", "Measure", "Target", "Met", "Note", "Hayase", "Against", "Ratio"]
    met = f"{sum(row.is_met for row in rows)} of {len(rows)} targets are met."
    meaning = "Work is records produced and consumed per CPU-second of the broker."
    return f"{table(header, (row.cells() for row in rows), 5)}\n{met} {meaning}\n"

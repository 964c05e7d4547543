"""The verdicts and the chart, from made-up reports."""

import unittest
from xml.etree import ElementTree

from . import chart
from .session import Report
from .targets import HALF_PEAK, UNSYNCED, Runs, judge, render_runs


def report(written: float, read: float, cpu_secs: float, limit: str = "broker") -> Report:
    return {
        "records_per_sec": written,
        "consumed_records_per_sec": read,
        "measured_secs": 2,
        "fixed_rate": limit == "rate",
        "drains_backlog": False,
        "limit": limit,
        "broker": {"cpu_secs": cpu_secs, "cpu_secs_per_million_records": cpu_secs / written},
    }


def paced(p50: int, p99: int, p999: int) -> Report:
    times = {"end_to_end_latency_us": {"p50": p50, "p99": p99, "p999": p999}}
    return report(10, 10, 1, "rate") | times | {"settings": {"rate": 10}}


def verdicts(runs: Runs, **figures: float) -> dict[str, tuple[float, bool]]:
    rows = judge(runs, figures)
    return {f"{row.subject}: {row.measure}": (round(row.judged, 3), row.is_met) for row in rows}


class Targets(unittest.TestCase):
    def test_work_is_a_median_and_counts_every_reader(self) -> None:
        ours = [report(90, 360, cpu_secs) for cpu_secs in (0.1, 1, 7)]
        found = verdicts({("fan-out", "kafka"): [report(100, 400, 2)], ("fan-out", "hayase"): ours})
        expected = {
            "fan-out: work": (1.8, False),
            "every workload: records/s": (0.9, False),
            "every workload: work": (1.8, True),
        }
        self.assertEqual(found, expected)

    def test_syncing_is_judged_against_the_same_broker_without_it(self) -> None:
        sides = {"kafka": 24, "hayase": 2, UNSYNCED: 1.5}
        found = verdicts({("keyed", it): [report(100, 100, cpu)] for it, cpu in sides.items()})
        self.assertEqual(found["keyed: work"], (12, True))
        self.assertEqual(found["keyed: work with syncs"], (0.75, False))

    def test_less_is_better_for_costs_and_times(self) -> None:
        runs = {
            ("bulk", "kafka"): [report(100, 100, 2)],
            ("bulk", "hayase"): [report(100, 100, 1.3)],
            ("bulk", "floor"): [report(100, 100, 1)],
            ("latency", "kafka"): [paced(100, 1000, 2000)],
            ("latency", "hayase"): [paced(180, 300, 500)],
            (HALF_PEAK, "kafka"): [paced(100, 1000, 2000)],
            (HALF_PEAK, "hayase"): [paced(100, 300, 500)],
            ("retention-paced", "hayase"): [paced(1, 300, 900)],
            ("retention-none", "hayase"): [paced(1, 100, 900)],
        }
        found = verdicts(
            runs, sync_ms=0.1, hayase_ready_s=0.1, kafka_ready_s=5, hayase_idle_rss_mib=40
        )
        self.assertLessEqual(
            {
                "bulk: CPU µs a record": (1.3, False),
                "latency: end-to-end p50, ms": (0.9, True),
                "latency: end-to-end p99, ms": (0.3, False),
                f"{HALF_PEAK}: end-to-end p99.9, ms": (0.25, True),
                "retention: live end-to-end p99, ms": (3, False),
                "footprint: ready, s": (0.02, True),
                "footprint: idle RSS, MiB": (40, False),
            }.items(),
            found.items(),
        )
        labels = list(ElementTree.fromstring(chart.draw(judge(runs, {}))).itertext())
        self.assertLessEqual({"bulk: work", "1.54×", "3.33×", "4.00×"}, set(labels))

    def test_a_run_that_the_host_stalled_counts_like_any_other(self) -> None:
        stalled = {**paced(100, 100_000, 100_000), "stolen_secs": 0.1}
        runs = {
            (HALF_PEAK, "kafka"): [paced(100, 1000, 2000)],
            (HALF_PEAK, "hayase"): [stalled, stalled, paced(100, 200, 200)],
        }
        self.assertEqual(verdicts(runs)[f"{HALF_PEAK}: end-to-end p99, ms"], (100, False))
        self.assertIn("| 100; 100; 0.200 | 100; 100; 0 |", render_runs(runs))

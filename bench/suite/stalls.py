"""Keeps a virtual machine's host from deciding a tail latency.

A host that stops a core for 100 ms sets the p99 of a short run, whatever the broker. The kernel
counts that time as stolen, so such a run is repeated. The choice never looks at the latencies.
"""

from collections.abc import Callable

from .session import Report, amount, median, table
from .targets import Runs, latency_ms

TOLERATED_S = 0.02


def stolen_s(report: Report) -> float:
    return float(report.get("stolen_secs") or 0)


def attempt(run: Callable[[int], Report], most: int) -> list[Report]:
    """Calls `run` with 0, 1... until the host leaves a run alone."""
    reports = [run(0)]
    while len(reports) < most and stolen_s(reports[-1]) > TOLERATED_S:
        reports.append(run(len(reports)))
    return reports


def calmest(reports: list[Report]) -> int:
    return min(range(len(reports)), key=lambda index: stolen_s(reports[index]))


def render(kept: Runs, tried: Runs) -> str:
    header = ["Workload", "Broker", "Runs kept", "Stolen ms", "p99 ms"]
    header += ["Runs made", "Stolen ms", "p99 ms"]
    rows = []
    for (workload, label), every in tried.items():
        p99 = latency_ms("produce" if "backlog" in workload else "end_to_end", "p99")
        row = [workload, label]
        for runs in kept[workload, label], every:
            row += map(amount, [len(runs), 1000 * median(runs, stolen_s), median(runs, p99)])
        rows.append(row)
    return table(header, rows, 2)

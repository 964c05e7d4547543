"""Keeps a virtual machine's host from deciding a tail latency.

A host that stops a core for 100 ms sets the p99 of a short run, whatever the broker. The kernel
counts that time as stolen, so such a run is repeated. The choice never looks at the latencies.
"""

from collections.abc import Callable

from .session import Report, amount, median, table
from .targets import Runs, latency_ms, stolen_s, undisturbed


def attempt(run: Callable[[int], Report], most: int) -> list[Report]:
    """Calls `run` with 0, 1... until the host leaves a run alone."""
    reports = [run(0)]
    while len(reports) < most and not undisturbed(reports):
        reports.append(run(len(reports)))
    return reports


def calmest(reports: list[Report]) -> int:
    return min(range(len(reports)), key=lambda index: stolen_s(reports[index]))


def render(tried: Runs) -> str:
    header = ["Workload", "Broker", "Runs", "Count", "Stolen ms", "p50 ms", "p99 ms", "p99.9 ms"]
    figures = [latency_ms("end_to_end", it) for it in ("p50", "p99", "p999")]
    rows = []
    for (workload, label), every in tried.items():
        for which, runs in ("left alone", undisturbed(every)), ("all", every):
            if runs:
                values = [1000 * median(runs, stolen_s), *(median(runs, it) for it in figures)]
                rows.append([workload, label, which, str(len(runs)), *map(amount, values)])
    return table(header, rows, 3)

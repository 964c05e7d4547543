"""The tables: the brokers side by side, and the clients side by side."""

import statistics
from collections.abc import Callable, Iterable

from ..session import amount, table
from .meter import Sample
from .rows import CLIENTS, ROWS

FACTORS = (1, 10)
TARGET = 2
OURS = "hayase"
# By row, factor and round, the sample of each side.
Samples = dict[tuple[str, int], list[dict[str, Sample]]]
Figure = Callable[[Sample], float]


def cpu_us(sample: Sample) -> float:
    return 1e6 * sample.broker_cpu_s / sample.units


def client_cpu_us(sample: Sample) -> float:
    return 1e6 * sample.client_cpu_s / sample.units


def time_us(sample: Sample) -> float:
    return 1e6 * sample.seconds / sample.units


def ours(rounds: Iterable[dict[str, Sample]], figure: Figure) -> str:
    return amount(statistics.median(figure(sides[OURS]) for sides in rounds))


def gains(rounds: Iterable[dict[str, Sample]], other: str, cost: Figure) -> list[float]:
    return [cost(sides[other]) / cost(sides[OURS]) for sides in rounds]


def with_range(ratios: list[float]) -> str:
    spread = f" ({min(ratios):.1f} to {max(ratios):.1f})" * (len(ratios) > 1)
    return f"{statistics.median(ratios):.2f}{spread}"


def brokers_table(samples: Samples, other: str) -> str:
    header = ["Operation", "Unit, at the usual size or ten times that", "CPU µs", "at 10×"]
    header += ["Work ratio", "at 10×", "Rate ratio", "at 10×", f"{TARGET}× work"]
    lines = []
    for row in ROWS:
        sizes = [samples.get((row.name, factor), []) for factor in FACTORS]
        if not all(sizes):
            continue
        work = [gains(rounds, other, cpu_us) for rounds in sizes]
        rates = (statistics.median(gains(rounds, other, time_us)) for rounds in sizes)
        is_met = min(map(statistics.median, work)) >= TARGET
        lines.append(
            [
                *[row.name, row.unit, *(ours(rounds, cpu_us) for rounds in sizes)],
                *[*map(with_range, work), *(f"{rate:.2f}" for rate in rates)],
                "yes" if is_met else "**no**",
            ]
        )
    return table(header, lines, word_columns=2)


def clients_table(samples: Samples) -> str:
    header = ["Client, on Hayase", "µs a line", "at 10×", "Its CPU µs", "at 10×"]
    lines = []
    for name in (f"{action}-{client}" for action in ("produce", "consume") for client in CLIENTS):
        sizes = [samples.get((name, factor), []) for factor in FACTORS]
        if all(sizes):
            figures = (time_us, client_cpu_us)
            lines.append([name, *(ours(rounds, one) for one in figures for rounds in sizes)])
    return "\n" + table(header, lines) if lines else ""

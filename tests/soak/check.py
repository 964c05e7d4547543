"""Judges the samples of a soak."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

MIB = 1 << 20
# The share of the run in which pools, caches and the set of unexpired groups fill.
WARM_UP = 1 / 3
MEMORY_SLACK = 0.05
MEMORY_SLACK_BYTES = 2 * MIB
DESCRIPTOR_SLACK = 8
DISK_LIMIT_BYTES = 512 * MIB
MIN_SAMPLES = 18


@dataclass(frozen=True)
class Sample:
    resident_bytes: int
    descriptors: int
    disk_bytes: int
    written_bytes: int


def trend(samples: Sequence[Sample], value: Callable[[Sample], int]) -> tuple[float, float]:
    """The medians of the first and the last third of what follows the warm-up."""
    settled = [value(sample) for sample in samples[int(len(samples) * WARM_UP) :]]
    third = len(settled) // 3
    return median(settled[:third]), median(settled[-third:])


def faults(samples: Sequence[Sample]) -> list[str]:
    if len(samples) < MIN_SAMPLES:
        return [f"{len(samples)} samples are too few to judge"]
    found = []
    early, late = trend(samples, lambda sample: sample.resident_bytes)
    if late - early > max(MEMORY_SLACK_BYTES, early * MEMORY_SLACK):
        found.append(f"memory grew from {early / MIB:.1f} to {late / MIB:.1f} MiB")
    early, late = trend(samples, lambda sample: sample.descriptors)
    if late - early > DESCRIPTOR_SLACK:
        found.append(f"descriptors grew from {early:.0f} to {late:.0f}")
    early, late = trend(samples, lambda sample: sample.written_bytes)
    if late <= early:
        found.append("the load stopped")
    elif samples[-1].disk_bytes > samples[-1].written_bytes / 2:
        found.append("retention deleted less than half of what was written")
    return found

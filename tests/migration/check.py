"""The verdicts that ../chaos/check.py lacks. Each yields broken promises, as "KIND: details"."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, zip_longest
from typing import NamedTuple

from chaos.check import check_copies, check_replicas, records, settle_transactions
from launcher.system import Failure

SHOWN_FAULTS = 20
RECORDS_PER_TRANSACTION = 2


class Fetched(NamedTuple):
    """A record as a consumer gets it."""

    offset: int
    leader_epoch: int
    timestamp_ms: int
    key: bytes | None
    value: bytes | None


@dataclass
class Description:
    """What a cluster says of itself, by the way in which a migration may change each part."""

    # Must stay as they are.
    facts: dict[str, object] = field(default_factory=dict)
    # May rise: leader epochs, and the offsets of groups at work.
    counters: dict[str, int] = field(default_factory=dict)
    # May gain records at their ends.
    logs: dict[str, list[Fetched]] = field(default_factory=dict)


def require_none(what: str, faults: Iterable[str]) -> None:
    if found := list(faults):
        rest = [f"and {len(found) - SHOWN_FAULTS} more"] * (len(found) > SHOWN_FAULTS)
        raise Failure("\n  ".join([f"{what}:", *found[:SHOWN_FAULTS], *rest]))


def differences(before: Mapping[str, object], after: Mapping[str, object]) -> Iterator[str]:
    for name in sorted(before.keys() | after.keys()):
        if name not in after:
            yield f"missing: {name}"
        elif name not in before:
            yield f"new: {name}"
        elif (old := before[name]) != (new := after[name]):
            if isinstance(old, list) and isinstance(new, list):
                sizes = f"{len(old)} items and now {len(new)}"
                old, new = next(pair for pair in zip_longest(old, new) if pair[0] != pair[1])
                name = f"{name}, which had {sizes}: the first that differs"
            yield f"changed: {name} was {old!r}, and is {new!r}"


def compare_descriptions(before: Description, after: Description) -> Iterator[str]:
    yield from differences(before.facts, after.facts)
    for name, old in before.counters.items():
        if (new := after.counters.get(name)) is None or new < old:
            yield f"fallen: {name} was {old}, and is {new}"
    starts = {name: log[: len(before.logs.get(name, []))] for name, log in after.logs.items()}
    yield from differences(before.logs, starts)
    for name, log in after.logs.items():
        for first, second in pairwise(log):
            if second.leader_epoch < first.leader_epoch:
                yield f"fallen: the leader epoch in {name}, from {first} to {second}"


def check_producer_ids(old: Iterable[int], new: Iterable[int]) -> Iterator[str]:
    """Ids are counted up, so one below an old id collides now or leads to a collision later."""
    highest = max(old)
    yield from (f"reused: producer id {id} came after {highest}" for id in new if id <= highest)


def interruption_faults(
    first: Mapping[str, str], last: Mapping[str, str], resumed: Sequence[Mapping[str, str]]
) -> Iterator[str]:
    """Compares the files after each resumed run with those after two undisturbed runs.

    A file that differs between those two holds a time or a random id, and need only exist.
    """

    def comparable(files: Mapping[str, str]) -> dict[str, str]:
        return {n: digest if first.get(n) == last.get(n) else "" for n, digest in files.items()}

    for step, files in enumerate(resumed, 1):
        for fault in differences(comparable(first), comparable(files)):
            yield f"{fault} (killed at step {step})"


def check_read_once(reads: Sequence[tuple[int, str]]) -> Iterator[str]:
    """A group's only member keeps its partitions, so it has no reason to read a record again."""
    for (previous, _), (offset, value) in pairwise(reads):
        if offset <= previous:
            yield f"repeated: a consumer got {value!r} at offset {offset}, after offset {previous}"


def committed_values(transactional_id: str, numbers: Iterable[int]) -> list[str]:
    """What those transactions have written to each partition."""
    parts = range(RECORDS_PER_TRANSACTION)
    return [f"{transactional_id} {number} {part}" for number in numbers for part in parts]


def check_transactions(
    commits: Mapping[str, Sequence[int]],
    logs: Sequence[bytes],
    readers: Iterable[Sequence[tuple[int, str]]],
) -> Iterator[str]:
    """Each replica of a partition, and each of its readers, has just what was committed."""
    expected = [committed_values(id, numbers) for id, numbers in commits.items()]
    faults, readable = check_replicas(logs)
    yield from faults
    for log in readable:
        committed, hanging = settle_transactions(records(log))
        yield from hanging
        yield from (f"{fault}, in the log" for fault in check_copies(committed, expected))
    for reads in readers:
        values = [value for _, value in reads]
        yield from (f"{fault}, as read" for fault in check_copies(values, expected))

"""A compacted topic whose keys are overwritten and deleted, and the check of what is left of it."""

import contextlib
import itertools
import struct
import threading
from collections.abc import Iterator, Mapping, Sequence

from launcher.system import now_ms

from . import wire
from .check import crc32c, intact_bytes, records
from .cluster import Cluster
from .stage import Machine, Stage

KEYED, PARTITIONS = "keyed", 9
PAUSE_S = 0.04
TOPIC_SETTINGS = [
    "cleanup.policy=compact",
    "segment.ms=4000",
    "min.compaction.lag.ms=0",
    "min.cleanable.dirty.ratio=0.01",
    # Shorter than some faults, so that a follower can miss a tombstone.
    "delete.retention.ms=4000",
]
TOMBSTONE = ""
Entry = tuple[str, str]
"""A key and a value."""


def entries_of(step: int) -> list[Entry]:
    """A key is written twice, and every other one then deleted. No later write hides a loss."""
    entries = [(str(step), f"first {step}"), (str(step - 5), f"second {step}")]
    return entries + [(str(step - 20), TOMBSTONE)] * (step % 2)


def varint(number: int) -> bytes:
    """Of a number from -64 to 63."""
    return bytes([number << 1 ^ number >> 7])


def batch(entries: Sequence[Entry]) -> bytes:
    now = now_ms()
    body = struct.pack(">hiqqqhii", 0, len(entries) - 1, now, now, -1, -1, -1, len(entries))
    for delta, (key, value) in enumerate(entries):
        record = bytes(2) + varint(delta) + varint(len(key)) + key.encode()
        record += varint(len(value) or -1) + value.encode() + varint(0)
        body += varint(len(record)) + record
    return struct.pack(">qiibI", 0, 9 + len(body), -1, 2, crc32c(body)) + body


def table_of(log: Mapping[int, Entry]) -> dict[str, str]:
    latest = dict(entry for _, entry in sorted(log.items()))
    return {key: value for key, value in latest.items() if value != TOMBSTONE}


def check_compacted(
    logs: Sequence[Sequence[tuple[int, Entry]]], acked: Mapping[int, Entry], in_doubt: set[Entry]
) -> Iterator[str]:
    """`acked` goes by offset. The entries `in_doubt` were sent, and may have been stored."""
    last_acked = {key: (offset, value) for offset, (key, value) in sorted(acked.items())}
    for node, log in enumerate(logs, 1):
        for (before, _), (offset, _) in itertools.pairwise(log):
            if offset <= before:
                yield f"reordered: replica {node} has offset {offset} after {before}"
        for offset, entry in log:
            if entry != acked[offset] if offset in acked else entry not in in_doubt:
                yield f"invented: replica {node} has {entry} at offset {offset}"
        last_stored = {key: offset for offset, (key, _) in log}
        for key, (offset, value) in last_acked.items():
            may_be_gone = value == TOMBSTONE or (key, TOMBSTONE) in in_doubt
            if last_stored.get(key, offset if may_be_gone else -1) < offset:
                kind = "resurrected" if value == TOMBSTONE else "lost"
                yield f"{kind}: replica {node} lacks {(key, value)}, acknowledged at {offset}"
        if differing := table_of(dict(log)).items() ^ table_of(dict(logs[0])).items():
            yield f"diverged: replicas 1 and {node} differ in {sorted(differing)[:5]}"


class KeyWriter:
    """Writes to each partition in turn, and never retries."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.acked: list[dict[int, Entry]] = [{} for _ in range(PARTITIONS)]
        self.in_doubt: list[set[Entry]] = [set() for _ in range(PARTITIONS)]
        self.steps = [itertools.count() for _ in range(PARTITIONS)]
        self.reused: list[str] = []
        self.stopping = threading.Event()
        self.thread = threading.Thread(target=self.run)
        self.thread.start()

    def run(self) -> None:
        for node in itertools.cycle(self.cluster.nodes):
            if self.stopping.wait(PAUSE_S):
                return
            with contextlib.suppress(OSError, KeyError):
                view = wire.metadata(node.address)
                for partition in range(PARTITIONS):
                    if not self.stopping.wait(PAUSE_S):
                        self.write(partition, view[KEYED, partition].leader)

    def write(self, partition: int, leader: int) -> bool:
        """Returns whether it was acknowledged."""
        if leader < 0:
            return False
        entries, acked = entries_of(next(self.steps[partition])), self.acked[partition]
        address = self.cluster.nodes[leader - 1].address
        try:
            first = wire.produce(address, KEYED, partition, batch(entries))
        except OSError:
            self.in_doubt[partition].update(entries)
            return False
        if first <= next(reversed(acked), -1):
            self.reused.append(f"reused: offset {first} of {KEYED}-{partition}, by node {leader}")
        acked.update(enumerate(entries, first))
        return True

    def stop(self) -> None:
        self.stopping.set()
        self.thread.join()


class CompactedStage(Stage):
    compacted_topics = (KEYED,)

    def settings(self, node: Machine) -> dict[str, str]:
        return super().settings(node) | {
            "log.cleaner.enable": "true",
            "log.cleaner.backoff.ms": "4000",
            # The internal topics stay as they were written, so that their replicas can be compared.
            "log.cleaner.min.compaction.lag.ms": str(2**62),
        }

    def topic_settings(self, topic: str) -> list[str]:
        return TOPIC_SETTINGS if topic == KEYED else super().topic_settings(topic)

    def start_load(self) -> None:
        super().start_load()
        self.create_topic(KEYED, PARTITIONS)
        self.key_writer = KeyWriter(self.cluster)
        self.stack.callback(self.key_writer.stop)

    def settle(self) -> None:
        """Not in `wait_for_writes`, since a node that is down holds the one writer up."""
        super().settle()
        before = [len(acked) for acked in self.key_writer.acked]
        self.wait_for(
            f"every partition of {KEYED} to acknowledge a write",
            lambda: all(len(it) > n for it, n in zip(self.key_writer.acked, before, strict=True)),
        )

    def acknowledged(self) -> int:
        return super().acknowledged() + sum(map(len, self.key_writer.acked))

    def finish(self) -> None:
        """After one more acknowledged write, all replicas have the same of those in doubt."""
        super().finish()
        self.key_writer.stop()
        for partition in range(PARTITIONS):

            def is_written(partition: int = partition) -> bool:
                leader = self.cluster.wait_until_whole()[KEYED, partition].leader
                return self.key_writer.write(partition, leader)

            self.cluster.wait_for(f"the last write to {KEYED}-{partition}", is_written)

    def broken_promises(self) -> Iterator[str]:
        yield from super().broken_promises()
        writer = self.key_writer
        yield from writer.reused
        for partition in range(PARTITIONS):
            faults, logs = [], []
            for node, log in enumerate(self.stored(KEYED, partition), 1):
                if (size := intact_bytes(log)) < len(log):
                    faults.append(f"damaged: replica {node} has a bad batch at byte {size}")
                logs.append(
                    [(it.offset, (it.key.decode(), it.value)) for it in records(log[:size])]
                )
            faults += check_compacted(logs, writer.acked[partition], writer.in_doubt[partition])
            yield from (f"{fault} ({KEYED}-{partition})" for fault in faults)

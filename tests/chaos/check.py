"""The verdict: the clients' histories against the replicas' files, which it reads by itself."""

import os
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

from .load import History
from .wire import Reader

BATCH_HEADER_BYTES = 61


def stored_bytes(folder: Path) -> bytes:
    """Replicas may roll their segments at different offsets, so these are joined."""
    return b"".join(file.read_bytes() for file in sorted(folder.glob("*.log")))


def records(log: bytes) -> Iterator[tuple[int, str]]:
    """The offset and the value of each record, in batches that are not compressed."""
    position = 0
    while position < len(log):
        base_offset, length = struct.unpack_from(">qi", log, position)
        batch = Reader(log[position + BATCH_HEADER_BYTES : position + 12 + length])
        position += 12 + length
        while batch.position < len(batch.data):
            record = Reader(batch.take(batch.varint()))
            _attributes_and_time = record.take(1), record.varint()
            offset = base_offset + record.varint()
            _key = record.take(max(0, record.varint()))
            yield offset, record.take(record.varint()).decode(errors="replace").strip()


def compare_replicas(logs: Sequence[bytes]) -> Iterator[str]:
    for node, log in enumerate(logs[1:], 2):
        if log != logs[0]:
            same = len(os.path.commonprefix([logs[0], log]))
            sizes = f"{len(logs[0])} and {len(log)} bytes"
            yield f"diverged: nodes 1 and {node} have {sizes}, which differ from byte {same}"


def check_log(
    partition: int, log: Sequence[tuple[int, str]], histories: Sequence[History]
) -> Iterator[str]:
    """Yields each broken promise, as "KIND: details"."""
    sent = {history.name: history.sent or 0 for history in histories}
    offsets: dict[str, int] = {}
    latest: dict[str, int] = {}
    for expected, (offset, value) in enumerate(log):
        if offset != expected:
            yield f"gap: offset {offset} is where {expected} belongs"
            return
        name, _, digits = value.partition(f" {partition} ")
        number = int(digits) if digits.isdecimal() else -1
        if not 0 <= number < sent.get(name, 0):
            yield f"invented: nobody sent {value!r}, at offset {offset}"
        elif value in offsets:
            yield f"duplicated: {value!r} is at offsets {offsets[value]} and {offset}"
        elif number < latest.get(name, -1):
            yield f"reordered: {value!r}, at offset {offset}, follows number {latest[name]}"
        offsets.setdefault(value, offset)
        latest[name] = number

    for history in histories:
        for ack in history.acks[partition]:
            value = f"{history.name} {partition} {ack.number}"
            if (found := offsets.get(value)) != ack.offset:
                told = f"{value!r} was acknowledged at offset {ack.offset}, at {ack.acked_ms} ms"
                yield f"lost: {told}" if found is None else f"moved: {told}, and is at {found}"
        # After a rebalance a group reads again what it had not committed.
        unread = 0
        for offset, value in history.reads[partition]:
            if offset >= len(log) or log[offset][1] != value:
                yield f"misread: a consumer got {value!r} at offset {offset}, which is not there"
            if offset > unread:
                yield f"skipped: a consumer never got offsets {unread} to {offset - 1}"
            unread = max(unread, offset + 1)


def check_partition(
    partition: int, logs: Sequence[bytes], histories: Sequence[History]
) -> list[str]:
    faults = list(compare_replicas(logs))
    for log in dict.fromkeys(logs):
        faults += check_log(partition, list(records(log)), histories)
    return faults

"""The verdict: the clients' histories against the replicas' files, which it reads by itself."""

import os
import struct
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .load import History
from .wire import Reader

BATCH_HEADER_BYTES = 61
CHECKSUMMED_FROM = 21
CRC32C_POLYNOMIAL = 0x82F63B78
TRANSACTIONAL, CONTROL = 1 << 4, 1 << 5
COMMIT_KEY = struct.pack(">hh", 0, 1)


def segments(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.log"))


def stored_bytes(folder: Path) -> bytes:
    """Replicas may roll their segments at different offsets, so these are joined."""
    return b"".join(file.read_bytes() for file in segments(folder))


def crc_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ CRC32C_POLYNOMIAL * (crc & 1)
    return crc


CRC_TABLE = [crc_of_byte(byte) for byte in range(256)]


def crc32c(data: bytes) -> int:
    crc = 0xFFFFFFFF
    for byte in data:
        crc = CRC_TABLE[crc & 255 ^ byte] ^ crc >> 8
    return crc ^ 0xFFFFFFFF


def intact_bytes(log: bytes) -> int:
    """How many bytes come before the first batch that is cut short or fails its checksum."""
    position = 0
    while position + BATCH_HEADER_BYTES <= len(log):
        length, crc = struct.unpack_from(">8xI5xI", log, position)
        end = position + 12 + length
        is_whole = position + BATCH_HEADER_BYTES <= end <= len(log)
        if not is_whole or crc != crc32c(log[position + CHECKSUMMED_FROM : end]):
            break
        position = end
    return position


def whole_batches(data: bytes, below: int = 2**63) -> bytes:
    """Those at the start that are not cut short, and begin below that offset."""
    position = 0
    while position + 12 <= len(data):
        base_offset, length = struct.unpack_from(">qI", data, position)
        if base_offset >= below or position + 12 + length > len(data):
            break
        position += 12 + length
    return data[:position]


def from_common_start(logs: Sequence[bytes]) -> list[bytes]:
    """Each without the batches that another has deleted."""
    start = max(int.from_bytes(log[:8]) for log in logs)
    return [log[len(whole_batches(log, start)) :] for log in logs]


def check_replicas(logs: Sequence[bytes]) -> tuple[list[str], list[bytes]]:
    """The faults in one partition's files, and the readable part of each distinct log."""
    intact = {log: intact_bytes(log) for log in dict.fromkeys(logs)}
    faults = list(compare_replicas(logs))
    for node, log in enumerate(logs, 1):
        if intact[log] < len(log):
            faults.append(f"damaged: node {node} has a bad batch at byte {intact[log]}")
    return faults, [log[:size] for log, size in intact.items()]


class Record(NamedTuple):
    offset: int
    key: bytes
    value: str
    attributes: int
    producer_id: int


def records(log: bytes) -> Iterator[Record]:
    """Of batches that are not compressed."""
    position = 0
    while position < len(log):
        base_offset, length, attributes, producer_id = struct.unpack_from(
            ">qi9xh20xq", log, position
        )
        batch = Reader(log[position + BATCH_HEADER_BYTES : position + 12 + length])
        position += 12 + length
        while batch.position < len(batch.data):
            record = Reader(batch.take(batch.varint()))
            _attributes_and_time = record.take(1), record.varint()
            offset = base_offset + record.varint()
            key = record.take(max(0, record.varint()))
            value = record.take(max(0, record.varint())).decode(errors="replace").strip()
            yield Record(offset, key, value, attributes, producer_id)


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
            if (found := offsets.get(value)) is None or ack.offset not in (found, -1):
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
    faults, readable = check_replicas(logs)
    for log in readable:
        faults += check_log(partition, [(r.offset, r.value) for r in records(log)], histories)
    return faults


def settle_transactions(log: Iterable[Record]) -> tuple[list[str], list[str]]:
    """The committed values, in the log's order, and a fault for each missing marker."""
    committed: list[Record] = []
    pending: dict[int, list[Record]] = {}
    for record in log:
        if record.attributes & CONTROL:
            ended = pending.pop(record.producer_id, [])
            committed += ended if record.key == COMMIT_KEY else []
        elif record.attributes & TRANSACTIONAL:
            pending.setdefault(record.producer_id, []).append(record)
        else:
            committed.append(record)
    hanging = [
        f"hanging: producer {id} has no marker for offset {unmarked[0].offset}"
        for id, unmarked in pending.items()
    ]
    return [record.value for record in sorted(committed)], hanging


def check_copies(found: Sequence[str], inputs: Sequence[Sequence[str]]) -> Iterator[str]:
    """`found` must be a merger of the inputs, each whole and in its order."""
    counts = Counter(found)
    yield from (f"duplicated: {value!r} comes {n} times" for value, n in counts.items() if n > 1)
    for values in inputs:
        yield from (f"lost: {value!r} is missing" for value in values if value not in counts)
        own = set(values)
        if [v for v in counts if v in own] != [v for v in values if v in counts]:
            yield f"reordered: the input that begins with {values[0]!r}"
    strays = counts.keys() - {value for values in inputs for value in values}
    yield from (f"invented: {value!r} is no input" for value in sorted(strays))

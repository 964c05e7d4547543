"""The few requests that a run needs, written without any of the broker's code."""

import socket
import struct
from collections.abc import Callable
from typing import NamedTuple

Address = tuple[str, int]
TIMEOUT_MS = 2000
NO_TAGS = b"\0"


class Partition(NamedTuple):
    leader: int
    leader_epoch: int
    replicas: tuple[int, ...]
    isr: frozenset[int]


class Quorum(NamedTuple):
    controller: int
    term: int
    high_watermark: int


class Reader:
    def __init__(self, data: bytes) -> None:
        self.data, self.position = data, 0

    def take(self, size: int) -> bytes:
        self.position += size
        return self.data[self.position - size : self.position]

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size), signed=True)

    def unsigned_varint(self) -> int:
        value = shift = 0
        while True:
            byte = self.data[self.position]
            self.position += 1
            value |= (byte & 127) << shift
            if byte < 128:
                return value
            shift += 7

    def varint(self) -> int:
        value = self.unsigned_varint()
        return (value >> 1) ^ -(value & 1)

    def string(self) -> str:
        return self.take(max(0, self.number(2))).decode()

    def compact_string(self) -> str:
        return self.take(max(0, self.unsigned_varint() - 1)).decode()

    def ids(self) -> tuple[int, ...]:
        return tuple(self.number(4) for _ in range(self.number(4)))


def string(text: str) -> bytes:
    return len(text).to_bytes(2) + text.encode()


def compact(items: list[bytes]) -> bytes:
    """An array of fewer than 127 items."""
    return bytes([len(items) + 1]) + b"".join(items)


def compact_string(text: str) -> bytes:
    return compact([bytes([byte]) for byte in text.encode()])


def read_frame(read: Callable[[int], bytes]) -> bytes:
    """With its length. Raises OSError if no whole frame comes."""
    length = read(4)
    frame = length + read(int.from_bytes(length))
    if len(frame) < 4 + int.from_bytes(length):
        raise ConnectionResetError
    return frame


def exchange(address: Address, frame: bytes) -> bytes:
    with socket.create_connection(address, TIMEOUT_MS / 1000) as connection:
        connection.sendall(frame)
        with connection.makefile("rb") as stream:
            return read_frame(stream.read)


def request(api: int, version: int, body: bytes, flexible: bool = False) -> bytes:
    frame = struct.pack(">hhih5s", api, version, 1, 5, b"chaos") + NO_TAGS * flexible + body
    return len(frame).to_bytes(4) + frame


def send(address: Address, frame: bytes, flexible: bool = False) -> Reader:
    return Reader(exchange(address, frame)[8 + flexible :])


def call(address: Address, api: int, version: int, body: bytes, flexible: bool = False) -> Reader:
    return send(address, request(api, version, body, flexible), flexible)


def fetch_request(topic: str, partition: int, offset: int, max_bytes: int) -> bytes:
    """Of version 4. It does not wait for records."""
    body = struct.pack(">iiiibi", -1, 0, 0, max_bytes, 0, 1) + string(topic)
    return request(1, 4, body + struct.pack(">iiqi", 1, partition, offset, max_bytes))


def produce(address: Address, topic: str, partition: int, batch: bytes) -> int:
    """With acks=all. Returns the first offset, and raises OSError if the broker refuses."""
    body = struct.pack(">hhii", -1, -1, TIMEOUT_MS, 1) + string(topic)
    body += struct.pack(">iii", 1, partition, len(batch)) + batch
    error, offset = struct.unpack(">hq12x", call(address, 0, 3, body).data[-22:])
    check(error, "Produce")
    return int(offset)


def metadata(address: Address) -> dict[tuple[str, int], Partition]:
    answer = call(address, 3, 7, struct.pack(">i?", -1, False))
    answer.take(4)
    for _ in range(answer.number(4)):
        _broker = answer.number(4), answer.string(), answer.number(4), answer.string()
    _cluster_and_controller = answer.string(), answer.number(4)
    partitions = {}
    for _ in range(answer.number(4)):
        _error, topic, _internal = answer.number(2), answer.string(), answer.number(1)
        for _ in range(answer.number(4)):
            _error, index, leader, epoch = struct.unpack(">hiii", answer.take(14))
            replicas, isr, _offline = answer.ids(), answer.ids(), answer.ids()
            partitions[topic, index] = Partition(leader, epoch, replicas, frozenset(isr))
    return partitions


def quorum(address: Address) -> Quorum | None:
    topic = compact_string("__cluster_metadata") + compact([bytes(4) + NO_TAGS]) + NO_TAGS
    answer = call(address, 55, 0, compact([topic]) + NO_TAGS, flexible=True)
    if answer.number(2):
        return None
    _topic = answer.unsigned_varint(), answer.compact_string(), answer.unsigned_varint()
    _index, error, *state = struct.unpack(">ihiiq", answer.take(22))
    return None if error or state[0] < 0 else Quorum(*state)


def elect_preferred_leaders(address: Address) -> None:
    call(address, 43, 1, struct.pack(">bii", 0, -1, TIMEOUT_MS))


def reassign(address: Address, topic: str, replicas: list[list[int]]) -> None:
    """The outcome shows in the metadata."""
    partitions = [
        index.to_bytes(4) + compact([node.to_bytes(4) for node in nodes]) + NO_TAGS
        for index, nodes in enumerate(replicas)
    ]
    topics = compact([compact_string(topic) + compact(partitions) + NO_TAGS])
    call(address, 45, 0, TIMEOUT_MS.to_bytes(4) + topics + NO_TAGS, flexible=True)


def check(error: int, request: str) -> None:
    if error:
        raise OSError(f"{request} got error {error}")


def log_dirs(address: Address) -> dict[str, set[tuple[str, int]]]:
    """The replicas in each online directory, without the copies that moves are making."""
    answer = call(address, 35, 1, struct.pack(">i", -1))
    answer.take(4)
    directories = {}
    for _ in range(answer.number(4)):
        error, path, replicas = answer.number(2), answer.string(), set()
        for _ in range(answer.number(4)):
            topic = answer.string()
            for _ in range(answer.number(4)):
                index, _size, _lag, is_future = struct.unpack(">iqq?", answer.take(21))
                if not is_future:
                    replicas.add((topic, index))
        if not error:
            directories[path] = replicas
    return directories


def move_replicas(address: Address, replicas: list[tuple[str, int]], directory: str) -> None:
    """The outcome shows in `log_dirs`."""
    topics = [string(topic) + struct.pack(">ii", 1, index) for topic, index in replicas]
    body = struct.pack(">i", 1) + string(directory) + len(topics).to_bytes(4) + b"".join(topics)
    call(address, 34, 1, body)


def latest_offset(address: Address, topic: str, partition: int, is_stable: bool) -> tuple[int, int]:
    """The error code, and the last stable offset or the high watermark."""
    body = struct.pack(">i?i", -1, is_stable, 1) + string(topic)
    body += struct.pack(">iiq", 1, partition, -1)
    error, _time, offset = struct.unpack(">hqq", call(address, 2, 2, body).data[-18:])
    return error, offset


def end_offset(address: Address, topic: str, partition: int, is_stable: bool) -> int:
    """Raises OSError if the broker refuses."""
    error, offset = latest_offset(address, topic, partition, is_stable)
    check(error, "ListOffsets")
    return offset


def coordinator(address: Address, group: str) -> int:
    answer = call(address, 10, 0, string(group))
    check(answer.number(2), "FindCoordinator")
    return answer.number(4)


def first_partition(topic: str) -> bytes:
    """A list of one topic, up to the index of its one partition."""
    return struct.pack(">i", 1) + string(topic) + struct.pack(">ii", 1, 0)


def commit(address: Address, group: str, topic: str, offset: int) -> None:
    """For partition 0, from outside the group."""
    no_member = struct.pack(">i", -1) + string("")
    body = string(group) + no_member + first_partition(topic) + offset.to_bytes(8) + string("")
    check(int.from_bytes(call(address, 8, 5, body).data[-2:]), "OffsetCommit")


def committed(address: Address, group: str, topic: str) -> int:
    answer = call(address, 9, 2, string(group) + first_partition(topic))
    check(int.from_bytes(answer.data[-2:]), "OffsetFetch")
    answer.take(len(first_partition(topic)))
    offset, _metadata = answer.number(8), answer.string()
    check(answer.number(2), "OffsetFetch")
    return offset


def set_group_settings(address: Address, group: str, settings: dict[str, str]) -> None:
    entries = [string(name) + b"\0" + string(value) for name, value in settings.items()]
    body = struct.pack(">ib", 1, 32) + string(group) + len(entries).to_bytes(4) + b"".join(entries)
    answer = call(address, 44, 0, body + b"\0")
    _throttle_and_count = answer.take(8)
    check(answer.number(2), "IncrementalAlterConfigs")

"""What a broker says of a partition's two tiers, through ListOffsets and its metrics."""

import struct
from typing import NamedTuple

from chaos import wire
from launcher.metrics import scrape, total
from launcher.system import HOST

LATEST, EARLIEST, EARLIEST_LOCAL, LATEST_TIERED = -1, -2, -4, -5


class Tiers(NamedTuple):
    start: int
    local_start: int
    remote_end: int
    end: int


def list_offset(leader: wire.Address, topic: str, partition: int, timestamp: int) -> int:
    partitions = wire.compact([struct.pack(">iiq", partition, -1, timestamp) + wire.NO_TAGS])
    topics = wire.compact([wire.compact_string(topic) + partitions + wire.NO_TAGS])
    answer = wire.call(leader, 2, 9, struct.pack(">ib", -1, 0) + topics + wire.NO_TAGS, True)
    error, _time, offset, _epoch = struct.unpack(">hqqi3x", answer.data[-25:])
    wire.check(error, "ListOffsets")
    return int(offset)


def tiers(leader: wire.Address, topic: str, partition: int) -> Tiers:
    """Raises OSError if the broker refuses."""
    start, local_start, last_uploaded, end = (
        list_offset(leader, topic, partition, timestamp)
        for timestamp in (EARLIEST, EARLIEST_LOCAL, LATEST_TIERED, LATEST)
    )
    return Tiers(start, local_start, last_uploaded + 1, end)


def metric(port: int, name: str, label: str = "") -> float:
    return total(scrape((HOST, port)), name, label)

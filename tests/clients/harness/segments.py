"""The batch headers in a partition's files, read without any of the broker's code."""

import struct
from typing import NamedTuple

from .clients import CODECS

HEADER = struct.Struct(">qiibIhiqqqhii")


class Batch(NamedTuple):
    base_offset: int
    length: int
    leader_epoch: int
    magic: int
    crc: int
    attributes: int
    last_offset_delta: int
    base_timestamp: int
    max_timestamp: int
    producer_id: int
    producer_epoch: int
    base_sequence: int
    count: int

    @property
    def codec(self):
        return CODECS[self.attributes & 7]

    @property
    def has_log_append_time(self):
        return bool(self.attributes & 8)

    @property
    def offsets(self):
        return range(self.base_offset, self.base_offset + self.last_offset_delta + 1)


def batches_in(file):
    data, position = file.read_bytes(), 0
    while position + HEADER.size <= len(data):
        batch = Batch(*HEADER.unpack_from(data, position))
        yield batch
        position += 12 + batch.length


def stored_batches(broker, topic, partition):
    while True:
        try:
            files = sorted((broker.data / f"{topic}-{partition}").glob("*.log"))
            return [batch for file in files for batch in batches_in(file)]
        except FileNotFoundError:
            continue  # Compaction replaced a segment.

"""A reader that starts again from offset 0 whenever it is at the end, so that old data is read."""

import contextlib
import struct
import threading

from . import wire
from .check import records, whole_batches
from .cluster import Cluster
from .load import PARTITIONS, TOPIC, History

PAUSE_S = 0.05
OFFSET_OUT_OF_RANGE = 1


def fetch(address: wire.Address, partition: int, offset: int) -> tuple[int, int, bytes]:
    """The error code, the high watermark and the batches."""
    answer = wire.send(address, wire.fetch_request(TOPIC, partition, offset, 1 << 20))
    _topic = answer.take(8), answer.string(), answer.take(8)
    error, high_watermark, _stable, _aborted, size = struct.unpack(">hqqii", answer.take(26))
    return error, high_watermark, whole_batches(answer.take(max(0, size)))


class Rereader:
    def __init__(self, cluster: Cluster, pause_s: float) -> None:
        self.pause_s = pause_s
        self.cluster, self.history = cluster, History("rereader")
        self.positions = [0] * PARTITIONS
        self.passes = [0] * PARTITIONS
        self.seen: set[tuple[int, bytes]] = set()
        self.out_of_range: set[tuple[int, int]] = set()
        self.stopping = threading.Event()
        self.thread = threading.Thread(target=self.run)
        self.thread.start()

    def run(self) -> None:
        turn = 0
        while not self.stopping.wait(self.pause_s):
            turn += 1
            with contextlib.suppress(OSError, KeyError):
                view = wire.metadata(self.cluster.nodes[turn % len(self.cluster.nodes)].address)
                for partition in range(PARTITIONS):
                    if (leader := view[TOPIC, partition].leader) > 0:
                        self.read(self.cluster.nodes[leader - 1].address, partition)

    def read(self, leader: wire.Address, partition: int) -> None:
        error, high_watermark, batches = fetch(leader, partition, self.positions[partition])
        if error == OFFSET_OUT_OF_RANGE:
            self.out_of_range.add((partition, self.positions[partition]))
        if error:
            return
        if read := [(record.offset, record.value) for record in records(batches)]:
            # An answer that an earlier pass has had would add nothing to the check.
            if (partition, batches) not in self.seen:
                self.seen.add((partition, batches))
                self.history.reads[partition] += read
            self.positions[partition] = read[-1][0] + 1
        if self.positions[partition] >= high_watermark:
            self.positions[partition] = 0
            self.passes[partition] += 1

    def wait_for_whole_pass(self) -> None:
        self.pause_s = PAUSE_S
        # The pass under way does not count.
        wanted = [passes + 2 for passes in self.passes]
        self.cluster.wait_for(
            "a read of the whole topic",
            lambda: all(now >= least for now, least in zip(self.passes, wanted, strict=True)),
        )

    def stop(self) -> None:
        self.stopping.set()
        self.thread.join()

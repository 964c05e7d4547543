"""Bursts of fetches, which make the balancer move replicas and connections between shards."""

import contextlib
import random
import socket
import threading
import time
from collections.abc import Collection

from . import wire
from .cluster import Cluster

BALANCE_INTERVAL_MS = 250
# A replica moves after five samples. The connections of the load move by themselves, too.
BURST_S, REST_S = 3, 2
# The balancer counts a fetch as 4 KiB, so this is 3 MiB a second for each partition. The few bytes
# that are read are too little for the controller to rebalance by. One connection would be too slow
# on a busy machine, since it has one fetch served at a time.
CONNECTIONS, FETCHES, PAUSE_S = 16, 5, 0.1


class HotPartitions:
    """Each burst reads two partitions of one leader. If they share a shard, one should move."""

    def __init__(self, cluster: Cluster, topics: Collection[str]) -> None:
        self.cluster, self.topics = cluster, topics
        self.stopping = threading.Event()
        self.thread = threading.Thread(target=self.run)
        self.thread.start()

    def run(self) -> None:
        while not self.stopping.wait(REST_S):
            node = random.choice(self.cluster.nodes)
            with contextlib.suppress(OSError):
                view = wire.metadata(node.address)
                led = [it for it in view if it[0] in self.topics and view[it].leader == node.id]
                self.burst(node.address, random.sample(led, min(2, len(led))))

    def burst(self, address: wire.Address, partitions: list[tuple[str, int]]) -> None:
        with contextlib.ExitStack() as stack:
            streams = {}
            for topic, index in partitions * CONNECTIONS:
                connection = socket.create_connection(address, wire.TIMEOUT_MS / 1000)
                stream = stack.enter_context(stack.enter_context(connection).makefile("rwb"))
                streams[stream] = wire.fetch_request(topic, index, 0, 1) * FETCHES
            end = time.monotonic() + BURST_S
            while time.monotonic() < end and not self.stopping.is_set():
                began = time.monotonic()
                for stream, requests in streams.items():
                    stream.write(requests)
                    stream.flush()
                for stream in streams:
                    for _ in range(FETCHES):
                        wire.read_frame(stream.read)
                time.sleep(max(0, began + PAUSE_S - time.monotonic()))

    def stop(self) -> None:
        self.stopping.set()
        self.thread.join()

"""Offset commits that no later commit overwrites, so that the loss of any one shows at the end."""

import contextlib
import itertools
import threading
from collections.abc import Iterator

from . import wire
from .cluster import Cluster

PAUSE_S = 0.1


def group(number: int) -> str:
    return f"commit-{number}"


class Committer:
    """Commits the offset N of a topic's first partition for the Nth group, for N from 1 up."""

    def __init__(self, cluster: Cluster, topic: str) -> None:
        self.cluster, self.topic = cluster, topic
        self.acknowledged: list[int] = []
        self.stopping = threading.Event()
        self.thread = threading.Thread(target=self.run)
        self.thread.start()

    def coordinator(self, number: int) -> wire.Address:
        nodes = self.cluster.nodes
        asked = nodes[number % len(nodes)]
        return nodes[wire.coordinator(asked.address, group(number)) - 1].address

    def run(self) -> None:
        for number in itertools.count(1):
            if self.stopping.wait(PAUSE_S):
                return
            with contextlib.suppress(OSError):
                wire.commit(self.coordinator(number), group(number), self.topic, number)
                self.acknowledged.append(number)

    def stop(self) -> None:
        self.stopping.set()
        self.thread.join()

    def fetch(self, number: int) -> int:
        def probe() -> tuple[int]:
            return (wire.committed(self.coordinator(number), group(number), self.topic),)

        return self.cluster.wait_for(f"the offset of {group(number)}", probe)[0]

    def broken_promises(self) -> Iterator[str]:
        """Asks the brokers, which must be running."""
        self.stop()
        if not self.acknowledged:
            yield "no commit: none was acknowledged"
        for number in self.acknowledged:
            if (found := self.fetch(number)) != number:
                yield f"lost commit: {group(number)} committed offset {number}, and has {found}"

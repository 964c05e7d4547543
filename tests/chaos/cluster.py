"""Several brokers, and what they say of their cluster."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from launcher.node import Node
from launcher.system import DEADLINE_S, run, wait_for

from . import wire

T = TypeVar("T")
Partitions = dict[tuple[str, int], wire.Partition]


class Cluster:
    def __init__(self, hayase: Path, nodes: Sequence[Node]) -> None:
        self.hayase, self.nodes = hayase, list(nodes)
        self.bootstrap = ",".join("{}:{}".format(*node.address) for node in nodes)

    def running(self) -> list[Node]:
        return [node for node in self.nodes if node.process]

    def replicas(self) -> int:
        return min(len(self.running()), 3)

    def wait_for(self, what: str, probe: Callable[[], T | None], within_s: int = DEADLINE_S) -> T:
        """Tries again when a broker does not answer, and fails at once when one has ended."""

        def attempt() -> T | None:
            for node in self.nodes:
                node.check_alive()
            with contextlib.suppress(OSError):
                return probe()
            return None

        return wait_for(what, attempt, within_s)

    def start(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            node.start()
        for node in self.running():
            self.wait_for(f"{node} to be ready", node.is_ready)

    def kill(self) -> None:
        for node in self.nodes:
            node.kill()

    def create_topic(self, topic: str, partitions: int, *configs: str) -> None:
        flags = [f"--partitions={partitions}", f"--replication-factor={self.replicas()}"]
        flags += [f"--config={config}" for config in configs]
        run(self.hayase, "topic", "create", topic, "-b", self.bootstrap, *flags)
        self.wait_for(topic, lambda: (topic, 0) in self.wait_until_whole())

    def quorum(self) -> wire.Quorum:
        return self.wait_for("a controller", lambda: wire.quorum(self.running()[0].address))

    def controller(self) -> Node:
        return self.nodes[self.quorum().controller - 1]

    def wait_until_whole(self) -> Partitions:
        """Waits until all running nodes say that each partition is led, in sync and not moving."""
        ids = {node.id for node in self.running()}

        def is_whole(p: wire.Partition) -> bool:
            is_moving = len(p.replicas) > 3
            is_in_sync = p.isr <= ids and len(p.isr) == self.replicas()
            return p.leader in ids and is_in_sync and not is_moving

        def probe() -> tuple[Partitions] | None:
            first, *others = (wire.metadata(node.address) for node in self.running())
            is_agreed = all(view == first for view in others)
            return (first,) if is_agreed and all(map(is_whole, first.values())) else None

        return self.wait_for("whole ISRs", probe)[0]

    def elect_preferred_leaders(self) -> None:
        def probe() -> bool:
            if all(p.leader == p.replicas[0] for p in self.wait_until_whole().values()):
                return True
            wire.elect_preferred_leaders(self.nodes[0].address)
            return False

        self.wait_for("the preferred leaders", probe)

    def describe(self) -> str:
        """Each node's own view, for the report of a failure."""
        lines = []
        for node in self.running():
            try:
                for (topic, index), p in sorted(wire.metadata(node.address).items()):
                    state = f"leader {p.leader}, epoch {p.leader_epoch}, ISR {sorted(p.isr)}"
                    lines.append(f"{node}: {topic}-{index}: {state} of {list(p.replicas)}")
                lines.append(f"{node}: {wire.quorum(node.address)}")
            except OSError as error:
                lines.append(f"{node}: {error!r}")
        return "\n".join(lines)

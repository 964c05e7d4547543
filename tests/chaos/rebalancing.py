"""The run `rebalancing`: four brokers share three replicas, and the controller moves them."""

import contextlib
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from launcher.system import run

from . import faults, wire
from .cluster import Partitions
from .faults import Fault
from .load import PARTITIONS
from .stage import Machine, Options, Stage
from .writers import Writers

SETTINGS = {
    "auto.replica.rebalance.enable": "true",
    "auto.replica.rebalance.interval.ms": "200",
    "auto.replica.rebalance.dead.broker.timeout.ms": "3000",
    # Low enough for faults to meet the copies.
    "auto.replica.rebalance.bytes.per.second": "300000",
}


class RebalancedWriters(Writers):
    brokers = 4

    def __init__(self, options: Options, home: Path, stack: contextlib.ExitStack) -> None:
        super().__init__(options, home, stack)
        self.placement: Partitions = {}

    def settings(self, node: Machine) -> dict[str, str]:
        return super().settings(node) | SETTINGS

    def topic_settings(self, topic: str) -> list[str]:
        # A copy takes a fetch and several fsyncs for each segment, and whole logs are copied often.
        return ["segment.ms=30000"]

    def stop_rebalancing(self) -> None:
        command(self, "rebalance", "--auto=off")
        self.placement = self.cluster.wait_until_whole()

    @contextlib.contextmanager
    def fixed_placement(self) -> Iterator[None]:
        self.stop_rebalancing()
        yield
        self.cluster.wait_until_whole()
        command(self, "rebalance", "--auto=on")

    def finish(self) -> None:
        self.stop_rebalancing()
        super().finish()
        self.placement = self.cluster.wait_until_whole()

    def holders(self, topic: str, partition: int) -> list[Machine]:
        return [self.nodes[id - 1] for id in sorted(self.placement[topic, partition].replicas)]


def command(stage: Stage, *words: object) -> None:
    run(stage.cluster.hayase, "cluster", *words, "-b", stage.cluster.bootstrap)


def wait_for_load(stage: Stage, what: str, holds: Callable[[list[wire.Partition]], bool]) -> None:
    """Until `holds` is true of the partitions that the load writes to."""

    def probe() -> bool:
        view = wire.metadata(stage.cluster.running()[0].address)
        return holds([view[stage.topic, index] for index in range(PARTITIONS)])

    stage.wait_for(what, probe)


def wait_until_emptied(stage: Stage, node: Machine) -> None:
    what = f"the replicas to leave {node}"
    wait_for_load(stage, what, lambda load: all(node.id not in p.replicas for p in load))


def wait_until_even(stage: Stage) -> None:
    def is_even(load: list[wire.Partition]) -> bool:
        held = Counter(id for p in load for id in p.isr)
        counts = [held[node.id] for node in stage.nodes]
        return max(counts) - min(counts) <= 1

    wait_for_load(stage, "an even spread", is_even)


def refill(stage: Stage, node: Machine) -> str:
    """Half the time another fault strikes while the node gets its replicas back."""
    what = f"a move to {node}"
    wait_for_load(stage, what, lambda load: any(node.id in p.replicas for p in load))
    beside = ""
    if stage.random.random() < 0.5:
        fault = stage.random.choice([faults.kill_controller, faults.cut_all_power, faults.kill_two])
        beside = f", with {fault.__name__}: {fault(stage)}"
    wait_until_even(stage)
    return f"{node}{beside}"


def lose_broker(stage: Stage) -> str:
    node = faults.victim(stage)
    node.kill()
    wait_until_emptied(stage, node)
    stage.wait_for_writes()
    if stage.random.random() < 0.5:
        node.wipe()
    stage.cluster.start([node])
    return refill(stage, node)


def crowd_disk(stage: Stage) -> str:
    """Another file leaves a tenth of each disk free."""
    node = faults.victim(stage)
    for volume in node.log_volumes:
        space = shutil.disk_usage(volume.path)
        with volume.ballast.open("wb") as ballast:
            os.posix_fallocate(ballast.fileno(), 0, space.free - space.total // 10)
    wait_until_emptied(stage, node)
    for volume in node.log_volumes:
        volume.make_room()
    return refill(stage, node)


def drain(stage: Stage) -> str:
    node = faults.victim(stage)

    def wait_until_led_by_others() -> None:
        what = f"others to lead in place of {node}"
        wait_for_load(stage, what, lambda load: all(p.leader not in (node.id, -1) for p in load))

    command(stage, "drain", node.id)
    wait_until_led_by_others()
    fault = stage.random.choice([faults.roll, faults.kill_controller, faults.cut_all_power])
    beside = f"{fault.__name__}: {fault(stage)}"
    stage.settle()
    wait_until_led_by_others()
    command(stage, "drain", node.id, "--undo")
    return f"{node}, with {beside}"


REBALANCING_FAULTS: list[Fault] = [lose_broker, crowd_disk, drain]

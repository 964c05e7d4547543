"""The run `disks`: each broker has two more volumes for partitions, and faults hit one of those."""

import contextlib
import shutil
from collections.abc import Callable
from pathlib import Path

from . import faults, wire
from .faults import HUNG_DISK_S, LONGEST_S, Fault
from .machine import Volume
from .stage import Machine, Options, Stage
from .writers import Writers


class DiskWriters(Writers):
    def __init__(self, options: Options, home: Path, stack: contextlib.ExitStack) -> None:
        super().__init__(options, home, stack)
        for node in self.nodes:
            node.log_volumes = [Volume(home / f"volume-{node.id}{it}", stack) for it in "ab"]
            # Before its volumes are unmounted.
            stack.callback(node.kill)

    def settings(self, node: Machine) -> dict[str, str]:
        own = {"metadata.log.dir": str(node.volume.data), "log.dir.failure.timeout.ms": "1500"}
        return super().settings(node) | own


def replicas_on(node: Machine, volume: Volume) -> set[tuple[str, int]]:
    return wire.log_dirs(node.address).get(str(volume.data), set())


def assigned_to(node: Machine) -> set[tuple[str, int]]:
    return {key for key, it in wire.metadata(node.address).items() if node.id in it.replicas}


def pick(stage: Stage) -> tuple[Machine, Volume, Volume]:
    """A node, a volume of its that has replicas, and its other one."""
    node = faults.victim(stage)
    volumes = stage.random.sample(node.log_volumes, 2)
    first, second = sorted(volumes, key=lambda volume: not replicas_on(node, volume))
    return node, first, second


def wait_until(stage: Stage, what: str, condition: Callable[[], bool]) -> None:
    stage.cluster.wait_for(what, condition, 2 * HUNG_DISK_S)


def wait_until_rebuilt(stage: Stage, node: Machine, spare: Volume) -> None:
    what = f"{node} to have all its replicas in {spare.data}"
    wait_until(stage, what, lambda: replicas_on(node, spare) == assigned_to(node))
    stage.settle()


def outage(stage: Stage, node: Machine, spare: Volume) -> str:
    if stage.random.random() < 0.5:
        wait_until_rebuilt(stage, node, spare)
        return ", until its replicas were rebuilt"
    stage.linger(2 * LONGEST_S)
    return ""


def fail_one_disk(stage: Stage) -> str:
    node, volume, spare = pick(stage)
    volume.cut_power()
    how_long = outage(stage, node, spare)
    node.kill()
    volume.remount()
    stage.cluster.start([node])
    return f"{volume.path.name}{how_long}"


def freeze_one_disk(stage: Stage) -> str:
    node, volume, spare = pick(stage)
    with volume.frozen():
        how_long = outage(stage, node, spare)
    wait_until(stage, "the disk to be back", lambda: len(wire.log_dirs(node.address)) == 2)
    return f"{volume.path.name}{how_long}"


def fill_one_disk(stage: Stage) -> str:
    node, volume, _ = pick(stage)
    before = replicas_on(node, volume)

    def has_moved_some() -> bool:
        volume.fill()
        return replicas_on(node, volume) != before

    # Only the load's topic is sure to need more room.
    if any(topic == stage.topic for topic, _ in before):
        wait_until(stage, f"a replica to leave {volume.data}", has_moved_some)
        stage.linger(LONGEST_S)
        volume.make_room()
    return volume.path.name


def start_without_disk(stage: Stage) -> str:
    node, volume, spare = pick(stage)
    node.kill()
    away = volume.data.rename(volume.path / "away")
    stage.cluster.start([node])
    how_long = outage(stage, node, spare)
    node.kill()
    away.rename(volume.data)
    stage.cluster.start([node])
    return f"{volume.path.name}{how_long}"


def replace_disk(stage: Stage) -> str:
    node, volume, _ = pick(stage)
    node.kill()
    shutil.rmtree(volume.data)
    volume.data.mkdir()
    (volume.data / "hayase.new").touch()
    stage.cluster.start([node])
    return volume.path.name


def move_replicas(stage: Stage) -> str:
    """Half the time the power fails meanwhile."""
    node, volume, spare = pick(stage)
    replicas = sorted(replicas_on(node, volume))
    moved = stage.random.sample(replicas, (len(replicas) + 1) // 2)
    wire.move_replicas(node.address, moved, str(spare.data))
    beside = ""
    if stage.random.random() < 0.5:
        stage.linger(0.1)
        faults.black_out([node])
        stage.cluster.start([node])
        stage.settle()
        wire.move_replicas(node.address, moved, str(spare.data))
        beside = ", with a power cut"
    left = set(moved)

    def have_ended() -> bool:
        # The controller may take a replica off the broker meanwhile.
        left.intersection_update(assigned_to(node) - replicas_on(node, spare))
        return not left

    wait_until(stage, "the moves to end", have_ended)
    return f"{len(moved)} from {volume.path.name}{beside}"


DISK_FAULTS: list[Fault] = [
    fail_one_disk,
    freeze_one_disk,
    fill_one_disk,
    start_without_disk,
    replace_disk,
    move_replicas,
]
# The faults of a whole broker that the run has too.
SHARED_FAULTS: list[Fault] = [faults.kill_leader, faults.roll, faults.cut_all_power]

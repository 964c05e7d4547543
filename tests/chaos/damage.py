"""The faults that harm a replica's files. Every record keeps a good copy on some node.

Each waits until the files are mended, so that the next fault begins on three good copies.
"""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from .check import segments, stored_bytes
from .stage import Machine, Stage

# So that a segment can be the oldest, the newest or between them.
LEAST_SEGMENTS = 3


class Target:
    """A partition, and the bytes that all its replicas hold and no consumer still needs."""

    def __init__(self, stage: Stage) -> None:
        partitions = stage.cluster.wait_until_whole()
        internal = {t for t, _ in partitions if t.startswith("__")} - set(stage.pruned_topics)
        topic = stage.random.choice([stage.topic_to_damage()] * 3 + sorted(internal))
        self.stage = stage
        self.key = stage.random.choice(sorted(key for key in partitions if key[0] == topic))
        self.name = "{}-{}".format(*self.key)
        self.leader = stage.nodes[partitions[self.key].leader - 1]
        self.holders = stage.holders(*self.key)
        if topic not in internal:
            stage.wait_for(
                f"{self.name} to have old segments",
                lambda: all(len(self.segments(node)) >= LEAST_SEGMENTS for node in self.holders),
            )
        self.good = min(stage.stored(*self.key), key=len)
        stage.wait_for_reads()

    @classmethod
    @contextlib.contextmanager
    def pick(cls, stage: Stage) -> Iterator["Target"]:
        """Afterwards waits until it is mended."""
        with stage.fixed_placement():
            while not (target := cls(stage)).good:
                pass
            yield target
            target.wait_until_mended()

    def folder(self, node: Machine) -> Path:
        return node.folder(self.name)

    def segments(self, node: Machine) -> list[Path]:
        return segments(self.folder(node))

    def victim(self) -> Machine:
        return self.stage.random.choice([self.leader, *self.holders])

    def flip(self, node: Machine, position: int) -> None:
        """`position` counts through all the segments."""
        for segment in self.segments(node):
            if position < (size := segment.stat().st_size):
                with segment.open("r+b") as file:
                    file.seek(position)
                    byte = file.read(1)[0] ^ 1 << self.stage.random.randrange(8)
                    file.seek(position)
                    file.write(bytes([byte]))
                return
            position -= size
        raise AssertionError(f"{node} has less of {self.name} than it had")

    def wait_until_mended(self) -> None:
        for node in self.holders:

            def is_mended(node: Machine = node) -> bool:
                return stored_bytes(self.folder(node)).startswith(self.good)

            self.stage.wait_for(f"{node} to have {self.name} undamaged", is_mended)


@contextlib.contextmanager
def in_any_state(stage: Stage, node: Machine) -> Iterator[str]:
    state = stage.random.choice(["running", "stopped", "killed"])
    if state == "stopped":
        node.stop()
    elif state == "killed":
        node.kill()
    yield f"{node}, {state}"
    if state != "running":
        stage.cluster.start([node])


def remove_segments(stage: Stage) -> str:
    with Target.pick(stage) as target, in_any_state(stage, node := target.victim()) as who:
        folder, files = target.folder(node), target.segments(node)
        choices = {
            "the oldest": files[: stage.random.randint(1, max(1, len(files) - 1))],
            "one": [stage.random.choice(files)],
            "the newest": files[-1:],
            "all": files,
        }
        which = stage.random.choice([*choices, "the oldest", "the folder"])
        if which == "the folder":
            # Moved first, since a running broker may be adding files to it.
            shutil.rmtree(folder.rename(folder.parent.with_name("removed")))
        for file in choices.get(which, []):
            file.unlink()
    return f"{which} of {len(files)} of {target.name} on {who}"


def flip_bits(stage: Stage) -> str:
    """On one node, or on two and far enough apart that the third is not the only help."""
    beside = ""
    with Target.pick(stage) as target:
        node, size = target.victim(), len(target.good)
        first = stage.random.randrange(size)
        with in_any_state(stage, node) as who:
            target.flip(node, first)
            if stage.random.random() < 0.5:
                other = stage.random.choice([it for it in target.holders if it is not node])
                second = (first + size // 2) % size
                target.flip(other, second)
                beside = f", and byte {second} on {other}"
    return f"byte {first} of {target.name} on {who}{beside}"

"""Puts the machine in the state that a run should find, without changing any of its settings."""

import ctypes
import os
import re
import statistics
import tempfile
import time
from pathlib import Path

from launcher.system import Failure, run

MIB = 1 << 20
CLONE_NEWNET = 0x4000_0000
CONGESTION_CONTROL = Path("/proc/sys/net/ipv4/tcp_congestion_control")
# Just above where the kernel starts to reclaim.
FULL_BYTES = 400 * MIB
STEP_BYTES = 128 * MIB


def memory_bytes(field: str) -> int:
    return int(re.findall(rf"{field}: *(\d+)", Path("/proc/meminfo").read_text())[0]) * 1024


class Ballast:
    """Keeps the page cache full, as it is on a broker that has run for a while.

    A virtual machine may also give free memory back to its host within seconds. The first touch
    then costs up to a CPU-second for each GiB, which would be charged to whichever broker came by.
    """

    def __init__(self, directory: Path) -> None:
        # All holes and no name: it takes no room on the disk, and goes with this process.
        self.file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        self.descriptor = self.file.fileno()
        self.position = 0

    def fill(self, most_bytes: int | None = None) -> None:
        # Inside a cgroup with a limit, the machine's free memory never gets low.
        end = self.position + (most_bytes or memory_bytes("MemFree"))
        os.ftruncate(self.descriptor, end + STEP_BYTES)
        with open(os.devnull, "wb") as sink:
            while self.position < end and memory_bytes("MemFree") > FULL_BYTES:
                os.sendfile(sink.fileno(), self.descriptor, self.position, STEP_BYTES)
                self.position += STEP_BYTES

    def touch(self) -> None:
        """For a run too short to use up the free memory: it gets pages that were just touched."""
        self.fill(4 * STEP_BYTES)
        self.drop()

    def drop(self) -> None:
        os.ftruncate(self.descriptor, 0)
        self.position = 0


def sync_ms(directory: Path) -> float:
    """The median time to overwrite one block and fsync it, with the disk otherwise idle."""
    times = []
    with tempfile.TemporaryFile(dir=directory) as file:
        for _ in range(200):
            time.sleep(0.001)
            began = time.perf_counter()
            os.pwrite(file.fileno(), bytes(4096), 0)
            os.fdatasync(file.fileno())
            times.append(1000 * (time.perf_counter() - began))
    return statistics.median(times)


def congestion_control() -> str:
    return CONGESTION_CONTROL.read_text().strip()


def use_own_network(algorithm: str) -> None:
    """Moves this process, and what it starts, to a loopback with that congestion control."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET):
        raise Failure(f"cannot make a network namespace: {os.strerror(ctypes.get_errno())}")
    run("ip", "link", "set", "lo", "up")
    try:
        CONGESTION_CONTROL.write_text(algorithm)
    except OSError as error:
        raise Failure(f"{algorithm} is not in net.ipv4.tcp_allowed_congestion_control") from error

"""What one run of an operation took: time, and the CPU of the brokers and of the client."""

import contextlib
import resource
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ..brokers import Brokers

# As in `hayase bench`: the kernel's threads that write pages back and reclaim them.
WRITE_BACK = ("kworker/", "kswapd", "jbd2/", "xfsaild/")
JIT_COMPILERS = ("C1 Compiler", "C2 Compiler")


@dataclass
class Sample:
    units: float = 0
    seconds: float = 0
    broker_cpu_s: float = 0
    client_cpu_s: float = 0


def cpu_by_task(tasks: Iterable[Path], names: tuple[str, ...]) -> dict[Path, float]:
    """The CPU-seconds of those tasks in /proc whose names begin with one of `names`."""
    found = {}
    for task in tasks:
        with contextlib.suppress(OSError):
            if (task / "comm").read_text().startswith(names):
                found[task] = int((task / "schedstat").read_text().split()[0]) / 1e9
    return found


def write_back_cpu() -> dict[Path, float]:
    return cpu_by_task(Path("/proc").glob("[0-9]*"), WRITE_BACK)


def jit_cpu(brokers: Brokers) -> dict[Path, float]:
    threads = (task for pid in brokers.pids() for task in Path(f"/proc/{pid}/task").iterdir())
    return cpu_by_task(threads, JIT_COMPILERS)


def growth(before: dict[Path, float], after: dict[Path, float]) -> float:
    return sum(seconds - before.get(task, 0) for task, seconds in after.items())


def children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


@contextlib.contextmanager
def measuring(brokers: Brokers) -> Iterator[Sample]:
    """The caller sets the units, and may set the seconds if it goes on after the timed part.

    The brokers' CPU time includes the write-back of all that they wrote. It leaves out a JVM's
    compilers, which a broker that has run for long no longer needs, unless the JVM starts here.
    """
    brokers.session.sync()
    brokers.session.ballast.touch()
    sample, was_running = Sample(), bool(brokers.pids())
    kernel, jit, own = write_back_cpu(), jit_cpu(brokers), sum(brokers.cpu_seconds())
    client, began = children_cpu(), time.monotonic()
    yield sample
    sample.seconds = sample.seconds or time.monotonic() - began
    sample.client_cpu_s = children_cpu() - client
    sample.broker_cpu_s = sum(brokers.cpu_seconds()) - own
    sample.broker_cpu_s -= growth(jit, jit_cpu(brokers)) * was_running
    brokers.session.sync()
    sample.broker_cpu_s += growth(kernel, write_back_cpu())

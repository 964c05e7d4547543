"""Counts a process's instructions and system calls, with the kernel's performance events."""

import contextlib
import ctypes
import functools
import os
import platform
import struct
from collections.abc import Iterator
from pathlib import Path

from launcher.system import Failure, run

PERF_EVENT_OPEN = {"x86_64": 298, "aarch64": 241}
HARDWARE, TRACEPOINT = 0, 2
INSTRUCTIONS = 1
EXCLUDE_KERNEL = 1 << 5
ATTRIBUTE_BYTES = 64

# A type, its event, and flags.
Event = tuple[int, int, int]


@functools.cache
def system_call_event() -> Event | None:
    """It takes root. The mount lasts only as long as the command that reads from it."""
    folder = "/sys/kernel/tracing"
    script = f"mount -t tracefs none {folder}; cat {folder}/events/raw_syscalls/sys_enter/id"
    with contextlib.suppress(Failure, OSError):
        return TRACEPOINT, int(run("unshare", "--mount", "sh", "-c", script)), 0
    return None


def open_counter(event: Event, thread: int) -> int:
    kind, number, flags = event
    attribute = struct.pack("=IIQ24xQ16x", kind, ATTRIBUTE_BYTES, number, flags)
    call = PERF_EVENT_OPEN.get(platform.machine(), -1)
    any_core, no_group = -1, -1
    descriptor: int = ctypes.CDLL(None).syscall(call, attribute, thread, any_core, no_group, 0)
    return descriptor


@contextlib.contextmanager
def counting(pid: int) -> Iterator[dict[str, float]]:
    """Afterwards the dictionary has what this machine could count, over the present threads.

    A virtual machine seldom has a counter of instructions.
    """
    events = {
        "instructions": (HARDWARE, INSTRUCTIONS, EXCLUDE_KERNEL),
        "system calls": system_call_event(),
    }
    threads = [int(task.name) for task in Path(f"/proc/{pid}/task").iterdir()]
    counters = [
        (name, descriptor)
        for name, event in events.items()
        for thread in threads
        if event and (descriptor := open_counter(event, thread)) >= 0
    ]
    totals: dict[str, float] = {}
    try:
        yield totals
        for name, descriptor in counters:
            totals[name] = totals.get(name, 0) + struct.unpack("=Q", os.read(descriptor, 8))[0]
    finally:
        for _, descriptor in counters:
            os.close(descriptor)

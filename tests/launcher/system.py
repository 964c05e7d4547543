"""Paths, ports, child processes and waiting."""

import os
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, TypeVar

ROOT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("HAYASE_CACHE", ROOT / ".cache")).resolve()
# Only a failing run waits this long.
DEADLINE_S = int(os.environ.get("HAYASE_TEST_DEADLINE_S", 90))
HOST = "127.0.0.1"
RESERVATIONS: list[socket.socket] = []

T = TypeVar("T")
Output = IO[bytes] | int | None


class Failure(Exception):
    """The cluster broke a promise, or the run could not go on."""


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def wait_for(what: str, probe: Callable[[], T | None], within_s: int = DEADLINE_S) -> T:
    """Returns the probe's first true value."""
    deadline = time.monotonic() + within_s
    while not (value := probe()):
        if time.monotonic() > deadline:
            raise Failure(f"waited {within_s} s in vain for {what}")
        time.sleep(0.05)
    return value


def free_port() -> int:
    """It stays bound but not listening, so that nothing else takes it while its broker is down."""
    RESERVATIONS.append(reservation := socket.socket())
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind((HOST, 0))
    return int(reservation.getsockname()[1])


def run(*command: object, stdin: str = "") -> str:
    """Runs a command that must succeed, and returns its standard output."""
    words = list(map(str, command))
    done = subprocess.run(words, input=stdin, capture_output=True, text=True)
    if done.returncode:
        raise Failure(f"{' '.join(words)} exited with {done.returncode}: {done.stderr.strip()}")
    return done.stdout


def spawn(
    command: Sequence[object], stdout: Output = None, stderr: Output = None
) -> subprocess.Popen[bytes]:
    """Starts a child that cannot outlive this process, and that Ctrl-C does not reach."""
    words = ["setpriv", "--pdeathsig", "KILL", *map(str, command)]
    # A broker would take these variables for settings.
    settings = ("HAYASE_", "KAFKA_", "CLUSTER_ID")
    env = {name: value for name, value in os.environ.items() if not name.startswith(settings)}
    return subprocess.Popen(
        words, stdin=subprocess.PIPE, stdout=stdout, stderr=stderr, env=env, process_group=0
    )

"""One broker as a child process: its command line, its readiness, and its end."""

import contextlib
import os
import signal
import socket
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from .system import CACHE, DEADLINE_S, ROOT, Failure, now_ms, spawn, wait_for

Address = tuple[str, int]
Settings = Mapping[str, object]


class Node:
    """`hayase serve`, or another broker's `command`. All its runs write to one log."""

    clean_exit = 0
    # If not, its standard error is this process's.
    logs_stderr = True

    def __init__(self, id: int, address: Address, log: Path) -> None:
        self.id, self.address, self.log = id, address, log
        self.command: Sequence[object] = []
        self.process: subprocess.Popen[bytes] | None = None
        self.log_start = 0

    def __str__(self) -> str:
        return f"node {self.id}"

    def start(self) -> None:
        with self.log.open("ab") as log:
            log.write(f"=== started at {now_ms()} ms\n".encode())
            log.flush()
            self.log_start = log.tell()
            self.process = spawn(self.command, log, log if self.logs_stderr else None)

    def is_ready(self) -> bool:
        return self.has_logged("hayase ready on", self.log_start)

    def wait_until_ready(self) -> None:
        def probe() -> bool:
            self.check_alive()
            return self.is_ready()

        wait_for(f"{self} to be ready", probe)

    def has_logged(self, text: str, position: int) -> bool:
        with self.log.open("rb") as log:
            log.seek(position)
            return text.encode() in log.read()

    def check_alive(self) -> None:
        if self.process and (status := self.process.poll()) is not None:
            raise Failure(f"{self} ended by itself, with {status}")

    def signal(self, number: signal.Signals) -> None:
        self.check_alive()
        assert self.process
        self.process.send_signal(number)

    def stop(self, within_s: int = DEADLINE_S) -> None:
        self.signal(signal.SIGTERM)
        self.wait_until_stopped(within_s)

    def wait_until_stopped(self, within_s: int = DEADLINE_S) -> None:
        process, self.process = self.process, None
        assert process
        try:
            wait_for(f"{self} to stop", lambda: process.poll() is not None, within_s)
        finally:
            process.kill()
        if process.returncode != self.clean_exit:
            raise Failure(f"{self} stopped with {process.returncode}")

    def kill(self) -> None:
        if self.process:
            # The whole group, since ci/kafka formats its folder in a child.
            if self.process.poll() is None:
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self.process = None


class KafkaNode(Node):
    clean_exit = 143

    def is_ready(self) -> bool:
        """Whether it listens. Requests go unanswered for a little longer."""
        with contextlib.suppress(OSError), socket.create_connection(self.address):
            return True
        return False


def hayase_command(
    binary: Path, address: Address, data: Path, settings: Settings, cores: int | None = None
) -> list[object]:
    """It listens on `address` unless the settings name listeners."""
    flags = [f"--set={key}={value}" for key, value in settings.items()]
    if "listeners" not in settings:
        flags.append("--listen={}:{}".format(*address))
    if cores:
        flags.append(f"--cores={cores}")
    return [binary, "serve", f"--data-dir={data}", *flags]


def jaas(user: str, password: str) -> str:
    module = "org.apache.kafka.common.security.scram.ScramLoginModule"
    return f'{module} required username="{user}" password="{password}";'


def scram_login(user: str, password: str) -> list[str]:
    """A client's properties for a SASL_PLAINTEXT listener."""
    protocol = ["security.protocol=SASL_PLAINTEXT", "sasl.mechanism=SCRAM-SHA-256"]
    return [*protocol, f"sasl.jaas.config={jaas(user, password)}"]


def kafka_command(
    cluster_id: str,
    home: Path,
    port: int,
    controller_port: int,
    settings: Settings,
    action: str = "serve",
) -> list[object]:
    """Apache Kafka on loopback, with its data in `home`. The other action is `format`."""
    return [
        *["env", f"HAYASE_CACHE={CACHE}", f"KAFKA_CLUSTER_ID={cluster_id}", ROOT / "ci/kafka"],
        *[action, home, port, controller_port],
        *(f"{key}={value}" for key, value in settings.items()),
    ]

"""Apache Kafka on the broker's core, under a profile from bench/kafka-profiles."""

import base64
import contextlib
import functools
import os
import random
import re
import struct
from pathlib import Path
from typing import NamedTuple

from chaos import wire
from launcher.node import KafkaNode, Node, Settings, kafka_command
from launcher.system import CACHE, HOST, ROOT, Failure, run

from .brokers import Brokers
from .session import Session
from .tls import Tls

SCRAM = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
OAUTH = "listener.name.sasl_plaintext.oauthbearer.sasl"
OAUTH_MODULE = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule"
SETTINGS = {
    "listener.security.protocol.map": (
        "PLAINTEXT:PLAINTEXT,SSL:SSL,SASL_PLAINTEXT:SASL_PLAINTEXT,CONTROLLER:PLAINTEXT"
    ),
    f"{OAUTH}.jaas.config": f"{OAUTH_MODULE} required unsecuredLoginStringClaim_sub=none;",
    f"{OAUTH}.server.callback.handler.class": OAUTH_MODULE.replace(
        "LoginModule", "ValidatorCallbackHandler"
    ),
    "listener.name.sasl_plaintext.scram-sha-256.sasl.jaas.config": SCRAM,
    # Socket buffers are left to the kernel, as Hayase's are.
    "socket.send.buffer.bytes": -1,
    "socket.receive.buffer.bytes": -1,
    "replica.socket.receive.buffer.bytes": -1,
    # The default delays would keep deleted data for a minute.
    "log.segment.delete.delay.ms": 100,
    "log.initial.task.delay.ms": 100,
    "log.retention.check.interval.ms": 500,
}


class Profile(NamedTuple):
    name: str
    network_threads: int
    io_threads: int
    jvm_options: str

    def __str__(self) -> str:
        threads = f"num.network.threads={self.network_threads}, num.io.threads={self.io_threads}"
        return f"`{self.name}` ({threads}, {self.jvm_options})"


def profiles() -> dict[str, Profile]:
    text = (ROOT / "bench/kafka-profiles").read_text()
    rows = re.findall(r"^([a-z]\S*) +(\d+) +(\d+) +(.*)", text, re.MULTILINE)
    return {name: Profile(name, int(net), int(io), options) for name, net, io, options in rows}


@functools.cache
def jdk() -> tuple[Path, str]:
    """The home and the version of $JAVA_HOME, or else of the newest one installed."""
    chosen = os.environ.get("JAVA_HOME")
    files = [Path(chosen, "release")] if chosen else Path("/usr/lib/jvm").glob("*/release")
    found = [
        (file.parent, version)
        for file in files
        for version in re.findall(r'^JAVA_VERSION="(.*)"', file.read_text(), re.MULTILINE)
    ]
    if not found:
        raise Failure("no JDK in /usr/lib/jvm; install one or set JAVA_HOME")
    return max(found, key=lambda one: [int(part) for part in re.findall(r"\d+", one[1])])


def java_on(core: int, jvm_options: str) -> list[object]:
    """What goes before ci/kafka in a command, to run its JVM on one core."""
    return [
        *["env", f"HAYASE_CACHE={CACHE}", f"JAVA_HOME={jdk()[0]}"],
        *[f"KAFKA_JAVA_OPTS={jvm_options}", "taskset", "--cpu-list", core],
    ]


def new_cluster_id() -> str:
    # The leading zero keeps the id from being read as an option.
    return base64.urlsafe_b64encode(b"\0" + random.randbytes(15)).decode().rstrip("=")


class Kafka(Brokers):
    def __init__(
        self,
        session: Session,
        profile: Profile,
        count: int = 1,
        tls: Tls | None = None,
        settings: Settings | None = None,
    ) -> None:
        super().__init__(session, "kafka", count, tls)
        self.io_threads = profile.io_threads
        # Larger heaps would take the page cache from a cluster.
        options = profile.jvm_options + " -Xms1g -Xmx1g" * (count > 1)
        if tls:
            options += f" -Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={tls.jwks_url}"
        self.java = java_on(session.broker_core, options)
        self.cluster_id = new_cluster_id()
        self.settings = SETTINGS | {
            "controller.quorum.voters": self.voters,
            "num.network.threads": profile.network_threads,
            "num.io.threads": profile.io_threads,
            **(settings or {}),
        }
        for node in self.nodes:
            node.command = self.command(node, "serve")
            node.clean_exit = KafkaNode.clean_exit

    def command(self, node: Node, action: str) -> list[object]:
        home, ports = self.data_dir(node).parent, (node.address[1], self.controller_ports[node.id])
        listeners = self.listener_settings(node, f"CONTROLLER://{HOST}:{ports[1]}")
        settings = {"node.id": node.id, **self.settings, **listeners}
        return [*self.java, *kafka_command(self.cluster_id, home, *ports, settings, action)]

    def __enter__(self) -> "Kafka":
        return self

    def format(self) -> None:
        """A start does this by itself, unless it has been done."""
        for node in self.nodes:
            run(*self.command(node, "format"))

    def handler_threads(self) -> int:
        names = []
        for task in self.proc("task").iterdir():
            with contextlib.suppress(OSError):
                names.append((task / "comm").read_text())
        return sum(name.startswith("data-plane-kafk") for name in names)

    def set_io_threads(self, count: int) -> None:
        """In the running JVM, which stays warm. Kafka lets the number halve or double at most."""
        while self.io_threads != count:
            step = min(max(count, (self.io_threads + 1) // 2), 2 * self.io_threads)
            self.resize(step)

    def resize(self, count: int) -> None:
        def string(text: str) -> bytes:
            return len(text).to_bytes(2) + text.encode()

        # The broker and the controller each have such a pool.
        expected = self.handler_threads() + 2 * (count - self.io_threads)
        # IncrementalAlterConfigs v0: one resource, broker 1, with one setting to set.
        body = struct.pack(">ib", 1, 4) + string("1") + struct.pack(">i", 1)
        body += string("num.io.threads") + b"\0" + string(str(count)) + b"\0"
        answer = self.wait_for("an answer", lambda: wire.call(self.nodes[0].address, 44, 0, body))
        _throttle_ms, _resources, error = answer.number(4), answer.number(4), answer.number(2)
        if error:
            raise Failure(f"Kafka refused num.io.threads={count}: {answer.string()}")
        self.wait_for(
            f"Kafka to have {count} I/O threads", lambda: self.handler_threads() == expected
        )
        self.io_threads = count

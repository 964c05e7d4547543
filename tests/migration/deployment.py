"""A cluster's nodes, each with one server.properties on which either Kafka or Hayase runs."""

import base64
import contextlib
import functools
import signal
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from chaos import wire
from chaos.cluster import Cluster
from launcher.node import KafkaNode, Node, Settings
from launcher.system import DEADLINE_S, HOST, ROOT, Failure, free_port, run, spawn, wait_for

STRANDED_AFTER_S = 15
SMALL_JVM = ("-Xmx256m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xshare:auto")


@dataclass(frozen=True)
class Layout:
    brokers: int
    log_dirs: int
    # With dedicated controllers the metadata has a directory of its own. Without, brokers vote.
    controllers: int = 0
    has_dynamic_quorum: bool = False


@dataclass(frozen=True)
class Programs:
    hayase: Path
    # Empty for the version that ci/kafka pins.
    kafka_version: str
    jvm_options: Sequence[str] = SMALL_JVM

    def is_kafka_4(self) -> bool:
        return not self.kafka_version.startswith("3.")

    def kafka(self, main: str) -> list[object]:
        return ["java", *self.jvm_options, "-cp", classpath(self.kafka_version), main]


@functools.cache
def classpath(version: str) -> str:
    return run(ROOT / "ci/kafka", "classpath", version).strip()


def new_uuid() -> str:
    """In Kafka's spelling. The leading letter keeps it from being read as an option."""
    return "A" + base64.urlsafe_b64encode(uuid.uuid4().bytes).decode()[1:22]


class Server(Node):
    """Its `address` is a plain listener for the other nodes and the test's own requests."""

    def __init__(self, id: int, roles: list[str], layout: Layout, home: Path) -> None:
        super().__init__(id, (HOST, free_port()), home / f"node-{id}.log")
        self.roles = roles
        self.sasl_address = f"{HOST}:{free_port()}"
        self.controller_address = f"{HOST}:{free_port()}"
        self.properties = home / f"node-{id}.properties"
        self.data = home / f"node-{id}"
        count = layout.log_dirs if "broker" in roles else 1
        self.log_dirs = [self.data / f"disk-{disk}" for disk in range(1, count + 1)]

    def own_settings(self) -> Settings:
        listeners = []
        if "broker" in self.roles:
            listeners += ["INTERNAL://{}:{}".format(*self.address), f"SASL://{self.sasl_address}"]
        if "controller" in self.roles:
            listeners.append(f"CONTROLLER://{self.controller_address}")
        return {
            "node.id": self.id,
            "process.roles": ",".join(self.roles),
            "log.dirs": ",".join(map(str, self.log_dirs)),
            "listeners": ",".join(listeners),
            "controller.listener.names": "CONTROLLER",
            "listener.security.protocol.map": (
                "INTERNAL:PLAINTEXT,SASL:SASL_PLAINTEXT,CONTROLLER:PLAINTEXT"
            ),
        } | (self.broker_settings() if "broker" in self.roles else {})

    @staticmethod
    def broker_settings() -> dict[str, object]:
        module = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
        return {
            "inter.broker.listener.name": "INTERNAL",
            "sasl.enabled.mechanisms": "SCRAM-SHA-256,SCRAM-SHA-512",
            "listener.name.sasl.scram-sha-256.sasl.jaas.config": module,
            "listener.name.sasl.scram-sha-512.sasl.jaas.config": module,
        }

    def partition_folder(self, topic: str, partition: int) -> Path:
        folders = [log_dir / f"{topic}-{partition}" for log_dir in self.log_dirs]
        if len(found := [folder for folder in folders if folder.is_dir()]) != 1:
            raise Failure(f"{self} has {len(found)} folders for {topic}-{partition}")
        return found[0]

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """The process keeps its locks, and writes nothing."""
        assert self.process
        threads = Path(f"/proc/{self.process.pid}/task")

        def is_stopped() -> bool:
            with contextlib.suppress(OSError):
                states = [(thread / "status").read_text() for thread in threads.iterdir()]
                return all("State:\tT" in state for state in states)
            return False

        self.signal(signal.SIGSTOP)
        try:
            wait_for(f"{self} to freeze", is_stopped)
            yield
        finally:
            self.signal(signal.SIGCONT)


class Deployment:
    def __init__(self, programs: Programs, layout: Layout, settings: Settings, home: Path) -> None:
        self.programs, self.layout, self.home = programs, layout, home
        roles = ["broker"] if layout.controllers else ["broker", "controller"]
        self.brokers = [Server(id, roles, layout, home) for id in range(1, layout.brokers + 1)]
        self.controllers = [
            Server(id, ["controller"], layout, home) for id in range(11, 11 + layout.controllers)
        ]
        self.servers = self.brokers + self.controllers
        self.voters = self.controllers or self.brokers
        self.cluster = Cluster(programs.hayase, self.brokers)
        self.cluster_id = new_uuid()
        self.is_kafka = True
        for server in self.servers:
            lines = {**server.own_settings(), **self.quorum_settings(server), **settings}
            server.properties.write_text("".join(f"{k}={v}\n" for k, v in lines.items()))

    def quorum_settings(self, server: Server) -> Settings:
        if self.layout.has_dynamic_quorum:
            addresses = [voter.controller_address for voter in self.voters]
            settings = {"controller.quorum.bootstrap.servers": ",".join(addresses)}
        else:
            voters = [f"{voter.id}@{voter.controller_address}" for voter in self.voters]
            settings = {"controller.quorum.voters": ",".join(voters)}
        if self.controllers:
            settings["metadata.log.dir"] = str(server.data / "metadata")
        return settings

    def format(self) -> None:
        voters = ",".join(f"{v.id}@{v.controller_address}:{new_uuid()}" for v in self.voters)
        for server in self.servers:
            flags = [f"--cluster-id={self.cluster_id}", f"--config={server.properties}"]
            if self.layout.has_dynamic_quorum:
                is_voter = server in self.voters
                flags += [f"--initial-controllers={voters}" if is_voter else "-N"]
            run(*self.programs.kafka("kafka.tools.StorageTool"), "format", *flags)

    def launch(self, is_kafka: bool) -> None:
        self.is_kafka = is_kafka
        for server in self.servers:
            if is_kafka:
                server.command = [*self.programs.kafka("kafka.Kafka"), server.properties]
            else:
                server.command = [self.programs.hayase, "serve", server.properties]
            server.clean_exit = (KafkaNode if is_kafka else Node).clean_exit
            server.start()

    def coordinator(self, group: str) -> wire.Address:
        return self.brokers[wire.coordinator(self.brokers[0].address, group) - 1].address

    def check_alive(self) -> None:
        for server in self.servers:
            server.check_alive()

    def stop(self, within_s: int = DEADLINE_S) -> None:
        """Brokers that vote stop together, since each needs a controller for that. Others stop in
        turn, which shrinks the ISRs and leaves their copies of the metadata at different offsets.
        """
        if self.controllers:
            for broker in self.brokers:
                broker.stop(within_s)
        for voter in self.voters:
            voter.signal(signal.SIGTERM)
        if self.is_kafka and not self.controllers and len(self.brokers) > 1:
            self.kill_stranded_broker()
        for voter in self.voters:
            if voter.process:
                voter.wait_until_stopped(within_s)

    def kill_stranded_broker(self) -> None:
        """If the other voters end first, Kafka's last waits five minutes for a controller."""

        def running() -> list[Server]:
            return [b for b in self.brokers if b.process and b.process.poll() is None]

        wait_for("all brokers but one to stop", lambda: len(running()) <= 1)
        with contextlib.suppress(Failure):
            wait_for("the last broker to stop", lambda: not running(), STRANDED_AFTER_S)
        for broker in running():
            print(f"Killing {broker}, which has no controller left for its controlled shutdown")
            broker.kill()

    def kill(self) -> None:
        """All at once, so that no node has time to react to the death of another."""
        for server in self.servers:
            if server.process:
                server.process.kill()
        for server in self.servers:
            server.kill()

    def check_that_kafka_does_not_start(self, server: Server) -> None:
        with (self.home / f"node-{server.id}-accident.log").open("ab") as log:
            kafka = spawn([*self.programs.kafka("kafka.Kafka"), server.properties], log, log)
        try:
            wait_for(f"Kafka to refuse the data of {server}", lambda: kafka.poll() is not None)
        finally:
            kafka.kill()
        if kafka.returncode != 1:
            raise Failure(f"Kafka ended with {kafka.returncode} on the data of {server}")

"""Hayase and Apache Kafka as child processes that keep their address across restarts."""

import contextlib
import shutil
import socket

from confluent_kafka.admin import AdminClient, NewTopic

from .system import DEADLINE_S, HAYASE, ROOT, Process, free_port, kafka_classpath, wait_for


class Broker:
    def __init__(self, home, settings):
        self.home = home
        self.data = home / "data"
        self.port = free_port()
        self.controller_port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.settings = [f"{key}={value}" for key, value in settings.items()]
        self.process = None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            if self.process:
                self.process.kill()
            raise
        return self

    def __exit__(self, *_):
        try:
            if self.process:
                self.process.assert_running()
                self.kill()
        finally:
            shutil.rmtree(self.data, ignore_errors=True)

    def start(self):
        self.spawn()
        self.wait_until_ready()

    def spawn(self):
        self.process = Process(self.command(), self.home / "stdout")

    def wait_until_ready(self):
        wait_for("the broker", lambda: self.process.assert_running() or self.is_ready())

    def kill(self):
        self.process.kill()
        self.process = None

    def stop(self):
        assert self.process.terminate() == self.clean_exit
        self.process = None

    def admin(self):
        return AdminClient({"bootstrap.servers": self.address, "log_level": 2})

    def create_topic(self, name, partitions, config=None):
        admin = self.admin()
        admin.create_topics([NewTopic(name, partitions, 1, config=config or {})])[name].result(
            DEADLINE_S
        )


class Hayase(Broker):
    clean_exit = 0

    def command(self):
        command = [HAYASE, "serve", "--data-dir", self.data, "--cores", "2"]
        if not any(setting.startswith("listeners=") for setting in self.settings):
            command += ["--listen", self.address]
        return command + [f"--set={setting}" for setting in self.settings]

    def is_ready(self):
        return any("ready" in line for line in self.process.lines())


class Kafka(Broker):
    clean_exit = 143

    def __init__(self, home, settings):
        super().__init__(home, settings)
        kafka_classpath()

    def command(self):
        ports = [self.port, self.controller_port]
        same_cluster = ["env", "KAFKA_CLUSTER_ID=AAAAAAAAAAAAAAAAAAAAQA"]
        return [*same_cluster, ROOT / "ci/kafka", "serve", self.home, *ports, *self.settings]

    def is_ready(self):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return self.admin().list_topics(timeout=DEADLINE_S).brokers
        return False


class Cluster:
    """Three brokers that are all voters, by node id."""

    def __init__(self, kind, home, settings):
        self.nodes = {id: kind(home / str(id), {**settings, "node.id": id}) for id in (1, 2, 3)}
        self.address = ",".join(node.address for node in self.nodes.values())
        voters = (f"{id}@127.0.0.1:{node.controller_port}" for id, node in self.nodes.items())
        self.voters = ",".join(voters)

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            for node in self.nodes.values():
                node.home.mkdir()
                node.settings.append(f"controller.quorum.voters={self.voters}")
                stack.push(node).spawn()
            for node in self.nodes.values():
                node.wait_until_ready()
            self.stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self.stack.close()

    def admin(self):
        live = ",".join(node.address for node in self.nodes.values() if node.process)
        return AdminClient({"bootstrap.servers": live, "log_level": 2})

    def create_topic(self, name, replicas):
        admin = self.admin()
        topic = NewTopic(name, len(replicas), replica_assignment=replicas)
        admin.create_topics([topic])[name].result(DEADLINE_S)
        for partition, ids in enumerate(replicas):
            self.wait_for_partition(name, partition, ids[0], ids)

    def wait_for_partition(self, topic, partition, leader, in_sync):
        """Waits until every running node says so."""

        def is_so(node):
            topics = node.admin().list_topics(timeout=DEADLINE_S).topics
            state = topic in topics and topics[topic].partitions.get(partition)
            return state and (state.leader, sorted(state.isrs)) == (leader, sorted(in_sync))

        what = f"{topic}-{partition} to be led by {leader} with {in_sync} in sync"
        wait_for(what, lambda: all(is_so(node) for node in self.nodes.values() if node.process))

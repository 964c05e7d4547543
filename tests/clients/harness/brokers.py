"""Hayase and Apache Kafka as child processes that keep their address across restarts."""

import contextlib
import shutil

from confluent_kafka.admin import AdminClient, NewTopic
from launcher.node import KafkaNode, Node, hayase_command, kafka_command
from launcher.system import HOST

from .system import DEADLINE_S, HAYASE, free_port, kafka_classpath, wait_for


class Broker:
    def __init__(self, home, settings):
        self.home = home
        self.data = home / "data"
        self.port = free_port()
        self.controller_port = free_port()
        self.address = f"{HOST}:{self.port}"
        self.settings = dict(settings)
        self.node = self.node_type(settings.get("node.id", 1), (HOST, self.port), home / "stdout")
        # pytest shows standard error on a failure.
        self.node.logs_stderr = False

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        try:
            self.node.check_alive()
        finally:
            self.kill()
            shutil.rmtree(self.data, ignore_errors=True)

    @property
    def process(self):
        return self.node.process

    def start(self):
        self.spawn()
        self.wait_until_ready()

    def spawn(self):
        self.node.command = self.command()
        self.node.start()

    def wait_until_ready(self):
        self.node.wait_until_ready()

    def kill(self):
        self.node.kill()

    def stop(self):
        self.node.stop()

    def admin(self):
        return AdminClient({"bootstrap.servers": self.address, "log_level": 2})

    def create_topic(self, name, partitions, config=None):
        admin = self.admin()
        admin.create_topics([NewTopic(name, partitions, 1, config=config or {})])[name].result(
            DEADLINE_S
        )


class Hayase(Broker):
    node_type = Node

    def command(self):
        return hayase_command(HAYASE, self.node.address, self.data, self.settings, cores=2)


class Kafka(Broker):
    node_type = KafkaNode

    def __init__(self, home, settings):
        super().__init__(home, settings)
        kafka_classpath()

    def command(self):
        ports = self.port, self.controller_port
        return kafka_command("AAAAAAAAAAAAAAAAAAAAQA", self.home, *ports, self.settings)

    def wait_until_ready(self):
        super().wait_until_ready()
        wait_for("Kafka's metadata", lambda: self.admin().list_topics(timeout=DEADLINE_S).brokers)


def kind_of_broker(request):
    return Kafka if request.config.getoption("--against-kafka") else Hayase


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
                node.settings["controller.quorum.voters"] = self.voters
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

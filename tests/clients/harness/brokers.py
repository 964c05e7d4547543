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
        self.process = Process(self.command(), self.home / "stdout")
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
    has_acl_api = False

    def command(self):
        command = [HAYASE, "serve", "--data-dir", self.data, "--listen", self.address]
        return command + ["--cores", "2"] + [f"--set={setting}" for setting in self.settings]

    def is_ready(self):
        return any("ready" in line for line in self.process.lines())


class Kafka(Broker):
    clean_exit = 143
    has_acl_api = True

    def __init__(self, home, settings):
        super().__init__(home, settings)
        self.controller_port = free_port()
        kafka_classpath()

    def command(self):
        ports = [self.port, self.controller_port]
        return [ROOT / "ci/kafka", "serve", self.home, *ports, *self.settings]

    def is_ready(self):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return self.admin().list_topics(timeout=DEADLINE_S).brokers
        return False

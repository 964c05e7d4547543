"""A cluster goes from Kafka to Hayase and back, while the same client processes keep working."""

import contextlib
import time
from dataclasses import dataclass
from pathlib import Path

from chaos.check import intact_bytes, records

from . import requests
from .admin import Admin
from .changes import RECREATED, Round
from .check import (
    Description,
    check_producer_ids,
    compare_descriptions,
    differences,
    require_none,
)
from .clients import TIMEOUT_MS, TOPICS, Clients
from .deployment import Deployment, Layout, Programs
from .describe import describe, expected_facts
from .files import replica_logs
from .migrate import Migration
from .queues import Queues


@dataclass(frozen=True)
class Scenario:
    layout: Layout
    # Servers die by SIGKILL, and so does `hayase migrate` at each of its steps.
    crashes: bool = False
    migrations: int = 2


SCENARIOS = {
    "clean": Scenario(Layout(brokers=3, log_dirs=2)),
    "crash": Scenario(Layout(brokers=3, log_dirs=2), crashes=True),
    "controllers": Scenario(
        Layout(brokers=3, log_dirs=2, controllers=3, has_dynamic_quorum=True), migrations=3
    ),
    "single": Scenario(Layout(brokers=1, log_dirs=1, has_dynamic_quorum=True)),
}


def server_settings(brokers: int) -> dict[str, object]:
    return {
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
        "auto.create.topics.enable": "false",
        "min.insync.replicas": min(2, brokers),
        "offsets.topic.replication.factor": brokers,
        "transaction.state.log.replication.factor": brokers,
        "transaction.state.log.min.isr": min(2, brokers),
        "share.coordinator.state.topic.replication.factor": brokers,
        "share.coordinator.state.topic.min.isr": min(2, brokers),
        "group.consumer.session.timeout.ms": TIMEOUT_MS,
        "group.consumer.max.session.timeout.ms": TIMEOUT_MS,
        # So that the metadata is partly in a snapshot, and partly in the log after it.
        "metadata.log.max.record.bytes.between.snapshots": 8192,
        # The machine may be busy.
        "broker.session.timeout.ms": 9000,
        "controller.quorum.fetch.timeout.ms": 4000,
        # The rest only save time and memory.
        "broker.heartbeat.interval.ms": 500,
        "offsets.topic.num.partitions": 3,
        "transaction.state.log.num.partitions": 3,
        "share.coordinator.state.topic.num.partitions": 3,
        "group.share.heartbeat.interval.ms": 500,
        "group.share.min.heartbeat.interval.ms": 500,
        "group.initial.rebalance.delay.ms": 0,
        "group.consumer.heartbeat.interval.ms": 1000,
        "group.consumer.min.heartbeat.interval.ms": 1000,
        "log.cleaner.backoff.ms": 300,
        "log.cleaner.dedupe.buffer.size": 4 << 20,
        "log.index.size.max.bytes": 64 << 10,
        "log.initial.task.delay.ms": 0,
        "log.flush.start.offset.checkpoint.interval.ms": 1000,
        "replica.fetch.backoff.ms": 200,
    }


class Run:
    """With `stays_on_kafka` each migration is only a restart of Kafka, which tests the test."""

    def __init__(
        self, scenario: Scenario, programs: Programs, stays_on_kafka: bool, home: Path
    ) -> None:
        self.scenario, self.stays_on_kafka = scenario, stays_on_kafka
        settings = server_settings(scenario.layout.brokers)
        self.deployment = Deployment(programs, scenario.layout, settings, home)
        self.cluster = self.deployment.cluster
        self.began = time.monotonic()

    def report(self, step: str) -> None:
        print(f"{time.monotonic() - self.began:7.1f} s  {step}", flush=True)

    def perform(self) -> str:
        with contextlib.ExitStack() as stack:
            stack.callback(self.deployment.kill)
            self.deployment.format()
            self.start(is_kafka=True)
            self.clients = Clients(self.deployment, self.admin, stack)
            self.clients.wait_for_progress()
            has_share_groups = self.deployment.programs.is_kafka_4()
            self.queues = Queues(self.deployment, self.admin) if has_share_groups else None
            for round in range(self.scenario.migrations):
                self.live_through_migration(round)
            # The last server, too, must be able to change what it has been given.
            self.change(self.scenario.migrations)
            self.clients.finish()
            if not self.deployment.is_kafka:
                # Only after a clean stop do the segments hold all that the journals did.
                self.deployment.stop()
            require_none("broken promises", self.clients.broken_promises())
            return self.clients.summary()

    def start(self, is_kafka: bool) -> None:
        self.report(f"starting {'Kafka' if is_kafka else 'Hayase'}")
        self.deployment.launch(is_kafka)
        self.cluster.wait_until_whole()
        self.admin = Admin(self.cluster.bootstrap)
        self.report("all replicas are in sync")

    def change(self, round: int) -> None:
        self.report("changing topics, settings, users, ACLs and quotas")
        Round(self.deployment, self.admin, round).perform()

    def live_through_migration(self, round: int) -> None:
        self.change(round)
        if self.queues:
            self.queues.leave_unfinished()
        self.clients.open_transactions()
        before = self.describe(round)
        old_ids = self.new_producer_ids() + self.stored_producer_ids()

        self.migrate(to_kafka=round % 2 == 1)

        self.clients.wait_for_writes()
        after = describe(self.deployment, round)
        if self.stays_on_kafka:
            # Kafka 4.4 can give a topic the settings of its deleted namesake, when it replays both.
            for description in before, after:
                description.facts.pop(f"max.message.bytes of topic {RECREATED}", None)
        require_none("the cluster has changed", compare_descriptions(before, after))
        require_none("producer ids", check_producer_ids(old_ids, self.new_producer_ids()))
        self.report("the cluster is the same; ending the open transactions")
        steps = ["abort", "commit"] if round % 2 else ["commit", "abort"]
        self.clients.step_held_transactions(steps)
        self.clients.wait_for_progress()
        self.clients.check_transactional_offset("java-held")
        if self.queues:
            self.queues.finish()
            self.report("the share groups went on from where they were")

    def describe(self, round: int) -> Description:
        """Also checks a sample, since an empty description would compare equal to another."""
        description = describe(self.deployment, round)
        expected = expected_facts(self.deployment, round)
        sample = {name: fact for name, fact in description.facts.items() if name in expected}
        require_none("changes have not taken effect", differences(expected, sample))
        return description

    def new_producer_ids(self) -> list[int]:
        """One from each broker."""
        addresses = [broker.address for broker in self.deployment.brokers]
        return self.cluster.wait_for(
            "producer ids", lambda: list(map(requests.new_producer_id, addresses))
        )

    def stored_producer_ids(self) -> list[int]:
        logs = [replica_logs(self.deployment, topic, 0)[0] for topic in TOPICS]
        return [record.producer_id for log in logs for record in records(log[: intact_bytes(log)])]

    def migrate(self, to_kafka: bool) -> None:
        deployment = self.deployment
        direction = "to-kafka" if to_kafka else "from-kafka"
        migrations = [
            Migration(deployment.programs.hayase, direction, server)
            for server in deployment.servers
        ]
        if not self.stays_on_kafka:
            migrations[0].check_refuses_running_server()
        self.report("killing every node" if self.scenario.crashes else "stopping every node")
        deployment.check_alive()
        if self.scenario.crashes:
            deployment.kill()
        else:
            deployment.stop()
        if not self.stays_on_kafka:
            self.report(f"hayase migrate {direction}")
            self.convert(migrations)
            if not to_kafka:
                for server in deployment.brokers[:1] + deployment.controllers[:1]:
                    deployment.check_that_kafka_does_not_start(server)
        self.start(is_kafka=to_kafka or self.stays_on_kafka)

    def convert(self, migrations: list[Migration]) -> None:
        first = migrations[0]
        if len(first.server.log_dirs) > 1:
            first.check_refuses_missing_log_dir()
        if self.scenario.crashes:
            self.report(f"killed at each of {first.check_each_interruption()} steps, and resumed")
        for migration in migrations:
            migration.check_dry_run()
            migration.execute(is_interrupted=self.scenario.crashes)

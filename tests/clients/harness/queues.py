"""A share group on a topic of one partition, and workers that do as the test tells them."""

import select
import subprocess
from typing import NamedTuple

from confluent_kafka import Producer
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, ResourceType

from .system import DEADLINE_S, wait_for


class Delivery(NamedTuple):
    offset: int
    count: int
    value: str


class Queue:
    """The topic and the group have the same name. The group starts at the earliest offset."""

    def __init__(self, broker, name, settings):
        self.broker, self.name = broker, name
        broker.create_topic(name, 1)
        entries = [
            ConfigEntry(key, str(value), incremental_operation=AlterConfigOpType.SET)
            for key, value in {"share.auto.offset.reset": "earliest", **settings}.items()
        ]
        group = ConfigResource(ResourceType.GROUP, name, incremental_configs=entries)
        admin = broker.admin()
        admin.incremental_alter_configs([group])[group].result(DEADLINE_S)
        self.producer = Producer({"bootstrap.servers": broker.address, "linger.ms": 1000})
        # Or the first records would wait for the topic's metadata, and be sent one by one.
        wait_for(name, lambda: self.producer.list_topics(name, DEADLINE_S).topics[name].partitions)
        self.values = []

    def write(self, *values):
        """As one batch."""
        for value in values:
            self.producer.produce(self.name, value, f"key {len(self.values)}", partition=0)
            self.values.append(value)
        assert self.producer.flush(DEADLINE_S) == 0


class Workers:
    """The share consumers of one driver, by name."""

    def __init__(self, client, queue, max_records=500, **options):
        options |= {"group": queue.name, "max_records": max_records}
        command = map(str, client.command("share", queue.broker, queue.name, **options))
        self.child = subprocess.Popen(
            list(command), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.child.kill()
        self.child.communicate()

    def order(self, *words):
        print(*words, file=self.child.stdin, flush=True)
        assert select.select([self.child.stdout], [], [], DEADLINE_S)[0], f"{words} stalled"
        assert (answer := self.child.stdout.readline()), f"the driver ended at {words}"
        return [field for field in answer.rstrip("\n").split("\t") if field]

    def poll(self, name):
        rows = (field.split(" ", 2) for field in self.order("poll", name))
        return [Delivery(int(offset), int(count), value) for offset, count, value in rows]

    def take(self, name):
        return wait_for(f"records for {name}", lambda: self.poll(name))

    def acknowledge(self, name, deliveries, choose=lambda _: "accept"):
        """Returns the errors."""
        return self.order("ack", name, *(f"{it.offset}={choose(it)}" for it in deliveries))

    def close(self, name):
        self.order("close", name)

    def work(self, names, until, choose=lambda _: "accept"):
        """Has the workers take turns until `until` holds for all their deliveries."""
        seen = []

        def take_turns():
            for name in names:
                if deliveries := self.poll(name):
                    assert self.acknowledge(name, deliveries, choose) == []
                    seen.extend(deliveries)
            return until(seen)

        wait_for("the workers", take_turns)
        return seen

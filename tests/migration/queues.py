"""Share groups that are left in the middle of their work, and must go on from exactly there."""

import contextlib
from collections.abc import Iterator

from chaos import wire
from confluent_kafka import AcknowledgeType, Message, ShareConsumer
from launcher.system import DEADLINE_S, Failure

from .admin import Admin, Writer, connection
from .deployment import Deployment

TOPIC = "jobs"
# Their states are in different partitions of `__share_group_state`, most of the time.
GROUPS = ["workers-a", "workers-b", "workers-c"]
# What happens to each record of a batch, so that finished records lie between available ones.
OUTCOMES = ["ACCEPT", "RELEASE", "REJECT", "ACCEPT", "RELEASE", "RELEASE", "ACCEPT"]
Delivery = tuple[int | None, int | None]
"""An offset and a delivery count."""


def deliveries(messages: list[Message]) -> list[Delivery]:
    return [(message.offset(), message.delivery_count()) for message in messages]


class Queues:
    def __init__(self, deployment: Deployment, admin: Admin) -> None:
        self.cluster = deployment.cluster
        self.end_offset = 0
        self.owed: list[Delivery] = []
        admin.create_topic(TOPIC, 1, len(deployment.brokers), {})
        for group in GROUPS:
            settings = {"share.auto.offset.reset": "earliest"}
            wire.set_group_settings(deployment.brokers[0].address, group, settings)
        self.cluster.wait_for(TOPIC, lambda: (TOPIC, 0) in self.cluster.wait_until_whole())

    def write(self, count: int) -> list[Delivery]:
        """Writes one batch, and returns its first deliveries."""
        writer = Writer(self.cluster.bootstrap, {"enable.idempotence": True, "linger.ms": 1000})
        writer.producer.list_topics(TOPIC, DEADLINE_S)
        for _ in range(count):
            writer.producer.produce(TOPIC, "job", partition=0)
        writer.flush()
        self.end_offset += count
        return [(offset, 1) for offset in range(self.end_offset - count, self.end_offset)]

    @contextlib.contextmanager
    def worker(self, group: str) -> Iterator[ShareConsumer]:
        settings = {"group.id": group, "share.acknowledgement.mode": "explicit"}
        with ShareConsumer(connection(self.cluster.bootstrap) | settings) as consumer:
            consumer.subscribe([TOPIC])
            yield consumer

    def take(self, consumer: ShareConsumer, outcomes: list[str]) -> list[Delivery]:
        """One poll's records. Those beyond `outcomes` are accepted."""
        messages = self.cluster.wait_for("a share group's records", lambda: list(consumer.poll(1)))
        for message, outcome in zip(messages, outcomes + ["ACCEPT"] * len(messages), strict=False):
            consumer.acknowledge(message, AcknowledgeType[outcome])
        if errors := list(filter(None, consumer.commit_sync().values())):
            raise Failure(f"an acknowledgement failed: {errors[0]}")
        return deliveries(messages)

    def leave_unfinished(self) -> None:
        """Leaves released records, and after them some that were never delivered."""
        batch = self.write(len(OUTCOMES))
        for group in GROUPS:
            with self.worker(group) as consumer:
                require(group, self.take(consumer, OUTCOMES), batch)
        pairs = zip(batch, OUTCOMES, strict=True)
        self.owed = [(offset, 2) for (offset, _), outcome in pairs if outcome == "RELEASE"]
        self.owed += self.write(2)

    def finish(self) -> None:
        """A finished record that came again would come before the last one."""
        for group in GROUPS:
            with self.worker(group) as consumer:
                taken: list[Delivery] = []
                while self.owed[-1][0] not in dict(taken):
                    taken += self.take(consumer, [])
            require(group, taken, self.owed)


def require(group: str, taken: list[Delivery], expected: list[Delivery]) -> None:
    if taken != expected:
        raise Failure(f"{group} got the offsets and delivery counts {taken}, and not {expected}")

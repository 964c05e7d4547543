"""The test's own short-lived librdkafka clients, which prepare and inspect the cluster."""

import logging
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    KafkaError,
    KafkaException,
    Message,
    Producer,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic
from launcher.system import DEADLINE_S, Failure, wait_for

from .check import Fetched

K = TypeVar("K")
# The clients log every refused connection, which is no news here.
SILENT = logging.getLogger(__name__)
SILENT.disabled = True


class Login(NamedTuple):
    user: str
    password: str
    mechanism: str

    def settings(self) -> dict[str, str]:
        return {
            "security.protocol": "SASL_PLAINTEXT",
            "sasl.mechanism": self.mechanism,
            "sasl.username": self.user,
            "sasl.password": self.password,
        }


def connection(bootstrap: str) -> dict[str, Any]:
    backoff = {"retry.backoff.ms": 20, "retry.backoff.max.ms": 100}
    backoff |= {"reconnect.backoff.ms": 20, "reconnect.backoff.max.ms": 100}
    return {"bootstrap.servers": bootstrap, "logger": SILENT, **backoff}


def results(futures: Mapping[K, Future[Any]]) -> dict[K, Any]:
    return {key: future.result(DEADLINE_S) for key, future in futures.items()}


class Writer:
    """A producer whose `flush` fails unless every record was acknowledged."""

    def __init__(self, bootstrap: str, settings: Mapping[str, object]) -> None:
        self.errors: list[KafkaError] = []
        # The offset of each partition's last record.
        self.offsets: dict[tuple[str | None, int | None], int | None] = {}
        self.producer = Producer({**connection(bootstrap), **settings, "on_delivery": self.note})

    def note(self, error: KafkaError | None, message: Message) -> None:
        if error:
            self.errors.append(error)
        self.offsets[message.topic(), message.partition()] = message.offset()

    def flush(self, within_s: int = DEADLINE_S) -> None:
        if (unanswered := self.producer.flush(within_s)) or self.errors:
            raise Failure(f"{unanswered} records got no answer; errors: {self.errors[:3]}")


class Admin:
    def __init__(self, bootstrap: str) -> None:
        self.bootstrap = bootstrap
        self.client = AdminClient(connection(bootstrap))

    def create_topic(
        self, name: str, partitions: int, replicas: int, settings: Mapping[str, str]
    ) -> None:
        topic = NewTopic(name, partitions, replicas, config=dict(settings))
        results(self.client.create_topics([topic], request_timeout=DEADLINE_S))

    def fetch(
        self, partitions: Iterable[tuple[str, int]], isolation: str
    ) -> dict[tuple[str, int], list[Fetched]]:
        """Reads each partition from its start until it first reaches its end."""
        logs: dict[tuple[str, int], list[Fetched]] = {partition: [] for partition in partitions}
        unfinished = set(logs)
        settings = {"group.id": "unused", "enable.auto.commit": False, "check.crcs": True}
        settings |= {"enable.partition.eof": True, "fetch.wait.max.ms": 50}
        consumer = Consumer(connection(self.bootstrap) | settings | {"isolation.level": isolation})

        def has_read_all() -> bool:
            for message in consumer.consume(100_000, 0):
                partition = message.topic() or "", message.partition() or 0
                if not (error := message.error()):
                    place = message.offset() or 0, message.leader_epoch() or 0
                    record = Fetched(*place, message.timestamp()[1], message.key(), message.value())
                    logs[partition].append(record)
                elif error.code() == KafkaError._PARTITION_EOF:
                    unfinished.discard(partition)
                else:
                    raise KafkaException(error)
            return not unfinished

        try:
            consumer.assign([TopicPartition(*partition, OFFSET_BEGINNING) for partition in logs])
            wait_for("the end of every partition", has_read_all)
        finally:
            consumer.close()
        return logs


def visible_topics(address: str, login: Login) -> list[str] | None:
    """The topics that the ACLs let this user describe, or None if the login is refused."""
    errors: list[int] = []
    on_error = {"error_cb": lambda error: errors.append(error.code())}
    client = Producer(connection(address) | login.settings() | on_error)

    def probe() -> tuple[list[str] | None] | None:
        try:
            return (sorted(client.list_topics(timeout=0.3).topics),)
        except KafkaException:
            client.poll(0)
            return (None,) if KafkaError._AUTHENTICATION in errors else None

    return wait_for(f"the outcome of the login of {login.user}", probe)[0]

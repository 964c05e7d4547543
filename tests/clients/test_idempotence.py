"""Idempotent producers whose topic is deleted and created again."""

from confluent_kafka import KafkaError, Message, Producer
from harness.brokers import Cluster
from harness.system import DEADLINE_S, wait_for

SETTINGS = {"auto.create.topics.enable": "false"}
REPLICAS = [[1, 2, 3], [1, 2, 3]]


def test_a_rejection_on_one_partition_is_not_held_against_another(cluster: Cluster) -> None:
    producer = Producer({"bootstrap.servers": cluster.address, "enable.idempotence": True})
    outcomes: dict[str, KafkaError | None] = {}

    def write(partition: int, value: str) -> None:
        def delivered(error: KafkaError | None, _: Message) -> None:
            outcomes[value] = error

        producer.produce("t", value, partition=partition, on_delivery=delivered)

    cluster.create_topic("t", REPLICAS)
    write(0, "before")
    assert producer.flush(DEADLINE_S) == 0

    admin = cluster.nodes[1].admin()
    admin.delete_topics(["t"])["t"].result(DEADLINE_S)
    wait_for("the deletion", lambda: "t" not in admin.list_topics(timeout=DEADLINE_S).topics)
    write(1, "rejected")
    producer.flush(0.05)

    cluster.create_topic("t", REPLICAS)
    write(0, "after")
    write(1, "behind the rejected")
    assert producer.flush(DEADLINE_S) == 0
    assert [outcomes[value] for value in ("before", "after", "behind the rejected")] == [None] * 3

"""The driver for kafka-python."""

import logging
import os

import common
from kafka import KafkaConsumer, KafkaProducer, TopicPartition
from kafka.coordinator.assignors.cooperative_sticky import CooperativeStickyAssignor
from kafka.coordinator.assignors.range import RangePartitionAssignor


def connection(job):
    files = [f"ssl_{name}file" for name in ("ca", "cert", "key")]
    login = [f"sasl_{name}" for name in ("mechanism", "plain_username", "plain_password")]
    security = common.security(job, ["security_protocol", *files, *login])
    return {"bootstrap_servers": job.broker, **security}


def write(job):
    codec = None if job.codec == "none" else job.codec
    producer = KafkaProducer(**connection(job), compression_type=codec, linger_ms=50)
    sent = [
        producer.send(
            job.topic,
            partition=int(job.partition),
            timestamp_ms=record.pop("timestamp"),
            **record,
        )
        for record in common.input_records()
    ]
    for result in sent:
        result.get()
    producer.close()


def poll(consumer):
    records = [r for fetched in consumer.poll(100).values() for r in fetched]
    for r in records:
        common.print_record(r.partition, r.offset, r.timestamp, r.key, r.value, r.headers)
    return len(records)


def connect(job, **settings):
    return KafkaConsumer(
        **connection(job),
        auto_offset_reset="earliest",
        fetch_max_wait_ms=100,
        reconnect_backoff_max_ms=500,
        **settings,
    )


def read(job):
    consumer = connect(job, max_partition_fetch_bytes=int(job.fetch_bytes))
    consumer.assign([TopicPartition(job.topic, p) for p in range(int(job.partitions))])
    left = int(job.count)
    while left > 0:
        left -= poll(consumer)
    consumer.close()


def member(job):
    # The rebalance listener is not told of a cooperative rebalance that adds nothing.
    class Assignor(
        CooperativeStickyAssignor if job.assignor == "cooperative" else RangePartitionAssignor
    ):
        def on_assignment(self, assignment, generation):
            super().on_assignment(assignment, generation)
            common.print_owned(generation, [p.partition for p in assignment.partitions()])

    consumer = connect(
        job,
        group_id=job.group,
        group_instance_id=job.instance,
        partition_assignment_strategy=[Assignor],
        session_timeout_ms=int(job.session_ms),
        heartbeat_interval_ms=300,
        auto_commit_interval_ms=200,
    )
    consumer.subscribe([job.topic])
    # A join that comes before the metadata can stall the client: see docs/compatibility.md.
    consumer.topics()
    for _ in common.until_terminated():
        poll(consumer)
    consumer.close()


class GiveUp(logging.Handler):
    """The client would try a wrong password again for half a minute."""

    def emit(self, record):
        if "SaslAuthenticationFailed" in record.getMessage():
            os._exit(1)


logging.basicConfig(level=logging.WARNING, handlers=[logging.StreamHandler(), GiveUp()])
common.main(write, read, member)

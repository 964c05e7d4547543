"""A topic that is being written to, a group that reads it, and the checks on that group."""

import itertools
import threading
from collections import defaultdict

from confluent_kafka import ConsumerGroupTopicPartitions, KafkaException, Producer

from .clients import KCAT, parse_records
from .system import DEADLINE_S, Process, wait_for

TOPIC = "events"
GROUP = "readers"
PARTITIONS = range(6)
SETTINGS = {
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 1000,
    "offsets.topic.num.partitions": 4,
}


class Feeder:
    """Writes a steady trickle to every partition, and keeps what was acknowledged."""

    def __init__(self, broker):
        broker.create_topic(TOPIC, len(PARTITIONS))
        self.producer = Producer(
            {
                "bootstrap.servers": broker.address,
                "enable.idempotence": True,
                "reconnect.backoff.max.ms": 500,
                "log_level": 2,
            }
        )
        self.acknowledged = {}
        self.errors = []
        self.stopping = threading.Event()
        self.writing = threading.Lock()
        self.thread = threading.Thread(target=self.feed)

    def __enter__(self):
        self.thread.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self.stopping.set()
        self.thread.join()

    def feed(self):
        numbers = itertools.count()
        while not self.stopping.wait(0.1):
            with self.writing:
                for p, number in zip(PARTITIONS, numbers, strict=False):
                    self.producer.produce(TOPIC, str(number), None, p, on_delivery=self.delivered)
                self.producer.poll(0)

    def delivered(self, error, message):
        if error:
            self.errors.append(error)
        else:
            self.acknowledged[message.value().decode()] = (message.partition(), message.offset())

    def flush(self):
        """Returns the (partition, offset) of each value."""
        assert self.producer.flush(DEADLINE_S) == 0
        assert not self.errors
        return self.acknowledged


class Member(Process):
    # Processes with one instance id are one member.
    instance = None

    def records(self):
        """(partition, offset, value) in the order of delivery."""
        return [(p, offset, record.value) for p, offset, record in parse_records(self.lines())]

    def assignments(self):
        """(generation, partitions) for each rebalance."""
        rows = (line.split("\t") for line in self.lines() if line.startswith("owns\t"))
        return [(int(generation), set(map(int, owned.split()))) for _, generation, owned in rows]


class Group:
    def __init__(self, broker, feeder, folder):
        self.broker, self.feeder, self.folder = broker, feeder, folder
        self.members = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for number, member in enumerate(self.members):
            member.kill()
            print(f"member {number}: {len(member.records())} records, {member.assignments()}")

    def start(self, command, kind=Member):
        self.members.append(kind(command, self.folder / f"member-{len(self.members)}"))
        return self.members[-1]

    def join(self, client, session_ms=3000, **options):
        options |= {"group": GROUP, "session_ms": session_ms}
        member = self.start(client.command("member", self.broker, TOPIC, **options))
        member.instance = options.get("instance")
        return member

    def settle(self, *members):
        """Waits until these members share all partitions in one generation, and each of them gets
        new records from all of its own. Returns the generation."""
        read_before = [len(member.records()) for member in members]

        def settled():
            generations, covered = set(), set()
            for member, before in zip(members, read_before, strict=True):
                member.assert_running()
                generation, owned = (member.assignments() or [(None, set())])[-1]
                if not owned or not owned <= {p for p, _, _ in member.records()[before:]}:
                    return None
                generations.add(generation)
                covered |= owned
            return len(generations) == 1 and covered == set(PARTITIONS) and generations.pop()

        return wait_for(f"{len(members)} members to share the partitions", settled)

    def leave(self, member, client):
        if client is not KCAT:
            member.terminate()
            return
        # kcat commits, without printing it, a record that arrives together with its signal.
        with self.feeder.writing:
            self.catch_up()
            member.terminate()

    def catch_up(self):
        """Waits until all that has been written is committed, and returns it."""
        written = self.feeder.flush()
        ends = {p: 1 + max(o for q, o in written.values() if q == p) for p in PARTITIONS}
        assert sum(ends.values()) == len(written), "a record was stored twice"
        wait_for("the group to commit the log ends", lambda: self.committed() == ends)
        return written

    def committed(self):
        admin = self.broker.admin()
        request = [ConsumerGroupTopicPartitions(GROUP)]
        try:
            answer = admin.list_consumer_group_offsets(request)[GROUP].result(DEADLINE_S)
        except KafkaException as error:
            print(error)  # A coordinator that is still loading refuses; callers ask again.
            return {}
        return {p.partition: p.offset for p in answer.topic_partitions}

    def check(self):
        """Ends the writing, lets the group finish, and checks its whole history."""
        self.feeder.stop()
        written = self.catch_up()
        read = {record for member in self.members for record in member.records()}
        assert read == {(p, offset, value) for value, (p, offset) in written.items()}

        owners = defaultdict(set)
        for member in self.members:
            for generation, owned in member.assignments():
                for partition in owned:
                    owners[generation, partition].add(member.instance or member.output.name)
        assert not {key: names for key, names in owners.items() if len(names) > 1}

"""What an operator does to the cluster between two migrations, on Kafka and on Hayase alike.

Each round adds things of its own and removes some from the round before, so that a migration which
brings back an older state is found out.
"""

from collections import Counter
from itertools import count

from chaos import wire
from chaos.check import intact_bytes, records
from confluent_kafka import TopicPartition
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AclBinding,
    AclBindingFilter,
    AclOperation,
    AclPermissionType,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    ResourcePatternType,
    ResourceType,
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialDeletion,
    UserScramCredentialUpsertion,
)

from . import requests
from .admin import Admin, Login, Writer, results
from .deployment import Deployment
from .files import replica_logs
from .requests import GroupOffset

COMPACTED, TRIMMED, RECREATED = "compacted", "trimmed", "re.created-topic"
COMPACTION = {"cleanup.policy": "compact", "segment.ms": "100", "min.cleanable.dirty.ratio": "0"}
IDLE_GROUP = "idle"
BATCH_RECORDS = 20
SCRAM_ITERATIONS = 4096


def login(round: int) -> Login:
    return Login(f"user-{round}", f"secret {round}", f"SCRAM-SHA-{512 if round % 2 else 256}")


def public_topic(round: int) -> str:
    return f"round-{round}"


def mechanism(login: Login) -> ScramMechanism:
    return ScramMechanism[login.mechanism.replace("-", "_")]


def add_user(admin: Admin, login: Login) -> None:
    info = ScramCredentialInfo(mechanism(login), SCRAM_ITERATIONS)
    upsertion = UserScramCredentialUpsertion(login.user, info, login.password.encode())
    results(admin.client.alter_user_scram_credentials([upsertion]))


def acl(user: str, permission: str, resource: str, pattern: str) -> AclBinding:
    """For all operations. A pattern that ends in a dash is a prefix."""
    kind = ResourcePatternType["PREFIXED" if pattern.endswith("-") else "LITERAL"]
    rule = AclOperation.ALL, AclPermissionType[permission]
    return AclBinding(ResourceType[resource], pattern, kind, f"User:{user}", "*", *rule)


class Round:
    def __init__(self, deployment: Deployment, admin: Admin, number: int) -> None:
        self.deployment, self.admin, self.number = deployment, admin, number
        self.cluster = deployment.cluster
        self.address = deployment.brokers[0].address

    def perform(self) -> None:
        self.change_users()
        self.change_quotas()
        self.change_topics()
        self.change_settings()
        # Metadata is applied in order, so a broker that has this topic has all the changes above.
        self.create_topic(public_topic(self.number), 2, {"retention.ms": f"9000000{self.number}"})
        writer = Writer(self.cluster.bootstrap, {"enable.idempotence": True, "linger.ms": 50})
        self.write(writer)
        self.delete_records()
        self.commit_offsets()
        self.compact(writer)

    def create_topic(self, name: str, partitions: int, settings: dict[str, str]) -> None:
        self.admin.create_topic(name, partitions, len(self.deployment.brokers), settings)
        self.cluster.wait_for(name, lambda: (name, 0) in self.cluster.wait_until_whole())

    def change_users(self) -> None:
        """A round's user may see the topics of all rounds, except for that of the first."""
        client, user = self.admin.client, login(self.number).user
        add_user(self.admin, login(self.number))
        rules = [acl(user, "ALLOW", "TOPIC", "round-"), acl(user, "DENY", "TOPIC", public_topic(0))]
        results(client.create_acls(rules))
        if self.number:
            old = login(self.number - 1)
            deletion = UserScramCredentialDeletion(old.user, mechanism(old))
            results(client.alter_user_scram_credentials([deletion]))
            allowed = AclOperation.ANY, AclPermissionType.ALLOW
            resource = ResourceType.TOPIC, "round-", ResourcePatternType.PREFIXED
            rule = AclBindingFilter(*resource, f"User:{old.user}", "*", *allowed)
            results(client.delete_acls([rule]))

    def change_quotas(self) -> None:
        def alter(entity: requests.Entity, key: str, value: float | None) -> None:
            def attempt() -> bool:
                requests.alter_client_quota(self.address, entity, key, value)
                return True

            self.cluster.wait_for(f"a change of {key}", attempt)

        rate = 50_000_000 + self.number
        user = ("user", login(self.number).user)
        alter((user,), "producer_byte_rate", rate)
        alter((("client-id", "reports"), user), "consumer_byte_rate", rate)
        alter((("client-id", None),), "consumer_byte_rate", rate)
        if self.number:
            alter((("user", login(self.number - 1).user),), "producer_byte_rate", None)
        else:
            # Hayase enforces no such quota, and must keep it for the way back.
            alter((("client-id", "reports"),), "request_percentage", 150)

    def change_topics(self) -> None:
        if not self.number:
            self.create_topic(COMPACTED, 1, COMPACTION)
            self.create_topic(TRIMMED, 1, {})
            self.create_topic(RECREATED, 3, {"max.message.bytes": "500000"})
            writer = Writer(self.cluster.bootstrap, {})
            writer.producer.produce(RECREATED, b"deleted with its topic", partition=0)
            writer.flush()
        results(self.admin.client.delete_topics([RECREATED]))
        self.cluster.wait_for(
            "the deletion", lambda: (RECREATED, 0) not in self.cluster.wait_until_whole()
        )
        self.create_topic(RECREATED, 1 + self.number % 2, {})

    def change_settings(self) -> None:
        def alter(kind: ResourceType, name: str, key: str, value: int | None) -> None:
            operation = AlterConfigOpType["DELETE" if value is None else "SET"]
            entry = ConfigEntry(key, str(value or ""), incremental_operation=operation)
            resource = ConfigResource(kind, name, incremental_configs=[entry])
            results(self.admin.client.incremental_alter_configs([resource]))

        value = 2_000_000 + self.number
        alter(ResourceType.TOPIC, TRIMMED, "max.message.bytes", value)
        alter(ResourceType.BROKER, "1", "log.cleaner.delete.retention.ms", 100 * value)
        requests.set_cluster_default(self.address, "message.max.bytes", value)
        if self.number:
            alter(ResourceType.TOPIC, public_topic(self.number - 1), "retention.ms", None)

    def write(self, writer: Writer) -> None:
        for index in range(BATCH_RECORDS):
            value = f"round {self.number} record {index}"
            for topic in TRIMMED, RECREATED, public_topic(self.number):
                writer.producer.produce(topic, value, partition=0)
            writer.producer.produce(COMPACTED, value, f"key {index % (7 - self.number)}")
        writer.producer.produce(COMPACTED, None, f"key {self.number}")
        writer.flush()

    def delete_records(self) -> None:
        """Up to the middle of a batch, so that only the log start offset hides the records."""
        start = log_start_offset(self.number)
        results(self.admin.client.delete_records([TopicPartition(TRIMMED, 0, start)]))

        # Kafka stores the offset a little later, and would itself forget it in a crash.
        def is_checkpointed() -> bool:
            folders = [broker.partition_folder(TRIMMED, 0) for broker in self.deployment.brokers]
            files = [folder.with_name("log-start-offset-checkpoint") for folder in folders]
            return all(f"{TRIMMED} 0 {start}\n" in file.read_text() for file in files)

        if self.deployment.is_kafka:
            self.cluster.wait_for("the checkpoint of the log start offset", is_checkpointed)

    def commit_offsets(self) -> None:
        topic, note = public_topic(self.number), f"committed in round {self.number}"
        epoch = wire.metadata(self.address)[topic, 0].leader_epoch

        def attempt() -> bool:
            group = self.deployment.coordinator(IDLE_GROUP), IDLE_GROUP
            requests.commit_offset(*group, topic, GroupOffset(BATCH_RECORDS // 2, epoch, note))
            start = log_start_offset(self.number)
            requests.commit_offset(*group, TRIMMED, GroupOffset(start, -1, note))
            return True

        self.cluster.wait_for("the commits of the idle group", attempt)

    def compact(self, writer: Writer) -> None:
        """Until every replica has each key once, so that the records can change no more."""

        def is_compacted(log: bytes) -> bool:
            keys = Counter(record.key for record in records(log[: intact_bytes(log)]))
            # Without this key, the round's records may still be in Hayase's journal alone.
            return f"filler {self.number} 0".encode() in keys and set(keys.values()) == {1}

        numbers = count()

        def probe() -> bool:
            # Only a write makes Kafka roll the active segment.
            writer.producer.produce(COMPACTED, b"", f"filler {self.number} {next(numbers)}")
            writer.flush()
            return all(map(is_compacted, replica_logs(self.deployment, COMPACTED, 0)))

        self.cluster.wait_for("compaction", probe)


def log_start_offset(round: int) -> int:
    return BATCH_RECORDS * round + 7

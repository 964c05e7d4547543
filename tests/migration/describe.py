"""Asks a running cluster for all that a migration must preserve."""

from collections.abc import Iterator

from chaos import wire
from confluent_kafka import KafkaException, TopicCollection, TopicPartition
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AclBindingFilter,
    AclOperation,
    AclPermissionType,
    ConfigResource,
    ConfigSource,
    OffsetSpec,
    ResourcePatternType,
    ResourceType,
)
from launcher.system import DEADLINE_S

from . import changes, clients, requests
from .admin import Admin, results, visible_topics
from .check import Description
from .deployment import Deployment

Facts = Iterator[tuple[str, object]]
EARLIEST, LATEST = OffsetSpec.earliest(), OffsetSpec.latest()  # type: ignore[no-untyped-call]
# What a topic inherits is left out, since it depends on the broker that answers.
OWN_SOURCES = {
    ResourceType.TOPIC: [ConfigSource.DYNAMIC_TOPIC_CONFIG],
    ResourceType.BROKER: [
        ConfigSource.DYNAMIC_BROKER_CONFIG,
        ConfigSource.DYNAMIC_DEFAULT_BROKER_CONFIG,
    ],
}


def describe(deployment: Deployment, round: int) -> Description:
    """Asks again while leaders move or coordinators load."""

    def attempt() -> Description:
        try:
            return Survey(deployment, round).description()
        except KafkaException as error:
            with (deployment.home / "describe.log").open("a") as log:
                print(error, file=log)
            raise OSError from error

    return deployment.cluster.wait_for("answers without errors (see describe.log)", attempt)


class Survey:
    def __init__(self, deployment: Deployment, round: int) -> None:
        # A new client, since librdkafka's goes on asking a group's former coordinator.
        self.admin = Admin(deployment.cluster.bootstrap)
        self.brokers, self.client = deployment.brokers, self.admin.client
        self.deployment, self.round = deployment, round
        self.partitions = deployment.cluster.wait_until_whole()
        self.topics = sorted({topic for topic, _ in self.partitions})
        self.external = [p for p in sorted(self.partitions) if not p[0].startswith("__")]
        self.idle = [p for p in self.external if p[0] not in clients.TOPICS]
        self.found = Description()

    def description(self) -> Description:
        for facts in self.identities, self.settings, self.access, self.groups, self.records:
            self.found.facts.update(facts())
        if not self.deployment.is_kafka:
            # Hayase always syncs these topics, and describes that as a setting of theirs.
            for topic in "__consumer_offsets", "__transaction_state", "__share_group_state":
                self.found.facts.pop(f"flush.messages of topic {topic}", None)
        return self.found

    def identities(self) -> Facts:
        cluster = self.client.describe_cluster().result(DEADLINE_S)
        yield "cluster id", cluster.cluster_id
        yield "brokers", sorted((node.id, node.host, node.port) for node in cluster.nodes)
        topics = results(self.client.describe_topics(TopicCollection(self.topics)))
        yield from ((f"id of {name}", str(topic.topic_id)) for name, topic in topics.items())
        for (topic, index), state in self.partitions.items():
            yield f"replicas of {topic}-{index}", state.replicas
            self.found.counters[f"leader epoch of {topic}-{index}"] = state.leader_epoch

    def settings(self) -> Facts:
        # A request may name only one broker.
        batches = [[ConfigResource(ResourceType.BROKER, str(b.id))] for b in self.brokers]
        batches.append([ConfigResource(ResourceType.TOPIC, topic) for topic in self.topics])
        for batch in batches:
            for resource, entries in results(self.client.describe_configs(batch)).items():
                for key, entry in entries.items():
                    if (source := ConfigSource(entry.source)) in OWN_SOURCES[resource.restype]:
                        name = f"{key} of {resource.restype.name.lower()} {resource.name}"
                        yield name, (entry.value, source.name)

    def access(self) -> Facts:
        unnamed: str = None  # type: ignore[assignment]
        resource = ResourceType.ANY, unnamed, ResourcePatternType.ANY
        rule = AclBindingFilter(
            *resource, unnamed, unnamed, AclOperation.ANY, AclPermissionType.ANY
        )
        yield "ACLs", sorted(map(repr, self.client.describe_acls(rule).result(DEADLINE_S)))
        users = self.client.describe_user_scram_credentials()
        assert not isinstance(users, dict)
        for user, found in users.result(DEADLINE_S).items():
            infos = [(i.mechanism.name, i.iterations) for i in found.scram_credential_infos]
            yield f"credentials of {user}", sorted(infos)
        quotas = requests.describe_client_quotas(self.brokers[-1].address)
        yield from ((f"quota {key} of {entity}", value) for (entity, key), value in quotas.items())
        login, last = changes.login(self.round), self.brokers[-1].sasl_address
        for broker in self.brokers:
            yield f"topics visible on {broker}", visible_topics(broker.sasl_address, login)
        yield "login with a wrong password", visible_topics(last, login._replace(password="wrong"))
        if self.round:
            yield "login of a deleted user", visible_topics(last, changes.login(self.round - 1))

    def groups(self) -> Facts:
        def offsets(group: str) -> dict[str, requests.GroupOffset]:
            return requests.group_offsets(self.deployment.coordinator(group), group)

        for partition, committed in offsets(changes.IDLE_GROUP).items():
            yield f"offset of {changes.IDLE_GROUP} in {partition}", committed.offset
            yield f"commit of {changes.IDLE_GROUP} in {partition}", committed
        for name, group in results(self.client.describe_consumer_groups(clients.GROUPS)).items():
            yield f"protocol of {name}", group.type.name
            yield f"members of {name}", [member.member_id for member in group.members]
            for partition, (offset, _, _) in offsets(name).items():
                self.found.counters[f"offset of {name} in {partition}"] = offset

    def records(self) -> Facts:
        for partition, log in self.admin.fetch(self.external, "read_uncommitted").items():
            name = "records of {}-{}".format(*partition)
            if partition in self.idle:
                yield name, log
            else:
                self.found.logs[name] = log
        # The open transactions hold these back.
        held = [p for p in self.external if p[0] == clients.TRANSACTIONS]
        for (topic, index), log in self.admin.fetch(held, "read_committed").items():
            yield f"committed records of {topic}-{index}", log
            leader = self.brokers[self.partitions[topic, index].leader - 1]
            stable = wire.end_offset(leader.address, topic, index, is_stable=True)
            yield f"last stable offset of {topic}-{index}", stable
        for name, spec in ("start", EARLIEST), ("end", LATEST):
            request = {TopicPartition(*partition): spec for partition in self.idle}
            for place, answer in results(self.client.list_offsets(request)).items():
                yield f"log {name} offset of {place.topic}-{place.partition}", answer.offset


def expected_facts(deployment: Deployment, round: int) -> dict[str, object]:
    """A sample of what the changes of this round must have led to."""
    value = str(2_000_000 + round)
    visible = [changes.public_topic(number) for number in range(1, round + 1)]
    return {
        "cluster id": deployment.cluster_id,
        f"max.message.bytes of topic {changes.TRIMMED}": (value, "DYNAMIC_TOPIC_CONFIG"),
        "message.max.bytes of broker 1": (value, "DYNAMIC_DEFAULT_BROKER_CONFIG"),
        "quota consumer_byte_rate of (('client-id', None),)": 50_000_000 + round,
        "topics visible on node 1": visible,
        "login with a wrong password": None,
        f"log start offset of {changes.TRIMMED}-0": changes.log_start_offset(round),
        f"offset of {changes.IDLE_GROUP} in {changes.TRIMMED}-0": changes.log_start_offset(round),
        f"log end offset of {changes.RECREATED}-0": changes.BATCH_RECORDS,
    } | ({"login of a deleted user": None} if round else {})

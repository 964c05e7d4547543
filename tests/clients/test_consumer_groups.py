"""Real clients consume under `group.protocol=consumer`, and groups move to it and back."""

import json
import re
from collections import Counter

import pytest
from harness import groups
from harness.clients import CONFLUENT, JAVA, each_client
from harness.groups import GROUP, TOPIC
from harness.system import HAYASE, kafka_tool, run, table

SETTINGS = groups.SETTINGS | {
    "group.consumer.assignment.interval.ms": 100,
    "group.consumer.heartbeat.interval.ms": 200,
    "group.consumer.min.heartbeat.interval.ms": 200,
}
each_modern_client = each_client(lambda client: client in (JAVA, CONFLUENT))


@each_modern_client
def test_members_by_pattern_and_by_instance_share_a_topic_through_a_restart(client, broker, group):
    by_pattern = group.join(client, protocol="consumer", pattern="^ev.*s")
    static = group.join(client, protocol="consumer", instance="one")
    epoch = group.settle(by_pattern, static)
    static.terminate()
    broker.kill()
    broker.start()
    returned = group.join(client, protocol="consumer", instance="one")

    assert group.settle(by_pattern, returned) == epoch
    assert returned.assignments()[-1] == static.assignments()[-1]
    group.check()


@each_modern_client
def test_a_live_group_moves_to_the_consumer_protocol_and_back(client, broker, group):
    def kind():
        admin = broker.admin()
        [listed] = admin.list_consumer_groups().result().valid
        return listed.type.name

    eager = client is JAVA
    old = group.join(client, session_ms=30_000, assignor="range" if eager else "cooperative")
    group.settle(old)
    new = group.join(client, protocol="consumer")
    group.settle(old, new)
    assert kind() == "CONSUMER"
    new.terminate()
    group.settle(old)
    assert kind() == "CLASSIC"

    group.check()
    assert max(Counter(old.records() + new.records()).values()) == 1, "a record was read twice"


@pytest.mark.hayase_only
def test_our_tools_and_kafkas_read_a_mixed_group_and_its_records(broker, group):
    members = group.join(CONFLUENT, session_ms=30_000), group.join(CONFLUENT, protocol="consumer")
    epoch = group.settle(*members)
    arguments = (
        f"--bootstrap-server {broker.address} --describe --group {GROUP} --members --verbose"
    )
    rows = table(kafka_tool("consumer.group.ConsumerGroupCommand", *arguments.split()))
    assert sorted((row["UPGRADED"], row["#PARTITIONS"]) for row in rows) == [
        ("false", "3"),
        ("true", "3"),
    ]

    segments = ",".join(map(str, broker.data.glob("__consumer_offsets-*/*.log")))
    dump = kafka_tool("DumpLogSegments", "--offsets-decoder", "--files", segments)
    newest = {}
    for key, value in re.findall(r"key: (\{.*\}) payload: (\{.*\})", dump):
        key = json.loads(key)
        newest[int(key["type"]), key["data"].get("memberId")] = json.loads(value)["data"]
    assert newest[3, None]["epoch"] == newest[6, None]["assignmentEpoch"] == epoch
    for row in rows:
        profile, target, holding = (newest[kind, row["CONSUMER-ID"]] for kind in (5, 7, 8))
        assert profile["subscribedTopicNames"] == [TOPIC]
        session_ms = (profile.get("classicMemberMetadata") or {}).get("sessionTimeoutMs")
        assert session_ms == {"false": 30_000, "true": None}[row["UPGRADED"]]
        [wanted], [held] = target["topicPartitions"], holding["assignedPartitions"]
        assert (holding["memberEpoch"], held["partitions"]) == (epoch, wanted["partitions"])
        assert len(held["assignmentEpochs"]) == 3

    described = json.loads(run(HAYASE, "group", "describe", GROUP, "--json", "-b", broker.address))
    assert (described["state"], described["assignor"]) == ("Stable", "uniform")
    assert Counter(p["owner"] for p in described["partitions"]) == {
        row["CONSUMER-ID"]: 3 for row in rows
    }
    tree = run(HAYASE, "cluster", "tree", "-b", broker.address)
    assert all(row["CONSUMER-ID"] in tree for row in rows)

"""Apache Kafka's tools for running a cluster, against three brokers."""

import json
import re

import pytest
from harness.clients import CONFLUENT, Record
from harness.system import kafka_tool, now_ms, table, wait_for

SETTINGS = {"auto.leader.rebalance.enable": "false", "broker.session.timeout.ms": 6000}
REASSIGN = "reassign.ReassignPartitionsCommand"


@pytest.fixture
def tool(cluster):
    def tool(name, arguments):
        return kafka_tool(name, "--bootstrap-server", cluster.address, *arguments.split())

    return tool


def test_reassign_partitions_command(cluster, tool, tmp_path):
    cluster.create_topic("t", [[1]])
    # At the first throttle these take an hour to copy.
    records = [Record(now_ms(), str(n), "x" * 10_000) for n in range(400)]
    CONFLUENT.write(cluster, "t", records, partition=0)
    topics, plan = tmp_path / "topics.json", tmp_path / "plan.json"
    topics.write_text(json.dumps({"version": 1, "topics": [{"topic": "t"}]}))
    generated = tool(REASSIGN, f"--generate --topics-to-move-json-file {topics} --broker-list 2")
    plan.write_text(generated.strip().splitlines()[-1])
    assert json.loads(plan.read_text())["partitions"][0]["replicas"] == [2]

    def reassign(arguments):
        return tool(REASSIGN, f"--reassignment-json-file {plan} {arguments}")

    assert "throttle limit was set to 1024 B/s" in reassign("--execute --throttle 1024")
    assert re.search(
        r"t-0: replicas: (1,2|2,1)\. adding: 2\. removing: 1", tool(REASSIGN, "--list")
    )
    assert "t-0 is still in progress" in reassign("--verify")
    assert "Successfully cancelled" in reassign("--cancel --preserve-throttles")
    cluster.wait_for_partition("t", 0, leader=1, in_sync=[1])

    reassign("--execute --throttle 1024")
    reassign("--execute --additional --throttle 100000000")
    cluster.wait_for_partition("t", 0, leader=2, in_sync=[2])
    verified = reassign("--verify")
    assert "t-0 is completed" in verified
    assert "Clearing topic-level throttles on topic t" in verified
    assert "throttled" not in tool("ConfigCommand", "--topic t --describe")
    assert "throttled" not in tool("ConfigCommand", "--entity-type brokers --describe")
    assert CONFLUENT.read(cluster, "t", 1, len(records)) == [list(enumerate(records))]
    wait_for("the old replica to go", lambda: not (cluster.nodes[1].data / "t-0").exists())


def test_leader_election_command(cluster, tool):
    def elect(kind, partitions="--topic t --partition 0"):
        return tool("LeaderElectionCommand", f"--election-type {kind} {partitions}")

    cluster.create_topic("t", [[1, 2]])
    assert "already elected" in elect("preferred")
    cluster.nodes[1].stop()
    cluster.nodes[1].start()
    cluster.wait_for_partition("t", 0, leader=2, in_sync=[1, 2])
    assert "(PREFERRED) for partitions t-0" in elect("preferred", "--all-topic-partitions")
    cluster.wait_for_partition("t", 0, leader=1, in_sync=[1, 2])

    # Node 2 misses a record, and a majority of the voters is up whenever a node stops.
    kept, lost = (Record(now_ms(), "key", value) for value in ("kept", "lost"))
    CONFLUENT.write(cluster, "t", [kept], partition=0)
    cluster.nodes[2].stop()
    cluster.wait_for_partition("t", 0, leader=1, in_sync=[1])
    CONFLUENT.write(cluster, "t", [lost], partition=0)
    cluster.nodes[1].stop()
    cluster.nodes[2].start()
    cluster.wait_for_partition("t", 0, leader=-1, in_sync=[])
    assert "(UNCLEAN) for partitions t-0" in elect("unclean")
    cluster.wait_for_partition("t", 0, leader=2, in_sync=[2])
    assert tool("GetOffsetShell", "--topic t").split() == ["t:0:1"]


def test_metadata_quorum_command(cluster, tool):
    lines = tool("MetadataQuorumCommand", "describe --status").splitlines()
    status = dict(re.split(r":\s+", line, maxsplit=1) for line in lines)
    assert status["ClusterId"] == cluster.admin().list_topics().cluster_id
    assert sorted(voter["id"] for voter in json.loads(status["CurrentVoters"])) == [1, 2, 3]
    assert json.loads(status["CurrentObservers"]) == []
    assert int(status["HighWatermark"]) > 0

    rows = table(tool("MetadataQuorumCommand", "describe --replication"))
    assert sorted(row["Status"] for row in rows) == ["Follower", "Follower", "Leader"]
    assert all(int(row["LogEndOffset"]) > 0 for row in rows)

"""`hayase produce` and `hayase consume` beside other clients."""

import json
import os
import pty
import random
import select
import subprocess

import pytest
from harness import groups
from harness.clients import CODECS, CONFLUENT, JAVA, NULL, Record
from harness.groups import GROUP, PARTITIONS, TOPIC, Member
from harness.system import DEADLINE_S, HAYASE, now_ms, run, wait_for

SETTINGS = groups.SETTINGS


def test_keys_go_to_the_same_partitions_as_from_javas_producer(broker):
    # Not a power of two, so that masking a negative hash differs from negating it.
    partitions, letters = 7, random.Random(2)
    keys = ["".join(letters.choices("abcXYZ019é早", k=1 + n % 23)) for n in range(500)]
    broker.create_topic("keys", partitions)
    JAVA.write(broker, "keys", [Record(now_ms(), key, "java") for key in keys])
    lines = "".join(f"{key}:hayase\n" for key in keys)
    run(HAYASE, "produce", "keys", "-b", broker.address, "--key-separator", ":", stdin=lines)

    for rows in CONFLUENT.read(broker, "keys", partitions, 2 * len(keys)):
        from_java = [record.key for _, record in rows if record.value == "java"]
        assert from_java
        assert [record.key for _, record in rows if record.value == "hayase"] == from_java


def test_java_reads_what_hayase_produce_wrote_with_each_codec(broker):
    broker.create_topic("codecs", 1)
    # Longer than one block of lz4 or snappy.
    value = "rapids " * 20_000
    for codec in CODECS:
        options = ["-K", ":", "--empty-is-null", "-H", f"codec={codec}", "--compression", codec]
        run(HAYASE, "produce", "codecs", "-b", broker.address, *options, stdin=f"a:{value}\nb:\n")

    [rows] = JAVA.read(broker, "codecs", 1, 2 * len(CODECS))
    assert [record[1:] for _, record in rows] == [
        (*pair, f"codec={codec}") for codec in CODECS for pair in [("a", value), ("b", NULL)]
    ]


def test_blank_lines_at_the_end_of_typed_input_are_no_records(broker):
    broker.create_topic("typed", 1)
    ours, theirs = pty.openpty()
    os.write(ours, b"one\n\ntwo\n\n\n\x04")
    command = [HAYASE, "produce", "typed", "-b", broker.address]
    subprocess.run(command, stdin=theirs, timeout=DEADLINE_S, check=True)
    os.close(ours)
    os.close(theirs)
    assert run(HAYASE, "consume", "typed", "-e", "-b", broker.address) == "one\n\ntwo\n"


def test_only_a_terminal_is_shown_progress(broker):
    broker.create_topic("slow", 1)
    command = [HAYASE, "produce", "slow", "-b", broker.address]
    ours, theirs = pty.openpty()
    pipe, terminal = subprocess.PIPE, {**os.environ, "TERM": "xterm"}
    with (
        subprocess.Popen(command, stdin=pipe, stderr=pipe, env=terminal) as piped,
        subprocess.Popen(command, stdin=pipe, stderr=theirs, env=terminal),
    ):
        shown = b""
        while shown.count(b"Producing: 0 records") < 5:
            assert select.select([ours], [], [], DEADLINE_S)[0], shown
            shown += os.read(ours, 4096)
        assert piped.communicate(timeout=DEADLINE_S)[1] == b""
    os.close(ours)
    os.close(theirs)


class HayaseMember(Member):
    def records(self):
        return [(r["partition"], r["offset"], r["value"]) for r in map(json.loads, self.lines())]


@pytest.mark.parametrize("leads", [True, False], ids=["as-leader", "as-follower"])
def test_hayase_consume_shares_a_group_with_java_and_librdkafka(leads, broker, group):
    def join_hayase():
        command = [HAYASE, "consume", TOPIC, "-b", broker.address, "--group", GROUP, "--json"]
        return group.start(command, HayaseMember)

    # The first member to join is the one that assigns.
    first = join_hayase() if leads else group.join(JAVA, session_ms=30_000)
    wait_for("the first member to read", first.records)
    second = group.join(JAVA, session_ms=30_000) if leads else join_hayase()
    hayase, java = (first, second) if leads else (second, first)
    librdkafka = group.join(CONFLUENT, session_ms=30_000)
    admin = broker.admin()

    def shares():
        described = admin.describe_consumer_groups([GROUP])[GROUP].result(DEADLINE_S)
        return [len(member.assignment.topic_partitions) for member in described.members]

    wait_for("three equal shares", lambda: shares() == [2, 2, 2])
    members = (hayase, java, librdkafka)
    before = [len(member.records()) for member in members]

    def read_since():
        pairs = zip(members, before, strict=True)
        return sorted(p for m, count in pairs for p in {p for p, _, _ in m.records()[count:][-8:]})

    wait_for("each partition to be read by one member", lambda: read_since() == list(PARTITIONS))
    assert hayase.terminate() == 0
    group.settle(java, librdkafka)
    group.check()

"""TLS, SASL, ACLs and quotas: through real clients, Kafka's tools and our own command line."""

import json
import os
import pty
import select
import subprocess
import termios

import pytest
from harness.clients import (
    CONFLUENT,
    FRANZ_GO,
    JAVA,
    KAFKA_PYTHON,
    KAFKAJS,
    KCAT,
    Record,
    each_client,
)
from harness.secured import PASSWORDS, Door
from harness.system import DEADLINE_S, HAYASE, failure_of, kafka_tool, now_ms, run, wait_for

pytestmark = pytest.mark.xdist_group("security")


@pytest.fixture
def hayase(tmp_path):
    """The command that runs `line` through a door."""
    return lambda door, line, more="": [HAYASE, *line.split(), *door.flags(tmp_path, more)]


def write(client, secured, door, topic):
    """Some of the values fill several TLS records."""
    secured.broker.create_topic(topic, 1)
    values = [f"{n}:" + "rapids " * (n * 1500) for n in range(5)]
    records = [Record(now_ms(), "key", value) for value in values]
    client.write(door, topic, records, partition=0, **door.options)
    return values


@each_client()
def test_writes_and_reads_with_scram_over_tls(client, secured):
    door, topic = secured.login(), f"open-{client.name}"
    values = write(client, secured, door, topic)
    [rows] = client.read(door, topic, 1, len(values), **door.options)
    assert [record.value for _, record in rows] == values


@pytest.mark.parametrize(
    ("client", "way"),
    [
        *[(client, "PLAIN") for client in (KCAT, FRANZ_GO, KAFKAJS)],
        *[(client, "SCRAM-SHA-256") for client in (CONFLUENT, KAFKA_PYTHON)],
        *[(client, "certificate") for client in (JAVA, CONFLUENT, FRANZ_GO)],
    ],
    ids=lambda each: getattr(each, "name", each),
)
def test_other_ways_in_serve_that_client_and_ours(client, way, secured, hayase):
    door = secured.certified() if way == "certificate" else secured.login(mechanism=way)
    topic = f"open-{client.name}-{way}"
    values = write(client, secured, door, topic)
    assert run(*hayase(door, f"consume {topic} --exit-at-end")).splitlines() == values


def refusal(client, door, topic):
    command = client.command("write", door, topic, codec="none", partition=0, **door.options)
    return failure_of(*command, stdin="0\tkey\tvalue\t\n").lower()


@each_client()
def test_a_wrong_password_is_reported_as_that(client, secured):
    assert "authentication" in refusal(client, secured.login(password="guess"), "open-never")


@each_client(lambda client: client in (CONFLUENT, FRANZ_GO))
def test_a_topic_without_an_acl_is_refused(client, secured):
    topic = f"closed-{client.name}"
    secured.broker.create_topic(topic, 1)
    assert "authorization" in refusal(client, secured.login(), topic)
    assert secured.manage(f"consume {topic} --exit-at-end") == ""


def test_kafkas_acl_tool_and_ours_see_the_same(secured, tmp_path):
    def tool(line):
        return kafka_tool("AclCommand", *secured.login("admin").flags(tmp_path), *line.split())

    def listed(user):
        acls = json.loads(secured.manage(f"acl list --principal {user} --json"))
        return [acl | {"principal": None} for acl in acls]

    roles = "--producer --consumer --topic t --group g --transactional-id x"
    tool(f"--add --allow-principal User:theirs {roles}")
    secured.manage(f"acl add --allow ours {roles}")
    wait_for(
        "the same ACLs", lambda: len(listed("ours")) == 7 and listed("ours") == listed("theirs")
    )
    tool("--remove --force --allow-principal User:ours --operation Read --group g")
    secured.manage("acl remove --allow theirs")
    wait_for("the removals", lambda: len(listed("ours")) == 6 and not listed("theirs"))
    shown = tool("--list --topic t")
    assert (shown.count("User:ours"), shown.count("User:theirs")) == (4, 0)


def test_kafkas_config_tool_makes_a_user_and_a_quota_that_our_client_obeys(
    secured, hayase, tmp_path
):
    def tool(line):
        flags = [*secured.login("admin").flags(tmp_path), "--user", "dave"]
        return kafka_tool("ConfigCommand", *flags, *line.split())

    tool("--alter --add-config SCRAM-SHA-512=[iterations=5000,password=dave-secret]")
    tool("--alter --add-config producer_byte_rate=1000")
    described = tool("--describe")
    assert "SCRAM-SHA-512=iterations=5000" in described and "producer_byte_rate=1000" in described
    assert "dave-secret" not in described

    secured.manage("acl add --allow dave --producer --topic metered")
    secured.broker.create_topic("metered", 1)
    # The second batch waits for the first, which is worth minutes of the quota.
    produce = hayase(secured.login("dave", password="dave-secret"), "produce metered --timeout 5s")
    assert "a quota holds this client back" in failure_of(
        *produce, stdin=("x" * 300_000 + "\n") * 2
    )


def test_our_client_says_what_is_wrong_with_its_settings(secured, hayase):
    plain, alice = secured.broker.address, secured.login()
    by_name = Door(secured.sasl.replace("127.0.0.1", "localhost"), alice.options)
    for door, expected in [
        (secured.login(password="guess-" + PASSWORDS["alice"]), "cannot log in as alice"),
        (secured.login("nobody", "PLAIN", password="x"), "cannot log in as nobody"),
        (secured.login(ca=secured.home / "stranger.crt"), "ssl.truststore.location"),
        (secured.login(ca=secured.home / "missing.crt"), "missing.crt"),
        (by_name, "subject alternative names"),
        (secured.login(ca=None), "speaks TLS"),
        (Door(secured.sasl, {"ca": secured.ca}), "needs SASL"),
        (Door(secured.mutual, {"ca": secured.ca}), "certificate"),
        (Door(plain, alice.options), "security.protocol"),
        (Door(plain, alice.options | {"ca": None}), "has no SASL"),
    ]:
        # A retry would outlast the test's patience.
        message = failure_of(*hayase(door, "topic list --timeout 1h"))
        assert expected in message and PASSWORDS["alice"] not in message
    run(*hayase(by_name, "topic list", "ssl.endpoint.identification.algorithm=\n"))

    for line in "produce closed", "consume closed", "topic create closed", "user list", "acl list":
        message = failure_of(*hayase(alice, f"{line} --timeout 1h"), stdin="line\n")
        assert "authorization failed" in message


def test_without_a_truststore_the_systems_authorities_are_trusted(secured, tmp_path):
    file, lines = tmp_path / "client.properties", secured.login().properties().splitlines(True)
    kept = [line for line in lines if "truststore" not in line]
    file.write_text("".join([f"bootstrap.servers={secured.sasl}\n", *kept]))
    command = [HAYASE, "topic", "list", "--command-config", file]
    run("env", f"SSL_CERT_FILE={secured.ca}", *command)
    stranger = secured.home / "stranger.crt"
    assert "TLS failed" in failure_of("env", f"SSL_CERT_FILE={stranger}", *command)


@pytest.mark.parametrize("flags", ["--consume group", "--acks 0 --topic open-bench"])
def test_the_load_generator_gets_every_record_through_tls(flags, secured, hayase, tmp_path):
    # A broker drops unacknowledged writes that it reads after their session has ended.
    door = secured.certified() if "acks" in flags else secured.login("admin")
    sizes = "--partitions 2 --consumers 1 --warmup 0s --duration 30s --max-bytes 24MiB"
    result = tmp_path / "result.json"
    run(*hayase(door, f"bench bulk {sizes} {flags} --json {result}"))
    report = json.loads(result.read_text())
    assert report["records_consumed"] == report["records_acked"] > 20_000
    assert PASSWORDS["admin"] not in result.read_text()


def on_a_terminal(command, *answers):
    """What the terminal shows. Each answer is typed once it has been asked for, without echo."""
    ours, theirs = pty.openpty()
    shown = b""
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as child:
        try:
            for prompt, answer in answers:
                while prompt not in shown:
                    assert select.select([ours], [], [], DEADLINE_S)[0], shown
                    shown += os.read(ours, 4096)
                wait_for("no echo", lambda: not termios.tcgetattr(theirs)[3] & termios.ECHO)
                os.write(ours, answer)
            assert child.wait(DEADLINE_S) == 0
        finally:
            child.kill()
    os.write(theirs, b"\0")
    while not shown.endswith(b"\0"):
        shown += os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
    return shown[:-1]


def test_a_password_is_asked_for_twice_and_not_shown(secured, hayase):
    answers = [(prompt, b"typed-secret\n") for prompt in (b"Password: ", b"Again: ")]
    shown = on_a_terminal(hayase(secured.login("admin"), "user create erin"), *answers)
    assert b"Created user erin" in shown and b"typed-secret" not in shown
    run(*hayase(secured.login("erin", password="typed-secret"), "topic list"))


def test_a_record_cannot_steer_a_terminal_but_reaches_a_pipe_whole(secured, hayase):
    secured.broker.create_topic("open-escapes", 1)
    run(*hayase(secured.login(), "produce open-escapes"), stdin="a\tb\x1b[2J\n")
    consume = hayase(secured.login(), "consume open-escapes --exit-at-end")
    assert run(*consume) == "a\tb\x1b[2J\n"
    assert on_a_terminal(consume) == b"a\tb\\u{1b}[2J\r\n"

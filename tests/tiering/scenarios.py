"""The scenarios. Each gets an empty bucket, and returns what it saw."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from chaos.check import check_log
from chaos.load import PARTITIONS, TOPIC, Driver, java_driver
from confluent_kafka.admin import ConfigResource  # type: ignore[attr-defined]
from launcher.system import Failure, now_ms
from migration.admin import results
from migration.check import require_none

from . import kafka_tools
from .deployment import PROMPT_S, TOPIC_SETTINGS, Deployment, Site, Topic
from .proxy import Fault
from .store import ACCESS_KEY, SECRET_KEY

ERRORS = "hayase_remote_errors_total"
SECOND_PART = r"PUT .*partNumber=2\b"
# A multipart upload is interrupted before each of these requests.
UPLOAD_STEPS = {
    "a part": SECOND_PART,
    "its completion": r"POST .*uploadId=",
    "an index": r"PUT .*\.timeindex$",
    "its verification": r"GET .*\.log$",
    "the manifest": r"PUT .*manifest\.json$",
    "the manifest's verification": r"GET .*manifest\.json$",
}
READ_FAULTS = [Fault.DELAY, Fault.HANG, Fault.BUSY, Fault.FORBID, Fault.CUT, Fault.FLIP_READS]


def say(text: str) -> None:
    print(f"  {text}", flush=True)


@contextlib.contextmanager
def failing(cluster: Deployment, fault: Fault, pattern: str = "") -> Iterator[Callable[[], None]]:
    """Gives a function that waits until a request has met the fault, and any failure is counted."""
    errors = cluster.metric(ERRORS)
    with cluster.site.proxy.failing(fault, pattern) as rule:

        def wait_until_met() -> None:
            cluster.wait_for(f"a request to the store that {fault.value}", lambda: rule.hits)
            if fault not in (Fault.DELAY, Fault.HANG):
                cluster.wait_for(f"{ERRORS} to rise", lambda: cluster.metric(ERRORS) > errors)

        yield wait_until_met


def upload_through(topic: Topic, fault: Fault) -> None:
    """Writes go on, and stay on disk until the store works again."""
    cluster, before = topic.cluster, topic.tiers()
    with failing(cluster, fault) as wait_until_met:
        topic.write(1.1)
        wait_until_met()
        topic.write(0.1)
        if fault is Fault.DELAY:
            topic.wait_until_tiered()
        elif (now := topic.tiers())[:3] != before[:3]:
            raise Failure(f"the store {fault.value}, yet the tiers went from {before} to {now}")
        elif not topic.lag_bytes():
            raise Failure(f"the store {fault.value}, yet the metrics show no lag")
    topic.wait_until_tiered()
    cluster.wait_for("the lag to return to 0", lambda: not topic.lag_bytes())


def read_through(topic: Topic, fault: Fault) -> None:
    """A consumer waits for the store, and gets neither an error nor a wrong record."""
    with ThreadPoolExecutor(1) as pool:
        with failing(topic.cluster, fault, r"GET .*\.log$") as wait_until_met:
            reading = pool.submit(topic.check_with_librdkafka)
            wait_until_met()
            if fault is Fault.DELAY:
                reading.result()
        reading.result()


def check_log_and_settings(cluster: Deployment, *warnings: str) -> None:
    """The log has these warnings. Neither it nor DescribeConfigs has a credential."""
    broker = ConfigResource(ConfigResource.Type.BROKER, "1")
    [settings] = results(cluster.admin.client.describe_configs([broker])).values()
    if not settings["remote.log.storage.url"].value:
        raise Failure("DescribeConfigs lacks the store's URL")
    described = "\n".join(f"{name}={entry.value}" for name, entry in settings.items())
    for name, text in ("the log", cluster.logged()), ("DescribeConfigs", described):
        if found := re.search(f".*({ACCESS_KEY}|{SECRET_KEY}|Signature=|panicked at).*", text):
            raise Failure(f"{name} has {found[0]}")
    for warning in warnings:
        if not re.search(f"WARN.*{warning}", cluster.logged()):
            raise Failure(f"the log has no warning like `{warning}`")


@contextlib.contextmanager
def interrupted_upload(topic: Topic, pattern: str) -> Iterator[None]:
    with failing(topic.cluster, Fault.HANG, pattern) as wait_until_met:
        # Replicas roll at different offsets, so a new leader's first upload may be a small one.
        topic.write(1.1 if len(topic.cluster.nodes) == 1 else 2.1)
        wait_until_met()
        if pattern == SECOND_PART:
            uploads = topic.cluster.site.bucket.unfinished_uploads
            topic.cluster.wait_for("a stored part", lambda: any(parts for _, parts in uploads()))
        yield


def short(site: Site) -> str:
    cluster = Deployment(site, "node", 1)
    topic = Topic.create(cluster, "events")
    upload_through(topic, Fault.FORBID)
    upload_through(topic, Fault.FLIP_WRITES)
    with interrupted_upload(topic, SECOND_PART):
        cluster.kill()
    cluster.restart()
    topic.wait_until_tiered()
    topic.wait_until_swept()
    read_through(topic, Fault.FLIP_READS)
    topic.check_with_java()
    kafka_tools.check_offsets(topic)
    check_log_and_settings(cluster, "cannot upload .*403", "cannot download from events-0")
    outcome = f"{len(topic.logs[0])} records were read from {topic.tiers()}"
    topic.delete()
    topic.wait_until_removed()
    return outcome


def faults(site: Site) -> str:
    cluster = Deployment(site, "node", 3)
    cluster.create_topic(TOPIC, PARTITIONS, *TOPIC_SETTINGS, "segment.ms=2000")
    settings = ["group.id=live", "auto.offset.reset=earliest"]
    live = Driver("java", java_driver(), cluster.bootstrap, site.home, 250, settings)
    site.stack.callback(live.kill)
    cluster.wait_for("the first read", lambda: all(live.poll().reads))
    began_ms, topic = now_ms(), Topic.create(cluster, "events")
    for fault in Fault:
        say(f"uploads, while the store {fault.value}")
        upload_through(topic, fault)
        # The segment that was just uploaded is not in the cache.
        if fault in READ_FAULTS:
            say(f"downloads, while the store {fault.value}")
            read_through(topic, fault)
    topic.check_with_java()
    topic.wait_until_swept(allows_empty_uploads=True)
    check_log_and_settings(cluster, "cannot upload", "cannot download from events-0")

    live.stop_writing()
    cluster.wait_for("the outcome of every send", live.is_done)
    history = live.history
    require_none("Java's producer failed", history.failures)
    logs = cluster.admin.fetch([(TOPIC, index) for index in range(PARTITIONS)], "read_committed")
    for (_, index), log in logs.items():
        values = [(record.offset, (record.value or b"").decode().strip()) for record in log]
        require_none(f"{TOPIC}-{index}", check_log(index, values, [history]))
    acks = [ack for acks in history.acks for ack in acks if ack.sent_ms > began_ms]
    if (longest_ms := max(ack.acked_ms - ack.sent_ms for ack in acks)) > PROMPT_S * 1000:
        raise Failure(f"Java's producer waited {longest_ms} ms")
    return f"of {len(acks)} records beside the faults, the slowest took {longest_ms} ms"


def crashes(site: Site) -> str:
    cluster = Deployment(site, "node", 3)
    topic = Topic.create(cluster, "events")
    for step, pattern in UPLOAD_STEPS.items():
        say(f"kill -9 of the leader, before {step}")
        with interrupted_upload(topic, pattern):
            (leader := topic.leader()).kill()
        topic.wait_until_tiered()
        topic.wait_until_swept()
        cluster.start([leader])
        cluster.wait_until_whole()

    def stop_leader() -> float:
        leader, began = topic.leader(), time.monotonic()
        leader.stop(PROMPT_S)
        seconds = time.monotonic() - began
        cluster.start([leader])
        return seconds

    say("a stop, while an upload hangs")
    with interrupted_upload(topic, SECOND_PART):
        stops = [stop_leader()]
    cluster.wait_until_whole()
    topic.wait_until_tiered()
    topic.wait_until_swept()
    say("a stop, while a download hangs")
    with ThreadPoolExecutor(1) as pool:
        with failing(cluster, Fault.HANG, r"GET .*\.log$") as wait_until_met:
            reading = pool.submit(topic.check_with_librdkafka)
            wait_until_met()
            stops.append(stop_leader())
        reading.result()
    topic.check_with_java()

    say("a deletion during an upload, and then kill -9 of all while the store is down")
    cluster.wait_until_whole()
    with interrupted_upload(topic, SECOND_PART), site.proxy.failing(Fault.BUSY):
        topic.delete()
        cluster.restart()
        cluster.wait_for("a failed removal", lambda: cluster.metric(ERRORS))
    topic.wait_until_removed()
    check_log_and_settings(cluster, "cannot remove the objects of the deleted topic events")
    return f"the slowest stop took {max(stops):.1f} s"


def restore(site: Site) -> str:
    old = Deployment(site, "old", 1)
    # The bucket must come to describe the topic, although the store loses the first attempt.
    with site.proxy.failing(Fault.DROP) as rule:
        topic = Topic.create(old, "events", 2)
        old.wait_for("the first objects", lambda: len(set(rule.hits)) >= 2)
    for segments, is_aborted in (0.7, False), (0.6, True), (0.5, None), (0.1, True), (0.5, False):
        topic.write(segments, is_aborted)
    topic.wait_until_tiered()
    topic.check_with_librdkafka()
    kafka_tools.check_offsets(topic)
    kafka_tools.check_dump(topic, site.home / "downloaded")
    ends = [topic.tiers(partition).remote_end for partition in topic.partitions]
    old.kill()

    old_objects = site.bucket.sizes()
    new = Deployment(site, "new", 3)
    uploaded = [
        [it for it in log if it[0] < end] for log, end in zip(topic.logs, ends, strict=True)
    ]
    topic = Topic(new, topic.name, uploaded)
    say("reading from the old objects")
    with site.proxy.failing(Fault.FULL):
        new.command("topic", "restore", topic.name, "--replication-factor=3")
        topic.check_with_librdkafka()
        topic.write(0.1)
    if (found := [topic.tiers(partition)[:3] for partition in topic.partitions]) != [
        (0, end, end) for end in ends
    ]:
        raise Failure(f"the restored partitions have the tiers {found}, after uploads to {ends}")

    say("reading without the old objects")
    topic.write(1.1)
    copied = "no longer needs the objects that it was restored from"
    new.wait_for("the copies", lambda: new.logged().count(copied) >= len(ends))
    if not old_objects.items() <= site.bucket.sizes().items():
        raise Failure("the restore has changed the old objects")
    for key in old_objects:
        site.bucket.delete(key)
    topic.wait_until_tiered()
    new.restart()
    topic.check_with_librdkafka()
    topic.wait_until_swept(allows_empty_uploads=True)
    check_log_and_settings(new)
    return f"the partitions came back up to the offsets {ends}"


SCENARIOS = {scenario.__name__: scenario for scenario in (short, faults, crashes, restore)}

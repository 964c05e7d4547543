"""Real clients consume in groups while members come and go and the broker restarts."""

from itertools import dropwhile

from harness import groups
from harness.clients import CLIENTS, JAVA, KAFKA_GO, KAFKAJS, KCAT, each_client
from harness.groups import PARTITIONS
from harness.system import wait_for

SETTINGS = groups.SETTINGS


@each_client()
def test_nothing_is_skipped_while_members_and_the_broker_come_and_go(client, broker, group):
    stays, leaves, dies = (group.join(client) for _ in range(3))
    group.settle(stays, leaves, dies)
    group.leave(leaves, client)
    group.settle(stays, dies)
    dies.kill()
    group.settle(stays)

    wait_for("commits", lambda: sum(o > 0 for o in group.committed().values()) == len(PARTITIONS))
    before = wait_for("the committed offsets", group.committed)
    broker.kill()
    broker.start()
    late = group.join(client)
    group.settle(stays, late)

    group.check()
    assert all(offset >= before[partition] for partition, offset, _ in late.records())


@each_client(lambda client: client.cooperative)
def test_a_cooperative_rebalance_moves_only_what_it_must(client, group):
    options = {"assignor": "cooperative", "session_ms": 30_000}
    first = group.join(client, **options)
    group.settle(first)
    second = group.join(client, **options)
    group.settle(first, second)
    _, kept = first.assignments()[-1]
    group.leave(second, client)
    group.settle(first)

    group.check()
    assert len(kept) == len(PARTITIONS) // 2
    # A leader that joins before it has the topic's metadata starts with an empty assignment.
    history = list(dropwhile(lambda assignment: not assignment[1], first.assignments()))
    for partition in kept:
        assert all(partition in owned for _, owned in history)
        offsets = [offset for p, offset, _ in first.records() if p == partition]
        assert offsets == list(range(len(offsets)))


@each_client(lambda client: client.static)
def test_a_static_member_comes_back_without_a_rebalance(client, group):
    def join(instance):
        return group.join(client, instance=instance, session_ms=120_000)

    leader = join("one")
    group.settle(leader)
    follower = join("two")
    generation = group.settle(leader, follower)
    follower.kill()
    returned = join("two")

    assert group.settle(leader, returned) == generation
    assert returned.assignments() == follower.assignments()[-1:]
    group.check()


def test_different_clients_share_one_group(group):
    # KafkaJS has no assignor in common with the others. kafka-go and they cannot read each other's
    # subscriptions. kcat is librdkafka again.
    clients = [client for client in CLIENTS if client not in (KAFKAJS, KAFKA_GO, KCAT, JAVA)]
    leader = group.join(JAVA, session_ms=30_000)
    group.settle(leader)
    members = [group.join(client, session_ms=30_000) for client in clients]
    group.settle(leader, *members)
    group.check()

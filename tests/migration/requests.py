"""The requests that librdkafka's admin client lacks. Each raises OSError if the broker refuses.

It does have those for offsets, but crashes on an OffsetFetch if the coordinator has moved.
"""

import struct
from typing import NamedTuple

from chaos.wire import Address, call, check, first_partition, string

NULL_STRING = struct.pack(">h", -1)
# Pairs of a type and a name, which is None for the type's default.
Entity = tuple[tuple[str, str | None], ...]


class GroupOffset(NamedTuple):
    offset: int
    leader_epoch: int
    metadata: str


def array(items: list[bytes]) -> bytes:
    return len(items).to_bytes(4) + b"".join(items)


def alter_client_quota(address: Address, entity: Entity, key: str, value: float | None) -> None:
    """None removes the quota."""
    names = [string(kind) + (string(name) if name else NULL_STRING) for kind, name in entity]
    operation = string(key) + struct.pack(">d?", value or 0, value is None)
    answer = call(address, 49, 0, array([array(names) + array([operation])]) + b"\0")
    _throttle_and_count = answer.take(8)
    check(answer.number(2), "AlterClientQuotas")


def describe_client_quotas(address: Address) -> dict[tuple[Entity, str], float]:
    answer = call(address, 48, 0, array([]) + b"\0")
    _throttle = answer.take(4)
    check(answer.number(2), "DescribeClientQuotas")
    _message = answer.string()
    quotas = {}
    for _ in range(answer.number(4)):
        names = [(answer.string(), answer.string() or None) for _ in range(answer.number(4))]
        for _ in range(answer.number(4)):
            key = answer.string()
            (quotas[tuple(sorted(names)), key],) = struct.unpack(">d", answer.take(8))
    return quotas


def new_producer_id(address: Address) -> int:
    answer = call(address, 22, 1, NULL_STRING + struct.pack(">i", -1))
    _throttle = answer.take(4)
    check(answer.number(2), "InitProducerId")
    return answer.number(8)


def set_cluster_default(address: Address, key: str, value: object) -> None:
    """A setting of the broker resource with the empty name."""
    broker, set_operation = b"\4", b"\0"
    entry = string(key) + set_operation + string(str(value))
    answer = call(address, 44, 0, array([broker + string("") + array([entry])]) + b"\0")
    _throttle_and_count = answer.take(8)
    check(answer.number(2), "IncrementalAlterConfigs")


def commit_offset(coordinator: Address, group: str, topic: str, offset: GroupOffset) -> None:
    """For partition 0, from outside the group."""
    body = string(group) + struct.pack(">i", -1) + string("") + first_partition(topic)
    body += struct.pack(">qi", offset.offset, offset.leader_epoch) + string(offset.metadata)
    check(int.from_bytes(call(coordinator, 8, 6, body).data[-2:]), "OffsetCommit")


def group_offsets(coordinator: Address, group: str) -> dict[str, GroupOffset]:
    all_topics = struct.pack(">i", -1)
    answer = call(coordinator, 9, 5, string(group) + all_topics)
    _throttle = answer.take(4)
    offsets = {}
    for _ in range(answer.number(4)):
        topic = answer.string()
        for _ in range(answer.number(4)):
            index, offset, leader_epoch = struct.unpack(">iqi", answer.take(16))
            offsets[f"{topic}-{index}"] = GroupOffset(offset, leader_epoch, answer.string())
            check(answer.number(2), "OffsetFetch")
    check(answer.number(2), "OffsetFetch")
    return offsets

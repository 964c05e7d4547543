"""The checker of the compacted topic accepts what compaction may do, and nothing else."""

import unittest

from .check import from_common_start, intact_bytes, records
from .compacted import TOMBSTONE, Entry, batch, check_compacted

ACKED = {0: ("a", "1"), 1: ("b", "1"), 2: ("a", "2"), 3: ("b", TOMBSTONE), 5: ("c", "1")}
IN_DOUBT = {("d", "1")}
WRITTEN = ACKED | {4: ("d", "1")}


def log(*offsets: int) -> list[tuple[int, Entry]]:
    return [(offset, WRITTEN[offset]) for offset in offsets]


def kinds(*logs: list[tuple[int, Entry]]) -> set[str]:
    return {fault.split(":")[0] for fault in check_compacted(logs, ACKED, IN_DOUBT)}


class Compacted(unittest.TestCase):
    def test_replicas_may_be_compacted_differently(self) -> None:
        self.assertEqual(kinds(log(0, 1, 2, 3, 4, 5), log(2, 3, 4, 5), log(2, 4, 5)), set())

    def test_each_broken_promise_is_found(self) -> None:
        self.assertEqual(kinds(log(2)), {"lost"})
        self.assertEqual(kinds(log(0, 5)), {"lost"})
        self.assertEqual(kinds(log(1, 2, 5)), {"resurrected"})
        self.assertEqual(kinds(log(5, 2)), {"reordered"})
        self.assertEqual(kinds(log(2, 4, 5), log(2, 5)), {"diverged"})
        self.assertEqual(kinds([*log(2, 5), (6, ("a", "1"))]), {"invented"})
        self.assertEqual(kinds([(1, ("d", "1")), *log(2, 5)]), {"invented"})

    def test_a_batch_reads_back(self) -> None:
        written = batch([("a", "1"), ("b", TOMBSTONE)])
        self.assertEqual(intact_bytes(written), len(written))
        self.assertEqual([it[:3] for it in records(written)], [(0, b"a", "1"), (1, b"b", "")])

    def test_only_what_another_replica_has_deleted_is_left_out(self) -> None:
        a, b, c = (offset.to_bytes(8) + batch([("k", "v")])[8:] for offset in range(3))
        self.assertEqual(from_common_start([a + b + c, b + c, b]), [b + c, b + c, b])

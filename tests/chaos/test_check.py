"""The checker finds each kind of broken promise."""

import struct
import unittest

from .check import (
    COMMIT_KEY,
    CONTROL,
    TRANSACTIONAL,
    Record,
    check_copies,
    check_log,
    check_replicas,
    compare_replicas,
    crc32c,
    settle_transactions,
)
from .load import History

LOG = ["a 0 0", "b 0 0", "a 0 1", "a 0 2"]
A = ["acked 0 0 0 1 2", "acked 0 1 2 1 2", "failed 0 2 timed out", "sent 4"]
B = ["acked 0 0 1 1 2", "sent 1"]


def kinds(values: list[str], *reads: str, first_offset: int = 0) -> set[str]:
    histories = [History("a"), History("b")]
    for history, lines in zip(histories, [A, [*B, *reads]], strict=True):
        for line in lines:
            history.add(line)
    faults = check_log(0, list(enumerate(values, first_offset)), histories)
    return {fault.split(":")[0] for fault in faults}


class Checker(unittest.TestCase):
    def test_a_record_without_an_acknowledgement_may_be_there_or_not(self) -> None:
        self.assertEqual(kinds(LOG), set())
        self.assertEqual(kinds(LOG[:3]), set())

    def test_wrong_logs(self) -> None:
        for kind, log in {
            "lost": LOG[:2],
            "duplicated": [*LOG, "a 0 2"],
            "reordered": [*LOG[:3], "a 0 3", "a 0 2"],
            "moved": ["b 0 0", "a 0 0", "a 0 1"],
            "invented": [*LOG, "b 0 1"],
        }.items():
            self.assertEqual(kinds(log), {kind})
        self.assertEqual(kinds([*LOG, "a 1 3"]), {"invented"})
        self.assertEqual(kinds(LOG, first_offset=1), {"gap"})

    def test_reads(self) -> None:
        first, second = "read 0 0 a 0 0", "read 0 1 b 0 0"
        self.assertEqual(kinds(LOG, first, second, first), set())
        self.assertEqual(kinds(LOG, second), {"skipped"})
        self.assertEqual(kinds(LOG, first, "read 0 1 a 0 1"), {"misread"})
        self.assertEqual(kinds(LOG, "read 0 4 a 0 3"), {"misread", "skipped"})

    def test_replicas(self) -> None:
        self.assertEqual(list(compare_replicas([b"abc"] * 3)), [])
        for other in [b"abd", b"ab", b""]:
            self.assertEqual(len(list(compare_replicas([b"abc", b"abc", other]))), 1)

    def test_damage_is_found_even_if_every_replica_has_it(self) -> None:
        self.assertEqual(crc32c(b"123456789"), 0xE3069283)
        body = bytes(range(50))
        batch = struct.pack(">qiibI", 0, 9 + len(body), 0, 2, crc32c(body)) + body
        self.assertEqual(check_replicas([batch * 2] * 3), ([], [batch * 2]))
        for second in [batch[:-1], batch[:-1] + b"x", batch[:8] + bytes(4) + batch[12:]]:
            faults, readable = check_replicas([batch + second] * 3)
            self.assertEqual([fault.split(":")[0] for fault in faults], ["damaged"] * 3)
            self.assertEqual(readable, [batch])

    def test_an_acknowledgement_without_an_offset_needs_its_record_somewhere(self) -> None:
        self.assertEqual(kinds(LOG, "acked 0 0 -1 1 2"), set())
        self.assertEqual(kinds(LOG, "acked 0 1 -1 1 2"), {"lost"})

    def test_copies(self) -> None:
        for found, expected in {
            "axby": set(),
            "axb": {"lost"},
            "axbya": {"duplicated"},
            "bxay": {"reordered"},
            "axbyz": {"invented"},
        }.items():
            faults = check_copies(found, ["ab", "xy"])
            self.assertEqual({fault.split(":")[0] for fault in faults}, expected)

    def test_markers(self) -> None:
        def settle(*steps: tuple[int, str]) -> tuple[list[str], int]:
            keys = {"commit": COMMIT_KEY, "abort": bytes(4)}
            values, hanging = settle_transactions(
                Record(offset, keys.get(v, b""), v, TRANSACTIONAL | CONTROL * (v in keys), id)
                for offset, (id, v) in enumerate(steps)
            )
            return values, len(hanging)

        self.assertEqual(settle((1, "a"), (2, "b"), (2, "commit"), (1, "commit")), (["a", "b"], 0))
        self.assertEqual(settle((1, "a"), (1, "abort"), (1, "b"), (1, "commit")), (["b"], 0))
        self.assertEqual(settle((1, "a"), (1, "commit"), (1, "late"), (2, "abort")), (["a"], 1))

"""The checker finds each kind of broken promise."""

import unittest

from .check import check_log, compare_replicas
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

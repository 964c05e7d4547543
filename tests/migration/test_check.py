"""The checker finds each kind of broken promise."""

import dataclasses
import struct
import unittest
from collections.abc import Iterable
from typing import Any

from chaos.check import COMMIT_KEY, CONTROL, TRANSACTIONAL, crc32c
from launcher.system import Failure

from .check import (
    Description,
    Fetched,
    check_producer_ids,
    check_read_once,
    check_transactions,
    compare_descriptions,
    interruption_faults,
    require_none,
)

FIRST, SECOND = Fetched(0, 3, 1000, None, b"a"), Fetched(1, 3, 1000, None, b"b")
BEFORE = Description({"id": "x", "ACLs": ["allow", "deny"]}, {"epoch": 3}, {"log": [FIRST]})
MARKER_KEYS = {"commit": COMMIT_KEY, "abort": bytes(4)}


def kinds(faults: Iterable[str]) -> set[str]:
    return {fault.split(":")[0] for fault in faults}


def sized(data: bytes) -> bytes:
    """Behind its length, as a varint of one byte."""
    return bytes([2 * len(data)]) + data


def transactional_log(steps: list[str]) -> bytes:
    """One producer's batches. A step is a record's value, or the name of a marker."""
    log = b""
    for offset, step in enumerate(steps):
        record = bytes(3) + sized(MARKER_KEYS.get(step, b"")) + sized(step.encode()) + bytes(1)
        attributes = TRANSACTIONAL | CONTROL * (step in MARKER_KEYS)
        body = struct.pack(">h20xq6xi", attributes, 7, 1) + sized(record)
        log += struct.pack(">qiibI", offset, 9 + len(body), 0, 2, crc32c(body)) + body
    return log


class Checker(unittest.TestCase):
    def test_counters_may_rise_and_logs_may_grow(self) -> None:
        after = Description(BEFORE.facts, {"epoch": 4}, {"log": [FIRST, SECOND]})
        self.assertEqual(kinds(compare_descriptions(BEFORE, after)), set())

    def test_changed_descriptions(self) -> None:
        def replace(**parts: Any) -> Description:
            return dataclasses.replace(BEFORE, **parts)

        for kind, after in [
            ("changed", replace(facts=BEFORE.facts | {"id": "y"})),
            ("changed", replace(facts=BEFORE.facts | {"ACLs": ["allow"]})),
            ("missing", replace(facts={"id": "x"})),
            ("new", replace(facts=BEFORE.facts | {"deleted user": 1})),
            ("fallen", replace(counters={"epoch": 2})),
            ("fallen", replace(counters={})),
            ("missing", replace(logs={})),
            ("changed", replace(logs={"log": []})),
            ("changed", replace(logs={"log": [FIRST._replace(leader_epoch=0)]})),
            ("changed", replace(logs={"log": [FIRST._replace(offset=1)]})),
            ("fallen", replace(logs={"log": [FIRST, SECOND._replace(leader_epoch=0)]})),
        ]:
            self.assertEqual(kinds(compare_descriptions(BEFORE, after)), {kind}, after)

    def test_producer_ids(self) -> None:
        self.assertEqual(kinds(check_producer_ids([0, 1000], [2000])), set())
        for id in 5, 1000:
            self.assertEqual(kinds(check_producer_ids([0, 1000], [2000, id])), {"reused"})

    def test_interruptions(self) -> None:
        first, last = {"fixed": "1", "timed": "2"}, {"fixed": "1", "timed": "3"}
        for expected, files in [
            (set(), first | {"timed": "4"}),
            ({"changed"}, first | {"fixed": "4"}),
            ({"missing"}, {"fixed": "1"}),
            ({"new"}, first | {"left over": "4"}),
        ]:
            self.assertEqual(kinds(interruption_faults(first, last, [first, files])), expected)

    def test_repeated_reads(self) -> None:
        self.assertEqual(kinds(check_read_once([(0, "a"), (2, "b")])), set())
        self.assertEqual(kinds(check_read_once([(0, "a"), (0, "a")])), {"repeated"})

    def test_transactions(self) -> None:
        committed, aborted = ["t 1 0", "t 1 1"], ["t 2 0", "t 2 1"]
        whole = [*committed, "commit", *aborted, "abort"]
        for expected, steps, read in [
            (set(), whole, committed),
            ({"lost"}, whole, committed[:1]),
            ({"duplicated"}, whole, committed * 2),
            ({"invented"}, whole, committed + aborted),
            ({"hanging"}, whole[:-1], committed),
            ({"invented"}, [*whole[:-1], "commit"], committed),
            ({"lost"}, [*committed, "abort"], committed),
        ]:
            logs, reads = [transactional_log(steps)], [list(enumerate(read))]
            self.assertEqual(kinds(check_transactions({"t": [1]}, logs, reads)), expected, steps)

    def test_any_fault_fails_the_run(self) -> None:
        require_none("nothing", iter([]))
        with self.assertRaisesRegex(Failure, "lost: a"):
            require_none("something", iter(["lost: a"]))

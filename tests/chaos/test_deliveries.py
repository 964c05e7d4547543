"""The checker of the run `queue` finds each kind of broken promise, and no other."""

import unittest
from collections.abc import Callable

from .deliveries import DELIVERY_LIMIT, LOCK_S, Ledger, Sighting
from .share_wire import ACCEPT, GAP, INVALID_RECORD_STATE, REJECT, RELEASE, Request, Response

RECORD = 0, 7
NOT_LEADER_OR_FOLLOWER = 6
TRIP_S = 0.01


class Deliveries(unittest.TestCase):
    def setUp(self) -> None:
        self.ledger = Ledger()
        for node in 1, 2:
            self.ledger.sightings[node, 0] = [Sighting(0, 0, 4), Sighting(99, 99, 4)]

    def exchange(self, node: int, request: Request, response: Response, now: float) -> None:
        self.ledger.add_request(node, request, now)
        self.ledger.add_response(node, request, now, response, now + TRIP_S)

    def deliver(self, worker: str, now: float, count: int = 1, node: int = 1) -> None:
        request = Request(78, 2, 0, worker, worker, 1, {})
        self.exchange(node, request, Response(0, {}, {RECORD: count}), now)

    def acknowledge(self, worker: str, now: float, kind: int, error: int = 0) -> None:
        request = Request(79, 2, 0, worker, worker, 1, {RECORD: kind})
        self.exchange(1, request, Response(0, {0: error}, {}), now)

    def kinds(self) -> set[str]:
        return {fault.split(":")[0] for fault in self.ledger.broken_promises([RECORD])}

    def test_a_record_is_owed_until_it_may_have_been_accepted_or_rejected(self) -> None:
        self.assertEqual(self.kinds(), {"abandoned"})
        for kind, error, expected in [
            (ACCEPT, 0, set()),
            (REJECT, 0, set()),
            (ACCEPT, NOT_LEADER_OR_FOLLOWER, set()),
            (ACCEPT, INVALID_RECORD_STATE, {"abandoned"}),
            (RELEASE, 0, {"abandoned"}),
            (GAP, 0, {"abandoned"}),
        ]:
            self.setUp()
            self.deliver("a", 1)
            self.acknowledge("a", 2, kind, error)
            self.assertEqual(self.kinds(), expected)

    def test_the_delivery_limit(self) -> None:
        for excess, expected in (-1, {"abandoned"}), (0, set()), (1, {"miscounted"}):
            self.setUp()
            self.deliver("a", 1, DELIVERY_LIMIT + excess)
            self.assertEqual(self.kinds(), expected)

    def test_a_lost_response_accounts_only_for_the_last_delivery(self) -> None:
        for missing, lost, expected in (1, 3, set()), (1, 1, {"abandoned"}), (2, 3, {"abandoned"}):
            self.setUp()
            self.deliver("a", 2, DELIVERY_LIMIT - missing)
            self.ledger.last_lost_fetch = lost
            self.assertEqual(self.kinds(), expected)

    def test_only_an_answered_acknowledgement_forbids_another_delivery(self) -> None:
        for error, asked, expected in [
            (0, 3, {"revived"}),
            (0, 2 + TRIP_S / 2, set()),
            (NOT_LEADER_OR_FOLLOWER, 3, set()),
        ]:
            self.setUp()
            self.deliver("a", 1)
            self.acknowledge("a", 2, ACCEPT, error)
            self.deliver("b", asked, node=2)
            self.assertEqual(self.kinds(), expected)

    def is_held_twice(self, now: float, node: int = 1) -> bool:
        self.deliver("b", now, node=node)
        return "held twice" in self.kinds()

    def test_a_lock_excludes_others_until_it_expires(self) -> None:
        for now, expected in (1.5, True), (1 + LOCK_S, False):
            self.setUp()
            self.deliver("a", 1)
            self.assertEqual(self.is_held_twice(now), expected)

    def test_a_lock_ends_with_a_release_a_session_or_a_leader(self) -> None:
        ends: list[Callable[[], None]] = [
            lambda: self.acknowledge("a", 1.2, RELEASE),
            lambda: self.ledger.end_session(1, "a", 1.2),
            lambda: self.ledger.add_request(1, Request(78, 2, 0, "a", "a", 0, {}), 1.2),
            lambda: self.ledger.sightings[1, 0].insert(1, Sighting(1.6, 1.6, 5)),
        ]
        for end in ends:
            self.setUp()
            self.deliver("a", 1)
            end()
            self.assertFalse(self.is_held_twice(1.5))

    def test_another_node_knows_nothing_of_a_lock(self) -> None:
        self.deliver("a", 1)
        self.assertFalse(self.is_held_twice(1.5, node=2))

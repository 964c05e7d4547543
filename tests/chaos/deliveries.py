"""What the brokers told a share group's workers, as seen between them, and the verdict on it.

A client fetches ahead of its application, and a killed one tells nothing, so a worker's own account
could not say when it held a record. Times are of the monotonic clock, in seconds.
"""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from .share_wire import ACCEPT, INVALID_RECORD_STATE, REJECT, Position, Request, Response

LOCK_S = 2
DELIVERY_LIMIT = 5


@dataclass
class Delivery:
    client_id: str
    node: int
    count: int
    asked: float
    """When the fetch left, and so before the record was acquired."""
    received: float
    held_until: float
    """The earliest time at which the lock may have ended."""

    def __str__(self) -> str:
        times = f"asked at {self.asked:.3f}, held {self.received:.3f} to {self.held_until:.3f}"
        return f"delivery {self.count} by node {self.node} to {self.client_id} ({times})"


class Sighting(NamedTuple):
    """A node gave this leader epoch for a partition, at some moment between two times."""

    asked: float
    received: float
    leader_epoch: int


class Ledger:
    def __init__(self) -> None:
        self.deliveries: defaultdict[Position, list[Delivery]] = defaultdict(list)
        self.held: defaultdict[tuple[int, str], dict[Position, Delivery]] = defaultdict(dict)
        """By share session, which is a node and a member id."""
        self.pending: defaultdict[Position, int] = defaultdict(int)
        """How many acceptances and rejections were sent and may have been applied."""
        self.finished: dict[Position, float] = {}
        """When an acceptance or a rejection was first answered with success."""
        self.last_success: dict[str | int, float] = {}
        """When the last of those was sent, for each worker and each partition."""
        self.last_lost_fetch = -math.inf
        """When a connection last ended with a fetch unanswered."""
        self.sightings: defaultdict[tuple[int, int], list[Sighting]] = defaultdict(list)
        """By node and partition."""

    def let_go(self, node: int, member_id: str, positions: Iterable[Position], now: float) -> None:
        for position in positions:
            if delivery := self.held[node, member_id].pop(position, None):
                delivery.held_until = min(delivery.held_until, now)

    def end_session(self, node: int, member_id: str, now: float) -> None:
        self.let_go(node, member_id, list(self.held[node, member_id]), now)

    def add_request(self, node: int, request: Request, now: float) -> None:
        """Before the broker can have it."""
        if request.session_epoch <= 0:
            self.end_session(node, request.member_id, now)
        self.let_go(node, request.member_id, request.acknowledgements, now)
        for position in final_positions(request):
            self.pending[position] += 1

    def add_response(
        self, node: int, request: Request, asked: float, response: Response, now: float
    ) -> None:
        worker, _, _ = request.client_id.partition(".")
        for position in final_positions(request):
            error = response.error or response.acknowledge_errors.get(position[0])
            if error == 0:
                self.finished.setdefault(position, now)
                self.last_success[worker] = self.last_success[position[0]] = asked
            elif error == INVALID_RECORD_STATE:
                self.pending[position] -= 1
        for position, count in response.acquired.items():
            delivery = Delivery(request.client_id, node, count, asked, now, asked + LOCK_S)
            self.deliveries[position].append(delivery)
            self.held[node, request.member_id][position] = delivery

    def is_settled(self, position: Position) -> bool:
        """Whether the brokers may have a reason to deliver the record no more."""
        # The last delivery may have been in a response that was lost.
        return self.pending.get(position, 0) > 0 or any(
            delivery.count + (delivery.received < self.last_lost_fetch) >= DELIVERY_LIMIT
            for delivery in self.deliveries.get(position, [])
        )

    def have_one_leader(self, partition: int, first: Delivery, second: Delivery) -> bool:
        """Whether one node made both, and gave the same leader epoch before and after."""
        sightings = self.sightings[first.node, partition]
        start, end = min(first.asked, second.asked), max(first.received, second.received)
        before = bisect.bisect(sightings, start, key=lambda it: it.received) - 1
        after = bisect.bisect(sightings, end, key=lambda it: it.asked)
        if first.node != second.node or before < 0 or after == len(sightings):
            return False
        return sightings[before].leader_epoch == sightings[after].leader_epoch

    def broken_promises(self, written: Iterable[Position]) -> Iterator[str]:
        """Yields each as "KIND: details"."""
        for position in written:
            if not self.is_settled(position):
                story = "; ".join(map(str, self.deliveries.get(position, []))) or "no delivery"
                yield f"abandoned: {name(position)} had {story}"
        for position, deliveries in self.deliveries.items():
            finished = self.finished.get(position)
            for delivery in deliveries:
                if finished is not None and delivery.asked > finished:
                    yield f"revived: {name(position)}, finished at {finished:.3f}, had {delivery}"
                if not 1 <= delivery.count <= DELIVERY_LIMIT:
                    yield f"miscounted: {name(position)} had {delivery}"
            for first, second in itertools.combinations(deliveries, 2):
                overlap = second.received < min(first.held_until, second.held_until)
                if overlap and self.have_one_leader(position[0], first, second):
                    yield f"held twice: {name(position)} had {first} and {second}"


def final_positions(request: Request) -> list[Position]:
    return [at for at, kind in request.acknowledgements.items() if kind in (ACCEPT, REJECT)]


def name(position: Position) -> str:
    return "offset {1} of partition {0}".format(*position)

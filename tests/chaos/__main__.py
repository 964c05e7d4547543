"""Runs three brokers through faults under load, and checks that they kept every promise.

The faults are shared between four runs, each on a new cluster:
  defaults       default settings
  synced         flush.messages=1, with power cuts on all three nodes at once
  grown          a single broker that grows to three under load
  transactions   exactly-once copiers, which are also killed, frozen and have requests delayed
"""

import argparse
import contextlib
import itertools
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from . import faults
from .faults import Fault
from .load import INTERVAL_MS
from .machine import make_switch
from .pipeline import CLIENT_FAULTS, CarelessPipeline, Pipeline
from .stage import Options, Stage
from .system import Failure, now_ms
from .writers import Writers

RUNS = ["defaults", "synced", "grown", "transactions"]
STAGES: dict[str, type[Stage]] = {"transactions": Pipeline, "careless": CarelessPipeline}
# A run that breaks promises on purpose, its fault, and what the checker must find.
PROOFS: list[tuple[str, Fault, set[str]]] = [
    ("unsynced", faults.cut_all_power, {"lost"}),
    ("careless", faults.kill_leader, {"duplicated", "lost", "hanging", "unstable"}),
]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "ci/chaos", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--faults", type=int, default=200, metavar="N", help="how many in all (default: 200)")
    add("--seed", type=int, default=random.randrange(10**6), help="repeats the choice of faults")
    add("--run", choices=RUNS, action="append", help="only this run (repeatable)")
    add("--interval", type=int, default=INTERVAL_MS, metavar="MS", help="between a client's sends")
    kinds = [fault.__name__ for fault in faults.SURVIVED_BY_DEFAULT + CLIENT_FAULTS]
    add("--only", choices=kinds, action="append", metavar="FAULT", help=", ".join(kinds))
    add(
        "--prove-checker",
        action="store_true",
        help="break promises on purpose, and pass only if that is found",
    )
    add("--binaries", type=Path, required=True, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if min(arguments.faults, arguments.interval) < 1:
        parser.error("--faults and --interval must be at least 1")
    return arguments


def plan(arguments: argparse.Namespace) -> Iterator[tuple[str, list[Fault]]]:
    """Deals from shuffled decks, so that every kind comes up before any comes twice."""
    shuffler = random.Random(arguments.seed)

    def wanted(kinds: list[Fault]) -> list[Fault]:
        return [kind for kind in kinds if not arguments.only or kind.__name__ in arguments.only]

    def deck(kinds: list[Fault]) -> Iterator[Fault]:
        return (kind for _ in itertools.count() for kind in shuffler.sample(kinds, len(kinds)))

    for_brokers, for_clients = wanted(faults.SURVIVED_BY_DEFAULT), wanted(CLIENT_FAULTS)
    broker_deck, client_deck = deck(for_brokers), deck(for_clients)
    runs = arguments.run or (RUNS if for_brokers else ["transactions"])
    if not for_brokers and set(runs) != {"transactions"}:
        raise Failure("only the run `transactions` has faults of clients")
    for index, name in enumerate(runs[: arguments.faults]):
        hand: list[Fault] = []
        for turn in range(len(range(index, arguments.faults, len(runs)))):
            if name == "synced" and turn % 5 == 0:
                hand.append(faults.cut_all_power)
            elif name == "grown" and turn == 0:
                hand.append(faults.grow)
            elif name == "transactions" and for_clients and (turn % 3 < 2 or not for_brokers):
                hand.append(next(client_deck))
            else:
                hand.append(next(broker_deck))
        yield name, hand


def perform(
    name: str, hand: list[Fault], arguments: argparse.Namespace, home: Path
) -> tuple[int, Counter[str]]:
    """Returns how many records were acknowledged, and the broken promises by kind."""
    print(f"== {name}")
    home.mkdir()
    settings = {"log.flush.interval.messages": "1"} if name == "synced" else {}
    with contextlib.ExitStack() as stack:
        options = Options(arguments.binaries, arguments.interval, settings)
        stage = STAGES.get(name, Writers)(options, home, stack)
        try:
            stage.start(is_lone=name == "grown")
            for turn, fault in enumerate(hand, 1):
                stage.random.seed(f"{arguments.seed} {name} {turn}")
                # Faults drive all leaders to one node, sooner than they return by themselves.
                if stage.random.random() < 0.5:
                    stage.cluster.elect_preferred_leaders()
                stage.linger(0.2)
                began_ms, before = now_ms(), stage.acknowledged()
                print(f"{turn:3} at {began_ms} ms {fault.__name__}: ", end="", flush=True)
                print(fault(stage), end="", flush=True)
                stage.settle()
                seconds, acknowledged = (now_ms() - began_ms) / 1000, stage.acknowledged() - before
                print(f"; whole after {seconds:.1f} s, {acknowledged} acknowledged", flush=True)
            stage.finish()
            if broken := stage.verdict():
                stage.keep_evidence(Failure(dict(broken)))
            return stage.acknowledged(), broken
        except Failure as failure:
            stage.keep_evidence(failure)
            raise


def main(arguments: argparse.Namespace, home: Path) -> str:
    make_switch()
    if arguments.prove_checker:
        for name, fault, kinds in PROOFS:
            _, broken = perform(name, [fault], arguments, home / name)
            if missed := kinds - broken.keys():
                raise Failure(f"the checker found nothing that is {' or '.join(sorted(missed))}")
        return "the checker found what it should"
    began, total, done = time.monotonic(), 0, Counter[str]()
    for name, hand in plan(arguments):
        acknowledged, broken = perform(name, hand, arguments, home / name)
        if broken:
            raise Failure(f"broken promises: {dict(broken)}")
        total += acknowledged
        done.update(fault.__name__ for fault in hand)
    print(", ".join(f"{count} {kind}" for kind, count in sorted(done.items())))
    return (
        f"{done.total()} faults in {time.monotonic() - began:.0f} s. Of {total} acknowledged"
        " records none was lost, duplicated or reordered, and the replicas are identical"
    )


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    arguments = parse_arguments()
    home = Path(tempfile.mkdtemp(prefix="hayase-chaos-"))
    print(f"ci/chaos: seed {arguments.seed}, working in {home}")
    try:
        print(f"ci/chaos: passed: {main(arguments, home)}")
    except (Failure, KeyboardInterrupt) as failure:
        why = str(failure) or "interrupted"
        sys.exit(f"\nci/chaos: FAILED with seed {arguments.seed}: {why}\nThe logs are in {home}")
    shutil.rmtree(home)

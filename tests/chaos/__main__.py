"""Runs three brokers through faults under load, and checks that they kept every promise.

The faults are shared between these runs, each on a new cluster:
  defaults       default settings
  unsynced       a topic that opts out of syncs, and so no power cut on all nodes at once
  grown          a single broker that grows to three under load
  disks          brokers with several directories, of which one fails
  rebalancing    four brokers, between which the controller moves replicas by itself
  tiered         a topic that is mostly in an S3 server, which also fails
  transactions   exactly-once copiers, which are also killed, frozen and have requests delayed
  queue          the workers of a share group, which are also killed and frozen
  everything     all of the last five on one cluster, with compaction, shard balancing and logins
"""

import argparse
import contextlib
import functools
import itertools
import math
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from launcher.system import Failure, now_ms
from tiering.store import weed

from . import faults
from .disks import DISK_FAULTS, SHARED_FAULTS, DiskWriters
from .everything import EVERY_FAULT, OPENING, Everything, IdleEverything
from .faults import Fault
from .load import INTERVAL_MS, java_driver
from .machine import make_switch
from .pipeline import CLIENT_FAULTS, CarelessPipeline, Pipeline
from .rebalancing import REBALANCING_FAULTS, RebalancedWriters
from .stage import Options, Stage
from .tiered import TIERED_FAULTS, TieredWriters
from .workers import JAVA_WORKER, WORKER_FAULTS, CarelessQueue, Queue
from .writers import UnsyncedWriters, Writers

# The slowest comes first.
RUNS = ["everything", "transactions", "queue", "tiered", "disks", "rebalancing"]
RUNS += ["defaults", "unsynced", "grown"]
# Its logs only grow, and every copy and check of them gets slower.
FAULTS_PER_CLUSTER_OF_EVERYTHING = 50
STAGES: dict[str, type[Stage]] = {
    "everything": Everything,
    "idle-everything": IdleEverything,
    "transactions": Pipeline,
    "queue": Queue,
    "disks": DiskWriters,
    "rebalancing": RebalancedWriters,
    "tiered": TieredWriters,
    "careless-queue": CarelessQueue,
    "careless": CarelessPipeline,
    "unsynced": UnsyncedWriters,
}
# A run that breaks promises on purpose, its fault, and what the checker must find.
PROOFS: list[tuple[str, Fault, set[str]]] = [
    ("unsynced", faults.cut_all_power, {"lost"}),
    ("careless", faults.kill_leader, {"duplicated", "lost", "hanging", "unstable"}),
    ("careless-queue", faults.kill_leader, {"abandoned", "revived", "held twice"}),
    ("idle-everything", faults.pause, {"no compaction", "no connection move", "no rebalancing"}),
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
    cores = len(os.sched_getaffinity(0))
    add("--jobs", type=int, default=cores, metavar="N", help="runs at a time (default: one a core)")
    kinds = [fault.__name__ for fault in EVERY_FAULT]
    add("--only", choices=kinds, action="append", metavar="FAULT", help=", ".join(kinds))
    add(
        "--prove-checker",
        action="store_true",
        help="break promises on purpose, and pass only if that is found",
    )
    add("--binaries", type=Path, required=True, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if min(arguments.faults, arguments.interval, arguments.jobs) < 1:
        parser.error("--faults, --interval and --jobs must be at least 1")
    return arguments


def plan(arguments: argparse.Namespace) -> Iterator[tuple[str, list[Fault]]]:
    """Deals from shuffled decks, so that every kind comes up before any comes twice."""
    shuffler = random.Random(arguments.seed)

    def wanted(kinds: list[Fault]) -> list[Fault]:
        return [kind for kind in kinds if not arguments.only or kind.__name__ in arguments.only]

    def deck(kinds: list[Fault]) -> Iterator[Fault]:
        return (kind for _ in itertools.count() for kind in shuffler.sample(kinds, len(kinds)))

    for_brokers, for_clients = wanted(faults.BROKER_FAULTS), wanted(CLIENT_FAULTS)
    broker_deck, client_deck = deck(for_brokers), deck(for_clients)
    for_unsynced = [kind for kind in for_brokers if kind is not faults.cut_all_power]
    kinds = {"transactions": for_brokers + for_clients, "unsynced": for_unsynced}
    kinds["disks"] = wanted(DISK_FAULTS + SHARED_FAULTS)
    kinds["rebalancing"] = wanted(REBALANCING_FAULTS)
    kinds["tiered"] = wanted(TIERED_FAULTS)
    kinds["everything"] = wanted(EVERY_FAULT)
    own_decks = {it: deck(kinds[it]) for it in ("disks", "rebalancing", "tiered", "everything")}
    for_workers = wanted(WORKER_FAULTS)
    kinds["queue"], worker_deck = for_brokers + for_workers, deck(for_workers)
    runs = arguments.run or [name for name in RUNS if kinds.get(name, for_brokers)]
    for index, name in enumerate(runs[: arguments.faults]):
        if not kinds.get(name, for_brokers):
            raise Failure(f"the run `{name}` has none of these faults")
        count = len(range(index, arguments.faults, len(runs)))
        if name == "everything":
            clusters = math.ceil(count / FAULTS_PER_CLUSTER_OF_EVERYTHING)
            for number in range(clusters):
                more = max(0, len(range(number, count, clusters)) - len(OPENING))
                yield f"{name}.{number + 1}", [*OPENING, *itertools.islice(own_decks[name], more)]
            continue
        hand: list[Fault] = []
        for turn in range(count):
            if name == "grown" and turn == 0:
                hand.append(faults.grow)
            elif name in own_decks:
                hand.append(next(own_decks[name]))
            elif name == "queue" and for_workers and (turn % 3 == 0 or not for_brokers):
                hand.append(next(worker_deck))
            elif name == "unsynced":
                hand.append(next(kind for kind in broker_deck if kind in for_unsynced))
            elif name == "transactions" and turn % 10 == 2 and wanted([faults.cut_all_power]):
                hand.append(faults.cut_all_power)
            elif (
                name == "transactions"
                and for_clients
                and (turn % 5 in (0, 1, 3) or not for_brokers)
            ):
                hand.append(next(client_deck))
            else:
                hand.append(next(broker_deck))
        yield name, hand


def stage_type(name: str) -> type[Stage]:
    """The name may end with a dot and the number of a cluster."""
    return STAGES.get(name.partition(".")[0], Writers)


def perform(
    arguments: argparse.Namespace, home: Path, run: tuple[str, list[Fault]]
) -> tuple[int, Counter[str]]:
    """Returns how many records were acknowledged, and the broken promises by kind."""
    name, hand = run
    make_switch()
    (home / name).mkdir()
    with contextlib.ExitStack() as stack:
        options = Options(arguments.binaries, arguments.interval)
        stage = stage_type(name)(options, home / name, stack)
        step = f"{name}, at its start"
        try:
            stage.start(is_lone=name == "grown")
            for turn, fault in enumerate(hand, 1):
                stage.random.seed(f"{arguments.seed} {name} {turn}")
                # Faults drive all leaders to one node, sooner than they return by themselves.
                if stage.random.random() < 0.5:
                    stage.cluster.elect_preferred_leaders()
                stage.linger(0.2)
                began_ms, before = now_ms(), stage.acknowledged()
                step = f"{name} {turn} at {began_ms} ms {fault.__name__}"
                step += f": {fault(stage)}"
                stage.settle()
                seconds, acknowledged = (now_ms() - began_ms) / 1000, stage.acknowledged() - before
                print(
                    f"{step}; whole after {seconds:.1f} s, {acknowledged} acknowledged", flush=True
                )
            step = f"{name}, at its end"
            stage.finish()
            if broken := stage.verdict():
                stage.keep_evidence(Failure(dict(broken)))
            return stage.acknowledged(), broken
        except Failure as failure:
            stage.keep_evidence(failure)
            raise Failure(f"{step}: {failure}") from None


def leave_signals_to_parent() -> None:
    """A worker ends at its first SIGTERM, and no later signal cuts its cleaning up short."""

    def end(*_: object) -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)
        sys.exit(1)

    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, end)


def perform_all(
    arguments: argparse.Namespace, home: Path, runs: list[tuple[str, list[Fault]]]
) -> Iterator[tuple[int, Counter[str]]]:
    """In worker processes, since each run moves to a new network namespace."""
    java_driver()
    java_driver(JAVA_WORKER)
    if any(issubclass(stage_type(name), TieredWriters) for name, _ in runs):
        weed()
    with multiprocessing.get_context("fork").Pool(
        min(arguments.jobs, len(runs)), leave_signals_to_parent
    ) as pool:
        yield from pool.imap_unordered(functools.partial(perform, arguments, home), runs)
        pool.close()
        pool.join()


def main(arguments: argparse.Namespace, home: Path) -> str:
    if arguments.prove_checker:
        for name, fault, kinds in PROOFS:
            [(_, broken)] = perform_all(arguments, home, [(name, [fault])])
            if missed := kinds - broken.keys():
                raise Failure(f"the checker found nothing that is {' or '.join(sorted(missed))}")
        return "the checker found what it should"
    began, total, runs = time.monotonic(), 0, list(plan(arguments))
    for acknowledged, broken in perform_all(arguments, home, runs):
        if broken:
            raise Failure(f"broken promises: {dict(broken)}")
        total += acknowledged
    done = Counter(fault.__name__ for _, hand in runs for fault in hand)
    print(", ".join(f"{count} {kind}" for kind, count in sorted(done.items())))
    return (
        f"{done.total()} faults in {time.monotonic() - began:.0f} s. Of {total} acknowledged"
        " records none was lost, duplicated or reordered, no commit was lost, and the replicas are"
        " identical and undamaged"
    )


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    arguments = parse_arguments()
    home = Path(tempfile.mkdtemp(prefix="hayase-chaos-"))
    print(f"ci/chaos: seed {arguments.seed}, working in {home}", flush=True)
    try:
        print(f"ci/chaos: passed: {main(arguments, home)}")
    except (Failure, KeyboardInterrupt) as failure:
        why = str(failure) or "interrupted"
        sys.exit(f"\nci/chaos: FAILED with seed {arguments.seed}: {why}\nThe logs are in {home}")
    shutil.rmtree(home)

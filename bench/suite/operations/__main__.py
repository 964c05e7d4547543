"""Times each thing that users call on Hayase and on Apache Kafka in turn, at a usual size and at
ten times that. Both get the same core, disk and inputs, and every result is checked.

A run that fails is reported, the rest go on, and the exit code is 1. A missed target is no failure.
It needs Go and kcat, and for Kafka Maven and a JDK.
"""

import argparse
import contextlib
import dataclasses
import json
import random
from collections.abc import Iterator
from pathlib import Path

from launcher.node import Settings
from launcher.system import ROOT, run

from .. import host
from ..brokers import Brokers, hayase
from ..kafka import Kafka, jdk, profiles
from ..session import Session, add_congestion_control, main, make_parser, positive, whole
from ..tls import Tls
from .report import FACTORS, OURS, Samples, brokers_table, clients_table, cpu_us
from .rows import HEARTBEAT_MS, ROWS, Row, Stage, crowd_size
from .run import FRANZ, Run

# With the defaults these operations would mostly wait for timers.
PROMPT: Settings = {
    "group.initial.rebalance.delay.ms": 0,
    "group.consumer.assignment.interval.ms": 0,
    "group.consumer.heartbeat.interval.ms": HEARTBEAT_MS,
    "log.cleaner.backoff.ms": 100,
}
BY_RACK: Settings = {
    "replica.selector.class": "org.apache.kafka.common.replica.RackAwareReplicaSelector"
}
KAFKA_ONLY: Settings = {
    "group.consumer.min.heartbeat.interval.ms": HEARTBEAT_MS,
    # Its default, since a check of every partition costs CPU time.
    "log.retention.check.interval.ms": 300_000,
}
PROFILE = next(iter(profiles().values()))


class Timing:
    def __init__(self, session: Session, arguments: argparse.Namespace) -> None:
        self.session, self.arguments = session, arguments
        self.other = "base" if arguments.base else "kafka"
        self.tls = Tls(session.data)
        self.samples: Samples = {}

    @contextlib.contextmanager
    def launched(self, stage: Stage) -> Iterator[list[Brokers]]:
        session, count = self.session, 2 if stage is Stage.PAIR else 1
        settings, tls = (PROMPT, self.tls) if stage is Stage.EMPTY else (BY_RACK, None)

        def build(name: str, binary: Path | None) -> Brokers:
            return hayase(session, name, count, tls=tls, binary=binary, settings=settings)

        if self.arguments.base:
            other = build(self.other, self.arguments.base)
        else:
            other = Kafka(session, PROFILE, count, tls, {**settings, **KAFKA_ONLY})
        with other, build(OURS, None) as ours:
            for brokers in other, ours:
                brokers.launch()
                brokers.wait_until_all_serve()
            yield [other, ours]

    def run(self, brokers: Brokers, name: str, factor: int, number: int) -> Run:
        seed = random.Random(f"{self.arguments.seed} {name} {factor} {number}").getrandbits(31)
        return Run(brokers, f"{name}-{factor}-{number}", seed, factor, self.arguments.scale)

    def round(self, sides: list[Brokers], row: Row, factor: int, number: int) -> None:
        """Rounds up to 0 only warm up."""
        name, taken = f"{row.name}-{factor}-{number}", {}
        with self.session.step(name):
            for brokers in sides[:: 1 if number % 2 else -1]:
                taken[brokers.name] = row.measure(self.run(brokers, row.name, factor, number))
                brokers.settle()
            costs = (f"{side} {cpu_us(taken[side]):,.3f}" for side in sorted(taken))
            self.session.say(f"{name:30} CPU µs: {', '.join(costs)}")
            if number > 0:
                self.samples.setdefault((row.name, factor), []).append(taken)

    def rounds(self, sides: list[Brokers], rows: list[Row], factors: tuple[int, ...]) -> None:
        for number in range(1 - self.arguments.warm_up, self.arguments.rounds + 1):
            for row in rows:
                for factor in factors * (not row.is_restart):
                    self.round(sides, row, factor, number)

    def crowded(self, sides: list[Brokers], rows: list[Row]) -> None:
        """The crowd only grows, and a restart leaves a JVM cold. So these have a fixed order."""
        present = 0
        for factor in FACTORS:
            for brokers in sides:
                filling = self.run(brokers, "crowd", factor, 0)
                size = crowd_size(filling)
                filling.execute(filling.franz("crowd", **size, **{"from": present}))
            present = size["to"]
            self.rounds(sides, rows, (factor,))
            for row in rows:
                if row.is_restart:
                    self.round(sides, row, factor, 1)

    def stage(self, stage: Stage, rows: list[Row]) -> None:
        with self.session.step(stage.value), self.launched(stage) as sides:
            if stage is Stage.CROWDED:
                self.crowded(sides, rows)
            else:
                self.rounds(sides, rows, FACTORS)

    def render(self) -> str:
        arguments, session = self.arguments, self.session
        kept = [
            {"operation": name, "factor": factor, "side": side, **dataclasses.asdict(sample)}
            for (name, factor), rounds in self.samples.items()
            for sides in rounds
            for side, sample in sides.items()
        ]
        (session.out / "samples.json").write_text(json.dumps(kept, indent=1))
        other = arguments.base or f"Kafka on JDK {jdk()[1]} with {PROFILE}"
        return (
            f"{brokers_table(self.samples, self.other)}{clients_table(self.samples)}\n"
            f"Ratios are to {other}, as the median and range of {arguments.rounds} rounds after "
            f"{arguments.warm_up} of warm-up, with seed {arguments.seed}. Restarts ran once.\n"
            f"Brokers on core {session.broker_core}, clients on core {session.load_core}, with "
            f"{host.congestion_control()} congestion control.\n"
        )


def measure(session: Session, arguments: argparse.Namespace) -> str:
    run("go", "build", "-C", ROOT / "bench/franz", "-buildvcs=false", "-o", FRANZ)
    if not arguments.base:
        run(ROOT / "ci/kafka", "classpath")
    if arguments.congestion_control:
        host.use_own_network(arguments.congestion_control)
    timing = Timing(session, arguments)
    chosen = [row for row in ROWS if row.name in arguments.operations or not arguments.operations]
    try:
        for stage in Stage:
            if rows := [row for row in chosen if row.stage is stage]:
                timing.stage(stage, rows)
    except KeyboardInterrupt:
        session.failures.append("interrupted")
    return timing.render()


def share(text: str) -> float:
    if not 0.01 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text} is not from 0.01 to 1")
    return float(text)


if __name__ == "__main__":
    parser, names = make_parser("operations", __doc__), [row.name for row in ROWS]
    add = parser.add_argument
    add("operations", nargs="*", metavar="OPERATION", help=f"(all: {', '.join(names)})")
    add("--rounds", type=positive, default=3, metavar="N", help="runs on each broker (3)")
    add("--warm-up", type=whole, default=2, metavar="N", help="rounds before those (2)")
    add("--seed", type=whole, default=random.getrandbits(31), metavar="N", help="(a new one)")
    add("--base", type=Path, metavar="FILE", help="another build of hayase, in place of Kafka")
    add("--scale", type=share, default=1, metavar="SHARE", help="of the time and the data (1)")
    add_congestion_control(parser)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.operations if name not in names]:
        parser.error(f"no operation {unknown[0]}; there are {', '.join(names)}")
    main(parser, arguments, lambda session: measure(session, arguments))

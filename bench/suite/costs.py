"""Counts what the broker does for one request: instructions, system calls, operations on the ring,
allocations and fsyncs. Requests go one at a time, so none shares its work with another.

With --base, it fails if a count has risen against that build's. System calls need root, and
instructions a machine that counts them.
"""

import argparse
import re
from pathlib import Path

from launcher.system import HOST, free_port

from .brokers import hayase
from .events import counting
from .scrape import scrape
from .session import Session, amount, main, make_parser, table

# By case and by what is counted.
Costs = dict[tuple[str, str], float]

ONE_AT_A_TIME = ["--producers=1", "--consumers=0", "--in-flight=1"]
ONE_BATCH_EACH = ["--producers=0", "--consumers=1", "--fetch-size=1"]
SMALL, LARGE = 100, 128 << 10
# A name, the size of a record, how many there are, and the generator's flags. A read takes the
# records of the case before it.
CASES = [
    ("Produce, 100 bytes", SMALL, 3000, ONE_AT_A_TIME),
    ("Fetch, 100 bytes", SMALL, 3000, ONE_BATCH_EACH),
    ("Produce, 128 KiB", LARGE, 1000, ONE_AT_A_TIME),
    ("Fetch, 128 KiB", LARGE, 1000, ONE_BATCH_EACH),
    ("A transaction", SMALL, 500, [*ONE_AT_A_TIME, "--transaction-records=1", "--abort-share=0"]),
]
METRICS = {
    "ring operations": "hayase_shard_ring_submissions_total",
    "allocations": "hayase_shard_allocations_total",
    "fsyncs": "hayase_shard_file_syncs_total",
}
# A count has risen if it exceeds the base's by this share and this much. Timers add a little to
# each, and the number of system calls depends on whether the disk answers before the shard sleeps.
TOLERANCE = {"system calls": (0.15, 0.9)}
USUAL_TOLERANCE = (0.03, 0.3)


def read_metrics(url: str) -> dict[str, float]:
    page = scrape(url).decode()
    found = {name: re.findall(rf"^{it}\S* (\S+)", page, re.M) for name, it in METRICS.items()}
    return {name: sum(map(float, values)) for name, values in found.items() if values}


def count(session: Session, label: str, binary: Path) -> Costs:
    address = f"{HOST}:{free_port()}"
    costs: Costs = {}
    url = f"http://{address}/metrics"
    with hayase(session, label, binary=binary) as broker:
        broker.nodes[0].command = [*broker.nodes[0].command, f"--http={address}"]
        broker.launch()

        def load(name: str, topic: str, size: int, records: int, flags: list[str]) -> None:
            shape = ["unbatched", f"--record-size={size}", f"--max-bytes={size * records}"]
            target = [f"--bootstrap-server={broker.bootstrap}", f"--topic={topic}", "--keep"]
            timing = ["--partitions=1", "--warmup=0s", "--duration=5m"]
            session.bench(f"{label}-{name}", *shape, *target, *timing, *flags)

        # What happens only once, such as making the coordinator's topic, is not counted.
        load("warm-up", "warm-up", SMALL, 20, CASES[-1][3])
        for size in SMALL, LARGE:
            broker.create_topic(str(size), 1)
        for number, (case, size, records, flags) in enumerate(CASES):
            before = read_metrics(url)
            with counting(broker.pids()[0]) as totals:
                load(str(number), str(size), size, records, flags)
            totals |= {name: value - before[name] for name, value in read_metrics(url).items()}
            costs |= {(case, name): total / records for name, total in totals.items()}
    return costs


def has_risen(name: str, base: float, new: float) -> bool:
    share, margin = TOLERANCE.get(name, USUAL_TOLERANCE)
    return new > base * (1 + share) + margin


def measure(session: Session, base_binary: Path | None) -> str:
    base = count(session, "base", base_binary.resolve()) if base_binary else {}
    new = count(session, "new", session.binary)
    for (case, name), value in new.items():
        if (before := base.get((case, name))) is not None and has_risen(name, before, value):
            session.failures.append(f"{case}: {name} rose from {amount(before)} to {amount(value)}")

    def cell(key: tuple[str, str]) -> str:
        return " → ".join(amount(side[key]) for side in (base, new) if key in side)

    names = list(dict.fromkeys(name for _, name in new))
    rows = ([case, *(cell((case, name)) for name in names)] for case, *_ in CASES)
    return table(["For each", *map(str.capitalize, names)], rows)


def parse() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = make_parser("costs", __doc__)
    parser.add_argument("--base", type=Path, metavar="FILE", help="another build of hayase")
    return parser, parser.parse_args()


if __name__ == "__main__":
    parser, arguments = parse()
    main(parser, arguments, lambda session: measure(session, arguments.base))

"""Measures `unbatched` on one shard with and without a scrape of /metrics every second.

Pairs of runs take turns on the same broker, first with 16 partitions and then with 10,000.
"""

import argparse
import contextlib
import statistics
import threading
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from launcher.system import HOST, Failure, free_port

from .brokers import hayase
from .session import (
    Report,
    Session,
    amount,
    cpu_us_per_record,
    main,
    make_parser,
    positive,
    rate,
    table,
    workload_file,
)

PARTITIONS = [16, 10_000]
INTERVAL_S = 1
IDLE_SCRAPES = 10
HEADER = [
    *["Partitions", "Page, KiB", "A scrape when idle, ms", "Its CPU, ms", "Records/s unscraped"],
    *["Rate, scraped ÷ not", "CPU a record, scraped ÷ not"],
]


def scrape(url: str) -> bytes:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as page:
        return bytes(page.read())


@contextlib.contextmanager
def scraping(url: str) -> Iterator[None]:
    done = threading.Event()

    def repeat() -> int:
        count = 0
        while not done.wait(INTERVAL_S):
            count += bool(scrape(url))
        return count

    with ThreadPoolExecutor(1) as pool:
        scrapes = pool.submit(repeat)
        try:
            yield
        finally:
            done.set()
    if not scrapes.result():
        raise Failure("the run ended before its first scrape")


def ratios(values: list[float]) -> str:
    low, middle, high = statistics.quantiles(values, n=4, method="inclusive")
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"


def measure_row(session: Session, partitions: int, rounds: int, seconds: int) -> list[str]:
    address = f"{HOST}:{free_port()}"
    url = f"http://{address}/metrics"
    with hayase(session, str(partitions)) as broker:
        broker.nodes[0].command = [*broker.nodes[0].command, f"--http={address}"]
        broker.launch()
        broker.create_topic("scraped", partitions)

        def load(name: str, seconds: int) -> Report:
            flags = [*broker.flags(), "--topic=scraped", "--warmup=1s", f"--duration={seconds}s"]
            return session.bench(f"{partitions}-{name}", workload_file("unbatched"), *flags)

        load("warm-up", 10)
        plain, scraped = [], []
        for number in range(rounds):
            for is_scraped in [False, True][:: 1 if number % 2 else -1]:
                if is_scraped:
                    with scraping(url):
                        scraped.append(load(f"scraped-{number}", seconds))
                else:
                    plain.append(load(f"plain-{number}", seconds))
        session.sync()
        idle = []
        for _ in range(IDLE_SCRAPES):
            time.sleep(INTERVAL_S / 2)
            began, cpu_before = time.monotonic(), broker.cpu_seconds()[0]
            kib = len(scrape(url)) / 1024
            took_s, cpu_s = time.monotonic() - began, broker.cpu_seconds()[0] - cpu_before
            idle.append((kib, took_s * 1000, cpu_s * 1000))
    medians = [
        *map(statistics.median, zip(*idle, strict=True)),
        statistics.median(map(rate, plain)),
    ]
    pairs = list(zip(scraped, plain, strict=True))
    costs = [ratios([of(a) / of(b) for a, b in pairs]) for of in (rate, cpu_us_per_record)]
    return [f"{partitions:,}", *map(amount, medians), *costs]


def measure(session: Session, arguments: argparse.Namespace) -> str:
    rows = []
    for partitions in PARTITIONS:
        with session.step(f"{partitions} partitions"):
            rows.append(measure_row(session, partitions, arguments.rounds, arguments.seconds))
    return (
        f"{table(HEADER, rows)}\nRatios are the median and the quartiles of {arguments.rounds} "
        f"pairs of runs, with a scrape every {INTERVAL_S} s.\n"
    )


if __name__ == "__main__":
    parser = make_parser("scrape", __doc__)
    parser.add_argument("--rounds", type=positive, default=10, metavar="N", help="pairs (10)")
    parser.add_argument("--seconds", type=positive, default=2, metavar="N", help="of a run (2)")
    arguments = parser.parse_args()
    if arguments.rounds < 2:
        parser.error("--rounds must be 2 or more")
    main(parser, arguments, lambda session: measure(session, arguments))

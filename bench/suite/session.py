"""What every measurement needs: the binary, two cores, scratch space, and runs of the generator."""

import argparse
import contextlib
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from launcher.system import ROOT, Failure, run, spawn

from .host import Ballast

# What `hayase bench --json` writes.
Report = dict[str, Any]
# A run of these puts hundreds of MiB in the page cache.
WRITES_MUCH = {
    *["bulk", "fan-out", "small", "backlog", "latency-half-peak", "compressed", "compressed-zstd"],
    *["durable", "durable-1", "durable-100", "retention", "retention-paced", "retention-none"],
    *["replicated", "sustained", "java-defaults", "skewed", "large-records", "one-partition"],
}


def workload_file(name: str) -> Path:
    return ROOT / "bench/workloads" / f"{name}.yaml"


def build_release() -> Path:
    manifest = f"--manifest-path={ROOT / 'Cargo.toml'}"
    print("Building a release binary", file=sys.stderr)
    built = run("cargo", "build", "--locked", "--release", manifest, "--message-format=json")
    files = (json.loads(line).get("executable") for line in built.splitlines())
    return Path(next(filter(None, files)))


def positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number from 1")
    return int(text)


def whole(text: str) -> int:
    return 0 if text == "0" else positive(text)


def add_congestion_control(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--congestion-control",
        metavar="NAME",
        help="run everything in a network namespace with this one, such as reno; needs root",
    )


def make_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"bench/{name}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, cores = parser.add_argument, sorted(os.sched_getaffinity(0))
    out = ROOT / "target" / name / time.strftime("%Y%m%d-%H%M%S")
    add("--binary", type=Path, metavar="FILE", help="this hayase, in place of a release build")
    add("--out", type=Path, default=out, metavar="DIR", help=f"for results (target/{name}/DATE)")
    add("--dir", type=Path, metavar="DIR", help="for the brokers' data ($TMPDIR or /tmp)")
    add("--broker-core", type=int, default=cores[0], metavar="N", help="(the first allowed)")
    add("--load-core", type=int, default=cores[-1], metavar="N", help="(the last allowed)")
    return parser


class Session:
    """A step that fails is noted, and the rest go on."""

    def __init__(self, arguments: argparse.Namespace, data: Path) -> None:
        self.binary: Path = (arguments.binary or build_release()).resolve()
        self.out: Path = arguments.out.resolve()
        self.broker_core: int = arguments.broker_core
        self.load_core: int = arguments.load_core
        self.data, self.began = data, time.monotonic()
        self.failures: list[str] = []
        self.ballast = Ballast(data)

    def say(self, text: str) -> None:
        print(f"{time.monotonic() - self.began:4.0f} s  {text}", file=sys.stderr)

    @contextlib.contextmanager
    def step(self, name: str) -> Iterator[None]:
        try:
            yield
        except (Failure, OSError) as failure:
            self.failures.append(f"{name}: {failure}")
            self.say(f"FAILED {self.failures[-1]}")

    def sync(self) -> None:
        """What one run left to write must not fall into the next."""
        run("sync", "--file-system", self.data)

    def fill_page_cache(self, workload: str) -> None:
        if workload in WRITES_MUCH:
            self.ballast.fill()

    def own_broker(self) -> list[str]:
        """The flags with which the generator starts a broker, or the floor, for one run."""
        return [f"--dir={self.data}", f"--broker-cores={self.broker_core}-{self.broker_core}"]

    def bench(self, name: str, *arguments: object, cores: Sequence[int] = ()) -> Report:
        """One run of `hayase bench`, whose output is kept under `name`."""
        result, log = self.out / f"{name}.json", self.out / f"{name}.txt"
        listed = ",".join(f"{core}-{core}" for core in cores or [self.load_core])
        command = [self.binary, "bench", *arguments, f"--cores={listed}", f"--json={result}"]
        # The report says so, and a broker that misses a rate must not drop out of a comparison.
        command += ["--allow-missed-rate"] * ("floor" not in arguments)
        with log.open("wb") as output:
            process = spawn(command, output, output)
        if finish(process):
            raise Failure(log.read_text().strip().rpartition("\n")[2])
        report: Report = json.loads(result.read_text())
        self.say(f"{name:36} {rate(report):12,.0f} records/s, limit: {report['limit']}")
        return report


def finish(process: subprocess.Popen[bytes]) -> int:
    try:
        return process.wait()
    finally:
        process.kill()
        process.wait()


def main(
    parser: argparse.ArgumentParser,
    arguments: argparse.Namespace,
    measure: Callable[[Session], str],
) -> None:
    """Prints and keeps the Markdown that `measure` returns, and fails if any of its steps did."""
    allowed = os.sched_getaffinity(0)
    if len({arguments.broker_core, arguments.load_core} & allowed) < 2:
        parser.error(f"the broker and the load need a core each, out of {sorted(allowed)}")
    if arguments.binary and not shutil.which(arguments.binary.resolve()):
        parser.error(f"{arguments.binary} is not a program")
    if arguments.out.is_dir() and any(arguments.out.iterdir()):
        parser.error(f"{arguments.out} is not empty")
    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(prefix="hayase-suite-", dir=arguments.dir) as data:
            session = Session(arguments, Path(data).resolve())
            session.out.mkdir(parents=True, exist_ok=True)
            text = measure(session)
    except (Failure, OSError, KeyboardInterrupt) as failure:
        sys.exit(f"{parser.prog}: {str(failure) or 'interrupted'}")
    text += f"\nCommand: `{' '.join([parser.prog, *sys.argv[1:]])}`\n"
    text += "".join(f"\nFailed: {failure}\n" for failure in session.failures)
    (session.out / "results.md").write_text(text)
    print(text, end="")
    session.say(f"Results and logs are in {session.out}")
    sys.exit(bool(session.failures))


def rate(report: Report) -> float:
    """Records a second: those read where a backlog drains, and otherwise those written."""
    return float(
        report["consumed_records_per_sec" if report["drains_backlog"] else "records_per_sec"]
    )


def work(report: Report) -> float:
    """Records produced and consumed per CPU-second of the broker."""
    per_sec = report["records_per_sec"] + report["consumed_records_per_sec"]
    return float(per_sec * report["measured_secs"] / report["broker"]["cpu_secs"])


def cpu_us_per_record(report: Report) -> float:
    """Of the broker, for a record that is both written and read."""
    return float(report["broker"]["cpu_secs_per_million_records"])


def median(reports: Iterable[Report], figure: Callable[[Report], float]) -> float:
    return statistics.median(map(figure, reports))


def amount(value: float) -> str:
    """About three significant digits, or all of the whole ones."""
    places = 0 if isinstance(value, int) else sum(0 < value < bound for bound in (1, 10, 100))
    return f"{value:,.{places}f}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]], word_columns: int = 1) -> str:
    """Markdown. The columns after the first `word_columns` are aligned to the right."""
    rule = "|---" * word_columns + "|--:" * (len(header) - word_columns) + "|\n"
    first, *rest = (f"| {' | '.join(row)} |\n" for row in [header, *rows])
    return first + rule + "".join(rest)

"""Runs each workload against Hayase and Apache Kafka in turn, on one core and one disk, under the
same load from another core. It prints Markdown that ends with the speed targets, and draws their
chart as ratios.svg.

A run that fails is reported, the rest go on, and the exit code is 1. A missed target is no failure.
Ctrl-C ends the runs and reports on those that are done.
Kafka runs on $JAVA_HOME, or else on the newest JDK in /usr/lib/jvm.
"""

import argparse
import json
import statistics
from pathlib import Path

from launcher.system import ROOT, Failure, run

from . import chart, cross_check, footprint, host, targets
from .brokers import hayase
from .kafka import Kafka, Profile, jdk, profiles
from .session import (
    Report,
    Session,
    add_congestion_control,
    main,
    make_parser,
    positive,
    rate,
    whole,
    workload_file,
)
from .tls import CIPHER, VERSION, Tls

ON_ONE = [
    *["bulk", "fan-out", "backlog", "small", "compressed", "compressed-zstd", "unbatched", "keyed"],
    *["durable", "durable-1", "durable-100", "latency", "retention"],
    *["queue", "queue-200", *targets.EVERYDAY],
    *["partitions-10000", "sustained"],
]
ON_THREE = ["replicated", "latency-replicated", "keyed-replicated"]
# These take minutes, so they run once, after the others.
LONG = ["partitions-10000", "sustained"]
# Retention needs a setting that only a broker started by the generator gets.
OVER_TLS = [name for name in ON_ONE if name not in ("retention", "sustained")]
EVERYTHING = [*ON_ONE, *ON_THREE, "footprint"]
BRIEF = ["bulk", "unbatched"]
# Hayase's live traffic, with and without the draining or the deleting.
LIVE_TRAFFIC = {"backlog": ["backlog-none"], "retention": ["retention-paced", "retention-none"]}
# With one I/O thread, Kafka's syncs could not overlap.
DURABLE_PROFILE = "wide-io"
# The JVM compiles a path once it is hot, so the warm-up takes each of them. Costly requests
# come first and last: they need the most compiling.
WARM_UP = [
    *["unbatched", "keyed", "unbatched", "small", "compressed", "compressed-zstd", "durable"],
    *["keyed", "bulk", "latency", "keyed", "unbatched"],
]
# Share groups have paths of their own, and this comes on top of the rest if they are measured.
QUEUE_WARM_UP = ["queue", "queue-200", "queue"]
PEAK_RUNS = 3
OURS = ("hayase", "floor", targets.UNSYNCED)
NO_SYNC = "--topic-config=flush.messages=9223372036854775807"


class Comparison:
    def __init__(self, session: Session, arguments: argparse.Namespace) -> None:
        self.session, self.arguments = session, arguments
        self.profile = profiles()[arguments.profile]
        self.tls = Tls(session.data) if arguments.tls else None
        self.files: list[Path] = []
        self.runs: targets.Runs = {}
        self.footprint: footprint.Figures = {}
        self.disk: dict[str, float] = {}
        self.cross_checked: cross_check.Rates = {}
        self.half_peak = session.out / f"{targets.HALF_PEAK}.yaml"

    def timing(self, workload: str) -> list[str]:
        """A workload whose file has a warm-up or a duration needs all of it."""
        arguments, text = self.arguments, self.file(workload).read_text()
        flags = [] if "\nwarmup:" in text else [f"--warmup={arguments.warmup}"]
        if "\nduration:" in text:
            return [*flags, "--timeout=5m"]
        return [*flags, f"--duration={arguments.duration}", f"--max-bytes={arguments.max_bytes}"]

    def file(self, workload: str) -> Path:
        return self.half_peak if workload == targets.HALF_PEAK else workload_file(workload)

    def prepare(self, kafka: Kafka, workload: str) -> None:
        if not self.arguments.tune and len(kafka.nodes) == 1:
            least = profiles()[DURABLE_PROFILE].io_threads if "durable" in workload else 0
            kafka.set_io_threads(max(least, self.profile.io_threads))

    def on_kafka(self, kafka: Kafka, name: str, workload: str, *flags: str) -> Report:
        for node in kafka.nodes:
            node.check_alive()
        try:
            return self.session.bench(name, self.file(workload), *kafka.flags(), *flags)
        finally:
            kafka.settle()
            self.session.sync()

    def run_once(self, kafka: Kafka, workload: str, label: str, name: str) -> Report:
        session, flags = self.session, [f"--label={label}", *self.timing(workload)]
        if label not in OURS:
            self.prepare(kafka, workload)
        session.fill_page_cache(workload)
        if label in OURS and self.tls:
            with hayase(session, name + "-broker", tls=self.tls) as ours:
                ours.launch()
                report = session.bench(name, self.file(workload), *ours.flags(), *flags)
        elif label in OURS:
            command = [*["floor"] * (label == "floor"), self.file(workload)]
            flags += [NO_SYNC] * (label == targets.UNSYNCED)
            report = session.bench(name, *command, *session.own_broker(), *flags)
            session.sync()
        else:
            report = self.on_kafka(kafka, name, workload, *flags)
        if workload in ("retention-paced", "sustained") and not report["records_deleted"]:
            raise Failure("nothing was deleted: raise --duration")
        return report

    def measure(self, kafka: Kafka, workload: str, label: str, number: int) -> None:
        name = f"{workload}-{label}-{number}"
        with self.session.step(name):
            report = self.run_once(kafka, workload, label, name)
            self.files.append(self.session.out / f"{name}.json")
            self.runs.setdefault((workload, label), []).append(report)

    def warm_up(self, kafka: Kafka, profile: Profile, measured: list[str]) -> None:
        kafka.launch()
        workloads = WARM_UP if len(kafka.nodes) == 1 else ON_THREE
        each_ms = 1000 * self.arguments.jvm_warmup // len(workloads)
        if set(measured) & set(QUEUE_WARM_UP):
            workloads = [*workloads, *QUEUE_WARM_UP]
        flags = ["--warmup=0s", f"--duration={each_ms}ms", "--max-bytes=6GiB", "--timeout=90s"]
        for index, workload in enumerate(workloads):
            name = f"warm-up-{profile.name}-{index}-{workload}"
            self.prepare(kafka, workload)
            # A JVM this cold may acknowledge nothing in a short run. If it is broken, the
            # measured runs say so.
            try:
                self.on_kafka(kafka, name, workload, *flags)
            except Failure as failure:
                self.session.say(f"{name}: {failure}")

    def find_half_peak(self, kafka: Kafka) -> None:
        flags = ["--rate=0", *self.timing("latency")]
        peaks = []
        for number in range(1, min(PEAK_RUNS, self.arguments.rounds) + 1):
            self.session.fill_page_cache("bulk")
            peaks.append(rate(self.on_kafka(kafka, f"latency-peak-{number}", "latency", *flags)))
        lines = workload_file("latency").read_text().splitlines()
        kept = [line for line in lines if not line.startswith(("#", "rate:"))]
        half = f"rate: {statistics.median(peaks) / 2:.0f}\n"
        self.half_peak.write_text("\n".join([*kept, half]))

    def interleave(self, kafka: Kafka, workloads: list[str], rounds: int) -> None:
        for number in range(1, rounds + 1):
            order = 1 if number % 2 else -1
            for workload in workloads:
                for node in kafka.nodes:
                    node.check_alive()
                labels = ["kafka", "hayase"]
                if not self.tls:
                    labels += ["floor"] * (workload == "bulk")
                    labels += [targets.UNSYNCED] * (workload in targets.AGAINST_UNSYNCED)
                for label in labels[::order]:
                    self.measure(kafka, workload, label, number)
                for live in LIVE_TRAFFIC.get(workload, [])[::order]:
                    self.measure(kafka, live, "hayase", number)

    def under_kafkas_tools(self, kafka: Kafka, label: str, name: str) -> tuple[float, float]:
        session, records = self.session, self.arguments.cross_check
        if label == "kafka":
            rates = cross_check.measure(session, kafka, records)
            kafka.settle()
        else:
            with hayase(session, name) as ours:
                ours.launch()
                rates = cross_check.measure(session, ours, records)
        session.sync()
        return rates

    def check_with_kafkas_tools(self, kafka: Kafka) -> None:
        kafka.set_io_threads(self.profile.io_threads)
        for number in range(1, self.arguments.rounds + 1):
            for label in ["kafka", "hayase"][:: 1 if number % 2 else -1]:
                name = f"cross-check-{label}-{number}"
                written, read = self.under_kafkas_tools(kafka, label, name)
                self.session.say(f"{name}: wrote {written:.0f} MiB/s, read {read:.0f}")
                self.cross_checked.setdefault(label, []).append((written, read))

    def compare_alone(self, workloads: list[str]) -> None:
        session = self.session
        with Kafka(session, self.profile, tls=self.tls) as kafka:
            self.warm_up(kafka, self.profile, workloads)
            if "latency" in workloads:
                self.disk["sync_ms"] = host.sync_ms(session.data)
                with session.step("Kafka's peak rate for latency"):
                    self.find_half_peak(kafka)
                    workloads.insert(workloads.index("latency") + 1, targets.HALF_PEAK)
            brief = [workload for workload in workloads if workload not in LONG]
            self.interleave(kafka, brief, self.arguments.rounds)
            if self.arguments.cross_check and not self.tls:
                self.check_with_kafkas_tools(kafka)
            self.interleave(kafka, [workload for workload in workloads if workload in LONG], 1)

    def compare(self, chosen: list[str]) -> None:
        session = self.session
        if on_one := [workload for workload in chosen if workload in ON_ONE]:
            with session.step("one broker"):
                self.compare_alone(on_one)
        if "footprint" in chosen:
            # A start must not have to read its program from the disk.
            session.ballast.drop()
            self.footprint = footprint.measure(session, self.arguments.rounds)
            (session.out / "footprint.json").write_text(json.dumps(self.footprint, indent=2))
        if on_three := [workload for workload in chosen if workload in ON_THREE]:
            with session.step("three brokers"), Kafka(session, self.profile, 3) as kafka:
                self.warm_up(kafka, self.profile, on_three)
                self.interleave(kafka, on_three, self.arguments.rounds)

    def tune(self, workloads: list[str]) -> None:
        for profile in profiles().values():
            with self.session.step(profile.name), Kafka(self.session, profile) as kafka:
                self.warm_up(kafka, profile, workloads)
                for number in range(1, self.arguments.rounds + 1):
                    for workload in workloads:
                        self.measure(kafka, workload, profile.name, number)

    def method(self) -> str:
        arguments, session = self.arguments, self.session
        workloads = {workload for workload, _ in self.runs}
        profile = "each profile in bench/kafka-profiles" if arguments.tune else self.profile
        lines = [
            f"Broker on core {session.broker_core}, load on core {session.load_core}. Each run "
            f"measures {arguments.duration} after {arguments.warmup}, or until it has written "
            f"{arguments.max_bytes}.",
            f"TCP's congestion control was {host.congestion_control()}. Before each run that "
            "writes much, the page cache was filled. CPU time includes the kernel's write-back.",
            f"Kafka ran on JDK {jdk()[1]} with {profile}, after {arguments.jvm_warmup} s of load.",
            "By their defaults, Hayase and the floor synced every write before acknowledging it, "
            "and Kafka did not. Kafka synced where a workload sets flush.messages=1, as the "
            "durable ones do.",
        ]
        if not arguments.tune and any("durable" in workload for workload in workloads):
            threads = max(profiles()[DURABLE_PROFILE].io_threads, self.profile.io_threads)
            lines.append(f"For the durable workloads it had {threads} I/O threads.")
        if workloads & set(QUEUE_WARM_UP):
            lines.append(
                "Both brokers' share groups had Kafka's default settings. Kafka's warm-up was a "
                "quarter longer, with those workloads."
            )
        if self.tls:
            lines.append(f"Every connection of the load used {VERSION} with {CIPHER}.")
        if workloads & set(ON_THREE):
            lines.append(
                "With three replicas, three brokers shared the core and the disk, and each JVM "
                "had a 1 GiB heap."
            )
        if self.footprint:
            lines.append(f"For the footprint it had {profiles()[footprint.PROFILE]}.")
        return "\n".join(lines) + "\n"

    def render(self) -> str:
        out, parts = self.session.out, []
        if self.files:
            labels = [label for _, label in self.runs]
            baseline = "kafka" if "kafka" in labels else labels[0]
            command = [self.session.binary, "bench", "compare", f"--baseline={baseline}"]
            parts.append(run(*command, "--format=markdown", *self.files))
            (out / "comparison.html").write_text(run(*command, "--format=html", *self.files))
        parts.append(self.method())
        parts.append(targets.render_runs(self.runs))
        if self.cross_checked:
            parts.append(cross_check.render(self.cross_checked, self.arguments.cross_check))
        # The targets are for plain text.
        if not self.tls and (rows := targets.judge(self.runs, self.footprint | self.disk)):
            parts.append(targets.render(rows))
            (out / "ratios.svg").write_text(chart.draw(rows))
        return "\n".join(parts)


def measure(session: Session, arguments: argparse.Namespace) -> str:
    jdk()
    run(ROOT / "ci/kafka", "classpath")
    if arguments.congestion_control:
        host.use_own_network(arguments.congestion_control)
    comparison = Comparison(session, arguments)
    try:
        if arguments.tune:
            comparison.tune(arguments.workloads or BRIEF)
        else:
            comparison.compare(arguments.workloads or (BRIEF if arguments.tls else EVERYTHING))
    except KeyboardInterrupt:
        session.failures.append("interrupted")
    return comparison.render()


def parse() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser, names = make_parser("compare", __doc__), list(profiles())
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"(all: {', '.join(EVERYTHING)})")
    add("--rounds", type=positive, default=5, metavar="N", help="runs on each broker (5)")
    add("--duration", default="2s", metavar="TIME", help="the measured time of a run (2s)")
    add("--warmup", default="750ms", metavar="TIME", help="the time before it (750ms)")
    add("--max-bytes", default="2GiB", metavar="SIZE", help="the most that a run writes (2GiB)")
    add(
        "--jvm-warmup",
        type=lambda text: positive(text.removesuffix("s")),
        default=90,
        metavar="SECONDS",
        help="varied load on a new Kafka, in all (90)",
    )
    add_congestion_control(parser)
    add("--profile", choices=names, default=names[0], help=f"how Kafka runs ({names[0]})")
    add(
        "--cross-check",
        type=whole,
        default=2_000_000,
        metavar="N",
        help="records for Kafka's own tools; 0 skips them (2000000)",
    )
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--tls", action="store_true", help="load both brokers over TLS (bulk, unbatched)")
    mode("--tune", action="store_true", help="measure Kafka under each profile (bulk, unbatched)")
    arguments = parser.parse_args()
    arguments.workloads = list(dict.fromkeys(arguments.workloads))
    known = ON_ONE if arguments.tune else OVER_TLS if arguments.tls else EVERYTHING
    if unknown := [name for name in arguments.workloads if name not in known]:
        parser.error(f"no workload {unknown[0]}; there are {', '.join(known)}")
    return parser, arguments


if __name__ == "__main__":
    parser, arguments = parse()
    main(parser, arguments, lambda session: measure(session, arguments))

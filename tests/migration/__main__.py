"""Takes over a stopped Apache Kafka in place and hands it back, under Java and librdkafka clients.

clean         three brokers that also vote, with two log directories each
crash         the same after kill -9, with `hayase migrate` killed at each of its steps
controllers   dedicated controllers in a dynamic quorum, and a second take-over
single        one node
downtime      no test, but a measurement: the time without writes, beside a restart of Kafka
"""

import argparse
import dataclasses
import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from confluent_kafka import KafkaException
from launcher.system import ROOT, Failure

from . import downtime
from .deployment import Programs
from .scenario import SCENARIOS, Run


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "ci/migration", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("scenarios", nargs="+", choices=[*SCENARIOS, "downtime"], metavar="SCENARIO")
    built = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug/hayase"
    add("--binary", type=Path, default=built, help="default: the debug build, which `crash` needs")
    add("--keep", action="store_true", help="keep the logs and data, as after a failure")
    add("--kafka-version", default="", metavar="VERSION", help="default: that of ci/kafka-pom.xml")
    add("--log-dirs", type=int, metavar="N", help="for each broker, in place of the scenario's")
    add("--stay-on-kafka", action="store_true", help="only restart Kafka, to test the test")
    add = parser.add_argument_group("downtime").add_argument
    add("--partitions", type=int, default=10_000, metavar="N", help="default: 10000")
    add(
        "--mebibytes",
        type=int,
        default=500,
        metavar="N",
        help="on a hundredth of the partitions, and then ten times as much (default: 500)",
    )
    arguments = parser.parse_args()
    if min(arguments.partitions, arguments.mebibytes, arguments.log_dirs or 1) < 1:
        parser.error("--partitions, --mebibytes and --log-dirs must be at least 1")
    if not arguments.stay_on_kafka and not arguments.binary.is_file():
        parser.error(f"there is no {arguments.binary}: run cargo build, or give --binary")
    return arguments


def perform(name: str, arguments: argparse.Namespace, home: Path) -> str:
    programs = Programs(arguments.binary.resolve(), arguments.kafka_version)
    if name == "downtime":
        sizes = downtime.sizes(arguments.partitions, arguments.mebibytes)
        return downtime.measure_all(programs, sizes, arguments.stay_on_kafka, home)
    scenario = SCENARIOS[name]
    if arguments.log_dirs:
        layout = dataclasses.replace(scenario.layout, log_dirs=arguments.log_dirs)
        scenario = dataclasses.replace(scenario, layout=layout)
    return Run(scenario, programs, arguments.stay_on_kafka, home).perform()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    arguments = parse_arguments()
    for name in arguments.scenarios:
        home, began = Path(tempfile.mkdtemp(prefix=f"hayase-migration-{name}-")), time.monotonic()
        print(f"ci/migration: {name}, working in {home}", flush=True)
        try:
            outcome = perform(name, arguments, home)
        except (Failure, KafkaException, KeyboardInterrupt) as failure:
            why = str(failure) or "interrupted"
            sys.exit(f"\nci/migration: {name} FAILED: {why}\nThe logs are in {home}")
        print(f"ci/migration: {name} passed in {time.monotonic() - began:.0f} s: {outcome}")
        if not arguments.keep:
            shutil.rmtree(home)

"""Runs tiered storage against SeaweedFS, through a proxy that fails, under Java and librdkafka.

short     one broker: a refusing and a lying store, kill -9 in an upload, reads and a deletion
faults    three brokers under load, with each fault of the store for uploads and for downloads
crashes   kill -9 at each step of an upload, stops in hanging transfers, a deletion in an outage
restore   Kafka's DumpLogSegments on the objects, and `hayase topic restore` into a new cluster
"""

import argparse
import contextlib
import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from confluent_kafka import KafkaException
from launcher.system import ROOT, Failure

from .deployment import Site
from .scenarios import SCENARIOS


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "ci/tiering", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("scenarios", nargs="*", metavar="SCENARIO", help="default: all")
    built = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug/hayase"
    add("--binary", type=Path, default=built, help="default: the debug build")
    add("--keep", action="store_true", help="keep the logs and data, as after a failure")
    arguments = parser.parse_args()
    if not set(arguments.scenarios) <= set(SCENARIOS):
        parser.error(f"the scenarios are {', '.join(SCENARIOS)}")
    if not arguments.binary.is_file():
        parser.error(f"there is no {arguments.binary}: run cargo build, or give --binary")
    return arguments


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    arguments = parse_arguments()
    for name in arguments.scenarios or SCENARIOS:
        home, began = Path(tempfile.mkdtemp(prefix=f"hayase-tiering-{name}-")), time.monotonic()
        print(f"ci/tiering: {name}, working in {home}", flush=True)
        try:
            with contextlib.ExitStack() as stack:
                outcome = SCENARIOS[name](Site(arguments.binary.resolve(), home, stack))
        except (Failure, KafkaException, OSError, KeyboardInterrupt) as failure:
            why = str(failure) or "interrupted"
            sys.exit(f"\nci/tiering: {name} FAILED: {why}\nThe logs are in {home}")
        print(f"ci/tiering: {name} passed in {time.monotonic() - began:.0f} s: {outcome}")
        if not arguments.keep:
            shutil.rmtree(home)

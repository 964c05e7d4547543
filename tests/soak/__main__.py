"""Runs a broker under a light mixed load, and fails unless its memory and descriptors stay flat."""

import argparse
import contextlib
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from launcher.node import Node, hayase_command
from launcher.system import HOST, ROOT, free_port

from soak.check import DISK_LIMIT_BYTES, MIB, Sample, faults, trend
from soak.load import PATIENCE_S, Load

# Whatever a broker keeps for days is kept for a minute or less, so that it levels off early.
SETTINGS = {
    "log.retention.check.interval.ms": 1000,
    "log.cleaner.backoff.ms": 2000,
    "log.segment.delete.delay.ms": 0,
    "group.initial.rebalance.delay.ms": 0,
    "offsets.retention.minutes": 1,
    "offsets.retention.check.interval.ms": 5000,
    "offsets.topic.num.partitions": 4,
    "producer.id.expiration.ms": 60_000,
    "transactional.id.expiration.ms": 60_000,
    "transaction.remove.expired.transaction.cleanup.interval.ms": 5000,
    "transaction.state.log.num.partitions": 4,
    "share.coordinator.state.topic.num.partitions": 4,
    "share.coordinator.state.topic.prune.interval.ms": 10_000,
    "share.coordinator.state.topic.segment.bytes": MIB,
    "transaction.state.log.segment.bytes": MIB,
    "remote.log.storage.system.enable": "true",
    "remote.log.manager.task.interval.ms": 1000,
}


def measure(pid: int, load: Load) -> Sample:
    disk_bytes = 0
    for folder, _, names in os.walk(load.home):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                disk_bytes += Path(folder, name).stat().st_size
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return Sample(
        resident_bytes=pages * os.sysconf("SC_PAGE_SIZE"),
        descriptors=len(os.listdir(f"/proc/{pid}/fd")),
        disk_bytes=disk_bytes,
        written_bytes=load.written_bytes(),
    )


def soak(pid: int, load: Load, seconds: float) -> list[Sample]:
    over = threading.Event()

    def repeat(part: Callable[[int], None]) -> str:
        try:
            for number in itertools.count():
                if over.is_set():
                    break
                part(number)
            return f"{number} of {part.__name__}"
        finally:
            over.set()

    load.prepare()
    parts = [
        load.stream,
        load.write_keys,
        load.visit_as_group,
        load.use_a_topic,
        load.churn_connections,
        load.transact,
        load.use_a_queue,
        load.visit_as_worker,
        load.use_the_store,
        load.log_in,
    ]
    samples: list[Sample] = []
    with ThreadPoolExecutor(len(parts)) as pool:
        rounds = pool.map(repeat, parts)
        try:
            # Counted, not timed, so that a pause of the machine does not shorten the run.
            while len(samples) < seconds and not over.wait(1):
                samples.append(last := measure(pid, load))
                if last.disk_bytes > DISK_LIMIT_BYTES:
                    raise RuntimeError(f"the data has grown to {last.disk_bytes // MIB} MiB")
                if len(samples) % 60 == 0:
                    print(
                        f"{len(samples) // 60} min: {last.resident_bytes / MIB:.1f} MiB resident,"
                        f" {last.descriptors} descriptors, {last.disk_bytes // MIB} MiB on disk"
                        f" of {last.written_bytes // MIB} written",
                        flush=True,
                    )
        finally:
            over.set()
        print("rounds:", ", ".join(rounds))
    return samples


def run(binary: Path, seconds: float, home: Path) -> list[Sample]:
    plain, sasl, http = ((HOST, free_port()) for _ in range(3))
    (store := home / "store").mkdir()
    own = {
        "listeners": "PLAINTEXT://{}:{},SASL_PLAINTEXT://{}:{}".format(*plain, *sasl),
        "http.address": "{}:{}".format(*http),
        "remote.log.storage.url": store.as_uri(),
    }
    broker = Node(1, plain, home / "log")
    broker.command = hayase_command(binary, plain, home / "data", SETTINGS | own)
    broker.start()
    try:
        broker.wait_until_ready()
        assert broker.process
        load = Load(binary, home, plain, sasl, http)
        samples = soak(broker.process.pid, load, seconds)
        if idle := load.idle_counters():
            raise RuntimeError(f"these never rose: {', '.join(idle)}")
        broker.stop(PATIENCE_S)
        if broker.has_logged(" ERROR ", 0):
            raise RuntimeError("the broker logged an error")
        return samples
    except Exception:
        print(broker.log.read_text()[-5000:], file=sys.stderr)
        raise
    finally:
        broker.kill()


def main() -> int:
    parser = argparse.ArgumentParser(prog="ci/soak", description=__doc__)
    parser.add_argument("--binary", type=Path, help="a hayase to use in place of a release build")
    parser.add_argument("--minutes", type=float, default=30, help="how long to run (default: 30)")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if args.binary is None:
        subprocess.run(["cargo", "build", "--locked", "--release"], cwd=ROOT, check=True)
        args.binary = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release/hayase"
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="hayase-soak-") as home:
        samples = run(args.binary.resolve(), args.minutes * 60, Path(home))
    if found := faults(samples):
        print("ci/soak: FAILED:", "; ".join(found))
        return 1
    memory = [size / MIB for size in trend(samples, lambda sample: sample.resident_bytes)]
    descriptors = trend(samples, lambda sample: sample.descriptors)
    used = os.times()
    cores = (sum(used[:4])) / (time.monotonic() - began)
    print("ci/soak: passed; resident MiB {:.1f} then {:.1f},".format(*memory), end=" ")
    print("descriptors {:.0f} then {:.0f},".format(*descriptors), f"{cores:.2f} cores in all")
    return 0


if __name__ == "__main__":
    sys.exit(main())

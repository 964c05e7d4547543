"""What a broker with one core costs before it does any work: time to start, memory, idle CPU."""

import shutil
import statistics
import time

from launcher.system import Failure

from .brokers import Brokers, hayase
from .host import MIB
from .kafka import Kafka, profiles
from .session import Session, workload_file

# Kafka's own defaults. The other profiles touch a larger heap at the start, which would count
# against both its time and its memory.
PROFILE = "stock"
CLUSTER_PARTITIONS = 1000
SETTLE_S, IDLE_S = 1, 6
LOAD = ["--warmup=0s", "--duration=5s", "--max-bytes=3GiB"]
Figures = dict[str, float]


def measure(session: Session, rounds: int) -> Figures:
    figures: Figures = {}
    with session.step("footprint"):
        alone(session, rounds, figures)
    with session.step("footprint of a cluster"), hayase(session, "idle-cluster", 3) as cluster:
        cluster.launch()
        cluster.create_topic("idle", CLUSTER_PARTITIONS)
        time.sleep(SETTLE_S)
        figures["cluster_idle_cpu_percent"] = cluster.idle_cpu_percent(IDLE_S)
    return figures


def alone(session: Session, rounds: int, figures: Figures) -> None:
    """Each start is on a new directory. Kafka's has been formatted, and that is not timed."""
    with Kafka(session, profiles()[PROFILE]) as kafka, hayase(session, "footprint") as ours:
        kafka.format()
        formatted = shutil.copytree(kafka.home, session.data / "formatted")
        sides: dict[str, Brokers] = {"kafka": kafka, "hayase": ours}
        times: dict[str, list[float]] = {label: [] for label in sides}
        for number in range(1, rounds + 1):
            for label, brokers in sides.items():
                shutil.rmtree(brokers.home, ignore_errors=True)
                if brokers is kafka:
                    shutil.copytree(formatted, kafka.home)
                session.sync()
                times[label].append(brokers.launch())
                session.say(f"{label} served its first request after {times[label][-1]:.3f} s")
                figures[f"{label}_ready_s"] = statistics.median(times[label])
                if number == rounds:
                    idle_and_loaded(session, label, brokers, figures)
                brokers.kill()


def idle_and_loaded(session: Session, label: str, brokers: Brokers, figures: Figures) -> None:
    time.sleep(SETTLE_S)
    # A JVM this young is still compiling, so its CPU says nothing of an idle Kafka.
    if label == "hayase":
        figures["idle_cpu_percent"] = brokers.idle_cpu_percent(IDLE_S)
    figures[f"{label}_idle_rss_mib"] = brokers.rss_mib()
    report = session.bench(f"footprint-{label}", workload_file("bulk"), *brokers.flags(), *LOAD)
    if not (peak_bytes := report["broker"]["peak_rss_bytes"]):
        raise Failure(f"the memory of {label} could not be read")
    figures[f"{label}_bulk_rss_mib"] = peak_bytes / MIB

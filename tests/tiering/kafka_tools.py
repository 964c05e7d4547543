"""What Apache Kafka's own tools make of a tiered topic and of its objects."""

import re
import subprocess
from pathlib import Path

from chaos.load import java
from launcher.system import DEADLINE_S, Failure, run

from .deployment import Topic
from .tiers import EARLIEST_LOCAL, LATEST_TIERED


def tool(name: str) -> list[object]:
    return java(f"org.apache.kafka.tools.{name}")


def check_offsets(topic: Topic) -> None:
    """kafka-get-offsets must put the border of the tiers where the bucket has it."""
    ends = [topic.remote(partition).uploads[-1].end for partition in topic.partitions]
    flags = [f"--bootstrap-server={topic.cluster.bootstrap}", f"--topic={topic.name}"]
    for time, below in (EARLIEST_LOCAL, 0), (LATEST_TIERED, 1):
        found = run(*tool("GetOffsetShell"), *flags, f"--time={time}").split()
        if found != (expected := [f"{topic.name}:{p}:{end - below}" for p, end in enumerate(ends)]):
            raise Failure(f"kafka-get-offsets gives {found} for {time}, and not {expected}")


def check_dump(topic: Topic, folder: Path) -> None:
    """DumpLogSegments must accept the first partition's objects, and list each record once."""
    remote = topic.remote()
    folder.mkdir()
    for key in remote.keys:
        if not key.endswith((".json", ".resume")):
            (folder / Path(key).name).write_bytes(remote.bucket.get(key))
    files = ",".join(map(str, sorted(folder.iterdir())))
    command = [*map(str, tool("DumpLogSegments")), "--deep-iteration", f"--files={files}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_S)
    # It reports a mismatch on standard error and exits 0. It also expects each file to begin at 0.
    complaints = re.sub(r"Non-consecutive .*\n  -1 is followed by \d+\n", "", done.stderr)
    complaints += "".join(re.findall(".*(?:invalid|mismatch|isvalid: false).*", done.stdout, re.I))
    if done.returncode or complaints:
        raise Failure(f"DumpLogSegments exited with {done.returncode}: {complaints}")
    offsets = list(map(int, re.findall(r"^\| offset: (\d+)", done.stdout, re.MULTILINE)))
    if offsets != list(range(remote.uploads[-1].end)):
        raise Failure(f"DumpLogSegments lists {len(offsets)} of {remote.uploads[-1].end} records")
    entries = {
        ".index": r"^offset: \d+ position: ",
        ".timeindex": r"^timestamp: \d+ offset: ",
        ".txnindex": r"^version: 0 producerId: ",
        ".snapshot": r"^producerId: \d+ producerEpoch: ",
    }
    for suffix, entry in entries.items():
        if not re.search(entry, done.stdout, re.MULTILINE):
            raise Failure(f"DumpLogSegments shows no entry of a {suffix} file")

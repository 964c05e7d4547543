"""The driver for kcat: it turns the common command line into kcat's."""

import os
import re
import signal
import subprocess
import sys

import common

# With -Z, kcat prints NULL for a null or an empty field, and sends an empty one as null.
OUTPUT = ["-Z", "-f", r"record\t%p\t%o\t%T\t%k\t%s\t%h\n", "-X", "fetch.wait.max.ms=100"]


def connection(job):
    security = common.librdkafka_security(job)
    return ["-b", job.broker, *(f"-X{name}={value}" for name, value in security.items())]


def write(job):
    """kcat stamps records itself, and gives them all the first record's headers."""
    records = list(common.input_records())
    command = ["kcat", "-P", *connection(job), "-t", job.topic, "-p", job.partition]
    command += ["-z", job.codec, "-Z", "-K", "\t", "-X", "linger.ms=50"]
    for name, value in records[0]["headers"]:
        command += ["-H", name if value is None else f"{name}={value.decode()}"]
    lines = [b"%s\t%s\n" % (r["key"] or b"", r["value"] or b"") for r in records]
    subprocess.run(command, input=b"".join(lines), check=True)


def read(job):
    command = ["kcat", "-C", *connection(job), "-t", job.topic, "-o", "beginning", "-c", job.count]
    command += ["-X", "check.crcs=true", "-X", f"max.partition.fetch.bytes={job.fetch_bytes}"]
    os.execvp("kcat", command + OUTPUT)


def member(job):
    settings = [
        f"session.timeout.ms={job.session_ms}",
        "heartbeat.interval.ms=300",
        "auto.commit.interval.ms=200",
        "auto.offset.reset=earliest",
        "reconnect.backoff.max.ms=500",
        "partition.assignment.strategy="
        + ("cooperative-sticky" if job.assignor == "cooperative" else "range"),
    ]
    if job.instance:
        settings.append(f"group.instance.id={job.instance}")
    # -E outlasts a broker's restart. Only the debug log shows generations.
    command = ["kcat", *connection(job), "-G", job.group, "-E", "-d", "cgrp", *OUTPUT]
    command += [f"-X{setting}" for setting in settings] + [job.topic]
    # Line buffering keeps kcat's lines whole beside the ones written here.
    kcat = subprocess.Popen(["stdbuf", "-oL", *command], stderr=subprocess.PIPE, text=True)
    signal.signal(signal.SIGTERM, lambda *_: kcat.terminate())
    generation, owned = -1, set()
    for line in untangle(kcat.stderr):
        if joined := re.search(r"JoinGroup response: GenerationId (\d+)", line):
            generation = int(joined[1])
        elif line.startswith("% Group"):
            partitions = {int(p) for p in re.findall(r"\[(\d+)\]", line)}
            if "revoke" in line:
                owned -= partitions
            else:
                owned |= partitions
                common.print_owned(generation, owned)
        if not line.startswith(("%7|", "% Reached end")):
            print(line, end="", file=sys.stderr)
    sys.exit(kcat.wait())


def untangle(stream):
    """kcat writes a line in pieces, and librdkafka's threads log whole lines between them."""
    pieces = ""
    for line in stream:
        if logged := re.search(r"%\d\|", line):
            pieces += line[: logged.start()]
            yield line[logged.start() :]
        else:
            yield pieces + line
            pieces = ""


common.main(write, read, member)

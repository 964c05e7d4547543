"""Paths, child processes and waiting."""

import functools
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from launcher.system import CACHE, DEADLINE_S, ROOT, free_port, now_ms, wait_for  # noqa: F401

HAYASE = Path(os.environ.get("HAYASE_TEST_BINARY", ROOT / "target/debug/hayase")).resolve()


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            outcome = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
            outcome(f"{program} is not installed")


def run_to_end(command, stdin, timeout_s):
    try:
        return subprocess.run(
            list(map(str, command)), input=stdin, capture_output=True, text=True, timeout=timeout_s
        )
    except subprocess.TimeoutExpired as stalled:
        stdout, stderr = stalled.stdout or b"", stalled.stderr or b""
        tails = (stdout[-2000:] + stderr[-4000:]).decode(errors="replace")
        raise AssertionError(f"{command} stalled\n{tails}") from None


def run(*command, stdin="", timeout_s=DEADLINE_S):
    """Runs a command that must succeed, and returns its standard output."""
    done = run_to_end(command, stdin, timeout_s)
    assert done.returncode == 0, f"{command}\n{done.stdout[-2000:]}\n{done.stderr[-4000:]}"
    return done.stdout


def failure_of(*command, stdin=""):
    """Runs a command that must fail, and returns its standard error."""
    done = run_to_end(command, stdin, DEADLINE_S)
    assert done.returncode == 1, f"{command}\n{done.stdout[-2000:]}\n{done.stderr[-4000:]}"
    return done.stderr


@functools.cache
def kafka_classpath():
    require("java", "mvn")
    return run(ROOT / "ci/kafka", "classpath", timeout_s=None).strip()


def kafka_tool(name, *arguments, **options):
    kafka_classpath()
    return run(ROOT / "ci/kafka", "run", f"org.apache.kafka.tools.{name}", *arguments, **options)


def table(output):
    """The rows of a table that a tool printed, by column name."""
    names, *rows = (line.split() for line in output.splitlines() if line.strip())
    return [dict(zip(names, row, strict=True)) for row in rows]


class Process:
    """A child in a process group of its own, whose output goes to a file. Its standard error is
    the test's, which pytest shows on a failure."""

    def __init__(self, command, output):
        self.output = output
        output.write_bytes(b"")
        with output.open("ab") as file:
            self.child = subprocess.Popen(
                list(map(str, command)), stdin=subprocess.DEVNULL, stdout=file, process_group=0
            )

    def lines(self):
        return self.output.read_text().split("\n")[:-1]

    def assert_running(self):
        assert self.child.poll() is None, f"{self.child.args} exited with {self.child.returncode}"

    def terminate(self):
        self.assert_running()
        self.child.terminate()
        return self.child.wait(DEADLINE_S)

    def kill(self):
        if self.child.poll() is None:
            os.killpg(self.child.pid, signal.SIGKILL)
            self.child.wait()

"""Runs `hayase migrate` on one node, and checks what it does to the files."""

import contextlib
import re
import shutil
import subprocess
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from launcher.system import DEADLINE_S, Failure, run, spawn, wait_for

from .check import differences, interruption_faults, require_none
from .deployment import Server
from .files import contents, segment_inodes


class Migration:
    """`direction` is from-kafka or to-kafka. All output goes to one log for each node."""

    def __init__(self, hayase: Path, direction: str, server: Server) -> None:
        self.server = server
        self.command = [hayase, "migrate", direction, server.properties]
        self.name = f"migrate {direction} on {server}"
        self.log = server.log.with_name(f"node-{server.id}-migrate.log")

    def attempt(
        self, *flags: str, kill_at_step: int = 0, within_s: int = DEADLINE_S
    ) -> tuple[int, str]:
        """Returns the exit status and the output."""
        variables = [f"HAYASE_TEST_KILL_AT_STEP={kill_at_step}"] if kill_at_step else []
        command = ["env", *variables, *self.command, *flags]
        with spawn(command, subprocess.PIPE, subprocess.STDOUT) as process:
            try:
                output = process.communicate(timeout=within_s)[0].decode(errors="replace")
            except subprocess.TimeoutExpired:
                process.kill()
                raise Failure(f"waited {within_s} s in vain for {self.name}") from None
        with self.log.open("a") as log:
            print("===", *command, f"\n{output}=== status {process.returncode}", file=log)
        return process.returncode, output

    def succeed(self, *flags: str, within_s: int = DEADLINE_S) -> str:
        status, output = self.attempt(*flags, within_s=within_s)
        if status:
            raise Failure(f"{self.name} ended with {status}:\n{output}")
        return output

    def check_unchanged(self, before: dict[str, str], by: str) -> None:
        changes = differences(before, contents(self.server.data))
        require_none(f"{by} of {self.name} changed files", changes)

    def check_refusal(self, of: str, reason: str) -> None:
        """The output must match the pattern `reason`."""
        before = contents(self.server.data)
        status, output = self.attempt("--execute")
        if status != 1 or not re.search(reason, output):
            raise Failure(f"{self.name} should refuse {of}, and ended with {status}:\n{output}")
        self.check_unchanged(before, f"the refusal of {of}")

    def check_refuses_running_server(self) -> None:
        data = self.server.data
        with self.server.frozen():
            # The kernel may still be finishing writes.
            wait_for("the files to settle", lambda: contents(data) == contents(data))
            self.check_refusal("a running server", "running|in use|locked")

    def check_refuses_missing_log_dir(self) -> None:
        log_dir = self.server.log_dirs[-1]
        unmounted = log_dir.rename(self.server.data.with_name("unmounted"))
        self.check_refusal("a missing directory", re.escape(str(log_dir)))
        unmounted.rename(log_dir)

    def check_dry_run(self) -> None:
        before = contents(self.server.data)
        if "--execute" not in (plan := self.succeed()):
            raise Failure(f"the plan of {self.name} does not say how to go on:\n{plan}")
        self.check_unchanged(before, "the dry run")

    def is_killed_at(self, step: int) -> bool:
        status, output = self.attempt("--execute", kill_at_step=step)
        if status > 0:
            raise Failure(f"{self.name} ended with {status} before step {step}:\n{output}")
        if status == 0 and step == 1:
            raise Failure(f"{self.name} did not kill itself. Only a debug build does")
        return status < 0

    def execute(self, is_interrupted: bool) -> None:
        """If interrupted, the first run is killed at its first step, the next at its second..."""
        inodes = segment_inodes(self.server)
        if is_interrupted:
            next(step for step in count(1) if not self.is_killed_at(step))
        else:
            self.succeed("--execute")
        now = segment_inodes(self.server)
        require_none(f"{self.name} copied, added or removed segments", differences(inodes, now))
        finished = contents(self.server.data)
        self.succeed("--execute")
        self.check_unchanged(finished, "a second run")

    @contextlib.contextmanager
    def on_copy(self) -> Iterator[None]:
        """Puts a copy in place of the node's data. After a failure both stay, as evidence."""
        data = self.server.data
        original = data.rename(data.with_name(f"{data.name}-original"))
        run("cp", "--archive", original, data)
        yield
        shutil.rmtree(data)
        original.rename(data)

    def check_each_interruption(self) -> int:
        """On copies of the data: a run that is killed at any step and then repeated must leave the
        same files as one that is not. Returns the number of steps.
        """
        with self.on_copy():
            self.succeed("--execute")
            first = contents(self.server.data)
        resumed = []
        for step in count(1):
            with self.on_copy():
                if not self.is_killed_at(step):
                    last = contents(self.server.data)
                    break
                self.succeed("--execute")
                resumed.append(contents(self.server.data))
        faults = interruption_faults(first, last, resumed)
        require_none(f"{self.name} leaves other files after an interruption", faults)
        return len(resumed)

"""Podman, which the fixtures point at a store of their own."""

import subprocess
from pathlib import Path

from launcher.system import run, wait_for

PACKAGING = Path(__file__).resolve().parents[2] / "packaging"
IMAGE = "localhost/hayase"


def podman(*arguments, stdin=""):
    return run("timeout", 300, "podman", *arguments, stdin=stdin).strip()


def log_of(container):
    command = ["podman", "logs", container]
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)


def is_healthy(container):
    """Without systemd, Podman runs a health check only when it is asked to."""
    assert podman("inspect", "--format={{.State.Running}}", container) == "true", log_of(container)
    command = ["podman", "healthcheck", "run", container]
    return subprocess.run(command, capture_output=True).returncode == 0


def wait_until_healthy(*containers):
    wait_for("the health checks", lambda: all(map(is_healthy, containers)))


def write(address, line):
    run("timeout", 60, "kcat", "-b", address, "-t", "words", "-P", stdin=line + "\n")


def read(address):
    return run("timeout", 60, "kcat", "-b", address, "-t", "words", "-C", "-e").split()

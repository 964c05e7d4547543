"""bench/operations, on a small scale and with Hayase on both sides."""

import json
import os
import subprocess

import pytest
from harness.system import HAYASE, ROOT, require

pytestmark = [
    pytest.mark.hayase_only,
    pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two cores"),
]


def operations(out, base, *names):
    require("go", "kcat")
    flags = [f"--binary={HAYASE}", f"--base={base}", f"--out={out}"]
    flags += ["--scale=0.01", "--rounds=1", "--warm-up=0"]
    command = [ROOT / "bench/operations", *flags, *names]
    return subprocess.run(command, capture_output=True, text=True)


def test_every_operation_is_measured_on_both_sides_at_both_sizes(tmp_path):
    done = operations(tmp_path, HAYASE)
    assert done.returncode == 0, done.stderr
    samples = json.loads((tmp_path / "samples.json").read_text())
    names = {sample["operation"] for sample in samples}
    assert {"transactions", "tls", "consume-kcat", "catch-up", "recovery"} < names
    assert len(samples) == 4 * len(names)
    assert all(min(one["units"], one["seconds"], one["broker_cpu_s"]) > 0 for one in samples)
    assert all(f"\n| {name} | " in done.stdout for name in names)


def test_a_wrong_answer_fails_its_row_and_the_others_go_on(tmp_path):
    wrong = tmp_path / "wrong"
    wrong.write_text(
        f'#!/bin/sh\nexec "{HAYASE}" "$@" --set log.message.timestamp.type=LogAppendTime\n'
    )
    wrong.chmod(0o755)
    done = operations(tmp_path / "out", wrong, "list-offsets", "scram")
    assert done.returncode == 1
    assert "Failed: list-offsets-1-1: the offset for a time is 0, and should be" in done.stdout
    assert "| list-offsets |" not in done.stdout and "| scram |" in done.stdout

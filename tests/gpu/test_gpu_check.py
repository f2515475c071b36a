"""scripts/gpu_check.sh: what it reports of tests that fail, hang, crash or are cut off."""

import contextlib
import os
import re
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
from support import INTERPRETED

triton = pytest.importorskip("triton")

SCRIPTS = Path(__file__).parents[2] / "scripts"
smoke = runpy.run_path(str(SCRIPTS / "gpu_smoke.py"))

TESTS = """
import ctypes, os, subprocess, pytest  # for triton

def test_first(): pass
def test_wrong(): assert 1 + 1 == 3
def test_skipped(): pytest.skip()
def test_crash(): os.abort()
def test_stuck():
    subprocess.Popen(["sleep", "60"])
    ctypes.PyDLL(None).sleep(60)  # as a call that holds the GIL would
def test_last(): pass
"""
RUNNER = """
import sys
sys.path.insert(0, {scripts!r})
from gpu_check import *
step = Step(60, "a rehearsal", [Phase(["pytest", {tests!r}])])
sys.exit(not StepRun("step", step, parse(sys.argv[1:])).run())
"""


def start(folder, *options):
    (tests := folder / "test_tasks.py").write_text(TESTS)
    code = RUNNER.format(scripts=str(SCRIPTS), tests=str(tests))
    command = [sys.executable, "-c", code, "--out", str(folder), *options]
    return subprocess.Popen(command, env=os.environ | {"TRITON_INTERPRET": "1"})


def verdicts(folder):
    lines = (folder / "summary.txt").read_text().splitlines()
    return {line.split("::")[1]: line.split(" ")[1] for line in lines if "::" in line}


@pytest.mark.integration
@pytest.mark.parametrize("workers", ["1", "3"])
def test_a_hang_or_a_crash_names_its_test_and_the_others_still_run(tmp_path, workers):
    assert start(tmp_path, "--workers", workers, "--patience", "2").wait(50) == 1
    assert verdicts(tmp_path) == {
        "test_wrong": "FAILED",
        "test_skipped": "skipped",
        "test_crash": "CRASHED",
        "test_stuck": "HUNG",
    }
    assert "2 passed" in (tmp_path / "summary.txt").read_text()
    log = (tmp_path / "step.log").read_text()
    assert "in test_stuck" in log
    assert "assert (1 + 1) == 3" in log
    assert log.count("@@ started") == 6


@pytest.mark.integration
def test_a_step_ends_at_its_limit_and_says_what_it_left(tmp_path):
    assert start(tmp_path, "--workers", "1", "--seconds", "5", "-k", "stuck").wait(50) == 1
    assert verdicts(tmp_path) == {"test_stuck": "CUT"}
    assert "NOT RUN the rest" in (tmp_path / "summary.txt").read_text()


@pytest.mark.integration
def test_a_killed_step_keeps_its_results(tmp_path):
    runner, log = start(tmp_path, "--workers", "1"), tmp_path / "step.log"
    while not (log.exists() and log.read_text().endswith("test_stuck\n")):
        assert runner.poll() is None
        time.sleep(0.05)
    runner.kill()
    runner.wait()
    worker = int(log.read_text().splitlines()[-1].split("]")[0][1:])
    os.killpg(worker, signal.SIGKILL)  # which would otherwise last until the step's limit
    assert verdicts(tmp_path)["test_wrong"] == "FAILED"
    assert re.search(r"@@ passed .*::test_first", log.read_text())


def test_the_steps_fit_half_an_hour():
    steps = runpy.run_path(str(SCRIPTS / "gpu_check.py"))["STEPS"]
    limits = [step.seconds for step in steps.values()]
    assert max(limits) < 600
    assert sum(limits) <= 25 * 60


@pytest.mark.parametrize("name", smoke["CASES"])
def test_the_smoke_test_passes(backend, name):
    smoke["check"](name, backend.device)


@pytest.mark.skipif(INTERPRETED, reason="the interpreter replaces the compiler")
def test_the_smoke_test_launches_every_kernel(monkeypatch):
    from offline import CARDS, all_kernels, pretend

    # Nothing is compiled or run, so no bad id is found.
    monkeypatch.setattr(triton.JITFunction, "run", lambda *_, **__: mock.MagicMock())
    with pretend(CARDS["sm_90"]):
        for dtype, case in smoke["CASES"].values():
            with contextlib.suppress(AssertionError):
                smoke["run"](case, "cpu", dtype)
        assert not [kernel.function.__name__ for kernel in all_kernels() if not kernel.compiled]

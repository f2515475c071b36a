"""Test and benchmark padless on a GPU, offline, from the packages that are installed.

The steps go from the most informative to the least, and each stops at its limit. Every line is
written to the results folder as it comes, so a step that is killed keeps what it has done.
"""

import argparse
import contextlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
GOOD = ("passed", "skipped")


class Phase(NamedTuple):
    """Tasks of gpu_worker.py, which several processes share."""

    command: list[str]
    # For tasks that time the device or fill it. They run in parallel first, only to compile.
    alone: bool = False
    sanitized: bool = False
    backend: str = "triton"  # PADLESS_BACKEND; with none, padless chooses as it does for users


class Step(NamedTuple):
    seconds: float
    about: str
    phases: list[Phase]


ALONE = "waits or competing or two_billion or extra_memory"
DEVICE_TESTS = ["pytest", "-m", "gpu", "tests", "-k"]
OP_TESTS = ["pytest", "-m", "not gpu and not integration", "tests", "-k"]
SANITIZED = "(bfloat16 and each_shape) or (bad and not graph) or fault or same_as_on_the_cpu"
STEPS = {
    "smoke": Step(90, "every kernel once, against the reference", [Phase(["smoke"])]),
    "recurrent": Step(180, "the recurrent benchmark", [Phase(["recurrent"], alone=True)]),
    "build": Step(90, "the CPU kernels, if they are missing", [Phase(["build"])]),
    "test": Step(
        270,
        "the tests that need a device: races, graphs, waits and late errors",
        [Phase([*DEVICE_TESTS, f"not ({ALONE})"]), Phase([*DEVICE_TESTS, ALONE], alone=True)],
    ),
    "bench": Step(180, "the other benchmarks", [Phase(["bench"], alone=True)]),
    "models": Step(
        150,
        "whole models, attention, the loss and top-k, routed as for users",
        [Phase(["models"], alone=True, backend="")],
    ),
    "ops": Step(300, "the tests that every back end takes", [Phase([*OP_TESTS, "triton"])]),
    "torch": Step(
        90, "the same, on the torch back end", [Phase([*OP_TESTS, "torch"], backend="torch")]
    ),
    "sanitize": Step(
        150,
        "the smoke test and bad input under compute-sanitizer",
        [
            Phase(["smoke"], sanitized=True),
            Phase(["pytest", "-k", SANITIZED, "tests/gpu"], sanitized=True),
        ],
    ),
}


class StepRun:
    """One step's workers. They claim tasks by creating files, so any may die and be replaced."""

    def __init__(self, name: str, step: Step, options: argparse.Namespace) -> None:
        self.name, self.step, self.options = name, step, options
        self.verdicts: dict[str, str] = {}
        self.compiled = 0
        self._log = options.out / f"{name}.log"
        self._log.write_text("")
        self._start = time.monotonic()
        self._deadline = self._start + (options.seconds or step.seconds)
        self._workers: set[subprocess.Popen[str]] = set()

    def run(self) -> bool:
        """Whether every task ran, and none failed."""
        self._report(f"started: {self.step.about}")
        for phase in self.step.phases:
            if phase.sanitized and not _sanitizer():
                self._record("compute-sanitizer, which is not installed", "skipped")
                break
            self._run_phase(phase, self.options.workers, counts=not phase.alone)
            if phase.alone:
                self._run_phase(phase, 1, counts=True)
        totals = Counter(self.verdicts.values())
        summary = ", ".join(f"{count} {verdict}" for verdict, count in sorted(totals.items()))
        seconds = time.monotonic() - self._start
        self._report(f"{summary or 'no task'}; {self.compiled} kernels compiled; {seconds:.0f} s")
        return all(verdict in GOOD for verdict in totals)

    def _run_phase(self, phase: Phase, workers: int, counts: bool) -> None:
        """A pass that only compiles leaves at least a third of the time to the one that counts."""
        end = self._deadline if counts else (time.monotonic() + 2 * self._deadline) / 3
        with tempfile.TemporaryDirectory() as claims, ThreadPoolExecutor(workers) as pool:
            try:
                jobs = [pool.submit(self._work, phase, claims, end, counts) for _ in range(workers)]
                finished = [job.result() for job in jobs]
            except BaseException:
                self._deadline = 0
                for worker in list(self._workers):
                    _kill(worker)
                raise
        if counts and not any(finished):
            self._record(f"the rest of: {' '.join(phase.command)}", "NOT RUN")

    def _work(self, phase: Phase, claims: str, end: float, counts: bool) -> bool:
        """Keep a worker going until time is up, or until it has seen every task claimed."""
        command = [sys.executable, "-u", str(ROOT / "scripts/gpu_worker.py"), claims]
        command += [str(self.options.patience), self.options.k, *phase.command]
        if phase.sanitized:
            # Without torch's cache each tensor is an allocation, whose ends can be checked.
            flags = ["--error-exitcode", "1", "--report-api-errors", "no"]
            command = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", _sanitizer(), *flags, *command]
        while (seconds := min(end, self._deadline) - time.monotonic()) > 0.1:
            # `timeout` leads a process group, and ends it in time even if this process is killed.
            limited = ["timeout", "--signal=KILL", f"{seconds:.1f}", *command]
            with subprocess.Popen(
                limited,
                cwd=ROOT,
                env=os.environ | {"PADLESS_BACKEND": phase.backend},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            ) as worker:
                self._workers.add(worker)
                # What a dead worker started would keep its output open.
                threading.Thread(target=_kill, args=(worker, True), daemon=True).start()
                task, last = self._follow(worker, counts)
            self._workers.remove(worker)
            late = time.monotonic() > min(end, self._deadline) - 0.1
            if counts and last in ("started", "HUNG"):
                self._record(task, last if last == "HUNG" else "CUT SHORT" if late else "CRASHED")
            elif counts and worker.returncode and not late:
                self._record(f"{phase.command[0]}: a worker's exit status is not 0", "FAILED")
            if last in ("", "finished"):  # the first never reached a task, nor would another
                return last == "finished"
        return False

    def _follow(self, worker: subprocess.Popen[str], counts: bool) -> tuple[str, str]:
        """Log a worker's output. Returns its last task, and the last thing it said of it."""
        task = last = ""
        label = f"{worker.pid}{'' if counts else ', compiling'}"
        for line in worker.stdout or ():
            _append(self._log, f"[{label}] {line.rstrip()}")
            event, _, subject = line.partition("@@ ")[2].strip().partition(" ")
            if "Timeout (" in line:  # from faulthandler, ahead of each thread's stack
                last = "HUNG"
            elif event == "compiled":
                self.compiled += 1
            elif event == "result":
                if counts:
                    self._report(subject)
            elif event:
                task, last = subject, event
                if counts and event in (*GOOD, "FAILED"):
                    self._record(task, event)
        return task, last

    def _record(self, task: str, verdict: str) -> None:
        self.verdicts[task] = verdict
        if verdict != "passed":
            self._report(f"{verdict} {task}")

    def _report(self, text: str) -> None:
        _append(self.options.out / "summary.txt", f"{self.name}: {text}")
        print(f"{self.name}: {text}\n", end="", flush=True)


def _kill(worker: subprocess.Popen[str], once_ended: bool = False) -> None:
    if once_ended:
        worker.wait()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(worker.pid, signal.SIGKILL)


def _append(path: Path, line: str) -> None:
    with path.open("a") as file:
        file.write(f"{line}\n")


def _sanitizer() -> str:
    toolkit = f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"
    return shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:{toolkit}") or ""


def parse(argv: list[str]) -> argparse.Namespace:
    steps = [f"  {name:10} {step.seconds:4} s  {step.about}" for name, step in STEPS.items()]
    parser = argparse.ArgumentParser(
        "scripts/gpu_check.sh",
        description=__doc__,
        epilog="\n".join(["steps:", *steps]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    out = os.environ.get("OUT") or ROOT / "build/gpu_check"
    cores = min(len(os.sched_getaffinity(0)), 16)
    parser.add_argument("steps", nargs="*", help="all by default")
    parser.add_argument("--out", type=Path, default=out, help="$OUT, or else build/gpu_check")
    parser.add_argument("-k", default="", metavar="TEXT", help="only tasks whose names hold this")
    parser.add_argument("--workers", type=int, default=cores, help="one for each core, up to 16")
    parser.add_argument("--seconds", type=float, help="each step's limit, in place of its own")
    parser.add_argument(
        "--patience", type=float, default=60, help="seconds without progress that make a hang (60)"
    )
    parser.add_argument("--rehearse", action="store_true", help="in Triton's interpreter: no GPU")
    options = parser.parse_args(argv)
    for name in options.steps:
        if name not in STEPS:
            parser.error(f"no step is named {name!r}; choose from {', '.join(STEPS)}")
    for name in ("workers", "seconds", "patience"):
        if (value := getattr(options, name)) is not None and value <= 0:
            parser.error(f"--{name} must be above 0, got {value}")
    return options


def main(argv: list[str]) -> int:
    options = parse(argv)
    options.out.mkdir(parents=True, exist_ok=True)
    if importlib.util.find_spec("triton") is None:
        sys.exit(f"{sys.executable} has no Triton.")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    # The GPU kernels are Python, so they run from the source tree.
    paths = [str(ROOT / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    os.environ.update(TRITON_INTERPRET=str(int(options.rehearse)), OMP_NUM_THREADS="1")

    device = "'the interpreter'" if options.rehearse else "torch.cuda.get_device_name()"
    code = f"import torch, triton; print({device}, torch.__version__, triton.__version__, sep=', ')"
    found = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True)
    if found.returncode:
        sys.exit(f"{sys.executable} needs a torch that can see a GPU. Without one, use --rehearse.")
    _append(options.out / "summary.txt", heading := f"GPU, torch, Triton: {found.stdout.strip()}")
    print(f"{heading}\nResults: {options.out}", flush=True)

    runs: list[StepRun] = []
    passed = True
    for name in options.steps or STEPS:
        runs.append(StepRun(name, STEPS[name], options))
        passed &= runs[-1].run()
    if not any(run.verdicts for run in runs):
        sys.exit(f"No task's name holds {options.k!r}.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

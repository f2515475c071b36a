"""One of gpu_check.py's processes. It runs each task that no other has claimed.

Usage: python gpu_worker.py CLAIMS_FOLDER PATIENCE NAME_FILTER KIND [PYTEST_ARGUMENT...]

It reports in lines that begin with "@@". If a task neither ends nor compiles a kernel for PATIENCE
seconds, every thread's stack is printed and the process ends, wherever it is stuck.
"""

import faulthandler
import functools
import hashlib
import importlib.util
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import traceback
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import triton

CLAIMS, PATIENCE, FILTER, KIND, *ARGUMENTS = sys.argv[1:]
REHEARSAL = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if REHEARSAL else "cuda"
DTYPES = ("float32", "bfloat16", "float16")
EXAMPLES = 6  # of a generated test, each of which may compile ten kernels


def say(event: str, subject: str = "") -> None:
    os.write(1, f"@@ {event} {subject}\n".encode())


def watch(seconds: float = float(PATIENCE)) -> None:
    faulthandler.dump_traceback_later(seconds, exit=True, file=2)


def on_compile(src: Any, times: Any, cache_hit: bool, **_: object) -> None:
    watch()
    if not cache_hit:
        say("compiled", f"{src.name} in {times.total / 1e6:.1f} s")


def run_task(name: str, task: Callable[[], str | None]) -> None:
    """`task` raises, or returns a verdict other than "passed"."""
    if FILTER not in name:
        return
    try:
        Path(CLAIMS, hashlib.sha256(name.encode()).hexdigest()).touch(exist_ok=False)
    except FileExistsError:
        return
    say("started", name)
    watch()
    try:
        verdict = task() or "passed"
    except (Exception, SystemExit):
        traceback.print_exc()
        verdict = "FAILED"
    say(verdict, name)
    if verdict == "FAILED" and not REHEARSAL:
        try:
            importlib.import_module("torch").cuda.synchronize()
        except RuntimeError:
            os._exit(0)  # the CUDA context is spoiled, so another process takes over
    faulthandler.cancel_dump_traceback_later()


def missing(*modules: str) -> bool:
    absent = [name for name in modules if importlib.util.find_spec(name) is None]
    if absent:
        say("skipped", f"what needs {' and '.join(absent)}, which is not installed")
    return bool(absent)


def smoke() -> None:
    import gpu_smoke

    for name in gpu_smoke.CASES:
        run_task(name, functools.partial(gpu_smoke.check, name, DEVICE))


def build() -> None:
    def install() -> None:
        watch(3600)  # a compiler says nothing for long; the step's limit still holds
        with tempfile.TemporaryDirectory() as target:
            pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-build-isolation"]
            subprocess.run([*pip, "--no-deps", "--target", target, "."], check=True)
            for module in Path(target).glob("padless/_native/*.so"):
                shutil.copy(module, "src/padless/_native")

    if importlib.util.find_spec("padless._native.baseline"):
        say("skipped", "the build, which is there")
    elif not missing("nanobind", "scikit_build_core"):
        run_task("build", install)


def benchmark(suite: str, dtype: str, workload: str = "") -> None:
    from padless.bench.__main__ import main

    def measure() -> None:
        chosen = ["--workloads", workload] if workload else []
        if REHEARSAL and suite not in ("dropout_add", "serving"):  # which take no sizes
            chosen = ["--batch", "2", "--length", "2", "--hidden", "16", "--rows", "9"]
        results = Path(CLAIMS, f"{suite}-{dtype}-{workload}.json")
        options = ["--device", DEVICE, "--dtype", dtype, "--json", str(results)]
        main([suite, *chosen, *options, "--seconds", "0" if REHEARSAL else "0.2"])

    run_task(f"{suite} {dtype} {workload}".strip(), measure)


def report_means(suite: str, dtype: str) -> None:
    """Each peer's time over padless's, as a geometric mean over the workloads that have run."""
    ratios: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for path in Path(CLAIMS).glob(f"{suite}-{dtype}-*.json"):
        for row in json.loads(path.read_text() or '{"rows": []}')["rows"]:
            ours = row["ms"].pop("padless")
            for peer, ms in row["ms"].items():
                ratios[row["table"]][peer].append(ms / ours)
    for table, peers in ratios.items():
        means = [f"{statistics.geometric_mean(r):.2f}x {p} ({len(r)})" for p, r in peers.items()]
        say("result", f"{table}, {dtype}: {', '.join(means)}")


def recurrent() -> None:
    from padless.bench._workloads import SEQUENCES

    for dtype in DTYPES:
        for workload in SEQUENCES[: 1 if REHEARSAL else None]:
            benchmark("recurrent", dtype, workload.name)
        report_means("recurrent", dtype)


def bench() -> None:
    from padless.bench._workloads import BAGS

    for suite in ("sparse_step", "embedding_bag"):
        for workload in BAGS[: 1 if REHEARSAL else None]:
            benchmark(suite, "float32", workload.name)
        report_means(suite, "float32")
    for suite in ("dropout_add", "serving", "recurrent_options", "packing"):
        benchmark(suite, "float32")
        report_means(suite, "float32")


def models() -> None:
    for suite in ("gru4rec", "sasrec", "attention", "linear_cross_entropy", "linear_topk"):
        benchmark(suite, "float32")
        report_means(suite, "float32")


class Plugin:
    """Has pytest run each test as a task."""

    def __init__(self) -> None:
        self.verdict = "passed"

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        """Importing a file can take seconds, so only those that may use the GPU are collected."""
        if collection_path.suffix != ".py":
            return None
        uses = re.search(r"mark\.gpu|\bbackend\b|triton", collection_path.read_text())
        return None if uses else True

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            text = report.longreprtext
            absent = re.search(r"No module named '(?!padless)(\w+)'", text)
            print(text)
            say("skipped" if absent else "FAILED", f"{report.nodeid}: {text.splitlines()[-1]}")

    def pytest_runtestloop(self, session: Any) -> bool:
        for item in session.items:
            run_task(item.nodeid, functools.partial(self.run, item))
        return True

    def run(self, item: Any) -> str:
        self.verdict = "passed"
        # Hypothesis has no public way to change the settings of a test that exists.
        function = getattr(item, "function", None)
        if old := getattr(function, "_hypothesis_internal_use_settings", None):
            count, no_shrinking = min(old.max_examples, EXAMPLES), ["explicit", "generate"]
            fewer = type(old)(old, max_examples=count, phases=no_shrinking)
            function._hypothesis_internal_use_settings = fewer
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        return self.verdict

    def pytest_runtest_logreport(self, report: Any) -> None:
        if not report.passed:
            print(report.longreprtext)
            self.verdict = "FAILED" if report.failed or self.verdict == "FAILED" else "skipped"


def pytest() -> None:
    if not missing("pytest"):
        import pytest

        quiet = ["-qq", "--no-header", "--no-summary", "--capture=no", "--tb=short"]
        without = ["-p", "no:faulthandler", "-p", "no:cacheprovider"]
        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        status = pytest.main([*quiet, *without, *ARGUMENTS], [Plugin()])
        if status not in (0, 1, 5):  # 1 is for failures, which have been reported; 5 for no tests
            sys.exit(status)


if __name__ == "__main__":
    faulthandler.enable(2)
    triton.knobs.compilation.listener = on_compile
    {kind.__name__: kind for kind in (smoke, build, recurrent, bench, models, pytest)}[KIND]()
    say("finished")

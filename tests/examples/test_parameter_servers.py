import os
import subprocess
import sys
from pathlib import Path

import pytest
from rank_programs import contents
from ranks import PATIENCE
from torch.testing import assert_close

from padless.distributed import Cluster

pytestmark = pytest.mark.integration

EXAMPLE = Path(__file__).parents[2] / "examples" / "parameter_servers.py"


def run_example(*args):
    command = [sys.executable, EXAMPLE, "--trainers=1", "--epochs=5", "--save-every=4", *args]
    command += ["--admit-after=2", "--ttl=3", "--capacity=7"]
    environment = {name: value for name, value in os.environ.items() if name != "PADLESS_BACKEND"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as launcher:
        try:
            output, _ = launcher.communicate(timeout=2 * PATIENCE)
        finally:
            launcher.terminate()  # torchrun then ends its ranks
    assert launcher.returncode == 0
    return output.splitlines()


def test_torchrun_resumes_after_a_kill_and_ends_with_the_same_bits(tmp_path):
    rows = [
        f"{v},{(v + t) % 9},{2 + 3 * (v % 2)},{t}" for v in range(40) for t in range(10 + v % 7)
    ]
    (data := tmp_path / "ratings.csv").write_text("\n".join(["user,item,rating,time", *rows]))
    killed, calm = tmp_path / "killed", tmp_path / "calm"
    output = run_example(f"--data={data}", f"--checkpoint={killed}", "--servers=1", "--kill-at=6")
    assert output[1:3] == ["step 6: killing rank 0", "resumed from step 4"]
    assert output[-2].startswith("7 rows")
    assert float(output[-1].removeprefix("test AUC")) > 0.95

    run_example(f"--data={data}", f"--checkpoint={calm}", "--servers=0")
    clusters = {path: Cluster.local() for path in (killed, calm)}
    states = [(each.load(path)["model"], contents(each)) for path, each in clusters.items()]
    assert_close(*states, rtol=0, atol=0)

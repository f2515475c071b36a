"""An error that a GPU found in a program's last call is still reported."""

import io
import subprocess
import sys

import pytest
import torch

import padless
from padless._core import late_errors

# What a kernel leaves behind when it meets a bad id.
FAULT = """
words = torch.ones(5, dtype=torch.int64).numpy().data
explain = lambda words: IndexError("embedding: id 7 is out of range")
late_errors.add_record(late_errors.Record(words, torch.device("cpu"), explain))
"""


@pytest.mark.parametrize(
    "report",
    [
        padless.check_errors,
        lambda: torch.save(torch.ones(1), io.BytesIO()),
        torch.nn.Sequential(padless.nn.Embedding(2, 2)).state_dict,
        padless.nn.GRU(2, 2).state_dict,
    ],
    ids=["check_errors", "torch.save", "embedding", "recurrent"],
)
def test_it_is_raised_once_before_a_result_is_saved(report, monkeypatch):
    monkeypatch.setattr(late_errors, "records", [])
    exec(FAULT)
    with pytest.raises(IndexError, match="id 7"):
        report()
    report()


def test_it_fails_the_program_at_exit_after_the_other_handlers():
    start = "import atexit, torch\nfrom padless._core import late_errors\n"
    code = start + "atexit.register(print, 'cleaned up')" + FAULT
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (1, "cleaned up\n")
    assert "padless: IndexError: embedding: id 7 is out of range" in done.stderr

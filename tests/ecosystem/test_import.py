import subprocess
import sys

SLOW_TO_IMPORT = [
    "keras",
    "onnx",
    "onnxscript",
    "pandas",
    "pyarrow",
    "sympy",
    "torch._dynamo",
    "torch._inductor",
    "torch.onnx",
    "triton",
]

SCRIPT = """
import sys, torch
before = set(sys.modules)
import padless
x = padless.Ragged.from_lengths(torch.ones(3, 2, requires_grad=True), [1, 2])
padless.pool(padless.nn.GRU(2, 2)(x)[0], "sum").sum().backward()
print(*set(sys.modules) - before)
"""


def test_importing_and_running_on_the_cpu_load_nothing_slow():
    loaded = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).split()
    assert "padless.nn" in loaded
    assert [name for name in SLOW_TO_IMPORT if name in loaded] == []

"""Canaries for the private names of torch in `padless/_torch.py`, and for life without them."""

import ast
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.flop_counter import FlopCounterMode

import padless
from padless import _torch

ROOT = Path(padless.__file__).parent
# Private attributes of torch's objects, whose owner a syntax tree cannot tell.
ATTRIBUTES = {
    "_all_weights", "_backward_hooks", "_buffers", "_coalesced_", "_flat_weights",
    "_flat_weights_names", "_get_backend", "_indices", "_modules", "_nnz", "_parameters",
    "_post_accumulate_grad_hooks", "_ragged_idx", "_dynamo_marked_constant", "_version", "_base",
}  # fmt: skip


def private_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute):
            text = ast.unparse(node)
            is_private = node.attr.startswith("_") and not node.attr.endswith("__")
            if (is_private and text.startswith("torch.")) or node.attr in ATTRIBUTES:
                yield text
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                name = f"{node.module}.{alias.name}" if hasattr(node, "module") else alias.name
                if name.startswith("torch.") and "._" in name:
                    yield name


def test_no_other_file_uses_one():
    files = set(ROOT.rglob("*.py")) - {ROOT / "_torch.py"}
    assert [f"{p.relative_to(ROOT)}: {name}" for p in files for name in private_names(p)] == []


@pytest.mark.parametrize("name", _torch.FOUND)
def test_this_torch_has(name):
    assert _torch.FOUND[name]


def test_transforms_and_observers_are_noticed():
    def state(*_):
        return _torch.transformed(), _torch.observed(), _torch.any_autocast(), _torch.jit_tracing()

    seen = []
    assert state() == (False, False, False, False)
    torch.func.vmap(lambda x: seen.append(state()) or x)(torch.ones(1))
    with forward_ad.dual_level():
        seen.append(state())
    with FlopCounterMode(display=False):
        seen.append(state())
        assert len(_torch.flop_registries()) == 1
    with torch.autograd.profiler.profile():
        seen.append(state())
    with torch.autocast("cpu"):
        seen.append(state())
    torch.jit.trace(lambda x: seen.append(state()) or x + 1, torch.ones(1), check_trace=False)
    assert [each.index(True) for each in seen] == [0, 0, 1, 1, 2, 3]


def test_work_can_be_hidden_from_modes():
    with FlopCounterMode(display=False) as counter, torch.device("meta"), _torch.unobserved():
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).is_cpu
    assert counter.get_total_flops() == 0
    kind = type("Kind", (torch.Tensor,), {})
    assert type(_torch.make_subclass(kind, torch.ones(1))) is kind


def test_the_engine_and_hooks():
    x, seen = torch.ones(1, requires_grad=True), []

    def hook(grad):
        seen.append((_torch.current_graph_task() >= 0, _torch.is_legacy_batched(grad)))
        _torch.queue_callback(lambda: seen.append("done"))

    x.register_hook(hook)
    x.register_post_accumulate_grad_hook(id)
    assert list(_torch.gradient_hooks(x)) == [hook]
    assert list(_torch.post_accumulate_hooks(x)) == [id]
    torch.autograd.grad(x * 2, x, torch.ones(3, 1), is_grads_batched=True)
    assert seen == [(True, True), "done"]
    assert list(_torch.ddp_parameters()) == []
    _torch.remove_post_accumulate_hook(x, id)
    assert list(_torch.post_accumulate_hooks(x)) == []


def test_step_hooks_and_versions():
    x = torch.ones(1)
    optimizer = torch.optim.SGD([x])
    for register in (optimizer.register_step_pre_hook, register_optimizer_step_pre_hook):
        assert not _torch.has_step_pre_hooks(optimizer)
        with register(print):
            assert _torch.has_step_pre_hooks(optimizer)
    assert (_torch.version(x), _torch.version(x.add_(1))) == (0, 1)


def test_the_compiler_reads_what_we_mark():
    def function():
        pass

    ours = vars(_torch.constant_result(function)).copy()
    vars(function).clear()
    assert vars(torch.compiler.assume_constant_result(function)) == ours
    assert hasattr(_torch._frames, "set_code_exec_strategy") and _torch._frames._FrameAction.SKIP
    with importlib.import_module("torch._functorch.config").patch(activation_memory_budget=0):
        assert _torch.compiler_saves_nothing()
    assert not _torch.compiler_saves_nothing()


def test_sparse_and_jagged_tensors_and_modules():
    sparse = _torch.sparse_rows(torch.tensor([0, 2]), torch.ones(2, 1), (3, 1))
    assert sparse.is_coalesced() and sparse.to_dense().flatten().tolist() == [1, 0, 1]
    repeated = torch.sparse_coo_tensor([[1, 1]], [1.0, 2.0], check_invariants=True)
    assert _torch.sparse_indices(repeated).tolist() == [[1, 1]]
    assert (_torch.sparse_values(repeated).tolist(), _torch.sparse_count(repeated)) == ([1, 2], 2)
    jagged = padless.Ragged.from_lengths(torch.ones(3, 2), [1, 2]).to_nested()
    assert _torch.ragged_dim(jagged.transpose(1, 2)) == 2
    assert list(_torch.own_parameters(torch.nn.Linear(1, 1))) == ["weight", "bias"]
    assert list(_torch.own_modules(torch.nn.Sequential(torch.nn.ReLU()))) == ["0"]
    assert "running_mean" in _torch.own_buffers(torch.nn.BatchNorm1d(1))


WITHOUT_THEM = """
import operator, sys
import torch._dynamo  # which must see the real attrgetter

def lose_every_name(path):
    return real("no_such_name" if sys._getframe(1).f_code.co_name == "_find" else path)

real, operator.attrgetter = operator.attrgetter, lose_every_name
import padless
operator.attrgetter = real
assert not any(padless._torch.FOUND.values())
table, lstm = padless.nn.Embedding(5, 3, sparse=True), padless.nn.LSTM(3, 3)
optimizer = padless.optim.Adam([*table.parameters(), *lstm.parameters()], lr=0.05)
losses = []
for _ in range(3):
    x = table(padless.Ragged.from_list([[1, 2], [], [2]]))
    loss = padless.pool(padless.dropout_add(lstm(x)[0], x, 0.0), "sum").square().sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
assert losses[2] < losses[0]
"""


@pytest.mark.integration
def test_padless_imports_and_trains_without_any_of_them():
    subprocess.run([sys.executable, "-c", WITHOUT_THEM], check=True, timeout=200)

"""Every kernel compiles for real cards, with the arguments that its op would pass there."""

import re
from functools import partial
from pathlib import Path

import pytest
import torch
from layers import OPTIONS, leaves, make_layer
from support import INTERPRETED

import padless
from padless import Ragged, optim
from padless.ops.recurrent import run_layer
from padless.ops.tables import initial_state, make_rule, update_rows

pytest.importorskip("triton")
from offline import CARDS, all_kernels, pretend
from triton.runtime.cache import get_cache_manager

pytestmark = [
    pytest.mark.integration,
    pytest.mark.skipif(INTERPRETED, reason="the interpreter replaces the compiler"),
]


def dropout_add(dtype, size):
    x = torch.zeros(size, 3, dtype=dtype, requires_grad=True)
    padless.dropout_add(x, x).backward(x)


def recurrent(cell, dtype, hidden, layout, options, size):
    lengths = [1] * (size - 1) + [size % 7]
    layer, inputs = leaves(make_layer(cell, lengths, 8, hidden, layout, options), dtype)
    output = run_layer(layer).output
    torch.autograd.grad(output, inputs, output)


def attention(dtype, width, p, size):
    values = torch.zeros(size, 3, 2, width, dtype=dtype, requires_grad=True)
    q, k, v = Ragged.from_lengths(values, [1] * size).unbind(2)
    out = padless.attention(q, k, v, causal=True, dropout_p=p).values
    out.backward(out)


def exact(call, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")
        call(size)


def bags(dtype, width, kind, in_backward, size, weighted=False, **options):
    table = torch.zeros(9, width, dtype=dtype, requires_grad=True)
    optimizer = kind([table], step_in_backward=in_backward)
    ids = Ragged.from_lengths(torch.zeros(size * size, dtype=torch.int64), [size] * size)
    weights = torch.ones(size * size, requires_grad=True) if weighted else None
    out = padless.embedding_bag(ids, table, weights=weights, sparse=True, **options)
    out.backward(out)
    optimizer.step()


def steps(dtype, size):
    table = torch.zeros(size, 8, dtype=dtype, requires_grad=True)
    rows = torch.arange(size)
    padless.embedding(rows, table.detach())
    out = padless.pool(Ragged.from_lengths(table, [size]), "sum")
    out.backward(out)
    rule = make_rule("test", "adam")
    update_rows(rule, 1, table, initial_state(rule, table), rows, table.grad)


def softmax_loss(dtype, size, **options):
    shapes = [(size, 8), (99, 8), (99,)]
    x, weight, bias = inputs = [torch.zeros(s, dtype=dtype, requires_grad=True) for s in shapes]
    loss = padless.linear_cross_entropy(x, weight, torch.zeros(size).long(), bias, **options)
    torch.autograd.grad(loss, inputs, loss)


def top_k(dtype, size):
    x, seen = torch.zeros(size, 8, dtype=dtype), Ragged.from_list([[0]] * size)
    padless.linear_topk(x, x.new_zeros(5000, 8), size, x.new_zeros(5000), exclude=seen)


# Each takes a size that must not matter to the compiler, and between them they launch every kernel.
# The kernels do not run, so their results hold whatever was in memory.
CALLS = [
    partial(dropout_add, torch.bfloat16),
    partial(dropout_add, torch.float64),
    partial(bags, torch.bfloat16, 32, optim.RowwiseAdagrad, True, mode="max", max_norm=1.0),
    partial(bags, torch.float32, 64, optim.Adagrad, False, weighted=True),
    partial(steps, torch.float64),
    partial(softmax_loss, torch.bfloat16, reduction="none", label_smoothing=0.1),
    partial(softmax_loss, torch.float32, negatives=[1, 2], sparse=True),
    partial(top_k, torch.float16),
    partial(attention, torch.bfloat16, 128, 0.1),
    partial(recurrent, "lstm", torch.float16, 256, "batch_first", OPTIONS),  # a team
    partial(recurrent, "lstm", torch.bfloat16, 64, "ragged", ["bias"]),  # one member
    partial(recurrent, "gru", torch.float32, 200, "packed", OPTIONS),
    partial(recurrent, "gru_reset_before", torch.float32, 768, "ragged", []),  # streamed weights
    partial(exact, partial(recurrent, "gru", torch.float32, 21, "time_major", ["state"])),
]


@pytest.mark.filterwarnings("error:padless is using a slower shape")
@pytest.mark.parametrize("name", ["sm_80", "sm_90"])
def test_every_kernel_compiles_once_and_fits(name):
    card = CARDS[name]
    with pretend(card) as launches:
        for call in CALLS:
            call(37)
        compiled = {launch.metadata.hash for launch in launches}
        for call in CALLS:
            for size in (1, 16, 600):
                call(size)
        unused = [kernel.function.__name__ for kernel in all_kernels() if not kernel.compiled]

    assert not unused, "add a call to CALLS for each of these"
    assert not {launch.name for launch in launches if launch.metadata.hash not in compiled}
    for launch in launches:
        x, y, z = launch.grid
        assert launch.metadata.shared <= card.shared_memory
        assert max(y, z) < 2**16
        assert x * y * z <= card.multiprocessors or not launch.metadata.launch_cooperative_grid


def forward_ptx(call):
    with pretend(CARDS["sm_90"]) as launches:
        call(37)
    (digest,) = [launch.metadata.hash for launch in launches if launch.name == "forward_loop"]
    return Path(get_cache_manager(digest).get_file("forward_loop.ptx")).read_text()


def test_a_team_loads_all_of_the_state_between_two_barriers():
    ptx = forward_ptx(partial(recurrent, "lstm", torch.float16, 256, "batch_first", OPTIONS))
    loads = [part.count("ld.global.cg") for part in re.split(r"bar(?:rier)?\.sync", ptx)]
    assert max(loads) == sum(loads) > 2


@pytest.mark.parametrize("layout", ["ragged", "batch_first"])
def test_the_assembler_keeps_the_products_of_a_short_loop(layout):
    with pretend(CARDS["sm_90"]) as launches:
        recurrent("gru", torch.float32, 32, layout, ["bias"], 37)
    for name in ("project", "input_gradient", "weight_partials"):
        (code,) = [each.dump("nvdisasm", "-c") for each in launches if each.name == name]
        destinations = set(re.findall(r"HGMMA\S* (R\w+)", code))
        assert destinations and "RZ" not in destinations, name


def test_float32_products_follow_cudnns_switch():
    call = partial(recurrent, "gru", torch.float32, 21, "time_major", ["state"])
    assert forward_ptx(partial(exact, call)).count("mma.") == 3 * forward_ptx(call).count("mma.")

"""Each way that the GPU kernels share out a recurrent layer, on small imaginary devices."""

import functools

import pytest
import torch
from layers import KERNEL_CELLS, OPTIONS, check_layer, leaves, make_layer
from support import INTERPRETED, assert_near

from padless.ops.recurrent import _reference, run_layer

if not INTERPRETED:
    pytest.skip("needs TRITON_INTERPRET=1", allow_module_level=True)

from interpreter import emulate
from triton.runtime.errors import OutOfResources

from padless._core.gpu import launch, products
from padless.ops.recurrent._triton import config, schedule, shapes

pytestmark = pytest.mark.usefixtures("backend")

ALL = set(OPTIONS)
ONE_WAY = ALL - {"bidirectional"}


def device(multiprocessors, kilobytes):
    return launch.Device(multiprocessors, kilobytes * 1024, 80, concurrent=True)


def loops_of(launches):
    return {args[-1] for name, _, args in launches if name.endswith("loop")}


@pytest.mark.parametrize(
    ("cell", "layout", "hidden", "lengths", "options", "card", "members", "resident"),
    [
        ("lstm", "ragged", 70, [3, 0, 1, 2], ALL, device(6, 200), 3, True),
        ("gru", "packed", 130, [3, 1], ONE_WAY, device(5, 200), 5, True),
        ("gru_reset_before", "time_major", 40, [1, 3, 0], ALL, device(4, 80), 2, True),
        ("lstm", "ragged", 40, [2, 1, 0] * 7 + [3] * 30, ONE_WAY, device(4, 100), 2, True),
        ("lstm", "batch_first", 40, [2, 3], ONE_WAY, device(9, 60), 3, True),
        ("gru", "ragged", 280, [2], {"state"}, device(54, 150), 18, True),
        ("lstm", "packed", 70, [3, 2], ONE_WAY, device(3, 50), 3, False),
        ("gru_reset_before", "ragged", 70, [2, 3], ALL, device(4, 60), 2, False),
        ("gru", "batch_first", 40, [3, 1], ALL, device(1, 20), 1, False),
    ],
    ids=["team", "chunks", "twice", "waves", "narrow", "many", "streamed", "wide", "alone"],
)
def test_teams_match_the_reference(cell, layout, hidden, lengths, options, card, members, resident):
    with emulate(card) as launches:
        check_layer(make_layer(cell, lengths, 5, hidden, layout, options))
    assert {(loop.members, loop.resident) for loop in loops_of(launches)} == {(members, resident)}


@pytest.mark.parametrize("cell", KERNEL_CELLS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_team_keeps_to_each_precision(cell, dtype, monkeypatch):
    monkeypatch.setattr(config, "_float32_precision", lambda device: products.TF32)
    layer = make_layer(cell, [4, 2, 4], 48, 48, options={"bias", "state"})
    with emulate(device(2, 45)) as launches:
        check_layer(layer, dtype, tolerance=1e-3 if dtype == torch.float32 else None)
    assert max(loop.members for loop in loops_of(launches)) == 2


def test_many_rows_and_columns_fill_several_blocks_of_each_product():
    with emulate(device(64, 200)) as launches:
        check_layer(make_layer("gru", [2] * 69 + [0, 1], 70, 3, "time_major", {"bias"}))
    assert [grid for name, grid, _ in launches if name == "weight_partials"] == [(3, 3, 2)]


def test_a_large_batch_is_ranked_in_partitions(monkeypatch):
    monkeypatch.setattr(schedule, "_PARTITION", 10)
    lengths = torch.randint(5, (29,))
    layer = make_layer("gru", lengths.tolist(), 1, 1)
    with emulate(device(1, 99)):
        entries = schedule.make_schedule(layer, len(layer.x), "GRU")[schedule.HEAD.value :]
    numbers, starts, found = entries.view(-1, 3).t()
    assert numbers.sort().values.tolist() == list(range(29))
    assert torch.equal(starts, layer.index[numbers])
    assert torch.equal(found, lengths[numbers])
    assert all((found[first::3].diff() <= 0).all() for first in range(3))


@pytest.mark.parametrize("cell", KERNEL_CELLS)
def test_a_nan_stays_in_its_own_sequence(cell):
    layer, _ = leaves(make_layer(cell, [2, 3, 1], 3, 40, options=ONE_WAY), torch.float32)
    exact, _ = leaves(layer, torch.float64)
    with torch.no_grad():
        layer.x[0] = layer.h0[0, 0] = float("nan")
    with emulate(device(2, 80)):
        output = run_layer(layer).output
        (grad,) = torch.autograd.grad(output, layer.x, output)
    expected = _reference.forward(exact).output
    assert output[0].isnan().all()
    assert_near(output[2:], expected[2:])
    assert_near(grad[2:], torch.autograd.grad(expected, exact.x, expected)[0][2:])


@pytest.mark.parametrize(
    ("layout", "index", "message"),
    [
        ("ragged", [0, 2**40, 3], f"position 2 holds 3 after {2**40}"),
        ("ragged", [-5, 1, 3], "position 0 holds -5"),
        ("ragged", [0, 1, 9], "values, 3, but position 2 holds 9"),
        ("time_major", [9, 1], "row 0 has length 9, but the padded width is 3"),
        ("batch_first", [2, -1], "row 1 has length -1"),
    ],
)
def test_a_bad_index_is_named_and_stays_in_bounds(layout, index, message, monkeypatch):
    layer = make_layer("lstm", [2, 1], 3, 4, layout, ALL)._replace(index=torch.tensor(index))
    layer, inputs = leaves(layer, torch.float32)
    with emulate(device(2, 99)):
        with monkeypatch.context() as patch:  # as on a GPU, which carries on
            patch.setattr("interpreter.raise_deferred", lambda: None)
            patch.setattr("padless._core.route.raise_deferred", lambda: None)
            torch.autograd.grad(run_layer(layer).output.sum(), inputs)
        with pytest.raises(ValueError, match=f"LSTM: .*{message}"):
            run_layer(layer)


@pytest.mark.parametrize(
    ("error", "refuses"),
    [
        (OutOfResources(2, 1, "shared memory"), lambda loop: loop.resident),
        (RuntimeError("too many blocks in cooperative launch"), lambda loop: loop.members > 1),
    ],
    ids=["memory", "multiprocessors"],
)
def test_a_refused_launch_falls_back_with_a_warning(error, refuses, monkeypatch):
    monkeypatch.setattr(config, "_cached", functools.cache(config.Config))
    with emulate(device(2, 100)), monkeypatch.context() as patch:
        accept = launch.Kernel.__call__

        def refuse(kernel, grid, *args, **options):
            if isinstance(args[-1], shapes.Loop) and refuses(args[-1]):
                raise error
            accept(kernel, grid, *args, **options)

        patch.setattr(launch.Kernel, "__call__", refuse)
        with pytest.warns(RuntimeWarning, match="slower shape"):
            check_layer(make_layer("lstm", [2, 1], 3, 40))

import inspect
import math
import pickle

import numpy as np
import pytest
import torch
from recorded import assert_matches, load, recordings
from support import assert_near, strided

from padless.compat import tensorflow as tf

GRADIENT_OPS = {
    "BlockLSTM": tf.block_lstm_grad,
    "BlockLSTMV2": tf.block_lstm_grad_v2,
    "LSTMBlockCell": tf.lstm_block_cell_grad,
    "GRUBlockCell": tf.gru_block_cell_grad,
}
FORWARD_OPS = [tf.block_lstm, tf.block_lstmv2, tf.lstm_block_cell, tf.gru_block_cell]
OPS = [*FORWARD_OPS, *GRADIENT_OPS.values()]


def call(op, available):
    """Call `op` with those of the `available` arguments that it takes."""
    return op(**{k: v for k, v in available.items() if k in inspect.signature(op).parameters})


def random_arguments(op, steps=3, batch=2, inputs=4, hidden=5, **kwargs):
    """Every argument of `op`. The saved gates are not those of the inputs."""
    names = inspect.signature(op).parameters
    rows = (steps, batch) if "seq_len_max" in names else (batch,)
    both = inputs + hidden
    shapes = {"x": (*rows, inputs), "cs_prev": (batch, hidden), "h_prev": (batch, hidden)}
    shapes |= {"w": (both, 4 * hidden), "b": (4 * hidden,), "w_c": (both, hidden)}
    shapes |= {"w_ru": (both, 2 * hidden), "b_ru": (2 * hidden,)}
    shapes |= dict.fromkeys(["wci", "wcf", "wco", "b_c"], (hidden,))
    saved = ["i", "cs", "f", "o", "ci", "co", "h", "cs_grad", "h_grad", "r", "u", "c", "d_h"]
    shapes |= dict.fromkeys(saved, (*rows, hidden))
    given = {name: torch.rand(shape, **kwargs) - 0.5 for name, shape in shapes.items()}
    given |= {"seq_len_max": steps, "use_peephole": True}
    return {name: value for name, value in given.items() if name in names}


def tensors_of(arguments):
    return {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}


@pytest.mark.parametrize("op", FORWARD_OPS[:3])
def test_none_is_an_options_default(op):
    given = random_arguments(op)
    del given["use_peephole"]
    given["cs_prev"] += 10  # beyond the default clip
    nones = dict.fromkeys(["forget_bias", "cell_clip", "use_peephole", "name"])
    torch.testing.assert_close(call(op, given | nones), op(**given), rtol=0, atol=0)


def check_recording(path, device):
    name, attrs, case = load(path, device)
    outputs = getattr(tf, name)(**case["in"], **attrs)
    assert outputs._fields == tuple(case["out"])
    for field, value in outputs._asdict().items():
        assert_matches(value, case["out"][field], field)

    # From TensorFlow's own gates, and from ours, which are read where they lie.
    for saved in (case["out"], outputs._asdict()):
        available = {"use_peephole": False, **attrs, **case["in"], **saved, **case["grad_in"]}
        gradients = call(GRADIENT_OPS[name], available)
        assert gradients._fields == tuple(case["grad_out"])
        for field, value in gradients._asdict().items():
            assert_matches(value, case["grad_out"][field], field)


@recordings("tf_rnn/*.npz")
def test_ops_match_tensorflow(backend, path):
    check_recording(path, backend.device)


@recordings("tf_rnn/*.npz")
def test_ops_match_tensorflow_without_any_kernels(path, monkeypatch):
    monkeypatch.setenv("PADLESS_BACKEND", "reference")
    monkeypatch.setattr("padless.ops.recurrent._op.kernels", None)
    check_recording(path, "cpu")


@recordings("tf_rnn/block_lstm*_clip_off_*.npz")
def test_autograd_matches_the_gradient_op_where_nothing_is_clipped(backend, path):
    name, attrs, case = load(path, backend.device)
    leaves = {k: v.requires_grad_() for k, v in case["in"].items() if v.is_floating_point()}
    out = getattr(tf, name)(**case["in"], **attrs)
    upstream = [case["grad_in"]["cs_grad"], case["grad_in"]["h_grad"]]
    found = torch.autograd.grad(
        [out.cs, out.h], [*leaves.values()], upstream, materialize_grads=True
    )
    for field, value in zip(leaves, found, strict=True):
        assert_matches(value, case["grad_out"][f"{field}_grad"], field)


@pytest.mark.parametrize("op", FORWARD_OPS)
def test_every_output_has_its_true_derivative(backend, op):
    given = random_arguments(op, inputs=2, hidden=2, device=backend.device)
    leaves = tensors_of(given)
    options = {"seq_len_max": 2, "cell_clip": 0.2}

    def run(*values):
        return call(op, given | options | dict(zip(leaves, values, strict=True)))

    single = [leaf.requires_grad_() for leaf in leaves.values()]
    double = [leaf.detach().double().requires_grad_() for leaf in single]
    assert torch.autograd.gradcheck(run, double, fast_mode=True)
    upstream = [torch.randn_like(output) for output in run(*single)]
    expected = torch.autograd.grad(run(*double), double, [each.double() for each in upstream])
    for pair in zip(torch.autograd.grad(run(*single), single, upstream), expected, strict=True):
        assert_near(*pair)


def test_only_the_gradient_op_passes_through_a_clipped_cell(backend):
    op = tf.lstm_block_cell_grad
    given = random_arguments(op, batch=1, hidden=1, device=backend.device)
    given |= {name: torch.zeros_like(value) for name, value in tensors_of(given).items()}
    given["cs_prev"].fill_(10).requires_grad_()
    out = call(tf.lstm_block_cell, given)
    assert out.cs.item() == 3
    assert torch.autograd.grad(out.cs, given["cs_prev"])[0].item() == 0
    found = call(op, given | out._asdict() | {"cs_grad": torch.ones_like(out.cs)})
    assert found.cs_prev_grad.item() == pytest.approx(0.7311, abs=1e-4)
    assert not found.cs_prev_grad.requires_grad


@pytest.mark.parametrize("op", OPS)
def test_strided_and_half_precision_input_agrees_with_float64(backend, op):
    given = random_arguments(op, hidden=19, device=backend.device, dtype=torch.bfloat16)
    tensors = tensors_of(given)
    expected = op(**given | {name: value.double() for name, value in tensors.items()})
    for convert in (lambda value: strided(value.float()), lambda value: value):
        actual = op(**given | {name: convert(value) for name, value in tensors.items()})
        for ours, exact in zip(actual, expected, strict=True):
            assert ours.dtype == convert(given["x"]).dtype
            assert_near(ours, exact)


@pytest.mark.parametrize("op", OPS)
def test_arrays_stand_for_tensors(op):
    given = random_arguments(op)
    arrays = {name: value.numpy().copy() for name, value in tensors_of(given).items()}
    arrays["x"].flags.writeable = False
    arrays["h_prev"] = arrays["h_prev"][::-1].astype(">f4")[::-1]
    if "seq_len_max" in given:
        arrays["seq_len_max"] = np.array(given["seq_len_max"])
    torch.testing.assert_close(op(**given | arrays), op(**given), rtol=0, atol=0)
    on_meta = op(**given | arrays | {"h_prev": given["h_prev"].to("meta")})
    assert all(output.is_meta for output in on_meta)


@pytest.mark.parametrize("name", GRADIENT_OPS)
def test_under_autocast_a_gradient_op_takes_what_the_forward_op_gave(name):
    given = random_arguments(GRADIENT_OPS[name])

    def run():
        return call(GRADIENT_OPS[name], given | call(getattr(tf, name), given)._asdict())

    with torch.autocast("cpu"):
        actual = run()
    for pair in zip(actual, run(), strict=True):
        assert_near(*pair, tolerance=1e-2)


def test_steps_beyond_seq_len_max_are_never_read(backend):
    given = random_arguments(tf.block_lstm_grad, device=backend.device) | {"seq_len_max": 2}
    poisoned = {k: v.clone() for k, v in tensors_of(given).items() if v.dim() == 3}
    for value in poisoned.values():
        value[2:] = math.nan
    for op in (tf.block_lstm, tf.block_lstm_grad):
        torch.testing.assert_close(call(op, given | poisoned), call(op, given))


def test_gates_from_one_buffer_in_another_order_are_not_mistaken_for_ours():
    given = random_arguments(tf.block_lstm_grad)
    names = ("i", "ci", "f", "o")
    views = torch.cat([given[name] for name in names], dim=2).chunk(4, dim=2)
    actual = tf.block_lstm_grad(**given | dict(zip(names, views, strict=True)))
    torch.testing.assert_close(actual, tf.block_lstm_grad(**given), rtol=0, atol=0)


@pytest.mark.parametrize("op", OPS)
def test_an_empty_batch_gives_empty_outputs_and_zero_weight_gradients(backend, op):
    for output in op(**random_arguments(op, batch=0, device=backend.device)):
        assert not output.any()


@pytest.mark.parametrize("op", OPS)
def test_each_bad_argument_is_named(op):
    given = random_arguments(op)
    for name, value in tensors_of(given).items():
        for wrong in [value[None], value.sum(), *(torch.cat([value] * 2, d) for d in (0, -1))]:
            if name == "x" and wrong.shape == (6, 2, 4) and "cs" not in given:
                continue  # more steps are no error
            with pytest.raises(ValueError, match=rf"{op.__name__}:.* {name} (must|\[)"):
                op(**given | {name: wrong})
        for wrong in (value.half(), value.long(), value.long().numpy(), None):
            with pytest.raises(TypeError, match=rf" {name} (is|must)"):
                op(**given | {name: wrong})
        with pytest.raises(ValueError, match=rf" {name} is on meta"):
            op(**given | {name: value.to("meta")})


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"seq_len_max": -1}, ValueError, "seq_len_max must be from 0 to x's 3 steps, got -1"),
        ({"seq_len_max": 4}, ValueError, "seq_len_max must be from 0 to x's 3 steps, got 4"),
        ({"seq_len_max": torch.tensor([3, 2])}, ValueError, r"seq_len_max .* got shape \[2\]"),
        ({"seq_len_max": 2.0}, TypeError, "seq_len_max must be an integer, got 2.0"),
        ({"forget_bias": math.nan}, ValueError, "forget_bias must be finite"),
        ({"cell_clip": "3"}, TypeError, "cell_clip must be a number"),
    ],
)
def test_bad_options_are_refused(wrong, error, message):
    with pytest.raises(error, match=message):
        tf.block_lstm(**random_arguments(tf.block_lstm) | wrong)


@pytest.mark.parametrize("op", OPS)
def test_raw_ops_are_the_same_by_keyword_only(op):
    [name] = [name for name in tf.raw_ops.__all__ if name.lower() == op.__name__.replace("_", "")]
    raw, given = getattr(tf.raw_ops, name), random_arguments(op)
    assert getattr(tf, name) is raw is pickle.loads(pickle.dumps(raw))
    assert list(inspect.signature(raw).parameters) == list(inspect.signature(op).parameters)
    torch.testing.assert_close(raw(**given, name="layer"), op(**given), rtol=0, atol=0)
    with pytest.raises(TypeError, match="positional"):
        raw(*given.values())


@pytest.mark.parametrize("op", [tf.raw_ops.BlockLSTM, tf.block_lstm_grad, tf.gru_block_cell])
def test_ops_compile_to_one_graph(op):
    given = random_arguments(op)
    compiled = torch.compile(lambda given: op(**given), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(given), op(**given))

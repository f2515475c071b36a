import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.export import Dim
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from whole_model import WholeModel, gradients, make_batch

import padless


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


# Counting calls of the back end would not do: one compilation may make two, to specialise floats.
@torch._dynamo.config.patch(error_on_recompile=True)
@pytest.mark.integration
def test_inductor_trains_the_whole_model_on_any_batch_with_one_graph():
    model = WholeModel()
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    # Inductor compiles nn.Linear anew for batches of under 10.
    for lengths in ([3, 2, 4, 1, 7, 9] * 2, [1, 4, 0] * 5, [6] * 10, [0, 30, 1, 1] * 7):
        batch = make_batch(lengths)
        actual, expected = compiled(*batch), model(*batch)
        assert_close(actual, expected)
        assert_close(gradients(model, actual), gradients(model, expected))


def test_by_default_sizes_become_dynamic_after_one_recompilation():
    counter = CompileCounterWithBackend("eager")
    compiled = torch.compile(WholeModel(dropout=0.2), fullgraph=True, backend=counter)
    for lengths in ([3, 2], [1, 4, 0, 7], [6, 6, 2], [2] * 9):
        assert compiled(*make_batch(lengths)).shape == (len(lengths), 1)
    assert counter.frame_count == 2


@pytest.mark.integration
def test_compiled_dropout_draws_a_mask_for_each_call_and_repeats_it_in_backward():
    @torch.compile(fullgraph=True)
    def twice(x, y):
        return padless.dropout_add(x, y), padless.dropout_add(x, y)

    x, y = torch.ones(1000, requires_grad=True), torch.full((1000,), 10.0)
    first, second = twice(x, y)
    assert first.unique().tolist() == [10.0, 12.0]
    assert not torch.equal(first, second)
    assert not torch.equal(first, twice(x, y)[0])
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first - 10)


@pytest.mark.parametrize("grad", [False, True])
def test_padded_input_compiles_with_state_and_resets(grad):
    lstm = padless.nn.LSTM(3, 4, batch_first=True)
    x, state = torch.randn(2, 5, 3), (torch.randn(1, 2, 4), torch.randn(1, 2, 4))
    options = {"lengths": torch.tensor([2, 5]), "resets": x[..., 0] > 0, "return_cells": True}
    compiled = torch.compile(lstm, fullgraph=True, backend="aot_eager")
    with torch.set_grad_enabled(grad):
        assert_close(compiled(x, state, **options), lstm(x, state, **options))
        assert_close(compiled(x), lstm(x))
    with pytest.raises(ValueError, match="padded width, 5, but position 0 holds 6"):
        compiled(x, lengths=torch.tensor([6, 1]))


@pytest.mark.parametrize("grad", [False, True], ids=["under no_grad", "with grad"])
def test_an_exported_program_runs_and_trains_on_other_lengths(grad):
    model, any_size = WholeModel().eval(), {0: Dim.DYNAMIC}
    with torch.set_grad_enabled(grad):
        program = torch.export.export(
            model, make_batch([3, 2]), dynamic_shapes=([any_size] * 2, [[any_size] * 2, any_size])
        )
    torch.export.save(program, file := io.BytesIO())
    loaded, batch = torch.export.load(file).module(), make_batch([1, 4, 0])
    assert_close(loaded(*batch), model(*batch))
    for module in (loaded, model):
        module(*batch).sum().backward()
    ours, theirs = ({n: p.grad for n, p in m.named_parameters()} for m in (loaded, model))
    assert_close(ours, theirs)


class Recorder(TorchDispatchMode):
    """Keeps the arguments of the first call of each of padless's ops."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "padless":
            self.calls.setdefault(op, args)
        return op(*args, **kwargs or {})


def test_every_op_of_a_training_step_passes_opcheck():
    model = WholeModel(dropout=0.2)
    with Recorder() as forward:
        output = model(*make_batch([3, 0, 2]))
    with Recorder() as backward:
        gradients(model, output)
    names = {op.name() for op in forward.calls | backward.calls}
    assert {
        "padless::dropout_add",
        "padless::recurrent_layer",
        "padless::recurrent_layer_backward",
    } < names
    for op, args in (backward.calls | forward.calls).items():

        def fresh(tensor, op=op):
            return tensor.detach().requires_grad_(tensor.requires_grad and op in forward.calls)

        torch.library.opcheck(op, tree_map_only(torch.Tensor, fresh, args))

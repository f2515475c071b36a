"""The recurrent layers and cells that `freeze` gives. Pickles name these classes.

A call first goes straight to the kernel, which checks it. What that refuses is checked in Python,
and then goes to the kernel again, or else takes the layer's general route.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, get_num_threads, is_grad_enabled, nn
from torch.nn.utils.rnn import PackedSequence

from padless import _torch
from padless._core.checks import Integers, as_integers
from padless._core.route import tracing
from padless.nn._accelerate import forget_original_class
from padless.nn._frozen_weights import FrozenWeights
from padless.nn._recurrent import GRU, LSTM, RNN
from padless.nn._recurrent_cells import GRUCell, LSTMCell, RNNCell
from padless.nn._recurrent_stack import RecurrentStack, layer_suffixes
from padless.ops.recurrent import CELLS, Layer, Result
from padless.ops.recurrent.frozen import frozen_build
from padless.ragged import Ragged


class _FrozenLayer(FrozenWeights, RecurrentStack):
    def forward(
        self,
        input: Any,
        hx: Any = None,
        *,
        lengths: Integers | None = None,
        resets: Any = None,
        **options: Any,
    ) -> Any:
        plain = resets is None and not options
        if plain and (build := frozen_build()) and (packed := self._packed_kernel)[0] == build:
            call, threads, grad = packed[1].call, get_num_threads(), is_grad_enabled()
            if type(input) is Tensor:
                layout = "batch_first" if self.batch_first else "time_major"
                if lengths is not None:
                    lengths = as_integers(self._public_name, "lengths", lengths)
                if found := call(layout, input, hx, threads, grad, lengths, 0, None, False):
                    return found
            elif type(input) is Ragged and lengths is None:
                values, offsets = input._values, input._offsets
                rows = offsets.shape[0] - 1
                if found := call("ragged", values, hx, threads, grad, offsets, rows, None, False):
                    return Ragged._trusted(found[0], offsets, input._known_longest), found[1]
        return super().forward(input, hx, lengths=lengths, resets=resets, **options)

    def _shortcut(self, cell: str, theirs: Any, input: Any, hx: Any) -> Any:
        """torch's layer takes what only it understands, and what cuDNN can run as it is."""
        x = input.data if type(input) is PackedSequence else input
        if isinstance(x, Tensor) and not torch.compiler.is_compiling():
            for_cudnn = x.is_cuda and not self._int8_shapes and not is_grad_enabled()
            if type(x) not in (Tensor, nn.Parameter) or _torch.jit_tracing() or for_cudnn:
                return super()._shortcut(cell, theirs, input, hx)
        return None

    def _by_torch(self, theirs: Any, input: Any, hx: Any) -> Any:
        if self._int8_shapes:
            return _torch.as_torch_layer(self, theirs).forward(input, hx)
        return super()._by_torch(theirs, input, hx)

    def _run_stack(self, layer: Layer) -> Result:
        if wanting := _wanting_gradients(self, layer.x, layer.h0, layer.c0):
            return Result(*_NoBackward.apply(self, lambda: (*self._run_stack(layer),), *wanting))
        if (kernel := self._frozen_kernel()) is not None:
            has_c, keep = CELLS[layer.cell].has_c, bool(layer.keep)
            hx = (layer.h0, layer.c0) if has_c and layer.h0 is not None else layer.h0
            x, hx, index, resets = _contiguous((layer.x, hx, layer.index, layer.resets))
            threads = get_num_threads()
            if found := kernel.call(
                layer.layout, x, hx, threads, False, index, layer.batch, resets, keep
            ):
                output, state, *states = found
                return Result(output, *(state if has_c else (state, None)), *states)
        return super()._run_stack(layer)

    def _frozen_form(self) -> tuple[str, int, list[list[str]]]:
        suffixes = layer_suffixes(self.num_layers, 2 if self.bidirectional else 1)
        return _cell_name(self, self.mode.lower()), self.proj_size, suffixes

    def _freeze_in_int8(self) -> None:
        super()._freeze_in_int8()
        _torch.drop_flat_weights(self, self._int8_shapes)

    def flatten_parameters(self) -> None:
        if not self._int8_shapes:
            super().flatten_parameters()


class _FrozenCell(FrozenWeights):
    def forward(self, input: Tensor, hx: Any = None) -> Any:
        if (build := frozen_build()) and (packed := self._packed_kernel)[0] == build:
            threads, grad = get_num_threads(), is_grad_enabled()
            found = packed[1].call("step", input, hx, threads, grad, None, 0, None, False)
            if found is not None:
                return found
        if type(input) not in (Tensor, nn.Parameter):  # such as what `scan` records a step on
            return super().forward(input, hx)
        if wanting := _wanting_gradients(self, input, *(hx if type(hx) in _PAIRS else [hx])):
            return _NoBackward.apply(self, lambda: _FrozenCell.forward(self, input, hx), *wanting)
        if (kernel := self._frozen_kernel()) is not None:
            x, state = _contiguous((input, hx))
            found = kernel.call("step", x, state, get_num_threads(), False, None, 0, None, False)
            if found is not None:
                return found
        return super().forward(input, hx)


class FrozenLSTM(_FrozenLayer, LSTM):
    pass


class FrozenGRU(_FrozenLayer, GRU):
    pass


class FrozenRNN(_FrozenLayer, RNN):
    pass


class FrozenLSTMCell(_FrozenCell, LSTMCell):
    def _frozen_form(self) -> tuple[str, int, list[list[str]]]:
        return "lstm", 0, [[""]]


class FrozenGRUCell(_FrozenCell, GRUCell):
    def _frozen_form(self) -> tuple[str, int, list[list[str]]]:
        return _cell_name(self, "gru"), 0, [[""]]


class FrozenRNNCell(_FrozenCell, RNNCell):
    def _frozen_form(self) -> tuple[str, int, list[list[str]]]:
        return f"rnn_{self.nonlinearity}", 0, [[""]]


_FROZEN: dict[type, type] = {
    LSTM: FrozenLSTM,
    GRU: FrozenGRU,
    RNN: FrozenRNN,
    LSTMCell: FrozenLSTMCell,
    GRUCell: FrozenGRUCell,
    RNNCell: FrozenRNNCell,
}
_PAIRS = tuple, list


def freeze_layer(module: Any, dtype: torch.dtype | None) -> Any:
    """Freeze `module` in place. One whose weights are not plain parameters is left as it is."""
    if not isinstance(module, FrozenWeights):
        own: Any = type(module)
        module.__class__ = _frozen_class(own)
        if not module._has_plain_weights():
            module.__class__ = own
            return module
        forget_original_class(module)
    if dtype is torch.int8 and not module._int8_shapes:
        module._freeze_in_int8()
    module._frozen_kernel()  # so that the first call does not wait for it
    return module


@functools.cache
def _frozen_class(own: type) -> type:
    """For a user's subclass, one that keeps its methods, and whose `super().forward` is frozen."""
    frozen = next(_FROZEN[each] for each in own.__mro__ if each in _FROZEN)
    if own in _FROZEN:
        return frozen

    def reduce(layer: Any, protocol: int) -> tuple[Any, ...]:
        # pickle finds a class by its name. One that `accelerate` made says how to make it again.
        made = "__reduce_ex__" in vars(own)
        recipe = own.__reduce_ex__(layer, protocol)[:2] if made else (None, (own,))  # type: ignore[call-arg]
        return _new_frozen, recipe, layer.__getstate__()

    members = {"__module__": own.__module__, "__doc__": own.__doc__, "__reduce_ex__": reduce}
    return type(own)(own.__name__, (own, frozen), members)


def _new_frozen(make: Callable[..., Any] | None, arguments: tuple[Any, ...]) -> Any:
    """Pickles name this function."""
    own: Any = arguments[0] if make is None else type(make(*arguments))
    return object.__new__(_frozen_class(own))


def _cell_name(module: FrozenWeights, usual: str) -> str:
    return "gru_reset_before" if usual == "gru" and not module.reset_after else usual


def _contiguous(value: Any) -> Any:
    if type(value) in _PAIRS:
        return [_contiguous(each) for each in value]
    is_dense = isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested
    return value.resolve_neg().contiguous() if is_dense else value


def _wanting_gradients(module: FrozenWeights, *inputs: Any) -> list[Tensor]:
    """Traced and transformed calls take the general route, whose gradients are right."""
    if not is_grad_enabled() or tracing() or _torch.transformed():
        return []
    tensors = *inputs, *_torch.own_parameters(module).values()
    return [each for each in tensors if isinstance(each, Tensor) and each.requires_grad]


class _NoBackward(torch.autograd.Function):
    """Gives what `run()` does, as results that depend on `inputs` and refuse a backward pass."""

    @staticmethod
    def forward(ctx: Any, module: FrozenWeights, run: Callable[[], Any], *inputs: Tensor) -> Any:
        ctx.op = type(module).__name__
        return run()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise RuntimeError(
            f"This {ctx.op} is frozen for inference, and has no backward pass. Train or "
            "differentiate the original model."
        )

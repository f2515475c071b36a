"""What LSTM, GRU and RNN share: the ways that a call takes through their stack of layers."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from padless import _torch
from padless._core.checks import Integers
from padless._core.dtypes import autocasts, result_dtype
from padless._core.route import tracing
from padless.nn._module import TORCH_REFUSALS
from padless.nn._recurrent_base import (
    RecurrentModule,
    check_input,
    contiguous_input,
    read_state,
    unchecked_state,
    weight_reader,
    weight_shapes,
)
from padless.nn._sequence_input import like_input, read_input, read_resets
from padless.ops.recurrent import (
    CELLS,
    KEEP_NOTHING,
    Layer,
    Result,
    choose_shortcut,
    run_stack,
    scan_is_faster,
    serve,
    triton_is_faster,
    writable,
)
from padless.ops.segments import Layout, check_batch_sizes
from padless.ragged import Ragged


# torch.compile refuses any subclass of nn.LSTM or nn.GRU, so these derive from their base.
class RecurrentStack(RecurrentModule, nn.RNNBase):
    def _shortcut(self, cell: str, theirs: Any, input: Any, hx: Any) -> tuple[Any, Any] | None:
        """`forward` for a call that needs no op. `theirs` is torch's class of this layer."""
        kind = type(input)
        x = input._values if kind is Ragged else input.data if kind is PackedSequence else input
        if not isinstance(x, Tensor):
            return None
        route = choose_shortcut(cell, x, self.proj_size, x is input)
        if x.is_cuda and type(x) is Tensor and autocasts(x) and not _torch.jit_tracing():
            # torch's layer runs cuDNN in float16, whichever dtype autocast has been given.
            route = route if result_dtype(x) == torch.float16 else None
        if self._has_unusual_weights():
            route = "torch"
        elif route and kind is Tensor and x.ndim == 2 and x.is_cpu and not tracing():
            return self._as_batch_of_one(cell, theirs, x, hx)
        elif route == "cpu" and kind is not PackedSequence:
            return self._serve(cell, x, input if kind is Ragged else None, hx)
        elif route == "torch" or (route == "cpu" and not CELLS[cell].has_kernel):
            route = None if kind is Ragged or self._beats_torch(cell, input, x) else "torch"
        if route != "torch" or kind is Ragged or self._has_options():
            return None
        if kind is Tensor and (found := self._by_torch_kernel(cell, x, hx)) is not None:
            return found
        # In evaluation mode torch's layer would run cuDNN without a backward pass.
        usable = self.training or not (x.is_cuda and torch.is_grad_enabled())
        return self._by_torch(theirs, input, hx) if usable and self._weights_fit(cell) else None

    def _as_batch_of_one(self, cell: str, theirs: Any, x: Tensor, hx: Any) -> Any:
        axis, has_c = int(not self.batch_first), CELLS[cell].has_c
        try:
            if hx is not None:
                if has_c and type(hx) not in (tuple, list):
                    return None
                hx = tuple(each.unsqueeze(1) for each in hx) if has_c else hx.unsqueeze(1)
            found = self._shortcut(cell, theirs, x.unsqueeze(axis), hx)
        except TORCH_REFUSALS:
            return None
        if found is None:
            return None
        output, state = found
        state = (state[0].squeeze(1), state[1].squeeze(1)) if has_c else state.squeeze(1)
        return output.squeeze(axis), state

    def _by_torch_kernel(self, cell: str, x: Tensor, hx: Any) -> tuple[Any, Any] | None:
        """The usual call on a CPU, without the Python of torch's layer, which repeats ours."""
        if not x.is_cpu or self.proj_size or tracing():
            return None
        shape, layers, hidden = x.shape, self.num_layers, self.hidden_size
        if len(shape) != 3 or shape[2] != self.input_size:
            return None
        own, weights, both = _torch.own_parameters(self), [], bool(self.bidirectional)
        for name, expected in _shapes(cell, self.input_size, hidden, 0, layers, 1 + both):
            weight = own.get(name)
            if type(weight) is nn.Parameter and weight.shape == expected and weight.is_cpu:
                weights.append(weight)
            elif self.bias or len(expected) == 2:
                return None
        has_c, sizes = CELLS[cell].has_c, (layers * (1 + both), shape[not self.batch_first], hidden)
        if hx is None:
            zeros = torch.zeros(*sizes, dtype=x.dtype, device=x.device)
            hx = (zeros, zeros) if has_c else zeros
        elif unchecked_state(hx, has_c, sizes) is None:
            return None
        if x.dtype is not weights[0].dtype and not _torch.any_autocast():
            return None
        options = self.bias, layers, self.dropout, self.training, both, self.batch_first
        kernels: Any = CELLS[cell].torch
        try:
            output, *state = kernels.layer(x, hx, weights, *options)
        except TORCH_REFUSALS:
            return None
        # torch's own loop stacks its steps into an output that its backward pass does not read.
        return writable(output) if kernels.onednn else output, tuple(state) if has_c else state[0]

    def _weights_fit(self, cell: str) -> bool:
        """oneDNN does not check their shapes, and reads past the end of one that is too small."""
        if torch.compiler.is_compiling():
            return True
        own, directions = _torch.own_parameters(self), 2 if self.bidirectional else 1
        sizes = self.input_size, self.hidden_size, self.proj_size, self.num_layers, directions
        for name, shape in _shapes(cell, *sizes):
            if (weight := own.get(name)) is not None and getattr(weight, "shape", 0) != shape:
                return False
        return True

    def _beats_torch(self, cell: str, input: Any, x: Tensor) -> bool:
        if tracing():
            return False
        if x is input:
            steps = x.shape[self.batch_first and x.dim() == 3] if x.dim() else 0
        else:
            steps = len(sizes) if getattr(sizes := input.batch_sizes, "ndim", 0) else 0
        batch = x.shape[:-1].numel() // max(steps, 1)
        sizes = self.proj_size, self.hidden_size, batch, steps
        return scan_is_faster(cell, x, *sizes) or triton_is_faster(cell, x, *sizes)

    @property
    def _public_name(self) -> str:
        return self.mode.partition("_")[0]

    def _by_torch(self, theirs: Any, input: Any, hx: Any) -> tuple[Any, Any] | None:
        if _torch.jit_tracing():
            return theirs.forward(self, input, hx)
        if packed := type(input) is PackedSequence:
            x, sizes, _, batch = read_input(self._public_name, input, None, False)
            check_batch_sizes(self._public_name, sizes, batch, x.shape[0])  # type: ignore[arg-type]
        try:
            output, state = theirs.forward(self, input, hx)
        except TORCH_REFUSALS:
            return None  # the long way takes more input, and explains what it does not take
        return output if packed else writable(output), state

    def _serve(self, cell: str, x: Any, rows: Ragged | None, hx: Any) -> tuple[Any, Any] | None:
        shape, layers, hidden = x.shape, self.num_layers, self.hidden_size
        if len(shape) != (3 if rows is None else 2) or shape[-1] != self.input_size:
            return None
        if self.training and (self.recurrent_dropout or (self.dropout and layers > 1)):
            return None
        if (x := contiguous_input(x)) is None:
            return None
        layout: Layout
        if rows is not None:
            layout, batch, index = "ragged", rows._offsets.shape[0] - 1, rows._offsets
        elif self.batch_first:
            layout, batch, index = "batch_first", shape[0], None
        else:
            layout, batch, index = "time_major", shape[1], None
        directions, has_c = 2 if self.bidirectional else 1, CELLS[cell].has_c
        if (state := unchecked_state(hx, has_c, (layers * directions, batch, hidden))) is None:
            return None
        own, stack = _torch.own_parameters(self), []
        try:
            for readers in _readers(layers, directions, self.bias, self.peephole):
                stack.append([read(own) for read in readers])
        except KeyError:
            return None
        h0, c0 = state
        clip, forget = self.cell_clip or 0.0, self.forget_bias
        layer = Layer(
            cell,
            x,
            stack[0],
            layout,
            batch,
            hidden,
            index,
            h0,
            c0,
            cell_clip=clip,
            forget_bias=forget,
        )
        if (result := serve(layer, stack[1:])) is None:
            return None
        output, h, c, _, _ = result
        if rows is not None:
            output = Ragged._trusted(output, rows._offsets, rows._known_longest)  # type: ignore[assignment]
        return output, (h, c) if has_c else h

    def _run(
        self, cell: str, input: Any, hx: Any, lengths: Integers | None, resets: Any, keep: int
    ) -> tuple[Any, Tensor, Any, Any]:
        """The output, the final h and c, and the last layer's cells if `keep` asks for them."""
        op = self._public_name
        x, index, layout, batch = read_input(op, input, lengths, self.batch_first)
        check_input(op, x, self.input_size)
        if resets is not None:
            resets = read_resets(op, resets, input, x)
        unbatched = layout == "time_major" and input.dim() == 2
        order = input.sorted_indices if layout == "packed" else None
        h0 = c0 = None
        if hx is not None:
            h0, c0 = self._read_state(cell, hx, x, None if unbatched else batch)
            if order is not None:
                h0, c0 = (None if s is None else s.index_select(1, order) for s in (h0, c0))

        layer = Layer(
            cell,
            x,
            [],
            layout,
            batch,
            self.hidden_size,
            index=index,
            h0=h0,
            c0=c0,
            resets=resets,
            cell_clip=float(self.cell_clip or 0),
            forget_bias=float(self.forget_bias),
            proj_size=self.proj_size,
            keep=keep,
        )
        output, h, c, cells, _ = self._run_stack(layer)

        if unbatched:
            h, c = h.squeeze(1), None if c is None else c.squeeze(1)
        elif order is not None:
            rank = input.unsorted_indices
            h, c = h.index_select(1, rank), None if c is None else c.index_select(1, rank)
        return like_input(input, output), h, c, None if cells is None else like_input(input, cells)

    def _run_stack(self, layer: Layer) -> Result:
        """`layer` is the first, with its input checked and an empty list for its weights."""
        op, directions = self._public_name, 2 if self.bidirectional else 1
        projected, suffixes = self.proj_size > 0, layer_suffixes(self.num_layers, directions)
        weights, *deeper = [[self._weights(name, projected) for name in each] for each in suffixes]
        layer.weights.extend(weights)
        inputs = self.input_size
        for of_layer, names in zip([weights, *deeper], suffixes, strict=True):
            for each, suffix in zip(of_layer, names, strict=True):
                self._check_weights(op, layer, each, suffix, inputs)
            inputs = directions * (self.proj_size or self.hidden_size)
        dropouts = (self.dropout, self.recurrent_dropout) if self.training else (0.0, 0.0)
        return run_stack(layer, deeper, *dropouts)

    def _with_one_state(
        self, cell: str, theirs: Any, input: Any, hx: Any, lengths: Integers | None, resets: Any
    ) -> tuple[Any, Tensor]:
        plain = lengths is None and resets is None
        if plain and (found := self._shortcut(cell, theirs, input, hx)) is not None:
            return found
        return self._run(cell, input, hx, lengths, resets, KEEP_NOTHING)[:2]

    def _read_state(self, cell: str, hx: Any, x: Tensor, batch: int | None) -> tuple[Any, Any]:
        """`batch` is None for one sequence with no batch dimension."""
        count, hidden = self.num_layers * (2 if self.bidirectional else 1), self.hidden_size
        outer = (count,) if batch is None else (count, batch)
        c_shape = (*outer, hidden) if CELLS[cell].has_c else None
        h0, c0 = read_state(self._public_name, hx, (*outer, self.proj_size or hidden), c_shape, x)
        if batch is None:
            return h0.unsqueeze(1), None if c0 is None else c0.unsqueeze(1)
        return h0, c0


def layer_suffixes(layers: int, directions: int) -> list[list[str]]:
    """How the names of each layer's weights end, in each direction."""
    return [[f"_l{depth}", f"_l{depth}_reverse"][:directions] for depth in range(layers)]


@functools.cache
def _shapes(
    cell: str, inputs: int, hidden: int, proj_size: int, layers: int, directions: int
) -> list[tuple[str, tuple[int, ...]]]:
    found = []
    for suffixes in layer_suffixes(layers, directions):
        for suffix in suffixes:
            found += weight_shapes(cell, suffix, inputs, hidden, proj_size)
        inputs = directions * (proj_size or hidden)
    return found


@functools.cache
def _readers(layers: int, directions: int, bias: bool, peephole: bool) -> list[list[Any]]:
    suffixes = layer_suffixes(layers, directions)
    return [[weight_reader(suffix, bias, peephole) for suffix in each] for each in suffixes]

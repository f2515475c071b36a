"""compat.pytorch beside torch.nn.utils.rnn: pack, unpack, and the backward pass of both."""

from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType

import torch
from torch import Tensor
from torch.nn.utils import rnn

from padless.bench._harness import Row, Settings, check_agreement, race
from padless.bench._workloads import SEQUENCES, Sequences
from padless.compat import pytorch as compat
from padless.ragged import Ragged

RoundTrip = Callable[[ModuleType, list[Tensor], Tensor], list[Tensor]]


def run(settings: Settings) -> Iterator[Row]:
    for workload in settings.chosen(SEQUENCES):
        # torch's backward copies the padded batch once for each row: minutes, for these two.
        if settings.workloads or workload.name not in ("sessions", "speech"):
            yield from _rows(workload, settings)


def _through_lists(module: ModuleType, rows: list[Tensor], lengths: Tensor) -> list[Tensor]:
    return module.unpack_sequence(module.pack_sequence(rows, enforce_sorted=False))


def _through_padded(module: ModuleType, inputs: list[Tensor], lengths: Tensor) -> list[Tensor]:
    packed = module.pack_padded_sequence(*inputs, lengths, batch_first=True, enforce_sorted=False)
    return [module.pad_packed_sequence(packed, batch_first=True)[0]]


def _rows(workload: Sequences, settings: Settings) -> Iterator[Row]:
    lengths = workload.lengths
    shape = (int(lengths.sum()), workload.inputs)
    values = torch.randn(shape, device=settings.device, dtype=settings.dtype)
    batch = Ragged.from_lengths(values, lengths)
    forms: dict[str, tuple[RoundTrip, list[Tensor]]] = {
        "a list": (_through_lists, [row.clone() for row in batch]),
        "a padded tensor": (_through_padded, [batch.to_padded()]),
    }
    for form, (round_trip, inputs) in forms.items():
        upstream = [torch.randn_like(tensor.requires_grad_()) for tensor in inputs]
        step = partial(_step, round_trip, inputs, lengths, upstream)
        check_agreement("packing", torch.cat(step(compat)), torch.cat(step(rnn)))
        ms = race({"padless": partial(step, compat), "torch": partial(step, rnn)}, settings)
        yield Row(f"Packing and unpacking {form}, with backward", workload.name, ms)


def _step(
    round_trip: RoundTrip,
    inputs: list[Tensor],
    lengths: Tensor,
    upstream: list[Tensor],
    module: ModuleType,
) -> list[Tensor]:
    """The outputs, and then the gradients."""
    for tensor in inputs:
        tensor.grad = None
    outputs = round_trip(module, inputs, lengths)
    # Under `autograd.grad`, each row's gradient from torch would keep a padded batch alive.
    torch.autograd.backward(outputs, upstream)
    return [*outputs, *(tensor.grad for tensor in inputs if tensor.grad is not None)]

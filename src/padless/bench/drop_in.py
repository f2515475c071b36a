"""Each of padless's layers beside torch's, on the same plain call, from tiny sizes to middling.

There is no padding to skip here, so this is where a model could be slowed by `accelerate`. It runs
in training and in inference. With `--dtype`, the layers stay in float32 and run under autocast.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import padless
from padless.bench._harness import Row, Settings, check_agreement, race

Forward = Callable[[nn.Module], Tensor]
CELL_STEPS = 8


@dataclass(frozen=True)
class Case:
    name: str  # of the class, in torch.nn and in padless.nn
    sizes: str
    layer: Callable[[Any], nn.Module]  # from that class
    forward: Callable[[torch.device], Forward]  # makes the input
    direct: bool = False  # whether padless's layer is built, and not swapped in by `accelerate`


def run(settings: Settings) -> Iterator[Row]:
    cases = settings.chosen(CASES)
    for train in (True, False):
        for case in cases:
            with torch.set_grad_enabled(train):
                row = _row(case, train, settings)
            yield row


def _row(case: Case, train: bool, settings: Settings) -> Row:
    device, forward = settings.device, case.forward(settings.device)
    library = padless.nn if case.direct else nn
    ours, theirs = (case.layer(getattr(each, case.name)).to(device) for each in (library, nn))
    padless.accelerate(ours).load_state_dict(theirs.state_dict())
    check_agreement(case.name, forward(ours.eval()), forward(theirs.eval()))
    if settings.dtype != torch.float32:
        forward = torch.autocast(device.type, settings.dtype)(forward)

    def step(layer: nn.Module, parameters: list[Any]) -> None:
        out = forward(layer)
        out.backward(out)
        for parameter in parameters:
            parameter.grad = None

    calls = {
        name: partial(step, layer, list(layer.parameters())) if train else partial(forward, layer)
        for name, layer in (("padless", ours.train(train)), ("torch", theirs.train(train)))
    }
    notes = {}
    try:
        calls["torch"]()
    except RuntimeError:  # oneDNN has a 16-bit LSTM for some CPUs only
        del calls["torch"]
        notes["note"] = "torch cannot run it"
    table = f"Layers called as torch's are, {'training' if train else 'inference'}"
    return Row(table, f"{case.name}, {case.sizes}", race(calls, settings), notes=notes)


def _cell(name: str, batch: int, hidden: int) -> Case:
    def forward(device: torch.device) -> Forward:
        steps = torch.randn(CELL_STEPS, batch, hidden, device=device).unbind()

        def loop(cell: nn.Module) -> Tensor:
            state: Any = None
            for x in steps:
                state = cell(x, state)
            return state[0] if name == "LSTMCell" else state

        return loop

    sizes = f"{CELL_STEPS} steps of {batch} x {hidden}"
    return Case(name, sizes, lambda kind: kind(hidden, hidden), forward)


def _recurrent(name: str, steps: int, batch: int, hidden: int) -> Case:
    def forward(device: torch.device) -> Forward:
        x = torch.randn(steps, batch, hidden, device=device)
        h = torch.randn(1, batch, hidden, device=device)
        state = (h, h) if name == "LSTM" else h
        return lambda layer: layer(x, state)[0]

    return Case(name, f"{steps} x {batch} x {hidden}", lambda kind: kind(hidden, hidden), forward)


def _embedding(count: int, rows: int, width: int, sparse: bool, direct: bool = False) -> Case:
    def forward(device: torch.device) -> Forward:
        ids = torch.randint(rows, (count,), device=device)
        return lambda layer: layer(ids)

    sizes = f"{count} ids of {rows} x {width}{', sparse' * sparse}{', merged' * direct}"
    return Case("Embedding", sizes, lambda kind: kind(rows, width, sparse=sparse), forward, direct)


def _bags(bags: int, length: int, rows: int, width: int, mode: str, sparse: bool) -> Case:
    def forward(device: torch.device) -> Forward:
        ids = torch.randint(rows, (bags * length,), device=device)
        offsets = torch.arange(bags, device=device) * length
        return lambda layer: layer(ids, offsets)

    sizes = f"{mode} of {bags} x {length} ids of {rows} x {width}{', sparse' * sparse}"
    layer = lambda kind: kind(rows, width, mode=mode, sparse=sparse)  # noqa: E731
    return Case("EmbeddingBag", sizes, layer, forward)


def _attention(name: str, batch: int, steps: int, width: int, weights: bool = False) -> Case:
    heads = max(width // 64, 2)

    def layer(kind: Any) -> nn.Module:
        inner = () if name == "MultiheadAttention" else (4 * width,)
        return kind(width, heads, *inner, batch_first=True)

    def forward(device: torch.device) -> Forward:
        x = torch.randn(batch, steps, width, device=device)
        if name == "MultiheadAttention":
            return lambda layer: layer(x, x, x, need_weights=weights)[0]
        return lambda layer: layer(x)

    return Case(
        name, f"{batch} x {steps} x {width}{', with weights' * weights}", layer, forward, True
    )


_STEPS = (1, 8), (1, 64), (32, 64), (4, 256), (256, 64), (64, 256)
_SEQUENCES = (1, 1, 8), (1, 1, 64), (1, 32, 64), (4, 2, 32), (16, 4, 64), (1, 4, 512), (4, 32, 256)
_IDS = (1, 100, 16), (64, 1000, 64), (1024, 10_000, 64), (8192, 10_000, 64)
_BAGS = (2, 2, 100, 16), (32, 4, 1000, 64), (512, 2, 10_000, 32), (256, 20, 10_000, 64)
_TOKENS = (1, 1, 32), (1, 8, 32), (1, 50, 64), (16, 16, 64), (4, 64, 256)

CASES = [
    *(_cell(name, *sizes) for name in ("LSTMCell", "GRUCell", "RNNCell") for sizes in _STEPS),
    *(_recurrent(name, *sizes) for name in ("LSTM", "GRU", "RNN") for sizes in _SEQUENCES),
    *(_embedding(*sizes, sparse) for sparse in (False, True) for sizes in _IDS),
    _embedding(*_IDS[1], sparse=True, direct=True),
    *(
        _bags(*sizes, *options)
        for options in (("sum", False), ("mean", True), ("max", False))
        for sizes in _BAGS
    ),
    *(_attention("MultiheadAttention", *sizes) for sizes in _TOKENS),
    _attention("MultiheadAttention", *_TOKENS[1], weights=True),
    *(_attention("TransformerEncoderLayer", *sizes) for sizes in _TOKENS),
]

"""One `TransformerEncoderLayer` beside torch's, called in the same way: dense, and with padding."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import padless
from padless.bench._harness import Row, Settings, check_agreement, race
from padless.bench._workloads import Sequences, log_normal_lengths


@dataclass(frozen=True)
class Tokens:
    name: str
    lengths: Tensor
    width: int
    heads: int


TOKENS = (
    Tokens("tiny", torch.tensor([8]), 32, 2),
    Tokens("one", torch.tensor([50]), 64, 2),
    Tokens("equal", torch.full((8,), 128), 256, 4),
    Tokens("text", log_normal_lengths(64, 2.8, 0.6, 80), 256, 4),
)


def run(settings: Settings) -> Iterator[Row]:
    own = [w for w in settings.custom if isinstance(w, Sequences)]
    yours = [Tokens(w.name, w.lengths, w.hidden, 1 if w.hidden % 4 else 4) for w in own]
    for train in (True, False):
        for workload in settings.chosen([*TOKENS, *yours]):
            with torch.set_grad_enabled(train):
                row = _row(workload, train, settings)
            yield row


def _row(workload: Tokens, train: bool, settings: Settings) -> Row:
    sizes, lengths = (workload.width, workload.heads, 4 * workload.width), workload.lengths
    ours, theirs = (
        library.TransformerEncoderLayer(*sizes, batch_first=True).to(
            settings.device, settings.dtype
        )
        for library in (padless.nn, nn)
    )
    theirs.load_state_dict(ours.state_dict())
    padding = (torch.arange(int(lengths.max())) >= lengths[:, None]).to(settings.device)
    x = torch.randn(*padding.shape, workload.width).to(settings.device, settings.dtype)
    mask = padding if padding.any() else None
    results = (layer.eval()(x, None, mask)[~padding] for layer in (ours, theirs))
    check_agreement(workload.name, *results)

    def call(layer: nn.Module) -> None:
        out = layer(x, None, mask)
        if train:
            out.backward(x)

    # In inference torch's encoder skips padding too, by way of nested tensors.
    nested = not train and mask is not None and workload.heads % 2 == 0
    peer = nn.TransformerEncoder(theirs, 1) if nested else theirs
    ours.train(train), peer.train(train)
    ms = race({"padless": lambda: call(ours), "torch": lambda: call(peer)}, settings)
    return Row(f"An encoder layer, {'training' if train else 'inference'}", workload.name, ms)

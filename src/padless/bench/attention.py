"""Attention beside `scaled_dot_product_attention` on rows that are sorted and padded in groups.

The peers' sorting and padding are outside the timing. The limit is two products forward and four
backward, over the visible pairs alone.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

import padless
from padless.bench._harness import Call, Row, Settings, check_agreement, limit_ms, race
from padless.bench._workloads import Sequences, log_normal_lengths


@dataclass(frozen=True)
class Attention:
    name: str
    lengths: Tensor
    heads: int
    size: int
    causal: bool


RAGGED = (
    Attention("histories", log_normal_lengths(128, 4.4, 0.9, 200), 2, 32, True),
    Attention("sessions", log_normal_lengths(1024, 2.0, 0.9, 100), 2, 32, True),
    Attention("text", log_normal_lengths(64, 2.8, 0.6, 80), 4, 64, False),
    Attention("long", log_normal_lengths(16, 6.0, 0.7, 2048), 4, 64, True),
)
EQUAL = tuple(
    Attention(f"{length}{'-causal' * causal}", torch.full((2048 // length,), length), 4, 64, causal)
    for causal in (False, True)
    for length in (16, 64, 256, 2048)
)


def run(settings: Settings) -> Iterator[Row]:
    own = [w for w in settings.custom if isinstance(w, Sequences)]
    yours = [Attention(w.name, w.lengths, 4, max(w.hidden // 4, 1), True) for w in own]
    for title, workloads in (("Attention", [*RAGGED, *yours]), ("Attention on equal rows", EQUAL)):
        for workload in settings.chosen(workloads):
            yield _row(f"{title}, forward and backward", workload, True, settings)
            yield _row(f"{title}, forward", workload, False, settings)


def _row(table: str, workload: Attention, train: bool, settings: Settings) -> Row:
    lengths, heads, size = workload.lengths, workload.heads, workload.size
    qkv = torch.randn(int(lengths.sum()), 3, heads, size).to(settings.device, settings.dtype)
    views = [x.requires_grad_(train) for x in qkv.unbind(1)]
    rows = padless.Ragged.from_lengths(qkv, lengths)
    q, k, v = map(rows.with_values, views)

    def ours() -> Tensor:
        return _finish(padless.attention(q, k, v, causal=workload.causal).values, views)

    order = lengths.argsort(stable=True)[int((lengths == 0).sum()) :]
    ordered, calls = rows[order].unbind(), {"padless": ours}
    counts = {1} if lengths.min() == lengths.max() else {1, 4, 16, len(ordered)}
    peers = {count: _padded(ordered, count, workload.causal, train) for count in sorted(counts)}
    ms = race(calls | {str(count): peer for count, peer in peers.items()}, settings)

    last = _padded(ordered[-1:], 1, workload.causal, False)()[0]  # type: ignore[index]
    check_agreement(table, rows.with_values(ours())[int(order[-1])], last[0].transpose(0, 1))
    best = min(peers, key=lambda count: ms[str(count)])
    times = {"padless": ms["padless"], "padded": ms["1"]}
    notes = {} if len(peers) == 1 else {"groups": str(best)}
    if notes:
        times["padded in groups"] = ms[str(best)]
    pairs = int((lengths * (lengths + 1) // 2 if workload.causal else lengths * lengths).sum())
    limit = limit_ms((12 if train else 4) * heads * size * pairs, settings)
    return Row(table, workload.name, times, limit, notes)


def _padded(rows: tuple[Tensor, ...], count: int, causal: bool, train: bool) -> Call:
    groups, size = [], -(-len(rows) // count)
    for group in (list(rows[at : at + size]) for at in range(0, len(rows), size)):
        padded = pad_sequence(group, batch_first=True).permute(2, 0, 3, 1, 4)
        real = torch.arange(len(group[-1])) < torch.tensor([len(row) for row in group])[:, None]
        mask = None if causal or real.all() else real[:, None, None].to(padded.device)
        groups.append(([x.contiguous().requires_grad_(train) for x in padded], mask))
    attend: Callable[..., Tensor] = functional.scaled_dot_product_attention
    return lambda: [_finish(attend(*qkv, mask, is_causal=causal), qkv) for qkv, mask in groups]


def _finish(out: Tensor, inputs: list[Tensor]) -> Tensor:
    if out.requires_grad:
        torch.autograd.grad(out, inputs, out.detach())
    return out

"""The definition of `scan`, one sequence at a time, and a comparison with it in float64."""

import torch
from support import assert_near
from torch.utils._pytree import tree_leaves, tree_map

import padless
from padless import Ragged


def each_row_alone(step, init, xs, lengths, reverse=False):
    """`xs` holds flat values, and so does the result. Some row must have an item."""
    finals, outputs, start = [], [], 0
    for row, length in enumerate(lengths):
        state, ys = tree_map(lambda part: part[row : row + 1], init), []  # noqa: B023
        for t in range(start, start + length)[:: -1 if reverse else 1]:
            copies = tree_map(torch.clone, (state, tree_map(lambda x: x[t : t + 1], xs)))  # noqa: B023
            state, y = step(*copies)
            ys.append(y)
        finals.append(state)
        outputs += ys[:: -1 if reverse else 1]
        start += length
    return [
        tree_map(lambda *parts: None if parts[0] is None else torch.cat(parts), *each)
        for each in (finals, outputs)
    ]


def scan_values(step, init, xs, lengths, reverse=False):
    batches = tree_map(lambda x: Ragged.from_lengths(x, lengths), xs)
    return padless.scan(step, init, batches, reverse=reverse)


def check_scan(
    make_step, weights, init, xs, lengths, reverse=False, tolerance=2e-5, dtype=torch.float32
):
    """Results, and the gradients of `init`, `xs` and `weights`, of `make_step(*weights)`."""

    def run(scan, dtype):
        given = tree_map(
            lambda x: x.to(dtype, copy=True).requires_grad_() if x.is_floating_point() else x,
            (weights, init, xs),
        )
        found = tree_leaves(scan(make_step(*given[0]), *given[1:], lengths, reverse))
        # A Ragged's leaves include its offsets.
        found = [y for y in found if y is not None and y.is_floating_point()]
        seeded = torch.Generator().manual_seed(1)
        loss = sum((y * torch.randn(y.shape, generator=seeded)).sum() for y in found)
        leaves = [x for x in tree_leaves(given) if x.requires_grad]
        return found, torch.autograd.grad(loss, leaves, materialize_grads=True)

    for ours, theirs in zip(
        run(scan_values, dtype), run(each_row_alone, torch.float64), strict=True
    ):
        assert [x.shape for x in ours] == [x.shape for x in theirs]
        # A gradient that cancels out has no size of its own to be measured against.
        floor = 0.05 * max(x.norm() for x in theirs).reshape(1)
        for a, b in zip(ours, theirs, strict=True):
            assert a.dtype == dtype
            assert_near(torch.cat([a.flatten(), floor]), torch.cat([b.flatten(), floor]), tolerance)

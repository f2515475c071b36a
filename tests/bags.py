"""Generated bags, and pooling written out one bag at a time."""

import torch
from hypothesis import strategies as st

from padless import Ragged

MODES = ["sum", "mean", "sqrtn", "max", "min", "first", "last"]
WEIGHTED = MODES[:3]

# Under a vector, whole vectors, a tail, and more than one tile of registers.
widths = st.sampled_from([1, 3, 16, 19, 64, 77, 150])
# A bag of 700 is summed in several pieces.
bag_lengths = st.lists(st.sampled_from([0, 0, 1, 1, 2, 5, 33, 700]), max_size=6)
dtypes = st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.float16])


def five_rows(device="cpu", dtype=torch.float32):
    values = [[1.0], [10.0], [100.0], [1000.0], [10000.0]]
    return torch.tensor(values, device=device, dtype=dtype, requires_grad=True)


def bags_of(lists, device="cpu"):
    ids = torch.tensor([i for bag in lists for i in bag], dtype=torch.int64)
    return Ragged.from_lengths(ids, [len(bag) for bag in lists]).to(device)


def random_bags(lengths, rows, device="cpu", dtype=torch.int64):
    ids = torch.randint(rows, (sum(lengths),), dtype=dtype)
    return Ragged.from_lengths(ids, lengths).to(device)


def exact(tensor):
    """A float64 leaf on the CPU with the same values."""
    return tensor.detach().cpu().double().requires_grad_()


def pool_one(rows, mode, weights=None, empty=0.0):
    if len(rows) == 0:
        return rows.sum(0) + empty + (0 if weights is None else weights.sum())
    if mode in WEIGHTED:
        weights = rows.new_ones(len(rows)) if weights is None else weights
        return weights @ rows / {"sum": 1, "mean": weights.sum(), "sqrtn": weights.norm()}[mode]
    if mode in ("max", "min"):
        return rows.gather(0, (rows if mode == "max" else -rows).argmax(0, keepdim=True))[0]
    return rows[0 if mode == "first" else -1]


def bag_by_bag(ids, table, mode, weights=None, padding_idx=None, max_norm=None):
    padding = -1 if padding_idx is None else padding_idx % len(table)
    results = [table[:0] if weights is None else table[:0] + weights[:0, None]]
    for bag, start in zip(ids.tolist(), ids.offsets.tolist(), strict=False):
        kept = torch.tensor([i for i, row in enumerate(bag) if row != padding], dtype=torch.int64)
        rows = table[torch.tensor(bag, dtype=torch.int64)[kept]]
        if max_norm is not None:
            rows = rows * max_norm / rows.norm(dim=1, keepdim=True).clamp_min(max_norm)
        results.append(
            pool_one(rows, mode, None if weights is None else weights[start + kept])[None]
        )
    return torch.cat(results)

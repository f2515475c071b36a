"""The rows that ids start with. csrc/tables/id_rows.cpp computes the same, bit for bit.

An initializer is stored as the values that an element may take, and a hash of the id picks among
them. So servers need none of the user's code, and checkpoints no pickle.
"""

import base64
import math
from collections.abc import Callable
from numbers import Real
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from torch import Tensor

from padless._core.checks import check_choice
from padless._core.dtypes import wide_dtype
from padless.distributed._ids import GOLDEN, mix

QUANTILES = 1024
_SAMPLE = 2**18  # elements that a user's function is asked for
_NORMAL = NormalDist()
_TRUNCATED_STD = 0.8796256610342398  # of a standard normal that is cut at -2 and 2


def _truncated(p: float) -> float:
    return _NORMAL.inv_cdf(_NORMAL.cdf(-2) + p * (1 - 2 * _NORMAL.cdf(-2)))


def _variance_scaling(family: str, variance: float) -> dict[str, Callable[[float, int], float]]:
    return {
        f"{family}_uniform": lambda p, dim: (2 * p - 1) * math.sqrt(3 * variance / dim),
        f"{family}_normal": lambda p, dim: (
            _truncated(p) * math.sqrt(variance / dim) / _TRUNCATED_STD
        ),
    }


# Keras's names, each with its quantile function. As in ElasticDL, a row's fans are its width.
_NAMED: dict[str, Callable[[float, int], float]] = {
    "zeros": lambda p, dim: 0.0,
    "ones": lambda p, dim: 1.0,
    **dict.fromkeys(["uniform", "random_uniform"], lambda p, dim: 0.05 * (2 * p - 1)),
    **dict.fromkeys(["normal", "random_normal"], lambda p, dim: 0.05 * _NORMAL.inv_cdf(p)),
    "truncated_normal": lambda p, dim: 0.05 * _truncated(p),
    **_variance_scaling("glorot", 1),
    **_variance_scaling("lecun", 1),
    **_variance_scaling("he", 2),
}


def encode(op: str, initializer: Any, dim: int, dtype: torch.dtype) -> dict[str, Any] | None:
    """A user's initializer as JSON."""
    if initializer is None:
        return None
    dtype = wide_dtype(dtype)
    if isinstance(initializer, str):
        check_choice(op, "initializer", initializer, _NAMED)
        quantiles = [_NAMED[initializer]((i + 0.5) / QUANTILES, dim) for i in range(QUANTILES)]
        values = torch.tensor([quantiles], dtype=dtype, device="cpu")
    elif isinstance(initializer, Real) and not isinstance(initializer, bool):
        values = torch.tensor([[float(initializer)]], dtype=dtype, device="cpu")
    elif callable(initializer):
        values = _values_of(op, initializer, dim, dtype)
    else:
        raise TypeError(
            f"{op}: initializer must be a name, a number or a function that fills a tensor, got "
            f"{type(initializer).__name__}. To start from given rows, use table.write(ids, rows)."
        )
    if not values.isfinite().all():
        raise ValueError(f"{op}: initializer {initializer!r} does not give finite numbers only.")
    if (values == values[:, :1]).all():
        values = values[:, :1]
    data = base64.b64encode(values.contiguous().numpy().tobytes()).decode()
    return {"columns": values.shape[0], "values": data}


def decode(stored: dict[str, Any] | None, dim: int, dtype: torch.dtype) -> Tensor | None:
    """`[1 or dim, choices]`: the values that each column may take."""
    if stored is None:
        return None
    data, dtype = base64.b64decode(stored["values"], validate=True), wide_dtype(dtype)
    values = np.frombuffer(data, f"<f{dtype.itemsize}").reshape(stored["columns"], -1)
    if values.shape[0] not in (1, dim) or not 1 <= values.shape[1] <= 2**16:
        raise ValueError(f"an initializer of shape {list(values.shape)} does not fit dim {dim}.")
    with torch.inference_mode(False):
        return torch.from_numpy(values.copy())


@torch.no_grad()
def _values_of(op: str, fill: Callable[[Tensor], Any], dim: int, dtype: torch.dtype) -> Tensor:
    """The row that a function always gives, or else the quantiles of its elements."""
    sample = torch.full((max(_SAMPLE // dim, 16), dim), math.nan, dtype=dtype, device="cpu")
    with torch.random.fork_rng(devices=[]):  # every trainer must get the same
        torch.default_generator.manual_seed(0)
        result = fill(sample)
    if isinstance(result, Tensor) and result.shape == sample.shape:
        sample = result.to("cpu", dtype)
    if not sample.isfinite().all():
        return sample  # which the caller refuses
    if (sample == sample[0]).all():
        return sample[0][:, None]
    ranks = sample.flatten().sort().values
    # If they have one distribution, every column has about the same share below a quartile.
    for split in ranks[len(ranks) // 4], ranks[len(ranks) * 3 // 4]:
        shares = (sample <= split).double().mean(0)
        if (shares - shares.mean()).abs().max() > 4 / math.sqrt(sample.shape[0]):
            raise ValueError(
                f"{op}: initializer must give every row the same values, or draw every element "
                f"from one distribution, but the columns from {fill!r} differ."
            )
    middles = (2 * torch.arange(QUANTILES, device="cpu") + 1) * len(ranks) // (2 * QUANTILES)
    return ranks[middles][None]


def initial_scale(deviation: float) -> float:
    """What gives the sum of four uniform 16-bit numbers this standard deviation."""
    return deviation / math.sqrt((2**32 - 1) / 3)


def initial_rows(
    ids: Tensor, width: int, seed: int, std: float, dtype: torch.dtype, values: Tensor | None = None
) -> Tensor:
    """The `[N, width]` rows that ids start with: from `values` if given, or else near to normal."""
    columns = torch.arange(width, device=ids.device)
    bits = mix(mix(mix(ids) ^ seed)[:, None] + columns * GOLDEN)
    if values is not None:
        places = ((bits & 0xFFFF) * values.shape[1]) >> 16
        places = places + columns * (values.shape[1] if values.shape[0] > 1 else 0)
        return values.flatten()[places].to(dtype)
    pairs = (bits & 0xFFFF0000FFFF) + ((bits >> 16) & 0xFFFF0000FFFF)
    sums = ((pairs + (pairs >> 32)) & 0xFFFFFFFF) - 2 * 0xFFFF
    return (sums.to(wide_dtype(dtype)) * initial_scale(std)).to(dtype)

"""ElasticDL's `Embedding` layer. `padless.distributed.shard_embeddings` moves it to a cluster."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from padless._core.checks import check_choice, check_integer
from padless.distributed.unsharded import as_batch, has_no_rows, unsharded_layer
from padless.ragged import Ragged

__all__ = ["Embedding"]
_OP = "elasticdl.Embedding"


class Embedding(nn.Module):
    """A row for each id, or with a `combiner` one for each example.

    It takes a dense tensor, a sparse one or a Ragged. `shard_embeddings` gives it a table on a
    cluster, whatever its size. Until then it has an ordinary parameter if `input_dim` is given;
    otherwise it gives each id its initial row, and a backward pass is an error.

    Args:
        input_dim: Ids must be from 0 to below this. With None or 0, any id is allowed.
        embeddings_initializer: As `initializer` in `Cluster.embedding`.
        mask_zero: Whether 0 is padding: it reads zeros, learns nothing, and a combiner skips it.
        input_length: The length that dense input must have, or a tuple for several dimensions.
        combiner: "sum", "mean" or "sqrtn". Sparse input needs one, and its negative ids are
            skipped.

    Example:
        >>> from padless.distributed import Cluster, shard_embeddings
        >>> layer = Embedding(2, embeddings_initializer="ones", combiner="sum")
        >>> layer = shard_embeddings(layer, Cluster.local(), optimizer="ftrl")
        >>> layer(torch.tensor([[5, 2**40, 5]])).tolist()
        [[3.0, 3.0]]
    """

    def __init__(
        self,
        output_dim: int,
        input_dim: int | None = None,
        embeddings_initializer: Any = "uniform",
        mask_zero: bool = False,
        input_length: int | tuple[int | None, ...] | None = None,
        combiner: str | None = None,
    ) -> None:
        super().__init__()
        self.output_dim = check_integer(_OP, "output_dim", output_dim, 1, 2**24)
        self.input_dim = (
            None if input_dim is None else check_integer(_OP, "input_dim", input_dim, 0)
        )
        if combiner is not None:
            check_choice(_OP, "combiner", combiner, ("sum", "mean", "sqrtn"))
        self.mask_zero, self.input_length, self.combiner = mask_zero, input_length, combiner
        self._lengths = [
            None if length is None else check_integer(_OP, "input_length", length, 0)
            for length in (
                input_length if isinstance(input_length, tuple | list) else [input_length]
            )
        ]
        initializer = "uniform" if embeddings_initializer is None else embeddings_initializer
        self.embeddings = unsharded_layer(
            _OP, input_dim or None, output_dim, combiner, 0 if mask_zero else None, initializer
        )

    def forward(self, input: Any) -> Any:
        rows = self.embeddings(self.ids(input))
        if not (self.training and torch.is_grad_enabled() and has_no_rows(self.embeddings)):
            return rows
        values = rows.flat_values if isinstance(rows, Ragged) else rows
        values = values.detach().requires_grad_().clone()
        values.register_hook(_refuse_to_learn)
        return rows.with_flat_values(values) if isinstance(rows, Ragged) else values

    def ids(self, input: Any) -> Ragged | Tensor:
        """What the inner layer `embeddings` is called with, which `Cluster.overlap` asks for."""
        try:
            batch = input if isinstance(input, Ragged | Tensor) else torch.as_tensor(input)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"{_OP}: input must hold integer ids, got {input!r:.80}.") from error
        if isinstance(batch, Ragged) or batch.is_nested:
            return as_batch(_OP, batch)
        if batch.layout != torch.strided:
            if self.combiner is None:
                raise ValueError(f"{_OP}: sparse input needs combiner 'sum', 'mean' or 'sqrtn'.")
            bags = as_batch(_OP, batch)
            return bags[bags >= 0] if bags.dtype.is_signed else bags
        sizes = batch.shape[1:]
        if self.input_length is not None and (
            len(sizes) != len(self._lengths)
            or any(
                want not in (None, size) for want, size in zip(self._lengths, sizes, strict=True)
            )
        ):
            raise ValueError(
                f"{_OP}: input_length is {self.input_length}, but the input has shape "
                f"{list(batch.shape)}."
            )
        return batch[:, None] if self.combiner and batch.dim() == 1 else batch

    def compute_mask(self, inputs: Tensor, mask: Any = None) -> Tensor | None:
        """Which ids are not padding, or None without `mask_zero`."""
        if not self.mask_zero:
            return None
        if isinstance(inputs, Tensor) and inputs.layout != torch.strided:
            raise ValueError(f"{_OP}: sparse input has no mask, got layout {inputs.layout}.")
        return inputs != 0


def _refuse_to_learn(_: Tensor) -> NoReturn:
    raise RuntimeError(
        f"{_OP}: a layer with no input_dim learns only on a cluster. Call "
        "shard_embeddings(model, Cluster.local()) first, and cluster.step() after each backward."
    )

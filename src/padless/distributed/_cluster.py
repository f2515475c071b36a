"""The cluster: where tables are declared, stepped, saved and loaded."""

import atexit
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from types import MappingProxyType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from padless import columns
from padless._core.checks import check_integer
from padless.distributed import _checkpoint, _groups
from padless.distributed._columns import TableColumn, sharded_column
from padless.distributed._engine import Engine, GroupEngine, LocalEngine, serialized
from padless.distributed._errors import CheckpointError
from padless.distributed._eviction import enforce_bounds
from padless.distributed._gradients import Gradients
from padless.distributed._ids import BUCKETS, as_keys
from padless.distributed._layers import ShardedEmbedding, ShardedEmbeddingBag
from padless.distributed._overlap import Overlap
from padless.distributed._spec import Spec, check_amount, check_name, revised_spec
from padless.distributed._table import ShardedTable
from padless.ops.tables import mode_number, norm_limit

Batch = TypeVar("Batch")


class Cluster:
    """Embedding tables, partitioned over shards. Make one with `local` or `from_process_group`.

    Methods and lookups are collective: every trainer must make the same calls in the same order.
    Threads may share a cluster, whose calls then run one at a time.

    Attributes:
        trainer_group: The trainers' process group, for DDP. None on a server or a local cluster.
        steps: How many times `step` has been called. Checkpoints keep it.

    Example:
        >>> from padless import Ragged
        >>> cluster = Cluster.local(shards=2)
        >>> items = cluster.embedding_bag("item", 1, "sum", init_std=0, optimizer="sgd", lr=1.0)
        >>> items(Ragged.from_list([[5, 2**40 + 5], [5]])).sum().backward()
        >>> cluster.step()
        >>> items.table.read([5, 2**40 + 5]).tolist()
        [[-2.0], [-1.0]]
    """

    def __init__(self, engine: Engine, seed: int, trainer_group: Any = None) -> None:
        self._engine, self._seed = engine, seed
        self.trainer_group, self.steps = trainer_group, 0
        self._tables: dict[str, ShardedTable] = {}
        self._declared: set[str] = set()  # the others came from a checkpoint
        self._gradients = Gradients(engine, self._tables)
        self._last_saved: str | None = None  # the folder that a delta would follow

    @classmethod
    def local(cls, shards: int = 1, seed: int = 0) -> "Cluster":
        """A cluster inside this process, with no sockets. The number of shards changes no result.

        Args:
            seed: A new row is a function of this, the table's name and the id.
        """
        shards = check_integer("Cluster.local", "shards", shards, 1, BUCKETS)
        return cls(LocalEngine(shards), check_integer("Cluster.local", "seed", seed, 0, 2**64 - 1))

    @classmethod
    def from_process_group(
        cls,
        servers: int = 0,
        seed: int = 0,
        *,
        timeout: float | timedelta | None = None,
        trainer_backend: str | None = None,
        shared_memory: bool = True,
    ) -> "Cluster":
        """A cluster of all the ranks of `torch.distributed`, each of which must call this.

        Args:
            servers: The last so many ranks hold the shards. With 0, every rank trains and has one.
            timeout: The longest that a rank waits for another, in seconds. An idle server is
                waiting too. By default, that of the process group.
            trainer_backend: The back end of `trainer_group`; by default, the process group's.
            shared_memory: Whether rows skip the sockets when every rank is on one Linux host.
        """
        seed = check_integer("Cluster.from_process_group", "seed", seed, 0, 2**64 - 1)
        engine, trainer_group = _groups.connect(servers, timeout, trainer_backend, shared_memory)
        if servers and engine.rank < engine.trainers:
            atexit.register(_close_at_exit, engine, os.getpid())
        return cls(engine, seed, trainer_group)

    @property
    def rank(self) -> int:
        """This process's rank. Trainers come first, so on those it is below `trainers`."""
        return self._engine.rank

    @property
    def trainers(self) -> int:
        return self._engine.trainers

    @property
    def shards(self) -> int:
        return self._engine.shards

    @property
    def is_server(self) -> bool:
        """Whether this rank does nothing but `serve`."""
        return self.rank >= self.trainers

    @property
    def tables(self) -> Mapping[str, ShardedTable]:
        """Every table that was declared or loaded, by name."""
        return MappingProxyType(self._tables)

    @property
    def bytes_sent(self) -> int:
        """All that this rank has sent to others, headers included."""
        return self._engine.wire.bytes_sent if self._engine.wire else 0

    @property
    def bytes_received(self) -> int:
        return self._engine.wire.bytes_received if self._engine.wire else 0

    def serve(self) -> None:
        """Answer the trainers, and return once they have closed the cluster."""
        if not (self.is_server and isinstance(self._engine, GroupEngine)):
            raise RuntimeError(f"serve: rank {self.rank} is a trainer. Test cluster.is_server.")
        self._engine.serve()

    @serialized
    def embedding(
        self,
        name: str,
        dim: int,
        *,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        **options: Any,
    ) -> ShardedEmbedding:
        """A layer that gives each id its row. Any integer of up to 64 bits is an id.

        Args:
            name: The table's. Layers that give the same one share the table.
            padding_idx: An id that gets no gradient, and whose row starts as zeros.
            max_norm: Longer rows are scaled down to this length as they are read.
            options: `optimizer`: "sgd", "adagrad" (the default), "rowwise_adagrad", "adam",
                "adamw" or "ftrl", with `lr` and its other arguments as in `padless.optim`.
                `dtype`. For new rows, `init_std` (by default `1 / sqrt(dim)`) or `initializer`:
                a name such as "uniform", a number, or a function that fills a tensor.
                `admit_after`: the steps in which an id must be trained on to get a row.
                `ttl`: the steps without a use after which it loses that.
                `capacity`: the most rows after a step; the least recently used go.
                `max_candidates`: the most ids that are counted towards `admit_after`.
        """
        padding_idx = _check_lookup("Cluster.embedding", padding_idx, max_norm)
        spec = self._spec_for("Cluster.embedding", name, dim, options)
        is_new = name not in self._tables
        if padding_idx is not None and name not in self._declared:
            spec = spec._replace(padding=tuple(sorted({*spec.padding, padding_idx})))
        table = self._declare(spec)
        if is_new and padding_idx is not None and not spec.policies:
            table.write([padding_idx], torch.zeros(1, dim, device="cpu"))
        return ShardedEmbedding(table, table.dtype, padding_idx, max_norm)

    @serialized
    def embedding_bag(
        self,
        name: str,
        dim: int,
        mode: str = "mean",
        *,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        **options: Any,
    ) -> ShardedEmbeddingBag:
        """A layer that pools each bag of ids, as `padless.embedding_bag` does. See `embedding`."""
        op = "Cluster.embedding_bag"
        mode_number(op, mode)
        padding_idx = _check_lookup(op, padding_idx, max_norm)
        table = self._declare(self._spec_for(op, name, dim, options))
        layer = ShardedEmbeddingBag(table, table.dtype, padding_idx, max_norm)
        layer.mode = mode
        return layer

    def embedding_column(
        self,
        categorical_column: columns.CategoricalColumn,
        dimension: int,
        combiner: str = "mean",
        *,
        max_norm: float | None = None,
        trainable: bool = True,
        **options: Any,
    ) -> TableColumn:
        """`padless.columns.embedding_column` on a growing table that is named after the column.

        Only the buckets that occur take memory. `options` are as in `embedding`.
        """
        native = columns.embedding_column(
            categorical_column, dimension, combiner, max_norm=max_norm, trainable=trainable
        )
        return self._columns("Cluster.embedding_column", [native], options)[0]

    def shared_embeddings(
        self,
        categorical_columns: Sequence[columns.CategoricalColumn],
        dimension: int,
        combiner: str = "mean",
        *,
        shared_embedding_collection_name: str | None = None,
        max_norm: float | None = None,
        trainable: bool = True,
        **options: Any,
    ) -> list[TableColumn]:
        """`padless.columns.shared_embeddings` on one growing table. See `embedding_column`."""
        natives = columns.shared_embeddings(
            categorical_columns,
            dimension,
            combiner,
            shared_embedding_collection_name=shared_embedding_collection_name,
            max_norm=max_norm,
            trainable=trainable,
        )
        return self._columns("Cluster.shared_embeddings", natives, options)

    @serialized
    def step(self, scale: float = 1.0) -> None:
        """Update the tables with the gradients since the last step, averaged over the trainers.

        Args:
            scale: Multiplies the gradients first, as to undo the scaling of a loss.
        """
        step = self._gradients.step_request(check_amount("step", "scale", scale))
        after = enforce_bounds(table._spec for table in self._tables.values())
        if self._engine.overlap:
            self._engine.overlap.send([step], after)
        else:
            self._engine.ask_all([step, *after])
        self.steps += 1

    @serialized
    def zero_grad(self) -> None:
        """Drop this trainer's gradients since the last step. `step` does that too."""
        self._gradients.drop()

    @serialized
    def clip_grad_norm_(
        self,
        parameters: Tensor | Iterable[Tensor],
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
    ) -> Tensor:
        """Clip the gradients of dense parameters and of every table by their joint norm.

        Returns:
            That norm before clipping, with the tables' gradients averaged over the trainers.
        """
        return self._gradients.clip_norm(parameters, max_norm, norm_type, error_if_nonfinite)

    @serialized
    def clip_grad_value_(self, parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
        """Clamp the gradients of dense parameters, and every table's averaged gradient."""
        self._gradients.clip_value(parameters, clip_value)

    @serialized
    def unscale_(
        self, scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer | None = None
    ) -> None:
        """`scaler.unscale_(optimizer)`, for the tables too.

        If any of these gradients is not finite, neither `scaler.step(optimizer)` nor the next
        `step` here applies them, and `scaler.update()` lowers the scale.
        """
        self._gradients.unscale(scaler, optimizer)

    def overlap(
        self,
        batches: Iterable[Batch],
        lookups: Callable[[Batch], Iterable[tuple[nn.Module, Any]] | Mapping[nn.Module, Any]],
        *,
        staleness: int = 1,
        empty: Batch | None = None,
    ) -> Iterator[Batch]:
        """Yield batches whose rows have been fetched ahead. In this loop `step` does not wait.

        Args:
            lookups: Gives the sharded layers that a batch will call, each with its input.
            staleness: A batch's rows lack the updates of exactly this many batches before it.
            empty: As in `lockstep`, for trainers that have different numbers of batches.
        """
        staleness = check_integer("Cluster.overlap", "staleness", staleness, 0, 1024)
        if not callable(lookups):
            raise TypeError(f"Cluster.overlap: lookups must be a function, got {lookups!r:.80}.")
        return Overlap(self._engine, lookups, staleness).run(batches, empty)

    def lockstep(self, batches: Iterable[Batch], empty: Batch) -> Iterator[Batch]:
        """Yield this trainer's batches, and then `empty` until no trainer has any left."""
        remaining = iter(batches)
        while True:
            batch = [each for _, each in zip(range(1), remaining, strict=False)]
            if not any(self._engine.gather("lockstep", batch.__len__)):
                return
            yield batch[0] if batch else empty

    def barrier(self) -> None:
        """Wait for the other trainers. Like any call, it restarts the servers' timeout."""
        self._engine.gather("barrier", lambda: None)

    @serialized
    def save(self, path: str | os.PathLike[str], extra: Any = None, *, delta: bool = False) -> None:
        """Replace the checkpoint in a directory, atomically. If this fails, the old one is whole.

        Args:
            path: A directory that every rank can see.
            extra: This trainer's own state: tensors, arrays, numbers and strings, in dicts, lists
                and tuples.
            delta: Write only the rows that have changed since this cluster last saved or loaded,
                if that checkpoint is the directory's. A long chain is replaced by a full save.
        """
        specs = [table._spec for table in self._tables.values()]
        path, base = Path(path).absolute(), self._last_saved if delta else None
        self._last_saved = _checkpoint.save(self._engine, path, self.steps, specs, extra, base)
        self._restart_prefetching()

    @serialized
    def load(self, path: str | os.PathLike[str]) -> Any:
        """Restore every table of a checkpoint, with its optimizer's state and options.

        A policy that was declared, such as `ttl`, wins over the saved one.

        Returns:
            This trainer's `extra`, on the host. It is the first trainer's if this one saved none,
            or if the number of trainers has changed.

        Raises:
            FileNotFoundError: If nothing has been saved there.
            CheckpointError: If a file, the manifest included, is damaged, missing or foreign, or
                does not fit the declared tables. Those are then as they were.
        """
        live = {name: table._spec for name, table in self._tables.items()}
        base, self._last_saved = self._last_saved, None  # in case this is interrupted
        try:
            loaded = _checkpoint.load(self._engine, Path(path).absolute(), live)
        except (CheckpointError, FileNotFoundError):
            self._last_saved = base
            raise
        self._last_saved, self.steps = loaded.folder, loaded.step
        for saved in loaded.specs:
            self._hold(saved)
            if saved.name in self._declared:  # a table must not lose its bounds by loading
                declared = live[saved.name]
                policies: dict[str, Any] = declared.policies
                padding = tuple(sorted({*saved.padding, *declared.padding}))
                self._declare(saved._replace(padding=padding, **policies))
        self.zero_grad()
        self._restart_prefetching()
        return loaded.extra

    @serialized
    def close(self) -> None:
        """Free the tables, and let the servers return. A normal exit does this too."""
        self._engine.close()

    def __enter__(self) -> "Cluster":
        return self

    @serialized
    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure is not None:  # the other trainers are elsewhere, and must not be waited for
            self._engine.ended = self._engine.ended or "it was closed by an error."
        self.close()

    def _restart_prefetching(self) -> None:
        if self._engine.overlap:
            self._engine.overlap.fetch_again()

    def _spec_for(self, op: str, name: str, dim: int, options: Mapping[str, Any]) -> Spec:
        """A table that exists supplies what is not given. Only a loaded one may be changed."""
        check_name(op, name)
        old = self._tables[name]._spec if name in self._tables else None
        spec = revised_spec(op, old, name, dim, self._seed, **options)
        if old is not None and spec.layout != old.layout:
            raise ValueError(f"{op}: table {name!r} exists as {old.layout}, not {spec.layout}.")
        if old is not None and name in self._declared and spec != old:
            raise ValueError(
                f"{op}: table {name!r} is already declared, with init_std={old.init_std} and "
                f"{old.options | old.policies}. To share it, give the same options or none; got "
                f"{dict(options)}."
            )
        return spec

    def _declare(self, spec: Spec) -> ShardedTable:
        self._engine.ask({"op": "declare", "table": spec._asdict()})
        self._declared.add(spec.name)
        return self._hold(spec)

    def _hold(self, spec: Spec) -> ShardedTable:
        table = self._tables.setdefault(spec.name, ShardedTable(self._engine, spec))
        table._spec = spec
        return table

    @serialized
    def _columns(
        self, op: str, natives: Sequence[columns.EmbeddingColumn], options: Mapping[str, Any]
    ) -> list[TableColumn]:
        first = natives[0]
        table = self._declare(self._spec_for(op, first.state_name, first.dimension, options))
        return [sharded_column(native, table, native.trainable, False) for native in natives]


def _check_lookup(op: str, padding_idx: int | None, max_norm: float | None) -> int | None:
    norm_limit(op, max_norm)
    if padding_idx is None:
        return None
    return int(as_keys(op, check_integer(op, "padding_idx", padding_idx, -(2**63), 2**64 - 1)))


def _close_at_exit(engine: Engine, process: int) -> None:
    # After an uncaught exception, leaving at once is what tells the other ranks.
    if os.getpid() == process and not hasattr(sys, "last_value"):
        with engine.lock:
            engine.close()

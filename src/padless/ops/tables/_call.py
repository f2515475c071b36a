"""What the lookup op is asked to do, as plain data that every back end reads."""

from typing import Literal, NamedTuple

from torch import Tensor

Mode = Literal["sum", "mean", "sqrtn", "max", "min", "first", "last"]

# csrc/tables/lookup.h numbers these in the same way.
SUM, MEAN, SQRTN, MAX, MIN, FIRST, LAST, EACH = range(8)
MODES = {
    "sum": SUM,
    "mean": MEAN,
    "sqrtn": SQRTN,
    "max": MAX,
    "min": MIN,
    "first": FIRST,
    "last": LAST,
}
UNSET = -1


class Lookup(NamedTuple):
    """`B` bags of rows from one table, each reduced to a vector. No contents are checked yet.

    Attributes:
        table: An index into the call's tables.
        ids: `[N]` int32 or int64. None stands for 0 to `N - 1`: that is `pool`, which is alone in
            its call.
        offsets: `[B + 1]` int64. None if, and only if, the mode is `EACH`.
        weights: `[N]`, in float64 for float64 tables and otherwise float32. Only with `SUM`, `MEAN`
            and `SQRTN`.
        mode: `EACH` makes every id a bag, whose result is the stored row even for `padding_idx`.
        padding_idx: A row that bags skip and that gets no gradient, or `UNSET`.
        max_norm: Longer rows are scaled down to this length as they are read, or `UNSET`.
    """

    table: int
    ids: Tensor | None
    offsets: Tensor | None
    weights: Tensor | None = None
    mode: int = SUM
    padding_idx: int = UNSET
    max_norm: float = UNSET


class LookupCall(NamedTuple):
    """Lookups with equally many bags, whose results lie side by side in one `[B, width]` tensor.

    Attributes:
        op: The public name to put in errors.
        tables: Distinct tables of one dtype. In the backward pass a table is None unless one of
            its lookups has a `max_norm`, or weights that need a gradient.
        rows: Each table's number of rows.
        widths: Each table's number of columns.
        lookups: One or more for each table.
        sparse: Whether each table's gradient is sparse.
        empty: The result for a bag with no rows.
        by_frequency: Whether a row's gradient is divided by the number of times it was used.
        for_backward: Whether autograd records the call. `define_op` sets it.
    """

    op: str
    tables: list[Tensor | None]
    rows: list[int]
    widths: list[int]
    lookups: list[Lookup]
    sparse: list[bool]
    empty: float = 0.0
    by_frequency: bool = False
    for_backward: bool = False


def one_table_call(
    op: str,
    table: Tensor,
    lookup: Lookup,
    sparse: bool = False,
    empty: float = 0.0,
    by_frequency: bool = False,
) -> LookupCall:
    rows, width = table.shape
    tables: list[Tensor | None] = [table.contiguous()]
    return LookupCall(op, tables, [rows], [width], [lookup], [bool(sparse)], empty, by_frequency)


class Pooled(NamedTuple):
    """What a call gives.

    Attributes:
        out: `[B, width]`.
        argmax: `[B, width]` int32, if the backward pass needs it. In the columns of max and min
            lookups it has the place in its bag, padding counted, of the row that each result came
            from, or -1 for an empty bag.
    """

    out: Tensor
    argmax: Tensor | None


def result_shape(call: LookupCall) -> tuple[int, int]:
    _, ids, offsets = call.lookups[0][:3]
    width = 0
    for lookup in call.lookups:
        width += call.widths[lookup.table]
    if offsets is not None:
        return offsets.shape[0] - 1, width
    assert ids is not None
    return ids.shape[0], width


def keeps_argmax(call: LookupCall) -> bool:
    """Whether the backward pass needs to know which row of a bag each result came from."""
    return call.for_backward and any(lookup.mode in (MAX, MIN) for lookup in call.lookups)

"""Tables of rows: lookups, their gradients grouped by id, updates, and the update in backward.

`embedding.py` and `pool.py` check what users pass, and `run` it as a `LookupCall`. The optimizers
and the parameter servers apply `rules` to tables.
"""

from padless.ops.tables import _released  # noqa: F401
from padless.ops.tables import _rules as rules
from padless.ops.tables._arguments import (
    OTHER_INTEGERS,
    check_count,
    checked_ids,
    flat_weights,
    mode_number,
    norm_limit,
    padding_row,
    table_shape,
)
from padless.ops.tables._bounds import check_ids
from padless.ops.tables._call import (
    EACH,
    SQRTN,
    Lookup,
    LookupCall,
    Mode,
    one_table_call,
    result_shape,
)
from padless.ops.tables._direct import (
    try_embedding,
    try_embedding_bag,
    try_sparse_bags,
    try_torchs_embedding,
)
from padless.ops.tables._handover import Handover, joined, owners, refuse_second_use
from padless.ops.tables._int8 import gather_rows
from padless.ops.tables._int8_table import (
    Int8Table,
    dequantized,
    empty_int8_table,
    int8_table,
    quantize_table,
)
from padless.ops.tables._lookup import run
from padless.ops.tables._one import try_bags_on_cpu
from padless.ops.tables._renormalize import renormalize_rows
from padless.ops.tables._route import kernels_for
from padless.ops.tables._rules import (
    ROWWISE_ADAGRAD,
    RULES,
    NextStep,
    Rule,
    Step,
    Target,
    Update,
    make_rule,
    state_names,
)
from padless.ops.tables._update import (
    apply_updates,
    has_update_kernel,
    initial_state,
    is_contiguous,
    mark_written,
    sum_by_id,
    update_rows,
)

__all__ = [
    "EACH",
    "OTHER_INTEGERS",
    "ROWWISE_ADAGRAD",
    "RULES",
    "SQRTN",
    "Handover",
    "Int8Table",
    "Lookup",
    "LookupCall",
    "Mode",
    "NextStep",
    "Rule",
    "Step",
    "Target",
    "Update",
    "apply_updates",
    "check_count",
    "check_ids",
    "checked_ids",
    "dequantized",
    "empty_int8_table",
    "flat_weights",
    "gather_rows",
    "has_update_kernel",
    "initial_state",
    "int8_table",
    "is_contiguous",
    "joined",
    "kernels_for",
    "make_rule",
    "mark_written",
    "mode_number",
    "norm_limit",
    "one_table_call",
    "owners",
    "padding_row",
    "quantize_table",
    "refuse_second_use",
    "renormalize_rows",
    "result_shape",
    "rules",
    "run",
    "state_names",
    "sum_by_id",
    "table_shape",
    "try_bags_on_cpu",
    "try_embedding",
    "try_embedding_bag",
    "try_sparse_bags",
    "try_torchs_embedding",
    "update_rows",
]

"""Paddle's fused embedding, dropout and pooling ops. A Ragged stands for a LoD tensor."""

from padless.compat.paddle._ops import (
    create_lod_tensor,
    fused_dropout_add,
    fused_embedding_seq_pool,
    sequence_pool,
)
from padless.compat.paddle._scope import ParamAttr, Scope, global_scope, scope_guard

__all__ = [
    "ParamAttr",
    "Scope",
    "create_lod_tensor",
    "fused_dropout_add",
    "fused_embedding_seq_pool",
    "global_scope",
    "scope_guard",
    "sequence_pool",
]

"""Paddle's fused embedding, dropout and pooling ops. A Ragged stands for a LoD tensor."""

from padless.compat.paddle._ops import fused_dropout_add, fused_embedding_seq_pool, sequence_pool
from padless.compat.paddle._scope import Scope, global_scope, scope_guard

__all__ = [
    "Scope",
    "fused_dropout_add",
    "fused_embedding_seq_pool",
    "global_scope",
    "scope_guard",
    "sequence_pool",
]

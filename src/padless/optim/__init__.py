"""Optimizers that take dense and sparse gradients together, and update only the rows used."""

from padless.optim._clip import clip_grad_norm_, clip_grad_value_
from padless.optim._optimizers import SGD, Adagrad, Adam, AdamW, Ftrl, RowwiseAdagrad

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Ftrl",
    "RowwiseAdagrad",
    "clip_grad_norm_",
    "clip_grad_value_",
]

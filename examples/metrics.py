"""How good a model's predictions are."""

import torch


def auc(scores: torch.Tensor, labels: torch.Tensor) -> float:
    """The chance that a positive scores above a negative. A tie counts as a half."""
    positives, negatives = scores[labels == 1], scores[labels == 0].sort().values
    below = sum(torch.searchsorted(negatives, positives, right=right) for right in (False, True))
    return below.double().mean().item() / (2 * len(negatives))

"""How good a model's predictions are."""

import torch


def auc(scores: torch.Tensor, labels: torch.Tensor) -> float:
    """The chance that a positive scores above a negative. A tie counts as a half."""
    positives, negatives = scores[labels == 1], scores[labels == 0].sort().values
    below = sum(torch.searchsorted(negatives, positives, right=right) for right in (False, True))
    return below.double().mean().item() / (2 * len(negatives))


def hit_rate_and_ndcg(ranked: torch.Tensor, targets: torch.Tensor) -> tuple[float, float]:
    """How often the target is in its row of `ranked`, and the mean of 1 / log2(1 + its rank)."""
    _, places = (ranked == targets[:, None]).nonzero(as_tuple=True)
    return len(places) / len(targets), (1 / torch.log2(places + 2)).sum().item() / len(targets)

"""Turning a few pieces of evidence into a probability."""

import torch
from torch.nn import functional as F


def fit_logistic(evidence: torch.Tensor, labels: torch.Tensor, prior: torch.Tensor) -> torch.Tensor:
    """Logistic regression of labels (N,) on evidence (N, F), drawn toward the weights `prior` (F,)."""
    evidence, labels, start = evidence.cpu().double(), labels.cpu().double(), prior.cpu().double()
    weights = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([weights], max_iter=200, line_search_fn="strong_wolfe")

    def objective() -> torch.Tensor:
        optimizer.zero_grad()
        loss = F.binary_cross_entropy_with_logits(evidence @ weights, labels, reduction="sum")
        loss = loss + (weights - start).square().sum() / 2
        loss.backward()
        return loss

    optimizer.step(objective)
    return weights.detach().to(prior)

"""Ridge regression and logistic regression, with leave-one-out predictions in closed form."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import torch

from latentlang.models.common.layers import apply_linear

ROW_BATCH_SIZE = 2048  # bounds the temporary memory of the D x D system
GRAM_BLOCK_SIZE = 192
MIN_CURVATURE = 0.01
MAX_WORKING_RESIDUAL = 4.0  # damps Newton's steps, which diverge where the offset is confident and wrong


def compute_lower_gram(features: torch.Tensor) -> torch.Tensor:
    """Compute the lower triangle of `features @ features.T`, in little more than half the time of the whole.

    Args:
        features: Shape (N, D).

    Returns:
        Shape (N, N). The values above the diagonal are unspecified.
    """
    gram = features.new_zeros(len(features), len(features))
    for start in range(0, len(features), GRAM_BLOCK_SIZE):
        end = start + GRAM_BLOCK_SIZE
        gram[start:end, :end] = apply_linear(features[start:end], features[:end])
    return gram


class RidgeSolution(NamedTuple):
    """The result of `RidgeRegression.solve`. Each tensor has shape (N, outputs)."""

    coefficients: torch.Tensor  # the weights are `features.T @ coefficients`
    predictions: torch.Tensor


class RidgeRegression:
    """Minimizes `sum_i sample_weights[i] * |targets[i] - features[i] @ W|^2 + |W|^2`.

    It solves an N x N system or a D x D one, whichever is smaller. Call `factorize`, then `solve` for any targets.

    Args:
        features: Shape (N, D).
        gram: The result of `compute_lower_gram(features)`, if it is known.
    """

    def __init__(self, features: torch.Tensor, gram: torch.Tensor | None = None) -> None:
        self.features = features
        self.gram = compute_lower_gram(features) if gram is None and len(features) <= features.shape[1] else gram

    def select_rows(self, rows: torch.Tensor) -> Self:
        """Create the regression on some of the rows, without computing their products again.

        Args:
            rows: Ascending indices.

        Returns:
            A regression that is not yet factorized.
        """
        return type(self)(self.features[rows], None if self.gram is None else self.gram[rows[:, None], rows])

    def factorize(self, sample_weights: torch.Tensor) -> None:
        """Factorize the linear system.

        Args:
            sample_weights: Positive weights of shape (N,).
        """
        self.sample_weights = sample_weights[:, None]
        self._precisions: torch.Tensor | None = None
        self._inverse: torch.Tensor | None = None
        if self.gram is not None:
            matrix = self.gram.diagonal_scatter(self.gram.diagonal() + 1 / sample_weights)
        else:
            matrix = torch.eye(self.features.shape[1], device=self.features.device)
            for rows, weights in self._iter_batches():
                matrix.addmm_((rows * weights).T, rows)
        self.cholesky_factor = torch.linalg.cholesky(matrix)  # reads only the lower triangle

    def solve(self, targets: torch.Tensor) -> RidgeSolution:
        """Fit the targets with the current factorization.

        Args:
            targets: Shape (N, outputs).

        Returns:
            The dual coefficients and the predictions.
        """
        if self._inverse is not None:  # a product is twice as fast as two triangular solves
            coefficients = self._inverse @ targets
        elif self.gram is not None:
            coefficients = torch.cholesky_solve(targets, self.cholesky_factor)
        else:
            weights = torch.cholesky_solve(self.features.T @ (self.sample_weights * targets), self.cholesky_factor)
            coefficients = self.sample_weights * (targets - self.features @ weights)
        return RidgeSolution(coefficients, targets - coefficients / self.sample_weights)

    def predict_held_out(self, targets: torch.Tensor, solution: RidgeSolution) -> torch.Tensor:
        """Predict each row from the fit without that row.

        Args:
            targets: Shape (N, outputs).
            solution: The result of `solve(targets)`.

        Returns:
            Leave-one-out predictions of shape (N, outputs).
        """
        if self._precisions is None:
            self._precisions = self._compute_precisions()
        return targets - solution.coefficients / self._precisions

    def _compute_precisions(self) -> torch.Tensor:
        """Return (N, 1): the diagonal of the inverse of `features @ features.T + diag(1 / sample_weights)`."""
        if self.gram is not None:
            self._inverse = torch.cholesky_inverse(self.cholesky_factor)
            return self._inverse.diagonal()[:, None]
        leverages = []
        for rows, weights in self._iter_batches():
            whitened_rows = torch.linalg.solve_triangular(self.cholesky_factor.T, rows, upper=True, left=False)
            leverages.append(weights * whitened_rows.square().sum(1, keepdim=True))
        return self.sample_weights * (1 - torch.cat(leverages)).clamp(min=1e-4)

    def _iter_batches(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        return zip(self.features.split(ROW_BATCH_SIZE), self.sample_weights.split(ROW_BATCH_SIZE), strict=True)


class LogisticSolution(NamedTuple):
    """The result of `solve_logistic_regression`. Each tensor has shape (N,)."""

    coefficients: torch.Tensor  # the weights are `features.T @ coefficients`
    logits: torch.Tensor
    held_out_logits: torch.Tensor  # leave-one-out, by one Newton step from the solution


def solve_logistic_regression(
    ridge: RidgeRegression,
    offsets: torch.Tensor,
    targets: torch.Tensor,
    sample_weights: torch.Tensor,
    initial_logits: torch.Tensor,
    step_count: int,
) -> LogisticSolution:
    """Minimize the weighted cross-entropy of `offsets + ridge.features @ w`, plus `|w|^2 / 2`, by Newton's method.

    Args:
        ridge: Holds the features, and solves each step.
        offsets: Fixed logits of shape (N,).
        targets: Probabilities of shape (N,).
        sample_weights: Positive weights of shape (N,).
        initial_logits: The starting point, of shape (N,).
        step_count: Number of Newton steps.

    Returns:
        The dual coefficients and the logits.
    """
    logits = initial_logits
    for _ in range(step_count):
        probabilities = logits.sigmoid()
        errors = targets - probabilities
        curvatures = (probabilities * (1 - probabilities)).maximum(errors.abs() / MAX_WORKING_RESIDUAL)
        curvatures = curvatures.clamp(min=MIN_CURVATURE)
        ridge.factorize(sample_weights * curvatures)
        working_targets = (logits - offsets + errors / curvatures)[:, None]
        solution = ridge.solve(working_targets)
        logits = offsets + solution.predictions[:, 0]
    held_out_logits = offsets + ridge.predict_held_out(working_targets, solution)[:, 0]
    return LogisticSolution(solution.coefficients[:, 0], logits, held_out_logits)

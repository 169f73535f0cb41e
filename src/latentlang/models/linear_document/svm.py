"""Fitting the linear classifier: the weight of each feature, the SVM, and the calibration of its margins.

scikit-learn is imported on use, so that a saved model's remote code predicts without it.
"""

import math
from array import array
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple, override

import numpy as np
import torch
from scipy import optimize, sparse
from torch.nn import functional as F

from latentlang.models.common.layers import fit_logistic_regression
from latentlang.models.documents.text_encoding import SparseRows
from latentlang.utils.import_utils import import_optional_module

from .configuration_linear_document import LinearDocumentConfig

_PRIOR_MARGIN_SCALE = 5.0  # the factor from margins to logits, which calibration on few documents barely changes
_CALIBRATION_FOLD_COUNT = 3
_CALIBRATION_TOLERANCE = 0.1

_PRIOR_KERNEL_WEIGHT = 0.5
_PRIOR_LOGIT_SCALE = 5.0
_MAX_LBFGS_ITERATIONS = 10
# Images are used only if they raise the leave-one-out log-likelihood by this much. Noise gains about 1 by chance.
_MIN_LOG_LIKELIHOOD_GAIN = 3.0

BlockMatrices = dict[str, sparse.csr_matrix]  # for each feature's name, a matrix of shape (N, width)


class SvmProblem(NamedTuple):
    """The training data of an SVM.

    Args:
        matrix: The features, of shape (N, F).
        targets: Boolean indicators, of shape (N, num_labels).
    """

    matrix: sparse.csr_matrix
    targets: np.ndarray

    @classmethod
    def concatenate(cls, parts: Iterable[SvmProblem]) -> SvmProblem:
        """Concatenate rows into buffers that grow in place. `sparse.vstack` would need all parts in memory at once.

        Args:
            parts: A lazy iterable of at least one problem. All have the same columns.

        Returns:
            All the rows, in order. The matrix is float64, which scikit-learn takes without a copy.
        """
        values, columns = array("d"), array("i")
        row_lengths, targets = [], []
        for part in parts:
            values.frombytes(part.matrix.data.astype(values.typecode).tobytes())
            columns.frombytes(part.matrix.indices.astype(columns.typecode).tobytes())
            row_lengths.append(np.diff(part.matrix.indptr))
            targets.append(part.targets)
        row_offsets = np.concatenate([[0], *row_lengths]).cumsum()
        shape = (len(row_offsets) - 1, part.matrix.shape[1])
        matrix = sparse.csr_matrix((np.asarray(values), np.asarray(columns), row_offsets), shape)
        return cls(matrix, np.concatenate(targets))


class Hyperplane(NamedTuple):
    """The parameters of a one-vs-rest linear SVM.

    Args:
        weights: Of shape (F, num_labels).
        bias: Of shape (num_labels,).
    """

    weights: np.ndarray
    bias: np.ndarray


def to_scipy(features: torch.Tensor | SparseRows) -> sparse.csr_matrix:
    """Convert features to the format that scikit-learn takes.

    Args:
        features: Dense or sparse, of shape (N, F), on any device.

    Returns:
        The same matrix.
    """
    if isinstance(features, SparseRows):
        coordinates = (features.rows.cpu().numpy(), features.columns.cpu().numpy())
        return sparse.csr_matrix((features.values.cpu().numpy(), coordinates), features.shape)
    return sparse.csr_matrix(features.cpu().numpy())


def concatenate_blocks(blocks: BlockMatrices, feature_weights: Mapping[str, float]) -> sparse.csr_matrix:
    """Scale the matrix of each feature, and concatenate their columns.

    Args:
        blocks: The matrices, by feature name.
        feature_weights: The factor of each, by feature name.

    Returns:
        A matrix of shape (N, total width).
    """
    matrix = sparse.hstack([feature_weights[name] * block for name, block in blocks.items()], "csr")
    matrix.eliminate_zeros()
    return matrix


class LabeledBlocks(NamedTuple):
    """Training examples whose features are kept in separate matrices, until their weights are selected.

    Args:
        blocks: For each feature's name, a matrix of shape (N, width).
        targets: Boolean indicators, of shape (N, num_labels).
    """

    blocks: BlockMatrices
    targets: torch.Tensor

    @classmethod
    def concatenate(cls, parts: list[LabeledBlocks]) -> LabeledBlocks:
        """Concatenate the rows of several sets of examples.

        Args:
            parts: At least one set. All have the same features.

        Returns:
            All the examples, in order.
        """
        blocks = {name: sparse.vstack([part.blocks[name] for part in parts], "csr") for name in parts[0].blocks}
        return cls(blocks, torch.cat([part.targets for part in parts]))

    def select_rows(self, mask: torch.Tensor) -> LabeledBlocks:
        """Select rows.

        Args:
            mask: Booleans, of shape (N,).

        Returns:
            The examples where `mask` is true.
        """
        return LabeledBlocks({name: block[mask.numpy()] for name, block in self.blocks.items()}, self.targets[mask])

    def to_problem(self, feature_weights: Mapping[str, float]) -> SvmProblem:
        """Combine the features into one matrix.

        Args:
            feature_weights: The factor of each feature, by name.

        Returns:
            The training data of an SVM.
        """
        return SvmProblem(concatenate_blocks(self.blocks, feature_weights), self.targets.numpy())


def create_svm(config: LinearDocumentConfig, tolerance: float = 0.01) -> Any:
    """Create an unfitted SVM.

    Args:
        config: The source of `svm_c`.
        tolerance: The solver's stopping tolerance.

    Returns:
        A deterministic `sklearn.svm.LinearSVC`.
    """
    svm_class = import_optional_module("sklearn.svm", "scikit-learn").LinearSVC
    return svm_class(C=config.svm_c, dual=True, tol=tolerance, random_state=0)


def _get_varying_label_mask(targets: np.ndarray) -> np.ndarray:
    return np.asarray(targets.any(0) & ~targets.all(0))


def fit_svm(problem: SvmProblem, config: LinearDocumentConfig, tolerance: float = 0.01) -> Hyperplane:
    """Fit a one-vs-rest SVM. A label that all or none of the examples have gets a constant margin of 1 or -1.

    Args:
        problem: The training data.
        config: The source of `svm_c`, `multi_label` and `balance`.
        tolerance: The solver's stopping tolerance.

    Returns:
        The float32 parameters.
    """
    svm = create_svm(config, tolerance)
    matrix, targets = problem
    weights = np.zeros((matrix.shape[1], targets.shape[1]), np.float32)
    bias = np.where(targets.all(0), 1.0, -1.0)
    varying_labels = np.flatnonzero(_get_varying_label_mask(targets))
    if not config.multi_label and len(varying_labels) > 2:
        class_sizes = targets.sum(0)[varying_labels]
        class_weights = (class_sizes / class_sizes.mean()) ** -config.balance
        svm.set_params(class_weight=dict(zip(varying_labels, class_weights, strict=True)))
        svm.fit(matrix, targets.argmax(1))
        weights[:, varying_labels], bias[varying_labels] = svm.coef_.T, svm.intercept_
    else:
        for label in varying_labels:
            svm.fit(matrix, targets[:, label])
            weights[:, label], bias[label] = svm.coef_[0], svm.intercept_[0]
    return Hyperplane(weights, bias.astype(np.float32))


def fit_sharded_svm(shards: Iterable[SvmProblem], config: LinearDocumentConfig) -> Hyperplane:
    """Average one SVM for each shard. A label's average counts only the shards in which it varies, if there are any.

    Args:
        shards: A lazy iterable, so that only one shard is in memory at a time.
        config: As for `fit_svm`.

    Returns:
        The averaged parameters.
    """
    weight_sum: Any = 0
    bias_sum: Any = 0
    total_contributions: Any = 0
    for shard in shards:
        hyperplane = fit_svm(shard, config)
        contributions = np.where(_get_varying_label_mask(shard.targets), 1, 1e-6).astype(np.float32)
        weight_sum = weight_sum + hyperplane.weights * contributions
        bias_sum = bias_sum + hyperplane.bias * contributions
        total_contributions = total_contributions + contributions
        del shard  # before the next one is built
    return Hyperplane(weight_sum / total_contributions, bias_sum / total_contributions)


def calibrate_svm(problem: SvmProblem, scored_row_count: int, config: LinearDocumentConfig) -> tuple[float, float]:
    """Fit the calibration on cross-validated margins.

    Args:
        problem: A sample of the training data.
        scored_row_count: The number of leading rows that are held out in turn. The rest are in every training fold.
        config: As for `fit_svm`.

    Returns:
        `shift` and `scale`, such that the logits are `scale * margins + shift`.
    """
    if scored_row_count < 2 * _CALIBRATION_FOLD_COUNT:
        return 0.0, _PRIOR_MARGIN_SCALE
    matrix, targets = problem
    rows = np.arange(len(targets))
    test_folds = np.where(rows < scored_row_count, rows % _CALIBRATION_FOLD_COUNT, -1)
    splitter = import_optional_module("sklearn.model_selection", "scikit-learn").PredefinedSplit(test_folds)
    margins = np.zeros((scored_row_count, targets.shape[1]))
    for train_rows, test_rows in splitter.split():
        hyperplane = fit_svm(SvmProblem(matrix[train_rows], targets[train_rows]), config, _CALIBRATION_TOLERANCE)
        margins[test_rows] = matrix[test_rows] @ hyperplane.weights + hyperplane.bias
    scored_targets = torch.from_numpy(targets[:scored_row_count]).double()
    return fit_calibration(torch.from_numpy(margins), scored_targets, bool(config.multi_label))


def fit_calibration(margins: torch.Tensor, targets: torch.Tensor, multi_label: bool) -> tuple[float, float]:
    """Fit Platt scaling for a multi-label model, or a temperature for a single-label one.

    Args:
        margins: Held-out float64 margins, of shape (N, num_labels).
        targets: float64 indicators, of shape (N, num_labels).
        multi_label: Whether probabilities come from a sigmoid. Otherwise they come from a softmax.

    Returns:
        `shift` and `scale`, such that the logits are `scale * margins + shift`.
    """
    if multi_label:
        features = F.pad(margins.reshape(-1, 1), (1, 0), value=1)  # a constant column, then the margin
        prior = torch.tensor([0, _PRIOR_MARGIN_SCALE])
        shift, scale = fit_logistic_regression(features, targets.flatten(), prior).tolist()
        return shift, max(scale, 0.1)

    def compute_loss(scale: float) -> float:
        penalty = math.log(scale / _PRIOR_MARGIN_SCALE) ** 2
        return float(F.cross_entropy(scale * margins, targets, reduction="sum")) + penalty

    return 0.0, float(optimize.minimize_scalar(compute_loss, bounds=(0.1, 50), method="bounded").x)


def _compute_linear_kernel(features: sparse.csr_matrix) -> torch.Tensor:
    if features.nnz > 0.1 * np.prod(features.shape):  # a dense product is faster
        dense_features = torch.from_numpy(features.toarray())
        return dense_features @ dense_features.T
    return torch.from_numpy((features @ features.T).toarray())


class _KernelRidgeFunction(torch.autograd.Function):
    """Computes the dual coefficients and the diagonal of `(K + I)^-1`. Autograd would need five times the products."""

    @staticmethod
    @override
    def forward(ctx: Any, kernel: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(kernel + torch.eye(len(kernel))))
        coefficients = inverse @ targets
        ctx.save_for_backward(inverse, coefficients)
        return coefficients, inverse.diagonal().clone()

    @staticmethod
    @override
    def backward(ctx: Any, coefficient_gradient: torch.Tensor, diagonal_gradient: torch.Tensor) -> Any:
        inverse, coefficients = ctx.saved_tensors
        coefficient_term = -(inverse @ coefficient_gradient) @ coefficients.T
        diagonal_term = (inverse * diagonal_gradient) @ inverse
        return coefficient_term - diagonal_term, None


def predict_leave_one_out(kernel: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Predict each row by a kernel ridge regression on all other rows, in closed form, with a ridge penalty of 1.

    Args:
        kernel: Of shape (N, N). The result is differentiable with respect to it.
        targets: Of shape (N, num_labels).

    Returns:
        The predictions, of shape (N, num_labels).
    """
    coefficients, diagonal = _KernelRidgeFunction.apply(kernel, targets)
    return targets - coefficients / diagonal[:, None]


def _fit_kernel_weights(
    kernels: torch.Tensor, targets: torch.Tensor, scored_row_count: int, multi_label: bool
) -> tuple[list[float], float]:
    """Return the weights of `kernels` (K, N, N), and the lowest leave-one-out negative log-likelihood."""
    # The logit scale and the kernel weights, each as the logarithm of its ratio to its prior value.
    log_factors = torch.zeros(1 + len(kernels), requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [log_factors], max_iter=_MAX_LBFGS_ITERATIONS, tolerance_change=1e-4, line_search_fn="strong_wolfe"
    )
    loss_function = F.binary_cross_entropy_with_logits if multi_label else F.cross_entropy
    data_losses = []

    def compute_factors() -> tuple[torch.Tensor, ...]:
        return log_factors.clamp(-8, 3).exp().split([1, len(kernels)])

    def compute_loss() -> torch.Tensor:
        optimizer.zero_grad()
        logit_factor, kernel_factors = compute_factors()
        kernel = 1 + _PRIOR_KERNEL_WEIGHT * torch.tensordot(kernel_factors, kernels, 1)
        logit_scale = _PRIOR_LOGIT_SCALE * logit_factor
        logits = logit_scale * (predict_leave_one_out(kernel, targets)[:scored_row_count] - 0.5)
        data_loss = loss_function(logits, targets[:scored_row_count], reduction="sum")
        data_losses.append(float(data_loss.detach()))
        loss = (data_loss + log_factors.square().sum()) / scored_row_count
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    _, kernel_factors = compute_factors()
    return (_PRIOR_KERNEL_WEIGHT * kernel_factors).tolist(), min(data_losses)


def select_feature_weights(
    examples: LabeledBlocks, scored_row_count: int, image_feature_names: Collection[str], multi_label: bool
) -> dict[str, float]:
    """Select the weight of each feature by the leave-one-out loss of kernel ridge regression.

    That loss has a closed form, so a few gradient steps select all weights together. Their common scale sets the
    regularization: a ridge penalty of 1 corresponds to an SVM's C of 0.5.

    Args:
        examples: A sample of the training data.
        scored_row_count: The number of leading rows that count in the loss. The rest are only trained on.
        image_feature_names: The features that get a weight of 0, unless they improve significantly on the text.
        multi_label: Whether the loss is binary cross-entropy. Otherwise it is categorical.

    Returns:
        The weights, by feature name.
    """
    kernels = {name: _compute_linear_kernel(block).float() for name, block in examples.blocks.items()}

    def fit_subset(names: list[str]) -> tuple[dict[str, float], float]:
        subset = torch.stack([kernels[name] for name in names])
        kernel_weights, loss = _fit_kernel_weights(subset, examples.targets.float(), scored_row_count, multi_label)
        subset_weights = {name: weight**0.5 for name, weight in zip(names, kernel_weights, strict=True)}
        return dict.fromkeys(kernels, 0.0) | subset_weights, loss

    weights, loss = fit_subset(list(kernels))
    text_feature_names = [name for name in kernels if name not in image_feature_names]
    if 0 < len(text_feature_names) < len(kernels):
        text_weights, text_loss = fit_subset(text_feature_names)
        if text_loss - loss < _MIN_LOG_LIKELIHOOD_GAIN:
            return text_weights
    return weights

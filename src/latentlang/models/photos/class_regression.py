"""Ridge regression of what a prior over classes gets wrong, followed by self-training on unlabeled images."""

from typing import NamedTuple

import torch
from torch.nn import functional as F

from .quality import estimate_error_ratio, estimate_logit_scale
from .solvers import RidgeRegression

LABEL_WEIGHT, PSEUDO_LABEL_WEIGHT = 20.0, 2.0
PRIOR_WEIGHT_MEAN, PRIOR_WEIGHT_STD, MAX_PRIOR_WEIGHT = 0.8, 0.3, 1.2
SELF_TRAINING_ROUNDS = 8
PSEUDO_LABEL_SCALE = 25.0
BALANCE_STRENGTH = 0.4  # 0 leaves the predicted class sizes alone, and 1 would make them equal
LOGIT_SCALE, LOGIT_SCALE_LOG_STD = 12.0, 0.4  # a log-normal prior on the factor from outputs to logits
# Self-training raises the accuracy, most of all in a narrow domain with several labels per class.
CONFIDENCE_GAIN, NARROW_CONFIDENCE_GAIN, NARROW_ONE_SHOT_CONFIDENCE_GAIN = 1.15, 1.7, 1.05
SINKHORN_STEP_COUNT = 6
FOLD_COUNT = 5


class ClassRegression(NamedTuple):
    """The result of `fit_class_regression`."""

    weight: torch.Tensor  # (classes, features), on the scale of logits
    prior_weight: torch.Tensor  # the factor on the prior probabilities, on that scale too
    held_out_outputs: torch.Tensor  # (labels, classes): each label predicted without it
    error_ratio: float  # see `estimate_error_ratio`


def fit_class_regression(
    features: torch.Tensor, targets: torch.Tensor, prior: torch.Tensor, narrowness: float
) -> ClassRegression:
    """Fit one-hot targets by `prior_weight * prior + features @ weight.T`.

    Args:
        features: (N, D): the labeled images, then the unlabeled ones.
        targets: (labels,) class indices.
        prior: (N, classes) probabilities.
        narrowness: See `FeatureScaler.narrowness`.

    Returns:
        The weights, on the scale of logits, and the cross-validated outputs.
    """
    label_count, class_count = len(targets), prior.shape[1]
    one_hot, prior = F.one_hot(targets, class_count) - 1 / class_count, prior - 1 / class_count
    ridge = RidgeRegression(features[:label_count])
    ridge.factorize(features.new_full([label_count], LABEL_WEIGHT))
    prior_weight = _estimate_prior_weight(ridge, one_hot, prior[:label_count])
    if len(targets.unique()) < class_count:  # the prior is all that is known of some class
        prior_weight = prior_weight.clamp(min=PRIOR_WEIGHT_MEAN)
    prior = prior_weight * prior
    residuals = one_hot - prior[:label_count]
    solution = ridge.solve(residuals)
    weight = solution.coefficients.T @ ridge.features
    held_out_outputs = prior[:label_count] + ridge.predict_held_out(residuals, solution)
    is_predictable = torch.bincount(targets, minlength=1)[targets] > 1  # its class has another label
    logit_scale = estimate_logit_scale(
        held_out_outputs[is_predictable], targets[is_predictable], LOGIT_SCALE, LOGIT_SCALE_LOG_STD
    )
    if len(features) == label_count:
        return ClassRegression(logit_scale * weight, logit_scale * prior_weight, held_out_outputs, 1.0)

    # The first run of self-training uses every label, and each later one holds out a fold.
    index_in_class = F.one_hot(targets, class_count).cumsum(0).gather(1, targets[:, None])[:, 0] - 1
    folds = index_in_class % FOLD_COUNT
    is_label = F.pad(folds != folds.unique()[:, None], (0, 0, 1, 0), value=True)
    fold_weights = [_fit_label_weight(ridge, residuals, mask.nonzero()[:, 0]) for mask in is_label[1:]]
    initial_outputs = torch.stack([weight, *fold_weights]) @ features.T + prior.T
    weight, outputs = _run_self_training(features, one_hot, prior, initial_outputs, is_label)
    held_out_outputs = outputs[folds + 1, :, torch.arange(label_count, device=folds.device)]
    unlabeled_outputs = outputs[0, :, label_count:].T

    # Self-training sharpens the outputs whether it is right or not, so their confidence is set from the first fit.
    narrow_gain = NARROW_CONFIDENCE_GAIN if is_predictable.any() else NARROW_ONE_SHOT_CONFIDENCE_GAIN
    confidence_gain = CONFIDENCE_GAIN + narrowness * (narrow_gain - CONFIDENCE_GAIN)
    reference_logits = confidence_gain * logit_scale * initial_outputs[0, :, label_count:]
    logit_scale = _match_confidence((weight @ features.T + prior.T)[:, label_count:], reference_logits)
    error_ratio = estimate_error_ratio(logit_scale * held_out_outputs, logit_scale * unlabeled_outputs)
    return ClassRegression(logit_scale * weight, logit_scale * prior_weight, held_out_outputs, error_ratio)


def _fit_label_weight(ridge: RidgeRegression, residuals: torch.Tensor, label_rows: torch.Tensor) -> torch.Tensor:
    """Return the weights (classes, D) that are fitted to the labels at `label_rows` alone."""
    subset = ridge.select_rows(label_rows)
    subset.factorize(residuals.new_full([len(label_rows)], LABEL_WEIGHT))
    return subset.solve(residuals[label_rows]).coefficients.T @ subset.features


def _run_self_training(
    features: torch.Tensor, one_hot: torch.Tensor, prior: torch.Tensor, outputs: torch.Tensor, is_label: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Run F independent self-trainings, in which each row without a label takes its leave-one-out prediction as target.

    Args:
        features: (N, D): the labeled images, then the unlabeled ones.
        one_hot: (labels, classes): the centered targets.
        prior: (N, classes): the fixed part of the outputs.
        outputs: (F, classes, N): the initial outputs of each run.
        is_label: (F, labels): the labels that each run uses.

    Returns:
        The weights of the first run, of shape (classes, D), and the leave-one-out outputs, of shape (F, classes, N).
    """
    label_count, class_count = one_hot.shape
    padding = (0, len(features) - label_count)
    ridge = RidgeRegression(features)
    ridge.factorize(F.pad(features.new_full([label_count], LABEL_WEIGHT), padding, value=PSEUDO_LABEL_WEIGHT))
    labels, is_label = F.pad(one_hot.T, padding), F.pad(is_label, padding)[:, None]
    for _ in range(SELF_TRAINING_ROUNDS):
        pseudo_labels = _balance_classes(PSEUDO_LABEL_SCALE * outputs, ~is_label) - 1 / class_count
        residuals = (labels.where(is_label, pseudo_labels) - prior.T).flatten(0, 1).T
        solution = ridge.solve(residuals)
        outputs = ridge.predict_held_out(residuals, solution).T.reshape(outputs.shape) + prior.T
    return solution.coefficients[:, :class_count].T @ features, outputs


def _estimate_prior_weight(ridge: RidgeRegression, one_hot: torch.Tensor, prior: torch.Tensor) -> torch.Tensor:
    """Return the posterior mean of the prior's weight in the Gaussian process. Misleading names lose their weight."""
    target_coefficients, prior_coefficients = (ridge.solve(values).coefficients for values in (one_hot, prior))
    output_variance = (target_coefficients * one_hot).mean().nan_to_num(1).clamp(min=1e-6)
    precision = (prior_coefficients * prior).sum() / output_variance + PRIOR_WEIGHT_STD**-2
    weighted_mean = (prior_coefficients * one_hot).sum() / output_variance + PRIOR_WEIGHT_MEAN * PRIOR_WEIGHT_STD**-2
    return (weighted_mean / precision).clamp(0, MAX_PRIOR_WEIGHT)


def _balance_classes(logits: torch.Tensor, is_counted: torch.Tensor) -> torch.Tensor:
    """Pull the predicted class sizes toward equality, by Sinkhorn steps of unbalanced transport.

    Args:
        logits: Shape (F, classes, N).
        is_counted: Shape (F, 1, N): the images that the class sizes count.

    Returns:
        Probabilities of shape (F, classes, N).
    """
    probabilities = logits.softmax(1)
    mean_size = is_counted.sum(2, keepdim=True) / logits.shape[1]
    factors = torch.ones_like(probabilities[..., :1])  # on the odds of each class
    for _ in range(SINKHORN_STEP_COUNT):
        sizes = factors * (probabilities @ (is_counted / (factors.mT @ probabilities)).mT)
        factors = (factors * (mean_size + 0.5) / (sizes + 0.5)) ** BALANCE_STRENGTH
    return F.normalize(factors * probabilities, p=1, dim=1)


def _match_confidence(outputs: torch.Tensor, reference_logits: torch.Tensor) -> torch.Tensor:
    """Return the factor that gives `outputs` the mean confidence of `reference_logits`. Both are (classes, N)."""
    scales = torch.logspace(0, 2, 41, device=outputs.device)
    confidences = (scales[:, None, None] * outputs).softmax(1).amax(1).mean(1)
    return scales[(confidences - reference_logits.softmax(0).amax(0).mean()).abs().argmin()]

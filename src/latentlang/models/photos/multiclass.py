"""Fitting a multiclass concept: a prior from names and boxes, its correction by the labels, and open-set rejection."""

from typing import NamedTuple

import torch
from torch.nn import functional as F

from latentlang.models.image_classifier.scoring import MAX_PRIOR_SCORE, PhraseScorer, PriorScorer

from .background import BackgroundPrior, BackgroundSample
from .class_regression import fit_class_regression
from .classifier import LinearClassifier
from .image_features import STATISTIC_COUNT, ImageFeatures, convert_boxes_to_patch_scores
from .interpreter import SIMILARITY_SCALE
from .membership import estimate_match_offset, fit_domain_output, fit_example_outputs
from .retrieval import fit_shared_region
from .training_set import LabeledFeatures, TrainingSet

STATISTICS_SHARE, NARROW_STATISTICS_GAIN = 0.25, 0.35  # of the prior variance of an output
NAME_COSINE_WEIGHT, NAME_LOGIT_WEIGHT, REGION_WEIGHT = 50.0, 0.2, 1.5  # in the prior's logits
ARBITRARY_NAME_STRENGTH = 0.2  # a factor on the first two if no name is true of its examples, as with "1" and "2"
NAME_CENTERING = 0.5  # the fraction of a name's mean cosine over the training set that is subtracted
MIN_UNLABELED, MIN_UNLABELED_PER_CLASS = 16, 4  # the weights could reveal the images of a smaller sample
MAX_SELF_TRAINING_LABELS = 2000
MAX_REGION_EXAMPLES, MAX_VERIFIED_EXAMPLES = 8, 64
MIN_NAME_Z_SCORE = 3.5  # against photographs in general. A name such as "1" is weakly true of anything
SCORING_BATCH_SIZE = 512  # bounds the memory of the patch scores
MAX_ADAPTATION_CONFIDENCE = 0.7  # without labels, a prior that is more confident is not adapted to the unlabeled images
PLAIN_COSINE_GAIN = 2.0  # calibrates the cosine where it is used without the logit of the name
ZERO_SHOT_MATCH_OFFSET = 3.0  # with no images at all, names are too weak a reason to reject one


class ClassName(NamedTuple):
    """The name of a class, as the text encoder and the interpreter read it."""

    embedding: torch.Tensor  # (width,), a unit vector
    scorer: PhraseScorer


class VerifiedClassName(NamedTuple):
    """A `ClassName` that has been tested on the examples of its class."""

    embedding: torch.Tensor
    scorer: PhraseScorer
    is_true_of_class: bool  # false for a name such as "keep", which is only a label for its examples


class MulticlassFit(NamedTuple):
    """The result of `fit_multiclass`."""

    classifier: LinearClassifier
    held_out_outputs: torch.Tensor  # (label_count, class outputs): each label predicted from the others
    error_ratio: float  # see `estimate_error_ratio`
    names: list[VerifiedClassName | None]


class _EmbeddingOutputs(NamedTuple):
    """Rows of `LinearClassifier.weight` that use only the global embedding, and their rows of `prior_weight`."""

    weight: torch.Tensor  # (rows, width + 1), of which the last column is the bias
    prior_weight: torch.Tensor  # (rows, P)

    def compute_logits(self, images: ImageFeatures, prior_scores: torch.Tensor) -> torch.Tensor:
        embedding_terms = F.linear(images.global_embeddings, self.weight[:, :-1], self.weight[:, -1])
        return embedding_terms + prior_scores @ self.prior_weight.T

    def expand_weight(self) -> torch.Tensor:
        """Return `weight` with zero columns for the token statistics and their gate."""
        embedding_weight, bias = self.weight.tensor_split([-1], 1)
        return torch.cat([F.pad(embedding_weight, (0, STATISTIC_COUNT * embedding_weight.shape[1] + 1)), bias], 1)


def fit_multiclass(
    training_set: TrainingSet, names: list[ClassName | None], background_prior: BackgroundPrior, basis: torch.Tensor
) -> MulticlassFit:
    """Fit a classifier of C classes.

    Args:
        training_set: Its targets are class indices, or C for an image of no class. It may have no labels.
        names: For each class, its name, or None if the name is not a description.
        background_prior: Statistics of photographs in general.
        basis: The patch basis, of shape (patch_width, width).

    Returns:
        The classifier, and its cross-validated predictions.
    """
    labeled, unlabeled, scaler = training_set.labeled, training_set.unlabeled, training_set.scaler
    output_count = len(names) + int((labeled.targets == len(names)).any())
    class_examples = [labeled.select_rows(labeled.targets == index) for index in range(len(names))]
    region_probes = {
        index: _fit_region_probe(examples, training_set.rows, background_prior)
        for index, examples in enumerate(class_examples)
        if examples.has_box.any()
    }
    no_regions, width = basis.T[:0], background_prior.width
    descriptions = [[name.scorer] for name in names if name]
    prior_scorer = PriorScorer.build(descriptions, torch.cat([no_regions, *region_probes.values()]), width)
    batches = training_set.rows.images.records.split(SCORING_BATCH_SIZE)
    scores = torch.cat([prior_scorer.compute_scores(ImageFeatures(batch, width)) for batch in batches])
    verified_names = _verify_names(names, training_set, scores)

    # Self-training uses only the unlabeled images that belong to some class.
    unlabeled_scores = scores[training_set.unlabeled_rows]
    match = _fit_match_outputs(class_examples, verified_names, unlabeled, unlabeled_scores)
    is_member = match.compute_logits(unlabeled, unlabeled_scores).logsumexp(1) > 0
    min_member_count = max(MIN_UNLABELED, MIN_UNLABELED_PER_CLASS * output_count)
    prior = _build_prior_outputs(verified_names, list(region_probes), output_count, training_set.rows, scores)
    is_confident = False
    if not len(labeled):
        confidences = prior.compute_logits(unlabeled, unlabeled_scores).softmax(1).amax(1)
        is_confident = bool(confidences[is_member].mean() > MAX_ADAPTATION_CONFIDENCE)
    # These use the plain cosine. Synthetic samples alone would center a narrow domain wrongly.
    if is_confident or not (len(labeled) or len(unlabeled)):
        cosine_weight = PLAIN_COSINE_GAIN * F.pad(prior.weight[:, :-1], (0, 1))
        prior = _EmbeddingOutputs(cosine_weight, torch.zeros_like(prior.prior_weight))
    if is_confident or is_member.sum() < min_member_count or len(labeled) > MAX_SELF_TRAINING_LABELS:
        is_member[:] = False
    rows = F.pad(is_member, (len(labeled), 0), value=True).nonzero()[:, 0]
    images = training_set.rows.images[rows] if is_member.any() else labeled.images

    prior_probabilities = prior.compute_logits(images, scores[rows]).softmax(1)
    statistics_share = STATISTICS_SHARE + NARROW_STATISTICS_GAIN * scaler.narrowness
    # An intercept would learn that a class without labels never occurs.
    is_partly_labeled = 0 < len(labeled.targets.unique()) < output_count
    weight_stds = scaler.get_weight_stds(1, statistics_share, intercept_variance=0 if is_partly_labeled else 1)
    features = scaler.transform(images).mul_(weight_stds)
    fit = fit_class_regression(features, labeled.targets, prior_probabilities, scaler.narrowness)
    class_weight = scaler.unscale_weights(fit.weight * weight_stds)

    box_probes = [
        region_probes[index] if index in region_probes else _get_box_probes(examples, name, scaler.center, basis)
        for index, (examples, name) in enumerate(zip(class_examples, verified_names, strict=True))
    ]
    classifier = LinearClassifier(
        weight=torch.cat([class_weight, prior.expand_weight(), match.expand_weight()]),
        prior_weight=F.pad(torch.cat([prior.prior_weight, match.prior_weight]), (0, 0, output_count, 0)),
        class_prior_weight=fit.prior_weight,
        prior_bounds=scores.new_tensor([[-MAX_PRIOR_SCORE], [MAX_PRIOR_SCORE]]).repeat(1, scores.shape[1]),
        class_output_count=torch.tensor(output_count),
        center=scaler.center,
        squared_radius=scaler.squared_radius,
        box_probes=torch.cat(box_probes),
        box_probe_classes=torch.repeat_interleave(torch.tensor(list(map(len, box_probes)))).to(basis.device),
        prior_scorer=prior_scorer,
        exclusion_scorer=PriorScorer.build([], no_regions, width),
    )
    return MulticlassFit(classifier, fit.held_out_outputs, fit.error_ratio, verified_names)


def _verify_names(
    names: list[ClassName | None], training_set: TrainingSet, scores: torch.Tensor
) -> list[VerifiedClassName | None]:
    """Return `names`, each tested on its class's examples. Their logits are the first columns of `scores`."""
    verified_names: list[VerifiedClassName | None] = [None] * len(names)
    named_classes = [(index, name) for index, name in enumerate(names) if name]
    for (class_index, name), logits in zip(named_classes, scores.T, strict=False):
        example_rows = (training_set.labeled.targets == class_index).nonzero()[:MAX_VERIFIED_EXAMPLES, 0]
        synthetic_logits = logits[training_set.unlabeled_rows.stop :]
        threshold = (synthetic_logits.mean() + MIN_NAME_Z_SCORE * synthetic_logits.std()).clamp(min=-1)
        is_true = not len(example_rows) or bool(logits[example_rows].mean() > threshold)
        verified_names[class_index] = VerifiedClassName(name.embedding, name.scorer, is_true)
    return verified_names


def _fit_region_probe(examples: LabeledFeatures, background: BackgroundSample, prior: BackgroundPrior) -> torch.Tensor:
    boxed_examples = examples.select_rows(examples.has_box).select_rows(slice(MAX_REGION_EXAMPLES))
    box_scores = convert_boxes_to_patch_scores(boxed_examples.boxes)
    return fit_shared_region(boxed_examples.images, box_scores, background, prior).probe[None]


def _get_box_probes(
    examples: LabeledFeatures, name: VerifiedClassName | None, center: torch.Tensor, basis: torch.Tensor
) -> torch.Tensor:
    if name and name.is_true_of_class:
        return name.scorer.patch_vectors
    direction = examples.images.global_embeddings.mean(0, keepdim=True) - center
    return SIMILARITY_SCALE / 3 * F.normalize(direction @ basis.T)


def _fit_match_outputs(
    class_examples: list[LabeledFeatures],
    names: list[VerifiedClassName | None],
    unlabeled: ImageFeatures,
    prior_scores: torch.Tensor,
) -> _EmbeddingOutputs:
    """Return one output for each true name, one for the domain of the names, and one for each class with examples."""
    named_classes = [(name, examples) for name, examples in zip(names, class_examples, strict=True) if name]
    true_name_columns = [column for column, (name, _) in enumerate(named_classes) if name.is_true_of_class]
    zero_shot_columns = [column for column, (_, examples) in enumerate(named_classes) if not len(examples)]
    distance_weights = [fit_domain_output(unlabeled, is_named=(prior_scores[:, zero_shot_columns] > 0).any(1))]
    class_embeddings = [examples.images.global_embeddings for examples in class_examples if len(examples)]
    if class_embeddings:
        distance_weights.append(fit_example_outputs(class_embeddings, unlabeled))

    weight = F.pad(torch.cat(distance_weights), (0, 0, len(true_name_columns), 0))
    name_selector = torch.eye(prior_scores.shape[1], device=prior_scores.device)[true_name_columns]
    outputs = _EmbeddingOutputs(weight, F.pad(name_selector, (0, 0, 0, len(weight) - len(name_selector))))
    outputs.weight[:, -1] += estimate_match_offset(outputs.compute_logits(unlabeled, prior_scores).logsumexp(1))
    if not (class_embeddings or len(unlabeled)):
        outputs.weight[:, -1] += ZERO_SHOT_MATCH_OFFSET
    return outputs


def _build_prior_outputs(
    names: list[VerifiedClassName | None],
    boxed_classes: list[int],
    output_count: int,
    background: BackgroundSample,
    scores: torch.Tensor,
) -> _EmbeddingOutputs:
    """Return each class's prior logit, from its name and from the region in its boxes, centered on the background."""
    named_classes = [index for index, name in enumerate(names) if name]
    score_means, score_stds = background.compute_moments(scores)
    weight = scores.new_zeros(output_count, background.images.width)
    prior_weight = scores.new_zeros(output_count, scores.shape[1])
    if named_classes:
        embeddings = torch.stack([name.embedding for name in names if name])
        strength = 1 if any(name and name.is_true_of_class for name in names) else ARBITRARY_NAME_STRENGTH
        weight[named_classes] = strength * NAME_COSINE_WEIGHT * (embeddings - embeddings.mean(0))
        prior_weight[named_classes, list(range(len(named_classes)))] = strength * NAME_LOGIT_WEIGHT
    region_columns = list(range(len(named_classes), scores.shape[1]))
    prior_weight[boxed_classes, region_columns] = REGION_WEIGHT / score_stds[region_columns]
    mean_embedding = background.weights @ background.images.global_embeddings
    bias = -NAME_CENTERING * weight @ mean_embedding - prior_weight @ score_means
    return _EmbeddingOutputs(torch.cat([weight, bias[:, None]], 1), prior_weight)

"""Conversion of `Clues` to a fitted classifier, its description and its quality report."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional as F

from latentlang.models.few_shot.concept import Concept
from latentlang.models.few_shot.inputs import Clues
from latentlang.models.image_classifier.scoring import PhraseScorer
from latentlang.utils.validation import NO_CLASS_NAME

from .background import BackgroundPrior
from .binary import fit_binary
from .descriptions import RankedPhrase, rank_phrases, report_partial_match
from .example_prior import ExamplePrior
from .image_features import ImageFeatures, convert_boxes_to_patch_scores, get_record_size
from .interpreter import PhraseIndex
from .multiclass import ClassName, fit_multiclass
from .processing_photos import decode_texts, encode_texts
from .quality import report_binary_quality, report_class_quality
from .query_parser import parse_query
from .training_set import LabeledFeatures, TrainingSet

BINARY_SAMPLE_SIZE, MULTICLASS_SAMPLE_SIZE = 512, 1024  # of the unlabeled images
MIN_SAMPLE_SIZE = 8  # the weights could reveal the images of a smaller sample, so it is not used
MAX_DESCRIBED_EXAMPLES = 64
MAX_GIBBERISH_COSINE = 0.7
UNRELATED_EXAMPLES_NOTE = (
    "These examples share nothing that the model can name, so the hits are like one or another of them"
)


class InductionContext(NamedTuple):
    """The parts of a `PhotosModel` that fitting a concept uses."""

    background_prior: BackgroundPrior
    phrase_index: PhraseIndex
    gibberish_direction: torch.Tensor  # (width,)
    encode_phrases: Callable[[list[str]], torch.Tensor]  # to offsets from the vocabulary's mean, of shape (K, width)


def induce_binary(context: InductionContext, clues: Clues) -> Concept:
    """Fit a binary concept for each row of `clues`.

    Args:
        context: The model's parts.
        clues: Positives, negatives, boxes, descriptions and unlabeled images.

    Returns:
        A concept with one classifier for each row. Its `remarks` and `state` are those of the last row.
    """
    concept, descriptions = Concept(), []
    vocabulary = context.phrase_index.vocabulary
    for row, user_description in enumerate(_decode_descriptions(clues)):
        query = parse_query(user_description, clues.without, vocabulary.phrase_ids, vocabulary.animate_phrases)
        _validate_phrases(context, query.phrases)
        labeled = _gather_labels(context, clues, {1: clues.support[row], 0: clues.negatives[row]})
        labeled = labeled.crop_to_boxes(labeled.targets == 0, context.phrase_index.basis)
        unlabeled = _sample_unlabeled(context, clues, BINARY_SAMPLE_SIZE if len(labeled) else 0)
        training_set = TrainingSet.build(labeled, unlabeled, context.background_prior)
        fit = fit_binary(
            training_set,
            description=[_build_clause(context, alternatives) for alternatives in query.required],
            exclusions=[_build_clause(context, [phrase]) for phrase in query.excluded],
            background_prior=context.background_prior,
            phrase_index=context.phrase_index,
            may_be_unrelated=not clues.previous_description and bool(labeled.targets.all()),
        )

        prior = fit.example_prior
        are_unrelated = bool(prior and prior.are_unrelated)
        ranked_phrases = []
        if prior and not (query.required or are_unrelated):
            ranked_phrases = _rank_phrases(context.phrase_index, labeled, prior)
        # More examples extend a concept, and do not change its description.
        retrieved_description = ranked_phrases[0].text if ranked_phrases else ""
        description = user_description or clues.previous_description or retrieved_description

        is_scored = training_set.find_independent_labels()
        remarks = report_binary_quality(labeled.targets[is_scored], fit.held_out_logits[is_scored], fit.error_ratio)
        notes = [remarks.pop("note", None), UNRELATED_EXAMPLES_NOTE if are_unrelated else None]
        if not (user_description or are_unrelated or remarks):
            notes.append(_verify_description(context.phrase_index, description, labeled.images[labeled.targets == 1]))
        if any(notes):
            remarks["note"] = ". ".join(filter(None, notes))
        concept.remarks = ({"reading": str(query)} if query.phrases else {}) | remarks
        concept.state = {"ranked_phrases": ranked_phrases}
        concept.state |= _get_held_out_state([clues.support[row], clues.negatives[row]], fit.held_out_logits, is_scored)
        concept.classifiers.append(fit.classifier)
        descriptions.append(description)
    concept.description_ids = encode_texts(descriptions)
    return concept


def induce_classes(context: InductionContext, clues: Clues) -> Concept:
    """Fit one multiclass classifier.

    Args:
        context: The model's parts.
        clues: One row for each class. The negatives of the first row belong to no class.

    Returns:
        A concept with one classifier.
    """
    class_count, texts = len(clues.class_names), _decode_descriptions(clues)
    phrase_index, background_prior = context.phrase_index, context.background_prior
    labeled = _gather_labels(context, clues, dict(enumerate([*clues.support, clues.negatives[0]])))
    labeled = labeled.crop_to_boxes(labeled.targets == class_count, phrase_index.basis)
    nonempty_texts = list(filter(None, texts))
    vectors = dict(zip(nonempty_texts, context.encode_phrases(nonempty_texts), strict=True))

    def build_class_name(text: str) -> ClassName:
        embedding = F.normalize(vectors[text] + phrase_index.vocabulary.mean, dim=0)
        return ClassName(embedding, phrase_index.build_disjunction([text], vectors[text][None]))

    names = [build_class_name(text) if text else None for text in texts]
    unlabeled = _sample_unlabeled(context, clues, MULTICLASS_SAMPLE_SIZE)
    training_set = TrainingSet.build(labeled, unlabeled, background_prior)
    fit = fit_multiclass(training_set, names, background_prior, phrase_index.basis)

    is_scored = training_set.find_independent_labels()
    output_names = [*clues.class_names, NO_CLASS_NAME][: fit.held_out_outputs.shape[1]]
    descriptions = [text if name and name.is_true_of_class else "" for text, name in zip(texts, fit.names, strict=True)]
    return Concept(
        state=_get_held_out_state([*clues.support, clues.negatives[0]], fit.held_out_outputs, is_scored),
        classifiers=[fit.classifier],
        description_ids=encode_texts(descriptions),
        remarks=report_class_quality(
            labeled.targets[is_scored], fit.held_out_outputs[is_scored], output_names, fit.error_ratio
        ),
    )


def _get_held_out_state(
    padded_rows: list[torch.Tensor], outputs: torch.Tensor, is_scored: torch.Tensor
) -> dict[str, torch.Tensor]:
    """Return the scored labels' held-out outputs and rows of `clues.embeddings`, for `Library.cross_validate`."""
    rows = torch.cat(padded_rows)
    return {"held_out_rows": rows[rows >= 0][is_scored], "held_out_outputs": outputs[is_scored]}


def _decode_descriptions(clues: Clues) -> list[str]:
    return [""] * len(clues.support) if clues.input_ids is None else decode_texts(clues.input_ids)


def _gather_labels(context: InductionContext, clues: Clues, rows_by_target: dict[int, torch.Tensor]) -> LabeledFeatures:
    """Return the labels at these rows of `clues.embeddings`, which are padded with -1."""
    basis = context.phrase_index.basis
    patch_width, width = basis.shape
    groups = {target: rows[rows >= 0] for target, rows in rows_by_target.items()}
    rows = torch.cat(list(groups.values()))
    targets = torch.cat([torch.full_like(group_rows, target) for target, group_rows in groups.items()])
    records = clues.embeddings.reshape(-1, get_record_size(width, patch_width)).to(torch.int8)
    boxes = basis.new_full((len(rows), 4), torch.nan) if clues.boxes is None else clues.boxes.to(rows.device)[rows]
    return LabeledFeatures(ImageFeatures(records[rows], width), targets, boxes)


def _sample_unlabeled(context: InductionContext, clues: Clues, count: int) -> ImageFeatures:
    synthetic_images = context.background_prior.images
    if clues.collection and count:
        records = clues.collection.load_embeddings(clues.collection.get_sample_rows(count, clues.labelled_digests))
        if len(records) >= MIN_SAMPLE_SIZE:
            return ImageFeatures(records.to(synthetic_images.records.device), synthetic_images.width)
    return synthetic_images[:0]


def _validate_phrases(context: InductionContext, phrases: list[str]) -> None:
    """Reject random letters, which the encoder maps close to one vector that matches most photographs."""
    for phrase, vector in zip(phrases, context.encode_phrases(phrases), strict=True):
        is_known = phrase.lower() in context.phrase_index.vocabulary.phrase_ids
        if not is_known and F.cosine_similarity(vector, context.gibberish_direction, dim=0) > MAX_GIBBERISH_COSINE:
            raise ValueError(
                f"The text encoder cannot distinguish the phrase {phrase!r} from random letters. "
                "Describe what the images show, or pass examples"
            )


def _build_clause(context: InductionContext, alternatives: list[str]) -> PhraseScorer:
    return context.phrase_index.build_disjunction(alternatives, context.encode_phrases(alternatives))


def _rank_phrases(phrase_index: PhraseIndex, labeled: LabeledFeatures, prior: ExamplePrior) -> list[RankedPhrase]:
    examples = labeled.select_rows(prior.example_rows[:MAX_DESCRIBED_EXAMPLES])
    box_embeddings = examples.images.pool_patches(convert_boxes_to_patch_scores(examples.boxes)) @ phrase_index.basis
    mean_embedding = box_embeddings.where(examples.has_box[:, None], examples.images.global_embeddings).mean(0)
    negative_rows = (labeled.targets == 0).nonzero()[:MAX_DESCRIBED_EXAMPLES, 0]
    negatives = labeled.images[negative_rows]
    return rank_phrases(examples.images, negatives, mean_embedding, prior.candidates, prior.background, phrase_index)


def _verify_description(phrase_index: PhraseIndex, description: str, examples: ImageFeatures) -> str | None:
    """Return a note if a retrieved description is false of an example. Migrated labels cannot be verified."""
    phrase_id = phrase_index.vocabulary.phrase_ids.get(description)
    if phrase_id is None or not (len(examples) and examples.has_statistics.all()):
        return None
    [logits] = phrase_index.compute_logits([phrase_id], examples)
    return report_partial_match(RankedPhrase(description, 1.0, logits.sigmoid().tolist())).get("note")

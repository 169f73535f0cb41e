"""Active learning: selection of the images to label next, by uncertainty sampling with a diversity penalty."""

import torch
from torch.nn import functional as F

from latentlang.models.few_shot.concept import Concept
from latentlang.models.few_shot.inputs import EmbeddingSet
from latentlang.pipelines.few_shot_concept import FewShotConceptPipeline

MAX_SCORED_IMAGES = 20_000  # a larger collection is sampled
MIN_CANDIDATES, CANDIDATES_PER_SUGGESTION = 256, 4
EMBEDDING_BATCH_SIZE = 1024
MATCH_MARGIN_FACTOR = (
    0.5  # an uncertain match is more informative than an uncertain non-match, as matches are the rarer
)
SIMILARITY_PENALTY = 4.0  # in logits, for a copy of an image that is already chosen


def compute_embeddings(pipeline: FewShotConceptPipeline, collection: EmbeddingSet, rows: torch.Tensor) -> torch.Tensor:
    """Load the global embeddings of some images.

    Args:
        pipeline: The pipeline that encoded the images.
        collection: Their features.
        rows: Indices into `collection`, of shape (N,).

    Returns:
        Unit vectors of shape (N, width), on the CPU.
    """
    batches = (collection.load_embeddings(batch).to(pipeline.device) for batch in rows.split(EMBEDDING_BATCH_SIZE))
    with torch.no_grad():
        return torch.cat([pipeline.model.get_global_embeddings(batch).cpu() for batch in batches])


def select_rows_to_label(
    pipeline: FewShotConceptPipeline, concept: Concept, collection: EmbeddingSet, count: int
) -> list[int]:
    """Select the unlabeled images whose labels would improve a concept most.

    Args:
        pipeline: The pipeline that fitted the concept.
        concept: A binary or multiclass concept.
        collection: The features of the images to choose from.
        count: Maximum number of images.

    Returns:
        Rows of `collection`, the most informative first.
    """
    if count < 1:
        raise ValueError(f"count, the number of images to suggest, must be 1 or more, got {count}")
    labeled_digests = {annotation.digest for annotation in concept.annotations}
    rows = collection.get_sample_rows(max(MAX_SCORED_IMAGES, count), labeled_digests)
    if not len(rows):
        return []
    output = pipeline.score_images(concept, collection, rows)
    margins = _compute_margins(output.logits, bool(concept.class_names), pipeline.model.is_open_set)
    can_predict = (output.reasons == 0).all(0)
    rows, margins = rows[can_predict], margins[can_predict]
    candidates = margins.argsort(stable=True)[: max(MIN_CANDIDATES, CANDIDATES_PER_SUGGESTION * count)]
    if not len(candidates):
        return []
    rows, margins = rows[candidates], margins[candidates]
    embeddings = compute_embeddings(pipeline, collection, rows)
    embeddings = F.normalize(embeddings - embeddings.mean(0))

    chosen, redundancies = [], torch.zeros(len(rows))
    for _ in range(min(count, len(rows))):
        index = int((margins + SIMILARITY_PENALTY * redundancies).argmin())
        chosen.append(int(rows[index]))
        margins[index] = torch.inf
        redundancies = redundancies.maximum((embeddings @ embeddings[index]).clamp(min=0).square())
    return chosen


def _compute_margins(logits: torch.Tensor, has_classes: bool, can_reject: bool) -> torch.Tensor:
    """Return (N,): the difference between the logits (rows, N) of each image's two most probable labels."""
    if not has_classes:
        return torch.where(logits[0] > 0, MATCH_MARGIN_FACTOR * logits[0], -logits[0])
    best, second = F.pad(logits, (0, 0, 0, 1), value=0 if can_reject else -1e4).topk(2, 0).values
    return best - second

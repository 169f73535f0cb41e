"""`latentlang predict --query`: classification of images against one concept.

An invalid image yields `{"error": message}`, and does not affect the others. This module does not import `datasets`,
which would add seconds to the command.
"""

import logging
from collections.abc import Iterator, Mapping
from itertools import batched
from pathlib import Path
from typing import Any

import torch

from latentlang.image_io.boxes import split_image_and_box
from latentlang.image_io.discovery import list_images
from latentlang.pipelines.base import Prediction
from latentlang.pipelines.few_shot_concept import FewShotConceptPipeline
from latentlang.reports.visualization import draw_episode, save_visualization
from latentlang.search.concept_spec import ConceptSpec, ModelSource, resolve_pipeline

logger = logging.getLogger(__name__)

_QUERY_BATCH_SIZE = 1024

type NamedPrediction = tuple[str, Prediction]  # the name of a query or row, and its prediction or error


def predict_queries(
    model: ModelSource,
    paths: list[Path],
    concept_spec: ConceptSpec,
    visualization_path: Path | None = None,
    device: str | None = None,
) -> Iterator[NamedPrediction]:
    """Classify images against one concept. The concept is not fitted to them, so the predictions are independent.

    Args:
        model: The few-shot model. `None` selects a shipped one.
        paths: Image files, and directories to list images from.
        concept_spec: The examples, description or saved concept.
        visualization_path: Output path of an image of the support set and the query. It requires a single query.
        device: The device to run on. By default, a GPU if there is one.

    Yields:
        The path of each query, and its prediction or error.
    """
    queries = _list_queries(paths)
    concept_kwargs = concept_spec.to_pipeline_kwargs()
    pipeline = resolve_pipeline(model, concept_kwargs.get("concept"), device)
    if visualization_path:
        yield queries[0], _predict_with_visualization(pipeline, queries, concept_kwargs, visualization_path)
        return

    concept = pipeline.induce(**concept_kwargs)
    for batch in batched(queries, _QUERY_BATCH_SIZE, strict=False):
        extractor = pipeline.create_feature_extractor()
        digests, errors = extractor.cache_images(batch)  # both are keyed by index in the batch
        embeddings = pipeline.create_embedding_set(extractor, digests.values())
        predictions = {}
        if digests:
            rows = torch.tensor([embeddings.row_by_digest[digest] for digest in digests.values()])
            output = pipeline.score_images(concept, embeddings, rows)
            predictions = dict(zip(digests, pipeline.format_predictions(concept, output), strict=True))
        for index, query in enumerate(batch):
            yield query, predictions.get(index) or {"error": str(errors[index])}


def _list_queries(paths: list[Path]) -> list[str]:
    """Return the images under `paths`. Unreadable directory entries are included, so that each yields an error."""
    queries = []
    for path in paths:
        listing = list_images(path)
        skip_messages = listing.format_skip_messages()
        if path.is_dir() and not listing.files:
            raise ValueError(" ".join([f"{path}: this directory has no images.", *skip_messages]))
        for message in skip_messages:
            logger.warning("%s", message)
        queries += [*listing.files, *listing.errors]
    return queries


def _predict_with_visualization(
    pipeline: FewShotConceptPipeline, queries: list[str], concept_kwargs: dict[str, Any], output_path: Path
) -> Prediction:
    if len(queries) != 1:
        raise ValueError(f"--draw takes one query, not {len(queries)}")
    episode = concept_kwargs | {"query": queries[0], "description": None}
    prediction = pipeline(episode, description=concept_kwargs.get("description"), boxes=True)
    support = concept_kwargs["support"]
    if isinstance(support, Mapping):  # several classes: draw the examples of the predicted one
        support = support.get(prediction["label"], [])
    if "boxes" in prediction:
        # The boxes of a saved concept's examples come first. Drop them, as those images are not available.
        saved_example_count = len(prediction["support_boxes"]) - len(support)
        prediction["support_boxes"] = prediction["support_boxes"][saved_example_count:]
    support_images = [split_image_and_box(example)[0] for example in support]
    save_visualization(draw_episode(support_images, queries[0], prediction, pipeline.processor.framing), output_path)
    return prediction

"""`find` and `describe`: one-call wrappers around `Library` that can also write their results to files."""

import os
from collections.abc import Sequence
from heapq import nlargest
from pathlib import Path
from typing import Any

from latentlang.cache.extraction import get_rank_and_world_size
from latentlang.data.table_writing import validate_table_path
from latentlang.image_io.sources import ImageSource
from latentlang.pipelines.base import Prediction
from latentlang.utils.atomic_io import check_unmodified
from latentlang.utils.manifest import FileKind, check_overwrite

from .concept_spec import ConceptSource, ConceptSpec, ModelSource, expand_examples, resolve_pipeline
from .library import Library, Query
from .report import write_description_report, write_search_report
from .scoring import validate_top
from .sources import resolve_library_source
from .tables import write_hits

type OptionalPath = str | os.PathLike[str] | None

MAX_EXAMPLES_PER_DESCRIPTION = 6


def find(
    folders: Any,
    *,
    support: Any = None,
    negatives: Any = None,
    description: str | None = None,
    without: str | Sequence[str] | None = None,
    concept: ConceptSource | None = None,
    classes: Any = None,
    model: ModelSource = None,
    top: int | None = None,
    suggest: int | None = None,
    save_concept: OptionalPath = None,
    output: OptionalPath = None,
    html: OptionalPath = None,
    shared: bool = False,
    device: Any = None,
) -> list[Prediction]:
    """Fit a concept, and rank images by it.

    Args:
        folders: The images to search: one or more directories, files or images, or a dataset.
        support: Positive examples: images, directories or a dataset.
        negatives: Negative examples, in the same forms.
        description: A text that matching images satisfy.
        without: One or more texts that matching images must not satisfy.
        concept: A concept, its path or its Hub id, which the other arguments extend.
        classes: A directory with one subdirectory per class, a labelled dataset, a mapping from class names to images,
            or a list of class names. It excludes `support`, `description` and `without`.
        model: A few-shot pipeline, or the name, directory or Hub id of a model. By default, the shipped model that
            fitted `concept`, or `photos`.
        top: The maximum number of results. By default, all images.
        suggest: Return only this many images to label next, the most informative first. It excludes `top`.
        save_concept: The path at which to save the fitted concept.
        output: The path of a `.csv`, `.jsonl` or `.parquet` table of the results.
        html: The path of an HTML report with thumbnails.
        shared: Whether every rank of a distributed job makes this call. Only rank 0 receives results.
        device: The device on which to load the model.

    Returns:
        `{"query", "label", "score", "description"}` for each image, by descending score unless `suggest` is set.
    """
    validate_top(top)
    if suggest is not None and (suggest < 1 or top is not None):
        raise ValueError(
            f"suggest must be 1 or more, and cannot be combined with top. Got suggest={suggest}, top={top}"
        )
    pipeline_kwargs = ConceptSpec(support, negatives, description, without, concept, classes).to_pipeline_kwargs()
    base_concept = pipeline_kwargs["concept"]

    # Validate every argument before the images are encoded, which is the slow step.
    if save_concept:
        loaded_digests = base_concept.file_digests if base_concept else {}
        check_unmodified(Path(save_concept), loaded_digests.get(Path(save_concept).resolve()))
    if output:
        validate_table_path(Path(output))
    if html:
        check_overwrite([Path(html)], FileKind.SEARCH_REPORT)
    source = resolve_library_source(folders)
    pipeline = resolve_pipeline(model, base_concept, device)
    pipeline.validate_request(**pipeline_kwargs)

    library = Library(source, pipeline, shared=shared)
    rank, _ = get_rank_and_world_size(shared)
    if rank > 0:
        return []
    fitted_concept = pipeline.induce(library.embedding_set, **pipeline_kwargs)
    results = library.search(fitted_concept, None if html else top)  # the report counts all matches
    if suggest:
        results_by_query = {result["query"]: result for result in results}
        results = [results_by_query[query] for query in library.suggest_images(fitted_concept, suggest)]

    if save_concept:
        fitted_concept.save(save_concept)
    if output:
        write_hits(results[:top], output)
    if html:
        examples = [] if fitted_concept.class_names else pipeline_kwargs["support"]
        write_search_report(Path(html), results, library.get_image, examples, fitted_concept.class_names)
    return results[:top]


def describe(
    images: Any,
    *,
    negatives: Any = None,
    among: Any = None,
    model: ModelSource = None,
    html: OptionalPath = None,
    device: Any = None,
) -> list[Prediction]:
    """Generate descriptions of what images have in common, or of what distinguishes two sets.

    Args:
        images: The images to describe: images, directories or a dataset.
        negatives: A set to compare them with, in the same forms.
        among: A collection to use as the background distribution, in any form that `Library` accepts.
        model: A few-shot pipeline, or the name, directory or Hub id of a model. By default, `photos`.
        html: The path of an HTML report with thumbnails.
        device: The device on which to load the model.

    Returns:
        `{"description", "score", "true_of"}` for each description, by descending score. With `negatives`, each also
        has `share` and `share_of_negatives`, the fractions of the two sets that it matches, and its best `examples`.
    """
    if html:
        check_overwrite([Path(html)], FileKind.SEARCH_REPORT)
    images = expand_examples(images, with_boxes=False)
    negatives = expand_examples(negatives, with_boxes=False)
    pipeline = resolve_pipeline(model, device=device)
    if among is None:
        results = pipeline.describe(images, negatives)
    else:
        results = Library(among, pipeline).describe(images, negatives)
    for result in results:
        if "share" in result:
            result["examples"] = _select_best_examples(images, result["true_of"])
    if html:
        write_description_report(Path(html), results, images)
    return results


def _select_best_examples(images: list[ImageSource], probabilities: list[float]) -> list[Query]:
    """Return the path, or else the index, of the matching images with the highest `probabilities`."""
    matching_indices = [index for index, probability in enumerate(probabilities) if probability > 0.5]
    queries: list[Query] = []
    for index in nlargest(MAX_EXAMPLES_PER_DESCRIPTION, matching_indices, key=probabilities.__getitem__):
        image = images[index]
        queries.append(os.fspath(image) if isinstance(image, str | os.PathLike) else index)
    return queries

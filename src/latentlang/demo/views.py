"""The JSON view model that the browser renders: one concept's predictions for one page of a workspace's images."""

import math
import os
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from latentlang.models.few_shot.concept import Annotation, Concept
from latentlang.models.few_shot.processing_few_shot import is_positive
from latentlang.models.photos.quality import MIN_LABELS_PER_CLASS
from latentlang.pipelines.base import Prediction
from latentlang.search.cross_validation import CrossValidationReport, HeldOutPrediction
from latentlang.search.drafts import get_annotation_label, group_annotations, is_searchable, list_labels
from latentlang.search.library import Library, Query
from latentlang.search.precision_estimation import AnnotationSample, PrecisionRecallEstimate, draw_sample
from latentlang.search.ranking import Ranking

from .error_messages import format_error_message
from .image_directories import UploadDirectory, escape_undecodable_bytes
from .workspace import INDEXING_TIMEOUT_SECONDS, Workspace, read_puzzle_solution, read_validation_labels

_PAGE_SIZE = 60
_SUGGESTION_COUNT = 24
_MAX_RECENT_TILES = 8
_MAX_NOTES = 100
_MAX_CACHED_ORDERS = 8

type ListingName = Literal["all", "suggested", "annotated", "quality", "validation"]
# An indexed image is identified by its query. An annotated image may be elsewhere, so it is identified by its digest.
type _ImageKey = Query | bytes


@dataclass
class ViewQuery:
    """The query parameters of the `view` endpoint.

    Attributes:
        concept: The concept's name. Defaults to the most recently modified concept.
        listing: Which images to list.
        label: An index into the concept's labels, which filters the listing: by the predicted label for "all", and by
            the user's label for "annotated" and "quality".
        predicted: With `label`, the column of the confusion matrix whose images "quality" lists.
        page: The page number, starting at 1.
        order_version: An earlier version of the concept whose image order is kept, so that tiles do not move after
            each annotation.
    """

    concept: str | None = None
    listing: ListingName = "all"
    label: int | None = None
    predicted: int | None = None
    page: int = 1
    order_version: str | None = None


class _TileImage(NamedTuple):
    digest: bytes
    file: str | None  # None if an annotated image is not in this workspace


class _ResultsCacheKey(NamedTuple):
    library: Library | None
    name: str | None
    version: str | None


class _OrderCacheKey(NamedTuple):
    library: Library | None
    listing: ListingName
    label: int | None
    predicted: int | None
    version: str | None


def list_unmeasurable_classes(concept: Concept, label_count: int | None = None) -> list[str]:
    """List the classes that have too few labels for cross-validation.

    The concept's `expected_accuracy` excludes them, which makes it optimistic, so the app does not display it.

    Args:
        concept: Any concept. A binary one has no classes.
        label_count: The number of labels to count, from the oldest. By default, all of them.

    Returns:
        The class names.
    """
    counts = Counter(annotation.label for annotation in concept.annotations[:label_count])
    return [name for name in concept.class_names or () if counts[name] < MIN_LABELS_PER_CLASS]


class ConceptResults:
    """The predictions of one version of a concept for every image of a library.

    Args:
        library: The indexed images, or None if there are none yet.
        concept: The concept to search for.

    Attributes:
        labels: The labels that the concept can give an image.
        ranking: The scores. None if there is no library, or the concept is not searchable.
        error_message: Why the concept could not be loaded or scored, if it could not.
    """

    def __init__(self, library: Library | None, concept: Concept) -> None:
        self.library = library
        self.concept = concept
        self.labels = list_labels(concept)
        self.ranking: Ranking | None = None
        self.error_message: str | None = None
        if library and is_searchable(concept):
            try:
                self.ranking = library.rank_images(concept)
            except ValueError as error:
                self.error_message = format_error_message(error)

    def require_ranking(self) -> Ranking:
        """Return `ranking`, or raise `ValueError` if there is none."""
        if self.ranking is None:
            raise ValueError(self.error_message or "This concept has no results yet")
        return self.ranking

    @cached_property
    def annotations_by_digest(self) -> dict[bytes, list[Annotation]]:
        """The concept's annotations grouped by image, with the most recently annotated image first."""
        return dict(reversed(group_annotations(self.concept).items()))

    @cached_property
    def cross_validation(self) -> CrossValidationReport:
        """The held-out prediction of each label. The first access refits the concept."""
        if self.library and self.ranking:
            return self.library.cross_validate(self.concept)
        return CrossValidationReport(self.labels, [], None)

    @cached_property
    def validation_sample(self) -> AnnotationSample | None:
        """The sample for estimating precision. None for a multiclass concept, or if no scored image is unannotated."""
        if not (self.library and self.ranking and self.summary["scoredCount"]):
            return None
        try:
            return draw_sample(self.library, self.ranking.concept)
        except ValueError:
            return None

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The `summary` object of the view: counts, the concept's description, and the model's messages."""
        image_counts = self.ranking.count_labels() if self.ranking else {}
        abstention_counts = self.ranking.count_abstentions() if self.ranking else {}
        label_counts = Counter(get_annotation_label(self.concept, item) for item in self.concept.annotations)
        return {
            "labels": [
                {"value": label, "imageCount": image_counts.get(label, 0), "labelCount": label_counts[label]}
                for label in self.labels
            ],
            "matchCount": sum(image_counts.get(label, 0) for label in self.labels[:-1]),
            "scoredCount": sum(image_counts.values()) - sum(abstention_counts.values()),
            "reason": next(iter(abstention_counts), None),
            "description": self.concept.description or "",
            "expectedAccuracy": self.concept.remarks.get("expected_accuracy"),
            "unmeasurableClasses": list_unmeasurable_classes(self.concept),
            "parsedQuery": self.concept.remarks.get("reading"),
            "note": self.concept.remarks.get("note"),
            "error": self.error_message,
        }

    def list_images(self, query: ViewQuery) -> list[_ImageKey]:
        """List the images of a listing in display order.

        Args:
            query: The listing and its filters, whose indices must be valid.

        Returns:
            Digests for the "annotated" and "quality" listings, and the library's queries for the others.
        """
        if query.listing == "annotated":
            return [
                digest
                for digest, annotations in self.annotations_by_digest.items()
                if query.label is None
                or any(get_annotation_label(self.concept, item) == self.labels[query.label] for item in annotations)
            ]
        if query.listing == "quality":
            return list(dict.fromkeys(prediction.digest for prediction in self._select_held_out_predictions(query)))
        if self.library is None:
            return []
        if query.listing == "suggested":
            return list(self.library.suggest_images(self.concept, _SUGGESTION_COUNT)) if self.ranking else []
        if query.listing == "validation":
            return list(self.validation_sample.queries) if self.validation_sample else []
        if self.ranking is None:
            return list(self.library.queries)
        return list(
            self.ranking.queries if query.label is None else self.ranking.select_queries(self.labels[query.label])
        )

    def _select_held_out_predictions(self, query: ViewQuery) -> list[HeldOutPrediction]:
        if query.label is None or query.predicted is None:
            return self.cross_validation.find_suspect_labels()
        return self.cross_validation.select_predictions(self.labels[query.label], self.labels[query.predicted])


class ViewBuilder:
    """A builder of one workspace's views, which caches the latest search and the recent image orders.

    It is not thread-safe: callers hold the workspace's lock.

    Args:
        workspace: The workspace to render.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._results_cache: dict[_ResultsCacheKey, ConceptResults] = {}  # at most one entry
        self._order_cache: dict[_OrderCacheKey, list[_ImageKey]] = {}  # least recently used first

    def get_results(self, name: str | None) -> ConceptResults:
        """Search with the current version of a concept, or reuse the previous search if nothing has changed.

        Args:
            name: The concept's name, or None for an empty concept.

        Returns:
            The results. For a corrupt concept file they hold only an error message, so that the user can still
            download, undo or delete it.
        """
        library = self._workspace.indexing_job.library
        repository = self._workspace.repository
        key = _ResultsCacheKey(library, name, repository.compute_version(name) if name else None)
        if key not in self._results_cache:
            try:
                results = ConceptResults(library, repository.load(name) if name else Concept())
            except ValueError as error:
                results = ConceptResults(library, Concept())
                results.error_message = format_error_message(error)
            self._results_cache = {key: results}
        return self._results_cache[key]

    def estimate_precision(self, name: str) -> PrecisionRecallEstimate | None:
        """Estimate precision and recall from the validation labels of a concept's current version.

        Args:
            name: The concept's name.

        Returns:
            The estimate, or None unless every image of the validation sample has a label.
        """
        repository = self._workspace.repository
        labels_by_digest = read_validation_labels(repository, name, repository.compute_version(name))
        sample = self.get_results(name).validation_sample if labels_by_digest else None
        if not sample:
            return None
        labels = self._select_sample_labels(sample, labels_by_digest)
        return sample.estimate(labels) if len(labels) == len(sample.queries) else None

    def build_view(self, query: ViewQuery) -> dict[str, Any]:
        """Build the response of the `view` endpoint.

        Args:
            query: The concept, listing and page to show. An unknown concept or page is replaced by a valid one.

        Returns:
            Everything that the browser displays, as JSON-serializable values.
        """
        repository = self._workspace.repository
        indexing_job = self._workspace.indexing_job
        concept_names = repository.list_names()
        indexing_job.wait_until_done(INDEXING_TIMEOUT_SECONDS)
        indexing_state = indexing_job.state  # Read before the search, so that "ready" never comes with empty results.

        name = query.concept if query.concept in concept_names else next(iter(concept_names), None)
        results = self.get_results(name)
        version = repository.compute_version(name) if name else ""
        valid_indices = range(len(results.labels))
        query = replace(
            query,
            label=query.label if query.label in valid_indices else None,
            predicted=query.predicted if query.predicted in valid_indices else None,
        )
        order_version, image_keys = self._get_image_order(results, query, version)
        page_count = max(1, math.ceil(len(image_keys) / _PAGE_SIZE))
        page = min(max(query.page, 1), page_count)
        page_keys = image_keys[(page - 1) * _PAGE_SIZE : page * _PAGE_SIZE]
        recent_keys = results.list_images(ViewQuery(listing="annotated"))[:_MAX_RECENT_TILES]
        is_validation = query.listing == "validation"
        page_images = list(map(self._resolve_image, page_keys))
        recent_images = list(map(self._resolve_image, recent_keys))
        predictions = self._predict_images(results, list(dict.fromkeys(page_images + recent_images)))
        return {
            "capabilities": self._get_capabilities(),
            "library": {
                "state": indexing_state,
                "encodedCount": indexing_job.encoded_count,
                "totalCount": indexing_job.total_count,
                "size": len(results.library or ()),
                "notes": [self._workspace.strip_server_paths(note) for note in indexing_job.notes[:_MAX_NOTES]],
                "noteCount": len(indexing_job.notes),
            },
            "conceptNames": concept_names,
            "trash": [
                {"id": entry.entry_id, "name": escape_undecodable_bytes(entry.name)}
                for entry in repository.list_trash()
            ],
            "concept": self._serialize_concept(name, version, results) if name else None,
            "summary": results.summary,
            "listing": {
                "label": query.label,
                "orderVersion": order_version,
                "page": page,
                "pageCount": page_count,
                "count": len(image_keys),
            },
            # Visible predictions would bias the user's validation labels.
            "tiles": self._build_tiles(results, page_images, {} if is_validation else predictions),
            "recentTiles": self._build_tiles(results, recent_images, predictions),
            "validation": self._serialize_validation(name, version, results) if name and is_validation else None,
            "quality": _serialize_quality(results.cross_validation) if query.listing == "quality" else None,
        }

    def _get_capabilities(self) -> dict[str, bool]:
        model = self._workspace.pipeline.model
        return {
            "description": model.config.speaks,
            "without": model.takes_without,
            "negatives": model.takes_negatives,
            "boxes": model.takes_boxes,
            "classes": model.is_open_set,  # Other models need an example of a class before it can exist.
            "descriptionWithExamples": model.combines,
            "localization": self._workspace.supports_localization,
            "keywords": self._workspace.allows_keywords,
            "uploads": isinstance(self._workspace.image_directory, UploadDirectory),
        }

    def _serialize_concept(self, name: str, version: str, results: ConceptResults) -> dict[str, Any]:
        repository = self._workspace.repository
        return {
            "id": repository.get_concept_id(name),
            "name": name,
            "version": version,
            "words": results.concept.user_description or "",
            "without": results.concept.without,
            "annotatedCount": len(results.annotations_by_digest),
            "isSearchable": is_searchable(results.concept),
            "hasClasses": bool(results.concept.class_names),
            "undoSummary": repository.summarize_undo(name),
            "redoSummary": repository.summarize_redo(name),
            "keywords": repository.list_keywords(name, self._workspace.image_directory.root),
            "solution": read_puzzle_solution(repository, name),
        }

    def _get_image_order(self, results: ConceptResults, query: ViewQuery, version: str) -> tuple[str, list[_ImageKey]]:
        """Return a version and its image order: `query.order_version` if that is still cached, else `version`."""
        cache = {key: order for key, order in self._order_cache.items() if key.library is results.library}
        key = _OrderCacheKey(results.library, query.listing, query.label, query.predicted, query.order_version)
        if key not in cache or query.listing == "validation":
            key = key._replace(version=version)
            cache[key] = results.list_images(query)
        cache[key] = cache.pop(key)  # Mark the entry as most recently used.
        self._order_cache = dict(list(cache.items())[-_MAX_CACHED_ORDERS:])
        return key.version or "", cache[key]

    def _resolve_image(self, image_key: _ImageKey) -> _TileImage:
        if isinstance(image_key, bytes):
            return _TileImage(image_key, self._workspace.find_file(image_key))
        return _TileImage(self._workspace.library.get_digest(image_key), str(image_key))

    def _build_tiles(
        self, results: ConceptResults, images: list[_TileImage], predictions: dict[str | None, Prediction]
    ) -> list[dict[str, Any]]:
        return [
            self._serialize_tile(
                image, predictions.get(image.file, {}), results.annotations_by_digest.get(image.digest, [])
            )
            for image in images
        ]

    def _predict_images(self, results: ConceptResults, images: list[_TileImage]) -> dict[str | None, Prediction]:
        """Return predictions by file."""
        library, ranking = results.library, results.ranking
        files = [image.file for image in images if image.file and library and library.find_query(image.digest)]
        predictions = {result["query"]: result for result in ranking.get_results(files)} if ranking else {}
        return predictions | self._predict_boxes(results, images)

    def _serialize_tile(
        self, image: _TileImage, prediction: Prediction, annotations: list[Annotation]
    ) -> dict[str, Any]:
        boxes = [prediction["box"]] if "box" in prediction else prediction.get("boxes", [])
        is_positive_example = any(annotation.is_positive for annotation in annotations)
        return {
            "digest": image.digest.hex(),
            "name": self._workspace.strip_server_paths(image.file) if image.file else None,
            "annotations": [
                {"fits": annotation.is_positive, "box": annotation.box, "label": annotation.label}
                for annotation in annotations
            ],
            "boxes": boxes if prediction and is_positive(prediction) else [],
            "contradictsDescription": is_positive_example and prediction.get("boxes") == [],
            "label": prediction.get("label"),
            "score": prediction.get("score"),
            "reason": prediction.get("reason"),
        }

    def _predict_boxes(self, results: ConceptResults, images: list[_TileImage]) -> dict[str | None, Prediction]:
        """Return predictions by file. Their `boxes` hold the two described objects, or none if the image lacks them."""
        files = [image.file for image in images if image.file and os.path.lexists(image.file)]
        can_localize = self._workspace.supports_localization and is_searchable(results.concept)
        if not (can_localize and files) or results.error_message:
            return {}
        predictions = self._workspace.pipeline({"concept": results.concept, "query": files}, boxes=True)
        return dict(zip(files, predictions, strict=True))

    def _serialize_validation(self, name: str, version: str, results: ConceptResults) -> dict[str, Any] | None:
        sample = results.validation_sample
        if not sample:
            return None
        labels_by_digest = read_validation_labels(self._workspace.repository, name, version)
        estimate = self.estimate_precision(name)
        return {
            "labels": labels_by_digest,
            "labeledCount": len(self._select_sample_labels(sample, labels_by_digest)),
            "report": estimate.format_sentences() if estimate else None,
        }

    def _select_sample_labels(self, sample: AnnotationSample, labels_by_digest: dict[str, bool]) -> dict[Query, bool]:
        hex_digests = {query: self._workspace.library.get_digest(query).hex() for query in sample.queries}
        return {query: labels_by_digest[digest] for query, digest in hex_digests.items() if digest in labels_by_digest}


def _serialize_quality(result: CrossValidationReport) -> dict[str, Any]:
    return {
        "confusionMatrix": result.compute_confusion_matrix(),
        "suspects": {
            prediction.digest.hex(): prediction.predicted_label for prediction in result.find_suspect_labels()
        },
    }

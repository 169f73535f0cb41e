"""`Library`: an embedded image collection on which concepts are fitted, searched and tagged."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from latentlang.cache.extraction import ProgressCallback, gather_from_ranks, get_rank_and_world_size
from latentlang.image_io.sources import ImageSource
from latentlang.models.few_shot.abstention import ScoreOutput
from latentlang.models.few_shot.concept import Annotation, Concept, resolve_concept
from latentlang.models.few_shot.inputs import EmbeddingSet
from latentlang.pipelines.base import Prediction
from latentlang.search import drafts

from .active_learning import compute_embeddings, select_rows_to_label
from .concept_spec import (
    ConceptSource,
    ConceptSources,
    ConceptSpec,
    ModelSource,
    expand_examples,
    load_named_concepts,
    resolve_pipeline,
)
from .cross_validation import CrossValidationReport, LearningCurvePoint
from .dataset_writer import write_image_dataset
from .drafts import Label
from .prior_score_cache import PriorScoreCache
from .ranking import Ranking
from .scoring import Tags, TagScores, compute_sort_keys, score_concepts, score_top_candidates, validate_top
from .sources import ImageColumn, PathList, SourceListing, list_source_images, resolve_library_source

logger = logging.getLogger(__name__)

type Query = str | int  # identifies an image in results: its path, or its row index


class LibraryChanges(NamedTuple):
    """The result of `Library.refresh`.

    Attributes:
        added: The queries of new images.
        removed: The queries of images that are gone or have become unreadable.
        changed: The queries of images whose content has changed.
    """

    added: list[Query]
    removed: list[Query]
    changed: list[Query]


@dataclass
class _LibrarySnapshot:
    """The readable images of one listing. A refresh replaces it, so a search in another thread stays consistent.

    Attributes:
        listing: All listed images, including unreadable ones.
        listing_indices: The index in `listing` of each readable image.
        queries: The query of each readable image.
        embedding_set: The embeddings of the distinct images.
        embedding_rows: The row in `embedding_set` of each readable image. Duplicates share a row.
        errors: A message for each unreadable image, directory or link.
        prior_score_cache: The part of the scores of `embedding_set` that labels do not change.
    """

    listing: SourceListing
    listing_indices: list[int]
    queries: list[Query]
    embedding_set: EmbeddingSet
    embedding_rows: torch.Tensor
    errors: list[str]
    prior_score_cache: PriorScoreCache

    @cached_property
    def index_by_query(self) -> dict[Query, int]:
        return {query: index for index, query in enumerate(self.queries)}

    @cached_property
    def first_query_by_digest(self) -> dict[bytes, Query]:
        return {digest: query for query, digest in reversed(self.get_digest_by_query().items())}

    def list_digests(self) -> list[bytes]:
        digests = self.embedding_set.digests
        return [digests[row] for row in self.embedding_rows.tolist()]

    def get_digest_by_query(self) -> dict[Query, bytes]:
        return dict(zip(self.queries, self.list_digests(), strict=True))

    def find_images(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the indices of all images whose embedding is in `rows`, and each one's position in `rows`."""
        position_by_row = torch.full([len(self.embedding_set)], -1).index_copy(0, rows, torch.arange(len(rows)))
        positions = position_by_row[self.embedding_rows]
        is_selected = positions >= 0
        return is_selected.nonzero()[:, 0], positions[is_selected]


class Library:
    """An image collection that is embedded once and searched many times.

    Construction encodes the images that are not in the feature cache. Later changes to the files are ignored until
    `refresh`.

    Args:
        images: One or more directories, files or images, a `Dataset`, or a dataset's path or Hub id.
        model: A few-shot pipeline, or the name, directory or Hub id of a model. By default, `photos`.
        device: The device on which to load the model.
        shared: Whether every rank of a distributed job makes this call, and encodes a part of the images.
        progress: Called with the number of encoded images and the total. It may raise to cancel.

    Attributes:
        pipeline: The pipeline that embeds and scores.
    """

    def __init__(
        self,
        images: Any,
        model: ModelSource = None,
        device: Any = None,
        *,
        shared: bool = False,
        progress: ProgressCallback | None = None,
    ) -> None:
        self._source = resolve_library_source(images)
        self._is_distributed = shared
        listing = list_source_images(self._source)
        self.pipeline = resolve_pipeline(model, device=device)
        self._feature_extractor = self.pipeline.create_feature_extractor()
        self._snapshot = self._build_snapshot(listing, progress)

    def __len__(self) -> int:
        return len(self._snapshot.queries)

    @property
    def queries(self) -> Sequence[Query]:
        """The identifier of each readable image in results: its path, or its row index."""
        return self._snapshot.queries

    @property
    def problems(self) -> list[str]:
        """An error message for each image, directory or link that could not be read."""
        return self._snapshot.errors

    @property
    def notes(self) -> list[str]:
        """A message for each kind of skipped file, such as videos and deleted photographs."""
        return self._snapshot.listing.skip_messages

    @property
    def dataset(self) -> Any:
        """The `Dataset` that supplies the images, or None for any other source."""
        return self._source.dataset if isinstance(self._source, ImageColumn) else None

    @property
    def embedding_set(self) -> EmbeddingSet:
        """The embeddings of the distinct images."""
        return self._snapshot.embedding_set

    def get_image(self, query: Query) -> ImageSource:
        """Look up the image of a result.

        Args:
            query: An element of `queries`. Any other value raises `KeyError`.

        Returns:
            The image as it was listed, not yet opened.
        """
        snapshot = self._snapshot
        listing_index = snapshot.listing_indices[snapshot.index_by_query[query]]
        return snapshot.listing.images[listing_index]

    def get_digest(self, query: Query) -> bytes:
        """Look up the content digest by which annotations identify an image.

        Args:
            query: An element of `queries`. Any other value raises `KeyError`.

        Returns:
            The digest, which duplicates share.
        """
        snapshot = self._snapshot
        row = int(snapshot.embedding_rows[snapshot.index_by_query[query]])
        return snapshot.embedding_set.digests[row]

    def find_query(self, digest: bytes) -> Query | None:
        """Look up an image by its content.

        Args:
            digest: A content digest.

        Returns:
            The query of the first image with that digest, or None if there is none.
        """
        return self._snapshot.first_query_by_digest.get(digest)

    def get_embeddings(self) -> torch.Tensor:
        """Get the global embedding of each image, in the order of `queries`.

        Returns:
            Unit vectors of shape `(image_count, embedding_size)`, as float32 on the CPU.
        """
        snapshot = self._snapshot
        return compute_embeddings(self.pipeline, snapshot.embedding_set, snapshot.embedding_rows)

    def refresh(self, progress: ProgressCallback | None = None) -> LibraryChanges:
        """List the images again, and encode those that are new or modified.

        Args:
            progress: Called with the number of encoded images and the total. It may raise to cancel.

        Returns:
            The queries that were added, removed and changed.
        """
        old_digests = self._snapshot.get_digest_by_query()
        self._snapshot = self._build_snapshot(list_source_images(self._source), progress)
        new_digests = self._snapshot.get_digest_by_query()
        return LibraryChanges(
            added=[query for query in new_digests if query not in old_digests],
            removed=[query for query in old_digests if query not in new_digests],
            changed=[query for query, digest in new_digests.items() if old_digests.get(query, digest) != digest],
        )

    def teach(
        self,
        support: Any = None,
        negatives: Any = None,
        description: str | None = None,
        without: str | Sequence[str] | None = None,
        concept: ConceptSource | None = None,
        classes: Any = None,
    ) -> Concept:
        """Fit a concept, with this library's images as the background distribution.

        The fitted concept does not depend on the library: it gives an image the same score in any collection.

        Args:
            support: Positive examples: images, directories or a dataset.
            negatives: Negative examples, in the same forms.
            description: A text that matching images satisfy.
            without: One or more texts that matching images must not satisfy.
            concept: A concept, its path or its Hub id, which the other arguments extend.
            classes: A directory with one subdirectory per class, a labelled dataset, a mapping from class names to
                images, or a list of class names. It excludes `support`, `description` and `without`.

        Returns:
            The fitted concept.
        """
        spec = ConceptSpec(support, negatives, description, without, concept, classes)
        return self.pipeline.induce(self.embedding_set, **spec.to_pipeline_kwargs())

    def fit_draft(self, draft: Concept) -> Concept:
        """Fit a concept from scratch on the text, classes and annotations of a draft.

        Args:
            draft: A result of `create_draft`, possibly edited.

        Returns:
            The fitted concept, or `draft` itself unless it `is_searchable`.
        """
        if not drafts.is_searchable(draft):
            return draft
        return self.pipeline.induce(self.embedding_set, refit=True, concept=draft)

    def label_images(self, concept: ConceptSource, labels: Mapping[Query, Label]) -> Concept:
        """Replace the labels of some of the library's images, and refit the concept.

        Args:
            concept: A binary concept or classes, or the path of one. It is not modified.
            labels: The label of each query: True or False, or for classes a class name or None.

        Returns:
            The refitted concept.
        """
        draft = self._create_draft(concept)
        labels_by_digest = {self.get_digest(query): label for query, label in labels.items()}
        annotations = {
            digest: [drafts.create_annotation(draft, digest, label)] for digest, label in labels_by_digest.items()
        }
        return self._replace_annotations(draft, annotations)

    def remove_labels(self, concept: ConceptSource, queries: Iterable[Query]) -> Concept:
        """Remove the labels of some of the library's images, and refit the concept.

        Args:
            concept: A binary concept or classes, or the path of one. It is not modified.
            queries: Elements of `queries`.

        Returns:
            The refitted concept.
        """
        return self._replace_annotations(self._create_draft(concept), {self.get_digest(query): [] for query in queries})

    def add_classes(self, concept: ConceptSource, names: Iterable[str]) -> Concept:
        """Add classes that are known by their names alone, and refit the concept.

        Args:
            concept: Classes or an empty concept, or the path of one. It is not modified.
            names: The new class names.

        Returns:
            The refitted concept.
        """
        names = [names] if isinstance(names, str) else names
        return self.fit_draft(drafts.add_draft_classes(self._create_draft(concept), names))

    def rename_class(self, concept: ConceptSource, name: str, new_name: str) -> Concept:
        """Rename a class, and refit the concept. The name is also the class's description, so scores may change.

        Args:
            concept: Classes, or their path. They are not modified.
            name: The current name.
            new_name: A name that no other class has.

        Returns:
            The refitted concept.
        """
        return self.fit_draft(drafts.rename_draft_class(self._create_draft(concept), name, new_name))

    def merge_classes(self, concept: ConceptSource, name: str, target_name: str) -> Concept:
        """Give the labels of one class to another, remove it, and refit the concept.

        Args:
            concept: Classes, or their path. They are not modified.
            name: The class that is removed.
            target_name: The class that receives its labels.

        Returns:
            The refitted concept.
        """
        return self.fit_draft(drafts.merge_draft_classes(self._create_draft(concept), name, target_name))

    def remove_class(self, concept: ConceptSource, name: str) -> Concept:
        """Remove a class with its labels, and refit the concept.

        Args:
            concept: Classes, or their path. They are not modified.
            name: The class name.

        Returns:
            The refitted concept.
        """
        return self.fit_draft(drafts.remove_draft_class(self._create_draft(concept), name))

    def cross_validate(self, concept: ConceptSource) -> CrossValidationReport:
        """Refit a concept on this library, and predict each of its labels from the others.

        Args:
            concept: A binary concept or classes, or the path of one.

        Returns:
            The predictions, with the confusion matrix and the suspect labels. Only the model for photographs has any.
        """
        return CrossValidationReport.from_fitted_draft(self.fit_draft(self._create_draft(concept)))

    def compute_learning_curve(self, concept: ConceptSource, point_count: int = 6) -> list[LearningCurvePoint]:
        """Cross-validate a concept on evenly spaced numbers of its oldest labels. Each point takes one fit.

        Args:
            concept: A binary concept or classes, or the path of one.
            point_count: The maximum number of points.

        Returns:
            The points by ascending label count, without those that have too few labels to be measured.
        """
        if point_count < 1:
            raise ValueError(f"point_count must be 1 or more, not {point_count}")
        draft = self._create_draft(concept)
        label_counts = {len(draft.annotations) * step // point_count for step in range(1, point_count + 1)}
        points = []
        for label_count in sorted(label_counts - {0}):
            prefix = drafts.select_draft_annotations(draft, range(label_count))
            try:
                accuracy = self.fit_draft(prefix).remarks.get("expected_accuracy")
            except ValueError:  # a class such as "no hat" needs examples, which this prefix may lack
                if label_count == len(draft.annotations):
                    raise
                continue
            if accuracy is not None:
                points.append(LearningCurvePoint(label_count, accuracy))
        return points

    def save_dataset(
        self, concept: ConceptSource, output_directory: str | os.PathLike[str], include_predictions: bool = False
    ) -> None:
        """Write the library's labelled images as a dataset that `load_dataset(output_directory)` reads.

        Its columns are `image`, `label`, `source` ("user" or "model") and `score`. JPEG, PNG and WebP files are copied
        with their metadata, and other images are converted to PNG.

        Args:
            concept: A binary concept or classes, or the path of one.
            output_directory: The dataset's directory. Only an unedited dataset that latentlang wrote is replaced.
            include_predictions: Whether to add the other images with the model's labels, unless it abstains.
        """
        ranking = self.rank_images(concept)
        results = [
            result
            for result in ranking.get_table_rows()
            if "reason" not in result and (include_predictions or result["source"] == "user")
        ]
        if not results:
            raise ValueError("None of these images has a label. Label some, or include the model's predictions")
        results.sort(key=lambda result: self._snapshot.index_by_query[result["query"]])
        write_image_dataset(ranking.concept, results, self.get_image, Path(output_directory))

    def fit_concept(self, concept: ConceptSource) -> Concept:
        """Prepare a concept for scoring. One in an older format is refitted on this library's images.

        Args:
            concept: A concept, its path or its Hub id.

        Returns:
            The fitted concept.
        """
        return self.pipeline.induce(self.embedding_set, concept=concept)

    def search(self, concept: ConceptSource, top: int | None = None) -> list[Prediction]:
        """Rank the images by a concept.

        Args:
            concept: A binary concept or classes, or the path of one.
            top: The maximum number of results. By default, all images.

        Returns:
            `{"query", "label", "score", "description"}` for each image, by descending score.
        """
        validate_top(top)
        snapshot = self._snapshot
        fitted_concept = self.fit_concept(concept)
        rows, output = score_top_candidates(self.pipeline, fitted_concept, snapshot.embedding_set, top)
        return self._build_ranking(snapshot, fitted_concept, rows, output, top).get_results()

    def rank_images(self, concept: ConceptSource) -> Ranking:
        """Score every image as `search` does, without formatting a result for each. It is faster after each label.

        Args:
            concept: A binary concept or classes, or the path of one.

        Returns:
            The ranking, which counts and lists the images of each label.
        """
        snapshot = self._snapshot
        fitted_concept = self.fit_concept(concept)
        rows = torch.arange(len(snapshot.embedding_set))
        if PriorScoreCache.supports_concept(fitted_concept):
            output = snapshot.prior_score_cache.score_images(fitted_concept)
        else:
            output = self.pipeline.score_images(fitted_concept, snapshot.embedding_set, rows)
        return self._build_ranking(snapshot, fitted_concept, rows, output)

    def _build_ranking(
        self,
        snapshot: _LibrarySnapshot,
        fitted_concept: Concept,
        rows: torch.Tensor,
        output: ScoreOutput,
        top: int | None = None,
    ) -> Ranking:
        """Return the `top` best images among those whose embedding is in `rows`, which `output` scores."""
        image_indices, output_indices = snapshot.find_images(rows)
        sort_keys = compute_sort_keys(output, bool(fitted_concept.class_names), self.pipeline.model.is_open_set)
        ranking = sort_keys[output_indices].argsort(descending=True, stable=True)[:top]
        image_indices = image_indices[ranking]
        return Ranking(
            self.pipeline,
            fitted_concept,
            queries=[snapshot.queries[index] for index in image_indices.tolist()],
            output=output.select_queries(output_indices[ranking]),
            embedding_set=snapshot.embedding_set,
            embedding_rows=snapshot.embedding_rows[image_indices],
        )

    def suggest_images(self, concept: ConceptSource, count: int = 10) -> list[Query]:
        """Choose the unlabelled images whose labels would improve `concept` most.

        Args:
            concept: A binary concept or classes, or the path of one.
            count: The maximum number of images.

        Returns:
            Their queries, the most informative first. No two are duplicates.
        """
        snapshot = self._snapshot
        rows = select_rows_to_label(self.pipeline, self.fit_concept(concept), snapshot.embedding_set, count)
        return [snapshot.first_query_by_digest[snapshot.embedding_set.digests[row]] for row in rows]

    def tag(self, concepts: ConceptSources) -> Tags:
        """Score every image against several concepts in one pass.

        Args:
            concepts: A concept or its path, an iterable of them, or a mapping whose keys override their names.

        Returns:
            The matches, for `write_keywords`, `write_links`, `write_tags` or `add_columns`.
        """
        snapshot = self._snapshot
        named_concepts = load_named_concepts(concepts)
        fitted_concepts = [self.fit_concept(concept) for concept, _ in named_concepts]
        row_scores = score_concepts(self.pipeline, fitted_concepts, snapshot.embedding_set)
        return self._build_tags(snapshot, [name for _, names in named_concepts for name in names], row_scores)

    def create_empty_tags(self, names: Sequence[str]) -> Tags:
        """Create tags that match no image, with which `write_keywords` removes those keywords.

        Args:
            names: The tag names.

        Returns:
            The tags.
        """
        snapshot = self._snapshot
        zeros = torch.zeros(len(snapshot.embedding_set), len(names))
        return self._build_tags(snapshot, list(names), TagScores(zeros, zeros.bool(), zeros.long()))

    def describe(self, images: Any, negatives: Any = None) -> list[Prediction]:
        """Generate descriptions that distinguish `images` from the library's other images, or from `negatives`.

        Args:
            images: The images to describe: images, directories or a dataset.
            negatives: A set to compare them with, in the same forms.

        Returns:
            `{"description", "score", "true_of"}` for each description, by descending score.
        """
        images = expand_examples(images, with_boxes=False)
        negatives = expand_examples(negatives, with_boxes=False)
        return self.pipeline.describe(images, negatives, self.embedding_set)

    def _build_tags(self, snapshot: _LibrarySnapshot, names: list[str], row_scores: TagScores) -> Tags:
        metadata_hashes = snapshot.listing.metadata_hashes
        if metadata_hashes:
            metadata_hashes = [metadata_hashes[index] for index in snapshot.listing_indices]
        return Tags(
            names=names,
            queries=snapshot.queries,
            predictions=TagScores(*(tensor[snapshot.embedding_rows] for tensor in row_scores)),
            searched_paths=self._source if isinstance(self._source, PathList) else None,
            digests=snapshot.list_digests(),
            metadata_hashes=metadata_hashes,
        )

    def _create_draft(self, concept: ConceptSource) -> Concept:
        return drafts.create_draft(self.pipeline, resolve_concept(concept))

    def _replace_annotations(self, draft: Concept, annotations_by_digest: Mapping[bytes, list[Annotation]]) -> Concept:
        def get_image(digest: bytes) -> ImageSource:
            return self.get_image(self._snapshot.first_query_by_digest[digest])

        return self.fit_draft(drafts.replace_draft_annotations(self.pipeline, draft, annotations_by_digest, get_image))

    def _build_snapshot(self, listing: SourceListing, progress: ProgressCallback | None) -> _LibrarySnapshot:
        """Return a snapshot of `listing`, after encoding its uncached images and logging those that are skipped."""
        has_paths = isinstance(self._source, PathList)
        if has_paths:
            # Every rank uses the listing of rank 0, since a file may have been created between two ranks' listings.
            listing = gather_from_ranks(listing, self._is_distributed)[0]
        digest_by_index, error_by_index = self._feature_extractor.cache_images(
            listing.images, listing.metadata_hashes, self._is_distributed, progress
        )
        errors = list(listing.errors)
        for index, error in error_by_index.items():
            errors.append(str(error) if has_paths else f"row {index}: {error}")
        if not digest_by_index:
            raise ValueError(f"None of the images can be read: {errors[0]}")

        rank, _ = get_rank_and_world_size(self._is_distributed)
        if rank == 0:
            for message in [*listing.skip_messages, *(f"Not searched: {error}" for error in errors)]:
                # A file name may contain terminal control characters.
                logger.warning("%s", message if message.isprintable() else ascii(message)[1:-1])
        embedding_set = self.pipeline.create_embedding_set(self._feature_extractor, digest_by_index.values())
        return _LibrarySnapshot(
            listing=listing,
            listing_indices=list(digest_by_index),
            queries=[listing.queries[index] for index in digest_by_index],
            embedding_set=embedding_set,
            embedding_rows=embedding_set.get_rows(digest_by_index.values()),
            errors=errors,
            prior_score_cache=PriorScoreCache(self.pipeline, embedding_set),
        )

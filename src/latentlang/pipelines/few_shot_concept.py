"""The `few-shot-concept` pipeline.

Every prediction takes one path: `ConceptRequest`, `encode_requests`, `_induce`, `_score`, `format_predictions`. Calling
the pipeline runs all of it. `induce` and `score_images` expose its two halves, to apply one concept to many images.
"""

import logging
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast, override

import torch

from latentlang.cache.extraction import CachedFeatureExtractor
from latentlang.cache.frozen_encoder import FrozenEncoder, compute_fingerprint
from latentlang.image_io.loading import to_image_list
from latentlang.image_io.sources import ImageTable
from latentlang.models.few_shot.abstention import AbstentionReason, ScoreOutput, apply_label_overrides
from latentlang.models.few_shot.concept import Annotation, Concept, get_label_overrides
from latentlang.models.few_shot.inputs import SCORING_BATCH_SIZE, Clues, EmbeddingSet
from latentlang.models.few_shot.processing_few_shot import format_abstention, format_predictions
from latentlang.models.few_shot.requests import ConceptRequest, RequestRows, encode_requests
from latentlang.utils.exceptions import EncoderMismatchError
from latentlang.utils.validation import validate_choices

from .base import BasePipeline, Prediction

logger = logging.getLogger(__name__)

# Within a batch, an image that several episodes share is read and encoded once.
_MAX_BATCH_IMAGES = 5120
_MAX_BATCH_PIXELS = 2**28
_MAX_DATASET_BATCH_IMAGES = 64  # a dataset decodes its images at full resolution when a row is read
_EPISODE_KEYS = ("query", "support", "negatives", "description", "without", "concept", "label")


class FewShotConceptPipeline(BasePipeline):
    """Few-shot image classification: `{"support": images, "query": image}` -> `{"label", "score", "description"}`.

    An input is a dict with these keys, or an iterable or dataset of such dicts:

    - `query`: an image, or a list of images, which gives a list of predictions.
    - `support`: positive examples, or `{class_name: examples}`. With classes, `label` is the best class, and `scores`
      has the probability of each.
    - `negatives`: negative examples. Any example can be `{"image": ..., "box": [left, top, right, bottom]}`, in [0, 1].
    - `description`: the user's description of the concept. With `support`, it must be a keyword argument instead.
    - `without`: phrases that a matching image must not show. It can be a keyword argument instead.
    - `concept`: a `Concept` or its file, which the other keys extend.

    Dataset rows, and dicts with a `label`, are read only for `support`, `negatives` and `query`.

    A model that abstains returns a `score` of 0.5, no `description`, and a `reason`. The keyword argument `boxes=True`
    adds the matched subject and object of the query (`boxes`) and of each support image (`support_boxes`).
    """

    @cached_property
    def encoder(self) -> FrozenEncoder:
        """The image encoder. It returns frozen features if they are cached on disk, and otherwise embeddings."""
        frozen_encoder = self.model.get_frozen_encoder()
        if frozen_encoder.fingerprint:
            return frozen_encoder
        return FrozenEncoder(lambda pixels: self.model.represent_in_batches(frozen_encoder.encode(pixels)))

    @cached_property
    def _fingerprint(self) -> str:
        """The `Concept.fingerprint` of the concepts that this pipeline creates and accepts."""
        transform_fingerprint = self.processor.framing.base_transform.fingerprint
        return compute_fingerprint([self.model.compute_embedding_fingerprint(), transform_fingerprint])

    def __call__(self, inputs: Any, **kwargs: Any) -> Any:
        """Classify the queries of one or more episodes.

        Args:
            inputs: An episode dict, or a list, dataset or iterator of them. The class docstring lists the keys.
            **kwargs: `description`, `without` and `boxes`. `batch_size` and `num_workers` have no effect.

        Returns:
            The result of the episode, or a list with that of each episode. An iterator gives a generator.
        """
        # Episodes differ in shape, so the collation of transformers cannot batch them.
        if isinstance(inputs, Mapping) or not isinstance(inputs, Iterable | Sized):
            return super().__call__(inputs, **kwargs | {"batch_size": 1})
        if not isinstance(inputs, Sized):
            return (self(episode, **kwargs) for episode in inputs)
        kwargs.pop("batch_size", None)
        kwargs.pop("num_workers", None)
        preprocess_params, forward_params, _ = self._sanitize_parameters(**kwargs)

        is_dataset = not isinstance(inputs, list | tuple)
        if is_dataset:
            max_image_count = _MAX_DATASET_BATCH_IMAGES
        else:
            max_image_count = min(_MAX_BATCH_IMAGES, _MAX_BATCH_PIXELS // self.processor.image_size**2)
        preprocess = partial(self.preprocess, is_dataset_row=is_dataset, **self._preprocess_params | preprocess_params)
        episodes = map(preprocess, cast(Iterable[Any], inputs))
        results = []
        for batch in _iter_batches(episodes, max_image_count, self.model.requires_unbatched_induction):
            results.extend(self._predict_batch(batch, **self._forward_params | forward_params))
        return results

    @override
    def _sanitize_parameters(self, **kwargs: Any) -> tuple[dict[str, Any], ...]:
        validate_choices(kwargs, ("description", "without", "boxes"), "keyword")
        forward_params = {"boxes": kwargs.pop("boxes")} if "boxes" in kwargs else {}
        return kwargs, forward_params, {}

    @override
    def preprocess(
        self,
        episode: Mapping[str, Any],
        description: str | None = None,
        without: Any = None,
        is_dataset_row: bool = False,
    ) -> dict[str, Any]:
        if not isinstance(episode, Mapping) or "query" not in episode:
            raise ValueError('Expected a dict with "query", and "support" or "description"')
        queries = to_image_list(episode["query"])
        if not queries:
            raise ValueError("query must contain at least one image")
        if "support" in episode and (is_dataset_row or "label" in episode):
            inputs = {"support": episode["support"], "negatives": episode.get("negatives")}
        else:
            validate_choices(episode, _EPISODE_KEYS, "key")
            inputs = {key: value for key, value in episode.items() if key not in ("query", "label")}

        if inputs.get("description") is not None and (description is not None or inputs.get("support") is not None):
            raise ValueError(
                'With "support", the key "description" is not allowed, as it may be a dataset\'s ground truth. '
                "Remove it, or pass your own description as a keyword: pipeline(episode, description=...)"
            )
        if without is not None and inputs.get("without") is not None:
            raise ValueError('Pass "without" as a key or as a keyword, but not as both')
        if description is not None:
            inputs["description"] = description
        if without is not None:
            inputs["without"] = without
        request = ConceptRequest.from_inputs(**inputs, query=queries)
        return {"request": request, "is_single_query": queries[0] is episode["query"]}

    @override
    def _forward(self, episode: dict[str, Any], boxes: bool = False) -> dict[str, Any]:
        return {"result": self._predict_batch([episode], boxes)[0]}

    @override
    def postprocess(self, output: dict[str, Any]) -> Any:
        return output["result"]

    def create_feature_extractor(self) -> CachedFeatureExtractor:
        """Create the extractor that computes and caches this model's image features.

        Returns:
            An extractor with `encoder` as its only encoder.
        """
        return CachedFeatureExtractor(self.processor.framing, [self.encoder])

    def create_embedding_set(self, extractor: CachedFeatureExtractor, digests: Iterable[bytes]) -> EmbeddingSet:
        """Create a lazy view of the embeddings of images whose features are cached.

        Args:
            extractor: A result of `create_feature_extractor` that has cached the images.
            digests: The content hash of each image.

        Returns:
            The embeddings, with one row for each distinct digest.
        """
        represent = self.model.represent_in_batches if self.encoder.fingerprint else torch.as_tensor
        return EmbeddingSet(extractor.caches[0], digests, represent)

    def embed_images(self, table: ImageTable) -> tuple[EmbeddingSet, list[bytes]]:
        """Embed images, and raise an error if any of them is unreadable.

        Args:
            table: The images.

        Returns:
            The embeddings, and the content hash of each image of `table`.
        """
        extractor = self.create_feature_extractor()
        digests, errors = extractor.cache_images(table.sources)
        table.raise_read_errors(errors)
        return self.create_embedding_set(extractor, digests.values()), list(digests.values())

    def create_empty_concept(self) -> Concept:
        """Create a concept with no annotations and no text.

        Returns:
            A concept that records this model's encoder, so that it can be saved and extended.
        """
        layout = self.model.get_embedding_layout()
        return Concept(encoder_name=self.model.embedding_name, fingerprint=self._fingerprint, layout=layout)

    @torch.no_grad()
    def induce(self, collection: EmbeddingSet | None = None, refit: bool = False, **inputs: Any) -> Concept:
        """Induce a concept from labelled images and text.

        Args:
            collection: Unlabelled images, which a model can use as its background distribution.
            refit: Whether to refit a fitted `concept` that the other inputs do not extend. By default its parameters
                are reused, whatever the `collection`.
            **inputs: Any of the episode keys `support`, `negatives`, `description`, `without` and `concept`.

        Returns:
            A concept that can be saved, or passed to `score_images`.
        """
        request = ConceptRequest.from_inputs(**inputs)
        base_concept = request.base_concept
        restored_concept = self._restore_fitted_concept(request)
        if restored_concept and not refit:
            return restored_concept

        if request.new_class_names:
            logger.warning("New classes: %s", ", ".join(map(repr, request.new_class_names)))
        clues, [rows] = encode_requests([request], self.model, self.processor, self.embed_images)
        if collection and base_concept:
            clues = _refresh_annotation_embeddings(clues, rows, collection)
        concept = self._induce(replace(clues, collection=collection))
        if concept.description_ids is not None and not _get_abstention_reason(concept):
            texts = self.processor.decode_descriptions(concept.description_ids)
            concept.description = None if request.class_names else texts[0]
            concept.class_descriptions = [text or "" for text in texts] if request.class_names else None
        return replace(
            concept,
            name=base_concept.name if base_concept else None,
            user_description=request.description,
            without=request.without,
            annotations=rows.annotations,
            embeddings=clues.embeddings[rows.annotation_rows].cpu(),
            encoder_name=self.model.embedding_name,
            fingerprint=self._fingerprint,
            layout=self.model.get_embedding_layout(),
            file_digests=dict(base_concept.file_digests) if base_concept else {},
        )

    @torch.no_grad()
    def validate_request(self, **inputs: Any) -> None:
        """Raise the error that `induce` would raise for invalid inputs, without fitting anything.

        Args:
            **inputs: The same episode keys as for `induce`.
        """
        request = ConceptRequest.from_inputs(**inputs)
        if not self._restore_fitted_concept(request, log_warnings=False):
            encode_requests([request], self.model, self.processor, self.embed_images)

    @torch.no_grad()
    def score_images(self, concept: Concept, collection: EmbeddingSet, rows: torch.Tensor) -> ScoreOutput:
        """Apply a concept to images that are already embedded.

        Args:
            concept: A result of `induce`.
            collection: The embeddings.
            rows: The rows of `collection` to score, of shape (images,).

        Returns:
            Scores on the CPU, of shape (classes, images), or (1, images) for a binary concept.
        """
        load_embeddings = partial(collection.load_embeddings, copy=not self.model.accepts_read_only_features)
        batches = (load_embeddings(batch).to(self.device) for batch in rows.split(SCORING_BATCH_SIZE))
        query_batches = (batch.expand(len(concept.row_labels), *batch.shape) for batch in batches)
        digests = list(map(collection.digests.__getitem__, rows.tolist()))
        return self._score(concept, query_batches, [concept.annotations], [digests])

    def format_predictions(self, concept: Concept, output: ScoreOutput) -> list[Prediction]:
        """Convert the result of `score_images` to prediction dicts.

        Args:
            concept: The concept that was scored.
            output: Its scores.

        Returns:
            One prediction for each image.
        """
        return format_predictions(output, concept, self.processor, self.model.is_open_set)[0]

    @torch.no_grad()
    def describe(self, support: Any, negatives: Any = None, collection: EmbeddingSet | None = None) -> list[Prediction]:
        """Describe what images have in common or, if the model supports it, what separates them from `negatives`.

        Args:
            support: The images to describe.
            negatives: Images to contrast them with.
            collection: Unlabelled images, as for `induce`.

        Returns:
            Dicts with `description`, `score` and `true_of`, best first. `true_of` has one probability for each image
            of `support`. If the model abstains, one dict with a `reason`.
        """
        if not self.model.config.speaks:
            raise ValueError("This model uses images alone, and does not generate descriptions")
        request = ConceptRequest.from_inputs(support, negatives)
        table = ImageTable()
        indices = table.add_images(request.images)
        embedding_set, digests = self.embed_images(table)
        positive_digests: list[bytes] = []
        negative_digests: list[bytes] = []
        for index, annotation in zip(indices, request.annotations, strict=True):
            (positive_digests if annotation.is_positive else negative_digests).append(digests[index])
        positive_set = embedding_set.select_subset(positive_digests)
        negative_set = embedding_set.select_subset(
            digest for digest in negative_digests if digest not in positive_set.row_by_digest
        )

        results = None
        reason: int = AbstentionReason.NO_DIFFERENCE
        if len(negative_set) and not any(annotation.box for annotation in request.annotations):
            results = self.model.describe_differences(positive_set, negative_set)
        if results is None:
            concept = self.induce(collection, support=support, negatives=negatives)
            reason = _get_abstention_reason(concept)
            if not reason:
                embeddings = positive_set.load_embeddings().to(self.device)
                results = self.model.explain_concept(concept, embeddings, self.processor.decode_descriptions)
        if not results:
            return [format_abstention(reason or AbstentionReason.NO_DESCRIPTION)]

        # The model scored the distinct images. Restore the order of `support`, and its duplicates.
        support_rows = positive_set.get_rows(positive_digests).tolist()
        for result in results:
            result["true_of"] = [result["true_of"][row] for row in support_rows]
        return results

    def _restore_fitted_concept(self, request: ConceptRequest, log_warnings: bool = True) -> Concept | None:
        """Return the request's base concept, ready to score, if its saved parameters are still valid."""
        base_concept = request.base_concept
        if base_concept is None:
            return None
        if base_concept.fingerprint != self._fingerprint:
            raise EncoderMismatchError(
                f"This concept was made by another encoder ({base_concept.encoder_name}) than this model's "
                f"({self.model.embedding_name}). Use the model that made it, or make it again from the images"
            )
        if log_warnings and base_concept.user_description not in (None, request.description):
            logger.warning("The new description replaces the concept's saved one, %r", base_concept.user_description)
        has_current_layout = base_concept.layout == self.model.get_embedding_layout()
        if log_warnings and request.is_unchanged_concept and base_concept.annotations and not has_current_layout:
            logger.warning(
                "The concept %r was saved by an earlier release or another model, so it is refitted on each use. "
                "To make its predictions stable, run: latentlang find FOLDER --concept FILE --save_concept FILE",
                base_concept.name,
            )
        if not (request.is_unchanged_concept and base_concept.fitted and has_current_layout):
            return None
        return self.model.recall(replace(base_concept, file_digests=dict(base_concept.file_digests)))

    def _induce(self, clues: Clues) -> Concept:
        if clues.input_ids is not None and clues.support.shape[1] and not self.model.combines:
            logger.warning("This model cannot combine a description with support, so it uses the description alone")
        concept = self.model.induce_with_abstention(clues)
        return replace(concept, class_names=list(clues.class_names) or None)

    def _score(
        self,
        concept: Concept,
        query_batches: Iterable[torch.Tensor],
        annotations: Sequence[Sequence[Annotation]],
        query_digests: Sequence[Sequence[bytes]],
    ) -> ScoreOutput:
        """Score queries with the model, then override the scores of those that the user labelled.

        Args:
            concept: A concept with one row for each request and class.
            query_batches: Embeddings of shape (rows, queries, ...), split along the queries.
            annotations: The labels of each request.
            query_digests: The content hashes of each request's queries.

        Returns:
            Scores on the CPU, of shape (rows, queries).
        """
        output = ScoreOutput.concatenate([self.model.score_with_abstention(concept, batch) for batch in query_batches])
        row_overrides, row_digests = [], []
        for request_annotations, digests in zip(annotations, query_digests, strict=True):
            for label in concept.row_labels:
                row_overrides.append(get_label_overrides(request_annotations, label))
                row_digests.append(digests)
        return apply_label_overrides(output, row_overrides, row_digests)

    @torch.no_grad()
    def _predict_batch(self, episodes: list[dict[str, Any]], boxes: bool = False) -> list[Any]:
        """Return the prediction, or list of predictions, of each preprocessed episode."""
        requests = [episode["request"] for episode in episodes]
        restored_concept = self._restore_fitted_concept(requests[0])
        clues, request_rows = encode_requests(requests, self.model, self.processor, self.embed_images)
        concept = restored_concept or self._induce(clues)

        query_rows = [rows.query_rows for rows in request_rows for _ in concept.row_labels]
        query_indices = torch.tensor(query_rows, device=self.device)
        annotations = [rows.annotations for rows in request_rows]
        query_digests = [rows.query_digests for rows in request_rows]
        output = self._score(concept, [clues.embeddings[query_indices]], annotations, query_digests)

        results = format_predictions(output, concept, self.processor, self.model.is_open_set)
        if boxes:
            self._add_matched_boxes(results, concept, clues, query_indices)
        return [
            predictions[0] if episode["is_single_query"] else predictions
            for episode, predictions in zip(episodes, results, strict=True)
        ]

    def _add_matched_boxes(
        self, results: list[list[Prediction]], concept: Concept, clues: Clues, query_indices: torch.Tensor
    ) -> None:
        """Set `boxes` and `support_boxes` in each prediction that is not an abstention."""
        image_indices = torch.cat([clues.support.clamp(min=0), query_indices], 1)
        boxes = self.model.locate(concept, clues.embeddings[image_indices])
        if boxes is None:
            return
        query_offset = clues.support.shape[1]
        for episode_index, predictions in enumerate(results):
            for query_index, prediction in enumerate(predictions):
                if "reason" in prediction:
                    continue
                row = concept.class_names.index(prediction["label"]) if concept.class_names else episode_index
                shot_count = int((clues.support[row] >= 0).sum())
                prediction["support_boxes"] = list(map(_format_box_pair, boxes[row, :shot_count]))
                prediction["boxes"] = _format_box_pair(boxes[row, query_offset + query_index])


def _iter_batches(
    episodes: Iterable[dict[str, Any]], max_image_count: int, disable_batching: bool
) -> Iterator[list[dict[str, Any]]]:
    """Yield runs of consecutive preprocessed episodes that one model call can process."""

    def get_batch_key(request: ConceptRequest) -> Hashable:
        if disable_batching or request.class_names or request.base_concept or request.without:
            return id(request)
        return len(request.queries), request.description is None, request.has_positives

    batch: list[dict[str, Any]] = []
    image_count = 0
    for episode in episodes:
        request = episode["request"]
        if batch and (get_batch_key(request) != get_batch_key(batch[0]["request"]) or image_count >= max_image_count):
            yield batch
            batch, image_count = [], 0
        batch.append(episode)
        image_count += len(request.images) + len(request.queries)
    if batch:
        yield batch


def _refresh_annotation_embeddings(clues: Clues, rows: RequestRows, collection: EmbeddingSet) -> Clues:
    """Return `clues` with the collection's embeddings of labelled images. An older file's can be incomplete."""
    digest_by_row = {
        row: annotation.digest
        for row, annotation in zip(rows.annotation_rows, rows.annotations, strict=True)
        if annotation.digest in collection.row_by_digest
    }
    if not digest_by_row:
        return clues
    embeddings = clues.embeddings.clone()
    current_embeddings = collection.load_embeddings(collection.get_rows(digest_by_row.values()))
    embeddings[list(digest_by_row)] = current_embeddings.to(embeddings)
    return replace(clues, embeddings=embeddings)


def _get_abstention_reason(concept: Concept) -> int:
    """Return the `AbstentionReason` of the concept's first row."""
    return AbstentionReason.NONE if concept.abstention_reasons is None else int(concept.abstention_reasons[0])


def _format_box_pair(box_pair: torch.Tensor) -> list[list[float]]:
    return [] if box_pair.isnan().any() else box_pair.tolist()

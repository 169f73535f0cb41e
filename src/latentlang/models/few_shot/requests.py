"""Validation of a user's request to a few-shot model, and its encoding as `Clues`."""

import math
import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import torch

from latentlang.image_io.boxes import BoundingBox, split_image_and_box
from latentlang.image_io.loading import to_image_list
from latentlang.image_io.sources import ImageSource, ImageTable
from latentlang.models.common.layers import pad_sequences
from latentlang.utils.exceptions import ContradictoryLabelsError, MulticlassConceptError

from .concept import Annotation, Concept, resolve_concept
from .inputs import Clues, EmbeddingSet, hash_embeddings

MAX_ANNOTATIONS = 20_000  # for the positives of each class, and for the negatives

type EmbedFunction = Callable[[ImageTable], tuple[EmbeddingSet, list[bytes]]]


@dataclass
class ConceptRequest:
    """The validated inputs that define a concept, and the queries to classify. No image has been read yet.

    Attributes:
        images: The labelled images.
        annotations: The label of each of `images`, without a digest.
        class_names: The classes to choose among, or `None` for a binary concept.
        description: The user's description of the concept.
        without: Phrases that a matching image must not show.
        base_concept: An existing concept that the other fields extend.
        queries: The images to classify.
    """

    images: list[ImageSource]
    annotations: list[Annotation]
    class_names: list[str] | None
    description: str | None
    without: list[str]
    base_concept: Concept | None
    queries: list[ImageSource]

    @classmethod
    def from_inputs(
        cls,
        support: Any = None,
        negatives: Any = None,
        description: str | None = None,
        without: str | Iterable[str] | None = None,
        concept: Concept | str | os.PathLike[str] | None = None,
        query: Any = (),
    ) -> Self:
        """Validate and normalize the keys of a pipeline input.

        Args:
            support: Positive examples, or a mapping from class name to examples. An example is an image, or a dict
                with the keys `image` and `box`.
            negatives: Negative examples.
            description: The user's description of the concept.
            without: One or more phrases that a matching image must not show.
            concept: A concept to extend, its file path or its repository id.
            query: One or more images to classify.

        Returns:
            The request, which includes the class names and text of `concept`.
        """
        base_concept = None if concept is None else resolve_concept(concept)
        if base_concept is not None and not getattr(base_concept, "fingerprint", None):
            raise ValueError("concept must be a concept file, or the result of `teach` or of a pipeline's `induce`")
        excluded_phrases = [without] if isinstance(without, str) else list(without or ())
        has_text = description is not None or bool(excluded_phrases)

        is_multiclass = isinstance(support, Mapping) and not _is_boxed_example(support)
        if is_multiclass and (not support or has_text):
            raise ValueError("Named support sets need at least one class name, and take no description or without")
        class_names = list(support) if is_multiclass else None
        request = cls([], [], class_names, description, excluded_phrases, base_concept, to_image_list(query))
        for class_name in class_names or (None,):
            examples = support[class_name] if is_multiclass else support
            request._add_examples(examples, is_positive=True, class_name=class_name)
        if not (class_names or request.images or base_concept or has_text):
            raise ValueError("Pass support images, a description, or both")
        request._add_examples(negatives, is_positive=False)
        if base_concept:
            request._inherit_text(base_concept)
        return request

    @property
    def has_positives(self) -> bool:
        """Whether the request has a positive example, not counting those of `base_concept`."""
        return any(annotation.is_positive for annotation in self.annotations)

    @property
    def new_class_names(self) -> list[str]:
        """The classes that the request adds to `base_concept`."""
        if not (self.base_concept and self.base_concept.class_names and self.class_names):
            return []
        return self.class_names[len(self.base_concept.class_names) :]

    @property
    def is_unchanged_concept(self) -> bool:
        """Whether the request consists of `base_concept`, with no new labels, text or classes."""
        base_concept = self.base_concept
        if base_concept is None or self.annotations:
            return False
        return (
            self.description == base_concept.user_description
            and self.without == base_concept.without
            and self.class_names == base_concept.class_names
        )

    def _add_examples(self, examples: Any, is_positive: bool, class_name: str | None = None) -> None:
        shape = tuple(getattr(examples, "shape", ()))
        is_ambiguous_array = len(shape) == 3 and shape[2] > 4 and shape[0] not in (1, 3)
        if is_ambiguous_array:
            raise ValueError(
                f"An array of shape {shape} could be a batch of grayscale images or the channels of one image. "
                "Pass a list of images"
            )
        examples = [] if examples is None else to_image_list(examples)
        if len(examples) > MAX_ANNOTATIONS:
            parameter = "support" if is_positive else "negatives"
            raise ValueError(
                f"{parameter} has {len(examples):,} images, which exceeds the limit of {MAX_ANNOTATIONS:,}"
            )
        for example in examples:
            image, box = split_image_and_box(example)
            self.images.append(image)
            self.annotations.append(Annotation(None, is_positive, box, class_name))

    def _inherit_text(self, base_concept: Concept) -> None:
        """Merge the class names, `without` phrases and description of `base_concept` into the request."""
        if self.class_names and not base_concept.class_names:
            raise ValueError("This concept is binary, and takes no classes. Add examples to it with support")
        has_binary_support = not self.class_names and self.has_positives
        if base_concept.class_names and (has_binary_support or self.without or self.description is not None):
            raise MulticlassConceptError(
                "This concept is a set of classes, and takes no support, description or without. "
                "Add examples or new classes to it with classes"
            )
        if base_concept.class_names:
            self.class_names = _merge_class_names(base_concept.class_names, self.class_names or [])
        self.without = list(dict.fromkeys([*base_concept.without, *self.without]))
        if self.description is None:
            self.description = base_concept.user_description


@dataclass
class RequestRows:
    """The positions of one request's images in `Clues.embeddings`.

    Attributes:
        annotations: The labels of the base concept and of the request, with their digests and without conflicts.
        annotation_rows: The embedding row of each annotation.
        query_digests: The content hash of each query image.
        query_rows: The embedding row of each query image.
    """

    annotations: list[Annotation]
    annotation_rows: list[int]
    query_digests: list[bytes]
    query_rows: list[int]


def encode_requests(
    requests: list[ConceptRequest], model: Any, processor: Any, embed_images: EmbedFunction
) -> tuple[Clues, list[RequestRows]]:
    """Embed the images and tokenize the text of a batch of requests.

    Args:
        requests: Requests with the same input types. One with classes, `without` or a base concept is not batched.
        model: The `ConceptModel`, which determines the supported input types.
        processor: The model's `EpisodeProcessor`.
        embed_images: Returns the embeddings of a table's images, and the digest of each image.

    Returns:
        The input of `model.induce`, with one row for each request or class, and the rows of each request's images.
    """
    first_request = requests[0]
    base_concept = first_request.base_concept
    descriptions = _collect_descriptions(requests, model, processor)
    embeddings, request_rows = _embed_requests(requests, embed_images)
    if base_concept and base_concept.annotations:
        saved_embeddings = model.get_annotation_embeddings(base_concept)
        embeddings, request_rows[0] = _merge_saved_annotations(
            base_concept.annotations, saved_embeddings, embeddings, request_rows[0]
        )
    embeddings, boxes = _append_box_rows(embeddings, request_rows)

    row_groups: list[tuple[list[int], list[int]]] = []
    for request, rows in zip(requests, request_rows, strict=True):
        row_groups.extend(_group_rows_by_class(rows.annotation_rows, rows.annotations, request.class_names))
    support, negatives = zip(*row_groups, strict=True)
    if not (descriptions or first_request.without or all(support)):
        raise ContradictoryLabelsError("Every image in support is also in negatives")

    clues = Clues(
        embeddings.to(model.device),
        _pad_rows(support).to(model.device),
        _pad_rows(negatives).to(model.device),
        input_ids=processor.encode_descriptions(descriptions).to(model.device) if descriptions else None,
        without=first_request.without,
        boxes=boxes,
        labelled_digests={annotation.digest for annotation in request_rows[0].annotations},
        class_names=first_request.class_names or (),
        previous_description=base_concept.description if base_concept else None,
    )
    return clues, request_rows


def _is_boxed_example(support: Mapping[str, Any]) -> bool:
    """Return whether `support` is one example with a box, as opposed to two classes named "image" and "box"."""
    if support.keys() != {"image", "box"}:
        return False
    box = support["box"]
    if box is None or getattr(box, "ndim", None) == 1:
        return True
    return all(isinstance(coordinate, Real) for coordinate in to_image_list(box))


def _merge_class_names(saved_names: list[str], requested_names: list[str]) -> list[str]:
    """Return `saved_names` and then the new names. Reject one that differs only in case or Unicode normalization."""

    def normalize_name(name: str) -> str:
        return unicodedata.normalize("NFC", str(name)).strip().casefold()

    saved_spellings = {normalize_name(name): name for name in saved_names}
    new_names = [name for name in requested_names if name not in saved_names]
    for name in new_names:
        saved_name = saved_spellings.get(normalize_name(name))
        if saved_name is not None:
            raise ValueError(f"The class {name!a} is spelled {saved_name!a} in the concept. Use that spelling")
    return [*saved_names, *new_names]


def _group_rows_by_class(
    rows: Sequence[int], annotations: Sequence[Annotation], class_names: list[str] | None
) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the positive rows and the negative rows of each class, or of a binary concept."""
    positive_rows: dict[str | None, list[int]] = {name: [] for name in class_names or (None,)}
    negative_rows = []
    for row, annotation in zip(rows, annotations, strict=True):
        if annotation.is_positive:
            positive_rows[annotation.label].append(row)
        else:
            negative_rows.append(row)
    for class_rows in positive_rows.values():
        yield class_rows, negative_rows


def _pad_rows(rows: Sequence[list[int]]) -> torch.Tensor:
    """Return `rows` padded with -1. Unlike the result of `pad_sequences`, it can have zero columns."""
    return pad_sequences(list(rows), -1)[:, : max(map(len, rows))]


def _collect_descriptions(requests: list[ConceptRequest], model: Any, processor: Any) -> list[str]:
    """Return the description of each request or class, if any, after validating that the model supports the inputs."""
    first_request = requests[0]
    descriptions = [request.description for request in requests if request.description is not None]
    annotations = list(first_request.base_concept.annotations) if first_request.base_concept else []
    for request in requests:
        annotations.extend(request.annotations)

    has_negatives = not all(annotation.is_positive for annotation in annotations)
    model.validate_input_types(bool(descriptions), has_negatives, bool(first_request.without))
    if any(annotation.box for annotation in annotations) and not model.takes_boxes:
        raise ValueError("This model takes whole images, and no boxes. The photos model takes both")
    for text in [*descriptions, *first_request.without]:
        processor.validate_user_description(text)
    if not first_request.class_names:
        return descriptions

    labelled_classes = {annotation.label for annotation in annotations}
    if model.is_open_set:
        return [processor.get_class_description(name, name in labelled_classes) for name in first_request.class_names]
    for name in first_request.class_names:
        if name not in labelled_classes:
            raise ValueError(f"This model needs at least one image of each class, and {name!r} has none")
    return []


def _embed_requests(
    requests: list[ConceptRequest], embed_images: EmbedFunction
) -> tuple[torch.Tensor, list[RequestRows]]:
    """Return the embeddings of the distinct images of all requests, and each request's rows in them."""
    table = ImageTable()
    table_indices = [(table.add_images(request.images), table.add_images(request.queries)) for request in requests]
    embedding_set, digests = embed_images(table)

    request_rows = []
    for request, (image_indices, query_indices) in zip(requests, table_indices, strict=True):
        annotations = [
            annotation._replace(digest=digests[index])
            for annotation, index in zip(request.annotations, image_indices, strict=True)
        ]
        annotations = _resolve_label_conflicts(annotations)
        annotation_rows = embedding_set.get_rows(annotation.digest for annotation in annotations).tolist()
        query_digests = [digests[index] for index in query_indices]
        query_rows = embedding_set.get_rows(query_digests).tolist()
        request_rows.append(RequestRows(annotations, annotation_rows, query_digests, query_rows))
    return embedding_set.load_embeddings(), request_rows


def _resolve_label_conflicts(annotations: list[Annotation]) -> list[Annotation]:
    """Return the distinct annotations, without the positives that are also labelled negative.

    The negative takes precedence, so that a user can exclude one image of a directory of positive examples.
    """
    negative_regions = {(annotation.digest, annotation.box) for annotation in annotations if not annotation.is_positive}
    return [
        annotation
        for annotation in dict.fromkeys(annotations)
        if not (annotation.is_positive and (annotation.digest, annotation.box) in negative_regions)
    ]


def _merge_saved_annotations(
    saved_annotations: list[Annotation], saved_embeddings: torch.Tensor, embeddings: torch.Tensor, rows: RequestRows
) -> tuple[torch.Tensor, RequestRows]:
    """Return `embeddings` and `rows` extended by the saved annotations that the request does not relabel."""
    new_regions = {(annotation.digest, annotation.box) for annotation in rows.annotations}
    new_embedding_hashes = set(hash_embeddings(embeddings[rows.annotation_rows])) if rows.annotations else set()

    def is_relabelled(index: int) -> bool:
        annotation = saved_annotations[index]
        if annotation.digest:
            return (annotation.digest, annotation.box) in new_regions
        # Without a digest, only the embedding identifies the image.
        return hash_embeddings(saved_embeddings[[index]])[0] in new_embedding_hashes

    kept_indices = [index for index in range(len(saved_annotations)) if not is_relabelled(index)]
    kept_annotations = [saved_annotations[index] for index in kept_indices]
    kept_embeddings = saved_embeddings[kept_indices]
    kept_rows = range(len(embeddings), len(embeddings) + len(kept_indices))
    merged_embeddings = torch.cat([embeddings, kept_embeddings]) if len(embeddings) else kept_embeddings
    merged_rows = replace(
        rows,
        annotations=[*kept_annotations, *rows.annotations],
        annotation_rows=[*kept_rows, *rows.annotation_rows],
    )
    return merged_embeddings, merged_rows


def _append_box_rows(
    embeddings: torch.Tensor, request_rows: list[RequestRows]
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return `embeddings` with one more row for each box, and `Clues.boxes`. Update `annotation_rows` in place.

    An image can have several boxes, so each box needs its own copy of the image's embedding.
    """
    source_rows: list[int] = []
    boxes: list[BoundingBox] = []
    for rows in request_rows:
        for index, annotation in enumerate(rows.annotations):
            if annotation.box:
                source_rows.append(rows.annotation_rows[index])
                rows.annotation_rows[index] = len(embeddings) + len(boxes)
                boxes.append(annotation.box)
    if not boxes:
        return embeddings, None
    missing_boxes = [[math.nan] * 4] * len(embeddings)
    return torch.cat([embeddings, embeddings[source_rows]]), torch.tensor([*missing_boxes, *boxes])

"""Edits to a draft: a `Concept` that has the user's text, classes and annotations, and no fitted tensors.

`Library.fit_draft` fits one. The web app displays this module's messages verbatim, so they name no parameters.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import torch

from latentlang.image_io.sources import ImageSource, ImageTable
from latentlang.models.few_shot.concept import Annotation, Concept
from latentlang.models.few_shot.inputs import hash_embeddings
from latentlang.pipelines.few_shot_concept import FewShotConceptPipeline
from latentlang.utils.exceptions import MulticlassConceptError
from latentlang.utils.validation import NO_CLASS_NAME

from .concept_spec import normalize_tag_names

type Label = bool | str | int | None  # True or False for a binary concept. Otherwise a class name, or None for no class


def is_searchable(concept: Concept) -> bool:
    """Check whether a concept or draft can be fitted. Negative annotations alone are insufficient.

    Args:
        concept: A concept or a draft.

    Returns:
        Whether it has a description, an excluded text, classes or a positive annotation.
    """
    has_text = bool(concept.user_description or concept.without or concept.class_names)
    return has_text or any(annotation.is_positive for annotation in concept.annotations)


def list_labels(concept: Concept) -> list[Label]:
    """List the labels that a concept can give an image.

    Args:
        concept: A concept or a draft.

    Returns:
        The class names and None, or True and False for a binary concept. The negative label is the last.
    """
    return [*concept.class_names, None] if concept.class_names else [True, False]


def get_annotation_label(concept: Concept, annotation: Annotation) -> Label:
    """Convert an annotation to a label.

    Args:
        concept: The concept or draft that has `annotation`.
        annotation: The user's label for an image or a box.

    Returns:
        An element of `list_labels(concept)`.
    """
    return annotation.label if concept.class_names else annotation.is_positive


def create_annotation(concept: Concept, digest: bytes, label: Label) -> Annotation:
    """Convert a label of a whole image to an annotation.

    Args:
        concept: The concept or draft for which the image is labelled.
        digest: The hash of the image's content.
        label: An element of `list_labels(concept)`.

    Returns:
        The annotation.
    """
    labels = list_labels(concept)
    if label not in labels:
        raise ValueError(f"The label {label!r} is not one of this concept's labels, {labels}")
    if concept.class_names:
        return Annotation(digest, label is not None, label=label)  # type: ignore[arg-type]
    return Annotation(digest, bool(label))


def get_annotation_digests(concept: Concept) -> list[bytes]:
    """Identify the image of each annotation.

    Args:
        concept: A concept or a draft.

    Returns:
        One content digest per annotation. Concept format 1 stores none, so the hash of the embedding replaces it.
    """
    return [
        annotation.digest or hash_embeddings(concept.embeddings[[index]])[0]
        for index, annotation in enumerate(concept.annotations)
    ]


def group_annotations(concept: Concept) -> dict[bytes, list[Annotation]]:
    """Group the annotations by image.

    Args:
        concept: A concept or a draft.

    Returns:
        The annotations by the digest of `get_annotation_digests`, with the most recently annotated image last.
    """
    groups = defaultdict(list)
    for digest, annotation in zip(get_annotation_digests(concept), concept.annotations, strict=True):
        groups[digest].append(annotation)
    return dict(groups)


def create_draft(pipeline: FewShotConceptPipeline, concept: Concept) -> Concept:
    """Copy the user's input from a concept, without its fitted tensors.

    Args:
        pipeline: The pipeline whose encoder embedded the concept's annotations.
        concept: A concept or a draft.

    Returns:
        The draft, which may be saved over the file that `concept` was loaded from.
    """
    empty_concept = pipeline.create_empty_concept()
    if concept.fingerprint != empty_concept.fingerprint:
        pipeline.validate_request(concept=concept)  # raises if the encoders are incompatible
    embeddings = pipeline.model.get_annotation_embeddings(concept) if concept.annotations else empty_concept.embeddings
    return replace(
        empty_concept,
        name=concept.name,
        user_description=concept.user_description,
        without=concept.without,
        class_names=concept.class_names,
        annotations=concept.annotations,
        embeddings=embeddings,
        file_digests=dict(concept.file_digests),
    )


def replace_draft_text(draft: Concept, description: str, without: Sequence[str]) -> Concept:
    """Set the texts of a binary draft. They are stripped, and blank ones are dropped.

    Args:
        draft: The draft, which is not modified.
        description: The text that matching images satisfy.
        without: The texts that matching images must not satisfy.

    Returns:
        The edited copy.
    """
    if draft.class_names:
        raise MulticlassConceptError("This concept is a set of classes, and takes no description")
    excluded_texts = [text.strip() for text in without if text.strip()]
    return replace(draft, user_description=description.strip() or None, without=excluded_texts)


def select_draft_annotations(draft: Concept, indices: Iterable[int]) -> Concept:
    """Keep some of a draft's annotations.

    Args:
        draft: The draft, which is not modified.
        indices: Indices into `draft.annotations`.

    Returns:
        The edited copy.
    """
    rows = list(indices)
    return replace(draft, annotations=[draft.annotations[row] for row in rows], embeddings=draft.embeddings[rows])


def replace_draft_annotations(
    pipeline: FewShotConceptPipeline,
    draft: Concept,
    annotations_by_digest: Mapping[bytes, Sequence[Annotation]],
    get_image: Callable[[bytes], ImageSource],
) -> Concept:
    """Replace all the annotations of some images. The new annotations come last.

    Args:
        pipeline: The pipeline that embeds the images.
        draft: The draft, which is not modified.
        annotations_by_digest: The new annotations of each image. An empty sequence removes the old ones.
        get_image: Maps a digest to its image. It is not called for an image that already has an annotation.

    Returns:
        The edited copy.
    """
    old_digests = get_annotation_digests(draft)
    kept_indices = [index for index, digest in enumerate(old_digests) if digest not in annotations_by_digest]
    edited_draft = select_draft_annotations(draft, kept_indices)
    additions = [(digest, annotation) for digest, group in annotations_by_digest.items() for annotation in group]
    if not additions:
        return edited_draft
    for _, annotation in additions:
        _validate_annotation(pipeline, draft, annotation)

    embedding_by_digest = dict(zip(old_digests, draft.embeddings, strict=True))
    new_digests = list(dict.fromkeys(digest for digest, _ in additions if digest not in embedding_by_digest))
    embedding_by_digest |= _embed_images(pipeline, new_digests, get_image)
    embeddings = [*edited_draft.embeddings, *(embedding_by_digest[digest] for digest, _ in additions)]
    annotations = [*edited_draft.annotations, *(annotation for _, annotation in additions)]
    return replace(edited_draft, annotations=annotations, embeddings=torch.stack(embeddings))


def _validate_annotation(pipeline: FewShotConceptPipeline, draft: Concept, annotation: Annotation) -> None:
    pipeline.model.validate_input_types(has_description=False, has_negatives=not annotation.is_positive)
    if annotation.label is not None:
        _require_class(draft, annotation.label)
    elif annotation.is_positive and draft.class_names:
        raise ValueError("This concept is a set of classes, so an example needs a class")


def _embed_images(
    pipeline: FewShotConceptPipeline, digests: list[bytes], get_image: Callable[[bytes], ImageSource]
) -> dict[bytes, torch.Tensor]:
    if not digests:
        return {}
    image_table = ImageTable()
    image_table.add_images(list(map(get_image, digests)))
    embedding_set, current_digests = pipeline.embed_images(image_table)
    if current_digests != digests:
        raise ValueError("An image has changed since it was indexed, so nothing was labelled. Index the images again")
    return dict(zip(digests, embedding_set.load_embeddings(), strict=True))


def add_draft_classes(draft: Concept, names: Iterable[str]) -> Concept:
    """Append classes without annotations.

    Args:
        draft: A draft that has classes, or that is not searchable. It is not modified.
        names: The new class names.

    Returns:
        The edited copy.
    """
    if is_searchable(draft) and not draft.class_names:
        raise ValueError("This concept is binary, and takes no classes. Create a new concept for them")
    class_names = list(draft.class_names or [])
    for name in names:
        class_names.append(_validate_new_class_name(name, class_names))
    return replace(draft, class_names=class_names or None)


def rename_draft_class(draft: Concept, name: str, new_name: str) -> Concept:
    """Rename a class, keeping its position and its annotations.

    Args:
        draft: The draft, which is not modified.
        name: The current name.
        new_name: A name that no other class has.

    Returns:
        The edited copy.
    """
    class_names = _require_class(draft, name)
    new_name = _validate_new_class_name(new_name, [other for other in class_names if other != name])
    class_names = [new_name if other == name else other for other in class_names]
    return replace(draft, class_names=class_names, annotations=_relabel_annotations(draft, name, new_name))


def merge_draft_classes(draft: Concept, name: str, target_name: str) -> Concept:
    """Give the annotations of a class to another, and remove it.

    Args:
        draft: The draft, which is not modified.
        name: The class that is removed.
        target_name: The class that receives its annotations.

    Returns:
        The edited copy.
    """
    _require_class(draft, target_name)
    if name == target_name:
        raise ValueError(f"The class {name!r} cannot be merged into itself")
    return remove_draft_class(replace(draft, annotations=_relabel_annotations(draft, name, target_name)), name)


def remove_draft_class(draft: Concept, name: str) -> Concept:
    """Remove a class and its annotations.

    Args:
        draft: The draft, which is not modified.
        name: The class name.

    Returns:
        The edited copy.
    """
    class_names = [other for other in _require_class(draft, name) if other != name]
    kept_indices = (index for index, annotation in enumerate(draft.annotations) if annotation.label != name)
    return replace(select_draft_annotations(draft, kept_indices), class_names=class_names or None)


def _relabel_annotations(draft: Concept, name: str, new_name: str) -> list[Annotation]:
    return [
        annotation._replace(label=new_name) if annotation.label == name else annotation
        for annotation in draft.annotations
    ]


def _require_class(draft: Concept, name: str) -> list[str]:
    """Return the draft's class names, which must include `name`."""
    class_names = draft.class_names or []
    if name not in class_names:
        raise ValueError(f"There is no class named {name!r}. It may have been renamed or removed")
    return class_names


def _validate_new_class_name(raw_name: str, class_names: list[str]) -> str:
    """Return the normalized name, which must differ from `class_names` by more than letter case."""
    [name] = normalize_tag_names([raw_name])
    if name.casefold() == NO_CLASS_NAME:
        raise ValueError(f"The name {name!r} is reserved for images of no class. Choose another name")
    if name.casefold() in (str(other).casefold() for other in class_names):
        raise ValueError(f"There is already a class named {name!r}. Choose another name, or merge the two classes")
    return name

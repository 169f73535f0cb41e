"""Resolving the user's arguments to a search: the concept's specification, saved concepts and the model."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import transformers

from latentlang.data.class_directories import read_examples_by_class
from latentlang.image_io.discovery import expand_directories
from latentlang.image_io.loading import to_image_list
from latentlang.image_io.sources import ImageSource
from latentlang.models.auto import load_pipeline
from latentlang.models.few_shot.concept import Concept, resolve_concept
from latentlang.models.relational.configuration_relational import RelationalConfig
from latentlang.models.relational.modeling_relational import SHIPPED_MODEL_NAME
from latentlang.pipelines.few_shot_concept import FewShotConceptPipeline

from .sources import ImageColumn, examples_in, read_dataset_classes, resolve_dataset

type ConceptSource = Concept | str | os.PathLike[str]
type ConceptSources = ConceptSource | Iterable[ConceptSource] | Mapping[str, ConceptSource]
type ModelSource = str | os.PathLike[str] | transformers.Pipeline | None

MAX_TAG_NAME_BYTES = 255  # the limit of a file name, from which a concept takes its name


@dataclass
class ConceptSpec:
    """The arguments that define a concept, as `find`, `Library.teach` and the commands receive them.

    Attributes:
        support: Positive examples: images, directories or a dataset.
        negatives: Negative examples, in the same forms.
        description: A text that matching images satisfy.
        without: One or more texts that matching images must not satisfy.
        concept: A concept, its path or its Hub id, which the other arguments extend.
        classes: A directory with one subdirectory per class, a labelled dataset, a mapping from class names to
            images, or a list of class names.
    """

    support: Any = None
    negatives: Any = None
    description: str | None = None
    without: str | Sequence[str] | None = None
    concept: ConceptSource | None = None
    classes: Any = None

    def to_pipeline_kwargs(self) -> dict[str, Any]:
        """Expand directories and datasets to images, and load the saved concept.

        Returns:
            The keyword arguments of the pipeline's `induce`. With `classes`, `support` maps class names to images.

        Raises:
            ValueError: The arguments conflict, or define nothing to search for.
        """
        support = expand_examples(self.support)
        negatives = expand_examples(self.negatives)
        concept = None if self.concept is None else resolve_concept(self.concept)
        has_binary_arguments = bool(support or self.without or self.description is not None)
        if self.classes is not None:
            if has_binary_arguments:
                raise ValueError("classes cannot be combined with support, description or without")
            return {"support": _expand_classes(self.classes), "negatives": negatives, "concept": concept}
        if not (has_binary_arguments or concept):
            cause = "negatives alone do not define a concept" if negatives else "no concept is specified"
            raise ValueError(f"Nothing to search for: {cause}. Pass support, description, concept or classes")
        return {
            "support": support,
            "negatives": negatives,
            "concept": concept,
            "description": self.description,
            "without": self.without,
        }


def expand_examples(images: Any, with_boxes: bool = True) -> list[ImageSource]:
    """Replace directories and datasets with the images that they contain.

    Args:
        images: One or more images or directories, a dataset, or None.
        with_boxes: Whether a dataset with a column `objects` supplies its bounding boxes instead of its images.

    Returns:
        The examples, not yet opened.
    """
    if images is None:
        return []
    dataset = resolve_dataset(images)
    if dataset is None:
        return expand_directories(to_image_list(images))
    return examples_in(dataset) if with_boxes else list(ImageColumn(dataset))


def _expand_classes(classes: Any) -> dict[str, list[ImageSource]]:
    """Return the examples of each class, for any form of `ConceptSpec.classes`."""
    dataset = None if isinstance(classes, list | tuple) else resolve_dataset(classes)
    if dataset is not None:
        return read_dataset_classes(dataset)
    if isinstance(classes, Mapping):
        return {name: expand_examples(images) for name, images in classes.items()}
    if isinstance(classes, str | os.PathLike):
        return read_examples_by_class(Path(classes))
    return {name: [] for name in classes}


class NamedConcept(NamedTuple):
    """A concept with the tag names under which its results are written.

    Attributes:
        concept: The loaded concept.
        names: One name for a binary concept, or one per class.
    """

    concept: Concept
    names: list[str]


def load_named_concepts(concepts: ConceptSources) -> list[NamedConcept]:
    """Load concepts and assign their tag names.

    Args:
        concepts: A concept or its path, an iterable of them, or a mapping whose keys override their names.

    Returns:
        The concepts in the given order. No two share a name.
    """
    named_sources: Iterable[tuple[str | None, ConceptSource]]
    if isinstance(concepts, Mapping):
        named_sources = concepts.items()
    elif isinstance(concepts, Concept | str | os.PathLike):
        named_sources = [(None, concepts)]
    else:
        named_sources = ((None, source) for source in concepts)

    named_concepts = []
    all_names = []
    for name_override, source in named_sources:
        concept = resolve_concept(source)
        concept_name = concept.name if name_override is None else name_override
        names = normalize_tag_names(concept.class_names or [concept_name])
        named_concepts.append(NamedConcept(concept, names))
        all_names += names
    if not named_concepts:
        raise ValueError("concepts is empty. Pass at least one concept")
    _validate_unique_names(all_names)
    return named_concepts


def normalize_tag_names(names: Iterable[object]) -> list[str]:
    """Convert names to stripped NFC strings. macOS file names, from which they may come, are in NFD.

    Args:
        names: Concept or class names.

    Returns:
        The normalized names, in the given order.

    Raises:
        ValueError: A name is missing, empty, too long, contains a control character, or occurs twice.
    """
    normalized_names = list(map(_normalize_tag_name, names))
    _validate_unique_names(normalized_names)
    return normalized_names


def _normalize_tag_name(raw_name: object) -> str:
    if raw_name is None:
        raise ValueError('This concept has no name. Save it, or name it as in {"dogs": concept}')
    name = unicodedata.normalize("NFC", str(raw_name)).strip()
    if not name or not all(map(_is_valid_name_character, name)):
        raise ValueError(f"Invalid name {raw_name!r}: it is empty, or contains a control character or invalid Unicode")
    if len(name.encode()) > MAX_TAG_NAME_BYTES:
        raise ValueError(f"The name {name!r:.60}... exceeds the limit of {MAX_TAG_NAME_BYTES} bytes")
    return name


def _is_valid_name_character(character: str) -> bool:
    return unicodedata.category(character) not in ("Cc", "Cs") and character not in "\ufffe\uffff"


def _validate_unique_names(names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"Two concepts or classes are named {name!r}. Rename one")


def resolve_pipeline(
    model: ModelSource, concept: Concept | Sequence[Concept] | None = None, device: Any = None
) -> FewShotConceptPipeline:
    """Load the few-shot pipeline for a search. The choice never depends on the images.

    Args:
        model: A pipeline, or the name, directory or Hub id of a model. If None, the shipped model that fitted
            `concept` is used, or `photos` if there is no concept.
        concept: The concepts that the pipeline will score.
        device: The device on which to load the model.

    Returns:
        The pipeline. One that is passed as `model` is returned as it is.
    """
    if model is None:
        concepts = [concept] if isinstance(concept, Concept) else concept
        model_names = list(map(_get_shipped_model_name, concepts or ()))
        model = model_names[0] if model_names else "photos"
    pipeline = load_pipeline(os.fspath(model), device) if isinstance(model, str | os.PathLike) else model
    if pipeline.task != "few-shot-concept":
        raise ValueError("This model classifies documents. Run it on a file of documents with `predict MODEL --data`")
    return pipeline


def _get_shipped_model_name(concept: Concept) -> str:
    """Return the name of the shipped model for `concept`.

    All relational models compute the same embeddings, so the pipeline's encoder check cannot tell them apart.
    """
    model_type, _, model_name = concept.encoder_name.partition(" ")
    if model_type != RelationalConfig.model_type:
        return "photos"
    if model_name != SHIPPED_MODEL_NAME:
        raise ValueError(
            f"The concept {concept.name or concept.description!r} was made by the relational model "
            f"{model_name or '(never saved)'}, which is not a shipped one. Pass that model with --model or model="
        )
    return "shapeworld"

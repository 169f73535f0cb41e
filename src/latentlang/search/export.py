"""Exporting concepts as a model that `pipeline("image-classification")` runs, with or without this package."""

import logging
import os
from collections.abc import Iterable
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch

from latentlang.hub.cards import CardLabel, write_classifier_card
from latentlang.models.common.configuration_base import FORMAT_VERSION
from latentlang.models.common.pretrained import LOAD_OPTIONS, MODEL_LOAD_LOCK
from latentlang.models.few_shot.concept import get_label_overrides
from latentlang.models.image_classifier.configuration_image_classifier import ClassifierConfig
from latentlang.models.image_classifier.modeling_image_classifier import (
    ClassifierPipeline,
    ConceptClassifier,
    flatten_scorer,
)
from latentlang.models.photos.classifier import LinearClassifier
from latentlang.models.photos.image_features import ImageFeatures
from latentlang.models.photos.modeling_photos import PhotosModel
from latentlang.utils.hub_upload import find_stale_files
from latentlang.utils.import_utils import import_optional_module
from latentlang.utils.manifest import FileKind, check_overwrite, stage_files
from latentlang.utils.model_directory import CARD_NAME, CONFIG_NAME, ONNX_NAME, FileTree
from latentlang.utils.validation import NO_CLASS_NAME

from .concept_spec import ConceptSources, ConceptSpec, ModelSource, NamedConcept, load_named_concepts, resolve_pipeline
from .precision_estimation import PrecisionRecallEstimate, compute_concept_checksum

logger = logging.getLogger(__name__)

TASK = "image-classification"
_TOWER_PREFIXES = ("vision_model.", "visual_projection.")


def export(
    concepts: ConceptSources | None,
    output_dir: str | os.PathLike[str],
    model: ModelSource = None,
    *,
    classes: Any = None,
    estimates: Iterable[PrecisionRecallEstimate] = (),
    device: Any = None,
    onnx: bool = False,
) -> None:
    """Save concepts of the model for photographs as an image classifier, with its encoder, processor and card.

    Args:
        concepts: A concept or its path, an iterable of them, or a mapping whose keys override their names. Binary
            concepts become a multi-label classifier. A set of classes must be the only concept.
        output_dir: The model directory. Only an earlier, unedited export in it is replaced.
        model: A few-shot pipeline, or the name, directory or Hub id of a model. By default, `photos`.
        classes: Classes to fit if `concepts` is None, in any form that `Library.teach` accepts.
        estimates: Precision and recall estimates of these concepts, for the model card.
        device: The device on which to load the model.
        onnx: Whether to also write `model.onnx`, which requires the `onnx` extra.
    """
    if (concepts is None) == (classes is None):
        raise ValueError("Pass exactly one of concepts and classes")
    if onnx:
        import_optional_module("onnxscript", "onnxscript", extra="onnx")
    output_directory = Path(output_dir)
    check_overwrite([output_directory / CONFIG_NAME, output_directory / CARD_NAME], FileKind.CLASSIFIER)
    named_concepts = [] if concepts is None else load_named_concepts(concepts)
    pipeline = resolve_pipeline(model, named_concepts[0].concept if named_concepts else None, device)
    if not (isinstance(pipeline.model, PhotosModel) and pipeline.model.config.speaks):
        raise ValueError("Only concepts of the model for photographs can be exported. Push this model and its concept")
    if concepts is None:
        named_concepts = load_named_concepts(pipeline.induce(**ConceptSpec(classes=classes).to_pipeline_kwargs()))
    # `induce` checks each concept's encoder, and refits one that has an older format.
    named_concepts = [NamedConcept(pipeline.induce(concept=concept), names) for concept, names in named_concepts]

    card_labels = _build_card_labels(named_concepts, estimates)
    classifier = _build_classifier(pipeline.model, named_concepts)
    for named_concept in named_concepts:
        _warn_about_misclassified_examples(pipeline.model, named_concept)
    stale_paths: list[Path] = []
    with stage_files(output_directory, FileKind.CLASSIFIER, stale_paths=stale_paths) as staging_directory:
        classifier.save_pretrained(staging_directory)
        pipeline.model.dual_encoder.load_image_processor().save_pretrained(staging_directory)
        if onnx:
            classifier.save_onnx(staging_directory / ONNX_NAME)
        write_classifier_card(
            staging_directory,
            name=output_directory.resolve().name,
            config=classifier.config,
            encoder_spec=pipeline.model.config.encoder_spec,
            labels=card_labels,
            diagnostics=named_concepts[0].concept.remarks,
        )
        stale_names = find_stale_files(*map(FileTree.from_directory, (output_directory, staging_directory)))
        stale_paths.extend(output_directory / name for name in stale_names)


def _build_classifier(model: PhotosModel, named_concepts: list[NamedConcept]) -> ConceptClassifier:
    labels = _list_labels(named_concepts)
    scorers = [LinearClassifier.from_tensors(concept.fitted) for concept, _ in named_concepts]
    scorer_tensors = [flatten_scorer(scorer) for scorer in scorers]
    network = model.dual_encoder.load_vision_tower()
    vision_config = deepcopy(network.vision_model.config)
    vision_config.name_or_path = ""  # it may be a local path
    class_output_count = int(scorers[0].class_output_count)
    config = ClassifierConfig(
        vision_config=vision_config,
        embedding_width=model.basis.shape[1],
        patch_width=len(model.basis),
        scorer_shapes=[{name: list(tensor.shape) for name, tensor in tensors.items()} for tensors in scorer_tensors],
        class_output_count=class_output_count,
        format_version=FORMAT_VERSION,
        id2label=dict(enumerate(labels)),
        label2id={label: index for index, label in enumerate(labels)},
        problem_type="single_label_classification" if class_output_count else "multi_label_classification",
    )
    config.auto_map = {"AutoModel": _format_class_reference(ConceptClassifier)}  # saving adds the other Auto classes
    pipeline_reference = _format_class_reference(ClassifierPipeline)
    config.custom_pipelines = {TASK: {"impl": pipeline_reference, "pt": ["AutoModelForImageClassification"]}}

    weights = {name: tensor for name, tensor in network.state_dict().items() if name.startswith(_TOWER_PREFIXES)}
    weights["patch_basis"] = model.basis
    weights["classifier.weight"] = torch.zeros(len(labels), config.embedding_width)
    weights["classifier.bias"] = torch.zeros(len(labels))
    for index, tensors in enumerate(scorer_tensors):
        weights |= {f"scorers.{index}.{name}": tensor.clone() for name, tensor in tensors.items()}
    weights.pop("vision_model.embeddings.position_ids", None)  # persistent only in `load_vision_tower`'s network
    with MODEL_LOAD_LOCK:
        return ConceptClassifier.from_pretrained(None, config=config, state_dict=weights, **LOAD_OPTIONS)


def _format_class_reference(class_object: type) -> str:
    """Return "module.Class", with the module's name in the export."""
    return f"{class_object.__module__.rpartition('.')[2]}.{class_object.__name__}"


def _list_labels(named_concepts: list[NamedConcept]) -> list[str]:
    concepts = [concept for concept, _ in named_concepts]
    labels = [name for _, names in named_concepts for name in names]
    if any(concept.class_names for concept in concepts):
        if len(concepts) > 1:
            raise ValueError("A set of classes cannot be exported with other concepts. Export the classes alone")
        if NO_CLASS_NAME in labels:
            raise ValueError(f"The label {NO_CLASS_NAME!r} is reserved for images of no class. Rename that class")
        labels.append(NO_CLASS_NAME)
    return labels


def _warn_about_misclassified_examples(model: PhotosModel, named_concept: NamedConcept) -> None:
    """Count the labeled images for which `find` returns the user's label, and the export will return another."""
    concept, names = named_concept
    if not concept.annotations:
        return
    images = ImageFeatures(model.get_annotation_embeddings(concept).cpu(), model.basis.shape[1])
    tensors = {name: tensor.cpu() for name, tensor in concept.fitted.items()}
    logits = LinearClassifier.from_tensors(tensors).compute_logits(images)
    is_predicted = (logits > 0) & (logits == logits.amax(0))
    misclassified_digests = set()
    for label, predictions in zip(concept.row_labels, is_predicted.tolist(), strict=True):
        overrides = get_label_overrides(concept.annotations, label)
        for annotation, prediction in zip(concept.annotations, predictions, strict=True):
            if annotation.digest and overrides.get(annotation.digest, prediction) != prediction:
                misclassified_digests.add(annotation.digest)
    if misclassified_digests:
        logger.warning(
            "The export misclassifies %d of the labeled images of %s. Unlike find, it does not look up their labels",
            len(misclassified_digests),
            "the classes" if concept.class_names else repr(names[0]),
        )


def _build_card_labels(
    named_concepts: list[NamedConcept], estimates: Iterable[PrecisionRecallEstimate]
) -> list[CardLabel]:
    estimate_by_checksum = {estimate.concept_checksum: estimate for estimate in estimates}
    checksums = [compute_concept_checksum(concept) for concept, _ in named_concepts]
    if estimate_by_checksum.keys() - set(checksums):
        raise ValueError("An estimate belongs to another concept, or to an earlier version of it. Label a new sample")

    card_labels = []
    for (concept, names), checksum in zip(named_concepts, checksums, strict=True):
        if concept.class_names:
            for name, class_name in zip(names, concept.class_names, strict=True):
                example_count = sum(annotation.label == class_name for annotation in concept.annotations)
                card_labels.append(CardLabel(name, positive_count=example_count))
            continue
        estimate = estimate_by_checksum.get(checksum)
        positive_count = sum(annotation.is_positive for annotation in concept.annotations)
        card_label = CardLabel(
            names[0],
            positive_count=positive_count,
            negative_count=len(concept.annotations) - positive_count,
            description=concept.user_description,
            without=concept.without,
            quality=concept.remarks,
            estimate_sentences=estimate.format_sentences() if estimate else (),
        )
        card_labels.append(card_label)
    return card_labels

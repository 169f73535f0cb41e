"""`Concept`, the result of few-shot induction, and its file format.

A concept file is one safetensors file. Its metadata holds a JSON header, with a checksum of the header and the tensors.
"""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import safetensors.torch
import torch
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError
from xxhash import xxh3_128_digest

from latentlang.cache.frozen_encoder import compute_fingerprint
from latentlang.image_io.boxes import BoundingBox
from latentlang.migrations.concepts import migrate_concept_file
from latentlang.utils.atomic_io import write_if_unmodified
from latentlang.utils.exceptions import InvalidConceptFileError
from latentlang.utils.hub_ids import format_hub_hint, get_hub_id
from latentlang.utils.hub_upload import FileChanges, PushOptions, commit_changes, get_result_url
from latentlang.utils.model_directory import CARD_NAME, FileTree

from .abstention import ConfidenceScaling

_FORMAT_VERSION = 3
_METADATA_KEY = "latentlang_concept"
_FITTED_PREFIX = "fitted."
_HEADER_LENGTH_BYTES = 8
# The keys are part of the file format, and must not change when a field of `Concept` is renamed.
_FIELD_BY_HEADER_KEY = {
    "name": "name",
    "description": "description",
    "words": "user_description",
    "without": "without",
    "names": "class_names",
    "class_descriptions": "class_descriptions",
    "remarks": "remarks",
    "encoder": "encoder_name",
    "fingerprint": "fingerprint",
    "layout": "layout",
}

_HUB_FILE_NAME = "concept.safetensors"
_HUB_CARD = """---
license: unknown
tags: [latentlang, concept]
---

A concept for latentlang: its words, the features of its labelled images, and a classifier. It holds no images.
Give this repository's id to `latentlang find FOLDER --concept`.
"""


class Annotation(NamedTuple):
    """The user's label for one image, or for one region of an image.

    Attributes:
        digest: Hash of the image's content. `None` before the image is read, and in concepts from format 1 files.
        is_positive: Whether the image is a positive example.
        box: The labelled region, or `None` for the whole image.
        label: The class name, in a multiclass concept.
    """

    digest: bytes | None
    is_positive: bool
    box: BoundingBox | None = None
    label: str | None = None


def get_label_overrides(annotations: Iterable[Annotation], label: str | None = None) -> dict[bytes, bool]:
    """Collect the image-level labels that take precedence over the model's predictions.

    A negative box does not make its image negative, and neither does a box of another class.

    Args:
        annotations: The user's labels.
        label: The class to test for, or `None` for a binary concept.

    Returns:
        Whether each labelled image is positive, by image digest.
    """
    overrides: dict[bytes, bool] = {}
    for annotation in annotations:
        if not annotation.digest or (annotation.box and not annotation.is_positive):
            continue
        if label is None:
            overrides[annotation.digest] = annotation.is_positive
        elif annotation.label == label:
            overrides[annotation.digest] = True
        elif not annotation.box:
            overrides.setdefault(annotation.digest, False)
    return overrides


@dataclass(eq=False)
class Concept:
    """A classifier that a few-shot model induced from labelled images and text.

    `ConceptModel.induce` sets the fields up to `remarks`, with one row for each episode or class of its `Clues`.
    `ConceptModel.induce_with_abstention` sets the next two, and the pipeline sets the rest.

    Attributes:
        state: The tensors that the model's `score` needs. Not saved.
        description_ids: Token ids of each row's description, of shape (rows, tokens).
        classifiers: Classifier objects, for a model that uses them instead of `state`. Not saved.
        fitted: Saved parameters, for a model whose induction depends on the unlabelled images and cannot be repeated.
        remarks: Extra keys that are added to every prediction, such as `reading`.
        abstention_reasons: The `AbstentionReason` of each row, of shape (rows,).
        confidence_scaling: The calibration of each row's logits.
        name: The stem of the concept's file name.
        description: The decoded description of a binary concept.
        user_description: The description that the user provided.
        without: Phrases that a matching image must not show.
        class_names: The class of each row, or `None` for a binary concept.
        class_descriptions: The decoded description of each class.
        annotations: The user's labels.
        embeddings: The embedding of each annotation's image, of shape (annotations, ...). No pixels are stored.
        encoder_name: Display name of the encoder that computed `embeddings`.
        fingerprint: Hash of that encoder and its image transform.
        layout: Hash of the memory layout of `embeddings`.
        file_digests: Content hash of each file that this concept, or one that it extends, was loaded from or saved to.
    """

    state: dict[str, Any] = field(default_factory=dict, repr=False)
    description_ids: torch.Tensor | None = field(default=None, repr=False)
    classifiers: list[Any] = field(default_factory=list, repr=False)
    fitted: dict[str, torch.Tensor] = field(default_factory=dict, repr=False)
    remarks: dict[str, Any] = field(default_factory=dict)

    abstention_reasons: torch.Tensor | None = field(default=None, repr=False)
    confidence_scaling: ConfidenceScaling | None = field(default=None, repr=False)

    name: str | None = None
    description: str | None = None
    user_description: str | None = None
    without: list[str] = field(default_factory=list)
    class_names: list[str] | None = None
    class_descriptions: list[str] | None = field(default=None, repr=False)
    annotations: list[Annotation] = field(default_factory=list, repr=False)
    embeddings: torch.Tensor = field(default_factory=lambda: torch.zeros(0), repr=False)
    encoder_name: str = ""
    fingerprint: str = field(default="", repr=False)
    layout: str = field(default="", repr=False)
    file_digests: dict[Path, bytes] = field(default_factory=dict, repr=False)

    @property
    def row_labels(self) -> Sequence[str | None]:
        """The `Annotation.label` of each row: the class names, or `(None,)` for a binary concept."""
        return self.class_names or (None,)

    @property
    def positive_embeddings(self) -> torch.Tensor:
        """The embeddings of the positive examples, of shape (positives, ...)."""
        return self._select_embeddings(is_positive=True)

    @property
    def negative_embeddings(self) -> torch.Tensor:
        """The embeddings of the negative examples, of shape (negatives, ...)."""
        return self._select_embeddings(is_positive=False)

    def _select_embeddings(self, is_positive: bool) -> torch.Tensor:
        rows = [row for row, annotation in enumerate(self.annotations) if annotation.is_positive == is_positive]
        return self.embeddings[rows]

    def to_bytes(self) -> bytes:
        """Serialize the concept.

        Returns:
            The content of a concept file.
        """
        if not self.fingerprint:
            raise ValueError(
                "Cannot save a concept without a fingerprint. Create it with `Library.teach` or a pipeline's `induce`"
            )
        tensors = {"embeddings": self.embeddings}
        tensors |= {_FITTED_PREFIX + key: tensor for key, tensor in self.fitted.items()}
        tensors = {key: tensor.cpu().clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()}
        header = {"format_version": _FORMAT_VERSION, "marks": list(map(_serialize_annotation, self.annotations))}
        header |= {key: getattr(self, field_name) for key, field_name in _FIELD_BY_HEADER_KEY.items()}
        header["checksum"] = _compute_checksum(header, tensors)
        return safetensors.torch.save(tensors, {_METADATA_KEY: json.dumps(header)})

    @classmethod
    def from_bytes(cls, content: bytes, origin: str) -> Self:
        """Deserialize a concept of the current format or an older one.

        Args:
            content: The content of a concept file.
            origin: The file name to use in error messages.

        Returns:
            The concept. Pass it through a pipeline's `induce` before scoring with it.

        Raises:
            InvalidConceptFileError: If `content` is not a concept file, or is corrupt.
            ValueError: If the file has a newer format version.
        """
        try:
            header = _read_header(content)
            if header["format_version"] <= _FORMAT_VERSION:
                return cls(**_read_fields(header, safetensors.torch.load(content)))
        except SafetensorError, KeyError, TypeError, ValueError:
            raise InvalidConceptFileError(f"{origin}: this is not a concept file, or it is corrupt") from None
        raise ValueError(
            f"{origin}: this concept has format version {header['format_version']}, and the newest supported "
            f"is {_FORMAT_VERSION}. Upgrade latentlang to open it, unless the file is corrupt"
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the concept to one safetensors file with a checksum, and set `name` to the file's stem.

        Args:
            path: The output file. If it exists, this concept must have been loaded from it or saved to it, and it must
                be unmodified since.
        """
        path = Path(path)
        content = replace(self, name=path.stem).to_bytes()
        write_if_unmodified(path, content, self.file_digests.get(path.resolve()))
        self.name = path.stem
        self.file_digests[path.resolve()] = xxh3_128_digest(content)

    @classmethod
    def load(cls, source: str | os.PathLike[str]) -> Self:
        """Load a concept from a local file or from the Hub.

        Args:
            source: A file path or a repository id.

        Returns:
            The concept, named after the file or the repository.
        """
        path = _resolve_concept_path(source)
        content = path.read_bytes()
        concept = cls.from_bytes(content, origin=os.fspath(source))
        concept.name = path.stem if Path(source).is_file() else Path(source).name
        concept.file_digests[path.resolve()] = xxh3_128_digest(content)
        return concept

    def push_to_hub(self, repo_id: str, private: bool = True, token: str | None = None, **options: Any) -> str:
        """Upload the concept, so that `load` accepts `repo_id`. A card is added if the repository has none.

        Args:
            repo_id: The target repository, which is created if it does not exist.
            private: Whether the repository is private.
            token: A Hub token with write access.
            **options: `commit_message`, `commit_description`, `revision` and `create_pr`, as in transformers.

        Returns:
            The URL of the repository, or of the pull request.
        """
        files = {_HUB_FILE_NAME: self.to_bytes()}

        def get_changes(remote: FileTree) -> FileChanges:
            return files if CARD_NAME in remote.names else files | {CARD_NAME: _HUB_CARD.encode()}

        commit = commit_changes(repo_id, get_changes, PushOptions(private=private, token=token, **options))
        return get_result_url(commit)


def resolve_concept(source: Concept | str | os.PathLike[str]) -> Concept:
    """Load a concept, unless it is already loaded.

    Args:
        source: A concept, a file path or a repository id.

    Returns:
        The concept.
    """
    return Concept.load(source) if isinstance(source, str | os.PathLike) else source


def _resolve_concept_path(source: str | os.PathLike[str]) -> Path:
    """Return the local path of a concept file, after downloading it if `source` is a repository id."""
    name = os.fspath(source)
    if Path(name).is_file():
        return Path(name)
    hub_id = get_hub_id(source, [".safetensors"])
    if not hub_id:
        raise FileNotFoundError(f"{name}: there is no such concept file{format_hub_hint(source)}")
    try:
        return Path(hf_hub_download(hub_id, _HUB_FILE_NAME))
    except OSError, ValueError:
        raise FileNotFoundError(f"{name}: there is no such concept file, and the Hub download failed") from None


def _compute_checksum(header: dict[str, Any], tensors: dict[str, torch.Tensor]) -> str:
    shapes = {key: [str(tensor.dtype), *tensor.shape] for key, tensor in tensors.items()}
    return compute_fingerprint([header, shapes], [tensors[key] for key in sorted(tensors)])


def _read_header(content: bytes) -> dict[str, Any]:
    # safetensors has an API for the metadata of a file, but none for that of bytes.
    length = int.from_bytes(content[:_HEADER_LENGTH_BYTES], "little")
    safetensors_header = json.loads(content[_HEADER_LENGTH_BYTES : _HEADER_LENGTH_BYTES + length])
    return json.loads(safetensors_header["__metadata__"][_METADATA_KEY])


def _read_fields(header: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    """Return the saved fields of `Concept`, after verifying the checksum and migrating an older format."""
    has_checksum = header["format_version"] != 1
    if has_checksum:
        expected_checksum = header.pop("checksum")
        if _compute_checksum(header, tensors) != expected_checksum:
            raise ValueError("checksum mismatch")
    header, tensors = migrate_concept_file(header, tensors)

    fields = {field_name: header[key] for key, field_name in _FIELD_BY_HEADER_KEY.items()}
    fields["annotations"] = list(map(_deserialize_annotation, header["marks"]))
    fields["embeddings"] = tensors["embeddings"]
    fields["fitted"] = {
        key.removeprefix(_FITTED_PREFIX): tensor for key, tensor in tensors.items() if key.startswith(_FITTED_PREFIX)
    }
    return fields


def _serialize_annotation(annotation: Annotation) -> dict[str, Any]:
    return {
        "digest": annotation.digest.hex() if annotation.digest else None,
        "fits": annotation.is_positive,
        "box": annotation.box,
        "label": annotation.label,
    }


def _deserialize_annotation(record: dict[str, Any]) -> Annotation:
    return Annotation(
        digest=bytes.fromhex(record["digest"]) if record["digest"] else None,
        is_positive=record["fits"],
        box=BoundingBox(*record["box"]) if record["box"] else None,
        label=record["label"],
    )

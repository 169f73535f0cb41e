"""The base class of the document classifiers, and the fingerprints of their training data."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self, override

import numpy as np
import safetensors.numpy
import torch
from safetensors import SafetensorError
from torch import nn
from transformers.utils import ModelOutput
from xxhash import xxh3_128_hexdigest

from latentlang.cache.extraction import extract_table_features
from latentlang.cache.frozen_encoder import FrozenEncoder, compute_fingerprint, extract_text_features
from latentlang.migrations.documents import (
    has_legacy_fingerprints,
    pop_legacy_fingerprints,
    register_legacy_fingerprint_buffers,
)
from latentlang.models.common.modeling_base import BaseModel, strip_local_path
from latentlang.pipelines.document_classification import DocumentClassificationPipeline
from latentlang.utils.model_directory import FINGERPRINTS_NAME, add_fingerprints_to_gitignore, resolve_model_directory

from .configuration_documents import DocumentConfig
from .processing_documents import DOCUMENT_BATCH_SIZE, Corpus, DocumentProcessor

TEXT_ENCODER_NAMES = ("bert", "encoder")  # all other frozen encoders take images
_NETWORK_BATCH_SIZE = 32
_KEYS_TENSOR_NAME = "keys"


@dataclass
class TrainingFingerprints:
    """Hashes and sketches of the training documents, by which evaluation excludes them and their near-duplicates.

    They reveal much about those documents, so they are saved beside the weights, in a file that no push uploads.

    Args:
        keys: The sorted, distinct int64 hashes of each document and of its text. Format 1 recorded none.
        parts: For each of "texts", "images" and "labels", distinct uint8 records. A record of an image includes an
            8 x 8 thumbnail. Release 0.2.0 recorded none.
    """

    keys: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    parts: dict[str, np.ndarray] = field(default_factory=dict)

    def add_keys(self, keys: np.ndarray) -> None:
        """Merge the hashes of more documents.

        Args:
            keys: int64, of shape (N,).
        """
        self.keys = np.union1d(self.keys, keys)

    def add_parts(self, parts: Mapping[str, np.ndarray]) -> None:
        """Merge the records of more documents.

        Args:
            parts: For each kind, uint8 records of shape (N, record_size).
        """
        for kind, new_records in parts.items():
            record_size = new_records.shape[1]
            records = np.concatenate([self.parts.get(kind, new_records[:0]), new_records])
            distinct_records = np.unique(records.view(f"V{record_size}"))
            self.parts[kind] = distinct_records.view(np.uint8).reshape(-1, record_size)

    def compute_digest(self) -> str:
        """Hash the whole training set.

        Returns:
            A hexadecimal digest, which cannot confirm a guess of a single document.
        """
        return xxh3_128_hexdigest(self.keys.tobytes())

    def save(self, directory: Path) -> None:
        """Write the fingerprints file, and add it to `.gitignore`.

        Args:
            directory: The model's directory.
        """
        add_fingerprints_to_gitignore(directory)
        content = safetensors.numpy.save({_KEYS_TENSOR_NAME: self.keys, **self.parts})
        (directory / FINGERPRINTS_NAME).write_bytes(content)

    @classmethod
    def load(cls, directory: Path, expected_digest: str) -> Self:
        """Read the fingerprints file.

        Args:
            directory: The model's directory.
            expected_digest: The result of `compute_digest` that the model's config records.

        Returns:
            The fingerprints, which are empty if the file is missing or has another digest.
        """
        path = directory / FINGERPRINTS_NAME
        if not path.is_file():
            return cls()
        try:
            arrays = safetensors.numpy.load(path.read_bytes())
            fingerprints = cls(arrays.pop(_KEYS_TENSOR_NAME), arrays)
        except SafetensorError, KeyError:
            raise ValueError(f"{path} is corrupt. Restore it, or delete it: predictions do not need it") from None
        return fingerprints if fingerprints.compute_digest() == expected_digest else cls()


@dataclass
class DocumentOutput(ModelOutput):
    """The output of a document model.

    Args:
        loss: The classification loss, if `labels` were passed to a model that trains by gradient descent.
        logits: Of shape (B, num_labels).
        last_hidden_state: VL-BERT's states of the tokens and regions, of shape (B, T, hidden_size).
    """

    loss: torch.Tensor | None = None
    logits: torch.Tensor | None = None
    last_hidden_state: torch.Tensor | None = None


class DocumentModel(BaseModel):
    """A classifier of documents, which runs its frozen encoders once for each text or image and caches the features.

    Args:
        config: The model's configuration.

    Attributes:
        frozen: The encoders that gradient descent does not change, by name.
        unfitted_encoders: The names of those that cannot run until `fit` has fitted them.
        training_fingerprints: The record of the documents that the model was trained on.
        trains_on_tokens: Whether a trainable network reads the tokens. Otherwise only frozen encoders do.
    """

    input_modalities = ("text", "image")
    pipeline_class = DocumentClassificationPipeline
    processor_class = DocumentProcessor
    trains_on_tokens = False

    def __init__(self, config: DocumentConfig) -> None:
        super().__init__(config)
        self.frozen: Any = nn.ModuleDict()
        self.unfitted_encoders: set[str] = set()
        self.training_fingerprints = TrainingFingerprints()
        if has_legacy_fingerprints(config.specs):
            register_legacy_fingerprint_buffers(self, config.specs)

    @override
    def post_init(self) -> None:
        for setting in ("backbone", "detector", "encoder", "bert"):
            if network_name := getattr(self.config, setting, None):
                setattr(self.config, setting, strip_local_path(network_name))
        super().post_init()
        self.train()

    @override
    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.frozen.eval().requires_grad_(False)
        return self

    @classmethod
    @override
    def from_pretrained(cls, path: str | os.PathLike[str] | None, *args: Any, **kwargs: Any) -> Self:
        """Return the model, with its training fingerprints if `path` is a directory that has them."""
        result = super().from_pretrained(path, *args, **kwargs)
        model = result[0] if isinstance(result, tuple) else result
        specs = model.config.specs
        if has_legacy_fingerprints(specs):
            model._add_fingerprints(*pop_legacy_fingerprints(model, specs))
        elif path and specs.get("training_digest"):
            directory = Path(resolve_model_directory(path), kwargs.get("subfolder") or "")
            model.training_fingerprints = TrainingFingerprints.load(directory, specs["training_digest"])
        return result

    @override
    def write_files(self, save_directory: str | os.PathLike[str], **kwargs: Any) -> None:
        super().write_files(save_directory, **kwargs)
        if len(self.training_fingerprints.keys) and self.should_write_files(kwargs.get("is_main_process", True)):
            self.training_fingerprints.save(Path(save_directory))

    @override
    def begin_training(self, train: Corpus) -> None:
        assert train.keys is not None and train.text_keys is not None
        if has_legacy_fingerprints(self.config.specs):  # a new model from an older config, whose buffers hold zeros
            pop_legacy_fingerprints(self, self.config.specs)
        self._add_fingerprints(torch.cat([train.keys, train.text_keys]), train.parts)

    def _add_fingerprints(self, keys: torch.Tensor, parts: Mapping[str, torch.Tensor]) -> None:
        self.training_fingerprints.add_keys(keys.cpu().numpy())
        self.training_fingerprints.add_parts({kind: records.cpu().numpy() for kind, records in parts.items()})
        self.config.specs["training_digest"] = self.training_fingerprints.compute_digest()

    @torch.no_grad()
    def run_frozen_encoder(self, name: str, inputs: torch.Tensor) -> torch.Tensor:
        """Run a frozen encoder, in batches of similar length and without the cache.

        Args:
            name: A key of `frozen`.
            inputs: uint8 images of shape (N, 3, H, W), or token ids of shape (N, T), padded with -1.

        Returns:
            The features, of shape (N, ...), on the model's device.
        """
        encoder = self.frozen[name]
        if not len(inputs):
            return torch.zeros(0, *encoder.shape, device=self.device)
        lengths = (inputs >= 0).sum(1).cpu() if inputs.ndim == 2 else torch.zeros(len(inputs))
        order = lengths.argsort(stable=True)
        with torch.autocast(self.device.type, enabled=False):
            outputs = [encoder(inputs[rows].to(self.device)) for rows in order.split(_NETWORK_BATCH_SIZE)]
        return torch.cat(outputs)[order.argsort()]

    def get_frozen_encoder(self, name: str, cache_texts: bool = True) -> FrozenEncoder:
        """Pair a frozen encoder with the fingerprint under which its features are cached.

        Args:
            name: A key of `frozen`.
            cache_texts: Whether the features of a text encoder are cached. Those of images always are.

        Returns:
            The encoder, as feature extraction takes it.
        """
        encoder = self.frozen[name]
        if hasattr(encoder, "get_fingerprint"):
            fingerprint = encoder.get_fingerprint(self.device)
        elif cache_texts or name not in TEXT_ENCODER_NAMES:
            fingerprint = compute_fingerprint([name, encoder.spec], encoder)
        else:
            fingerprint = None
        return FrozenEncoder(partial(self.run_frozen_encoder, name), fingerprint)

    def encode_corpus(
        self, corpus: Corpus, encoders: Mapping[str, FrozenEncoder] | None = None, shared: bool = False
    ) -> None:
        """Add the features that are missing from `corpus.features`.

        Args:
            corpus: The documents.
            encoders: The results of `get_frozen_encoder`, by name, to avoid hashing the weights on each call.
            shared: Whether all ranks make this call, and divide the images among them.
        """
        missing_names = [
            name for name in self.frozen if name not in corpus.features and name not in self.unfitted_encoders
        ]
        encoders = encoders or {name: self.get_frozen_encoder(name) for name in missing_names}
        image_encoder_names = [name for name in missing_names if name not in TEXT_ENCODER_NAMES]
        if image_encoder_names and len(corpus.table):
            image_encoders = [encoders[name] for name in image_encoder_names]
            image_features = extract_table_features(corpus.table, corpus.processor.framing, image_encoders, shared)
            corpus.features.update(zip(image_encoder_names, image_features, strict=True))
        for name in missing_names:
            if name in TEXT_ENCODER_NAMES:
                # Preallocated, because concatenating the batches would hold every feature twice.
                features = torch.empty(len(corpus), self.frozen[name].width, dtype=torch.float32)
                batches = zip(features.split(DOCUMENT_BATCH_SIZE), corpus.iter_text_batches("tokens"), strict=True)
                for batch_features, inputs in batches:
                    batch_features.copy_(extract_text_features(inputs["input_ids"], encoders[name]))
                corpus.features[name] = features
            elif name not in corpus.features:  # the corpus has no images
                corpus.features[name] = torch.zeros(0, *getattr(self.frozen[name], "shape", ()))

    def prepare_inputs(self, corpus: Corpus, rows: torch.Tensor) -> dict[str, torch.Tensor]:
        """Build the arguments of `forward` for some documents, with precomputed features in place of pixels.

        Args:
            corpus: The documents.
            rows: The indices of the batch, of shape (B,).

        Returns:
            The text encodings, `images` (B, M), and `NAME_features` for each frozen encoder, on the model's device.
        """
        self.encode_corpus(corpus)
        forms = [form for form in corpus.processor.outputs if form != "tokens" or self.trains_on_tokens]
        inputs = corpus.encode_text(rows, forms)
        table_indices = corpus.images[rows]
        has_image = table_indices >= 0
        used_indices = table_indices[has_image].unique()
        inputs["images"] = torch.searchsorted(used_indices, table_indices).where(has_image, -1)
        for name in self.frozen:
            feature_rows = rows if name in TEXT_ENCODER_NAMES else used_indices
            inputs[f"{name}_features"] = corpus.features[name][feature_rows]
        return {name: tensor.to(self.device) for name, tensor in inputs.items()}

    def get_targets(self, corpus: Corpus, rows: torch.Tensor, generator: torch.Generator | None = None) -> torch.Tensor:
        """Encode labels as indicators. A single-label model gets one random label of a document, as in the paper.

        Args:
            corpus: The labeled documents.
            rows: The indices of the batch, of shape (B,).
            generator: The source of randomness for that choice.

        Returns:
            Booleans, of shape (B, num_labels).
        """
        assert corpus.label_ids is not None
        label_ids = corpus.label_ids[rows]
        label_count = self.config.num_labels
        if not self.config.multi_label:
            priorities = torch.rand(label_ids.shape, generator=generator) - (label_ids < 0).float()
            label_ids = label_ids.gather(1, priorities.argmax(1, keepdim=True))
        # The padding, -1, wraps around to an extra column, which is dropped.
        targets = torch.zeros(len(label_ids), label_count + 1, dtype=torch.bool)
        targets.scatter_(1, label_ids % (label_count + 1), True)
        return targets[:, :label_count]

    @torch.no_grad()
    def compute_logits(self, corpus: Corpus, rows: torch.Tensor) -> torch.Tensor:
        """Classify documents in batches.

        Args:
            corpus: The documents.
            rows: The indices of those to classify, of shape (R,).

        Returns:
            The logits, of shape (R, num_labels).
        """
        batch_size = _NETWORK_BATCH_SIZE if self.trains_on_tokens else DOCUMENT_BATCH_SIZE
        forward = type(self).forward  # training wraps the instance's method in mixed precision
        logits = [forward(self, **self.prepare_inputs(corpus, batch)).logits for batch in rows.split(batch_size)]
        return torch.cat(logits)

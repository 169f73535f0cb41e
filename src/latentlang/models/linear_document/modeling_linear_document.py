"""A linear classifier over any combination of text and image features (Ma et al. 2021, section 3)."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, Self, override

import torch
from scipy import sparse
from torch import nn
from torch.nn import functional as F

from latentlang.image_io.transforms import decode_batches, split_decode_batches
from latentlang.models.documents.image_encoders import (
    ColorHistogramEncoder,
    DetectorEncoder,
    SiftEncoder,
    create_backbone_encoder,
)
from latentlang.models.documents.modeling_documents import TEXT_ENCODER_NAMES, DocumentModel, DocumentOutput
from latentlang.models.documents.processing_documents import Corpus
from latentlang.models.documents.text_encoding import SparseRows, TermBatch, TermVocabulary

from .configuration_linear_document import TEXT_FORMS, LinearDocumentConfig
from .svm import (
    BlockMatrices,
    LabeledBlocks,
    SvmProblem,
    calibrate_svm,
    concatenate_blocks,
    create_svm,
    fit_sharded_svm,
    select_feature_weights,
    to_scipy,
)
from .text_encoders import Sent2Vec, TransformerTextEncoder, fit_bert, fit_sent2vec

MAX_SHARD_NONZEROS = 45_000_000  # the SVM needs 28 bytes for each
_MAX_SAMPLE_SIZE = 2000  # documents, on which the feature weights and the calibration are cross-validated
_SHARD_BATCH_SIZE = 250  # documents. The allocator retains the memory of one batch's temporary tensors
_IMAGE_ENCODER_FACTORIES: dict[str, Any] = {
    "sift": SiftEncoder,
    "detector": DetectorEncoder,
    "backbone": create_backbone_encoder,
    "colors": ColorHistogramEncoder,
}
_FITTED_ENCODER_NAMES = {"sift", "bert"}


def _split_stratified(targets: torch.Tensor, shard_count: int) -> list[torch.Tensor]:
    """Return the sorted rows of each shard, such that all shards have the same class distribution."""
    rows_by_class = targets.byte().argmax(1).argsort(stable=True)
    return [rows_by_class[start::shard_count].sort().values for start in range(shard_count)]


def _select_sample_rows(train: Corpus) -> torch.Tensor:
    """Return one document of each near-duplicate group, by hash. Two would make cross-validation reward memorizing."""
    assert train.keys is not None and train.groups is not None
    representative_rows = train.groups.unique()
    return representative_rows[train.keys[representative_rows].argsort()[:_MAX_SAMPLE_SIZE]]


class FeatureBlock(nn.Module):
    """The classifier's weights for one feature.

    Args:
        width: The feature's dimension.
        label_count: The number of labels.
        is_dense: Whether the feature is dense, and so needs a mean for centering.
    """

    mean: torch.Tensor

    def __init__(self, width: int, label_count: int, is_dense: bool) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width if is_dense else 0))
        self.weight = nn.Parameter(torch.zeros(width, label_count))

    def normalize_rows(self, features: torch.Tensor | SparseRows) -> torch.Tensor | SparseRows:
        """Center dense features and scale them to unit norm. Sparse features are already normalized.

        Args:
            features: Of shape (B, width). A row of zeros means that the feature is absent, and stays zero.

        Returns:
            The normalized features, of shape (B, width).
        """
        if isinstance(features, SparseRows):
            return features
        return F.normalize(features - self.mean.float(), dim=1) * features.any(1, keepdim=True)


class LinearDocumentModel(DocumentModel):
    """A linear SVM over concatenated features. scikit-learn fits it, so it takes no gradient steps.

    Args:
        config: The model's configuration.

    Attributes:
        terms: The encoders of hashed words or n-grams, by feature name. The other encoders are in `frozen`.
        blocks: The `FeatureBlock` of each feature, by name.
    """

    config_class = LinearDocumentConfig
    main_input_name = "words"
    closed_form = True

    def __init__(self, config: LinearDocumentConfig) -> None:
        super().__init__(config)
        if not self.name_or_path and config.features:
            create_svm(config)  # if scikit-learn is missing, fail before the images are encoded
            self.unfitted_encoders = _FITTED_ENCODER_NAMES & set(config.features)
        self.terms: Any = nn.ModuleDict()
        self.blocks: Any = nn.ModuleDict()
        for name in config.features:
            if name in _IMAGE_ENCODER_FACTORIES:
                self.frozen[name] = _IMAGE_ENCODER_FACTORIES[name](config)
            elif name in TEXT_ENCODER_NAMES:
                self.frozen[name] = TransformerTextEncoder(config, name)
            else:
                encoder_class = Sent2Vec if name == "sent2vec" else TermVocabulary
                self.terms[name] = encoder_class(config.specs.get(name, 1))
            self.blocks[name] = self._create_block(name)
        self.bias = nn.Parameter(torch.zeros(config.num_labels))
        self.post_init()

    @override
    def train(self, mode: bool = True) -> Self:
        return super().train(False).requires_grad_(False)

    def forward(self, images: torch.Tensor, **inputs: torch.Tensor) -> DocumentOutput:
        """Classify the output of `DocumentProcessor`.

        Args:
            images: Each document's indices into the distinct images, of shape (B, M), padded with -1.
            **inputs: The processor's other tensors. `NAME_features` replaces the input of the frozen encoder `NAME`.

        Returns:
            The logits, of shape (B, num_labels).
        """
        features = self.compute_features(images, **inputs)
        logits = self.bias.float().expand(len(images), -1)
        for name, block in self.blocks.items():
            logits = logits + block.normalize_rows(features[name]) @ block.weight.float()
        return DocumentOutput(logits=logits)

    def compute_features(self, images: torch.Tensor, **inputs: torch.Tensor) -> dict[str, Any]:
        """Compute each feature of a batch of documents.

        Args:
            images: Each document's indices into the distinct images, of shape (B, M), padded with -1.
            **inputs: As for `forward`.

        Returns:
            For each feature's name, a tensor or `SparseRows` of shape (B, width).
        """
        features = {name: self._encode_terms(name, inputs) for name in self.terms}
        for name in self.frozen:
            is_text_encoder = name in TEXT_ENCODER_NAMES
            outputs = inputs.get(f"{name}_features")
            if outputs is None:
                outputs = self.run_frozen_encoder(name, inputs["input_ids" if is_text_encoder else "pixel_values"])
            features[name] = outputs.float() if is_text_encoder else self._pool_images(outputs.float(), images)
        return features

    @torch.no_grad()
    def build_feature_matrix(self, corpus: Corpus, rows: torch.Tensor) -> sparse.csr_matrix:
        """Build the SVM's input for some documents.

        Args:
            corpus: The documents.
            rows: The indices of those to include, of shape (R,).

        Returns:
            The normalized, weighted and concatenated features, of shape (R, total width).
        """
        fitted_weights = self.config.specs.get("feature_weights", self.config.feature_weights or {})
        feature_weights = dict.fromkeys(self.blocks, 1) | fitted_weights
        return concatenate_blocks(self._build_row_blocks(corpus, rows), feature_weights)

    @override
    def fit(self, train: Corpus, validation: list[Corpus]) -> None:
        """Fit the encoders, then the feature weights and the calibration on a sample, then the SVM on all documents."""
        config = self.config
        targets = self.get_targets(train, torch.arange(len(train)))
        if not config.features:
            label_frequencies = (targets.sum(0) + 0.5) / (len(targets) + 1)
            self.bias.copy_(label_frequencies.logit() if config.multi_label else label_frequencies.log())
            return
        self._fit_encoders(train)

        sample_rows = _select_sample_rows(train)
        sample_features = self.compute_features(**self.prepare_inputs(train, sample_rows))
        self._fit_means(sample_features)
        sample = LabeledBlocks(self._to_block_matrices(sample_features), targets[sample_rows])
        sample = self._append_class_names(train, sample)
        if config.feature_weights is None:
            is_multi_label = bool(config.multi_label)
            feature_weights = select_feature_weights(sample, len(sample_rows), _IMAGE_ENCODER_FACTORIES, is_multi_label)
        else:
            feature_weights = {name: config.feature_weights.get(name, 1) for name in self.blocks}
        config.specs["feature_weights"] = {name: round(weight, 3) for name, weight in feature_weights.items()}
        sample_problem = sample.to_problem(feature_weights)
        shift, scale = calibrate_svm(sample_problem, len(sample_rows), config)

        estimated_nonzeros = sample_problem.matrix.nnz / len(sample.targets) * len(train)
        shard_count = math.ceil(estimated_nonzeros / MAX_SHARD_NONZEROS) or 1

        def build_shard(rows: torch.Tensor) -> SvmProblem:
            # Each batch is weighted separately, so that a shard never holds a feature whose weight is 0.
            batches = self._iter_shard_batches(train, rows, targets, sample_rows, sample)
            return SvmProblem.concatenate(batch.to_problem(feature_weights) for batch in batches)

        hyperplane = fit_sharded_svm(map(build_shard, _split_stratified(targets, shard_count)), config)

        # The calibration and the feature weights are folded into the parameters.
        self.bias.copy_(scale * torch.from_numpy(hyperplane.bias).to(self.bias) + shift)
        block_widths = [len(block.weight) for block in self.blocks.values()]
        block_weights = torch.from_numpy(hyperplane.weights).to(self.bias).split(block_widths)
        for (name, block), weight in zip(self.blocks.items(), block_weights, strict=True):
            block.weight.copy_(scale * feature_weights[name] * weight)

    def _create_block(self, name: str) -> FeatureBlock:
        encoder = self.frozen[name] if name in self.frozen else self.terms[name]
        is_dense = not isinstance(encoder, TermVocabulary)
        width = encoder.width if is_dense else len(encoder.hashes)
        if name in _IMAGE_ENCODER_FACTORIES and self.config.image_pooling == "concatenate":
            width *= self.config.max_images
        return FeatureBlock(width, self.config.num_labels, is_dense)

    def _encode_terms(self, name: str, inputs: Mapping[str, torch.Tensor]) -> torch.Tensor | SparseRows:
        form = TEXT_FORMS[name]
        terms = TermBatch(inputs[form].to(self.device), inputs[f"{form}_lengths"].to(self.device))
        if name == "sent2vec":
            return self.terms[name](terms)
        return self.terms[name](terms, binary=name == "bow")

    def _pool_images(self, features: torch.Tensor, image_indices: torch.Tensor) -> torch.Tensor:
        """Return one row for each document, from the features (N, D) of the distinct images."""
        padded_indices = F.pad(image_indices, (0, self.config.max_images - image_indices.shape[1]), value=-1)
        document_features = F.pad(features, (0, 0, 0, 1))[padded_indices]  # index -1 selects the appended zeros
        if self.config.image_pooling == "concatenate":
            return document_features.flatten(1)
        return document_features.sum(1) / (image_indices >= 0).sum(1, keepdim=True).clamp(min=1)

    def _to_block_matrices(self, features: Mapping[str, Any]) -> BlockMatrices:
        return {name: to_scipy(block.normalize_rows(features[name])) for name, block in self.blocks.items()}

    def _build_row_blocks(self, corpus: Corpus, rows: torch.Tensor) -> BlockMatrices:
        return self._to_block_matrices(self.compute_features(**self.prepare_inputs(corpus, rows)))

    def _fit_encoders(self, train: Corpus) -> None:
        for name in self.config.features:
            # Each encoder restarts from the seed, so it is the same in any combination and shares its cached features.
            with torch.random.fork_rng():
                torch.manual_seed(torch.initial_seed())
                self._fit_encoder(name, train)
            self.blocks[name] = self._create_block(name)  # the vocabulary size is now known
        self.unfitted_encoders = set()
        self.to(self.device).requires_grad_(False)

    def _fit_encoder(self, name: str, train: Corpus) -> None:
        config = self.config
        if name == "sift" and name in self.unfitted_encoders:
            transform = train.processor.framing
            index_batches = split_decode_batches(range(len(train.table)), transform)
            image_batches = decode_batches(train.table.sources, index_batches, transform)
            self.frozen[name].fit(batch.pixels for batch in image_batches)
        elif name == "bert" and name in self.unfitted_encoders:
            token_batches = [inputs["input_ids"] for inputs in train.iter_text_batches("tokens")]
            fit_bert(self.frozen[name], token_batches, config.pretraining_steps)
        elif name in self.terms:
            form, encoder = TEXT_FORMS[name], self.terms[name]
            batches = (TermBatch(inputs[form], inputs[f"{form}_lengths"]) for inputs in train.iter_text_batches(form))
            if name == "sent2vec":
                fit_sent2vec(encoder, list(batches), config.max_vocabulary, config.pretraining_steps)
                config.specs[name] = len(encoder.vocabulary.hashes)
            else:
                encoder.fit(batches, config.max_vocabulary)
                config.specs[name] = len(encoder.hashes)

    def _fit_means(self, features: Mapping[str, torch.Tensor]) -> None:
        for name, block in self.blocks.items():
            if len(block.mean):
                nonzero_row_count = features[name].any(1).sum().clamp(min=1)
                block.mean.copy_(features[name].sum(0) / nonzero_row_count)

    def _append_class_names(self, train: Corpus, examples: LabeledBlocks) -> LabeledBlocks:
        """Return `examples` and, with `label_names`, one document for each class, whose text is the class's name."""
        text_fields = [field for field in self.config.inputs if field != "images"]
        if not (self.config.label_names and text_fields):
            return examples
        documents = [{text_fields[0]: re.sub(r"[-_]", " ", name)} for name in self.config.id2label.values()]
        features = self.compute_features(**train.processor(documents).to(self.device))
        name_examples = LabeledBlocks(self._to_block_matrices(features), torch.eye(len(documents), dtype=torch.bool))
        return LabeledBlocks.concatenate([examples, name_examples])

    def _iter_shard_batches(
        self, train: Corpus, rows: torch.Tensor, targets: torch.Tensor, sample_rows: torch.Tensor, sample: LabeledBlocks
    ) -> Iterator[LabeledBlocks]:
        """Yield the examples of `rows` and of the class names, reusing those that `sample` holds."""
        for batch in rows[~torch.isin(rows, sample_rows)].split(_SHARD_BATCH_SIZE):
            if len(batch):
                yield LabeledBlocks(self._build_row_blocks(train, batch), targets[batch])
        class_name_count = len(sample.targets) - len(sample_rows)
        yield sample.select_rows(F.pad(torch.isin(sample_rows, rows), (0, class_name_count), value=True))

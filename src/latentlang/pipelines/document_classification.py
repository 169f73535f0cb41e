"""The `document-classification` pipeline, the decoding of its logits, and its explanations by occlusion."""

import unicodedata
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from itertools import batched
from typing import Any, override

import regex
import torch
from transformers import PreTrainedConfig

from latentlang.cache.frozen_encoder import FrozenEncoder
from latentlang.models.documents.processing_documents import Corpus, Document, as_document, get_document_text
from latentlang.models.documents.text_encoding import split_document_words
from latentlang.utils.text import WORD_CHARACTERS
from latentlang.utils.validation import DOCUMENT_FIELDS, FIELD_ALIASES, normalize_field_name, validate_choices

from .base import BasePipeline, Prediction

_DEFAULT_BATCH_SIZE = 64
_ACCEPTED_KEYS = ("id", *DOCUMENT_FIELDS, *FIELD_ALIASES["images"], "label", *FIELD_ALIASES["label"], "origin")
_TEXT_FIELDS = ("title", "text")

_MAX_CANDIDATE_WORDS = 200  # the first distinct words of a document, each of which is scored alone
_MAX_OCCLUDED_WORDS = 10  # the best candidates, each of which is then removed from the document
_MAX_REPORTED_WORDS = 5
_MIN_WORD_ATTRIBUTION = 1e-4


def compute_probabilities(logits: torch.Tensor, config: PreTrainedConfig) -> torch.Tensor:
    """Apply a sigmoid for a multi-label model, and otherwise a softmax.

    Args:
        logits: Of shape (B, num_labels).
        config: The model's configuration.

    Returns:
        The float64 probabilities on the CPU, of shape (B, num_labels).
    """
    logits = logits.cpu().double()
    return logits.sigmoid() if config.multi_label else logits.softmax(1)


def decode_labels(logits: torch.Tensor, config: PreTrainedConfig, threshold: float | None = None) -> list[Prediction]:
    """Convert logits to predictions.

    Args:
        logits: Of shape (B, num_labels).
        config: The model's configuration.
        threshold: The minimum probability of a predicted label. Without one, a multi-label model predicts its most
            probable label and any others above 0.5.

    Returns:
        For each document, `label` and its probability, `score`. `label` is `None` below `threshold`. For a multi-label
        model both are lists, in descending order of probability.
    """
    scores, label_ids = compute_probabilities(logits, config).sort(dim=1, descending=True, stable=True)
    id2label = config.id2label
    predictions: list[Prediction] = []
    if not config.multi_label:
        for label_id, score in zip(label_ids[:, 0].tolist(), scores[:, 0].tolist(), strict=True):
            label = id2label[label_id] if score >= (threshold or 0) else None
            predictions.append({"label": label, "score": score})
        return predictions
    label_counts = (scores > 0.5).sum(1).clamp(min=1) if threshold is None else (scores >= threshold).sum(1)
    for row_scores, row_label_ids, label_count in zip(scores, label_ids, label_counts.tolist(), strict=True):
        labels = [id2label[label_id] for label_id in row_label_ids[:label_count].tolist()]
        predictions.append({"label": labels, "score": row_scores[:label_count].tolist()})
    return predictions


def get_predicted_labels(prediction: Prediction) -> list[str]:
    """Read the labels of a single-label or a multi-label prediction.

    Args:
        prediction: An item of the result of `decode_labels`.

    Returns:
        Its `label`, as a list.
    """
    return prediction["label"] if isinstance(prediction["label"], list) else [prediction["label"]]


def _rank_labels(
    logits: torch.Tensor, config: PreTrainedConfig, top_k: int | None, threshold: float | None
) -> list[list[Prediction]]:
    scores, label_ids = compute_probabilities(logits, config).sort(dim=1, descending=True, stable=True)
    rankings = []
    for row_label_ids, row_scores in zip(label_ids[:, :top_k].tolist(), scores[:, :top_k].tolist(), strict=True):
        ranking = []
        for label_id, score in zip(row_label_ids, row_scores, strict=True):
            if score >= (threshold or 0):
                ranking.append({"label": config.id2label[label_id], "score": score})
        rankings.append(ranking)
    return rankings


def _remove_word(document: Document, word: str) -> Document:
    texts = {field: unicodedata.normalize("NFKC", get_document_text(document, field)) for field in _TEXT_FIELDS}
    pattern = regex.compile(rf"(?fi)(?<![{WORD_CHARACTERS}]){regex.escape(word)}(?![{WORD_CHARACTERS}])")
    if not any(map(pattern.search, texts.values())):  # the script has no spaces between words
        pattern = regex.compile(regex.escape(word))
    return {**document, **{field: pattern.sub("", text) for field, text in texts.items()}}


def explain_prediction(
    document: Document, compute_logits: Callable[[list[Document]], torch.Tensor], input_fields: list[str]
) -> dict[str, Any]:
    """Attribute the most probable label to words and to images, by how much its logit drops when each is removed.

    Args:
        document: A document with normalized keys.
        compute_logits: Maps B documents to logits of shape (B, num_labels).
        input_fields: The fields that the model reads.

    Returns:
        `words`, in descending order of attribution, and `image_share`, the images' fraction of it, from 0 to 1.
    """
    text_fields = [field for field in _TEXT_FIELDS if field in input_fields]
    label_id = int(compute_logits([document])[0].argmax())

    def compute_centered_logits(documents: list[Document]) -> torch.Tensor:
        logits = compute_logits(documents).float().cpu()
        return logits[:, label_id] - logits.mean(1)

    text = " ".join(get_document_text(document, field) for field in text_fields)
    words = list(dict.fromkeys(split_document_words(text)))[:_MAX_CANDIDATE_WORDS]
    if words:
        word_logits = compute_centered_logits([{text_fields[-1]: word} for word in words])
        words = [words[index] for index in word_logits.argsort(descending=True)[:_MAX_OCCLUDED_WORDS].tolist()]

    without_images = {**document, "images": []}
    without_text = {"images": document.get("images")}
    without_each_word = [_remove_word(document, word) for word in words]
    logits = compute_centered_logits([document, without_images, without_text, *without_each_word])
    image_attribution, text_attribution, *word_attributions = (logits[0] - logits[1:]).clamp(min=0).tolist()
    top_words = sorted(zip(word_attributions, words, strict=True), reverse=True)[:_MAX_REPORTED_WORDS]
    return {
        "words": [word for attribution, word in top_words if attribution > _MIN_WORD_ATTRIBUTION],
        "image_share": round(image_attribution / max(image_attribution + text_attribution, 1e-3), 3),
    }


class DocumentClassificationPipeline(BasePipeline):
    """Classifies documents from their title, text and images."""

    def __call__(
        self, inputs: Document | str | Iterable[Document | str], batch_size: int | None = None, **options: Any
    ) -> Any:
        """Classify one document or several.

        Args:
            inputs: A text, a dict with any of "id", "title", "text" and "images", or an iterable of those.
            batch_size: The number of documents that are processed together.
            **options: `top_k=N` returns a list of the N most probable labels for each document, and `top_k=None` a
                list of all. `threshold=P` omits the labels whose probability is below P. `explain=True` adds the
                `words` and `image_share` of `explain_prediction` to the most probable label.

        Returns:
            A dict with `id`, `label` and `score`, or a list of them for an iterable.
        """
        if isinstance(inputs, Mapping | str):
            return self([inputs], **options)[0]
        if isinstance(inputs, list | tuple):  # a dataset may have any other columns
            self._validate_document_keys(inputs)
        _, _, call_options = self._sanitize_parameters(**options)
        options = self._postprocess_params | call_options
        batches = batched(inputs, batch_size or self._batch_size or _DEFAULT_BATCH_SIZE, strict=False)
        return [result for batch in batches for result in self.run_single(batch, {}, {}, options)]

    @override
    def _sanitize_parameters(self, **keywords: Any) -> tuple[dict[str, Any], ...]:
        validate_choices(keywords, ["top_k", "threshold", "explain"], "keyword")
        if keywords.get("top_k") is not None and keywords["top_k"] < 1:
            raise ValueError(f"top_k must be 1 or more, not {keywords['top_k']}")
        if not 0 <= (keywords.get("threshold") or 0) <= 1:
            raise ValueError(f"threshold is a probability, from 0 to 1, and not {keywords['threshold']}")
        return {}, {}, keywords

    @override
    def preprocess(self, batch: Iterable[Document | str]) -> dict[str, Any]:
        return {"documents": [as_document(value, self.model.config.data_columns) for value in batch]}

    @override
    def forward(self, model_inputs: dict[str, Any]) -> dict[str, Any]:
        # `Pipeline.forward` would copy every array and tensor in the documents to the device.
        return self._forward(model_inputs)

    @override
    def _forward(self, model_inputs: dict[str, Any]) -> dict[str, Any]:
        return model_inputs | {"logits": self._compute_logits(model_inputs["documents"])}

    @override
    def postprocess(self, model_outputs: dict[str, Any], threshold: float | None = None, **options: Any) -> list[Any]:
        logits, config = model_outputs["logits"], self.model.config
        returns_rankings = "top_k" in options
        if returns_rankings:
            rankings = _rank_labels(logits, config, options["top_k"], threshold)
        else:
            rankings = [[prediction] for prediction in decode_labels(logits, config, threshold)]
        results = []
        for document, ranking in zip(model_outputs["documents"], rankings, strict=True):
            predictions = [{"id": document.get("id")} | prediction for prediction in ranking]
            if options.get("explain") and predictions:
                predictions[0] |= explain_prediction(document, self._compute_logits, self.processor.fields)
            results.append(predictions if returns_rankings else predictions[0])
        return results

    @cached_property
    def _frozen_encoders(self) -> dict[str, FrozenEncoder]:
        return {name: self.model.get_frozen_encoder(name, cache_texts=False) for name in self.model.frozen}

    def _validate_document_keys(self, documents: Iterable[Document | str]) -> None:
        training_columns = map(normalize_field_name, self.model.config.data_columns.values())
        accepted_keys = [*_ACCEPTED_KEYS, *training_columns]
        for document in documents:
            if isinstance(document, Mapping):
                validate_choices(map(normalize_field_name, document), accepted_keys, "key")

    def _compute_logits(self, documents: list[Document]) -> torch.Tensor:
        table, image_indices = self.processor.index_images((document.get("images"), "") for document in documents)
        corpus = Corpus(self.processor, lambda rows: [documents[row] for row in rows], table, image_indices)
        self.model.encode_corpus(corpus, self._frozen_encoders)
        return self.model.compute_logits(corpus, torch.arange(len(corpus)))

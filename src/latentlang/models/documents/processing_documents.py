"""The processor that converts documents to tensors, and the `Corpus` that holds a processed dataset."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, override

import torch
from transformers import BatchFeature, PreTrainedTokenizerBase

from latentlang.image_io.loading import to_image_list
from latentlang.image_io.sources import ImageTable
from latentlang.image_io.transforms import ImageTransform
from latentlang.models.common.layers import pad_sequences
from latentlang.models.common.processing_base import BaseProcessor
from latentlang.utils.validation import DOCUMENT_FIELDS, is_missing, match_field_names

from .configuration_documents import MAX_TITLE_TOKENS
from .text_encoding import TermBatch, hash_ngrams, hash_words, split_document_words

MAX_CHARACTERS = 2_000_000
DOCUMENT_BATCH_SIZE = 2000
# No tokenizer averages more characters for a token, so a long text can be truncated before it is tokenized.
_MAX_CHARACTERS_PER_TOKEN = 32

Document = Mapping[str, Any]  # with any of the keys "id", "title", "text" and "images"


def as_document(value: Document | str, data_columns: Mapping[str, str] | None = None) -> Document:
    """Normalize a document's keys, which accept the same aliases as a file's column names.

    Args:
        value: A mapping, or the text of a document.
        data_columns: For each field, its column in the model's training data, which is accepted as a key too.

    Returns:
        A mapping with any of the keys "id", "title", "text" and "images".
    """
    if isinstance(value, str):
        return {"text": value}
    keys = list(value) if isinstance(value, Mapping) else []
    keys_by_field = {name: match_field_names(name, keys) for name in ("id", *DOCUMENT_FIELDS)}
    for name, column in (data_columns or {}).items():
        if name in keys_by_field and not keys_by_field[name]:
            keys_by_field[name] = match_field_names(column, keys)
    document = {name: value[matches[-1]] for name, matches in keys_by_field.items() if matches}
    if not document.keys() & DOCUMENT_FIELDS:
        raise ValueError('Expected a text, or a dict with any of "title", "text" and "images"')
    return document


def get_document_text(document: Document, field_name: str) -> str:
    """Read a text field of at most `MAX_CHARACTERS` characters.

    Args:
        document: The document.
        field_name: "title" or "text".

    Returns:
        The value without surrounding whitespace, or an empty string if it is missing.
    """
    text = "" if is_missing(document.get(field_name)) else str(document[field_name])
    if len(text) > MAX_CHARACTERS:
        raise ValueError(
            f"the {field_name} has {len(text):,} characters, which exceeds the limit of {MAX_CHARACTERS:,}"
        )
    return text.strip()


class DocumentProcessor(BaseProcessor):
    """Converts documents to the inputs of a `DocumentModel`.

    Args:
        tokenizer: The tokenizer that produces `input_ids`.
        fields: The fields of a document that the model reads.
        outputs: The encodings of the text to produce: any of "words", "ngrams" and "tokens".
        image_size: The side length to which images are resized, in pixels.
        max_images: The maximum number of images of a document.
        max_tokens: The maximum number of tokens of a text.
        prefix: The prompt of a passage encoder. Unless it is `None`, the title and text are tokenized as one passage.
        fit: How an image is made square: "pad", "crop" or "stretch".
        resample: The PIL resampling filter.
        ngram_characters: The number of leading characters from which n-grams are extracted.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        fields: Sequence[str] = ("title", "text"),
        outputs: Sequence[str] = ("words",),
        image_size: int = 224,
        max_images: int = 4,
        max_tokens: int = 300,
        prefix: str | None = None,
        fit: str = "pad",
        resample: int = 2,
        ngram_characters: int = 2000,
    ) -> None:
        super().__init__(tokenizer)
        # These attribute names are the keys of processor_config.json.
        self.fields = list(fields)
        self.outputs = list(outputs)
        self.image_size = image_size
        self.max_images = max_images
        self.max_tokens = max_tokens
        self.prefix = prefix
        self.fit = fit
        self.resample = resample
        self.ngram_characters = ngram_characters

    @property
    @override
    def framing(self) -> ImageTransform:
        return ImageTransform(self.image_size, fit=self.fit, resample=self.resample)

    def __call__(self, documents: Document | Sequence[Document], return_tensors: str = "pt") -> BatchFeature:
        """Process a batch of documents.

        Args:
            documents: One document, or B of them.
            return_tensors: The tensor type of the result.

        Returns:
            The tensors of `encode_text`, `pixel_values` (N, 3, H, W) of the distinct images, and `images` (B, M), which
            indexes `pixel_values` and is padded with -1.
        """
        batch = [documents] if isinstance(documents, Mapping) else documents
        batch = [as_document(document) for document in batch]
        table, image_indices = self.index_images((document.get("images"), "") for document in batch)
        inputs = self.encode_text(batch) | {"images": image_indices, "pixel_values": self.load_pixel_values(table)}
        return BatchFeature(inputs, tensor_type=return_tensors)

    def index_images(self, cells: Iterable[tuple[Any, str]]) -> tuple[ImageTable, torch.Tensor]:
        """Collect the distinct images that the model reads, without decoding them.

        Args:
            cells: For each of B documents, its "images" value and its origin, which error messages name.

        Returns:
            The table of distinct images, and each document's indices into it, of shape (B, M), padded with -1.
        """
        table = ImageTable()
        image_indices = []
        for cell, origin in cells:
            sources = to_image_list(cell) if "images" in self.fields else []
            sources = [source for source in sources if not is_missing(source)]
            image_indices.append(table.add_images(sources[: self.max_images], origin))
        return table, pad_sequences(image_indices, -1)

    def encode_text(self, documents: Sequence[Document], forms: list[str] | None = None) -> dict[str, torch.Tensor]:
        """Encode the titles and texts of documents.

        Args:
            documents: B documents with normalized keys.
            forms: The encodings to produce. The default is `outputs`.

        Returns:
            For "words" and "ngrams", the concatenated hashes under that key, and their counts (B,) under
            `words_lengths` and `ngrams_lengths`. For "tokens", `input_ids` (B, T) and, without a `prefix`,
            `token_type_ids` (B, T), both padded with -1.
        """
        forms = self.outputs if forms is None else forms
        titles = self._get_field_texts(documents, "title")
        texts = self._get_field_texts(documents, "text")
        inputs = {}
        if "words" in forms or "ngrams" in forms:
            word_lists = [split_document_words(f"{title}\n{text}") for title, text in zip(titles, texts, strict=True)]
            if "words" in forms:
                hashes = [hash_words(words) for words in word_lists]
                inputs["words"], inputs["words_lengths"] = TermBatch.from_documents(hashes)
            if "ngrams" in forms:
                hashes = [hash_ngrams(words, self.ngram_characters) for words in word_lists]
                inputs["ngrams"], inputs["ngrams_lengths"] = TermBatch.from_documents(hashes)
        if "tokens" in forms:
            tokenize = self._tokenize_segments if self.prefix is None else self._tokenize_passages
            inputs |= tokenize(titles, texts)
        return inputs

    def _get_field_texts(self, documents: Sequence[Document], field_name: str) -> list[str]:
        if field_name not in self.fields:
            return [""] * len(documents)
        return [get_document_text(document, field_name) for document in documents]

    def _tokenize_passages(self, titles: list[str], texts: list[str]) -> dict[str, torch.Tensor]:
        max_characters = self.max_tokens * _MAX_CHARACTERS_PER_TOKEN
        passages = []
        for title, text in zip(titles, texts, strict=True):
            passage = ". ".join(filter(None, (title, text))) or "."
            passages.append(f"{self.prefix}{passage[:max_characters]}")
        encoding = self.tokenizer(passages, split_special_tokens=True, truncation=True, max_length=self.max_tokens)
        return {"input_ids": pad_sequences(encoding["input_ids"], -1)}

    def _tokenize_segments(self, titles: list[str], texts: list[str]) -> dict[str, torch.Tensor]:
        """Return the ids of `[CLS] title [SEP]` as the first segment, and of `text [SEP]` as the second."""
        cls_token_id, *_, sep_token_id = self.tokenizer("")["input_ids"]
        all_title_ids = self._tokenize_truncated(titles, MAX_TITLE_TOKENS)
        all_text_ids = self._tokenize_truncated(texts, self.max_tokens)
        input_ids, token_type_ids = [], []
        for title_ids, text_ids in zip(all_title_ids, all_text_ids, strict=True):
            first_segment = [cls_token_id, *title_ids, sep_token_id]
            second_segment = [*text_ids, sep_token_id] if text_ids else []
            input_ids.append(first_segment + second_segment)
            token_type_ids.append([0] * len(first_segment) + [1] * len(second_segment))
        return {"input_ids": pad_sequences(input_ids, -1), "token_type_ids": pad_sequences(token_type_ids, -1)}

    def _tokenize_truncated(self, texts: list[str], max_length: int) -> list[list[int]]:
        truncated_texts = [text[: max_length * _MAX_CHARACTERS_PER_TOKEN] for text in texts]
        encoding = self.tokenizer(
            truncated_texts, add_special_tokens=False, split_special_tokens=True, truncation=True, max_length=max_length
        )
        return encoding["input_ids"]


@dataclass
class Corpus:
    """B processed documents, with the features that frozen encoders have computed so far.

    Args:
        processor: The processor that encodes the texts.
        get_documents: Maps row indices to documents. They are built on demand, or all would be in memory twice.
        table: The distinct images.
        images: Each document's indices into `table`, of shape (B, M), padded with -1.
        label_ids: Of shape (B, L), padded with -1.
        keys: A hash of each document, of shape (B,).
        text_keys: A hash of each document's title and text, of shape (B,).
        groups: Of shape (B,), equal for documents that share a text or an image.
        parts: The sketches of the texts and images, as uint8 rows, by kind.
        features: For each frozen encoder, a CPU tensor with a row for each text or each distinct image.
    """

    processor: DocumentProcessor
    get_documents: Callable[[Iterable[int]], list[Document]]
    table: ImageTable
    images: torch.Tensor
    label_ids: torch.Tensor | None = None
    keys: torch.Tensor | None = None
    text_keys: torch.Tensor | None = None
    groups: torch.Tensor | None = None
    parts: dict[str, torch.Tensor] = field(default_factory=dict)
    features: dict[str, torch.Tensor] = field(default_factory=dict)

    def __len__(self) -> int:
        """Return the number of documents."""
        return len(self.images)

    def encode_text(self, rows: torch.Tensor, forms: list[str]) -> dict[str, torch.Tensor]:
        """Encode the titles and texts of some documents.

        Args:
            rows: The documents' indices, of shape (R,).
            forms: The encodings to produce.

        Returns:
            The tensors of `DocumentProcessor.encode_text`.
        """
        return self.processor.encode_text(self.get_documents(rows.tolist()), forms)

    def iter_text_batches(self, form: str) -> Iterator[dict[str, torch.Tensor]]:
        """Encode all titles and texts, in batches of `DOCUMENT_BATCH_SIZE`.

        Args:
            form: "words", "ngrams" or "tokens".

        Yields:
            The tensors of `DocumentProcessor.encode_text` for each batch.
        """
        for rows in torch.arange(len(self)).split(DOCUMENT_BATCH_SIZE):
            yield self.encode_text(rows, [form])

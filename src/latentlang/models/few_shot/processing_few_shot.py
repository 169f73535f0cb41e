"""Conversion of images and descriptions to model inputs, and of model outputs to prediction dicts."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, Self, override

import torch
from torch.nn import functional as F
from transformers import PreTrainedTokenizerFast, ProcessorMixin

from latentlang.image_io.autocrop import AutoCropTransform
from latentlang.image_io.color import WHITE, Color
from latentlang.image_io.sources import ImageSource, ImageTable
from latentlang.image_io.transforms import ImageTransform
from latentlang.models.common.layers import pad_sequences
from latentlang.models.common.processing_base import BaseProcessor
from latentlang.models.common.tokenization import (
    FULL_STOPS,
    PAD_TOKEN_ID,
    UNK_TOKEN_ID,
    create_word_splitter,
    split_words,
    train_word_tokenizer,
)

from .abstention import ABSTENTION_MESSAGES, AbstentionReason, ScoreOutput
from .collation import StandaloneEpisodeProcessor
from .concept import Concept
from .configuration_few_shot import ConceptConfig
from .requests import ConceptRequest

_MAX_DESCRIPTION_WORDS = 256
_MAX_LISTED_WORDS = 60  # of the vocabulary, in an error message
# Descriptions count as free text if a larger fraction of them contains a trigram that occurs in no other.
_MAX_NOVEL_FRACTION = 0.02
_MIN_TEMPLATE_DESCRIPTIONS = 50


class EpisodeProcessor(BaseProcessor, StandaloneEpisodeProcessor):
    """Base class of the few-shot processors. It reads every image format of the package, and each image once.

    A subclass implements `validate_description`, `encode_descriptions` and `decode_descriptions`.
    """

    @override
    def validate_episode(self, episode: Mapping[str, Any], description: str | None) -> None:
        request = ConceptRequest.from_inputs(episode.get("support"), episode.get("negatives"), description)
        if any(annotation.box for annotation in request.annotations):
            raise ValueError("A processor does not accept examples with a box. Pass them to the pipeline or a Library")

    @override
    def load_images(self, sources: Sequence[ImageSource]) -> tuple[torch.Tensor, list[int]]:
        table = ImageTable()
        indices = table.add_images(sources)
        return self.load_pixel_values(table), indices


class ConceptProcessor(EpisodeProcessor):
    """Processor for a model whose vocabulary is the words of its training descriptions.

    The tokenizer discards case, spacing and the final full stop. `spellings`, `unspaced` and `ending` restore them, so
    that decoded descriptions look like the training descriptions.

    Args:
        tokenizer: A word-level tokenizer.
        image_size: Side length of the square model input, in pixels.
        background: RGB color for padding and for transparent pixels.
        spellings: The most frequent surface form of each token, where it differs from the token.
        unspaced: Token bigrams, as "first second", that are written without a space.
        ending: The final punctuation of decoded descriptions.
        form: The template that user descriptions must match, or `None` to accept any word order.
        object_size: Object size in the training images, if they show small objects on a plain background. Enables
            `AutoCropTransform`.
        training_side: Side length of the training images, if it exceeds `image_size`. No margin is cropped up to it.
    """

    is_standalone = True

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerFast,
        image_size: int = 64,
        background: Sequence[int] = WHITE,
        spellings: dict[str, str] | None = None,
        unspaced: Sequence[str] = (),
        ending: str = "",
        form: dict[str, Any] | None = None,
        object_size: float | None = None,
        training_side: int | None = None,
    ) -> None:
        super().__init__(tokenizer)
        self.image_size = image_size
        self.background = list(background)
        self.spellings = spellings or {}
        self.unspaced = list(unspaced)
        self.ending = ending
        self.form = form
        self.object_size = object_size
        self.training_side = training_side
        self._unspaced_bigrams = set(unspaced)

    @classmethod
    def from_descriptions(cls, descriptions: Iterable[str], **settings: Any) -> Self:
        """Learn the vocabulary, spelling conventions and template of a set of descriptions.

        Args:
            descriptions: The training descriptions. Duplicates are ignored.
            **settings: `image_size`, `background` and `object_size`.

        Returns:
            A new processor.
        """
        texts = sorted(set(descriptions))
        splitter = create_word_splitter()
        # Descriptions that differ only in case or spacing count once.
        text_by_words = {tuple(split_words(splitter, text)): text for text in texts}
        tokenizer = train_word_tokenizer(text_by_words.values())
        template = _DescriptionTemplate.fit({text: list(words) for words, text in text_by_words.items()})
        form = template.to_dict() if template else None
        return cls(tokenizer, form=form, **_infer_spelling_conventions(tokenizer, texts), **settings)

    @classmethod
    def create_for_model(cls, config: ConceptConfig, descriptions: Iterable[str], background: Color) -> Self:
        """Create the processor of a new model, and set `vocab_size` and `max_words` in its config.

        Args:
            config: The model's config, which is modified in place.
            descriptions: The training descriptions.
            background: RGB color for padding and for transparent pixels.

        Returns:
            A new processor.
        """
        # A model that does not train on descriptions must not be saved with the user's vocabulary.
        texts = list(set(descriptions)) if config.learns_from_language else []
        processor = cls.from_descriptions(texts, image_size=config.image_size, background=background)
        if not config.speaks:
            processor.form = None
        config.vocab_size = len(processor.tokenizer)
        config.max_words = max(map(len, processor.tokenizer(texts or [""])["input_ids"]))
        return processor

    @property
    @override
    def framing(self) -> ImageTransform:
        if self.object_size:
            return AutoCropTransform(
                self.image_size, tuple(self.background), object_size=self.object_size, training_side=self.training_side
            )
        return ImageTransform(self.image_size, tuple(self.background))

    @override
    def validate_user_description(self, description: str) -> None:
        self.validate_description(description)
        if not self.form:
            return
        template = _DescriptionTemplate.from_dict(self.form)
        if cause := template.find_mismatch(split_words(self.tokenizer.backend_tokenizer, description)):
            raise ValueError(
                f"The model would misread {description!r:.200}: {cause}. "
                f"It was trained only on descriptions of the form {template.example!r}"
            )

    def validate_description(self, description: str, require_known_words: bool = True) -> None:
        """Raise `ValueError` if a description cannot be tokenized.

        Args:
            description: A description from a user or a dataset.
            require_known_words: Whether to reject an empty description and out-of-vocabulary words. The length limit
                always applies.
        """
        words = split_words(self.tokenizer.backend_tokenizer, description)
        if len(words) > _MAX_DESCRIPTION_WORDS:
            raise ValueError(f"A description of {len(words)} words exceeds the limit of {_MAX_DESCRIPTION_WORDS}")
        if not require_known_words:
            return
        if not words:
            raise ValueError("The description is empty")
        token_ids = self.tokenizer.convert_tokens_to_ids(words)
        unknown_words = dict.fromkeys(
            word for word, token_id in zip(words, token_ids, strict=True) if token_id == UNK_TOKEN_ID
        )
        if unknown_words:
            known_words = self.tokenizer.convert_ids_to_tokens(list(range(UNK_TOKEN_ID + 1, len(self.tokenizer))))
            listed_words = " ".join(sorted(known_words[:_MAX_LISTED_WORDS]))
            ellipsis = " ..." if len(known_words) > _MAX_LISTED_WORDS else ""
            raise ValueError(
                f"The model does not know {', '.join(map(repr, unknown_words))}. "
                f"Its vocabulary is: {listed_words}{ellipsis}"
            )

    def encode_descriptions(self, descriptions: Sequence[str]) -> torch.Tensor:
        """Tokenize descriptions.

        Args:
            descriptions: The texts to tokenize.

        Returns:
            Token ids of shape (descriptions, tokens). Each row runs from `<s>` to `</s>`, followed by padding.
        """
        return pad_sequences(self.tokenizer(list(descriptions))["input_ids"], PAD_TOKEN_ID)

    def decode_descriptions(self, input_ids: torch.Tensor) -> list[str]:
        """Convert token ids to text, with the case, spacing and punctuation of the training descriptions.

        Args:
            input_ids: Token ids of shape (descriptions, tokens). Special tokens are skipped.

        Returns:
            One text for each row.
        """
        texts = []
        for row in input_ids.tolist():
            words = self.tokenizer.convert_ids_to_tokens([token_id for token_id in row if token_id > UNK_TOKEN_ID])
            text = ""
            for previous_word, word in pairwise(["", *words]):
                separator = "" if f"{previous_word} {word}" in self._unspaced_bigrams else " "
                text += separator + self.spellings.get(word, word)
            texts.append((text + self.ending).strip())
        return texts


def _infer_spelling_conventions(tokenizer: PreTrainedTokenizerFast, texts: list[str]) -> dict[str, Any]:
    """Return the `spellings`, `unspaced` and `ending` arguments of `ConceptProcessor`, by majority vote in `texts`."""
    spelling_counts: dict[str, Counter[str]] = defaultdict(Counter)
    unspaced_votes: Counter[str] = Counter()
    ending_counts: Counter[str] = Counter()
    for text, encoding in zip(texts, tokenizer.backend_tokenizer.encode_batch(texts), strict=True):
        word_spans = list(zip(encoding.tokens, encoding.offsets, strict=True))[1:-1]
        for word, (start, stop) in word_spans:
            spelling_counts[word][text[start:stop]] += 1
        for (first_word, (_, first_stop)), (second_word, (second_start, _)) in pairwise(word_spans):
            unspaced_votes[f"{first_word} {second_word}"] += 1 if second_start <= first_stop else -1
        ending_start = len(text.rstrip(FULL_STOPS).rstrip())
        ending_counts[text[ending_start:]] += 1
    spellings = {word: counts.most_common(1)[0][0] for word, counts in spelling_counts.items()}
    return {
        "spellings": {word: spelling for word, spelling in spellings.items() if spelling != word},
        "unspaced": sorted(bigram for bigram, votes in unspaced_votes.items() if votes > 0),
        "ending": max(ending_counts, key=ending_counts.__getitem__, default=""),
    }


@dataclass
class _DescriptionTemplate:
    """The word sequences of templated training descriptions. The model misinterprets any other word order.

    Attributes:
        trigrams: Every word trigram of the training descriptions.
        max_word_counts: The maximum count of a word in one description, where that is above 1.
        min_length: The word count of the shortest description.
        example: A description of median length.
    """

    trigrams: list[str]
    max_word_counts: dict[str, int]
    min_length: int
    example: str

    @classmethod
    def fit(cls, words_by_text: dict[str, list[str]]) -> Self | None:
        """Return the template of the distinct descriptions, or `None` if they are free text or too few."""
        trigram_sets = [_extract_trigrams(words) for words in words_by_text.values()]
        trigram_counts = Counter(chain.from_iterable(trigram_sets))
        unique_trigrams = {trigram for trigram, count in trigram_counts.items() if count == 1}
        novel_count = sum(not unique_trigrams.isdisjoint(trigrams) for trigrams in trigram_sets)
        if len(words_by_text) < _MIN_TEMPLATE_DESCRIPTIONS or novel_count > _MAX_NOVEL_FRACTION * len(words_by_text):
            return None
        max_word_counts: Counter[str] = Counter()
        for words in words_by_text.values():
            max_word_counts |= Counter(words)
        texts_by_length = sorted(words_by_text, key=lambda text: len(words_by_text[text]))
        return cls(
            trigrams=sorted(trigram_counts),
            max_word_counts={word: count for word, count in max_word_counts.items() if count > 1},
            min_length=len(words_by_text[texts_by_length[0]]),
            example=texts_by_length[len(texts_by_length) // 2],
        )

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        return cls(values["trigrams"], values["repeats"], values["shortest"], values["example"])

    def to_dict(self) -> dict[str, Any]:
        """Return the value of `form` in `processor_config.json`."""
        return {
            "trigrams": self.trigrams,
            "repeats": self.max_word_counts,
            "shortest": self.min_length,
            "example": self.example,
        }

    def find_mismatch(self, words: list[str]) -> str | None:
        """Return why `words` do not follow the template, or `None` if they do."""
        known_trigrams = set(self.trigrams)
        for index in range(len(words)):
            trigram = ["<s>", *words, "</s>"][index : index + 3]
            if " ".join(trigram) not in known_trigrams:
                position = "starts with" if index == 0 else "ends with" if index == len(words) - 1 else "contains"
                return f"no training description {position} {' '.join(words[max(index - 1, 0) : index + 2])!r}"
        for word, count in Counter(words).items():
            if count > self.max_word_counts.get(word, 1):
                return f"no training description has {word!r} {count} times"
        return f"it has fewer than {self.min_length} words" if len(words) < self.min_length else None


def _extract_trigrams(words: list[str]) -> set[str]:
    tokens = ["<s>", *words, "</s>"]
    return {" ".join(tokens[start : start + 3]) for start in range(len(words))}


def format_predictions(
    output: ScoreOutput, concept: Concept, processor: ProcessorMixin, is_open_set: bool = False
) -> list[list[dict[str, Any]]]:
    """Convert logits to the prediction dicts that the pipeline returns.

    Args:
        output: Scores of shape (rows, queries).
        concept: The concept that produced `output`.
        processor: Decodes the concept's descriptions.
        is_open_set: Whether a query can belong to none of the classes, which gives it the label `None`.

    Returns:
        One list of query predictions for each row. If the rows are classes, a single list that chooses among them.
    """
    logits = output.logits.cpu()
    predictions = format_logits(
        logits, output.reasons, concept.description_ids, concept.class_names, processor, is_open_set
    )
    if concept.remarks:
        for prediction in chain.from_iterable(predictions):
            prediction |= concept.remarks
    if output.boxes is not None:
        _add_boxes(predictions, logits, output.boxes.cpu(), is_multiclass=bool(concept.class_names))
    return predictions


def format_logits(
    logits: torch.Tensor,
    reasons: torch.Tensor,
    description_ids: torch.Tensor | None,
    class_names: list[str] | None,
    processor: ProcessorMixin,
    is_open_set: bool = False,
) -> list[list[dict[str, Any]]]:
    """Compute the keys of `format_predictions` that need only the output of `forward`: all but remarks and boxes.

    Args:
        logits: Shape (rows, queries).
        reasons: The `AbstentionReason` of each logit.
        description_ids: Token ids of each row's description, of shape (rows, tokens).
        class_names: The class of each row, or `None` if the rows are binary concepts.
        processor: Decodes `description_ids`.
        is_open_set: As for `format_predictions`.

    Returns:
        Prediction dicts, nested as those of `format_predictions`.
    """
    logits, reasons = logits.cpu().double(), reasons.cpu()
    descriptions = [None] * len(logits) if description_ids is None else processor.decode_descriptions(description_ids)
    if class_names:
        predictions = [_format_class_predictions(logits, class_names, descriptions, is_open_set)]
        reasons = reasons.gather(0, logits.argmax(0, keepdim=True))
    else:
        predictions = [
            [{"label": score > 0.5, "score": score, "description": description} for score in scores]
            for scores, description in zip(logits.sigmoid().tolist(), descriptions, strict=True)
        ]

    negative_label = None if class_names else False
    for row, column in reasons.nonzero().tolist():
        predictions[row][column] |= {"label": negative_label} | format_abstention(int(reasons[row, column]))
    return predictions


def format_abstention(reason: int) -> dict[str, Any]:
    """Create the prediction dict of a model that abstains.

    Args:
        reason: An `AbstentionReason` other than `NONE`.

    Returns:
        A `score` of 0.5, no `description`, and the message of `reason`.
    """
    return {"score": 0.5, "description": None, "reason": ABSTENTION_MESSAGES[AbstentionReason(reason)]}


def compute_class_probabilities(logits: torch.Tensor, is_open_set: bool) -> torch.Tensor:
    """Apply a softmax over the classes and one extra "no class" outcome.

    Args:
        logits: Class logits of shape (classes, queries).
        is_open_set: Whether "no class" has the logit 0. Otherwise its probability is 0.

    Returns:
        Probabilities of shape (queries, classes + 1). The last column is "no class".
    """
    no_class_logit = 0 if is_open_set else -torch.inf
    return F.pad(logits, (0, 0, 0, 1), value=no_class_logit).softmax(0).T


def is_positive(prediction: Mapping[str, Any]) -> bool:
    """Test whether an image matches the concept, or one of its classes.

    Args:
        prediction: A prediction dict.

    Returns:
        Whether `label` is neither `False` nor `None`. A falsy class name, such as 0, is positive.
    """
    return prediction["label"] is not None and prediction["label"] is not False


def _format_class_predictions(
    logits: torch.Tensor, class_names: list[str], descriptions: list[Any], is_open_set: bool
) -> list[dict[str, Any]]:
    labels, descriptions = [*class_names, None], [*descriptions, None]
    probabilities = compute_class_probabilities(logits, is_open_set)
    return [
        {
            "label": labels[best_class],
            "score": scores[best_class],
            "description": descriptions[best_class],
            "scores": dict(zip(class_names, scores, strict=False)),
        }
        for best_class, scores in zip(probabilities.argmax(1).tolist(), probabilities.tolist(), strict=True)
    ]


def _add_boxes(
    predictions: list[list[dict[str, Any]]], logits: torch.Tensor, boxes: torch.Tensor, is_multiclass: bool
) -> None:
    """Set `box` in each positive prediction. One that is positive only by a label override gets the whole image."""
    if is_multiclass:
        logits, best_classes = logits.max(0, keepdim=True)
        boxes = boxes.take_along_dim(best_classes[..., None], 0)
    positive_mask = logits > 0
    positive_boxes = boxes[positive_mask].double().round(decimals=4)
    positive_boxes = positive_boxes.where(~positive_boxes.isnan(), positive_boxes.new_tensor([0, 0, 1, 1]))
    for (row, column), box in zip(positive_mask.nonzero().tolist(), positive_boxes.tolist(), strict=True):
        predictions[row][column]["box"] = box

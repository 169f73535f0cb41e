"""The configuration of the linear document classifier."""

from dataclasses import field
from typing import Literal, override

from huggingface_hub.dataclasses import strict

from latentlang.models.common.configuration_base import require_non_negative, require_positive
from latentlang.models.documents.configuration_documents import DocumentConfig

# The output of `DocumentProcessor` from which each text feature is computed.
TEXT_FORMS = {
    "ngrams": "ngrams",
    "bow": "words",
    "tfidf": "words",
    "sent2vec": "words",
    "bert": "tokens",
    "encoder": "tokens",
}


@strict
class LinearDocumentConfig(DocumentConfig):
    """Configuration of `LinearDocumentModel`.

    Args:
        text_features: The features of the title and text. "bert" is trained from scratch, and "encoder" is pretrained.
        image_features: The features of the images.
        encoder: The Hub id or directory of a transformers text encoder, but not an encoder-decoder such as T5. It uses
            the pooling, prompt and window of its sentence-transformers files, and an e5 model gets its prefix. A longer
            text is read in several windows, whose vectors are averaged.
        encoder_precision: With "auto", that encoder runs in bfloat16 where the hardware makes it fast.
        image_pooling: How the features of a document's images are combined. The paper uses "concatenate".
        feature_weights: The norm of each feature's block, by name, with a default of 1. With `None`, leave-one-out
            cross-validation selects them.
        svm_c: The SVM's inverse regularization strength.
        balance: With one label and at least three classes, a class's weight is its size to the power of `-balance`.
        label_names: Whether each class's name is one more training document.
        max_vocabulary: The maximum number of terms of each text feature.
        pretraining_steps: The number of gradient steps of "sent2vec" and "bert".
    """

    model_type = "latentlang-linear"
    adjustable_fields = None

    text_features: list[Literal["bow", "tfidf", "ngrams", "sent2vec", "bert", "encoder"]] = field(
        default_factory=lambda: ["bow"]
    )
    image_features: list[Literal["sift", "detector", "backbone", "colors"]] = field(default_factory=list)
    encoder: str = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    encoder_precision: Literal["auto", "float32"] = "float32"
    image_pooling: Literal["mean", "concatenate"] = "mean"
    feature_weights: dict[str, float | int] | None = field(default_factory=dict)
    svm_c: float | int = require_positive(default=1.0)
    balance: float | int = require_non_negative(default=0.0)
    label_names: bool = False
    max_vocabulary: int = require_positive(default=200_000)
    pretraining_steps: int = require_non_negative(default=500)

    def validate_features(self) -> None:
        """Reject a config in which no feature applies to `inputs`."""
        if not self.features and (self.text_features or self.image_features):
            raise ValueError(
                f"None of this model's features reads {', '.join(self.inputs)}. Set text_features or image_features"
            )

    @property
    def features(self) -> list[str]:
        """The names of the features that apply to `inputs`. With none, the model is the majority-class baseline."""
        text_features = self.text_features if {"title", "text"} & set(self.inputs) else []
        image_features = self.image_features if "images" in self.inputs else []
        return list(dict.fromkeys([*text_features, *image_features]))

    @property
    @override
    def base_models(self) -> list[str]:
        return [getattr(self, name) for name in ("encoder", "backbone", "detector") if name in self.features]

    @property
    @override
    def text_forms(self) -> list[str]:
        return sorted({TEXT_FORMS[name] for name in self.features if name in TEXT_FORMS})

    @property
    @override
    def tokenizer_name(self) -> str | None:
        return self.passage_encoder

    @property
    @override
    def passage_encoder(self) -> str | None:
        return self.encoder if "encoder" in self.features else None

    @property
    @override
    def used_inputs(self) -> list[str]:
        return [name for name in self.inputs if name != "images" or self.image_features]

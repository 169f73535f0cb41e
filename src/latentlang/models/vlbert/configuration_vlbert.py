"""The configuration of VL-BERT."""

from typing import Literal, override

from huggingface_hub.dataclasses import strict

from latentlang.models.common.configuration_base import require_positive
from latentlang.models.documents.configuration_documents import DocumentConfig


@strict
class VLBertConfig(DocumentConfig):
    """Configuration of `VLBertModel`.

    Args:
        bert: The Hub id or directory of a BERT.
        pretrained: Whether to use its weights and tokenizer. Otherwise only its sizes are used, and the vocabulary
            comes from the training text.
        bert_layers: The number of its first layers to keep. `None` keeps all.
        freeze_embeddings: Whether the word embeddings are frozen.
        backbone: The name of the frozen network that encodes the regions.
        regions: The number of detected boxes for each image.
        pooling: The input of the classification head: the state of [CLS], or the mean of all states, which learns
            much faster in a BERT of few layers.
        head_size: The size of the head's hidden layer.
    """

    model_type = "latentlang-vlbert"

    bert: str = "google-bert/bert-base-multilingual-uncased"
    pretrained: bool = True
    bert_layers: int | None = require_positive(default=None)
    freeze_embeddings: bool = False
    backbone: str = "timm/resnet50.a1_in1k"
    regions: int = require_positive(default=4)
    pooling: Literal["cls", "mean"] = "cls"
    head_size: int = require_positive(default=1024)

    @property
    @override
    def tokenizer_name(self) -> str | None:
        return self.bert if self.pretrained else None

    @property
    @override
    def base_models(self) -> list[str]:
        image_networks = [self.backbone, self.detector] if "images" in self.inputs else []
        return [name for name in (self.tokenizer_name, *image_networks) if name]

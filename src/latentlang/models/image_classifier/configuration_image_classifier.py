"""Configuration of an exported classifier."""

from dataclasses import field
from typing import Any, ClassVar, Literal

from huggingface_hub.dataclasses import strict

from latentlang.models.common.configuration_base import BaseConfig


@strict
class ClassifierConfig(BaseConfig):
    """Configuration of `ConceptClassifier`.

    Args:
        encoder_spec: Name, revision, width and preprocessing of the image-text encoder.
        precision: Precision of that encoder.
        cell_width: Width of a patch embedding.
        rules: For each classifier, the dtype and then the shape of each of its tensors.
        verdicts: For each output, the user's labels by the hex digest of the image.
    """

    model_type = "latentlang-classifier"
    task: ClassVar[str] = "image-classification"

    encoder_spec: dict[str, Any] | None = None
    precision: Literal["auto", "float32", "bfloat16", "int8"] = "auto"
    cell_width: int = 0
    rules: list[dict[str, list[Any]]] = field(default_factory=list)
    verdicts: list[dict[str, bool]] = field(default_factory=list)

    @property
    def has_classes(self) -> bool:
        """Whether there is one multiclass classifier, whose last label means that no class applies."""
        return self.problem_type == "single_label_classification"

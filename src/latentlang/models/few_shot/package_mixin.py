"""The members of `ConceptModel` that need the installed package, and are omitted from a model's generated code."""

import inspect
import os
import sys
from collections.abc import Callable
from typing import Any, ClassVar, override

import torch
from torch import nn
from transformers import Pipeline

from latentlang.cache.frozen_encoder import FrozenEncoder, compute_fingerprint
from latentlang.models.common.modeling_base import BaseModel, strip_local_path
from latentlang.models.common.saving import has_source, is_latentlang_class
from latentlang.pipelines.few_shot_concept import FewShotConceptPipeline
from latentlang.pipelines.standalone import StandaloneConceptPipeline

from .concept import Concept
from .processing_few_shot import ConceptProcessor


class ConceptPackageMixin(BaseModel):
    """Connects a `ConceptModel` to the package's pipeline, remote code, feature cache and concept files.

    Attributes:
        takes_boxes: Whether `induce` reads `Clues.boxes`.
        combines: Whether `induce` uses a description together with support images. Otherwise it replaces them.
        is_open_set: Whether the model reads class names, and can assign an image to none of the classes.
        requires_unbatched_induction: Whether `induce` sets `Concept.fitted` or `remarks`, which cannot be batched.
        accepts_read_only_features: Whether scoring never modifies features, so that they need not be copied.
        extraction_settings: The config fields, besides the backbone, on which `frozen_features` depends.
    """

    backbone: Any
    extract_features: Callable[..., torch.Tensor]
    pipeline_class = FewShotConceptPipeline
    processor_class: ClassVar[Any] = ConceptProcessor

    takes_boxes = False
    combines = False
    is_open_set = False
    requires_unbatched_induction = False
    accepts_read_only_features = False
    extraction_settings: tuple[str, ...] = ()

    # Saving.

    @override
    def post_init(self) -> None:
        super().post_init()
        self._backbone_layout = self._get_backbone_layout()

    def _get_backbone_layout(self) -> tuple[Any, ...]:
        """Return the backbone's class, spec and tensor shapes, which loading must reproduce from the config."""
        tensors = self.backbone.state_dict() if isinstance(self.backbone, nn.Module) else {}
        shapes = {key: tensor.shape for key, tensor in tensors.items()}
        return type(self.backbone), getattr(self.backbone, "spec", None), shapes

    @override
    def get_saved_pipeline_class(self) -> type[Pipeline]:
        is_standalone = self.pipeline_class is FewShotConceptPipeline and self.processor_class is ConceptProcessor
        return StandaloneConceptPipeline if is_standalone else self.pipeline_class

    @override
    def write_files(self, save_directory: str | os.PathLike[str], **kwargs: Any) -> None:
        if self._get_backbone_layout() != self._backbone_layout:
            raise ValueError(
                "model.backbone was replaced, so from_pretrained could not rebuild it from the config. "
                "Set the config's backbone to a timm name, or to the Hub id or directory of a transformers model"
            )
        super().write_files(save_directory, **kwargs)

    # Compatibility of cached features and saved concepts.

    @property
    def fingerprint_name(self) -> str:
        """The name that is hashed into the fingerprints of cached features and saved concepts."""
        return self.config.model_type

    def get_frozen_encoder(self) -> FrozenEncoder:
        """Wrap `extract_features` with the fingerprint under which its output is cached.

        Returns:
            The encoder. It has no fingerprint, and so no disk cache, unless the model has a frozen backbone.
        """
        if self.backbone is None or not self.backbone.frozen:
            return FrozenEncoder(self.extract_features)
        model_class, source_code = type(self), None
        # The source of a user's class is hashed too, because an edit can change its features.
        if not is_latentlang_class(model_class):
            if not has_source(model_class):
                return FrozenEncoder(self.extract_features)
            source_code = inspect.getsource(sys.modules[model_class.__module__])
        settings = {name: getattr(self.config, name) for name in self.extraction_settings}
        identity = [self.fingerprint_name, source_code, self.backbone.spec, settings]
        return FrozenEncoder(self.extract_features, compute_fingerprint(identity, self.backbone))

    @property
    def embedding_name(self) -> str:
        """The display name that a concept records as its `encoder_name`."""
        model_name = strip_local_path(self.name_or_path) if self.name_or_path else ""
        return f"{self.config.model_type} {model_name}".strip()

    def compute_embedding_fingerprint(self) -> str:
        """Hash everything on which `embed` depends. Two models can share a concept only if their hashes are equal.

        Returns:
            By default, a hash of `fingerprint_name` and of all tensors in the order of `state_dict`. Changing either
            one invalidates saved concepts.
        """
        return compute_fingerprint(self.fingerprint_name, self)

    def get_embedding_layout(self) -> str:
        """Identify the memory layout of an embedding, which can differ between models with the same fingerprint.

        Returns:
            The value of `Concept.layout`. Empty if there is only one layout.
        """
        return ""

    def get_annotation_embeddings(self, concept: Concept) -> torch.Tensor:
        """Convert a concept's stored embeddings to this model's layout.

        Args:
            concept: A concept with this model's fingerprint.

        Returns:
            Embeddings of shape (annotations, ...).
        """
        return concept.embeddings

"""A vision encoder with fitted concepts. This file is copied into each export, so it must not import latentlang."""

import os
from dataclasses import fields, is_dataclass
from typing import Any, ClassVar, override

import torch
from torch import nn
from torch.nn import functional as F
from transformers import AutoModel, ImageClassificationPipeline, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling, ImageClassifierOutput
from transformers.utils import can_return_tuple

from .configuration_image_classifier import ClassifierConfig, PrivateByDefaultMixin
from .scoring import (
    GRID_SIZE,
    FeatureBatch,
    LinearScorer,
    PriorScorer,
    VisionOutput,
    compand_statistics,
    pool_vision_output,
)

PIPELINE_BATCH_SIZE = 8  # transformers defaults to 1, which is slower


class FloatFeatures(FeatureBatch):
    """Features of N images that are not quantized, and are therefore differentiable.

    Args:
        output: The vision encoder's pooled output.
        patch_basis: The directions that patch embeddings are projected onto, of shape (patch_width, width).
    """

    def __init__(self, output: VisionOutput, patch_basis: torch.Tensor) -> None:
        self.embeddings = output.embeddings
        self.token_statistics = compand_statistics(output.token_statistics).flatten(1)
        self.patch_embeddings = output.embeddings[:, 1:] @ patch_basis.T

    @property
    @override
    def global_embeddings(self) -> torch.Tensor:
        return self.embeddings[:, 0]

    @property
    @override
    def has_statistics(self) -> torch.Tensor:
        return torch.ones_like(self.token_statistics[:, 0])

    @override
    def project_embeddings(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return F.linear(self.global_embeddings, weight, bias)

    @override
    def project_statistics(self, weight: torch.Tensor) -> torch.Tensor:
        return F.linear(self.token_statistics, weight)

    @override
    def compute_patch_scores(self, probes: torch.Tensor) -> torch.Tensor:
        return F.linear(self.patch_embeddings, probes).permute(2, 0, 1)


def flatten_scorer(scorer: Any, scorer_class: type = LinearScorer) -> dict[str, torch.Tensor]:
    """List the tensors of a scorer.

    Args:
        scorer: An instance of `scorer_class`. The fields that a subclass adds are omitted.
        scorer_class: `LinearScorer` or `PriorScorer`.

    Returns:
        The state dict of its `ScorerBuffers`, whose keys are attribute paths such as "prior_scorer.region_probes".
    """
    tensors: dict[str, torch.Tensor] = {}
    for scorer_field in fields(scorer_class):
        value = getattr(scorer, scorer_field.name)
        if is_dataclass(value):
            nested_tensors = flatten_scorer(value, PriorScorer)
            tensors |= {f"{scorer_field.name}.{name}": tensor for name, tensor in nested_tensors.items()}
        else:
            tensors[scorer_field.name] = value
    return tensors


class ScorerBuffers(nn.Module):
    """The tensors of a `LinearScorer`. They differ in scale by orders of magnitude, so they are not parameters.

    Args:
        shapes: The shape of each tensor of `flatten_scorer`.
    """

    def __init__(self, shapes: dict[str, list[int]]) -> None:
        super().__init__()
        self.prior_scorer = nn.Module()
        self.exclusion_scorer = nn.Module()
        for path, shape in shapes.items():
            module_name, _, name = path.rpartition(".")
            self.get_submodule(module_name).register_buffer(name, torch.zeros(shape))

    def build_scorer(self) -> LinearScorer:
        """Wrap the buffers on their current device.

        Returns:
            A float32 scorer.
        """

        def get_buffers(module: nn.Module) -> dict[str, Any]:
            return {
                name: buffer.float() for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
            }

        prior_scorers: dict[str, Any] = {
            name: PriorScorer(**get_buffers(module)) for name, module in self.named_children()
        }
        return LinearScorer(**get_buffers(self), **prior_scorers)


class ConceptClassifier(PrivateByDefaultMixin, PreTrainedModel):
    """A vision encoder whose logits are those of fitted concepts, plus those of a linear layer that starts at zero.

    Fine-tuning updates the encoder and that layer. The concepts are constant, and gradients pass through them.

    Args:
        config: The configuration.
    """

    config_class = ClassifierConfig
    main_input_name = "pixel_values"
    input_modalities = ("image",)
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _keep_in_fp32_modules_strict: ClassVar = ["scorers", "patch_basis", "classifier"]
    _auto_class = "AutoModelForImageClassification"
    patch_basis: torch.Tensor  # (patch_width, width): the directions that patch embeddings are projected onto

    def __init__(self, config: ClassifierConfig) -> None:
        super().__init__(config)
        self.vision_model = AutoModel.from_config(config.vision_config)
        if not hasattr(self.vision_model, "head"):
            self.visual_projection = nn.Linear(self.vision_model.config.hidden_size, config.embedding_width, bias=False)
        self.register_buffer("patch_basis", torch.zeros(config.patch_width, config.embedding_width))
        self.scorers = nn.ModuleList(map(ScorerBuffers, config.scorer_shapes))
        self.classifier = nn.Linear(config.embedding_width, config.num_labels)
        self.post_init()

    @can_return_tuple
    def forward(
        self, pixel_values: torch.Tensor, labels: torch.Tensor | None = None, output_hidden_states: bool = False
    ) -> ImageClassifierOutput:
        """Classify images.

        Args:
            pixel_values: The image processor's normalized output, of shape (N, 3, H, W).
            labels: For classes, indices of shape (N,). For binary concepts, zeros and ones of shape (N, num_labels),
                or of shape (N,) if there is one concept.
            output_hidden_states: Whether to return the input of the encoder's first block and each block's output.

        Returns:
            `logits` of shape (N, num_labels), which are the log odds of each concept, or of each class against no
            class. With `labels`, `loss` is the cross-entropy for classes, and the binary cross-entropy for concepts.
        """
        if not pixel_values.is_floating_point():
            raise ValueError(f"pixel_values must be the image processor's float output, got {pixel_values.dtype}")
        encoder_output = self._run_encoder(pixel_values)
        pooled_output = pool_vision_output(self, encoder_output, GRID_SIZE)
        with torch.autocast(pixel_values.device.type, enabled=False):  # the fitted terms are large, and mostly cancel
            logits = self._compute_logits(FloatFeatures(pooled_output, self.patch_basis.float()))
        return ImageClassifierOutput(
            loss=None if labels is None else self._compute_loss(logits, labels.to(logits.device)),
            logits=logits,
            hidden_states=encoder_output.hidden_states if output_hidden_states else None,
        )

    def _run_encoder(self, pixel_values: torch.Tensor) -> BaseModelOutputWithPooling:
        """Return what `pool_vision_output` reads.

        The tower's own `output_hidden_states` installs hooks that cannot be pickled, as a pipeline's workers require.
        """
        tower = self.vision_model
        tokens = tower.embeddings(pixel_values)
        hidden_states = [tower.pre_layrnorm(tokens) if hasattr(tower, "pre_layrnorm") else tokens]  # CLIP's spelling
        for block in tower.encoder.layers:
            hidden_states.append(block(hidden_states[-1], None))
        tokens = tower.post_layernorm(hidden_states[-1])
        return BaseModelOutputWithPooling(tokens, pooler_output=tokens[:, 0], hidden_states=tuple(hidden_states))

    def _compute_logits(self, features: FloatFeatures) -> torch.Tensor:
        config = self.config
        class_count = config.num_labels - 1 if config.has_classes else 1
        scorers = [buffers.build_scorer() for buffers in self.scorers]  # type: ignore[operator]
        log_odds = [scorer.compute_log_odds(features, class_count, config.class_output_count) for scorer in scorers]
        fitted_logits = F.pad(torch.cat(log_odds, 1), (0, int(config.has_classes)))
        # With components of unit variance, this layer learns at the same learning rate as the encoder.
        scaled_embeddings = config.embedding_width**0.5 * features.global_embeddings
        return fitted_logits + self.classifier(scaled_embeddings.to(self.classifier.weight.dtype))

    def _compute_loss(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        if self.config.has_classes:
            return F.cross_entropy(logits, labels)
        targets = labels[:, None] if labels.ndim == 1 else labels
        if targets.shape != logits.shape:
            raise ValueError(
                f"labels must have shape {tuple(logits.shape)}, with a 0 or a 1 for each concept in config.id2label, "
                f"got shape {tuple(labels.shape)}"
            )
        if ((targets < 0) | (targets > 1)).any():
            raise ValueError(f"labels of binary concepts must be from 0 to 1, got {labels.unique().tolist()}")
        return F.binary_cross_entropy_with_logits(logits, targets.to(logits.dtype))

    def save_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write the model as an ONNX graph from `pixel_values` to `logits`, for any batch size. Requires onnxscript.

        Args:
            path: The output file. Weights of over 2 GB go to a second file, whose name ends with ".data".
        """
        size = self.vision_model.config.image_size
        pixel_values = torch.zeros(2, 3, size, size, dtype=self.dtype, device=self.device)
        was_training = self.training
        try:
            program = torch.onnx.export(
                self.eval(),
                (pixel_values,),
                input_names=["pixel_values"],
                output_names=["logits"],
                dynamic_shapes=({0: "batch_size"},),
                verbose=False,
            )
        finally:
            self.train(was_training)
        assert program
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # they include stack traces, with local paths
        program.save(path, external_data=False)


def _collate_pixel_values(rows: list[Any]) -> dict[str, torch.Tensor]:
    return {"pixel_values": torch.cat([row["pixel_values"] for row in rows])}


class ClassifierPipeline(PrivateByDefaultMixin, ImageClassificationPipeline):
    """The `image-classification` pipeline of transformers, which here batches and pushes privately by default."""

    def __init__(self, *args: Any, batch_size: int | None = None, **kwargs: Any) -> None:
        super().__init__(*args, batch_size=batch_size or PIPELINE_BATCH_SIZE, **kwargs)

    @override
    def get_iterator(self, *args: Any, **kwargs: Any) -> Any:
        iterator = super().get_iterator(*args, **kwargs)
        # The base class collates batches with a closure, which cannot be pickled for a worker process.
        iterator.loader.loader.collate_fn = _collate_pixel_values
        return iterator

    @override
    def check_model_type(self, supported_models: Any) -> None:
        pass  # the base class accepts only the models of transformers

"""The base class of the few-shot models: embed images, induce a concept, and score images against it."""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import batched
from typing import Any, override

import torch
from torch import nn
from torch.nn import functional as F
from transformers import ProcessorMixin
from transformers.utils import ModelOutput

from latentlang.models.common.modeling_base import BaseModel, strip_local_path
from latentlang.models.common.pretrained import Backbone
from latentlang.models.common.tokenization import PAD_TOKEN_ID

from .abstention import MAX_SCALED_SHOTS, AbstentionHead, AbstentionReason, ScoreOutput
from .concept import Concept
from .configuration_few_shot import ConceptConfig
from .contrast import select_contrast_images
from .inputs import Clues, CollatedEpisodes, EmbeddingSet, EpisodeTensors, concatenate_episodes, validate_batch
from .package_mixin import ConceptPackageMixin

logger = logging.getLogger(__name__)

_EXTRACTION_BATCH_SIZE = 64
# The activations of larger batches do not fit in the CPU cache. Frozen backbones are pretrained, and so wider.
_TRAINABLE_BACKBONE_BATCH_SIZE = 32
_FROZEN_BACKBONE_CPU_BATCH_SIZE = 8
_INDEXING_BATCH_SIZE = 64  # episodes
_MAX_ABSTENTION_EPISODES = 1000
_MAX_BATCH_ELEMENTS = 2**24  # feature values that are copied to the model's device at a time


@dataclass
class ConceptOutput(ModelOutput):
    """The output of `ConceptModel.forward`.

    Attributes:
        loss: The scalar loss, if `labels` were passed.
        logits: Log odds that each query matches its episode's concept, of shape (episodes, queries).
        description_ids: Token ids of each episode's description, of shape (episodes, tokens).
        reasons: The `AbstentionReason` of each logit, of shape (episodes, queries). 0 where the model predicts.
        classification_loss: The binary cross-entropy of `logits`, if it is a term of `loss`.
        language_loss: The negative log likelihood of a gold description, before `config.language_weight` scales it.
        hidden_states: With `output_hidden_states`, one tensor: the image embeddings, of shape (images, ...).
    """

    loss: torch.Tensor | None = None
    logits: torch.Tensor | None = None
    description_ids: torch.Tensor | None = None
    reasons: torch.Tensor | None = None
    classification_loss: torch.Tensor | None = None
    language_loss: torch.Tensor | None = None
    hidden_states: tuple[torch.Tensor, ...] | None = None

    def replace(self, **changes: Any) -> ConceptOutput:
        """Copy the output. Assigning a field would append it to the tuple form, whose first item must be `loss`.

        Args:
            **changes: The fields to replace.

        Returns:
            An output of the same class.
        """
        return replace(self, **changes)


class ConceptModel(ConceptPackageMixin, BaseModel):
    """Base class of the few-shot classifiers.

    A subclass implements `induce` and `score`. docs/own-model.md lists the other methods that it can override.

    Args:
        config: The configuration. Without a `backbone_spec`, a new backbone is created, and its spec is stored there.

    Attributes:
        takes_negatives: Whether `induce` reads `Clues.negatives`.
        takes_without: Whether `induce` reads `Clues.without`.
        contrastive: Whether `loss` needs one image of every episode of the global batch, as negatives.
        index_buffer_names: The buffers that `fit_index` fills, with one row for each of `config.index_size` entries.
        training_progress: The `schedule` of a training step that is given none. `FewShotCallback` sets it.
        limits: The `AbstentionHead`, or `None` if the model never abstains.
        backbone: The image backbone, or `None`.
    """

    main_input_name = "pixel_values"
    input_modalities = ("image", "text")

    takes_negatives = False
    takes_without = False
    contrastive = False
    index_buffer_names: tuple[str, ...] = ()
    accepts_loss_kwargs = False  # the loss is a mean over the batch, whatever `num_items_in_batch`

    def __init__(self, config: ConceptConfig) -> None:
        super().__init__(config)
        self.training_progress: dict[str, Any] = {}
        self._has_input_statistics = bool(self.name_or_path)
        self.limits = AbstentionHead(config.trait_count) if config.trait_count else None
        self.backbone: Any = None
        if config.backbone_spec:
            self.backbone = Backbone(config.backbone_spec, config.freeze_backbone)
        elif config.backbone and config.has_backbone_weights:
            self._create_backbone()

    def _create_backbone(self) -> None:
        """Create the backbone that the config names, and store its spec there."""
        config = self.config
        self.backbone = Backbone.create(
            config.backbone, config.image_size, config.pretrained, config.freeze_backbone, config.backbone_stage
        )
        config.backbone = strip_local_path(config.backbone)
        config.backbone_spec = self.backbone.spec

    def forward(
        self,
        support: torch.Tensor,
        query: torch.Tensor,
        pixel_values: torch.Tensor | None = None,
        features: torch.Tensor | None = None,
        input_ids: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        description: torch.Tensor | None = None,
        *,
        concept: torch.Tensor | None = None,
        query_concepts: torch.Tensor | None = None,
        **kwargs: Any,
    ) -> ConceptOutput:
        """Classify the queries of a batch of episodes. In evaluation mode, `labels` and `input_ids` change no logit.

        Args:
            support: Indices of the support images, of shape (episodes, shots), padded with -1.
            query: Indices of the query images, of shape (episodes, queries).
            pixel_values: The uint8 images that the indices refer to, of shape (images, 3, height, width).
            features: The result of `extract_features`, as an alternative to `pixel_values`.
            input_ids: Token ids of the gold descriptions, of shape (episodes, tokens). They are targets of the loss.
            labels: 1 for a matching query and 0 otherwise, of shape (episodes, queries) or (episodes,).
            description: Token ids of the user's descriptions, which the model applies in place of its own.
            concept: The id of each episode's concept, of shape (episodes,). Only a contrastive `loss` reads it.
            query_concepts: Whether each episode's query may match each concept, of shape (episodes, concepts).
            **kwargs: The other options of `compute_output`, such as `oracle` and `return_dict`.

        Returns:
            `logits`, `description_ids` and `reasons` and, with `labels`, the losses. In training mode with `labels`,
            the output of `loss`.
        """
        episodes = self.prepare_episodes(support, query, pixel_values, features, input_ids, labels)
        if self.contrastive and self.training and concept is not None:
            negative_mask = None if query_concepts is None else ~query_concepts.T
            schedule = kwargs.get("schedule") or self.training_progress
            kwargs["schedule"] = select_contrast_images(episodes, concept, negative_mask) | schedule
        return self.compute_output(episodes, description=description, **kwargs)

    def prepare_episodes(
        self,
        support: torch.Tensor,
        query: torch.Tensor,
        pixel_values: torch.Tensor | None,
        features: torch.Tensor | None,
        input_ids: torch.Tensor | None,
        labels: torch.Tensor | None,
    ) -> EpisodeTensors:
        """Validate the tensors of a batch, and extract the frozen features of its images.

        Args:
            support: As for `forward`.
            query: As for `forward`.
            pixel_values: As for `forward`.
            features: As for `forward`.
            input_ids: As for `forward`.
            labels: As for `forward`.

        Returns:
            The batch, with `labels` of shape (episodes, queries).
        """
        if features is None:
            if pixel_values is None:
                raise ValueError("Pass pixel_values or features")
            with torch.autocast(self.device.type, enabled=False):
                features = self.extract_features(pixel_values)
        if labels is not None and labels.ndim == 1:
            labels = labels[:, None]
        episodes_class = EpisodeTensors if pixel_values is None else CollatedEpisodes
        return episodes_class(features, support, query, input_ids, labels)

    def compute_output(
        self,
        episodes: EpisodeTensors,
        *,
        description: torch.Tensor | None = None,
        oracle: bool = False,
        negatives: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        concept: torch.Tensor | None = None,
        query_concepts: torch.Tensor | None = None,
        schedule: dict[str, Any] | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> Any:
        """Compute the training loss in training mode with `labels`, and otherwise predict.

        Args:
            episodes: The result of `prepare_episodes`.
            description: Token ids of the user's descriptions, of shape (episodes, tokens).
            oracle: Whether to apply the gold descriptions in `episodes.input_ids`.
            negatives: Indices of the negative examples, of shape (episodes, negatives), padded with -1.
            attention_mask: 0 for each token of `input_ids`, or else of `description`, that is padding.
            concept: Not read. It is a key of a collated batch.
            query_concepts: Not read. It is a key of a collated batch.
            schedule: The step-dependent inputs of `loss`.
            output_hidden_states: Whether to return the image embeddings. By default, the config's value.
            return_dict: Whether to return a `ConceptOutput` instead of a tuple. By default, the config's value.

        Returns:
            The output of `forward`.
        """
        validate_batch(episodes, negatives, description)
        if attention_mask is not None and episodes.input_ids is not None:
            episodes = replace(episodes, input_ids=_apply_attention_mask(episodes.input_ids, attention_mask))
        elif attention_mask is not None and description is not None:
            description = _apply_attention_mask(description, attention_mask)
        if oracle and (episodes.input_ids is None or description is not None):
            raise ValueError("oracle=True needs the gold descriptions in input_ids, and takes no description")

        if self.training and episodes.labels is not None:
            if description is not None or negatives is not None:
                raise ValueError(
                    "Training reads neither description nor negatives. Pass gold descriptions as input_ids"
                )
            self._begin_step(episodes)
            output = self.loss(episodes, schedule or self.training_progress)
        else:
            inputs = replace(episodes, input_ids=episodes.input_ids if oracle else description, labels=None)
            with torch.set_grad_enabled(torch.is_grad_enabled() and episodes.labels is not None):
                output = self._compute_predictions(inputs, negatives)
            if episodes.labels is not None:
                output = self.add_evaluation_loss(output, episodes)

        if not (self.config.output_hidden_states if output_hidden_states is None else output_hidden_states):
            output = output.replace(hidden_states=None)
        elif output.hidden_states is None:
            output = output.replace(hidden_states=(self.represent(episodes.features),))
        return output if (self.config.return_dict if return_dict is None else return_dict) else output.to_tuple()

    def _begin_step(self, episodes: EpisodeTensors) -> None:
        """Do for any training loop what `latentlang.Trainer` does before its first step."""
        if isinstance(episodes, CollatedEpisodes) and not self._has_input_statistics:
            with torch.no_grad():
                self.fit_inputs(episodes)
            self._has_input_statistics = True
        if torch.is_grad_enabled():
            if self.limits:
                logger.warning("Training discards the model's abstention head. Only latentlang.Trainer fits a new one")
            self.discard_fitted_state()

    @torch.no_grad()
    def predict_episodes(self, episodes: EpisodeTensors, negatives: torch.Tensor | None = None) -> ConceptOutput:
        """Embed, induce and score, with autocast disabled.

        Args:
            episodes: The batch. Its `input_ids` are applied as the user's descriptions. Its `labels` are not read.
            negatives: Indices of the negative examples, of shape (episodes, negatives), padded with -1.

        Returns:
            `logits`, `description_ids`, `reasons` and `hidden_states`.
        """
        return self._compute_predictions(episodes, negatives)

    def _compute_predictions(self, episodes: EpisodeTensors, negatives: torch.Tensor | None) -> ConceptOutput:
        if negatives is None:
            negatives = episodes.support[:, :0]
        with torch.autocast(self.device.type, enabled=False):
            embeddings = self.represent(episodes.features)
            concept = self.induce_with_abstention(Clues(embeddings, episodes.support, negatives, episodes.input_ids))
            logits, reasons, _ = self.score_with_abstention(concept, embeddings[episodes.query])
        return ConceptOutput(None, logits, concept.description_ids, reasons, hidden_states=(embeddings,))

    def add_evaluation_loss(self, output: ConceptOutput, episodes: EpisodeTensors) -> ConceptOutput:
        """Add the loss of the model's own predictions. The default is their binary cross-entropy.

        Args:
            output: The predictions, with `hidden_states`.
            episodes: The batch, with `labels`.

        Returns:
            A copy of `output` with `loss` and its terms.
        """
        assert output.logits is not None and episodes.labels is not None
        loss = F.binary_cross_entropy_with_logits(output.logits, episodes.labels.float())
        return output.replace(loss=loss, classification_loss=loss)

    def loss(self, episodes: EpisodeTensors, schedule: dict[str, Any]) -> ConceptOutput:
        """Compute the training loss. The default is the binary cross-entropy of `score` on the queries.

        Args:
            episodes: A batch with `labels`.
            schedule: The Trainer's step-dependent inputs, such as random numbers. Empty outside the Trainer.

        Returns:
            The scalar `loss`, and `logits` of shape (episodes, queries).
        """
        assert episodes.labels is not None
        embeddings = self.represent(episodes.features)
        concept = self.induce(Clues(embeddings, episodes.support, negatives=episodes.support[:, :0]))
        logits = self.score(concept, embeddings[episodes.query]).float()
        loss = F.binary_cross_entropy_with_logits(logits, episodes.labels.float())
        return ConceptOutput(loss=loss, logits=logits, classification_loss=loss, hidden_states=(embeddings,))

    # Step 1: embed.

    def embed(self, pixel_values: torch.Tensor) -> torch.Tensor:
        """Compute image embeddings, which do not depend on any concept.

        Do not override this method. Override its two stages, `frozen_features` and `represent`.

        Args:
            pixel_values: uint8 images of shape (images, 3, height, width).

        Returns:
            Embeddings of shape (images, ...).
        """
        return self.represent(self.extract_features(pixel_values))

    def frozen_features(self, pixel_values: torch.Tensor) -> torch.Tensor:
        """Compute the stage of `embed` that training does not change, which runs once for each image.

        Args:
            pixel_values: uint8 images of shape (images, 3, height, width).

        Returns:
            Features of shape (images, ...). By default, the output of a frozen backbone, or else the pixels.
        """
        return self.pool_features(pixel_values) if self.config.freeze_backbone else pixel_values

    def represent(self, features: torch.Tensor) -> torch.Tensor:
        """Compute the trainable stage of `embed`.

        Args:
            features: The result of `frozen_features`, of shape (images, ...).

        Returns:
            Embeddings of shape (images, ...). By default, the backbone's output.
        """
        if self.config.freeze_backbone:
            return features
        batches = [features] if self.training else features.split(_TRAINABLE_BACKBONE_BATCH_SIZE)
        return torch.cat([self.pool_features(pixel_values) for pixel_values in batches])

    def pool_features(self, pixel_values: torch.Tensor) -> torch.Tensor:
        """Run the backbone, and reduce its output to one vector for each image.

        Args:
            pixel_values: uint8 images of shape (images, 3, height, width).

        Returns:
            Features of shape (images, width).
        """
        return self.backbone(pixel_values)[0]

    @torch.no_grad()
    def extract_features(self, pixel_values: torch.Tensor) -> torch.Tensor:
        """Validate images, and apply `frozen_features` to them in batches.

        Args:
            pixel_values: uint8 images of shape (images, 3, image_size, image_size), on any device.

        Returns:
            Features of shape (images, ...), on the model's device.
        """
        if self.config.feature_source == "authors":
            raise ValueError(
                "This model was trained on the L3 authors' *.feats files, and cannot compute those features from "
                "images. Use a dataset with those files, or train with --authors_features false"
            )
        size = self.config.image_size
        if pixel_values.dtype != torch.uint8 or pixel_values.shape[1:] != (3, size, size):
            raise ValueError(
                f"Expected uint8 pixel_values of shape (N, 3, {size}, {size}), as the model's processor returns, "
                f"not {pixel_values.dtype} {tuple(pixel_values.shape)}"
            )
        is_frozen_on_cpu = self.backbone and self.backbone.frozen and self.device.type == "cpu"
        batches = pixel_values.split(_FROZEN_BACKBONE_CPU_BATCH_SIZE if is_frozen_on_cpu else _EXTRACTION_BATCH_SIZE)
        return torch.cat([self.frozen_features(batch.to(self.device)) for batch in batches])

    @torch.no_grad()
    def represent_in_batches(self, features: torch.Tensor) -> torch.Tensor:
        """Apply `represent` to more features than may fit on the model's device.

        Args:
            features: Features on the CPU, of shape (images, ...).

        Returns:
            Embeddings on the CPU, of shape (images, ...).
        """
        batch_size = max(1, _MAX_BATCH_ELEMENTS // features[0].numel())
        return torch.cat([self.represent(batch.to(self.device)).cpu() for batch in features.split(batch_size)])

    def get_global_embeddings(self, embeddings: torch.Tensor) -> torch.Tensor:
        """Reduce each embedding to one unit vector, for similarity search.

        Args:
            embeddings: Embeddings of shape (images, ...).

        Returns:
            float32 vectors of shape (images, width).
        """
        return F.normalize(self.traits(embeddings).float())

    # Step 2: induce.

    def induce(self, clues: Clues) -> Concept:
        """Induce a batch of concepts. Every subclass implements this.

        Args:
            clues: The labelled embeddings and the text of each concept.

        Returns:
            A `Concept` with one row for each row of `clues.support`.
        """
        raise NotImplementedError

    def recall(self, concept: Concept) -> Concept:
        """Restore a saved concept from `concept.fitted`. Required only if `induce` sets that field.

        Args:
            concept: A loaded concept.

        Returns:
            The concept, ready for `score`.
        """
        raise NotImplementedError

    def induce_with_abstention(self, clues: Clues) -> Concept:
        """Validate and deduplicate the inputs, call `induce`, and decide for which concepts to abstain.

        The model abstains if a support image is out of distribution. It also abstains if the support set's fit is
        below the threshold and the description is false of a support image.

        Args:
            clues: The labelled embeddings and the text of each concept.

        Returns:
            The concept. It has `abstention_reasons` and `confidence_scaling` if the model has an `AbstentionHead` and
            the user gave no description.
        """
        self.validate_input_types(clues.input_ids is not None, clues.negatives.shape[1] > 0, bool(clues.without))
        clues = clues.drop_duplicates()
        concept = self.induce(clues)
        if not self.limits or clues.input_ids is not None:
            return concept

        fit_scores = self.examples_fit(concept, clues).float()
        support_mask = clues.support >= 0
        has_outlier = (self.is_out_of_distribution(clues.embeddings)[clues.support] & support_mask).any(1)
        has_mismatch = (self.is_false_of(concept, clues.embeddings[clues.support]) & support_mask).any(1)
        is_incoherent = has_mismatch & (fit_scores < self.limits.least_fit)
        reasons = is_incoherent * int(AbstentionReason.NO_DESCRIPTION)
        concept.abstention_reasons = reasons.masked_fill(has_outlier, int(AbstentionReason.SUPPORT_OUT_OF_DISTRIBUTION))
        concept.confidence_scaling = self.limits.compute_confidence_scaling(fit_scores, support_mask.sum(1))
        return concept

    def validate_input_types(self, has_description: bool, has_negatives: bool, has_without: bool = False) -> None:
        """Raise `ValueError` if a request has a type of input that the model does not support.

        Args:
            has_description: Whether the request has a description.
            has_negatives: Whether it has negative examples.
            has_without: Whether it has `without` phrases.
        """
        if has_description and not self.config.speaks:
            raise ValueError("This model uses images alone, and cannot take a description")
        if has_negatives and not self.takes_negatives:
            raise ValueError("This model cannot take negatives")
        if has_without and not self.takes_without:
            raise ValueError("This model cannot take --without. The photos model can")

    # Step 3: score.

    def score(self, concept: Concept, queries: torch.Tensor) -> torch.Tensor:
        """Score images against each row of a concept. Every subclass implements this.

        Args:
            concept: The result of `induce`.
            queries: Embeddings of shape (rows, queries, ...).

        Returns:
            Log odds of a match, of shape (rows, queries).
        """
        raise NotImplementedError

    def score_with_abstention(self, concept: Concept, queries: torch.Tensor) -> ScoreOutput:
        """Call `score`, calibrate the logits, and abstain on unusable concepts and out-of-distribution queries.

        Args:
            concept: The result of `induce_with_abstention`.
            queries: Embeddings of shape (rows, queries, ...).

        Returns:
            Scores of shape (rows, queries). A concept's abstention reason takes precedence over a query's.
        """
        logits = self.score(concept, queries).float()
        reasons = torch.zeros_like(logits, dtype=torch.long)
        if self.limits:
            is_outlier = self.is_out_of_distribution(queries.flatten(0, 1)).view_as(reasons)
            reasons += is_outlier * int(AbstentionReason.QUERY_OUT_OF_DISTRIBUTION)
        if concept.abstention_reasons is not None:
            concept_reasons = concept.abstention_reasons[:, None]
            reasons = reasons.where(concept_reasons == 0, concept_reasons)
        if concept.confidence_scaling:
            logits = concept.confidence_scaling.scale_logits(logits)
        return ScoreOutput(logits.masked_fill(reasons > 0, 0), reasons)

    def compute_upper_bounds(self, concept: Concept, collection: EmbeddingSet) -> torch.Tensor | None:
        """Bound each image's logit from above, so that a top-k search can skip most images.

        Args:
            concept: A binary concept.
            collection: The images to search.

        Returns:
            Bounds of shape (images,), or `None` if the model has no bound that is much cheaper than `score`.
        """
        return None

    def locate(self, concept: Concept, images: torch.Tensor) -> torch.Tensor | None:
        """Locate the subject and the object of each row's description.

        Args:
            concept: The result of `induce`.
            images: Embeddings of shape (rows, images, ...).

        Returns:
            Boxes of shape (rows, images, 2, 4), as left, top, right and bottom in [0, 1]. They are NaN for an image
            that the description is false of. `None` if the model does not support localization.
        """
        return None

    # Descriptions.

    @torch.no_grad()
    def generate(
        self,
        support: torch.Tensor,
        query: torch.Tensor | None = None,
        pixel_values: torch.Tensor | None = None,
        features: torch.Tensor | None = None,
        input_ids: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        *,
        negatives: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        concept: torch.Tensor | None = None,
        query_concepts: torch.Tensor | None = None,
        do_sample: bool = False,
        temperature: float = 1.0,
        num_return_sequences: int = 1,
        max_new_tokens: int | None = None,
    ) -> torch.Tensor:
        """Describe the support images of each episode. It takes a batch of `forward`, and never reads its targets.

        Args:
            support: As for `forward`.
            query: Only validated.
            pixel_values: As for `forward`.
            features: As for `forward`.
            input_ids: Only validated.
            labels: Only validated.
            negatives: Indices of the negative examples, of shape (episodes, negatives), padded with -1.
            attention_mask: Not read.
            concept: Not read.
            query_concepts: Not read.
            do_sample: Whether to sample descriptions. Otherwise they are the model's best, in descending order.
            temperature: The divisor of the logits that are sampled from.
            num_return_sequences: The number of descriptions of each episode.
            max_new_tokens: The number of tokens after `<s>` at which a description is truncated.

        Returns:
            Token ids of shape (episodes * num_return_sequences, tokens), for the processor's `batch_decode`.
        """
        if not (temperature > 0 and num_return_sequences > 0):
            raise ValueError(f"Expected positive values, not {temperature=} and {num_return_sequences=}")
        no_images = support[:, :0]
        episodes = self.prepare_episodes(
            support, no_images if query is None else query, pixel_values, features, input_ids, labels
        )
        if query is not None:
            validate_batch(episodes, negatives)
        self.validate_input_types(has_description=False, has_negatives=negatives is not None)
        clues = Clues(self.represent(episodes.features), support, no_images if negatives is None else negatives)
        clues = clues.drop_duplicates()
        if do_sample:
            token_ids = self.sample_descriptions(clues, num_return_sequences, temperature)
        else:
            candidate_ids, scores = self.rank_descriptions(clues)
            if num_return_sequences > scores.shape[1]:
                raise ValueError(
                    f"{num_return_sequences=} needs do_sample=True: the model ranks only {scores.shape[1]}"
                )
            best_candidates = scores.argsort(dim=1, descending=True, stable=True)[:, :num_return_sequences]
            token_ids = candidate_ids[torch.arange(len(scores))[:, None], best_candidates]
        return token_ids.flatten(0, 1)[:, : None if max_new_tokens is None else max_new_tokens + 1]

    def rank_descriptions(self, clues: Clues) -> tuple[torch.Tensor, torch.Tensor]:
        """Score the candidate descriptions of each episode, for `generate`.

        Args:
            clues: The labelled embeddings, without text.

        Returns:
            Token ids of shape (episodes, candidates, tokens), and logits of shape (episodes, candidates). By default,
            the only candidate is the description from `induce`.
        """
        description_ids = self.induce(clues).description_ids
        if description_ids is None:
            raise ValueError(f"{type(self).__name__} uses images alone, and does not generate descriptions")
        return description_ids[:, None], torch.zeros(len(description_ids), 1, device=self.device)

    def sample_descriptions(self, clues: Clues, count: int, temperature: float) -> torch.Tensor:
        """Sample descriptions for `generate`. By default they are drawn from `rank_descriptions`, with replacement.

        Args:
            clues: The labelled embeddings, without text.
            count: The number of descriptions of each episode.
            temperature: The divisor of the logits.

        Returns:
            Token ids of shape (episodes, count, tokens).
        """
        candidate_ids, scores = self.rank_descriptions(clues)
        candidates = (scores.float() / temperature).softmax(1).multinomial(count, replacement=True)
        return candidate_ids[torch.arange(len(scores))[:, None], candidates]

    def initialize_vocabulary(self, processor: Any) -> None:
        """Initialize the weights of a new model that depend on its words. `create_model` calls this.

        Args:
            processor: The model's processor.
        """

    @override
    def get_input_embeddings(self) -> nn.Module | None:
        """Return the word embeddings or, for a model that reads no tokens, the backbone."""
        return next((module for module in self.children() if isinstance(module, nn.Embedding)), self.backbone)

    @override
    def resize_token_embeddings(self, new_num_tokens: int | None = None, *args: Any, **kwargs: Any) -> nn.Embedding:
        if not isinstance(self.get_input_embeddings(), nn.Embedding):
            raise ValueError(f"{type(self).__name__} has no token embeddings to resize")
        return super().resize_token_embeddings(new_num_tokens, *args, **kwargs)

    def describe(self, concept: Concept, examples: torch.Tensor) -> list[tuple[torch.Tensor, float]]:
        """List the candidate descriptions of a concept.

        Args:
            concept: A concept with one row.
            examples: Embeddings of its positive examples, of shape (examples, ...).

        Returns:
            Pairs of token ids and a score, best first. By default, one pair, scored by the examples' mean probability.
        """
        assert concept.description_ids is not None
        mean_probability = float(self.score(concept, examples[None]).sigmoid().mean())
        return [(concept.description_ids[0], mean_probability)]

    def explain_concept(
        self, concept: Concept, examples: torch.Tensor, decode: Callable[[torch.Tensor], list[str]]
    ) -> list[dict[str, Any]]:
        """Decode the results of `describe`, and score each description on each example.

        Args:
            concept: A concept with one row.
            examples: Embeddings of its positive examples, of shape (examples, ...).
            decode: Converts a batch of token ids to texts.

        Returns:
            Dicts with `description`, `score` and `true_of` (one probability for each example), best first.
        """
        results = []
        for token_ids, score in self.describe(concept, examples):
            no_images = token_ids.new_zeros(1, 0)
            text_concept = self.induce(Clues(examples, no_images, no_images, input_ids=token_ids[None]))
            probabilities = self.score(text_concept, examples[None])[0].float().sigmoid().tolist()
            results.append({"description": decode(token_ids[None])[0], "score": score, "true_of": probabilities})
        return results

    def describe_differences(self, first: EmbeddingSet, second: EmbeddingSet) -> list[dict[str, Any]] | None:
        """Find the phrases that are true more often of one set of images than of another.

        Args:
            first: The images to describe.
            second: The images to contrast them with.

        Returns:
            Dicts as from `explain_concept`, or `None` if the model cannot score many phrases at once.
        """
        return None

    # Abstention.

    def traits(self, embeddings: torch.Tensor) -> torch.Tensor:
        """Compute the vector on which out-of-distribution detection operates.

        Args:
            embeddings: Embeddings of shape (images, ...).

        Returns:
            Vectors of shape (images, trait_count). By default, the flattened embeddings.
        """
        return embeddings.flatten(1)

    def examples_fit(self, concept: Concept, clues: Clues) -> torch.Tensor:
        """Measure how well each concept explains its own support images.

        Args:
            concept: The result of `induce`.
            clues: The input of `induce`.

        Returns:
            Scores of shape (rows,), where higher is better. By default, the mean logit of the support images.
        """
        support_mask = clues.support >= 0
        logits = self.score(concept, clues.embeddings[clues.support])
        return (logits * support_mask).sum(1) / support_mask.sum(1)

    def is_false_of(self, concept: Concept, images: torch.Tensor) -> torch.Tensor:
        """Test whether each row's description is clearly false of each image.

        Args:
            concept: The result of `induce`.
            images: Embeddings of shape (rows, images, ...).

        Returns:
            A boolean tensor of shape (rows, images). By default, whether the logit is negative.
        """
        return self.score(concept, images) < 0

    def is_out_of_distribution(self, embeddings: torch.Tensor) -> torch.Tensor:
        """Test whether images lie outside the training distribution. Requires an `AbstentionHead`.

        Args:
            embeddings: Embeddings of shape (images, ...).

        Returns:
            A boolean tensor of shape (images,).
        """
        assert self.limits
        return self.limits.is_out_of_distribution(self.traits(embeddings))

    # State that is fitted to the trained weights.

    @torch.no_grad()
    def build_index(
        self,
        train_dataset: Iterable[Mapping[str, Any]],
        processor: ProcessorMixin,
        eval_dataset: Iterable[Mapping[str, Any]] | None = None,
    ) -> None:
        """Put the model in evaluation mode, and rebuild what it derives from its weights and its training episodes.

        The retrieval and relational models need this after gradient steps, before they can predict.

        Args:
            train_dataset: The training episodes, as for `EpisodeCollator`.
            processor: The model's processor.
            eval_dataset: Held-out episodes, on which a relational model with a backbone fits its probabilities.
        """

        def encode_episodes(dataset: Iterable[Mapping[str, Any]]) -> EpisodeTensors:
            batches = []
            for rows in batched(dataset, _INDEXING_BATCH_SIZE, strict=False):
                inputs = processor(rows)
                features = self.extract_features(inputs["pixel_values"]).cpu()
                batches.append(EpisodeTensors(features, *map(inputs.get, ("support", "query", "input_ids", "labels"))))
            if not batches:
                raise ValueError("build_index was given a dataset with no episodes")
            return concatenate_episodes(batches)

        self.eval()
        if type(self).fit_index is BaseModel.fit_index:
            return
        train = encode_episodes(train_dataset)
        if self.config.learns_from_language and train.input_ids is None:
            raise ValueError("build_index needs a description in every row of train_dataset")
        self.fit_index(train, [] if eval_dataset is None else [encode_episodes(eval_dataset)])

    def validate_index(self) -> None:
        """Raise `ValueError` if the model has no index to search."""
        if not self.config.index_size:
            raise ValueError(
                "This model has no index, as it is new or has been trained since one was built. Call "
                "model.build_index(train_dataset, processor), give the Trainer a latentlang.FewShotCallback, "
                "or run: latentlang train --from_model MODEL --data DATA"
            )

    @override
    def discard_fitted_state(self) -> None:
        if self.limits:
            self.limits = None
            self.config.trait_count = 0
        if self.index_buffer_names and self.config.index_size:
            self.config.index_size = 0
            for name in self.index_buffer_names:
                setattr(self, name, getattr(self, name)[:0].clone())

    @override
    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Resize the index to that of the checkpoint, before torch copies the tensors."""
        for name in self.index_buffer_names:
            if (saved_buffer := state_dict.get(prefix + name)) is not None:
                setattr(self, name, getattr(self, name).new_empty(saved_buffer.shape))
                if name == "index_ids":
                    self.config.index_size, self.config.max_words = saved_buffer.shape
        self._has_input_statistics = True
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    @override
    def begin_training(self, train: EpisodeTensors) -> None:
        self._has_input_statistics = True  # the Trainer fits them on the whole split
        self.discard_fitted_state()

    @override
    @torch.no_grad()
    def end_training(self, train: EpisodeTensors, validation: list[EpisodeTensors]) -> None:
        # An open-set model rejects unrelated images through its own logits.
        if self.config.speaks and not self.is_open_set:
            self.limits = self._fit_abstention_head(train, concatenate_episodes(validation or [train]))
            self.config.trait_count = len(self.limits.mean)

    def _fit_abstention_head(self, train: EpisodeTensors, held_out: EpisodeTensors) -> AbstentionHead:
        train, held_out = train.sample(_MAX_ABSTENTION_EPISODES), held_out.sample(_MAX_ABSTENTION_EPISODES)
        train_traits = self.traits(self.represent_in_batches(train.features).to(self.device))
        embeddings = self.represent_in_batches(held_out.features).to(self.device)
        head = AbstentionHead(train_traits.shape[1]).to(self.device)
        head.fit_distribution(train_traits[::2], torch.cat([train_traits, self.traits(embeddings)]))

        def create_clues(support: torch.Tensor) -> Clues:
            return Clues(embeddings, support, negatives=support[:, :0])

        def compute_fit_scores(support: torch.Tensor) -> torch.Tensor:
            clues = create_clues(support)
            return self.examples_fit(self.induce(clues), clues)

        real_support = held_out.support.to(self.device)
        max_shot_count = real_support.shape[1]
        # The episodes are shuffled, so one image from each of several consecutive episodes is an unrelated set.
        unrelated_support = torch.stack([real_support[:, 0].roll(shift) for shift in range(max_shot_count)], 1)
        if max_shot_count > 1:
            head.fit_coherence(compute_fit_scores(real_support), compute_fit_scores(unrelated_support))
        for shot_count in range(1, min(MAX_SCALED_SHOTS + 1, max_shot_count)):
            has_extra_image = real_support[:, shot_count] >= 0
            queries = torch.stack([real_support[:, shot_count], unrelated_support[:, 1]], 1)[has_extra_image]
            concept = self.induce(create_clues(real_support[has_extra_image, :shot_count]))
            head.fit_logit_scale(shot_count, self.score(concept, embeddings[queries]))
        return head


def _apply_attention_mask(token_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
    """Return `token_ids` with the masked tokens replaced by padding, and moved to the end of their row."""
    if attention_mask.shape != token_ids.shape:
        raise ValueError(f"attention_mask has shape {tuple(attention_mask.shape)}, not {tuple(token_ids.shape)}")
    is_masked = attention_mask == 0
    return token_ids.masked_fill(is_masked, PAD_TOKEN_ID).gather(1, is_masked.int().argsort(dim=1, stable=True))

"""The networks that L3, LSL, retrieval and Meta share: the image encoder rep(x), and the proposer of descriptions.

The prototype c of an episode is the mean of rep(x) over its support images. The equation numbers are those of section 4
of "Dissecting Language's Effect on Bottleneck Models".
"""

from typing import Any, override

import torch
from torch import nn
from torch.nn import functional as F

from latentlang.migrations.methods import INDEX_KEYS, L3_MODEL_TYPE, METHOD_MODEL_TYPES
from latentlang.models.common.layers import Standardizer, patch_linear_layers
from latentlang.models.common.modeling_base import strip_local_path
from latentlang.models.common.tokenization import PAD_TOKEN_ID, UNK_TOKEN_ID
from latentlang.models.few_shot.concept import Concept
from latentlang.models.few_shot.gru import create_gru, generate_tokens, run_gru
from latentlang.models.few_shot.inputs import Clues, EpisodeTensors, support_mean
from latentlang.models.few_shot.modeling_few_shot import ConceptModel, ConceptOutput
from latentlang.models.few_shot.processing_few_shot import ConceptProcessor

from .configuration_prototypical import ProposerConfig, PrototypicalConfig
from .word_embeddings import compute_word_embeddings

AUTHORS_FEATURE_SIZE = 4608
_MAX_STANDARDIZED_FEATURES = 2048
_WORD_EMBEDDING_STD = 0.2  # with torch's 1, the tokens dominate the image information in the decoder's state


class PrototypicalModel(ConceptModel):
    """Base class of the models that score a query by a dot product with a concept vector, by default the prototype.

    Args:
        config: The configuration.

    Attributes:
        standardizer: Standardizes the backbone's features.
        projection: The two-layer MLP that completes rep(x).
        bilinear: The projection of the bilinear scorer, or the identity.
    """

    is_standalone = True
    extraction_settings = ("pooling",)
    _keys_to_ignore_on_load_unexpected = INDEX_KEYS

    def __init__(self, config: PrototypicalConfig) -> None:
        super().__init__(config)
        hidden_size = config.hidden_size
        feature_size = self.backbone.spec["width"] if self.backbone else AUTHORS_FEATURE_SIZE
        if self.backbone and config.pooling == "flatten":
            feature_size *= self.backbone.spec["side"] ** 2

        # The order of the state dict is hashed into concept fingerprints, so keep the order of these assignments.
        self.standardizer = Standardizer(feature_size)
        self.projection = patch_linear_layers(
            nn.Sequential(nn.Linear(feature_size, hidden_size), nn.ReLU(), nn.Linear(hidden_size, hidden_size))
        )
        self.add_language_modules()
        is_bilinear = config.scorer == "bilinear"
        self.bilinear = nn.Linear(hidden_size, hidden_size, bias=False) if is_bilinear else nn.Identity()
        self.post_init()

    def add_language_modules(self) -> None:
        """Create the modules that read or generate descriptions. The constructor calls this."""

    @override
    def pool_features(self, pixel_values: torch.Tensor) -> torch.Tensor:
        pooled_output, feature_map = self.backbone(pixel_values)
        return feature_map.flatten(1) if self.config.pooling == "flatten" else pooled_output

    @override
    def represent(self, features: torch.Tensor) -> torch.Tensor:
        """Compute the papers' rep(x).

        Args:
            features: The result of `extract_features`, of shape (images, ...).

        Returns:
            Embeddings of shape (images, hidden_size).
        """
        features = super().represent(features)
        if features.shape[1:] != self.standardizer.mean.shape:
            raise ValueError(f"Expected {len(self.standardizer.mean)} features, not {tuple(features.shape[1:])}")
        # Batch statistics make a step depend on the world size, so they are used only if batch norm already does that.
        if self.training and any(isinstance(module, nn.BatchNorm2d) and module.training for module in self.modules()):
            return self.projection(self.standardizer.standardize_by_batch(features))
        return self.projection(self.standardizer(features))

    @override
    def induce(self, clues: Clues) -> Concept:
        if not clues.support.shape[1]:
            raise ValueError("This model needs support images")
        return Concept({"vector": support_mean(clues.embeddings, clues.support)})

    @override
    def score(self, concept: Concept, queries: torch.Tensor) -> torch.Tensor:
        return self.compute_logits(concept.state["vector"][:, None], queries)[:, 0]

    def compute_logits(self, concept_vectors: torch.Tensor, image_embeddings: torch.Tensor) -> torch.Tensor:
        """Score images by a dot product (equations 2 and 4), or by a bilinear form (equation 7).

        Args:
            concept_vectors: Shape (episodes, candidates, hidden_size).
            image_embeddings: Shape (episodes, images, hidden_size).

        Returns:
            float32 logits of shape (episodes, candidates, images).
        """
        return (concept_vectors @ self.bilinear(image_embeddings).transpose(1, 2)).float()

    def classify_queries(
        self, concept_vectors: torch.Tensor, embeddings: torch.Tensor, episodes: EpisodeTensors
    ) -> ConceptOutput:
        """Score the queries of a training batch, and compute their binary cross-entropy.

        Args:
            concept_vectors: Shape (episodes, 1, hidden_size).
            embeddings: rep(x) of the batch's images, of shape (images, hidden_size).
            episodes: A batch with `labels`.

        Returns:
            The output, whose `loss` is the classification loss.
        """
        assert episodes.labels is not None
        logits = self.compute_logits(concept_vectors, F.embedding(episodes.query, embeddings))[:, 0]
        loss = F.binary_cross_entropy_with_logits(logits, episodes.labels.float())
        return ConceptOutput(loss=loss, logits=logits, classification_loss=loss, hidden_states=(embeddings,))

    @override
    def fit_inputs(self, train: EpisodeTensors) -> None:
        if self.config.freeze_backbone:
            self.standardizer.fit(train.features)
            # With thousands of unit-variance features, the model memorizes the training images.
            if train.features.shape[1] > _MAX_STANDARDIZED_FEATURES:
                self.standardizer.set_shared_scale(512)

    @property
    @override
    def fingerprint_name(self) -> str:
        # The four methods once had one model type, under which users' concepts and cached features are stored.
        return L3_MODEL_TYPE if self.config.model_type in METHOD_MODEL_TYPES else self.config.model_type

    @override
    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name in set(INDEX_KEYS).difference(self.index_buffer_names):
            state_dict.pop(prefix + name, None)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class ProposerModel(PrototypicalModel):
    """Base class of the models that learn to generate a description w: q(w | support) = rnn_decode(w | c) (1).

    Attributes:
        embedding: The word embeddings.
        decoder: The proposer's GRU.
        next_word: The proposer's output layer.
    """

    config: ProposerConfig

    @override
    def add_language_modules(self) -> None:
        self.embedding = nn.Embedding(self.config.vocab_size, self.config.hidden_size)
        nn.init.normal_(self.embedding.weight, std=_WORD_EMBEDDING_STD)
        self.decoder = create_gru(self.config.hidden_size)
        self.next_word = nn.Linear(self.config.hidden_size, self.config.vocab_size)
        self._needs_word_embeddings = bool(self.config.text_encoder) and not self.name_or_path

    @override
    @torch.no_grad()
    def initialize_vocabulary(self, processor: ConceptProcessor) -> None:
        if not self._needs_word_embeddings:
            return
        assert self.config.text_encoder
        word_ids = list(range(UNK_TOKEN_ID + 1, len(processor.tokenizer)))
        words = processor.tokenizer.convert_ids_to_tokens(word_ids)
        embeddings = compute_word_embeddings(self.config.text_encoder, words, self.config.hidden_size)
        self.embedding.weight[word_ids] = _WORD_EMBEDDING_STD * embeddings.to(self.embedding.weight)
        self.config.text_encoder = strip_local_path(self.config.text_encoder)
        self._needs_word_embeddings = False

    def compute_language_loss(self, prototypes: torch.Tensor, input_ids: torch.Tensor | None) -> torch.Tensor:
        """Compute the proposer's negative log likelihood, -log q(w | support), with teacher forcing.

        Args:
            prototypes: The decoder's initial states, of shape (episodes, hidden_size).
            input_ids: The gold descriptions w, of shape (episodes, tokens).

        Returns:
            A scalar: the sum over the tokens, without padding, averaged over the episodes.
        """
        if input_ids is None:
            raise ValueError(f"Training {type(self).__name__} needs input_ids: give every episode a description")
        if self._needs_word_embeddings:
            raise ValueError(
                f"text_encoder={self.config.text_encoder!r} is not applied yet. "
                "Call model.initialize_vocabulary(processor), or use latentlang.create_model"
            )
        target_ids = input_ids[:, 1:]
        decoder_input_ids = input_ids[:, :-1].masked_fill(target_ids == PAD_TOKEN_ID, PAD_TOKEN_ID)
        states = run_gru(self.decoder, self.embedding, decoder_input_ids, prototypes)
        logits = self.next_word(states).float().flatten(0, 1)
        total_loss = F.cross_entropy(logits, target_ids.flatten(), ignore_index=PAD_TOKEN_ID, reduction="sum")
        return total_loss / len(input_ids)

    def add_language_loss(self, output: ConceptOutput, language_loss: torch.Tensor) -> ConceptOutput:
        """Add `config.language_weight` times the language loss to an output's `loss`.

        Args:
            output: An output with a `loss`.
            language_loss: The result of `compute_language_loss`.

        Returns:
            A copy of `output` that also has `language_loss`.
        """
        assert output.loss is not None
        loss = self.config.language_weight * language_loss + output.loss
        return output.replace(loss=loss, language_loss=language_loss)

    @override
    def add_evaluation_loss(self, output: ConceptOutput, episodes: EpisodeTensors) -> ConceptOutput:
        output = super().add_evaluation_loss(output, episodes)
        if episodes.input_ids is None or not episodes.support.shape[1]:
            return output
        assert output.hidden_states
        prototypes = support_mean(output.hidden_states[0], episodes.support)
        return self.add_language_loss(output, self.compute_language_loss(prototypes, episodes.input_ids))

    def decode_tokens(self, prototypes: torch.Tensor, noise: torch.Tensor, temperature: float = 1.0) -> torch.Tensor:
        """Decode descriptions from the proposer.

        Args:
            prototypes: Shape (episodes, hidden_size).
            noise: The uniform random number that samples each token, of shape (episodes, candidates, max_length). A
                negative value selects the most likely token.
            temperature: The divisor of the next-token logits.

        Returns:
            Token ids of shape (episodes, candidates, max_length + 2).
        """
        return generate_tokens(self.decoder, self.embedding, self.next_word, prototypes, noise, temperature)

    @override
    def rank_descriptions(self, clues: Clues) -> tuple[torch.Tensor, torch.Tensor]:
        prototypes = support_mean(clues.embeddings, clues.support)
        greedy_noise = torch.full((len(prototypes), 1, self.config.max_words - 2), -1.0, device=self.device)
        return self.decode_tokens(prototypes, greedy_noise), prototypes.new_zeros(len(prototypes), 1)

    @override
    def sample_descriptions(self, clues: Clues, count: int, temperature: float) -> torch.Tensor:
        noise = torch.rand(len(clues.support), count, self.config.max_words - 2).to(self.device)
        return self.decode_tokens(support_mean(clues.embeddings, clues.support), noise, temperature)

    @override
    def get_input_embeddings(self) -> nn.Embedding:
        return self.embedding

    @override
    def set_input_embeddings(self, value: nn.Embedding) -> None:
        self.embedding = value

    @override
    def get_output_embeddings(self) -> nn.Linear:
        return self.next_word

    @override
    def set_output_embeddings(self, new_embeddings: nn.Linear) -> None:
        self.next_word = new_embeddings

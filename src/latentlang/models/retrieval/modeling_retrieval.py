"""L3 with concept retrieval: the description comes from the training episode with the most similar prototype.

The index holds the prototype c_k and the gold description w_k of each training episode k. For a new prototype c:

    q(w_k | support) = softmax_k s(c_k, c)                               (6)

where s is a dot product, a cosine, or the negative squared L2 distance over 2. The model applies the most probable
description with L3's interpreter. Training is that of L3.

Reference:
    "Dissecting Language's Effect on Bottleneck Models" (2021), section 4.5,
    https://web.stanford.edu/class/archive/cs/cs224n/cs224n.1214/reports/final_summaries/summary012.html
"""

from copy import deepcopy
from typing import Any, Self, override

import torch

from latentlang.models.few_shot.inputs import Clues, EpisodeTensors, support_mean
from latentlang.models.few_shot.modeling_few_shot import ConceptModel, ConceptOutput
from latentlang.models.l3.modeling_l3 import L3Model

from .configuration_retrieval import RetrievalConfig


class RetrievalModel(L3Model):
    """A few-shot classifier that retrieves a training description, and applies it. Call `build_index` after training.

    Args:
        config: The configuration.

    Attributes:
        index_prototypes: The prototype of each training episode, of shape (index_size, hidden_size).
        index_ids: The description of each training episode, of shape (index_size, max_words).
    """

    config_class = RetrievalConfig
    index_buffer_names = ("index_prototypes", "index_ids")
    # A saved `L3Model` loads with an empty index.
    _keys_to_ignore_on_load_missing = index_buffer_names
    index_prototypes: torch.Tensor
    index_ids: torch.Tensor

    def __init__(self, config: RetrievalConfig) -> None:
        super().__init__(config)
        self.register_buffer("index_prototypes", torch.zeros(config.index_size, config.hidden_size))
        self.register_buffer("index_ids", torch.zeros(config.index_size, config.max_words, dtype=torch.int32))

    @classmethod
    def from_l3(cls, model: L3Model, **settings: Any) -> Self:
        """Create a retrieval model with a copy of the weights of an L3 model. Its index is empty.

        Args:
            model: A trained L3 model.
            **settings: Config fields to replace, such as `retrieval_distance`.

        Returns:
            The new model, in evaluation mode, on the device of `model`.
        """
        config = cls.config_class.from_dict(model.config.to_dict() | settings)
        return cls.from_pretrained(None, config=config, state_dict=deepcopy(model.state_dict())).to(model.device)

    @override
    def forward(
        self,
        support: torch.Tensor,
        query: torch.Tensor,
        pixel_values: torch.Tensor | None = None,
        features: torch.Tensor | None = None,
        input_ids: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        description: torch.Tensor | None = None,
        oracle: bool = False,
        **kwargs: Any,
    ) -> ConceptOutput:
        """Retrieve a description for each episode, and apply it to the queries.

        Args:
            support: Indices of the support images, of shape (episodes, shots), padded with -1.
            query: Indices of the query images, of shape (episodes, queries).
            pixel_values: The uint8 images that the indices refer to, of shape (images, 3, height, width).
            features: The result of `extract_features`, as an alternative to `pixel_values`.
            input_ids: Token ids of the gold descriptions, of shape (episodes, tokens). They are targets of the loss.
            labels: 1 for a matching query and 0 otherwise, of shape (episodes, queries) or (episodes,).
            description: Token ids of the user's descriptions, which the model applies in place of its own.
            oracle: Whether to apply the gold descriptions in `input_ids`.
            **kwargs: The other arguments of `ConceptModel.forward`.

        Returns:
            As for `L3Model.forward`. A training step empties the index, whose prototypes it makes stale.
        """
        episodes = self.prepare_episodes(support, query, pixel_values, features, input_ids, labels)
        return self.compute_output(episodes, description=description, oracle=oracle, **kwargs)

    def compute_similarities(self, prototypes: torch.Tensor) -> torch.Tensor:
        """Compute s(c_k, c) of equation 6, up to a constant for each episode.

        Args:
            prototypes: Shape (episodes, hidden_size).

        Returns:
            Similarities of shape (episodes, index_size).
        """
        self.validate_index()
        keys = self.index_prototypes
        similarities = prototypes @ keys.T
        if self.config.retrieval_distance == "cosine":
            return similarities / (keys.norm(dim=1) * prototypes.norm(dim=1, keepdim=True)).clamp(min=1e-12)
        if self.config.retrieval_distance == "l2":
            similarities -= keys.square().sum(1) / 2
        return similarities

    @override
    def propose_descriptions(self, prototypes: torch.Tensor) -> torch.Tensor:
        """Return the description of the most similar training episode, of shape (episodes, 1, max_words)."""
        return self.index_ids[self.compute_similarities(prototypes).argmax(1), None].long()

    @override
    def rank_descriptions(self, clues: Clues) -> tuple[torch.Tensor, torch.Tensor]:
        similarities = self.compute_similarities(support_mean(clues.embeddings, clues.support))
        return self.index_ids.long().expand(len(similarities), -1, -1), similarities

    @override
    def sample_descriptions(self, clues: Clues, count: int, temperature: float) -> torch.Tensor:
        return ConceptModel.sample_descriptions(self, clues, count, temperature)  # from the index, not the proposer

    @override
    def fit_index(self, train: EpisodeTensors, validation: list[EpisodeTensors]) -> None:
        assert train.input_ids is not None
        self.config.index_size, self.config.max_words = train.input_ids.shape
        embeddings = self.represent_in_batches(train.features)
        self.index_prototypes = support_mean(embeddings, train.support).to(self.device)
        self.index_ids = train.input_ids.to(self.index_ids)

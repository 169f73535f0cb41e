"""The Meta baseline, which uses no language.

With rep(x) the embedding of image x, and the prototype c the mean of rep over the support images:

    p(y = 1 | x, support) = sigmoid(c . rep(x))

Reference:
    Mu, Liang and Goodman (2020), "Shaping Visual Representations with Language for Few-Shot Classification",
    https://arxiv.org/abs/1911.02683
"""

from typing import Any, override

import torch

from latentlang.models.few_shot.inputs import EpisodeTensors, support_mean
from latentlang.models.few_shot.modeling_few_shot import ConceptOutput
from latentlang.models.prototypical.modeling_prototypical import PrototypicalModel

from .configuration_meta import MetaConfig


class MetaModel(PrototypicalModel):
    """A few-shot classifier that compares the query with the mean support image.

    Args:
        config: The configuration.
    """

    config_class = MetaConfig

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
        **kwargs: Any,
    ) -> ConceptOutput:
        """Score each query against its episode's prototype.

        Args:
            support: Indices of the support images, of shape (episodes, shots), padded with -1.
            query: Indices of the query images, of shape (episodes, queries).
            pixel_values: The uint8 images that the indices refer to, of shape (images, 3, height, width).
            features: The result of `extract_features`, as an alternative to `pixel_values`.
            input_ids: Accepted so that all few-shot models take one batch. This model does not read them.
            labels: 1 for a matching query and 0 otherwise, of shape (episodes, queries) or (episodes,).
            description: Must be None, as this model reads no language.
            **kwargs: The other arguments of `ConceptModel.forward`.

        Returns:
            `logits` and, with `labels`, `loss` and the equal `classification_loss`.
        """
        episodes = self.prepare_episodes(support, query, pixel_values, features, input_ids, labels)
        return self.compute_output(episodes, description=description, **kwargs)

    @override
    def loss(self, episodes: EpisodeTensors, schedule: dict[str, Any]) -> ConceptOutput:
        """Return binary_cross_entropy(sigmoid(c . rep(x)), y), averaged over the batch."""
        embeddings = self.represent(episodes.features)
        prototypes = support_mean(embeddings, episodes.support)
        return self.classify_queries(prototypes[:, None], embeddings, episodes)

"""Language-shaped learning (LSL): descriptions train the image embeddings, and are not used to classify.

With rep(x) the embedding of image x, and the prototype c the mean of rep over the support images:

    classifier    p(y = 1 | x, support) = sigmoid(c . rep(x))
    proposer      q(w | support) = rnn_decode(w | c)

Reference:
    Mu, Liang and Goodman (2020), "Shaping Visual Representations with Language for Few-Shot Classification",
    https://arxiv.org/abs/1911.02683
"""

from typing import Any, override

import torch

from latentlang.models.few_shot.inputs import EpisodeTensors, support_mean
from latentlang.models.few_shot.modeling_few_shot import ConceptOutput
from latentlang.models.prototypical.modeling_prototypical import ProposerModel

from .configuration_lsl import LSLConfig


class LSLModel(ProposerModel):
    """A prototype classifier whose embeddings are regularized by generating descriptions.

    Args:
        config: The configuration.
    """

    config_class = LSLConfig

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
            input_ids: Token ids of the gold descriptions, of shape (episodes, tokens). They are targets of the loss.
            labels: 1 for a matching query and 0 otherwise, of shape (episodes, queries) or (episodes,).
            description: Must be `None`. The parameter makes `transformers.Trainer` keep the column of this name.
            **kwargs: The other arguments of `ConceptModel.forward`.

        Returns:
            `logits`. With `labels`, also `loss` and its terms `classification_loss` and `language_loss`.
        """
        episodes = self.prepare_episodes(support, query, pixel_values, features, input_ids, labels)
        return self.compute_output(episodes, description=description, **kwargs)

    @override
    def loss(self, episodes: EpisodeTensors, schedule: dict[str, Any]) -> ConceptOutput:
        """Return language_weight * -log q(w | support) + binary_cross_entropy(sigmoid(c . rep(x)), y).

        Both terms train rep, and both are averaged over the batch.
        """
        embeddings = self.represent(episodes.features)
        prototypes = support_mean(embeddings, episodes.support)
        concept_vectors = prototypes[:, None]
        language_loss = self.compute_language_loss(prototypes, episodes.input_ids)
        return self.add_language_loss(self.classify_queries(concept_vectors, embeddings, episodes), language_loss)

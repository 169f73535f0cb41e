"""Learning with latent language (L3): classify through a description of the support images.

With rep(x) the embedding of image x, and the prototype c the mean of rep over the support images:

    proposer      q(w | support) = rnn_decode(w | c)                     (1)
    interpreter   f(x, w) = sigmoid(rnn_encode(w) . rep(x))              (2)

Training fits both on gold descriptions: see `L3Model.loss`. At inference, the proposer decodes several descriptions w,
the one that the interpreter scores highest on the support images is kept, and the interpreter applies it to the query.

References:
    Andreas, Klein and Levine (2018), "Learning with Latent Language", https://arxiv.org/abs/1711.00482
    Scheduled sampling, fusion and the equation numbers: "Dissecting Language's Effect on Bottleneck Models", section 4,
    https://web.stanford.edu/class/archive/cs/cs224n/cs224n.1214/reports/final_summaries/summary012.html
"""

import math
import os
from typing import Any, override

import torch
from torch import nn
from transformers import MODEL_MAPPING

from latentlang.models.few_shot.concept import Concept
from latentlang.models.few_shot.gru import create_gru, encode_sequences
from latentlang.models.few_shot.inputs import Clues, EpisodeTensors, support_mean
from latentlang.models.few_shot.modeling_few_shot import ConceptOutput
from latentlang.models.prototypical.modeling_prototypical import ProposerModel

from .configuration_l3 import L3Config

_MAX_DECODING_ELEMENTS = 2**22  # GRU gate values or token probabilities in one decoding batch


class L3Model(ProposerModel):
    """A few-shot classifier that generates a description of the support images, and applies it to the query.

    Args:
        config: The configuration.

    Attributes:
        encoder: The interpreter's GRU, which shares the proposer's word embeddings.
        fusion: Combines the encoded description with the prototype, or `None`.
    """

    config_class = L3Config
    config: L3Config

    @override
    def add_language_modules(self) -> None:
        super().add_language_modules()
        self.encoder = create_gru(self.config.hidden_size)
        self.fusion = Fusion(self.config.fusion, self.config.hidden_size) if self.config.fusion else None

    @classmethod
    @override
    def from_pretrained(cls, path: str | os.PathLike[str] | None, *args: Any, **kwargs: Any) -> Any:
        """Return the saved model. One that was saved with another `method` has the class of that method."""
        model_class = cls
        if cls is L3Model and path and kwargs.get("config") is None:
            config, _ = L3Config.from_pretrained(path, return_unused_kwargs=True, **kwargs)
            model_class = MODEL_MAPPING[type(config)]
        if model_class is not cls:
            return model_class.from_pretrained(path, *args, **kwargs)
        return super().from_pretrained(path, *args, **kwargs)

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
        """Propose a description for each episode, and apply it to the queries.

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
            `logits`, `description_ids` and `reasons`. With `labels`, also `loss` and its terms `classification_loss`
            and `language_loss`. In training mode, `labels` make the interpreter read the gold descriptions.
        """
        episodes = self.prepare_episodes(support, query, pixel_values, features, input_ids, labels)
        return self.compute_output(episodes, description=description, oracle=oracle, **kwargs)

    @override
    def loss(self, episodes: EpisodeTensors, schedule: dict[str, Any]) -> ConceptOutput:
        """Compute the sum of the proposer's loss and the interpreter's (equation 3).

        For an episode with the gold description w, the query x and its label y:

            loss = language_weight * -log q(w | support) + binary_cross_entropy(f(x, w), y)

        So the description is the only path from the support images to the prediction, unless `fusion` is set. Both
        terms train rep, and both are averaged over the batch.

        Args:
            episodes: A batch with `labels`, and the gold descriptions in `input_ids`.
            schedule: For scheduled sampling: the current `step`, the total number of `steps`, and optionally `draws`,
                uniform random numbers of shape (episodes, tokens).

        Returns:
            The scalar `loss`, its two terms, and `logits` of shape (episodes, queries).
        """
        embeddings = self.represent(episodes.features)
        prototypes = support_mean(embeddings, episodes.support)
        language_loss = self.compute_language_loss(prototypes, episodes.input_ids)
        assert episodes.input_ids is not None
        description_ids = self._apply_scheduled_sampling(episodes.input_ids, prototypes, schedule)
        concept_vectors = self.interpret_descriptions(description_ids, prototypes)
        return self.add_language_loss(self.classify_queries(concept_vectors, embeddings, episodes), language_loss)

    @property
    def combines(self) -> bool:  # type: ignore[override]
        """Whether a user's description is fused with the support images."""
        return self.fusion is not None

    def interpret_descriptions(self, input_ids: torch.Tensor, prototypes: torch.Tensor) -> torch.Tensor:
        """Encode descriptions as concept vectors: rnn_encode(w) of equation 2, fused as in equation 8 if configured.

        Args:
            input_ids: Descriptions of shape (episodes, candidates, tokens).
            prototypes: Shape (episodes, hidden_size). Only `fusion` reads them.

        Returns:
            Concept vectors of shape (episodes, candidates, hidden_size).
        """
        vectors = encode_sequences(self.encoder, self.embedding, input_ids.flatten(0, 1))
        vectors = vectors.unflatten(0, input_ids.shape[:2])
        return self.fusion(vectors, prototypes[:, None].expand_as(vectors)) if self.fusion else vectors

    def propose_descriptions(self, prototypes: torch.Tensor) -> torch.Tensor:
        """Decode candidate descriptions from the proposer (equation 1): one greedy, and the rest sampled.

        Every episode samples with the same fixed random numbers, so that its prediction does not depend on its batch.

        Args:
            prototypes: Shape (episodes, hidden_size).

        Returns:
            Token ids of shape (episodes, candidates, max_words).
        """
        noise_shape = (self.config.candidates, self.config.max_words - 2)
        noise = torch.rand(noise_shape, generator=torch.Generator().manual_seed(0)).to(self.device)
        noise[0] = -1  # greedy decoding
        gate_size = 3 * self.config.hidden_size if prototypes.is_cpu else 0
        elements_per_episode = self.config.candidates * max(self.config.vocab_size, gate_size)
        batches = prototypes.split(max(1, _MAX_DECODING_ELEMENTS // elements_per_episode))
        return torch.cat([self.decode_tokens(batch, noise.expand(len(batch), *noise_shape)) for batch in batches])

    @override
    def induce(self, clues: Clues) -> Concept:
        candidate_ids, concept_vectors, scores = self._score_candidates(clues)
        rows, best_candidates = torch.arange(len(scores)), scores.argmax(1)
        return Concept({"vector": concept_vectors[rows, best_candidates]}, candidate_ids[rows, best_candidates])

    @override
    def rank_descriptions(self, clues: Clues) -> tuple[torch.Tensor, torch.Tensor]:
        candidate_ids, _, scores = self._score_candidates(clues)
        return candidate_ids, scores

    def _score_candidates(self, clues: Clues) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return each candidate's token ids, concept vector, and mean logit on the support images."""
        if clues.support.shape[1]:
            prototypes = support_mean(clues.embeddings, clues.support)
        elif self.fusion or clues.input_ids is None:
            raise ValueError("This model needs support images")
        else:
            prototypes = self.embedding.weight.new_zeros(len(clues.support), self.config.hidden_size)
        candidate_ids = self.propose_descriptions(prototypes) if clues.input_ids is None else clues.input_ids[:, None]
        concept_vectors = self.interpret_descriptions(candidate_ids, prototypes)
        # The logit is linear in the image, so its value for the prototype is its mean over the support images.
        return candidate_ids, concept_vectors, self.compute_logits(concept_vectors, prototypes[:, None])[..., 0]

    def _apply_scheduled_sampling(
        self, gold_ids: torch.Tensor, prototypes: torch.Tensor, schedule: dict[str, Any]
    ) -> torch.Tensor:
        """Return the interpreter's training input (episodes, 1, tokens): the gold description, or a sampled one."""
        if not self.config.scheduled_sampling:
            return gold_ids[:, None]
        if not schedule:
            raise ValueError(
                "scheduled_sampling needs the training step. Give the Trainer a latentlang.FewShotCallback, "
                'or pass schedule={"step": step, "steps": total_steps}'
            )
        draws = schedule["draws"] if "draws" in schedule else torch.rand(gold_ids.shape).to(self.device)
        # The first random number chooses between the two descriptions, and the others sample the tokens.
        noise = draws[:, None, : gold_ids.shape[1] - 1]
        proposed_ids = self.decode_tokens(prototypes, noise[..., 1:])
        use_gold = noise[..., :1] < compute_gold_probability(self.config, schedule["step"], schedule["steps"])
        return gold_ids[:, None].where(use_gold, proposed_ids)


class Fusion(nn.Module):
    """Combines an encoded description with the support prototype: `multimodal` in equation 8.

    Args:
        method: "sum", "product", "projection" (an MLP on their concatenation) or "weighted" (a gated average).
        hidden_size: The size of both inputs and of the output.
    """

    def __init__(self, method: str, hidden_size: int) -> None:
        super().__init__()
        self.method = method
        if method == "projection":
            self.layers = nn.Sequential(
                nn.Linear(2 * hidden_size, hidden_size),
                nn.ReLU(),
                nn.Linear(hidden_size, hidden_size),
                nn.ReLU(),
                nn.Linear(hidden_size, hidden_size),
            )
        elif method == "weighted":
            self.layers = nn.Sequential(
                nn.Linear(2 * hidden_size, hidden_size), nn.ReLU(), nn.Linear(hidden_size, 1), nn.Sigmoid()
            )

    def forward(self, description: torch.Tensor, prototype: torch.Tensor) -> torch.Tensor:
        """Fuse the two vectors.

        Args:
            description: The encoded description, of shape (..., hidden_size).
            prototype: The mean support embedding, of the same shape.

        Returns:
            The concept vector, of the same shape.
        """
        if self.method == "sum":
            return description + prototype
        if self.method == "product":
            return description * prototype
        concatenation = torch.cat([description, prototype], -1)
        if self.method == "projection":
            return self.layers(concatenation)
        gate = self.layers(concatenation)
        return gate * description + (1 - gate) * prototype


def compute_gold_probability(config: L3Config, step: int, total_steps: int) -> float:
    """Compute the probability that scheduled sampling trains the interpreter on the gold description.

    Args:
        config: Selects the decay and its constants.
        step: The current training step.
        total_steps: The length of the training run.

    Returns:
        1 - step / total_steps for the linear decay, or k / (k + exp(epoch / k)) for the inverse sigmoid.
    """
    if config.scheduled_sampling == "linear":
        return 1 - step / total_steps
    epoch = step / config.sampling_epoch_steps
    exponent = min(epoch / config.sampling_k, 700)  # math.exp overflows above 709
    return config.sampling_k / (config.sampling_k + math.exp(exponent))

"""The relational model: search for the description that best explains the support images, and apply it to the query.

A description's *match* with an image is the probability that it is true of the image (`matching.py`). Its *base rate*
is the fraction of all images that it is true of. Their ratio is the image's likelihood under the description, relative
to a random image. The search (`description_search.py`) combines the likelihoods of the support images with a trigram
prior. A logistic regression converts the query's match, averaged over the posterior, to a logit.
"""

from pathlib import Path
from typing import Any, NamedTuple, Self, override

import torch
from torch import nn
from torch.nn import functional as F

from latentlang.cache.frozen_encoder import compute_fingerprint
from latentlang.models.common.layers import Standardizer, fit_logistic_regression
from latentlang.models.few_shot.concept import Concept
from latentlang.models.few_shot.contrast import select_contrast_images
from latentlang.models.few_shot.inputs import Clues, EpisodeTensors, concatenate_episodes, support_mean
from latentlang.models.few_shot.modeling_few_shot import ConceptModel, ConceptOutput
from latentlang.utils.exceptions import NegativesWithDescriptionError

from .configuration_relational import RelationalConfig
from .description_search import DescriptionIndex
from .matching import (
    DescriptionEncoder,
    SceneEmbeddings,
    SceneEncoder,
    compute_match_upper_bound,
    compute_matched_boxes,
    match_descriptions,
    match_region_pairs,
)
from .region_extraction import (
    APPEARANCE_SIZE,
    GEOMETRY_SIZE,
    compute_scene_statistics,
    extract_regions,
    is_single_textured_object,
)

SHIPPED_MODEL_NAME = "shapeworld_model"  # its directory is a sibling of the `models` package

_EPSILON = 1e-12
_MATCH_FLOOR = 1e-5  # added to each match, so that one wrongly segmented image cannot eliminate a description
_MIN_TRUE_MATCH = 0.03  # true descriptions almost always match better, and false ones ten times worse
_MIN_MULTI_OBJECT_COUNT = 3  # the mean region count of the training images, from which one object alone is atypical
_MAX_DESCRIPTION_COUNT = 5  # results of `describe`
_MAX_BATCH_MATCHES = 2**18  # keeps retrieval within the CPU cache
_MAX_CALIBRATION_EPISODES = 2000
_CALIBRATION_BATCH_SIZE = 500

# The rows of `calibration`.
_SEARCHED_DESCRIPTION = 0
_USER_DESCRIPTION = 1
# Its columns are the bias, the log likelihood ratio, the logit of the match and, with a backbone, the appearance
# similarities. For a perfect model the second is the logit, so the regression is regularized toward these weights.
_PRIOR_WEIGHTS = (0.0, 1.0, 0.0)
_SIMILARITY_SCALE = 10  # weakens the regularization of the weights on cosine similarities

_COVARIANCE_SHRINKAGE = 0.5  # of the within-concept covariance, toward a multiple of the identity
# Similarities are normalized to this support size, so that one calibration is valid for any size.
_REFERENCE_SHOT_COUNT = 4


class RelationalModel(ConceptModel):
    """A few-shot classifier for concepts that describe two objects and their relation.

    Without a backbone, the regions of an image are its segmented objects. With one, they are the whole image and a grid
    of patches.

    Args:
        config: The configuration.

    Attributes:
        index_ids: The distinct training descriptions, of shape (index_size, max_words).
        calibration: Logistic regression weights. One row is for searched descriptions, and one for the user's.
    """

    config_class = RelationalConfig
    is_standalone = True
    contrastive = True
    takes_negatives = True
    extraction_settings = ("patch_grid",)
    index_buffer_names = ("index_ids",)
    index_ids: torch.Tensor
    calibration: torch.Tensor

    def __init__(self, config: RelationalConfig) -> None:
        super().__init__(config)
        appearance_size = self.backbone.spec["width"] if self.backbone else APPEARANCE_SIZE
        self.standardizer = Standardizer(appearance_size)
        self.scene_encoder = SceneEncoder(appearance_size, config.hidden_size, config.concept_size)
        self.description_encoder = DescriptionEncoder(config.vocab_size, config.hidden_size, config.concept_size)
        self.register_buffer("index_ids", torch.zeros(config.index_size, config.max_words, dtype=torch.int32))
        self.appearance = AppearanceComparator(appearance_size) if self.backbone else None
        similarity_count = len(AppearanceSimilarity._fields) if self.backbone else 0
        self.register_buffer("calibration", torch.zeros(2, len(_PRIOR_WEIGHTS) + similarity_count))
        # Appearance similarity is optimistic on training classes, so its weights are fitted on held-out ones.
        self.fits_held_out_labels = bool(self.backbone)
        self._description_index: DescriptionIndex | None = None
        self.post_init()

    @override
    def loss(self, episodes: EpisodeTensors, schedule: dict[str, Any]) -> ConceptOutput:
        """Compute the training loss, which is the sum of three terms.

        The contrastive term makes each description match its own positive images, and not those of other concepts. The
        Poisson term regresses its base rate. The last term penalizes a match with a negative query.

        Args:
            episodes: A batch with `labels`, and with the gold descriptions in `input_ids`.
            schedule: `contrast`, the features of one image of each episode of the global batch, and `others`, a mask of
                shape (episodes, global episodes) that is true where the image is a negative of the episode's concept.
                By default, each distinct description of this batch is a concept, and concepts are mutually exclusive.

        Returns:
            The scalar `loss`, and `logits` of shape (episodes, queries).
        """
        if episodes.input_ids is None or episodes.labels is None:
            raise ValueError("Training the relational model needs descriptions: pass input_ids")
        scenes = self._encode_scenes(episodes.features)
        descriptions = self.description_encoder(episodes.input_ids)
        if "others" not in schedule:
            schedule = select_contrast_images(episodes, episodes.input_ids.unique(dim=0, return_inverse=True)[1])
        contrast_scenes, is_other_concept = self._encode_scenes(schedule["contrast"]), schedule["others"]

        own_images = torch.cat([episodes.support, episodes.query], 1)
        is_positive = torch.cat([episodes.support >= 0, episodes.labels.bool()], 1)
        own_matches = _compute_soft_match(descriptions[:, None], scenes.select_images(own_images.clamp(min=0)))[..., 0]
        contrast_scenes = SceneEmbeddings(*(tensor[None] for tensor in contrast_scenes))
        contrast_matches = _compute_soft_match(descriptions[None], contrast_scenes)[0].T
        other_match_sum = (contrast_matches * is_other_concept).sum(1, keepdim=True)
        contrastive_losses = ((own_matches + other_match_sum).log() - 1.1 * own_matches.log()) * is_positive

        observed_rate = other_match_sum[:, 0].detach() / is_other_concept.sum(1).clamp(min=1)
        log_rate = descriptions[:, -1].float()
        poisson_loss = (log_rate.exp() - observed_rate * log_rate) / (log_rate.detach().exp() + 0.01)

        query_matches = own_matches[:, -episodes.query.shape[1] :]
        negative_query_losses = -(1.02 - query_matches).log() * (1 - episodes.labels)

        contrastive_loss = contrastive_losses.sum(1) / is_positive.sum(1)
        loss = (contrastive_loss + poisson_loss + negative_query_losses.mean(1)).mean()
        return ConceptOutput(loss=loss, logits=query_matches.logit(1e-6))

    @override
    def frozen_features(self, pixel_values: torch.Tensor) -> torch.Tensor:
        if self.backbone is None:
            return extract_regions(pixel_values, self.config.max_objects)
        # Region 0 is the whole image, and the others are the patches in row-major order.
        pooled_output, feature_map = self.backbone(pixel_values)
        grid_size = self.config.patch_grid
        centers = [(index + 0.5) / grid_size for index in range(grid_size)]
        patch_geometry = [[1, x, y, 0.5 / grid_size] for y in centers for x in centers]
        geometry = pooled_output.new_tensor([[1, 0.5, 0.5, 0.5], *patch_geometry]).expand(len(pooled_output), -1, -1)
        patch_features = F.adaptive_avg_pool2d(feature_map, grid_size).flatten(2).mT
        appearance = torch.cat([pooled_output[:, None], patch_features], 1)
        return torch.cat([geometry, appearance], 2)

    @override
    def induce(self, clues: Clues) -> Concept:
        if clues.input_ids is not None:
            if clues.negatives.shape[1]:
                raise NegativesWithDescriptionError(
                    "This model uses negatives to search for a description, so it cannot take both"
                )
            descriptions = self.description_encoder(clues.input_ids)[:, None]
            state = {
                "descriptions": descriptions,
                "posterior": torch.ones_like(descriptions[..., 0]),
                "weights": self.calibration[_USER_DESCRIPTION],
            }
            return Concept(state, clues.input_ids)

        index = self._get_description_index()
        candidate_ids, scores = self._search_descriptions(index, clues)
        state = {
            "candidate_ids": candidate_ids,
            "descriptions": index.vectors[candidate_ids],
            "posterior": scores.softmax(1),
            "log_evidence": scores.logsumexp(1),  # the log Bayes factor of a shared concept against unrelated images
            "weights": self.calibration[_SEARCHED_DESCRIPTION],
        }
        if self.appearance:
            state["support_features"] = clues.embeddings[clues.support, 0, GEOMETRY_SIZE:]
            state["support_mask"] = clues.support >= 0
        return Concept(state, index.get_input_ids(candidate_ids[:, 0]))

    @override
    def score(self, concept: Concept, queries: torch.Tensor) -> torch.Tensor:
        return self._compute_calibration_features(concept, queries) @ concept.state["weights"].float()

    @override
    def describe(self, concept: Concept, examples: torch.Tensor) -> list[tuple[torch.Tensor, float]]:
        candidate_ids = concept.state["candidate_ids"][0, :_MAX_DESCRIPTION_COUNT]
        probabilities = concept.state["posterior"][0, :_MAX_DESCRIPTION_COUNT]
        input_ids = self._get_description_index().get_input_ids(candidate_ids[probabilities > 0])
        return list(zip(input_ids, probabilities.tolist(), strict=False))

    @override
    def rank_descriptions(self, clues: Clues) -> tuple[torch.Tensor, torch.Tensor]:
        state = self.induce(clues).state
        input_ids = self._get_description_index().get_input_ids(state["candidate_ids"].flatten())
        return input_ids.unflatten(0, state["candidate_ids"].shape), state["posterior"].log()

    @override
    def get_input_embeddings(self) -> nn.Embedding:
        return self.description_encoder.embedding

    @override
    def set_input_embeddings(self, value: nn.Embedding) -> None:
        self.description_encoder.embedding = value

    @override
    def locate(self, concept: Concept, images: torch.Tensor) -> torch.Tensor:
        boxes = compute_matched_boxes(concept.state["descriptions"][:, 0], self._encode_episode_scenes(images))
        return boxes.masked_fill(self.is_false_of(concept, images)[..., None, None], torch.nan)

    @override
    def is_false_of(self, concept: Concept, images: torch.Tensor) -> torch.Tensor:
        best_description = concept.state["descriptions"][:, :1]
        return match_descriptions(best_description, self._encode_episode_scenes(images))[..., 0] < _MIN_TRUE_MATCH

    @override
    def traits(self, embeddings: torch.Tensor) -> torch.Tensor:
        return embeddings[:, 0, GEOMETRY_SIZE:] if self.backbone else compute_scene_statistics(embeddings)

    @override
    def is_out_of_distribution(self, embeddings: torch.Tensor) -> torch.Tensor:
        is_outlier = super().is_out_of_distribution(embeddings)
        if self.backbone or not self.limits:
            return is_outlier
        *_, mean_color_variation, mean_region_count = self.limits.mean
        appearance = self.standardizer(embeddings[..., GEOMETRY_SIZE:])
        is_photograph = is_single_textured_object(embeddings, appearance, mean_color_variation)
        return is_outlier | (is_photograph & (mean_region_count >= _MIN_MULTI_OBJECT_COUNT))

    @override
    def examples_fit(self, concept: Concept, clues: Clues) -> torch.Tensor:
        return super().examples_fit(concept, clues) if self.backbone else concept.state["log_evidence"]

    @override
    def fit_inputs(self, train: EpisodeTensors) -> None:
        region_mask = train.features[..., 0] > 0
        self.standardizer.fit(train.features[region_mask][:, GEOMETRY_SIZE:])

    @override
    @torch.no_grad()
    def fit_index(self, train: EpisodeTensors, validation: list[EpisodeTensors]) -> None:
        assert train.input_ids is not None
        self.index_ids = train.input_ids.unique(dim=0).to(self.index_ids)
        self.config.index_size, self.config.max_words = self.index_ids.shape
        self._description_index = None
        if self.appearance:
            self.appearance.fit(train.features[:, 0, GEOMETRY_SIZE:], train.support)
        episodes = concatenate_episodes(validation) if validation and self.fits_held_out_labels else train
        described_episodes = train if episodes.input_ids is None else episodes
        self.calibration[_SEARCHED_DESCRIPTION] = self._fit_calibration(episodes, use_gold_descriptions=False)
        self.calibration[_USER_DESCRIPTION] = self._fit_calibration(described_episodes, use_gold_descriptions=True)

    @property
    @override
    def embedding_name(self) -> str:
        # A concept that records SHIPPED_MODEL_NAME selects the shipped model, so no other model may use that name.
        directory = Path(self.name_or_path).resolve()
        is_in_package = Path(__file__).resolve().is_relative_to(directory.parent / "models")
        if directory.name == SHIPPED_MODEL_NAME and not is_in_package:
            return f"{self.config.model_type} ./{directory.name}"
        return super().embedding_name

    @override
    def compute_embedding_fingerprint(self) -> str:
        # The embeddings depend on no trained weight, so a concept stays valid after further training.
        config = self.config
        settings = [config.model_type, config.backbone_spec, config.patch_grid, config.max_objects]
        return compute_fingerprint(settings, self.backbone)

    @override
    def warm_up(self) -> None:
        if len(self.index_ids):
            self._get_description_index()

    @override
    def train(self, mode: bool = True) -> Self:
        if mode:
            self._description_index = None  # its vectors depend on the weights
        return super().train(mode)

    @override
    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._description_index = None
        super()._load_from_state_dict(*args, **kwargs)

    @torch.no_grad()
    def _get_description_index(self) -> DescriptionIndex:
        """Return the cached index. Rebuild it if it is full, or if the model's device or dtype has changed."""
        self.validate_index()
        index = self._description_index
        if index is None or index.is_full or (index.vectors.device, index.vectors.dtype) != (self.device, self.dtype):
            index = self._description_index = DescriptionIndex(self.index_ids, self.description_encoder)
        return index

    def _encode_scenes(self, features: torch.Tensor) -> SceneEmbeddings:
        """Return the embeddings of region features of shape (images, regions, width)."""
        if features.device.type == "cpu":  # on a GPU, the host synchronization costs more than the padding regions
            max_region_count = int(features[..., 0].sum(1).max())
            features = features[:, :max_region_count]
        geometry, appearance = features[..., :GEOMETRY_SIZE], features[..., GEOMETRY_SIZE:]
        scenes = self.scene_encoder(geometry.to(self.dtype), self.standardizer(appearance))
        if not self.config.pool_regions:
            return scenes
        mask = geometry[..., :1]
        mean_region = (scenes.regions * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True)
        return SceneEmbeddings(mean_region, scenes.relations[:, :1, :1], geometry[:, :1])

    def _encode_episode_scenes(self, features: torch.Tensor) -> SceneEmbeddings:
        """Return the embeddings of region features of shape (episodes, images, regions, width)."""
        scenes = self._encode_scenes(features.flatten(0, 1))
        return SceneEmbeddings(*(tensor.unflatten(0, features.shape[:2]) for tensor in scenes))

    def _get_log_base_rate(self, descriptions: torch.Tensor) -> torch.Tensor:
        """Return the predicted log base rate of encoded descriptions, or zeros without `rate_correction`."""
        return descriptions[..., -1].clamp(-9, 0) * self.config.rate_correction

    def _compute_log_likelihood_ratio(self, matches: torch.Tensor, descriptions: torch.Tensor) -> torch.Tensor:
        """Return log(match / base rate), of shape (episodes, images, candidates).

        Without the division, a vague description that is true of most images would have the highest likelihood.
        """
        return (matches.float() + _MATCH_FLOOR).log() - self._get_log_base_rate(descriptions)[:, None]

    def _search_descriptions(self, index: DescriptionIndex, clues: Clues) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the ids and the unnormalized log posterior (episodes, candidates) of the best descriptions."""
        shot_count = clues.support.shape[1]
        examples = torch.cat([clues.support, clues.negatives], 1)
        example_mask = (examples >= 0)[..., None]
        distinct_images, scene_indices = examples.where(examples >= 0, examples[:, :1]).unique(return_inverse=True)
        scenes = self._encode_scenes(clues.embeddings[distinct_images])

        training_descriptions = index.vectors[None, : index.training_count]
        batch_size = max(1, _MAX_BATCH_MATCHES // (index.training_count * scenes.regions.shape[1]))
        image_bounds = []
        for batch in torch.arange(len(distinct_images), device=self.device)[None].split(batch_size, 1):
            match_bounds = compute_match_upper_bound(training_descriptions, scenes.select_images(batch))
            image_bounds.append(self._compute_log_likelihood_ratio(match_bounds, training_descriptions)[0])
        bounds_by_image = torch.cat(image_bounds)
        # Negatives can only lower a description's likelihood, so the bound is valid without them.
        weights = example_mask[:, :shot_count, 0].to(bounds_by_image)
        bounds = F.embedding_bag(scene_indices[:, :shot_count], bounds_by_image, mode="sum", per_sample_weights=weights)

        def compute_log_likelihood(descriptions: torch.Tensor, episodes: torch.Tensor) -> torch.Tensor:
            matches = match_descriptions(descriptions, scenes.select_images(scene_indices[episodes])).float()
            positive_terms = self._compute_log_likelihood_ratio(matches[:, :shot_count], descriptions)
            negative_terms = (1 - matches[:, shot_count:] + _MATCH_FLOOR).log()
            return (torch.cat([positive_terms, negative_terms], 1) * example_mask[episodes]).sum(1)

        return index.search_descriptions(bounds, compute_log_likelihood, self.config.edit_rounds, self.config.beam_size)

    def _compute_calibration_features(self, concept: Concept, queries: torch.Tensor) -> torch.Tensor:
        """Return the inputs (episodes, queries, features) of the logistic regression in `calibration`."""
        state = concept.state
        matches = match_descriptions(state["descriptions"], self._encode_episode_scenes(queries)).float()
        weighted_matches = matches * state["posterior"][:, None]
        base_rates = self._get_log_base_rate(state["descriptions"]).exp()
        likelihood_ratio = (weighted_matches / base_rates[:, None]).sum(2)
        bias = torch.ones_like(likelihood_ratio)
        features = [bias, (likelihood_ratio + 0.01).log(), weighted_matches.sum(2).logit(1e-3)]
        if self.appearance and "support_features" in state:
            query_features = queries[:, :, 0, GEOMETRY_SIZE:]
            similarities = self.appearance(state["support_features"], state["support_mask"], query_features)
            features += [_SIMILARITY_SCALE * similarity for similarity in similarities]
        elif self.appearance:  # the user's description replaces the support images
            features += [torch.zeros_like(bias)] * len(AppearanceSimilarity._fields)
        return torch.stack(features, 2)

    def _fit_calibration(self, episodes: EpisodeTensors, use_gold_descriptions: bool) -> torch.Tensor:
        """Return one row of `calibration`, fitted on the query labels of `episodes`."""
        episodes = episodes.sample(_MAX_CALIBRATION_EPISODES)
        assert episodes.labels is not None
        features = []
        for batch in episodes.iter_batches(_CALIBRATION_BATCH_SIZE, self.device):
            input_ids = batch.input_ids if use_gold_descriptions else None
            concept = self.induce(Clues(batch.features, batch.support, batch.support[:, :0], input_ids))
            features.append(self._compute_calibration_features(concept, batch.features[batch.query]).flatten(0, 1))
        similarity_count = self.calibration.shape[1] - len(_PRIOR_WEIGHTS)
        prior = F.pad(self.calibration.new_tensor(_PRIOR_WEIGHTS), (0, similarity_count))
        return fit_logistic_regression(torch.cat(features), episodes.labels.flatten(), prior)


def _compute_soft_match(descriptions: torch.Tensor, scenes: SceneEmbeddings) -> torch.Tensor:
    """Return a version of `match_descriptions` for training, which has a gradient for every pair of regions."""
    pair_sum = match_region_pairs(descriptions, scenes).float().sum((2, 3))
    return torch.tanh(2 * pair_sum) + _EPSILON


class AppearanceSimilarity(NamedTuple):
    """Cosine similarities between queries and support sets, each of shape (episodes, queries).

    Attributes:
        to_prototype: The similarity to the mean support image.
        to_nearest: The similarity to the nearest support image.
        cohesion: The norm of the mean support image, which is high if the support images are similar to each other.
    """

    to_prototype: torch.Tensor
    to_nearest: torch.Tensor
    cohesion: torch.Tensor


class AppearanceComparator(nn.Module):
    """Compares queries with support images, without descriptions, after within-concept whitening.

    Args:
        width: The size of the backbone's features.

    Attributes:
        mean: The mean normalized feature vector of the training images.
        whitening: The inverse square root of the shrunk within-concept covariance.
        usual_agreement: The mean cosine similarity between two support images of a training episode.
    """

    mean: torch.Tensor
    whitening: torch.Tensor
    usual_agreement: torch.Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("whitening", torch.eye(width))
        self.register_buffer("usual_agreement", torch.zeros(()))

    def fit(self, features: torch.Tensor, support: torch.Tensor) -> None:
        """Fit all buffers on the training episodes.

        Args:
            features: Image features, of shape (images, width).
            support: Indices of the support images, of shape (episodes, shots), padded with -1.
        """
        vectors = F.normalize(features, dim=1)
        residuals = (vectors[support] - support_mean(vectors, support)[:, None])[support >= 0]
        variances, eigenvectors = torch.linalg.eigh((residuals.T @ residuals).cpu().double())
        shrinkage_target = variances.mean() * _COVARIANCE_SHRINKAGE
        variances = variances.clamp(min=0) * (1 - _COVARIANCE_SHRINKAGE) + shrinkage_target + 1e-9
        self.mean.copy_(vectors.mean(0))
        self.whitening.copy_(eigenvectors * variances.rsqrt() @ eigenvectors.T)
        pairwise_similarity = self._compute_pairwise_similarity(self._whiten_features(features)[support], support >= 0)
        self.usual_agreement.copy_(pairwise_similarity.mean())

    def forward(self, support: torch.Tensor, support_mask: torch.Tensor, queries: torch.Tensor) -> AppearanceSimilarity:
        """Compute the similarities that a support set of `_REFERENCE_SHOT_COUNT` images would be expected to give.

        Args:
            support: Support features, of shape (episodes, shots, width).
            support_mask: False for padding, of shape (episodes, shots).
            queries: Query features, of shape (episodes, queries, width).

        Returns:
            Three similarities for each query.
        """
        support = self._whiten_features(support)
        shot_counts = support_mask.sum(1)[:, None, None]
        cosines = self._whiten_features(queries) @ support.mT

        pairwise_similarity = self._compute_pairwise_similarity(support, support_mask)
        squared_norm = (1 + (_REFERENCE_SHOT_COUNT - 1) * pairwise_similarity) / _REFERENCE_SHOT_COUNT
        cohesion = squared_norm.clamp(min=0.01).sqrt()
        to_prototype = (cosines * support_mask[:, None]).sum(2) / shot_counts[..., 0] / cohesion

        # The expected maximum cosine over that many draws, with replacement, from the support images.
        ranks = torch.arange(support_mask.shape[1] + 1, device=queries.device)
        rank_probabilities = -((1 - ranks / shot_counts).clamp(min=0) ** _REFERENCE_SHOT_COUNT).diff(dim=2)
        sorted_cosines = cosines.masked_fill(~support_mask[:, None], -1).sort(2, descending=True).values
        to_nearest = (sorted_cosines * rank_probabilities).sum(2)
        return AppearanceSimilarity(to_prototype, to_nearest, cohesion.expand_as(to_nearest))

    def _whiten_features(self, features: torch.Tensor) -> torch.Tensor:
        centered_features = F.normalize(features, dim=-1) - self.mean.to(features)
        return F.normalize(centered_features @ self.whitening.to(features), dim=-1)

    def _compute_pairwise_similarity(self, support: torch.Tensor, support_mask: torch.Tensor) -> torch.Tensor:
        """Return the mean cosine (episodes, 1) between two distinct support images, or the training mean for one."""
        shot_counts = support_mask.sum(1, keepdim=True)
        squared_sum_norm = (support * support_mask[..., None]).sum(1).square().sum(1, keepdim=True)
        mean_cosine = (squared_sum_norm / shot_counts - 1) / (shot_counts - 1)
        return mean_cosine.where(shot_counts > 1, self.usual_agreement.to(squared_sum_norm))

"""The model for photographs: a frozen image-text encoder, a phrase vocabulary and a small interpreter."""

import os
from pathlib import Path
from typing import Any, Self, override

import torch
from safetensors.torch import load_file
from torch.nn import functional as F
from tqdm.auto import tqdm
from transformers.utils import cached_file

from latentlang.cache.feature_cache import FeatureIndex
from latentlang.cache.frozen_encoder import FrozenEncoder, compute_fingerprint, extract_text_features
from latentlang.migrations.photos import convert_label_features, convert_weights, is_outdated_format
from latentlang.models.common.dual_encoder import DualEncoder, fetch_encoder_spec
from latentlang.models.common.modeling_base import strip_local_path
from latentlang.models.few_shot.abstention import ScoreOutput
from latentlang.models.few_shot.concept import Concept
from latentlang.models.few_shot.inputs import SCORING_BATCH_SIZE, Clues, EmbeddingSet, EpisodeTensors, support_mean
from latentlang.models.few_shot.modeling_few_shot import ConceptModel
from latentlang.models.image_classifier.scoring import GRID_SIZE

from .adaptation import adapt_model, initialize_from_pretrained
from .background import BackgroundPrior
from .classifier import LinearClassifier
from .configuration_photos import PhotosConfig
from .descriptions import describe_examples
from .differences import describe_differences
from .image_features import (
    STATISTIC_COUNT,
    ImageFeatures,
    get_record_size,
    pack_vision_output,
    unpack_global_embeddings,
)
from .induction import InductionContext, induce_binary, induce_classes
from .interpreter import PhraseIndex, PhraseInterpreter
from .processing_photos import PhotosProcessor, decode_texts, encode_texts
from .vocabulary import PhraseVocabulary

PROMPTS = ("this is a photo of {}.", "{}", "a photo with {} in it.")
WORDNET_LICENSE_NAME = "LICENSE.wordnet"
COSINE_SCALE = 10  # keeps the regularization of the cosine baseline's slope weak
UPPER_BOUND_BATCH_SIZE = 4 * SCORING_BATCH_SIZE  # no batch is converted to float32
TEXT_BATCH_SIZE = 256
_SHIPPED_MODEL_DIRECTORY = Path(__file__).parents[2] / "photos_model"


class PhotosModel(ConceptModel):
    """Fits a `LinearClassifier` on frozen features, with given or retrieved descriptions as its prior.

    With `prototype_only`, or a vision-only backbone, it is the cosine with the mean example.

    Args:
        config: The configuration. A new one starts from the weights of the shipped model.
        vocabulary: The phrases of a new model, in place of the shipped model's.
    """

    config_class = PhotosConfig
    processor_class = PhotosProcessor
    closed_form = True
    fits_held_out_labels = True
    accepts_read_only_features = True
    calibration: torch.Tensor  # (2,): the offset and slope of the cosine baseline's logits
    basis: torch.Tensor  # (patch_width, width): the directions that patch embeddings are projected onto
    gibberish_direction: torch.Tensor  # (width,): the mean embedding of random letters, or zeros if it is unknown

    def __init__(self, config: PhotosConfig, vocabulary: PhraseVocabulary | None = None) -> None:
        if not (config.encoder_spec or config.backbone_spec):
            config.encoder_spec = fetch_encoder_spec(config.backbone)
            if config.encoder_spec:
                config.image_size = config.encoder_spec["size"]
        if config.encoder_spec:
            config.backbone = strip_local_path(config.backbone)
        super().__init__(config)
        self.takes_negatives = self.takes_without = self.takes_boxes = config.speaks
        self.combines = self.is_open_set = self.requires_unbatched_induction = config.speaks
        self.register_buffer("calibration", torch.tensor([0.0, 1.0]))
        self._dual_encoder: DualEncoder | None = None
        self._text_caches: dict[Path, FeatureIndex] = {}
        if config.speaks and config.cell_width:
            self.build_submodules()
        elif config.speaks:
            initialize_from_pretrained(self, PhotosModel.load_shipped_model(), vocabulary)
        self.post_init()

    def build_submodules(self) -> None:
        """Create the vocabulary, the interpreter and the background prior, with the sizes in the config."""
        config, width = self.config, self.config.encoder_spec["width"]
        self.vocabulary = PhraseVocabulary(config.phrase_count, width, config.phrase_bytes)
        self.interpreter = PhraseInterpreter(width, config.cell_width, config.landmarks)
        self.world = BackgroundPrior(width, config.cell_width)  # the attribute's name is a checkpoint key
        self.register_buffer("basis", torch.zeros(config.cell_width, width))
        self.register_buffer("gibberish_direction", torch.zeros(width))
        config.has_token_statistics = True

    @classmethod
    def load_shipped_model(cls) -> Self:
        """Load the checkpoint that is installed with the package.

        Returns:
            The model.
        """
        return cls.from_pretrained(_SHIPPED_MODEL_DIRECTORY)

    @classmethod
    @override
    def from_pretrained(cls, path: str | os.PathLike[str] | None, *args: Any, **kwargs: Any) -> Self:
        kwargs["dtype"] = torch.float32  # the weights are small, and `config.precision` applies to the encoder
        hub_kwargs = {name: kwargs[name] for name in ("revision", "token", "cache_dir", "subfolder") if name in kwargs}
        config = kwargs.get("config") or PhotosConfig.from_pretrained(path, **hub_kwargs)
        if path is None or not is_outdated_format(config):
            return super().from_pretrained(path, *args, **kwargs)
        weights = load_file(cached_file(path, "model.safetensors", **hub_kwargs))
        kwargs |= {"state_dict": convert_weights(cls, config, weights), "config": config}
        result = super().from_pretrained(None, *args, **kwargs)
        model = result[0] if isinstance(result, tuple) else result
        model.name_or_path = os.fspath(path)
        return result

    @override
    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        # WordNet's license must accompany every copy of its words.
        candidates = (Path(root, WORDNET_LICENSE_NAME) for root in (_SHIPPED_MODEL_DIRECTORY, self.name_or_path))
        license_path = next(filter(Path.is_file, candidates), None)
        if self.config.speaks and license_path:
            Path(save_directory).mkdir(parents=True, exist_ok=True)
            Path(save_directory, WORDNET_LICENSE_NAME).write_bytes(license_path.read_bytes())
        super().save_pretrained(save_directory, *args, **kwargs)

    @property
    def device(self) -> torch.device:
        """The device of the buffers, as the model may have no parameters."""
        return self.calibration.device

    @property
    def dual_encoder(self) -> DualEncoder:
        """The image-text encoder, on the model's device."""
        spec, precision = self.config.encoder_spec, self.config.precision
        self._dual_encoder = DualEncoder.get_or_create(self._dual_encoder, spec, precision, self.device)
        return self._dual_encoder

    @property
    def phrase_index(self) -> PhraseIndex:
        """The interpreter with its vocabulary."""
        return PhraseIndex(self.interpreter, self.vocabulary, self.basis)

    def set_vocabulary(self, vocabulary: PhraseVocabulary) -> None:
        """Replace the vocabulary, and record its sizes in the config.

        Args:
            vocabulary: The new vocabulary.
        """
        self.vocabulary = vocabulary.to(self.device)
        self.config.phrase_count = len(vocabulary)
        self.config.phrase_bytes = len(vocabulary.text)

    def fit_background(self, images: ImageFeatures) -> None:
        """Fit the background prior, and the interpreter's mean embeddings.

        Args:
            images: Features of typical photographs.
        """
        self.world.fit(images)
        self.interpreter.usual_whole.copy_(self.world.mean_embedding)
        self.interpreter.usual_cell.copy_(self.world.cell_mean)

    @override
    def frozen_features(self, pixel_values: torch.Tensor) -> torch.Tensor:
        if self.config.speaks:
            return pack_vision_output(self.dual_encoder.encode_images(pixel_values, GRID_SIZE), self.basis)
        if self.backbone:
            return self.pool_features(pixel_values)
        return self.dual_encoder.embed_images(pixel_values).half()

    @override
    def get_frozen_encoder(self) -> FrozenEncoder:
        if self.backbone:
            return super().get_frozen_encoder()
        return FrozenEncoder(self.extract_features, self.dual_encoder.image_fingerprint + self.get_embedding_layout())

    @override
    def represent_in_batches(self, features: torch.Tensor) -> torch.Tensor:
        return features

    @property
    @override
    def embedding_name(self) -> str:
        return self.config.backbone

    @override
    def compute_embedding_fingerprint(self) -> str:
        # It depends on the encoder alone, so a concept works with every model on that encoder.
        if self.backbone:
            return compute_fingerprint(self.backbone.spec, self.backbone)
        return self.dual_encoder.weights_fingerprint

    @override
    def get_embedding_layout(self) -> str:
        return compute_fingerprint([GRID_SIZE, STATISTIC_COUNT], [self.basis]) if self.config.speaks else ""

    @override
    def get_annotation_embeddings(self, concept: Concept) -> torch.Tensor:
        if concept.layout == self.get_embedding_layout():
            return concept.embeddings
        if self.config.speaks:
            return convert_label_features(concept.embeddings, concept.layout, self.basis.cpu())
        if concept.layout:
            return unpack_global_embeddings(concept.embeddings, self.config.encoder_spec["width"]).half()
        return concept.embeddings.half()

    @override
    def get_global_embeddings(self, embeddings: torch.Tensor) -> torch.Tensor:
        if not self.config.speaks:
            return super().get_global_embeddings(embeddings)
        return F.normalize(unpack_global_embeddings(embeddings, self.world.width))

    def encode_phrases(self, phrases: list[str], prompts: tuple[str, ...] = PROMPTS[:1]) -> torch.Tensor:
        """Embed phrases with the text encoder, through the feature cache.

        Args:
            phrases: K phrases.
            prompts: Format strings, over which the embeddings are averaged.

        Returns:
            Embeddings of shape (K, width).
        """
        dual_encoder = self.dual_encoder

        def encode_batch(input_ids: torch.Tensor) -> torch.Tensor:
            return dual_encoder.encode_texts(decode_texts(input_ids.clamp(min=0)))

        fingerprint = compute_fingerprint(["text", dual_encoder.weights_fingerprint])
        encoder = FrozenEncoder(encode_batch, fingerprint, self._text_caches)
        input_ids = encode_texts(prompt.format(phrase.rstrip(". ")) for phrase in phrases for prompt in prompts)
        batches = input_ids.where(input_ids > 0, -1).split(TEXT_BATCH_SIZE)
        progress = tqdm(batches, "Encoding phrases", delay=5, leave=False, disable=None)
        embeddings = torch.cat([extract_text_features(batch, encoder) for batch in progress])
        return embeddings.view(len(phrases), len(prompts), -1).mean(1).to(self.device)

    def encode_query_phrases(self, phrases: list[str]) -> torch.Tensor:
        """Embed a user's phrases, averaged over all the prompts.

        Args:
            phrases: K phrases, of which there may be none.

        Returns:
            Offsets from the vocabulary's mean, of shape (K, width).
        """
        return self.encode_phrases(phrases, PROMPTS) - self.vocabulary.mean if phrases else self.basis[:0]

    @override
    def induce(self, clues: Clues) -> Concept:
        if not self.config.speaks:
            prototypes = F.normalize(support_mean(F.normalize(clues.embeddings.float(), dim=-1), clues.support))
            return Concept(state={"prototypes": prototypes})
        context = InductionContext(self.world, self.phrase_index, self.gibberish_direction, self.encode_query_phrases)
        concept = induce_classes(context, clues) if clues.class_names else induce_binary(context, clues)
        concept.fitted = concept.classifiers[0].to_tensors() if len(concept.classifiers) == 1 else {}
        return concept

    @override
    def recall(self, concept: Concept) -> Concept:
        tensors = {name: tensor.to(self.device) for name, tensor in concept.fitted.items()}
        concept.classifiers = [LinearClassifier.from_tensors(tensors)]
        if concept.description_ids is None:
            concept.description_ids = encode_texts(concept.class_descriptions or [concept.description or ""])
        return concept

    @override
    def score(self, concept: Concept, queries: torch.Tensor) -> torch.Tensor:
        return self.score_with_abstention(concept, queries).logits

    @override
    def score_with_abstention(self, concept: Concept, queries: torch.Tensor) -> ScoreOutput:
        if not self.config.speaks:
            cosines = (F.normalize(queries.float(), dim=-1) @ concept.state["prototypes"][..., None])[..., 0]
            offset, slope = self.calibration
            return ScoreOutput.from_logits(offset + COSINE_SCALE * slope * cosines)
        # A multiclass concept has one classifier, and the same queries in each of its rows.
        logits, boxes = [], []
        for classifier, records in zip(concept.classifiers, queries, strict=False):
            batch_outputs = [self._predict_batch(classifier, batch) for batch in records.split(SCORING_BATCH_SIZE)]
            batch_logits, batch_boxes = zip(*batch_outputs, strict=True)
            logits.append(torch.cat(batch_logits, 1))
            boxes.append(torch.cat(batch_boxes, 1))
        return ScoreOutput.from_logits(torch.cat(logits), torch.cat(boxes))

    def _predict_batch(self, classifier: LinearClassifier, records: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return logits (classes, N), and boxes (classes, N, 4) that are NaN except for each predicted class."""
        images = ImageFeatures(records, self.world.width)
        logits = classifier.compute_logits(images)
        best_logits, best_classes = logits.max(0)
        matches = (best_logits > 0).nonzero()[:, 0]
        boxes = logits.new_full((*logits.shape, 4), torch.nan)
        if len(matches):
            boxes[best_classes[matches], matches] = classifier.compute_boxes(images[matches], best_classes[matches])
        return logits, boxes

    @override
    def compute_upper_bounds(self, concept: Concept, collection: EmbeddingSet) -> torch.Tensor | None:
        has_examples = self.config.speaks and len(concept.positive_embeddings) > 0
        if not has_examples or concept.class_names or concept.user_description:
            return None  # the logit of a description has no useful bound
        batches = collection.iter_feature_prefixes(get_record_size(self.world.width), UPPER_BOUND_BATCH_SIZE)
        images = (ImageFeatures(batch.to(self.device), self.world.width) for batch in batches)
        return torch.cat(list(map(concept.classifiers[0].compute_upper_bounds, images))).cpu()

    @override
    def explain_concept(self, concept: Concept, examples: torch.Tensor, decode: Any) -> list[dict[str, Any]]:
        images = ImageFeatures(examples, self.world.width)
        return describe_examples(concept.state["ranked_phrases"], images, self.phrase_index)

    @override
    def describe_differences(self, first: EmbeddingSet, second: EmbeddingSet) -> list[dict[str, Any]]:
        return describe_differences(first, second, self.world, self.phrase_index)

    @override
    @torch.no_grad()
    def fit(self, train: EpisodeTensors, validation: list[EpisodeTensors]) -> None:
        adapt_model(self, train, validation)

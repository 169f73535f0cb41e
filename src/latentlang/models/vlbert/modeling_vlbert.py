"""VL-BERT (Su et al. 2020) with a classification head (Ma et al. 2021, section 4)."""

from typing import Self, override

import torch
from torch import nn
from torch.nn import functional as F
from transformers import PreTrainedModel

from latentlang.models.common.layers import Standardizer
from latentlang.models.common.pretrained import fetch_network, get_network_spec, rebuild_network
from latentlang.models.documents.image_encoders import RegionEncoder
from latentlang.models.documents.modeling_documents import DocumentModel, DocumentOutput
from latentlang.models.documents.processing_documents import Corpus

from .configuration_vlbert import VLBertConfig

_FREQUENCY_COUNT = 256
_GEOMETRY_WIDTH = 4 * 2 * _FREQUENCY_COUNT
_REGION_TOKEN_TYPE = 2
_MAX_STATISTICS_IMAGES = 5000


def encode_geometry(boxes: torch.Tensor) -> torch.Tensor:
    """Compute the sinusoidal embedding of boxes.

    Args:
        boxes: The center and size of each box, relative to its image, of shape (..., 4).

    Returns:
        256 sines and 256 cosines of each coordinate, of shape (..., 2048).
    """
    wavelengths = 1000 ** (torch.arange(_FREQUENCY_COUNT, device=boxes.device) / _FREQUENCY_COUNT)
    angles = 100 * boxes[..., None] / wavelengths
    return torch.cat([angles.sin(), angles.cos()], -1).flatten(-2)


def _expand_region_geometry(regions: torch.Tensor) -> torch.Tensor:
    """Return the regions with their four leading box coordinates replaced by the geometry embedding."""
    return torch.cat([encode_geometry(regions[..., :4]), regions[..., 4:]], -1)


def _fetch_bert(config: VLBertConfig) -> PreTrainedModel:
    """Return `config.bert` with a third token type for regions, initialized from that of the second segment."""
    overrides = {}
    if config.bert_layers:
        overrides["num_hidden_layers"] = config.bert_layers
    if not config.pretrained:
        overrides |= {"vocab_size": config.specs["tokens"], "pad_token_id": 0}
    bert = fetch_network(config.bert, config.pretrained, **overrides)
    if bert.config.model_type != "bert":
        raise ValueError(f"VL-BERT needs a BERT, and {config.bert} is a {bert.config.model_type} model")
    type_embeddings = bert.embeddings.token_type_embeddings.weight.detach()
    bert.embeddings.token_type_embeddings = nn.Embedding.from_pretrained(type_embeddings[[0, -1, -1]], freeze=False)
    bert.config.type_vocab_size = 3
    return bert


class VLBertModel(DocumentModel):
    """A BERT that reads `[CLS] title [SEP] text [SEP]`, then a token for each image region, then `[END]`.

    Args:
        config: The model's configuration.
    """

    config_class = VLBertConfig
    trains_on_tokens = True

    def __init__(self, config: VLBertConfig) -> None:
        super().__init__(config)
        self.bert = rebuild_network(config.specs["bert"]) if "bert" in config.specs else _fetch_bert(config)
        self.bert.pooler = None
        config.specs.setdefault("bert", get_network_spec(self.bert))
        config.check_max_tokens(self.bert.config.max_position_embeddings)
        hidden_size = self.bert.config.hidden_size
        if "images" in config.inputs:
            self.frozen["regions"] = RegionEncoder(config, config.regions)
            region_width = _GEOMETRY_WIDTH + self.frozen["regions"].width
            # Most geometry features are nearly constant. Without centering, they make the ReLU units die.
            self.standardizer = Standardizer(region_width)
            self.region_projection = nn.Sequential(nn.Dropout(0.1), nn.Linear(region_width, hidden_size), nn.ReLU())
            self.text_norm = nn.LayerNorm(hidden_size)
            self.region_norm = nn.LayerNorm(hidden_size)
            # With both gains at zero, the visual features do not disturb the pretrained BERT at first.
            nn.init.zeros_(self.text_norm.weight)
            nn.init.zeros_(self.region_norm.weight)
            self.image_token = nn.Parameter(0.02 * torch.randn(hidden_size))
            self.end_token = nn.Parameter(0.02 * torch.randn(hidden_size))
        self.head = nn.Sequential(
            nn.Dropout(0.1),
            nn.Linear(hidden_size, config.head_size),
            nn.ReLU(),
            nn.Linear(config.head_size, config.num_labels),
        )
        self.post_init()

    @override
    def train(self, mode: bool = True) -> Self:
        self.bert.embeddings.word_embeddings.requires_grad_(not self.config.freeze_embeddings)
        return super().train(mode)

    @override
    def fit_inputs(self, train: Corpus) -> None:
        regions = train.features.get("regions")
        if regions is not None:
            stride = 1 + len(regions) // _MAX_STATISTICS_IMAGES
            self.standardizer.fit(_expand_region_geometry(regions[::stride].flatten(0, 1)))

    def forward(
        self,
        input_ids: torch.Tensor,
        token_type_ids: torch.Tensor,
        images: torch.Tensor,
        pixel_values: torch.Tensor | None = None,
        regions_features: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
    ) -> DocumentOutput:
        """Classify the output of `DocumentProcessor`.

        Args:
            input_ids: Of shape (B, T), padded with -1.
            token_type_ids: 0 for the title and 1 for the text, of shape (B, T), padded with -1.
            images: Each document's indices into the N distinct images, of shape (B, M), padded with -1.
            pixel_values: uint8, of shape (N, 3, H, W).
            regions_features: The output of `RegionEncoder`, which replaces `pixel_values`: (N, R, 4 + width).
            labels: Float indicators, of shape (B, num_labels).

        Returns:
            The logits, the last hidden states and, with `labels`, the cross-entropy loss.
        """
        attention_mask = input_ids >= 0
        token_type_ids = token_type_ids.clamp(min=0)
        embeddings = self.bert.embeddings.word_embeddings(input_ids.clamp(min=0))
        position_ids = torch.arange(input_ids.shape[1], device=self.device).expand_as(input_ids)

        if "regions" in self.frozen:
            if regions_features is None:
                if pixel_values is None:
                    raise ValueError("Pass pixel_values or regions_features")
                regions_features = self.run_frozen_encoder("regions", pixel_values)
            global_features, region_embeddings, region_mask = self._embed_regions(regions_features, images)
            # All regions share the position after the text, and [END] has the next one.
            region_position_ids = attention_mask.sum(1, keepdim=True).expand_as(region_mask).clone()
            region_position_ids[:, -1] += 1
            embeddings = torch.cat([embeddings + self.text_norm(global_features)[:, None], region_embeddings], 1)
            attention_mask = torch.cat([attention_mask, region_mask], 1)
            position_ids = torch.cat([position_ids, region_position_ids], 1)
            token_type_ids = F.pad(token_type_ids, (0, region_mask.shape[1]), value=_REGION_TOKEN_TYPE)

        hidden_states = self.bert(
            inputs_embeds=embeddings,
            attention_mask=attention_mask,
            token_type_ids=token_type_ids,
            position_ids=position_ids,
        ).last_hidden_state
        if self.config.pooling == "mean":
            pooled_output = F.layer_norm((hidden_states * attention_mask[..., None]).sum(1), hidden_states.shape[2:])
        else:
            pooled_output = hidden_states[:, 0]
        logits = self.head(pooled_output).float()

        if labels is None:
            loss = None
        elif self.config.multi_label:
            loss = F.binary_cross_entropy_with_logits(logits, labels, reduction="sum") / len(labels)
        else:
            loss = F.cross_entropy(logits, labels)
        return DocumentOutput(loss=loss, logits=logits, last_hidden_state=hidden_states)

    def _embed_regions(self, regions: torch.Tensor, image_indices: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Return the mean whole-image feature (B, H), the region and [END] embeddings (B, K, H), and their mask."""
        has_image = image_indices >= 0
        regions = F.pad(regions, (0, 0, 0, 0, 0, 1))[image_indices]  # index -1 selects the appended zeros
        features = self.region_projection(self.standardizer(_expand_region_geometry(regions)))
        global_feature_sums = (features[:, :, 0] * has_image[..., None]).sum(1)
        global_features = global_feature_sums / has_image.sum(1, keepdim=True).clamp(min=1)
        embeddings = self.image_token + self.region_norm(features.flatten(1, 2))
        embeddings = torch.cat([embeddings, self.end_token.expand(len(embeddings), 1, -1)], 1)
        mask = F.pad(has_image.repeat_interleave(regions.shape[2], 1), (0, 1), value=True)
        return global_features, embeddings, mask

"""For every family of backbone, the pooled output equals that of the backbone's own library."""

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from tiny_networks import save_tiny_encoder
from torch.nn import functional as F
from transformers import AutoImageProcessor, AutoModel, AutoTokenizer

from latentlang import PhotosConfig, PhotosModel, PhotosProcessor
from latentlang.models.common.pretrained import Backbone
from latentlang.models.photos.image_features import unpack_global_embeddings

PIXELS = torch.randint(256, (2, 3, 32, 32), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
VIT_SETTINGS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
CNN_SETTINGS = {"hidden_sizes": [8, 16], "depths": [1, 1]}


def normalize_pixels(backbone):
    mean, std = (torch.tensor(backbone.spec[name])[:, None, None] for name in ("mean", "std"))
    return (PIXELS / 255 - mean) / std


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_vit3", "test_convnext", "test_efficientnet"])
def test_timm_backbone_matches_timm(name):
    backbone = Backbone.create(name, 32, pretrained=False, frozen=True)
    reference = timm.create_model(name, num_classes=0, **{"img_size": 32} if "vit" in name else {}).eval()
    reference.load_state_dict(backbone.network.state_dict())
    torch.testing.assert_close(backbone(PIXELS)[0], reference(normalize_pixels(backbone)), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("ViT", VIT_SETTINGS),
        ("Dinov2", VIT_SETTINGS),
        ("ResNet", CNN_SETTINGS),
        ("ConvNext", CNN_SETTINGS | {"num_stages": 2}),
        ("Swin", {"embed_dim": 8, "depths": [1, 1], "num_heads": [2, 2], "image_size": 32, "window_size": 4}),
        ("Siglip", None),
        ("CLIP", None),
    ],
)
def test_transformers_backbone_matches_transformers(family, settings, tmp_path):
    if settings:
        AutoModel.from_config(getattr(transformers, f"{family}Config")(**settings)).save_pretrained(tmp_path)
        transformers.ViTImageProcessor().save_pretrained(tmp_path)
    else:
        save_tiny_encoder(tmp_path, family)
    backbone = Backbone.create(str(tmp_path), 32, pretrained=True, frozen=True)
    reference = AutoModel.from_pretrained(tmp_path)
    output = getattr(reference, "vision_model", reference)(normalize_pixels(backbone))
    expected = output.last_hidden_state[:, 0] if family == "ViT" else output.pooler_output.flatten(1)
    torch.testing.assert_close(backbone(PIXELS)[0], expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("family", ["Siglip", "CLIP"])
@pytest.mark.parametrize(("precision", "min_similarity"), [("float32", 0.9999), ("auto", 0.99), ("int8", 0.99)])
def test_dual_encoder_matches_transformers_with_its_preprocessing(family, precision, min_similarity, tmp_path):
    if precision == "int8" and not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("needs an x86 processor")
    config = PhotosConfig(backbone=save_tiny_encoder(tmp_path, family), precision=precision, max_phrases=9)
    processor = PhotosProcessor.create_for_model(config, [], ())
    model, reference = PhotosModel(config), AutoModel.from_pretrained(tmp_path)
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(3, 6, 3), dtype=np.uint8)).resize((192, 96))
    image_output = reference.get_image_features(
        **AutoImageProcessor.from_pretrained(tmp_path)(image, return_tensors="pt")
    )
    image_embedding = unpack_global_embeddings(
        model.embed(processor.framing(image)[None]), config.encoder_spec["width"]
    )
    assert F.cosine_similarity(image_embedding, image_output.pooler_output) > min_similarity
    tokens = AutoTokenizer.from_pretrained(tmp_path)(
        ["this is a photo of red."], padding="max_length", max_length=32, return_tensors="pt"
    )
    assert (
        F.cosine_similarity(model.encode_phrases(["Red"]), reference.get_text_features(**tokens).pooler_output)
        > min_similarity
    )

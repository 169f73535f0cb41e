"""Tiny networks with random weights that replace the pretrained ones, and recipes that use them."""

import torch
import transformers
from samples import TOPICS
from transformers import AutoModel

from latentlang.models.common.tokenization import train_word_tokenizer

TRANSFORMER_SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def save_tiny_encoder(directory, family="Siglip", width=16):
    """Save an image-text encoder with its tokenizer and image processor, and return the directory."""
    torch.manual_seed(0)
    sizes = TRANSFORMER_SIZES | {"hidden_size": width}
    tokenizer = train_word_tokenizer(["this is a photo of something red green blue circle square man people left"])
    token_ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = getattr(transformers, f"{family}Config")(
        text_config={"vocab_size": len(tokenizer), "max_position_embeddings": 32, **token_ids, **sizes},
        vision_config={"image_size": 32, "patch_size": 8, **sizes},
    )
    if family == "CLIP":
        config.projection_dim = 12
        image_settings = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
    else:
        image_settings = {"size": {"height": 32, "width": 32}}
    AutoModel.from_config(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    getattr(transformers, f"{family}ImageProcessor")(**image_settings).save_pretrained(directory)
    return str(directory)


def create_tiny_recipes(directory):
    """Save the networks in `directory`, and return the keywords of `latentlang.train` for each model's name."""
    torch.manual_seed(0)
    vit, bert, detector = (str(directory / name) for name in ("vit", "bert", "detector"))
    vit_config = transformers.ViTConfig(image_size=32, patch_size=8, initializer_range=0.3, **TRANSFORMER_SIZES)
    transformers.ViTModel(vit_config).save_pretrained(vit)
    tokenizer = train_word_tokenizer([*TOPICS.values(), "the a note"])
    bert_config = transformers.BertConfig(vocab_size=len(tokenizer), **TRANSFORMER_SIZES)
    transformers.BertModel(bert_config).save_pretrained(bert)
    tokenizer.save_pretrained(bert)
    yolos_config = transformers.YolosConfig(
        image_size=[32, 32], patch_size=8, num_detection_tokens=5, **TRANSFORMER_SIZES
    )
    transformers.YolosForObjectDetection(yolos_config).save_pretrained(detector)
    for path in (vit, detector):
        transformers.ViTImageProcessor().save_pretrained(path)
    siglip = save_tiny_encoder(directory / "siglip")

    training = {"max_steps": 4, "eval_steps": 2, "per_device_train_batch_size": 8, "bf16": False, "disable_tqdm": True}
    backbone_settings = {"backbone": vit, "image_size": 32}
    detector_settings = {"detector": detector, "detector_size": 48}
    l3_settings = {**backbone_settings, "backbone_stage": None, "hidden_size": 16, **training}
    relational_settings = {"hidden_size": 8, "concept_size": 8, **training}
    return {
        **{method: {"recipe": f"{method}-vgg16", **l3_settings} for method in ("l3", "retrieval", "lsl", "meta")},
        "relational": {"recipe": "relational", **relational_settings},
        "relational-photos": {"recipe": "relational-photos", **relational_settings, **backbone_settings},
        "photos": {"recipe": "photos", "backbone": siglip, "max_phrases": 60},
        "prototype": {"recipe": "prototype", **backbone_settings},
        "majority": {"recipe": "majority"},
        "bow-sift": {"recipe": "bow-sift", "image_size": 64},
        "documents": {"recipe": "documents", "encoder": bert, "backbone": siglip},
        "scratch": {
            "recipe": "bow-detector",
            "text_features": ["sent2vec", "bert"],
            "pretraining_steps": 5,
            "image_size": 32,
            **detector_settings,
        },
        "vlbert": {
            "recipe": "vlbert",
            "bert": bert,
            "head_size": 16,
            "eval_strategy": "steps",
            **backbone_settings,
            **detector_settings,
            **training,
        },
    }

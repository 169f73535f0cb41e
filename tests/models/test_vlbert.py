"""VL-BERT's input layout."""

import math

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

import latentlang
from latentlang.models.vlbert.modeling_vlbert import encode_geometry
from latentlang.training.initialization import create_document_model


def create_vlbert(recipes, documents, **settings):
    network_settings = {key: recipes["vlbert"][key] for key in ("bert", "backbone", "detector", "image_size")}
    config = latentlang.VLBertConfig(**network_settings, **settings)
    model, processor = create_document_model(config, latentlang.load_documents(documents)["train"])
    return model.eval(), processor


def test_text_only_model_matches_bert(recipes, documents):
    model, processor = create_vlbert(recipes, documents, inputs=["title", "text"])
    actual = model(**processor({"title": "a note", "text": "apple saw", "images": ["never-opened.png"]}))
    tokenizer = AutoTokenizer.from_pretrained(recipes["vlbert"]["bert"])
    bert = AutoModel.from_pretrained(recipes["vlbert"]["bert"])
    expected = bert(**tokenizer("a note", "apple saw", return_tensors="pt", return_token_type_ids=True))
    torch.testing.assert_close(actual.last_hidden_state, expected.last_hidden_state)


def test_regions_and_end_token_follow_the_text(recipes, documents):
    model, processor = create_vlbert(recipes, documents, regions=1, max_tokens=1)
    bert_inputs = {}
    model.bert.register_forward_pre_hook(lambda _, __, inputs: bert_inputs.update(inputs), with_kwargs=True)
    image = np.zeros((8, 8, 3), np.uint8)
    model(**processor([{"title": "note", "text": "apple saw", "images": [image, image]}, {"title": "note"}]))
    assert bert_inputs["token_type_ids"][0].tolist() == [0, 0, 0, 1, 1] + [2] * 5
    assert bert_inputs["position_ids"][0].tolist() == [0, 1, 2, 3, 4, 5, 5, 5, 5, 6]
    assert bert_inputs["attention_mask"][1].tolist() == [True] * 3 + [False] * 6 + [True]
    # Both LayerNorm gains are initialized to zero, so a region starts as the [IMG] embedding alone.
    torch.testing.assert_close(bert_inputs["inputs_embeds"][0, 5], model.image_token)


def test_geometry_embedding_is_sinusoidal_with_base_1000():
    embedding = encode_geometry(torch.tensor([0.5, 0.25, 1, 1])).view(4, 2, 256)
    angle = 25 / 1000**0.5
    assert embedding[1, :, 128].tolist() == pytest.approx([math.sin(angle), math.cos(angle)], abs=1e-5)

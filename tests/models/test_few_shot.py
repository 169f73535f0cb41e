"""Behavior that the few-shot models share: induction, concepts, the processor, saving and loading."""

import json
import shutil

import pytest
import torch
from samples import FEW_SHOT_MODELS, draw_scene
from transformers import AutoModel, AutoProcessor

from latentlang import Clues, ConceptProcessor, L3Config
from latentlang.models.auto import load_model, load_pipeline
from latentlang.utils.exceptions import ContradictoryLabelsError, EncoderMismatchError


@pytest.fixture(scope="module")
def pipeline():
    return load_pipeline("shapeworld")


@pytest.mark.parametrize("name", FEW_SHOT_MODELS)
def test_pipeline_matches_model_methods_and_extended_saved_concept(name, get_trained_model, episode, tmp_path):
    pipeline = load_pipeline(get_trained_model(name))
    support, queries = episode["support"], [episode["yes"], episode["no"]]
    predictions = pipeline({"support": support, "query": queries})
    expected_scores = pytest.approx([prediction["score"] for prediction in predictions], abs=5e-3)

    with torch.no_grad():
        embeddings = pipeline.model.embed(pipeline.processor(support, queries)["pixel_values"])
        clues = Clues(embeddings, torch.arange(4)[None], negatives=torch.zeros(1, 0, dtype=torch.long))
        concept = pipeline.model.induce_with_abstention(clues)
        output = pipeline.model.score_with_abstention(concept, embeddings[None, 4:])
    assert output.logits[0].sigmoid().tolist() == expected_scores

    concept_path = tmp_path / "three.safetensors"
    pipeline.induce(support=support[:3]).save(concept_path)
    copied_pipeline = load_pipeline(shutil.copytree(get_trained_model(name), tmp_path / "copy"))
    predictions = copied_pipeline({"concept": str(concept_path), "support": support[3:], "query": queries})
    assert [prediction["score"] for prediction in predictions] == expected_scores

    other_pipeline = load_pipeline(get_trained_model("l3" if name == "relational" else "relational"))
    with pytest.raises(EncoderMismatchError, match="made by another encoder"):
        other_pipeline({"concept": concept_path, "query": queries})


def test_unsupported_input_type_raises_or_warns(pipeline, get_trained_model, episode, caplog):
    inputs = {"support": episode["support"], "query": episode["yes"]}
    with pytest.raises(ValueError, match="cannot take negatives"):
        load_pipeline(get_trained_model("l3"))(inputs | {"negatives": [episode["no"]]})
    with pytest.raises(ValueError, match="cannot take a description"):
        load_pipeline(get_trained_model("prototype"))(inputs, description="a circle")
    pipeline(inputs, description="a circle is above a square")
    assert "uses the description alone" in caplog.text


def test_negative_example_changes_description(pipeline):
    positive, negative = draw_scene(15, 45), draw_scene(10, 50, y=20)
    assert pipeline({"support": [positive], "query": negative})["label"]
    original_concept = pipeline.induce(support=[positive])
    assert pipeline.induce(support=[positive], negatives=[negative]).description != original_concept.description


def test_support_that_is_entirely_negative_is_rejected(pipeline, episode):
    with pytest.raises(ContradictoryLabelsError, match="also in negatives"):
        pipeline.induce(support=episode["support"][:1], negatives=episode["support"])


def test_model_rejects_wrong_image_size(pipeline):
    inputs = ConceptProcessor.from_descriptions([], image_size=32)([draw_scene(10, 40)], draw_scene(10, 40))
    with pytest.raises(ValueError, match=r"\(N, 3, 64, 64\)"):
        pipeline.model(**inputs)


@pytest.mark.parametrize(
    "text", ["Ein Kreis ist über einem Quadrat.", "円の上に十字がある。", "लाल वृत्त ऊपर है।", "دائرة فوق مربع ."]
)
def test_decoding_restores_case_spacing_and_punctuation_in_any_script(text, tmp_path):
    ConceptProcessor.from_descriptions([text]).save_pretrained(tmp_path)
    processor = AutoProcessor.from_pretrained(tmp_path)
    input_ids = processor.encode_descriptions([text, text.lower()[:-1]])
    assert processor.decode_descriptions(input_ids) == [text, text]
    assert input_ids.shape[1] >= 5


@pytest.mark.parametrize(
    "settings",
    [
        {"backbone": "conv4", "pooling": "flatten", "fusion": "weighted", "scorer": "bilinear"},
        {"backbone": "resnet18", "fusion": "projection"},
        {"backbone": "timm/test_vit", "freeze_backbone": True, "method": "lsl"},
        {"backbone": "test_resnet", "backbone_stage": 1, "freeze_backbone": True},
    ],
    ids=lambda settings: settings["backbone"],
)
def test_reloading_preserves_logits_and_backbone_requires_grad(settings, tmp_path):
    torch.manual_seed(0)
    model = AutoModel.from_config(L3Config.from_dict({"hidden_size": 8, "image_size": 32, **settings})).eval()
    processor = ConceptProcessor.from_descriptions([], image_size=32)
    inputs = processor([draw_scene(10, 40), draw_scene(20, 50)], draw_scene(40, 10))
    model.save_pretrained(tmp_path)
    reloaded_model = AutoModel.from_pretrained(tmp_path)
    assert torch.equal(model(**inputs).logits, reloaded_model(**inputs).logits)
    requires_grad = {parameter.requires_grad for parameter in reloaded_model.train().backbone.parameters()}
    assert requires_grad == {not model.config.freeze_backbone}


def test_frozen_backbone_keeps_pretrained_weights_after_training(get_trained_model, recipes):
    expected_weights = AutoModel.from_pretrained(recipes["l3"]["backbone"]).state_dict()
    model, _ = load_model(get_trained_model("l3"))
    torch.testing.assert_close(model.backbone.network.state_dict(), expected_weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"hidden_size": 5}, "does not match the weights"),
        ({"scorer": "bilinear"}, "does not match the weights, at bilinear.weight"),
        ({"scorrer": "dot"}, "Unknown config key 'scorrer'"),
        ({"scorer": 3}, "scorer"),
        ({"format_version": 99}, "Upgrade latentlang"),
    ],
)
def test_invalid_config_is_rejected(overrides, message, get_trained_model, tmp_path, run_failing_cli):
    model_directory = shutil.copytree(get_trained_model("l3"), tmp_path / "model")
    config_path = model_directory / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | overrides))
    assert message in run_failing_cli("evaluate", model_directory)


def test_truncated_weights_file_is_rejected(get_trained_model, tmp_path, run_failing_cli):
    model_directory = shutil.copytree(get_trained_model("l3"), tmp_path / "model")
    weights_path = model_directory / "model.safetensors"
    weights_path.write_bytes(weights_path.read_bytes()[:-100])
    assert "half-written" in run_failing_cli("evaluate", model_directory)

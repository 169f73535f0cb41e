"""Segmentation, matching, description search and training of the relational model."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from samples import draw_scene

import latentlang
from latentlang import ConceptProcessor
from latentlang.data.shapeworld.concepts import SpatialConcept
from latentlang.evaluation.evaluate import encode_split
from latentlang.hub.datasets import save_shapeworld
from latentlang.image_io.transforms import ImageTransform
from latentlang.models.auto import load_model
from latentlang.models.relational.description_search import EditGrammar
from latentlang.models.relational.matching import (
    RELATION_SIZE,
    SceneEmbeddings,
    compute_match_upper_bound,
    match_descriptions,
)
from latentlang.models.relational.modeling_relational import AppearanceComparator
from latentlang.models.relational.region_extraction import extract_regions


def extract_objects(image):
    regions = extract_regions(ImageTransform(64)(image)[None], max_objects=12)[0]
    return regions[regions[:, 0] > 0]


def compute_polygon_harmonics(side_count, angle, radius):
    image = Image.new("RGB", (512, 512))
    ImageDraw.Draw(image).regular_polygon((250, 260, radius), side_count, angle, "red")
    return extract_objects(image.reduce(8))[0, 9:63]


@pytest.mark.parametrize("background", ["black", "white", "#7a9a60"])
@pytest.mark.parametrize("blue_x", [44, 31], ids=["separate", "touching"])
def test_objects_are_segmented_on_any_plain_background(background, blue_x):
    red, blue = sorted(extract_objects(draw_scene(20, blue_x, background=background)).tolist())
    assert [64 * value for value in red[1:3] + blue[1:3]] == pytest.approx([20, 32, blue_x, 32], abs=0.6)
    assert red[4:7] + blue[4:7] == pytest.approx([1, 0, 0, 0, 0, 1], abs=0.1)


def test_gaussian_noise_adds_no_region():
    noise = np.random.default_rng(0).normal(0, 5, (64, 64, 3))
    pixels = np.asarray(draw_scene(20, 44, background="gray")) + noise
    assert len(extract_objects(pixels.clip(0, 255).astype(np.uint8))) == 2


def test_blank_image_has_one_region():
    assert len(extract_objects(Image.new("RGB", (64, 64), "teal"))) == 1


def test_harmonics_distinguish_shapes_under_rotation_and_scaling():
    triangle = compute_polygon_harmonics(3, angle=0, radius=60)
    transformed_triangle = compute_polygon_harmonics(3, angle=37, radius=100)
    square = compute_polygon_harmonics(4, angle=0, radius=60)
    assert torch.dist(triangle, transformed_triangle) < 0.3 * torch.dist(triangle, square)


def test_match_is_maximum_product_of_three_probabilities():
    relations = torch.zeros(1, 1, 2, 2, RELATION_SIZE)
    relations[..., 0] = torch.tensor([[0.1, 0.5], [0.9, 0.1]]).logit()
    scenes = SceneEmbeddings(torch.eye(2)[None, None], relations, torch.ones(1, 1, 2, 4))
    description = torch.cat([torch.tensor([0.8, 0.2, 0.3, 0.6]).logit(), torch.eye(RELATION_SIZE + 1)[0]])[None, None]
    assert match_descriptions(description, scenes).item() == pytest.approx(0.8 * 0.5 * 0.6)
    assert compute_match_upper_bound(description, scenes).item() == pytest.approx(0.8 * 0.6)


def test_edits_generate_new_descriptions_with_grammatical_agreement():
    phrases = ("un gato negro", "un gato blanco", "una vaca negra", "una vaca blanca")
    texts = [f"hay {phrase} aquí" for phrase in phrases] + ["veo un gato negro aquí", "veo una vaca negra aquí"]
    processor = ConceptProcessor.from_descriptions(texts)
    descriptions = tuple(map(tuple, processor.tokenizer(texts)["input_ids"]))
    edits = EditGrammar(descriptions).generate_edits(descriptions[4], max_count=50)
    expected_texts = {*texts, "veo un gato blanco aquí", "veo una vaca blanca aquí"} - {texts[4]}
    assert set(processor.decode_descriptions(torch.tensor(edits))) == expected_texts


@given(st.sets(st.lists(st.integers(4, 7), max_size=6).map(lambda tokens: (1, *tokens, 2)), min_size=1, max_size=20))
def test_every_edit_is_a_different_description_with_a_prior(descriptions):
    grammar = EditGrammar(tuple(sorted(descriptions)))
    for description in descriptions:
        for edit in grammar.generate_edits(description, max_count=10):
            assert edit != description
            assert (edit[0], edit[-1]) == (1, 2)
            assert grammar.compute_log_prior(edit) <= 0


def test_shipped_model_is_accurate_on_new_episodes(tmp_path, run_cli):
    save_shapeworld(tmp_path, seed=11, checked_negatives=True, sizes={"test": 300})
    metrics = json.loads(run_cli("evaluate", "shapeworld", "--data", tmp_path, "--json"))["test"]
    assert metrics["accuracy"] > 0.95
    assert metrics["same_meaning"] > 0.9
    assert metrics["true_of_support"] > 0.9
    assert metrics["well_formed"] == 1
    assert metrics["calibration_error"] < 0.05


def test_shipped_model_generalizes_to_another_renderer(episode, run_cli):
    queries = [episode["yes"], episode["no"]]
    output = run_cli("predict", "shapeworld", "--support", *episode["support"], "--query", *queries, "--json")
    positive, negative = map(json.loads, output.splitlines())
    assert (positive["label"], negative["label"]) == (True, False)
    expected_concept = SpatialConcept.parse("a red circle is to the left of a blue square .")
    assert SpatialConcept.parse(positive["description"]).canonical_form == expected_concept.canonical_form


def test_short_training_run_exceeds_published_accuracy(tmp_path):
    save_shapeworld(tmp_path / "data", sizes={"train": 600, "test": 200})
    settings = {"max_steps": 200, "per_device_train_batch_size": 32, "disable_tqdm": True}
    metrics = latentlang.train(data=tmp_path / "data", output_dir=str(tmp_path / "model"), **settings)
    assert metrics["test"]["accuracy"] > 0.8


def test_training_mode_invalidates_description_index(episode):
    used_model, processor = load_model(latentlang.SHAPEWORLD_MODEL)
    unused_model, _ = load_model(latentlang.SHAPEWORLD_MODEL)
    inputs = processor(support=episode["support"], query=episode["yes"])
    original_logits = used_model(**inputs).logits
    for model in (used_model, unused_model):
        model.train().description_encoder.relation.weight.data *= -1
        model.eval()
    assert used_model(**inputs).logits == unused_model(**inputs).logits != original_logits


def test_appearance_similarity_is_independent_of_shot_count():
    torch.manual_seed(0)
    features, comparator = torch.randn(400, 32) + 0.7, AppearanceComparator(32)

    def compute_mean_similarities(shot_count):
        indices = torch.rand(500, 400).argsort(1)[:, : shot_count + 1]
        support, query = indices[:, 1:], indices[:, :1]
        return torch.stack(comparator(features[support], support >= 0, features[query])).mean((1, 2))

    torch.testing.assert_close(compute_mean_similarities(4), compute_mean_similarities(40), atol=0.04, rtol=0)


def test_jpeg_augmentation_applies_to_half_of_training_images_only(shapeworld):
    model, processor = load_model(latentlang.SHAPEWORLD_MODEL)
    dataset = latentlang.load_episodes(shapeworld)["train"]
    original = encode_split(dataset, model, processor, training=False).encoded_data
    pixel_values = torch.stack([processor.framing(image) for image in dataset["query"]])
    torch.testing.assert_close(original.features[original.query[:, 0]], model.extract_features(pixel_values))

    augmented = encode_split(dataset, model, processor, training=True).encoded_data
    is_changed = (original.features - augmented.features).flatten(1).abs().amax(1) > 1e-3
    assert is_changed.float().mean() == pytest.approx(0.5, abs=0.1)

    reversed_dataset = dataset.select(range(len(dataset))[::-1])
    reordered = encode_split(reversed_dataset, model, processor, training=True).encoded_data
    torch.testing.assert_close(reordered.features[reordered.support.flip(0)], augmented.features[augmented.support])

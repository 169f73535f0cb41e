"""A model abstains on out-of-distribution inputs, and is robust to changes of framing and compression."""

import base64
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageOps
from samples import draw_scene

import latentlang
from latentlang.models.auto import load_pipeline
from latentlang.models.few_shot.abstention import AbstentionHead

PHOTO_PATHS = sorted((Path(__file__).parents[2] / "docs/photos").glob("*.jpg"))


@pytest.fixture(scope="module")
def pipeline():
    return load_pipeline(latentlang.SHAPEWORLD_MODEL)


def draw_circle(x):
    image = Image.new("RGB", (64, 64))
    ImageDraw.Draw(image).circle((x, 30), 5, "red")
    return image


def create_cutout(path, size, background):
    """Paste the center of a photograph, under an elliptical mask, on a plain background."""
    crop_box = (size // 2, size // 2, size * 3 // 2, size * 4 // 3)
    crop = ImageOps.fit(Image.open(path), (2 * size, 2 * size)).crop(crop_box)
    mask = Image.new("L", crop.size)
    ImageDraw.Draw(mask).ellipse((0, 0, *crop.size), 255)
    image = Image.new("RGB", (256, 256), background)
    image.paste(crop, (50, 60), mask)
    return image


def add_title_bar(image):
    image = ImageOps.expand(image, (0, 24, 0, 0), "lightgrey")
    ImageDraw.Draw(image).text((8, 6), "Figure 1", "black")
    return image


def encode_jpeg(image):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=75)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("support", "query", "reason"),
    [
        (PHOTO_PATHS[:4], draw_scene(20, 44), "An example is unlike"),
        ([Image.new("RGB", (64, 64))] * 4, draw_scene(20, 44), "An example is unlike"),
        ([draw_scene(10, 40), draw_scene(20, 50)], PHOTO_PATHS[0], "This image is unlike"),
        (list(map(draw_circle, (10, 20, 30, 50))), draw_circle(40), "share nothing"),
    ],
)
def test_abstention_returns_reason_and_neutral_score(pipeline, support, query, reason):
    prediction = pipeline({"support": support, "query": query}, boxes=True)
    assert reason in prediction.pop("reason")
    assert prediction == {"label": False, "score": 0.5, "description": None}


@pytest.mark.parametrize("background", ["orange", "white", "black"])
def test_photo_cutout_on_plain_background_is_out_of_distribution(background, pipeline, episode):
    cutouts = [create_cutout(path, size, background) for path in PHOTO_PATHS for size in (70, 160)]
    predictions = pipeline({"support": episode["support"], "query": cutouts})
    assert sum("unlike" not in prediction.get("reason", "") for prediction in predictions) <= 1
    dog_cutout = create_cutout(PHOTO_PATHS[0].with_name("dogs.jpg"), 120, background)
    assert "An example is unlike" in pipeline({"support": [dog_cutout], "query": episode["yes"]})["reason"]


def test_single_shape_and_jpeg_of_touching_shapes_are_in_distribution(pipeline, episode):
    predictions = pipeline({"support": episode["support"], "query": [draw_circle(30), encode_jpeg(draw_scene(20, 32))]})
    assert [prediction["label"] for prediction in predictions] == [False, True]
    assert not any("reason" in prediction for prediction in predictions)


def test_unrelated_support_images_rarely_give_confident_prediction(pipeline, shapeworld):
    images = list(latentlang.load_episodes(shapeworld)["train"]["query"])
    predictions = pipeline([{"support": images[start : start + 4], "query": images[start + 4]} for start in range(40)])
    assert np.mean([abs(prediction["score"] - 0.5) > 0.4 for prediction in predictions]) <= 0.1
    assert np.mean(["reason" in prediction for prediction in predictions]) > 0.5


def test_find_ranks_abstention_last_with_reason(episode, run_cli):
    directory = Path(episode["yes"]).parent
    shutil.copy(PHOTO_PATHS[0], directory)
    output = run_cli("find", directory, "--model", "shapeworld", "--support", *episode["support"], "--top", 9)
    assert "\tcannot tell\t0.500\tThis image is unlike" in output.splitlines()[-1]


def test_describe_abstains_on_out_of_distribution_images():
    [result] = latentlang.describe(PHOTO_PATHS[:2], model=latentlang.SHAPEWORLD_MODEL)
    assert result["description"] is None
    assert "unlike" in result["reason"]


def test_l3_abstains_only_on_out_of_distribution_images(get_trained_model, shapeworld):
    pipeline = load_pipeline(get_trained_model("l3"))
    assert not any("reason" in prediction for prediction in pipeline(latentlang.load_episodes(shapeworld)["test"]))
    assert "unlike" in pipeline({"support": PHOTO_PATHS[:4], "query": PHOTO_PATHS[4]})["reason"]


@pytest.mark.parametrize(
    "transform",
    [
        lambda image: ImageOps.expand(image, 2, "white"),
        lambda image: encode_jpeg(ImageOps.expand(image, (90, 40, 10, 200), "pink")),
        lambda image: ImageOps.expand(image, 200, "black"),
        lambda image: base64.b64encode(encode_jpeg(image.reduce(4))).decode(),
        add_title_bar,
    ],
    ids=["frame", "margins", "black margins", "small JPEG", "title bar"],
)
def test_predictions_are_robust_to_borders_and_compression(transform, pipeline, episode):
    paths = [*episode["support"], episode["yes"], episode["no"]]
    images = [transform(Image.open(path).resize((256, 256))) for path in paths]
    positive, negative = pipeline({"support": images[:-2], "query": images[-2:]})
    assert positive["score"] > 0.8
    assert negative["score"] < 0.2


def test_black_shape_on_transparent_image_gets_contrasting_background(pipeline):
    image = Image.new("RGBA", (64, 64))
    ImageDraw.Draw(image).circle((20, 32), 6, "black")
    pixels = pipeline.processor.framing(image)
    assert pixels[:, 32, 20].tolist() == [0, 0, 0]
    assert pixels[:, 0, 0].min() > 100


@pytest.mark.parametrize(
    "description",
    [
        "a circle",
        "to the left of a blue square is a red circle",
        "red a is circle above square a",
        "a circle is above a square is below a cross",
    ],
)
def test_description_outside_template_is_rejected_with_example(description, pipeline, episode):
    with pytest.raises(ValueError, match=r"of the form 'an? .* is .*'"):
        pipeline({"description": description, "query": episode["yes"]})


def test_boxes_are_empty_for_non_matching_image(pipeline, episode):
    inputs = {"support": [episode["no"], episode["yes"]], "query": episode["no"]}
    prediction = pipeline(inputs, description="a circle is to the left of a square", boxes=True)
    assert [len(boxes) for boxes in [*prediction["support_boxes"], prediction["boxes"]]] == [0, 2, 0]


@given(st.floats(0.05, 0.99), st.lists(st.floats(-20, 20), min_size=2, max_size=2))
def test_confidence_scaling_is_bounded_and_preserves_sign_and_order(coherence_probability, logit_values):
    head = AbstentionHead(1)
    head.belief[0] = torch.tensor(coherence_probability).logit()
    logits = torch.tensor([[*sorted(logit_values), 1e4]])
    scaled_logits = head.compute_confidence_scaling(torch.zeros(1), torch.tensor([4])).scale_logits(logits)
    assert (scaled_logits * logits >= 0).all()
    assert (scaled_logits.diff() >= -1e-6).all()
    assert scaled_logits[0, -1].sigmoid().item() == pytest.approx((1 + coherence_probability) / 2, abs=1e-3)

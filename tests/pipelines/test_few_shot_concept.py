"""The inputs, batching and outputs of the `few-shot-concept` pipeline."""

import json
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from unittest.mock import Mock

import numpy as np
import pytest
import transformers
from PIL import Image
from samples import FEW_SHOT_MODELS, draw_scene

import latentlang
from latentlang.evaluation.evaluate import encode_split, predict_split
from latentlang.models.auto import load_model


@pytest.fixture(scope="module")
def pipeline():
    return transformers.pipeline("few-shot-concept", model=latentlang.SHAPEWORLD_MODEL)


@pytest.fixture(scope="module")
def dataset(shapeworld):
    return latentlang.load_episodes(shapeworld)["test"]


def assert_predictions_close(actual, expected):
    assert actual == [pytest.approx(prediction, abs=1e-4) for prediction in expected]


def get_pipeline_inputs(dataset):
    return [{"support": row["support"], "query": row["query"]} for row in dataset]


@pytest.mark.parametrize("name", FEW_SHOT_MODELS)
def test_predictions_are_equal_across_batch_sizes_and_pipeline(name, get_trained_model, dataset):
    split = encode_split(dataset, *load_model(get_trained_model(name)))
    expected = predict_split(split)
    assert_predictions_close(predict_split(split, batch_size=3), expected)

    pipeline = transformers.pipeline("few-shot-concept", model=get_trained_model(name))
    predictions = pipeline(get_pipeline_inputs(dataset), batch_size=4)
    for prediction in predictions:
        prediction.pop("note", None)
        prediction.pop("box", None)
    assert_predictions_close(predictions, expected)


def test_ambiguous_grayscale_stack_is_rejected(pipeline, episode):
    with pytest.raises(ValueError, match="Pass a list"):
        pipeline({"support": np.zeros((4, 64, 64), np.uint8), "query": episode["yes"]})


def test_heterogeneous_episode_list_matches_individual_calls(pipeline, episode):
    support, positive, negative = episode["support"], episode["yes"], episode["no"]
    episodes = [
        {"support": support[:1], "query": positive},
        {"support": support, "query": negative},
        {"support": {"left": support, "right": [negative]}, "query": positive},
        {"support": support[:2], "query": [positive, negative]},
        {"description": "a red circle is above a square", "query": positive},
        {"description": "a red circle is to the left of a blue square", "query": positive},
    ]
    individual_results = [pipeline(inputs, boxes=True) for inputs in episodes]
    # pytest.approx does not support nested containers, so wrap each float.
    expected = json.loads(json.dumps(individual_results), parse_float=lambda text: pytest.approx(float(text), abs=1e-4))
    assert pipeline(episodes, boxes=True) == expected


def test_dataset_input_matches_list_input_and_ignores_gold_descriptions(pipeline, dataset):
    dataset = dataset.select(range(3))
    inputs = get_pipeline_inputs(dataset)
    expected = pipeline(inputs)
    mislabelled = dataset.remove_columns("description").add_column("description", ["a shape is above a shape"] * 3)
    for rows in (mislabelled, tuple(mislabelled), iter(mislabelled), mislabelled.remove_columns("label")):
        assert_predictions_close(list(pipeline(rows)), expected)

    with pytest.raises(ValueError, match="pass your own description as a keyword"):
        pipeline(list(mislabelled.select_columns(["support", "query", "description"])))
    prediction = pipeline(inputs[0], description="a cross is below a square")
    assert prediction["description"] == "a cross is below a square ."


def test_unknown_key_or_keyword_is_rejected(pipeline, episode, get_trained_model):
    inputs = {"support": episode["support"], "query": episode["yes"]}
    with pytest.raises(ValueError, match="Did you mean 'negatives'"):
        pipeline(inputs | {"negative": [episode["no"]]})
    with pytest.raises(ValueError, match="Unknown keyword 'negatives'"):
        pipeline([inputs], negatives=[episode["no"]])
    document_pipeline = transformers.pipeline("document-classification", model=get_trained_model("majority"))
    with pytest.raises(ValueError, match="Did you mean 'images'"):
        document_pipeline({"text": "a", "imagees": []})


def test_image_shared_by_episodes_is_encoded_once(pipeline, episode, monkeypatch):
    encode_spy = Mock(wraps=pipeline.encoder.encode)
    monkeypatch.setattr(pipeline.encoder, "encode", encode_spy)
    predictions = pipeline([{"support": episode["support"], "query": episode[key]} for key in ("yes", "no") * 20])
    assert [prediction["label"] for prediction in predictions] == [True, False] * 20
    assert sum(len(call.args[0]) for call in encode_spy.call_args_list) == 6


@pytest.mark.parametrize("name", ["l3", "relational"])
def test_predictions_do_not_depend_on_ground_truth_columns(name, get_trained_model, dataset):
    model, processor = load_model(get_trained_model(name))
    images_only = dataset.select_columns(["support", "query"]).add_column("label", [0] * len(dataset))
    expected = predict_split(encode_split(dataset, model, processor))
    assert_predictions_close(predict_split(encode_split(images_only, model, processor)), expected)


def test_paths_pil_images_and_arrays_give_equal_predictions(pipeline, episode):
    expected = [pipeline({"support": episode["support"], "query": episode[key]}) for key in ("yes", "no")]
    assert set(expected[0]) == {"label", "score", "description"}
    images = [Image.open(path) for path in episode["support"]]
    queries = [episode["yes"], np.array(Image.open(episode["no"]))]
    for support in (images, np.stack(images) / 255):
        assert_predictions_close(pipeline({"support": support, "query": queries}), expected)


@pytest.mark.parametrize("shot_count", [1, 9])
def test_support_can_have_any_count_and_resolution(pipeline, shot_count):
    support = [
        draw_scene(10 + index, 40 + index, 12 + 4 * index).resize((64 + 37 * index,) * 2, Image.BICUBIC)
        for index in range(shot_count)
    ]
    predictions = pipeline({"support": support, "query": [draw_scene(20, 44), draw_scene(44, 20)]})
    assert [prediction["label"] for prediction in predictions] == [True, False]


def test_description_defines_concept_without_support(pipeline, episode):
    description = "A Red circle is to the RIGHT of a square"
    predictions = pipeline({"description": description, "query": [episode["yes"], episode["no"]]})
    assert [prediction["label"] for prediction in predictions] == [False, True]
    assert predictions[0]["description"] == "a red circle is to the right of a square ."


def test_out_of_vocabulary_word_is_rejected(pipeline, episode):
    with pytest.raises(ValueError, match="does not know 'purple'"):
        pipeline({"description": "a purple circle is above a square .", "query": episode["yes"]})


def test_named_support_sets_predict_class_name(pipeline, episode):
    support = {"left": episode["support"], "right": [draw_scene(50, 12, 15), draw_scene(40, 20, 45)]}
    left, right = pipeline({"support": support, "query": [episode["yes"], episode["no"]]})
    assert (left["label"], right["label"]) == ("left", "right")
    assert left["description"] != right["description"]
    assert sum(left["scores"].values()) == pytest.approx(1)


def test_boxes_locate_subject_and_object(pipeline, episode):
    prediction = pipeline({"description": "a circle is to the left of a square", "query": episode["yes"]}, boxes=True)
    center_columns = [64 * (left + right) / 2 for left, _, right, _ in prediction["boxes"]]
    assert center_columns == pytest.approx([20, 44], abs=1)


@pytest.mark.parametrize(
    ("name", "task"), [("relational", "few-shot-concept"), ("documents", "document-classification")]
)
def test_saved_pipeline_reloads_with_equal_predictions(name, task, get_trained_model, episode, tmp_path):
    inputs = "apple" if name == "documents" else {"support": episode["support"], "query": episode["yes"]}
    original_pipeline = transformers.pipeline(task, model=get_trained_model(name))
    original_pipeline.save_pretrained(tmp_path / "copy")
    assert transformers.pipeline(task, model=tmp_path / "copy")(inputs) == original_pipeline(inputs)


def test_query_can_be_url(pipeline, episode):
    handler = partial(SimpleHTTPRequestHandler, directory=Path(episode["yes"]).parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()
        prediction = pipeline({"support": episode["support"], "query": f"http://127.0.0.1:{server.server_port}/e.png"})
        server.shutdown()
    assert prediction == pipeline({"support": episode["support"], "query": episode["yes"]})

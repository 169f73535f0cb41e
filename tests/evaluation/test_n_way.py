"""`latentlang evaluate --ways`."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import FEW_SHOT_MODELS, write_color_images, write_rows

from latentlang.data.episode_sampling import EPISODE_COUNTS
from latentlang.evaluation import n_way


@pytest.fixture(scope="module", autouse=True)
def small_episode_counts():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setitem(EPISODE_COUNTS, "test", 60)
        monkeypatch.setattr(n_way, "EPISODE_COUNT", 6)
        yield


@pytest.fixture(scope="module")
def class_root(tmp_path_factory):
    """Return a directory whose test split has three classes of seven images."""
    return write_color_images(tmp_path_factory.mktemp("colors") / "test", seeds=range(7)).parent


@given(st.lists(st.integers(4, 25), min_size=4, max_size=8), st.integers(2, 4), st.integers(1, 3))
def test_episode_has_distinct_classes_and_distinct_images_of_each(class_sizes, ways, shots):
    class_images = [list(range(100 * index, 100 * index + size)) for index, size in enumerate(class_sizes)]
    episodes = n_way.sample_n_way_episodes(class_images, ways, shots)
    assert episodes.support.shape[1:] == (ways, shots)
    assert episodes.query.shape[1:] == (ways, min(15, min(class_sizes) - shots))
    for classes, images in zip(episodes.class_indices, np.dstack([episodes.support, episodes.query]), strict=True):
        assert len(set(classes)) == ways
        assert len(set(images.flat)) == images.size
        assert (images // 100 == classes[:, None]).all()


@pytest.mark.parametrize("model_name", FEW_SHOT_MODELS)
def test_every_few_shot_model_is_evaluated(model_name, get_trained_model, class_root, run_cli):
    output = run_cli("evaluate", get_trained_model(model_name), "--data", class_root, "--ways", 3, "--json")
    metrics = json.loads(output)["test"]
    assert [metrics[key] for key in ("ways", "shots", "class_count", "episodes", "samples")] == [3, 4, 3, 6, 6 * 3 * 3]
    assert metrics["accuracy_low"] <= metrics["accuracy"] <= metrics["accuracy_high"] + 1e-9
    if model_name in ("prototype", "photos"):
        assert metrics["accuracy"] == 1
        assert metrics["accuracy_low"] < 0.86  # the Wilson bound for 21 images


def test_accuracy_is_the_fraction_of_queries_assigned_to_their_class(get_trained_model, class_root, tmp_path, run_cli):
    """The classes a and b have identical support images and queries under different names, so half of theirs fail."""
    rows = []
    for concept, color in {"a": "red", "b": "red", "c": "blue", "d": "green"}.items():
        paths = [tmp_path / f"{concept}{index}.png" for index in range(2)]
        for path in paths:
            path.write_bytes((class_root / "test" / color / "0.png").read_bytes())
        rows.append({"support": [paths[0].name], "query": paths[1].name, "label": 1, "concept": concept})
    data_path = write_rows(tmp_path / "episodes.jsonl", rows)
    output = run_cli("evaluate", get_trained_model("prototype"), "--data", data_path, "--ways", 4, "--shots", 1)
    heading, split_line, summary_line = output.splitlines()
    assert heading == "4-way 1-shot, where chance is 25.0%:"
    assert split_line.split()[:3] == ["test", "accuracy", "75.0%"]
    assert summary_line.endswith(", test only)")


def test_small_classes_and_shared_images_are_excluded(get_trained_model, class_root, tmp_path, run_cli, caplog):
    def create_row(color, *images):
        paths = [str(class_root / "test" / f"{image}.png") for image in images]
        return {"support": paths[1:], "query": paths[0], "label": 1, "description": color}

    rows = [
        create_row("red", "red/0", "red/1", "red/2"),
        create_row("blue", "blue/0", "blue/1"),
        create_row("green", "green/0", "red/2"),
    ]
    flags = ("--data", write_rows(tmp_path / "episodes.jsonl", rows), "--ways", 2, "--shots", 1, "--json")
    metrics = json.loads(run_cli("evaluate", get_trained_model("prototype"), *flags))["test"]
    assert (metrics["class_count"], metrics["accuracy"]) == (2, 1)
    assert "1 images are excluded" in caplog.text
    assert "1 classes are excluded" in caplog.text


def test_invalid_arguments_are_rejected(get_trained_model, class_root, episode, documents, run_failing_cli):
    command = ("evaluate", get_trained_model("prototype"), "--data")
    assert "ways must be 2 or more, not 0" in run_failing_cli(*command, class_root, "--ways", 0)
    assert "shots must be 1 or more" in run_failing_cli(*command, class_root, "--ways", 2, "--shots", 0)
    assert "3 of the split's 3" in run_failing_cli(*command, class_root, "--ways", 4)
    assert "0 of the split's 3" in run_failing_cli(*command, class_root, "--ways", 2, "--shots", 7)
    assert "--oracle" in run_failing_cli(*command, class_root, "--ways", 2, "--oracle")
    data_path = write_rows(episode["directory"] / "test.jsonl", [{"support": ["a.png"], "query": "b.png", "label": 1}])
    assert "'concept' or 'description'" in run_failing_cli(*command, data_path, "--ways", 2)
    message = run_failing_cli("evaluate", get_trained_model("majority"), "--data", documents, "--ways", 2)
    assert "requires a few-shot model" in message

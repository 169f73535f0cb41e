"""The geometry, semantics and determinism of the ShapeWorld generator."""

import subprocess
import sys

import datasets
import numpy as np
import pytest

from latentlang.data.shapeworld.builder import load_shapeworld, parse_scenes
from latentlang.data.shapeworld.concepts import SpatialConcept, sample_concepts
from latentlang.data.shapeworld.episodes import plan_episodes
from latentlang.data.shapeworld.scenes import (
    ASPECT_RATIOS,
    FIGURE_DTYPE,
    SHAPES,
    compute_distances,
    render_scenes,
    sample_scenes,
)

GRID = np.mgrid[0:1:300j, 0:1:300j].reshape(2, 1, -1).astype("f4")


def test_data_depends_on_seed_and_not_on_worker_count(tmp_path, monkeypatch):
    def generate_table(cache_name, size, **settings):
        monkeypatch.setenv("LATENTLANG_CACHE", str(tmp_path / cache_name))
        return load_shapeworld(sizes={"test": size}, shots=1, image_size=16, **settings)["test"].data.table

    # 1,010 episodes are two shards, one for each worker.
    assert generate_table("serial", 1010).equals(generate_table("parallel", 1010, num_proc=2))
    assert not generate_table("serial", 5).equals(generate_table("serial", 5, seed=1))


@pytest.mark.parametrize(
    ("shape", "unit_area"),
    [
        ("square", 1),
        ("rectangle", 0.4),
        ("triangle", 3**0.5 / 4),
        ("pentagon", 1.7205 / 1.618**2),
        ("cross", 5 / 9),
        ("circle", np.pi / 4),
        ("semicircle", np.pi / 8),
        ("ellipse", 0.4 * np.pi / 4),
    ],
)
def test_shape_area_matches_its_formula(shape, unit_area):
    shape_index, width = SHAPES.index(shape), 0.6
    height = width * np.nan_to_num(ASPECT_RATIOS[shape_index], nan=0.4)
    figures = np.array([(True, shape_index, 0, 0.5, 0.5, width, height, 0.7, 0)], FIGURE_DTYPE)
    assert (compute_distances(figures, *GRID) == 0).mean() == pytest.approx(unit_area * width**2, rel=0.02)


def test_scenes_have_four_or_five_disjoint_figures_inside_the_frame():
    scenes = sample_scenes(40, np.random.default_rng(0))
    assert set(scenes["present"].sum(1)) == {4, 5}
    for scene in scenes:
        assert (compute_distances(scene[scene["present"]], *GRID) == 0).sum(0).max() == 1
    images = render_scenes(scenes, 64)
    assert images.any()
    assert not images[:, [0, -1]].any()
    assert not images[:, :, [0, -1]].any()


@pytest.mark.parametrize(
    ("x", "y", "expected_relation"),
    [
        (0.2, 0.5, "to the left of"),
        (0.8, 0.6, "to the right of"),
        (0.6, 0.2, "above"),
        (0.5, 0.7, "below"),
        (0.45, 0.5, None),
    ],
)
def test_relation_requires_dominant_axis_and_minimum_offset(x, y, expected_relation):
    subject = {"shape": "cross", "color": "red", "x": x, "y": y}
    scenes = parse_scenes([[subject, {"shape": "square", "color": "blue", "x": 0.5, "y": 0.5}]])
    for relation in ("to the left of", "to the right of", "above", "below"):
        concept = SpatialConcept.parse(f"a red shape is {relation} a square .")
        assert concept.match_scenes(scenes)[0] == (relation == expected_relation)


def test_concepts_round_trip_through_text_and_match_the_scenes_of_their_canonical_form():
    rng = np.random.default_rng(0)
    scenes = sample_scenes(1000, rng)
    for concept in sample_concepts(300, rng):
        assert SpatialConcept.parse(str(concept)) == concept
        assert (concept.match_scenes(scenes) == concept.canonical_form.match_scenes(scenes)).all()


@pytest.mark.parametrize("checked_negatives", [False, True])
def test_only_unchecked_negatives_have_label_noise(checked_negatives):
    plan = plan_episodes("test", size=600, seed=0, shots=3, checked_negatives=checked_negatives)
    episodes = zip(plan.concepts, plan.scene_ids, strict=True)
    is_match = np.array([concept.match_scenes(plan.scenes[scene_ids]) for concept, scene_ids in episodes])
    is_mislabeled = is_match[:, -1] != plan.labels
    assert is_match[:, :-1].all()
    assert not is_mislabeled[np.array(plan.labels) == 1].any()
    if checked_negatives:
        assert not is_mislabeled.any()
    else:
        assert 0 < is_mislabeled.mean() < 0.04
    assert len(plan.scenes) < plan.scene_ids.size


def test_splits_have_disjoint_scenes_and_only_same_splits_reuse_training_concepts():
    plans = [
        plan_episodes(split, size=200, seed=0, shots=1, checked_negatives=False)
        for split in ("train", "test_same", "test")
    ]
    train_concepts, same_concepts, test_concepts = (set(plan.concepts) for plan in plans)
    assert train_concepts & same_concepts
    assert not test_concepts & (train_concepts | same_concepts)
    scenes = [scene.tobytes() for plan in plans for scene in plan.scenes]
    assert len(set(scenes)) == len(scenes)


def test_command_writes_a_loadable_dataset_without_importing_torch(tmp_path):
    arguments = ["data", "shapeworld", "--output_dir", str(tmp_path), "--shots", "2", "--image_size", "32", "--sizes"]
    arguments += ["train=3", "validation=0", "validation_same=0", "test=2", "test_same=4"]
    program = f"import sys; from latentlang.cli.main import main; main({arguments}); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
    splits = datasets.load_dataset(str(tmp_path))
    assert splits.num_rows == {"train": 3, "test": 2, "test_same": 4}
    assert [image.size for image in splits["train"][0]["support"]] == [(32, 32)] * 2


def test_unknown_split_error_lists_the_valid_splits(tmp_path, run_failing_cli):
    assert "validation_same" in run_failing_cli("data", "shapeworld", "--output_dir", tmp_path, "--sizes", "dev=3")

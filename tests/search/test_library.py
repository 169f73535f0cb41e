"""`Library` under file changes, cache deletion and concurrent use, and its top-k pruning."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest
from samples import create_color_image, get_result_colors, write_color_images

import latentlang
from latentlang import Library
from latentlang.cache.feature_cache import FeatureIndex
from latentlang.models.auto import load_pipeline
from latentlang.search import scoring


def test_file_changes_are_visible_only_after_refresh(pipeline, color_directory, red_image_paths):
    library = Library(color_directory, pipeline)
    original_results = library.search(concept := library.teach(red_image_paths))
    added, removed, changed = (str(color_directory / name) for name in ("green/new.png", "red/0.png", "blue/0.png"))
    create_color_image("red", 30).save(added)
    create_color_image("red", 31).save(changed)
    Path(removed).unlink()
    (color_directory / "red/1.png").touch()
    assert library.search(concept) == original_results
    assert library.refresh() == ([added], [removed], [changed]) and library.refresh() == ([], [], [])
    assert library.search(concept) == Library(color_directory, pipeline).search(concept)
    assert sorted(get_result_colors(library.search(concept, top=7))) == ["blue", "green"] + ["red"] * 5


@pytest.mark.parametrize("clear_method", ["command", "rmtree"])
def test_clearing_the_cache_does_not_affect_open_library(
    clear_method, pipeline, color_directory, red_image_paths, tmp_path, isolated_cache, run_cli
):
    library = Library(color_directory, pipeline)
    original_results = library.search(concept := library.teach(red_image_paths))
    if clear_method == "command":
        run_cli("cache", "--clear")
    else:
        shutil.rmtree(FeatureIndex().directory)
    Library(write_color_images(tmp_path / "other", range(20, 30)), pipeline)  # reuses the freed cache rows
    assert library.search(concept) == original_results
    create_color_image("red", 30).save(color_directory / "new.png")
    library.refresh()
    assert len(library) == 19 and library.search(concept) == Library(color_directory, pipeline).search(concept)


@pytest.mark.parametrize("shares_pipeline", [True, False])
def test_concurrent_searches_return_only_their_own_directory(
    shares_pipeline, model_directory, red_image_paths, tmp_path, isolated_cache
):
    directories = [write_color_images(tmp_path / str(start), range(start, start + 4)) for start in (20, 30)]
    model = load_pipeline(model_directory) if shares_pipeline else model_directory
    barrier = Barrier(2)

    def search_directory(directory):
        barrier.wait(60)
        return latentlang.find(directory, support=red_image_paths, description="red", model=model)

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(search_directory, directories * 2))
    sequential_results = [
        latentlang.find(directory, support=red_image_paths, description="red", model=model) for directory in directories
    ]
    assert results == sequential_results * 2
    assert [{Path(row["query"]).parents[1] for row in rows} for rows in sequential_results] == [
        {directory} for directory in directories
    ]


def test_pruned_top_results_equal_prefix_of_full_ranking(pipeline, red_image_paths, tmp_path, monkeypatch):
    image_directory = write_color_images(tmp_path / "images", range(20, 80))
    shutil.copytree(image_directory / "red", image_directory / "copies")
    library = Library(image_directory, pipeline)
    score_images, batch_sizes = pipeline.score_images, []

    def record_batch_size(concept, embedding_set, rows):
        batch_sizes.append(len(rows))
        return score_images(concept, embedding_set, rows)

    monkeypatch.setattr(scoring, "MIN_PRUNING_IMAGE_COUNT", 0)
    monkeypatch.setattr(scoring, "FIRST_BATCH_SIZE", 2)
    monkeypatch.setattr(pipeline, "score_images", record_batch_size)
    annotated_kwargs = {
        "support": [*red_image_paths, *sorted(image_directory.glob("blue/*"))[:3]],
        "negatives": sorted(image_directory.glob("red/*"))[:5],
    }
    min_scored_count = len(library)
    for teach_kwargs in (
        {"support": red_image_paths},
        annotated_kwargs,
        {"support": red_image_paths, "without": "green"},
    ):
        all_results = library.search(concept := library.teach(**teach_kwargs))
        for top in (1, 7, 40):
            batch_sizes.clear()
            top_results = library.search(concept, top)
            assert [row["query"] for row in top_results] == [row["query"] for row in all_results[:top]]
            assert [row["score"] for row in top_results] == pytest.approx(
                [row["score"] for row in all_results[:top]], abs=1e-5
            )
            min_scored_count = min(min_scored_count, sum(batch_sizes))
    assert min_scored_count < len(library) / 2


@pytest.mark.parametrize("has_negatives", [True, False])
def test_teach_error_names_python_parameters(has_negatives, pipeline, color_directory, red_image_paths):
    with pytest.raises(ValueError, match="support, description, concept or classes") as error:
        Library(color_directory, pipeline).teach(negatives=red_image_paths if has_negatives else None)
    assert "--" not in str(error.value)
    assert ("negatives alone" in str(error.value)) == has_negatives

"""`latentlang tag`, with its tables and links."""

import csv
import json
import os
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from samples import create_color_image, write_color_images

import latentlang


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_links(directory):
    return {link.name: link.readlink() for link in directory.iterdir() if link.is_symlink()}


def test_tag_without_outputs_writes_nothing_and_matches_find(
    color_directory, save_color_concept, model_directory, pipeline, run_cli
):
    before, concepts = read_files(color_directory), [save_color_concept("red"), save_color_concept("blue")]
    stdout = run_cli("tag", color_directory, "--concept", *concepts, "--model", model_directory, "--json")
    labels = {row["query"]: row["labels"] for row in map(json.loads, stdout.splitlines())}
    assert labels == {str(path): [path.parent.name] * (path.parent.name != "green") for path in before}
    for concept in concepts:
        find_results = {
            row["query"] for row in latentlang.find(color_directory, concept=concept, model=pipeline) if row["label"]
        }
        assert find_results == {query for query, names in labels.items() if concept.stem in names}
    assert read_files(color_directory) == before


def test_class_tags_match_labels_and_scores_of_find(color_directory, tmp_path, model_directory, pipeline, run_cli):
    shutil.rmtree((classes := write_color_images(tmp_path / "classes", range(10, 14))) / "green")
    options = ("--classes", classes, "--model", model_directory, "--output")
    run_cli("tag", color_directory, *options, tmp_path / "tags.parquet")
    run_cli("find", color_directory, *options, tmp_path / "found.parquet")
    tags, find_results = (pq.read_table(tmp_path / f"{name}.parquet").sort_by("query") for name in ("tags", "found"))
    assert tags["labels"].to_pylist() == [[label] if label else [] for label in find_results["label"].to_pylist()]
    assert tags["score_red"].to_pylist() == pytest.approx(find_results["score_red"].to_pylist(), abs=1e-5)
    assert tags["labels"][0].as_py() == ["blue"]


def test_abstention_is_printed(episode, tmp_path, run_cli):
    concept = tmp_path / "left.safetensors"
    latentlang.find(episode["directory"], support=episode["support"], model="shapeworld", save_concept=concept)
    create_color_image("green", 0).save(photo_path := episode["directory"] / "photo.png")
    stdout = run_cli("tag", episode["directory"], "--concept", concept).splitlines()
    assert f"{episode['yes']}\tleft" in stdout and f"{photo_path}\tcannot tell" in stdout
    assert not [line for line in stdout if line.startswith(episode["no"])]


def test_table_escapes_formulas_and_does_not_replace_edited_file(
    color_directory, get_color_concept, pipeline, tmp_path, monkeypatch
):
    monkeypatch.chdir(color_directory)
    create_color_image("red", 7).save("=1+1.png")
    tags = latentlang.Library("=1+1.png", pipeline).tag({"@red": get_color_concept("red")})
    table = tmp_path / "tags.csv"
    for _ in range(2):
        latentlang.write_tags(tags, table)
    [row] = csv.DictReader(table.read_text(encoding="utf-8-sig").splitlines())
    assert (row["query"], json.loads(row["labels"])) == ("'=1+1.png", ["@red"]) and float(row["score_@red"]) > 0.5
    table.write_text("my own notes")
    with pytest.raises(FileExistsError):
        latentlang.write_tags(tags, table)


def test_links_are_updated_and_user_files_are_kept(color_directory, get_color_concept, pipeline, tmp_path):
    (color_directory / "more").mkdir()
    create_color_image("red", 7).save(color_directory / "more/0.png")
    library, output_directory = latentlang.Library(color_directory, pipeline), tmp_path / "links"
    assert latentlang.write_links(library.tag({"../best": get_color_concept("red")}), output_directory).changed == 7
    [directory] = output_directory.iterdir()
    assert directory.name == "%2E.%2Fbest"
    assert set(read_links(directory).values()) == {*(color_directory / "red").iterdir(), color_directory / "more/0.png"}
    assert latentlang.write_links(library.tag({"../best": get_color_concept("red")}), output_directory).changed == 0

    (directory / "user.png").symlink_to(color_directory / "red/1.png")
    (directory / "2.png").unlink()
    (directory / "2.png").write_text("my edit")
    latentlang.write_links(library.tag({"../best": get_color_concept("blue")}), output_directory)
    assert set(read_links(directory).values()) == {*(color_directory / "blue").iterdir(), color_directory / "red/1.png"}
    assert (directory / "2.png").read_text() == "my edit"

    (color_directory / "blue/5.png").unlink()
    latentlang.write_links(
        latentlang.Library(color_directory / "green", pipeline).tag({"../best": get_color_concept("blue")}),
        output_directory,
    )
    assert len(read_links(directory)) == 6  # links to unsearched directories stay, unless their target is deleted


def test_deleted_link_stays_deleted_and_interrupted_run_is_completed(
    color_directory, get_color_concept, pipeline, tmp_path, monkeypatch
):
    def create_one_link_then_interrupt(path, target):
        if read_links(path.parent):
            raise KeyboardInterrupt
        os.symlink(target, path)  # noqa: PTH211

    library, link_directory = latentlang.Library(color_directory, pipeline), tmp_path / "links"
    tags = library.tag({"warm": get_color_concept("red")})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "symlink_to", create_one_link_then_interrupt)
        latentlang.write_links(tags, link_directory)
    assert latentlang.write_links(tags, link_directory).changed == 5
    (link_directory / "warm/3.png").unlink()
    for color in ("red", "blue", "red"):
        latentlang.write_links(library.tag({"warm": get_color_concept(color)}), link_directory)
    assert set(read_links(link_directory / "warm").values()) == {
        color_directory / f"red/{index}.png" for index in (0, 1, 2, 4, 5)
    }


def test_links_are_recognized_with_windows_prefix(color_directory, get_color_concept, pipeline, tmp_path, monkeypatch):
    tags, read_link = latentlang.Library(color_directory, pipeline).tag({"warm": get_color_concept("red")}), os.readlink
    latentlang.write_links(tags, tmp_path / "links")
    monkeypatch.setattr(os, "readlink", lambda path: "\\\\?\\" + read_link(path))
    assert latentlang.write_links(tags, tmp_path / "links").changed == 0
    assert latentlang.remove_tags(color_directory, "warm", tmp_path / "links").changed == 6


def test_names_that_differ_in_case_are_independent_in_one_run(
    color_directory, save_color_concept, model_directory, tmp_path, run_cli
):
    (tmp_path / "other").mkdir()
    concepts = [save_color_concept("red", "skirts"), save_color_concept("blue", "other/Skirts")]
    outputs = ("--xmp", "--links", tmp_path / "links", "--output", tmp_path / "tags.parquet")
    run_cli("tag", color_directory, "--concept", *concepts, "--model", model_directory, *outputs)
    assert {"score_skirts", "score_Skirts"} <= set(pq.read_table(tmp_path / "tags.parquet").column_names)
    for name, color in [("skirts", "red"), ("Skirts", "blue")]:
        image_paths = set((color_directory / color).glob("*.png"))
        assert set(read_links(tmp_path / "links" / name).values()) == image_paths
        assert {
            path.with_suffix("") for path in color_directory.rglob("*.xmp") if f">{name}<" in path.read_text()
        } == image_paths


def test_names_that_differ_in_case_keep_own_links(color_directory, get_color_concept, pipeline, tmp_path, monkeypatch):
    def is_present_ignoring_case(path, **_):
        return path.parent.is_dir() and path.name.lower() in {entry.name.lower() for entry in path.parent.iterdir()}

    library = latentlang.Library(color_directory, pipeline)
    monkeypatch.setattr(Path, "exists", is_present_ignoring_case)
    concepts = {"skirts": get_color_concept("red"), "Skirts": get_color_concept("blue")}
    for names in (["skirts", "Skirts"], ["Skirts"], ["skirts"]):
        latentlang.write_links(library.tag({name: concepts[name] for name in names}), tmp_path / "links")
    directories = list((tmp_path / "links").iterdir())
    assert len({directory.name.lower() for directory in directories}) == len(directories) == 2


def test_link_to_deleted_photo_is_removed(color_directory, get_color_concept, pipeline, tmp_path):
    trash_directory = shutil.copytree(color_directory / "red", color_directory / "Recently Deleted")
    for images, expected_count in [(trash_directory, 6), (color_directory / "blue", 0)]:
        latentlang.write_links(
            latentlang.Library(images, pipeline).tag({"warm": get_color_concept("red")}), tmp_path / "links"
        )
        assert len(read_links(tmp_path / "links/warm")) == expected_count


def test_invalid_outputs_are_rejected_before_model_is_loaded(
    color_directory, save_color_concept, tmp_path, run_failing_cli
):
    (tmp_path / "other").mkdir()
    duplicate_path = shutil.copy(red_concept_path := save_color_concept("red"), tmp_path / "other/red.safetensors")
    command = ("tag", color_directory, "--model", tmp_path / "no-such-model", "--concept", red_concept_path)
    assert "inside" in run_failing_cli(*command, "--links", color_directory / "sorted")
    assert "not a directory" in run_failing_cli(*command, "--links", red_concept_path)
    assert ".csv" in run_failing_cli(*command, "--output", tmp_path / "tags.txt")
    assert "named 'red'" in run_failing_cli(*command, duplicate_path)
    assert "control character" in run_failing_cli(*command, save_color_concept("red", "a\x01b"))
    assert not Path(color_directory / "sorted").exists()

"""A saved concept keeps its annotations, detects corruption, and gives an image the same prediction everywhere."""

import contextlib
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import COLORS, create_color_image, write_color_images

import latentlang
from latentlang import Concept, Library
from latentlang.cli.main import main
from latentlang.models.auto import load_pipeline

FORMAT_2_DIRECTORY = Path(__file__).parents[1] / "saved/2"


def test_annotations_override_scores_after_rename_and_in_another_precision(model_directory, tmp_path):
    """The labels are random, so the classifier cannot reproduce them."""
    paths = sorted(write_color_images(tmp_path / "images", range(70)).glob("*/*"))
    np.random.default_rng(0).shuffle(paths)
    float_pipeline, int8_pipeline = (
        load_pipeline(model_directory, precision=precision) for precision in ("float32", "int8")
    )
    assert (
        float_pipeline.encoder.fingerprint != int8_pipeline.encoder.fingerprint
        or int8_pipeline.model.dual_encoder.precision == "float32"
    )
    concept_path = tmp_path / "concept.safetensors"
    latentlang.find(
        tmp_path / "images",
        support=paths[:100],
        negatives=paths[100:200],
        model=float_pipeline,
        save_concept=concept_path,
    )
    (tmp_path / "moved").mkdir()
    for index, path in enumerate(paths):
        path.rename(tmp_path / "moved" / f"{index:03}.png")
    results = sorted(
        latentlang.find(tmp_path / "moved", concept=concept_path, model=int8_pipeline), key=lambda row: row["query"]
    )
    assert [row["label"] for row in results[:200]] == [True] * 100 + [False] * 100
    assert (Concept.load(concept_path).name, len(Concept.load(concept_path).annotations)) == ("concept", 200)


def draw_two_squares(index):
    """Return a distinct image for each index. The red square is on the left for even indices."""
    pixels, rows = np.zeros((64, 64, 3), np.uint8), (4 + index // 2 % 45, 4 + index // 90 % 45)
    for channel, row, column in zip((0, 2), rows, (8, 44)[:: -1 if index % 2 else 1], strict=True):
        pixels[row : row + 10, column + index // 4050 : column + index // 4050 + 10, channel] = 255
    return pixels


@pytest.mark.parametrize("name", ["photos", "shapeworld"])
def test_ten_thousand_annotations_are_saved_and_applied(name, pipeline, tmp_path, monkeypatch):
    # The default suits the real encoder. With the tiny one, the overhead of 2,500 batches would dominate.
    monkeypatch.setattr("latentlang.models.common.dual_encoder._CPU_IMAGE_BATCH_SIZE", 256)
    images = list(map(draw_two_squares, range(10_000)))
    positives, negatives = images[::2], images[1::2]
    positives[0], negatives[0] = negatives[0], positives[0]  # contradicts all the other labels
    pipeline = pipeline if name == "photos" else load_pipeline(name)
    pipeline.induce(support=positives, negatives=negatives).save(tmp_path / "many")
    concept = Concept.load(tmp_path / "many")
    assert (len(concept.positive_embeddings), len(concept.negative_embeddings)) == (5000, 5000)
    results = Library([*positives[::100], *negatives[::100]], pipeline).search(concept)
    assert sorted(row["query"] for row in results if row["label"]) == list(range(50))


def test_overwriting_unloaded_or_modified_concept_file_is_rejected(
    pipeline, model_directory, color_directory, red_image_paths, tmp_path, run_failing_cli
):
    path, other_path = tmp_path / "concept.safetensors", tmp_path / "other.safetensors"
    pipeline.induce(support=sorted(color_directory.glob("red/*"))).save(path)
    pipeline.induce(support=red_image_paths).save(other_path)
    original_content = path.read_bytes()
    command = ("find", color_directory, "--model", model_directory, "--save_concept", path)
    for flags in (["--support", *red_image_paths], ["--concept", other_path], ["--classes", color_directory]):
        assert "did not open it" in run_failing_cli(*command, *flags)
    assert path.read_bytes() == original_content

    first_edit, second_edit = (pipeline.induce(concept=path, support=[image]) for image in red_image_paths)
    second_edit.save(path)
    with pytest.raises(FileExistsError, match="has changed since"):
        first_edit.save(path)
    assert Concept.load(path).annotations == second_edit.annotations


@pytest.fixture(scope="module")
def saved_concepts(pipeline, tmp_path_factory):
    """An image directory, and the names of the concepts, one of each kind, that are saved beside it."""
    image_directory = write_color_images(tmp_path_factory.mktemp("concepts") / "images")
    library = Library(image_directory, pipeline)
    red_paths, green_paths, blue_paths = (sorted(image_directory.glob(f"{color}/*")) for color in COLORS)
    kwargs_by_name = {
        "examples": {"support": red_paths[:3], "negatives": [red_paths[3], blue_paths[0]]},
        "words": {"description": "red or green", "without": "a circle"},
        "both": {"description": "red", "support": [green_paths[0], f"{red_paths[0]}#xywh=percent:0,0,50,50"]},
        "classes": {"classes": {"warm": red_paths[:3], "cold": [*blue_paths[:2], green_paths[0]]}},
    }
    for name, teach_kwargs in kwargs_by_name.items():
        library.teach(**teach_kwargs).save(image_directory.parent / name)
    return image_directory, list(kwargs_by_name)


@settings(max_examples=12)
@given(st.data())
def test_prediction_is_independent_of_directory_and_interface(
    pipeline, model_directory, saved_concepts, tmp_path_factory, data
):
    image_directory, names = saved_concepts
    concept = image_directory.parent / data.draw(st.sampled_from(names))
    directory = tmp_path_factory.mktemp("elsewhere")
    selected_paths = data.draw(st.lists(st.sampled_from(sorted(image_directory.glob("*/*"))), min_size=1, max_size=9))
    copies = [shutil.copy(path, directory / f"{index}.png") for index, path in enumerate(selected_paths)]
    for seed in range(data.draw(st.integers(0, 9))):
        create_color_image("red", 100 + seed).save(directory / f"distractor{seed}.png")

    def find_results(directory, paths):
        results = {row.pop("query"): row for row in latentlang.find(directory, concept=concept, model=pipeline)}
        return [results[str(path)] for path in paths]

    def to_approximate(result):
        return json.loads(json.dumps(result), parse_float=lambda index: pytest.approx(float(index), abs=1e-4))

    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        main(list(map(str, ["predict", model_directory, "--json", "--concept", concept, "--query", *copies])))
    expected = to_approximate(find_results(image_directory, selected_paths))
    assert find_results(directory, copies) == expected
    assert list(map(json.loads, stdout.getvalue().splitlines())) == expected
    assert pipeline([{"concept": concept, "query": copy} for copy in copies]) == expected


@settings(max_examples=200)
@given(st.data())
def test_mutated_concept_file_is_rejected_or_loads_unchanged(saved_concepts, data):
    """A change to the padding of the header, or to the case of a hexadecimal digit, changes nothing."""
    image_directory, names = saved_concepts
    original_path = image_directory.parent / data.draw(st.sampled_from(names))
    content = bytearray(original_path.read_bytes())
    header_offsets = st.integers(0, 8 + int.from_bytes(content[:8], "little"))
    for offset in data.draw(st.sets(header_offsets | st.integers(0, len(content) - 1), min_size=1, max_size=3)):
        content[offset] ^= data.draw(st.integers(1, 255))
    corrupt_path = image_directory.parent / "mutated" / original_path.name
    corrupt_path.parent.mkdir(exist_ok=True)
    corrupt_path.write_bytes(content[: data.draw(st.none() | st.integers(0, len(content)))])
    try:
        concept = Concept.load(corrupt_path)
    except ValueError as error:
        assert "it is corrupt" in str(error) and str(corrupt_path) in str(error)
    else:
        assert concept.to_bytes() == Concept.load(original_path).to_bytes()


@pytest.mark.parametrize("target", ["tensor", "description", "annotation"])
def test_checksum_detects_parseable_mutation(target, saved_concepts, tmp_path):
    content = (saved_concepts[0].parent / "both").read_bytes()
    mutated_content = {
        "tensor": content[:-1] + bytes([content[-1] ^ 1]),
        "description": content.replace(b'"red', b'"bed', 1),
        "annotation": content.replace(b" true", b"false", 1),
    }[target]
    (tmp_path / "changed").write_bytes(mutated_content)
    with pytest.raises(ValueError, match="it is corrupt"):
        Concept.load(tmp_path / "changed")


@pytest.mark.parametrize("last_bytes", [b"", b"\xff\x7f", b"\x00\x7c"], ids=["truncated", "NaN", "infinite"])
def test_corruption_is_detected_in_format_1_without_checksum(last_bytes, color_directory, tmp_path, run_failing_cli):
    (path := tmp_path / "old").write_bytes(
        (FORMAT_2_DIRECTORY / "photos/mountains.safetensors").read_bytes()[:-2] + last_bytes
    )
    assert "it is corrupt" in run_failing_cli("find", color_directory, "--concept", path)

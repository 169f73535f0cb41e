"""Bounding boxes as examples, in the Python API, the pipeline and the commands."""

import json

import numpy as np
import pytest
from samples import create_color_image

import latentlang
from latentlang import Concept, Library

LEFT_BOX, RIGHT_BOX = (0, 0, 0.5, 1), (0.5, 0, 1, 1)


@pytest.fixture
def two_color_path(tmp_path):
    """A 64 by 48 image, red on the left and blue on the right, in the class directory `warm`."""
    image = create_color_image("red", 60)
    image.paste(create_color_image("blue", 60), (32, 0))
    (tmp_path / "classes/warm").mkdir(parents=True)
    image.save(tmp_path / "classes/warm/two colors.png")
    return tmp_path / "classes/warm/two colors.png"


def test_all_box_syntaxes_fit_the_same_concept(
    pipeline, model_directory, color_directory, two_color_path, tmp_path, run_cli
):
    def search_by_example(example):
        return latentlang.find(color_directory, support=example, model=pipeline)

    expected = search_by_example({"image": two_color_path, "box": LEFT_BOX})
    assert (
        expected
        == search_by_example(f"{two_color_path}#xywh=0,0,32,48")
        == search_by_example([{"image": two_color_path, "box": np.float32(LEFT_BOX)}])
    )
    assert (
        search_by_example(two_color_path) != expected != search_by_example({"image": two_color_path, "box": RIGHT_BOX})
    )
    box_arguments = ("--support", f"{two_color_path}#xywh=percent:0,0,50,100", "--json")
    concept_path = tmp_path / "left.safetensors"
    stdout = run_cli(
        "find", color_directory, *box_arguments, "--model", model_directory, "--top", 18, "--save_concept", concept_path
    )
    assert list(map(json.loads, stdout.splitlines())) == expected

    query = color_directory / "red/0.png"
    prediction = json.loads(run_cli("predict", model_directory, *box_arguments, "--query", query))
    assert prediction == pipeline({"support": {"image": two_color_path, "box": np.float32(LEFT_BOX)}, "query": query})
    assert prediction != pipeline({"support": two_color_path, "query": query})

    two_color_path.unlink()
    assert [annotation.box for annotation in Concept.load(concept_path).annotations] == [LEFT_BOX]
    assert latentlang.find(color_directory, concept=concept_path, model=pipeline) == expected
    assert [annotation.box for annotation in pipeline.induce(concept=concept_path, support=query).annotations] == [
        LEFT_BOX,
        None,
    ]


def test_negative_box_does_not_override_positive_box_in_same_image(pipeline, color_directory, two_color_path):
    library = Library([color_directory, two_color_path], pipeline)
    results = library.search(
        library.teach({"image": two_color_path, "box": LEFT_BOX}, {"image": two_color_path, "box": RIGHT_BOX})
    )
    assert results[0]["query"] == str(two_color_path) and all(("box" in row) == row["label"] for row in results)
    left, top, right, bottom = results[0]["box"]
    assert 0 <= left < right <= 1 and 0 <= top < bottom <= 1


def test_class_boxes_from_mapping_equal_those_from_boxes_file(pipeline, color_directory, two_color_path, caplog):
    class_directory = two_color_path.parents[1]
    (class_directory / "cold").mkdir()
    create_color_image("blue", 61).save(blue_path := class_directory / "cold/blue.png")
    whole_image_results = latentlang.find(color_directory, classes=class_directory, model=pipeline)
    boxes_text = "two colors.png#xywh=percent:0,0,50,100\r\n\r\ntwo colors.png#xywh=0,0,16,24\r\n"
    (two_color_path.parent / "boxes.txt").write_text(boxes_text, encoding="utf-8-sig")
    examples_by_class = {
        "cold": blue_path,
        "warm": [{"image": two_color_path, "box": box} for box in (LEFT_BOX, (0, 0, 0.25, 0.5))],
    }
    box_results = latentlang.find(color_directory, classes=class_directory, model=pipeline)
    assert (
        whole_image_results
        != box_results
        == latentlang.find(color_directory, classes=examples_by_class, model=pipeline)
    )
    assert "Skipped" not in caplog.text


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("gone.png#xywh=0,0,1,1", "an image of this directory"),
        ("two colors.png", "and a box"),
        ("two colors.png#xywh=60,0,9,9", "outside"),
    ],
)
def test_invalid_line_of_boxes_file_is_reported(line, cause, color_directory, two_color_path, run_failing_cli):
    (two_color_path.parent / "boxes.txt").write_text(f"\n{line}")
    message = run_failing_cli("find", color_directory, "--classes", two_color_path.parents[1])
    assert "boxes.txt, line 2" in message and cause in message


def test_model_without_box_support_rejects_box(episode, run_failing_cli):
    boxed_example = f"{episode['yes']}#xywh=0,0,9,9"
    assert "no boxes" in run_failing_cli("predict", "shapeworld", "--support", boxed_example, "--query", episode["no"])

"""Labelling, editing and cross-validating classes through `Library`, and the outputs that follow."""

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from samples import COLORS, write_color_images

import latentlang
from latentlang.search.change_summary import summarize_change

CLASS_NAMES = ["red", "green", "blue"]
IMAGES_PER_CLASS = 10


@pytest.fixture(scope="module")
def library(tmp_path_factory, pipeline):
    directory = write_color_images(tmp_path_factory.mktemp("classes") / "images", range(IMAGES_PER_CLASS))
    Image.open(directory / "red/0.png").rotate(90).save(directory / "red/rotated.tiff")
    return latentlang.Library(directory, pipeline)


@pytest.fixture(scope="module")
def true_labels(library):
    return {query: next(color for color in COLORS if f"/{color}/" in query) for query in library.queries}


def get_labels(library, concept):
    return {library.find_query(annotation.digest): annotation.label for annotation in concept.annotations}


@settings(max_examples=4)
@given(st.dictionaries(st.integers(0, 3 * IMAGES_PER_CLASS), st.sampled_from([*CLASS_NAMES, None]), max_size=8))
def test_ranking_counts_filters_and_formats_like_search(library, labels_by_index):
    labels = {library.queries[index]: label for index, label in labels_by_index.items()}
    concept = library.label_images(library.teach(classes=CLASS_NAMES), labels)
    for edited_concept in (concept, library.rename_class(concept, "green", "grass")):
        ranking = library.rank_images(edited_concept)
        expected = {result["query"]: result for result in library.search(edited_concept)}
        for row in ranking.get_table_rows():
            assert row["scores"] == pytest.approx(expected[row["query"]]["scores"], abs=1e-4)
            assert row.get("box") == expected[row["query"]].get("box")
            assert row["source"] == ("user" if row["query"] in labels else "model")
        for label, count in ranking.count_labels().items():
            expected_queries = [query for query, result in expected.items() if result["label"] == label]
            assert (count, sorted(ranking.select_queries(label))) == (len(expected_queries), sorted(expected_queries))
    assert {result["query"]: result["label"] for result in library.rank_images(concept).get_results(labels)} == labels


def test_class_edits_keep_the_other_labels_and_are_summarized(library):
    first, second, third = library.queries[:3]
    steps = [
        (library.add_classes, ([" red", "green", "blue"],), "Added 3 classes: “red”, “green”, “blue”"),
        (library.label_images, ({first: "red", second: "green", third: "blue"},), "Labelled 3 images"),
        (library.rename_class, ("red", "Warm"), "Renamed the class “red” to “Warm”"),
        (library.merge_classes, ("green", "Warm"), "Merged the class “green” into “Warm”"),
        (library.remove_class, ("blue",), "Removed the class “blue” and its 1 label"),
        (library.label_images, ({third: None},), "Labelled 1 image “none of these”"),
        (library.remove_labels, ([first],), "Removed the label of 1 image"),
    ]
    concept = library.pipeline.create_empty_concept()
    for edit, arguments, expected_summary in steps:
        previous_concept, concept = concept, edit(concept, *arguments)
        assert summarize_change(previous_concept, concept) == expected_summary
    assert (concept.class_names, get_labels(library, concept)) == (["Warm"], {second: "Warm", third: None})

    for edit, arguments, message in [
        (library.add_classes, (["warm"],), "already a class named"),
        (library.rename_class, ("Warm", "None of these"), "reserved"),
        (library.rename_class, ("Warm", " "), "is empty"),
        (library.merge_classes, ("Warm", "Warm"), "into itself"),
        (library.remove_class, ("blue",), "no class named 'blue'"),
        (library.label_images, ({first: True},), "not one of this concept's labels"),
    ]:
        with pytest.raises(ValueError, match=message):
            edit(concept, *arguments)
    with pytest.raises(ValueError, match="is binary"):
        library.add_classes(library.teach(description="red"), ["blue"])


@pytest.mark.parametrize("has_classes", [True, False])
def test_cross_validation_finds_an_incorrect_label(library, true_labels, has_classes):
    labels = true_labels if has_classes else {query: color == "red" for query, color in true_labels.items()}
    boxed_query, incorrect_query = (query for query in labels if query.endswith(("red/1.png", "red/2.png")))
    incorrect_label = "blue" if has_classes else False
    boxed_example = [{"image": boxed_query, "box": [0.1, 0.1, 0.9, 0.9]}]
    concept = library.teach(
        **{"classes": {"red": boxed_example, "green": [], "blue": []}} if has_classes else {"support": boxed_example}
    )
    new_labels = {query: label for query, label in labels.items() if query != boxed_query}
    concept = library.label_images(concept, new_labels | {incorrect_query: incorrect_label})

    result = library.cross_validate(concept)
    suspect = result.find_suspect_labels()[0]
    assert library.find_query(suspect.digest) == incorrect_query
    assert (suspect.label, suspect.predicted_label) == (incorrect_label, labels[incorrect_query])
    assert result.select_predictions(suspect.label, suspect.predicted_label) == [suspect]
    matrix = result.compute_confusion_matrix()
    assert matrix[result.labels.index(suspect.label)][result.labels.index(suspect.predicted_label)] == 1
    for prediction in result.predictions:
        assert prediction == suspect or prediction.label == labels[library.find_query(prediction.digest)]


def test_dataset_has_the_user_labels_and_optionally_the_predictions(library, tmp_path):
    [tiff_query] = (query for query in library.queries if query.endswith(".tiff"))
    labels = {library.queries[0]: "blue", library.queries[1]: None, tiff_query: "red"}
    concept = library.label_images(library.teach(classes=CLASS_NAMES), labels)
    library.save_dataset(concept, tmp_path / "labels")
    library.save_dataset(concept, tmp_path / "all", include_predictions=True)

    dataset = datasets.load_dataset(str(tmp_path / "labels"), split="train")
    assert dataset.features["label"].int2str(list(dataset["label"])) == ["blue", "none of these", "red"]
    for image, query in zip(dataset["image"], labels, strict=True):
        with Image.open(query) as expected_image:
            assert image.tobytes() == expected_image.tobytes()
    sources = list(datasets.load_dataset(str(tmp_path / "all"), split="train")["source"])
    assert (len(sources), sources.count("user")) == (len(library), len(labels))
    with pytest.raises(ValueError, match="None of these images has a label"):
        library.save_dataset(library.teach(description="red"), tmp_path / "empty")

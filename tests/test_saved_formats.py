"""Files saved by released versions must load, and give the same predictions. Never regenerate `saved/`."""

import hashlib
import json
import shutil
from itertools import product
from pathlib import Path

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file
from transformers import AutoModel

import latentlang
from latentlang import Concept, ConceptProcessor, L3Model, RetrievalConfig, RetrievalModel
from latentlang.demo.server import create_workspaces
from latentlang.demo.views import ViewBuilder, ViewQuery
from latentlang.demo.workspace import read_validation_labels
from latentlang.evaluation.evaluate import encode_split, get_task, predict_split
from latentlang.image_io.loading import hash_image
from latentlang.models.auto import load_model, load_pipeline
from latentlang.search.concept_repository import ConceptRepository

SAVED = Path(__file__).parent / "saved"
SAMPLE_PHOTOS = Path(latentlang.__file__).parent / "demo/samples"


def read_expected(directory):
    return json.loads((SAVED / directory / "expected.json").read_bytes())


def assert_annotations_equal(concept, expected):
    """Compare the user's inputs: the text, the class names, and each label with its image and box."""
    assert concept.user_description == expected["words"]
    assert concept.without == expected["without"]
    assert concept.class_names == expected["classes"]
    assert len(concept.embeddings) == len(expected["labels"])
    for annotation, label in zip(concept.annotations, expected["labels"], strict=True):
        assert annotation.digest == hash_image(SAMPLE_PHOTOS / label["image"])
        assert (annotation.is_positive, annotation.label) == (label["is_positive"], label["class"])
        assert (annotation.box and list(annotation.box)) == label["box"]


@pytest.mark.parametrize(
    "directory",
    sorted(path.parent for path in SAVED.glob("*/*/config.json")),
    ids=lambda path: f"{path.parent.name}/{path.name}",
)
def test_saved_model_reproduces_predictions_on_saved_dataset(directory):
    expected = json.loads((directory / "expected.json").read_text())
    model, processor = load_model(directory)
    dataset = get_task(model.config).load_splits(str(directory.parent / expected["data"]), model.config)["test"]
    split = encode_split(dataset, model, processor)
    for mode in expected.keys() & {"predictions", "oracle"}:
        assert predict_split(split, oracle=mode == "oracle") == [pytest.approx(row, abs=2e-4) for row in expected[mode]]


@pytest.mark.parametrize(
    "path", sorted(SAVED.glob("*/concepts/*.safetensors")), ids=lambda path: f"{path.parents[1].name}/{path.stem}"
)
def test_saved_concept_reproduces_prediction(path, episode):
    """Each concept file is named after the directory of the model that induced it."""
    expected = json.loads(path.with_suffix(".json").read_text())
    result = load_pipeline(path.parents[1] / path.stem)({"concept": path, "query": episode["yes"]})
    assert result == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("name", ["mountains", "pets", "coffee"])
def test_format_1_photo_concept_keeps_text_and_embeddings_when_saved_again(name, tmp_path):
    """models/test_real_encoder.py checks which images match."""
    path = SAVED / f"2/photos/{name}.safetensors"
    expected, saved_tensors = read_expected("2/photos")["concepts"][name], load_file(path)
    Concept.load(path).save(tmp_path / name)
    for concept in (Concept.load(path), Concept.load(tmp_path / name)):
        assert concept.name == name
        assert concept.user_description == expected["words"]
        assert concept.description == expected["description"]
        assert len(concept.positive_embeddings) == len(expected["support"])
        assert len(concept.negative_embeddings) == len(expected["negatives"])
        assert concept.positive_embeddings.tolist() == saved_tensors["examples"].tolist()
        assert concept.negative_embeddings.tolist() == saved_tensors["negatives"].tolist()


def test_format_2_photos_model_keeps_vocabulary_when_saved_again(tmp_path):
    expected = read_expected("2/photos")["model"]
    saved_tensors = load_file(SAVED / "2/photos/model/model.safetensors")
    load_pipeline(SAVED / "2/photos/model").save_pretrained(tmp_path)
    for directory in (SAVED / "2/photos/model", tmp_path):
        vocabulary = load_model(directory)[0].vocabulary
        assert list(vocabulary.phrase_ids) == bytes(saved_tensors["vocabulary.text"].tolist()).decode().split("\n")
        assert len(vocabulary) == expected["phrases"]
        assert set(expected["own_phrases"]) < vocabulary.phrase_ids.keys()
        expected_vectors = saved_tensors["vocabulary.offsets"] * saved_tensors["vocabulary.scales"][:, None]
        torch.testing.assert_close(vocabulary.vectors, expected_vectors)


@pytest.mark.parametrize("name", ["mountains", "pets", "kinds"])
def test_format_3_concept_is_refitted_from_its_labels_and_saves_no_unlabelled_image(name, tmp_path):
    """Covers boxes, a negative, text and classes. models/test_real_encoder.py checks which images match."""
    path = SAVED / f"3/photos/{name}.safetensors"
    expected, saved_tensors = read_expected("3/photos")[name], load_file(path)
    Concept.load(path).save(tmp_path / name)
    concept = Concept.load(tmp_path / name)
    assert (concept.description, len(concept.annotations)) == (expected["description"], expected["marks"])
    assert any(key.startswith("fitted.") for key in saved_tensors)
    assert list(load_file(tmp_path / name)) == ["embeddings"]
    if concept.annotations:
        records = load_pipeline("photos").model.get_annotation_embeddings(concept)
        assert torch.equal(torch.cat([records[:, :1538], records[:, 1538 + 3 * 768 :]], 1), saved_tensors["embeddings"])


def test_format_3_photos_model_keeps_its_vocabulary_and_background(tmp_path):
    saved_tensors = load_file(SAVED / "3/photos/model/model.safetensors")
    load_pipeline(SAVED / "3/photos/model").save_pretrained(tmp_path)
    for directory in (SAVED / "3/photos/model", tmp_path):
        model = load_model(directory)[0]
        assert "my own ridge" in model.vocabulary.phrase_ids and model.gibberish_direction.any()
        assert torch.equal(model.world.images.records[:, :1538], saved_tensors["world.stand_ins"][:, :1538])
        for key, tensor in model.state_dict().items():
            assert key in ("world.stand_ins", "gibberish_direction") or torch.equal(tensor, saved_tensors[key])


@pytest.mark.parametrize("name", ["binary", "classes"])
def test_photo_concept_keeps_text_labels_and_boxes_when_saved_again(name, tmp_path):
    """models/test_real_encoder.py checks which images match."""
    concept = Concept.load(SAVED / f"3/photo-concepts/{name}.safetensors")
    concept.save(tmp_path / "copy.safetensors")
    for loaded_concept in (concept, Concept.load(tmp_path / "copy.safetensors")):
        assert_annotations_equal(loaded_concept, read_expected("3/photo-concepts")[name])


def test_document_model_excludes_test_rows_that_overlap_its_training_data(run_cli):
    output = run_cli("evaluate", SAVED / "3/documents-model", "--data", SAVED / "3/documents", "--json")
    assert json.loads(output)["test"].items() >= read_expected("3/documents-model")["metrics"].items()


@pytest.fixture
def work_directory(tmp_path):
    return shutil.copytree(SAVED / "3/web-app/work_dir", tmp_path / "work_dir")


def test_work_directory_keeps_concepts_validation_labels_and_history(work_directory):
    expected = read_expected("3/web-app")
    repository = ConceptRepository(work_directory / "concepts")
    assert sorted(repository.list_names()) == expected["concepts"]
    assert_annotations_equal(repository.load("Animals"), expected["Animals"])
    assert [annotation.is_positive for annotation in repository.load("Draft").annotations] == [False]
    assert read_validation_labels(repository, "Animals", repository.compute_version("Animals")) == {
        hash_image(SAMPLE_PHOTOS / name).hex(): label for name, label in expected["check_answers"].items()
    }

    _, *earlier_versions = expected["history"]
    for version in earlier_versions:
        repository.undo("Animals")
        concept = repository.load("Animals")
        assert {"words": concept.user_description or "", "label_count": len(concept.annotations)} == version
    assert not repository.can_undo("Animals")
    for _ in earlier_versions:
        repository.redo("Animals")
    assert_annotations_equal(repository.load("Animals"), expected["Animals"])


def test_format_4_repository_keeps_redo_history_and_written_keywords(tmp_path):
    repository = ConceptRepository(shutil.copytree(SAVED / "4/web-app/concepts", tmp_path / "concepts"))
    assert repository.list_keywords("Draft", "/photos") == ["Old name"]
    assert repository.redo("Draft") == "Labelled 1 image “No”"


def test_work_directory_keeps_uploads_examples_and_puzzle(work_directory):
    expected = read_expected("3/web-app")
    pipeline = load_pipeline("shapeworld")
    workspaces = create_workspaces(pipeline, pipeline, None, work_directory)
    for key, uploads in (
        ("uploads", workspaces["uploads"].image_directory),
        ("examples", workspaces["uploads"].example_directory),
    ):
        contents = {Path(path).name: Path(path).read_bytes() for path in uploads.list_files().files}
        assert contents == {name: (SAMPLE_PHOTOS / name).read_bytes() for name in expected[key]}

    workspaces["shapeworld"].indexing_job.wait_until_done()
    view = ViewBuilder(workspaces["shapeworld"]).build_view(ViewQuery())
    assert expected["puzzle"] == {
        "name": view["concept"]["name"],
        "solution": view["concept"]["solution"],
        "description": view["summary"]["description"],
        "scene_count": view["library"]["size"],
        "match_count": view["summary"]["matchCount"],
    }
    assert sorted(tile["name"] for tile in view["recentTiles"]) == [f"example {number}.png" for number in range(1, 5)]


@pytest.mark.parametrize("name", ["binary", "classes"])
def test_format_4_concept_gives_stored_images_the_same_logits(name):
    """The saved classifier is not refitted, so the encoder is not needed."""
    pipeline = load_pipeline("photos")
    concept = pipeline.induce(concept=SAVED / f"4/photos/{name}.safetensors")
    features = load_file(SAVED / "4/photos/queries.safetensors")["features"]
    logits = pipeline.model.score(concept, features.expand(len(concept.row_labels), -1, -1))
    torch.testing.assert_close(logits, torch.tensor(read_expected("4/photos")[name]), atol=5e-3, rtol=0)


@pytest.mark.parametrize(
    ("model_path", "model_type", "concept_fingerprint", "cache_fingerprint"),
    [
        ("shapeworld", "latentlang-relational", "0f335d531c8b871bcb9512659ee46aaf", None),
        (
            SAVED / "1/photos",
            "latentlang-relational",
            "8dafd4f2e46116b49b2ec1801a5815a9",
            "977153c9f90609f4f9a685e99ae94eff",
        ),
        (
            SAVED / "1/retrieval",
            "latentlang-retrieval",
            "a87c57d7ffe07256dc45f403c2764c91",
            "40f03858f4f80aafd57e338e0448441e",
        ),
        (SAVED / "1/lsl", "latentlang-lsl", "545db1ab2785e91afd3d4c123030cd7d", "40f03858f4f80aafd57e338e0448441e"),
        (SAVED / "3/l3", "latentlang-l3", "176c9ff025016e73056dcc68206b1a4f", "40824da70aa7633a4416bd0aababcee4"),
        (
            SAVED / "1/prototype",
            "latentlang-photos",
            "f28f9e490eb4336933f05343cde70178",
            "d4683cf38d3528390801efbe0f2bfc5e",
        ),
    ],
    ids=["relational", "relational with backbone", "retrieval", "lsl", "l3", "prototype"],
)
def test_fingerprints_are_stable(model_path, model_type, concept_fingerprint, cache_fingerprint):
    """A change would invalidate users' saved concepts or cached features."""
    pipeline = load_pipeline(model_path)
    assert pipeline.model.config.model_type == model_type
    assert pipeline.create_empty_concept().fingerprint == concept_fingerprint
    assert pipeline.encoder.fingerprint == cache_fingerprint


@pytest.mark.parametrize(
    ("name", "class_name"),
    [("l3", "L3Model"), ("retrieval", "RetrievalModel"), ("lsl", "LSLModel"), ("timm-vit", "MetaModel")],
)
def test_saved_method_selects_model_class(name, class_name, tmp_path):
    model = L3Model.from_pretrained(SAVED / "1" / name)
    model.save_pretrained(tmp_path)
    models = [model, type(model).from_pretrained(SAVED / "1" / name), AutoModel.from_pretrained(tmp_path)]
    assert {type(model).__name__ for model in models} == {class_name}


def test_exports_of_both_formats_load_in_one_process():
    """Their classes have the same names. models/test_real_encoder.py runs format 3, which downloads its encoder."""
    old, new, old_again = (
        transformers.pipeline(
            "image-classification", str(SAVED / f"{version}/export/classifier"), trust_remote_code=True
        )
        for version in (3, 4, 3)
    )
    assert type(old.model) is type(old_again.model) is not type(new.model)
    predictions = new(str(SAMPLE_PHOTOS / "cat.jpg"), function_to_apply="none")
    assert {row["label"]: row["score"] for row in predictions} == pytest.approx(read_expected("4/export"), abs=0.02)


def test_l3_state_dict_order_is_stable():
    """The concept fingerprint hashes the tensors in this order."""
    config = RetrievalConfig(
        hidden_size=4, fusion="weighted", scorer="bilinear", trait_count=2, feature_source="authors"
    )
    expected_keys = """
        index_prototypes index_ids limits.mean limits.whitening limits.least_fit limits.belief limits.sharpness
        standardizer.mean standardizer.scale projection.0.weight projection.0.bias projection.2.weight projection.2.bias
        embedding.weight decoder.weight_ih_l0 decoder.weight_hh_l0 decoder.bias_ih_l0 decoder.bias_hh_l0
        next_word.weight next_word.bias encoder.weight_ih_l0 encoder.weight_hh_l0 encoder.bias_ih_l0 encoder.bias_hh_l0
        fusion.layers.0.weight fusion.layers.0.bias fusion.layers.2.weight fusion.layers.2.bias bilinear.weight
    """
    assert list(RetrievalModel(config).state_dict()) == expected_keys.split()


def test_concept_file_keys_are_stable(tmp_path):
    Concept.load(SAVED / "4/photos/binary.safetensors").save(tmp_path / "copy")
    with safe_open(tmp_path / "copy", "pt") as file:
        header = json.loads(file.metadata()["latentlang_concept"])
    assert header["format_version"] == 3
    assert list(header) == [
        *("format_version", "marks", "name", "description", "words", "without", "names", "class_descriptions"),
        *("remarks", "encoder", "fingerprint", "layout", "checksum"),
    ]
    assert list(header["marks"][0]) == ["digest", "fits", "box", "label"]


@pytest.mark.parametrize(
    ("name", "sha256_prefix"),
    [
        ("2/photos/mountains", "e762f02aad33cf4e"),
        ("3/photos/kinds", "23a89b452ce16d6b"),
        ("4/photos/binary", "4fba8b1907a749bf"),
        ("4/photos/classes", "dc602c65d3046b88"),
    ],
)
def test_concept_serialization_is_byte_stable(name, sha256_prefix):
    content = Concept.load(SAVED / f"{name}.safetensors").to_bytes()
    assert hashlib.sha256(content).hexdigest().startswith(sha256_prefix)


def test_description_template_keys_are_stable():
    texts = [f"{first} is above {second}" for first, second in product("abcdefgh", repeat=2)]
    assert list(ConceptProcessor.from_descriptions(texts).form) == ["trigrams", "repeats", "shortest", "example"]

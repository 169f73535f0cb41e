"""`latentlang export`. tests/hub pushes one, and runs it without the package."""

import ast
import json
import multiprocessing
import pickle
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from doc_examples import extract_examples
from hub.environments import create_environment
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from samples import COLORS, create_color_image, write_color_images
from tiny_networks import save_tiny_encoder
from torch.nn import functional as F
from transformers import AutoImageProcessor, AutoModel, AutoModelForImageClassification

import latentlang
from latentlang.models.image_classifier import scoring

ROOT = Path(__file__).parents[2]
SCORE_TOLERANCE = 0.02
requires_onnxruntime = pytest.mark.skipif(not find_spec("onnxruntime"), reason="it has no build for Python 3.15")


def load_export(directory, **options):
    return transformers.pipeline("image-classification", model=str(directory), trust_remote_code=True, **options)


def classify_files(classify, files, **options):
    return [{row["label"]: row["score"] for row in rows} for rows in classify(list(map(str, files)), **options)]


def preprocess_files(classify, files):
    return classify.image_processor([Image.open(file).convert("RGB") for file in files], return_tensors="pt")


def read_snippets(path):
    return [code for language, code in extract_examples(path.read_text(encoding="utf-8")) if language == "python"]


def assert_scores_match_search(classify, library, concepts):
    scores = dict(zip(library.queries, classify_files(classify, library.queries), strict=True))
    for name, concept in concepts.items():
        expected = {row["query"]: row["score"] for row in library.search(concept)}
        assert {query: row[name] for query, row in scores.items()} == pytest.approx(expected, abs=SCORE_TOLERANCE)


@pytest.fixture(scope="module")
def library(pipeline, tmp_path_factory):
    return latentlang.Library(write_color_images(tmp_path_factory.mktemp("export") / "images"), pipeline)


@pytest.fixture(scope="module")
def binary_concepts(library, get_color_concept):
    """One concept with labels and prior scores, and one with only a description and an exclusion."""
    return {"red": get_color_concept("red"), "circle": library.teach(description="a circle", without="a square")}


@pytest.fixture(scope="module")
def binary_export(binary_concepts, pipeline, tmp_path_factory):
    directory = tmp_path_factory.mktemp("binary") / "classifier"
    latentlang.export(binary_concepts, directory, pipeline, onnx=True)
    return directory


@pytest.fixture(scope="module")
def classes(library, tmp_path_factory):
    examples = write_color_images(tmp_path_factory.mktemp("classes") / "examples", range(10, 14))
    return library.teach(classes={color: examples / color for color in COLORS})


@pytest.fixture(scope="module")
def class_export(classes, pipeline, tmp_path_factory):
    directory = tmp_path_factory.mktemp("classes") / "classifier"
    latentlang.export(classes, directory, pipeline)
    return directory


def test_exported_concepts_match_search(binary_export, binary_concepts, library):
    assert_scores_match_search(load_export(binary_export), library, binary_concepts)


def test_exported_classes_match_search_including_no_class(class_export, classes, library):
    results = library.search(classes)
    all_scores = classify_files(load_export(class_export), [row["query"] for row in results])
    for row, scores in zip(results, all_scores, strict=True):
        assert max(scores, key=scores.get) == (row["label"] or "none of these")
        assert {name: scores[name] for name in COLORS} == pytest.approx(row["scores"], abs=SCORE_TOLERANCE)


def test_clip_export_matches_search_without_the_encoder_directory(color_directory, red_image_paths, tmp_path):
    encoder = save_tiny_encoder(tmp_path / "clip", family="CLIP")
    config = latentlang.PhotosConfig(backbone=encoder, max_phrases=20, precision="float32")
    processor = latentlang.PhotosProcessor.create_for_model(config, [], (255, 255, 255))
    pipeline = transformers.pipeline("few-shot-concept", model=latentlang.PhotosModel(config), processor=processor)
    library = latentlang.Library(color_directory, pipeline)
    concepts = {"red": library.teach(red_image_paths)}
    latentlang.export(concepts, tmp_path / "model", pipeline)
    shutil.rmtree(encoder)
    assert_scores_match_search(load_export(tmp_path / "model"), library, concepts)


def test_export_has_its_encoder_a_stock_processor_and_three_code_files(binary_export, recipes, tmp_path):
    assert len(list(binary_export.glob("*.py"))) == 3
    assert type(AutoImageProcessor.from_pretrained(binary_export)).__module__.startswith("transformers.")
    expected = AutoModel.from_pretrained(recipes["photos"]["backbone"]).vision_model.named_parameters("vision_model")
    for auto_class in (AutoModel, AutoModelForImageClassification):
        parameters = dict(auto_class.from_pretrained(binary_export, trust_remote_code=True).named_parameters())
    for name, parameter in expected:
        assert torch.equal(parameters[name], parameter) and parameters[name].requires_grad
    local_paths = (str(tmp_path.parent).encode(), str(ROOT).encode(), b"site-packages")
    assert not [file.name for file in binary_export.iterdir() for path in local_paths if path in file.read_bytes()]


def test_labels_add_a_loss_and_change_no_logit(binary_export, class_export, library):
    classify = load_export(class_export)
    inputs, labels = preprocess_files(classify, library.queries[:2]), torch.tensor([3, 1])
    output = classify.model(**inputs, labels=labels)
    assert torch.equal(output.logits, classify.model(**inputs, return_dict=False)[0])
    torch.testing.assert_close(output.loss, F.cross_entropy(output.logits, labels))

    model, labels = load_export(binary_export).model, torch.tensor([[0, 1], [1, 1]])
    output = model(**inputs, labels=labels)
    torch.testing.assert_close(output.loss, F.binary_cross_entropy_with_logits(output.logits, labels.float()))
    with pytest.raises(ValueError, match=r"labels must have shape \(2, 2\)"):
        model(**inputs, labels=torch.tensor([0, 1]))
    with pytest.raises(ValueError, match="from 0 to 1"):
        model(**inputs, labels=2 * labels)
    with pytest.raises(ValueError, match=r"got torch\.uint8"):
        model(inputs.pixel_values.to(torch.uint8))


def test_reduced_precision_applies_only_to_the_encoder(class_export, library):
    expected, classify = load_export(class_export).model, load_export(class_export, dtype=torch.bfloat16)
    assert classify.model.vision_model.dtype == torch.bfloat16
    torch.testing.assert_close(classify.model.scorers.state_dict(), expected.scorers.state_dict())
    inputs = preprocess_files(classify, library.queries)
    with torch.autocast("cpu"):
        autocast_logits = expected(**inputs).logits
    for logits in (autocast_logits, classify.model(**inputs).logits):
        assert logits.dtype == torch.float32
        assert torch.equal(logits.argmax(1), expected(**inputs).logits.argmax(1))


@pytest.mark.filterwarnings("ignore:'pin_memory' argument is set as true")
@pytest.mark.parametrize("export_fixture", ["binary_export", "class_export"])
def test_card_snippet_fine_tunes_the_encoder_with_the_stock_trainer(export_fixture, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    directory = shutil.copytree(request.getfixturevalue(export_fixture), tmp_path / "classifier")
    examples = write_color_images(tmp_path / "examples", seeds=range(3))
    for source, target in (("red", "swap"), ("blue", "red"), ("swap", "blue")):  # so that the export is wrong
        (examples / source).rename(examples / target)
    namespace = {}
    exec(read_snippets(directory / "README.md")[-1], namespace)

    original, tuned = load_export(directory).model, load_export("tuned").model
    batch = namespace["collate_images"](namespace["paths"])
    assert tuned(**batch).loss < original(**batch).loss
    assert namespace["trainer"].evaluate(namespace["paths"])["eval_loss"] == pytest.approx(
        tuned(**batch).loss.item(), 0.01
    )
    original_weights = original.state_dict()
    changed_names = {name for name, tensor in tuned.state_dict().items() if not tensor.equal(original_weights[name])}
    assert {"vision_model.encoder.layers.0.mlp.fc1.weight", "classifier.weight"} < changed_names
    assert not [name for name in changed_names if name.startswith(("scorers", "vision_model.embeddings"))]
    original(**batch).loss.backward()
    assert original.vision_model.embeddings.patch_embedding.weight.grad.any()  # unless frozen, the first layer trains
    assert {path.name for path in Path("tuned").glob("*.py")} == {path.name for path in directory.glob("*.py")}


def test_documented_snippets_are_those_of_the_cards(binary_export, class_export):
    marker = "# needs an export\n"
    snippets = [code.removeprefix(marker) for code in read_snippets(ROOT / "docs/export.md") if code.startswith(marker)]
    assert snippets == [read_snippets(class_export / "README.md")[-1], read_snippets(binary_export / "README.md")[1]]


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_pipeline_with_a_worker_gives_the_same_scores(binary_export, library, monkeypatch):
    """Other start methods than "fork" import torch again, which is slow, and pickle the worker's arguments."""
    monkeypatch.setattr(
        multiprocessing.context._default_context, "_actual_context", multiprocessing.get_context("fork")
    )
    classify = load_export(binary_export)
    expected = classify_files(classify, library.queries[:3])
    iterate_loader = torch.utils.data.DataLoader.__iter__
    monkeypatch.setattr(
        torch.utils.data.DataLoader, "__iter__", lambda loader: iterate_loader(pickle.loads(pickle.dumps(loader)))
    )
    assert classify_files(classify, library.queries[:3], num_workers=1) == expected
    assert classify_files(classify, library.queries[:1], num_workers=1, batch_size=1) == [
        pytest.approx(expected[0], abs=1e-4)
    ]


@requires_onnxruntime
def test_onnx_runtime_gives_the_same_logits_at_any_batch_size(binary_export, library):
    import onnxruntime

    classify, session = load_export(binary_export), onnxruntime.InferenceSession(binary_export / "model.onnx")
    for files in (library.queries, library.queries[:1]):
        inputs = preprocess_files(classify, files)
        [logits] = session.run(["logits"], {"pixel_values": inputs.pixel_values.numpy()})
        torch.testing.assert_close(torch.from_numpy(logits), classify.model(**inputs).logits, atol=2e-3, rtol=0)


@requires_onnxruntime
def test_torch_onnx_export_keeps_the_logits_of_confident_classes(class_export, library):
    classify = load_export(class_export)
    classify.model.scorers[0].weight[-1, -1] += 40  # every image then matches with a probability that rounds to 1
    inputs = preprocess_files(classify, library.queries[::6])
    expected = classify.model(**inputs).logits
    assert expected.max() > 20
    [logits] = torch.onnx.export(classify.model, (inputs.pixel_values,), optimize=False, verbose=False)(
        inputs.pixel_values
    )
    torch.testing.assert_close(logits, expected, atol=2e-3, rtol=0)


@given(st.floats(-60, 60, width=32))
def test_log_odds_invert_log_sigmoid_with_the_operators_of_onnx(logit):
    with mock.patch("torch.onnx.is_in_onnx_export", return_value=True):
        actual = scoring._convert_to_logits(scoring._compute_log_sigmoid(torch.tensor(logit)))
    assert actual.item() == pytest.approx(logit, abs=1e-4)


@requires_onnxruntime
def test_card_snippet_runs_onnx_without_torch(binary_export, tmp_path):
    directory = shutil.copytree(binary_export, tmp_path / "classifier")
    create_color_image("red", 7).save(directory / "a.png")
    card = (directory / "README.md").read_text(encoding="utf-8")
    python = create_environment(re.search(r"pip install (onnx.*)", card)[1].split(), tmp_path / "environment")
    program = read_snippets(directory / "README.md")[1]
    process = subprocess.run([python, "-I", "-c", program], cwd=directory, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    [expected] = classify_files(load_export(directory), [directory / "a.png"], function_to_apply="none")
    assert ast.literal_eval(process.stdout) == pytest.approx(expected, abs=0.05)


def test_onnx_without_its_extra_fails_before_writing(save_color_concept, run_failing_cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    message = run_failing_cli(
        "export", "--concept", save_color_concept("red"), "--output_dir", tmp_path / "model", "--onnx"
    )
    assert "pip install onnxscript" in message and not (tmp_path / "model").exists()


@pytest.mark.parametrize("is_format_3", [False, True])
def test_second_export_deletes_only_the_stale_files(
    is_format_3, binary_export, class_export, save_color_concept, model_directory, run_cli, tmp_path
):
    previous_export = ROOT / "tests/saved/3/export/classifier" if is_format_3 else binary_export
    directory = shutil.copytree(previous_export, tmp_path / "model")
    (directory / "serve.py").touch()
    concepts = [save_color_concept("red", "<b>warm"), save_color_concept("blue")]
    run_cli("export", "--concept", *concepts, "--output_dir", directory, "--model", model_directory)
    assert {path.name for path in directory.iterdir()} == {"serve.py", *(path.name for path in class_export.iterdir())}
    assert load_export(directory).model.config.id2label == {0: "<b>warm", 1: "blue"}
    card = (directory / "README.md").read_text(encoding="utf-8")
    assert "| blue |  |  | 6 | 4 |" in card and "<b>" not in card and "onnx" not in card


def test_export_warns_about_a_labeled_image_that_it_misclassifies(
    library, get_color_concept, pipeline, tmp_path, caplog
):
    latentlang.export({"red": get_color_concept("red")}, tmp_path / "model", pipeline)
    assert "misclassifies" not in caplog.text
    positives = [create_color_image("red", 20).rotate(0.1 * index) for index in range(20)]
    Image.blend(positives[0], positives[-1], 0.5).save(negative := tmp_path / "negative.png")
    concept = library.teach(positives, negative)
    latentlang.export({"red": concept}, tmp_path / "model", pipeline)
    assert "misclassifies 1 of the labeled images of 'red'" in caplog.text
    assert latentlang.find(negative, concept=concept, model=pipeline)[0]["score"] < 1e-9
    assert classify_files(load_export(tmp_path / "model"), [negative])[0]["red"] > 0.5


def test_estimate_is_written_only_to_card_of_its_concept(
    color_directory, save_color_concept, pipeline, model_directory, run_cli, run_failing_cli, tmp_path
):
    sample = latentlang.draw_sample(
        latentlang.Library(color_directory, pipeline), red_concept_path := save_color_concept("red")
    )
    estimate = sample.estimate({query: "/red/" in query for query in sample.queries})
    (file := tmp_path / "trust.json").write_text(json.dumps(estimate.to_dict()))
    options = ("--trust", file, "--output_dir", tmp_path / "model", "--model", model_directory)
    assert "another concept" in run_failing_cli("export", "--concept", save_color_concept("blue"), *options)
    run_cli("export", "--concept", red_concept_path, *options)
    assert "100% of the 6 hits are right" in (tmp_path / "model/README.md").read_text()


def test_export_rejects_occupied_directory_and_unsupported_model(
    save_color_concept, model_directory, episode, run_failing_cli, tmp_path
):
    assert "other work" in run_failing_cli(
        "export", "--concept", save_color_concept("red"), "--output_dir", model_directory
    )
    concept = tmp_path / "left.safetensors"
    latentlang.find(episode["directory"], support=episode["support"], model="shapeworld", save_concept=concept)
    assert "model for photographs" in run_failing_cli(
        "export", "--concept", concept, "--output_dir", tmp_path / "model"
    )

"""The only test that downloads SigLIP 2, into the user's cache. It fails if the encoder cannot be loaded."""

import json
import os
import shutil
from pathlib import Path

import pytest
from doc_examples import README_PHOTO_SECTION, assert_documented_output, extract_commands, extract_examples
from fork_server import run_forked

import latentlang

ROOT = Path(__file__).parents[2]
USERS_ENVIRONMENT = json.loads(os.environ["USERS_ENVIRONMENT"])  # without the changes of conftest.py
FORMAT_2_EXPECTED = json.loads((ROOT / "tests/saved/2/photos/expected.json").read_bytes())
FORMAT_3_DIRECTORY = ROOT / "tests/saved/3"
MIN_PINNED_SCORE = 0.9  # a less confident class prediction may change with the processor's numeric precision
PROGRAM = """
import contextlib, io, json, os, sys, latentlang
from latentlang.cli.main import main
from transformers import AutoTokenizer, pipeline

saved, saved_3, expected, commands, snippets = json.loads(sys.argv[1])
os.chdir("photos")
library = latentlang.Library(".")
dual_encoder = library.pipeline.model.dual_encoder
type(dual_encoder).get_or_create = lambda *_: dual_encoder  # so that the encoder is loaded once

def find_matches(library, **request):
    return [os.path.basename(row["query"]) for row in library.search(library.teach(**request)) if row["label"]]

def capture_output(function, *arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        function(*arguments)
    return output.getvalue()

def predict_labels(concept_path):
    rows = library.search(f"{saved_3}/{concept_path}.safetensors")
    return {os.path.basename(row["query"]): row["label"] for row in rows}

def run_exported_classifier():
    classifier = pipeline("image-classification", f"{saved_3}/export/classifier", trust_remote_code=True)
    return {name: classifier(name)[0] for name in ("cat.jpg", "stream.jpg", "summit.jpg")}

with contextlib.chdir(".."):
    for snippet in snippets:
        assert capture_output(exec, snippet, {})
texts = ["this is a photo of a cat.", "zwei  hunde, 3½ jahre ", " 猫と犬 🐕", "एक लाल गाड़ी", "a\\tb\\nc", "x"]
reference_tokenizer = AutoTokenizer.from_pretrained(dual_encoder._directory)
adapted = latentlang.Library(".", f"{saved}/model")
print(json.dumps({
    "commands": [capture_output(main, arguments) for arguments in commands],
    "by description": find_matches(library, description="eine Tasse Kaffee"),
    "unrelated": library.pipeline.describe(["cat.jpg", "rocket.jpg", "fig.jpg", "stream.jpg"]),
    "token ids": [dual_encoder._tokenizer.pad_token_id, *map(dual_encoder._tokenizer.encode, texts)],
    "reference token ids": [reference_tokenizer.pad_token_id, *reference_tokenizer(texts).input_ids],
    "is sentencepiece": "SentencePiece" in repr(dual_encoder._tokenizer.encode),
    "concepts": {name: find_matches(library, concept=f"{saved}/{name}.safetensors") for name in expected["concepts"]},
    "adapted": [
        find_matches(adapted, support=search.get("support"), description=search.get("description"))
        for search in expected["model"]["searches"]
    ],
    "binary": predict_labels("photo-concepts/binary"),
    "classes": predict_labels("photo-concepts/classes"),
    "web app": predict_labels("web-app/work_dir/concepts/Animals"),
    "exported": run_exported_classifier(),
}))
"""


def assert_format_3_predictions(actual):
    """Check which images the saved concepts match, and the scores of the exported classifier."""
    concepts, web_app, exported = (
        json.loads((FORMAT_3_DIRECTORY / directory / "expected.json").read_bytes())
        for directory in ("photo-concepts", "web-app", "export")
    )
    assert actual["binary"] == concepts["binary"]["predictions"]
    assert actual["web app"] == web_app["Animals"]["predictions"]
    for name, label in concepts["classes"]["predictions"].items():
        if concepts["classes"]["scores"][name] >= MIN_PINNED_SCORE:
            assert actual["classes"][name] == label, name
    for name, prediction in actual["exported"].items():
        assert prediction == {"label": exported["label"], "score": pytest.approx(exported["scores"][name], abs=0.05)}


def test_readme_searches_and_saved_concepts_match_recorded_results(tmp_path):
    shutil.copytree(Path(latentlang.__file__).parent / "demo/samples", tmp_path / "photos")
    [(_, code)] = extract_examples(README_PHOTO_SECTION)
    command_lines, documented_outputs = zip(*extract_commands(code), strict=True)
    assert {program for program, *_ in command_lines} == {"latentlang"}
    commands = [arguments for _, *arguments in command_lines]
    doc_examples = extract_examples((ROOT / "docs/photos.md").read_text(encoding="utf-8"))
    snippets = [code for _, code in doc_examples if code.startswith("# needs the encoder")]
    cache_variables = {"LATENTLANG_CACHE": str(tmp_path / "cache"), "HF_MODULES_CACHE": str(tmp_path / "modules")}
    inputs = [str(ROOT / "tests/saved/2/photos"), str(FORMAT_3_DIRECTORY), FORMAT_2_EXPECTED, commands, snippets]
    process = run_forked("-c", PROGRAM, json.dumps(inputs), env=USERS_ENVIRONMENT | cache_variables, cwd=tmp_path)
    assert not process.returncode, process.stderr
    actual, mountains = json.loads(process.stdout), {"ridge.jpg", "peaks.jpg", "summit.jpg"}
    assert actual["is sentencepiece"] and actual["token ids"] == actual["reference token ids"]
    for comments, output in zip(documented_outputs, actual["commands"], strict=True):
        assert_documented_output(comments, output)
    _, *searches = actual["commands"]
    by_examples, by_description = ([Path(line.split()[0]).name for line in output.splitlines()] for output in searches)
    assert set(by_examples[:3]) == mountains and set(by_examples[3:]) <= {"stream.jpg"}
    assert {"ridge.jpg", "peaks.jpg"} <= set(by_description) <= mountains
    assert actual["by description"] == ["coffee.jpg"]
    assert actual["unrelated"][0]["description"] is None

    assert_format_3_predictions(actual)
    assert {name: sorted(matches) for name, matches in actual["concepts"].items()} == {
        name: concept["hits"] for name, concept in FORMAT_2_EXPECTED["concepts"].items()
    }
    for matches, search in zip(actual["adapted"], FORMAT_2_EXPECTED["model"]["searches"], strict=True):
        assert set(matches) ^ set(search["hits"]) <= {
            "stream.jpg"
        }  # a mountain stream, whose score is near the threshold

"""An end-to-end run of `scripts/publish.py`, on tiny models and a few episodes."""

import ast
import json
from pathlib import Path

import pytest
from hub.environments import create_environment, extract_snippet, parse_requirements
from hub.server import DISABLE_PARQUET_EXPORT
from transformers import AutoModel, pipeline

import latentlang

SCRIPTS = Path(__file__).parents[2] / "scripts"
PUBLISH_PROGRAM = f"""
import sys
from latentlang.data.shapeworld.episodes import SPLIT_SIZES
SPLIT_SIZES.update(dict.fromkeys(SPLIT_SIZES, 8))
sys.path.insert(0, {str(SCRIPTS)!r})
import publish
publish.main()
"""
STUDY_MODELS = ["l3-vgg16", "retrieval-vgg16", "lsl-vgg16", "meta-vgg16", "l3-resnet18", "retrieval-resnet18"]


def create_tiny_study(recipes):
    tiny_settings = {key: value for key, value in recipes["l3"].items() if key != "recipe"} | {"max_steps": 2}
    retrieval_settings = {"method": "retrieval", "retrieval_distance": "l2"}
    return {
        "base": "few-shot-paper",
        "settings": dict.fromkeys(["l3-vgg16", "lsl-vgg16", "meta-vgg16", "l3-resnet18"], tiny_settings),
        "systems": {
            "L3": {"recipe": "l3-vgg16"},
            "LSL": {"recipe": "lsl-vgg16"},
            "Meta": {"recipe": "meta-vgg16"},
            "ResNet18": {"recipe": "l3-resnet18"},
            "sum": {"recipe": "l3-vgg16", "settings": {"fusion": "sum"}},
            **{
                f"{name}, L2 retrieval": {"weights": name, "settings": retrieval_settings}
                for name in ("L3", "ResNet18")
            },
        },
        "signs": {"system": "sum", "image": [], "description": []},
        "tables": [],
        "claims": [],
    }


def test_published_repositories_load_by_id_with_only_card_requirements(hub, recipes, episode, tmp_path):
    (tmp_path / "study.yaml").write_text(json.dumps(create_tiny_study(recipes)))
    for directory in ("results", "model_cards"):
        (tmp_path / directory).mkdir()
    hub.env["LATENTLANG_CACHE"] = str(tmp_path / "cache")
    hub.run_python("-c", PUBLISH_PROGRAM, "user", "--study", "study.yaml", "--checkout", ".")

    cards = {name.removeprefix("user/latentlang-"): hub.get_card(name) for name in hub.repos}
    assert cards.keys() == {*STUDY_MODELS, "relational", "photos", "shapeworld"}
    assert all(repo["private"] for repo in hub.repos.values())
    uploaded = b"".join(content for repo in hub.repos.values() for content in repo["files"].values())
    assert str(tmp_path.parent).encode() not in uploaded
    assert "LICENSE.wordnet" in hub.repos["user/latentlang-photos"]["files"]
    assert 'model="user/latentlang-photos"' in extract_snippet(cards["photos"])
    assert cards["shapeworld"] == (tmp_path / "model_cards/shapeworld.md").read_text()
    model_directories = {name: tmp_path / "runs/published" / name for name in STUDY_MODELS}
    for name in STUDY_MODELS:
        committed_card = (tmp_path / f"model_cards/{name}.md").read_text()
        assert cards[name] == committed_card.replace(f'model="{name}"', f'model="user/latentlang-{name}"')
        assert (
            f"It has {AutoModel.from_pretrained(model_directories[name]).num_parameters():,} parameters"
            in committed_card
        )
        assert (
            f'"model_type": "latentlang-{name.partition("-")[0]}"'.encode()
            in hub.repos[f"user/latentlang-{name}"]["files"]["config.json"]
        )
        assert ("After training, these settings were changed" in committed_card) == name.startswith("retrieval")

    model_directories["relational"] = latentlang.SHAPEWORLD_MODEL
    requirements = {package for name in [*model_directories, "photos"] for package in parse_requirements(cards[name])}
    program = "from importlib.util import find_spec\nassert not find_spec('latentlang')\n"
    program += "".join(extract_snippet(cards[name]) for name in model_directories)
    # The photos model is only loaded, since its encoder is not on this server.
    program += """
from transformers import AutoModel
print(len(AutoModel.from_pretrained("user/latentlang-photos", trust_remote_code=True).vocabulary))
"""
    isolated_python = create_environment(requirements, tmp_path / "for-models")
    *predictions, phrase_count = hub.run(
        isolated_python, "-c", program, cwd=Path(episode["yes"]).parent
    ).stdout.splitlines()
    assert int(phrase_count) == latentlang.PhotosConfig.from_pretrained(latentlang.PHOTOS_MODEL).phrase_count
    for directory, prediction in zip(model_directories.values(), predictions, strict=True):
        expected = pipeline("few-shot-concept", model=directory)(
            {"support": episode["support"], "query": episode["yes"]}
        )
        assert ast.literal_eval(prediction) == pytest.approx(expected)

    program = """
splits = datasets.load_dataset("user/latentlang-shapeworld")
print((splits.num_rows, splits["test"][0]["query"].size))
"""
    output = hub.run(
        create_environment(["datasets", "pillow"], tmp_path / "for-data"), "-c", DISABLE_PARQUET_EXPORT + program
    )
    sizes = dict.fromkeys(["train", "validation", "validation_same", "test", "test_same"], 8)
    assert ast.literal_eval(output.stdout) == (sizes, (64, 64))

"""Pushes with the real Hub client to a mock server on a loopback port."""

import ast
import json
import re
import shutil
import textwrap
from pathlib import Path

import pytest
from hub.environments import create_environment, extract_snippet, parse_requirements
from hub.server import DISABLE_PARQUET_EXPORT, TOKEN, list_card_errors
from huggingface_hub import ModelCard
from samples import create_color_image, write_color_images
from transformers import pipeline

import latentlang
from latentlang.models.auto import load_pipeline


def test_push_is_private_minimal_and_retryable_after_failure(hub, get_trained_model, tmp_path, recipes):
    directory = shutil.copytree(get_trained_model("retrieval"), tmp_path / "model")
    for unrelated_name in ("notes.py", "optimizer.pt", "training_args.bin", ".env"):
        (directory / unrelated_name).write_text("secret")
    assert "hf auth login" in hub.run_push_command(directory, "user/model", token="", check=False).stderr
    assert not hub.repos

    hub.failing_upload_count = 1
    failed_push = hub.run_push_command(directory, "user/model", check=False)
    assert failed_push.returncode == 1
    assert "400" in failed_push.stderr
    assert "the upload broke" in failed_push.stderr
    assert "Traceback" not in failed_push.stderr
    assert hub.repos["user/model"] == {"private": True, "files": {}}

    hub.run_push_command(directory, "user/model")
    files = hub.repos["user/model"]["files"]
    assert files["model.safetensors"] == (directory / "model.safetensors").read_bytes()
    assert {name for name in files if not name.endswith(".py")} == {
        "README.md",
        "config.json",
        "model.safetensors",
        "processor_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
    }
    secrets = (b"secret", TOKEN.encode(), str(tmp_path.parent).encode())
    assert not [(name, text) for name, content in files.items() for text in secrets if text in content]

    hub.run_push_command(directory, "user/open", "--public")
    assert not hub.repos["user/open"]["private"]
    assert "is public" in hub.run_push_command(directory, "user/open", check=False).stderr


def test_document_card_snippet_runs_with_only_card_requirements(hub, get_trained_model, recipes, documents, tmp_path):
    """test_publish.py covers the few-shot models."""
    image_settings = {"backbone": recipes["l3"]["backbone"], "image_size": 32}
    latentlang.train(data=documents, output_dir=str(tmp_path / "d"), **recipes["documents"] | image_settings)
    model_directories = {"user/vlbert": get_trained_model("vlbert"), "user/documents": tmp_path / "d"}
    pushes = (f"main(['push', {str(directory)!r}, {name!r}])" for name, directory in model_directories.items())
    hub.run_python("-c", "\n".join(["from latentlang.cli.main import main", *pushes]))
    create_color_image("red", 7).save(tmp_path / "a.png")
    [requirements] = {parse_requirements(hub.get_card(name)) for name in model_directories}
    program = "".join(extract_snippet(hub.get_card(name)) for name in model_directories)
    output = hub.run(create_environment(requirements, tmp_path / "environment"), "-c", program).stdout.splitlines()
    document = {"id": "1", "title": "A title", "text": "Some text.", "images": [str(tmp_path / "a.png")]}
    for directory, line in zip(model_directories.values(), output, strict=True):
        assert ast.literal_eval(line) == pytest.approx(pipeline("document-classification", model=directory)(document))


def test_models_processors_trainers_and_datasets_round_trip(hub, get_trained_model, shapeworld, recipes):
    hub.run_push_command(shapeworld, "user/files")
    program = f"""
        import json, latentlang
        from transformers import AutoModel, AutoProcessor
        from latentlang.evaluation.evaluate import evaluate_model

        AutoModel.from_pretrained({str(get_trained_model("l3"))!r}).push_to_hub("user/parts")
        AutoProcessor.from_pretrained({str(get_trained_model("l3"))!r}).push_to_hub("user/parts")
        latentlang.load_episodes({str(shapeworld)!r}).push_to_hub("user/splits")
        latentlang.train(data="user/files", push_to_hub=True, hub_model_id="user/trained", **{recipes["l3"]!r})
        print(json.dumps([evaluate_model("user/parts", "user/splits"), evaluate_model("user/trained", "user/files")]))
    """
    output = hub.run_python("-c", DISABLE_PARQUET_EXPORT + textwrap.dedent(program)).stdout.splitlines()[-1]
    expected = json.loads((get_trained_model("l3") / "test_results.json").read_text())["test_test_calibration_error"]
    assert [results["test"]["calibration_error"] for results in json.loads(output)] == pytest.approx([expected] * 2)
    assert hub.repos["user/trained"]["private"]
    assert "trainer_state.json" not in hub.repos["user/trained"]["files"]
    uploaded = b"".join(content for repo in hub.repos.values() for content in repo["files"].values())
    assert str(shapeworld.parent).encode() not in uploaded


def test_card_has_measured_results_and_escapes_user_text(recipes, shapeworld, tmp_path):
    data = shutil.copytree(shapeworld, tmp_path / "<img src=x> [a](b)")
    results = latentlang.train(data=data, output_dir=str(tmp_path / "m"), **recipes["retrieval"])
    card = ModelCard.load(tmp_path / "m/README.md")
    assert {row.dataset_split: row.metric_value for row in card.data.eval_results} == pytest.approx(
        {split: metrics["accuracy"] for split, metrics in results.items()}, abs=1e-4
    )
    assert not list_card_errors(str(card))
    assert (card.data.license, card.data.pipeline_tag) == ("unknown", "few-shot-concept")
    assert "contains its training descriptions" in card.text
    assert "<img" not in card.text
    assert "[a]" not in card.text


def test_pushed_concept_and_trainer_model_load_by_id(hub, shapeworld, episode):
    program = f"""
        import latentlang
        from latentlang.cli.main import main
        from latentlang.models.auto import load_model
        from transformers import pipeline

        model, processor = load_model(latentlang.SHAPEWORLD_MODEL)
        args = latentlang.TrainingArguments("m", hub_model_id="user/model")
        trainer = latentlang.Trainer(model, args, processing_class=processor)
        trainer.evaluate(latentlang.load_episodes({str(shapeworld)!r})["test"])
        trainer.push_to_hub()
        concept_pipeline = pipeline(model="user/model")
        concept_pipeline.induce(support={episode["support"]!r}).save("left.safetensors")
        main(["push", "left.safetensors", "user/left"])
        main(["push", "left.safetensors", "user/mine"])
        main(["predict", "user/model", "--concept", "user/left", "--query", {episode["yes"]!r}])
    """
    hub.repos["user/mine"] = {"private": True, "files": {"README.md": b"My own words"}}
    assert "\tfits\t" in hub.run_python("-c", textwrap.dedent(program)).stdout
    assert hub.repos["user/left"]["private"]
    new_repository_files, existing_repository_files = (hub.repos[name]["files"] for name in ("user/left", "user/mine"))
    assert b"A concept for latentlang" in new_repository_files["README.md"]
    assert existing_repository_files == new_repository_files | {"README.md": b"My own words"}


@pytest.mark.parametrize(("status", "advice"), [(403, "token has write access"), (400, "")])
def test_http_error_includes_server_message(status, advice, hub, get_trained_model):
    hub.creation_error = status, "this namespace is closed"
    message = hub.run_push_command(get_trained_model("majority"), "user/model", check=False).stderr
    assert f"{status}: this namespace is closed" in message
    assert advice in message
    assert "retry" not in message.lower()


def test_classifier_from_hub_dataset_is_pushed_and_runs_without_latentlang(hub, get_trained_model, recipes, tmp_path):
    write_color_images(tmp_path / "pets/train")
    write_color_images(tmp_path / "pets/test", seeds=[7])
    hub.add_repository("user/pets", tmp_path / "pets")
    # The small encoder replaces the real one, and is fetched from the same server.
    hub.add_repository("user/encoder", Path(recipes["photos"]["backbone"]))
    config = json.loads((get_trained_model("photos") / "config.json").read_bytes())
    config["encoder_spec"] |= {"name": "user/encoder", "revision": "main"}
    (shutil.copytree(get_trained_model("photos"), tmp_path / "photos") / "config.json").write_text(json.dumps(config))
    create_color_image("red", 7).save(tmp_path / "a.png")

    page = (Path(__file__).parents[2] / "docs/export.md").read_text(encoding="utf-8")
    [walkthrough] = re.findall(r"```python\n# needs the Hub\n(.*?)```", page, re.S)
    [push_command] = re.findall(r"^latentlang (push .*?) *#", page, re.M)
    additional_steps = f"""
from latentlang.cli.main import main
from transformers import pipeline
main({push_command.split()!r})
main(["tag", "user/pets:test", "--classes", "user/pets:train", "--json"])
print(len(latentlang.describe("user/pets:test", among="user/pets:train")) > 0)
print(latentlang.find("user/pets:test", concept=classes, top=3)[0]["query"] in (0, 1, 2))
print(pipeline(model="user/pets-classifier", trust_remote_code=True)("a.png")[0]["label"])
"""
    output = hub.run_python(
        "-c", DISABLE_PARQUET_EXPORT + (walkthrough + additional_steps).replace("your-name", "user")
    ).stdout.splitlines()
    assert output[0] == "['blue', 'green', 'red']"
    assert output[-3:] == ["True", "True", "red"]
    assert json.loads(output[2]) == {"query": 0, "labels": ["blue"]}

    repository = hub.repos["user/pets-classifier"]
    assert repository["private"]
    assert str(tmp_path.parent).encode() not in b"".join(repository["files"].values())
    card = hub.get_card("user/pets-classifier")
    isolated_python = create_environment(parse_requirements(card), tmp_path / "environment")
    predictions = ast.literal_eval(hub.run(isolated_python, "-c", extract_snippet(card)).stdout)
    photos_pipeline = load_pipeline(get_trained_model("photos"))
    classes = latentlang.Library(tmp_path / "pets/test", photos_pipeline).teach(classes=tmp_path / "pets/train")
    [expected] = latentlang.find(tmp_path / "a.png", concept=classes, model=photos_pipeline)
    assert predictions[0] == {"label": "red", "score": pytest.approx(expected["score"], abs=0.02)}

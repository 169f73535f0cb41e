"""The files, revision and visibility that each push API produces."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.numpy
from hub.server import TOKEN
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st

import latentlang
from latentlang.models.auto import load_model, load_pipeline
from latentlang.utils.hub_upload import find_stale_files
from latentlang.utils.model_directory import FINGERPRINTS_NAME, FileTree

SAVED = Path(__file__).parents[1] / "saved"
MODEL = {"config.json", "model.safetensors"}
PROCESSOR = {"processor_config.json", "tokenizer.json", "tokenizer_config.json"}
CARD = {"README.md"}


def run_worker(hub, function, **paths):
    return hub.run_python(Path(__file__).with_name("push_worker.py"), function, json.dumps(paths, default=str)).stdout


def update_config(directory, **values):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | values))


def list_data_files(files):
    return {name for name in files if not name.endswith(".py")}


def list_fingerprint_bytes(directory):
    fingerprints = load_model(directory)[0].training_fingerprints
    assert len(fingerprints.keys)
    assert len(fingerprints.parts["images"])
    records = [*fingerprints.keys, *(record for records in fingerprints.parts.values() for record in records)]
    return [record.tobytes() for record in records]


@pytest.fixture
def concept(tmp_path, episode):
    path = tmp_path / "left.safetensors"
    load_pipeline("shapeworld").induce(support=episode["support"]).save(path)
    return path


@pytest.fixture
def export(tmp_path, get_trained_model, red_image_paths):
    directory, photos_pipeline = tmp_path / "export", load_pipeline(get_trained_model("photos"))
    latentlang.export({"red": photos_pipeline.induce(support=red_image_paths)}, directory, photos_pipeline)
    (directory / "model.onnx").write_bytes(b"graph")
    return directory


def test_every_push_api_is_private_and_uploads_only_required_files(
    hub, get_trained_model, export, concept, shapeworld, documents, tmp_path
):
    few_shot = shutil.copytree(get_trained_model("retrieval"), tmp_path / "few-shot")
    class_checksum = 3141592653
    update_config(few_shot, trained_classes=[class_checksum])
    (few_shot / "notes.txt").write_text("confidential")
    legacy = shutil.copytree(SAVED / "3/documents-model", tmp_path / "legacy")
    (legacy / "latentlang_common_model.py").touch()  # with code, a directory would otherwise be uploaded as it is
    models = {"few-shot": few_shot, "documents": get_trained_model("bow-sift"), "legacy": legacy}
    paths = {"export": export, "concept": concept, "dataset": shapeworld, "documents": documents}
    run_worker(hub, "push_with_defaults", models=models, **paths)

    expected = {"concept.cli": {"concept.safetensors"} | CARD, "concept.method": {"concept.safetensors"} | CARD}
    expected["dataset.cli"] = {f"{split}.parquet" for split in ("train", "validation", "test", "test_same")} | CARD
    for name, processor in (dict.fromkeys(models, PROCESSOR) | {"export": {"preprocessor_config.json"}}).items():
        expected[f"{name}.cli"] = MODEL | processor | CARD
        components = {"model": MODEL | CARD, "config": {"config.json"}, "processor": processor}
        for kind, files in (components | {"pipeline": MODEL | processor | CARD}).items():
            expected[f"{name}.{kind}"] = expected[f"{name}.{kind}-saved"] = files
    for name in (*(f"{model}.trainer" for model in models), "few-shot.autosave", "documents.train"):
        expected[name] = MODEL | PROCESSOR | CARD
    expected["export.cli"].add("model.onnx")
    del expected["export.processor"], expected["export.processor-saved"]
    expected["export.config"] = {"config.json"} | CARD  # transformers' `push_to_hub` adds a card
    repositories = {repo_id.removeprefix("user/"): repository["files"] for repo_id, repository in hub.repos.items()}
    directory_uploads = [repositories.pop(name) for name in ("stock.trainer", "stock.folder")]
    assert {name: list_data_files(files) for name, files in repositories.items()} == expected
    assert [repo_id for repo_id, repository in hub.repos.items() if not repository["private"]] == []
    assert all(files.keys() >= MODEL and FINGERPRINTS_NAME not in files for files in directory_uploads)

    contents = {content for repository in hub.repos.values() for content in repository["files"].values()}
    uploaded = b"".join(contents | set(hub.blobs.values()))
    secrets = [b"confidential", TOKEN.encode(), str(tmp_path.parent).encode(), str(class_checksum).encode()]
    secrets += list_fingerprint_bytes(models["documents"]) + list_fingerprint_bytes(legacy)
    assert [secret for secret in secrets if secret in uploaded] == []
    assert "8 x 8" in (legacy / "README.md").read_text()
    assert "8 x 8" not in hub.get_card("user/legacy.cli")
    old_weights = safetensors.numpy.load_file(legacy / "model.safetensors")
    pushed_weights = safetensors.numpy.load(repositories["legacy.cli"]["model.safetensors"])
    assert {name: array.tobytes() for name, array in pushed_weights.items()} == {
        name: array.tobytes() for name, array in old_weights.items() if not name.startswith("trained_")
    }


def test_pushes_honor_options_and_delete_only_stale_latentlang_files(
    hub, get_trained_model, concept, export, shapeworld, tmp_path
):
    first, second = get_trained_model("l3"), get_trained_model("prototype")
    user_files = {"notes.md": b"mine", "latentlang_demo.py": b"mine", "samples/tokenizer.json": b"mine"}
    first_files = {path.name: path.read_bytes() for path in first.glob("*") if not path.name.startswith(".")}
    foreign_files = {"config.json": b'{"model_type": "bert"}', "processor_config.json": b"{}", "tokenizer.json": b"{}"}
    old_dataset = {"README.md": (shapeworld / "README.md").read_bytes().replace(b"test_same", b"old")}
    hub.repos = {
        "user/replaced": {"private": True, "files": first_files | user_files},
        "user/stepwise": {"private": True, "files": first_files | user_files},
        "user/foreign": {"private": True, "files": foreign_files},
        "user/dataset": {"private": True, "files": old_dataset | {"old.parquet": b"", "mine.parquet": b""}},
    }
    output = run_worker(
        hub, "push_with_options", first=first, second=second, concept=concept, dataset=shapeworld, export=export
    )
    results = json.loads(output.splitlines()[-1])

    assert not any(hub.repos[f"user/{name}"]["files"] for name in ("trainer", "model", "pipeline", "concept"))
    splits = {f"{split}.parquet" for split in ("train", "validation", "test", "test_same", "mine")}
    assert {key: list_data_files(files) for key, files in hub.branches.items()} == {
        ("user/trainer", "x"): set(),
        ("user/trainer", "refs/pr/1"): MODEL | PROCESSOR | CARD,
        ("user/trainer", "y"): MODEL | PROCESSOR | CARD,
        ("user/model", "refs/pr/1"): MODEL | PROCESSOR | CARD,
        ("user/pipeline", "x"): MODEL | PROCESSOR | CARD,
        ("user/concept", "refs/pr/1"): {"concept.safetensors"} | CARD,
        ("user/dataset", "x"): splits | CARD,
    }
    assert results["trainer"] == f"{hub.url}/user/trainer/discussions/1"
    assert [repo_id for repo_id, repository in hub.repos.items() if not repository["private"]] == ["user/pipeline"]
    assert "exists and is public" in results["error"]
    assert "exists and is public" in results["export error"]
    assert ModelCard(hub.branches["user/pipeline", "x"]["README.md"].decode()).data.pipeline_tag == "few-shot-concept"

    retained_names = user_files.keys() | {
        name for name in first_files if name.endswith(("_results.json", "_state.json"))
    }
    fresh, replaced, stepwise = (hub.repos[f"user/{name}"]["files"] for name in ("fresh", "replaced", "stepwise"))
    assert {"tokenizer.json", "latentlang_modeling_l3.py"} <= first_files.keys() - fresh.keys()
    assert replaced.keys() == fresh.keys() | retained_names
    shards = {name for name in stepwise if name.startswith(("model-", "model.safetensors.index"))}
    assert stepwise.keys() - shards == replaced.keys() - {"model.safetensors"}
    assert results["loaded"] == "PhotosModel"
    assert "mine" in ModelCard(hub.get_card("user/stepwise")).data.tags
    assert "tokenizer.json" in hub.repos["user/foreign"]["files"]


@pytest.mark.parametrize("component", ["model", "pipeline"])
def test_path_of_local_encoder_is_never_pushed(component, get_trained_model):
    photos_pipeline = load_pipeline(get_trained_model("photos"))
    with pytest.raises(ValueError, match="encoder is a local directory"):
        (photos_pipeline.model if component == "model" else photos_pipeline).push_to_hub("user/photos")


@given(st.dictionaries(st.sampled_from("abcde"), st.sets(st.sampled_from("abcde"))), st.booleans())
def test_stale_files_exclude_what_the_retained_processor_imports(imports, replaces_processor):
    def list_reachable(module):
        reachable = {module}
        for _ in "abcde":
            reachable |= {target for source in reachable for target in imports.get(source, ())}
        return {f"{name}.py" for name in reachable}

    files = {f"{name}.py": "".join(f"from .{other} import X\n" for other in imports.get(name, ())) for name in "abcde"}
    files["config.json"] = json.dumps({"model_type": "latentlang-l3", "auto_map": {"AutoModel": "a.X"}})
    files["processor_config.json"] = json.dumps({"auto_map": {"AutoProcessor": "b.X"}})
    old = FileTree({*files, "model.safetensors"}, lambda name: files[name].encode())
    new = FileTree(MODEL | {"processor_config.json"} if replaces_processor else MODEL, lambda _: b"{}")
    model_code, processor_code = list_reachable("a"), list_reachable("b")
    expected = model_code | processor_code if replaces_processor else model_code - processor_code
    assert find_stale_files(old, new) == expected

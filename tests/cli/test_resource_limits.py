"""Tests of commands under memory and disk limits, without a network or an extra, and with a contended cache."""

import gzip
import json
import os
import re
import resource
import shutil
import socket
import sys
import zipfile

import numpy as np
import pytest
from fork_server import run_forked, start_forked
from PIL import Image
from samples import write_rows

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux resource limits")

RESULT_PREFIX = "worker result: "
# One process imports the package before any limit is set, and runs all commands. Each input line is one command.
LIMITED_WORKER_SCRIPT = f"""
import json, os, resource, signal, sys
import latentlang.studies.run
from latentlang.cli.main import main

for line in sys.stdin:
    limits, arguments, os.environ["LATENTLANG_CACHE"] = json.loads(line)
    original_limits = [(resource_id, resource.getrlimit(resource_id)) for resource_id, _ in limits]
    for resource_id, soft_limit in limits:
        if resource_id == resource.RLIMIT_AS:  # relative to the current address space
            soft_limit += int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource_id, (soft_limit, resource.getrlimit(resource_id)[1]))
    signal.alarm(240)
    try:
        main(arguments)
        exit_message = None
    except SystemExit as error:
        exit_message = str(error)
    except Exception as error:
        exit_message = "uncaught " + type(error).__name__
    signal.alarm(0)
    for resource_id, original_limit in original_limits:
        resource.setrlimit(resource_id, original_limit)
    print("\\n{RESULT_PREFIX}" + json.dumps(exit_message), flush=True)
"""
# Both processes are forked after the imports, and start to compute features at the same moment.
CONCURRENT_PREDICTION_SCRIPT = """
import json, multiprocessing, sys
import latentlang
from latentlang.evaluation.evaluate import encode_split, predict_split
from latentlang.models.auto import load_model

context = multiprocessing.get_context("fork")
barrier = context.Barrier(2)
results = context.Queue()

def compute_scores():
    model, processor = load_model(sys.argv[1])
    dataset = latentlang.load_shapeworld(sizes={"test": 150})["test"]
    barrier.wait(120)
    results.put([prediction["score"] for prediction in predict_split(encode_split(dataset, model, processor))])

for _ in range(2):
    context.Process(target=compute_scores).start()
print(json.dumps([results.get(timeout=120) for _ in range(2)]))
"""


@pytest.fixture(scope="module")
def limited_worker():
    """Yield a text file that writes to the worker's standard input and reads its standard output and error."""
    client_socket, worker_socket = socket.socketpair()
    with worker_socket:
        process = start_forked("-c", LIMITED_WORKER_SCRIPT, streams=[worker_socket.fileno()] * 3)
    with process, client_socket, client_socket.makefile("rw", encoding="utf-8") as stream:
        yield stream


@pytest.fixture
def run_with_limits(limited_worker, tmp_path):
    """Run a command under resource limits, and return its exit message (None on success) and its output."""

    def run(limits, *arguments):
        request = [list(limits.items()), list(map(str, arguments)), str(tmp_path / "cache")]
        print(json.dumps(request), file=limited_worker, flush=True)
        output = ""
        for line in limited_worker:
            if line.startswith(RESULT_PREFIX):
                assert "Traceback" not in output, output
                return json.loads(line.removeprefix(RESULT_PREFIX)), output
            output += line
        pytest.fail(f"The worker exited:\n{output}")

    return run


def format_recipe_arguments(recipe):
    return [recipe["recipe"], *(f"--{key}={value}" for key, value in recipe.items() if key != "recipe")]


def test_oversized_inputs_are_rejected_within_a_memory_limit(episode, run_with_limits, tmp_path):
    limits = {resource.RLIMIT_AS: 2**30, resource.RLIMIT_CPU: 120}
    output_flags = ("--output_dir", tmp_path / "out")

    def assert_rejected(expected_location, *arguments):
        exit_message, _ = run_with_limits(limits, *arguments)
        assert expected_location in exit_message
        assert re.search("exceeds? the limit", exit_message)

    image_path = tmp_path / "huge.png"
    Image.new("1", (17_000, 17_000)).save(image_path)
    exit_message, output = run_with_limits(
        limits, "predict", "shapeworld", "--support", episode["yes"], "--query", image_path
    )
    assert exit_message == "1"
    assert "huge.png: 17000x17000 exceeds the limit" in output

    row = {"support": episode["support"], "query": episode["yes"], "label": 1, "description": "a red circle"}
    table_path = write_rows(tmp_path / "support.jsonl", [row | {"support": episode["support"] * 5000}])
    assert_rejected("support.jsonl, row 1", "evaluate", "shapeworld", "--data", table_path)

    table_path = write_rows(tmp_path / "train.jsonl", [row | {"description": "red " * 500_000}])
    assert_rejected("train.jsonl, row 1", "train", "--data", table_path, *output_flags)

    (tmp_path / "words").mkdir()
    write_rows(tmp_path / "words/train.jsonl", [row | {"description": "red " * 257}])
    assert_rejected("train.jsonl, row 1", "train", "--data", tmp_path / "words", *output_flags)

    (tmp_path / "texts").mkdir()
    documents = [{"text": "word " * 4_000_000, "label": "long"}, {"text": "a", "label": "short"}]
    write_rows(tmp_path / "texts/train.jsonl", documents)
    assert_rejected("train.jsonl, row 1", "train", "bow", "--data", tmp_path / "texts", *output_flags)

    (tmp_path / "arrays/test").mkdir(parents=True)
    np.save(tmp_path / "arrays/test/labels.npy", [1])
    with zipfile.ZipFile(tmp_path / "arrays/test/examples.npz", "w") as archive, archive.open("arr_0.npy", "w") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (1, 4, 30_000, 30_000, 3)}
        np.lib.format.write_array_header_1_0(file, header)
    assert_rejected("examples.npz", "evaluate", "shapeworld", "--data", tmp_path / "arrays")

    pages_path = tmp_path / "pages.json.gz"
    pages_path.write_bytes(gzip.compress(b"x" * 2**24) * 256)  # one line of 4 GiB
    labels_path = write_rows(tmp_path / "labels.json", [{"pageid": 1, "ENEs": [{"ENE_id": "1.1"}]}])
    assert_rejected(
        "pages.json.gz, row 1", "data", "shinra", "--labels", labels_path, "--pages", pages_path, *output_flags
    )


def test_full_disk_fails_the_command_and_preserves_existing_files(
    get_trained_model, recipes, shapeworld, run_with_limits, run_cli, tmp_path
):
    """A file size limit simulates the full disk."""

    def get_exit_message(max_file_size, *arguments):
        return run_with_limits({resource.RLIMIT_FSIZE: max_file_size}, *arguments)[0]

    sizes = ("train=60", "validation=0", "validation_same=0", "test=0", "test_same=0")
    data_command = ("data", "shapeworld", "--output_dir", tmp_path / "data", "--sizes", *sizes)
    exit_message = get_exit_message(50_000, *data_command)
    assert exit_message.startswith("latentlang: error: ")
    assert len(exit_message) < 400
    assert run_with_limits({}, *data_command)[0] is None

    model_directory = shutil.copytree(get_trained_model("relational"), tmp_path / "model")
    original_files = {path.name: path.read_bytes() for path in model_directory.glob("[!.]*")}
    weights_size = len(original_files["model.safetensors"])
    train_flags = ("--data", shapeworld, "--output_dir", model_directory, "--overwrite_output_dir")
    train_command = ("train", *format_recipe_arguments(recipes["relational"]), *train_flags)
    exit_messages = [
        get_exit_message(weights_size // 2, *train_command, "--save_strategy", "no"),
        # The weights fit under this limit, but the whole checkpoint does not.
        get_exit_message(weights_size * 3 // 2, *train_command),
    ]
    for exit_message in exit_messages:
        assert exit_message.startswith("latentlang: error: ") and str(model_directory) in exit_message
        assert re.search("File too large|file size limit", exit_message)
        assert "\n" not in exit_message and len(exit_message) < 400
    assert {name: (model_directory / name).read_bytes() for name in original_files} == original_files
    assert "Test accuracy" in run_cli(*train_command)

    evaluate_command = ("evaluate", get_trained_model("l3"), "--data", shapeworld)
    exit_message, output = run_with_limits({resource.RLIMIT_FSIZE: 9000}, *evaluate_command)
    assert exit_message is None
    assert "the cache is unavailable" in output
    assert run_with_limits({}, *evaluate_command)[0] is None


def test_two_processes_fill_one_cache_concurrently(get_trained_model, tmp_path):
    environment = os.environ | {"LATENTLANG_CACHE": str(tmp_path)}
    process = run_forked("-c", CONCURRENT_PREDICTION_SCRIPT, get_trained_model("lsl"), env=environment)
    assert process.returncode == 0, process.stderr
    first_scores, second_scores = json.loads(process.stdout)
    assert len(first_scores) == 150
    assert first_scores == pytest.approx(second_scores, abs=1e-5)


@pytest.mark.parametrize(
    ("recipe", "repo_id"),
    [
        ("l3-vgg16", "timm/vgg16.tv_in1k"),
        ("photos", "google/siglip2-base-patch16-224"),
        ("prototype", "facebook/dinov2-small"),
        ("vlbert", "google-bert/bert-base-multilingual-uncased"),
        ("bow-detector", "facebook/detr-resnet-50"),
    ],
)
def test_offline_error_names_the_pretrained_model_to_download(
    recipe, repo_id, shapeworld, documents, run_failing_cli, tmp_path
):
    data = shapeworld if recipe in ("l3-vgg16", "photos", "prototype") else documents
    message = run_failing_cli("train", recipe, "--data", data, "--output_dir", tmp_path)
    assert f"hf download {repo_id}" in message
    assert len(message) < 600
    assert not list(tmp_path.rglob("*.*"))


def test_missing_extra_error_has_the_install_command(documents, run_failing_cli, tmp_path, monkeypatch):
    for module_name in ("fastapi", "libzim", "cv2"):
        monkeypatch.setitem(sys.modules, module_name, None)
    assert "'.[demo]'" in run_failing_cli("demo")
    assert "'.[documents]'" in run_failing_cli("train", "bow-sift", "--data", documents, "--output_dir", tmp_path)
    file_flags = ("--labels", write_rows(tmp_path / "labels.json", []), "--pages", "pages.gz", "--zim", "wiki.zim")
    assert "'.[zim]'" in run_failing_cli("data", "shinra", *file_flags, "--output_dir", tmp_path)

# The environment must be set before the libraries are imported.
# ruff: noqa: E402
import gc
import json
import os
import sys
import tempfile
from pathlib import Path

# Saved in an environment variable, because pytest's workers inherit the changes below.
os.environ.setdefault("USERS_ENVIRONMENT", json.dumps(dict(os.environ)))

# Set before any library reads them. Only models/test_real_encoder.py uses the network and the user's caches.
_cache_directory = tempfile.TemporaryDirectory()
os.environ.update(
    HF_HOME=_cache_directory.name, LATENTLANG_CACHE=_cache_directory.name, HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1"
)
os.environ.pop("HF_TOKEN", None)
# Without bytecode files, every subprocess would compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
_import_paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _import_paths))

import atexit
import functools
import socket
import threading

import hypothesis
import pytest
import samples
from hub.server import MockHubServer

import latentlang
from latentlang.cli.main import main

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # importing creates little garbage
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        # triton's nanobind reports the objects that are frozen at exit as leaked. A worker of pytest-xdist has also
        # loaded startup/sitecustomize.py, whose handler would run last and freeze them again.
        atexit.unregister(gc.freeze)
        atexit.register(gc.unfreeze)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """Exclude what outlives a test from later collections, such as the one that accelerate runs for each training."""
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()


@pytest.fixture(scope="session")
def shapeworld(tmp_path_factory):
    # Imported here, or pytest's workers would wait for their parent process to import datasets.
    from latentlang.hub.datasets import save_shapeworld

    directory = tmp_path_factory.mktemp("shapeworld")
    save_shapeworld(directory, sizes={"train": 48, "validation": 9, "test": 13, "test_same": 7})
    return directory


@pytest.fixture(scope="session")
def documents(tmp_path_factory):
    return samples.write_documents(tmp_path_factory.mktemp("documents"))


@pytest.fixture(scope="session")
def recipes(tmp_path_factory):
    # Imported here, or pytest's workers would wait for their parent process to import torch.
    from tiny_networks import create_tiny_recipes

    return create_tiny_recipes(tmp_path_factory.mktemp("networks"))


@pytest.fixture(scope="session")
def get_trained_model(tmp_path_factory, recipes, shapeworld, documents):
    """Return a function from a key of `recipes` to the directory of a tiny model, which is trained on first use."""

    @functools.cache
    def train_model(name):
        output_directory = tmp_path_factory.mktemp(name)
        data = documents if name in samples.DOCUMENT_MODELS else shapeworld
        latentlang.train(data=data, output_dir=str(output_directory), **recipes[name])
        return output_directory

    return train_model


@pytest.fixture
def run_cli(capsys):
    """Return a function that runs a command in this process and returns its standard output."""

    def run_command(*arguments):
        capsys.readouterr()
        main(list(map(str, arguments)))
        return capsys.readouterr().out

    return run_command


@pytest.fixture
def run_failing_cli(run_cli):
    """Return a function that runs a command, asserts that it exits without a traceback, and returns the message."""

    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            run_cli(*arguments)
        assert str(exit_info.value).startswith("latentlang: error: ")
        return str(exit_info.value)

    return run_command


@pytest.fixture
def episode(tmp_path):
    return samples.write_episode(tmp_path / "episode")


@pytest.fixture
def color_directory(tmp_path):
    return samples.write_color_images(tmp_path / "album")


@pytest.fixture
def red_image_paths(tmp_path):
    for seed in (10, 11):
        samples.create_color_image("red", seed).save(tmp_path / f"red{seed}.png")
    return [tmp_path / "red10.png", tmp_path / "red11.png"]


@pytest.fixture
def isolated_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LATENTLANG_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def hub_server(tmp_path_factory):
    with MockHubServer(tmp_path_factory.mktemp("hub") / "home") as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def hub(hub_server, tmp_path):
    hub_server.reset(tmp_path)
    return hub_server


@pytest.fixture
def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])

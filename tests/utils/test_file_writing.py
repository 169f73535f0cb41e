"""Atomic writes and the manifest: which files are overwritten, with concurrent and killed writers."""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from latentlang.utils import atomic_io
from latentlang.utils.atomic_io import write_if_unmodified
from latentlang.utils.hashing import hash_content
from latentlang.utils.manifest import MANIFEST_NAME, FileKind, is_tracked, stage_files, write_output_file

WRITER_PREAMBLE = """
import os, signal, sys
from pathlib import Path
from latentlang.utils.atomic_io import write_if_unmodified
from latentlang.utils.hashing import hash_content
from latentlang.utils.manifest import FileKind, write_output_file
directory = Path(sys.argv[1])
"""


def start_writer(code, *arguments):
    command = [sys.executable, "-c", WRITER_PREAMBLE + code, *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def list_names(directory):
    return {path.name for path in directory.iterdir()}


def test_only_unedited_tracked_file_of_same_kind_is_overwritten(tmp_path):
    path = tmp_path / "new/plot.png"
    write_output_file(path, b"first", FileKind.PICTURE)
    write_output_file(path, b"second", FileKind.PICTURE)
    with pytest.raises(FileExistsError, match=r"did not write plot\.png as its search report"):
        write_output_file(path, b"third", FileKind.SEARCH_REPORT)
    assert path.read_bytes() == b"second"

    path.write_bytes(b"edited")
    with pytest.raises(FileExistsError, match="edited since"):
        write_output_file(path, b"third", FileKind.PICTURE)
    assert path.read_bytes() == b"edited"
    assert list_names(path.parent) == {"plot.png", MANIFEST_NAME}


@pytest.mark.parametrize(
    ("kind", "stored_prefix"),
    [
        (FileKind.DEFAULT, ""),
        (FileKind.CLASSIFIER, "classifier "),
        (FileKind.ERROR_REPORT, "latentlang report of mistakes "),
        (FileKind.PICTURE, "picture "),
        (FileKind.SEARCH_REPORT, "report of a search "),
        (FileKind.SHAPEWORLD_DATASET, "ShapeWorld dataset "),
        (FileKind.SHINRA_DATASET, "SHINRA dataset "),
    ],
)
def test_manifest_of_released_versions_is_recognized(kind, stored_prefix, tmp_path):
    (tmp_path / "output").write_bytes(b"content")
    manifest = {"output": [stored_prefix + hash_content(b"content").hex()]}
    (tmp_path / ".latentlang.json").write_text(json.dumps(manifest))
    assert [other_kind for other_kind in FileKind if is_tracked(tmp_path / "output", other_kind)] == [kind]


def test_corrupt_manifest_is_reported_and_blocks_overwriting(tmp_path):
    path = tmp_path / "plot.png"
    write_output_file(path, b"first", FileKind.PICTURE)
    (tmp_path / MANIFEST_NAME).write_text('{"plot.p')
    with pytest.raises(ValueError, match=f"{MANIFEST_NAME}: .* corrupt"):
        write_output_file(path, b"second", FileKind.PICTURE)
    assert path.read_bytes() == b"first"


def test_untracked_file_is_overwritten_only_with_matching_digest(tmp_path):
    path, link_path = tmp_path / "downloaded", tmp_path / "link"
    path.write_bytes(b"original")
    path.chmod(0o600)
    link_path.symlink_to(path)
    with pytest.raises(FileExistsError, match="did not open it"):
        write_if_unmodified(path, b"unread", None)
    write_if_unmodified(link_path, b"updated", hash_content(b"original"))
    with pytest.raises(FileExistsError, match="has changed since"):
        write_if_unmodified(path, b"stale", hash_content(b"original"))
    with pytest.raises(FileExistsError, match="did not write"):
        write_output_file(path, b"report", FileKind.SEARCH_REPORT)
    assert path.read_bytes() == b"updated"
    assert link_path.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    assert list_names(tmp_path) == {"downloaded", "link"}


@pytest.mark.parametrize(("platform", "is_private"), [("linux", True), ("win32", False)])
def test_staging_directory_avoids_mode_that_sets_owner_only_acl_on_windows(platform, is_private, tmp_path, monkeypatch):
    monkeypatch.setattr(atomic_io, "sys", SimpleNamespace(platform=platform))
    with stage_files(tmp_path) as staging_directory:
        assert (staging_directory.parent.stat().st_mode & 0o777 == 0o700) == is_private


def test_exactly_one_concurrent_writer_with_same_digest_succeeds(tmp_path):
    path = tmp_path / "concept"
    write_if_unmodified(path, b"old", None)
    with ThreadPoolExecutor(6) as pool:
        futures = [pool.submit(write_if_unmodified, path, bytes([index]), hash_content(b"old")) for index in range(6)]
    [successful_index] = [
        index for index, future in enumerate(futures) if not isinstance(future.exception(), FileExistsError)
    ]
    assert path.read_bytes() == bytes([successful_index])


def test_concurrent_processes_all_write_and_are_tracked(tmp_path):
    code = """
print(flush=True), input()
for index in range(40):
    write_output_file(directory / f"{sys.argv[2]}{index}", b"content", FileKind.PICTURE)
"""
    writers = [start_writer(code, tmp_path, prefix) for prefix in "abc"]
    for writer in writers:
        writer.stdout.readline()
    # This staging directory exists for the entire time that the other processes write.
    with stage_files(tmp_path, FileKind.PICTURE) as staging_directory:
        (staging_directory / "slow").write_text("content")
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda writer: writer.communicate("\n", timeout=120), writers))
    assert [writer.returncode for writer in writers] == [0] * 3
    expected_names = {"slow", *(f"{prefix}{index}" for prefix in "abc" for index in range(40))}
    assert list_names(tmp_path) == {MANIFEST_NAME, *expected_names}
    assert all(is_tracked(tmp_path / name, FileKind.PICTURE) for name in expected_names)


@pytest.mark.parametrize(
    ("write_statement", "renames_before_kill"),
    [
        ("write_if_unmodified(path, b'new', hash_content(path))", 0),
        ("write_output_file(path, b'new', FileKind.PICTURE)", 0),
        ("write_output_file(path, b'new', FileKind.PICTURE)", 1),
    ],
)
def test_killed_writer_leaves_old_file_and_next_write_removes_orphans(write_statement, renames_before_kill, tmp_path):
    path = tmp_path / "file"
    write_output_file(path, b"old", FileKind.PICTURE)
    (tmp_path / ".user").mkdir()
    code = f"""
renames = [Path.replace] * {renames_before_kill}
Path.replace = lambda *paths: renames.pop()(*paths) if renames else os.kill(os.getpid(), signal.SIGKILL)
path = directory / "file"
{write_statement}
"""
    with start_writer(code, tmp_path) as writer:
        assert writer.wait() == -signal.SIGKILL
    assert path.read_bytes() == b"old"
    assert list_names(tmp_path) > {"file", ".user", MANIFEST_NAME}

    exec(write_statement, globals(), {"path": path})
    assert path.read_bytes() == b"new"
    assert list_names(tmp_path) == {"file", ".user", MANIFEST_NAME}


def test_dataset_replaces_only_files_of_previous_dataset(get_trained_model, tmp_path, run_cli, run_failing_cli):
    def build_command(directory, train_size, test_size):
        sizes = (f"train={train_size}", f"test={test_size}", "validation=0", "validation_same=0", "test_same=0")
        return ("data", "shapeworld", "--output_dir", directory, "--image_size", 16, "--sizes", *sizes)

    data_directory = tmp_path / "data"
    run_cli(*build_command(data_directory, 2, 2))
    run_cli(*build_command(data_directory, 3, 0))
    assert list_names(data_directory) == {"README.md", "train.parquet", MANIFEST_NAME}
    (data_directory / "test.parquet").write_text("user data")
    assert "did not write test.parquet" in run_failing_cli(*build_command(data_directory, 3, 0))
    model_directory = shutil.copytree(get_trained_model("majority"), tmp_path / "model")
    assert "did not write README.md" in run_failing_cli(*build_command(model_directory, 3, 0))


def test_overwritten_model_is_reloaded_where_ctime_is_creation_time(
    get_trained_model, episode, tmp_path, run_cli, monkeypatch
):
    def stat_with_constant_ctime(*arguments, **options):
        fields, named_fields = original_stat(*arguments, **options).__reduce__()[1]
        return os.stat_result(fields, named_fields | {"st_ctime_ns": 0, "st_ctime": 0.0})

    def predict(model):
        return run_cli("predict", model, "--support", *episode["support"], "--query", episode["yes"], "--json")

    first_model, second_model = get_trained_model("l3"), get_trained_model("lsl")
    original_stat = os.stat
    monkeypatch.setattr(os, "stat", stat_with_constant_ctime)
    model_directory = Path(shutil.copytree(first_model, tmp_path / "model"))
    first_prediction = predict(model_directory)
    shutil.copytree(second_model, model_directory, dirs_exist_ok=True)
    assert predict(model_directory) == predict(second_model) != first_prediction

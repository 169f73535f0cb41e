"""Writing generated outputs without overwriting the user's files.

Each output directory has a manifest, `.latentlang.json`, that maps the name of every file that latentlang wrote there
to its valid checksums. A file is tracked, and so may be overwritten, while it matches one of them.
"""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Any

from .atomic_io import create_staging_directory, lock_directory
from .disk_space import translate_write_errors
from .hashing import hash_file
from .model_directory import CONFIG_NAME, finish_model_replacement, replace_model_files

MANIFEST_NAME = ".latentlang.json"
_DIRECTORY_CHECKSUM = "folder"  # stored in manifests in place of a directory's checksum
_MAX_LISTED_NAMES = 5


class FileKind(StrEnum):
    """The type of an output. A file can be overwritten only by one of its kind, so a report never replaces a model.

    The values are stored in manifests, and must not change. They are never displayed.
    """

    DEFAULT = ""  # a model's files, a study's results, or a table of predictions
    CLASSIFIER = "classifier"
    ERROR_REPORT = "latentlang report of mistakes"
    PICTURE = "picture"
    SEARCH_REPORT = "report of a search"
    SHAPEWORLD_DATASET = "ShapeWorld dataset"
    SHINRA_DATASET = "SHINRA dataset"


@contextmanager
def stage_files(
    output_directory: Path,
    kind: FileKind = FileKind.DEFAULT,
    marker_name: str | None = None,
    stale_paths: Iterable[Path] = (),
) -> Iterator[Path]:
    """Write a set of files, and move them to their destination only if the block succeeds.

    Args:
        output_directory: The destination. Only tracked files in it are replaced.
        kind: The kind to record for the files.
        marker_name: The file whose presence shows that the set is complete. It is deleted first and moved last.
            A model needs none, because `replace_model_files` keeps its directory loadable.
        stale_paths: Files of a previous set, which are deleted. It is iterated after the block.

    Yields:
        An empty staging directory in which to write the files.
    """
    finish_model_replacement(output_directory)
    with create_staging_directory(output_directory) as staging_directory, translate_write_errors(output_directory):
        yield staging_directory

        staged_paths = sorted(staging_directory.iterdir(), key=lambda path: path.name in (marker_name, CONFIG_NAME))
        for path in staged_paths:  # safetensors creates files that only their owner can read
            path.chmod(staging_directory.stat().st_mode & 0o666)
        checksums = {path.name: _compute_checksum(path, kind) for path in staged_paths}
        paths_to_delete = [output_directory / marker_name, *stale_paths] if marker_name else list(stale_paths)

        with lock_directory(output_directory):
            check_overwrite({*paths_to_delete, *(output_directory / name for name in checksums)}, kind)
            _update_manifest(output_directory, checksums, staging_directory, kind)
            for path in paths_to_delete:
                path.unlink(missing_ok=True)
            if CONFIG_NAME in checksums and (output_directory / CONFIG_NAME).exists():
                replace_model_files(output_directory, staging_directory)
            else:
                for path in staged_paths:
                    path.replace(output_directory / path.name)


def write_output_file(path: Path, content: bytes, kind: FileKind) -> None:
    """Atomically write one file that can be regenerated, such as a report.

    Args:
        path: The destination. An existing file must be tracked as `kind`.
        content: The file's content.
        kind: The kind to record for the file.
    """
    with stage_files(path.parent, kind) as staging_directory:
        (staging_directory / path.name).write_bytes(content)


def is_tracked(path: Path, kind: FileKind = FileKind.DEFAULT) -> bool:
    """Check a file against its directory's manifest.

    Args:
        path: A file or a directory.
        kind: The kind that it must have been written as.

    Returns:
        Whether latentlang wrote it, and it has not been edited since.
    """
    valid_checksums = _read_manifest(path.parent).get(path.name)
    if not valid_checksums or not path.exists() or path.is_symlink():
        return False
    return _compute_checksum(path, kind) in valid_checksums


def check_overwrite(paths: Iterable[Path], kind: FileKind = FileKind.DEFAULT) -> None:
    """Check that output paths may be written. `stage_files` does this too: call it directly to fail before slow work.

    Args:
        paths: The paths that will be overwritten or deleted.
        kind: The kind of the new files.

    Raises:
        FileExistsError: One of the paths exists and is not tracked as `kind`.
    """
    untracked_paths = sorted(path for path in paths if os.path.lexists(path) and not is_tracked(path, kind))
    if not untracked_paths:
        return
    names = ", ".join(path.name for path in untracked_paths[:_MAX_LISTED_NAMES])
    kind_clause = f" as its {FileKind(kind).name.lower().replace('_', ' ')} output" if kind else ""
    raise FileExistsError(
        f"{untracked_paths[0].parent} contains other work that would be overwritten: latentlang did not write "
        f"{names}{kind_clause}, or it has been edited since. Move it, or choose another output path"
    )


def register_files(directory: Path, paths: list[Path]) -> None:
    """Track files that latentlang wrote without a manifest, as in a model from the Hub or of format 1.

    Args:
        directory: The directory that contains the files.
        paths: The files. If the manifest already lists any of them, it is left unchanged.
    """
    if _read_manifest(directory).keys().isdisjoint(path.name for path in paths):
        with create_staging_directory(directory) as staging_directory, lock_directory(directory):
            checksums = {path.name: _compute_checksum(path) for path in paths if path.exists()}
            _update_manifest(directory, checksums, staging_directory)


def register_directory(path: Path) -> None:
    """Track a subdirectory, such as a checkpoint, before it is written. Its content has no checksum.

    Args:
        path: The subdirectory, which must be absent or already tracked.
    """
    with create_staging_directory(path.parent) as staging_directory, lock_directory(path.parent):
        check_overwrite([path])
        _update_manifest(path.parent, {path.name: _DIRECTORY_CHECKSUM}, staging_directory)


def read_json_object(path: Path) -> dict[str, Any]:
    """Read a JSON file in which latentlang records the state of a directory.

    Args:
        path: The file.

    Returns:
        The JSON object, or `{}` if the file does not exist.

    Raises:
        ValueError: The file is corrupt.
    """
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except ValueError, TypeError:
        raise ValueError(f"{path}: this record of the files that latentlang wrote is corrupt. Delete it") from None


def write_json_object(path: Path, content: Mapping[str, Any], staging_directory: Path) -> None:
    """Atomically replace a file that `read_json_object` reads. The caller must hold the directory's lock.

    Args:
        path: The file.
        content: The JSON object.
        staging_directory: The result of `create_staging_directory(path.parent)`.
    """
    staged_path = staging_directory / path.name
    staged_path.write_text(json.dumps(content))
    staged_path.replace(path)


def _compute_checksum(path: Path, kind: FileKind = FileKind.DEFAULT) -> str:
    return _DIRECTORY_CHECKSUM if path.is_dir() else f"{kind} {hash_file(path).hex()}".lstrip()


def _read_manifest(directory: Path) -> dict[str, list[str]]:
    return read_json_object(directory / MANIFEST_NAME)


def _update_manifest(
    directory: Path, checksums: Mapping[str, str], staging_directory: Path, kind: FileKind = FileKind.DEFAULT
) -> None:
    """Record new checksums before the files are replaced. The current ones stay valid, in case the process dies."""
    manifest = _read_manifest(directory)
    for name, checksum in checksums.items():
        manifest[name] = [checksum]
        if (directory / name).exists():
            manifest[name].append(_compute_checksum(directory / name, kind))
    write_json_object(directory / MANIFEST_NAME, manifest, staging_directory)

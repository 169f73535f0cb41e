"""Pushing a saved model or dataset to the Hub, without the unrelated files in its directory."""

import re
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import CommitInfo, DatasetCard

from latentlang.utils.hub_upload import FileChanges, PushOptions, commit_changes, get_result_url, upload_model_files
from latentlang.utils.model_directory import (
    CARD_NAME,
    CONFIG_NAME,
    FileTree,
    finish_model_replacement,
    is_latentlang_config,
    list_model_files,
    list_processor_files,
)

_USAGE_SNIPPET_PATTERN = re.compile(rb'(model="|latentlang evaluate )[^"\s]+(", trust_remote_code| --data AUTHORS)')
# The line with which older cards disclosed the fingerprints in a document model's weights.
_FINGERPRINT_DISCLOSURE_PATTERN = re.compile(
    rb"^- It holds (hashes|a hash) of each training document.*\n", re.MULTILINE
)


def push_directory(directory: Path, repo_id: str, **options: Any) -> str:
    """Upload the model or dataset in a directory, and delete the stale files of the one that it replaces.

    Args:
        directory: The output directory of training, `save_pretrained`, `export` or `latentlang data`.
        repo_id: The target repository.
        **options: The fields of `PushOptions`.

    Returns:
        The URL of the repository, or of the pull request.
    """
    finish_model_replacement(directory)
    push = _push_model if (directory / CONFIG_NAME).is_file() else _push_dataset
    return get_result_url(push(directory, repo_id, PushOptions(**options)))


def _push_model(directory: Path, repo_id: str, options: PushOptions) -> CommitInfo:
    tree = FileTree.from_directory(directory)
    if not is_latentlang_config(tree.read_json(CONFIG_NAME)):
        raise ValueError(f"{directory}: this is not a latentlang model")
    if not _requires_conversion(tree):
        return _upload_model(directory, repo_id, options)
    from latentlang.models.auto import load_model

    with TemporaryDirectory() as converted_directory:
        for component in load_model(directory):
            component.save_pretrained(converted_directory)
        if CARD_NAME in tree.names:
            shutil.copy(directory / CARD_NAME, converted_directory)
        return _upload_model(Path(converted_directory), repo_id, options)


def _requires_conversion(tree: FileTree) -> bool:
    """Return whether the model lacks its code, as the bundled ones do, or has unused training data in its weights.

    Up to release 0.3.0, a document model's weights contained its fingerprints. In format 1, those of a `prototype`
    model contained descriptions.
    """
    config = tree.read_json(CONFIG_NAME)
    has_code = any(name.endswith(".py") for name in tree.names)
    return not has_code or config.get("format_version", 1) == 1 or "trained_keys" in config.get("specs", {})


def _upload_model(directory: Path, repo_id: str, options: PushOptions) -> CommitInfo:
    tree = FileTree.from_directory(directory)
    names = list_model_files(tree) | list_processor_files(tree)
    missing_names = names.difference(tree.names)
    if missing_names:
        raise FileNotFoundError(f"{directory}: the model is incomplete, as {min(missing_names)} is missing")
    files: dict[str, Path | bytes] = {name: directory / name for name in names}
    if CARD_NAME in tree.names:
        files[CARD_NAME] = _prepare_card(tree.read_bytes(CARD_NAME), repo_id)
    return upload_model_files(files, repo_id, options)


def _prepare_card(card: bytes, repo_id: str) -> bytes:
    """Return a model card with `repo_id` in its usage snippet, and without any fingerprint disclosure."""
    card = _USAGE_SNIPPET_PATTERN.sub(rb"\g<1>" + repo_id.encode() + rb"\2", card)
    return _FINGERPRINT_DISCLOSURE_PATTERN.sub(b"", card)


def _push_dataset(directory: Path, repo_id: str, options: PushOptions) -> CommitInfo:
    data_files = _list_data_files(_read_dataset_metadata(FileTree.from_directory(directory)))
    if not data_files:
        raise FileNotFoundError(f"{directory}: this directory has neither a finished model nor a dataset with a card")
    names = [CARD_NAME, *(Path(path).name for path in data_files)]
    uploads = {name: directory / name for name in names}

    def get_changes(remote_tree: FileTree) -> FileChanges:
        metadata = _read_dataset_metadata(remote_tree)
        old_files = _list_data_files(metadata) if "latentlang" in metadata.get("tags", ()) else set()
        deletions = dict.fromkeys(old_files.intersection(remote_tree.names))
        return {**deletions, **uploads}

    return commit_changes(repo_id, get_changes, options, repo_type="dataset")


def _read_dataset_metadata(tree: FileTree) -> dict[str, Any]:
    return DatasetCard(tree.read_bytes(CARD_NAME).decode()).data.to_dict() if CARD_NAME in tree.names else {}


def _list_data_files(metadata: dict[str, Any]) -> set[str]:
    return {file["path"] for config in metadata.get("configs", ()) for file in config["data_files"]}

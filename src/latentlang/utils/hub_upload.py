"""Uploads to the Hub. Every push is a single commit, so a failed push changes nothing."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from http import HTTPStatus
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import (
    CommitInfo,
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    ModelCard,
    ModelCardData,
    get_token,
)

from .model_directory import (
    CARD_NAME,
    CONFIG_NAME,
    LOCAL_ONLY_NAMES,
    PROCESSOR_CONFIG_NAMES,
    FileTree,
    has_weights,
    is_latentlang_config,
    list_model_files,
    list_processor_files,
)

_TRANSIENT_CLIENT_ERRORS = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_AUTHORIZATION_ERRORS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
_MAX_SERVER_MESSAGE_LENGTH = 500
_MINIMAL_CARD_TEXT = """Saved with latentlang. After `import latentlang`, `pipeline` and `AutoModel` load it.

Without that package, pass `trust_remote_code=True`, which needs Python 3.14 or later and the libraries that the
repository's code files import.
"""

type FileChanges = Mapping[str, Path | bytes | None]  # the new content of each file, or None to delete it


@dataclass(frozen=True, kw_only=True)
class PushOptions:
    """The options of every push, named as in transformers.

    Args:
        private: The repository is private unless this is `False`. An existing one must have that visibility.
        token: A Hub token with write access. By default, that of `hf auth login` or `HF_TOKEN`.
        commit_message: The subject of the commit, or the title of the pull request.
        commit_description: The body of the commit.
        revision: The branch to commit to, which is created if needed, or a pull request such as "refs/pr/1".
        create_pr: Whether to open a pull request against `revision` instead of committing to it.
    """

    private: bool | None = True
    token: str | bool | None = None
    commit_message: str | None = None
    commit_description: str | None = None
    revision: str | None = None
    create_pr: bool = False


def require_token(token: str | bool | None) -> None:
    """Check that a Hub token is available.

    Args:
        token: The token that the caller passed, if any.

    Raises:
        PermissionError: There is neither `token` nor a stored token.
    """
    if not (token or get_token()):
        raise PermissionError("Pushing requires a Hugging Face token. Run `hf auth login`, or set HF_TOKEN")


def commit_changes(
    repo_id: str, get_changes: Callable[[FileTree], FileChanges], options: PushOptions, repo_type: str = "model"
) -> CommitInfo:
    """Make one commit or pull request. The visibility of an existing repository never changes.

    Args:
        repo_id: The repository, which is created if it does not exist.
        get_changes: Maps the current files of `options.revision` to the changes to commit.
        options: Visibility, credentials and the target of the commit.
        repo_type: "model" or "dataset".

    Returns:
        The commit.
    """
    require_token(options.token)
    api, revision = HfApi(token=options.token), options.revision
    repo_id = _create_repository(api, repo_id, repo_type, private=options.private is not False)
    with _translate_upload_errors(repo_id):
        if revision and not revision.startswith("refs/pr/"):
            api.create_branch(repo_id, branch=revision, repo_type=repo_type, exist_ok=True)
        with _open_remote_tree(api, repo_id, repo_type, revision) as remote_tree:
            changes = get_changes(remote_tree)
        operations = [
            CommitOperationDelete(name) if content is None else CommitOperationAdd(name, content)
            for name, content in sorted(changes.items())
        ]
        return api.create_commit(
            repo_id,
            operations,
            commit_message=options.commit_message or "Upload with latentlang",
            commit_description=options.commit_description,
            repo_type=repo_type,
            revision=revision,
            create_pr=options.create_pr,
        )


def get_result_url(commit: CommitInfo) -> str:
    """Return the URL to show after a push.

    Args:
        commit: The result of `commit_changes`.

    Returns:
        The URL of the pull request that `commit` opened, or else of its repository.
    """
    return commit.pr_url or str(commit.repo_url)


def _format_upload_error(error: BaseException) -> str:
    """Return the server's message. The client's own starts with a request id, and wraps the error of a large file."""
    response = getattr(error, "response", None)
    if response is None:
        return _format_upload_error(error.__cause__) if error.__cause__ else f"{error}. It is safe to retry"
    status_code = response.status_code
    server_message = " ".join(str(getattr(error, "server_message", None) or response.text).split())
    message = f"The Hub returned HTTP {status_code}: {server_message[:_MAX_SERVER_MESSAGE_LENGTH]}"
    if status_code in _AUTHORIZATION_ERRORS:
        return f"{message}. Check that your token has write access"
    if status_code in _TRANSIENT_CLIENT_ERRORS or status_code >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return f"{message}. Retry later"
    return message


@contextmanager
def _translate_upload_errors(repo_id: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the errors of huggingface_hub and of its HTTP library share no other base class
        cause = _format_upload_error(error)
        raise OSError(f"The upload to {repo_id} failed, and nothing was committed. {cause}") from None


def _create_repository(api: HfApi, repo_id: str, repo_type: str, private: bool) -> str:
    """Create the repository unless it exists, and verify its visibility.

    Returns:
        The repository's id, with its namespace.
    """
    with _translate_upload_errors(repo_id):
        repo_id = api.create_repo(repo_id, repo_type=repo_type, private=private, exist_ok=True).repo_id
        is_private = api.repo_info(repo_id, repo_type=repo_type).private
    if is_private != private:
        raise PermissionError(
            f"{repo_id} exists and is {'public' if private else 'private'}. Change that in its settings, or push "
            f"{'with' if private else 'without'} --public (in Python, private={not private}; in training, "
            f"--hub_private_repo {str(not private).lower()})"
        )
    return repo_id


@contextmanager
def _open_remote_tree(api: HfApi, repo_id: str, repo_type: str, revision: str | None) -> Iterator[FileTree]:
    """Yield the files of `revision`. Each is downloaded when it is first read."""
    siblings = api.repo_info(repo_id, repo_type=repo_type, revision=revision).siblings  # type: ignore[union-attr]
    with TemporaryDirectory() as cache_directory:

        @cache
        def read_file(name: str) -> bytes:
            path = api.hf_hub_download(repo_id, name, repo_type=repo_type, revision=revision, cache_dir=cache_directory)
            return Path(path).read_bytes()

        yield FileTree({file.rfilename for file in siblings or ()}, read_file)


def upload_model_files(
    files: Mapping[str, Path | bytes], repo_id: str, options: PushOptions, tags: Sequence[str] = ()
) -> CommitInfo:
    """Upload the files of a model, a processor or both, without the fingerprints of the training data.

    Every push of a model calls this. The same commit deletes the stale files of the model or processor it replaces.

    Args:
        files: The content or the path of each file, by its name in the repository.
        repo_id: The target repository.
        options: Visibility, credentials and the target of the commit.
        tags: Tags to add to the repository's card.

    Returns:
        The commit.
    """
    uploads = {name: content for name, content in files.items() if name not in LOCAL_ONLY_NAMES}

    def read_upload(name: str) -> bytes:
        content = uploads[name]
        return content.read_bytes() if isinstance(content, Path) else content

    new_tree = FileTree(set(uploads), read_upload)
    config = new_tree.read_json(CONFIG_NAME)
    _validate_encoder(config)
    if config.get("trained_classes"):  # checksums of class names, against which a guessed name could be verified
        uploads[CONFIG_NAME] = json.dumps(config | {"trained_classes": []}, indent=2).encode() + b"\n"

    def get_changes(remote_tree: FileTree) -> FileChanges:
        deletions = dict.fromkeys(find_stale_files(remote_tree, new_tree))
        return {**deletions, **uploads, **_build_card_changes(remote_tree, new_tree, tags)}

    return commit_changes(repo_id, get_changes, options)


def find_stale_files(old_tree: FileTree, new_tree: FileTree) -> set[str]:
    """Find the files that a push leaves unreferenced.

    A file that no latentlang model or processor in `old_tree` refers to belongs to the user, whatever its name.

    Args:
        old_tree: The repository before the push.
        new_tree: The files to upload.

    Returns:
        The names in `old_tree` that only the replaced model or processor refers to.
    """
    remaining_names = set(old_tree.names).difference(new_tree.names)
    if remaining_names <= {".gitattributes", CARD_NAME} or not _is_saved_by_latentlang(old_tree):
        return set()
    replaced_names: set[str] = set()
    retained_names: set[str] = set()
    if has_weights(new_tree):
        replaced_names |= list_model_files(old_tree)
    else:
        retained_names |= list_model_files(old_tree)
    if list_processor_files(new_tree):
        replaced_names |= list_processor_files(old_tree)
    else:
        retained_names |= list_processor_files(old_tree)
    return (replaced_names - retained_names) & remaining_names


def _validate_encoder(config: Mapping[str, Any]) -> None:
    """Reject a config that refers to an encoder by a local path, which no other machine could load."""
    encoder_spec = config.get("encoder_spec") or config.get("specs", {}).get("image_text_encoder")
    if encoder_spec and Path(encoder_spec["name"]).is_absolute():
        raise ValueError(
            f"The model's encoder is a local directory, {encoder_spec['name']}. "
            "Push the encoder, and train with its Hub id"
        )


def _is_saved_by_latentlang(tree: FileTree) -> bool:
    """Return whether `tree` contains a latentlang model or, without any model, a latentlang processor."""
    if CONFIG_NAME in tree.names:
        return is_latentlang_config(tree.read_json(CONFIG_NAME))
    auto_maps = [tree.read_json(name).get("auto_map", {}) for name in PROCESSOR_CONFIG_NAMES]
    return any(str(reference).startswith("latentlang_") for auto_map in auto_maps for reference in auto_map.values())


def _build_card_changes(remote_tree: FileTree, new_tree: FileTree, tags: Sequence[str]) -> FileChanges:
    """Return a minimal card for a model without one, or the repository's card with `tags` added."""
    has_card = CARD_NAME in remote_tree.names
    needs_card = has_weights(new_tree) and not has_card
    if CARD_NAME in new_tree.names or not (needs_card or tags):
        return {}
    if has_card:
        card = ModelCard(remote_tree.read_bytes(CARD_NAME).decode())
    else:
        task = next(iter(new_tree.read_json(CONFIG_NAME).get("custom_pipelines", {})), None)
        metadata = ModelCardData(library_name="transformers", pipeline_tag=task, tags=["latentlang"])
        card = ModelCard(f"---\n{metadata.to_yaml()}\n---\n\n{_MINIMAL_CARD_TEXT}")
    existing_tags = card.data.get("tags") or ()
    card.data["tags"] = list(dict.fromkeys([*existing_tags, *tags]))
    return {CARD_NAME: str(card).encode()}

"""Deciding whether an argument is a Hub id or a local path, so that a mistyped path is not sent to the Hub."""

import os
import re
from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path

SIMILARITY_CUTOFF = 0.75  # the minimum difflib ratio between a mistyped directory name and the real one
# `pathlib` reduces the prefix `hf://` to `hf:/`. Up to two qualifiers may follow the name, as in `owner/name:train`.
_HUB_ID_PATTERN = re.compile(
    r"(?P<prefix>hf://?)?(?P<hub_id>(?P<owner>\w[\w.-]{0,95})/(?P<repository>[\w.-]{1,96})(?::[^/:]+){0,2})", re.ASCII
)


def _match_hub_id(name: str | os.PathLike[str]) -> re.Match[str] | None:
    return _HUB_ID_PATTERN.fullmatch(name if isinstance(name, str) else Path(name).as_posix())


def _resembles_local_path(owner: str, repository: str) -> bool:
    """Return whether `owner` is in the working directory, or misspells a directory there that contains `repository`."""
    if os.path.lexists(owner):
        return True
    entries = {entry.name.casefold(): entry for entry in Path().glob("*")}
    if owner.casefold() in entries:
        return True
    similar_names = get_close_matches(owner.casefold(), entries, cutoff=SIMILARITY_CUTOFF)
    return any(os.path.lexists(entries[name] / repository) for name in similar_names)


def get_hub_id(name: str | os.PathLike[str], file_suffixes: Collection[str] = ()) -> str | None:
    """Return the id to request from the Hub for an argument that may also be a local path.

    Args:
        name: The argument. `hf://owner/name` is always a Hub id. `owner/name` is one unless it resembles a local path.
        file_suffixes: Lowercase suffixes, such as ".csv", that mark `name` as a file.

    Returns:
        The id without `hf://` and with any `:qualifier`, or `None` if no request may be made.
    """
    match = _match_hub_id(name)
    if not match:
        return None
    if match["prefix"]:
        return match["hub_id"]
    has_file_suffix = any(suffix.lower() in file_suffixes for suffix in Path(match["repository"]).suffixes)
    if has_file_suffix or _resembles_local_path(match["owner"], match["repository"]):
        return None
    return match["hub_id"]


def is_hub_id(name: str | Path) -> bool:
    """Check the syntax of a repository id, without the file system checks of `get_hub_id`.

    Args:
        name: A name that a config or a card records.

    Returns:
        Whether `name` has the form `owner/repository`.
    """
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", Path(name).as_posix()))


def format_hub_hint(name: str | os.PathLike[str]) -> str:
    """Format the hint to append to a "not found" error.

    Args:
        name: An argument that was interpreted as a local path.

    Returns:
        A sentence that suggests the `hf://` prefix if `name` has the form of a Hub id, or else "".
    """
    match = _match_hub_id(name)
    return f". For the Hub repository of that name, write hf://{match['hub_id']}" if match else ""


def parse_path(name: str | os.PathLike[str]) -> Path:
    """Convert an argument to a `Path` that `get_hub_id` interprets in the same way as the argument.

    Args:
        name: A local path or a Hub id.

    Returns:
        `Path(name)`, made absolute if dropping a leading `./` or a trailing `/` would turn it into a Hub id.
    """
    path = Path(name)
    return path.absolute() if get_hub_id(path) and not get_hub_id(name) else path

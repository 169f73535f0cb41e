"""Link directories: `OUTPUT/NAME/` has a symbolic link to each file that matches the tag `NAME`."""

import ntpath
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from xxhash import xxh3_128_hexdigest

from latentlang.image_io.discovery import find_managed_library, is_deleted_photo
from latentlang.utils.atomic_io import create_staging_directory, lock_directory
from latentlang.utils.caching import get_cache_directory
from latentlang.utils.manifest import read_json_object, write_json_object

from .sidecar_writer import normalize_file_name

if TYPE_CHECKING:
    from .tagging import TaggedFile, WriteResult

_MANIFEST_NAME = ".latentlang-links.json"
# Exists while links are being created, so that those an interrupted run omitted do not count as deleted by the user.
_PENDING_MANIFEST_NAME = ".latentlang-links-pending.json"
_REGISTRY_NAME = "link-directories"
_UNSAFE_CHARACTERS = re.compile(r'[<>:"/\\|?*]|^\.|\.$')


class _LinkManifest:
    """The links that latentlang created in `directory`. Use it through `_open_manifest`, which locks the directory.

    Unlike `utils.manifest`, it stores targets instead of checksums, and remembers entries that the user has deleted.

    Attributes:
        targets: The target of each link, by its name. It includes links that the user has since deleted or replaced.
    """

    def __init__(self, directory: Path, staging_directory: Path) -> None:
        self.directory = directory
        self._staging_directory = staging_directory
        self.targets = self._read_targets(_MANIFEST_NAME)
        for link_name, target in self._read_targets(_PENDING_MANIFEST_NAME).items():
            if _read_link(directory / link_name) == target:
                self.targets[link_name] = target

    def has_link(self, link_name: str) -> bool:
        return _read_link(self.directory / link_name) == self.targets[link_name]

    def remove_link(self, link_name: str) -> bool:
        """Return whether the link was deleted, which it is unless the user has replaced it. Its entry is removed."""
        has_link = self.has_link(link_name)
        if has_link:
            (self.directory / link_name).unlink()
        del self.targets[link_name]
        return has_link

    def create_links(self, targets: dict[str, str]) -> None:
        """Create a link for each name in `targets`, and save the manifest."""
        self.save()
        if not targets:
            return
        write_json_object(self.directory / _PENDING_MANIFEST_NAME, targets, self._staging_directory)
        for link_name, target in targets.items():
            (self.directory / link_name).symlink_to(target)
        self.targets |= targets
        self.save()

    def save(self) -> None:
        write_json_object(self.directory / _MANIFEST_NAME, self.targets, self._staging_directory)
        (self.directory / _PENDING_MANIFEST_NAME).unlink(missing_ok=True)

    def _read_targets(self, file_name: str) -> dict[str, str]:
        path = self.directory / file_name
        with suppress(ValueError):  # invalid JSON gets the same message as invalid entries
            targets = read_json_object(path)
            if all(Path(name).name == name and isinstance(target, str) for name, target in targets.items()):
                return targets
        raise ValueError(f"{path}: this link manifest is corrupt. Delete it, and the links in its directory")


@contextmanager
def _open_manifest(directory: Path) -> Iterator[_LinkManifest]:
    with create_staging_directory(directory) as staging_directory, lock_directory(directory):
        yield _LinkManifest(directory, staging_directory)


def validate_link_directory(output_directory: Path, names: list[str], searched_paths: Iterable[str]) -> None:
    """Raise if links for `names` cannot be written. It modifies no file.

    Args:
        output_directory: The parent of the link directories.
        names: The tag names.
        searched_paths: The searched directories, inside which links would be searched too.
    """
    directories = [_get_link_directory(output_directory, name) for name in names]
    if len({directory.name for directory in directories}) < len(names):
        raise ValueError(f"Two of these names would share a link directory: {', '.join(map(repr, names))}")
    for path in (output_directory, *directories):
        if os.path.lexists(path) and not path.is_dir():
            raise FileExistsError(f"{path} is not a directory. Move it, or choose another link directory")
        if library_path := find_managed_library(path):
            raise ValueError(f"The links would be inside {library_path}, where only its application may write")
    ancestors = set()
    for directory in map(Path.resolve, directories):
        ancestors.update([directory, *directory.parents])
    for searched_path in searched_paths:
        if Path(searched_path).resolve() in ancestors:
            raise ValueError(f"The links would be inside the searched directory {searched_path}. Put them outside it")


def update_links(
    output_directory: Path, tagged_files: dict[str, TaggedFile], names: list[str], result: WriteResult
) -> None:
    """Link the matching files, and remove latentlang's links to files that are deleted or no longer match.

    Args:
        output_directory: The parent of the link directories. It is registered for `list_link_directories`.
        tagged_files: The matches of each file, by absolute path.
        names: The tag names whose directories are updated.
        result: Accumulates the counts.
    """
    for name in names:
        with _open_manifest(_get_link_directory(output_directory, name)) as manifest:
            _remove_stale_links(manifest, name, tagged_files, result)
            _create_missing_links(manifest, name, tagged_files, result)
    _register_link_directory(output_directory)


def remove_links(output_directory: Path, name: str, is_selected: Callable[[str], bool], result: WriteResult) -> None:
    """Remove latentlang's links for one tag, and their directory if it is then empty.

    Args:
        output_directory: The parent of the link directories.
        name: The tag name.
        is_selected: Whether to remove the link to a given target.
        result: Accumulates the counts.
    """
    directory = _get_link_directory(output_directory, name)
    if not (directory / _MANIFEST_NAME).exists():
        return
    with _open_manifest(directory) as manifest:
        for link_name, target in list(manifest.targets.items()):
            if is_selected(target):
                result.changed += manifest.remove_link(link_name)
                result.existing_names.add(name)
        manifest.save()
        if not manifest.targets:
            (directory / _MANIFEST_NAME).unlink()
    with suppress(OSError):  # it contains other links, or the user's files
        directory.rmdir()


def list_link_directories() -> list[Path]:
    """Read the registry of output directories in the user's cache.

    Returns:
        Every directory that was passed to `update_links`.
    """
    entry_paths = sorted(get_cache_directory(_REGISTRY_NAME, create=False).glob("*"))
    encoded_paths = [path.read_bytes() for path in entry_paths]
    return [Path(os.fsdecode(encoded_path)) for encoded_path in encoded_paths if encoded_path]


def _register_link_directory(output_directory: Path) -> None:
    encoded_path = os.fsencode(output_directory.resolve())
    with suppress(OSError):  # without a writable cache, `remove_tags` needs its `links` argument
        (get_cache_directory(_REGISTRY_NAME) / xxh3_128_hexdigest(encoded_path)).write_bytes(encoded_path)


def _get_link_directory(output_directory: Path, name: str) -> Path:
    """Return the directory for `name`, which is one visible path component on every platform."""
    directory_name = _UNSAFE_CHARACTERS.sub(lambda match: f"%{ord(match[0]):02X}", name)
    if ntpath.isreserved(directory_name):
        directory_name = f"_{directory_name}"
    directory = output_directory / directory_name
    # On a case-insensitive file system, `Skirts` would open the directory of `skirts`.
    hashed_directory = output_directory / f"{directory_name[:60]}-{xxh3_128_hexdigest(name.encode())[:6]}"
    is_alias = directory.exists() and all(
        unicodedata.normalize("NFC", entry.name) != directory_name for entry in output_directory.iterdir()
    )
    return hashed_directory if is_alias or hashed_directory.exists() else directory


def _remove_stale_links(
    manifest: _LinkManifest, name: str, tagged_files: dict[str, TaggedFile], result: WriteResult
) -> None:
    for link_name, target in list(manifest.targets.items()):
        if target in tagged_files:
            # The entry of a link that the user deleted is kept, so that the link is never created again.
            is_stale = tagged_files[target].is_known_mismatch(name) and manifest.has_link(link_name)
        else:
            is_stale = not os.path.lexists(target) or is_deleted_photo(Path(target))
        if is_stale:
            result.changed += manifest.remove_link(link_name)


def _create_missing_links(
    manifest: _LinkManifest, name: str, tagged_files: dict[str, TaggedFile], result: WriteResult
) -> None:
    recorded_targets = set(manifest.targets.values())
    matching_targets = [target for target, file in tagged_files.items() if name in file.matching_names]
    new_targets = [target for target in matching_targets if target not in recorded_targets]
    used_names = [*manifest.targets, *(entry.name for entry in manifest.directory.iterdir())]
    manifest.create_links(_assign_link_names(new_targets, used_names))
    result.changed += len(new_targets)
    result.unchanged += len(matching_targets) - len(new_targets)


def _assign_link_names(targets: list[str], used_names: Iterable[str]) -> dict[str, str]:
    """Return each target under an unused name. Cameras repeat file names: a second `IMG_1.jpg` is `IMG_1 (2).jpg`."""
    used_keys = set(map(normalize_file_name, used_names))
    counters: dict[str, count[int]] = {}
    targets_by_name = {}
    for target in targets:
        path = Path(target)
        link_name = path.name
        while normalize_file_name(link_name) in used_keys:
            copy_number = next(counters.setdefault(path.name, count(2)))
            link_name = f"{path.stem} ({copy_number}){path.suffix}"
        used_keys.add(normalize_file_name(link_name))
        targets_by_name[link_name] = target
    return targets_by_name


def _read_link(path: Path) -> str | None:
    """Return the target as it was passed to `symlink_to`, without the extended-length prefix that Windows adds."""
    if not path.is_symlink():
        return None
    target = os.readlink(path)  # noqa: PTH115  (the text is compared, so it must not be normalized)
    if target.startswith("\\\\?\\UNC\\"):
        return "\\\\" + target.removeprefix("\\\\?\\UNC\\")
    return target.removeprefix("\\\\?\\")

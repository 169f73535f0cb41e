"""Writing tags to the file system as XMP keywords or symbolic links, and removing them. It needs no model."""

import logging
import os
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from latentlang.image_io.discovery import PathOrPaths, list_images, to_path_list
from latentlang.image_io.sources import parse_media_fragment

from .links import list_link_directories, remove_links, update_links, validate_link_directory
from .sidecar_writer import update_sidecars

if TYPE_CHECKING:
    from .scoring import Tags

logger = logging.getLogger(__name__)


@dataclass
class TaggedFile:
    """The matches of one file.

    Attributes:
        matching_names: The names that match any of its pages or frames.
        is_complete: False if only some pages were scored, so that further names may match.
    """

    matching_names: set[str] = field(default_factory=set)
    is_complete: bool = False

    def is_known_mismatch(self, name: str) -> bool:
        """Check whether a tag may be removed from the file.

        Args:
            name: The tag name.

        Returns:
            Whether every page was scored, and `name` matches none.
        """
        return self.is_complete and name not in self.matching_names


@dataclass
class WriteResult:
    """The outcome of `write_keywords`, `write_links` or `remove_tags`.

    Attributes:
        changed: The number of sidecars or links that were written or removed.
        unchanged: The number that were up to date.
        problems: One message for each skipped file, with its path and the cause.
        existing_names: The names that earlier runs had written to the processed sidecars, or to the removed links.
    """

    changed: int = 0
    unchanged: int = 0
    problems: list[str] = field(default_factory=list)
    existing_names: set[str] = field(default_factory=set, repr=False, compare=False)


def write_keywords(tags: Tags) -> WriteResult:
    """Add each matching name as a keyword in an XMP sidecar, and remove those of `tags.names` that no longer match.

    Images are never modified. A new sidecar starts as a copy of the embedded metadata, which it would otherwise hide.
    A comma, vertical bar or slash that would split a name is written as its full-width form.

    A sidecar is skipped if it is unparsable, read-only, over 64 MiB or modified concurrently. So is an image with
    corrupt embedded metadata or an ambiguous `photo.xmp`. On Linux a sidecar is replaced atomically. Elsewhere, or if
    another user owns it, it is written in place to keep its attributes. A full disk leaves it intact.

    Args:
        tags: The result of `Library.tag`, for a library of files.

    Returns:
        The number of changed and unchanged sidecars, and a message for each skipped file.

    Raises:
        OSError: A directory is not writable. The other directories are processed first.
    """
    tagged_files, problems = tags.group_by_file()
    result = WriteResult(problems=problems)
    update_sidecars(tagged_files, tags.names, result)
    return result


def write_links(tags: Tags, folder: str | os.PathLike[str]) -> WriteResult:
    """Link each matching file in `folder/NAME/`, and remove latentlang's links to deleted or non-matching files.

    A second `IMG_1.jpg` is linked as `IMG_1 (2).jpg`. The name `a/b` becomes the directory `a%2Fb`.

    Args:
        tags: The result of `Library.tag`, for a library of files.
        folder: The output directory, which must be outside the searched directories.

    Returns:
        The number of changed and unchanged links, and a message for each skipped file.
    """
    output_directory = Path(folder)
    tagged_files, problems = tags.group_by_file()
    validate_link_directory(output_directory, tags.names, tags.searched_paths or ())
    result = WriteResult(problems=problems)
    update_links(output_directory, tagged_files, tags.names, result)
    return result


def remove_tags(
    folders: PathOrPaths, names: str | Iterable[str], links: str | os.PathLike[str] | None = None
) -> WriteResult:
    """Remove the keywords and links that `write_keywords` and `write_links` wrote under `names`.

    Keywords that the user wrote are kept. A sidecar that only latentlang has written is deleted with its last keyword.
    A warning is logged for each name that latentlang has not written for these images.

    Args:
        folders: The directories and files whose keywords and links are removed.
        names: One name, or several. They are case-sensitive.
        links: A directory that was passed to `write_links`. By default, every one that this user has passed to it.

    Returns:
        The number of changed and unchanged sidecars and links, and a message for each skipped file.
    """
    paths = to_path_list(folders)
    raw_names = [names] if isinstance(names, str) else names
    normalized_names = [unicodedata.normalize("NFC", name).strip() for name in raw_names]
    if not normalized_names or not all(normalized_names):
        raise ValueError(f"names={normalized_names!r} must have at least one name, and no empty one")
    for path in paths:
        if not os.path.lexists(parse_media_fragment(path).path):
            raise FileNotFoundError(f"{path}: no such file or directory")
    if links is not None and not Path(links).is_dir():
        raise FileNotFoundError(f"{links}: no such directory")

    listing = list_images(paths)
    result = WriteResult(problems=list(listing.errors.values()))
    image_paths = (get_absolute_path(parse_media_fragment(query).path) for query in listing.files)
    tagged_files = {path: TaggedFile(is_complete=True) for path in image_paths}  # no name matches any file
    real_roots = {Path(path).resolve() for path in paths}

    def is_selected(target: str) -> bool:
        real_path = Path(target).parent.resolve() / Path(target).name
        return target in tagged_files or not real_roots.isdisjoint([real_path, *real_path.parents])

    output_directories = list_link_directories() if links is None else [Path(links)]
    for output_directory in output_directories:
        for name in normalized_names:
            remove_links(output_directory, name, is_selected, result)
    update_sidecars(tagged_files, normalized_names, result, forget_deletions=True)
    _warn_about_unknown_names(normalized_names, result.existing_names)
    return result


def _warn_about_unknown_names(names: list[str], existing_names: set[str]) -> None:
    other_names = ", ".join(map(repr, sorted(existing_names.difference(names))))
    hint = f" Its other keywords there are: {other_names}" if other_names else ""
    for name in names:
        if name not in existing_names:
            logger.warning(
                "Nothing to remove for %r: found no keyword or link of that name that latentlang wrote for these "
                "images. Names are case-sensitive, and keywords from other programs are never removed.%s",
                name,
                hint,
            )


def get_absolute_path(path: str) -> str:
    """Make a path absolute, keeping symbolic links unless it contains `..`.

    The operating system resolves `..` from a link's target, so it cannot be removed lexically.

    Args:
        path: The path of a file.

    Returns:
        The absolute path, which is the key of the file's `TaggedFile` and the target of its links.
    """
    directory, name = os.path.split(path)
    if ".." in directory:
        return os.path.join(os.path.realpath(directory), name)  # noqa: PTH118
    return os.path.abspath(path)  # noqa: PTH100

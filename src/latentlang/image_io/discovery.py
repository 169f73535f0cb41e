"""Listing the images in directory trees, while skipping trash, snapshots, thumbnails and other files.

This module does not import torch.
"""

import logging
import os
import re
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from enum import Enum
from functools import cache, lru_cache
from operator import attrgetter
from pathlib import Path
from stat import S_ISDIR, S_ISREG

from PIL import Image

from latentlang.utils.hashing import hash_file_metadata

from .formats import MULTIPAGE_SUFFIXES, RAW_SUFFIXES, get_suffix, has_image_header, list_additional_pages
from .raw_pairs import find_raw_pairs
from .sources import parse_media_fragment

logger = logging.getLogger(__name__)

PathOrPaths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

# fmt: off
_VIDEO_SUFFIXES = frozenset({
    ".3gp", ".avi", ".braw", ".flv", ".insv", ".lrv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts",
    ".mxf", ".ogv", ".vob", ".webm", ".wmv",
})
# fmt: on
# Pillow does not register these. They are listed, so that an unsupported one causes an error and is not skipped.
_UNREGISTERED_IMAGE_SUFFIXES = {".heic", ".heif", ".hif", ".mpo", ".jxl", ".svg"}
_NON_IMAGE_PILLOW_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG"}
_SIDECAR_SUFFIX = ".xmp"
# A file with any other suffix, or with none, is identified by its content.
_FILE_TYPE_SUFFIX_PATTERN = re.compile(r"\.(?!\d+$)[^\W_]{1,5}")
_MAX_NAMES_PER_MESSAGE = 5


class SkipReason(Enum):
    """The reason that a directory entry is not listed. Each value is its singular and plural description."""

    TRASH = "trash directory", "trash directories"
    DELETED = "deleted photograph", "deleted photographs"
    SNAPSHOT = "snapshot directory", "snapshot directories"
    THUMBNAILS = "directory of thumbnails or other program data", "directories of thumbnails or other program data"
    HIDDEN = "hidden file or directory", "hidden files or directories"
    VIDEO = "video", "videos"
    NOT_IMAGE = "file that is not an image", "files that are not images"
    PAIRED_RAW = "raw file whose JPEG or HEIC is searched", "raw files whose JPEGs or HEICs are searched"
    PAGE_LIMIT = "frame or page over the limit for one file", "frames or pages over the limit for one file"


# These match only names that software creates. A directory named "trash" or "snapshots" may be the user's own.
_SYSTEM_DIRECTORY_PATTERNS = {
    SkipReason.TRASH: r"[#@.]recycle|\$recycle\.bin|(?-i:RECYCLER)|\.trash(es|-\d+)?|\.dtrash|network trash folder",
    SkipReason.SNAPSHOT: (
        r"[#~.]snapshots?|@recently-snapshot|@sharesnap|@gmt-[\d.-]+|\.zfs|\.stversions|backups\.backupdb"
    ),
    SkipReason.THUMBNAILS: r"@eadir|\.?@__thumb|@transcode|\.thumbnails|__macosx|system volume information|.*\.lrdata",
}
# The library bundles of Photos, iPhoto, Aperture, Lightroom and Capture One, which store a preview of every original.
_PHOTO_LIBRARY_PATTERN = re.compile(r".*\.((migrated)?(photos?|ap)library|lrlibrary|cocatalog)", re.IGNORECASE)
_ORIGINALS_DIRECTORY_NAMES = {"originals", "masters"}
# Matches PARENT/NAME: the trash of an iCloud download, and of a Google Takeout in several languages.
_DELETED_PHOTOS_DIRECTORY_PATTERN = re.compile(
    r".*/recently deleted"
    r"|google\s(photos|foto'?s?|フォト|相册)/"
    r"(trash|bin|papierkorb|corbeille|papelera|cestino|prullenbak|lixeira|kosz|papperskorg|ゴミ箱|回收站)",
    re.IGNORECASE,
)


@dataclass
class FileListing:
    """The result of `list_images`.

    Attributes:
        files: The image paths. Each additional page or frame is a separate entry, with a media fragment.
        metadata_hashes: The `hash_file_metadata` of each entry of `files`.
        errors: The error message for each path that cannot be accessed, such as a broken link.
        skipped: The number of skipped items for each reason. Videos and other non-image files are counted by suffix,
            and everything else by path.
    """

    files: list[str] = field(default_factory=list)
    metadata_hashes: list[bytes | None] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)
    skipped: dict[SkipReason, Counter[str]] = field(default_factory=dict)

    def format_skip_messages(self) -> list[str]:
        """Summarize what was skipped.

        Returns:
            One sentence for each reason that occurred.
        """
        return [_format_skip_message(reason, self.skipped[reason]) for reason in SkipReason if reason in self.skipped]


def _format_skip_message(reason: SkipReason, counts: Counter[str]) -> str:
    singular, plural = reason.value
    description = singular if counts.total() == 1 else plural
    names = [
        repr(name) if count == 1 else f"{name!r} ({count:,})"
        for name, count in counts.most_common(_MAX_NAMES_PER_MESSAGE)
    ]
    continuation = " and others" if len(counts) > _MAX_NAMES_PER_MESSAGE else ""
    return f"Skipped {counts.total():,} {description}: {', '.join(names)}{continuation}."


def to_path_list(paths: PathOrPaths) -> list[str]:
    """Normalize an argument that accepts one path or several.

    Args:
        paths: A path, or an iterable of paths.

    Returns:
        The paths as strings.
    """
    return [os.fspath(paths)] if isinstance(paths, str | os.PathLike) else [os.fspath(path) for path in paths]


def list_images(paths: PathOrPaths) -> FileListing:
    """List images recursively, following symbolic links.

    Args:
        paths: Files and directories. The skip rules do not apply to these paths themselves, only to their contents.

    Returns:
        The images, the errors, and counts of what was skipped.
    """
    walker = _DirectoryWalker()
    for path in to_path_list(paths):
        walker.add_root(path)
    return walker.listing


def expand_directories(images: Iterable[object]) -> list[object]:
    """Replace each directory in a list of example images with the images under it.

    Args:
        images: Image sources and directories.

    Returns:
        The image sources.

    Raises:
        ValueError: A directory is empty or partly inaccessible. Omitting an example would change the concept.
    """
    sources: list[object] = []
    for image in images:
        path = os.fspath(image) if isinstance(image, str | os.PathLike) else ""
        if os.path.isdir(path):  # noqa: PTH112  (pathlib treats "" as the working directory)
            sources += _list_example_directory(path)
            continue
        fragments = list_additional_pages(path).fragments if get_suffix(path) in MULTIPAGE_SUFFIXES else ()
        if fragments:
            unit, name = fragments[0].unit, fragments[0].name
            logger.warning("Only the first %s of %r is read. Select another as in %r", unit, path, name)
        sources.append(image)
    return sources


def _list_example_directory(directory: str) -> list[str]:
    listing = list_images(directory)
    for message in listing.format_skip_messages():
        logger.warning("%s", message)
    if listing.errors:
        raise ValueError(next(iter(listing.errors.values())))
    if not listing.files:
        raise ValueError(f"{directory}: this directory has no images")
    return listing.files


class _DirectoryWalker:
    """A depth-first traversal that fills a `FileListing`. Every search runs it, so it makes one `stat` call a JPEG."""

    def __init__(self) -> None:
        self.listing = FileListing()
        self._visited_real_paths: set[str] = set()

    def add_root(self, path: str) -> None:
        try:
            file_path = parse_media_fragment(path).path
            file_stat = Path(file_path).stat()
        except OSError as error:
            self._record_error(path, error)
        except ValueError as error:
            self.listing.errors[path] = str(error)
        else:
            has_fragment = file_path != path
            if S_ISDIR(file_stat.st_mode) and not has_fragment:
                self._add_tree(path)
            else:
                self._add_image(path, file_stat, expand_pages=S_ISREG(file_stat.st_mode) and not has_fragment)

    def _add_tree(self, root: str) -> None:
        """Traverse with an explicit stack, since directories can nest deeper than the recursion limit."""
        stack = [self._scan_directory(root, os.path.realpath(root))]
        while stack:
            subdirectory = next(stack[-1], None)
            if subdirectory:
                stack.append(self._scan_directory(*subdirectory))
            else:
                stack.pop()

    def _scan_directory(self, directory: str, real_path: str) -> Iterator[tuple[str, str]]:
        """Add the directory's files in order.

        Yields:
            The path and the real path of each subdirectory to enter.
        """
        if real_path in self._visited_real_paths:
            return
        self._visited_real_paths.add(real_path)
        try:
            entries = sorted(os.scandir(directory), key=attrgetter("name"))
        except OSError as error:
            self._record_error(directory, error)
            return
        entries.sort(key=os.DirEntry.is_symlink)  # so that a directory is listed under its real name
        suffixes = [get_suffix(entry.name) for entry in entries]
        has_raw_files = not RAW_SUFFIXES.isdisjoint(suffixes)
        raw_pairs = find_raw_pairs(directory, (entry.name for entry in entries)) if has_raw_files else {}
        deleted_asset_ids = _find_deleted_asset_ids(real_path)

        for entry, suffix in zip(entries, suffixes, strict=True):
            try:
                if entry.is_dir():
                    reason = _get_directory_skip_reason(entry.name, Path(real_path).name)
                    if reason:
                        self._skip_directory(reason, entry.path)
                    elif entry.is_symlink() or entry.is_junction():
                        yield entry.path, os.path.realpath(entry)
                    else:
                        yield entry.path, os.path.join(real_path, entry.name)  # noqa: PTH118
                elif entry.name[0] == ".":
                    self._record_skip(SkipReason.HIDDEN, entry.path)
                elif deleted_asset_ids and _get_asset_id(entry.name) in deleted_asset_ids:
                    self._record_skip(SkipReason.DELETED, entry.path)
                elif entry.name in raw_pairs:
                    self._record_skip(SkipReason.PAIRED_RAW, entry.path)
                else:
                    self._add_if_image(entry, suffix)
            except OSError as error:
                self._record_error(entry.path, error)

    def _add_if_image(self, entry: os.DirEntry[str], suffix: str) -> None:
        file_stat = entry.stat()  # A broken link raises here and is reported, since it may have pointed to images.
        is_regular_file = S_ISREG(file_stat.st_mode)
        if is_regular_file and suffix in get_image_suffixes():
            self._add_image(entry.path, file_stat, expand_pages=suffix in MULTIPAGE_SUFFIXES)
        elif is_regular_file and not _FILE_TYPE_SUFFIX_PATTERN.fullmatch(suffix) and has_image_header(entry.path):
            self._add_image(entry.path, file_stat, expand_pages=True)
        elif suffix != _SIDECAR_SUFFIX:  # A sidecar is an image's metadata, so it is not reported as skipped.
            reason = SkipReason.VIDEO if suffix in _VIDEO_SUFFIXES else SkipReason.NOT_IMAGE
            self._record_skip(reason, suffix or "no suffix")

    def _add_image(self, path: str, file_stat: os.stat_result, expand_pages: bool) -> None:
        self.listing.files.append(path)
        self.listing.metadata_hashes.append(hash_file_metadata(path, file_stat))
        if expand_pages:
            pages = list_additional_pages(path)
            for fragment in pages.fragments:
                self._add_image(fragment.name, file_stat, expand_pages=False)
            if pages.skipped_count:
                self._record_skip(SkipReason.PAGE_LIMIT, path, pages.skipped_count)

    def _skip_directory(self, reason: SkipReason, directory: str) -> None:
        count = _count_images(directory) if reason is SkipReason.DELETED else 1
        if count:
            self._record_skip(reason, directory, count)

    def _record_skip(self, reason: SkipReason, name: str, count: int = 1) -> None:
        self.listing.skipped.setdefault(reason, Counter())[name] += count

    def _record_error(self, path: str, error: OSError) -> None:
        self.listing.errors[path] = f"cannot read {path}: {error.strerror}"


def _count_images(directory: str) -> int:
    image_suffixes = get_image_suffixes()
    return sum(get_suffix(name) in image_suffixes for _, _, file_names in os.walk(directory) for name in file_names)


def _get_directory_skip_reason(name: str, parent_name: str) -> SkipReason | None:
    for reason, pattern in _SYSTEM_DIRECTORY_PATTERNS.items():
        if re.fullmatch(pattern, name, re.IGNORECASE):
            return reason
    if _DELETED_PHOTOS_DIRECTORY_PATTERN.fullmatch(f"{parent_name}/{name}"):
        return SkipReason.DELETED
    if _PHOTO_LIBRARY_PATTERN.fullmatch(parent_name) and name.lower() not in _ORIGINALS_DIRECTORY_NAMES:
        return SkipReason.THUMBNAILS
    return SkipReason.HIDDEN if name.startswith(".") else None


@cache
def get_image_suffixes() -> frozenset[str]:
    """Return the file extensions that identify an image.

    Returns:
        Lowercase extensions with their dots.
    """
    pillow_formats = Image.registered_extensions()  # This call also loads the plugins that fill `Image.OPEN`.
    image_formats = Image.OPEN.keys() - _NON_IMAGE_PILLOW_FORMATS
    pillow_suffixes = {suffix for suffix, image_format in pillow_formats.items() if image_format in image_formats}
    return RAW_SUFFIXES | _UNREGISTERED_IMAGE_SUFFIXES | pillow_suffixes


def list_visible_entries(directory: Path) -> list[Path]:
    """List a directory without its hidden entries and the subdirectories that `list_images` skips.

    Args:
        directory: The directory.

    Returns:
        The sorted paths of its files and subdirectories.
    """
    entries = []
    for path in directory.iterdir():
        is_hidden = path.name.startswith(".")
        if not is_hidden and not (path.is_dir() and _get_directory_skip_reason(path.name, directory.name)):
            entries.append(path)
    return sorted(entries)


def list_image_files(directory: Path) -> list[Path]:
    """List the files with an image extension, without recursion.

    Args:
        directory: The directory.

    Returns:
        The sorted paths.
    """
    entries = list_visible_entries(directory)
    return [path for path in entries if get_suffix(path.name) in get_image_suffixes() and path.is_file()]


def list_distinct_images(directory: Path) -> list[Path]:
    """List the image files without the raw file of each RAW+JPEG pair, and without recursion.

    Args:
        directory: The directory.

    Returns:
        The sorted paths.
    """
    paths = list_image_files(directory)
    raw_pairs = find_raw_pairs(directory, (path.name for path in paths))
    return [path for path in paths if path.name not in raw_pairs]


def find_managed_library(path: Path) -> Path | None:
    """Find the photo application's library bundle that contains a path, after resolving links.

    Args:
        path: A file or directory, which need not exist.

    Returns:
        The bundle, such as `Photos Library.photoslibrary`, or `None`.
    """
    real_path = path.resolve()
    for directory in (real_path, *real_path.parents):
        if _PHOTO_LIBRARY_PATTERN.fullmatch(directory.name):
            return directory
    return None


def is_deleted_photo(path: Path) -> bool:
    """Check whether `list_images` would skip a file as deleted when it lists an enclosing directory.

    Args:
        path: An image file.

    Returns:
        Whether it is in a trash directory, or an Apple Photos library marks it as deleted.
    """
    reasons = {_get_directory_skip_reason(directory.name, directory.parent.name) for directory in path.parents}
    is_deleted_asset = _get_asset_id(path.name) in _find_deleted_asset_ids(path.parent)
    return is_deleted_asset or not reasons.isdisjoint({SkipReason.TRASH, SkipReason.DELETED})


def _find_deleted_asset_ids(directory: str | Path) -> frozenset[str]:
    """Return the UUIDs of deleted assets, if `directory` is `NAME.photoslibrary/originals/X`.

    Apple Photos keeps the file of a deleted asset among the originals for 30 days.
    """
    originals_directory = Path(directory).parent
    if originals_directory.name != "originals" or originals_directory.parent.suffix != ".photoslibrary":
        return frozenset()
    database_path = originals_directory.parent / "database/Photos.sqlite"
    if not database_path.exists():
        return frozenset()
    return _query_deleted_asset_ids(database_path, hash_file_metadata(database_path))


def _get_asset_id(file_name: str) -> str:
    """Return the UUID in the name of an Apple Photos original, such as `UUID.jpeg` or `UUID_4.raf`."""
    return file_name.partition(".")[0].partition("_")[0]


@lru_cache(4)
def _query_deleted_asset_ids(database_path: Path, _metadata_hash: bytes | None) -> frozenset[str]:
    # Without `immutable`, SQLite creates lock and journal files inside the library.
    uri = f"{database_path.absolute().as_uri()}?immutable=1"
    try:
        with closing(sqlite3.connect(uri, uri=True)) as database:
            return frozenset(uuid for (uuid,) in database.execute("SELECT ZUUID FROM ZASSET WHERE ZTRASHEDSTATE = 1"))
    except sqlite3.Error as error:
        logger.warning("Cannot read %s (%s), so deleted photographs are searched too", database_path, error)
        return frozenset()

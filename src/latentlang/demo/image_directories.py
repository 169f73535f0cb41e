"""The directories whose images the web app serves: a read-only directory, or a directory of uploads."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from pathvalidate import sanitize_filename
from xxhash import xxh3_128_digest

from latentlang.image_io.discovery import list_images
from latentlang.image_io.loading import load_image
from latentlang.image_io.sources import parse_media_fragment
from latentlang.utils.exceptions import ImageReadError
from latentlang.utils.manifest import stage_files

_VISIBLE_FILE_PATTERN = "[!.]*"


def escape_undecodable_bytes(text: str) -> str:
    """Make a file name safe to serialize as JSON.

    Args:
        text: A file name, or a message that contains one. Surrogates in it represent bytes that are not UTF-8.

    Returns:
        The text with a backslash escape for each such byte.
    """
    return os.fsencode(text).decode(errors="backslashreplace")


def _get_path_prefix(directory: Path) -> str:
    """Return the directory's path with exactly one trailing separator."""
    return os.path.join(directory, "")  # noqa: PTH118


@dataclass
class ImageDirectoryListing:
    """The result of scanning a directory for images.

    Attributes:
        files: The absolute paths of the images.
        notes: Messages about the files that were skipped.
    """

    files: list[str]
    notes: list[str]


class ImageDirectory:
    """A directory tree of images, which the web app never adds to or deletes from.

    Args:
        root: The top directory.
    """

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()

    def list_files(self) -> ImageDirectoryListing:
        """Scan the tree, skipping symbolic links whose target is outside `root`.

        Returns:
            The image files, with a multi-page file listed once.
        """
        listing = list_images(self.root)
        prefix = _get_path_prefix(self.root)
        files = dict.fromkeys(parse_media_fragment(name).path for name in listing.files)
        contained_files = [file for file in files if os.path.realpath(file).startswith(prefix)]
        notes = [*listing.errors.values(), *listing.format_skip_messages()]
        external_count = len(files) - len(contained_files)
        if external_count:
            notes.append(f"Skipped links to images outside the directory: {external_count:,}.")
        return ImageDirectoryListing(contained_files, notes)

    def strip_root(self, text: str) -> str:
        """Remove `root` from the paths in a text.

        Args:
            text: A path, or a message that contains paths.

        Returns:
            The text with those paths made relative.
        """
        return text.replace(_get_path_prefix(self.root), "")


class UploadDirectory:
    """A content-addressed store of uploaded images. Each is saved as `DIGEST/ORIGINAL_NAME`.

    Args:
        root: The store's directory, which is created by the first upload.
    """

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()

    def list_files(self) -> ImageDirectoryListing:
        """List the uploads.

        Returns:
            The image files, sorted by digest.
        """
        files = sorted(map(str, self.root.glob(f"*/{_VISIBLE_FILE_PATTERN}")))
        return ImageDirectoryListing(files, notes=[])

    def strip_root(self, text: str) -> str:
        """Remove `root` and the digest directory from the first upload path in a text.

        Args:
            text: A path, or a message that contains one.

        Returns:
            The text with that path reduced to the upload's original name.
        """
        head, prefix, tail = text.partition(_get_path_prefix(self.root))
        if not prefix:
            return text
        _digest, _, remainder = tail.partition(os.sep)
        return head + remainder

    def find_file(self, digest: bytes) -> str | None:
        """Look up an upload by its content.

        Args:
            digest: The hash that `add_file` returned.

        Returns:
            The file's path, or None if there is no such upload.
        """
        files = (self.root / digest.hex()).glob(_VISIBLE_FILE_PATTERN)
        return next(map(str, files), None)

    def add_file(self, name: str, content: bytes) -> bytes:
        """Store an image, unless one with the same content is already stored.

        Args:
            name: The original file name, which is sanitized.
            content: The encoded image.

        Returns:
            The 128-bit hash of `content`.

        Raises:
            ValueError: If `content` cannot be decoded as an image.
        """
        file_name = sanitize_filename(name, "_").lstrip(".") or "image"
        try:
            load_image(content, size=1)
        except ImageReadError as error:
            raise ValueError(f"{file_name} was left out: {error.reason}. Try a JPEG or PNG copy of it.") from None
        digest = xxh3_128_digest(content)
        if not self.find_file(digest):
            with stage_files(self.root / digest.hex()) as staging_directory:
                (staging_directory / file_name).write_bytes(content)
        return digest

    def remove_file(self, file: str) -> None:
        """Delete an upload with its digest directory.

        Args:
            file: The upload's path, optionally with a page or frame fragment.
        """
        shutil.rmtree(Path(parse_media_fragment(file).path).parent)

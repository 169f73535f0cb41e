"""Discovery of image classes that are stored as one directory per class.

Three documented layouts differ in how they treat nesting:

- Training (`find_class_directories`): a class is a subdirectory that directly contains images.
- Studies (`list_images_by_class`): a class is a directory at any depth, identified by its own name.
- `--classes` (`read_examples_by_class`): a class is any subdirectory, even an empty one, with all images below it.
"""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Collection
from pathlib import Path
from unicodedata import normalize

from latentlang.image_io.boxes import split_image_and_box
from latentlang.image_io.discovery import (
    SkipReason,
    list_distinct_images,
    list_image_files,
    list_images,
    list_visible_entries,
)
from latentlang.image_io.sources import ImageSource
from latentlang.utils.validation import add_error_context

from .dataset_loading import parse_split_name, sort_split_names

logger = logging.getLogger(__name__)

NO_SPLIT = ""  # the split name of classes that are not yet assigned to a split
_BOXES_FILE_NAME = "boxes.txt"
_MAX_LOGGED_DIRECTORIES = 20


def _list_subdirectories(directory: Path) -> list[Path]:
    return [path for path in list_visible_entries(directory) if path.is_dir()]


def list_split_directories(root: Path) -> list[tuple[str, Path]]:
    """List the subdirectories that are named after a split.

    Args:
        root: The directory of a dataset.

    Returns:
        The canonical split name and the path of each, sorted by path. `val` and `dev` yield the same name.
    """
    named_directories = [(parse_split_name(path.name), path) for path in _list_subdirectories(root)]
    return [(split_name, path) for split_name, path in named_directories if split_name]


def _list_image_subdirectories(directory: Path) -> list[Path]:
    return [path for path in _list_subdirectories(directory) if list_image_files(path)]


def find_class_directories(root: Path) -> dict[str, list[Path]]:
    """Find the subdirectories that directly contain images, in `root` or in its split directories.

    Args:
        root: The directory of a dataset.

    Returns:
        The class directories by split name, or under `NO_SPLIT` if no split directory has any. Empty if none exist.
    """
    split_directories = dict(list_split_directories(root))
    directories_by_split = {}
    for split_name in sort_split_names(split_directories):
        if class_directories := _list_image_subdirectories(split_directories[split_name]):
            directories_by_split[split_name] = class_directories
    if directories_by_split:
        return directories_by_split
    class_directories = _list_image_subdirectories(root)
    return {NO_SPLIT: class_directories} if class_directories else {}


def _log_unread_directories(directories: list[Path]) -> None:
    paths = ", ".join(map(str, directories[:_MAX_LOGGED_DIRECTORIES]))
    logger.warning("Images outside a class directory are not read: see %s", paths)


def warn_about_unread_images(root: Path, class_directories: Collection[Path]) -> None:
    """Log the directories that contain images but are above or below the class directories.

    Args:
        root: The directory of a dataset.
        class_directories: The directories whose images are read.
    """
    unread_directories = []
    queue = [root]
    for directory in queue:
        if directory not in class_directories and list_image_files(directory):
            unread_directories.append(directory)
        queue += [path for path in _list_subdirectories(directory) if not path.is_symlink()]
    if unread_directories:
        _log_unread_directories(unread_directories)


def list_images_by_class(directory: Path) -> dict[str, list[Path]]:
    """List the images of every directory below `directory`, merging directories that have the same name.

    Args:
        directory: The root, which is not itself a class.

    Returns:
        The image files by the name of their parent directory.
    """
    files_by_class: dict[str, list[Path]] = defaultdict(list)
    for subdirectory in _list_subdirectories(directory):
        files_by_class[subdirectory.name] += list_distinct_images(subdirectory)
        for class_name, files in list_images_by_class(subdirectory).items():
            files_by_class[class_name] += files
    return {class_name: files for class_name, files in files_by_class.items() if files}


def read_examples_by_class(root: Path) -> dict[str, list[ImageSource]]:
    """Read each subdirectory as the examples of one class.

    Args:
        root: A directory with one subdirectory per class. A subdirectory may be empty, or contain a `boxes.txt`.

    Returns:
        The examples by class name. An image that `boxes.txt` lists is replaced by one example for each of its boxes.
    """
    class_directories = _list_subdirectories(root)
    if not class_directories:
        raise ValueError(f"{root}: found no subdirectories. Create one for each class, with any examples inside it")
    if list_image_files(root):
        _log_unread_directories([root])
    return {directory.name: _read_class_examples(directory) for directory in class_directories}


def _read_class_examples(directory: Path) -> list[ImageSource]:
    listing = list_images(directory)
    if listing.errors:
        raise ValueError(next(iter(listing.errors.values())))
    boxes_by_file = {}
    boxes_path = directory / _BOXES_FILE_NAME
    if boxes_path.is_file():
        boxes_by_file = _read_boxes_file(boxes_path, listing.files)
        # The file has been read, so it must not be reported as skipped.
        listing.skipped[SkipReason.NOT_IMAGE] -= Counter([boxes_path.suffix])
        listing.skipped = {reason: counts for reason, counts in listing.skipped.items() if counts}
    for message in listing.format_skip_messages():
        logger.warning("%s", message)
    return [example for file in listing.files for example in boxes_by_file.get(file, [file])]


def _read_boxes_file(path: Path, image_files: list[str]) -> dict[str, list[ImageSource]]:
    """Return the box examples of each image file, from lines such as `a.jpg#xywh=percent:10,20,30,40`."""
    file_by_normalized_path = {normalize("NFC", file): file for file in image_files}
    with add_error_context(str(path)):
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    boxes_by_file: dict[str, list[ImageSource]] = {}
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        with add_error_context(f"{path}, line {line_number}"):
            file_name, _, fragment = line.strip().rpartition("#")
            file = file_by_normalized_path.get(normalize("NFC", os.fspath(path.parent / file_name)))
            if file is None or "xywh=" not in fragment:
                raise ValueError("expected an image of this directory and a box, as in a.jpg#xywh=percent:10,20,30,40")
            image, box = split_image_and_box(f"{file}#{fragment}")
        boxes_by_file.setdefault(str(image), []).append({"image": image, "box": box})
    return boxes_by_file

"""Detection of RAW+JPEG pairs.

File names only suggest a pair, since two cameras can give the same number to different images. A candidate pair is
confirmed by its capture times or its pixels.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from itertools import compress, product
from pathlib import Path

from PIL import Image, ImageChops, ImageStat

from latentlang.utils.caching import KeyValueCache, get_cache_directory
from latentlang.utils.hashing import hash_file_metadata

from .formats import RAW_SUFFIXES, get_suffix
from .metadata import read_embedded_metadata

_PROCESSED_SUFFIXES = {".jpg", ".jpeg", ".heic", ".heif", ".hif"}
# Apple Photos and Pixel phones append different strings to the stems of the two files of one capture.
_STEM_ENDING_PATTERN = re.compile(r"(?<=-[0-9a-f]{12})_4$|\.raw-0\d(\.mp)?\.(cover|original)$")
_CAPTURE_TIME_KEY = "Exif.Photo.DateTimeOriginal"
_THUMBNAIL_SIZE = 16
_MAX_MEAN_DIFFERENCE = 8  # out of 255, between two thumbnails of one capture
_SAME, _DIFFERENT = b"1", b"0"


def get_capture_name(file_name: str) -> str:
    """Return the part of a file name that all the files of one capture share.

    Args:
        file_name: The name of a raw or processed image.

    Returns:
        The case-folded stem, without any ending that distinguishes the raw file.
    """
    return _STEM_ENDING_PATTERN.sub("", file_name.rpartition(".")[0].casefold())


def find_raw_pairs(directory: str | Path, file_names: Iterable[str]) -> dict[str, str]:
    """Find the raw files that have a JPEG or HEIC of the same capture.

    Args:
        directory: The directory that contains the files.
        file_names: The names of the files to consider.

    Returns:
        The name of the JPEG or HEIC, by the name of each paired raw file.
    """
    names_by_capture = defaultdict(list)
    for name in sorted(file_names):
        names_by_capture[get_capture_name(name)].append(name)
    candidates: list[tuple[str, str]] = []
    for names in names_by_capture.values():
        raw_names = [name for name in names if get_suffix(name) in RAW_SUFFIXES]
        processed_names = [name for name in names if get_suffix(name) in _PROCESSED_SUFFIXES]
        candidates += product(raw_names, processed_names)

    prefix = os.path.join(directory, "")  # noqa: PTH118  (pathlib would double the time of a cached listing)
    matches = _compare_pairs([(prefix + raw_name, prefix + name) for raw_name, name in candidates])
    pairs: dict[str, str] = {}
    for raw_name, processed_name in compress(candidates, matches):
        pairs.setdefault(raw_name, processed_name)
    return pairs


def is_same_capture(first_path: Path, second_path: Path) -> bool:
    """Compare two files by their EXIF capture times and, unless those are equal, by their pixels.

    Args:
        first_path: An image file.
        second_path: An image file with the same capture name.

    Returns:
        Whether they show the same image. A file that cannot be decoded is no evidence of a difference, and gives True.
    """
    return _compare_pairs([(os.fspath(first_path), os.fspath(second_path))])[0]


def _compare_pairs(path_pairs: list[tuple[str, str]]) -> list[bool]:
    """Return `is_same_capture` for each pair. Results are cached on disk, by the metadata hashes of both files."""
    keys = [b"".join(hash_file_metadata(path) or b"missing" for path in path_pair) for path_pair in path_pairs]
    pair_cache = _get_pair_cache(get_cache_directory("features", create=False))
    cached_results = pair_cache.get_many(keys)
    new_results = {}
    for key, path_pair in zip(keys, path_pairs, strict=True):
        if key not in cached_results:
            with suppress(ValueError):  # not cached, since a read error may be transient
                new_results[key] = _SAME if _compare_files(*path_pair) else _DIFFERENT
    pair_cache.set_many(new_results)
    results = cached_results | new_results
    return [results.get(key) != _DIFFERENT for key in keys]


@cache
def _get_pair_cache(_cache_directory: Path) -> KeyValueCache:
    """Return one instance for each cache directory, so that an unwritable one is reported once."""
    return KeyValueCache("raw-pairs.sqlite")


def _compare_files(first_path: str, second_path: str) -> bool:
    capture_time = _read_capture_time(first_path)
    if capture_time and capture_time == _read_capture_time(second_path):
        return True
    difference = ImageChops.difference(_read_thumbnail(first_path), _read_thumbnail(second_path))
    return max(ImageStat.Stat(difference).mean) <= _MAX_MEAN_DIFFERENCE


def _read_capture_time(path: str) -> str | None:
    try:
        capture_time = read_embedded_metadata(path, {_CAPTURE_TIME_KEY}).fields[_CAPTURE_TIME_KEY][0]
    except KeyError, ValueError:
        return None
    return capture_time if capture_time.strip("0: ") else None  # A camera whose clock is unset writes zeros.


def _read_thumbnail(path: str) -> Image.Image:
    from .loading import load_image

    image = load_image(path, size=_THUMBNAIL_SIZE)
    return image.resize((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), Image.Resampling.BOX)

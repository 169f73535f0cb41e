"""The SHINRA2020-ML task: conversion of its label lists, Wikipedia dumps and ZIM images, and its submission format."""

import gzip
import html
import json
import logging
import posixpath
import re
import shutil
import sys
import zlib
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import ExitStack
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock
from tqdm.auto import tqdm

from latentlang.utils.caching import get_cache_directory
from latentlang.utils.hashing import hash_file_set_metadata
from latentlang.utils.import_utils import import_optional_module
from latentlang.utils.manifest import FileKind, check_overwrite, stage_files

from .splits import SPLIT_BY_DECILE

logger = logging.getLogger(__name__)

SHINRA_FEATURES = datasets.Features(
    id=datasets.Value("string"),
    title=datasets.Value("string"),
    text=datasets.Value("string"),
    images=datasets.List(datasets.Image()),
    label=datasets.List(datasets.Value("string")),
)
_MAX_LINE_BYTES = 2**26
_WRITE_BATCH_SIZE = 500
_MAX_IMAGES_PER_PAGE = 4
_MAX_IMAGE_BYTES = 2**26
_RASTER_MIME_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
# A file name in wiki markup follows "File:" in any language, "=" in an infobox, or a newline in a gallery.
_FILE_LINK_PATTERN = re.compile(
    r"(?<![^:=|\n])[ ]*([^:=|\n\[\]{}<>/]{1,240}\.(?:jpe?g|png|gif|svg|webp|tiff?))\s*(?=[|\]}\n]|$)", re.IGNORECASE
)
_IMAGE_TAG_PATTERN = re.compile(r"<img[^>]*?\ssrc=\"([^\"]+)\"")


def build_shinra(
    labels_path: Path,
    pages_path: Path,
    output_directory: Path,
    zim_path: Path | None = None,
    sample_size: int | None = None,
    seed: int = 0,
) -> dict[str, int]:
    """Join labels with their pages, and write them as Parquet splits of 80/10/10. The pages are streamed.

    Args:
        labels_path: The task's `LANG_ENEW_LIST.json`, optionally gzipped.
        pages_path: The CirrusSearch content dump, optionally gzipped.
        output_directory: The directory for `train.parquet`, `validation.parquet` and `test.parquet`.
        zim_path: A ZIM archive from which to add each page's images.
        sample_size: The number of labeled pages to sample. By default, all of them.
        seed: The seed for sampling and splitting.

    Returns:
        The row count of each non-empty split.
    """
    if sample_size is not None and sample_size < len(SPLIT_BY_DECILE):
        raise ValueError(f"--sample must be {len(SPLIT_BY_DECILE)} or more, not {sample_size}")
    output_paths = {output_directory / f"{split_name}.parquet" for split_name in SPLIT_BY_DECILE}
    check_overwrite(output_paths, FileKind.SHINRA_DATASET)
    labels_by_page = _read_page_labels(labels_path)
    image_reader = _ZimImageReader(zim_path) if zim_path else None
    page_ids = np.random.default_rng(seed).permutation(sorted(labels_by_page))[:sample_size].tolist()
    split_by_pending_page = {
        page_id: SPLIT_BY_DECILE[index % len(SPLIT_BY_DECILE)] for index, page_id in enumerate(page_ids)
    }

    def generate_rows() -> Iterator[tuple[str, dict[str, Any]]]:
        for page_id, page in _iter_pages(pages_path, split_by_pending_page):
            title = page.get("title") or ""
            images = image_reader.read_page_images(title, page.get("source_text") or "") if image_reader else []
            row = {
                "id": page_id,
                "title": title,
                "text": page.get("text") or "",
                "images": [{"bytes": image} for image in images],
                "label": labels_by_page[page_id],
            }
            yield split_by_pending_page.pop(page_id), row

    with stage_files(
        output_directory, FileKind.SHINRA_DATASET, marker_name="train.parquet", stale_paths=output_paths
    ) as staging_directory:
        row_counts = _write_split_files(staging_directory, generate_rows())
        if not row_counts:
            raise ValueError(f"{pages_path}: it has none of the pages that {labels_path} labels")
    if missing_page_ids := split_by_pending_page.keys():
        logger.warning(
            "%d labeled pages are not in %s, such as page %s", len(missing_page_ids), pages_path, min(missing_page_ids)
        )
    return {split_name: row_counts[split_name] for split_name in SPLIT_BY_DECILE if split_name in row_counts}


def build_cached_shinra(directory: Path) -> Path | None:
    """Convert a directory of SHINRA files into the cache, unless an earlier call has done so.

    Args:
        directory: Any path. A SHINRA directory has one language's label list and dump, and optionally a ZIM archive.

    Returns:
        The cache directory with the Parquet splits, or `None` if `directory` has no label list.
    """
    label_paths = sorted(directory.glob("*_ENEW_LIST.json*"))
    if not label_paths:
        return None
    dump_paths = sorted(directory.glob("*cirrussearch-content.json*"))
    zim_paths = sorted(directory.glob("*.zim"))
    if len(label_paths) != 1 or len(dump_paths) != 1 or len(zim_paths) > 1:
        raise ValueError(
            f"{directory}: expected one label list and one dump. To choose files, use: latentlang data shinra"
        )
    cache_key = hash_file_set_metadata(path.resolve() for path in label_paths + dump_paths + zim_paths)
    output_directory = get_cache_directory("shinra") / cache_key
    with FileLock(f"{output_directory}.lock"):
        if not (output_directory / "train.parquet").exists():
            shutil.rmtree(output_directory, ignore_errors=True)
            build_shinra(label_paths[0], dump_paths[0], output_directory, zim_paths[0] if zim_paths else None)
    return output_directory


def format_shinra_submission(prediction: Mapping[str, Any], title: str, language: str) -> dict[str, Any]:
    """Convert a prediction to the task's submission format.

    Args:
        prediction: A document's `id`, `label` and `score`. The last two are lists for a multi-label model.
        title: The title of the page.
        language: The language code of the Wikipedia edition.

    Returns:
        One JSON object of the submission file.
    """
    labels, scores = prediction["label"], prediction["score"]
    if not isinstance(labels, list):
        labels, scores = [labels], [scores]
    entities = [
        {"ENE_id": label, "prob": score} for label, score in zip(labels, scores, strict=True) if label is not None
    ]
    return {"pageid": str(prediction["id"]), "title": title, "lang": language, "ENEs": entities}


def _iter_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yield the number and content of each non-blank line of a file that may be gzipped."""
    line_number = 0
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            while line := file.readline(_MAX_LINE_BYTES):
                line_number += 1
                if len(line) == _MAX_LINE_BYTES:
                    raise ValueError(f"{path}, row {line_number}: the line exceeds the limit of 64 MiB")
                if not line.isspace():
                    yield line_number, line
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path}, row {line_number + 1}: the file is corrupt or truncated ({error})") from None


def _read_page_labels(path: Path) -> dict[str, list[str]]:
    """Return the labels by page id. A page that is listed several times gets the union of its labels."""
    labels_by_page: dict[str, list[str]] = {}
    for line_number, line in _iter_lines(path):
        try:
            row = json.loads(line, parse_float=str)
            page_id = str(row["pageid"])
            labels = [str(entity["ENE_id"]) for entity in row["ENEs"]]
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path}, row {line_number}: expected JSON with pageid and ENEs ({error!r})") from None
        if labels:
            labels_by_page[page_id] = list(dict.fromkeys(labels_by_page.get(page_id, []) + labels))
    return labels_by_page


def _iter_pages(path: Path, page_ids: Container[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the id and content of each page in `page_ids`, from a dump that alternates index and content lines."""
    lines = _iter_lines(path)
    for line_number, index_line in tqdm(lines, "Reading pages", delay=2, disable=None):
        try:
            page_id = str(json.loads(index_line)["index"]["_id"])
            line_number, content_line = next(lines)
            if page_id in page_ids:  # parsing the other pages would dominate the running time
                yield page_id, dict(json.loads(content_line))
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError, StopIteration) as error:
            raise ValueError(f"{path}, row {line_number}: expected an index line and then a page ({error!r})") from None


def _write_split_files(directory: Path, rows: Iterable[tuple[str, dict[str, Any]]]) -> Counter[str]:
    """Return the row count of each split, after writing the pairs of a split name and a row to `SPLIT.parquet`."""
    schema = SHINRA_FEATURES.arrow_schema
    row_counts: Counter[str] = Counter()
    writers: dict[str, pq.ParquetWriter] = {}
    buffers: dict[str, list[dict[str, Any]]] = {}

    def flush_buffer(split_name: str) -> None:
        writers[split_name].write_table(pa.Table.from_pylist(buffers[split_name], schema))
        buffers[split_name].clear()

    with ExitStack() as stack:
        for split_name, row in rows:
            if split_name not in writers:
                writers[split_name] = stack.enter_context(pq.ParquetWriter(directory / f"{split_name}.parquet", schema))
                buffers[split_name] = []
            buffers[split_name].append(row)
            row_counts[split_name] += 1
            if len(buffers[split_name]) == _WRITE_BATCH_SIZE:
                flush_buffer(split_name)
        for split_name in writers:
            flush_buffer(split_name)
    return row_counts


class _ZimImageReader:
    """Reads the images of Wikipedia pages from a ZIM archive."""

    def __init__(self, path: Path) -> None:
        if sys.version_info >= (3, 15) and not find_spec("libzim"):
            raise ImportError(
                f"{path}: ZIM archives need libzim, which has no build for Python 3.15 or later. "
                "Omit the archive, or use Python 3.14 and `pip install '.[zim]'`"
            )
        reader_module = import_optional_module("libzim.reader", "libzim", "zim")
        try:
            self._archive = reader_module.Archive(path)
        except RuntimeError as error:
            raise ValueError(f"{path}: cannot read this as a ZIM archive ({error})") from None

    def read_page_images(self, title: str, source_text: str) -> list[bytes]:
        """Read the images that a page's markup links to, or else those of the archive's own copy of the page.

        Recent archives store an image under a hash, which only their own HTML page contains.

        Args:
            title: The title of the page.
            source_text: Its wiki markup.

        Returns:
            Up to four encoded raster images.
        """
        linked_paths = chain.from_iterable(map(_list_archive_paths, _FILE_LINK_PATTERN.findall(source_text)))
        return self._read_images(linked_paths) or self._read_images(self._iter_html_image_paths(title))

    def _read_images(self, paths: Iterable[str]) -> list[bytes]:
        image_by_path: dict[str, bytes] = {}
        for path in paths:
            item = self._get_item(path)
            if item and item.mimetype in _RASTER_MIME_TYPES and item.size <= _MAX_IMAGE_BYTES:
                image_by_path[item.path] = bytes(item.content)
                if len(image_by_path) == _MAX_IMAGES_PER_PAGE:
                    break
        return list(image_by_path.values())

    def _get_item(self, path: str) -> Any:
        """Return the item at `path` after following redirects, or `None`."""
        return self._archive.get_entry_by_path(path).get_item() if self._archive.has_entry_by_path(path) else None

    def _iter_html_image_paths(self, title: str) -> Iterator[str]:
        name = title.replace(" ", "_")
        page = self._get_item(f"A/{name}.html") or self._get_item(f"A/{name}") or self._get_item(name)
        if not page:
            return
        for url in _IMAGE_TAG_PATTERN.findall(bytes(page.content).decode(errors="replace")):
            relative_path = unquote(html.unescape(url))
            yield posixpath.normpath(posixpath.join(posixpath.dirname(page.path), relative_path))


def _list_archive_paths(file_link: str) -> list[str]:
    """Return the paths of a linked file in archives of different years. SVG is stored as PNG, and recently as WebP."""
    name = unquote(file_link).strip().replace(" ", "_")
    name = name[:1].upper() + name[1:]
    if name.lower().endswith(".svg"):
        name += ".png"
    return [f"{prefix}{name}{suffix}" for prefix in ("I/m/", "I/") for suffix in ("", ".webp")]

"""Benchmark cases for searching photographs, with baselines from transformers and scikit-learn."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, cycle
from pathlib import Path
from typing import Any
from uuid import uuid4

import inputs
import numpy as np
from sklearn.neighbors import NearestNeighbors
from synthetic_library import SUBJECT_COUNT, build_cached_library
from workloads import BenchmarkCase, Workload, create_median_time_workload, prepare_command, use_empty_cache

import latentlang
from latentlang.image_io.loading import hash_image
from latentlang.image_io.transforms import ImageTransform

TOP_K = 50
AVX2_ENVIRONMENT = {"ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
QUERY_PHRASES = ("a dog", "a car", "a house", "a table", "a ball", "a horse")

type SearchFunction = Callable[[np.ndarray, int], Any]  # takes the query vectors and the number of results


def _prepare_encoding(implementation: str, precision: str, environment: dict[str, str], size: int) -> Workload:
    script = Path(__file__).with_name("time_encoding.py")
    command = [sys.executable, str(script), implementation, precision, str(inputs.build_camera_jpegs(size))]
    return use_empty_cache(lambda: float(subprocess.check_output(command, env=os.environ | environment)))


def _prepare_decoding(build_images: Callable[[int], Path], size: int) -> Workload:
    """Time hashing, decoding and resizing. The encoder's time does not depend on the file format."""
    warmup_file, *files = sorted(build_images(size).iterdir())
    transform = ImageTransform(224, fit="stretch")
    transform(warmup_file)
    return lambda: [(hash_image(file), transform(file)) for file in files]


def _generate_support_slices() -> Iterator[slice]:
    """Yield the rows of four images of each subject in turn."""
    for subject in count():
        yield slice(subject, subject + 4 * SUBJECT_COUNT, SUBJECT_COUNT)


def _make_uncached_phrase(phrase: str) -> str:
    return f"{phrase} {uuid4().int % 10**6}"


def _prepare_search(request_type: str, top_k: int | None, repeat_count: int, size: int) -> Workload:
    """Time fitting a new concept and searching for it, in an open library."""
    library = latentlang.Library(build_cached_library(size))
    requests: Iterator[dict[str, Any]]
    if request_type == "words":
        requests = ({"description": _make_uncached_phrase(phrase)} for phrase in cycle(QUERY_PHRASES))
    else:
        requests = ({"support": library.queries[rows]} for rows in _generate_support_slices())
    return create_median_time_workload(lambda: library.search(library.teach(**next(requests)), top_k), repeat_count)


def _prepare_multiclass_fit(size: int) -> Workload:
    """Time fitting 100 classes to `size` labels, in an open library."""
    library = latentlang.Library(build_cached_library(5 * size // 2))
    classes = {f"class {subject}": library.queries[subject::SUBJECT_COUNT] for subject in range(100)}
    return create_median_time_workload(partial(library.teach, classes=classes), 1)


def _build_sklearn_index(embeddings: np.ndarray) -> SearchFunction:
    """Return the search that is FiftyOne's default."""
    return NearestNeighbors(metric="cosine").fit(embeddings).kneighbors


def _build_faiss_index(embeddings: np.ndarray) -> SearchFunction:
    import faiss  # its OpenMP runtime must not be loaded in the other cases

    index = faiss.IndexFlatIP(embeddings.shape[1])
    index.add(embeddings)
    return index.search


def _prepare_cosine_search(build_index: Callable[[np.ndarray], SearchFunction], size: int) -> Workload:
    """Time finding the nearest neighbours of the mean example, among float32 global embeddings in memory."""
    embeddings = latentlang.Library(build_cached_library(size)).get_embeddings().numpy()
    search = build_index(embeddings)
    support_slices = _generate_support_slices()
    return create_median_time_workload(lambda: search(embeddings[next(support_slices)].mean(0)[None], TOP_K), 9)


def _prepare_find_command(size: int) -> Workload:
    description = _make_uncached_phrase("a dog")
    return prepare_command("find", *build_cached_library(size), "--description", description, "--top", 3)


def _prepare_imports(_size: int) -> Workload:
    """Time all that `find` imports before it loads a model."""
    return partial(subprocess.run, [sys.executable, "-c", "from latentlang import find"], check=True)


def _prepare_set_comparison(size: int) -> Workload:
    """Time `describe`, including loading the model. A tenth of the subjects occur only in the first set."""
    files = [str(file) for directory in build_cached_library(4 * size) for file in sorted(directory.iterdir())]
    negatives = [file for index, file in enumerate(files[size:], size) if index % SUBJECT_COUNT >= SUBJECT_COUNT // 10]
    return partial(latentlang.describe, files[:size], negatives=negatives[:size])


def generate_photo_cases() -> Iterator[BenchmarkCase]:
    encoding_arguments = {
        "first search": ("latentlang", "auto", {}),
        "plain loop": ("transformers", "float32", {}),
        "plain loop in bf16": ("transformers", "bfloat16", {}),
        "first search, AVX2 alone": ("latentlang", "int8", AVX2_ENVIRONMENT),
        "plain loop, AVX2 alone": ("transformers", "float32", AVX2_ENVIRONMENT),
    }
    for name, arguments in encoding_arguments.items():
        yield BenchmarkCase(f"photos: {name}", "command", "JPEGs of 12 MP", 4, partial(_prepare_encoding, *arguments))
    for name, build_images in {"JPEGs": inputs.build_camera_jpegs, "raw files": inputs.build_raw_files}.items():
        prepare_decoding = partial(_prepare_decoding, build_images)
        yield BenchmarkCase(f"photos: read {name}", "Python", "files of 12 MP", 4, prepare_decoding)

    make_library_case = partial(BenchmarkCase, interface="Python", unit="images", include_mapped_memory=False)
    search_preparers: dict[str, Callable[[int], Workload]] = {
        "open a library": lambda size: partial(latentlang.Library, build_cached_library(size)),
        "the best 50, from examples": partial(_prepare_search, "examples", TOP_K, 9),
        "the best 50, by scikit-learn": partial(_prepare_cosine_search, _build_sklearn_index),
        "the best 50, by faiss": partial(_prepare_cosine_search, _build_faiss_index),
        "every answer, from examples": partial(_prepare_search, "examples", None, 5),
        "every answer, from words": partial(_prepare_search, "words", None, 5),
    }
    for name, prepare in search_preparers.items():
        yield make_library_case(f"photos: {name}", base_size=10_000, prepare=prepare)
    yield make_library_case("photos: fit 100 classes", unit="labels", base_size=1000, prepare=_prepare_multiclass_fit)
    yield BenchmarkCase("photos: find by new words", "command", "images", 500, _prepare_find_command)
    yield BenchmarkCase("photos: the imports alone", "command", "", 0, _prepare_imports)
    yield make_library_case(
        "photos: what separates two sets", unit="images in each", base_size=500, prepare=_prepare_set_comparison
    )
    for name, top_k in {"the best 50": TOP_K, "every answer": None}.items():
        prepare = partial(_prepare_search, "examples", top_k, 1)
        yield make_library_case(f"scale: {name}, from examples", base_size=100_000, prepare=prepare)

"""Benchmark cases for applying saved concepts: tagging, XMP sidecars, the exported classifier, and `Dataset` input."""

import shutil
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from uuid import uuid4

import datasets
import transformers
from inputs import SAMPLE_FILES
from PIL import Image
from processes import run_in_fork
from synthetic_library import SUBJECT_COUNT, build_cached_library
from workloads import BenchmarkCase, Workload, create_output_directory, prepare_command

import latentlang

CONCEPT_COUNT = 3
NEW_IMAGE_COUNT = 100


def _create_concept_files() -> list[Path]:
    """Return `CONCEPT_COUNT` saved concepts, each fitted to four images of one subject."""
    directory = create_output_directory()
    concept_files = [directory / f"subject {subject}.safetensors" for subject in range(CONCEPT_COUNT)]

    def save_concepts() -> None:
        library = latentlang.Library(build_cached_library(1000))
        for subject, file in enumerate(concept_files):
            library.teach(library.queries[subject::SUBJECT_COUNT]).save(file)

    run_in_fork(save_concepts)
    return concept_files


def _create_uncached_images(image_count: int) -> Path:
    """Return a directory of small JPEGs. A random comment gives each a digest that is not in the feature cache."""
    directory = create_output_directory()
    for index in range(image_count):
        with Image.open(SAMPLE_FILES[index % len(SAMPLE_FILES)]) as image:
            image.save(directory / f"{index}.jpg", comment=uuid4().hex)
    return directory


def _prepare_incremental_tagging(size: int) -> Workload:
    """Time a second `tag --xmp`. The sidecars are deleted afterwards, as other cases share the directories."""
    directories = build_cached_library(size)
    concept_files = _create_concept_files()
    new_directory = _create_uncached_images(NEW_IMAGE_COUNT)
    run_command = prepare_command("tag", *directories, new_directory, "--concept", *concept_files, "--xmp")

    def time_second_run() -> float:
        try:
            run_in_fork(lambda: latentlang.write_keywords(latentlang.Library(directories).tag(concept_files)))
            start_time = time.perf_counter()
            run_command()
            return time.perf_counter() - start_time
        finally:
            for directory in directories:
                for sidecar in list(directory.glob("*.xmp")):
                    sidecar.unlink()

    return time_second_run


def _prepare_tagging(size: int) -> Workload:
    concept_files = _create_concept_files()
    return partial(latentlang.Library(build_cached_library(size)).tag, concept_files)


def _prepare_sidecar_writing(size: int) -> Workload:
    """Time creating a sidecar for each of `size` copies of a matching image."""
    matching_image = min(build_cached_library(1000)[0].iterdir())
    directory = create_output_directory()
    concept_files = _create_concept_files()
    for index in range(size):
        shutil.copy(matching_image, directory / f"{index}.ppm")
    return partial(latentlang.write_keywords, latentlang.Library(directory).tag(concept_files[0]))


def _prepare_classification(use_exported_model: bool, size: int) -> Workload:
    """Time classifying uncached images, with the encoder already loaded."""
    concept_files = _create_concept_files()
    warmup_file, *files = sorted(map(str, _create_uncached_images(size + 1).iterdir()))
    if not use_exported_model:
        pipeline = latentlang.Library(warmup_file).pipeline
        return lambda: latentlang.Library(files, pipeline).tag(concept_files)
    model_directory = create_output_directory()
    latentlang.export(concept_files, model_directory)
    classifier = transformers.pipeline("image-classification", model=model_directory, trust_remote_code=True)
    classifier(warmup_file)
    return partial(classifier, files)


def _prepare_dataset_search(input_type: str, size: int) -> Workload:
    """Time `find` with cached features and, for a dataset, adding the result columns."""
    concept_file = _create_concept_files()[0]
    directories = build_cached_library(size)
    files = [file for directory in directories for file in directory.glob("*.ppm")]
    find_concept = partial(latentlang.find, concept=concept_file, model=latentlang.Library(files[0]).pipeline)
    if input_type == "directories":
        return partial(find_concept, directories)
    image_cells = [file.read_bytes() if input_type == "bytes" else str(file) for file in files]
    dataset = datasets.Dataset.from_dict({"image": image_cells}).cast_column("image", datasets.Image())
    return lambda: latentlang.add_columns(dataset, find_concept(dataset))


def generate_tagging_cases() -> Iterator[BenchmarkCase]:
    make_library_case = partial(BenchmarkCase, unit="images", base_size=10_000)
    yield make_library_case(
        "results: tag 3 concepts, library open", "Python", prepare=_prepare_tagging, include_mapped_memory=False
    )
    yield make_library_case(
        f"results: tag --xmp again, {NEW_IMAGE_COUNT} new", "command", prepare=_prepare_incremental_tagging
    )
    yield BenchmarkCase("results: write new sidecars", "Python", "sidecars", 200, _prepare_sidecar_writing)
    yield BenchmarkCase(
        "results: the exported classifier", "pipeline", "new images", 4, partial(_prepare_classification, True)
    )
    yield BenchmarkCase("results: the same by tag", "Python", "new images", 4, partial(_prepare_classification, False))
    input_types = {"a dataset of paths": "paths", "a dataset of bytes": "bytes", "a folder": "directories"}
    for name, input_type in input_types.items():
        prepare = partial(_prepare_dataset_search, input_type)
        yield make_library_case(f"results: find in {name}", "Python", prepare=prepare, include_mapped_memory=False)

"""Image sets with ground-truth concepts, from class directories, captions or boxes, for evaluating a search."""

import json
import logging
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
import snowballstemmer

from latentlang.utils.validation import add_error_context, format_errors

from .class_directories import list_images_by_class, list_split_directories
from .columns import parse_text_cell, resolve_file
from .dataset_loading import parse_objects_cell
from .tables import TableOptions, read_table

logger = logging.getLogger(__name__)

type _FilesByClass = dict[str, list[Path]]

POSITIVE_LABEL, NEGATIVE_LABEL, UNKNOWN_LABEL = 1, 0, -1
_CAPTION_FILE_NAMES = ("captions.txt", "captions.csv", "captions.tsv", "captions.jsonl", "captions.parquet")
_CAPTION_COLUMNS = ("image", "caption")
_METADATA_FILE_NAME = "metadata.jsonl"
_MIN_CAPTION_FRACTION = 0.6  # of an image's captions that must contain a word, for the image to be positive
_MIN_SEARCHED_IMAGES_PER_CLASS = 8
# Unlike `utils.text.find_words`, this omits digits and single letters, which are not useful as concept names.
_WORD_PATTERN = re.compile(r"[^\W\d_]{2,}")
_STOP_WORDS = frozenset(
    """
    a an the in on at of with and or is are be being has have to his her their its it for from by into while
    through over up down near next front that as each there this out top around along very off across behind under
    outside side other another some several one two three four group something was were been had
    """.split()  # noqa: SIM905
)


@dataclass
class LabeledConcept:
    """The ground truth of one concept in a `LabeledImageSet`.

    Args:
        name: The concept's name, in words.
        example_indices: The indices of the images that may be used as its support examples.
        labels: `POSITIVE_LABEL`, `NEGATIVE_LABEL` or `UNKNOWN_LABEL` for each image, of shape `(image_count,)`.
        boxes: The concept's boxes by image index, each as x, y, width and height in pixels.
    """

    name: str
    example_indices: np.ndarray
    labels: np.ndarray
    boxes: dict[int, list[list[float]]] = field(default_factory=dict)


@dataclass
class LabeledImageSet:
    """Image files with the ground truth of several concepts.

    Args:
        files: The image files.
        is_searched: Whether each image is in the evaluated search set, of shape `(image_count,)`.
        concepts: The concepts.
        has_classes: Whether the concepts are mutually exclusive classes.
    """

    files: list[Path]
    is_searched: np.ndarray
    concepts: list[LabeledConcept]
    has_classes: bool


def load_labeled_images(
    directory: Path,
    max_class_count: int = 40,
    searched_image_count: int = 100,
    max_annotated_count: int = 700,
    shots: int = 4,
    seed: int = 0,
    options: TableOptions | None = None,
) -> LabeledImageSet:
    """Load a sample of the labeled images in a directory.

    Args:
        directory: A directory with a captions file, a `metadata.jsonl` or class directories, or a captions file.
        max_class_count: The maximum number of class directories to sample.
        searched_image_count: The approximate total number of images to sample from class directories.
        max_annotated_count: The number of leading images to read from a captions file or `metadata.jsonl`.
        shots: The number of support examples, which determines the minimum size of a concept.
        seed: The seed for sampling classes and their images.
        options: The user's settings for reading a captions file.

    Returns:
        An image set with at least two concepts.
    """
    if caption_path := find_caption_file(directory):
        captions = read_captions(caption_path, options or TableOptions())
        image_set = label_images_by_captions(dict(islice(captions.items(), max_annotated_count)), 2 * shots)
    elif not directory.is_dir():
        raise FileNotFoundError(f"{directory}: there is no such directory")
    elif options not in (None, TableOptions()):
        raise ValueError(f"{directory} has no captions.txt, so it takes no --columns, --image_folder or --encoding")
    elif (directory / _METADATA_FILE_NAME).is_file():
        image_set = _read_annotated_images(directory / _METADATA_FILE_NAME, max_annotated_count, shots + 3)
    else:
        image_set = _sample_class_images(directory, max_class_count, searched_image_count, shots, seed)
    if len(image_set.concepts) < 2:
        raise ValueError(
            f"{directory}: expected two or more class directories of over {shots} images, "
            f"or a captions.txt or metadata.jsonl with two concepts that {2 * shots} images share"
        )
    return image_set


def load_train_test_images(directory: Path, max_test_count: int, options: TableOptions) -> LabeledImageSet:
    """Load labeled images as a training set and a test set.

    Class directories keep their `train` and `test` splits. Any other data is split in half at random.

    Args:
        directory: As for `load_labeled_images`.
        max_test_count: The maximum number of test images.
        options: The user's settings for reading a captions file.

    Returns:
        An image set in which `is_searched` marks the test images.
    """
    rng = np.random.default_rng(0)
    if find_caption_file(directory) or (directory / _METADATA_FILE_NAME).is_file():
        image_set = load_labeled_images(directory, max_annotated_count=2 * max_test_count, options=options)
        return replace(image_set, is_searched=rng.permutation(len(image_set.files)) % 2 == 1)

    train_files, test_files = _list_train_test_images(directory) or _split_randomly(
        list_images_by_class(directory), rng
    )
    if test_only_names := sorted(test_files.keys() - train_files.keys()):
        raise ValueError(f"{directory}: the class {test_only_names[0]!r} has test images, and no training image")
    if len(train_files) < 2 or not any(test_files.values()):
        raise ValueError(f"{directory}: expected two or more class directories, with two or more images in each")
    train_rows = [(file, name) for name in sorted(train_files) for file in train_files[name]]
    test_rows = [(file, name) for name in sorted(test_files) for file in test_files[name]]
    rows = train_rows + _sample_in_order(test_rows, max_test_count, rng)

    class_names = np.array([name for _, name in rows])
    is_test = np.arange(len(rows)) >= len(train_rows)
    concepts = [
        _make_class_concept(name.replace("_", " "), class_names == name, ~is_test) for name in sorted(train_files)
    ]
    return LabeledImageSet([file for file, _ in rows], is_test, concepts, has_classes=True)


def _list_train_test_images(directory: Path) -> tuple[_FilesByClass, _FilesByClass] | None:
    """Return the images of the `train` and `test` directories, or `None` unless both exist."""
    split_directories = dict(list_split_directories(directory))
    if "train" not in split_directories or "test" not in split_directories:
        return None
    return list_images_by_class(split_directories["train"]), list_images_by_class(split_directories["test"])


def _split_randomly(files_by_class: _FilesByClass, rng: np.random.Generator) -> tuple[_FilesByClass, _FilesByClass]:
    """Return a 50/50 split of each class."""
    train_files, test_files = {}, {}
    for name, files in files_by_class.items():
        shuffled_files = [files[index] for index in rng.permutation(len(files))]
        train_files[name], test_files[name] = shuffled_files[0::2], shuffled_files[1::2]
    return train_files, test_files


def _sample_in_order[T](items: list[T], count: int, rng: np.random.Generator) -> list[T]:
    return [items[index] for index in sorted(rng.permutation(len(items))[:count])]


def _make_class_concept(name: str, is_member: np.ndarray, may_be_example: np.ndarray) -> LabeledConcept:
    return LabeledConcept(name, np.flatnonzero(is_member & may_be_example), is_member.astype(np.int8))


def _sample_class_images(
    directory: Path, max_class_count: int, searched_image_count: int, shots: int, seed: int
) -> LabeledImageSet:
    """Return a sample of classes and images. Examples come from `train` and `test` is searched, if both exist."""
    rng = np.random.default_rng(seed)
    if splits := _list_train_test_images(directory):
        example_files, searched_files = splits
    else:
        example_files = searched_files = list_images_by_class(directory)
    # Without splits, the examples are taken out of the searched images, so each class needs more of those.
    min_class_size = shots if splits else shots + 1
    eligible_names = [name for name in sorted(searched_files) if len(example_files.get(name, ())) >= min_class_size]
    names = sorted(map(str, rng.permutation(eligible_names)[:max_class_count]))
    count_per_class = max(_MIN_SEARCHED_IMAGES_PER_CLASS, searched_image_count // max(1, len(names)))
    if not splits:
        count_per_class += shots

    rows = [(file, name) for name in names for file in _sample_in_order(searched_files[name], count_per_class, rng)]
    searched_count = len(rows)
    if splits:
        rows += [(file, name) for name in names for file in _sample_in_order(example_files[name], 2 * shots, rng)]
    class_names = np.array([name for _, name in rows])
    is_searched = np.arange(len(rows)) < searched_count
    may_be_example = ~is_searched if splits else is_searched
    concepts = [
        _make_class_concept(re.sub(r"[-_]+", " ", name).lower(), class_names == name, may_be_example) for name in names
    ]
    return LabeledImageSet([file for file, _ in rows], is_searched, concepts, has_classes=True)


def _read_annotated_images(path: Path, max_image_count: int, min_example_count: int) -> LabeledImageSet:
    """Return the images of a `metadata.jsonl`: positive for their `objects` and `labels`, and unknown for `unsure`."""
    lines = list(filter(str.strip, path.read_text(encoding="utf-8-sig").splitlines()))[:max_image_count]
    files = []
    concept_by_name: dict[str, LabeledConcept] = {}

    def get_or_create_concept(name: object) -> LabeledConcept:
        if not isinstance(name, str):
            raise ValueError(f"a category must be a name in words, and not {name!r}")
        if name not in concept_by_name:
            labels = np.full(len(lines), NEGATIVE_LABEL, np.int8)
            concept_by_name[name] = LabeledConcept(name, np.zeros(0, int), labels)
        return concept_by_name[name]

    for image_index, line in enumerate(lines):
        with add_error_context(f"{path}, row {image_index + 1}"):
            row = json.loads(line)
            if "file_name" not in row:
                raise ValueError('expected "file_name", and "objects" as {"category": [...], "bbox": [...]}')
            files.append(path.parent / row["file_name"])
            for name in row.get("unsure", ()):
                get_or_create_concept(name).labels[image_index] = UNKNOWN_LABEL
            for name in row.get("labels", ()):
                get_or_create_concept(name).labels[image_index] = POSITIVE_LABEL
            for annotation in parse_objects_cell(row.get("objects")):
                concept = get_or_create_concept(annotation.name)
                concept.labels[image_index] = POSITIVE_LABEL
                concept.boxes.setdefault(image_index, []).append(annotation.bbox)

    concepts = []
    for _, concept in sorted(concept_by_name.items()):
        concept.example_indices = np.flatnonzero(concept.labels == POSITIVE_LABEL)
        if len(concept.example_indices) >= min_example_count:
            concepts.append(concept)
    return LabeledImageSet(files, np.ones(len(files), bool), concepts, has_classes=False)


def find_caption_file(path: Path) -> Path | None:
    """Find a captions file, such as `captions.txt` or `captions.csv`.

    Args:
        path: The file itself, or its directory.

    Returns:
        The existing file, or `None`.
    """
    candidates = [path] if path.name in _CAPTION_FILE_NAMES else [path / name for name in _CAPTION_FILE_NAMES]
    return next(filter(Path.is_file, candidates), None)


def read_captions(path: Path, options: TableOptions) -> dict[Path, list[str]]:
    """Read a captions file. Rows whose image does not exist are logged and skipped.

    Args:
        path: A table with the columns `image` and `caption`. The images are beside it, or in a subdirectory `images`.
        options: The user's settings for reading tables.

    Returns:
        The captions of each image file, sorted by path.
    """
    options.validate(_CAPTION_COLUMNS)
    table = read_table(path, _CAPTION_COLUMNS, options, suffix=".csv" if path.suffix == ".txt" else None)
    file_names = table.read_column("image", parse_text_cell)
    captions = table.read_column("caption", parse_text_cell)
    table.raise_row_errors()

    image_directories = [table.image_directory / name for name in ("", "images", "Images")]
    captions_by_file = defaultdict(list)
    missing_image_errors = []
    for origin, file_name, caption in zip(table.origins, file_names, captions, strict=True):
        candidates = (resolve_file(directory, file_name) for directory in image_directories)
        if file := next(filter(None, candidates), None):
            captions_by_file[file].append(caption)
        else:
            missing_image_errors.append(f"{origin}: there is no image file {file_name!r}")
    if not captions_by_file:
        raise ValueError(f"{path}: none of its images is beside it, or in a directory named images")
    if missing_image_errors:  # not an error: the captions of a full dataset are often used with a subset of its images
        logger.warning("Captions with no image are not read. %s", format_errors(missing_image_errors))
    return dict(sorted(captions_by_file.items()))


@cache
def _compute_stem(word: str) -> str:
    return snowballstemmer.stemmer("english").stemWord(word)


def _extract_content_words(text: str) -> dict[str, str]:
    """Return the lowercase words of `text` that are not stop words, by their English stem."""
    words = _WORD_PATTERN.findall(text.lower())
    return {_compute_stem(word): word for word in words if word not in _STOP_WORDS}


def has_common_stem(description: str | None, name: str) -> bool:
    """Check whether a description mentions a concept.

    Args:
        description: A predicted description, or `None`.
        name: The concept's name.

    Returns:
        Whether they have the stem of a content word in common.
    """
    return bool(_extract_content_words(description or "").keys() & _extract_content_words(name).keys())


def label_images_by_captions(captions: dict[Path, list[str]], min_example_count: int) -> LabeledImageSet:
    """Derive one concept from each content word of the captions.

    An image is positive if at least 60% of its captions contain the word, negative if none does, and otherwise unknown.

    Args:
        captions: The captions of each image file.
        min_example_count: The minimum number of positive images for a word to become a concept.

    Returns:
        An image set in which every image is searched. Each concept is named by the most frequent form of its word.
    """
    caption_fractions_by_stem: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    word_counts_by_stem: dict[str, Counter[str]] = defaultdict(Counter)
    for image_index, image_captions in enumerate(captions.values()):
        for caption in image_captions:
            for stem, word in _extract_content_words(caption).items():
                caption_fractions_by_stem[stem][image_index] += 1 / len(image_captions)
                word_counts_by_stem[stem][word] += 1

    threshold = _MIN_CAPTION_FRACTION - 1e-6  # allows for rounding errors in the sums
    concepts = []
    for stem, fraction_by_image in sorted(caption_fractions_by_stem.items()):
        positive_indices = [index for index, fraction in fraction_by_image.items() if fraction > threshold]
        if len(positive_indices) >= min_example_count:
            labels = np.full(len(captions), NEGATIVE_LABEL, np.int8)
            labels[list(fraction_by_image)] = UNKNOWN_LABEL
            labels[positive_indices] = POSITIVE_LABEL
            [(name, _)] = word_counts_by_stem[stem].most_common(1)
            concepts.append(LabeledConcept(name, np.array(positive_indices), labels))
    return LabeledImageSet(list(captions), np.ones(len(captions), bool), concepts, has_classes=False)

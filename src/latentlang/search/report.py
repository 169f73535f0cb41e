"""Self-contained HTML reports with thumbnails: of a search, of a sample to label, and of descriptions."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from latentlang.image_io.boxes import split_image_and_box
from latentlang.image_io.sources import ImageSource
from latentlang.models.few_shot.processing_few_shot import is_positive
from latentlang.pipelines.base import Prediction
from latentlang.reports.html_report import create_thumbnail, encode_data_uri, render_template
from latentlang.utils.manifest import FileKind, write_output_file

type ImageLookup = Callable[[Any], ImageSource]

# The maximum number of thumbnails in a section.
MAX_MATCH_TILES = 120
MAX_CLASS_TILES = 40
MAX_EXAMPLE_TILES = 24
MAX_PREVIEW_TILES = 12
THUMBNAIL_SIZE = 256  # in pixels


class _Tile(NamedTuple):
    """A thumbnail. `search.html.jinja` reads the fields by name."""

    data_uri: str
    name: str
    caption: str
    box: Sequence[float] | None


class _TileSection(NamedTuple):
    """A titled grid of the first `tiles` of `image_count` images. `search.html.jinja` reads the fields by name."""

    title: str
    image_count: int
    tiles: list[_Tile]
    note: str = ""
    remaining_names: Sequence[str] = ()  # of the images that have no tile


def write_search_report(
    path: Path,
    results: list[Prediction],
    get_image: ImageLookup,
    examples: list[ImageSource],
    class_names: list[str] | None,
) -> None:
    """Write the report of a search.

    Args:
        path: The HTML file.
        results: The results of `Library.search`, in rank order.
        get_image: Maps a result's `query` to its image.
        examples: The positive examples of a binary concept.
        class_names: The class names, or None for a binary concept.
    """
    predictions = [result for result in results if "reason" not in result]
    abstentions = [result for result in results if "reason" in result]
    matches = list(filter(is_positive, predictions))

    sections = []
    if class_names:
        titles = {name: str(name) for name in class_names} | {None: "None of these"}
        for label, title in titles.items():
            class_results = [result for result in predictions if result["label"] == label]
            sections.append(_build_section(title, class_results, MAX_CLASS_TILES, get_image))
    else:
        confident_count = max(len(matches) - MAX_PREVIEW_TILES, (len(matches) + 1) // 2)
        example_tiles = [_build_tile(image, index) for index, image in enumerate(examples[:MAX_EXAMPLE_TILES])]
        example_names = [_get_image_name(image, index) for index, image in enumerate(examples)]
        non_matches = _build_section("Nearest non-matches", predictions[len(matches) :], MAX_PREVIEW_TILES, get_image)
        sections += [
            _TileSection("Your examples", len(examples), example_tiles, "", example_names[MAX_EXAMPLE_TILES:]),
            _build_section("Most confident matches", matches[:confident_count], MAX_MATCH_TILES, get_image),
            _build_section("Matches nearest the threshold", matches[confident_count:], MAX_PREVIEW_TILES, get_image),
            non_matches._replace(remaining_names=()),
        ]
    sections.append(_build_section("The model abstains", abstentions, MAX_PREVIEW_TILES, get_image))

    summary = f"{len(matches):,} of {len(results):,} images fit. Under each is its probability."
    if any("box" in result for result in matches):
        summary += " A box marks the region that matched."
    top_result = results[0]
    notes = [summary, top_result.get("note")]
    if parsed_description := top_result.get("reading"):
        notes.insert(1, f"The description was parsed as: {parsed_description}")
    description = None if class_names else top_result["description"]
    _write_report(path, description or "Search results", notes, sections)


def write_sample_report(path: Path, name: str, queries: Sequence[Any], get_image: ImageLookup) -> None:
    """Write the numbered images of a sample. Predictions are omitted, since they would bias the user's labels.

    Args:
        path: The HTML file.
        name: The concept's name.
        queries: The sampled images, in the order of the sheet.
        get_image: Maps a query to its image.
    """
    tiles = [_build_tile(get_image(query), query, f"{number}.") for number, query in enumerate(queries, 1)]
    _write_report(path, f"Which of these fit {name}?", [], [_TileSection("The sample", len(tiles), tiles)])


def write_description_report(path: Path, results: list[Prediction], images: list[ImageSource]) -> None:
    """Write each description with the images that match it best.

    Args:
        path: The HTML file.
        results: The results of `describe`, in rank order.
        images: The described images.
    """
    sections = [_build_description_section(result, images) for result in results if result["description"]]
    _write_report(path, results[0]["description"] or "Nothing was found", [results[0].get("reason")], sections)


def _build_description_section(result: Prediction, images: list[ImageSource]) -> _TileSection:
    probabilities = result["true_of"]
    indices = sorted(range(len(images)), key=lambda index: -probabilities[index])
    notes = [result.get("note")]
    if "share" in result:  # two sets were compared
        indices = [index for index in indices if probabilities[index] > 0.5]
        positive_fraction, negative_fraction = result["share"], result["share_of_negatives"]
        notes.insert(0, f"True of {positive_fraction:.0%} of these images, and {negative_fraction:.0%} of the others")
        if result["synonyms"]:
            notes.append(f"Also: {', '.join(result['synonyms'])}")
    tiles = [_build_tile(images[index], index, f"{probabilities[index]:.0%}") for index in indices[:MAX_PREVIEW_TILES]]
    names = [_get_image_name(images[index], index) for index in indices[MAX_PREVIEW_TILES:]]
    return _TileSection(result["description"], len(indices), tiles, ". ".join(filter(None, notes)), names)


def _build_section(title: str, results: list[Prediction], max_tiles: int, get_image: ImageLookup) -> _TileSection:
    """Return a section for `results`. If they are abstentions, it has the first one's reason instead of scores."""
    tiles = []
    for result in results[:max_tiles]:
        caption = "" if "reason" in result else f"{result['score']:.0%}"
        tiles.append(_build_tile(get_image(result["query"]), result["query"], caption, result.get("box")))
    reason = results[0].get("reason", "") if results else ""
    queries = [result["query"] for result in results[max_tiles:]]
    names = [query if isinstance(query, str) else f"row {query}" for query in queries]
    return _TileSection(title, len(results), tiles, reason, names)


def _get_image_name(example: ImageSource, row_index: int) -> str:
    """Return the image's path, or `row_index` if it has none."""
    image, _ = split_image_and_box(example)
    return os.fspath(image) if isinstance(image, str | os.PathLike) else f"row {row_index}"


def _build_tile(image: ImageSource, row_index: int, caption: str = "", box: Sequence[float] | None = None) -> _Tile:
    name = _get_image_name(image, row_index)
    image, example_box = split_image_and_box(image)
    return _Tile(encode_data_uri(create_thumbnail(image, THUMBNAIL_SIZE)), name, caption, example_box or box)


def _write_report(path: Path, headline: str, notes: list[str | None], sections: list[_TileSection]) -> None:
    html = render_template(
        "search.html.jinja",
        headline=headline,
        notes=filter(None, notes),
        sections=[section for section in sections if section.image_count],
    )
    write_output_file(path, html.encode(errors="backslashreplace"), FileKind.SEARCH_REPORT)

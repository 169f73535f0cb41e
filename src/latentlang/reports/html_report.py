"""Self-contained HTML reports of tables, charts and thumbnails. The templates escape all text."""

import base64
import io
import os
import shlex
import subprocess
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np
from PIL import Image

from latentlang.image_io.loading import load_image
from latentlang.image_io.sources import ImageSource

if TYPE_CHECKING:
    import datasets
    from matplotlib.axes import Axes

type ReportCell = str | list[Image.Image]

_MAX_DOCUMENT_IMAGES = 4
_DOCUMENT_THUMBNAIL_SIZE = 128
_MAX_DOCUMENT_CHARACTERS = 300
_CHART_STYLE: Any = {
    "svg.fonttype": "none",  # keeps text as text, which the browser can render in any script
    "text.parse_math": False,  # a "$" in a label must not start a formula
    "svg.hashsalt": "latentlang",  # makes the element ids reproducible
}


@dataclass
class ReportSection:
    """One section of a report. Empty fields are not rendered.

    Args:
        title: The heading.
        note: A paragraph under the heading.
        header: The column names of the table.
        rows: The rows of the table.
        lines: A line chart, as `(x, percent)` points by series name.
        x_label: The label of the line chart's x axis.
        level: The heading level, such as 2 for `<h2>`.
        bars: A bar chart, as percentages by group and then by series name.
        command: A shell command, shown as preformatted text.
        steps: The items of a numbered list.
    """

    title: str
    note: str = ""
    header: list[str] = field(default_factory=list)
    rows: list[list[ReportCell]] = field(default_factory=list)
    lines: dict[str, list[tuple[float, float]]] = field(default_factory=dict)
    x_label: str = ""
    level: int = 2
    bars: dict[str, dict[str, float | None]] = field(default_factory=dict)
    command: str = ""
    steps: list[str] = field(default_factory=list)

    @property
    def has_images(self) -> bool:
        """Whether any cell of the table is a list of images."""
        return any(isinstance(cell, list) for row in self.rows for cell in row)

    def render_chart(self) -> str | None:
        """Plot `lines` or, without those, `bars`.

        Returns:
            The data URI of an SVG image, or `None` if the section has no chart.
        """
        if self.lines:
            return _render_line_chart(self.lines, self.x_label)
        if self.bars:
            return _render_bar_chart(self.bars)
        return None


def render_report(title: str, headline: str, summary: str, sections: list[ReportSection]) -> str:
    """Render a report as one HTML document that loads no other file.

    Args:
        title: The text of the `<title>` element.
        headline: The top-level heading.
        summary: The opening paragraph.
        sections: The body of the report.

    Returns:
        The HTML source.
    """
    return render_template("report.html.jinja", title=title, headline=headline, summary=summary, sections=sections)


def render_template(template_name: str, **values: Any) -> str:
    """Render one of this package's Jinja templates, with autoescaping and a `data_uri` filter for images.

    Args:
        template_name: The name of a file in `latentlang/reports/`.
        **values: The template's variables.

    Returns:
        The HTML source.
    """
    loader = jinja2.PackageLoader("latentlang.reports", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    environment.filters["data_uri"] = encode_data_uri
    return environment.get_template(template_name).render(values)


def format_percent(fraction: float | None) -> str:
    """Format a fraction as a percentage with one decimal and no percent sign.

    Args:
        fraction: For example 0.1234, or `None` for a missing value.

    Returns:
        For example "12.3", or an empty string for `None`.
    """
    return "" if fraction is None else f"{100 * fraction:.1f}"


def quote_shell_argument(argument: str | os.PathLike[str]) -> str:
    """Quote one argument of a command for this platform's shell.

    Args:
        argument: A string or a path.

    Returns:
        Text that the shell parses as that single argument.
    """
    if os.name == "nt":
        return subprocess.list2cmdline([argument])
    return shlex.quote(os.fspath(argument))


def create_thumbnail(image: ImageSource, max_size: int = 96) -> Image.Image:
    """Load an image and downscale it, keeping its aspect ratio.

    Args:
        image: The image to load.
        max_size: The maximum width and height, in pixels.

    Returns:
        A new image.
    """
    thumbnail = load_image(image, size=max_size).copy()
    thumbnail.thumbnail((max_size, max_size))
    return thumbnail


def encode_data_uri(image: Image.Image) -> str:
    """Encode an image for embedding in HTML.

    Args:
        image: An RGB image.

    Returns:
        The data URI of a JPEG.
    """
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", comment=b"")  # by default, Pillow copies the source file's comment
    return _format_data_uri("image/jpeg", buffer.getvalue())


def create_document_cells(documents: datasets.Dataset, row: int) -> list[ReportCell]:
    """Summarize one document as the first three cells of a table row.

    Args:
        documents: A dataset of documents.
        row: The index of the document.

    Returns:
        Its location in the source file, thumbnails of its first images, and the start of its title and text.
    """
    [document] = documents.with_format("arrow")[row : row + 1].to_pylist()
    thumbnails = []
    for image in document["images"][:_MAX_DOCUMENT_IMAGES]:
        with suppress(ValueError):  # a text-only model does not validate the images, so one may be unreadable
            thumbnails.append(create_thumbnail(image, _DOCUMENT_THUMBNAIL_SIZE))
    excerpt = f"{document['title']}: {document['text']}".strip(": ")[:_MAX_DOCUMENT_CHARACTERS]
    return [document["origin"], thumbnails, excerpt]


def _format_data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _render_line_chart(lines: Mapping[str, list[tuple[float, float]]], x_label: str) -> str:
    def plot_lines(axes: Axes) -> None:
        for name, points in lines.items():
            axes.plot(*zip(*points, strict=True), marker="o", label=name)
        axes.set(xlabel=x_label, ylabel="percent")
        axes.grid(axis="y", alpha=0.3)

    figure_size = (4.8, 2.6 + 0.2 * len(lines))  # narrow enough to read on a phone
    return _render_figure(figure_size, "outside upper left", plot_lines)


def _render_bar_chart(groups: Mapping[str, Mapping[str, float | None]]) -> str:
    def plot_bars(axes: Axes) -> None:
        series_names = list(next(iter(groups.values())))
        group_positions = np.arange(len(groups))
        for index, name in enumerate(series_names):
            values = np.array([group[name] for group in groups.values()], float)
            positions = group_positions + 0.8 * index / len(series_names)
            bars = axes.barh(positions, values, 0.75 / len(series_names), align="edge", label=name)
            axes.bar_label(bars, fmt="%.1f", padding=2)
        axes.set_yticks(group_positions + 0.4, list(groups))
        axes.set(xlabel="percent")
        axes.invert_yaxis()

    return _render_figure((8, 0.8 + 0.5 * len(groups)), "outside right upper", plot_bars)


def _render_figure(size_inches: tuple[float, float], legend_location: Any, plot: Callable[[Axes], None]) -> str:
    """Return the data URI of an SVG figure whose axes `plot` draws on."""
    import matplotlib  # takes half a second to import, and most callers of this module plot nothing
    from matplotlib.figure import Figure

    buffer = io.BytesIO()
    with matplotlib.rc_context(_CHART_STYLE):
        figure = Figure(size_inches, layout="constrained")
        axes = figure.subplots()
        plot(axes)
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc=legend_location, frameon=False)
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return _format_data_uri("image/svg+xml", buffer.getvalue())

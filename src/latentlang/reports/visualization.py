"""Visualization of a few-shot prediction: the support set, the query, the matched regions and the description."""

import io
import math
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFont
from torchvision.transforms.v2.functional import to_pil_image

from latentlang.image_io.sources import ImageSource
from latentlang.image_io.transforms import ImageTransform
from latentlang.models.few_shot.processing_few_shot import is_positive
from latentlang.utils.manifest import FileKind, write_output_file

_COLUMN_COUNT = 5
# Sizes in pixels.
_TILE_SIZE = 192
_SPACING = 12
_LINE_HEIGHT = 28
_ROW_HEIGHT = _TILE_SIZE + _LINE_HEIGHT + _SPACING
_TITLE_FONT_SIZE = 16
_CAPTION_FONT_SIZE = 22
_LEGEND_ENTRY_WIDTH = 140

# For the two regions that a description names. The margins differ, so that coinciding boxes are both visible.
_BOX_COLORS = {"named first": "#ff9f1c", "named second": "#2ec4b6"}
_BOX_MARGINS = (7, 4)

_SYSTEM_FONTS = (
    "DejaVuSans.ttf",
    "NotoSansCJK-Regular.ttc",
    "NotoSansDevanagari-Regular.ttf",
    "Arial Unicode.ttf",
    "arial.ttf",
    "msyh.ttc",
)

type _Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


def draw_episode(
    support: Sequence[ImageSource],
    query: ImageSource,
    prediction: Mapping[str, Any],
    framing: ImageTransform | None = None,
) -> Image.Image:
    """Draw the support images and the query in a grid, with the matched regions outlined and the description below.

    Args:
        support: The support images.
        query: The query image.
        prediction: The pipeline's output for the query. It has regions if the pipeline was called with `boxes=True`.
        framing: The pipeline's `processor.framing`, so that each image is cropped as the model received it.

    Returns:
        An RGB image.
    """
    titles = [f"support {index + 1}" for index in range(len(support))]
    titles.append(f"query: {_format_label(prediction)} ({prediction['score']:.2f})")
    has_boxes = "boxes" in prediction
    boxes_by_image = [*prediction["support_boxes"], prediction["boxes"]] if has_boxes else [[]] * len(titles)
    if not is_positive(prediction):
        boxes_by_image[-1] = []  # no region of the query matched

    caption = prediction["description"] or prediction.get("reason", "")
    caption_font = _find_font(caption, _CAPTION_FONT_SIZE)
    if not caption_font:
        caption = "(No installed font can show this description. The Noto fonts can.)"
    caption_lines = textwrap.wrap(caption, 80 if caption.isascii() else 44)

    grid_height = math.ceil(len(titles) / _COLUMN_COUNT) * _ROW_HEIGHT
    width = _COLUMN_COUNT * (_TILE_SIZE + _SPACING) + _SPACING
    height = grid_height + _LINE_HEIGHT * (len(caption_lines) + 1) + _SPACING
    canvas = Image.new("RGB", (width, height), "white")
    drawing = ImageDraw.Draw(canvas)
    default_font = ImageFont.load_default(_TITLE_FONT_SIZE)
    transform = replace(framing or ImageTransform(_TILE_SIZE), size=_TILE_SIZE)
    for index, (image, title, boxes) in enumerate(zip([*support, query], titles, boxes_by_image, strict=True)):
        row, column = divmod(index, _COLUMN_COUNT)
        left = _SPACING + column * (_TILE_SIZE + _SPACING)
        top = _LINE_HEIGHT + row * _ROW_HEIGHT
        drawing.text((left, top - 6), title, "black", _find_font(title, _TITLE_FONT_SIZE) or default_font, anchor="ls")
        tile = to_pil_image(transform(image))
        _draw_boxes(tile, boxes)
        canvas.paste(tile, (left, top))
    drawing.multiline_text((_SPACING, grid_height), "\n".join(caption_lines), "black", caption_font or default_font)
    if has_boxes:
        _draw_legend(drawing, height - _LINE_HEIGHT, default_font)
    return canvas


def save_visualization(image: Image.Image, path: Path) -> None:
    """Write an image file. An existing file is replaced only if this function wrote it.

    Args:
        image: The result of `draw_episode`.
        path: The output file, whose extension selects the format.
    """
    image_format = Image.registered_extensions().get(path.suffix.lower())
    if not image_format:
        raise ValueError(f"{path}: unknown image extension {path.suffix!r}. Use a name that ends in .png")
    buffer = io.BytesIO()
    image.save(buffer, image_format)
    write_output_file(path, buffer.getvalue(), FileKind.PICTURE)


def _format_label(prediction: Mapping[str, Any]) -> str:
    if "reason" in prediction:
        return "cannot tell"
    if not is_positive(prediction):
        return "does not fit"
    return "fits" if prediction["label"] is True else str(prediction["label"])


def _find_font(text: str, size: int) -> _Font | None:
    """Return a font with a glyph for every character of `text`. Pillow's default font covers little beyond ASCII."""
    if text.isascii():
        return ImageFont.load_default(size)
    for name in _SYSTEM_FONTS:
        with suppress(OSError):  # the font is not installed
            font = ImageFont.truetype(name, size)
            missing_glyph = bytes(font.getmask("\U0010ffff"))
            if all(character.isspace() or bytes(font.getmask(character)) != missing_glyph for character in set(text)):
                return font
    return None


def _draw_boxes(tile: Image.Image, boxes: Sequence[Sequence[float]]) -> None:
    """Outline up to two boxes, given as `(left, top, right, bottom)` fractions of the tile."""
    drawing = ImageDraw.Draw(tile)
    for box, color, margin in zip(boxes, _BOX_COLORS.values(), _BOX_MARGINS, strict=False):
        left, top, right, bottom = (coordinate * _TILE_SIZE for coordinate in box)
        edges = (left - margin, top - margin, right + margin, bottom + margin)
        drawing.rectangle([min(max(edge, 0), _TILE_SIZE - 1) for edge in edges], outline=color, width=2)


def _draw_legend(drawing: ImageDraw.ImageDraw, top: int, font: _Font) -> None:
    for index, (name, color) in enumerate(_BOX_COLORS.items()):
        left = _SPACING + _LEGEND_ENTRY_WIDTH * index
        drawing.rectangle((left, top + 2, left + 14, top + 16), outline=color, width=2)
        drawing.text((left + 20, top), name, "black", font)

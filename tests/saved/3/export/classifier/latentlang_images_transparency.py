"""What shows through a transparent image."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageFilter

Color = Sequence[int]

WHITE, GREY, BLACK = (255, 255, 255), (128, 128, 128), (0, 0, 0)
TOLERANCE = 32  # of 255: a pixel this near to a colour has that colour, even in a JPEG
MOST_HIDDEN = 0.03  # of what is drawn
_SAMPLE_SIDE = 128
_EDGE_WIDTH = 2  # in pixels of the sample


def has_color(pixels: np.ndarray, color: np.ndarray | Color) -> np.ndarray:
    """Channel by channel, which is many times as fast as reducing over the last axis."""
    red, green, blue = (abs(pixels[..., i].astype(np.int16) - int(value)) <= TOLERANCE for i, value in enumerate(color))
    return red & green & blue


def on_background(image: Image.Image, background: Color) -> Image.Image:
    """RGBA to RGB. Where the background would hide what is drawn, as white does a white icon, another is used."""
    sample = np.asarray(image.resize([min(side, _SAMPLE_SIDE) for side in image.size], Image.Resampling.NEAREST))
    if sample[..., 3].min() < 255 and _hidden_share(sample, background) > MOST_HIDDEN:
        background = min((GREY, BLACK, WHITE), key=lambda color: max(_hidden_share(sample, color), MOST_HIDDEN))
    return Image.alpha_composite(Image.new("RGBA", image.size, (*background, 255)), image).convert("RGB")


def _hidden_share(pixels: np.ndarray, background: Color) -> float:
    """A fringe of the background's colour around something visible is only its soft edge, and does not count."""
    opacity, blends_in = pixels[..., 3], has_color(pixels, background)
    visible = Image.fromarray(np.where(blends_in, 0, opacity))
    nearby = np.asarray(visible.filter(ImageFilter.MaxFilter(2 * _EDGE_WIDTH + 1)))
    return float(opacity[blends_in & (nearby <= opacity // 2)].sum() / max(opacity.sum(), 1))

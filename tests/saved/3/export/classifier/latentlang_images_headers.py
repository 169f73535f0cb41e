"""What a file says before its pixels are decoded: its format, its size and which way is up."""

from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from PIL import ExifTags, Image

from .latentlang_checks_extras import require

from .latentlang_images_limits import our_limits

_HEIF_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
TURN_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS = {TURN_BY_ORIENTATION[orientation] for orientation in (5, 6, 7, 8)}


def open_header(file: BinaryIO) -> Image.Image:
    file.seek(0)
    if file.read(12)[4:] in _HEIF_BRANDS:
        file.seek(0)
        with suppress(SyntaxError):  # AVIF shares the last two brands
            return require("pi_heif", "pi-heif").HeifImageFile(file)
    with our_limits():
        return Image.open(file)


def is_image(path: str) -> bool:
    """By the file's first bytes."""
    with Path(path).open("rb") as file:
        try:
            return open_header(file) is not None
        except Exception:  # Pillow's plugins meet other kinds of file with errors of every kind
            return False


def turn_of(image: Image.Image) -> Image.Transpose | None:
    """What makes it upright. Only that one tag is read, so no other can get in the way."""
    if image.format == "TIFF":  # Pillow turns these itself
        return None
    if image.format == "PNG" and not {"exif", "xmp", "Raw profile type exif"} & set(image.info):
        return None  # looking for a rotation costs as much as a small PNG
    try:  # a PNG's own `getexif` may decode it
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
        return TURN_BY_ORIENTATION.get(orientation[0] if isinstance(orientation, bytes) else int(orientation))
    except Exception:  # viewers show an image whose EXIF is damaged as it is stored
        return None


class Stored(NamedTuple):
    image: Image.Image  # perhaps not yet decoded
    turn: Image.Transpose | None
    full_size: tuple[int, int]  # when upright

    @classmethod
    def of(cls, image: Image.Image) -> Stored:
        turn = turn_of(image)
        return cls(image, turn, (image.height, image.width) if turn in SIDEWAYS else image.size)

"""Files that Pillow refuses and viewers show, as every pixel is there."""

from collections.abc import Iterator
from typing import BinaryIO
from zlib import crc32

_PNG_START, _JPEG_START, _JPEG_END = b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff", b"\xff\xd9"
_PNG_PIXELS = {b"IHDR", b"PLTE", b"IDAT", b"IEND", b"fdAT"}
_PNG_LOOKS = {b"tRNS", b"eXIf", b"iCCP", b"acTL", b"fcTL"}
_JPEG_FILLERS = (bytes(2048), bytes(range(255)) * 8)


def mended_copies(file: BinaryIO) -> Iterator[bytes]:
    """The file is whole if all of these give one picture.

    A JPEG that ends early is filled up in two ways. They differ only if the decoder reads that far, for want of pixels.
    """
    file.seek(0)
    if not (start := file.read(8)).startswith((_PNG_START, _JPEG_START)):
        return
    content = start + file.read()
    if start == _PNG_START:
        yield b"".join(_needed_chunks(content))
    elif not content.endswith(_JPEG_END):
        written = content.rstrip(b"\0")  # a download that stopped leaves zeros
        escape = b"\0" if written.endswith(b"\xff") else b""
        for filler in _JPEG_FILLERS:
            yield written + escape + filler + _JPEG_END


def _needed_chunks(png: bytes) -> Iterator[bytes]:
    """Without text, and without other metadata that is damaged."""
    yield _PNG_START
    start = len(_PNG_START)
    while start < len(png):
        end = start + 12 + int.from_bytes(png[start : start + 4])
        chunk, start = png[start:end], end
        kind = chunk[4:8]
        if kind in _PNG_PIXELS or (kind in _PNG_LOOKS and crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])):
            yield chunk
        if kind == b"IEND" or not kind.isalpha():
            return

"""A minimal DNG writer: a JPEG preview, followed by the sensor's Bayer mosaic. The tests use it too."""

import io
import struct

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import ImageFileDirectory_v2
from PIL.TiffTags import BYTE, LONG, SHORT

# Byte offsets. The two image file directories (IFDs) come first, each padded to a fixed size.
_PREVIEW_IFD_OFFSET = 8
_SENSOR_IFD_OFFSET = 1024
_DATA_OFFSET = 2048

_PHOTOMETRIC_CFA = 32803
_PHOTOMETRIC_YCBCR = 6
_COMPRESSION_JPEG = 7
_CFA_PATTERN_TAG = 33422  # Pillow's `Tag.CFAPattern` is a different tag


def _encode_ifd(offset: int, size: tuple[int, int], data_offset: int, data: bytes, tags: dict[int, object]) -> bytes:
    width, height = size
    ifd = ImageFileDirectory_v2()
    ifd.tagtype |= {_CFA_PATTERN_TAG: BYTE, Tag.CFARepeatPatternDim: SHORT, Tag.SubIFDs: LONG}
    ifd.update({Tag.ImageWidth: width, Tag.ImageLength: height, Tag.RowsPerStrip: height, **tags})
    ifd.update({Tag.StripOffsets: 0, Tag.StripByteCounts: len(data)})
    ifd[Tag.StripOffsets] = data_offset - offset - len(ifd.tobytes(offset))  # Pillow counts from the end of the IFD
    return ifd.tobytes(offset)


def encode_dng(scene: Image.Image, preview: Image.Image | None, orientation: int = 1) -> bytes:
    """Return a DNG of `scene`. With `preview=None` it contains only a thumbnail, as some phones' files do."""
    pixels = np.asarray(scene)
    mosaic = pixels[..., 1].copy()
    mosaic[::2, ::2] = pixels[::2, ::2, 0]
    mosaic[1::2, 1::2] = pixels[1::2, 1::2, 2]
    linearization_table = (np.linspace(0, 1, 256) ** 2.2 * 65535).astype("<u2")
    sensor_data = linearization_table[mosaic].tobytes()

    preview = preview or Image.new("RGB", (96, 64))
    buffer = io.BytesIO()
    preview.save(buffer, "JPEG", quality=85)
    preview_data = buffer.getvalue()

    preview_tags: dict[int, object] = {
        Tag.NewSubfileType: 1,
        Tag.BitsPerSample: (8, 8, 8),
        Tag.Compression: _COMPRESSION_JPEG,
        Tag.PhotometricInterpretation: _PHOTOMETRIC_YCBCR,
        Tag.SamplesPerPixel: 3,
        Tag.Make: "Made",
        Tag.Model: "Up",
        Tag.Orientation: orientation,
        Tag.SubIFDs: _SENSOR_IFD_OFFSET,
        Tag.DNGVersion: bytes([1, 4, 0, 0]),
        Tag.AsShotNeutral: (1.0, 1.0, 1.0),
    }
    sensor_tags: dict[int, object] = {
        Tag.NewSubfileType: 0,
        Tag.BitsPerSample: 16,
        Tag.Compression: 1,
        Tag.PhotometricInterpretation: _PHOTOMETRIC_CFA,
        Tag.SamplesPerPixel: 1,
        Tag.CFARepeatPatternDim: (2, 2),
        _CFA_PATTERN_TAG: bytes([0, 1, 1, 2]),
    }
    header = b"II*\0" + struct.pack("<I", _PREVIEW_IFD_OFFSET)
    preview_ifd = _encode_ifd(_PREVIEW_IFD_OFFSET, preview.size, _DATA_OFFSET, preview_data, preview_tags)
    sensor_ifd = _encode_ifd(_SENSOR_IFD_OFFSET, scene.size, _DATA_OFFSET + len(preview_data), sensor_data, sensor_tags)
    metadata = (header + preview_ifd).ljust(_SENSOR_IFD_OFFSET, b"\0") + sensor_ifd
    return metadata.ljust(_DATA_OFFSET, b"\0") + preview_data + sensor_data

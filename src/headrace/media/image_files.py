"""Opens an image as the kernel needs it: a plain JPEG by its header alone, and anything else through Pillow."""

import io
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from headrace.media.crops import MOST_SIDE_PIXELS
from headrace.media.kernels.render import ImageSource

# Pillow knows more, some of which it hands to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "PPM", "TIFF", "AVIF", "JPEG2000")
_HUFFMAN_FRAMES, _START_OF_SCAN, _EXIF_OR_XMP = (0xC0, 0xC1, 0xC2), 0xDA, 0xE1
_CHANNELS = (1, 3, 4)


class JpegFile(NamedTuple):
    """A JPEG that has not been decoded. Its size is that of the stored pixels, before its EXIF `orientation`."""

    data: bytes
    width: int
    height: int
    channels: int
    orientation: int
    is_plain: bool  # The kernel may try it: it is not cut short, and its colours need no conversion by Pillow.

    def source(self, reduction: int) -> ImageSource:
        address = np.frombuffer(self.data, np.uint8).ctypes.data
        return ImageSource(address, self.width, self.height, self.channels, 0, 0, len(self.data), reduction)

    def decoded(self, mode: str, reduction: int) -> NDArray[np.uint8]:
        """Return all of its pixels, by Pillow, which gives the same ones as the kernel."""
        with _opened(self.data) as image:
            image.draft(None, (self.width // reduction, self.height // reduction))
            if image.size != (-(-self.width // reduction), -(-self.height // reduction)):
                raise ValueError("its headers disagree about its size")
            return _pixels(image, mode)


def opened(media: Any, mode: str, layout: str, most_pixels: int | None) -> JpegFile | NDArray[np.uint8]:
    """Return a JPEG, or else the upright pixels in that mode or in grey, with the axes height, width and channel."""
    if isinstance(media, Path):
        media = media.read_bytes()
    if isinstance(media, Image.Image):
        _check_size(*media.size, most_pixels)
        return _pixels(ImageOps.exif_transpose(media), mode)
    if not isinstance(media, bytes):
        return _of_array(media, mode, layout)
    if jpeg := _plain_jpeg(media, mode):
        _check_size(jpeg.width, jpeg.height, most_pixels)
        return jpeg
    with _opened(media) as image:
        _check_size(*image.size, most_pixels)
        if image.format in ("JPEG", "MPO"):
            return JpegFile(media, *image.size, len(image.getbands()), _orientation(image), is_plain=False)
        ImageOps.exif_transpose(image, in_place=True)
        return _pixels(image, mode)


def source_of(pixels: NDArray[np.uint8], reduction: int = 1) -> ImageSource:
    """Return where the pixels that `opened` or `decoded` gave lie. The caller must keep them."""
    (height, width, channels), (row_step, _, plane_step) = pixels.shape, pixels.strides
    plane_step = 0 if _is_packed(pixels) else plane_step
    return ImageSource(
        pixels.ctypes.data, width * reduction, height * reduction, channels, row_step, plane_step, 0, reduction
    )


def _plain_jpeg(data: bytes, mode: str) -> JpegFile | None:
    if not data.startswith(b"\xff\xd8"):
        return None
    at, frame, has_tags = 2, None, False
    while at + 10 <= len(data) and data[at] == 0xFF and (marker := data[at + 1]) != _START_OF_SCAN:
        if marker in _HUFFMAN_FRAMES:
            frame = struct.unpack_from(">BHHB", data, at + 4)
        has_tags |= marker == _EXIF_OR_XMP
        at += 2 + (data[at + 2] << 8 | data[at + 3])
    # A file that was cut short must fail whichever part of it the crop takes.
    if not frame or not data.startswith(b"\xff\xda", at) or data.rfind(b"\xff\xd9", at) < 0:
        return None
    bits, height, width, channels = frame
    if bits != 8 or channels not in (1, len(mode)):
        return None
    if not has_tags:
        return JpegFile(data, width, height, channels, 1, is_plain=True)
    with _opened(data) as image:
        return JpegFile(data, width, height, channels, _orientation(image), is_plain=True)


def _opened(data: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        raise ValueError(
            f"its {len(data):,} bytes, which begin {data[:12]!r}, have no whole header of {', '.join(_FORMATS)}"
        ) from None


def _orientation(image: Image.Image) -> int:
    found = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(found) if found in range(1, 9) else 1


def _pixels(image: Image.Image, mode: str) -> NDArray[np.uint8]:
    image.load()
    image.info.pop("transparency", None)  # It is dropped in any case, and Pillow would warn of that.
    pixels = np.asarray(image if image.mode in (mode, "L") else image.convert(mode))
    return pixels.reshape(image.height, image.width, -1)


def _of_array(value: Any, mode: str, layout: str) -> NDArray[np.uint8]:
    if value is None:
        raise ValueError("it is null")
    array = np.asarray(value)
    if isinstance(value, list) and array.dtype.kind == "i" and array.size and 0 <= array.min() <= array.max() < 256:
        array = array.astype(np.uint8)  # Python's integers have no width.
    array = array[:, :, None] if array.ndim == 2 else array
    if array.dtype != np.uint8 or array.ndim != 3 or not {array.shape[0], array.shape[2]} & set(_CHANNELS):
        raise ValueError(
            f"it is {type(value).__name__} of {array.dtype} with the shape {np.shape(value)}. Give a file's "
            "bytes, a path, or uint8 pixels with 1, 3 or 4 channels, first or last"
        )
    if np.ndim(value) == 3 and array.shape[0] in _CHANNELS and (layout == "CHW" or array.shape[2] not in _CHANNELS):
        array = array.transpose(1, 2, 0)
    _check_size(array.shape[1], array.shape[0], None)
    array = array[:, :, :3]
    if array.shape[2] > len(mode):
        return _pixels(Image.fromarray(array), mode)
    is_planar = array.strides[1] == 1 and array.strides[2] != 0
    return array if is_planar or _is_packed(array) else np.ascontiguousarray(array)


def _is_packed(pixels: NDArray[np.uint8]) -> bool:
    """Return whether each row's values lie side by side."""
    return bool(pixels[0].flags.c_contiguous)


def _check_size(width: int, height: int, most_pixels: int | None) -> None:
    if not (0 < width <= MOST_SIDE_PIXELS and 0 < height <= MOST_SIDE_PIXELS):
        raise ValueError(f"it has {width:,} x {height:,} pixels, and each side must have 1 to {MOST_SIDE_PIXELS:,}")
    if most_pixels and width * height > most_pixels:
        raise ValueError(
            f"it has {width:,} x {height:,} pixels, and the limit is {most_pixels:,}. If you trust it, raise "
            "PIL.Image.MAX_IMAGE_PIXELS before you call decode_image"
        )

"""Encoded images to RGB pixels."""

import io
from functools import partial
from typing import Any

import numpy as np
import simplejpeg
import torch
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from shardflow import wire
from shardflow.errors import CorruptDataError

type Pixels = NDArray[np.uint8]

MAX_PIXELS = 1 << 27
_SHORTCUT_RATIO = 1.5  # a JPEG that shrinks this much need not match Pillow to the last level
_interpolate = partial(torch.nn.functional.interpolate, mode="bilinear", antialias=True)

EXTENSIONS = frozenset(
    """apng avif blp bmp bw cur dcx dds dib fit fits flc fli ftc ftu gbr gif icb icns ico im j2c j2k jfif jp2 jpc
    jpe jpeg jpf jpg jpx msp pbm pcd pcx pgm png pnm ppm psd pxr ras rgb rgba sgi tga tif tiff vda vst webp xbm
    xpm""".split()  # noqa: SIM905
)


def decode_image(data: bytes, kind: str, size: int | None) -> Any:
    """An RGB image, whatever its format and mode: a Pillow image, or uint8 as a HWC array or a CHW tensor."""
    pixels = _decode_jpeg(data, size)
    is_jpeg = pixels is not None
    if pixels is None:
        image = _decode_with_pillow(data)
        if kind == "pil" and size is None:
            return image
        pixels = np.array(image)
    if size is not None:
        pixels = _resized_centre(pixels, size, is_jpeg)
    if kind == "pil":
        return Image.fromarray(pixels)
    return torch.from_numpy(pixels.transpose(2, 0, 1).copy()) if kind == "torch" else pixels


def _decode_jpeg(data: bytes, size: int | None) -> Pixels | None:
    """None for what is left to Pillow: other formats, CMYK, and JPEGs with flaws, some of which it can read."""
    if not data.startswith(b"\xff\xd8"):
        return None
    try:
        height, width, colorspace, _ = simplejpeg.decode_jpeg_header(data)
    except ValueError, KeyError:
        return None
    _check_pixels(width, height)
    if colorspace in ("CMYK", "YCCK"):
        return None
    # Decoding at a half, a quarter or an eighth saves most of the work, but blurs and aliases: the last factor of two
    # is left to the resize. The decoder's other ratios are slower than none.
    shrink = next((factor for factor in (8, 4, 2) if size and min(height, width) >= 2 * size * factor), None)
    least = {"min_height": -(-height // shrink), "min_width": -(-width // shrink)} if shrink else {}
    # Colour is stored at half size. Smoothing it on the way up gains nothing if the image is then shrunk as much.
    is_shrunk = size is not None and min(height, width) >= _SHORTCUT_RATIO * size * (shrink or 1)
    buffer = None if size else wire.allocate(3 * height * width)  # the pool pays only for pixels that are kept
    try:
        pixels = np.asarray(simplejpeg.decode_jpeg(data, fastupsample=is_shrunk, buffer=buffer, **least))
    except ValueError:
        return None
    # The decoder rounds the size up, so the centre is found from the true one.
    return pixels[_centre(height, width, shrink)] if shrink else pixels


def _decode_with_pillow(data: bytes) -> Image.Image:
    Image.init()
    try:
        # Pillow would hand PostScript to Ghostscript, whatever the file is called. IPTC can wrap any format.
        image = Image.open(io.BytesIO(data), formats=[name for name in Image.ID if name not in ("EPS", "IPTC")])
    except UnidentifiedImageError:
        raise CorruptDataError(f"not an image in a known format (it starts with {data[:12]!r})") from None
    _check_pixels(*image.size)
    return image.convert("RGB")


def _check_pixels(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"the image has {width} x {height} pixels, and the limit is {MAX_PIXELS:,}")


def _centre(height: int, width: int, shrink: int = 1) -> tuple[slice, slice]:
    side = min(height, width)
    top, left, side = (round(length / shrink) for length in ((height - side) // 2, (width - side) // 2, side))
    return slice(top, top + side), slice(left, left + side)


def _resized_centre(pixels: Pixels, size: int, is_jpeg: bool) -> Pixels:
    """The central square, resized as Pillow's antialiased bilinear filter does, five times as fast."""
    # torch's vectorised kernel wants dense channels-last uint8, and NumPy makes that copy faster than torch.
    square = np.ascontiguousarray(pixels[_centre(*pixels.shape[:2])])
    if len(square) == size:  # torch would copy it, and start a team of threads to do so
        return square
    # NumPy makes the views too: each call of torch's lets go of the GIL, and must then wait to get it back.
    batch = torch.from_numpy(square.reshape(1, *square.shape).transpose(0, 3, 1, 2))
    if is_jpeg and len(square) >= _SHORTCUT_RATIO * size:
        # Width is the slow pass, and so gets fewer rows. Pillow does it first, and may round a pixel the other way.
        batch = _interpolate(batch, (size, len(square)))
    return np.ascontiguousarray(_interpolate(batch, (size, size)).numpy()[0].transpose(1, 2, 0))

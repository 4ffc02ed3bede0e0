"""Image files, to and from tensors."""

import io
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from unfooled.errors import InputError
from unfooled.files import PathLike

FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000", "TGA", "ICO")  # none runs a program
MOST_PIXELS = 89_478_485  # Pillow's own
Source = PathLike | IO[bytes]


def read_images(paths: Sequence[PathLike], shape: Sequence[int], crop: float = 1.0) -> Tensor:
    """Read image files as a `uint8` batch of `shape` (channels, height, width), cropped about the centre to fit.

    `crop` is the share of each side that is then kept.
    """
    if not paths:
        raise InputError("There are no images.")
    return torch.stack([read_image(path, os.fspath(path), shape, crop) for path in paths])


@contextmanager
def _opened(source: Source, name: str) -> Iterator[Image.Image]:
    """The file with only its header read. Whatever goes wrong with it inside the block is told under `name`."""
    try:
        Image.init()
        # Pillow warns of odd metadata, which does no harm, and of large images, which are refused here.
        with (
            warnings.catch_warnings(action="ignore"),
            Image.open(source, formats=[f for f in FORMATS if f in Image.OPEN]) as file,
        ):
            if file.width * file.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            yield file
    except Image.DecompressionBombError as error:
        raise InputError(f"{name} has more than {MOST_PIXELS:,} pixels, which is the limit. Scale it down.") from error
    except UnidentifiedImageError as error:
        raise InputError(f"{name} can't be read as an image: it is none of {', '.join(FORMATS)}.") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InputError(f"{name} can't be read as an image: {getattr(error, 'strerror', None) or error}") from error


def shape_of(source: Source, name: str) -> tuple[int, int, int]:
    """Channels, height and width, as a viewer shows the image. Only its header is read."""
    with _opened(source, name) as file:
        turned = "exif" in file.info and file.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
        width, height = file.size[::-1] if turned else file.size
        return 1 if file.mode[0] in "1LIF" and file.mode != "LAB" else 3, height, width


def read_image(source: Source, name: str, shape: Sequence[int], crop: float = 1.0) -> Tensor:
    with _opened(source, name) as file:
        least = int(2 * max(shape[1:]) / crop)
        file.draft(None, (least, least))  # a JPEG decodes several times faster at a fraction of its size
        image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I"):  # 16 bits, which Pillow's own conversion would clip and not scale
            image = _scaled(np.asarray(image), 65535)
        elif image.mode == "F":
            image = _scaled(np.asarray(image), 1)
        return fitted(image, shape, crop)


def _scaled(values: np.ndarray, white: int) -> Image.Image:
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values range from {values.min():g} to {values.max():g}, and white must be {white}")
    return Image.fromarray((values * (255 / white)).round().astype(np.uint8))


def fitted(image: Image.Image, shape: Sequence[int], crop: float = 1.0) -> Tensor:
    channels, height, width = shape
    if channels not in (1, 3):
        raise InputError(f"Image files give 1 or 3 channels, and the model takes {channels}.")
    if image.has_transparency_data:  # as a viewer shows it
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = ImageOps.fit(image.convert("L" if channels == 1 else "RGB"), (width, height), bleed=(1 - crop) / 2)
    return torch.from_numpy(np.array(image)).view(height, width, -1).permute(2, 0, 1)


def to_bytes(images: Tensor) -> Tensor:
    """Round images in [0, 1] to 8 bits."""
    return (images * 255).round().to(torch.uint8)


def png(image: Tensor) -> bytes:
    """One CHW image in [0, 1] as a PNG file. Only grey and RGB keep all their channels."""
    pixels = to_bytes(image[:3] if len(image) >= 3 else image[:1]).permute(1, 2, 0).squeeze(2)
    buffer = io.BytesIO()
    Image.fromarray(pixels.cpu().numpy()).save(buffer, "PNG")
    return buffer.getvalue()

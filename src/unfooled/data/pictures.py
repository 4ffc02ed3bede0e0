"""Image files, to and from tensors."""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import IO

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from unfooled.errors import InputError
from unfooled.runtime.files import PathLike
from unfooled.runtime.inputs import ROUNDING

# Pillow decodes each of these itself. For some other formats it would run an external program.
FORMATS = "JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "HEIF", "JPEG2000", "TGA", "ICO"
MOST_PIXELS = 89_478_485  # Pillow's own limit
DARKEST_WHITE = 32  # values that all lie below this are not taken for bytes
TURNS = dict(zip(range(2, 9), (Image.Transpose(n) for n in (0, 3, 1, 5, 4, 6, 2)), strict=True))  # by EXIF orientation
Source = PathLike | IO[bytes]
Shape = tuple[int, int, int]


class UnknownWhiteError(InputError):
    """An image has room for 16 bits or more and uses fewer. It may be dark, or have a lower value for white."""


@dataclass(frozen=True)
class Framing:
    """How a stored image becomes a model's input.

    Attributes:
        shape: Channels, height and width.
        crop: The share of each side that is kept, after a crop about the centre to the shape's proportions.
        transform: The model's own way to crop and scale, which then takes the place of that.
        white_level: The value of white, in images that don't have 8 bits.
    """

    shape: Shape
    crop: float = 1.0
    transform: Callable[[Image.Image], Tensor] | None = None
    white_level: float | None = None


@cache
def _formats() -> list[str]:
    Image.init()
    with suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    return [name for name in FORMATS if name in Image.OPEN]


@contextmanager
def _opened(source: Source, name: str) -> Iterator[Image.Image]:
    """The file with only its header read. A failure to read it becomes an error with `name`."""
    try:
        # Pillow warns of odd metadata, which does no harm, and of large images, which are refused here.
        with warnings.catch_warnings(action="ignore"), Image.open(source, formats=_formats()) as file:
            if file.width * file.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            yield file
    except Image.DecompressionBombError as error:
        raise InputError(f"{name} has more than {MOST_PIXELS:,} pixels, which is the limit. Scale it down.") from error
    except UnidentifiedImageError as error:
        heic = name.lower().endswith((".heic", ".heif")) and "HEIF" not in _formats()
        cause = "HEIC needs pillow-heif: pip install pillow-heif" if heic else f"it is none of {', '.join(_formats())}."
        raise InputError(f"{name} can't be read as an image: {cause}") from error
    except UnknownWhiteError as error:
        raise UnknownWhiteError(f"{name}: {error}") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InputError(f"{name} can't be read as an image: {getattr(error, 'strerror', None) or error}") from error


def _orientation(file: Image.Image) -> int:
    """Only this tag is read, since cameras and editors often give others a wrong type."""
    value = file.getexif().get(ExifTags.Base.Orientation, 1)
    return int(value) if str(value).removesuffix(".0").isdecimal() else 1


def shape_of(source: Source, name: str) -> Shape:
    """Channels, height and width, as a viewer shows the image. Only its header is read."""
    with _opened(source, name) as file:
        width, height = file.size[::-1] if "exif" in file.info and _orientation(file) in (5, 6, 7, 8) else file.size
        return 1 if file.mode[0] in "1LIF" and file.mode != "LAB" else 3, height, width


def _deep_values(file: Image.Image) -> np.ndarray | None:
    """The values of an image with more than 8 bits. Of a colour one, Pillow keeps only the upper 8."""
    if file.mode[0] in "IF":
        return np.asarray(file)
    if any(";16" in str(tile[3]) and "BGR;16" not in str(tile[3]) for tile in getattr(file, "tile", ())):
        return np.asarray(file.convert("RGB")).astype(np.uint16) * 257
    return None


def uses_sixteen_bits(source: Source, name: str) -> bool:
    with _opened(source, name) as file:
        return (values := _deep_values(file)) is not None and file.mode != "F" and values.max() >= 2**15


def read_image(source: Source, name: str, framing: Framing) -> Tensor:
    with _opened(source, name) as file:
        if framing.transform is None:  # a JPEG decodes several times faster at a fraction of its size
            file.draft(None, (least := int(2 * max(framing.shape[1:]) / framing.crop), least))
        image: Image.Image = file
        if (values := _deep_values(file)) is not None:
            white = framing.white_level or _usual_white(values)
            if values.ndim == 2:
                image = Image.fromarray(scaled_to_bytes(values, white))
            elif white != 65535:
                raise ValueError("it has 16-bit colour, of which Pillow reads only 8 bits. Save it with 8.")
        file.load()  # a TIFF file is turned as it is loaded
        turn = TURNS.get(_orientation(file))
        return fitted(image if turn is None else image.transpose(turn), framing)


def _usual_white(values: np.ndarray) -> float:
    if values.dtype.kind == "f":
        return 1
    if values.max() < 2**15:
        raise UnknownWhiteError(
            f"it has room for 16 bits or more, but its values reach only {values.max()}, so it is unclear which is "
            "white. Give --white-level: 255 for 8 bits, 4095 for 12, or 65535 for 16."
        )
    return 65535


def scaled(values: np.ndarray, white: float) -> np.ndarray:
    """`values` in [0, 1], given that of white."""
    if not -ROUNDING * white <= values.min() <= values.max() <= (1 + ROUNDING) * white:
        raise ValueError(
            f"its values range from {values.min():g} to {values.max():g}, and must lie between 0 and {white:g}. "
            + ("Divide them by 255, or give" if white == 1 and DARKEST_WHITE < values.max() <= 255 else "Give")
            + " the value of white with --white-level."
        )
    return (values.astype(np.float32) / np.float32(white)).clip(0, 1)


def scaled_to_bytes(values: np.ndarray, white: float) -> np.ndarray:
    return (255 * scaled(values, white)).round().astype(np.uint8)


def fitted(image: Image.Image, framing: Framing) -> Tensor:
    channels, height, width = framing.shape
    if channels not in (1, 3):
        raise InputError(f"Image files give 1 or 3 channels, and the model takes {channels}.")
    if image.has_transparency_data:  # as a viewer shows it
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    if framing.transform:
        if max(image.size) / min(image.size) * (max(height, width) / framing.crop) ** 2 > MOST_PIXELS:
            raise ValueError(f"at {image.width} × {image.height} it is too narrow to be scaled for this model")
        return framing.transform(image)
    image = ImageOps.fit(image, (width, height), bleed=(1 - framing.crop) / 2)
    return torch.from_numpy(np.array(image)).view(height, width, -1).permute(2, 0, 1)


def to_bytes(images: Tensor) -> Tensor:
    """Round images in [0, 1] to 8 bits."""
    return (images * 255).round().to(torch.uint8)


def through_jpeg(images: Tensor, quality: int) -> Tensor:
    """Grey or RGB images in [0, 1] as they come back from JPEG files."""
    if images.shape[1] not in (1, 3):
        raise InputError(f"JPEG takes grey or RGB images, and these have {images.shape[1]} channels.")

    def compressed(pixels: Tensor) -> Tensor:
        Image.fromarray(pixels.squeeze(2).numpy()).save(buffer := io.BytesIO(), "JPEG", quality=quality)
        return torch.from_numpy(np.array(Image.open(buffer, formats=["JPEG"]))).view(pixels.shape)

    pixels = to_bytes(images.detach().clamp(0, 1)).permute(0, 2, 3, 1).contiguous().cpu()
    with torch._C.DisableTorchFunction():  # the audit's tracer need only see the input and the output
        decoded = torch.stack([compressed(image) for image in pixels]).permute(0, 3, 1, 2).contiguous()
    return decoded.to(images) / 255


def png(image: Tensor) -> bytes:
    """One CHW image in [0, 1] as a PNG file. Only grey and RGB keep all their channels."""
    pixels = to_bytes(image[:3] if len(image) >= 3 else image[:1]).permute(1, 2, 0).squeeze(2)
    buffer = io.BytesIO()
    Image.fromarray(pixels.cpu().numpy()).save(buffer, "PNG")
    return buffer.getvalue()

"""Image files, to and from tensors."""

import io
import warnings
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from unfooled.errors import InputError
from unfooled.files import PathLike


def read_images(paths: Sequence[PathLike], shape: Sequence[int]) -> Tensor:
    """Read image files as a `uint8` batch of `shape` (channels, height, width), cropped about the centre to fit."""
    if not paths:
        raise InputError("There are no images.")
    return torch.stack([_read(path, *shape) for path in paths])


def _read(path: PathLike, channels: int, height: int, width: int) -> Tensor:
    try:
        with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning), Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except (OSError, ValueError, Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise InputError(f"{path} can't be read as an image: {getattr(error, 'strerror', None) or error}") from error
    if image.mode.startswith("I"):  # 16 bits, which Pillow's own conversion would clip and not scale
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:  # as a viewer shows it
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = ImageOps.fit(image.convert("L" if channels == 1 else "RGB"), (width, height))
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

"""Augmentation of whole batches, on their device."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from unfooled.runtime.storage import as_floats


@dataclass(frozen=True)
class Augmentation:
    """Random changes to training images, made a batch at a time on the images' device. Empty areas become black.

    Args:
        shift: The most pixels by which an image is moved along each axis.
        flip: Whether to mirror a random half of the images from left to right.
        turn: The most degrees by which an image is rotated.
        stretch: The largest random stretch and shear, as a share of each side.
    """

    shift: int = 0
    flip: bool = False
    turn: float = 0
    stretch: float = 0

    def __call__(self, images: Tensor) -> Tensor:
        """Change each image of a batch independently, with PyTorch's global generator.

        Args:
            images: Images as `uint8` or as floats in [0, 1], NCHW.

        Returns:
            Images of the same shape. They are floats if `turn` or `stretch` is set, and otherwise keep their type.
        """
        count, _, height, width = images.shape
        if self.turn or self.stretch:
            images = self._distort(as_floats(images))
        elif self.shift:
            windows = F.pad(images, [self.shift] * 4).unfold(2, height, 1).unfold(3, width, 1)
            top, left = torch.randint(2 * self.shift + 1, (2, count), device=images.device)
            images = windows[torch.arange(count, device=images.device), :, top, left]
        if self.flip:
            mirrored = torch.rand(count, 1, 1, 1, device=images.device) < 0.5
            images = torch.where(mirrored, images.flip(3), images)
        return images

    def _distort(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        angle, *stretch, right, down = torch.rand(7, len(images), device=images.device, dtype=images.dtype) * 2 - 1
        cos, sin = (angle * math.radians(self.turn)).cos(), (angle * math.radians(self.turn)).sin()
        linear = torch.stack([cos, -sin, sin, cos]) + self.stretch * torch.stack(stretch)
        move = torch.stack([right / width, down / height]) * 2 * self.shift
        matrices = torch.cat([linear.T.reshape(-1, 2, 2), move.T[..., None]], 2)
        grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
        return F.grid_sample(images, grid, align_corners=False)

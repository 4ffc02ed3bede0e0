"""Augmentation of whole batches, on their device."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Augmentation:
    """Move each image by up to `shift` pixels, filling with black, and mirror half of them if `flip`."""

    shift: int = 0
    flip: bool = False

    def __call__(self, images: Tensor) -> Tensor:
        count, _, height, width = images.shape
        if self.shift:
            windows = F.pad(images, [self.shift] * 4).unfold(2, height, 1).unfold(3, width, 1)
            top, left = torch.randint(2 * self.shift + 1, (2, count), device=images.device)
            images = windows[torch.arange(count, device=images.device), :, top, left]
        if self.flip:
            mirrored = torch.rand(count, 1, 1, 1, device=images.device) < 0.5
            images = torch.where(mirrored, images.flip(3), images)
        return images

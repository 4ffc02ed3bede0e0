"""The retina of Mnih et al. 2014: patches around one place, each twice as wide as the last, all pooled to one size."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor


class Retina:
    """Holds a batch of images, ready for any number of glimpses. Beyond an image's edge all is black.

    A location is (down, across), from -1 at the first pixel to 1 at the last. The patch of side s at pixel c covers
    c - s // 2 up to, but not including, c - s // 2 + s.

    Every scale's box filter is applied once, at every position. A glimpse is then one `gather`, at any scale.
    """

    def __init__(self, images: Tensor, patch: int, scales: int) -> None:
        count, channels, height, width = images.shape
        padding = patch * 2 ** (scales - 1) // 2 + 1
        level = F.pad(images, [padding] * 4)
        self.stride, area = level.shape[3], level.shape[2] * level.shape[3]
        levels, offsets, start = [level.view(count, -1)], [], 0
        count_to = partial(torch.arange, device=images.device)  # a copy from the CPU would wait for a GPU
        for scale in range(scales):
            if scale:  # rows lie end to end, so a step down is `stride` places on
                half = 2 ** (scale - 1)
                pairs = levels[-1][:, :-half] + levels[-1][:, half:]
                levels.append((pairs[:, : -half * self.stride] + pairs[:, half * self.stride :]) / 4)
            steps = count_to(patch) * 2**scale + padding - patch * 2**scale // 2
            offsets.append(start + count_to(channels)[:, None, None] * area + steps[:, None] * self.stride + steps)
            start += levels[-1].shape[1]
        self.pixels, self.offsets = torch.cat(levels, 1), torch.stack(offsets).flatten()
        self.last = count_to(2, dtype=torch.promote_types(images.dtype, torch.float32)) * (width - height) + height - 1

    def centres(self, locations: Tensor) -> Tensor:
        """Locations in pixels."""
        return (locations.clamp(-1, 1) + 1) * (self.last / 2)

    def _gather(self, centres: Tensor) -> Tensor:
        whole = centres.detach().nan_to_num(0).long()
        places = (whole[..., :1] * self.stride + whole[..., 1:]) + self.offsets
        return self.pixels.gather(1, places.view(len(self.pixels), -1)).view(places.shape)

    def __call__(self, locations: Tensor, *, smooth: bool = False) -> Tensor:
        """From locations (images, rollouts, 2) to glimpses (images, rollouts, scales × channels × patch × patch).

        If `smooth`, a glimpse blends the four whole-pixel ones around it, and so has a gradient for its location.
        """
        centres = self.centres(locations)
        if not smooth:
            return self._gather(centres.detach() + 0.5)
        corner = torch.minimum(centres.detach().floor(), self.last - 1)
        down, across = (centres - corner).to(self.pixels.dtype).split(1, -1)
        around = [self._gather(corner + corner.new_tensor([row, column])) for row in (0, 1) for column in (0, 1)]
        return torch.lerp(around[0].lerp(around[1], across), around[2].lerp(around[3], across), down)

"""The patch threat."""

import math
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from unfooled.errors import InputError
from unfooled.threats.geometry import channel_signs, per_image, uniform_noise
from unfooled.threats.masks import open_region
from unfooled.threats.pixels import PixelThreat, changed
from unfooled.threats.queries import Query, Window


class Patch(PixelThreat):
    """One square changes, anywhere in the image and by any amount, as if a sticker were put there.

    Args:
        radius: The square's side in pixels, such as 5. An attack also takes one for each image. Without one, the
            smallest is sought.
        mask: What may change, as `Threat` describes it. The square may reach beyond it, and changes nothing there.

    Raises:
        InputError: A side is not a whole number from 0 to 10⁹, or the mask can't be used.
    """

    symbol, movable, customary_radii = "patch", True, (5, 5, 32)

    @classmethod
    def spell(cls, radius: float) -> str:
        return f"{radius:.0f} × {radius:.0f}"

    def in_words(self) -> str:
        return f"paint one square of {self.spell(self.eps)} pixels, anywhere in the image"

    def for_images(self, count: int, like: Tensor) -> Self:
        if self.radius is not None and (side := float(torch.as_tensor(self.radius).max())) > max(like.shape[2:]):
            height, width = like.shape[2:]
            raise InputError(f"A patch of {self.spell(side)} pixels does not fit into images of {width} × {height}.")
        return super().for_images(count, like)

    def measure(self, change: Tensor) -> Tensor:
        pixels = changed(change)[:, 0]
        return torch.maximum(_span(pixels.amax(1)), _span(pixels.amax(2)))

    def _chosen(self, worth: Tensor, size: Tensor) -> Tensor:
        height, width = worth.shape[2:]
        sums = _running_sums(_running_sums(worth[:, 0], size).mT, size).mT
        rows, columns = (torch.arange(length, device=size.device) for length in (height, width))
        last_row, last_column = ((length - size[:, None]).clamp_min_(0) for length in (height, width))
        outside = (rows > last_row)[:, :, None] | (columns > last_column)[:, None]
        corner = sums.masked_fill(outside, -math.inf).flatten(1).argmax(1, keepdim=True)
        return _squares(worth, torch.cat([corner // width, corner % width], 1), size).to(worth)

    def places(self, like: Tensor, most: int, generator: torch.Generator) -> Tensor:
        """Lay a grid over the positions that the patch can have, with a spacing of at least 2 and a random offset.

        Args:
            like: Images.
            most: The most positions along each side.
            generator: The source of the offset.

        Returns:
            The row and the column of each position's top left corner.
        """
        side, lines = max(int(torch.as_tensor(self.radii).min()), 1), []
        offsets = torch.rand(2, generator=generator, device=generator.device).tolist()
        for span, offset in zip(open_region(self.mask) or map(range, like.shape[2:]), offsets, strict=True):
            count = max(len(span) - side + 1, 1)
            spacing = min(max(2, math.ceil(count / most)), count)
            lines.append(span.start + torch.arange(int(offset * spacing), count, spacing, device=like.device))
        return torch.cartesian_prod(*lines)

    def placed(self, origin: Tensor, corners: Tensor) -> Tensor:
        """Put the patch at a position in each image.

        Args:
            origin: The images.
            corners: One of `places` for each.

        Returns:
            A mask for each image, which is True where it may then change.
        """
        sides = self._whole(self.radii, origin)
        last = (torch.tensor(origin.shape[2:], device=origin.device) - sides[:, None]).clamp_min_(0)
        return self.masked(_squares(origin, torch.minimum(corners, last), sides))

    def _bonus(self, share: Tensor) -> Tensor:
        """A small patch is soon painted anew, and does best if it is free to move. A large one should stay."""
        return ((per_image(self.radii, share) - 4) / 24).clamp(0, 2)

    def sample(self, origin: Tensor, generator: torch.Generator | None = None) -> Tensor:
        worth = uniform_noise(origin[:, :1], generator)
        if self.mask is not None:
            worth = self.masked(worth.abs_().expand_as(origin)).amax(1, keepdim=True)
        return self._keep(self._random_corner(origin, generator), origin, worth, self.radii)

    def next_query(self, best: Tensor, origin: Tensor, slope: Tensor | None, query: Query) -> tuple[Tensor, Window]:
        """Move the patch and recolour a square within it in turn, both by ever less, as Sparse-RS does."""
        inside = self._chosen(changed(best - origin), self._whole(self.radii, best))
        if query.number % 2:
            places = zip(query.places[:2], best.shape[2:], strict=True)
            shifts = [round((2 * place - 1) * max(query.area * 2 * length, 1.49)) for place, length in places]
            x = torch.lerp(origin, best.roll(shifts, (2, 3)), inside.roll(shifts, (2, 3)))
            return self.project(x, origin), (slice(None),)
        colour = channel_signs(best, 1, 1, query.generator).clamp_min_(0).expand_as(best)
        side = (per_image(self.radii, best) * math.sqrt(query.area)).clamp_min(1)
        worth = uniform_noise(inside, query.generator).abs_().mul_(inside)
        return self.confined(self._keep(torch.lerp(best, colour, inside), best, worth, side), origin), (slice(None),)


def _squares(like: Tensor, corners: Tensor, sides: Tensor) -> Tensor:
    """For each image, True within the square that has this top left corner and this side."""
    offsets = (
        torch.arange(length, device=like.device) - corners[:, n, None] for n, length in enumerate(like.shape[2:])
    )
    down, across = ((each >= 0) & (each < sides[:, None]) for each in offsets)
    return down[:, None, :, None] & across[:, None, None]


def _span(lines: Tensor) -> Tensor:
    """The distance from each row's first 1 to its last, with both ends counted."""
    return (lines.cumsum(1).sign_() * lines.flip(1).cumsum(1).flip(1).sign_()).sum(1)


def _running_sums(values: Tensor, lengths: Tensor) -> Tensor:
    """Along the last axis, the sum of each image's `lengths` values from each place on."""
    totals, count = F.pad(values.cumsum(2), (1, 0)), values.shape[2]
    ends = (torch.arange(count, device=values.device) + lengths[:, None]).clamp_max_(count)
    return totals.gather(2, ends[:, None].expand_as(values)) - totals[:, :, :-1]

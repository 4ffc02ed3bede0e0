"""What the threats share that limit which pixels change, and not by how much."""

from abc import abstractmethod
from typing import Self

import torch
from torch import Tensor

from unfooled.errors import InputError, require_size
from unfooled.threats.base import Threat
from unfooled.threats.geometry import TINY, Size, linf_norm, per_image, unit

UNCHANGED = 2e-7  # two ways of dividing a byte by 255 can differ by this much


class PixelThreat(Threat):
    """Its radius is a whole number. A search may hold a fraction, which counts as the whole number below it."""

    sparse, whole_numbers, takes_mask = True, True, True
    path_length = 10.0

    def _require_radius(self, radius: float) -> None:
        require_size("The radius", radius, zero=True, most=self.largest_radius)
        if radius != round(radius):
            raise InputError(f"The radius of {type(self).__name__} counts pixels, so it can't be {radius:g}.")

    @classmethod
    def spell(cls, radius: float) -> str:
        return f"{radius:,.0f}"

    def scaled(self, factor: float) -> Self:
        return self.with_radius(float(round(super().scaled(factor).eps)))

    @abstractmethod
    def _chosen(self, worth: Tensor, size: Tensor) -> Tensor:
        """The allowed pixels, for each image's `size`, whose `worth` adds up to most, as 0s and 1s like `worth`."""

    def _keep(self, x: Tensor, origin: Tensor, worth: Tensor, size: Size) -> Tensor:
        """`x` at the pixels that are worth most, and `origin` elsewhere."""
        return torch.lerp(origin, x, self._chosen(worth, self._whole(size, worth)))

    @staticmethod
    def _whole(size: Size, like: Tensor) -> Tensor:
        """A whole number for each image."""
        return per_image(size, like).flatten().add(1e-4).long().expand(len(like))

    def project(self, x: Tensor, origin: Tensor) -> Tensor:
        x = self.confined(x.nan_to_num(0).clamp_(0, 1), origin)
        squares = (x - origin).square_().sum(1, keepdim=True)
        return self._keep(x, origin, squares.add_(squares.sign()), self.radii)  # so that the faintest change counts

    def _corner(self, x: Tensor, direction: Tensor) -> Tensor:
        """`x` with every value at the end of [0, 1] that `direction` points to."""
        return self.masked(direction).sign().add_(x).clamp_(0, 1)

    def step(self, x: Tensor, gradient: Tensor, size: Size) -> Tensor:
        corner = self._corner(x, gradient)
        return self._keep(corner, x, gain(gradient, corner - x), size)

    def ascend(self, x: Tensor, gradient: Tensor, size: Size, origin: Tensor, done: float) -> Tensor:
        """Changed pixels move by `size` radii of their range, and the others are tried at its ends. Of all those, the
        ones that gain most to first order are kept, so a step also chooses anew which pixels change.

        The first order underrates pixels whose values have been searched for, so after the start they get a bonus.
        """
        gradient, held = unit(gradient), changed(x - origin) * (done > 0)
        share = (per_image(size, x) / per_image(self.radii, x).clamp_min(1)).clamp_max_(1)
        moved = torch.addcmul(x, self.masked(gradient).sign(), share).clamp_(0, 1)
        x = torch.lerp(self._corner(origin, gradient), moved, held)
        worth = gain(gradient, x - origin).clamp_min_(0)
        worth.addcmul_(held, self._bonus(share) * per_image(linf_norm(worth).clamp_min_(TINY), x))
        return self._keep(x, origin, worth, self.radii)

    @abstractmethod
    def _bonus(self, share: Tensor) -> Tensor:
        """What a changed pixel gets on top of its gain, in gains of the best pixel, in a step of this `share`."""

    def dual(self, gradient: Tensor) -> Tensor:
        return gain(self.masked(gradient), gradient.sign()).flatten(1).amax(1)

    def _random_corner(self, origin: Tensor, generator: torch.Generator | None) -> Tensor:
        return self.confined(torch.empty_like(origin).random_(2, generator=generator), origin)


def gain(gradient: Tensor, change: Tensor) -> Tensor:
    """What each pixel's change, in all its channels, adds to a linear function."""
    return (gradient * change).sum(1, keepdim=True)


def changed(change: Tensor) -> Tensor:
    """1 at each pixel that has changed in any channel, and 0 elsewhere."""
    return change.abs().amax(1, keepdim=True).sub_(UNCHANGED).clamp_min_(0).sign_()

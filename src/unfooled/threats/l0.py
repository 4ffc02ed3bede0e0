"""The L0 threat."""

import torch
from torch import Tensor

from unfooled.threats.geometry import descending_order, per_image, uniform_noise
from unfooled.threats.pixels import PixelThreat, changed
from unfooled.threats.queries import Query, Window


class L0(PixelThreat):
    """At most so many pixels change, each in all its channels and by any amount.

    Args:
        radius: The number of pixels, such as 12. An attack also takes one for each image. Without one, the fewest are
            sought.
        mask: What may change, as `Threat` describes it.

    Raises:
        InputError: A radius is not a whole number from 0 to 10⁹, or the mask can't be used.
    """

    customary_radii = 12, 24, 150

    def in_words(self) -> str:
        return f"change any {self.spell(self.eps)} pixel{'s' * (self.eps != 1)}, by any amount"

    def measure(self, change: Tensor) -> Tensor:
        return changed(change).sum((1, 2, 3))

    def _chosen(self, worth: Tensor, size: Tensor) -> Tensor:
        order = descending_order(worth.flatten(1).clamp_min(0).abs_())
        first = torch.arange(order.shape[1], device=order.device) < size[:, None]
        return worth.new_empty(order.shape).scatter_(1, order, first.to(worth)).view_as(worth)

    def _bonus(self, share: Tensor) -> Tensor:
        """It grows as the steps shrink, and with the number of pixels, since many interact more."""
        return (1 - share) * (per_image(self.radii, share).sqrt() / 6).clamp_max_(3)

    def sample(self, origin: Tensor, generator: torch.Generator | None = None) -> Tensor:
        corner = self._random_corner(origin, generator)
        worth = uniform_noise(origin[:, :1], generator).abs_().mul_(changed(corner - origin))
        return self._keep(corner, origin, worth, self.radii)

    def next_query(self, best: Tensor, origin: Tensor, slope: Tensor | None, query: Query) -> tuple[Tensor, Window]:
        """Exchange some of the changed pixels for random ones of random colours, as Sparse-RS does."""
        corner, chance = (
            self._random_corner(origin, query.generator),
            uniform_noise(best[:, :1], query.generator).abs_(),
        )
        radii = per_image(self.radii, best).flatten()
        # The further a colour is from its pixel's, the likelier it is to be drawn.
        contrast = (corner - origin).abs_().mean(1, keepdim=True).pow_(3).mul_(changed(corner - best))
        fresh = self._keep(
            corner, best, contrast / chance.log().neg_().clamp_min_(1e-6), (query.area / 2 * radii).clamp_min(1)
        )
        chance = uniform_noise(chance, query.generator).abs_()
        worth = changed(fresh - origin) * (1 + changed(fresh - best) + chance)
        return self._keep(fresh, origin, worth, radii), (slice(None),)

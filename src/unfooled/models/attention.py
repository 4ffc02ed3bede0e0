"""Recurrent attention (Mnih et al. 2014, as Moskovitz 2018 has it): classify from a few glimpses, chosen in turn."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unfooled.errors import InputError, require_count, require_size
from unfooled.models.base import Architecture

MOST_GLIMPSES, MOST_ROLLOUTS, WIDEST_PATCH = 100, 1000, 2048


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


@dataclass(frozen=True)
class Rollout:
    """The sequences of glimpses that `RecurrentAttention.look` took. Each tensor's first axes are images and rollouts.

    Attributes:
        logits: The class scores after the last glimpse.
        locations: Where each glimpse was taken, as (down, across).
        means: The policy's proposal for each location.
        states: The LSTM's state that each proposal came from.
    """

    logits: Tensor
    locations: Tensor  # as sampled, so they may lie beyond -1..1; the retina looks at the nearest place inside
    means: Tensor
    states: Tensor


class RecurrentAttention(Architecture):
    """A classifier that looks at a few small parts of an image in turn (Mnih et al. 2014; Moskovitz 2018).

    Each look, or glimpse, is a set of square patches around one location. An LSTM accumulates the glimpses, and a
    policy proposes the next location. One whole sequence of glimpses is a rollout. The locations are sampled in eval
    mode too, so the model is random. Its scores are the log of the mean probabilities over its rollouts. It takes
    images of any size, and is trained with `uf.training.Reinforce`.

    Args:
        shape: The channels, height and width of the images.
        classes: The number of classes, at least 2.
        glimpses: The number of glimpses in a rollout, at most 100.
        patch: The side of the smallest patch, in pixels. The wider ones are pooled to this size.
        scales: The number of patches in a glimpse, each twice as wide as the last, up to 2,048 pixels. By default there
            are enough for the widest to span 60% of the image.
        rollouts: The number of rollouts that are averaged in eval mode, at most 1,000. Train mode takes one.
        spread: The standard deviation of a location around the policy's proposal. Locations run from -1 to 1.
        random_looks: Whether to ignore the policy and look anywhere. This control shows what the policy has learned.

    Raises:
        InputError: The shape or a size is out of range.
    """

    name = "attention"
    refused_rules: ClassVar[dict[str, str]] = {"dfa": "its class head, policy and baseline each have their own error"}

    def __init__(
        self,
        shape: Sequence[int] = (1, 28, 28),
        classes: int = 10,
        glimpses: int = 6,
        patch: int = 9,
        scales: int | None = None,
        rollouts: int = 10,
        spread: float = 0.1,
        random_looks: bool = False,
    ) -> None:
        require_count("patch", patch)
        if scales is None:
            scales = 1 + max(0, math.ceil(math.log2(0.6 * max(*shape[1:], 1) / patch)))
        super().__init__(shape, classes, glimpses=glimpses, patch=patch, scales=scales, rollouts=rollouts)
        require_size("spread", spread)
        if glimpses > MOST_GLIMPSES or rollouts > MOST_ROLLOUTS or patch > WIDEST_PATCH >> (scales - 1):
            raise InputError(
                f"The limits are {MOST_GLIMPSES} glimpses, {MOST_ROLLOUTS} rollouts, "
                f"and {WIDEST_PATCH} pixels for the widest patch."
            )
        self.glimpses, self.patch, self.scales, self.rollouts = glimpses, patch, scales, rollouts
        self.spread, self.random_looks = spread, bool(random_looks)
        self._settings |= {"spread": spread, "random_looks": self.random_looks}
        self.what = nn.Linear(scales * shape[0] * patch**2, 128)
        self.where = nn.Linear(2, 128)
        self.glimpse = nn.Linear(256, 256)
        self.gates = nn.Linear(512, 4 * 256)  # the LSTM, as a Linear layer so that feedback rules reach it
        self.policy = nn.Linear(256, 2)
        self.baseline = nn.Linear(256, 1)
        self.head = nn.Linear(256, classes)

    def look(
        self, images: Tensor, rollouts: int = 1, *, smooth: bool = False, detach: bool = False, reach: int | None = None
    ) -> Rollout:
        """Take the glimpses, and record where they fell.

        Args:
            images: A batch of images in [0, 1].
            rollouts: The number of independent sequences of glimpses for each image.
            smooth: Whether glimpses may lie between pixels, which gives their content a gradient for their location.
            detach: Whether to cut the gradient at each sampled location, as REINFORCE needs.
            reach: If given, the gradient reaches the image only through this many first glimpses.

        Returns:
            A record of `logits` in the shape (images, rollouts, classes), and of the sampled `locations`, the policy's
            `means` and the LSTM's `states`, each in the shape (images, rollouts, glimpses, values).
        """
        retina = Retina(images, self.patch, self.scales)
        state = cell = images.new_zeros(len(images), rollouts, 256)
        steps = []
        for number in range(self.glimpses):
            mean = self.policy(state).to(images.dtype).tanh()
            drawn = torch.rand_like(mean) * 2 - 1 if self.random_looks else mean + self.spread * torch.randn_like(mean)
            location = drawn.detach() if detach else drawn
            steps.append((location, mean, state))
            seen = retina(location, smooth=smooth).unflatten(2, (self.scales, -1, self.patch**2, 1))
            seen = seen if reach is None or number < reach else seen.detach()
            both = torch.cat([self.what(self.normalize(seen).flatten(2)), self.where(location.clamp(-1, 1))], 2)
            glimpse = self.glimpse(both.relu()).relu()
            gates = self.gates(torch.cat([glimpse, state.to(glimpse.dtype)], 2))
            sigmoid_gates, candidate = gates.split([3 * 256, 256], 2)
            input_gate, forget_gate, output_gate = sigmoid_gates.sigmoid().chunk(3, 2)
            cell = input_gate * candidate.tanh() + forget_gate * cell.to(forget_gate.dtype)
            state = output_gate * cell.tanh()
        return Rollout(self.head(state), *(torch.stack(column, 2) for column in zip(*steps, strict=True)))

    def _scores(self, images: Tensor, rollouts: int, smooth: bool = False) -> Tensor:
        return self.look(images, rollouts, smooth=smooth).logits.log_softmax(2).logsumexp(1) - math.log(rollouts)

    def forward(self, x: Tensor) -> Tensor:
        return self._scores(x, 1 if self.training else self.rollouts)

    def attack_views(self) -> dict[str, Callable[[Tensor], Tensor]]:
        """Offer the audit functions to take gradients from. Each takes a single rollout.

        Returns:
            Two functions by name. In both, the gradient reaches the image through every glimpse. In the second,
            glimpses may lie between pixels, so the gradient also shows how to move them.
        """
        return {
            "every glimpse": partial(self._scores, rollouts=1),
            "glimpses and locations": partial(self._scores, rollouts=1, smooth=True),
        }

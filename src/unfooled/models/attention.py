"""Recurrent attention (Mnih et al. 2014, as Moskovitz 2018 has it): classify from a few glimpses, chosen in turn."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn

from unfooled.errors import InputError, require_count, require_size
from unfooled.models.base import Architecture
from unfooled.models.retina import Retina

MOST_GLIMPSES, MOST_ROLLOUTS, WIDEST_PATCH = 100, 1000, 2048


@dataclass(frozen=True)
class Rollout:
    """The axes are images, rollouts and, for all but `logits`, glimpses. Each mean comes from its state."""

    logits: Tensor
    locations: Tensor  # as sampled, so they may lie beyond -1..1; the retina looks at the nearest place inside
    means: Tensor
    states: Tensor


class RecurrentAttention(Architecture):
    """Takes `glimpses` looks, each with `scales` patches of `patch` × `patch` values. Works on any image size.

    By default there are enough scales for the widest patch to span 60% of the image.

    Each location is drawn around the policy's choice with the standard deviation `spread`, in eval mode too, where the
    scores are the log of the mean probabilities over `rollouts`. With `random_looks` it ignores its policy and looks
    anywhere: the control that shows what the policy has learned. Train it with `uf.training.Reinforce`.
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
        """Follow the policy. `detach` cuts the gradient at each sampled location, as REINFORCE needs.

        With `reach`, the gradient gets to the image only through that many first glimpses.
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
        """Both reach the whole image through every glimpse. The second also steers where the glimpses fall."""
        return {
            "every glimpse": partial(self._scores, rollouts=1),
            "glimpses and locations": partial(self._scores, rollouts=1, smooth=True),
        }

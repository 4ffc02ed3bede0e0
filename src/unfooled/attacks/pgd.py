"""Projected gradient descent (Madry et al. 2018)."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from unfooled.attacks.bounded import Ascent, BoundedAttack, BoundedState
from unfooled.attacks.job import Job


@dataclass(frozen=True)
class PGD(BoundedAttack):
    """Projected gradient descent: steps of one size from a random start.

    Args:
        steps: The number of gradient steps.
        step_size: The size of each, in the threat's norm. By default all steps add up to 2.5 radii, or 10 in L1.
        loss: Cross-entropy, the negative margin, or the difference of logits ratio of Croce and Hein.
        random_start: Begin at a random point of the threat, and not at the clean image.
        restarts: How many random starts an image gets, until one succeeds.
        early_stop: End an image at its first success. Otherwise every image gets every step, and the strongest point
            is kept.
        give_up: Drop an image when its margin falls too slowly to reach zero in the remaining steps.

    Raises:
        InputError: A setting is out of range.
    """

    name = "pgd"

    steps: int = 40
    step_size: float | None = None
    loss: Literal["ce", "margin", "dlr"] = "ce"
    random_start: bool = True

    def algorithm(self, job: Job) -> "_PGD":
        return _PGD(job, self)


class _PGD(Ascent[BoundedState]):
    def __init__(self, job: Job, attack: PGD) -> None:
        super().__init__(job, attack.steps, attack, attack.loss)
        self.attack = attack

    def init(self, index: Tensor) -> BoundedState:
        state = BoundedState(self.job, index)
        if self.attack.random_start:
            # Well inside the threat: from its surface, L2 steps spend most of the run undoing the noise.
            state.x = torch.lerp(state.origin, state.threat.sample(state.origin, self.job.generator), 0.4)
        return state

    def step(self, state: BoundedState, number: int) -> Tensor:
        size = self.attack.step_size or state.threat.path_length * state.threat.radii / self.steps
        return state.threat.ascend(state.x, state.gradient, size, state.origin, number / self.steps)

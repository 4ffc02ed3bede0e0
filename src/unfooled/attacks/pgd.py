"""Projected gradient descent (Madry et al. 2018)."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor

from unfooled.attacks.bounded import LOSSES, Bounded, BoundedAttack, BoundedState
from unfooled.attacks.job import Job
from unfooled.runtime.view import Loss
from unfooled.threats import Threat

LONGEST_CYCLE = 64  # steps


@dataclass(frozen=True)
class PGD(BoundedAttack):
    """Projected gradient descent (Madry et al. 2018): steps of one size from a random start.

    Args:
        steps: The number of gradient steps.
        step_size: The size of each, in the threat's norm. By default all steps add up to 2.5 radii, or 10 in L1.
        loss: Cross-entropy, the negative margin, or the difference of logits ratio of Croce and Hein.
        random_start: Begin at a random point of the threat, and not at the clean image.
        restarts: How many random starts an image gets, until one succeeds.
        early_stop: End an image at its first success. Otherwise every image gets every step, and the strongest point
            is kept.
        give_up: Drop an image when its margin falls too slowly to reach zero in the remaining steps. That saves time,
            but is no part of the published attack, and can miss an image that would have broken late.

    Raises:
        InputError: A setting is out of range.
    """

    name = "pgd"

    steps: int = 40
    step_size: float | None = None
    loss: Literal["ce", "margin", "dlr"] = "ce"
    random_start: bool = True

    def algorithm(self, job: Job) -> _PGD:
        return _PGD(job, self)


class _State(BoundedState):
    visited: Tensor  # a hash of each of the latest points


class _PGD(Bounded[_State]):
    """Steps along signs stay on a grid, so they soon come back to a point. From there they cycle, and find nothing."""

    def __init__(self, job: Job, attack: PGD) -> None:
        super().__init__(job, attack.steps, attack)
        self.attack, self.objective, image = attack, job.judge.goal.loss(LOSSES[attack.loss]), job.judge.images[:1]
        threat, self.factors = job.judge.threat, _odd_numbers(image.nbytes // 4, image.device)
        self.finishes |= self.early_stop and threat.separable
        self.first_hashed: float = 0 if self.early_stop and threat.separable else math.inf
        if not (
            image.is_cuda or isinstance(threat.radii, Tensor)
        ):  # no cycle forms while pixels still cross the threat
            self.first_hashed += 0.9 * (1 + attack.random_start) * threat.radii / self._size(threat)

    def _size(self, threat: Threat) -> Any:
        return self.attack.step_size or threat.path_length * threat.radii / self.steps

    def init(self, index: Tensor) -> _State:
        state = _State(self.job, index)
        if self.attack.random_start:
            state.x = state.threat.sample(state.origin, self.job.generator)
        state.visited = index.new_full((len(index), min(self.steps, LONGEST_CYCLE)), -(2**62))
        return state

    def loss(self, state: _State) -> tuple[Loss, Tensor]:
        return self.objective, state.classes

    def finished(self, state: _State, number: int) -> Tensor | None:
        finished = super().finished(state, number)
        if number < self.first_hashed:
            return finished
        # The margin is hashed too, since a random model gives another one at the same point.
        point = (state.x.flatten(1).view(torch.int32) * self.factors).sum(1, keepdim=True)
        point.add_(state.margin.float().view(torch.int32)[:, None], alpha=2**24)
        cycles, state.visited = (state.visited == point).any(1), torch.cat([point, state.visited[:, :-1]], 1)
        return cycles if finished is None else cycles | finished

    def is_uniform(self, number: int) -> bool:
        return not (self.give_up or self.job.judge.threat.sparse or number + 1 < self.first_hashed < math.inf)

    def step(self, state: _State, number: int) -> Tensor:
        threat, size = state.threat, self._size(state.threat)
        if threat.sparse:  # Madry et al. give no step for such a threat, and a plain one would move a single pixel
            return threat.ascend(state.x, state.gradient, size, state.origin, number / self.steps)
        return threat.project(threat.step(state.x, state.gradient, size), state.origin)


@cache
def _odd_numbers(count: int, device: torch.device) -> Tensor:
    """Random factors for a hash, whose products wrap around."""
    return (torch.randint(2**31, (count,), generator=torch.Generator().manual_seed(0)) | 1).to(device, torch.int32)

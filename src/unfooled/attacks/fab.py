"""The fast adaptive boundary attack (Croce and Hein 2020): project onto the linearised boundary, toward the image."""

from dataclasses import dataclass

import torch
from torch import Tensor

from unfooled.attacks.base import Attack
from unfooled.attacks.engine import search
from unfooled.attacks.job import Job
from unfooled.attacks.minimum_norm import DistanceState, MinimumNorm
from unfooled.threats import L1, L2, Linf
from unfooled.threats.geometry import per_image, uniform_noise


@dataclass(frozen=True)
class FAB(Attack):
    """The fast adaptive boundary attack (Croce and Hein 2020), which seeks the smallest change.

    Args:
        steps: The number of steps of each run.
        restarts: The number of runs. The first starts at the clean image, and the others at random points.
        candidates: How many of the likeliest classes are considered, the image's own among them.
        bias: The largest weight of the clean image's own projection in a step, which is the paper's α_max.
        overshoot: The share by which a step is lengthened, to cross the boundary. It is the paper's η − 1.
        retreat: The share of its change that an adversarial example keeps for the next step, the paper's β.
        early_stop: If the threat has a radius, end an image at its first success within it.

    Raises:
        InputError: A setting is out of range.
    """

    name = "fab"
    norms = (Linf, L2, L1)
    smallest = True

    steps: int = 100
    restarts: int = 1
    candidates: int = 10
    bias: float = 0.1
    overshoot: float = 0.05
    retreat: float = 0.9
    early_stop: bool = True

    def run(self, job: Job) -> None:
        index = job.judge_clean()
        for restart in range(self.restarts):
            algorithm = _FAB(job, self, random_start=restart > 0)
            search(algorithm, job.judge.survivors if restart and algorithm.early_stop else index)


class _FAB(MinimumNorm[DistanceState]):
    """The engine scores each new point. A step first retreats from it if it is adversarial, and linearises there."""

    needs_gradient = False

    def __init__(self, job: Job, attack: FAB, random_start: bool) -> None:
        super().__init__(job, attack.steps)
        self.attack, self.random_start = attack, random_start
        self.early_stop = attack.early_stop and job.judge.threat.radius is not None

    def init(self, index: Tensor) -> DistanceState:
        state, judge = DistanceState(self.job, index), self.job.judge
        if self.random_start:  # at half the distance of the best example so far, or of the radius
            reach = (
                torch.where(judge.broken, judge.cost, 0)[index] if state.threat.radius is None else state.threat.radii
            )
            noise = torch.randn(state.x.shape, generator=self.job.generator, device=index.device, dtype=state.x.dtype)
            noise = uniform_noise(noise, self.job.generator) if state.threat.separable else noise
            state.x = torch.addcmul(state.x, noise, per_image(reach / 2 / state.threat.measure(noise), noise)).clamp_(
                0, 1
            )
        return state

    def succeeded(self, state: DistanceState) -> Tensor:
        return (state.margin < 0) & (state.distance <= state.threat.radii)

    def is_uniform(self, number: int) -> bool:
        return number > 0

    def step(self, state: DistanceState, number: int) -> Tensor:
        attack, threat, origin = self.attack, state.threat, state.origin
        state.x = x = torch.lerp(origin, state.x, per_image(1 - (1 - attack.retreat) * (state.margin < 0), origin))
        self.differentiate(state)
        # After the first step the points lie near the boundary, where only classes that nearly tie can be nearer.
        margin, gradient = self.nearest_boundary(state, attack.candidates, max(len(state), 16) if number else None)
        points, gradients = torch.cat([x, origin]), torch.cat([gradient, gradient])
        gains = torch.cat([margin, margin + (gradient * (x - origin)).sum((1, 2, 3))]).nan_to_num_(0, 0, 0)
        changes = threat.shortest_change(points, gradients.mul_(per_image(gains.sign(), points)), gains.abs())
        here, there = threat.measure(changes).clamp_min_(1e-8).chunk(2)
        ahead, from_origin = points.add_(changes, alpha=1 + attack.overshoot).chunk(2)
        return ahead.lerp(from_origin, per_image((here / (here + there)).clamp_max_(attack.bias), x)).clamp_(0, 1)

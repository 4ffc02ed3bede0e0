"""RayS (Chen and Gu 2020): a search over the signs of the change, using only the model's decisions."""

from dataclasses import dataclass

import torch
from torch import Tensor

from unfooled.attacks.base import Attack
from unfooled.attacks.boundary import misclassified_starts
from unfooled.attacks.engine import Algorithm, AttackState, search
from unfooled.attacks.job import Job
from unfooled.attacks.minimum_norm import tighten
from unfooled.threats import Linf
from unfooled.threats.geometry import per_image, where_images

TOLERANCE = 1e-3  # of a bisection, as an L2 distance


@dataclass(frozen=True)
class RayS(Attack):
    """RayS (Chen and Gu 2020), which seeks a small L∞ change from the model's decisions alone.

    Every pixel moves up or down by the same amount. The attack flips the signs of ever smaller blocks of pixels, and
    keeps a flip if the model is then fooled at a smaller amount. With a radius, an image ends once it is within it.

    Args:
        steps: The most queries for each image.

    Raises:
        InputError: `steps` is not a whole number above 0.
    """

    name = "rays"
    norms = (Linf,)
    smallest = True

    steps: int = 10_000

    def run(self, job: Job) -> None:
        search(RaySearch(job, self.steps - 1), job.judge_clean())
        if job.judge.threat.radius is None:  # no ray may lead to a target class, but another of the images can
            index, starts = misclassified_starts(job, job.judge.survivors)
            job.judge.offer(index, tighten(job, index, starts, 0, 10))


class _State(AttackState):
    signs: Tensor  # the best so far
    trial: Tensor  # those of the present query
    amount: Tensor  # of the present query
    low: Tensor  # an amount that does not fool with the `trial` signs; below 0 while those are not known to be better
    high: Tensor  # the least amount so far that fools
    block: Tensor  # the one that `trial` has flipped, of the `blocks` that the image is cut into
    blocks: Tensor


class RaySearch(Algorithm[_State]):
    """Each row makes one query in a step: it either tries its next block or halves the interval of a bisection.

    So no row waits for another's bisection.
    """

    needs_gradient = False

    def __init__(self, job: Job, steps: int) -> None:
        super().__init__(job, steps)
        self.early_stop, image = job.judge.threat.radius is not None, job.judge.images[:1]
        whole_numbers = torch.float64 if image.numel() > 2**23 else image.dtype
        self.places = torch.arange(image.numel(), device=image.device, dtype=whole_numbers)
        self.tolerance = TOLERANCE / image.numel() ** 0.5

    def init(self, index: Tensor) -> _State:
        state = _State(self.job, index)
        state.signs = state.trial = torch.ones_like(state.x)
        state.amount = state.high = state.blocks = torch.ones_like(state.cost)
        state.low = state.block = -state.amount
        state.x = (state.origin + state.trial).clamp_(0, 1)
        return state

    def cost(self, state: _State) -> Tensor:
        return state.amount.masked_fill(state.margin >= 0, torch.inf)

    def succeeded(self, state: _State) -> Tensor:
        return state.cost <= state.threat.radii

    def is_uniform(self, number: int) -> bool:
        return True

    def step(self, state: _State, number: int) -> Tensor:
        fooled, bisecting = state.margin < 0, state.low >= 0
        state.signs = where_images(fooled, state.trial, state.signs)
        state.high = torch.where(fooled, state.amount, state.high)
        low = torch.where(fooled, state.low.clamp_min(0), torch.where(bisecting, state.amount, state.low))
        moves_on = (low < 0) | (state.high - low <= self.tolerance)
        state.low = low.masked_fill(moves_on, -1)
        state.amount = torch.where(moves_on, state.high, (low + state.high) / 2)
        state.trial = self._with_next_block_flipped(state, moves_on)
        return torch.addcmul(state.origin, state.trial, per_image(state.amount, state.x)).clamp_(0, 1)

    def _with_next_block_flipped(self, state: _State, moves_on: Tensor) -> Tensor:
        """Each row's signs, with no block flipped unless it `moves_on`. After the last block come twice as many."""
        values, block = len(self.places), state.block + moves_on
        past_the_end = block * (values / state.blocks).ceil() >= values
        state.block, state.blocks = block * ~past_the_end, (state.blocks * (1 + past_the_end)).clamp_max_(values)
        size = (values / state.blocks).ceil_().to(self.places)
        centre, reach = (state.block + 0.5) * size - 0.5, size * moves_on / 2 - 0.25
        flips = (self.places - centre[:, None]).abs_().sub_(reach[:, None]).sign_()  # faster than comparing, on a CPU
        return flips.view_as(state.signs).to(state.signs).mul_(state.signs)

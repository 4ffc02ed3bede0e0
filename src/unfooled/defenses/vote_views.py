"""Views of the kernel vote that make few of its RMSprop steps, or none."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from unfooled.defenses.baselines import median
from unfooled.defenses.matching import isolated
from unfooled.runtime.devices import place
from unfooled.runtime.outputs import scores_of
from unfooled.threats.geometry import uniform_noise

if TYPE_CHECKING:
    from unfooled.defenses.vote import KernelVote

UNROLLED_STEPS = 16  # an image's full gradient goes through about so many steps, over all its copies


def noisy(vote: KernelVote, x: Tensor) -> Tensor:
    """RMSprop's steps are long, so they leave most pixels as far from the smoothed image as a copy may go."""
    smooth, settings = median(place(x, vote.net)), vote.transformation
    with isolated(x.device):
        origin = smooth.detach().repeat(2, 1, 1, 1)
        noise = settings.c2 * uniform_noise(smooth.detach()).sign()
        change = settings.confine(origin + torch.cat([noise, -noise]), origin) - origin
    return scores_of(vote.net(smooth.repeat(2, 1, 1, 1) + change), len(change)).unflatten(0, (2, -1)).mean(0)


def joint(vote: KernelVote, x: Tensor) -> Tensor:
    """With a high quorum, an example must fool the bare network as well as some copies."""
    return (noisy(vote, x) + scores_of(vote.net(x.clone()), len(x))) / 2


def unrolled(vote: KernelVote, x: Tensor) -> Tensor:
    """The committee of a few copies, with the true gradient through their steps."""
    copies = min(vote.voters, max(1, UNROLLED_STEPS // max(1, vote.transformation.steps)))
    return vote.committee(x, full_gradient=True, copies=copies)


CHEAP = {"median and noise": noisy, "with the bare network": joint, "full gradient": unrolled}

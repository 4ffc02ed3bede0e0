"""A substitute model (Papernot et al. 2017): a small network that is trained to answer as a black box does.

It is trained where it will be used: around the points that an attack on it has reached so far, and most on the images
that are nearest to breaking. What counts is how the answers change between nearby points, which is the gradient.
"""

import math
import time
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unfooled.gradients import losses
from unfooled.models import Normalize
from unfooled.runtime.view import View
from unfooled.threats import Threat
from unfooled.threats.base import radius_per_pixel
from unfooled.threats.geometry import per_image, uniform_noise

SIDE = 32  # larger images are pooled down to about this
IMAGES, NEIGHBOURS = 12, 6  # in a step, and the noisy copies of each
MOST_STEPS = 1500


def substitute_network(shape: Sequence[int], classes: int) -> nn.Module:
    """An untrained network for images of any `shape`."""
    pooling = [math.ceil(side / (1.5 * SIDE)) for side in shape[1:]]
    features = nn.Sequential(
        Normalize([0.5], [0.25]),
        nn.AvgPool2d((pooling[0], pooling[1]), ceil_mode=True) if max(pooling) > 1 else nn.Identity(),
        *(nn.Conv2d(shape[0], 32, 4, 2, 2), nn.SiLU(), nn.Conv2d(32, 48, 3, 2, 1), nn.SiLU(), nn.Flatten()),
    )
    width = features(torch.zeros(1, *shape)).shape[1]
    net = nn.Sequential(*features, nn.Linear(width, 192), nn.SiLU(), nn.Linear(192, classes))
    return net.to(memory_format=torch.channels_last)


def train_substitute(
    real: View,
    images: Tensor,
    labels: Tensor,
    threat: Threat,
    queries: int,
    generator: torch.Generator,
    deadline: float,
) -> nn.Module:
    """Train one around the `images`, on so many `queries` to `real`, until `time.monotonic` passes `deadline`."""
    clean = real.scores(images).nan_to_num(0, 0, 0).to(images)
    net = substitute_network(images.shape[1:], clean.shape[1]).to(images)
    optimizer, scale = torch.optim.Adam(net.parameters(), betas=(0.9, 0.99), fused=True), clean.std().clamp_min(1e-30)
    decisions, right = real.info.gives == "decisions", clean.argmax(1) == labels
    noise = min(max(6 * float(radius_per_pixel(threat, images)), 0.04), 0.25)  # per pixel
    attacked, weights = images.clone(), right.to(images) + 0.02
    reach = torch.ones_like(weights)  # how many times the attack's change it takes to cross the boundary
    steps = min((queries - len(images)) // (IMAGES * NEIGHBOURS), MOST_STEPS)
    for step in range(steps):
        if time.monotonic() > deadline:
            break
        optimizer.param_groups[0]["lr"] = 3e-3 * min(1, (step + 1) / 30) * (1 - step / steps)
        chosen = torch.multinomial(weights, IMAGES, len(images) < IMAGES, generator=generator)
        origin, classes = images[chosen], labels[chosen]
        centres = origin.lerp(attacked[chosen], per_image(reach[chosen], origin)).clamp_(0, 1)
        x = centres.repeat_interleave(NEIGHBOURS, 0)
        x = x.add_(_mixed_noise(x, generator), alpha=noise).clamp_(0, 1)
        answers = real.scores(x).nan_to_num(0, 0, 0).to(x)
        outputs = net(x.requires_grad_()).to(x)
        loss = F.cross_entropy(outputs, answers.argmax(1)) if decisions else _score_loss(outputs, answers / scale)
        optimizer.zero_grad()
        loss.backward(inputs=list(net.parameters()))
        optimizer.step()
        torch.clear_autocast_cache()  # the caller's autocast would go on using the first weights
        (gradient,) = torch.autograd.grad(losses.margin_loss(net(centres.requires_grad_()), classes).sum(), centres)
        attacked[chosen] = threat.project(threat.step(attacked[chosen], gradient, 0.3 * threat.eps), origin)
        margins = -losses.margin_loss(answers, classes.repeat_interleave(NEIGHBOURS)).view(IMAGES, -1)
        if decisions:
            reach[chosen] = (reach[chosen] * (0.3 * (0.5 - (margins < 0).to(x).mean(1))).exp()).clamp(0.05, 12)
            left = reach[chosen] - 1
        else:
            left = margins.mean(1) / (-losses.margin_loss(clean[chosen], classes) - margins.mean(1)).clamp_min(
                1e-3 * scale
            )
        weights[chosen] = right[chosen] * torch.where(left < 0, 0.15, 1 / (1 + (2 * left).square())) + 0.02
    return net.eval().requires_grad_(False)


def _mixed_noise(like: Tensor, generator: torch.Generator) -> Tensor:
    """Noise in single pixels, plus noise in cells of the size that the network's first layer sees."""
    cells = like[:, :, : min(like.shape[2] + 1, SIDE) // 2, : min(like.shape[3] + 1, SIDE) // 2]
    return uniform_noise(like, generator).lerp_(F.interpolate(uniform_noise(cells, generator), like.shape[2:]), 0.5)


def _score_loss(outputs: Tensor, answers: Tensor) -> Tensor:
    """The error in the changes among each image's neighbours, as a share of those changes, plus the plain error."""
    answers = (answers - answers.mean(1, keepdim=True)).unflatten(0, (IMAGES, -1))
    errors = outputs.view_as(answers) - answers
    return errors.var(1).mean() / answers.var(1).mean().clamp_min(1e-6) + errors.square().mean()

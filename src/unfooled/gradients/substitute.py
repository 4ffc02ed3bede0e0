"""A substitute model (Papernot et al. 2017): a small network that is trained to answer as a black box does."""

import time

import torch
import torch.nn.functional as F
from torch import Tensor

from unfooled.gradients import losses
from unfooled.gradients.soft_activations import softened
from unfooled.models import CNN
from unfooled.runtime.model_info import ModelInfo
from unfooled.runtime.runner import Runner
from unfooled.runtime.view import View
from unfooled.threats import Linf, Threat

SMALLEST_SIDE = 4  # of the images that the network takes


def train_substitute(
    real: View, images: Tensor, labels: Tensor, threat: Threat, steps: int, generator: torch.Generator, deadline: float
) -> View:
    """Train it around `images`, on 64 queries to `real` a step, until `time.monotonic` passes `deadline`."""
    clean = real.scores(images).nan_to_num(0, 0, 0)
    net = CNN(images.shape[1:], clean.shape[1]).to(images)
    substitute = View(net, ModelInfo(), Runner(real.runner.batch_size), exact=False)
    optimizer = torch.optim.Adam(net.parameters(), fused=True)
    for step in range(steps):
        if time.monotonic() > deadline:
            break
        optimizer.param_groups[0]["lr"] = 3e-3 * (1 - step / steps)
        chosen = torch.randint(len(images), (64,), generator=generator, device=images.device)
        origin = images[chosen]
        share = torch.rand(len(origin), 1, 1, 1, generator=generator, device=origin.device, dtype=origin.dtype)
        if step % 2:  # along the substitute's own attack, where its mistakes matter
            gradient = substitute.gradient(origin, losses.margin_loss, labels[chosen])[1]
            x = threat.step(origin, gradient, 3 * threat.eps * share.flatten()).clamp_(0, 1)
        else:
            x = Linf(0.2).sample(torch.lerp(origin, origin.roll(1, 0), 0.6 * share), generator)
        answers = real.scores(x).nan_to_num(0, 0, 0).to(x.dtype)
        if real.info.gives == "decisions":
            loss = F.cross_entropy(net(x), answers.argmax(1))
        else:
            loss = F.mse_loss(net(x), (answers - answers.mean(1, keepdim=True)) / clean.std().clamp_min(1e-30))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.clear_autocast_cache()  # the caller's autocast would go on using the first weights
    return softened(substitute, images, generator)

"""An audit's one substitute model, in the form in which it is stored and passed between processes."""

import time
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from unfooled.evaluation.settings import AuditSettings
from unfooled.evaluation.subject import Subject
from unfooled.gradients.soft_activations import softened
from unfooled.gradients.substitute import substitute_network, train_substitute
from unfooled.runtime.model_info import ModelInfo
from unfooled.runtime.runner import Runner
from unfooled.runtime.seeding import derive_seed, seeded
from unfooled.runtime.view import View

SHARE = 0.1  # of the queries, and of the time that a limit leaves
MOST_VALUES = 2**22  # in the images that it is trained around


@dataclass(frozen=True)
class Substitute:
    """Its `weights`, and the `queries` that training took."""

    weights: dict[str, Tensor]
    queries: int

    @classmethod
    def trained(cls, subject: Subject, real: View, settings: AuditSettings) -> Self:
        queries = (settings.queries or settings.schedule.queries) * len(subject)
        queries -= subject.meter.count if subject.meter else 0
        images, labels = subject.read(subject.spread(max(32, min(MOST_VALUES // subject.sample.numel(), 1000))))
        seed, before, now = derive_seed("substitute", settings.seed), real.runner.passes, time.monotonic()
        generator, deadline = torch.Generator(subject.device).manual_seed(seed), now + SHARE * (settings.deadline - now)
        with seeded(seed, subject.device):
            net = train_substitute(
                real, images, labels, settings.probed_threat(images), int(SHARE * queries), generator, deadline
            )
        weights = {name: tensor.cpu().contiguous() for name, tensor in net.state_dict().items()}
        return cls(weights, (real.runner.passes - before).forward)

    def view(self, subject: Subject, images: Tensor) -> View:
        """Its passes are no queries, so they are not counted. Its soft activations are calibrated on the `images`."""
        with seeded(0, subject.device):
            net = substitute_network(images.shape[1:], subject.classes).to(images).eval().requires_grad_(False)
        net.load_state_dict(self.weights)
        view = View(net, ModelInfo(), Runner(subject.real.runner.batch_size), exact=False)
        return softened(view, images, torch.Generator(subject.device).manual_seed(0))

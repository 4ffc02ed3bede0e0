"""What is being audited: a model, its labelled images and the attacker's goal."""

import math
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor, nn

from unfooled.attacks.base import shard_size
from unfooled.attacks.goals import Goal
from unfooled.attacks.judge import Judge
from unfooled.data.splits import spaced
from unfooled.errors import InputError
from unfooled.evaluation.diagnostics import probes
from unfooled.gradients.tracing import StandIns, learn_stand_ins
from unfooled.runtime.adapting import Adapted, Reading
from unfooled.runtime.devices import first_weight, place, without_tf32
from unfooled.runtime.inputs import require_classes
from unfooled.runtime.metering import Meter
from unfooled.runtime.model_info import HALF_ROUNDING, ModelInfo
from unfooled.runtime.optimizing import optimized
from unfooled.runtime.prediction import magnitude
from unfooled.runtime.records import digest
from unfooled.runtime.runner import Runner
from unfooled.runtime.seeding import derive_seed, seeded
from unfooled.runtime.storage import Pixels, as_floats, pieces
from unfooled.runtime.view import View
from unfooled.threats import L2, Threat

MEMORY_PER_THOUSAND = 2**34  # bytes of a GPU's memory, for each 1,000 images of a shard


class Subject:
    """The model, as its `real` view and a `fast` copy, and the `images`, which may be on disk.

    `sample` is an image on the device, and of the type, that the work is done in. `via` is the view of the caller's
    second model, and `meter` counts the model's queries if they have a budget. The `goal` is about one of
    the `goal_classes` for each image.
    """

    def __init__(
        self,
        model: nn.Module,
        via: nn.Module | None,
        images: Pixels,
        labels: Tensor,
        goal: tuple[Goal, Tensor],
        batch_size: int | None,
        meter: Meter | None,
    ) -> None:
        self.meter, self._stand_ins, (self.goal, self.goal_classes) = meter, list[StandIns](), goal
        self.model, self.images, self.labels, self.sample = model, images, labels, place(images[:1], model)
        self.real, self.device = View.of(model, self.sample, batch_size), self.sample.device
        with seeded(0, self.device):
            self.classes = self.real.scores(place(images[:2], model)).shape[1]
            self.fast = optimized(self.real, self.sample, resize=batch_size is None)
            self.via = None if via is None else self._view_of(via)
        require_classes(labels, self.classes)
        self.goal.require_fit(self.goal_classes, self.classes)
        memory = torch.cuda.get_device_properties(self.device).total_memory if self.sample.is_cuda else 0
        thousands = max(1, round(memory / MEMORY_PER_THOUSAND))
        self.shard_size = thousands * min(2 * shard_size(self.sample), 1000)  # whatever the number of processes

    def _view_of(self, via: nn.Module) -> View:
        if (weight := first_weight(via)) is not None and weight.device != self.device:
            raise InputError(f"via is on {weight.device}, and the audit runs on {self.device}. Move it there.")
        view = View(via, ModelInfo.of(via, self.device), self.real.runner, exact=False)
        count = view.scores(self.sample).shape[1]
        for module in self.model.modules():
            if isinstance(module, Adapted) and module.reading is Reading.LABELS:  # it does not know its classes
                module.columns = self.classes = count
        if count != self.classes:
            raise InputError(f"via gives scores for {count} classes, but the model has {self.classes}.")
        return optimized(view, self.sample, resize=False)

    def stand_ins(self, images: Tensor) -> StandIns:
        """Those for the model's steps outside PyTorch. They are learned once, around the `images` of the first call."""
        if not self._stand_ins:
            x, queries = images.to(self.real.info.dtype or images.dtype), self.meter.most if self.meter else math.inf
            with without_tf32(self.device):
                self._stand_ins.append(learn_stand_ins(self.model, x, self.real.batch_size, queries))
        return self._stand_ins[0]

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, rows: slice | Tensor) -> tuple[Tensor, Tensor]:
        """Some images and their labels, on the device."""
        return as_floats(self.images[rows]).to(self.sample), self.labels[rows].to(self.device)

    def spread(self, count: int) -> Tensor:
        """The indices of at most `count` images from all over the data, which is often sorted by class."""
        return torch.tensor(spaced(count, len(self)))

    def described_by(self, info: ModelInfo) -> tuple[View, View]:
        """The real and the fast view, with what the diagnosis has found out."""
        return replace(self.real, info=info), replace(self.fast, info=info)

    def data_digest(self) -> str:
        return digest(chain(map(as_floats, pieces(self.images)), [self.labels]))

    def goal_digest(self) -> str:
        return digest([self.goal_classes] if self.goal.targeted else [], repr(self.goal))

    def fingerprint(self, threat: Threat) -> Tensor:
        """The scores of a few images: clean, within the threat, and with much noise. Zeros, if no seed can fix them."""
        x, _ = self.read(self.spread(4))
        noise = torch.rand(x.shape, generator=torch.Generator().manual_seed(0)).to(x)  # the same on any device
        points = torch.cat([x, threat.project(noise, x), torch.lerp(x, noise, 0.3), noise.round()])
        view = replace(self.real, runner=Runner(min(self.real.batch_size, 4)))
        with without_tf32(self.device):
            first, second = (probes.seeded_scores(view, points).nan_to_num(0, 0, 0) for _ in range(2))
        return torch.zeros_like(first) if probes.differ(first, second).any() else first

    def confirms(self, examples: Pixels, answers: Tensor, right: Tensor | None, draws: int, start: int = 0) -> bool:
        """Whether the model still gives stored `examples` their `answers`, apart from near ties.

        They are those of the images from `start` on. If they were scored on several `draws`, the model must get them
        as `right` as was stored, within its noise. Where only a goal or a radius says what is right, that is None.
        """
        if draws > 1 and right is None:
            return True
        classes = (self.labels[start : start + len(answers)] if draws > 1 else answers.clamp_min(0)).to(self.device)
        verdicts = []
        with seeded(derive_seed("stored"), self.device):
            for first in range(0, len(answers), self.shard_size):
                rows = slice(first, first + self.shard_size)
                judge = Judge(self.real, examples[rows].to(self.sample), classes[rows], L2())
                verdicts.append(judge.verdict(judge.images, judge.classes, min(draws, 8)))
            half = probes.uses_low_precision(self.real, judge.images[:1])
            size = float(magnitude(self.real.scores(judge.images[:16])).median())
        fooled, margins, found = (torch.cat(column).cpu() for column in zip(*verdicts, strict=True))
        if right is not None and draws > 1:
            return abs(float((1 - fooled - right).mean())) <= 4 * (0.25 * (1 / 8 + 1 / draws) / len(right)) ** 0.5
        rounding = HALF_ROUNDING if half else self.real.info.rounding
        return not ((found != answers) & (margins.abs() >= rounding * size)).any()

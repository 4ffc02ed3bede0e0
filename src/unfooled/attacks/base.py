"""What calling an attack does: check the input, cut it into shards, attack each, and gather the judge's verdicts."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar, Literal, get_args, get_origin

import torch
from torch import Tensor, nn

from unfooled.attacks.goals import Goal, goal_of
from unfooled.attacks.job import Job
from unfooled.attacks.judge import Judge
from unfooled.attacks.result import Result
from unfooled.errors import InputError, choose, require_count, require_size
from unfooled.gradients.adaptive import BPDA, EOT, Function
from unfooled.runtime.adapting import Model, adapt, with_adapted
from unfooled.runtime.devices import place
from unfooled.runtime.inputs import gathered
from unfooled.runtime.model_info import ModelInfo
from unfooled.runtime.modes import borrowed
from unfooled.runtime.optimizing import optimized
from unfooled.runtime.progress import bar
from unfooled.runtime.seeding import derive_seed, global_generators, seeded_torch
from unfooled.runtime.storage import IN_MEMORY, DiskTensor, Pixels, as_floats, collected, raw
from unfooled.runtime.view import View
from unfooled.threats import Threat, require_threat
from unfooled.threats.geometry import where
from unfooled.threats.union import check_step_size

WORTH_OPTIMIZING = 64  # passes; fewer don't repay the making of a faster copy
LARGE_IMAGE = 2**16  # values; a quarter as many passes repay it on larger images
ATTACKS: dict[str, type[Attack]] = {}  # by their names on the command line


def shard_size(images: Tensor) -> int:
    """How many images are attacked together. Their state should stay in the cache, and yet fill several batches."""
    return max(32, (2**21 if images.device.type == "cpu" else 2**25) // images[0].numel())


def _shards(count: int, size: int) -> Iterator[slice]:
    """Nearly equal parts of `count` images, none larger than `size`."""
    parts = -(-count // size)
    ends = (part * (count // parts) + min(part, count % parts) for part in range(parts + 1))
    return (slice(start, stop) for start, stop in pairwise(ends))


def _draws(device: torch.device) -> list[bytes]:
    """The states of PyTorch's global generators, which change if a model draws from them."""
    return [bytes(raw(generator.get_state())) for generator in global_generators(device)]


@dataclass(frozen=True)
class Attack(ABC):
    """An attack's settings, as a frozen dataclass. Call it to attack a model. A subclass defines `run`."""

    name: ClassVar[str]
    norms: ClassVar[tuple[type[Threat], ...]] = (Threat,)  # the kinds of threat that it takes
    smallest: ClassVar[bool] = False  # seeks the smallest change, and so needs no radius
    compacts: ClassVar[bool] = True  # it drops finished images, so a shard should hold more than one batch

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            ATTACKS[cls.name] = cls

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is int:
                require_count(field.name, value)
            elif field.type in (float, float | None) and value is not None:
                require_size(field.name, value, zero=field.name in ("overshoot", "confidence", "width", "momentum"))
            elif get_origin(field.type) is Literal:
                choose(field.name, value, dict.fromkeys(get_args(field.type)))

    @abstractmethod
    def run(self, job: Job) -> None:
        """Attack one shard of the images.

        Args:
            job: Has the `view` to take directions from, and the `judge` to offer what is found to.
        """

    def __call__(
        self,
        model: Model,
        images: Any,
        labels: Any = None,
        threat: Threat | Sequence[Threat] | None = None,
        *,
        targets: Any = None,
        top_k: int = 1,
        abstain: int | None = None,
        via: Model | None = None,
        seed: int = 0,
        batch_size: int | None = None,
        keep_modes: bool = False,
        progress: bool = False,
    ) -> Result:
        """Attack a model.

        Args:
            model: A module or a function from images in [0, 1] to class scores, in any form that the audit takes. It
                alone decides what is a success, and it is left as it was.
            images: A tensor or array, NCHW; or a Dataset or DataLoader, which brings its own labels.
            labels: A class index, or a one-hot row, for each image.
            threat: What the attack may change. It may have a radius for each image. A list means their union.
            targets: One class for all images, or one for each. Success is then reaching that class.
            top_k: Success is pushing the label out of this many highest scores.
            abstain: The class that means "rejected". Success is then a wrong answer that is not rejected.
            via: The model to take directions from: a `BPDA`, an `EOT` or a `Function`, or a second model to transfer
                from. A transfer attacks that model alone, and runs `model` only to score.
            seed: The same seed gives the same result.
            batch_size: The most images that the model sees at once.
            keep_modes: Don't switch the models to eval mode.
            progress: Show a progress bar.

        Returns:
            The examples, and the real model's verdict on each.

        Raises:
            InputError: The input can't be used, or a gradient attack finds no gradient.
        """
        threat = self.accept(threat)
        if batch_size is not None:
            require_count("batch_size", batch_size)
        with torch.inference_mode(False):
            x, y = gathered(images, labels)
        goal, classes = goal_of(y, targets, top_k, abstain)
        second = via if via is None or isinstance(via, BPDA | EOT | Function) else adapt(via, x, batch_size)
        call = _Call(self, second, x, y, classes, threat, goal, seed, batch_size, keep_modes, progress)
        return with_adapted(model, x, batch_size, call.on)

    def accept(self, threat: object) -> Threat:
        """Check that this attack can work with a threat.

        Args:
            threat: What a caller gave.

        Returns:
            That threat.

        Raises:
            InputError: It is no threat, is of a norm that the attack does not have, or lacks a radius that it needs.
        """
        threat, name = require_threat(threat), type(self).__name__
        check_step_size(threat, getattr(self, "step_size", None))
        for each in threat.members:
            able = [kind for kind in ATTACKS.values() if isinstance(each, kind.norms)]
            if not isinstance(each, self.norms):
                raise InputError(
                    f"{name} has no {each.symbol} form; it takes {' or '.join(kind.__name__ for kind in self.norms)}. "
                    f"For {each.symbol}, use {', '.join(kind.__name__ for kind in able)}."
                )
        if threat.radius is None and not self.smallest:
            example = f"{type(threat).__name__}({5 if threat.whole_numbers else 0.1})"
            others = ", ".join(["uf.audit", *(kind.__name__ for kind in able if kind.smallest)])
            raise InputError(f"{name} needs a radius, such as {example}. To find the smallest change, use {others}.")
        return threat


@dataclass(frozen=True)
class _Call:
    """One call of an `attack`, with its checked arguments. `classes` are those that the `goal` is about."""

    attack: Attack
    via: nn.Module | None
    images: Pixels
    labels: Tensor
    classes: Tensor
    threat: Threat
    goal: Goal
    seed: int
    batch_size: int | None
    keep_modes: bool
    progress: bool

    def on(self, model: nn.Module) -> Result:
        x, via = self.images, self.via
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))  # this turns gradients on too
            for module in (model,) if via is None else (model, via):
                stack.enter_context(borrowed(module, keep_modes=self.keep_modes))
            first = place(x[:1], model)
            threat = self.threat.for_images(len(x), first)
            stack.enter_context(seeded_torch(derive_seed("model", self.seed), first.device))
            untouched = _draws(first.device)
            generator = torch.Generator(first.device).manual_seed(derive_seed("attack", self.seed))
            real, transferred_from, view = self._views(model, first)
            update = stack.enter_context(bar(type(self.attack).__name__, len(x), self.progress))
            # Filled in place: small parts that were kept until the end would fragment the heap between the shards.
            kinds = torch.bool, first.dtype, torch.long, first.dtype
            success, distance, answers, margins = (torch.empty(len(x), dtype=kind, device=x.device) for kind in kinds)

            def attack(rows: slice) -> Tensor:
                shard = as_floats(x[rows]).to(first), self.classes[rows].to(first.device), threat.select(rows)
                judge = Judge(real, *shard, goal=self.goal, smallest=self.attack.smallest)
                if transferred_from:
                    own = Judge(transferred_from, *shard, goal=self.goal, smallest=self.attack.smallest)
                    self._search(Job(own, view, generator))
                    judge.keep_clean_mistakes(where(~judge.offer(judge.indices, own.examples)))
                else:
                    self._search(Job(judge, view, generator))
                if not judge.saw_all:
                    judge.offer_clean(where(judge.fooled < 0))
                if untouched != _draws(first.device):
                    judge.rescore()
                success[rows], answers[rows], margins[rows] = judge.broken, judge.predictions, judge.margins
                distance[rows] = judge.threat.measure(judge.examples - judge.images)
                update(advance=len(judge.images))
                return judge.examples.to(x.device)

            size = shard_size(first) if self.attack.compacts else min(shard_size(first), view.batch_size)
            found, in_memory = map(attack, _shards(len(x), size)), IN_MEMORY if isinstance(x, DiskTensor) else math.inf
            examples = collected(found, getattr(x, "folder", None), in_memory=in_memory)
        return Result(examples, success, distance, answers, real.runner.passes, self.labels, margins, self.threat)

    def _views(self, model: nn.Module, first: Tensor) -> tuple[View, View | None, View]:
        """The view of the model, that of a second model if this is a transfer, and the one to take directions from."""
        via, real = self.via, View.of(model, first, self.batch_size)
        source, real.runner.check_classes = real, partial(self.goal.require_fit, self.classes)
        transfer = via is not None and not any(m is model or isinstance(m, Function) for m in via.modules())
        if via is not None:
            info = real.info.updated(precision=ModelInfo.of(via, first.device).precision)
            source = View(via, info, real.runner, exact=transfer)
        passes = len(self.images) * getattr(self.attack, "steps", 1) * (4 if first.numel() > LARGE_IMAGE else 1)
        view = optimized(source, first, resize=self.batch_size is None) if passes >= WORTH_OPTIMIZING else source
        return replace(real, info=view.info) if via is None else real, source if transfer else None, view

    def _search(self, job: Job) -> None:
        """In a union, each member is searched in turn. Images that an earlier one broke are left out if they may be."""
        judge = job.judge
        if len(judge.threat.members) == 1:
            if isinstance(judge.threat.radius, Tensor) or judge.threat.radius != 0:
                self.attack.run(job)
            return
        for member in judge.threat.members:
            if len(index := judge.survivors if getattr(self.attack, "early_stop", False) else judge.indices):
                self._search(replace(job, judge=(alone := judge.within(member.select(index), index))))
                judge.offer(index, alone.examples)


@dataclass(frozen=True)
class NoChange(Attack):
    """Proposes nothing, so the judge rules on the images themselves."""

    smallest = True

    def run(self, job: Job) -> None:
        pass

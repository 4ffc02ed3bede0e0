"""What calling an attack does: check the input, cut it into shards, attack each, and gather the judge's verdicts."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, ClassVar, Literal, NamedTuple, get_args, get_origin

import torch
from torch import Tensor, nn

from unfooled.attacks.goals import TARGETED, UNTARGETED
from unfooled.attacks.job import Job
from unfooled.attacks.judge import Judge
from unfooled.errors import InputError, choose, require_count, require_size
from unfooled.gradients.adaptive import BPDA, EOT, Function
from unfooled.runtime.adapting import Model, adapt, with_adapted
from unfooled.runtime.devices import place
from unfooled.runtime.inputs import as_labels, gathered, require_classes
from unfooled.runtime.model_info import ModelInfo
from unfooled.runtime.modes import borrowed
from unfooled.runtime.optimizing import optimized
from unfooled.runtime.progress import bar
from unfooled.runtime.runner import Passes
from unfooled.runtime.seeding import derive_seed, global_generators, seeded_torch
from unfooled.runtime.storage import IN_MEMORY, DiskTensor, Pixels, as_floats, collected, raw
from unfooled.runtime.view import View
from unfooled.threats import Threat
from unfooled.threats.base import require_threat
from unfooled.threats.geometry import where

WORTH_OPTIMIZING = 64  # passes; fewer don't repay the making of a faster copy
LARGE_IMAGE = 2**16  # values; a quarter as many passes repay it on larger images
ATTACKS: dict[str, type["Attack"]] = {}  # by their names on the command line


@dataclass(frozen=True)
class Result:
    """What an attack found, with one entry for each image.

    Attributes:
        example_rows: The examples, of which `example_rows[a:b]` reads a part. Where the attack failed, the example is
            its strongest or last point if the threat has a radius, and the unchanged image if not.
        success: Whether the example fools the real model. An image that was wrong from the start is a success.
        distance: The norm of each example's change.
        predictions: The model's answer to each example.
        passes: The `forward` and `backward` passes that the attack spent, and their `total`.
    """

    example_rows: Pixels
    success: Tensor
    distance: Tensor
    predictions: Tensor
    passes: Passes

    @cached_property
    def examples(self) -> Tensor:
        """All the examples. Those of a large Dataset stay on disk until this is asked for."""
        return self.example_rows[:]

    @property
    def median_distance(self) -> float:
        """The median distance over all images, with a failure counted as infinitely far."""
        return float(self.distance.masked_fill(~self.success, math.inf).median())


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


def _as_targets(targets: Any, labels: Tensor) -> Tensor:
    """One class for all images may be some images' own. Otherwise a target that is the label is a mistake."""
    classes = as_labels(targets, len(labels), "targets").to(labels.device)
    same = int((classes == labels).sum())
    if same == len(labels) or (same and len(classes.unique()) > 1):
        raise InputError(
            f"{same} of the {len(labels)} targets are their image's own label, and would count as successes. "
            "Give each image another class, such as (labels + 1) % classes, or leave targets out."
        )
    return classes


class _Options(NamedTuple):
    targets: Any
    seed: int
    batch_size: int | None
    keep_modes: bool
    progress: bool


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
        threat: Threat | None = None,
        *,
        targets: Any = None,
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
            threat: What the attack may change. It may have a radius for each image.
            targets: A class for each image. Success is then reaching that class.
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
        options = _Options(targets, seed, batch_size, keep_modes, progress)
        second = via if via is None or isinstance(via, BPDA | EOT | Function) else adapt(via, x, batch_size)
        return with_adapted(model, x, batch_size, lambda net: self._attack(net, second, x, y, threat, options))

    def _attack(
        self, model: nn.Module, via: nn.Module | None, x: Pixels, y: Tensor, threat: Threat, options: "_Options"
    ) -> Result:
        targets, seed, batch_size, keep_modes, progress = options
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))  # this turns gradients on too
            for module in (model,) if via is None else (model, via):
                stack.enter_context(borrowed(module, keep_modes=keep_modes))
            classes, goal = (y, UNTARGETED) if targets is None else (_as_targets(targets, y), TARGETED)
            first = place(x[:1], model)
            threat = threat.for_images(len(x), first)
            stack.enter_context(seeded_torch(derive_seed("model", seed), first.device))
            untouched = _draws(first.device)
            generator = torch.Generator(first.device).manual_seed(derive_seed("attack", seed))
            real = source = View.of(model, first, batch_size)
            real.runner.check_classes = partial(require_classes, classes, what="targets" if goal.targeted else "labels")
            transfer = via is not None and not any(m is model or isinstance(m, Function) for m in via.modules())
            if via is not None:
                info = real.info.updated(precision=ModelInfo.of(via, first.device).precision)
                source = View(via, info, real.runner, exact=transfer)
            worth_it = (
                len(x) * getattr(self, "steps", 1) * (4 if first.numel() > LARGE_IMAGE else 1) >= WORTH_OPTIMIZING
            )
            view = optimized(source, first, resize=batch_size is None) if worth_it else source
            real = replace(real, info=view.info) if via is None else real
            update = stack.enter_context(bar(type(self).__name__, len(x), progress))
            # Filled in place: small parts that were kept until the end would fragment the heap between the shards.
            kinds = torch.bool, first.dtype, torch.long
            success, distance, predictions = (torch.empty(len(x), dtype=kind, device=x.device) for kind in kinds)

            def attack(rows: slice) -> Tensor:
                shard = as_floats(x[rows]).to(first), classes[rows].to(first.device), threat.select(rows)
                judge = Judge(real, *shard, goal=goal, smallest=self.smallest)
                own = Judge(source, *shard, goal=goal, smallest=self.smallest) if transfer else judge
                if isinstance(threat.radius, Tensor) or threat.radius != 0:
                    self.run(Job(own, view, generator))
                if transfer:
                    judge.keep_clean_mistakes(where(~judge.offer(judge.indices, own.examples)))
                if not judge.saw_all:
                    judge.offer_clean(where(judge.fooled < 0))
                if untouched != _draws(first.device):
                    judge.rescore()
                success[rows], predictions[rows] = judge.broken, judge.predictions
                distance[rows] = threat.measure(judge.examples - judge.images)
                update(advance=len(judge.images))
                return judge.examples.to(x.device)

            size = shard_size(first) if self.compacts else min(shard_size(first), view.batch_size)
            found = map(attack, _shards(len(x), size))
            on_disk = isinstance(x, DiskTensor)
            examples = collected(found, getattr(x, "folder", None), in_memory=IN_MEMORY if on_disk else math.inf)
        return Result(examples, success, distance, predictions, real.runner.passes)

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
        able = [kind for kind in ATTACKS.values() if isinstance(threat, kind.norms)]
        if not isinstance(threat, self.norms):
            raise InputError(
                f"{name} has no {threat.symbol} form; it takes {' or '.join(kind.__name__ for kind in self.norms)}. "
                f"For {threat.symbol}, use {', '.join(kind.__name__ for kind in able)}."
            )
        if threat.radius is None and not self.smallest:
            raise InputError(
                f"{name} needs a radius, such as {type(threat).__name__}(0.1). To find the smallest change, "
                f"use {', '.join(kind.__name__ for kind in able if kind.smallest)}."
            )
        return threat


@dataclass(frozen=True)
class NoChange(Attack):
    """Proposes nothing, so the judge rules on the images themselves."""

    smallest = True

    def run(self, job: Job) -> None:
        pass

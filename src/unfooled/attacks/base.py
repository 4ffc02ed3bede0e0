"""What calling an attack does: check the input, cut it into blocks, attack each, and gather the judge's verdicts."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar, Literal, get_args, get_origin

import torch
from torch import Tensor, nn

from unfooled.attacks.engine import Job, where
from unfooled.attacks.judge import Judge
from unfooled.errors import InputError, choose, require_count, require_size
from unfooled.gradients.adaptive import Function
from unfooled.runtime.devices import place, precision_of
from unfooled.runtime.inputs import as_labels, gathered, require_classes
from unfooled.runtime.modes import borrowed
from unfooled.runtime.optimizing import optimized
from unfooled.runtime.progress import bar
from unfooled.runtime.seeding import derive_seed, global_generators, seeded_torch
from unfooled.runtime.storage import DiskTensor, Pixels, as_floats, collected
from unfooled.runtime.view import Passes, View
from unfooled.threats import L1, L2, Linf, Threat, require_threat

WORTH_TUNING = 64  # passes; fewer don't repay the making of a tuned copy
ATTACKS: dict[str, type["Attack"]] = {}  # by their names on the command line


@dataclass(frozen=True)
class Result:
    """One entry per image. `success` is the real model's verdict on `examples`, and `distance` their change's norm.

    An image that was wrong from the start is a success. Where the attack failed, the example is its strongest or
    last point if the threat has a radius, and the unchanged image if not.
    """

    example_rows: Pixels
    success: Tensor
    distance: Tensor
    predictions: Tensor
    passes: Passes

    @cached_property
    def examples(self) -> Tensor:
        """Those of a large Dataset stay on disk until this is asked for. `example_rows[a:b]` reads a part."""
        return self.example_rows[:]

    @property
    def median_distance(self) -> float:
        """The median over all images, with a failure counted as infinitely far."""
        return float(self.distance.masked_fill(~self.success, math.inf).median())


def block_size(images: Tensor) -> int:
    """How many images are attacked together. Their state should stay in the cache, and yet fill several batches."""
    return max(32, (2**21 if images.device.type == "cpu" else 2**25) // images[0].numel())


def _blocks(count: int, size: int) -> Iterator[slice]:
    """Nearly equal parts of `count` images, none larger than `size`."""
    parts = -(-count // size)
    ends = (part * (count // parts) + min(part, count % parts) for part in range(parts + 1))
    return (slice(start, stop) for start, stop in pairwise(ends))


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


@dataclass(frozen=True)
class Attack(ABC):
    name: ClassVar[str]
    norms: ClassVar[tuple[type[Threat], ...]] = (Linf, L2, L1)
    smallest: ClassVar[bool] = False  # seeks the smallest change, and so needs no radius
    drops: ClassVar[bool] = True  # finished images, so that a block needs more images than a batch holds

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            ATTACKS[cls.name] = cls

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is int:
                require_count(field.name, value)
            elif field.type in (float, float | None) and value is not None:
                require_size(field.name, value, zero=field.name in ("overshoot", "confidence"))
            elif get_origin(field.type) is Literal:
                choose(field.name, value, dict.fromkeys(get_args(field.type)))

    @abstractmethod
    def run(self, job: Job) -> None:
        """Attack the job's images, offering what is found to its judge."""

    def __call__(
        self,
        model: nn.Module,
        images: Any,
        labels: Any = None,
        threat: Threat | None = None,
        *,
        targets: Any = None,
        via: nn.Module | None = None,
        seed: int = 0,
        batch_size: int | None = None,
        keep_modes: bool = False,
        progress: bool = False,
    ) -> Result:
        """Attack `model`, in eval mode unless `keep_modes`.

        With `targets`, success is reaching those classes. `via` is the model to take directions from, in place of
        `model`: a `BPDA`, an `EOT` or a `Function`, or a second model to transfer from. A transfer attacks that model
        alone, and runs `model` only to score. `model` alone decides what is a success.
        """
        threat = self.accept(threat)
        if batch_size is not None:
            require_count("batch_size", batch_size)
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))  # this turns gradients on too
            for module in (model,) if via is None else (model, via):
                stack.enter_context(borrowed(module, keep_modes=keep_modes))
            x, y = gathered(images, labels)
            classes = y if targets is None else _as_targets(targets, y)
            first = place(x[:1], model)
            stack.enter_context(seeded_torch(derive_seed("model", seed), first.device))
            untouched = [generator.get_state() for generator in global_generators(first.device)]
            generator = torch.Generator(first.device).manual_seed(derive_seed("attack", seed))
            real = View.of(model, first, batch_size)
            real.check = lambda count: require_classes(classes, count, "labels" if targets is None else "targets")
            transfer = via is not None and not any(m is model or isinstance(m, Function) for m in via.modules())
            view = source = real if via is None else real.showing(via, exact=transfer, precision=precision_of(via))
            if len(x) * getattr(self, "steps", 1) >= WORTH_TUNING:
                view = optimized(view, first, resize=batch_size is None)
                real.batch_size, real.padded = view.batch_size, view.padded and via is None
            update = stack.enter_context(bar(type(self).__name__, len(x), progress))
            # Filled in place: small parts that were kept until the end would fragment the heap between the blocks.
            kinds = torch.bool, first.dtype, torch.long
            success, distance, predictions = (torch.empty(len(x), dtype=kind, device=x.device) for kind in kinds)

            def attack(rows: slice) -> Tensor:
                block, goals = as_floats(x[rows]).to(first), classes[rows].to(first.device)
                judge = Judge(real, block, goals, threat, targeted=targets is not None, smallest=self.smallest)
                own = (
                    Judge(source, block, goals, threat, targeted=judge.targeted, smallest=self.smallest)
                    if transfer
                    else judge
                )
                if threat.radius != 0:
                    self.run(Job(own, view, generator))
                if transfer:
                    judge.keep_clean_mistakes(where(~judge.offer(judge.everyone, own.examples)))
                judge.offer_clean(where(judge.fooled < 0))
                if not all(map(torch.equal, untouched, (g.get_state() for g in global_generators(first.device)))):
                    judge.rescore()
                success[rows], predictions[rows] = judge.broken, judge.predictions
                distance[rows] = threat.measure(judge.examples - block)
                update(advance=len(block))
                return judge.examples.to(x.device)

            size = block_size(first) if self.drops else min(block_size(first), view.batch_size)
            found = map(attack, _blocks(len(x), size))
            examples = (
                collected(found, x.folder) if isinstance(x, DiskTensor) else collected(found, None, in_memory=math.inf)
            )
        return Result(examples, success, distance, predictions, real.passes)

    def accept(self, threat: object) -> Threat:
        """`threat`, if this attack can work with it."""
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

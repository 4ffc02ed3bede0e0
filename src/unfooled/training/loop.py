"""The training loop."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from unfooled import feedback
from unfooled.checkpoints import save
from unfooled.data import Augmentation, Data, Split
from unfooled.data.splits import to_float
from unfooled.errors import InputError, choose
from unfooled.files import PathLike
from unfooled.inputs import require_classes
from unfooled.models import Architecture
from unfooled.prediction import precision_of, predict
from unfooled.progress import bar
from unfooled.state import derive_seed, first_weight, pick_device, seeded
from unfooled.training.objectives import Objective
from unfooled.training.recipes import PRESETS, Recipe


@dataclass(frozen=True)
class Epoch:
    number: int
    loss: float
    validation_accuracy: float
    seconds: float


@dataclass
class History:
    """For a network with a feedback rule, `alignments` has an entry from before training and one for each epoch."""

    recipe: Recipe
    epochs: list[Epoch] = field(default_factory=list)
    alignments: list[feedback.Alignment] = field(default_factory=list)

    def note_alignment(self, net: nn.Module, validation: Split) -> None:
        if feedback.rule_of(net):
            batch = validation[: self.recipe.batch_size]
            self.alignments.append(feedback.alignment(net, batch.images, batch.labels))

    @property
    def best(self) -> Epoch:
        """The epoch whose weights were kept: the latest of those with the highest validation accuracy."""
        return max(self.epochs, key=lambda epoch: (epoch.validation_accuracy, epoch.number))


def train(
    net: nn.Module,
    data: Data | Any,
    objective: Objective | None = None,
    *,
    preset: str | Recipe = "default",
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    weight_decay: float | None = None,
    augment: bool = True,
    mixed_precision: bool | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    out: PathLike | None = None,
    progress: bool = True,
    on_epoch: Callable[[Epoch], None] | None = None,
) -> History:
    """Train `net` in place, and leave it in eval mode with the weights of its best epoch.

    `data` comes from `uf.data.load`, or is a pair (images, labels), a Dataset or a DataLoader. Settings that are left
    out come from `preset`: "default", "paper" or a `Recipe`. `net` is moved to `device` if one is given. Each new best
    is saved to `out`. `mixed_precision` (bfloat16) is on by default for our own architectures, if the hardware has it.
    """
    weight = first_weight(net)
    if weight is None:
        raise InputError("The network has no weights to train.")
    if epochs is not None and steps is not None:
        raise InputError("Give the length of training in epochs or in steps, not both.")
    device = weight.device if device is None else pick_device(device)
    if mixed_precision is None:
        mixed_precision = isinstance(net, Architecture) and _has_bfloat16(device)
    with seeded(derive_seed("training", seed), device), torch.enable_grad(), _channels_last(net.to(device)):
        if not isinstance(data, Data):
            data = Data.from_tensors(*data) if isinstance(data, tuple) else Data.from_tensors(data)
        recipe = preset if isinstance(preset, Recipe) else choose("preset", preset, PRESETS)(net, data)
        given: dict[str, Any] = {
            "objective": objective,
            "epochs": epochs,
            "batch_size": batch_size,
            "learning_rate": learning_rate,
            "weight_decay": weight_decay,
            "augmentation": None if augment else Augmentation(),
        }
        chosen = {name: value for name, value in given.items() if value is not None}
        history = History(
            dataclasses.replace(recipe, steps=recipe.steps if epochs is None and steps is None else steps, **chosen)
        )
        split, validation = data.train.to(device), data.validation.to(device)
        require_classes(split.labels, predict(net, split[:1].images).shape[1])
        net.class_names = data.classes  # type: ignore[assignment]
        best: dict[str, Tensor] = {}
        history.note_alignment(net, validation)
        began = time.perf_counter()
        for loss in _epochs(net, split, history.recipe, mixed_precision, progress):
            number = len(history.epochs) + 1
            if not math.isfinite(loss):
                net.load_state_dict(best or net.state_dict())
                raise InputError(f"The loss became {loss} in epoch {number}. Lower the learning rate.")
            history.note_alignment(net, validation)
            history.epochs.append(epoch := Epoch(number, loss, accuracy(net, validation), time.perf_counter() - began))
            if history.best is epoch:
                best = {name: tensor.clone() for name, tensor in net.state_dict().items()}
                if out is not None:
                    save(net, out)
            if on_epoch:
                on_epoch(epoch)
            began = time.perf_counter()
        net.load_state_dict(best)
    net.eval()
    return history


def _epochs(net: nn.Module, split: Split, recipe: Recipe, mixed_precision: bool, progress: bool) -> Iterator[float]:
    """Take all the steps, and yield the mean loss after each epoch. The last epoch may be a partial one."""
    device, precision = split.labels.device, precision_of(net)
    optimizer, batches = recipe.build_optimizer(net.parameters()), -(-len(split) // recipe.batch_size)
    steps = recipe.steps or recipe.epochs * batches
    with bar("Training", steps, progress) as update:
        for first in range(0, steps, batches):
            net.train()
            losses = []
            # Batches of nearly equal size: a last one of a single image would upset batch norm.
            order = torch.randperm(len(split), device=device).tensor_split(batches)
            for step, rows in zip(range(first, steps), order, strict=False):
                optimizer.param_groups[0]["lr"] = recipe.rate(step / steps)
                images = to_float(recipe.augmentation(split.pixels[rows])).to(precision)
                with torch.autocast(device.type, torch.bfloat16, enabled=mixed_precision):
                    loss = recipe.objective(net, images, split.labels[rows])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.detach())
                update(advance=1)
            optimizer.zero_grad()
            yield float(torch.stack(losses).float().mean())


def accuracy(net: nn.Module, split: Split) -> float:
    return int((predict(net, split.pixels, seed=0).argmax(1).cpu() == split.labels.cpu()).sum()) / len(split)


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


@contextmanager
def _channels_last(net: Any) -> Iterator[None]:
    """Faster convolutions while training. Only for our own networks: another's `forward` may call `view`."""
    if not isinstance(net, Architecture):
        yield
        return
    try:
        net.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        yield
    finally:
        net.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]

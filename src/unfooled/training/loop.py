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

from unfooled.checkpoints import save
from unfooled.data import Data, Split
from unfooled.data.splits import to_float
from unfooled.errors import InputError
from unfooled.files import PathLike
from unfooled.inputs import require_classes
from unfooled.models import Architecture
from unfooled.prediction import predict
from unfooled.progress import bar
from unfooled.state import derive_seed, first_weight, pick_device, seeded
from unfooled.training.objectives import CrossEntropy, Objective
from unfooled.training.recipes import Recipe, default_recipe


@dataclass(frozen=True)
class Epoch:
    number: int
    loss: float
    validation_accuracy: float
    seconds: float


@dataclass
class History:
    recipe: Recipe
    epochs: list[Epoch] = field(default_factory=list)

    @property
    def best(self) -> Epoch:
        """The epoch whose weights were kept: the latest of those with the highest validation accuracy."""
        return max(self.epochs, key=lambda epoch: (epoch.validation_accuracy, epoch.number))


def train(
    net: nn.Module,
    data: Data | Any,
    objective: Objective | None = None,
    *,
    epochs: int | None = None,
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
    out come from `default_recipe`. `net` is moved to `device` if one is given. Each new best is saved to `out`.
    `mixed_precision` (bfloat16) defaults to on for our own architectures, where the hardware has it.
    """
    weight = first_weight(net)
    if weight is None:
        raise InputError("The network has no weights to train.")
    device = weight.device if device is None else pick_device(device)
    if mixed_precision is None:
        mixed_precision = isinstance(net, Architecture) and _has_bfloat16(device)
    with seeded(derive_seed("training", seed), device), torch.enable_grad(), _channels_last(net.to(device)):
        if not isinstance(data, Data):
            data = Data.from_tensors(*data) if isinstance(data, tuple) else Data.from_tensors(data)
        given = {
            "epochs": epochs,
            "batch_size": batch_size,
            "learning_rate": learning_rate,
            "weight_decay": weight_decay,
        }
        chosen: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        history = History(recipe := dataclasses.replace(default_recipe(net, data), **chosen))
        split, validation = data.train.to(device), data.validation.to(device)
        require_classes(split.labels, predict(net, split[:1].images).shape[1])
        net.class_names = data.classes  # type: ignore[assignment]
        objective = objective or CrossEntropy()
        optimizer = torch.optim.AdamW(net.parameters(), weight_decay=recipe.weight_decay, fused=True)
        batches = -(-len(split) // recipe.batch_size)
        best: dict[str, Tensor] = {}
        with bar("Training", recipe.epochs * batches, progress) as update:
            for number in range(recipe.epochs):
                began, total = time.perf_counter(), torch.zeros((), device=device)
                net.train()
                # Batches of nearly equal size: a last one of a single image would upset batch norm.
                for step, rows in enumerate(torch.randperm(len(split), device=device).tensor_split(batches)):
                    optimizer.param_groups[0]["lr"] = recipe.rate((number + step / batches) / recipe.epochs)
                    pixels = data.augmentation(split.pixels[rows]) if augment else split.pixels[rows]
                    with torch.autocast(device.type, torch.bfloat16, enabled=mixed_precision):
                        loss = objective(net, to_float(pixels).to(weight.dtype), split.labels[rows])
                    loss.backward()
                    optimizer.step()
                    optimizer.zero_grad()
                    total += loss.detach()
                    update(advance=1)
                epoch = Epoch(
                    number + 1, float(total) / batches, accuracy(net, validation), time.perf_counter() - began
                )
                if not math.isfinite(epoch.loss):
                    net.load_state_dict(best or net.state_dict())
                    raise InputError(f"The loss became {epoch.loss} in epoch {epoch.number}. Lower the learning rate.")
                history.epochs.append(epoch)
                if history.best is epoch:
                    best = {name: tensor.clone() for name, tensor in net.state_dict().items()}
                    if out is not None:
                        save(net, out)
                if on_epoch:
                    on_epoch(epoch)
        net.load_state_dict(best)
    net.eval()
    return history


def accuracy(net: nn.Module, split: Split) -> float:
    return int((predict(net, split.pixels).argmax(1) == split.labels).sum()) / len(split)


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

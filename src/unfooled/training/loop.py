"""The training loop."""

import math
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from unfooled import feedback
from unfooled.data import Augmentation, Data, Split
from unfooled.defenses import RandomizedSmoothing
from unfooled.errors import InputError
from unfooled.io.checkpoints import save
from unfooled.runtime.devices import first_weight, pick_device
from unfooled.runtime.files import PathLike
from unfooled.runtime.fixed_batches import is_exported
from unfooled.runtime.inputs import require_classes
from unfooled.runtime.modes import overridden, require_module
from unfooled.runtime.prediction import predict
from unfooled.runtime.processes import ProcessGroup
from unfooled.runtime.progress import bar
from unfooled.runtime.seeding import derive_seed, seeded
from unfooled.threats import Threat
from unfooled.training.adversarial import Adversarial
from unfooled.training.history import CollapseWarning, Epoch, History, accuracy, find_collapse, robust_accuracy
from unfooled.training.objectives import Objective
from unfooled.training.pretrained import trained_weight_size
from unfooled.training.recipes import Recipe, recipe_for
from unfooled.training.resuming import Progress, read_progress
from unfooled.training.speedups import set_layout
from unfooled.training.trainer import Trainer

OnEpoch = Callable[[Epoch], None] | None


def train(
    net: nn.Module,
    data: Data | Any,
    objective: Objective | Threat | Sequence[Threat] | None = None,
    *,
    preset: str | Recipe = "default",
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    weight_decay: float | None = None,
    augment: bool = True,
    average: bool | None = None,
    ramp: float | None = None,
    smoothed: bool | None = None,
    mixed_precision: bool | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    out: PathLike | None = None,
    distributed: bool = False,
    progress: bool = True,
    on_start: Callable[[History], None] | None = None,
    on_epoch: OnEpoch = None,
) -> History:
    """Train a network in place, and leave it in eval mode with the weights of its best epoch.

    Settings that are left as None come from `preset`. By default a network whose weights have been trained before is
    fine-tuned, with fewer epochs and a rate that suits its weights. Training stores them with the channels last, and
    computes in bfloat16, if a check on 16 images shows that the network's scores and gradients stay the same.

    Args:
        net: Any module from images in [0, 1] to class scores. It gets the data's classes as its `class_names`.
        data: A `uf.data.Data`, or a pair (images, labels), a Dataset or a DataLoader. Of the last three, a tenth is
            held out for validation.
        objective: The loss to minimise: one from `uf.training`, or any function `(net, images, labels) -> loss`. A
            threat stands for PGD training in it, with as many steps as suit the network.
        preset: The settings to start from: "default", "paper" (those of Moskovitz 2018) or a `uf.training.Recipe`.
        epochs: The length of training, in passes over the training images.
        steps: The length of training in batches, in place of `epochs`.
        batch_size: The most images in a batch, over all processes together.
        learning_rate: The highest learning rate of the schedule.
        weight_decay: The optimiser's weight decay.
        augment: Whether to apply the preset's augmentation.
        average: Whether to validate and keep a running average of the weights.
        ramp: The share of training over which an adversarial objective's radius grows from 0 to its full size.
        smoothed: Whether to apply a 2 × 2 median filter to a random half of the images, which prepares the network for
            the kernel vote.
        mixed_precision: Whether to compute in bfloat16. None uses it if the hardware has it and the network passes the
            check. True uses it without a check.
        seed: Fixes the order of the images, the augmentation and the attacks, but not the initial weights.
        device: The device that `net` is moved to. By default it stays where it is.
        out: A checkpoint file, to which each new best epoch is saved. If a run is interrupted, the same call resumes it
            from a second file beside this one.
        distributed: Whether to share each batch among the processes under `torchrun`, which must all make this call.
        progress: Whether to show a progress bar.
        on_start: A function that is called with the `uf.training.History` once its settings are chosen, in the main
            process.
        on_epoch: A function that is called with each finished `uf.training.Epoch`, in the main process.

    Returns:
        The settings that were used, and the results of each epoch.

    Raises:
        InputError: The network, the data or a setting can't be used; the loss is no longer finite; or the file beside
            `out` is damaged or belongs to a run with other settings.
    """
    require_module(net)
    if (weight := first_weight(net)) is None:
        raise InputError("The network has no weights to train.")
    if not any(each.requires_grad for each in net.parameters()) or any(map(is_exported, net.modules())):
        raise InputError("The network has no weights to train: they are frozen, or it is exported. Train its original.")
    group = ProcessGroup(distributed)
    device = weight.device if device is None else pick_device(device)
    with ExitStack() as stack:
        stack.enter_context(seeded(derive_seed("training", seed), device))
        stack.enter_context(torch.enable_grad())
        stack.callback(set_layout, net.to(device), channels_last=False)
        if not isinstance(data, Data):
            folder = Path(out).parent if out is not None and group.is_main else None
            data = Data.from_tensors(*(data if isinstance(data, tuple) else [data]), folder=folder)
        if not group.is_main:
            stack.enter_context(seeded(derive_seed("process", seed, group.rank), device))
        given: dict[str, Any] = {"objective": objective, "epochs": epochs, "steps": steps, "batch_size": batch_size}
        given |= {"learning_rate": learning_rate, "weight_decay": weight_decay, "average": average, "ramp": ramp}
        given |= {"augmentation": None if augment else Augmentation(), "smoothed": smoothed}
        # A run that is resumed goes by the weights that it began with, though `net` may have learned since.
        stored = None if out is None else group.on_main(partial(read_progress, out))
        weight_size = stored.get("weight size") if stored else group.broadcast(trained_weight_size(net))
        recipe = recipe_for(net, data, preset, given, weight_size)
        split, validation = data.train.to(device), data.validation.to(device)
        require_classes(split.labels, predict(net, split[:1].images).shape[1])
        net.class_names = data.classes  # type: ignore[assignment]
        if not hasattr(net, "shape"):
            net.shape = data.shape  # type: ignore[assignment]
        trainer = Trainer(net, split, recipe, mixed_precision, group)
        history, best = History(trainer.recipe, weight_size=weight_size), dict[str, Tensor]()
        file = None if out is None else Progress(out, trainer, history, best, validation, seed)
        if file and stored:
            file.resume(stored)
        else:
            _record_alignment(net, validation, history)
            if file:  # a checkpoint without this file beside it would look like that of a finished run
                file.save()
        del stored
        if on_start and group.is_main:
            on_start(history)
        update = stack.enter_context(bar("Training", trainer.steps, progress and group.is_main))
        _run(trainer, validation, history, best, file, update, on_epoch)
    net.eval()
    return history


def _run(
    trainer: Trainer,
    validation: Split,
    history: History,
    best: dict[str, Tensor],
    stored: Progress | None,
    update: Callable[..., None],
    on_epoch: OnEpoch,
) -> None:
    net, group, began = trainer.net, trainer.group, time.perf_counter()
    while trainer.step < trainer.steps:
        trainer.advance()
        update(completed=trainer.step)
        if not trainer.epoch_is_over:
            if stored:
                stored.save_if_due()
            continue
        if not math.isfinite(loss := float(trainer.loss_total) / trainer.loss_count):
            net.load_state_dict(best or net.state_dict())
            if stored:
                stored.remove()
            raise InputError(f"The loss became {loss} in epoch {len(history.epochs) + 1}. Lower the learning rate.")
        with trainer.averaged():
            history.epochs.append(epoch := group.broadcast(_validate(trainer, validation, history, loss, began)))
            if history.best is epoch:
                best.update({name: tensor.clone() for name, tensor in net.state_dict().items()})
                if stored and group.is_main:
                    save(net, stored.out)
        if stored:
            stored.save()
        if on_epoch and group.is_main:
            on_epoch(epoch)
        if epoch.collapse and group.is_main and not any(previous.collapse for previous in history.epochs[-2:-1]):
            warnings.warn(f"Epoch {epoch.number}: {epoch.collapse}", CollapseWarning, stacklevel=3)
        began = time.perf_counter()
    net.load_state_dict(best)
    if stored:
        group.on_main(lambda: save(net, stored.out))
        stored.remove()


def _record_alignment(net: nn.Module, validation: Split, history: History) -> None:
    if feedback.rule_of(net):
        batch = validation[: history.recipe.batch_size]
        history.alignments.append(feedback.alignment(net, batch.images, batch.labels))


def _validate(trainer: Trainer, validation: Split, history: History, loss: float, began: float) -> Epoch:
    net, total = trainer.net, -(-trainer.steps // trainer.batches)
    _record_alignment(net, validation, history)
    with overridden((each for each in net.modules() if isinstance(each, RandomizedSmoothing)), "draws", 1):
        clean, robust, collapse = accuracy(net, validation), None, None
        if isinstance(objective := history.recipe.objective, Adversarial):
            robust = robust_accuracy(net, validation, objective.threat)
            collapse = find_collapse(history.epochs, clean, robust, validation)
    return Epoch(len(history.epochs) + 1, loss, clean, time.perf_counter() - began, robust, collapse, total)

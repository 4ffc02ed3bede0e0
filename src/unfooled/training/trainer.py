"""Optimiser steps, and the state that they need."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW
from torch.optim.swa_utils import get_ema_multi_avg_fn

from unfooled.data import Split
from unfooled.defenses import median
from unfooled.errors import InputError
from unfooled.runtime.cuda_graphs import CudaGraph
from unfooled.runtime.devices import precision_of
from unfooled.runtime.failures import model_may_fail
from unfooled.runtime.processes import ProcessGroup
from unfooled.runtime.seeding import random_states, set_random_states
from unfooled.runtime.storage import as_floats
from unfooled.threats.geometry import where_images
from unfooled.training.adversarial import Adversarial, FreeTraining
from unfooled.training.recipes import Recipe
from unfooled.training.speedups import CHECKED_IMAGES, choose_speedups, computing, has_bfloat16, set_layout


class Trainer:
    """A step is one batch. Under torchrun each process takes its share of the batch, and the gradients are averaged."""

    def __init__(
        self, net: nn.Module, split: Split, recipe: Recipe, bfloat16: bool | None, group: ProcessGroup
    ) -> None:
        if isinstance(objective := recipe.objective, Adversarial):  # a mask is checked, and goes to the device
            threat = objective.threat.for_images(1, as_floats(split.pixels[:1]).to(split.labels.device))
            recipe = replace(recipe, objective=replace(objective, threat=threat))
        self.net, self.split, self.recipe, self.group = net, split, recipe, group
        self.device, self.precision = split.labels.device, precision_of(net)
        self.batches = -(-len(split) // recipe.batch_size)
        if group.size > 1 and len(split) // self.batches < 2 * group.size:
            raise InputError(f"{group.size} processes share each batch, so it needs at least {2 * group.size} images.")
        self.step, self.steps = 0, recipe.steps or recipe.epochs * self.batches
        optimizer = partial(SGD, momentum=0.9) if recipe.optimizer == "sgd" else partial(AdamW, fused=True)
        self.optimizer = optimizer(net.parameters(), lr=recipe.learning_rate, weight_decay=recipe.weight_decay)
        self.order: tuple[Tensor, ...] = ()
        # The sum and the number of this epoch's losses. Keeping each loss as a tensor would fragment the heap.
        self.loss_total, self.loss_count = torch.zeros((), device=self.device), 0
        self.carry: dict[str, Tensor] = {}
        self.graph = self._fresh_graph()
        if group.size > 1:  # all processes start from the main one's weights
            net.load_state_dict(group.broadcast({name: tensor.cpu() for name, tensor in net.state_dict().items()}))
        self.chooses_precision, some = bfloat16 is None and has_bfloat16(self.device), split.spread(CHECKED_IMAGES)
        self.sample = some.images.to(self.precision)
        chosen = choose_speedups(net, self.sample, some.labels, try_bfloat16=self.chooses_precision)
        channels_last, self.bfloat16 = group.broadcast((chosen[0], bfloat16 or chosen[1]))
        set_layout(net, channels_last=channels_last)
        norms = [module for module in net.modules() if isinstance(module, nn.modules.batchnorm._NormBase)]
        self.statistics = [buffer for norm in norms for buffer in norm.buffers() if buffer.is_floating_point()]
        self.weights = [*(p for p in net.parameters() if p.requires_grad), *self.statistics]
        self.average = [tensor.detach().clone() for tensor in self.weights] if recipe.average else []

    def _fresh_graph(self) -> CudaGraph | None:
        """A replay skips the objective's Python code, so that must be known to have no state: a frozen dataclass."""
        frozen = getattr(getattr(self.recipe.objective, "__dataclass_params__", None), "frozen", False)
        return CudaGraph(self.net) if frozen and self.device.type == "cuda" and self.group.size == 1 else None

    @property
    def epoch_is_over(self) -> bool:
        """Whether the last step ended an epoch. The last epoch of a run may be a partial one."""
        return self.step % self.batches == 0 or self.step == self.steps

    def advance(self) -> None:
        """Train on the next batch."""
        if self.step % self.batches == 0:
            # Batches of nearly equal size: a last one of a single image would make batch norm fail.
            order = self.group.broadcast(torch.randperm(len(self.split), device=self.device).cpu()).to(self.device)
            self.order, self.loss_count = order.tensor_split(self.batches), 0
            self.loss_total.zero_()
            self.net.train()
            self.graph = self._fresh_graph()  # `on_epoch` may have changed the network
        batch = self.order[self.step % self.batches]
        rows = batch[self.group.rank :: self.group.size]
        images = as_floats(self.recipe.augmentation(self.split.pixels[rows].to(self.device))).to(self.precision)
        if self.recipe.smoothed:
            images = where_images(torch.rand(len(rows), device=self.device) < 0.5, median(images), images)
        if self.recipe.anneal:  # a linear warm-up over the first twentieth of training, times half a cosine
            done = self.step / self.steps
            factor = min(1, 0.05 + done / 0.05) * (1 + math.cos(math.pi * done)) / 2
            self.optimizer.param_groups[0]["lr"] = self.recipe.learning_rate * factor
        for loss in self._gradients(images, self.split.labels[rows]):
            if self.group.size > 1:
                gradients = [p.grad for p in self.net.parameters() if p.grad is not None]
                self.group.average([*gradients, *self.statistics, loss], len(rows) / len(batch))
            self.loss_total += loss
            self.loss_count += 1
            self.optimizer.step()
        self.optimizer.zero_grad()
        self.step += 1
        if self.average:  # a mean over about the last twentieth of the steps so far
            get_ema_multi_avg_fn(decay=1 - 20 / (19 + self.step))(self.average, self.weights, self.step)

    def _gradients(self, images: Tensor, labels: Tensor) -> Iterator[Tensor]:
        """Yield each of the batch's losses, with its gradients in place."""
        objective = self.recipe.objective
        if isinstance(objective, Adversarial) and self.step + 1 < self.recipe.ramp * self.steps:
            objective = objective.scaled((self.step + 1) / (self.recipe.ramp * self.steps))
        if isinstance(objective, FreeTraining):
            replays = objective.replay(self.net, images, labels, self.carry)
            for _ in range(objective.replays):
                yield self._backward(next, replays)[0]
            next(replays, None)  # lets the generator store the last perturbation in `carry`
        elif self.step == 0:
            yield self._first_backward(objective, self.net, images, labels)[0]
        elif self.graph and objective is self.recipe.objective:
            loss, gradients = self.graph(partial(self._backward, objective, self.net), images, labels)
            for parameter, gradient in zip(self.net.parameters(), gradients, strict=True):
                parameter.grad = gradient
            yield loss.clone()
        else:
            yield self._backward(objective, self.net, images, labels)[0]

    def _first_backward(self, *arguments: Any) -> tuple[Tensor, list[Tensor | None]]:
        """A user's objective may fail with a speed-up that the network allows, as `weight.view(-1)` does."""
        with model_may_fail():
            return self._backward(*arguments)
        set_layout(self.net, channels_last=False)
        self.bfloat16 = self.bfloat16 and not self.chooses_precision
        return self._backward(*arguments)

    def _backward(self, loss_of: Callable[..., Tensor], *arguments: Any) -> tuple[Tensor, list[Tensor | None]]:
        with computing(self.sample, bfloat16=self.bfloat16):
            loss = loss_of(*arguments)
        self.optimizer.zero_grad()
        loss.backward()
        return loss.detach().float(), [parameter.grad for parameter in self.net.parameters()]

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Give the network its averaged weights for a while, if there are any."""
        current = [tensor.detach().clone() for tensor in self.weights] if self.average else []
        for tensor, average in zip(self.weights, self.average, strict=False):
            tensor.detach().copy_(average)
        yield
        for tensor, before in zip(self.weights, current, strict=False):
            tensor.detach().copy_(before)

    def state(self) -> dict[str, Any]:
        """Tensors and plain values, from which `restore` continues exactly as an uninterrupted run would."""
        own = random_states(self.device), {name: tensor.cpu() for name, tensor in self.carry.items()}
        return {
            "step": self.step,
            "order": torch.cat(self.order) if self.order else torch.empty(0),
            "losses": (float(self.loss_total), self.loss_count),
            "net": self.net.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "average": self.average,
            "processes": self.group.gather(own),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.step, self.order = state["step"], state["order"].to(self.device).tensor_split(self.batches)
        self.loss_total.fill_(state["losses"][0])
        self.loss_count = state["losses"][1]
        # The fused optimiser needs each weight in the same layout as its stored moments.
        stored = state["net"].values()
        set_layout(self.net, channels_last=any(each.ndim == 4 and each.stride(1) < each.stride(2) for each in stored))
        self.net.load_state_dict(state["net"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.average = [tensor.to(self.device) for tensor in state["average"]]
        generators, carry = state["processes"][self.group.rank]
        self.carry = {name: tensor.to(self.device) for name, tensor in carry.items()}
        set_random_states(generators, self.device)
        self.net.train()

"""Taking optimiser steps: all the state of a run that is not its history."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from unfooled.data import Split
from unfooled.data.splits import to_float
from unfooled.defenses import median
from unfooled.errors import InputError
from unfooled.runtime.cuda_graphs import CudaGraph
from unfooled.runtime.devices import precision_of
from unfooled.runtime.processes import ProcessGroup
from unfooled.runtime.seeding import random_states, set_random_states
from unfooled.threats.geometry import where_images
from unfooled.training.adversarial import Adversarial, FreeTraining
from unfooled.training.recipes import Recipe


class Trainer:
    """A step is one batch. Under torchrun each process takes its share of the batch, and the gradients are averaged."""

    def __init__(
        self, net: nn.Module, split: Split, recipe: Recipe, mixed_precision: bool, group: ProcessGroup
    ) -> None:
        self.net, self.split, self.recipe, self.mixed_precision, self.group = net, split, recipe, mixed_precision, group
        self.device, self.precision = split.labels.device, precision_of(net)
        self.batches = -(-len(split) // recipe.batch_size)
        if group.size > 1 and len(split) // self.batches < 2 * group.size:
            raise InputError(f"{group.size} processes share each batch, so it needs at least {2 * group.size} images.")
        self.step, self.steps = 0, recipe.steps or recipe.epochs * self.batches
        self.optimizer = recipe.build_optimizer(net.parameters())
        self.order: tuple[Tensor, ...] = ()
        # This epoch's sum and count. A list of small tensors would keep the heap from reusing the batches' memory.
        self.loss_total, self.loss_count = torch.zeros((), device=self.device), 0
        self.carry: dict[str, Tensor] = {}
        self.graph = self._fresh_graph()
        if group.size > 1:
            net.load_state_dict(group.broadcast({name: tensor.cpu() for name, tensor in net.state_dict().items()}))
        norms = [module for module in net.modules() if isinstance(module, nn.modules.batchnorm._NormBase)]
        self.statistics = [buffer for norm in norms for buffer in norm.buffers() if buffer.is_floating_point()]
        self.live = [*(p.detach() for p in net.parameters() if p.requires_grad), *self.statistics]
        self.average = [tensor.clone() for tensor in self.live] if recipe.average else []

    def _fresh_graph(self) -> CudaGraph | None:
        """An objective that is no frozen dataclass may keep state in Python, which a graph would not update."""
        frozen = getattr(getattr(self.recipe.objective, "__dataclass_params__", None), "frozen", False)
        return CudaGraph(self.net) if frozen and self.device.type == "cuda" and self.group.size == 1 else None

    @property
    def epoch_is_over(self) -> bool:
        """The last epoch may be a partial one."""
        return self.step % self.batches == 0 or self.step == self.steps

    def advance(self) -> None:
        if self.step % self.batches == 0:
            # Batches of nearly equal size: a last one of a single image would upset batch norm.
            order = self.group.broadcast(torch.randperm(len(self.split), device=self.device).cpu()).to(self.device)
            self.order, self.loss_count = order.tensor_split(self.batches), 0
            self.loss_total.zero_()
            self.net.train()
            self.graph = self._fresh_graph()  # `on_epoch` may have changed the network
        batch = self.order[self.step % self.batches]
        rows = batch[self.group.rank :: self.group.size]
        images = to_float(self.recipe.augmentation(self.split.pixels[rows].to(self.device))).to(self.precision)
        if self.recipe.smoothed:
            images = where_images(torch.rand(len(rows), device=self.device) < 0.5, median(images), images)
        self.optimizer.param_groups[0]["lr"] = self.recipe.rate(self.step / self.steps)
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
            torch._foreach_lerp_(self.average, self.live, 20 / (19 + self.step))

    def _gradients(self, images: Tensor, labels: Tensor) -> Iterator[Tensor]:
        """Yield each of the batch's losses, with its gradients in place."""
        objective = self.recipe.objective
        if isinstance(objective, Adversarial) and self.step + 1 < self.recipe.ramp * self.steps:
            objective = objective.scaled((self.step + 1) / (self.recipe.ramp * self.steps))
        if isinstance(objective, FreeTraining):
            replays = objective.replay(self.net, images, labels, self.carry)
            for _ in range(objective.replays):
                yield self._backward(next, replays)[0]
            next(replays, None)  # it carries the last change on
        elif self.graph and objective is self.recipe.objective:
            loss, gradients = self.graph(partial(self._backward, objective, self.net), images, labels)
            for parameter, gradient in zip(self.net.parameters(), gradients, strict=True):
                parameter.grad = gradient
            yield loss.clone()
        else:
            yield self._backward(objective, self.net, images, labels)[0]

    def _backward(self, loss_of: Callable[..., Tensor], *arguments: Any) -> tuple[Tensor, list[Tensor | None]]:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.mixed_precision):
            loss = loss_of(*arguments)
        self.optimizer.zero_grad()
        loss.backward()
        return loss.detach().float(), [parameter.grad for parameter in self.net.parameters()]

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Give the network its averaged weights for a while, if there are any."""
        own = [tensor.clone() for tensor in self.live] if self.average else []
        for tensor, average in zip(self.live, self.average, strict=False):
            tensor.copy_(average)
        yield
        for tensor, before in zip(self.live, own, strict=False):
            tensor.copy_(before)

    def state(self) -> dict[str, Any]:
        """Tensors and plain values alone, from which `restore` goes on as if there had been no break."""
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
        self.net.load_state_dict(state["net"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.average = [tensor.to(self.device) for tensor in state["average"]]
        chance, carry = state["processes"][self.group.rank]
        self.carry = {name: tensor.to(self.device) for name, tensor in carry.items()}
        set_random_states(chance, self.device)
        self.net.train()

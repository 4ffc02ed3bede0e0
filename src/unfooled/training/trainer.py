"""Taking optimiser steps: all the state of a run that is not its history."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from unfooled.attacks.loop import pick
from unfooled.data import Split
from unfooled.data.splits import to_float
from unfooled.defenses import median
from unfooled.errors import InputError
from unfooled.graphs import Replay, is_known
from unfooled.prediction import precision_of
from unfooled.state import random_states, set_random_states
from unfooled.team import Team
from unfooled.training.adversarial import Adversarial, FreeTraining
from unfooled.training.recipes import Recipe


class Trainer:
    """A step is one batch. In a team each process takes its share of the batch, and the gradients are averaged."""

    def __init__(self, net: nn.Module, split: Split, recipe: Recipe, mixed_precision: bool, team: Team) -> None:
        self.net, self.split, self.recipe, self.mixed_precision, self.team = net, split, recipe, mixed_precision, team
        self.device, self.precision = split.labels.device, precision_of(net)
        self.batches = -(-len(split) // recipe.batch_size)
        if team.size > 1 and len(split) // self.batches < 2 * team.size:
            raise InputError(f"{team.size} processes share each batch, so it needs at least {2 * team.size} images.")
        self.step, self.steps = 0, recipe.steps or recipe.epochs * self.batches
        self.optimizer = recipe.build_optimizer(net.parameters())
        self.order: tuple[Tensor, ...] = ()
        # This epoch's sum and count. A list of small tensors would keep the heap from reusing the batches' memory.
        self.loss_total, self.loss_count = torch.zeros((), device=self.device), 0
        self.carry: dict[str, Tensor] = {}
        self.replay = self._fresh_replay()
        if team.size > 1:
            net.load_state_dict(team.share({name: tensor.cpu() for name, tensor in net.state_dict().items()}))
        norms = [module for module in net.modules() if isinstance(module, nn.modules.batchnorm._NormBase)]
        self.statistics = [buffer for norm in norms for buffer in norm.buffers() if buffer.is_floating_point()]
        self.live = [*(p.detach() for p in net.parameters() if p.requires_grad), *self.statistics]
        self.average = [tensor.clone() for tensor in self.live] if recipe.average else []

    def _fresh_replay(self) -> Replay | None:
        ours = is_known(self.net) and type(self.recipe.objective).__module__.startswith("unfooled.")
        return Replay() if ours and self.device.type == "cuda" and self.team.size == 1 else None

    @property
    def epoch_is_over(self) -> bool:
        """The last epoch may be a partial one."""
        return self.step % self.batches == 0 or self.step == self.steps

    def advance(self) -> None:
        if self.step % self.batches == 0:
            # Batches of nearly equal size: a last one of a single image would upset batch norm.
            order = self.team.share(torch.randperm(len(self.split), device=self.device).cpu()).to(self.device)
            self.order, self.loss_count = order.tensor_split(self.batches), 0
            self.loss_total.zero_()
            self.net.train()
            self.replay = self._fresh_replay()  # `on_epoch` may have changed the network
        batch = self.order[self.step % self.batches]
        rows = batch[self.team.rank :: self.team.size]
        images = to_float(self.recipe.augmentation(self.split.pixels[rows].to(self.device))).to(self.precision)
        if self.recipe.smoothed:
            images = pick(torch.rand(len(rows), device=self.device) < 0.5, median(images), images)
        self.optimizer.param_groups[0]["lr"] = self.recipe.rate(self.step / self.steps)
        for loss in self._gradients(images, self.split.labels[rows]):
            if self.team.size > 1:
                gradients = [p.grad for p in self.net.parameters() if p.grad is not None]
                self.team.average([*gradients, *self.statistics, loss], len(rows) / len(batch))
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
        elif self.replay and objective is self.recipe.objective:
            loss, gradients = self.replay(partial(self._backward, objective, self.net), images, labels)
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
            "processes": self.team.gather(own),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.step, self.order = state["step"], state["order"].to(self.device).tensor_split(self.batches)
        self.loss_total.fill_(state["losses"][0])
        self.loss_count = state["losses"][1]
        self.net.load_state_dict(state["net"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.average = [tensor.to(self.device) for tensor in state["average"]]
        chance, carry = state["processes"][self.team.rank]
        self.carry = {name: tensor.to(self.device) for name, tensor in carry.items()}
        set_random_states(chance, self.device)
        self.net.train()

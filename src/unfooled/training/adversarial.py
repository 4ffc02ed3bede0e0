"""Objectives that train on adversarial examples. They work with any model and any feedback rule."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unfooled import feedback
from unfooled.errors import InputError, require_count, require_size
from unfooled.feedback.layers import FeedbackLayer
from unfooled.runtime.modes import MODAL
from unfooled.threats import Threat, require_threat
from unfooled.training.objectives import loss_and_scores

Loss = Callable[[Tensor], Tensor]  # from images to the loss that the attack maximises


@contextmanager
def attack_mode(net: nn.Module) -> Iterator[None]:
    """For a while, use batch norm's running statistics, no dropout, and the true gradient in place of B's."""
    modules = [module for module in net.modules() if module.training and isinstance(module, (*MODAL, FeedbackLayer))]
    try:
        for module in modules:
            module.training = False
        yield
    finally:
        for module in modules:
            module.training = True


def _gradient(net: nn.Module, loss: Loss, x: Tensor) -> Tensor:
    with attack_mode(net):
        value = loss(leaf := x.detach().requires_grad_())
    return torch.autograd.grad(value, leaf)[0].nan_to_num(0, 0, 0).contiguous()


def _cross_entropy(net: nn.Module, labels: Tensor) -> Loss:
    return lambda x: F.cross_entropy(loss_and_scores(net, x, labels)[1], labels)


def _divergence(clean: Tensor, attacked: Tensor) -> Tensor:
    """KL(clean ‖ attacked), from logits."""
    return F.kl_div(attacked.log_softmax(1), clean.log_softmax(1), reduction="batchmean", log_target=True)


@dataclass(frozen=True)
class Adversarial(ABC):
    """An objective with a threat. The loop ramps its radius, and watches validation accuracy under it."""

    name: ClassVar[str]

    threat: Threat

    def __post_init__(self) -> None:
        require_size("The radius", require_threat(self.threat).eps, zero=True)  # `eps` refuses none, or several
        for name, value in vars(self).items():
            if name in ("steps", "replays"):
                require_count(name, value)
            elif name != "threat" and value is not None:
                require_size(name, value, zero=name != "step_size")

    def scaled(self, factor: float) -> Self:
        """The same objective at a share of its radius."""
        return replace(self, threat=self.threat.scaled(factor))

    @abstractmethod
    def __call__(self, net: nn.Module, images: Tensor, labels: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class PGDTraining(Adversarial):
    """The loss on PGD's examples (Madry et al. 2018). `step_size` defaults to 2.5 radii over `steps`; 10 in L1."""

    name = "pgd"

    steps: int = 10
    step_size: float | None = None

    def _attack(self, net: nn.Module, loss: Loss, images: Tensor) -> Tensor:
        threat = self.threat
        size = self.step_size or threat.path_length * threat.eps / self.steps
        x = threat.sample(images)
        for step in range(self.steps):
            x = threat.ascend(x, _gradient(net, loss, x), size, images, step / self.steps)
        return x

    def __call__(self, net: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        return loss_and_scores(net, self._attack(net, _cross_entropy(net, labels), images), labels)[0]


@dataclass(frozen=True)
class TRADES(PGDTraining):
    """The clean loss, plus `beta` times the most that PGD can make the prediction diverge (Zhang et al. 2019)."""

    name = "trades"

    beta: float = 6.0

    def __call__(self, net: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        with torch.no_grad(), attack_mode(net):
            before = loss_and_scores(net, images, labels)[1]
        torch.clear_autocast_cache()  # autocast has cached copies of the weights that have no gradient
        examples = self._attack(net, lambda x: _divergence(before, loss_and_scores(net, x, labels)[1]), images)
        return _trades(net, images, examples, labels, self.beta)


def _trades(net: nn.Module, images: Tensor, examples: Tensor, labels: Tensor, beta: float) -> Tensor:
    loss, clean = loss_and_scores(net, images, labels)
    return loss + beta * _divergence(clean, loss_and_scores(net, examples, labels)[1])


@dataclass(frozen=True)
class NFGSM(Adversarial):
    """One FGSM step from `noise` radii of noise, not projected back (de Jorge et al. 2022). It costs two passes."""

    name = "n-fgsm"

    noise: float = 2.0

    def __call__(self, net: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        x = torch.lerp(images, self.threat.sample(images), self.noise).clamp_(0, 1)
        gradient = _gradient(net, _cross_entropy(net, labels), x)
        return loss_and_scores(net, self.threat.step(x, gradient, self.threat.eps).clamp(0, 1), labels)[0]


@dataclass(frozen=True)
class FreeTraining(Adversarial):
    """Each batch is used `replays` times, and each backward pass also moves its examples (Shafahi et al. 2019)."""

    name = "free"

    replays: int = 5

    def _loss(self, net: nn.Module, images: Tensor, examples: Tensor, labels: Tensor) -> Tensor:
        return loss_and_scores(net, examples, labels)[0]

    def replay(self, net: nn.Module, images: Tensor, labels: Tensor, carry: dict[str, Tensor]) -> Iterator[Tensor]:
        """Yield each replay's loss, to be backpropagated. `carry` takes the last change on to the next batch."""
        threat, extra_pass = self.threat, feedback.rule_of(net) is not None  # the attack needs the true gradient
        if "change" in carry:
            x = threat.project(images + carry["change"][torch.arange(len(images)) % len(carry["change"])], images)
        else:
            x = threat.sample(images)
        for _ in range(self.replays):
            true = _gradient(net, lambda x: self._loss(net, images, x, labels), x) if extra_pass else None
            yield self._loss(net, images, x.requires_grad_(not extra_pass), labels)
            gradient = x.grad if true is None else true
            if gradient is not None:
                x = threat.ascend(x.detach(), gradient.nan_to_num(0, 0, 0), threat.eps, images, 1)
        carry["change"] = x.detach() - images

    def __call__(self, net: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        raise InputError("Free training changes the weights between its replays. Give it to uf.train, or use replay().")


@dataclass(frozen=True)
class FreeTRADES(FreeTraining):
    """Free training with the TRADES loss, as in Dean and Sarkar 2022, whose λ = 1 is `beta` = 1."""

    name = "free-trades"

    beta: float = 1.0

    def _loss(self, net: nn.Module, images: Tensor, examples: Tensor, labels: Tensor) -> Tensor:
        return _trades(net, images, examples, labels, self.beta)


OBJECTIVES: dict[str, type[Adversarial]] = {
    kind.name: kind for kind in (PGDTraining, TRADES, FreeTraining, FreeTRADES, NFGSM)
}

"""Objectives that train on adversarial examples. They work with any model and any feedback rule."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unfooled import feedback
from unfooled.errors import InputError, require_count, require_size
from unfooled.feedback.layers import FeedbackLayer
from unfooled.runtime.modes import MODAL, overridden
from unfooled.threats import Threat, require_threat
from unfooled.threats.geometry import best_of
from unfooled.threats.union import check_step_size
from unfooled.training.objectives import loss_and_scores

Loss = Callable[[Tensor], Tensor]  # from images to the loss of each, which the attack maximises


def attack_mode(net: nn.Module) -> AbstractContextManager[None]:
    """For a while, use batch norm's running statistics, no dropout, and the true gradient in place of B's."""
    modules = [module for module in net.modules() if module.training and isinstance(module, (*MODAL, FeedbackLayer))]
    return overridden(modules, "training", False)


def _gradient(net: nn.Module, loss: Loss, x: Tensor) -> Tensor:
    with attack_mode(net):
        value = loss(leaf := x.detach().requires_grad_())
    return torch.autograd.grad(value.mean(), leaf)[0].nan_to_num(0, 0, 0).contiguous()


def _cross_entropy(net: nn.Module, labels: Tensor) -> Loss:
    return lambda x: F.cross_entropy(loss_and_scores(net, x, labels)[1], labels, reduction="none")


def _divergence(clean: Tensor, attacked: Tensor) -> Tensor:
    """KL(clean ‖ attacked) of each image, from logits."""
    return F.kl_div(attacked.log_softmax(1), clean.log_softmax(1), reduction="none", log_target=True).sum(1)


@dataclass(frozen=True)
class Adversarial(ABC):
    """The base class of the objectives that train on adversarial examples.

    With such an objective, `uf.train` can ramp up the radius, and it keeps the epoch with the best validation accuracy
    under attack. A subclass is a frozen dataclass that defines `__call__`.

    Args:
        threat: The changes that the attack may make, with one radius for all images. A list means their union.

    Raises:
        InputError: The threat has no radius or one for each image, or a setting is out of range.
    """

    name: ClassVar[str]

    threat: Threat

    def __post_init__(self) -> None:
        object.__setattr__(self, "threat", threat := require_threat(self.threat))
        require_size("The radius", threat.eps, zero=True)  # `eps` refuses none, or several
        if any(each.mask is not None and each.mask.ndim == 4 and len(each.mask) > 1 for each in threat.members):
            raise InputError("Training takes one mask for all images, since it shuffles and moves them.")
        check_step_size(threat, getattr(self, "step_size", None))
        for name, value in vars(self).items():
            if name in ("steps", "replays"):
                require_count(name, value)
            elif name != "threat" and value is not None:
                require_size(name, value, zero=name != "step_size")

    def scaled(self, factor: float) -> Self:
        """Copy the objective with a smaller or larger radius.

        Args:
            factor: The number that the radius is multiplied by.

        Returns:
            The copy.
        """
        return replace(self, threat=self.threat.scaled(factor))

    @abstractmethod
    def __call__(self, net: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        """Attack a batch, and compute the loss to minimise.

        Args:
            net: The network, in train mode.
            images: A batch of images in [0, 1].
            labels: Their classes.

        Returns:
            The loss, as one number.
        """


@dataclass(frozen=True)
class PGDTraining(Adversarial):
    """Train on examples from projected gradient descent (PGD) with a random start, as in Madry et al. 2018.

    Args:
        threat: The changes that the attack may make, with one radius for all images. A list means their union.
        steps: The number of PGD steps for each batch.
        step_size: The size of each step. By default the steps add up to the threat's `path_length` times its radius,
            which is 2.5 radii in L∞ and L2, and 10 in the other threats.

    Raises:
        InputError: The threat has no radius or one for each image, or a setting is out of range.
    """

    name = "pgd"

    steps: int = 10
    step_size: float | None = None

    def _attack(self, net: nn.Module, loss: Loss, images: Tensor) -> Tensor:
        """In a union, each image keeps the example with the highest loss (Tramèr and Boneh 2019)."""
        found = [self._search(net, loss, images, member) for member in self.threat.members]
        if len(found) == 1:
            return found[0]
        with torch.no_grad(), attack_mode(net):
            worst = best_of(found, loss)
        torch.clear_autocast_cache()  # autocast has cached copies of the weights that have no gradient
        return worst

    def _search(self, net: nn.Module, loss: Loss, images: Tensor, threat: Threat) -> Tensor:
        size = self.step_size or threat.path_length * threat.eps / self.steps
        x = threat.sample(images)
        for step in range(self.steps):
            x = threat.ascend(x, _gradient(net, loss, x), size, images, step / self.steps)
        return x

    def __call__(self, net: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        return loss_and_scores(net, self._attack(net, _cross_entropy(net, labels), images), labels)[0]


@dataclass(frozen=True)
class TRADES(PGDTraining):
    """Minimise the clean loss plus the divergence between clean and attacked predictions (Zhang et al. 2019).

    The examples come from PGD, which maximises that Kullback-Leibler divergence.

    Args:
        threat: The changes that the attack may make, with one radius for all images. A list means their union.
        steps: The number of PGD steps for each batch.
        step_size: The size of each step. By default the steps add up to the threat's `path_length` times its radius,
            which is 2.5 radii in L∞ and L2, and 10 in the other threats.
        beta: The weight of the divergence. A larger one gives up clean accuracy for robustness.

    Raises:
        InputError: The threat has no radius or one for each image, or a setting is out of range.
    """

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
    return loss + beta * _divergence(clean, loss_and_scores(net, examples, labels)[1]).mean()


@dataclass(frozen=True)
class NFGSM(Adversarial):
    """Train on one gradient step from a noisy image, with no projection onto the threat (de Jorge et al. 2022).

    The step is as long as the radius. Each batch costs two forward and two backward passes.

    Args:
        threat: The changes that the attack may make, with one radius for all images. A list means their union.
        noise: The size of the random noise, in radii.

    Raises:
        InputError: The threat has no radius or one for each image, or a setting is out of range.
    """

    name = "n-fgsm"

    noise: float = 2.0

    def __call__(self, net: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        x = torch.lerp(images, self.threat.sample(images), self.noise).clamp_(0, 1)
        gradient = _gradient(net, _cross_entropy(net, labels), x)
        return loss_and_scores(net, self.threat.step(x, gradient, self.threat.eps).clamp(0, 1), labels)[0]


@dataclass(frozen=True)
class FreeTraining(Adversarial):
    """Repeat each batch, and let each backward pass update both the weights and the examples (Shafahi et al. 2019).

    The weights change between the repeats, so this objective can't be called like the others. Give it to `uf.train`, or
    use `replay` in a loop of your own.

    Args:
        threat: The changes that the attack may make, with one radius for all images. A list means their union.
        replays: How many times each batch is used.

    Raises:
        InputError: The threat has no radius or one for each image, or a setting is out of range.
    """

    name = "free"

    replays: int = 5

    def _loss(self, net: nn.Module, images: Tensor, examples: Tensor, labels: Tensor) -> Tensor:
        return loss_and_scores(net, examples, labels)[0]

    def replay(self, net: nn.Module, images: Tensor, labels: Tensor, carry: dict[str, Tensor]) -> Iterator[Tensor]:
        """Go through the replays of one batch.

        Call `backward` on each loss and step the optimiser before you take the next, and run the generator to its end.

        Args:
            net: The network, in train mode.
            images: A batch of images in [0, 1].
            labels: Their classes.
            carry: A dict, empty at first, in which the last perturbation is kept as the start for the next batch.

        Yields:
            The loss of each replay.
        """
        threat, extra_pass = self.threat, feedback.rule_of(net) is not None  # the attack needs the true gradient
        if "change" in carry:
            x = threat.project(images + carry["change"][torch.arange(len(images)) % len(carry["change"])], images)
        else:
            x = threat.sample(images)
        pixels = any(each.whole_numbers for each in threat.members)  # each batch chooses anew which of them change
        for number in range(self.replays):
            true = _gradient(net, lambda x: self._loss(net, images, x, labels), x) if extra_pass else None
            yield self._loss(net, images, x.requires_grad_(not extra_pass), labels)
            gradient = x.grad if true is None else true
            if gradient is not None:
                x = threat.ascend(
                    x.detach(), gradient.nan_to_num(0, 0, 0), threat.eps, images, number > 0 or not pixels
                )
        carry["change"] = x.detach() - images

    def __call__(self, net: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        raise InputError("Free training changes the weights between its replays. Give it to uf.train, or use replay().")


@dataclass(frozen=True)
class FreeTRADES(FreeTraining):
    """Free training with the TRADES loss, as in Dean and Sarkar 2022.

    Args:
        threat: The changes that the attack may make, with one radius for all images. A list means their union.
        replays: How many times each batch is used.
        beta: The weight of the divergence between clean and attacked predictions. The paper's λ = 1 is `beta` = 1.

    Raises:
        InputError: The threat has no radius or one for each image, or a setting is out of range.
    """

    name = "free-trades"

    beta: float = 1.0

    def _loss(self, net: nn.Module, images: Tensor, examples: Tensor, labels: Tensor) -> Tensor:
        return _trades(net, images, examples, labels, self.beta)


OBJECTIVES: dict[str, type[Adversarial]] = {
    kind.name: kind for kind in (PGDTraining, TRADES, FreeTraining, FreeTRADES, NFGSM)
}

"""Training settings, and their defaults for each kind of network and data."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from torch import nn

from unfooled import feedback
from unfooled.data import Augmentation, Data
from unfooled.errors import InputError, choose, require_count, require_size
from unfooled.models import RecurrentAttention, ResNet18, Table1CIFAR, Table1MNIST
from unfooled.threats import Threat, require_threat
from unfooled.training.adversarial import Adversarial, FreeTraining, PGDTraining
from unfooled.training.objectives import CrossEntropy, Objective, Reinforce
from unfooled.training.pretrained import trained_weight_size

SIMPLE_IMAGE = 32 * 32  # the most values in an image that is quickly learned, such as a digit
LARGE_NETWORK = 1_000_000  # weights
FINE_TUNING_EPOCHS = 10
STEP, STEP_WITH_BATCH_NORM = 0.006, 0.008  # a trained network's learning rate, as a share of the size of its weights
ADVERSARIAL_STEP, ADVERSARIAL_STEP_WITH_BATCH_NORM = 0.012, 0.073  # the same against an attack
HIGHEST_RATE = 0.02  # with batch norm against an attack


@dataclass(frozen=True)
class Recipe:
    """A whole set of training settings, which `uf.train` takes as its `preset`.

    Args:
        epochs: The length of training in passes over the training images, unless `steps` is set.
        batch_size: The most images in a batch.
        learning_rate: The highest learning rate of the schedule.
        weight_decay: The optimiser's weight decay.
        steps: The length of training in batches, or None to go by `epochs`.
        optimizer: "adamw", or "sgd" for SGD with a momentum of 0.9.
        anneal: Whether the learning rate rises over the first twentieth of training and then falls along a cosine.
            Otherwise it is constant.
        augmentation: The random changes that are made to the training images.
        objective: The loss to minimise, as a function `(net, images, labels) -> loss`.
        average: Whether to validate and keep a running average of the weights, which covers about the last twentieth of
            the steps so far.
        ramp: The share of training over which an adversarial objective's radius grows from 0 to its full size.
        smoothed: Whether to apply a 2 × 2 median filter to a random half of the images.

    Raises:
        InputError: A number is out of range.
    """

    epochs: int = 20
    batch_size: int = 128
    learning_rate: float = 2e-3
    weight_decay: float = 0.01
    steps: int | None = None
    optimizer: Literal["adamw", "sgd"] = "adamw"
    anneal: bool = True
    augmentation: Augmentation = field(default_factory=Augmentation)
    objective: Objective = field(default_factory=CrossEntropy)
    average: bool = False
    ramp: float = 0.0
    smoothed: bool = False

    def __post_init__(self) -> None:
        require_count("epochs", self.epochs)
        require_count("batch_size", self.batch_size)
        require_size("learning_rate", self.learning_rate)
        require_size("weight_decay", self.weight_decay, zero=True)
        require_size("ramp", self.ramp, zero=True, most=1)
        if self.steps is not None:
            require_count("steps", self.steps)


def default_recipe(net: nn.Module, data: Data) -> Recipe:
    """Choose the default settings for ordinary training.

    For an adversarial objective, `uf.train` also averages the weights and ramps up the radius, and it counts each
    replay of free training as an epoch. A trained network then gets a higher learning rate.

    Args:
        net: The network. Its architecture, its feedback rule, and whether its weights have been trained affect the
            settings.
        data: The data. The number and the shape of its images, and its augmentation, affect them too.

    Returns:
        The settings.
    """
    return _default_recipe(net, data, trained_weight_size(net))


def _default_recipe(net: nn.Module, data: Data, weight_size: float | None, *, adversarial: bool = False) -> Recipe:
    simple = math.prod(data.shape) <= SIMPLE_IMAGE
    recipe = Recipe(12 if simple else 30, 128 if len(data.train) > 10_000 else 64, augmentation=data.augmentation)
    if isinstance(net, RecurrentAttention):
        # Without convolutions it must learn invariance from the data, where the data may be moved at all.
        moves = replace(data.augmentation, turn=12, stretch=0.12) if data.augmentation.shift else data.augmentation
        recipe = Recipe(60, 2 * recipe.batch_size, 3e-3, 0.05, augmentation=moves, objective=Reinforce(0.1, 0.1))
    elif feedback.rule_of(net) in ("fa", "dfa", "fa-norm"):  # W has to align with B first, and large steps undo that
        recipe = replace(recipe, epochs=3 * recipe.epochs, learning_rate=5e-4, weight_decay=0.1)
    elif any(isinstance(module, ResNet18) for module in net.modules()):
        recipe = replace(recipe, weight_decay=0.1)
    if weight_size is None:
        return recipe
    # Adam moves each weight by about the learning rate, so the weights' own size says how much that destroys.
    has_batch_norm = any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in net.modules())
    step, most = STEP_WITH_BATCH_NORM if has_batch_norm else STEP, recipe.learning_rate
    if adversarial and not feedback.rule_of(net):  # robust features must be learned nearly anew
        step, most = (ADVERSARIAL_STEP_WITH_BATCH_NORM, HIGHEST_RATE) if has_batch_norm else (ADVERSARIAL_STEP, most)
    return replace(recipe, epochs=FINE_TUNING_EPOCHS, learning_rate=min(float(f"{weight_size * step:.2g}"), most))


def _default_attack(net: nn.Module, threat: Threat, weight_size: float | None) -> PGDTraining:
    """A large trained network gets a step for each whole radius of the attack's path: 2 in L∞ and L2, else 10."""
    if weight_size is None or sum(weight.numel() for weight in net.parameters()) < LARGE_NETWORK:
        return PGDTraining(threat)
    return PGDTraining(threat, int(max(each.path_length for each in threat.members)))


def paper_recipe(net: nn.Module, data: Data) -> Recipe:
    """Give the settings of Moskovitz 2018. The paper states no learning rates, so these are common choices.

    Args:
        net: A `RecurrentAttention`, `Table1MNIST` or `Table1CIFAR`.
        data: Not used. It is there so that this function is called like `default_recipe`.

    Returns:
        The settings.

    Raises:
        InputError: The paper has no settings for this network.
    """
    plain = Recipe(learning_rate=1e-3, weight_decay=0, anneal=False)
    if isinstance(net, RecurrentAttention):
        return replace(plain, steps=100_000, batch_size=32, learning_rate=0.01, optimizer="sgd", objective=Reinforce())
    if isinstance(net, Table1MNIST):
        return replace(plain, steps=20_000)
    if isinstance(net, Table1CIFAR):
        return replace(plain, steps=60_000, augmentation=Augmentation(shift=4))
    raise InputError("The paper has settings only for attention, table1-mnist and table1-cifar.")


def recipe_for(
    net: nn.Module, data: Data, preset: str | Recipe, given: dict[str, Any], weight_size: float | None
) -> Recipe:
    """The preset's recipe, with the settings that are `given` and not None. `weight_size` is None for a new network."""
    given = {name: value for name, value in given.items() if value is not None}
    if "epochs" in given and "steps" in given:
        raise InputError("Give the length of training in epochs or in steps, not both.")
    if isinstance(given.get("objective"), Threat | list | tuple):
        given["objective"] = _default_attack(net, require_threat(given["objective"]), weight_size)
    presets: dict[str, Callable[[nn.Module, Data], Recipe]]
    default = partial(
        _default_recipe, weight_size=weight_size, adversarial=isinstance(given.get("objective"), Adversarial)
    )
    presets = {"default": default, "paper": paper_recipe}
    recipe = preset if isinstance(preset, Recipe) else choose("preset", preset, presets)(net, data)
    if preset == "default" and isinstance(objective := given.get("objective"), Adversarial):
        replays = objective.replays if isinstance(objective, FreeTraining) else 1
        recipe = replace(recipe, epochs=-(-recipe.epochs // replays), average=True, ramp=0.3)
    recipe = replace(replace(recipe, steps=None) if "epochs" in given else recipe, **given)
    if given.get("ramp") and not isinstance(recipe.objective, Adversarial):
        raise InputError("ramp is for the radius of an adversarial objective, and this run has none.")
    return recipe

"""Training settings, and their defaults for each data set and model."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from torch import nn

from unfooled import feedback
from unfooled.data import Augmentation, Data
from unfooled.errors import InputError, choose, require_count, require_size
from unfooled.models import RecurrentAttention, ResNet18, Table1CIFAR, Table1MNIST
from unfooled.training.adversarial import Adversarial, FreeTraining
from unfooled.training.objectives import CrossEntropy, Objective, Reinforce

EPOCHS = {"mnist": 6, "mnist-5k": 12, "fashion-mnist": 15, "cifar10": 30}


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

    For an adversarial objective, `uf.train` also averages the weights, ramps up the radius, and makes at least 12
    passes over the images, counting each replay of free training as one.

    Args:
        net: The network. Its architecture and its feedback rule affect the settings.
        data: The data. Its name, its size and its augmentation affect them too.

    Returns:
        The settings.
    """
    epochs, batch_size = EPOCHS.get(data.name, Recipe.epochs), 128 if len(data.train) > 10_000 else 64
    recipe = Recipe(epochs, batch_size, augmentation=data.augmentation)
    if isinstance(net, RecurrentAttention):
        recipe = replace(recipe, batch_size=2 * batch_size, learning_rate=3e-3, weight_decay=0.05)
        if data.name in ("mnist", "mnist-5k"):  # without convolutions, it must learn invariance from the data
            distorted = Augmentation(shift=2, turn=12, stretch=0.12)
            return replace(recipe, epochs=60, augmentation=distorted, objective=Reinforce(label_smoothing=0.1))
        return replace(recipe, epochs=30, objective=Reinforce())
    if feedback.rule_of(net) in ("fa", "dfa", "fa-norm"):  # W has to align with B first, and large steps undo that
        return replace(recipe, epochs=3 * epochs, learning_rate=5e-4, weight_decay=0.1)
    return replace(recipe, weight_decay=0.1) if isinstance(net, ResNet18) else recipe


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


def recipe_for(net: nn.Module, data: Data, preset: str | Recipe, given: dict[str, Any]) -> Recipe:
    """The preset's recipe, with the settings that are `given` and not None."""
    given = {name: value for name, value in given.items() if value is not None}
    if "epochs" in given and "steps" in given:
        raise InputError("Give the length of training in epochs or in steps, not both.")
    presets = {"default": default_recipe, "paper": paper_recipe}
    recipe = preset if isinstance(preset, Recipe) else choose("preset", preset, presets)(net, data)
    if preset == "default" and isinstance(objective := given.get("objective"), Adversarial):
        replays = objective.replays if isinstance(objective, FreeTraining) else 1
        recipe = replace(recipe, epochs=-(-max(recipe.epochs, 12) // replays), average=True, ramp=0.3)
    recipe = replace(replace(recipe, steps=None) if "epochs" in given else recipe, **given)
    if given.get("ramp") and not isinstance(recipe.objective, Adversarial):
        raise InputError("ramp is for the radius of an adversarial objective, and this run has none.")
    return recipe

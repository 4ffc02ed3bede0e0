"""One training loop, with the objective as its parameter."""

from unfooled.training.loop import Epoch, History, accuracy, train
from unfooled.training.objectives import CrossEntropy, Objective
from unfooled.training.recipes import Recipe, default_recipe

__all__ = ["CrossEntropy", "Epoch", "History", "Objective", "Recipe", "accuracy", "default_recipe", "train"]

"""One training loop, with the objective as its parameter."""

from unfooled.training.loop import Epoch, History, accuracy, train
from unfooled.training.objectives import CrossEntropy, Objective, Reinforce
from unfooled.training.recipes import Recipe, default_recipe, paper_recipe

__all__ = [
    "CrossEntropy",
    "Epoch",
    "History",
    "Objective",
    "Recipe",
    "Reinforce",
    "accuracy",
    "default_recipe",
    "paper_recipe",
    "train",
]

"""One training loop, with the objective as its parameter."""

from unfooled.training.adversarial import NFGSM, OBJECTIVES, TRADES, Adversarial, FreeTRADES, FreeTraining, PGDTraining
from unfooled.training.history import CollapseWarning, Epoch, History, accuracy
from unfooled.training.loop import train
from unfooled.training.objectives import CrossEntropy, Objective, Reinforce
from unfooled.training.recipes import Recipe, default_recipe, paper_recipe

__all__ = ["Recipe", "default_recipe", "paper_recipe", "train"]
__all__ += ["CrossEntropy", "Objective", "Reinforce"]
__all__ += ["NFGSM", "OBJECTIVES", "TRADES", "Adversarial", "FreeTRADES", "FreeTraining", "PGDTraining"]
__all__ += ["CollapseWarning", "Epoch", "History", "accuracy"]

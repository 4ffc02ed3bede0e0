"""Defences. Each is a plain module around a network, with `attack_views()` that say how to attack it."""

from unfooled.defenses.baselines import JPEG, BitDepth, MedianFilter, RandomResize, median
from unfooled.defenses.layers import stages
from unfooled.defenses.smoothing import RandomizedSmoothing
from unfooled.defenses.vote import Draws, Explanation, KernelVote

DEFENSES = {kind.name: kind for kind in (KernelVote, RandomizedSmoothing, MedianFilter, JPEG, BitDepth, RandomResize)}

__all__ = ["Draws", "Explanation", "KernelVote", "RandomizedSmoothing", "stages"]
__all__ += ["DEFENSES", "JPEG", "BitDepth", "MedianFilter", "RandomResize", "median"]

"""Feedback alignment: training with other weights, B, in place of W in the backward pass."""

from unfooled.feedback.conversion import convert, false_gradients, output_of, rule_of
from unfooled.feedback.measures import Alignment, alignment
from unfooled.feedback.rules import RULES

__all__ = ["RULES", "Alignment", "alignment", "convert", "false_gradients", "output_of", "rule_of"]

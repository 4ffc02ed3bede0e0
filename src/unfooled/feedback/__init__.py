"""Feedback alignment: training with other weights, B, in place of W in the backward pass."""

from unfooled.feedback.conversion import RULES, convert, false_gradients, rule_of

__all__ = ["RULES", "convert", "false_gradients", "rule_of"]

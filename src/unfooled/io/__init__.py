"""Checkpoints, other programs' weights, and models that users name."""

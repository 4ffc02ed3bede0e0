"""Telling from a network's weights whether it has been trained, and how large its steps may be."""

import torch
from torch import Tensor, nn

from unfooled.data.splits import spaced

MATRICES, FEWEST_ROWS = 32, 16  # how many weight matrices are examined, and the least side of one that says anything
MOST_ROWS, MOST_COLUMNS = 256, 1024
STRUCTURED = 1.05  # new networks measure 0.97 to 1.0, and trained ones 1.08 to 2


def _structure(matrix: Tensor) -> float:
    """The largest singular value, as a multiple of that of a matrix with independent entries (Bai and Yin 1993)."""
    centred = matrix - matrix.mean()
    expected = centred.std() * sum(side**0.5 for side in matrix.shape)
    return float((torch.linalg.matrix_norm(centred, 2) / expected).nan_to_num(0))


def trained_weight_size(net: nn.Module) -> float | None:
    """The root mean square of a typical layer's weights, or None if most layers still look as they were drawn.

    The weights decide, and not where they came from, so this holds for a network that the user has loaded, and for one
    with a new head. Frozen layers do not count: what is left to train may be all new.
    """
    flat = [weight.detach().flatten(1) for weight in net.parameters() if weight.requires_grad and weight.ndim > 1]
    large = [matrix for matrix in flat if min(matrix.shape) >= FEWEST_ROWS]
    some = [large[n][:MOST_ROWS, :MOST_COLUMNS].cpu().float().nan_to_num(0, 0, 0) for n in spaced(MATRICES, len(large))]
    if 2 * sum(_structure(matrix) > STRUCTURED for matrix in some) <= len(some):
        return None
    return float(torch.stack([matrix.square().mean().sqrt() for matrix in some]).median())

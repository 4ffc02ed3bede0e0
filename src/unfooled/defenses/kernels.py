"""Polynomial kernel matrices (V Vᵀ + e) ** d, where V has a row for each channel of a layer's output.

A matrix is held as a *summary*: V Vᵀ, or V itself if that is smaller, as it is in a wide layer. No more than a block of
a wide layer's matrix is ever in memory. Every tensor's first axis is the image.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

BLOCK_VALUES = 2**22


def maps_of(output: Tensor) -> Tensor:
    """V, in at least single precision."""
    return output.reshape(*output.shape[:2], -1).to(torch.promote_types(output.dtype, torch.float32))


def _is_wide(maps: Tensor) -> bool:
    return maps.shape[1] > maps.shape[2]


def summary_of(maps: Tensor) -> Tensor:
    return maps.clone() if _is_wide(maps) else maps @ maps.mT


def largest_entry(summary: Tensor) -> Tensor:
    """Of each V Vᵀ. It lies on the diagonal."""
    return (summary.square().sum(2) if _is_wide(summary) else summary.diagonal(dim1=1, dim2=2)).amax(1)


def _blocks(summary: Tensor) -> Iterator[Tensor]:
    """V Vᵀ, some rows at a time."""
    if not _is_wide(summary):
        yield summary
        return
    for rows in summary.split(max(1, BLOCK_VALUES // summary.shape[:2].numel()), dim=1):
        yield rows @ summary.mT


def distance(first: Tensor, second: Tensor, e: float, d: int) -> Tensor:
    """The summed squared difference between two summaries' kernel matrices, in float64."""
    pairs = zip(_blocks(first.double()), _blocks(second.double()), strict=True)
    return torch.stack([((one + e) ** d - (other + e) ** d).square().sum((1, 2)) for one, other in pairs]).sum(0)


def distance_gradient(maps: Tensor, target: Tensor, scale: Tensor, e: float, d: int) -> Tensor:
    """The gradient of `distance` with respect to V, times `scale` ** (2 d - 1) / (4 d).

    It is written out, which saves two of autograd's three matrix products.
    """
    if d == 1 and _is_wide(maps):  # e cancels, and (V Vᵀ - S Sᵀ) V needs no product of the width squared
        return (maps @ (maps.mT @ maps) - target @ (target.mT @ maps)).mul_(scale)
    errors = []
    for own, wanted in zip(_blocks(summary_of(maps)), _blocks(target), strict=True):
        if d == 1:
            error = own.sub_(wanted).mul_(scale)
        else:
            lower = own.add_(e).mul_(scale) ** (d - 1)
            error = (own * lower).sub_(((wanted + e) * scale) ** d) * lower
        errors.append(maps.mT @ error.mT)  # transposed, so that the channels come out last
    return (errors[0] if len(errors) == 1 else torch.cat(errors, 2)).mT

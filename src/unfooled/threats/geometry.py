"""Norms and other operations on batches, with one result for each image along the first axis."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

TINY = 1e-30
Size = float | Tensor  # one value for all images, or one for each


def per_image(values: Size, like: Tensor) -> Tensor:
    """Shape one value per image so that it broadcasts over `like`."""
    if not isinstance(values, Tensor):  # copying a number to a GPU would wait for all that is under way there
        return like.new_full((1,) * like.ndim, values)
    return values.to(like).view(-1, *[1] * (like.ndim - 1))


def where_images(mask: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    """`torch.where` with one entry of `mask` for each image, which is many times slower on a CPU than this."""
    return torch.lerp(otherwise, chosen, per_image(mask, chosen))


def best_of(points: Sequence[Tensor], worth: Callable[[Tensor], Tensor]) -> Tensor:
    """For each image, that of its `points` which is worth most."""
    chosen = torch.stack(list(map(worth, points))).argmax(0)
    return torch.stack(list(points))[chosen, torch.arange(len(chosen), device=chosen.device)]


def linf_norm(change: Tensor) -> Tensor:
    """The largest absolute value of each image."""
    return change.abs().flatten(1).amax(1)


def l2_norm(change: Tensor) -> Tensor:
    """The Euclidean length of each image."""
    return torch.linalg.vector_norm(change, dim=tuple(range(1, change.ndim)))


def l1_norm(change: Tensor) -> Tensor:
    """The sum of each image's absolute values."""
    return change.abs().flatten(1).sum(1)


def room(x: Tensor, direction: Tensor) -> Tensor:
    """How far each pixel can move along the sign of `direction` before it leaves [0, 1]."""
    sign = direction.sign()
    return sign.clamp_min(0).addcmul_(sign, x, value=-1)


def unblocked(x: Tensor, direction: Tensor) -> Tensor:
    """`direction` without the pixels that it would push out of [0, 1] at once."""
    return room(x, direction).sign_().mul_(direction)


def unit(vectors: Tensor) -> Tensor:
    """Scale each image's vector to an L2 norm of 1; zero stays zero."""
    # First to a largest value of 1, since the squares might leave the range of floats.
    vectors = vectors / per_image(linf_norm(vectors).clamp_min_(torch.finfo(vectors.dtype).tiny), vectors)
    return vectors.div_(per_image(l2_norm(vectors).clamp_min_(TINY), vectors))


def sorted_rows(values: Tensor) -> Tensor:
    """Each row of a matrix, from its largest value down. On a CPU, NumPy sorts many times faster than PyTorch."""
    if values.device.type != "cpu":
        return values.sort(1, descending=True).values
    negated = -values
    negated.numpy().sort(1)
    return negated.neg_()


def descending_order(values: Tensor) -> Tensor:
    """Like `argsort`, for rows of values that are at least 0. Each value's index is sorted along in its low bits."""
    keys = values.float().view(torch.int32).long().mul_(2**32).add_(torch.arange(values.shape[1], device=values.device))
    return sorted_rows(keys).bitwise_and_(2**32 - 1)


def uniform_noise(like: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Uniform noise in [-1, 1]. Each 64-bit draw fills four pixels, since drawing is what costs time."""
    words = torch.empty(-(-like.numel() // 4), dtype=torch.int64, device=like.device)
    shorts = words.random_(-(2**63), None, generator=generator).view(torch.int16)[: like.numel()]
    return shorts.view(like.shape).to(like.dtype).mul_(2**-15)


def channel_signs(like: Tensor, height: int, width: int, generator: torch.Generator) -> Tensor:
    """A grid of random signs for each channel of each image."""
    return like.new_empty(*like.shape[:2], height, width).random_(2, generator=generator).mul_(2).sub_(1)


def where(mask: Tensor) -> Tensor:
    """The indices at which a mask with one entry for each image is true."""
    return mask.nonzero()[:, 0]

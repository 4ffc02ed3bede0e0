"""Learning a differentiable stand-in for a step outside PyTorch, from what goes into it and what comes out.

Several kinds of stand-in are fitted in turn, from the cheapest, until one predicts the step's changes almost exactly.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from unfooled.gradients.stand_ins import MOST_CHANNELS, fit_linear, median, regress
from unfooled.threats import Linf

Map = Callable[[Tensor], Tensor]
Observe = Callable[[Tensor], tuple[Tensor, Tensor]]  # from images to what left PyTorch, and what came back
RESEMBLANCE = 0.5  # the correlation at which a stand-in is of use
NEARLY_EXACT = 0.02  # the share of the variance that a stand-in may leave unexplained, to end the search
CLEARLY_BETTER = 0.8  # a later kind must leave less than this share of what an earlier one leaves
MOST_DENSE = 4096  # values that go into a dense map
MOST_TAPS = 12  # rows, and columns, that one pixel of a resampled image may draw on


@dataclass(frozen=True)
class StandIn:
    """`function` of the model's input if `of_images`, and otherwise of the tensor that left PyTorch."""

    function: Map
    of_images: bool = False

    def __call__(self, images: Tensor, left: Tensor) -> Tensor:
        return self.function(images if self.of_images else left)


def fit_stand_in(observe: Observe, images: Tensor, generator: torch.Generator, most_queries: float) -> StandIn | None:
    """The best stand-in for the step that `observe` shows, if any is of use. It is tested near the `images`."""
    base = Linf(0.08).sample(images, generator)
    points = torch.cat([base, Linf(0.03).sample(base, generator)])
    left, came = observe(points)
    changes = torch.sub(*came.chunk(2))

    def unexplained(stand_in: StandIn) -> float:
        return 1 - regress(torch.sub(*stand_in(points, left).chunk(2)), changes)[1] ** 2

    best, least = None, 1.0
    for stand_in in _candidates(observe, points, left, came, generator, most_queries) if changes.any() else ():
        if (share := unexplained(stand_in)) < CLEARLY_BETTER * least or best is None:
            best, least = stand_in, share
        if least < NEARLY_EXACT:
            break
    if best is None or 1 - least >= RESEMBLANCE**2:
        return best
    # Coarse rounding hides small changes, and its trend is of use all the same.
    return best if left.numel() == came.numel() and regress(best(points, left), came)[1] >= RESEMBLANCE else None


def _has_channels_last(tensor: Tensor) -> bool:
    return tensor.ndim == 4 and tensor.shape[1] > MOST_CHANNELS >= tensor.shape[3]


def _as_images(tensor: Tensor) -> Tensor | None:
    """`tensor` as NCHW, if it has the shape of a batch of images."""
    x = tensor[:, None] if tensor.ndim == 3 else tensor.permute(0, 3, 1, 2) if _has_channels_last(tensor) else tensor
    return x if x.ndim == 4 and x.shape[1] <= MOST_CHANNELS < min(x.shape[2:]) else None


def _in_layout_of(like: Tensor, function: Map) -> Map:
    last, shape = _has_channels_last(like), like.shape[1:]
    return lambda x: (function(x).permute(0, 2, 3, 1) if last else function(x)).reshape(-1, *shape)


def _candidates(
    observe: Observe, points: Tensor, left: Tensor, came: Tensor, generator: torch.Generator, most_queries: float
) -> Iterator[StandIn]:
    pictures = _as_images(came)
    if pictures is not None and pictures.shape == points.shape:
        yield StandIn(_in_layout_of(came, fit_linear(points, pictures)), of_images=True)
    if left.numel() == came.numel():
        source = _as_images(left)
        if source is not None and pictures is not None and source.shape == pictures.shape:
            linear = fit_linear(source, pictures)
            yield StandIn(_in_layout_of(came, lambda x: linear(_as_images(x))))  # type: ignore[arg-type]
        else:
            slope = regress(left, came)[0]
            yield StandIn(lambda x: slope * x.reshape(-1, *came.shape[1:]))
    if pictures is not None and sum(points.shape[2:]) < most_queries:
        yield StandIn(_in_layout_of(came, _fit_resampling(observe, points, pictures)), of_images=True)
    for size in (3, 5, 2) if pictures is not None and pictures.shape == points.shape else ():
        factor = regress(median(points, size), pictures)[0]  # type: ignore[arg-type]
        yield StandIn(_in_layout_of(came, partial(_scaled_median, factor, size)), of_images=True)
    if (values := left[0].numel()) <= MOST_DENSE and came[0].numel() <= MOST_DENSE and 2 * values + 200 < most_queries:
        yield from _fit_dense(observe, points, left, came, generator)


def _scaled_median(factor: float, size: int, x: Tensor) -> Tensor:
    return factor * median(x, size)


def _fit_resampling(observe: Observe, points: Tensor, pictures: Tensor) -> Map:
    """Each new pixel as a weighted sum of a few old ones, with the colours mixed: a resize, crop, flip, turn or blur.

    Brightening one row at a time shows which rows a new pixel draws on, and how much; so it is with the columns.
    """

    def seen(x: Tensor) -> Tensor:
        return _as_images(observe(x)[1]).mean(1).flatten(1)  # type: ignore[union-attr]

    grey = torch.full_like(points[:1], 0.2)
    base, width = seen(grey), points.shape[3]

    def taps(axis: int) -> tuple[Tensor, Tensor]:
        """The weights and the numbers of the lines that each new pixel responds to most."""
        lines = torch.arange(points.shape[axis], device=points.device)
        weights, numbers = base[:0], lines.new_empty(0, base.shape[1])
        for chosen in lines.split(32):
            lit = (chosen[:, None] == lines).view(len(chosen), 1, *((-1, 1) if axis == 2 else (1, -1)))
            weights = torch.cat([weights, seen(grey + 0.6 * lit) - base])
            numbers = torch.cat([numbers, chosen[:, None].expand(-1, base.shape[1])])
            kept = weights.abs().topk(min(MOST_TAPS, len(weights)), dim=0).indices
            weights, numbers = weights.gather(0, kept), numbers.gather(0, kept)
        count = max(1, int(((weights.abs() > 0.02 * weights[:1].abs()).float().mean(1) > 0.01).sum()))
        return weights[:count].T, numbers[:count].T

    (by_row, rows), (by_column, columns) = taps(2), taps(3)
    places = (rows[:, :, None] * width + columns[:, None]).flatten(1)
    weights = (by_row[:, :, None] * by_column[:, None] / by_row.sum(1)[:, None, None]).nan_to_num(0, 0, 0).flatten(1)

    def resampled(x: Tensor) -> Tensor:
        pixels = F.embedding_bag(
            places, x.flatten(2).flatten(0, 1).T.contiguous(), per_sample_weights=weights.to(x), mode="sum"
        )
        return pixels.T.reshape(*x.shape[:2], *pictures.shape[2:])

    given, wanted = (torch.sub(*each.chunk(2)).movedim(1, -1).flatten(0, 2) for each in (resampled(points), pictures))
    mixing = _least_squares(given, wanted)
    return lambda x: F.conv2d(resampled(x), mixing.T[:, :, None, None].to(x))


def _least_squares(given: Tensor, wanted: Tensor) -> Tensor:
    """The matrix that best turns the rows of `given` into those of `wanted`, up to a constant."""
    dtype = torch.float64 if given.shape[1] <= 1024 else torch.float32
    given, wanted = ((each - each.mean(0)).cpu().to(dtype) for each in (given, wanted))
    gram = given.T @ given
    gram.diagonal().add_(100 * torch.finfo(dtype).eps ** 0.9 * gram.diagonal().mean() + 1e-30)
    return torch.linalg.solve(gram, given.T @ wanted)


def _fit_dense(
    observe: Observe, points: Tensor, left: Tensor, came: Tensor, generator: torch.Generator
) -> Iterator[StandIn]:
    """One matrix from all that left to all that came back, or to its logarithm if that is probabilities."""
    shares = came.ndim <= 2 and bool(((came > 0) & (came <= 1)).all())
    shares &= came[0].numel() == 1 or bool(((came.sum(1) - 1).abs() < 1e-3).all())

    def linearised(values: Tensor) -> Tensor:
        values = values.reshape(len(values), -1)
        if not shares:
            return values
        logs = values.logit(1e-7) if values.shape[1] == 1 else values.clamp_min(1e-37).log()
        return logs - logs.mean(1, keepdim=True) * (values.shape[1] > 1)

    if _as_images(left) is not None:  # thousands of queries are worth making only if the step is linear
        ends, other = linearised(came), linearised(observe(points.roll(1, 0))[1])
        bend = linearised(observe((points + points.roll(1, 0)) / 2)[1]) - (ends + other) / 2
        if bend.norm() > 0.03 * (ends - other).norm():
            return
    count, pairs = left[0].numel() * 5 // 4 + 100, []
    for _ in range(0, count, len(points)):
        noisy = Linf(0.25).sample(
            points.lerp(points[torch.randperm(len(points), generator=generator, device=points.device)], 0.4), generator
        )
        pairs.append(observe(noisy))
    given, wanted = (
        torch.cat([each.flatten(1) for each, _ in pairs]),
        linearised(torch.cat([each for _, each in pairs])),
    )
    matrix = _least_squares(given, wanted).to(left)
    bias = wanted.mean(0) - given.mean(0) @ matrix

    def dense(x: Tensor) -> Tensor:
        values = torch.addmm(bias.to(x), x.flatten(1), matrix.to(x))
        values = (values.sigmoid() if values.shape[1] == 1 else values.softmax(1)) if shares else values
        return values.view(-1, *came.shape[1:])

    yield StandIn(dense)

"""Natural transformations: accuracy as one grows, and the worst case of each image over a grid of several."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from unfooled.attacks.base import Attack, NoChange
from unfooled.attacks.job import Job
from unfooled.attacks.result import Result
from unfooled.data.pictures import through_jpeg
from unfooled.errors import InputError, choose, require_count, require_size
from unfooled.runtime.adapting import Model
from unfooled.runtime.inputs import as_labelled
from unfooled.runtime.seeding import derive_seed, seeded_torch
from unfooled.threats import L2
from unfooled.threats.geometry import where

__all__ = ["blur", "brightness", "contrast", "jpeg", "noise", "rotation", "sweep", "translation", "worst_case"]

Amount = Any  # a number; for a translation also a pair (right, down)


def brightness(images: Tensor, amount: float) -> Tensor:
    """Add a constant to every pixel.

    Args:
        images: Float images in [0, 1], NCHW.
        amount: What to add. A negative amount darkens.

    Returns:
        The changed images, in [0, 1].
    """
    return (images + amount).clamp_(0, 1)


def contrast(images: Tensor, factor: float) -> Tensor:
    """Scale each pixel's distance from its image's mean.

    Args:
        images: Float images in [0, 1], NCHW.
        factor: 1 changes nothing, and 0 leaves a flat image.

    Returns:
        The changed images, in [0, 1].
    """
    return torch.lerp(images.mean((1, 2, 3), keepdim=True), images, float(factor)).clamp_(0, 1)


def _resample(images: Tensor, matrix: list[list[float]]) -> Tensor:
    grid = F.affine_grid(images.new_tensor([matrix]), [1, *images.shape[1:]], align_corners=False)
    return F.grid_sample(images, grid.expand(len(images), -1, -1, -1), align_corners=False).clamp_(0, 1)


def rotation(images: Tensor, degrees: float) -> Tensor:
    """Turn images about their centre, filling with black.

    Args:
        images: Float images in [0, 1], NCHW.
        degrees: The angle, anticlockwise.

    Returns:
        The changed images, in [0, 1].
    """
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    aspect = images.shape[2] / images.shape[3]
    return _resample(images, [[cos, -sin * aspect, 0], [sin / aspect, cos, 0]]) if degrees else images


def translation(images: Tensor, pixels: float | tuple[float, float]) -> Tensor:
    """Move images, filling with black.

    Args:
        images: Float images in [0, 1], NCHW.
        pixels: How far to the right, or a pair (right, down).

    Returns:
        The changed images, in [0, 1].
    """
    right, down = pixels if isinstance(pixels, tuple | list) else (pixels, 0)
    matrix = [[1, 0, -2 * right / images.shape[3]], [0, 1, -2 * down / images.shape[2]]]
    return _resample(images, matrix) if right or down else images


def noise(images: Tensor, spread: float) -> Tensor:
    """Add Gaussian noise, from PyTorch's global generator.

    Args:
        images: Float images in [0, 1], NCHW.
        spread: Its standard deviation, in pixel values.

    Returns:
        The changed images, in [0, 1].

    Raises:
        InputError: `spread` is negative.
    """
    require_size("The noise's spread", spread, zero=True)
    return torch.randn_like(images).mul_(spread).add_(images).clamp_(0, 1)


def blur(images: Tensor, spread: float) -> Tensor:
    """Blur with a Gaussian. Near an edge it averages the pixels that exist.

    Args:
        images: Float images in [0, 1], NCHW.
        spread: Its standard deviation, in pixels.

    Returns:
        The changed images, in [0, 1].

    Raises:
        InputError: `spread` is negative.
    """
    require_size("The blur's spread", spread, zero=True)
    if not spread:
        return images
    places = (torch.arange(length).to(images) for length in images.shape[2:])
    down, across = ((-0.5 * ((place[:, None] - place) / spread) ** 2).softmax(1) for place in places)
    return (down @ images @ across.T).clamp_(0, 1)


def jpeg(images: Tensor, quality: int) -> Tensor:
    """Save images as JPEG files, and read them again.

    Args:
        images: Float images in [0, 1], NCHW, which are grey or RGB.
        quality: From 1 to 100.

    Returns:
        The changed images, in [0, 1].

    Raises:
        InputError: The quality is out of range, or the images are neither grey nor RGB.
    """
    require_count("The JPEG quality", quality, most=100)
    return through_jpeg(images, quality)


TRANSFORMATIONS: dict[str, Callable[[Tensor, Amount], Tensor]] = {
    function.__name__: function for function in (rotation, translation, brightness, contrast, blur, noise, jpeg)
}
AMOUNTS: dict[str, Sequence[Amount]] = {
    "rotation": (0, 10, 20, 30, 45, 60, 90),
    "translation": (0, 1, 2, 3, 4, 6, 8),
    "brightness": (0, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9),
    "contrast": (1, 0.8, 0.6, 0.4, 0.3, 0.2, 0.1),
    "blur": (0, 0.5, 0.75, 1, 1.5, 2, 3),
    "noise": (0, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5),
    "jpeg": (100, 90, 75, 50, 30, 20, 10),
}
GRID: dict[str, Sequence[Amount]] = {  # the ranges of Engstrom et al. 2019
    "rotation": (0, -30, 30, -20, 20, -10, 10),
    "translation": tuple(product((0, -3, 3), repeat=2)),
}


@dataclass(frozen=True)
class _Grid(Attack):
    smallest = True

    grid: Mapping[str, Sequence[Amount]]

    @property
    def steps(self) -> int:
        return math.prod(map(len, self.grid.values()))

    def _points(self) -> Iterator[dict[str, Amount]]:
        names = [name for name in TRANSFORMATIONS if name in self.grid]
        return (dict(zip(names, amounts, strict=True)) for amounts in product(*(self.grid[name] for name in names)))

    def run(self, job: Job) -> None:
        judge = job.judge
        index = job.judge_clean()
        for point in self._points():
            if not len(index):
                break
            x = judge.images[index]
            for name, amount in point.items():
                x = TRANSFORMATIONS[name](x, amount)
            claimed = where(job.margin(job.view.scores(x), judge.classes[index]) <= 2 * cast(Tensor, job.slack))
            judge.offer(index[claimed], x[claimed])
            index = judge.survivors


def worst_case(
    model: Model, images: Any, labels: Any = None, grid: Mapping[str, Sequence[Amount]] = GRID, **options: Any
) -> Result:
    """Try every combination of some transformations on each image, until one fools the model.

    Args:
        model: A module or a function from images in [0, 1] to class scores.
        images: A tensor or array, NCHW; or a Dataset or DataLoader.
        labels: A class for each image.
        grid: The amounts to try, by the name of the transformation. They are applied in the order rotation,
            translation, brightness, contrast, blur, noise, jpeg. The default turns by up to 30° and moves by up to
            3 pixels.
        **options: Those of any attack's call, such as `seed`.

    Returns:
        An attack's result, with distances in L2.

    Raises:
        InputError: A transformation is unknown or has no amounts, or the input can't be used.
    """
    for name, amounts in grid.items():
        choose("transformation", name, TRANSFORMATIONS)
        if not len(amounts):
            raise InputError(f"There are no amounts of {name} to try.")
    return _Grid(grid)(model, images, labels, L2(), **options)


def sweep(
    model: Model,
    images: Any,
    labels: Any,
    transformation: str,
    amounts: Sequence[Amount] | None = None,
    *,
    seed: int = 0,
    batch_size: int | None = None,
) -> dict[Amount, float]:
    """Measure accuracy as one transformation grows.

    Args:
        model: A module or a function from images in [0, 1] to class scores.
        images: A tensor or array, NCHW; or a Dataset or DataLoader.
        labels: A class for each image.
        transformation: The name of a function of this module, such as "rotation".
        amounts: The amounts to try. By default there are seven, from no change to a strong one.
        seed: Fixes the noise, and a random model's draws.
        batch_size: The most images that the model sees at once.

    Returns:
        The accuracy at each amount.

    Raises:
        InputError: The transformation is unknown, or the input can't be used.
    """
    transform = choose("transformation", transformation, TRANSFORMATIONS)
    x, y = as_labelled(images, labels)
    accuracies = {}
    for amount in AMOUNTS[transformation] if amounts is None else amounts:
        with seeded_torch(derive_seed("sweep", seed), x.device):
            changed = transform(x, amount)
        wrong = NoChange()(model, changed, y, L2(), seed=seed, batch_size=batch_size).success
        accuracies[amount] = int((~wrong).sum()) / len(x)
    return accuracies

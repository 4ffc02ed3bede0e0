"""`certify`: prove that no change within a radius alters a smoothed model's answer (Cohen et al. 2019).

If the label wins a share p > 1/2 of the draws of the noise, it is the commonest answer within an L2 distance of
sigma × Φ⁻¹(p).
"""

from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from scipy import special
from torch import Tensor, nn

from unfooled.errors import InputError, require_count, require_size
from unfooled.evaluation import sequential, statistics
from unfooled.runtime.devices import place, precision_of
from unfooled.runtime.display import as_list, data_frame
from unfooled.runtime.inputs import gathered, require_classes
from unfooled.runtime.modes import borrowed
from unfooled.runtime.optimizing import optimized
from unfooled.runtime.prediction import default_batch_size, predict
from unfooled.runtime.progress import bar
from unfooled.runtime.seeding import derive_seed, seeded
from unfooled.runtime.view import View
from unfooled.threats import Threat, require_threat

DRAWS, MOST_DRAWS, ERROR_RATE = 100_000, 10**9, 0.001


@runtime_checkable
class Smoothed(Protocol):
    """A model whose answer is the commonest under Gaussian noise, as that of `uf.defenses.RandomizedSmoothing` is."""

    sigma: float

    def count_votes(self, x: Tensor, draws: int) -> Tensor: ...


def fastest_smoothed(*views: View) -> Smoothed | None:
    """The first of the views' models that can count votes. An optimised copy does so about twice as fast."""
    models: list[object] = [view.model for view in views]
    return next((model for model in models if isinstance(model, Smoothed)), None)


@dataclass(frozen=True, repr=False)
class Certificates:
    """What `certify` has proven, with one entry for each image.

    Attributes:
        threat: The threat that was asked about.
        radii: The radius within which the label is proven to be the answer, or 0. If the threat has a radius, sampling
            stopped as soon as that one was decided, so a larger one may hold too.
        draws: How often the network was run on each image.
        labels: Each image's label.
        error_rate: The most probability that an image's certificate is wrong.
        largest_radius: The largest radius that this noise and this many draws could prove.
    """

    threat: Threat
    radii: Tensor
    draws: Tensor
    labels: Tensor
    error_rate: float
    largest_radius: float

    def __repr__(self) -> str:
        return f"Certificates({self.threat}: {int(self.certified.sum()):,} of {len(self.radii):,} images certified)"

    @property
    def certified(self) -> Tensor:
        """Whether each image is proven robust within the threat's radius or, if it has none, within some radius."""
        return self.radii > torch.as_tensor(0 if self.threat.radius is None else self.threat.radius).to(self.radii)

    @property
    def certified_accuracy(self) -> float:
        """The share of the images that is certified, from 0 to 1."""
        return statistics.accuracy(self.certified)

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval of `certified_accuracy`."""
        return statistics.interval(self.certified)

    def per_image(self) -> dict[str, list[Any]]:
        """List what is known of each image.

        Returns:
            The columns label, certified, radius and draws.
        """
        columns = {"label": self.labels, "certified": self.certified, "radius": self.radii, "draws": self.draws}
        return {name: as_list(column, len(column)) for name, column in columns.items()}

    def to_pandas(self) -> Any:
        """Make a table with a row for each image. This needs pandas.

        Returns:
            A `DataFrame` with the columns of `per_image`.
        """
        return data_frame(self.per_image())


def certify(
    model: nn.Module,
    images: Any,
    labels: Any = None,
    threat: Threat | None = None,
    *,
    draws: int = DRAWS,
    error_rate: float = ERROR_RATE,
    seed: int = 0,
    progress: bool = False,
) -> Certificates:
    """Prove for each image that no change within a threat can alter a smoothed model's correct answer.

    An image is sampled only until it is decided whether the threat's radius can be proven.

    Args:
        model: A `uf.defenses.RandomizedSmoothing`. It is left as it was.
        images: A tensor or array, NCHW; or a Dataset or DataLoader, which brings its own labels.
        labels: A class index, or a one-hot row, for each image.
        threat: `uf.L2` with a radius, or one for each image. With none, each image's largest radius is sought, which
            takes all the draws. L∞ and L1 are certified through the L2 ball that holds them.
        draws: The most draws of the noise for an image.
        error_rate: The most probability that an image's certificate is wrong.
        seed: The same seed gives the same result.
        progress: Show a progress bar.

    Returns:
        The certificates, with `certified` for each image and the `certified_accuracy`.

    Raises:
        InputError: The model is not smoothed, the threat is of another kind, or the input can't be used.
    """
    threat = require_threat(threat)
    require_count("draws", draws, most=MOST_DRAWS)
    require_size("error_rate", error_rate, most=0.5)
    if not isinstance(smoothed := model, Smoothed):
        raise InputError(
            f"Only a smoothed model can be certified, and this is a {type(model).__name__}. Put the noise outermost, "
            "around any normalisation: uf.defenses.RandomizedSmoothing(model, sigma), or --sigma."
        )
    with seeded(derive_seed("data", seed), torch.device("cpu")):  # a loader may shuffle
        x, y = gathered(images, labels)
    first, found = place(x[:1], model), []
    if (factor := threat.l2_factor(first.shape[1:])) is None:
        raise InputError(f"Smoothing certifies one threat in L2, L∞ or L1, and not {threat}.")
    require_classes(y, predict(model, first, seed=0).shape[1])
    fitted, size = threat.for_images(len(y), first), default_batch_size(first)
    with borrowed(model), seeded(derive_seed("certify", seed), first.device), bar("Certifying", len(y), progress) as at:
        fast = fastest_smoothed(optimized(real := View.of(model, first), first), real)
        for rows in (slice(start, start + size) for start in range(0, len(y), size)):
            some = place(x[rows], model), y[rows].to(first.device), fitted.select(rows)
            found.append(certified_radii(fast, *some, draws, error_rate))
            at(advance=len(some[1]))
    radii, made = (torch.cat(column).to(y.device) for column in zip(*found, strict=True))
    surest = sequential.looks(draws, error_rate)[draws] ** (1 / draws)
    return Certificates(threat, radii, made, y, error_rate, max(0, smoothed.sigma * special.ndtri(surest) / factor))


def certified_radii(
    model: Any, x: Tensor, y: Tensor, threat: Threat, draws: int, error_rate: float = ERROR_RATE
) -> tuple[Tensor, Tensor]:
    """The radius that is proven for each image, in the threat's norm, and its draws. `model` is `Smoothed`."""
    unit, x = model.sigma / (threat.l2_factor(x.shape[1:]) or np.inf), x.to(precision_of(model) or x.dtype)
    radius = torch.as_tensor(0 if threat.radius is None else threat.radius, dtype=torch.float64).cpu().expand(len(x))

    def count_hits(index: np.ndarray, more: int) -> np.ndarray:
        parts = torch.from_numpy(index).to(x.device).split(default_batch_size(x))
        return (
            torch.cat([model.count_votes(x[rows], more).gather(1, y[rows, None]) for rows in parts])[:, 0].cpu().numpy()
        )

    wanted = special.ndtr(radius.numpy() / unit)
    bounds, made = sequential.prove(count_hits, wanted, draws, error_rate, stop=threat.radius is not None)
    return torch.from_numpy(unit * special.ndtri(bounds).clip(0)), torch.from_numpy(made)

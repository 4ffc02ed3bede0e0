"""What every threat has: a radius, a geometry, and the defaults that attacks take from it."""

import copy
import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from unfooled.errors import InputError, require_size
from unfooled.threats.geometry import TINY, Size, channel_signs, per_image, room, uniform_noise
from unfooled.threats.masks import as_mask, fitted
from unfooled.threats.queries import Query, Window


@dataclass(frozen=True, eq=False, repr=False)
class Threat(ABC):
    """The changes that an attacker may make: all images in [0, 1] within a radius of the clean one.

    A subclass defines `measure`, `project` and `step`, and may override any default below. Every method takes batches,
    with the images along the first axis.

    Args:
        radius: The largest allowed change, ε. It is one number or, in an attack, a tensor or list with one for each
            image. Without a radius, an attack or an audit seeks the smallest change.
        mask: Booleans that are True where the image may change: (height, width) or (channels, height, width) for all
            images, or one such mask for each.

    Attributes:
        norm: The threat's name in reports. By default it is the class's name in lower case.
        symbol: Its name in tables and pages. By default it is the class's name.
        largest_radius: The radius beyond which no further change is possible.
        separable: Each pixel has a limit of its own, and so may have a step size of its own.
        sparse: The strongest examples change few pixels. Attacks then keep their steps sparse, and restart more often.
        whole_numbers: The radius counts pixels, so no example is smaller than another by less than 1.
        movable: It is a `Patch`, whose position the audit searches for.
        takes_mask: Its methods keep to a mask, by means of `masked` and `confined`. Otherwise a mask is refused.
        customary_radii: Those at which papers test defended models: on small grey images such as MNIST's, on small
            colour ones such as CIFAR-10's, and on larger ones such as ImageNet's.
        path_length: The length of all of PGD's steps together, in radii, unless it is given a step size.
        first_step: The size of APGD's first step, in radii.
        minimum_norm_step: The L2 length of FMN's first step.

    Raises:
        InputError: A radius is negative, not finite or too large, or the mask can't be used.
    """

    radius: Size | None = None
    mask: Any = field(default=None, kw_only=True, repr=False)

    norm: ClassVar[str]
    symbol: ClassVar[str]
    largest_radius: ClassVar[float] = 1e9  # beyond any image's size, and its square still fits in a float
    separable: ClassVar[bool] = False
    sparse: ClassVar[bool] = False
    whole_numbers: ClassVar[bool] = False
    movable: ClassVar[bool] = False
    takes_mask: ClassVar[bool] = False
    customary_radii: ClassVar[tuple[float, float, float] | None] = None
    path_length: ClassVar[float] = 2.5
    first_step: ClassVar[float] = 2.0
    minimum_norm_step: ClassVar[float] = 1.0

    def __init_subclass__(cls) -> None:
        cls.norm, cls.symbol = vars(cls).get("norm", cls.__name__.lower()), vars(cls).get("symbol", cls.__name__)

    def __post_init__(self) -> None:
        if self.mask is not None:
            if not self.takes_mask:
                raise InputError(f"{type(self).__name__} takes no mask. Its class would have to set takes_mask.")
            object.__setattr__(self, "mask", as_mask(self.mask))
        if self.radius is None:
            return
        radius: Any = self.radius.tolist() if hasattr(self.radius, "tolist") else self.radius
        several = isinstance(radius, list | tuple) and len(radius) > 0
        for each in radius if several else [radius]:
            self._require_radius(each)
        object.__setattr__(self, "radius", torch.tensor(radius, dtype=torch.float64) if several else float(radius))

    def _require_radius(self, radius: float) -> None:
        require_size("The radius", radius, zero=True, most=self.largest_radius)

    def __str__(self) -> str:
        ends = self.radius.aminmax() if isinstance(self.radius, Tensor) else [self.radius] * (self.radius is not None)
        name = f"{self.symbol} {' to '.join(self.spell(float(end or 0)) for end in ends)}".strip()
        return name if self.mask is None else f"{name} within a mask"

    def __repr__(self) -> str:
        settings = [f"{each.name}={getattr(self, each.name)!r}" for each in fields(self) if each.repr]
        if self.mask is not None:  # the checksum lets a resumed run notice another mask
            checksum = zlib.crc32(self.mask.cpu().contiguous().numpy())
            settings.append(f"mask=<{' × '.join(map(str, self.mask.shape))}, checksum {checksum:08x}>")
        return f"{type(self).__qualname__}({', '.join(settings)})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Threat) and type(other) is type(self) and _same(vars(self), vars(other))

    def __hash__(self) -> int:
        return hash((type(self), str(self)))

    @classmethod
    def spell(cls, radius: float) -> str:
        """Write a radius as people do.

        Args:
            radius: Any radius of this kind of threat.

        Returns:
            A text such as "0.5" or "8/255".
        """
        return f"{radius:.4g}"

    @classmethod
    def spell_roughly(cls, radius: float) -> str:
        """Write a radius that was measured, and not chosen.

        Args:
            radius: Any radius of this kind of threat, or infinity.

        Returns:
            A text with about three digits, such as "0.412" or "1.37/255".
        """
        return cls.spell(float(f"{radius:.3g}")) if radius < math.inf else "infinite"

    @classmethod
    def unit(cls, radius: float) -> float:
        """Choose the unit in which people count radii of some size.

        Args:
            radius: Such a radius.

        Returns:
            1, or 1/255 for the small radii of L∞.
        """
        return 1.0

    @classmethod
    def customary_radius(cls, shape: Sequence[int]) -> float | None:
        """Choose from `customary_radii`.

        Args:
            shape: The images' channels, height and width.

        Returns:
            The radius for such images, or None if this kind of threat has no custom.
        """
        kind = 2 if max(shape[1:]) > 64 else int(shape[0] > 1)
        return cls.customary_radii[kind] if cls.customary_radii else None

    @classmethod
    def l2_factor(cls, shape: Sequence[int]) -> float | None:
        """Relate the threat to L2, in which smoothed models are certified.

        Args:
            shape: The channels, height and width of the images.

        Returns:
            The largest L2 norm of a change, as a multiple of its size in this threat. By default there is none.
        """
        return None

    def in_words(self) -> str:
        """Say what the threat allows, for a reader who has not met norms.

        Returns:
            The rest of a sentence that begins "An attacker may".
        """
        return f"make any change of a size up to {self.spell(self.eps)}"

    @property
    def radii(self) -> Size:
        """The radius, or each image's. It raises `InputError` if the threat has none."""
        if self.radius is None:
            raise InputError(f"This needs a threat with a radius, such as {type(self).__name__}(0.1).")
        return self.radius

    @property
    def eps(self) -> float:
        """The one radius of all images. It raises `InputError` if the threat has none, or one for each image."""
        if isinstance(radius := self.radii, Tensor):
            raise InputError("This needs one radius for all images. Only the attacks take a radius for each image.")
        return radius

    @property
    def members(self) -> tuple[Threat, ...]:
        """The threats of which a union is made. Any other threat is its own only member."""
        return (self,)

    def masked(self, change: Tensor) -> Tensor:
        """Apply the mask to changes or gradients.

        Args:
            change: One for each image.

        Returns:
            The same, with 0 wherever the image may not change.
        """
        return change if self.mask is None else change * self.mask.to(change.device)

    def confined(self, x: Tensor, origin: Tensor) -> Tensor:
        """Apply the mask to images.

        Args:
            x: Changed images.
            origin: Their clean images.

        Returns:
            `x` where the image may change, and `origin` elsewhere.
        """
        return x if self.mask is None else torch.where(self.mask.to(x.device), x, origin)

    def with_mask(self, mask: Tensor | None) -> Self:
        """Copy the threat with another mask, which is not checked.

        Args:
            mask: Booleans, or None.

        Returns:
            The copy.
        """
        other = copy.copy(self)
        object.__setattr__(other, "mask", mask)
        return other

    def with_radius(self, radius: Size | None) -> Self:
        """Copy the threat with another radius, which is not checked, since that would wait for a GPU.

        Args:
            radius: One number, a tensor with one for each image, or None.

        Returns:
            The copy.
        """
        other = copy.copy(self)
        object.__setattr__(other, "radius", radius)
        return other

    def scaled(self, factor: float) -> Self:
        """Multiply the radius, up to `largest_radius`.

        Args:
            factor: A number of at least 0.

        Returns:
            The same threat with the new radius.
        """
        return self.with_radius(min(self.eps * factor, self.largest_radius))

    def for_images(self, count: int, like: Tensor) -> Self:
        """Prepare the threat for an attack.

        Args:
            count: The number of images.
            like: Some of them, on the device and of the type that the attack works in.

        Returns:
            The threat, with its mask and any radii for single images on that device.

        Raises:
            InputError: There are not as many radii as images, or the mask does not fit them.
        """
        threat = self if self.mask is None else self.with_mask(fitted(self.mask, count, like))
        if not isinstance(self.radius, Tensor):
            return threat
        if len(self.radius) != count:
            raise InputError(f"There are {count} images but {len(self.radius)} radii.")
        return threat.with_radius(self.radius.to(like))

    def select(self, index: Tensor | slice) -> Self:
        """Keep what the threat has for some of its images.

        Args:
            index: Which images, in which order.

        Returns:
            The threat for those images. One that is the same for all images is returned as it is.
        """
        shared = self.mask is None or self.mask.ndim < 4 or len(self.mask) == 1
        threat = self if shared else self.with_mask(self.mask[index])
        return threat.with_radius(self.radius[index]) if isinstance(self.radius, Tensor) else threat

    @abstractmethod
    def measure(self, change: Tensor) -> Tensor:
        """Measure the size of changes.

        Args:
            change: Changed images minus their clean ones.

        Returns:
            One number for each image, which the radius bounds.
        """

    @abstractmethod
    def project(self, x: Tensor, origin: Tensor) -> Tensor:
        """Bring images into the threat and into [0, 1]. Every figure rests on this method being right.

        Args:
            x: Any images. They must not be changed in place.
            origin: Their clean images.

        Returns:
            Allowed images near `x`. An image that is already allowed stays as it is.
        """

    @abstractmethod
    def step(self, x: Tensor, gradient: Tensor, size: Size) -> Tensor:
        """Take a step of steepest ascent.

        Args:
            x: The present images. They must not be changed in place.
            gradient: The gradient of the loss at `x`.
            size: The step's size by `measure`: one number, or one for each image.

        Returns:
            The moved images, which are not yet projected.
        """

    def dual(self, gradient: Tensor) -> Tensor:
        """Compute the dual norm, from which attacks estimate the distance to a decision boundary.

        Args:
            gradient: The gradient of a linear function of each image.

        Returns:
            The most that each function gains from a change of size 1.
        """
        return (self.step(torch.zeros_like(gradient), gradient, 1.0) * gradient).flatten(1).sum(1)

    def ascend(self, x: Tensor, gradient: Tensor, size: Size, origin: Tensor, done: float) -> Tensor:
        """Take a projected step that wastes neither its length nor the radius on leaving [0, 1].

        Args:
            x: The present images.
            gradient: The gradient of the loss at `x`.
            size: The step's size: one number, or one for each image.
            origin: The clean images.
            done: The share of the search that is over.

        Returns:
            The next allowed images.
        """
        return self.project(self.step(x, gradient, size), origin)

    def clip(self, x: Tensor, origin: Tensor) -> Tensor:
        """Project images onto the threat's ball and only then clip them to [0, 1], as FMN does.

        Args:
            x: Any images.
            origin: Their clean images.

        Returns:
            Allowed images. By default they are those of `project`.
        """
        return self.project(x, origin)

    def shortest_change(self, x: Tensor, gradient: Tensor, gain: Tensor) -> Tensor:
        """Find the smallest change within [0, 1] that raises a linear function by a given amount, as FAB needs it.

        Args:
            x: The images to change.
            gradient: The function's gradient, for each image.
            gain: By how much it must rise, at least 0.

        Returns:
            The change or, where [0, 1] does not allow that gain, the one that comes closest.
        """
        direction = self.step(torch.zeros_like(x), gradient, 1.0).abs_().flatten(1)
        worth, space = gradient.abs().flatten(1), room(x, gradient).flatten(1)
        rates, moves, length = worth * direction, torch.zeros_like(space), torch.zeros_like(gain)
        for _ in range(7):  # the gain is concave in the length, so Newton's steps approach it from below
            slope = torch.linalg.vecdot((space - moves).sign_(), rates).clamp_min_(TINY)
            length = length.addcdiv(gain - torch.linalg.vecdot(worth, moves), slope).clamp_(0, 1e9)
            moves = torch.minimum(direction * length[:, None], space)
        return moves.view(x.shape).mul_(gradient.sign())

    def sample(self, origin: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Draw a random start.

        Args:
            origin: The clean images.
            generator: The source of randomness; by default PyTorch's global one.

        Returns:
            A random allowed image for each clean one.
        """
        return self.project(self.step(origin, uniform_noise(origin, generator), self.radii), origin)

    def first_query(self, origin: Tensor, generator: torch.Generator) -> Tensor:
        """Choose where a black-box search begins.

        Args:
            origin: The clean images.
            generator: The source of randomness.

        Returns:
            An allowed image for each clean one.
        """
        return self.sample(origin, generator)

    def next_query(self, best: Tensor, origin: Tensor, slope: Tensor | None, query: Query) -> tuple[Tensor, Window]:
        """Choose what a black-box search tries next. By default, that is a step that lightens or darkens a square.

        Args:
            best: The best images so far.
            origin: The clean images.
            slope: An estimate of the gradient from the queries so far, which the move may lean on. Without one,
                the move is purely random, as in the published Square Attack.
            query: The random choices for this query.

        Returns:
            Allowed images, and a window that holds all that differs from `best`.
        """
        direction = torch.zeros_like(best)
        direction[query.square(best)] = channel_signs(best, 1, 1, query.generator)
        return self.project(self.step(best, direction, 2 * self.radii), origin), (slice(None),)

    def round(self, x: Tensor, origin: Tensor) -> Tensor:
        """Round images to 8 bits: to the nearest values or, where those leave the threat, toward the clean image.

        Args:
            x: Allowed images.
            origin: Their clean images.

        Returns:
            Images whose values are multiples of 1/255.
        """
        change = (nearest := (x * 255).round() / 255) - origin
        if self.separable:
            outside = (self.project(nearest, origin) - nearest).abs() > 1e-6 if self.radius is not None else False
        else:
            grown = change.abs() > (x - origin).abs() + 1e-7
            outside = grown & ~per_image(self.allows(self.measure(change)), x).bool()
        return self.confined(nearest - outside * change.sign() / 255, origin)

    def allows(self, distance: Tensor) -> Tensor:
        """Compare distances with the radius, allowing for the rounding of floats.

        Args:
            distance: What `measure` gave for each image.

        Returns:
            Whether each is within the radius.
        """
        return distance <= (math.inf if self.radius is None else per_image(self.radius, distance) * (1 + 1e-6) + 1e-7)


def _same(first: dict[str, Any], second: dict[str, Any]) -> bool:
    def equal(a: Any, b: Any) -> bool:
        tensors = [each.cpu() for each in (a, b) if isinstance(each, Tensor)]
        return len(tensors) == 2 and torch.equal(*tensors) if tensors else a == b

    return first.keys() == second.keys() and all(equal(first[name], second[name]) for name in first)


def usual_radius(threat: Threat, images: Tensor) -> float:
    """A radius that is likely to break some of such `images`, to begin with where the threat has none."""
    whole = float(threat.measure(torch.ones_like(images[:1])))
    radius = min((threat.customary_radius(images.shape[1:]) or whole / 32) / 2, whole / 4)
    return float(math.ceil(radius)) if threat.whole_numbers else radius


def radius_per_pixel(threat: Threat, images: Tensor) -> Size:
    """How far each value of one of the `images` can move within the threat, if all move alike."""
    return threat.radii / float(threat.measure(torch.ones_like(images[:1])))

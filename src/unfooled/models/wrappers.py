"""Modules that wrap a network, and that a checkpoint can rebuild."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from unfooled.errors import InputError, choose, require_size
from unfooled.models.base import Normalize, require_shape
from unfooled.runtime.devices import first_weight
from unfooled.runtime.modes import is_training, require_module
from unfooled.runtime.outputs import rows_of

CROP_MODES = "center", "squash", "border"
INTERPOLATIONS = "nearest", "bilinear", "bicubic", "box", "hamming", "lanczos"


class Wrapper(nn.Module):
    """The base class of modules that wrap a network, such as the defences.

    A subclass keeps each of its arguments after `net` as an attribute of the same name, from which `settings` reads it.
    Attributes that describe the network, such as `shape` and `class_names`, can be read through the wrapper.

    Args:
        net: The network to wrap. It is not copied.

    Raises:
        InputError: `net` is not a module.
    """

    name: ClassVar[str]
    # These attributes are looked up on the network, unless the wrapper has its own.
    INHERITED = (
        *("shape", "crop", "crop_mode", "interpolation", "image_transform"),
        *("class_names", "class_aliases", "weights_used"),
    )

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        require_module(net)
        self.net, self.training = net, is_training(net)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.net, name) if name in self.INHERITED else super().__getattr__(name)

    @property
    def settings(self) -> dict[str, Any]:
        """The wrapper's settings by name, as a checkpoint stores them."""
        names = list(inspect.signature(type(self)).parameters)[1:]
        return {name: vars(self)[name] for name in names if name in vars(self)}

    @classmethod
    def restore(cls, net: nn.Module, settings: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Self:
        """Build the wrapper again from what a checkpoint has stored.

        Args:
            net: The network to wrap, with its weights already loaded.
            settings: The stored `settings`.
            tensors: The stored `state_dict`, for a wrapper that has tensors of its own.

        Returns:
            The wrapper.
        """
        return cls(net, **settings)


class Prepared(Wrapper):
    """Adapt another library's network, so that it takes RGB images in [0, 1] and returns a tensor of scores.

    The wrapper itself only normalises and reorders the colours. `shape`, `crop`, `crop_mode` and `interpolation` tell
    the readers in `uf.data` how to bring image files to the network's size.

    Args:
        net: The network. It may return its scores in a tuple, a dict or an object with `logits`.
        mean: The mean to subtract, on the scale 0 to 1: one value for all channels, or one for each.
        std: The standard deviation to divide by, in the same form.
        shape: The channels, height and width that the network takes.
        crop: The share of each side of an image that is kept.
        crop_mode: "center", "squash" or "border", to have timm's own transform crop and scale the images.
        interpolation: The interpolation of timm's transform. By default it is "bicubic".
        bgr: Whether the network takes its colours in OpenCV's order. `mean` and `std` are then in that order too.

    Raises:
        InputError: `mean` or `std` is not on the scale 0 to 1, or another setting is unknown or out of range.
    """

    name = "prepared"

    def __init__(
        self,
        net: nn.Module,
        mean: Sequence[float] = (0.0,),
        std: Sequence[float] = (1.0,),
        shape: Sequence[int] | None = None,
        crop: float = 1.0,
        crop_mode: str | None = None,
        interpolation: str | None = None,
        bgr: bool = False,
    ) -> None:
        super().__init__(net)
        for value in std:
            require_size("std", value)
        if max(*map(abs, mean), *std) > 1:
            raise InputError(f"mean and std are for images in [0, 1], not {mean} and {std}. Divide them by 255.")
        self.mean, self.std = list(mean), list(std)
        if crop != 1:
            require_size("crop", crop, most=4)
            self.crop = float(crop if crop_mode else min(crop, 1))
        if crop_mode:
            self.crop_mode = choose("crop mode", crop_mode, {mode: mode for mode in CROP_MODES})
            self.interpolation = choose("interpolation", interpolation or "bicubic", {n: n for n in INTERPOLATIONS})
        if bgr:
            self.bgr = True  # like the others, it is set only if it is used, and so only then saved
        if shape is not None:
            require_shape(shape)
            self.shape = tuple(shape)
        self.normalize = Normalize(mean, std).train(self.training)
        if (weight := first_weight(net)) is not None:
            self.normalize.to(weight)

    def forward(self, x: Tensor) -> Tensor:
        if not {len(self.mean), len(self.std)} <= {1, int(x.shape[1])}:
            raise InputError(f"The images have {x.shape[1]} channel(s), so mean and std need 1 value, or one for each.")
        return rows_of(self.net(self.normalize(x.flip(1) if "bgr" in vars(self) else x)), len(x))

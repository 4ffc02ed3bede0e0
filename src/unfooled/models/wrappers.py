"""Modules that stand around a network, and that a checkpoint can put around it again."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from unfooled.errors import InputError, require_count, require_size
from unfooled.models.base import Normalize
from unfooled.prediction import scores_of
from unfooled.state import first_weight, require_module


class Wrapper(nn.Module):
    """Each argument of `__init__` after `net` is kept as an attribute of the same name, and saved."""

    name: ClassVar[str]
    INHERITED = ("shape", "crop", "class_names", "class_aliases")  # the network's, unless the wrapper has its own

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        require_module(net)
        self.net, self.training = net, net.training

    def __getattr__(self, name: str) -> Any:
        return getattr(self.net, name) if name in self.INHERITED else super().__getattr__(name)

    @property
    def settings(self) -> dict[str, Any]:
        names = list(inspect.signature(type(self)).parameters)[1:]
        return {name: vars(self)[name] for name in names if name in vars(self)}

    @classmethod
    def restore(cls, net: nn.Module, settings: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Self:
        """The wrapper that had these `settings` and, of its own, these `tensors`."""
        return cls(net, **settings)


class Prepared(Wrapper):
    """Another library's network, made to take images in [0, 1] and return plain scores.

    `shape` is the (channels, height, width) that image files are brought to, and `crop` the share of each side
    that is kept.
    """

    name = "prepared"

    def __init__(
        self,
        net: nn.Module,
        mean: Sequence[float] = (0.0,),
        std: Sequence[float] = (1.0,),
        shape: Sequence[int] | None = None,
        crop: float = 1.0,
    ) -> None:
        super().__init__(net)
        for spread in std:
            require_size("std", spread)
        if max(*map(abs, mean), *std) > 1:
            raise InputError(f"mean and std are for images in [0, 1], not {mean} and {std}. Divide them by 255.")
        self.mean, self.std = list(mean), list(std)
        if crop != 1:
            require_size("crop", crop)
            self.crop = min(crop, 1)
        if shape is not None:
            for size in shape:
                require_count("Each size in shape", size)
            self.shape = tuple(shape)
        self.normalize = Normalize(mean, std).train(net.training)
        if (weight := first_weight(net)) is not None:
            self.normalize.to(weight)

    def forward(self, x: Tensor) -> Tensor:
        if not {len(self.mean), len(self.std)} <= {1, x.shape[1]}:
            raise InputError(f"The images have {x.shape[1]} channel(s), so mean and std need 1 value, or one for each.")
        return scores_of(self.net(self.normalize(x)), len(x))

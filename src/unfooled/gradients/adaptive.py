"""Tools for adaptive attacks (Athalye et al. 2018). Pass one to any attack as `via`; they nest."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from unfooled.errors import InputError, choose, require_count
from unfooled.gradients.stand_ins import with_gradient_of
from unfooled.runtime.outputs import scores_of
from unfooled.runtime.view import Classifier


def averaged(model: Classifier, draws: int, x: Tensor, *, stacked: bool = False) -> Tensor:
    if stacked:
        return scores_of(model(x.repeat(draws, 1, 1, 1)), draws * len(x)).unflatten(0, (draws, -1)).mean(0)
    return torch.stack([scores_of(model(x.clone()), len(x)) for _ in range(draws)]).mean(0)


class Function(nn.Module):
    """A plain function as a model to attack, such as one of a model's `attack_views()`.

    Args:
        function: From images to scores.
        owner: A module that tells the device and the precision. A module's own method needs none.
    """

    def __init__(self, function: Callable[[Tensor], Tensor], owner: nn.Module | None = None) -> None:
        super().__init__()
        self.function, self.owner = function, owner or getattr(function, "__self__", None)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


class EOT(nn.Module):
    """Expectation over transformation: the mean scores of several runs of a random model, and so their mean gradient.

    Args:
        model: The random model.
        draws: The number of runs.

    Raises:
        InputError: `draws` is not a whole number above 0.
    """

    def __init__(self, model: nn.Module, draws: int = 8) -> None:
        super().__init__()
        require_count("draws", draws)
        self.model, self.draws = model, draws

    def forward(self, x: Tensor) -> Tensor:
        return averaged(self.model, self.draws, x)


class BPDA(nn.Module):
    """Backward pass differentiable approximation: a model with another backward pass for some of its parts.

    Its answers are unchanged.

    Args:
        model: The model.
        *parts: Sub-modules or their names, which then pass the gradient straight through. In a mapping, each has a
            differentiable stand-in whose gradient is used: `BPDA(model, {"jpeg": blur})`.

    Raises:
        InputError: No part is given, or the model does not have one of them.
    """

    def __init__(self, model: nn.Module, *parts: str | nn.Module | Mapping[Any, Callable[[Tensor], Tensor]]) -> None:
        super().__init__()
        if not parts:
            raise InputError("BPDA needs the parts to bridge, such as BPDA(model, 'jpeg').")
        self.model = model
        modules = {name: module for name, module in model.named_modules() if name}
        names = {module: name for name, module in modules.items()}
        self.stand_ins: dict[str, Callable[[Tensor], Tensor]] = {}
        for entry in parts:
            for part, stand_in in (entry if isinstance(entry, Mapping) else {entry: nn.Identity()}).items():
                name = part if isinstance(part, str) else names.get(part, type(part).__name__)
                choose("part of the model", name, modules)
                self.stand_ins[name] = stand_in

    def forward(self, x: Tensor) -> Tensor:
        inputs: list[Tensor] = []

        def enter(_module: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
            inputs.append(arguments[0])
            return arguments[0].detach().clone(), *arguments[1:]

        def leave(name: str, _module: nn.Module, _arguments: Any, output: Tensor) -> Tensor:
            stand_in = self.stand_ins[name](inputs.pop())
            if stand_in.shape != output.shape:
                raise InputError(
                    f"The part {name!r} returns the shape {tuple(output.shape)}, but its stand-in returns "
                    f"{tuple(stand_in.shape)}. Give one that fits: BPDA(model, {{{name!r}: stand_in}})."
                )
            return with_gradient_of(output, stand_in)

        with ExitStack() as hooks:
            for name in self.stand_ins:
                part = self.model.get_submodule(name)
                hooks.enter_context(part.register_forward_pre_hook(enter))
                hooks.enter_context(part.register_forward_hook(partial(leave, name)))
            return self.model(x)

"""Other ways to look at a model: those it offers, those found inside it, and those derived from its scores."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from unfooled.attacks.adaptive import averaged, with_gradient_of
from unfooled.attacks.view import View
from unfooled.errors import InputError
from unfooled.prediction import scores_of
from unfooled.threats import Threat

Function = Callable[[Tensor], Any]
MOST_PARTS = 3


def offered(model: nn.Module) -> Iterator[tuple[str, Function]]:
    """The views from `attack_views()`, of the model and of any module inside it."""
    for path, module in model.named_modules():
        if callable(getattr(module, "attack_views", None)):
            views = module.attack_views()
            if not hasattr(views, "items"):
                raise InputError(f"attack_views() must return a dict from names to views, not {type(views).__name__}.")
            for name, view in views.items():
                yield (f"{path}.{name}", partial(_in_place_of, model, module, view)) if path else (str(name), view)


def _in_place_of(model: nn.Module, part: nn.Module, view: Function, x: Tensor) -> Any:
    """Run `model` with `view` standing in for its `part`. The view may itself call the part."""

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        restore()
        try:
            return view(*args, **kwargs)
        finally:
            vars(part)["forward"] = stand_in

    def restore() -> None:
        del vars(part)["forward"]
        vars(part).update(own)

    own = {name: value for name, value in vars(part).items() if name == "forward"}
    vars(part)["forward"] = stand_in
    try:
        return model(x)
    finally:
        restore()


def parts(model: nn.Module, real: View, images: Tensor) -> Iterator[tuple[str, Function]]:
    """The sub-modules that take such images and give such scores, outermost first."""
    seen: dict[str, torch.Size] = {}

    def note(path: str, _module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if len(inputs) == 1 and getattr(inputs[0], "shape", ())[1:] == images.shape[1:]:
            seen[path] = getattr(getattr(output, "logits", output), "shape", torch.Size())[1:]

    with ExitStack() as hooks:
        for path, module in model.named_modules():
            if path and not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(partial(note, path)))
        shape = real.scores(images[:2]).shape[1:]
    scripts = [path for path, module in model.named_children() if isinstance(module, torch.jit.ScriptModule)]
    for path in [*reversed([path for path in seen if seen[path] == shape]), *scripts][:MOST_PARTS]:
        yield f"the part {path}", model.get_submodule(path)


def logarithm(model: Function, x: Tensor) -> Tensor:
    scores = scores_of(model(x), len(x))
    return scores.clamp_min(torch.finfo(scores.dtype).tiny).log()


def jittered(model: Function, threat: Threat, x: Tensor) -> Tensor:
    """The model's own scores, with the mean gradient of some points nearby: it looks past small, sharp wrinkles."""
    if not x.requires_grad:
        return model(x)
    nearby = partial(_shaken, model, type(threat)(threat.eps / 2))
    with torch.no_grad():
        scores = scores_of(model(x.clone()), len(x))
    return with_gradient_of(scores, averaged(nearby, 6, x))


def _shaken(model: Function, threat: Threat, x: Tensor) -> Any:
    return model(with_gradient_of(threat.sample(x.detach()), x))

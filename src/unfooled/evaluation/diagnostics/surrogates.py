"""Other ways to look at a model: those it offers, those found inside it, and those derived from its scores."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from unfooled.errors import InputError
from unfooled.evaluation.diagnostics.probes import GradientProbe, same_margins
from unfooled.gradients.adaptive import averaged
from unfooled.gradients.stand_ins import with_gradient_of
from unfooled.gradients.tracing import Traced
from unfooled.runtime.prediction import scores_of
from unfooled.runtime.view import View
from unfooled.threats import Threat

Function = Callable[[Tensor], Any]
MOST_PARTS, MOST_EARLIER = 4, 6


class Source(Enum):
    OWN = auto()  # the model as it is
    OFFERED = auto()  # from attack_views()
    TRACED = auto()  # the model's scores, with the gradient that tracing recovers
    EARLIER = auto()  # scores from inside the forward pass
    DERIVED = auto()  # a sub-module, or a function of the whole model


@dataclass(frozen=True, eq=False)
class Surrogate:
    """A view that attacks could take their directions from, with its gradient at the diagnosis's probe points."""

    name: str
    source: Source
    view: View
    probe: GradientProbe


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
    """The sub-modules that take such images and give such scores, outermost first, after their mean."""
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
    paths = [*reversed([path for path in seen if seen[path] == shape]), *scripts]
    outermost = [path for path in paths if not any(path.startswith(f"{other}.") for other in paths)]
    if len(outermost) > 1:
        yield "the mean of the parts", partial(_mean_scores, [model.get_submodule(path) for path in outermost])
    for path in sorted(paths, key=lambda path: path not in outermost)[:MOST_PARTS]:
        yield f"the part {path}", model.get_submodule(path)


def earlier_scores(traced: Traced, real: View, images: Tensor) -> Iterator[tuple[str, Function]]:
    """The tensors of the forward pass that look like scores, but are not just the final ones rescaled.

    Several that are computed independently of each other are an ensemble's members, and their mean is added.
    """
    x = images[: real.fitting_size].to(real.precision or images.dtype)
    try:
        scores, tensors = traced.all_scores(x.clone().requires_grad_().clone())
    except torch.OutOfMemoryError:
        raise
    except Exception:  # the model does something that can't be traced
        return
    real.passes.forward += len(x)
    final = [scores.detach()] if scores.requires_grad else []
    known, taps = list(final), list[int]()
    for tap, tensor in enumerate(tensors):
        values = tensor.detach().to(scores.dtype)
        alike = (values.argmax(1) == scores.argmax(1)).float().mean() >= 0.5
        if alike and len(taps) < MOST_EARLIER and not any(same_margins(values, each, real.rounding) for each in known):
            known.append(values)
            taps.append(tap)
    members = [
        tap for tap in taps if not any(tensors[first].grad_fn in _graph(tensors[tap]) for first in taps if first < tap)
    ]
    if len(members) > 1 and not any(
        same_margins(torch.stack([tensors[tap].detach().to(each) for tap in members]).sum(0), each, real.rounding)
        for each in final
    ):
        yield "the mean of the members", Traced(traced.model, taps=members, mend=traced.mend)
    for number, tap in enumerate(taps, 1):
        name = "the scores before their last steps" if number == 1 else f"the inner scores {number}"
        if len(members) > 1 and tap in members:
            name = f"member {members.index(tap) + 1}"
        yield name, Traced(traced.model, taps=[tap], mend=traced.mend)


def _graph(tensor: Tensor) -> set[Any]:
    """The nodes of `tensor`'s backward pass."""
    seen, stack = set(), [tensor.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [following for following, _ in node.next_functions]
    return seen


def custom_backward_passes(real: View, x: Tensor) -> list[str]:
    """The names of the hand-written backward passes in the model's graph."""
    try:
        nodes = _graph(real.run(x[:1].clone().requires_grad_()))
    except torch.OutOfMemoryError:
        raise
    except Exception:  # then it has no graph
        return []
    custom = (node for node in nodes if isinstance(node, torch.autograd.function.BackwardCFunction))
    return sorted({type(node).__name__.removesuffix("Backward") for node in custom})


def _mean_scores(models: list[Function], x: Tensor) -> Tensor:
    return torch.stack([scores_of(model(x.clone()), len(x)) for model in models]).mean(0)


def logarithm(model: Function, x: Tensor) -> Tensor:
    scores = scores_of(model(x), len(x))
    return scores.clamp_min(torch.finfo(scores.dtype).tiny).log()


def jittered(model: Function, threat: Threat, x: Tensor) -> Tensor:
    """The model's own scores, with the mean gradient of some points nearby: it looks past small, sharp wrinkles."""
    if not x.requires_grad:
        return model(x)
    nearby = partial(_shaken, model, threat.scaled(0.5))
    with torch.no_grad():
        scores = scores_of(model(x.clone()), len(x))
    return with_gradient_of(scores, averaged(nearby, 6, x))


def _shaken(model: Function, threat: Threat, x: Tensor) -> Any:
    return model(with_gradient_of(threat.sample(x.detach()), x))

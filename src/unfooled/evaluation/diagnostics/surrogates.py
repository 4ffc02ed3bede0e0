"""Finding surrogates: those that a model offers, and those inside it."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from unfooled.evaluation.diagnostics.plan import Source, Surrogate
from unfooled.evaluation.diagnostics.probes import same_margins
from unfooled.evaluation.diagnostics.views import CHEAP_VIEWS, offered_by
from unfooled.gradients.tracing import Traced
from unfooled.runtime.failures import model_may_fail
from unfooled.runtime.view import View

MOST_PARTS, MOST_EARLIER = 4, 6


def offered(model: nn.Module) -> Iterator[Surrogate]:
    """The views from `attack_views()`, of the model and of any module inside it."""
    for path, module in model.named_modules():
        for key in offered_by(module):
            name = f"the view {path}.{key}" if path else f"the view {key}"
            yield Surrogate(name=name, source=Source.OFFERED, paths=(path,), key=key)


def cheap(model: nn.Module) -> Iterator[Surrogate]:
    """The views from the model's `cheap_attack_views()`."""
    for key in offered_by(model, CHEAP_VIEWS):
        yield Surrogate(name=f"the view {key}", source=Source.CHEAP, key=key)


def parts(model: nn.Module, real: View, images: Tensor) -> Iterator[Surrogate]:
    """The sub-modules that take such images and give such scores, outermost first, after their mean."""
    seen: dict[str, torch.Size] = {}

    def note(path: str, _module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if (
            len(inputs) == 1
            and isinstance(x := inputs[0], Tensor)
            and x.shape[1:] == images.shape[1:]
            and _unnormalised(x)
        ):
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
        yield Surrogate(name="the mean of the parts", source=Source.PARTS, paths=tuple(outermost))
    for path in sorted(paths, key=lambda path: path not in outermost)[:MOST_PARTS]:
        yield Surrogate(name=f"the part {path}", source=Source.PARTS, paths=(path,))


def _unnormalised(x: Tensor) -> bool:
    """Whether `x` lies near [0, 1]. A part that gets normalised images would be of no use on plain ones."""
    return x.is_floating_point() and bool(((x - 0.5).abs() > 0.75).float().mean() < 0.02)


def earlier_scores(traced: Traced, real: View, images: Tensor) -> Iterator[Surrogate]:
    """The tensors of the forward pass that look like scores, but are not just the final ones rescaled.

    Several that are computed independently of each other are an ensemble's members, and their mean is added.
    """
    x = images[: real.batch_size].to(real.info.dtype or images.dtype)
    with model_may_fail() as failures:
        scores, tensors = traced.all_scores(x.clone().requires_grad_().clone())
    if failures:  # the model does something that can't be traced
        return
    real.runner.count_forward(scores)
    earlier = partial(Surrogate, source=Source.EARLIER, traced=True, mend=traced.mend)
    final = [scores.detach()] if scores.requires_grad else []
    known, taps, rounding = list(final), list[int](), real.info.rounding
    for tap, tensor in enumerate(tensors):
        values = tensor.detach().to(scores.dtype)
        alike = (values.argmax(1) == scores.argmax(1)).float().mean() >= 0.5
        if alike and len(taps) < MOST_EARLIER and not any(same_margins(values, each, rounding) for each in known):
            known.append(values)
            taps.append(tap)
    members = [n for n in taps if not any(tensors[first].grad_fn in _graph(tensors[n]) for first in taps if first < n)]
    outputs = [tensors[tap].detach().to(scores) for tap in members]
    if len(members) > 1 and not any(same_margins(torch.stack(outputs).sum(0), each, rounding) for each in final):
        yield earlier(name="the mean of the members", taps=tuple(members))
    for number, tap in enumerate(taps, 1):
        name = "the scores before their last steps" if number == 1 else f"the inner scores {number}"
        if len(members) > 1 and tap in members:
            name = f"member {members.index(tap) + 1}"
        yield earlier(name=name, taps=(tap,))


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
    nodes = set()
    with model_may_fail():  # then it has no graph
        nodes = _graph(real.run(x[:1].clone().requires_grad_()))
    custom = (node for node in nodes if isinstance(node, torch.autograd.function.BackwardCFunction))
    return sorted({type(node).__name__.removesuffix("Backward") for node in custom})

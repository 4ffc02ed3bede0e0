"""A private copy of a model that gives the same answers sooner. The caller's model is never changed."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from unfooled.runtime.copying import plain_form, shallow_copy
from unfooled.runtime.failures import model_may_fail
from unfooled.runtime.first_layer import FirstConv, channels_last
from unfooled.runtime.packed_layers import pack
from unfooled.runtime.prediction import magnitude
from unfooled.runtime.seeding import seeded_torch
from unfooled.runtime.view import View

CACHE = 2**20  # values in a batch's largest activation that still stay in a CPU's cache


def optimized(view: View, sample: Tensor, *, resize: bool = True) -> View:
    """`view` with batch norm folded and channels last, if it then answers as before, and otherwise `view`.

    It is compared on the first of the images `sample`, clean and with noise. If `resize`, the runner's batch size is
    set from the size of the model's activations. A module that must run as it is says so with `tunable = False`.
    """
    if not isinstance(view.model, nn.Module) or not all(
        getattr(type(m), "tunable", True) for m in view.model.modules()
    ):
        return view
    copy = shallow_copy(view.model, {}, plain_form)
    if not any(isinstance(module, nn.Conv2d | nn.Linear) for module in copy.modules()):
        return view
    _keep_freed_memory()
    noise = torch.rand(sample.shape[1:], generator=torch.Generator().manual_seed(0)).to(sample)
    x = torch.stack([sample[0], sample[0].lerp(noise, 0.3)])
    with model_may_fail() as failures:  # whatever the model dislikes about being copied, the original still runs
        expected, pairs, largest = _survey(replace(view, model=copy), copy, x)
        _rebuild(copy, pairs, x)
    if failures:
        return view
    if resize and x.device.type == "cpu":
        view.runner.batch_size = min(max(CACHE // largest, 4), 512)

    def answers_as_before(twin: View, count: int) -> bool:
        tolerance = (1e-2 if x.is_cuda else 1e-4) * magnitude(expected).max()
        with seeded_torch(0, x.device):
            found, wanted = (each.nan_to_num(1e30, 1e30, -1e30) for each in (twin.scores(x[:count]), expected[:count]))
        return bool((found - wanted).abs().max() <= tolerance)

    for twin in replace(view, model=copy), replace(view, model=_Reshaping(copy)):
        with model_may_fail():
            if not answers_as_before(twin, len(x)):
                break
            paddable = view.runner.pads and answers_as_before(twin, 1)
            return replace(twin, info=twin.info.updated(batch_independent=paddable))
    return view


@cache
def _keep_freed_memory() -> None:
    """glibc hands large freed blocks back to the system, so each pass would fault its pages in anew. It raises the
    size that counts as large to that of the last such block, up to 32 MiB (mallopt(3)); this frees one."""
    torch.empty(31 << 20, dtype=torch.uint8)


def _plain(module: nn.Module | None, kind: type[nn.Module], *, watched: bool = False) -> bool:
    """Whether `module` is a `kind` and nothing more: no subclass, replaced `forward` or hook.

    If `watched`, it may have hooks on its output.
    """
    if module is None or type(module) is not kind or "forward" in vars(module):
        return False
    return not ((module._forward_hooks and not watched) or module._forward_pre_hooks or module._backward_hooks)


def _survey(view: View, model: nn.Module, sample: Tensor) -> tuple[Tensor, list[tuple[Any, Any]], int]:
    """Run the model once. Return its scores, each convolution that feeds a batch norm, and the largest activation."""
    outputs: list[tuple[nn.Module, Tensor]] = []
    pairs, calls = [], Counter[nn.Module]()

    def note(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls[module] += 1
        if isinstance(module, nn.BatchNorm2d) and outputs and outputs[-1][1] is inputs[0] and not inputs[0]._version:
            pairs.append((outputs[-1][0], module))
        outputs.append((module, output))

    with ExitStack() as hooks, seeded_torch(0, sample.device):
        for module in model.modules():
            if isinstance(module, nn.Conv2d | nn.Linear | nn.BatchNorm2d):
                hooks.enter_context(module.register_forward_hook(note))
        scores = view.scores(sample)
    largest = max(tensor.numel() for tensor in [sample, *(output for _, output in outputs)]) // len(sample)
    return scores, [(conv, norm) for conv, norm in pairs if calls[conv] == calls[norm] == 1], largest


def _rebuild(model: nn.Module, pairs: list[tuple[Any, Any]], sample: Tensor) -> None:
    replacements: dict[nn.Module | None, nn.Module] = {}
    for conv, norm in pairs:
        if (
            _plain(conv, nn.Conv2d)
            and _plain(norm, nn.BatchNorm2d)
            and not norm.training
            and norm.running_var is not None
        ):
            conv._parameters["weight"], conv._parameters["bias"] = nn.utils.fuse_conv_bn_weights(
                conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            )
            replacements[norm] = nn.Identity()
    for module in model.modules():
        if isinstance(module, nn.Conv2d) and (weight := module._parameters.get("weight")) is not None:
            module._parameters["weight"] = channels_last(weight)  # type: ignore[assignment]
            if sample.device.type == "cpu" and _plain(module, nn.Conv2d, watched=True) and FirstConv.suits(module):
                replacements[module] = FirstConv(module)
    for module in list(model.modules()):
        children = module._modules
        children.update({name: replacements[child] for name, child in children.items() if child in replacements})
        if type(module) is nn.Sequential:
            _streamline(children)
    for module in model.modules() if sample.device.type == "cpu" else ():
        if isinstance(module, nn.Linear | nn.Conv2d) and _plain(
            module, nn.Linear if isinstance(module, nn.Linear) else nn.Conv2d, watched=True
        ):
            pack(module)


def _streamline(children: dict[str, Any]) -> None:
    """Pool before the ReLU, which is the same function on fewer values, and rectify a convolution's output in place."""
    names = [name for name, child in children.items() if not _plain(child, nn.Identity)]
    for first, second in pairwise(names):
        if _plain(children[first], nn.ReLU) and _plain(children[second], nn.MaxPool2d):
            children[first], children[second] = children[second], nn.ReLU()
    for first, second in pairwise(names):
        if (_plain(children[first], nn.Conv2d) or _plain(children[first], FirstConv)) and _plain(
            children[second], nn.ReLU
        ):
            children[second] = nn.ReLU(inplace=True)
        if _plain(children[first], nn.Flatten) and (children[first].start_dim, children[first].end_dim) == (1, -1):
            children[first] = _Flatten()


class _Flatten(nn.Module):
    """Hands its gradient back with the channels last. In the other layout it would slow every layer below."""

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 4 and x.requires_grad:
            x.register_hook(channels_last)
        return x.flatten(1)


class _Reshaping(nn.Module):
    """Runs a model that flattens with `view`, which fails on channels-last tensors, as if it said `reshape`."""

    class Mode(TorchFunctionMode):
        def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
            shaping = func is Tensor.view and len(args) > 1 and not isinstance(args[1], torch.dtype)
            return (Tensor.reshape if shaping else func)(*args, **(kwargs or {}))

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        with self.Mode():
            return self.model(x)

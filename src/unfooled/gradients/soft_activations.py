"""A backward pass that sees past inactive and saturated units. The forward pass, and so every answer, is unchanged.

A unit on a flat part of its activation gives no gradient, although a change within the threat would move it off that
part. Adversarial training on MNIST-like images leaves most units like that. Here the slope of every elementwise
nonlinearity f is the central difference (f(z + w) - f(z - w)) / 2w, and an attack lets the width w fall to 0.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from unfooled.gradients.elementwise import INPUT, MOST_OPERATIONS, Chain, Kind, classify
from unfooled.runtime.view import View

CALIBRATION_IMAGES = 24
NARROWEST = 0.02  # below this width, rounding would spoil the difference, and the true slope is used
Site = tuple[int, torch.Size]  # which of a forward pass's activations, and its shape for one image


class _SoftSlope(torch.autograd.Function):
    """The result of `compute()`, which is `chain(z)` and may overwrite `target`, with a soft slope.

    The slope is worked out only if a gradient arrives, which it does not for the inner parts of a longer chain.
    With no `chain`, the function is max(z, 0), whose soft slope has a closed form.
    """

    @staticmethod
    def forward(
        ctx: Any, z: Tensor, target: Tensor | None, compute: Callable[[], Tensor], chain: Chain | None, width: Tensor
    ) -> Tensor:
        ctx.save_for_backward(z.data)  # without autograd's version check, since the model is free to overwrite it later
        ctx.chain, ctx.width = chain, width
        ctx.set_materialize_grads(False)
        if target is not None:
            ctx.mark_dirty(target)
        return compute()

    @staticmethod
    def backward(ctx: Any, error: Tensor | None) -> tuple[Tensor | None, ...]:
        if error is None:
            return None, None, None, None, None
        (z,), width = ctx.saved_tensors, ctx.width
        if ctx.chain is None:
            return F.hardsigmoid(z * (3 / width), inplace=True).mul_(error), None, None, None, None
        rise = ctx.chain(z + width).sub_(ctx.chain(z - width))
        return rise.mul_(0.5 / width).mul_(error), None, None, None, None


@dataclass(frozen=True)
class _Link:
    """A tensor's `value` is `chain(root)`, for as long as neither is changed in place."""

    value: Tensor
    root: Tensor
    chain: Chain
    versions: tuple[int, int]

    @property
    def holds(self) -> bool:
        return self.versions == (self.value._version, self.root._version)


class SoftActivations(TorchFunctionMode):
    """`model` with soft slopes.

    `width` is w, in standard deviations of each unit's input, which `calibrate` measures. At 0 the slopes are true.
    """

    def __init__(self, model: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self.width = model, 0.0
        self.deviations: dict[Site, Tensor] = {}
        self._moments: dict[Site, tuple[int, Tensor, Tensor]] | None = None  # while calibrating
        self._kinds: dict[Hashable, tuple[Kind, bool, int]] = {}  # by signature, with a number that stands for it
        self._links: dict[int, _Link] = {}  # by the tensor's id, within one forward pass
        self._sites: dict[int, tuple[int, Tensor]] = {}  # likewise; holding the tensor keeps its id from being reused

    def calibrate(self, images: Tensor, generator: torch.Generator, run: Callable[[Tensor], object]) -> None:
        """Measure how much each unit's input varies, on `images` with a quarter of their pixels replaced by noise.

        The noise reaches units that are constant on clean images. `run` must pass its argument through this module,
        with a gradient, in batches of any size.
        """
        x = images[torch.arange(CALIBRATION_IMAGES, device=images.device) % len(images)]
        noise, chance = torch.rand(2, *x.shape, generator=generator, device=x.device, dtype=x.dtype)
        self._moments, self.width = {}, 1.0
        try:
            run(torch.where(chance < 0.25, noise, x))
        finally:
            moments, self._moments, self.width = self._moments, None, 0.0
        for site, (count, total, squares) in moments.items():
            deviation = (squares / count - (total / count).square()).nan_to_num(0, 0, 0).clamp_min(0).sqrt()
            self.deviations[site] = deviation.clamp_min(torch.where(deviation.any(), 0.01 * deviation.mean(), 1))

    def __call__(self, x: Tensor) -> Tensor:
        if self.width < NARROWEST or not x.requires_grad:
            return self.model(x)
        try:
            with self:
                return self.model(x)
        finally:
            self._links.clear()
            self._sites.clear()

    def _widths(self, root: Tensor) -> Tensor:
        number, _ = self._sites.setdefault(id(root), (len(self._sites), root))
        z, site = root.detach(), (number, root.shape[1:])
        if self._moments is not None:
            count, total, squares = self._moments.get(site, (0, 0, 0))
            total, squares = total + z.float().sum(0, True), squares + z.float().square().sum(0, True)
            self._moments[site] = count + len(z), total, squares
        if site not in self.deviations:  # the model has taken another path, or its batch is not the first axis
            return self.width * z.std(correction=0).nan_to_num(1).clamp_min(1e-4)
        # In the layout of `z`, since arithmetic on tensors of two layouts is several times slower.
        return torch.empty_like(z[:1]).copy_(self.deviations[site]).mul_(self.width)

    def _source(self, argument: Any) -> tuple[Tensor, Chain] | None:
        """The tensor that `argument` is an elementwise function of, and that function; None for a constant."""
        if not isinstance(argument, Tensor):
            return None
        if (link := self._links.get(id(argument))) and link.holds and link.chain.length < MOST_OPERATIONS:
            return link.root, link.chain
        return (argument, INPUT) if argument.grad_fn is not None and argument.ndim > 1 else None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        sources = [self._source(each) for each in args]
        roots = [source[0] for source in sources if source]
        if not roots or any(root is not roots[0] for root in roots) or not torch.is_grad_enabled():
            return func(*args, **kwargs)
        if any(isinstance(each, Tensor) for each in kwargs.values()):
            return func(*args, **kwargs)
        root, arguments = roots[0], tuple(s[1] if s else each for s, each in zip(sources, args, strict=True))
        signature = func, root.shape[1:], root.dtype, *map(_describe, (*arguments, *kwargs.values())), *kwargs
        length = 1 + sum(each.length for each in arguments if isinstance(each, Chain))
        chain = Chain(func, arguments, tuple(kwargs.items()))
        if signature not in self._kinds:
            self._kinds[signature] = *classify(chain, root), len(self._kinds)
        kind, in_place, number = self._kinds[signature]
        scaled_by_channel = kind is Kind.AFFINE and any(isinstance(a, Tensor) and a.numel() > 1 for a in arguments)
        if kind is Kind.NOT_ELEMENTWISE or scaled_by_channel:
            return func(*args, **kwargs)
        chain = replace(chain, signature=number, length=length, in_place=in_place)
        if in_place and args[0] is root:
            root = root.clone()
        if kind in (Kind.ACTIVATION, Kind.RECTIFIER):
            target, general = args[0] if in_place else None, chain if kind is Kind.ACTIVATION else None
            result = _SoftSlope.apply(root, target, lambda: func(*args, **kwargs), general, self._widths(root))
        else:
            result = func(*args, **kwargs)
        # Slicing a batch may have passed for the identity, when it kept all the rows.
        if (in_place or result is not args[0]) and result.shape == root.shape:
            self._links[id(result)] = _Link(result, root, chain, (result._version, root._version))
        return result


def _describe(argument: Any) -> Hashable:
    if isinstance(argument, Chain):
        return Chain, argument.signature
    if isinstance(argument, Tensor):
        return argument.shape
    return argument if isinstance(argument, int | float | str | torch.dtype | None) else type(argument).__name__


def softened(view: View, images: Tensor, generator: torch.Generator) -> View:
    """`view` with soft activations that are calibrated on `images`."""
    soft = SoftActivations(view.model)
    view = replace(view, model=soft)
    soft.calibrate(images, generator, lambda x: view.gradient(x, lambda scores: scores[:, 0]))
    return view

"""Recovering a usable gradient from a model that hides it, by watching each operation as the model runs.

The model only ever holds detached tensors. For each of them the tracer keeps a twin that shares its memory and has a
gradient, and it runs every operation on the twins. So `detach`, `no_grad`, hooks and custom backward passes have
nothing to act on, wherever in `forward` they stand. Steps that have no gradient of their own get a stand-in.
Nothing is recorded ahead, so any batch size and any control flow work.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from unfooled.gradients.fitting import RESEMBLANCE, StandIn, fit_stand_in
from unfooled.gradients.soft_choices import CASTS, COMPARISONS
from unfooled.gradients.stand_ins import regress, with_gradient_of
from unfooled.runtime.failures import ModelError, model_may_fail
from unfooled.runtime.fixed_batches import in_batches_of
from unfooled.runtime.outputs import scores_of
from unfooled.runtime.seeding import seeded

STEPS = {"round", "floor", "ceil", "trunc", "fix", "sign", "sgn", "heaviside", "floor_divide", "floordiv"}
RIPPLES = {"sin", "cos", "frac", "fmod", "remainder", "mod"}
SQUASHES = {"sigmoid", "tanh", "erf"}
EXITS = {"numpy", "array", "tolist", "dlpack"}
UNTRACED = {"set", "requires_grad", "backward", "item", "repr", "format", "retain_grad", *EXITS}
MOST_FITS = 5  # tensors from outside PyTorch for which a stand-in is tried

Key = tuple[int, torch.Size, tuple[int, ...], torch.dtype]
Site = tuple[int, torch.Size]  # how many steps outside PyTorch came before one, and the shape that it gives an image
StandIns = dict[Site, StandIn]


def _key(tensor: Tensor) -> Key:
    with torch._C.DisableTorchFunction():  # or another mode would watch these four calls too
        return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


class _Arrival(BaseException):
    """Ends a pass at a tensor that `came` from outside PyTorch. A model's own `except Exception` must not catch it."""

    def __init__(self, site: Site, left: Tensor, came: Tensor) -> None:
        self.site, self.left, self.came = site, left, came


def learn_stand_ins(model: Callable[[Tensor], Any], images: Tensor, batch_size: int, most_queries: float) -> StandIns:
    """A stand-in for each step that `model` takes outside PyTorch, where one can be learned from so many queries."""
    traced, size, wanted = Traced(model, {}), min(batch_size, len(images)), 1
    generator = torch.Generator(images.device).manual_seed(1)

    def arrival(x: Tensor) -> _Arrival | None:
        """The `wanted` one of the tensors that have no twin yet. A random model makes the same draws every time."""
        try:
            with (
                seeded(0, x.device),
                torch.enable_grad(),
                _Tracer(traced, x.detach().requires_grad_().clone(), wanted) as tracer,
            ):
                model(tracer.made[0].detach())
        except _Arrival as found:
            return found
        return None

    def observe(first: _Arrival, x: Tensor) -> tuple[Tensor, Tensor]:
        def both(batch: Tensor) -> Tensor:
            found = arrival(batch)
            if found is None or found.site != first.site:
                raise ModelError("The model took another path.")
            return torch.cat([each.reshape(size, -1).to(x) for each in (found.left, found.came)], 1)

        left, came = in_batches_of(size, both, x).split([first.left[0].numel(), first.came[0].numel()], 1)
        return left.reshape(-1, *first.left.shape[1:]), came.reshape(-1, *first.came.shape[1:])

    for _ in range(MOST_FITS):
        first, stand_in = None, None
        with model_may_fail():
            if first := arrival(images[:size]):
                stand_in = fit_stand_in(partial(observe, first), images, generator, most_queries / MOST_FITS)
        if first is None:
            break
        if stand_in:
            traced.stand_ins[first.site] = stand_in
        else:
            wanted += 1
    return traced.stand_ins


class Traced:
    """`model` with its gradient recovered. `causes` gathers, in plain words, the obstacles that were met.

    With `taps`, the result is the mean of those tensors in the shape of the scores, counted in the order they were
    made: an early one is the logits from before a softmax, or a member of an ensemble. `mend` drops NaN gradients
    where they arise.
    """

    def __init__(
        self, model: Callable[[Tensor], Any], stand_ins: StandIns, *, taps: Sequence[int] = (), mend: bool = False
    ) -> None:
        self.model, self.stand_ins, self.taps, self.mend = model, stand_ins, taps, mend
        self.causes: dict[str, None] = {}

    def all_scores(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The scores, and every tensor of their shape that was made on the way. One logit can stand for two."""
        tracer, held = _Tracer(self, x), x.detach()
        with tracer:
            output = scores_of(self.model(held), len(x))
        scores = tracer.twin(output)
        single = {(len(x),), (len(x), 1)} if scores.shape[1] == 2 else set()
        alike = (twin for twin in tracer.made if twin.shape == scores.shape or twin.shape in single)
        return scores, [
            z if z.shape == scores.shape else torch.stack([-z.flatten(), z.flatten()], 1) / 2 for z in alike
        ]

    def __call__(self, x: Tensor) -> Tensor:
        if x.requires_grad:
            scores, earlier = self.all_scores(x)
        elif not self.taps:
            return self.model(x)
        else:
            with torch.enable_grad():
                scores, earlier = self.all_scores(x.detach().requires_grad_().clone())
        tapped = [earlier[tap].to(scores.dtype) for tap in self.taps if tap < len(earlier)]
        scores = torch.stack(tapped).mean(0) if tapped else scores
        # On some batch the trace may lose its way. That is a gradient of zero, and no reason to end an attack.
        return scores + 0 * x.flatten(1)[:, :1] if x.requires_grad and not scores.requires_grad else scores


class _Tracer(TorchFunctionMode):
    """One pass. It is ended at the `wanted` one of the tensors from outside that have no stand-in, if that is given."""

    def __init__(self, owner: Traced, x: Tensor, wanted: int = 0) -> None:
        super().__init__()
        self.wanted, self.left = wanted, x  # the last tensor whose values left
        self.strangers: dict[Key, Tensor] = {}
        self.owner, self.count = owner, len(x)
        self.twins: dict[Key, Tensor] = {_key(x): x}
        self.made, self.reconnected = [x], 0
        self.comparisons: dict[Key, tuple[Tensor, Tensor]] = {}  # each result, and the difference that was compared
        self.exit: str | None = None  # how values last left floating-point PyTorch

    def twin(self, tensor: Tensor) -> Tensor:
        if tensor.layout != torch.strided or not tensor.is_floating_point():
            return tensor
        twin = self.twins.get(_key(tensor))
        if twin is None and self.exit and tensor.ndim > 1 and len(tensor) == self.count and not tensor.requires_grad:
            with torch.enable_grad():
                twin = self._reconnect(tensor)
        return tensor if twin is None else twin

    def _twins_in(self, argument: Any, traced: list[Tensor]) -> Any:
        """`argument` with each tensor replaced by its twin. Those that have one are added to `traced`."""
        if type(argument) in (tuple, list):
            return type(argument)([self._twins_in(each, traced) for each in argument])
        if not isinstance(argument, Tensor):
            return argument
        twin = self.twin(argument)
        if twin.requires_grad and (twin is not argument or self.twins.get(_key(twin)) is twin):
            traced.append(twin)
        return twin

    def _keep(self, twin: Tensor) -> Tensor:
        """Remember `twin`, and return what the model may hold of it."""
        if not twin.requires_grad:
            return twin
        if self.twins.get(_key(twin)) is not twin:
            self.made.append(twin)
        self.twins[_key(twin)] = twin
        if self.owner.mend and twin.grad_fn is not None:
            twin.grad_fn.register_hook(lambda errors, _: tree_map_only(Tensor, lambda e: e.nan_to_num(0, 0, 0), errors))
        return twin.detach()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, full_name = kwargs or {}, getattr(func, "__name__", "")
        full_name = full_name.partition(".")[0]  # an exported graph's operators are named like "round.default"
        name = full_name.strip("_")
        if name in CASTS and args and isinstance(args[0], Tensor) and _key(args[0]) in self.comparisons:
            return self._threshold(func(*args, **kwargs), self.comparisons[_key(args[0])][1])
        traced: list[Tensor] = []
        twin_args, twin_kwargs = self._twins_in(args, traced), {k: self._twins_in(v, traced) for k, v in kwargs.items()}
        if name in EXITS and (traced or self.exit):
            self._leave("a step outside PyTorch, such as JPEG or NumPy code", traced[0] if traced else None)
        if not traced or name in UNTRACED:
            return func(*args, **kwargs)
        if name == "register_hook":
            self.owner.causes["a hook on the gradient"] = None
            return torch.empty(0, requires_grad=True).register_hook(lambda _: None)
        if name == "detach" or getattr(getattr(func, "__self__", None), "__name__", "") == "data":
            self.owner.causes["detach"] = None
            return args[0].detach()
        if name == "grad":  # the model differentiates by itself, and must not use up our graph
            twin_kwargs["retain_graph"] = True
        hidden = not torch.is_grad_enabled()
        with torch.enable_grad():
            if name in STEPS or name in RIPPLES or kwargs.get("rounding_mode") or self._saturates(name, traced[0]):
                return self._replace(name, func, args, kwargs, traced[0], full_name == f"{name}_")
            result = func(*twin_args, **twin_kwargs)
            if isinstance(result, Tensor) and not result.is_floating_point():
                self._note_exit(name, result, twin_args)
            elif hidden and isinstance(result, Tensor) and result.requires_grad:
                self.owner.causes["no_grad"] = None
        return self._keep(result) if isinstance(result, Tensor) else tree_map_only(Tensor, self._keep, result)

    def _note_exit(self, name: str, result: Tensor, operands: Any) -> None:
        if name in COMPARISONS and len(operands) == 2:
            self.comparisons[_key(result)] = result, COMPARISONS[name] * (operands[0] - operands[1])
        elif result.dtype != torch.bool and result.shape == getattr(operands[0], "shape", None):
            self._leave("rounding to integers", operands[0])

    @staticmethod
    def _saturates(name: str, z: Tensor) -> bool:
        return name in SQUASHES and bool((z.detach().abs() > 6).float().mean() > 0.5)

    def _replace(
        self, name: str, func: Callable[..., Any], args: Any, kwargs: Any, z: Tensor, in_place: bool
    ) -> Tensor:
        """Run a step whose own gradient is of no use, and give it its trend: none for a ripple, a slope for a stair."""
        with torch.no_grad():
            value = func(args[0].clone() if in_place else args[0], *args[1:], **kwargs)
        if name in RIPPLES:
            self.owner.causes[f"a rapid ripple ({name})"] = None
            result = with_gradient_of(value, 0 * z)
        else:
            self.owner.causes[f"a saturated {name}" if name in SQUASHES else f"rounding ({name})"] = None
            result = with_gradient_of(value, z * regress(z.expand_as(value), value)[0])
        return self._keep(z.copy_(result) if in_place else result)

    def _threshold(self, value: Any, difference: Tensor) -> Any:
        if not (isinstance(value, Tensor) and value.is_floating_point()):
            return value
        self.owner.causes["a hard threshold"] = None
        with torch.enable_grad():
            width = difference.detach().std().nan_to_num(1).clamp_min(1e-12) / 5
            return self._keep(with_gradient_of(value, (difference / width).sigmoid()))

    def _reconnect(self, tensor: Tensor) -> Tensor | None:
        """A tensor has come from outside. If a stand-in was learned for the step that made it, that gives its twin."""
        site = self.reconnected, tensor.shape[1:]
        if (stand_in := self.owner.stand_ins.get(site)) is None:
            self.strangers.setdefault(_key(tensor), tensor)
            if len(self.strangers) == self.wanted:
                raise _Arrival(site, self.left.detach(), tensor)
            return None
        fitted = stand_in(self.made[0], self.left)
        if len(tensor) > 1 and regress(fitted, tensor)[1] < RESEMBLANCE / 2:
            return None
        self.owner.causes[str(self.exit)], self.reconnected = None, self.reconnected + 1
        twin = with_gradient_of(tensor, fitted.to(tensor))
        self._keep(twin)
        self.twins[_key(tensor)] = twin
        self.made.append(tensor)  # its address is a key now, so it must not be freed
        return twin

    def _leave(self, how: str, operand: Tensor | None) -> None:
        """Note that values leave PyTorch's floats. Where one image leaves at a time, the whole batch is taken to."""
        self.exit = how
        if operand is not None:
            batches = (
                t for t in (operand, *reversed(self.made)) if t.requires_grad and t.ndim > 1 and len(t) == self.count
            )
            self.left = next(batches)

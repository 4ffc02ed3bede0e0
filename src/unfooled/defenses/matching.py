"""Moving images toward the polynomial kernel matrices of other images (Dean and Sarkar 2022, 4.2.1)."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from unfooled.defenses import kernels
from unfooled.errors import InputError, choose, require_count, require_size
from unfooled.runtime.copying import shallow_copy
from unfooled.runtime.cuda_graphs import CudaGraph
from unfooled.runtime.optimizing import optimized
from unfooled.runtime.view import View
from unfooled.threats import L1
from unfooled.threats.geometry import per_image

Matrices = dict[str, Tensor]  # for each layer, the summary of each image's kernel matrix
TOLERANCE = 0.01  # relative, between the matrices of the network and of its optimised copy


@dataclass(frozen=True)
class Transformation:
    """The settings of the vote's RMSprop steps. `KernelVote` describes each of them."""

    layers: tuple[str, ...]
    e: float
    d: int
    c1: float
    c2: float
    steps: int
    learning_rate: float
    rho: float
    rho_is: str

    def __post_init__(self) -> None:
        if not self.layers:
            raise InputError("The vote needs at least one layer.")
        require_size("e", self.e, zero=True)
        require_count("d", self.d, most=8)
        require_size("c1", self.c1, zero=True)
        require_size("c2", self.c2, zero=True, most=1)
        require_count("steps", self.steps, 0, most=1000)
        require_size("learning_rate", self.learning_rate)
        require_size("rho", self.rho, zero=True, most=0.999)
        choose("rho_is", self.rho_is, dict.fromkeys(("decay", "momentum")))

    def confine(self, x: Tensor, origin: Tensor) -> Tensor:
        """The nearest point that is within c1 in L1 and c2 in L∞ of `origin`, and in [0, 1].

        If `x` has a gradient, so has the result. A free pixel follows `x`, less the mean move if the L1 limit binds.
        """
        nearest = L1(self.c1).project(x.detach(), origin.detach(), cap=self.c2)
        if not x.requires_grad:
            return nearest
        total, rounding = partial(torch.sum, dim=(1, 2, 3), keepdim=True), 16 * torch.finfo(x.dtype).eps
        change, inside = nearest - origin.detach(), (nearest > rounding) & (nearest < 1 - rounding)
        signs = change.sign() * (inside & (change.abs() < self.c2 - rounding))
        binds = total(change.abs()) > self.c1 * (1 - rounding**0.5)
        moved = (x - origin) * signs.abs() - ~inside * origin
        linear = origin + moved - binds * signs * total(change.sign() * moved) / total(signs.abs()).clamp_min(1)
        return nearest + (linear - linear.detach())


@contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Compute with gradients and in full precision, whatever the caller has set, and unseen by the audit's tracer."""
    with torch._C.DisableTorchFunction(), torch.inference_mode(False), torch.autocast(device.type, enabled=False):
        yield


class _DeepestLayerError(Exception):
    """Ends a forward pass that has been through all the chosen layers."""


class Matcher:
    """Computes kernel matrices, and moves images toward them, on a private copy of `net` in eval mode.

    The copy is optimised for speed if it then gives the same scores and matrices on the images `sample`.
    """

    def __init__(self, net: nn.Module, settings: Transformation, sample: Tensor) -> None:
        self.settings = settings
        self._visit: Callable[[str, Tensor], None] | None = None
        self._remaining: set[str] = set()
        copy = shallow_copy(net, {}).eval()
        for module in copy.modules():  # autograd refuses tensors that were made in inference mode
            stores: tuple[dict[str, Any], ...] = module._parameters, module._buffers
            for store in stores:
                store.update({name: t.clone() for name, t in store.items() if t is not None and t.is_inference()})
        layers = {name: m for name, m in copy.named_modules() if name and not isinstance(m, torch.jit.ScriptModule)}
        for name in settings.layers:
            choose("layer", name, layers).register_forward_hook(partial(self._on_output, name))
        self.view = plain = View.of(copy, sample, None)
        expected = self.matrices(sample)
        self.view = optimized(plain, sample)  # which compares only the scores
        found = self.matrices(sample)
        if not all((found[name] - each).norm() <= TOLERANCE * each.norm() for name, each in expected.items()):
            self.view = plain
        self.graph = CudaGraph(net) if sample.is_cuda else None

    def _on_output(self, name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        if self._visit is None or name not in self._remaining:  # a module that runs twice counts the first time
            return
        if not isinstance(output, Tensor) or output.ndim < 2:
            raise InputError(f"The layer {name!r} gives {type(output).__name__}, not feature maps.")
        self._remaining.remove(name)
        self._visit(name, output)
        if not self._remaining:
            raise _DeepestLayerError

    def _run_layers(self, x: Tensor, visit: Callable[[str, Tensor], None]) -> None:
        """Run the network as far as the deepest chosen layer, and show each one's output to `visit`."""
        self._visit, self._remaining = visit, set(self.settings.layers)
        try:
            with suppress(_DeepestLayerError):
                self.view.run(x)
                raise InputError(f"The layer {min(self._remaining)!r} never runs, so it has no feature maps.")
        finally:
            self._visit = None

    def matrices(self, images: Tensor) -> Matrices:
        """Each image's kernel matrix at each chosen layer, as a summary."""
        found: Matrices = {}

        def visit(start: int, name: str, output: Tensor) -> None:
            summary = kernels.summary_of(kernels.maps_of(output))
            if not start:
                found[name] = summary.new_empty(len(images), *summary.shape[1:])
            found[name][start : start + len(summary)] = summary

        with torch.no_grad():
            for start in range(0, len(images), size := self.view.batch_size):
                self._run_layers(images[start : start + size], partial(visit, start))
        return found

    def _gradient(self, x: Tensor, targets: Matrices, scale: Tensor) -> Tensor:
        """The gradient of the summed squared differences from the `targets`, up to a factor for each image.

        If `x` has a gradient, so has the result.
        """
        edges, errors, e, d, unrolled = [], [], self.settings.e, self.settings.d, x.requires_grad

        def visit(name: str, output: Tensor) -> None:
            if output.requires_grad:
                edges.append(get_gradient_edge(output))  # an in-place ReLU would change `output`, but not this
                maps = kernels.maps_of(output.clone() if unrolled else output.detach())
                error = kernels.distance_gradient(maps, targets[name], scale, e, d)
                errors.append(error.reshape(output.shape).to(output.dtype))

        self._run_layers(leaf := x if unrolled else x.detach().requires_grad_(), visit)
        if not edges:
            raise InputError("No gradient leads from the chosen layers to the image, so the vote can't transform it.")
        return torch.autograd.grad(edges, leaf, errors, create_graph=unrolled)[0]

    def transform(self, origin: Tensor, noise: Tensor, targets: Matrices) -> Tensor:
        """RMSprop on one batch, from `origin` plus `noise`, which is in [-1, 1], toward `targets`."""
        columns, count = (origin, noise, *(targets[name] for name in self.settings.layers)), len(origin)
        if self.graph is None:
            return self._transform(*columns)
        unit = max(32, 2 ** count.bit_length() // 4)  # pad to a few sizes, since each needs its own graph
        size = max(count, min(-(-count // unit) * unit, self.view.batch_size))
        rows = torch.arange(size, device=origin.device).clamp_max_(count - 1)
        padded = [column[rows] for column in columns]
        if 2 * size > self.view.batch_size:  # a graph would gain little, and hold much memory
            return self._transform(*padded)[:count]
        return self.graph(self._transform, *padded)[:count].clone()

    def backward(self, origin: Tensor, noise: Tensor, targets: Matrices, gradient: Tensor) -> Tensor:
        """Turn a `gradient` for the result of `transform` into one for `origin`, through all the steps."""
        with torch.enable_grad():
            matrices, origin = (targets[name] for name in self.settings.layers), origin.detach().requires_grad_()
            copies = self._transform(origin, noise, *matrices)
            return torch.autograd.grad(copies, origin, gradient)[0].nan_to_num(0, 0, 0)

    def _transform(self, origin: Tensor, noise: Tensor, *matrices: Tensor) -> Tensor:
        settings, targets = self.settings, dict(zip(self.settings.layers, matrices, strict=True))
        decay, momentum = (settings.rho, 0) if settings.rho_is == "decay" else (0.99, settings.rho)
        # RMSprop ignores the scale of the loss, so the kernels are brought to about 1, where no power overflows.
        largest = torch.stack([kernels.largest_entry(matrix) for matrix in matrices]).amax(0) + settings.e
        scale = 1 / per_image(largest.clamp_min(1e-6), matrices[0])
        x = torch.add(origin, noise, alpha=settings.c2).clamp_(0, 1)
        square, velocity = torch.zeros_like(x), torch.zeros_like(x)
        for _ in range(settings.steps):
            gradient = self._gradient(x, targets, scale).nan_to_num(0, 0, 0).contiguous()
            square = square.lerp(gradient.square(), 1 - decay)
            velocity = torch.addcdiv(momentum * velocity, gradient, (square + 1e-36).sqrt())
            x = settings.confine(x.sub(velocity, alpha=settings.learning_rate), origin)
        return x if settings.steps else settings.confine(x, origin)

    def losses(self, images: Tensor, samples: Tensor) -> dict[str, Tensor]:
        """Each layer's summed squared difference, in float64: the paper's equation 9."""
        ours, theirs = self.matrices(images), self.matrices(samples)
        return {name: kernels.distance(ours[name], theirs[name], self.settings.e, self.settings.d) for name in ours}

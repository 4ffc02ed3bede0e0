"""Moving images toward the polynomial kernel matrices of other images (Dean and Sarkar 2022, 4.2.1)."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from unfooled.defenses.baselines import median
from unfooled.errors import InputError, choose, require_count, require_size
from unfooled.runtime.copying import shallow_copy
from unfooled.runtime.cuda_graphs import CudaGraph
from unfooled.runtime.devices import place
from unfooled.runtime.inputs import as_images, gathered, require_classes
from unfooled.runtime.optimizing import optimized
from unfooled.runtime.prediction import predict
from unfooled.runtime.seeding import derive_seed
from unfooled.runtime.view import View
from unfooled.threats import L1
from unfooled.threats.geometry import per_image

Matrices = dict[str, Tensor]  # for each layer, V Vᵀ + e of each image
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
        """The nearest point that is within c1 in L1 and c2 in L∞ of `origin`, and in [0, 1]."""
        return L1(self.c1).project(x, origin, cap=self.c2)


def stages(net: nn.Module, images: Any) -> list[str]:
    """List a network's main layers that give feature maps. They are the kernel vote's default `layers`.

    The list starts with the outermost modules that give feature maps. If there are fewer than three, each is replaced
    by such modules inside it, and so on.

    Args:
        net: A convolutional network.
        images: A batch of images that it takes. Only the first is run.

    Returns:
        The layers' names in `net.named_modules()`, in the order in which they run.

    Raises:
        InputError: No layer gives feature maps.
    """
    found: dict[str, nn.Module] = {}

    def note(name: str, module: nn.Module, _inputs: Any, output: Any) -> None:
        is_map = isinstance(output, Tensor) and output.ndim == 4 and output.shape[2:].numel() > 1
        if is_map and (found or output.shape[1] != images.shape[1]):  # skip layers that only prepare the image
            found.setdefault(name, module)

    copy = shallow_copy(net, {})
    with ExitStack() as hooks:
        for name, module in list(copy.named_modules())[1:]:
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(partial(note, name)))
        predict(copy, images[:1], seed=0)
    if not found:
        raise InputError("The vote needs a convolutional network: no layer of this one gives feature maps.")
    for depth in range(1 + max(name.count(".") for name in found)):
        shallow = [name for name in found if name.count(".") <= depth]
        names = [name for name in shallow if not any(other.startswith(f"{name}.") for other in shallow)]
        if len(names) >= 3:
            break
    return names


def choose_samples(net: nn.Module, images: Any, labels: Any, each: int, seed: int) -> tuple[Tensor, Tensor]:
    """Up to `each` smoothed images of every class that `net` gets right, chosen at random and sorted by class.

    Only as many images are classified as it takes to find them.
    """
    pixels, labels = gathered(images, labels)
    classes = predict(net, pixels[:1], seed=0).shape[1]
    require_classes(labels := labels.cpu(), classes)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(derive_seed("samples", seed)))
    by_class = order[labels[order].argsort(stable=True)].split(labels.bincount(minlength=classes).tolist())
    samples = []
    for label, candidates in enumerate(by_class):
        correct: list[Tensor] = []
        for rows in candidates.split(2 * each) if len(candidates) else ():
            smooth = median(place(as_images(pixels[rows]), net))
            correct += smooth[predict(net, smooth, seed=0).argmax(1) == label].unbind()
            if len(correct) >= each:
                break
        if not correct:
            names = getattr(net, "class_names", ())
            name = f"{label} ({names[label]})" if label < len(names) and names[label] != str(label) else label
            cause = f"the network gets none of its {len(candidates)} right" if len(candidates) else "there are none"
            needed = f"a correctly classified, smoothed training image of class {name}"
            raise InputError(f"The vote needs {needed}, but {cause}.")
        samples.append(torch.stack(correct[:each]))
    counts = torch.tensor([len(chosen) for chosen in samples], device=samples[0].device)
    return torch.cat(samples), torch.repeat_interleave(counts)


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

    def _gram(self, output: Tensor) -> tuple[Tensor, Tensor]:
        maps = output.detach().reshape(*output.shape[:2], -1).to(torch.promote_types(output.dtype, torch.float32))
        return maps, (maps @ maps.mT).add_(self.settings.e)

    def matrices(self, images: Tensor) -> Matrices:
        """V Vᵀ + e of each image, at each chosen layer."""
        parts: dict[str, list[Tensor]] = {name: [] for name in self.settings.layers}
        with torch.no_grad():
            for batch in images.split(self.view.batch_size):
                self._run_layers(batch, lambda name, output: parts[name].append(self._gram(output)[1]))
        return {name: torch.cat(matrices) for name, matrices in parts.items()}

    def _gradient(self, x: Tensor, goals: Matrices, scale: Tensor) -> Tensor:
        """The gradient of the summed squared differences from the `goals`, up to a constant factor.

        The kernel's derivative is written out, which saves two of autograd's three matrix products.
        """
        edges, errors, d = [], [], self.settings.d

        def visit(name: str, output: Tensor) -> None:
            maps, gram = self._gram(output)
            lower = gram.mul_(scale) ** (d - 1) if d > 1 else None
            error = gram.mul_(scale).sub_(goals[name]) if lower is None else (lower * gram - goals[name]).mul_(lower)
            if output.requires_grad:
                edges.append(get_gradient_edge(output))  # an in-place ReLU would change `output`, but not this
                errors.append((maps.mT @ error).mT.reshape(output.shape).to(output.dtype))

        self._run_layers(leaf := x.detach().requires_grad_(), visit)
        if not edges:
            raise InputError("No gradient leads from the chosen layers to the image, so the vote can't transform it.")
        return torch.autograd.grad(edges, leaf, errors)[0]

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

    def _transform(self, origin: Tensor, noise: Tensor, *matrices: Tensor) -> Tensor:
        settings, targets = self.settings, dict(zip(self.settings.layers, matrices, strict=True))
        decay, momentum = (settings.rho, 0) if settings.rho_is == "decay" else (0.99, settings.rho)
        # RMSprop ignores the scale of the loss, so the kernels are brought to about 1, where no power overflows.
        largest = torch.stack([matrix.abs().amax((1, 2)) for matrix in targets.values()]).amax(0)
        scale = 1 / per_image(largest.clamp_min(1e-6), next(iter(targets.values())))
        goals = {name: (matrix * scale) ** settings.d for name, matrix in targets.items()}
        x = torch.add(origin, noise, alpha=settings.c2).clamp_(0, 1)
        square, velocity = torch.zeros_like(x), torch.zeros_like(x)
        for _ in range(settings.steps):
            gradient = self._gradient(x, goals, scale).nan_to_num(0, 0, 0).contiguous()
            square.lerp_(gradient.square(), 1 - decay)
            velocity.mul_(momentum).addcdiv_(gradient, square.sqrt().add_(1e-18))
            x = settings.confine(x.sub_(velocity, alpha=settings.learning_rate), origin)
        return x if settings.steps else settings.confine(x, origin)

    def losses(self, images: Tensor, samples: Tensor) -> dict[str, Tensor]:
        """Each layer's summed squared difference, in float64: the paper's equation 9."""
        ours, theirs, d = self.matrices(images), self.matrices(samples), self.settings.d
        return {name: (ours[name].double() ** d - theirs[name].double() ** d).square().sum((1, 2)) for name in ours}


def layer_names(layers: str | int | Sequence[str | int]) -> tuple[str, ...]:
    """One name or several, each once. The layers of an `nn.Sequential` may go by their numbers."""
    return tuple(dict.fromkeys(map(str, [layers] if isinstance(layers, str | int) else layers)))

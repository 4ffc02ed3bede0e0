"""A model as an attack runs it: in batches, with its passes counted, and with no weight gradients."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from unfooled.errors import InputError
from unfooled.prediction import default_batch_size, precision_of, run

Loss = Callable[..., Tensor]  # from scores, and per-image arguments, to one value per image, which attacks raise


class NoGradientError(InputError):
    """The model's scores are not connected to its input."""

    def __init__(self) -> None:
        super().__init__(
            "The model gives no gradient with respect to its input: some step detaches it, or leaves PyTorch. "
            "Use Square (scores only) or Boundary (decisions only), bridge the step with via=BPDA(...), "
            "or run uf.audit, which finds a way by itself."
        )


@dataclass
class Passes:
    """Passes through a model, counted in images."""

    forward: int = 0
    backward: int = 0

    @property
    def total(self) -> int:
        return self.forward + self.backward


@dataclass
class View:
    """`exact` says that it answers as the real model does, so that the judge need not look after every step."""

    model: nn.Module | Callable[[Tensor], Tensor]
    batch_size: int
    passes: Passes = field(default_factory=Passes)
    exact: bool = True
    precision: torch.dtype | None = None  # of the images that the model takes
    rounding: float = 3e-5  # how much of their size its scores may differ by, at another batch size
    check: Callable[[int], None] | None = None  # told the number of classes, after the first pass

    @classmethod
    def of(cls, model: nn.Module, sample: Tensor, batch_size: int | None) -> "View":
        """The real model, for images like `sample`."""
        view = cls(model, batch_size or default_batch_size(sample), precision=precision_of(model))
        if view.precision in (torch.float16, torch.bfloat16):
            view.rounding = 2e-2
        elif sample.is_cuda and view.precision != torch.float64:  # TF32 keeps 10 bits; convolutions use it by default
            convolves = any(weight.ndim > 2 for weight in model.parameters())
            if convolves or torch.get_float32_matmul_precision() != "highest":
                view.rounding = 2e-3
        return view

    def showing(self, model: nn.Module | Callable[[Tensor], Tensor], **changes: Any) -> "View":
        """A view of another model, which counts its passes together with this one's."""
        return replace(self, model=model, **changes)

    def run(self, x: Tensor) -> Tensor:
        self.passes.forward += len(x)
        scores = run(self.model, x, self.precision)
        if self.check:
            self.check(scores.shape[1])
            self.check = None
        return scores

    def _batches(self, count: int) -> list[slice]:
        """Equal parts, so that no nearly empty batch is left over."""
        parts = -(-count // self.batch_size)
        return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]

    def scores(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            if len(x) <= self.batch_size:
                return self.run(x).detach()
            return torch.cat([self.run(x[batch]) for batch in self._batches(len(x))])

    def gradient(self, x: Tensor, loss: Loss, *arguments: Tensor) -> tuple[Tensor, Tensor]:
        """The scores, and the gradient of each image's loss, from one forward and one backward pass."""
        if len(x) > self.batch_size:
            parts = [self.gradient(x[b], loss, *(each[b] for each in arguments)) for b in self._batches(len(x))]
            return torch.cat([part[0] for part in parts]), torch.cat([part[1] for part in parts])
        leaf = x.detach().requires_grad_()
        scores = self.run(leaf)
        if not scores.requires_grad:
            raise NoGradientError
        (gradient,) = torch.autograd.grad(loss(scores, *arguments).sum(), leaf, allow_unused=True)
        if gradient is None:
            raise NoGradientError
        self.passes.backward += len(x)
        return scores.detach(), gradient.contiguous()

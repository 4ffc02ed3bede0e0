"""A model as an attack runs it: in batches, with its passes counted, and with no weight gradients."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from unfooled.errors import InputError
from unfooled.runtime.devices import precision_of
from unfooled.runtime.prediction import default_batch_size, run

T = TypeVar("T")
HALF_ROUNDING = 2e-2  # `View.rounding` of a model that computes in 16-bit floats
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
class Room:
    """The most images that the device's memory has been found to hold at once, and the `largest` batch so far."""

    images: float = math.inf
    largest: int = 0


@dataclass
class View:
    """`exact` says that it answers as the real model does, so that the judge need not look after every step."""

    model: nn.Module | Callable[[Tensor], Tensor]
    batch_size: int
    passes: Passes = field(default_factory=Passes)
    room: Room = field(default_factory=Room)
    exact: bool = True
    precision: torch.dtype | None = None  # of the images that the model takes
    rounding: float = 3e-5  # how much of their size its scores may differ by, at another batch size
    padded: bool = False  # fills batches up to a few sizes, since cuDNN plans anew for each size that it meets
    stacks_draws: bool = False  # repeats of an image in one batch are known to be independent draws, and a GPU has room
    check: Callable[[int], None] | None = None  # told the number of classes, after the first pass

    @classmethod
    def of(cls, model: nn.Module, sample: Tensor, batch_size: int | None) -> "View":
        """The real model, for images like `sample`."""
        view = cls(model, batch_size or default_batch_size(sample), precision=precision_of(model))
        if view.precision in (torch.float16, torch.bfloat16):
            view.rounding = HALF_ROUNDING
        elif sample.is_cuda and view.precision != torch.float64:  # TF32 keeps 10 bits; convolutions use it by default
            convolves = any(weight.ndim > 2 for weight in model.parameters())
            if convolves or torch.get_float32_matmul_precision() != "highest":
                view.rounding = 2e-3
        return view

    def showing(self, model: nn.Module | Callable[[Tensor], Tensor], **changes: Any) -> "View":
        """A view of another model, which shares this one's count of passes, and its room."""
        return replace(self, model=model, **changes)

    def run(self, x: Tensor) -> Tensor:
        self.passes.forward += len(x)
        scores = run(self.model, x, self.precision)
        if self.check:
            self.check(scores.shape[1])
            self.check = None
        return scores

    @property
    def fitting_size(self) -> int:
        return int(min(self.batch_size, self.room.images))

    def _run_padded(self, x: Tensor) -> Tensor:
        if not (self.padded and len(x)):
            return self.run(x)
        self.room.largest = size = min(max(self.room.largest, len(x)), self.fitting_size)
        while size >= 2 * len(x) and 16 * size >= self.room.largest and size > 1:
            size //= 2
        filling = x[:1].detach().expand(size - len(x), *x.shape[1:])
        return self.run(torch.cat([x, filling]))[: len(x)]

    def _in_batches(self, work: Callable[..., T], *columns: Tensor) -> list[T]:
        """Equal parts, so that no nearly empty batch is left over. They are halved until they fit in memory."""
        count = columns[0].shape[0]
        while True:
            parts = -(-count // self.fitting_size)
            try:
                if parts <= 1:
                    return [work(*columns)]
                batches = (slice(count * part // parts, count * (part + 1) // parts) for part in range(parts))
                return [work(*(column[batch] for column in columns)) for batch in batches]
            except torch.OutOfMemoryError:
                if count <= parts:
                    raise
                self.room.images = 2 ** ((-(-count // parts)).bit_length() - 2)  # a power of 2, at most half as many

    def scores(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            parts = self._in_batches(self._run_padded, x)
            return parts[0].detach() if len(parts) == 1 else torch.cat(parts)

    def gradient(self, x: Tensor, loss: Loss, *arguments: Tensor) -> tuple[Tensor, Tensor]:
        """The scores, and the gradient of each image's loss, from one forward and one backward pass."""
        parts = self._in_batches(partial(self._gradient, loss), x, *arguments)
        return parts[0] if len(parts) == 1 else (torch.cat([p[0] for p in parts]), torch.cat([p[1] for p in parts]))

    def _gradient(self, loss: Loss, x: Tensor, *arguments: Tensor) -> tuple[Tensor, Tensor]:
        leaf = x.detach().requires_grad_()
        before = self.passes.forward
        scores = self._run_padded(leaf)
        if not scores.requires_grad:
            raise NoGradientError
        (gradient,) = torch.autograd.grad(loss(scores, *arguments).sum(), leaf, allow_unused=True)
        if gradient is None:
            raise NoGradientError
        self.passes.backward += self.passes.forward - before
        return scores.detach(), gradient.contiguous()

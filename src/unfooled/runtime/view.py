"""A model as an attack runs it: in batches, with its passes counted, and with no weight gradients."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from unfooled.errors import InputError
from unfooled.runtime.model_info import ModelInfo
from unfooled.runtime.prediction import default_batch_size, run
from unfooled.runtime.runner import Passes, Runner

Classifier = Callable[[Tensor], Any]  # from images to scores
Loss = Callable[..., Tensor]  # from scores, and per-image arguments, to one value per image, which attacks raise


@dataclass(frozen=True)
class ClosedFormLoss:
    """A loss with its `slope`, the gradient with respect to the scores, which spares autograd a dozen operations."""

    slope: Callable[..., Tensor]
    value: Loss

    def __call__(self, scores: Tensor, *arguments: Tensor) -> Tensor:
        return self.value(scores, *arguments)


class NoGradientError(InputError):
    """The model's scores are not connected to its input."""

    def __init__(self) -> None:
        super().__init__(
            "The model gives no gradient with respect to its input: some step detaches it, or leaves PyTorch. "
            "Use Square (scores only) or Boundary (decisions only), bridge the step with via=BPDA(...), "
            "or run uf.audit, which finds a way by itself."
        )


@dataclass(frozen=True)
class View:
    """A function from images to scores, from which an attack takes its directions.

    Attributes:
        model: The function: the real model, a faster copy of it, or a surrogate.
        info: Its description.
        runner: What batches and counts its passes.
        exact: It answers as the real model does, so the judge need not confirm each step.
        copies: How often it runs the model on each image, which makes its batches smaller.
    """

    model: Classifier
    info: ModelInfo
    runner: Runner
    exact: bool = True
    copies: int = 1

    @classmethod
    def of(cls, model: nn.Module, sample: Tensor, batch_size: int | None = None) -> View:
        """Make the view of a real model.

        Args:
            model: A module from images to scores.
            sample: Images of the size, and on the device, that it will get.
            batch_size: The most images that it sees at once. By default that follows their size.

        Returns:
            A view with a runner of its own.
        """
        runner = Runner(batch_size or default_batch_size(sample), pads=sample.is_cuda)
        return cls(model, ModelInfo.of(model, sample.device), runner)

    @property
    def batch_size(self) -> int:
        """The most images that the view runs at once."""
        return self.runner.fitting_size(self.copies)

    def run(self, x: Tensor) -> Tensor:
        """Run one batch, as it is.

        Args:
            x: Images.

        Returns:
            Their scores, with whatever graph autograd has recorded.
        """
        scores = run(self.model, x, self.info.dtype)
        self.runner.count_forward(scores)
        return scores

    def _run_padded(self, x: Tensor) -> Tensor:
        if not (self.runner.pads and self.info.batch_independent and len(x)):
            return self.run(x)
        filling = x[:1].detach().expand(self.runner.padded_size(len(x), self.copies) - len(x), *x.shape[1:])
        return self.run(torch.cat([x, filling]))[: len(x)]

    def scores(self, x: Tensor) -> Tensor:
        """Classify images, with no gradient.

        Args:
            x: Any number of images.

        Returns:
            A row of scores for each.
        """
        with torch.no_grad():
            parts = self.runner.in_batches(self._run_padded, [x], self.copies)
            return parts[0].detach() if len(parts) == 1 else torch.cat(parts)

    def gradient(self, x: Tensor, loss: Loss, *arguments: Tensor) -> tuple[Tensor, Tensor]:
        """Differentiate a loss, in one forward and one backward pass.

        Args:
            x: Any number of images.
            loss: A function from scores, and `arguments`, to one value for each image.
            *arguments: Tensors with one entry for each image, such as the labels.

        Returns:
            The scores, and the gradient of each image's loss with respect to that image.

        Raises:
            InputError: The scores are not connected to the images.
        """
        parts = self.runner.in_batches(partial(self._gradient, loss), [x, *arguments], self.copies)
        return parts[0] if len(parts) == 1 else (torch.cat([p[0] for p in parts]), torch.cat([p[1] for p in parts]))

    def _gradient(self, loss: Loss, x: Tensor, *arguments: Tensor) -> tuple[Tensor, Tensor]:
        leaf, before = x.detach().requires_grad_(), self.runner.passes.forward
        scores = self._run_padded(leaf)
        if not scores.requires_grad:
            raise NoGradientError
        if isinstance(loss, ClosedFormLoss):
            (gradient,) = torch.autograd.grad(scores, leaf, loss.slope(scores.detach(), *arguments), allow_unused=True)
        else:
            (gradient,) = torch.autograd.grad(loss(scores, *arguments).sum(), leaf, allow_unused=True)
        if gradient is None:
            raise NoGradientError
        self.runner.passes += Passes(backward=self.runner.passes.forward - before)
        return scores.detach(), gradient.contiguous()

"""Linear and Conv layers whose backward pass sends the error through B."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, feedback: Tensor) -> Tensor:
        ctx.save_for_backward(x, feedback)
        # Not a view of a flat product, as F.linear may return: an in-place ReLU must be able to follow.
        return F.linear(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, error: Tensor) -> tuple[Tensor | None, ...]:
        x, feedback = ctx.saved_tensors
        for_input, for_weight, for_bias, _ = ctx.needs_input_grad
        rows = error.reshape(-1, error.shape[-1])
        return (
            error @ feedback if for_input else None,
            rows.T @ x.reshape(-1, x.shape[-1]) if for_weight else None,
            rows.sum(0) if for_bias else None,
            None,
        )


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, feedback: Tensor, geometry: Any) -> Tensor:
        ctx.save_for_backward(x, feedback)
        ctx.geometry = geometry
        return torch.convolution(x, weight, bias, *geometry)

    @staticmethod
    def backward(ctx: Any, error: Tensor) -> tuple[Tensor | None, ...]:
        # The weight gradient does not depend on the weights, so the usual kernel, given B, yields all three.
        x, feedback = ctx.saved_tensors
        wanted = ctx.needs_input_grad[:3]
        return (
            *torch.ops.aten.convolution_backward(error, x, feedback, [len(feedback)], *ctx.geometry, wanted),
            None,
            None,
        )


class FeedbackLayer(nn.Module):
    """Mixed into a converted layer. `feedback` is B, stored in the shape of `weight`."""

    weight: Tensor
    bias: Tensor | None
    feedback: Tensor
    rule: str
    forced = False  # by false_gradients

    def forward(self, x: Tensor) -> Tensor:
        if not ((self.training or self.forced) and torch.is_grad_enabled()):
            return super().forward(x)
        operands = [x, self.weight, self.bias, self.feedback]
        if torch.is_autocast_enabled(x.device.type):
            precision = torch.get_autocast_dtype(x.device.type)
            operands = [None if operand is None else operand.to(precision) for operand in operands]
        return self.through_feedback(*operands)

    def through_feedback(self, *operands: Any) -> Tensor:
        return _Linear.apply(*operands)


class FeedbackConv(FeedbackLayer):
    def through_feedback(self: Any, *operands: Any) -> Tensor:
        x, *weights = operands
        if x.ndim < self.weight.ndim:
            return self.through_feedback(x[None], *weights)[0]
        padding, zeros = self.padding, [0] * len(self.stride)
        if isinstance(padding, str) or self.padding_mode != "zeros":
            mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
            x, padding = F.pad(x, self._reversed_padding_repeated_twice, mode), zeros
        return _Convolution.apply(x, *weights, (self.stride, padding, self.dilation, False, zeros, self.groups))


class FeedbackLinear(FeedbackLayer, nn.Linear):  # type: ignore[misc]
    pass


class FeedbackConv1d(FeedbackConv, nn.Conv1d):
    pass


class FeedbackConv2d(FeedbackConv, nn.Conv2d):
    pass


class FeedbackConv3d(FeedbackConv, nn.Conv3d):
    pass


CONVERTED: dict[type[nn.Module], type[FeedbackLayer]] = {
    nn.Linear: FeedbackLinear,
    nn.Conv1d: FeedbackConv1d,
    nn.Conv2d: FeedbackConv2d,
    nn.Conv3d: FeedbackConv3d,
}

"""Linear and Conv layers whose backward pass follows a feedback rule. Weight gradients keep their usual form."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unfooled.feedback.rules import LAYERWISE, Line, Relay


class _Feedback(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, layer: "FeedbackLayer") -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.layer, ctx.relay = layer, layer.line.relay
        if layer.is_output:
            layer.line.relay = Relay()
        return layer.compute(x, weight, bias).detach()  # not a view, so that an in-place ReLU may follow

    @staticmethod
    def backward(ctx: Any, error: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), layer = ctx.saved_tensors, ctx.layer
        for_input, for_weight, for_bias, _ = ctx.needs_input_grad
        spatial, below = weight.ndim - 2, None
        if layer.is_output:
            ctx.relay.error = error.movedim(1 if spatial else -1, -1).reshape(len(error), -1, len(weight)).sum(1)
        if for_input and layer.rule == "dfa":
            below = ctx.relay.project(layer.feedback.to(error.dtype), x, spatial)
        elif for_input:
            stored = layer.feedback.to(error.dtype)
            below = LAYERWISE[layer.rule].backward(lambda b: layer.transpose(error, x, b), weight, stored)
        return below, *layer.updates(error, x, weight, for_weight, for_bias), None


class FeedbackLayer(nn.Module):
    """Mixed into a converted layer. The buffer `feedback` holds the fixed part of B."""

    weight: Tensor
    bias: Tensor | None
    feedback: Tensor
    rule: str
    line: Line
    is_output = False  # for dfa
    forced = False  # by false_gradients

    def forward(self, x: Tensor) -> Tensor:
        if not ((self.training or self.forced) and torch.is_grad_enabled()):
            return super().forward(x)
        if x.ndim < self.weight.ndim:  # no batch axis
            return self.forward(x[None])[0]
        operands = [self.prepare(x), self.weight, self.bias]
        if torch.is_autocast_enabled(x.device.type):
            precision = torch.get_autocast_dtype(x.device.type)
            operands = [None if operand is None else operand.to(precision) for operand in operands]
        return _Feedback.apply(*operands, self)

    def prepare(self, x: Tensor) -> Tensor:
        return x

    def compute(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias)

    def transpose(self, error: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return error @ weight

    def updates(self, error: Tensor, x: Tensor, weight: Tensor, *wanted: bool) -> tuple[Tensor | None, ...]:
        """The gradients of the weight and of the bias, where `wanted`."""
        rows = error.reshape(-1, error.shape[-1])
        return rows.T @ x.reshape(-1, x.shape[-1]) if wanted[0] else None, rows.sum(0) if wanted[1] else None


class FeedbackConv(FeedbackLayer):
    @property
    def _pads_itself(self: Any) -> bool:
        return isinstance(self.padding, str) or self.padding_mode != "zeros"

    @property
    def _geometry(self: Any) -> tuple[Any, ...]:
        zeros = [0] * len(self.stride)
        return self.stride, zeros if self._pads_itself else self.padding, self.dilation, False, zeros, self.groups

    def prepare(self: Any, x: Tensor) -> Tensor:
        mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
        return F.pad(x, self._reversed_padding_repeated_twice, mode) if self._pads_itself else x

    def compute(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return torch.convolution(x, weight, bias, *self._geometry)

    def _backward(self, error: Tensor, x: Tensor, weight: Tensor, *wanted: bool) -> tuple[Tensor, ...]:
        return torch.ops.aten.convolution_backward(error, x, weight, [len(weight)], *self._geometry, wanted)

    def transpose(self, error: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return self._backward(error, x, weight, True, False, False)[0]

    def updates(self, error: Tensor, x: Tensor, weight: Tensor, *wanted: bool) -> tuple[Tensor | None, ...]:
        return self._backward(error, x, weight, False, *wanted)[1:] if any(wanted) else (None, None)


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

"""Linear, Conv and attention layers whose backward pass follows a feedback rule. Weight gradients are as usual."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unfooled.feedback.rules import LAYERWISE, OutputError

INPUT_ONLY = True, False, False  # which of a convolution's gradients to compute: of its input, weight and bias


class _Feedback(torch.autograd.Function):
    """Passes on a layer's `output`, which was computed from a detached input, and gives `x` its gradient through B."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, x: Tensor, layer: FeedbackLayer) -> Tensor:
        ctx.save_for_backward(x, layer.weight)
        ctx.layer, ctx.output_error = layer, layer.shared.output_error
        if layer.is_output:
            layer.shared.output_error = OutputError()  # for the next forward pass
        return output.detach()  # not a view, so that an in-place ReLU may follow

    @staticmethod
    def backward(ctx: Any, error: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (x, weight), layer = ctx.saved_tensors, ctx.layer
        spatial = weight.ndim - 2
        if layer.is_output:
            ctx.output_error.value = error.movedim(1 if spatial else -1, -1).reshape(len(error), -1, len(weight)).sum(1)
        if not ctx.needs_input_grad[1]:
            return error, None, None
        x, weight, stored = (each.to(error.dtype) for each in (x, weight, layer.feedback))  # autocast may have cast
        if layer.rule == "dfa":
            return error, ctx.output_error.project(stored, x, spatial), None
        return error, LAYERWISE[layer.rule].backward(partial(layer.transpose, error, x), weight, stored), None


class FeedbackLayer(nn.Module):
    """Mixed into a converted layer. The buffer `feedback` holds the fixed part of B."""

    weight: Tensor
    feedback: Tensor
    rule: str
    shared: Any  # one object for all the network's layers, with the `output_error` of the current forward pass
    is_output = False  # true of the layer whose error dfa sends to the others
    forced = False  # `false_gradients` sets this, to use B in eval mode too

    @property
    def uses_feedback(self) -> bool:
        return (self.training or self.forced) and torch.is_grad_enabled()

    def forward(self, x: Tensor) -> Tensor:
        if not self.uses_feedback:
            return super().forward(x)
        if x.ndim < self.weight.ndim:  # no batch axis
            return self.forward(x[None])[0]
        return _Feedback.apply(super().forward(x.detach()), self.padded(x), self)

    def padded(self, x: Tensor) -> Tensor:
        """`x` with any padding that `transpose` can't account for."""
        return x

    def transpose(self, error: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        """The gradient that `x` would get from `error` if the layer had this `weight`."""
        return error @ weight


class FeedbackConv(FeedbackLayer):
    @property
    def _pads_separately(self: Any) -> bool:
        return isinstance(self.padding, str) or self.padding_mode != "zeros"

    def padded(self: Any, x: Tensor) -> Tensor:
        mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
        return F.pad(x, self._reversed_padding_repeated_twice, mode) if self._pads_separately else x

    def transpose(self: Any, error: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        zeros = [0] * len(self.stride)
        geometry = self.stride, zeros if self._pads_separately else self.padding, self.dilation, False, zeros
        return torch.ops.aten.convolution_backward(error, x, weight, None, *geometry, self.groups, INPUT_ONLY)[0]


class FeedbackLinear(FeedbackLayer, nn.Linear):
    pass


class FeedbackConv1d(FeedbackConv, nn.Conv1d):
    pass


class FeedbackConv2d(FeedbackConv, nn.Conv2d):
    pass


class FeedbackConv3d(FeedbackConv, nn.Conv3d):
    pass


class FeedbackAttention(FeedbackLayer, nn.MultiheadAttention):
    """Its W is the projection to queries, keys and values. The output's projection is a layer of its own.

    PyTorch's attention function does the projections itself, so it is given projected inputs and identity matrices.
    """

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.in_proj_weight

    def forward(  # type: ignore[override]
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        options: dict[str, Any] = {"key_padding_mask": key_padding_mask, "attn_mask": attn_mask, "is_causal": is_causal}
        options |= {"need_weights": need_weights, "average_attn_weights": average_attn_weights}
        if not self.uses_feedback:
            return nn.MultiheadAttention.forward(self, query, key, value, **options)
        projected = {
            x: _Feedback.apply(F.linear(x.detach(), self.weight, self.in_proj_bias), x, self).chunk(3, -1)
            for x in dict.fromkeys((query, key, value))
        }
        swapped = int(self.batch_first and query.ndim == 3)  # the function wants the batch second
        q, k, v = (projected[x][part].transpose(0, swapped) for part, x in enumerate((query, key, value)))
        identity = torch.eye(self.embed_dim, dtype=q.dtype, device=q.device)
        options |= dict.fromkeys(("q_proj_weight", "k_proj_weight", "v_proj_weight", "out_proj_weight"), identity)
        options |= dict.fromkeys(("in_proj_weight", "in_proj_bias", "out_proj_bias"))
        options |= {"bias_k": self.bias_k, "bias_v": self.bias_v, "add_zero_attn": self.add_zero_attn}
        options |= {"dropout_p": self.dropout, "training": self.training, "use_separate_proj_weight": True}
        mixed, weights = F.multi_head_attention_forward(q, k, v, self.embed_dim, self.num_heads, **options)
        return self.out_proj(mixed.transpose(0, swapped)), weights


CONVERTED: dict[type[nn.Module], type[FeedbackLayer]] = {
    nn.Linear: FeedbackLinear,
    nn.modules.linear.NonDynamicallyQuantizableLinear: FeedbackLinear,
    nn.MultiheadAttention: FeedbackAttention,
    nn.Conv1d: FeedbackConv1d,
    nn.Conv2d: FeedbackConv2d,
    nn.Conv3d: FeedbackConv3d,
}

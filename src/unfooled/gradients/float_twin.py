"""Running a model that `torch.ao` has quantised in floats, which gives it a gradient.

Each quantised operator is replaced by the one that it stands for, on the weights that it really has. Rounding is left
out. The limits of each range stay, since they can act as activations.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

NAME = re.compile(r"(leaky_relu|.*?)(_relu)?(?:_dynamic)?(?:_fp16)?")
LAYERS = "linear", "conv2d"  # these operators take packed weights
LEVELS = {torch.quint8: (0, 255), torch.qint8: (-128, 127)}
# By a quantised operator's name: the float function, and how many of the operator's arguments it takes. The output's
# scale and zero point follow those.
OPERATORS: dict[str, tuple[Callable[..., Tensor], int]] = {
    "add": (torch.add, 2),
    "mul": (torch.mul, 2),
    "add_scalar": (torch.add, 2),
    "mul_scalar": (torch.mul, 2),
    "matmul": (torch.matmul, 2),
    "cat": (torch.cat, 2),
    "hardswish": (F.hardswish, 1),
    "sigmoid": (torch.sigmoid, 1),
    "softmax": (torch.softmax, 2),
    "leaky_relu": (F.leaky_relu, 3),
    "layer_norm": (F.layer_norm, 5),
    "group_norm": (F.group_norm, 5),
    "batch_norm2d": (lambda x, weight, bias, mean, var, eps: F.batch_norm(x, mean, var, weight, bias, eps=eps), 6),
}


def _limited(x: Tensor, scale: Any, zero: Any, dtype: torch.dtype = torch.quint8) -> Tensor:
    return x.clamp(*(float(scale) * (level - int(zero)) for level in LEVELS[dtype]))


class FloatTwin(TorchFunctionMode):
    """`model`, in floats."""

    def __init__(self, model: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.model = model
        self._weights: dict[Any, tuple[Tensor, Tensor | None]] = {}  # by the packed ones

    def __call__(self, x: Tensor) -> Any:
        with self:
            return self.model(x)

    def _layer(self, name: str, x: Tensor, packed: Any) -> Tensor:
        if packed not in self._weights:
            weight, bias = torch.ops.quantized.linear_unpack(packed) if name == "linear" else packed.unpack()
            self._weights[packed] = weight.dequantize(), None if bias is None else bias.detach()
        if name == "linear":
            return F.linear(x, *self._weights[packed])
        return F.conv2d(
            x, *self._weights[packed], packed.stride(), packed.padding(), packed.dilation(), packed.groups()
        )

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, full_name = kwargs or {}, getattr(func, "__name__", "")
        values = [*args, *kwargs.values()]
        if full_name == "quantize_per_tensor":
            return _limited(*values)
        if full_name == "dequantize" and not args[0].is_quantized:
            return args[0]
        name, rectified = NAME.fullmatch(full_name).groups()  # type: ignore[union-attr]
        quantised = str(getattr(func, "_qualified_op_name", "")).startswith("quantized::")
        if not (quantised and name in (*OPERATORS, *LAYERS)):
            return func(*args, **kwargs)
        function, count = OPERATORS.get(name) or (lambda *given: self._layer(name, *given), 2)
        result = function(*values[:count])
        result = result.relu() if rectified else result
        return _limited(result, *values[count:]) if len(values) == count + 2 else result

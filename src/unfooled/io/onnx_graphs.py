"""Reading an ONNX graph's conventions, and rewriting a quantised or 16-bit graph in 32-bit floats."""

from typing import Any

import numpy as np

QUANTISING = {"QuantizeLinear", "DynamicQuantizeLinear", "DequantizeLinear"}
MOVING = {"Transpose", "Cast", "Identity", "Reshape", "Resize", "Pad", "Slice", "Gather"}  # they keep the range
FLOAT, HALVES = 1, (10, 16)  # ONNX's numbers for float32, and for float16 and bfloat16
# The float operator behind each quantised one, and the positions of its operands and of its output's scale. An
# operand is followed by its scale and its zero point.
QUANTISED = {
    "QLinearConv": ("Conv", (0, 3), 6),
    "QLinearMatMul": ("MatMul", (0, 3), 6),
    "QGemm": ("Gemm", (0, 3), 7),
    "QLinearAdd": ("Add", (0, 3), 6),
    "QLinearMul": ("Mul", (0, 3), 6),
    "QLinearGlobalAveragePool": ("GlobalAveragePool", (0,), 3),
    "QLinearAveragePool": ("AveragePool", (0,), 3),
    "QLinearLeakyRelu": ("LeakyRelu", (0,), 3),
    "QLinearSigmoid": ("Sigmoid", (0,), 3),
    "QLinearSoftmax": ("Softmax", (0,), 3),
}
BIASES = {"QLinearConv": 8, "QGemm": 6}


def _constants(graph: Any) -> dict[str, np.ndarray]:
    from onnx.numpy_helper import to_array

    made = (node for node in graph.node if node.op_type == "Constant" and node.attribute[0].name == "value")
    return {t.name: to_array(t) for t in graph.initializer} | {n.output[0]: to_array(n.attribute[0].t) for n in made}


def takes_bytes(graph: Any) -> bool:
    """Whether the graph's first arithmetic on its input is for 0..255: it divides by or subtracts over 50."""
    constants = _constants(graph)
    images = {each.name for each in graph.input} - constants.keys()
    for node in graph.node:
        if images.isdisjoint(node.input) or node.op_type == "Shape":
            continue
        if node.op_type in MOVING | QUANTISING:
            images.add(node.output[0])
            continue
        given = [np.abs(constants[name].astype(float)) for name in node.input if name in constants]
        if len(given) != 1 or given[0].size > 4:
            return False
        sizes = {
            "Mul": 1 / (given[0].max() + 1e-30),
            "Div": given[0].min(),
            "Sub": given[0].min(),
            "Add": given[0].min(),
        }
        return bool(50 < sizes.get(node.op_type, 0) < 300)
    return False


def has_low_precision(model: Any) -> bool:
    """Whether the graph computes in 8-bit integers or in 16-bit floats."""
    quantised = any(node.op_type in QUANTISING for node in model.graph.node)
    return quantised or any(tensor.data_type in HALVES for tensor in model.graph.initializer)


def in_floats(model: Any) -> Any:
    """A copy that computes in float32 wherever the model uses less, and takes floats for bytes.

    Each quantised tensor is replaced by the real numbers that it stands for. Rounding is left out, and the limits of
    each range stay, since quantisers fold activations such as ReLU into them.
    """
    import onnx

    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    graph, rewriter = copy.graph, _Rewriter(_constants(copy.graph))
    for node in graph.node:
        rewriter.add(node)
    used = {name for node in rewriter.nodes for name in node.input} | {each.name for each in graph.output}
    nested = any(attribute.HasField("g") for node in rewriter.nodes for attribute in node.attribute)
    inputs = [each for each in graph.input if each.name not in rewriter.constants]
    for field, values in {"node": rewriter.nodes, "input": inputs, "initializer": [], "value_info": []}.items():
        graph.ClearField(field)
        getattr(graph, field).extend(values)
    for name, value in rewriter.constants.items():
        if name in used or nested:
            half = value.dtype.name in ("float16", "bfloat16")
            graph.initializer.append(onnx.numpy_helper.from_array(value.astype(np.float32) if half else value, name))
    return copy


class _Rewriter:
    def __init__(self, constants: dict[str, np.ndarray]) -> None:
        self.constants = constants
        self.nodes: list[Any] = []

    def _constant(self, value: Any) -> str:
        self.constants[name := f"unquantised_{len(self.constants)}"] = np.asarray(value, np.float32)
        return name

    def _emit(self, operator: str, inputs: list[str], output: str, attributes: Any = ()) -> None:
        from onnx.helper import make_node

        self.nodes.append(make_node(operator, inputs, [output]))
        self.nodes[-1].attribute.extend(each for each in attributes if each.name not in ("channels_last", "opset"))

    def _real(self, name: str, scale: Any, zero: str, axis: int) -> str:
        """The name of the real numbers that `name` stands for. An activation already holds them."""
        if name not in self.constants:
            return name
        value = self.constants[name].astype(np.float64)
        along = [-1 if n == axis % value.ndim else 1 for n in range(value.ndim)]
        scale, shift = (np.reshape(v, along if np.size(v) > 1 else ()) for v in (scale, self.constants.get(zero, 0)))
        return self._constant((value - shift) * scale)

    def _limit(self, name: str, scale: str, zero: str, output: str) -> None:
        shift = self.constants.get(zero, np.uint8(0))
        kind = np.iinfo(shift.dtype)
        low, high = ((end - shift.astype(float)) * self.constants[scale] for end in (kind.min, kind.max))
        self._emit("Clip", [name, self._constant(low.min()), self._constant(high.max())], output)

    def add(self, node: Any) -> None:
        kind, given, output = node.op_type, [*node.input, *[""] * 9], node.output[0]
        settings = {each.name: each.i for each in node.attribute}
        if output in self.constants:
            return
        if kind == "Identity" and given[0] in self.constants:
            self.constants[output] = self.constants[given[0]]
        elif kind == "DequantizeLinear" and given[0] in self.constants:
            real = self._real(given[0], self.constants[given[1]], given[2], settings.get("axis", 1))
            self.constants[output] = self.constants[real]
        elif kind == "QuantizeLinear" and given[0] in self.constants:  # weights from training with quantisation
            shape = [-1 if n == settings.get("axis", 1) else 1 for n in range(self.constants[given[0]].ndim)]
            scale, shift = (self.constants.get(name, np.uint8(0)) for name in given[1:3])
            scale, zero = (each.reshape(shape) if each.size > 1 else each for each in (scale, shift))
            limits = np.iinfo(shift.dtype)
            self.constants[output] = (np.round(self.constants[given[0]] / scale) + zero).clip(limits.min, limits.max)
        elif kind == "QuantizeLinear":
            self._limit(given[0], given[1], given[2], output)
        elif kind in QUANTISING:  # a dynamic range holds all the values, so a scale of 1 serves
            self._emit("Identity", given[:1], output)
            self.constants |= {name: np.float32(value) for name, value in zip(node.output[1:], (1, 0), strict=False)}
        elif kind in ("ConvInteger", "MatMulInteger"):
            weight = self._real(given[1], 1, given[3], 0 if kind == "ConvInteger" else -1)
            self._emit(kind.removesuffix("Integer"), [given[0], weight], output, node.attribute)
        elif kind == "QLinearConcat":
            self._emit("Concat", list(node.input[2::3]), output, node.attribute)
        elif kind in QUANTISED:
            self._add_quantised(node, given, 0 if kind == "QLinearConv" or settings.get("transB") else -1)
        else:
            for attribute in list(node.attribute):
                if attribute.name == "training_mode" and not attribute.i:  # the default, which onnx2pytorch refuses
                    node.attribute.remove(attribute)
                if kind == "Cast" and attribute.name == "to" and attribute.i in HALVES:
                    attribute.i = FLOAT
            self.nodes.append(node)

    def _add_quantised(self, node: Any, given: list[str], axis: int) -> None:
        (operator, places, last), output = QUANTISED[node.op_type], node.output[0]
        operands = [self._real(given[n], self.constants[given[n + 1]], given[n + 2], axis) for n in places]
        if node.op_type in BIASES and (bias := given[BIASES[node.op_type]]):
            operands.append(self._real(bias, self.constants[given[1]] * self.constants[given[4]], "", 0))
        self._emit(operator, operands, f"{output}_real" if given[last] else output, node.attribute)
        if given[last]:
            self._limit(f"{output}_real", given[last], given[last + 1], output)

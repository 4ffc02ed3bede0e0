"""An ONNX file as a model. onnxruntime gives its answers, and a conversion to PyTorch gives its gradients."""

import hashlib
import json
import warnings
from collections.abc import Callable
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from unfooled.errors import InputError
from unfooled.gradients.stand_ins import regress, with_gradient_of
from unfooled.io import onnx_graphs
from unfooled.runtime.adapting import batched
from unfooled.runtime.failures import ModelError, model_may_fail
from unfooled.runtime.fixed_batches import in_batches_of
from unfooled.runtime.model_info import HALF_ROUNDING
from unfooled.runtime.outputs import rows_of

NAMES_KEY = "class_names"  # of the file's metadata, for a JSON list
TYPES = {
    "tensor(float)": "float32",
    "tensor(float16)": "float16",
    "tensor(double)": "float64",
    "tensor(uint8)": "uint8",
}
EXACT, ALIKE = 1e-4, 0.8  # a conversion's largest relative error, or else its least correlation, to be of use
PROBED_SIDES = 64, 224, 32  # one of which a file that leaves the size open should take
Layout = Literal["NCHW", "NHWC", "NHW"]


def open_onnx(path: Path) -> tuple[OnnxModel, dict[str, Any]]:
    """The model, and the arguments of `Prepared` that the file implies."""
    try:
        import onnx
        import onnxruntime  # noqa: F401
    except ImportError as error:
        raise InputError(f'{path} needs the ONNX packages: pip install "unfooled[onnx]" ({error})') from error
    with model_may_fail() as failures:
        stored = onnx.load(path, "protobuf")
        net = OnnxModel(path, stored)
        in_bytes = net.input_type == "uint8" or onnx_graphs.takes_bytes(stored.graph)
        return net, ({"std": [1 / 255]} if in_bytes else {})
    if isinstance(failures[0], InputError):
        raise failures[0]
    raise InputError(f"{path} can't be read as an ONNX model: {failures[0]}") from failures[0]


def _laid_out(x: Tensor, layout: Layout) -> Tensor:
    return x.permute(0, 2, 3, 1) if layout == "NHWC" else x.squeeze(1) if layout == "NHW" else x


class _Converted(nn.Module):
    """The converted graph, taking NCHW images in the file's own float type."""

    def __init__(self, graph: nn.Module, layout: Layout, dtype: torch.dtype) -> None:
        super().__init__()
        self.graph, self.layout, self.dtype = graph, layout, dtype

    def forward(self, x: Tensor) -> Tensor:
        with warnings.catch_warnings(action="ignore"):  # of what onnx2pytorch does that PyTorch has deprecated
            return rows_of(self.graph(_laid_out(x, self.layout).to(self.dtype)), len(x))


class OnnxModel(nn.Module):
    """It takes NCHW floats in batches of any size, whatever the file does. Its range of values is the file's own.

    Attributes:
        twin: The conversion, with any quantisation undone, or None if none was found to answer like the file.
        twin_is_exact: It answers as onnxruntime does, so a pass that needs a gradient need not run both.
        why_no_twin: What went wrong in the conversion.
    """

    def __init__(self, path: Path, stored: Any) -> None:
        super().__init__()
        self.session, self.weights_used = _session(path), str(path)
        self._read_input(path)
        self.register_buffer("digest", torch.tensor(list(_digest(stored)), dtype=torch.uint8))
        with suppress(KeyError, ValueError, TypeError):
            self.class_names = tuple(map(str, json.loads(self.session.get_modelmeta().custom_metadata_map[NAMES_KEY])))
        self.outputs = [each.name for each in self.session.get_outputs() if each.type.startswith("tensor")]
        self.twin: nn.Module | None = None
        self.twin_is_exact, self.why_no_twin = False, "its answers differ from onnxruntime's"
        with model_may_fail() as failures, warnings.catch_warnings(action="ignore"):
            self._convert(stored)
        if failures:
            self.why_no_twin = f"{type(failures[0]).__name__}: {failures[0]}".splitlines()[0]
        if onnx_graphs.has_low_precision(stored):
            self.rounding = HALF_ROUNDING

    def _read_input(self, path: Path) -> None:
        inputs = self.session.get_inputs()
        if len(inputs) != 1 or len(inputs[0].shape) not in (3, 4) or inputs[0].type not in TYPES:
            seen = "; ".join(f"{each.name}, a {each.type} of shape {each.shape}" for each in inputs) or "nothing"
            raise InputError(
                f"{path} must take one batch of images with 3 or 4 axes, as floats or uint8. It takes {seen}."
            )
        self.input_name, self.input_type = inputs[0].name, TYPES[inputs[0].type]
        self.batch, *sides = (side if isinstance(side, int) and side > 0 else None for side in inputs[0].shape)
        last = sides[-1] in (1, 3, 4) and sides[0] not in (1, 3, 4)
        self.layout: Layout = "NHW" if len(sides) == 2 else "NHWC" if last else "NCHW"
        self.sides = {"NHW": [1, *sides], "NHWC": [sides[-1], *sides[:2]], "NCHW": sides}[self.layout]
        if all(self.sides):
            self.shape = tuple(self.sides)

    def _convert(self, stored: Any) -> None:
        from onnx2pytorch import ConvertModel

        dtype = torch.float64 if self.input_type == "float64" else torch.float32
        graph = ConvertModel(onnx_graphs.in_floats(stored)).eval().requires_grad_(False)
        x = self._fitting_images() * (255 if self.input_type == "uint8" or onnx_graphs.takes_bytes(stored.graph) else 1)
        twin = batched(_Converted(graph, self.layout, dtype).eval(), x, self.batch)
        with torch.no_grad():
            found, wanted = twin(x.clone()).float(), self._answers(x).float()
        exact = (found - wanted).abs().max() <= EXACT * wanted.abs().max()
        if exact or regress(found, wanted)[1] >= ALIKE:
            vars(self)["twin"] = twin  # not as a sub-module, so that no checkpoint holds it
            self.twin_is_exact = bool(exact) and not onnx_graphs.has_low_precision(stored)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """This is how `to` reaches a module's tensors."""
        if self.twin is not None:
            self.twin._apply(fn)
        return super()._apply(fn, recurse)

    def _fitting_images(self) -> Tensor:
        for channels, side in product((3, 1), PROBED_SIDES):
            x = probe_images([own or usual for own, usual in zip(self.sides, (channels, side, side), strict=True)])
            with model_may_fail():
                self._answers(x[:1])
                break
        return x

    def _run(self, x: Tensor) -> Any:
        values = x.round().clamp(0, 255) if self.input_type == "uint8" else x
        array = _laid_out(values, self.layout).cpu().numpy()
        with model_may_fail() as failures:
            return tuple(
                self.session.run(self.outputs, {self.input_name: np.ascontiguousarray(array, self.input_type)})
            )
        raise ModelError(f"onnxruntime failed on images of shape {tuple(x.shape)}: {failures[0]}")

    def _answers(self, x: Tensor) -> Tensor:
        return in_batches_of(self.batch or len(x), self._run, x.detach()).to(x.device)

    def forward(self, x: Tensor) -> Tensor:
        if not x.requires_grad:
            return self._answers(x)
        if self.twin is None:
            raise ModelError(f"The ONNX file gives no gradient, since its conversion failed: {self.why_no_twin}")
        return self.twin(x) if self.twin_is_exact else with_gradient_of(self._answers(x), self.twin(x))


def _session(path: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # PyTorch needs the cores in between
    wanted = ["CUDAExecutionProvider"] * torch.cuda.is_available() + ["CPUExecutionProvider"]
    providers = [each for each in wanted if each in onnxruntime.get_available_providers()]
    return onnxruntime.InferenceSession(str(path), options, providers)


def _digest(stored: Any) -> bytes:
    digest = hashlib.sha256()
    for part in *stored.graph.node, *stored.graph.initializer:
        digest.update(part.SerializeToString())
    return digest.digest()


def probe_images(shape: list[int]) -> Tensor:
    """Four images with coarse and fine patterns, the same every time."""
    generator = torch.Generator().manual_seed(0)
    coarse = torch.rand(4, shape[0], 4, 4, generator=generator)
    smooth = nn.functional.interpolate(coarse, shape[1:], mode="bilinear")
    return smooth.lerp(torch.rand(4, *shape, generator=generator), 0.2)

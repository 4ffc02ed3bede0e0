"""Writing a model for other programs: as ONNX, or as the weights of the user's own class."""

import io
import json
import logging
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from unfooled import feedback
from unfooled.data.sizes import shape_of
from unfooled.errors import InputError
from unfooled.io.onnx_models import NAMES_KEY, OnnxModel, open_onnx, probe_images
from unfooled.models import Prepared, Wrapper
from unfooled.models.base import require_shape
from unfooled.runtime.adapting import adapt
from unfooled.runtime.copying import plain_form, shallow_copy
from unfooled.runtime.devices import place, precision_of, without_tf32
from unfooled.runtime.failures import model_may_fail
from unfooled.runtime.files import PathLike, write_atomically
from unfooled.runtime.model_info import ModelInfo
from unfooled.runtime.modes import borrowed, require_module
from unfooled.runtime.prediction import class_names_of, predict
from unfooled.runtime.seeding import random_states, seeded

STATE_DICTS = ".pt", ".pth", ".safetensors"
KEEP = "uf.save keeps it whole."


def export(model: nn.Module, path: PathLike, *, shape: Sequence[int] | None = None) -> None:
    """Write a model so that it can be used without this library. The file's ending chooses the form.

    An `.onnx` file takes any number of images in [0, 1], NCHW. It holds the normalisation, any defence and the class
    names, and is written only if onnxruntime then gives the model's answers. A `.pt`, `.pth` or `.safetensors` file
    holds the `state_dict` of the network alone, which its own class loads as it is.

    Args:
        model: A trained or defended model. It is left as it was.
        path: The file to write. An existing one is replaced only once the new one is complete.
        shape: For ONNX, the channels, height and width of the images, unless the model knows them.

    Raises:
        InputError: The ending is unknown, the shape is missing, or the form can't hold the model. ONNX can't hold
            a random model or a step outside PyTorch, and a `state_dict` can't hold a defence.
    """
    require_module(model)
    suffix = Path(path).suffix.lower()
    if suffix not in (".onnx", *STATE_DICTS):
        raise InputError(f"{path} must end in .onnx or, for a state_dict, in {', '.join(STATE_DICTS)}.")
    if any(isinstance(module, OnnxModel) for module in model.modules()):
        raise InputError("The network is an ONNX file already, and can't be exported again.")
    with borrowed(model):
        write_atomically(path, _as_onnx(model, shape) if suffix == ".onnx" else _as_state_dict(model, suffix))


def _as_state_dict(model: nn.Module, suffix: str) -> bytes:
    while isinstance(model := plain_form(model), Wrapper):
        if not isinstance(model, Prepared):
            raise InputError(f"A state_dict can't hold the defence {type(model).__name__}, which is code. {KEEP}")
        model = model.net
    ours = {f"{name}.feedback".lstrip(".") for name in feedback.conversion.layers(model)}
    state = shallow_copy(model, {}, plain_form).state_dict()
    tensors = {
        name: t.cpu().clone(memory_format=torch.contiguous_format) for name, t in state.items() if name not in ours
    }
    if suffix == ".safetensors":
        return safetensors.torch.save(tensors)
    torch.save(tensors, buffer := io.BytesIO())
    return buffer.getvalue()


def _as_onnx(model: nn.Module, shape: Sequence[int] | None) -> bytes:
    if (shape := shape or shape_of(model)) is None:
        raise InputError(
            "The model does not say what images it takes. Give shape=(channels, height, width), or --size."
        )
    require_shape(shape)
    defences = [each for each in model.modules() if isinstance(each, Wrapper) and not isinstance(each, Prepared)]
    what = f"The defence {type(defences[0]).__name__}" if defences else "The model"
    x = place(probe_images(list(shape)), model)
    with seeded(0, x.device), without_tf32(x.device):
        net = adapt(plain_form(model), x)
        before, wanted = random_states(x.device), predict(net, x)
        if before != random_states(x.device):
            raise InputError(f"{what} can't be exported as ONNX, since it draws random numbers. {KEEP}")
    content = _converted(net, x[:2].to(precision_of(net) or x.dtype), what, class_names_of(model))
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "model.onnx")).write_bytes(content)
        found = predict(open_onnx(file)[0], x.cpu()).to(wanted)
    if not (found - wanted).abs().max() <= max(1e-3, ModelInfo.of(model, x.device).rounding) * wanted.abs().max():
        raise InputError(f"{what} can't be exported as ONNX, since onnxruntime then gives other answers. {KEEP}")
    return content


def _converted(net: nn.Module, x: Tensor, what: str, names: Sequence[str] | None) -> bytes:
    try:
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise InputError(f'ONNX needs its packages: pip install "unfooled[onnx]" ({error})') from error
    options: dict[str, Any] = {"input_names": ["images"], "output_names": ["scores"], "dynamo": True, "verbose": False}
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with model_may_fail() as failures, warnings.catch_warnings(action="ignore"):
            program: Any = torch.onnx.export(net, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},), **options)
            if names:
                program.model.metadata_props[NAMES_KEY] = json.dumps(names)
            return program.model_proto.SerializeToString()
    finally:
        logging.disable(level)
    cause: BaseException = failures[0]
    while cause.__cause__:
        cause = cause.__cause__
    problem = str(cause).strip().partition("\n")[0][:200]
    raise InputError(f"{what} can't be exported as ONNX: {problem} {KEEP}") from failures[0]

"""Opening a model by the name that a user types: a file, a function of theirs, or a model from timm or Hugging Face."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from traceback import extract_tb
from types import ModuleType
from typing import Any

import torch
from torch import nn

from unfooled.errors import InputError
from unfooled.io.checkpoints import load, read
from unfooled.io.hugging_face import is_pretrained_folder, open_hugging_face
from unfooled.io.onnx_models import OnnxModel, open_onnx
from unfooled.io.programs import PREFIXES, open_program, prefix_for
from unfooled.models import Architecture, Prepared, Wrapper
from unfooled.models.digests import model_digest
from unfooled.runtime.failures import is_out_of_memory, model_may_fail
from unfooled.runtime.files import PathLike
from unfooled.runtime.functions import Called
from unfooled.runtime.modes import to_eval
from unfooled.runtime.prediction import class_names_of
from unfooled.runtime.seeding import derive_seed, seeded

FORMS = (
    "a checkpoint, an .onnx file, a save_pretrained folder, hf:NAME, timm:NAME, pt2:FILE, torchscript:FILE, "
    "file.py:function or package.module:function"
)


def open_model(
    name: PathLike,
    *,
    weights: PathLike | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    bgr: bool = False,
    classes: Sequence[str] | None = None,
    seed: int = 0,
) -> nn.Module:
    """Open a model by the name that it has on the command line.

    Args:
        name: The path of a checkpoint, of an `.onnx` file or of a `save_pretrained` folder; "hf:NAME" or "timm:NAME";
            or a program, which is run: "pt2:FILE", "torchscript:FILE", "file.py:function" or
            "package.module:function". That function is called without arguments, and returns the model.
        weights: A file of weights to load into a model that is not a checkpoint.
        mean: For a model that expects normalised input, the mean on the scale 0 to 1: one value, or one per channel.
        std: The standard deviation, in the same form.
        bgr: Whether the model takes its colours in OpenCV's order.
        classes: For a model from timm or Hugging Face, class names for which it gets a new, untrained head.
        seed: Fixes any weights that are drawn at random while the model is built.

    Returns:
        The model in eval mode, taking images in [0, 1].

    Raises:
        InputError: The model can't be found or built, the weights do not fit it, or a normalisation is given for a
            model that has its own.
    """
    options: dict[str, Any] = {"mean": mean, "std": std, "bgr": bgr or None}
    given = {key: value for key, value in options.items() if value is not None}
    if Path(name).is_file() and not _is_onnx(Path(name)):
        if str(name).endswith(".py"):
            raise InputError(f"Name the function that builds the model too, as in {name}:build.")
        if prefix := prefix_for(Path(name)):
            raise InputError(
                f"{name} is a program, and opening it runs its code. If you trust it, name it {prefix}:{name}."
            )
        if weights is not None or given:
            raise InputError(
                f"{name} has its own weights and normalisation, so --weights, --mean, --std and --bgr don't apply."
            )
        return load(name)
    with seeded(derive_seed("weights", seed), torch.device("cpu")):
        net, preparation = _network(str(name), weights, classes)
    if weights is not None:
        fixed = model_digest(to_eval(net)) if isinstance(inner := net, OnnxModel) else None
        net = load(weights, model=net)
        if fixed and fixed != model_digest(inner):
            raise InputError(f"{name} has its own weights, and {weights} has others.")
    if any(isinstance(module, Prepared | Architecture) for module in net.modules()):
        if given and not any(given.items() <= m.settings.items() for m in net.modules() if isinstance(m, Prepared)):
            raise InputError(f"{weights or name} brings its own normalisation. Leave out --mean, --std and --bgr.")
        return to_eval(net)
    if names := class_names_of(net):
        net.class_names = names  # type: ignore[assignment]
    if isinstance(net, Wrapper) and not (given or preparation):
        return to_eval(net)
    return to_eval(Prepared(net, **(preparation | given)))


def _is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def _network(name: str, weights: PathLike | None, classes: Sequence[str] | None) -> tuple[nn.Module, dict[str, Any]]:
    """The network behind any name but a checkpoint's, and the arguments of `Prepared` that come with it."""
    (prefix, _, rest), (source, colon, function), path = name.partition(":"), name.rpartition(":"), Path(name)
    if path.is_file() or (prefix in PREFIXES and colon):
        return open_onnx(path) if path.is_file() else open_program(prefix, Path(rest).expanduser())
    if is_pretrained_folder(path) or (prefix == "hf" and colon):
        return open_hugging_face(name if path.is_dir() else rest, classes)
    if prefix == "timm" and colon:
        return _from_timm(rest, weights, classes)
    if colon and function.replace(".", "_").isidentifier():
        return _called(source, function), {}
    if name.endswith(".py"):
        raise InputError(f"Name the function that builds the model too, as in {name}:build.")
    problem = f"The folder {name} has no config.json" if path.is_dir() else f"There is no checkpoint file at {name}"
    raise InputError(f"{problem}. A model is {FORMS}.")


def _module(source: str) -> ModuleType:
    """Import what the user named, so that it can import its neighbours, as it could if it were run."""
    path = Path(source).expanduser().resolve()
    if source.endswith(".py") and not path.is_file():
        raise InputError(f"There is no file {source}.")
    folder = str(path.parent if source.endswith(".py") else Path.cwd())
    if folder not in sys.path:
        sys.path.insert(0, folder)
    if not source.endswith(".py"):
        return importlib.import_module(source)
    spec: Any = importlib.util.spec_from_file_location(f"_unfooled_{path.stem}", path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _build(source: str, function: str) -> nn.Module:
    found: Any = _module(source)
    for part in function.split("."):
        if not hasattr(found, part):
            home, members = getattr(found, "__name__", None), getattr(found, "__dict__", {})
            own = [key for key, value in members.items() if getattr(value, "__module__", "") == home]
            raise InputError(f"{source} has no {function!r}. It has: {', '.join(own[:20]) or 'no function'}.")
        found = getattr(found, part)
    if callable(found) and not isinstance(found, nn.Module):
        inspect.signature(found).bind()  # a missing argument would otherwise be raised here, like a fault of ours
        found = found()
    if isinstance(found, torch.export.ExportedProgram):
        return found.module()
    if isinstance(found, type) or not callable(found):
        raise InputError(
            f"{source}:{function} must return a torch.nn.Module or a function of images, not {type(found).__name__}."
        )
    if not isinstance(found, nn.Module):
        return Called(found)
    return found.module if isinstance(found, nn.DataParallel) else found


def _called(source: str, function: str) -> nn.Module:
    """Run the user's function, and say where in their file it fails."""
    try:
        with model_may_fail() as failures:
            return _build(source, function)
        error: BaseException = failures[0]
    except SystemExit as exiting:
        error = exiting
    if isinstance(error, InputError):
        raise error
    frames = [each for each in extract_tb(error.__traceback__) if Path(each.filename).name == Path(source).name]
    place = f" at line {frames[-1].lineno}" if frames else ""
    raise InputError(f"{source}:{function} failed{place} with {type(error).__name__}: {error}") from error


def _from_timm(name: str, weights: PathLike | None, classes: Sequence[str] | None) -> tuple[nn.Module, dict[str, Any]]:
    try:
        import timm
        from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_model_data_config
    except (ImportError, RuntimeError) as error:  # the second, from a torchvision that was built for another PyTorch
        raise InputError(
            f"timm:{name} needs timm and a torchvision that fits PyTorch: pip install timm ({error})"
        ) from error
    try:
        net = timm.create_model(name, pretrained=weights is None)
    except (RuntimeError, OSError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(f"timm could not make {name!r}: {error}") from error
    if getattr(net, "dynamic_img_size", None) is False:  # a transformer can fit its position embedding to any size
        with model_may_fail():
            flexible = timm.create_model(name, dynamic_img_size=True)
            flexible.load_state_dict(net.state_dict(), assign=True)
            net = flexible
    if classes:
        net.reset_classifier(len(classes))
        net.class_names = tuple(classes)
    elif weights is not None and (count := _head_size(weights, net)) != net.num_classes:
        net.reset_classifier(count)  # it was fine-tuned on other classes
    elif names := net.pretrained_cfg.get("label_names"):
        net.class_names = _in_order(names)
    elif subset := infer_imagenet_subset(net):
        info = ImageNetInfo(subset)
        lemmas = {synset: info.label_name_to_description(synset) for synset in info.label_names()}
        net.class_names = tuple(words.partition(",")[0] for words in lemmas.values())
        net.class_aliases = tuple((synset, words, *words.split(",")) for synset, words in lemmas.items())
    if not net.num_classes:
        raise InputError(
            f"timm:{name} has no classifier head, so it gives features and not class scores. "
            f"Give --weights that have a head, or train one: unfooled train --model timm:{name}"
        )
    if weights is None:
        net.weights_used = "timm's pretrained weights"
    config = resolve_model_data_config(net)
    shared = {key: config[key] for key in ("mean", "std", "crop_mode", "interpolation")}
    return net, shared | {"shape": config["input_size"], "crop": config["crop_pct"]}


def _in_order(names: Sequence[str] | Mapping[Any, Any]) -> tuple[str, ...]:
    """timm's `label_names` are a list, or a dict from indices to names in which some may be missing."""
    if not isinstance(names, Mapping):
        return tuple(names)
    if all(isinstance(value, int) for value in names.values()):
        names = {index: name for name, index in names.items()}
    if not all(str(index).isdecimal() for index in names):
        return tuple(names)
    by_index = {int(index): str(name) for index, name in names.items()}
    return tuple(by_index.get(index, str(index)) for index in range(min(max(by_index), 10**6) + 1))


def _head_size(weights: PathLike, net: Any) -> int:
    head = net.pretrained_cfg.get("classifier")
    ending = f"{head if isinstance(head, str) else head[0]}.weight" if head else None
    sizes = [len(t) for name, t in read(Path(weights), foreign=True)[1].items() if f".{name}".endswith(f".{ending}")]
    return sizes[-1] if sizes else net.num_classes

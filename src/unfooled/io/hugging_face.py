"""A Hugging Face image classifier, with its own image processor. No code that comes with a model is ever run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from unfooled.errors import InputError
from unfooled.runtime.failures import model_may_fail


def is_pretrained_folder(path: Path) -> bool:
    return (path / "config.json").is_file()


def open_hugging_face(name: str, classes: Sequence[str] | None) -> tuple[nn.Module, dict[str, Any]]:
    """The network from a name on the Hub or a `save_pretrained` folder, and the arguments of `Prepared` for it.

    With `classes`, it gets a head for those, which is new unless they are as many as its own.
    """
    try:
        import transformers
    except ImportError as error:
        raise InputError(f'{name} needs transformers: pip install "unfooled[hf]" ({error})') from error
    safely, head = {"trust_remote_code": False}, dict[str, Any]()
    if classes:
        head = {"id2label": dict(enumerate(classes)), "label2id": {each: n for n, each in enumerate(classes)}}
        head["ignore_mismatched_sizes"] = True
    with model_may_fail() as failures, _quiet(transformers.logging):
        net, loading = transformers.AutoModelForImageClassification.from_pretrained(
            name, output_loading_info=True, weights_only=True, dtype=torch.float32, **head, **safely
        )
    if failures:
        raise InputError(f"transformers could not open {name} as an image classifier: {failures[0]}") from failures[0]
    if not classes and (missing := sorted(loading["missing_keys"])):
        raise InputError(
            f"{name} has no trained weights for {', '.join(missing[:4])}, so it is no finished classifier."
        )
    net.weights_used = name
    if Path(name).is_dir() and not any(Path(name).glob("*processor_config.json")):
        return net, {}
    with model_may_fail() as failures, _quiet(transformers.logging):
        processor = transformers.AutoImageProcessor.from_pretrained(name, **safely)
        net.image_transform, preparation = _taken_apart(processor)
        return net, preparation
    raise InputError(f"The image processor of {name} can't be used: {failures[0]}") from failures[0]


@contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)


def _processed(processor: Any, image: Image.Image) -> Tensor:
    return processor(image, return_tensors="pt")["pixel_values"][0].float()


def _taken_apart(processor: Any) -> tuple[Any, dict[str, Any]]:
    """The processor's scaling and cropping as a function, and its normalisation as arguments of `Prepared`.

    The normalisation is read off what it does to plain colours, so it does not matter how a processor names its steps.
    """
    black, white, red = (
        _processed(processor, Image.new("RGB", (320, 240), each)) for each in ("black", "white", "red")
    )
    low, high, reddish = (each.flatten(1).median(1).values.double() for each in (black, white, red))
    mean, std = -low / (high - low), 1 / (high - low)
    bgr = bool(((reddish - low) * std).argmax() == 2)
    preparation: dict[str, Any] = {
        "mean": mean.round(decimals=6).tolist(),
        "std": std.round(decimals=8).tolist(),
        "bgr": bgr,
    }
    if _processed(processor, Image.new("RGB", (240, 400))).shape == black.shape:
        preparation["shape"] = tuple(black.shape)
    return partial(_pixels, processor, mean.float(), std.float(), bgr), preparation


def _pixels(processor: Any, mean: Tensor, std: Tensor, bgr: bool, image: Image.Image) -> Tensor:
    """The image as the processor scales and crops it, in bytes."""
    pixels = (_processed(processor, image) * std[:, None, None] + mean[:, None, None]).clamp(0, 1)
    return (255 * (pixels.flip(0) if bgr else pixels)).round().to(torch.uint8)

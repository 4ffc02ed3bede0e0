"""Saying in words how a model's input is prepared."""

from torch import nn

from unfooled.models.wrappers import Prepared


def _prepared(net: nn.Module) -> Prepared | None:
    return next((each for each in net.modules() if isinstance(each, Prepared)), None)


def normalisation_of(net: nn.Module) -> str:
    """How the images are normalised, as far as the library does that."""
    if (prepared := _prepared(net)) is None:
        return "its own normalisation"
    mean, std = (",".join(f"{value:g}" for value in values) for values in (prepared.mean, prepared.std))
    how = "in [0, 1] as they are" if (mean, std) == ("0", "1") else f"normalised by mean {mean} and std {std}"
    return f"{'BGR ' * ('bgr' in prepared.settings)}images {how}"


def framing_of(net: nn.Module) -> str | None:
    """How image files are cropped and scaled for the model, if it asks for a way of its own."""
    if (prepared := _prepared(net)) is None:
        return None
    if callable(getattr(prepared, "image_transform", None)):
        return "scaled and cropped by the model's image processor"
    settings = prepared.settings
    kept = f"cropped to {settings['crop']:.1%} of each side" if "crop" in settings else None
    if "crop_mode" not in settings:
        return kept
    scaled = f"scaled by timm's transform ({settings['crop_mode']}, {settings['interpolation']})"
    return f"{scaled} and {kept}" if kept else scaled

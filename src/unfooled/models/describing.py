"""Saying in words where a model's weights came from, and how its input is prepared."""

from torch import nn

from unfooled.models.wrappers import Prepared


def normalisation_of(net: nn.Module) -> str:
    """How the images are normalised, as far as the library does that."""
    if (prepared := next((each for each in net.modules() if isinstance(each, Prepared)), None)) is None:
        return "its own normalisation"
    mean, std = (",".join(f"{value:g}" for value in values) for values in (prepared.mean, prepared.std))
    how = "in [0, 1] as they are" if (mean, std) == ("0", "1") else f"normalised by mean {mean} and std {std}"
    return f"{'BGR ' * ('bgr' in prepared.settings)}images {how}"


def framing_of(net: nn.Module) -> str | None:
    """How image files are cropped and scaled for the model, if it asks for a way of its own."""
    if hasattr(net, "image_transform"):
        return "scaled and cropped by the model's image processor"
    kept = f"cropped to {getattr(net, 'crop', 1):.1%} of each side" if hasattr(net, "crop") else None
    if hasattr(net, "crop_mode"):
        return f"scaled by timm's transform ({net.crop_mode}, {net.interpolation})" + (f" and {kept}" if kept else "")
    return kept

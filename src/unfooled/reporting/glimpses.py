"""A picture of where a recurrent attention network looks."""

from typing import Any

import torch
from torch import nn

from unfooled.errors import InputError
from unfooled.models import RecurrentAttention
from unfooled.models.retina import Retina
from unfooled.reporting.figures import as_png, new_figure, show
from unfooled.reporting.wording import class_name
from unfooled.runtime.devices import place
from unfooled.runtime.inputs import as_images
from unfooled.runtime.modes import borrowed
from unfooled.runtime.seeding import seeded_torch

MOST_IMAGES = 8


def glimpse_paths(net: nn.Module, images: Any, examples: Any = None, *, seed: int = 0) -> bytes:
    """Draw where a recurrent attention network looks, in one rollout on each of the first 8 images.

    Args:
        net: A `uf.models.RecurrentAttention`.
        images: The clean images.
        examples: Their attacked versions. If given, they are drawn in a second row, with the same random draws.
        seed: The seed of the rollouts.

    Returns:
        The bytes of a PNG file.

    Raises:
        InputError: `net` is another kind of network.
    """
    from matplotlib.patches import Rectangle  # slow to import, and tables don't need it

    if not isinstance(net, RecurrentAttention):
        raise InputError(f"Only a recurrent attention network has glimpses to draw. This is a {type(net).__name__}.")
    rows = {"Clean": images} | ({} if examples is None else {"Attacked": examples})
    batches = {name: place(as_images(batch)[:MOST_IMAGES], net) for name, batch in rows.items()}
    count = min(map(len, batches.values()))
    figure = new_figure(max(1.8 * count, 5.5), 2.0 * len(batches) + 0.4)
    figure.supxlabel("Glimpses in order, from 1. Squares show the finest patch.", fontsize=10)
    for row, (name, x) in zip(figure.subplots(len(batches), count, squeeze=False), batches.items(), strict=True):
        with borrowed(net), torch.no_grad(), seeded_torch(seed, x.device):
            rollout = net.look(x[:count])
        paths = Retina(x, net.patch, 1).centres(rollout.locations[:, 0]).round().cpu().numpy()
        row[0].set_ylabel(name)
        answers = rollout.logits[:, 0].argmax(1).tolist()
        for axes, image, path, answer in zip(row, x.cpu(), paths, answers, strict=False):
            show(axes, image, f"seen as {class_name(getattr(net, 'class_names', None), answer)}", 10)
            axes.plot(path[:, 1], path[:, 0], color="#ffb000", linewidth=1.2)
            for number, (down, across) in enumerate(path.tolist(), start=1):
                corner = across - net.patch // 2 - 0.5, down - net.patch // 2 - 0.5
                axes.add_patch(Rectangle(corner, net.patch, net.patch, fill=False, color="#35c3ff", linewidth=0.6))
                badge = {"boxstyle": "circle,pad=0.12", "color": "#ffb000"}
                axes.text(across, down, str(number), fontsize=6, ha="center", va="center", bbox=badge)
    return as_png(figure)

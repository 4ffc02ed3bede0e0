"""Pictures made of captioned images, as PNG."""

import io
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def show(axes: "Axes", image: Tensor, title: str, size: int = 9) -> None:
    """One CHW image in [0, 1], under a title that stays text."""
    image = image.detach().float().cpu().clamp(0, 1)
    axes.imshow((image[:3].permute(1, 2, 0) if len(image) >= 3 else image[0]).numpy(), cmap="gray", vmin=0, vmax=1)
    axes.set(xticks=[], yticks=[], autoscale_on=False)
    axes.set_title(title, fontsize=size, parse_math=False)


def image_grid(title: str, rows: Sequence[Sequence[tuple[Tensor, str] | None]]) -> bytes:
    """Rows of equal length, of images with their captions."""
    from matplotlib.figure import Figure  # slow to import, and tables don't need it

    figure = Figure((max(1.2 * len(rows[0]), 7.5), 0.4 + 1.55 * len(rows)), layout="constrained")
    for places, row in zip(figure.subplots(len(rows), len(rows[0]), squeeze=False), rows, strict=True):
        for axes, picture in zip(places, row, strict=True):
            if picture is None:
                axes.set_axis_off()
            else:
                show(axes, *picture)
    figure.suptitle(title, parse_math=False)
    return as_png(figure)


def as_png(figure: "Figure") -> bytes:
    figure.savefig(out := io.BytesIO(), format="png", dpi=110, metadata={"Software": None})
    return out.getvalue()

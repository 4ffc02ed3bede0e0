"""Pictures made of captioned images, as PNG."""

import io
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def new_figure(width: float, height: float) -> "Figure":
    """Make an empty figure, with its size in inches."""
    from matplotlib.figure import Figure  # slow to import, and tables don't need it

    return Figure((width, height), layout="constrained")


def magnification(change: Tensor) -> float:
    """Find the factor that makes the largest change reach from grey to black or to white."""
    return 0.5 / (float(change.abs().max()) or 0.5)


def show(axes: "Axes", image: Tensor, title: str, size: int = 9) -> None:
    """Draw one CHW image in [0, 1], under a title that is never read as mathematics."""
    image = image.detach().float().cpu().clamp(0, 1)
    axes.imshow((image[:3].permute(1, 2, 0) if len(image) >= 3 else image[0]).numpy(), cmap="gray", vmin=0, vmax=1)
    axes.set(xticks=[], yticks=[], autoscale_on=False)
    axes.set_title(title, fontsize=size, parse_math=False)


def image_grid(title: str, rows: Sequence[Sequence[tuple[Tensor, str] | None]]) -> bytes:
    """Draw captioned images in a grid.

    Args:
        title: The text above the grid.
        rows: Rows of equal length. A cell is a CHW image in [0, 1] with its caption, or None to leave it empty.

    Returns:
        The bytes of a PNG file.
    """
    figure = new_figure(max(1.2 * len(rows[0]), 7.5), 0.4 + 1.55 * len(rows))
    for places, row in zip(figure.subplots(len(rows), len(rows[0]), squeeze=False), rows, strict=True):
        for axes, picture in zip(places, row, strict=True):
            if picture is None:
                axes.set_axis_off()
            else:
                show(axes, *picture)
    figure.suptitle(title, parse_math=False)
    return as_png(figure)


def as_png(figure: "Figure") -> bytes:
    """Render a figure as the bytes of a PNG file."""
    figure.savefig(out := io.BytesIO(), format="png", dpi=110, metadata={"Software": None})
    return out.getvalue()

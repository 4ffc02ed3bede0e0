"""Pictures as PNG: grids of captioned images, attention's glimpses, the kernel vote, and a rule's alignment."""

import io
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from unfooled.defenses import Explanation
from unfooled.errors import InputError
from unfooled.models import RecurrentAttention
from unfooled.models.attention import Retina
from unfooled.reporting.wording import class_name
from unfooled.runtime.devices import place
from unfooled.runtime.display import Picture
from unfooled.runtime.inputs import as_images
from unfooled.runtime.modes import borrowed
from unfooled.runtime.seeding import seeded_torch
from unfooled.training import History

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
MOST_IMAGES = 8
MOST_COPIES = 20


def new_figure(width: float, height: float) -> Figure:
    """Make an empty figure, with its size in inches."""
    from matplotlib.figure import Figure  # slow to import, and tables don't need it

    return Figure((width, height), layout="constrained")


def magnification(change: Tensor) -> float:
    """Find the factor that makes the largest change reach from grey to black or to white."""
    return 0.5 / (float(change.abs().max()) or 0.5)


def show(axes: Axes, image: Tensor, title: str, size: int = 9) -> None:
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
        The bytes of a PNG file. A notebook shows them as a picture.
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


def as_png(figure: Figure) -> Picture:
    """Render a figure as the bytes of a PNG file."""
    figure.savefig(out := io.BytesIO(), format="png", dpi=110, metadata={"Software": None})
    return Picture(out.getvalue())


def glimpse_paths(net: nn.Module, images: Any, examples: Any = None, *, seed: int = 0) -> bytes:
    """Draw where a recurrent attention network looks, in one rollout on each of the first 8 images.

    Args:
        net: A `uf.models.RecurrentAttention`.
        images: The clean images.
        examples: Their attacked versions. If given, they are drawn in a second row, with the same random draws.
        seed: The seed of the rollouts.

    Returns:
        The bytes of a PNG file. A notebook shows them as a picture.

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


def vote_picture(explanation: Explanation) -> bytes:
    """Draw the kernel vote on one image: each copy, the sample that it was moved toward, and its vote.

    Of more than 20 copies, the first 20 are shown.

    Args:
        explanation: What `KernelVote.explain` returned for the image.

    Returns:
        The bytes of a PNG file. A notebook shows them as a picture.
    """
    vote, ballots = explanation, explanation.ballots.tolist()
    count = min(len(ballots), MOST_COPIES)

    def name(index: int) -> str:
        return class_name(vote.class_names, index).partition(",")[0][:16]

    changes = vote.copies[:count] - vote.smoothed
    scale = magnification(changes)
    samples = [(vote.samples[k], f"Sample of\n{name(int(vote.sample_classes[k]))}") for k in range(count)]
    copies = [(vote.copies[k], f"Copy votes\n{name(ballots[k])}") for k in range(count)]
    original, smoothed = (vote.image, f"Input, seen as\n{name(vote.bare_answer)}"), (vote.smoothed, "Smoothed")
    magnified = [(0.5 + scale * change, f"Change × {scale:.3g}") for change in changes]
    against = Counter(ballot for ballot in ballots if ballot != vote.bare_answer)
    if vote.answer != vote.bare_answer:
        outcome = f"{against[vote.answer]} of {len(ballots)} copies overrule {name(vote.bare_answer)}"
    elif not against:
        outcome = f"all {len(ballots)} copies agree"
    else:
        outcome = f"at most {max(against.values())} of {len(ballots)} copies agree on another label"
    title = f"The answer is {name(vote.answer)}: {outcome}, and the quorum is {vote.quorum}"
    return image_grid(title, [[original, *samples], [smoothed, *copies], [None, *magnified]])


def alignment_plot(history: History) -> bytes:
    """Plot how close a feedback rule's gradients came to the true ones, from before the first epoch to the last.

    One panel shows the angle between each layer's update and its true gradient. The other shows the share of pixels at
    which the input gradient has the true sign.

    Args:
        history: What `uf.train` returned for a network with a feedback rule.

    Returns:
        The bytes of a PNG file. A notebook shows them as a picture.

    Raises:
        InputError: The network was trained by backpropagation.
    """
    from matplotlib.ticker import MaxNLocator, PercentFormatter  # slow to import, and tables don't need it

    if not history.alignments:
        raise InputError("This network was trained by backpropagation, so it has no alignment to plot.")
    figure = new_figure(10, 3.8)
    left, right = figure.subplots(1, 2)
    names = list(history.alignments[-1].angles)
    for name in names:
        left.plot([each.angles.get(name, float("nan")) for each in history.alignments], ".-", label=name)
    right.plot([each.sign_agreement for each in history.alignments], ".-")
    left.set(ylabel="Angle to the true gradient (degrees)", title="Each layer's update")
    right.set(ylabel="Pixels with the true sign", title="The input gradient through the feedback weights", ylim=(0, 1))
    right.yaxis.set_major_formatter(PercentFormatter(1))
    for axes, chance in (left, 90), (right, 0.5):
        axes.axhline(chance, color="#888888", linestyle=":", label="chance")
        axes.set_xlabel("Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend(frameon=False, fontsize=8, ncols=1 + len(names) // 12, loc="upper left", bbox_to_anchor=(1, 1))
    return as_png(figure)

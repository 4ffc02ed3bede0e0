"""A plot of how a feedback rule's gradients align with the true ones during training."""

from unfooled.errors import InputError
from unfooled.reporting.figures import as_png, new_figure
from unfooled.training import History


def alignment_plot(history: History) -> bytes:
    """Plot how close a feedback rule's gradients came to the true ones, from before the first epoch to the last.

    One panel shows the angle between each layer's update and its true gradient. The other shows the share of pixels at
    which the input gradient has the true sign.

    Args:
        history: What `uf.train` returned for a network with a feedback rule.

    Returns:
        The bytes of a PNG file.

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

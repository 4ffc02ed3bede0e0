"""`defend`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import unfooled as uf
from unfooled.cli import options, sources
from unfooled.errors import InputError

if TYPE_CHECKING:
    from unfooled.defenses.search import Trial

DEFENSES = "kernel-vote, median, jpeg, bit-depth or random-resize."


def _setting(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    if not value:
        raise InputError(f"--set takes NAME=VALUE, such as quorum=9 or layers=layer1,layer2, not {text!r}.")
    name, value = name.strip().replace("-", "_"), value.strip()
    if name in ("layers", "rho_is"):
        return name, value if name == "rho_is" else [layer.strip() for layer in value.split(",")]
    return name, int(value) if value.isdecimal() else options.number(f"--set {name}", value)


def _tell(trial: "Trial") -> None:
    print(uf.reporting.wording.trial(trial), flush=True)


def defend(
    model: options.Model,
    data: options.DataName,
    out: Annotated[Path, typer.Option(help="The checkpoint to write, with the network and its defence.")],
    defense: Annotated[str, typer.Option("--with", help=DEFENSES)] = "kernel-vote",
    norm: options.Norm = "linf",
    eps: Annotated[
        str | None, typer.Option(help="The radius. In L∞, 8/255 by default, or 0.1 for grey images.")
    ] = None,
    clean_loss: Annotated[str, typer.Option(help="The clean accuracy that the defence may cost: 3% or 0.03.")] = "3%",
    validation: Annotated[int, typer.Option(min=1, help="Validation images to choose the settings on.")] = 100,
    limit: Annotated[int, typer.Option(min=1, help="Test images to audit the bare and the defended network on.")] = 100,
    effort: options.Effort = "standard",
    fixed: Annotated[
        list[str] | None, typer.Option("--set", help="A setting that is not searched, such as quorum=9. Repeat it.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace --out if it exists.")] = False,
    weights: options.Weights = None,
    mean: options.Mean = None,
    std: options.Std = None,
    bgr: options.Bgr = False,
    size: options.Size = None,
    classes: options.Classes = None,
    split: options.Split = None,
    label_column: options.LabelColumn = None,
    white_level: options.WhiteLevel = None,
    data_dir: options.DataDir = None,
    seed: options.Seed = 0,
    device: options.Device = None,
) -> None:
    """Put a defence around a network, choose its settings, and audit what it gains."""
    from unfooled.errors import choose
    from unfooled.evaluation.schedule import EFFORTS

    options.require_free(out, overwrite)
    choose("effort", effort, EFFORTS)
    choose("defence", defense, uf.defenses.DEFENSES)
    loss, settings = options.share("--clean-loss", clean_loss), dict(map(_setting, fixed or []))
    if eps is None and norm.lower() != "linf":
        raise InputError(f"--norm {norm} needs a radius: give --eps.")
    net: Any = sources.network(model, device, weights, mean, std, bgr)
    images = (
        sources.Source(data, data_dir, classes, size, split, label_column, white_level)
        .to_learn_from(net, out.parent)
        .with_test_split()
    )
    net.class_names = images.classes
    for fault in sources.setup_faults(net, images.validation):
        options.tell(f"Warning: {fault}")
    threat = options.threat(norm, eps or ("0.1" if images.shape[0] == 1 else "8/255"))
    count = min(validation, len(images.validation))
    print(f"Choosing settings on {count} validation images, at {threat}, for at most {loss:.1%} of clean accuracy")
    choice = uf.defend(
        net, images, threat, defense, clean_loss=loss, images=count, fixed=settings, seed=seed, on_trial=_tell
    )
    uf.save(choice.model, out)
    print(f"Saved {out} with {uf.reporting.wording.settings(choice.chosen.settings)}", flush=True)
    test = images.test[:limit] if data in uf.data.NAMES else images.test.spread(limit)
    reports = [
        uf.audit(each, test.pixels, test.labels, threat, effort=effort, seed=seed, progress=True)
        for each in (net, choice.model)
    ]
    comparison = uf.compare(*reports)
    options.show(
        uf.reporting.table(
            uf.reporting.wording.report_rows(comparison, ["bare", "defended"]), uf.reporting.wording.REPORT_COLUMNS
        )
    )
    print(uf.reporting.wording.gain(comparison, choice.within_limit))

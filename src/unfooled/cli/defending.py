"""The `defend` command."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import unfooled as uf
from unfooled.cli import options
from unfooled.cli.sources import DataOptions, ModelOptions
from unfooled.errors import InputError, choose

DEFENSES = "kernel-vote, smoothing, median, jpeg, bit-depth or random-resize."


def _setting(text: str) -> tuple[str, Any]:
    """Parse one `--set NAME=VALUE`."""
    name, _, value = text.partition("=")
    if not value:
        raise InputError(f"--set takes NAME=VALUE, such as quorum=9 or layers=layer1,layer2, not {text!r}.")
    name, value = name.strip().replace("-", "_"), value.strip()
    if name in ("layers", "rho_is"):
        return name, value if name == "rho_is" else [layer.strip() for layer in value.split(",")]
    return name, int(value) if value.isdecimal() else options.number(f"--set {name}", value)


def defend(
    model: options.Model,
    loading: ModelOptions,
    source: DataOptions,
    out: Annotated[Path, Option(help="The checkpoint to write, with the network and its defence.")],
    defense: Annotated[str, Option("--with", help=DEFENSES)] = "kernel-vote",
    norm: Annotated[str, Option(help=options.NORMS)] = options.DEFAULT_NORM,
    eps: Annotated[str | None, Option(help="The radius. In L∞, 8/255 by default, or 0.1 for grey images.")] = None,
    clean_loss: Annotated[str, Option(help="The clean accuracy that the defence may cost: 3% or 0.03.")] = "3%",
    validation: Annotated[int, Option(min=1, help="Validation images to choose the settings on.")] = 100,
    limit: Annotated[int, Option(min=1, help="Test images to audit the bare and the defended network on.")] = 100,
    effort: options.Effort = "standard",
    fixed: Annotated[list[str] | None, Option("--set", help="A setting to fix, such as quorum=9. Repeat it.")] = None,
    overwrite: options.Overwrite = False,
    seed: options.Seed = 0,
) -> None:
    """Put a defence around a network, choose its settings, and audit what it gains."""
    from unfooled.evaluation.schedule import EFFORTS
    from unfooled.evaluation.setup_faults import setup_faults
    from unfooled.reporting import comparisons, wording
    from unfooled.runtime.progress import bar

    options.require_free(out, overwrite)
    choose("effort", effort, EFFORTS)
    choose("defence", defense, uf.defenses.DEFENSES)
    loss, settings = options.accuracy("--clean-loss", clean_loss), dict(map(_setting, fixed or []))
    if eps is None and norm.lower() != options.DEFAULT_NORM:  # the default radius is for the default norm
        raise InputError(f"--norm {norm} needs a radius: give --eps.")
    net = loading.open(model)
    data = source.all_splits(net, out.parent).with_test_split()
    net.class_names = data.classes
    for fault in setup_faults(net, data.validation):
        options.tell(f"Warning: {fault}")
    threat = options.threat(norm, eps or ("0.1" if data.shape[0] == 1 else "8/255"))
    count = min(validation, len(data.validation))
    print(f"Choosing settings on {count} validation images, at {threat}, for at most {loss:.1%} of clean accuracy")
    search = partial(uf.defend, clean_loss=loss, images=count, fixed=settings, seed=seed)
    with bar("Trying settings", None) as update:
        choice = search(net, data, threat, defense, on_trial=lambda _: update(advance=1))
    options.show(uf.reporting.table(wording.trial_rows(choice), wording.TRIAL_COLUMNS))
    uf.save(choice.model, out)
    print(f"Saved {out} with {wording.settings(choice.chosen.settings)}", flush=True)
    test = data.test[:limit] if source.is_named else data.test.spread(limit)
    x, y, nets = test.pixels, test.labels, (net, choice.model)
    comparison = uf.compare(*(uf.audit(each, x, y, threat, effort=effort, seed=seed, progress=True) for each in nets))
    options.show(uf.reporting.table(comparisons.report_rows(comparison, ["bare", "defended"]), comparisons.COLUMNS))
    print(wording.gain(comparison, choice.within_limit))

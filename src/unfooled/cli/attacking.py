"""The `attack` command."""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import unfooled as uf
from unfooled.cli import options
from unfooled.cli.sources import DataOptions, ModelOptions
from unfooled.errors import InputError

NAMES = (
    "fgsm, bim, pgd, apgd, apgd-t, targeted-pgd, square, guided-square, deepfool, fab, fmn, carlini-wagner, boundary "
    "or guided-boundary."
)


def _surrogate(name: str, loading: ModelOptions, images: "uf.data.Split") -> Any:
    """Load the model of `--via`. An untrained or wrongly set up one is refused, as any target would look robust."""
    from unfooled.evaluation.setup_faults import setup_faults
    from unfooled.models.digests import model_digest

    net = loading.open(name)
    has_weights = loading.weights or hasattr(net, "weights_used")
    if not has_weights and model_digest(uf.open_model(name, seed=0)) != model_digest(uf.open_model(name, seed=1)):
        raise InputError(f"--via {name} draws its weights at random. Give its trained ones with --via-weights.")
    if faults := setup_faults(net, images):
        raise InputError(f"--via {name}: " + re.sub(r"--(weights|mean|std|bgr)", r"--via-\1", faults[0]))
    return net


def attack(
    model: options.Model,
    loading: ModelOptions,
    source: DataOptions,
    name: Annotated[str, Option("--attack", help=NAMES)] = "pgd",
    norm: options.Norm = options.DEFAULT_NORM,
    eps: Annotated[str | None, Option(help="The radius, such as 8/255. Leave it out for the smallest change.")] = None,
    out: Annotated[Path | None, Option(help="The folder for the examples and the page.")] = None,
    png: Annotated[bool, Option("--png", help="Also save the examples as PNG files, and judge those.")] = False,
    limit: options.Limit = None,
    steps: Annotated[int | None, Option(help="Steps, or queries. By default, the attack's own.")] = None,
    step_size: Annotated[str | None, Option(help="The size of a step, such as 2/255.")] = None,
    restarts: Annotated[int | None, Option(help="How many random starts to try.")] = None,
    give_up: Annotated[bool, Option("--give-up", help="Save time by dropping images that seem out of reach.")] = False,
    confidence: Annotated[float | None, Option(help="Carlini-Wagner's kappa.")] = None,
    target: Annotated[str | None, Option(help="The name of the class to reach.")] = None,
    via: Annotated[str | None, Option(help="A second model, to transfer the attack from.")] = None,
    via_weights: Annotated[Path | None, Option(help="Like --weights, for the second model.")] = None,
    via_mean: Annotated[str | None, Option(help="Like --mean, for the second model.")] = None,
    via_std: Annotated[str | None, Option(help="Like --std, for the second model.")] = None,
    via_bgr: Annotated[bool, Option("--via-bgr", help="Like --bgr, for the second model.")] = False,
    batch_size: options.BatchSize = None,
    seed: options.Seed = 0,
) -> None:
    """Run one attack on the test split."""
    from unfooled.data.classes import Matching
    from unfooled.evaluation.setup_faults import setup_faults
    from unfooled.reporting.attack_folder import claim_attack_folder, save_attack
    from unfooled.reporting.wording import short_name

    length = None if step_size is None else options.number("--step-size", step_size)
    settings: dict[str, Any] = {"steps": steps, "step_size": length, "restarts": restarts, "confidence": confidence}
    method = options.configured("attack", name, uf.attacks.ATTACKS, **settings, give_up=give_up or None)
    threat = method.accept(options.threat(norm, eps))
    via_loading = ModelOptions(via_weights, via_mean, via_std, via_bgr, loading.device)
    if png and not out:
        raise InputError("--png needs --out, the folder to write to.")
    if via is None and via_loading.any_given:
        raise InputError("--via-weights, --via-mean, --via-std and --via-bgr are for the model that --via names.")
    net = loading.open(model)
    if out:
        claim_attack_folder(out)
    test, files = source.test_split(net, limit, out)
    for fault in setup_faults(net, test, batch_size):
        options.tell(f"Warning: {fault}")
    x, y, targets, more = test.pixels, test.labels, None, []
    if target is not None:
        targets = y.new_full(y.shape, Matching.of(net, uf.predict(net, x[:1]).shape[1]).find(target))
        more.append(("Of the target class", f"{int((targets == y).sum()):,}, which need no change"))
    other = None if via is None else _surrogate(via, via_loading, test)
    result = method(net, x, y, threat, targets=targets, via=other, seed=seed, batch_size=batch_size, progress=True)
    if out:
        title = f"{type(method).__name__} on {short_name(model)}, with {short_name(source.data)}"
        more = save_attack(out, title, method, threat, net, test, targets, result, more, files, batch_size, png)
    options.show(uf.reporting.attack_table(result, threat, more))
    if out:
        print(f"The page is {out / 'report.html'}")

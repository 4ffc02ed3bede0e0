"""The `attack` and `evaluate` commands."""

import json
import re
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import unfooled as uf
from unfooled.cli import options
from unfooled.cli.attacker import GoalOptions, ThreatOptions
from unfooled.cli.sources import DataOptions, ModelOptions, ViaOptions
from unfooled.errors import InputError

NAMES = (
    "fgsm, bim, pgd, apgd, apgd-t, targeted-pgd, square, guided-square, deepfool, fab, fmn, carlini-wagner, boundary, "
    "guided-boundary, rays, hop-skip-jump or guided-hop-skip-jump."
)
USUAL = "Only these of fgsm, pgd-20, pgd-100, apgd-ce, apgd-t, fab and square, with commas. The audit always runs."


def attack(
    model: options.Model,
    attacker: ThreatOptions,
    goal: GoalOptions,
    loading: ModelOptions,
    source: DataOptions,
    second: ViaOptions,
    name: Annotated[str, Option("--attack", help=NAMES)] = "pgd",
    out: Annotated[Path | None, Option(help="The folder for the examples and the page.")] = None,
    png: Annotated[bool, Option("--png", help="Also save the examples as PNG files, and judge those.")] = False,
    limit: options.Limit = None,
    steps: Annotated[int | None, Option(help="Steps, or queries. By default, the attack's own.")] = None,
    step_size: Annotated[str | None, Option(help="The size of a step, such as 2/255.")] = None,
    restarts: Annotated[int | None, Option(help="How many random starts to try.")] = None,
    give_up: Annotated[bool, Option("--give-up", help="Save time by dropping images that seem out of reach.")] = False,
    confidence: Annotated[float | None, Option(help="Carlini-Wagner's kappa.")] = None,
    batch_size: options.BatchSize = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Run one attack on the test split. Without --eps, it seeks the smallest change."""
    from unfooled.evaluation.setup_faults import setup_faults
    from unfooled.reporting.attack_folder import AttackRun, claim_attack_folder
    from unfooled.reporting.wording import short_name

    length = None if step_size is None else options.number("--step-size", step_size)
    settings: dict[str, Any] = {"steps": steps, "step_size": length, "restarts": restarts, "confidence": confidence}
    method = options.configured("attack", name, uf.attacks.ATTACKS, **settings, give_up=give_up or None)
    threat = method.accept(attacker.threats())
    if png and not out:
        raise InputError("--png needs --out, the folder to write to.")
    net = loading.open(model)
    if out:
        claim_attack_folder(out)
    test, files, _ = source.test_split(net, limit, out)
    for fault in setup_faults(net, test, batch_size):
        options.tell(f"Warning: {fault}")
    aim, other = goal.arguments(net, test), second.open(loading.device, test)
    shared: dict[str, Any] = {"seed": seed, "batch_size": batch_size}
    result = method(net, test.pixels, test.labels, threat, via=other, progress=True, **aim, **shared)
    run = AttackRun(method, net, test, aim, result, **shared)
    if out:
        run.save(out, f"{type(method).__name__} on {short_name(model)}, with {short_name(source.data)}", files, png)
    if as_json:
        print(json.dumps(run.summary(), indent=2))
    else:
        options.show(uf.reporting.attack_table(result, threat, run.rows()))
    if out:
        print(f"The page is {out / 'report.html'}", file=sys.stderr if as_json else sys.stdout)


def evaluate(
    model: options.Model,
    attacker: ThreatOptions,
    loading: ModelOptions,
    source: DataOptions,
    second: ViaOptions,
    out: Annotated[Path | None, Option(help="The folder for the table as JSON, CSV and LaTeX.")] = None,
    attacks: Annotated[str | None, Option(help=USUAL)] = None,
    seeds: Annotated[int, Option(min=1, help="How many seeds each attack is run with.")] = 3,
    effort: options.Effort = "standard",
    limit: options.Limit = None,
    batch_size: options.BatchSize = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Make a paper's table: the usual attacks, the audit, and their worst case."""
    from unfooled.runtime.files import claim_folder

    if not attacker.eps:
        raise InputError("The table needs a radius, such as --eps 8/255.")
    threat, net = attacker.threats(), loading.open(model)
    if out:
        claim_folder(out, "evaluate")
    test = source.test_split(net, limit, out).images
    model_name, data_name = map(uf.reporting.wording.short_name, (model, source.data))
    given: dict[str, Any] = {"model_name": model_name, "data_name": data_name, "seeds": seeds, "seed": seed}
    given |= {"attacks": None if attacks is None else re.findall(r"[^,\s]+", attacks), "effort": effort}
    other = second.open(loading.device, test)
    evaluation = uf.evaluate(
        net, test.pixels, test.labels, threat, via=other, batch_size=batch_size, progress=True, **given
    )
    if as_json:
        print(uf.reporting.tables.evaluation_json(evaluation))
    else:
        options.show(uf.reporting.evaluation_table(evaluation))
    if other is None:
        options.tell("For a row on transfer, name a second model with --via.")
    if out:
        uf.reporting.save_evaluation(evaluation, out)
        options.tell(f"The table is in {out}, as JSON, CSV and LaTeX.")

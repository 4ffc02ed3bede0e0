"""The `audit` and `compare` commands."""

import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import unfooled as uf
from unfooled.cli import options
from unfooled.cli.attacker import GoalOptions, ThreatOptions
from unfooled.cli.sources import DataOptions, ModelOptions, ViaOptions, process_group
from unfooled.errors import InputError
from unfooled.runtime.files import claim_folder, write_atomically

FAIL_UNDER = "Exit with 1 unless the robust accuracy is trusted and at least this: 0.4 or 40%."
BASELINE = "An earlier audit's folder. Exit with 1 on a significant loss of robust or clean accuracy against it."
CORRUPTIONS = "Also measure noise, blur, JPEG, brightness, contrast, rotation and shift. On without --eps."
LOADING = "weights", "mean", "std", "bgr"
READING = "data", "size", "classes", "label_column", "white_level"


@dataclass(frozen=True)
class AuditOptions:
    """The options that `uf.audit` takes as they are."""

    effort: options.Effort = "standard"
    time_limit: Annotated[float | None, Option(help="Seconds after which the best figure so far is given.")] = None
    queries: Annotated[int | None, Option(help="How often the model may be run for each image, in all.")] = None
    overwrite: options.Overwrite = False
    batch_size: options.BatchSize = None
    seed: options.Seed = 0


def _present(report: uf.Report, net: Any, command: Any, out: Path | None, as_json: bool) -> None:
    from unfooled.evaluation.report import PAGE, TABLE

    if out:  # first, since whatever reads the table may close the pipe
        write_atomically(out / PAGE, uf.reporting.audit_page(report, net, command).encode())
        report.to_csv(out / TABLE)
    if as_json:
        print(uf.reporting.tables.audit_json(report))
    else:
        options.show(uf.reporting.audit_table(report))
        options.show(uf.reporting.guidance.context(report))
    if out:
        print(f"The page is {out / PAGE}", file=sys.stderr if as_json else sys.stdout)


def _read_baseline(path: Path, threats: list[uf.Threat], out: Path | None) -> uf.Report:
    """A baseline may be kept without its pictures. One for another threat is refused before the audit, not after."""
    from unfooled.evaluation.report import EXAMPLES, RECORD
    from unfooled.evaluation.settings import ordered_threats

    record = path if path.is_file() else path / RECORD
    options.require_distinct(out=out, baseline=record.parent)
    whole = (record.parent / EXAMPLES).exists() or not record.exists()
    baseline = uf.Report.load(path) if whole else uf.Report.parse(record.read_bytes(), record)
    then, now = baseline.threat.members, [radii[0] for radii in ordered_threats(threats)]
    radii = [{a.radius, b.radius} - {None} for a, b in zip(then, now, strict=False)]
    if [each.norm for each in then] != [each.norm for each in now] or any(len(each) > 1 for each in radii):
        raise InputError(f"The baseline is for {baseline.threat}. Give the same --norm and --eps, or make a new one.")
    return baseline


def _failures(report: uf.Report, least: float | None, baseline: uf.Report | None) -> list[str]:
    """Why the report does not pass the gates that were asked for."""
    failures = [] if baseline is None else uf.evaluation.regressions(baseline, report)
    if baseline is not None and not failures:
        options.tell("Neither robust nor clean accuracy is significantly below the baseline's.")
    if least is not None and (report.robust_accuracy < least or not report.trusted):
        reason = "is under" if report.robust_accuracy < least else "is not trusted, so it may be under"
        failures.append(f"The robust accuracy, {report.robust_accuracy:.2%}, {reason} {least:.2%}.")
    return failures


def audit(
    model: options.Model,
    attacker: ThreatOptions,
    goal: GoalOptions,
    settings: AuditOptions,
    loading: ModelOptions,
    source: DataOptions,
    second: ViaOptions,
    out: Annotated[Path | None, Option(help="The folder for the report and its page. A run resumes from it.")] = None,
    limit: options.Limit = None,
    curve: Annotated[bool, Option(help="With one --eps and --out, plot a quarter and a half of it too.")] = True,
    corruptions: Annotated[bool | None, Option(help=CORRUPTIONS)] = None,
    fail_under: Annotated[str | None, Option(help=FAIL_UNDER)] = None,
    baseline: Annotated[Path | None, Option(help=BASELINE)] = None,
    as_json: options.Json = False,
    rollouts: options.Rollouts = None,
) -> None:
    """Find out how robust a network really is. Without --eps, find how small a change fools it on each image."""
    least, threats = None if fail_under is None else options.accuracy("--fail-under", fail_under), attacker.threats()
    if least is not None and not attacker.eps:
        raise InputError("--fail-under needs --eps, the radius at which the accuracy must hold.")
    earlier = _read_baseline(baseline, threats, out) if baseline else None
    limited = settings.time_limit is not None or settings.queries is not None  # all is then spent on the given radius
    if curve and out and len(attacker.eps or ()) == 1 and not limited:
        threats += [smaller for factor in (0.25, 0.5) if (smaller := threats[0].scaled(factor)).eps]
    group, net = process_group(), loading.open(model, rollouts)
    if out:
        group.on_main(lambda: claim_folder(out, "audit"))
    images, names, split_name = source.test_split(net, limit, out if group.is_main else None)
    model_name, data_name = map(uf.reporting.wording.short_name, (model, source.data))
    given: dict[str, Any] = {
        "model_name": model_name,
        "data_name": data_name,
        "split_name": split_name,
        "image_names": names,
    }
    given |= {**vars(settings), **goal.arguments(net, images), "out": out, "via": second.open(loading.device, images)}
    given["corruptions"] = not (attacker.eps or limited) if corruptions is None else corruptions
    command = uf.reporting.guidance.Command(
        options.without_own_folders(model),
        [*options.typed(loading, *LOADING), *options.typed(source, *READING)],
        [*options.typed(source, "split"), *([] if limit is None else ["--limit", str(limit)])],
        [*options.typed(attacker, "mask"), *options.typed(goal, *vars(goal)), *options.typed(second, *vars(second))],
        options.without_own_folders(str(out)) if out else None,
    )
    began, shared = time.time(), group.size > 1
    try:
        report = uf.audit(net, images.pixels, images.labels, threats, distributed=shared, progress=True, **given)
    except KeyboardInterrupt:
        if out and group.is_main and (so_far := out / "report.json").exists() and so_far.stat().st_mtime >= began:
            _present(uf.Report.load(out), net, command, out, as_json)
        raise
    if not group.is_main:
        return
    _present(report, net, command, out, as_json)
    if failures := _failures(report, least, earlier):
        print(*failures, sep="\n", file=sys.stderr)
        raise Exit(1)


def compare(
    folders: Annotated[list[Path], Argument(help="Two or more folders that audits wrote.")],
    out: Annotated[Path | None, Option(help="A folder for the comparison's page, and its CSV and LaTeX.")] = None,
    as_json: options.Json = False,
) -> None:
    """Set reports side by side, with a paired test where they share images."""
    comparison = uf.compare(*map(uf.Report.load, folders), names=[str(folder) for folder in folders])
    if out:
        uf.reporting.save_comparison(comparison, out)
    if as_json:
        print(uf.reporting.comparisons.comparison_json(comparison))
    else:
        options.show(uf.reporting.comparison_table(comparison))
    if out:
        options.tell(f"The page is {out / 'report.html'}, with the table beside it as CSV and LaTeX.")

"""The `audit` and `compare` commands."""

import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import unfooled as uf
from unfooled.cli import options
from unfooled.cli.sources import DataOptions, ModelOptions, ViaOptions, process_group
from unfooled.runtime.files import claim_folder, write_atomically

FAIL_UNDER = "Exit with 1 unless the robust accuracy is trusted and at least this: 0.4 or 40%."


@dataclass(frozen=True)
class AuditOptions:
    """The options that `uf.audit` takes as they are."""

    effort: options.Effort = "standard"
    time_limit: Annotated[float | None, Option(help="Seconds after which the best figure so far is given.")] = None
    queries: Annotated[int | None, Option(help="How often the model may be run for each image, in all.")] = None
    overwrite: options.Overwrite = False
    batch_size: options.BatchSize = None
    seed: options.Seed = 0


def _present(report: "uf.Report", net: Any, out: Path | None, as_json: bool) -> None:
    if as_json:
        print(uf.reporting.tables.audit_json(report))
    else:
        options.show(uf.reporting.audit_table(report))
    if out:
        write_atomically(out / "report.html", uf.reporting.audit_page(report, net).encode())
        print(f"The page is {out / 'report.html'}", file=sys.stderr if as_json else sys.stdout)


def audit(
    model: options.Model,
    settings: AuditOptions,
    loading: ModelOptions,
    source: DataOptions,
    second: ViaOptions,
    eps: Annotated[list[str], Option(help="The radius, such as 0.3 or 8/255. Repeat it for several.")],
    norm: options.Norm = options.DEFAULT_NORM,
    out: Annotated[Path | None, Option(help="The folder for the report and its page. A run resumes from it.")] = None,
    limit: options.Limit = None,
    curve: Annotated[bool, Option(help="With one --eps and --out, plot a quarter and a half of it too.")] = True,
    fail_under: Annotated[str | None, Option(help=FAIL_UNDER)] = None,
    as_json: options.Json = False,
    rollouts: options.Rollouts = None,
) -> None:
    """Find out how robust a network really is."""
    least = None if fail_under is None else options.accuracy("--fail-under", fail_under)
    threats = [options.threat(norm, each) for each in eps]
    limited = settings.time_limit is not None or settings.queries is not None  # all is then spent on the given radius
    if curve and out and len(threats) == 1 and not limited:
        threats += [threats[0].scaled(factor) for factor in (0.25, 0.5)]
    group, net = process_group(), loading.open(model, rollouts)
    if out:
        group.on_main(lambda: claim_folder(out, "audit"))
    images, names = source.test_split(net, limit, out if group.is_main else None)
    model_name, data_name = map(uf.reporting.wording.short_name, (model, source.data))
    given = {**vars(settings), "model_name": model_name, "data_name": data_name, "image_names": names, "out": out}
    given["via"] = second.open(loading.device, images)
    began, shared = time.time(), group.size > 1
    try:
        report = uf.audit(net, images.pixels, images.labels, threats, distributed=shared, progress=True, **given)
    except KeyboardInterrupt:
        if out and group.is_main and (so_far := out / "report.json").exists() and so_far.stat().st_mtime >= began:
            _present(uf.Report.load(out), net, out, as_json)
        raise
    if not group.is_main:
        return
    _present(report, net, out, as_json)
    if least is not None and (report.robust_accuracy < least or not report.trusted):
        reason = "is under" if report.robust_accuracy < least else "is not trusted, so it may be under"
        print(f"The robust accuracy, {report.robust_accuracy:.2%}, {reason} {least:.2%}.", file=sys.stderr)
        raise Exit(1)


def compare(
    folders: Annotated[list[Path], Argument(help="Two or more folders that audits wrote.")],
    out: Annotated[Path | None, Option(help="A folder for the comparison's page.")] = None,
    as_json: options.Json = False,
) -> None:
    """Set reports side by side, with a paired test where they share images."""
    comparison, names = uf.compare(*map(uf.Report.load, folders)), [str(folder) for folder in folders]
    if out:
        claim_folder(out, "compare")
        write_atomically(out / "report.html", uf.reporting.comparison_page(comparison, names).encode())
    if as_json:
        print(uf.reporting.tables.comparison_json(comparison, names))
    else:
        options.show(uf.reporting.comparison_table(comparison, names))

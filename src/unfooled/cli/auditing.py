"""`audit` and `compare`."""

import dataclasses
import json
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer

import unfooled as uf
from unfooled.cli import options, sources
from unfooled.cli.options import BatchSize, DataDir, DataName, Device, Json, Limit, Norm, Seed
from unfooled.runtime.files import claim_folder, write_atomically

PER_IMAGE = {"labels", "clean", "robust", "clean_predictions", "predictions", "image_names"}


def _present(report: "uf.Report", net: Any, out: Path | None, as_json: bool) -> None:
    if as_json:
        print(json.dumps(report.model_dump(exclude=PER_IMAGE), indent=2))  # as ASCII, which any code page can show
    else:
        options.show(uf.reporting.audit_table(report))
    if out:
        write_atomically(out / "report.html", uf.reporting.audit_page(report, net).encode())
        print(f"The page is {out / 'report.html'}", file=sys.stderr if as_json else sys.stdout)


def audit(
    model: options.Model,
    data: DataName,
    eps: Annotated[list[str], typer.Option(help="The radius, such as 0.3 or 8/255. Repeat it for several.")],
    norm: Norm = "linf",
    out: Annotated[
        Path | None, typer.Option(help="The folder for the report and its page. A run resumes from it.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the audit in --out, and start afresh.")
    ] = False,
    limit: Limit = None,
    effort: options.Effort = "standard",
    time_limit: Annotated[
        float | None, typer.Option(help="Seconds after which the best figure so far is given.")
    ] = None,
    curve: Annotated[bool, typer.Option(help="With one --eps and --out, plot a quarter and a half of it too.")] = True,
    fail_under: Annotated[
        str | None,
        typer.Option(help="Exit with 1 unless the robust accuracy is trusted and at least this: 0.4 or 40%."),
    ] = None,
    as_json: Json = False,
    rollouts: options.Rollouts = None,
    batch_size: BatchSize = None,
    weights: options.Weights = None,
    mean: options.Mean = None,
    std: options.Std = None,
    bgr: options.Bgr = False,
    size: options.Size = None,
    classes: options.Classes = None,
    split: options.Split = None,
    label_column: options.LabelColumn = None,
    white_level: options.WhiteLevel = None,
    data_dir: DataDir = None,
    seed: Seed = 0,
    device: Device = None,
) -> None:
    """Find out how robust a network really is."""
    least = None if fail_under is None else options.share("--fail-under", fail_under)
    threats = [options.threat(norm, each) for each in eps]
    if curve and out and len(threats) == 1 and time_limit is None:  # the plot must not take time from the figure
        threats += [threats[0].scaled(share) for share in (0.25, 0.5)]
    group = sources.group()
    net = sources.network(model, device, weights, mean, std, bgr, rollouts)
    source = sources.Source(data, data_dir, classes, size, split, label_column, white_level)
    if out:
        group.on_main(lambda: claim_folder(out, "audit"))
    images, names = source.test(net, limit, out if group.is_main else None)
    began = time.time()
    try:
        report = uf.audit(
            net,
            images.pixels,
            images.labels,
            threats,
            effort=effort,
            seed=seed,
            batch_size=batch_size,
            time_limit=time_limit,
            out=out,
            overwrite=overwrite,
            distributed=group.size > 1,
            progress=True,
            model_name=sources.title(model),
            data_name=sources.title(data),
            image_names=names,
        )
    except KeyboardInterrupt:
        if out and group.is_main and (partial := out / "report.json").exists() and partial.stat().st_mtime >= began:
            _present(uf.Report.load(out), net, out, as_json)
        raise
    if not group.is_main:
        return
    _present(report, net, out, as_json)
    if least is not None and (report.robust_accuracy < least or not report.trusted):
        reason = "is under" if report.robust_accuracy < least else "is not trusted, so it may be under"
        print(f"The robust accuracy, {report.robust_accuracy:.2%}, {reason} {least:.2%}.", file=sys.stderr)
        raise typer.Exit(1)


def compare(
    folders: Annotated[list[Path], typer.Argument(help="Two or more folders that audits wrote.")],
    out: Annotated[Path | None, typer.Option(help="A folder for the comparison's page.")] = None,
    as_json: Json = False,
) -> None:
    """Set reports side by side, with a paired test where they share images."""
    comparison, names = uf.compare(*map(uf.Report.load, folders)), [str(folder) for folder in folders]
    if out:
        claim_folder(out, "compare")
        write_atomically(out / "report.html", uf.reporting.comparison_page(comparison, names).encode())
    if as_json:
        reports = [
            {"folder": n, **r.model_dump(exclude=PER_IMAGE)} for n, r in zip(names, comparison.reports, strict=True)
        ]
        print(
            json.dumps(
                {"reports": reports, "differences": list(map(dataclasses.asdict, comparison.differences))}, indent=2
            )
        )
    else:
        options.show(uf.reporting.comparison_table(comparison, names))

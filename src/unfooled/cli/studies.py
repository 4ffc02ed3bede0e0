"""The `demo` and `reproduce` commands."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import unfooled as uf
from unfooled.cli import options


def demo(
    out: Annotated[Path, Option(help="The folder for the page and the networks.")] = Path("unfooled-demo"),
    seed: options.Seed = 0,
    device: options.Device = None,
) -> None:
    """See a network that looks robust, and the audit that shows it is not."""
    from unfooled.studies.demo import THREAT, run

    result = run(out, seed=seed, device=device)
    options.show(uf.reporting.table(result.rows(), (f"Accuracy at {THREAT}", *result.reports)))
    print(f"{result.headline}\nOpen {out / 'report.html'} to see why.")


def reproduce(
    study: Annotated[str, Argument(help="bio, kernel-vote or combined.")],
    out: Annotated[Path, Option(help="The folder for the page and its data. A run resumes from it.")],
    scale: Annotated[str, Option(help="smoke (2 minutes), laptop (hours on 2 cores) or paper (a GPU).")] = "laptop",
    networks: Annotated[Path | None, Option(help="A folder of trained networks to share between runs.")] = None,
    workers: Annotated[int, Option(help="Processes that share the steps.")] = 1,
    data_dir: options.DataDir = None,
    device: options.Device = None,
) -> None:
    """Repeat a paper's experiments with its own method, and set the audit's figures beside them."""
    from unfooled.studies import reproduce

    record = reproduce(study, out, scale=scale, networks=networks, data_dir=data_dir, device=device, workers=workers)
    options.show(uf.reporting.table([(row[0], row[-1]) for row in record.claim_rows()], ("Claim", "Verdict")))
    print(f"{record.summary()}\nThe figures behind them are in {out / 'report.html'}")

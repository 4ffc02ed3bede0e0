"""The `certify` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

import unfooled as uf
from unfooled.cli import options
from unfooled.cli.sources import DataOptions, ModelOptions

EPS = "The radius to prove, such as 0.5. Without it, each image's largest is sought, which takes all the draws."


def certify(
    model: options.Model,
    loading: ModelOptions,
    source: DataOptions,
    eps: Annotated[str | None, Option(help=EPS)] = None,
    norm: Annotated[str, Option(help="l2, linf or l1.")] = "l2",
    sigma: options.Sigma = None,
    draws: Annotated[int, Option(min=1, help="The most draws of the noise for an image.")] = 100_000,
    error_rate: Annotated[float, Option(help="The most probability that an image's certificate is wrong.")] = 0.001,
    limit: options.Limit = None,
    out: Annotated[Path | None, Option(help="A CSV file with a row for each image.")] = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
    seed: options.Seed = 0,
) -> None:
    """Prove how robust a smoothed model is."""
    from unfooled.evaluation.setup_faults import setup_faults
    from unfooled.reporting import certificates
    from unfooled.runtime.display import as_list, write_csv

    options.require_distinct(out=out, model=model, weights=loading.weights, data=source.data, classes=source.classes)
    options.require_free(out, overwrite)
    threat, net = options.threat(norm, eps), options.smoothed(loading.open(model), sigma)
    images, names, _ = source.test_split(net, limit, None)
    found = uf.certify(
        net, images.pixels, images.labels, threat, draws=draws, error_rate=error_rate, seed=seed, progress=True
    )
    for fault in setup_faults(net, images) if found.certified_accuracy < 0.5 else ():
        options.tell(f"Warning: {fault}")
    if out:
        write_csv(out, {"image": range(len(images)), "name": as_list(names, len(images)), **found.per_image()})
    if as_json:
        print(certificates.as_json(found))
    else:
        options.show(uf.reporting.table(certificates.rows(found)))

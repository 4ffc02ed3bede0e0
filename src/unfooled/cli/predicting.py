"""The `predict` command."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import unfooled as uf
from unfooled.cli import options
from unfooled.cli.sources import ModelOptions
from unfooled.runtime.files import write_atomically

PLOT = "A PNG file for the vote on the first image, or for attention's glimpses on the first 8."


def predict(
    model: options.Model,
    loading: ModelOptions,
    images: Annotated[list[Path], Argument(help="Image files. They are cropped and scaled to fit.")],
    as_json: options.Json = False,
    rollouts: options.Rollouts = None,
    plot: Annotated[Path | None, Option(help=PLOT)] = None,
    overwrite: options.Overwrite = False,
    size: options.Size = None,
    classes: Annotated[Path | None, Option(help="A file with the model's classes in order.")] = None,
    white_level: options.WhiteLevel = None,
    seed: options.Seed = 0,
) -> None:
    """Classify image files."""
    from unfooled.reporting import wording

    for image in images:
        options.require_distinct(plot=plot, model=model, weights=loading.weights, image=image)
    options.require_free(plot, overwrite)
    net = loading.open(model, rollouts)
    listed = uf.data.read_classes(classes) if classes else None
    pixels, names = uf.data.read_files(images, net, classes=listed, size=options.sides(size), white_level=white_level)
    options.tell(f"Data: {len(pixels):,} files; {wording.image_size(pixels.shape[1:])}")
    scores = uf.predict(net, pixels, seed=seed)
    if plot and isinstance(net, uf.defenses.KernelVote):  # the picture must show the very vote that is printed
        scores[:1] = uf.predict(net, pixels[:1], seed=seed)
        write_atomically(plot, uf.reporting.vote_picture(net.explain(pixels[0], seed=seed)))
    elif plot:
        write_atomically(plot, uf.reporting.glimpse_paths(net, pixels, seed=seed))
    rows = [{"image": str(path), **row} for path, row in zip(images, wording.predictions(scores, names), strict=True)]
    print(json.dumps(rows) if as_json else "\n".join("{image}\t{class}\t{confidence:.1%}".format(**r) for r in rows))

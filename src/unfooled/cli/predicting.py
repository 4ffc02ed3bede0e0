"""`predict`."""

import json
from pathlib import Path
from typing import Annotated

import typer

import unfooled as uf
from unfooled.cli import options, sources
from unfooled.runtime.files import write_atomically


def predict(
    model: options.Model,
    images: Annotated[list[Path], typer.Argument(help="Image files. They are cropped and scaled to fit.")],
    as_json: options.Json = False,
    rollouts: options.Rollouts = None,
    plot: Annotated[
        Path | None,
        typer.Option(help="A PNG file for the vote on the first image, or for attention's glimpses on the first 8."),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace --plot if it exists.")] = False,
    weights: options.Weights = None,
    mean: options.Mean = None,
    std: options.Std = None,
    bgr: options.Bgr = False,
    size: options.Size = None,
    classes: Annotated[Path | None, typer.Option(help="A file with the model's classes in order.")] = None,
    white_level: options.WhiteLevel = None,
    seed: options.Seed = 0,
    device: options.Device = None,
) -> None:
    """Classify image files."""
    from unfooled.evaluation.diagnostics.probes import are_probabilities
    from unfooled.reporting.wording import class_name

    for image in images:
        options.require_distinct(plot=plot, model=model, weights=weights, image=image)
    options.require_free(plot, overwrite)
    net = sources.network(model, device, weights, mean, std, bgr, rollouts)
    listed = uf.data.read_classes(classes) if classes else None
    pixels, names = uf.data.read_files(images, net, classes=listed, size=options.sides(size), white_level=white_level)
    options.tell(f"Data: {len(pixels):,} files; {sources.size_of(pixels.shape[1:])}")
    scores = uf.predict(net, pixels, seed=seed)
    if plot and isinstance(net, uf.defenses.KernelVote):  # the picture must show the very vote that is printed
        scores[:1] = uf.predict(net, pixels[:1], seed=seed)
        write_atomically(plot, uf.reporting.vote_picture(net.explain(pixels[0], seed=seed)))
    elif plot:
        write_atomically(plot, uf.reporting.glimpse_paths(net, pixels, seed=seed))
    confidence, answers = (scores if are_probabilities(scores) else scores.softmax(1)).max(1)
    seen = [class_name(names, index) for index in answers.masked_fill(confidence.isnan(), -1).tolist()]
    rows = list(zip(map(str, images), seen, confidence.nan_to_num(0).tolist(), strict=True))
    if as_json:
        print(json.dumps([dict(zip(("image", "class", "confidence"), row, strict=True)) for row in rows]))
    else:
        for path, name, share in rows:
            print(f"{path}\t{name}\t{share:.1%}")

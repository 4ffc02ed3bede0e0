"""`attack`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

import unfooled as uf
from unfooled.cli import options, sources
from unfooled.cli.options import BatchSize, DataDir, DataName, Device, Limit, Norm, Seed
from unfooled.errors import InputError
from unfooled.files import claim_folder, write_atomically

NAMES = "fgsm, bim, pgd, apgd, square, deepfool, carlini-wagner, fmn or boundary."


def attack(
    model: options.Model,
    data: DataName,
    name: Annotated[str, typer.Option("--attack", help=NAMES)] = "pgd",
    norm: Norm = "linf",
    eps: Annotated[
        str | None, typer.Option(help="The radius, such as 8/255. Leave it out for the smallest change.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The folder for the examples and the page.")] = None,
    png: Annotated[bool, typer.Option("--png", help="Also save the examples as PNG files, and judge those.")] = False,
    limit: Limit = None,
    steps: Annotated[int | None, typer.Option(help="Steps, or queries. By default, the attack's own.")] = None,
    step_size: Annotated[str | None, typer.Option(help="The size of a step, such as 2/255.")] = None,
    restarts: Annotated[int | None, typer.Option(help="How many random starts to try.")] = None,
    confidence: Annotated[float | None, typer.Option(help="Carlini-Wagner's kappa.")] = None,
    target: Annotated[str | None, typer.Option(help="The name of the class to reach.")] = None,
    via: Annotated[str | None, typer.Option(help="A second model, to transfer the attack from.")] = None,
    batch_size: BatchSize = None,
    weights: options.Weights = None,
    mean: options.Mean = None,
    std: options.Std = None,
    size: options.Size = None,
    classes: options.Classes = None,
    data_dir: DataDir = None,
    seed: Seed = 0,
    device: Device = None,
) -> None:
    """Run one attack on the test split."""
    import safetensors.torch
    import torch

    from unfooled.data.classes import Matching
    from unfooled.inputs import as_labelled

    length = None if step_size is None else options.number("--step-size", step_size)
    method = options.configured(
        "attack", name, uf.attacks.ATTACKS, steps=steps, step_size=length, restarts=restarts, confidence=confidence
    )
    threat = method.accept(options.threat(norm, eps))
    if png and not out:
        raise InputError("--png needs --out, the folder to write to.")
    net = sources.network(model, device, weights, mean, std)
    pixels, given, files = sources.Source(data, data_dir, classes, size).test(net, limit)
    (images, labels), names, targets = as_labelled(pixels, given), getattr(net, "class_names", None), None
    if target is not None:
        targets = torch.full_like(labels, Matching.of(net, uf.predict(net, images[:1]).shape[1]).find(target))
    source = None if via is None else sources.network(via, device)
    if out:
        claim_folder(out, "attack")
    result = method(
        net, images, labels, threat, targets=targets, via=source, seed=seed, batch_size=batch_size, progress=True
    )
    more = []
    if out:
        record: dict[str, Any] = {
            "format_version": 1,
            "attack": repr(method),
            "norm": threat.norm,
            "radius": threat.radius,
        }
        record |= {field: getattr(result, field).tolist() for field in ("success", "distance", "predictions")}
        for earlier in out.glob(f"png/{'[0-9]' * 5}.png"):
            earlier.unlink()
        if png:
            export = uf.attacks.export_png(net, images, labels, result.examples, threat, out / "png", targets=targets)
            record["png_success"] = export.success.tolist()
            more = [("As PNG files", f"{int(export.success.sum()):,} succeed after rounding to 8 bits")]
        before = uf.predict(net, images, batch_size=batch_size).argmax(1).cpu()
        title = f"{type(method).__name__} on {sources.title(model)}, with {sources.title(data)}"
        page = uf.reporting.attack_page(title, result, threat, images, labels, before, names, more, files)
        write_atomically(out / "examples.safetensors", safetensors.torch.save({"examples": result.examples}))
        write_atomically(out / "attack.json", json.dumps(record).encode())
        write_atomically(out / "report.html", page.encode())
    options.show(uf.reporting.attack_table(result, threat, more))
    if out:
        print(f"The page is {out / 'report.html'}")

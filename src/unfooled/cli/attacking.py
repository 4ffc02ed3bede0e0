"""`attack`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

import typer

import unfooled as uf
from unfooled.cli import options
from unfooled.cli.options import BatchSize, Checkpoint, DataDir, DataName, Device, Limit, Norm, Seed
from unfooled.errors import InputError, choose
from unfooled.files import claim_folder, write_atomically

NAMES = "fgsm, bim, pgd, apgd, square, deepfool, carlini-wagner, fmn or boundary."


def _build(name: str, **given: Any) -> "uf.attacks.Attack":
    kind = choose("attack", name.lower(), uf.attacks.ATTACKS)
    settings = {setting: value for setting, value in given.items() if value is not None}
    known = {field.name for field in dataclasses.fields(kind)}
    if unknown := [setting for setting in settings if setting not in known]:
        raise InputError(f"The attack {name} has no --{unknown[0].replace('_', '-')}.")
    return kind(**settings)


def attack(
    checkpoint: Checkpoint,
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
    via: Annotated[Path | None, typer.Option(help="A second checkpoint, to transfer the attack from.")] = None,
    batch_size: BatchSize = None,
    data_dir: DataDir = None,
    seed: Seed = 0,
    device: Device = None,
) -> None:
    """Run one attack on the test split."""
    import safetensors.torch
    import torch

    size = None if step_size is None else options.number("--step-size", step_size)
    method = _build(name, steps=steps, step_size=size, restarts=restarts, confidence=confidence)
    threat = method.accept(options.threat(norm, eps))
    if png and not out:
        raise InputError("--png needs --out, the folder to write to.")
    net = options.network(checkpoint, device)
    split, names = options.test_split(net, data, data_dir, limit), getattr(net, "class_names", None)
    images, labels, targets = split.images, split.labels, None
    if target is not None:
        classes = {each: index for index, each in enumerate(names or map(str, range(int(labels.max()) + 1)))}
        targets = torch.full_like(labels, choose("class", target, classes))
    source = None if via is None else options.network(via, device)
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
        title = f"{type(method).__name__} on {checkpoint.name}, with {data}"
        page = uf.reporting.attack_page(title, result, threat, images, labels, before, names, more)
        write_atomically(out / "examples.safetensors", safetensors.torch.save({"examples": result.examples}))
        write_atomically(out / "attack.json", json.dumps(record).encode())
        write_atomically(out / "report.html", page.encode())
    options.show(uf.reporting.attack_table(result, threat, more))
    if out:
        print(f"The page is {out / 'report.html'}")

"""`attack`."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import typer

import unfooled as uf
from unfooled.cli import options, sources
from unfooled.cli.options import BatchSize, DataDir, DataName, Device, Limit, Norm, Seed
from unfooled.errors import InputError
from unfooled.runtime.files import claim_folder, replaced_together, write_atomically

NAMES = "fgsm, bim, pgd, apgd, square, deepfool, carlini-wagner, fmn or boundary."


def _surrogate(name: str, images: "uf.data.Split", device: str | None, weights: Path | None, *preparation: Any) -> Any:
    """The model of `--via`, unless it is untrained or set up wrongly, which would make any target look robust."""
    from unfooled.models.digests import model_digest

    net = sources.network(name, device, weights, *preparation)
    if (
        not (weights or hasattr(net, "weights_used"))
        and len({model_digest(uf.open_model(name, seed=n)) for n in (0, 1)}) > 1
    ):
        raise InputError(f"--via {name} draws its weights at random. Give its trained ones with --via-weights.")
    for fault in sources.setup_faults(net, images):
        raise InputError(f"--via {name}: " + re.sub(r"--(weights|mean|std|bgr)", r"--via-\1", fault))
    return net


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
    via_weights: Annotated[Path | None, typer.Option(help="Like --weights, for the second model.")] = None,
    via_mean: Annotated[str | None, typer.Option(help="Like --mean, for the second model.")] = None,
    via_std: Annotated[str | None, typer.Option(help="Like --std, for the second model.")] = None,
    via_bgr: Annotated[bool, typer.Option("--via-bgr", help="Like --bgr, for the second model.")] = False,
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
    """Run one attack on the test split."""
    import torch

    from unfooled.data.classes import Matching
    from unfooled.runtime.storage import write_images

    length = None if step_size is None else options.number("--step-size", step_size)
    method = options.configured(
        "attack", name, uf.attacks.ATTACKS, steps=steps, step_size=length, restarts=restarts, confidence=confidence
    )
    threat = method.accept(options.threat(norm, eps))
    if png and not out:
        raise InputError("--png needs --out, the folder to write to.")
    if via is None and (via_weights or via_mean or via_std or via_bgr):
        raise InputError("--via-weights, --via-mean, --via-std and --via-bgr are for the model that --via names.")
    net: Any = sources.network(model, device, weights, mean, std, bgr)
    source = sources.Source(data, data_dir, classes, size, split, label_column, white_level)
    if out:
        claim_folder(out, "attack")
        if others := [
            file for file in out.glob("png/*") if not re.fullmatch(r"\d{5,}\.png|\..*|Thumbs\.db", file.name)
        ]:
            raise InputError(f"{others[0]} is not from an attack, and its folder would be replaced. Move it.")
    test, files = source.test(net, limit, out)
    images, labels, targets, more = test.pixels, test.labels, None, []
    for fault in sources.setup_faults(net, test, batch_size):
        options.tell(f"Warning: {fault}")
    if target is not None:
        targets = torch.full_like(labels, Matching.of(net, uf.predict(net, images[:1]).shape[1]).find(target))
        more.append(("Of the target class", f"{int((targets == labels).sum()):,}, which need no change"))
    other = None if via is None else _surrogate(via, test, device, via_weights, via_mean, via_std, via_bgr)
    result = method(
        net, images, labels, threat, targets=targets, via=other, seed=seed, batch_size=batch_size, progress=True
    )
    if out:
        record: dict[str, Any] = {
            "format_version": 1,
            "attack": repr(method),
            "norm": threat.norm,
            "radius": threat.radius,
        }
        record |= {field: getattr(result, field).tolist() for field in ("success", "distance", "predictions")}
        with replaced_together(out, ["attack.json", "examples.safetensors", "report.html", "png"]) as staging:
            if png:
                export = uf.attacks.export_png(
                    net, images, labels, result.example_rows, threat, staging / "png", targets=targets
                )
                record["png_success"] = export.success.tolist()
                more.append(("As PNG files", f"{int(export.success.sum()):,} succeed after rounding to 8 bits"))
            before = uf.predict(net, images, batch_size=batch_size).argmax(1).cpu()
            title = f"{type(method).__name__} on {sources.title(model)}, with {sources.title(data)}"
            page = uf.reporting.attack_page(title, result, threat, images, labels, before, net.class_names, more, files)
            write_images(staging / "examples.safetensors", {"examples": result.example_rows})
            write_atomically(staging / "attack.json", json.dumps(record).encode())
            write_atomically(staging / "report.html", page.encode())
    options.show(uf.reporting.attack_table(result, threat, more))
    if out:
        print(f"The page is {out / 'report.html'}")

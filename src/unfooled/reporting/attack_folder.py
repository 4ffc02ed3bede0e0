"""The folder that `unfooled attack` writes: a record, the examples, a page and, if asked for, PNG files."""

import json
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from unfooled.attacks import Attack, Result, export_png
from unfooled.data import Split
from unfooled.errors import InputError
from unfooled.reporting.pages import attack_page
from unfooled.runtime.files import claim_folder, replaced_together, write_atomically
from unfooled.runtime.prediction import predict
from unfooled.runtime.storage import write_images
from unfooled.threats import Threat


def claim_attack_folder(folder: Path) -> None:
    """Take a folder for an attack's output.

    Args:
        folder: A folder that is new, empty, or from an earlier attack.

    Raises:
        InputError: The folder holds files of the user's own, which would be replaced.
    """
    claim_folder(folder, "attack")
    for file in folder.glob("png/*"):
        if not re.fullmatch(r"\d{5,}\.png|\..*|Thumbs\.db", file.name):
            raise InputError(f"{file} is not from an attack, and its folder would be replaced. Move it.")


def save_attack(
    folder: Path,
    title: str,
    attack: Attack,
    threat: Threat,
    net: Any,
    test: Split,
    targets: Tensor | None,
    result: Result,
    more: list[tuple[str, str]],
    image_names: list[str] | None,
    batch_size: int | None,
    png: bool,
) -> list[tuple[str, str]]:
    """Write an attack's files, which docs/formats.md describes. They replace an earlier attack's all at once.

    Args:
        folder: The folder that `claim_attack_folder` has taken.
        title: The title of the page.
        attack: The attack that was run.
        threat: The threat that it was run in.
        net: The attacked model, which has `class_names`.
        test: The clean images and their labels.
        targets: Each image's target class, or None if the attack was untargeted.
        result: What the attack returned.
        more: Further rows for the page's table.
        image_names: Each image's file name, if it has one.
        batch_size: The most images that the model may see at once.
        png: Whether to save the examples as PNG files too, and to judge them again after rounding.

    Returns:
        The further rows of the page's table: `more` and, with `png`, one on the PNG files.
    """
    x, y = test.pixels, test.labels
    record = {"format_version": 1, "attack": repr(attack), "norm": threat.norm, "radius": threat.radius}
    record |= {field: getattr(result, field).tolist() for field in ("success", "distance", "predictions")}
    with replaced_together(folder, ["attack.json", "examples.safetensors", "report.html", "png"]) as staging:
        if png:
            success = export_png(net, x, y, result.example_rows, threat, staging / "png", targets=targets).success
            record["png_success"] = success.tolist()
            more = [*more, ("As PNG files", f"{int(success.sum()):,} succeed after rounding to 8 bits")]
        before = predict(net, x, batch_size=batch_size).argmax(1).cpu()
        page = attack_page(title, result, threat, x, y, before, net.class_names, more, image_names)
        write_images(staging / "examples.safetensors", {"examples": result.example_rows})
        write_atomically(staging / "attack.json", json.dumps(record).encode())
        write_atomically(staging / "report.html", page.encode())
    return more

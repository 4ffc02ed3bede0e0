"""What `unfooled attack` prints, and the folder that it writes: a record, the examples, a page and PNG files."""

import json
import math
import re
from pathlib import Path
from typing import Any

from unfooled.attacks import Attack, Result, export_png
from unfooled.attacks.base import NoChange
from unfooled.data import Split
from unfooled.errors import InputError
from unfooled.evaluation.report import EXAMPLES, PAGE, TABLE
from unfooled.evaluation.statistics import accuracy, interval
from unfooled.reporting.pages import attack_page
from unfooled.reporting.wording import percent, span
from unfooled.runtime.display import as_list, write_csv
from unfooled.runtime.files import claim_folder, replaced_together, write_atomically
from unfooled.runtime.storage import write_images
from unfooled.threats import L2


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


class AttackRun:
    """An `attack`'s `result` on a `test` split, with the clean answers of `net`, which has `class_names`.

    `goal` holds the attack's `targets`, `top_k` and `abstain`. An image counts as correct under attack if it was so
    when clean, and its example neither meets the goal nor, if there is a target, is another wrong class.
    """

    def __init__(
        self,
        attack: Attack,
        net: Any,
        test: Split,
        goal: dict[str, Any],
        result: Result,
        seed: int,
        batch_size: int | None,
    ) -> None:
        self.attack, self.net, self.test, self.goal, self.result = attack, net, test, goal, result
        clean = NoChange()(net, test.pixels, test.labels, L2(), top_k=goal["top_k"], seed=seed, batch_size=batch_size)
        self.before, self.clean = clean.predictions.cpu(), ~clean.success.cpu()
        unharmed = ~result.success if goal.get("targets") is None else result.predictions == result.labels
        self.robust, self.png_success = self.clean & unharmed.cpu(), list[bool]()

    def rows(self) -> list[tuple[str, str]]:
        """The rows that the tables have beyond `attack_rows`."""
        rows = [("Clean accuracy", percent(accuracy(self.clean)))]
        rows += [
            ("Accuracy under attack", percent(accuracy(self.robust))),
            ("95% interval", span(interval(self.robust))),
        ]
        if (target := self.goal.get("targets")) is not None:
            rows.append(("Of the target class", f"{int((self.test.labels == target).sum()):,}, which need no change"))
        if self.png_success:
            rows.append(("As PNG files", f"{sum(self.png_success):,} succeed after rounding to 8 bits"))
        return rows

    def summary(self) -> dict[str, Any]:
        """The record without its per-image lists."""
        result, threat, median = self.result, self.result.threat, self.result.median_distance
        return {
            "format_version": 1,
            "attack": repr(self.attack),
            "norm": threat.norm,
            "radius": threat.radius,
            "threat": str(threat),
            "target": self.goal.get("targets"),
            "top_k": self.goal["top_k"],
            "abstain": self.goal.get("abstain"),
            "images": len(self.clean),
            "clean_accuracy": accuracy(self.clean),
            "robust_accuracy": accuracy(self.robust),
            "interval": interval(self.robust),
            "success_rate": accuracy(result.success),
            "median_distance": median if math.isfinite(median) else None,
            "forward_passes": result.passes.forward,
            "backward_passes": result.passes.backward,
        }

    def save(self, folder: Path, title: str, image_names: list[str] | None, png: bool) -> None:
        """Write the files that docs/formats.md describes, in place of an earlier attack's, all at once.

        With `png`, the examples are also saved as PNG files, and judged again after rounding.
        """
        result, threat, x, y = self.result, self.result.threat, self.test.pixels, self.test.labels
        record = self.summary() | {n: getattr(result, n).tolist() for n in ("success", "distance", "predictions")}
        columns = {"image": range(len(y)), "name": image_names, "clean_prediction": self.before, **result.per_image()}
        with replaced_together(folder, ["attack.json", EXAMPLES, PAGE, TABLE, "png"]) as staging:
            if png:
                export = export_png(self.net, x, y, result.example_rows, threat, staging / "png", **self.goal)
                record["png_success"] = self.png_success = export.success.tolist()
            page = attack_page(title, result, threat, x, y, self.before, self.net.class_names, self.rows(), image_names)
            write_images(staging / EXAMPLES, {"examples": result.example_rows})
            write_atomically(staging / "attack.json", json.dumps(record).encode())
            write_atomically(staging / PAGE, page.encode())
            write_csv(staging / TABLE, {name: as_list(column, len(y)) for name, column in columns.items()})

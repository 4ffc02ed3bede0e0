"""The report: the typed, versioned record that the table, the page and the comparison all read."""

import math
from pathlib import Path
from typing import Any, ClassVar, Self

import pydantic
import safetensors
import torch
from pydantic import ConfigDict, Field, PrivateAttr
from torch import Tensor

from unfooled.errors import InputError, require_size
from unfooled.evaluation import statistics
from unfooled.evaluation.records import (
    Check,
    Classes,
    Corruption,
    Finding,
    Margins,
    MaskRecord,
    Part,
    Point,
    QueryPoint,
    Radii,
    Shares,
    StageRecord,
)
from unfooled.runtime.display import Displayed, as_list, data_frame, write_csv
from unfooled.runtime.files import PathLike, replaced_together, write_atomically
from unfooled.runtime.records import Versioned
from unfooled.runtime.storage import Pixels, as_floats, open_images, release, write_images
from unfooled.threats import Threat, require_threat, stored_threat

RECORD, EXAMPLES, RUN, PAGE = "report.json", "examples.safetensors", "run.json", "report.html"
TABLE = "images.csv"
PER_IMAGE = (
    "image_names",
    "labels",
    "targets",
    "clean",
    "robust",
    "clean_predictions",
    "predictions",
    "clean_margins",
    "margins",
    "radii",
    "found_by",
    "certified_radii",
)


def _as_radius(radius: Any) -> float:
    """One of a report's own radii may be given as it is, as a tensor."""
    value = radius.item() if isinstance(radius, Tensor) and radius.numel() == 1 else radius
    require_size("The radius", value, zero=True)
    return float(value)


class Report(Versioned, Displayed):
    """What an audit found. Fields that a report of format version 1 lacks are None, or empty.

    Attributes:
        clean_accuracy: The accuracy on the unchanged images, from 0 to 1.
        robust_accuracy: The accuracy on the strongest examples found, at the largest radius. With no radius, it is
            the share of images for which no example of any size was found.
        interval: The 95% confidence interval of `robust_accuracy`.
        complete: Neither a time limit nor Ctrl-C cut the audit short.
        findings: What looked wrong. One that is not resolved makes `trusted` false.
        checks: Every test that the audit ran on the model and on itself.
        norm: The threat's name, such as "linf", or "union".
        radius: Its largest radius. It is None if the smallest examples were sought, and 1 for a union.
        mask: The threat's mask, if it has one.
        parts: For a union, what was found in each of its threats alone.
        targets: Each image's target class, if the attacker had to reach one.
        top_k: An image counts as correct while its label is among this many highest scores.
        abstain: The class that means "rejected", if there is one.
        curve: The accuracy at 0 and at each radius, in rising order. With no radius, it has some round ones.
        corruptions: The accuracy under common corruptions, if that was asked for.
        query_curve: The accuracy as the queries grew, if the audit had to attack without gradients.
        stages: What each attack spent and broke.
        model_name: What the report calls the model.
        data_name: What it calls the data.
        split_name: Which split of the data it covers.
        weights: Where the model's weights came from, if the library loaded them.
        preprocessing: How the images are scaled and normalised for the model, as far as the library knows.
        class_names: The model's names for its classes, if it has any.
        image_names: What the report calls each image.
        effort: The audit's level of effort.
        seed: Its seed.
        draws: How often each example was scored, which is 1 unless the model is random.
        forward_passes: The forward passes of the whole audit.
        backward_passes: Its backward passes.
        seconds: Its duration.
        date: The day on which it ended, in UTC.
        version: The version of unfooled that made it. Like the digests, it is None for version 0.3.0.
        model_digest: A hash of the model's weights and code.
        data_digest: A hash of the images and labels.
        labels: Each image's label.
        clean: For each image, 1 if it is classified correctly and 0 if not; for a random model, the share of draws.
        robust: The same for each image's example.
        clean_predictions: The model's answer to each image, or -1 where its scores are NaN.
        predictions: Its answer to each example.
        clean_margins: By how much the model's scores for each image favour its label.
        margins: How far its scores for each example are from the attacker's goal. Past the goal they are negative.
        radii: The size of each image's smallest adversarial example that was found: 0 if it is misclassified as it is,
            and infinity if none was found. Only an audit with no radius searches for the smallest.
        found_by: The name of the stage that found each image's adversarial example, or None.
        certified_radii: For a smoothed model, the radius within which each image is proven robust, or 0. If the audit
            has a radius, sampling stopped as soon as that one was decided.
        format_version: The version of the format of `report.json`.
    """

    model_config = ConfigDict(arbitrary_types_allowed=True, protected_namespaces=())
    NEWEST: ClassVar[int] = 2

    format_version: int = 2
    clean_accuracy: float
    robust_accuracy: float
    interval: tuple[float, float]
    complete: bool
    findings: list[Finding]
    checks: list[Check] = Field(default=[], repr=False)
    norm: str
    radius: float | None
    mask: MaskRecord | None = None
    parts: list[Part] = Field(default=[])
    targets: Classes | None = None
    top_k: int = 1
    abstain: int | None = None
    curve: list[Point] = Field(min_length=2)
    corruptions: list[Corruption] = Field(default=[])
    query_curve: list[QueryPoint] = Field(default=[], repr=False)
    stages: list[StageRecord]
    model_name: str
    data_name: str | None = None
    split_name: str | None = None
    weights: str | None = None
    preprocessing: str | None = None
    class_names: list[str] | None = None
    image_names: list[str] | None = Field(default=None, repr=False)
    effort: str
    seed: int
    draws: int
    forward_passes: int
    backward_passes: int
    seconds: float
    date: str | None = None
    version: str | None = None
    model_digest: str | None = Field(default=None, repr=False)
    data_digest: str | None = Field(default=None, repr=False)
    labels: Classes = Field(repr=False)
    clean: Shares = Field(repr=False)
    robust: Shares = Field(repr=False)
    clean_predictions: Classes = Field(repr=False)
    predictions: Classes = Field(repr=False)
    clean_margins: Margins | None = None
    margins: Margins | None = None
    radii: Radii | None = None
    found_by: list[str | None] | None = None
    certified_radii: Radii | None = None
    _pictures: dict[str, Pixels] = PrivateAttr(default_factory=dict)
    _device: torch.device = PrivateAttr(default=torch.device("cpu"))

    @pydantic.model_validator(mode="after")
    def _one_entry_per_image(self) -> Self:
        columns = [*(getattr(self, name) for name in PER_IMAGE), *(part.robust for part in self.parts)]
        if len({len(column) for column in columns if column is not None}) > 1:
            raise ValueError("the per-image lists differ in length")
        if self.radius is None and self.radii is None:
            raise ValueError("it has neither a radius nor each image's")
        if not len(self.labels):
            raise ValueError("it has no images")
        if not abs(self.robust_accuracy - statistics.accuracy(self.robust)) < 1e-4:
            raise ValueError("its robust accuracy is not that of its images")
        return self

    def __repr__(self) -> str:
        figure = f"{self.robust_accuracy:.1%} robust"
        if (median := self.median_radius) is not None:
            figure = f"median radius {self.threat.spell_roughly(median)}"
        doubt = "trusted" if self.trusted else "not trusted"
        return f"Report({self.threat}, {len(self.labels):,} images: {self.clean_accuracy:.1%} clean, {figure}, {doubt})"

    __str__ = __repr__

    @pydantic.computed_field  # type: ignore[prop-decorator]
    @property
    def median_radius(self) -> float | None:
        """With no radius, the least one that fools half of the correctly classified images. Otherwise it is None."""
        if self.radius is not None or self.radii is None:
            return None
        return float(self.radii[self.radii > 0].median().nan_to_num(0, math.inf))

    @property
    def certified(self) -> Tensor | None:
        """For a smoothed model, whether each image is proven robust at the largest radius or, with none, at some."""
        return None if self.certified_radii is None else self.certified_radii > (self.radius or 0)

    @pydantic.computed_field  # type: ignore[prop-decorator]
    @property
    def certified_accuracy(self) -> float | None:
        """The share of the images that is `certified`. It is a lower bound, as `robust_accuracy` is an upper one."""
        return None if (certified := self.certified) is None else statistics.accuracy(certified)

    @pydantic.computed_field  # type: ignore[prop-decorator]
    @property
    def trusted(self) -> bool:
        """False when the audit has reason to doubt its own figure."""
        return all(finding.resolved for finding in self.findings)

    @property
    def threat(self) -> Threat:
        """The threat at the largest radius, without its mask. A user's own kind can only be shown."""
        parts = [stored_threat(part.norm, part.radius) for part in self.parts]
        return require_threat(parts) if parts else stored_threat(self.norm, self.radius)

    def robust_at(self, radius: float) -> Tensor:
        """Tell which images are robust at a radius.

        Args:
            radius: Any radius, if the audit had none. Otherwise it must be the audit's largest.

        Returns:
            1 for each image that has no adversarial example within it, and 0 for the others.

        Raises:
            InputError: The audit did not cover this radius.
        """
        radius = _as_radius(radius)
        if self.radius is None and self.radii is not None:
            return (self.radii > torch.tensor(radius, dtype=self.radii.dtype)).float()
        if not math.isclose(radius, self.radius or 0, rel_tol=1e-6):
            audited = ", ".join(f"{point.radius:g}" for point in self.curve)
            raise InputError(
                f"This audit covers the radii {audited}. For any radius, audit with a threat that has none."
            )
        return self.robust

    def accuracy_at(self, radius: float) -> float:
        """Read the security curve.

        Args:
            radius: Any radius, if the audit had none. Otherwise it must be one of those in `curve`.

        Returns:
            The robust accuracy at that radius, from 0 to 1.

        Raises:
            InputError: The audit did not cover this radius.
        """
        radius = _as_radius(radius)
        for point in self.curve if self.radius is not None else ():
            if math.isclose(point.radius, radius, rel_tol=1e-6):
                return point.accuracy
        return statistics.accuracy(self.robust_at(radius))

    def per_image(self) -> dict[str, list[Any]]:
        """List what the report knows of each image, as docs/formats.md describes it.

        Returns:
            The columns of a table with a row for each image, by their names.
        """
        count, names = len(self.labels), dict(enumerate(self.class_names or ()))
        columns: dict[str, Any] = {"image": range(count), "name": self.image_names}
        classes = {"label": self.labels, "clean_prediction": self.clean_predictions, "prediction": self.predictions}
        for name, column in (classes if self.targets is None else classes | {"target": self.targets}).items():
            columns[name] = column
            if names:
                columns[f"{name}_name"] = list(map(names.get, column.tolist()))
        columns |= {"clean": self.clean, "robust": self.robust}
        columns |= {f"robust_{n}_{part.norm}": part.robust for n, part in enumerate(self.parts, 1)}
        columns |= {"clean_margin": self.clean_margins, "margin": self.margins}
        columns |= {"radius": self.radii, "stage": self.found_by}
        columns |= {} if self.certified_radii is None else {"certified_radius": self.certified_radii}
        return {name: as_list(column, count) for name, column in columns.items()}

    def to_pandas(self) -> Any:
        """Make a table with a row for each image. This needs pandas.

        Returns:
            A `DataFrame` with the columns of `per_image`.
        """
        return data_frame(self.per_image())

    def to_csv(self, path: PathLike) -> None:
        """Write a table with a row for each image, and the columns of `per_image`.

        Args:
            path: The file, which is replaced. A name that a spreadsheet would take for a formula gets an apostrophe.
        """
        write_csv(path, self.per_image())

    @property
    def images(self) -> Tensor:
        """The clean images. Those of a report with a folder are read when they are first asked for."""
        return self._whole("images")

    @property
    def examples(self) -> Tensor:
        """The strongest example found for each image. They too stay on disk until they are asked for."""
        return self._whole("examples")

    def _whole(self, name: str) -> Tensor:
        self._pictures[name] = whole = as_floats(self.rows(name)[:]).to(self._device)
        return whole

    def rows(self, name: str) -> Pixels:
        """Get at the pictures without reading them all.

        Args:
            name: "images" or "examples".

        Returns:
            Something to slice like a tensor. Images that were given as bytes still are.

        Raises:
            InputError: The report was read without them, or made under `torchrun` by another process than the first.
        """
        if name not in self._pictures:
            raise InputError(
                f"This report has no {name}. Load it from a folder that has its {EXAMPLES}. Under torchrun, only the "
                "first process's report has them at once."
            )
        return self._pictures[name]

    def _attach_file(self, folder: Path) -> None:
        try:
            self._pictures = dict(open_images(folder / EXAMPLES, ("images", "examples")))
        except (OSError, KeyError, safetensors.SafetensorError) as error:
            raise InputError(f"{folder / EXAMPLES} is missing or damaged ({error}).") from error
        if {len(rows) for rows in self._pictures.values()} != {len(self.labels)}:
            raise InputError(f"{folder / EXAMPLES} belongs to another report than {folder / RECORD}.")

    def to(self, device: torch.device) -> Self:
        """Choose where `images` and `examples` are loaded.

        Args:
            device: The device.

        Returns:
            This report.
        """
        self._device = device
        return self

    def save(self, folder: PathLike) -> None:
        """Write `report.json` and `examples.safetensors`. They replace an earlier report, and nothing else.

        Args:
            folder: Where to write them.

        Raises:
            InputError: A file of one of those names is there, and is no part of a report.
        """
        folder = Path(folder)
        if (folder / RECORD).exists():
            Report.parse((folder / RECORD).read_bytes(), folder / RECORD)
        elif (folder / EXAMPLES).exists() and not (folder / RUN).exists():
            raise InputError(f"{folder / EXAMPLES} belongs to something else. Choose another folder.")
        self._write(folder)

    def _write(self, folder: Path) -> None:
        """Like `save`, whatever the files were. An earlier report's page and table go with that report."""
        names = [RECORD, EXAMPLES, PAGE, TABLE] if (folder / RECORD).exists() else [RECORD, EXAMPLES]
        with replaced_together(folder, names) as staging:
            write_images(staging / EXAMPLES, {name: self.rows(name) for name in ("images", "examples")})
            write_atomically(staging / RECORD, self.model_dump_json().encode())
            release(folder / EXAMPLES)

    @classmethod
    def load(cls, folder: PathLike) -> Self:
        """Read a saved report, of this or any earlier version.

        Args:
            folder: Its folder, or the path of its `report.json`.

        Returns:
            The report. Its images stay on disk until they are asked for.

        Raises:
            InputError: A file is missing or damaged, or comes from a later version.
        """
        path = Path(folder) if Path(folder).is_file() else Path(folder, RECORD)
        if not path.is_file():
            raise InputError(f"There is no {RECORD} in {folder}.")
        report = cls.parse(path.read_bytes(), path)
        report._attach_file(path.parent)
        return report

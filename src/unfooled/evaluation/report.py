"""The report: the typed, versioned record that the table, the page and the comparison all read."""

from pathlib import Path
from typing import Annotated, Any, Self

import pydantic
import safetensors
import torch
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, PrivateAttr
from torch import Tensor

from unfooled.errors import InputError
from unfooled.evaluation import statistics
from unfooled.runtime.files import PathLike, replaced_together, write_atomically
from unfooled.runtime.records import Versioned
from unfooled.runtime.storage import Pixels, as_floats, open_images, release, write_images
from unfooled.threats import Threat, stored_threat

RECORD, EXAMPLES, RUN, PAGE = "report.json", "examples.safetensors", "run.json", "report.html"


def _column(dtype: torch.dtype) -> BeforeValidator:
    def read(values: Any) -> Tensor:
        try:
            return torch.as_tensor(values, dtype=dtype).cpu().view(len(values))
        except (TypeError, RuntimeError) as error:
            raise ValueError("must be a list of numbers") from error

    return BeforeValidator(read)


_AS_LIST = PlainSerializer(lambda tensor: tensor.tolist())
Shares = Annotated[Tensor, _column(torch.float32), _AS_LIST]
Classes = Annotated[Tensor, _column(torch.int64), _AS_LIST]


class Finding(BaseModel):
    """Something that looked wrong.

    Attributes:
        code: Its kind, such as "zero-gradient". docs/audit.md lists them.
        message: What was seen, and what the audit did about it.
        resolved: The audit worked around it, so that the figure can still be trusted.
    """

    code: str
    message: str
    resolved: bool


class Check(BaseModel):
    """A test that the audit ran on the model or on itself.

    Attributes:
        name: Which test it was. docs/audit.md lists them.
        passed: Whether it found nothing wrong.
        value: What it measured.
        view: The name of the surrogate that was tested, if it was one.
        message: The outcome in words.
    """

    name: str
    passed: bool
    value: float
    view: str | None = None
    message: str


class StageRecord(BaseModel):
    """One attack's part in an audit.

    Attributes:
        name: Its name in docs/algorithm.md.
        passes: The forward and backward passes that it spent.
        breaks: The images that it was the first to break; for a random model, their expected number.
    """

    name: str
    passes: int
    breaks: float


class Point(BaseModel):
    """One point of the curve of accuracy against the radius.

    Attributes:
        radius: The radius, which is 0 for the clean images.
        accuracy: The accuracy under attack at that radius.
        interval: Its 95% confidence interval.
    """

    radius: float
    accuracy: float
    interval: tuple[float, float]


class QueryPoint(BaseModel):
    """One point of the curve of accuracy against the queries that black-box attacks have made.

    Attributes:
        queries: How often the model had been run for each image, on average.
        accuracy: The accuracy on the strongest examples found by then.
    """

    queries: float
    accuracy: float


class Report(Versioned):
    """What an audit found.

    Attributes:
        clean_accuracy: The accuracy on the unchanged images, from 0 to 1.
        robust_accuracy: The accuracy on the strongest examples found, at the largest radius.
        interval: The 95% confidence interval of `robust_accuracy`.
        complete: Neither a time limit nor Ctrl-C cut the audit short.
        findings: What looked wrong. One that is not resolved makes `trusted` false.
        checks: Every test that the audit ran on the model and on itself.
        norm: The threat's name, such as "linf".
        radius: Its largest radius.
        curve: The accuracy at 0 and at each radius, in rising order.
        query_curve: The accuracy as the queries grew, if the audit had to attack without gradients.
        stages: What each attack spent and broke.
        model_name: What the report calls the model.
        data_name: What it calls the data.
        class_names: The model's names for its classes, if it has any.
        image_names: What the report calls each image.
        effort: The audit's level of effort.
        seed: Its seed.
        draws: How often each example was scored, which is 1 unless the model is random.
        forward_passes: The forward passes of the whole audit.
        backward_passes: Its backward passes.
        seconds: Its duration.
        version: The version of unfooled that made it. Like the digests, it is None for version 0.3.0.
        model_digest: A hash of the model's weights and code.
        data_digest: A hash of the images and labels.
        labels: Each image's label.
        clean: For each image, 1 if it is classified correctly and 0 if not; for a random model, the share of draws.
        robust: The same for each image's example.
        clean_predictions: The model's answer to each image, or -1 where its scores are NaN.
        predictions: Its answer to each example.
        format_version: The version of the format of `report.json`.
    """

    model_config = ConfigDict(arbitrary_types_allowed=True, protected_namespaces=())

    clean_accuracy: float
    robust_accuracy: float
    interval: tuple[float, float]
    complete: bool
    findings: list[Finding]
    checks: list[Check] = Field(default=[], repr=False)
    norm: str
    radius: float
    curve: list[Point] = Field(min_length=2)
    query_curve: list[QueryPoint] = Field(default=[], repr=False)
    stages: list[StageRecord]
    model_name: str
    data_name: str | None = None
    class_names: list[str] | None = None
    image_names: list[str] | None = Field(default=None, repr=False)
    effort: str
    seed: int
    draws: int
    forward_passes: int
    backward_passes: int
    seconds: float
    version: str | None = None  # of unfooled; like the digests, reports from before 0.4.0 have none
    model_digest: str | None = Field(default=None, repr=False)
    data_digest: str | None = Field(default=None, repr=False)
    labels: Classes = Field(repr=False)
    clean: Shares = Field(repr=False)
    robust: Shares = Field(repr=False)
    clean_predictions: Classes = Field(repr=False)
    predictions: Classes = Field(repr=False)
    _pictures: dict[str, Pixels] = PrivateAttr(default_factory=dict)
    _device: torch.device = PrivateAttr(default=torch.device("cpu"))

    @pydantic.model_validator(mode="after")
    def _one_entry_per_image(self) -> Self:
        if len(set(map(len, (self.labels, self.clean, self.robust, self.clean_predictions, self.predictions)))) > 1:
            raise ValueError("the per-image lists differ in length")
        if not len(self.labels):
            raise ValueError("it has no images")
        if not abs(self.robust_accuracy - statistics.accuracy(self.robust)) < 1e-4:
            raise ValueError("its robust accuracy is not that of its images")
        return self

    @pydantic.computed_field  # type: ignore[prop-decorator]
    @property
    def trusted(self) -> bool:
        """False when the audit has reason to doubt its own figure."""
        return all(finding.resolved for finding in self.findings)

    @property
    def threat(self) -> Threat:
        """The threat at the largest radius. A user's own kind of threat is a stand-in that can only be shown."""
        return stored_threat(self.norm, self.radius)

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
            InputError: The report was made under `torchrun`, by another process than the first.
        """
        if name not in self._pictures:
            raise InputError(f"This report has no {name}: under torchrun, only the first process's has. Load it.")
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
        """Like `save`, whatever the files were. An earlier report's page goes with that report."""
        names = [RECORD, EXAMPLES, PAGE] if (folder / RECORD).exists() else [RECORD, EXAMPLES]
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

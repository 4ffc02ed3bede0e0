"""The report: the typed, versioned record that the table, the page and the comparison all read."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import safetensors
import torch
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PrivateAttr,
    computed_field,
    model_validator,
)
from torch import Tensor

from unfooled.errors import InputError
from unfooled.evaluation import statistics
from unfooled.runtime.files import PathLike, replaced_together, write_atomically
from unfooled.runtime.records import Versioned
from unfooled.runtime.storage import Pixels, as_floats, open_images, release, write_images
from unfooled.threats import NORMS, Threat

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
    """Something that looked wrong. It is `resolved` if the audit worked around it, so that the figure stands."""

    code: str
    message: str
    resolved: bool


class Check(BaseModel):
    """A test that the audit ran on the model or on itself. docs/audit.md says what each one's `value` measures.

    `view` names the surrogate that was tested, if it was one. `message` gives the outcome in words.
    """

    name: str
    passed: bool
    value: float
    view: str | None = None
    message: str


class Stage(BaseModel):
    """One attack's part in the audit: the passes it spent, and the images it broke first."""

    name: str
    passes: int
    breaks: float


class Point(BaseModel):
    radius: float
    accuracy: float
    interval: tuple[float, float]

    @classmethod
    def of(cls, radius: float, right: Tensor) -> Self:
        return cls(radius=radius, accuracy=statistics.accuracy(right), interval=statistics.interval(right))


class Report(Versioned):
    """What an audit found. docs/formats.md describes each field."""

    model_config = ConfigDict(arbitrary_types_allowed=True, protected_namespaces=())

    clean_accuracy: float
    robust_accuracy: float
    interval: tuple[float, float]
    complete: bool
    findings: list[Finding]
    checks: list[Check] = Field(default=[], repr=False)
    norm: Literal["linf", "l2", "l1"]
    radius: float
    curve: list[Point] = Field(min_length=2)
    stages: list[Stage]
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

    @model_validator(mode="after")
    def _one_entry_per_image(self) -> Self:
        if {len(each) for each in (self.clean, self.robust, self.clean_predictions, self.predictions)} != {
            len(self.labels)
        }:
            raise ValueError("the per-image lists differ in length")
        if not len(self.labels):
            raise ValueError("it has no images")
        if not abs(self.robust_accuracy - statistics.accuracy(self.robust)) < 1e-4:
            raise ValueError("its robust accuracy is not that of its images")
        return self

    @computed_field  # type: ignore[prop-decorator]
    @property
    def trusted(self) -> bool:
        """False when the audit has reason to doubt its own figure."""
        return all(finding.resolved for finding in self.findings)

    @property
    def threat(self) -> Threat:
        return NORMS[self.norm](self.radius)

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
        """`images` or `examples`, to be sliced without reading the rest. Images that were given as bytes still are."""
        if name not in self._pictures:
            raise InputError(f"This report has no {name}: under torchrun, only the first process's has. Load it.")
        return self._pictures[name]

    def attach(self, pictures: Mapping[str, Pixels]) -> None:
        self._pictures = dict(pictures)

    def attach_file(self, folder: Path) -> None:
        try:
            self.attach(open_images(folder / EXAMPLES, ("images", "examples")))
        except (OSError, KeyError, safetensors.SafetensorError) as error:
            raise InputError(f"{folder / EXAMPLES} is missing or damaged ({error}).") from error
        if {len(rows) for rows in self._pictures.values()} != {len(self.labels)}:
            raise InputError(f"{folder / EXAMPLES} belongs to another report than {folder / RECORD}.")

    def to(self, device: torch.device) -> Self:
        """Have `images` and `examples` on `device`."""
        self._device = device
        return self

    def save(self, folder: PathLike) -> None:
        """Write `report.json` and `examples.safetensors` into `folder`. They replace a report, and nothing else."""
        folder = Path(folder)
        if (folder / RECORD).exists():
            Report.parse((folder / RECORD).read_bytes(), folder / RECORD)
        elif (folder / EXAMPLES).exists() and not (folder / RUN).exists():
            raise InputError(f"{folder / EXAMPLES} belongs to something else. Choose another folder.")
        self.write(folder)

    def write(self, folder: Path) -> None:
        """Like `save`, whatever the files were. An earlier report's page goes with that report."""
        names = [RECORD, EXAMPLES, PAGE] if (folder / RECORD).exists() else [RECORD, EXAMPLES]
        with replaced_together(folder, names) as staging:
            write_images(staging / EXAMPLES, {name: self.rows(name) for name in ("images", "examples")})
            write_atomically(staging / RECORD, self.model_dump_json().encode())
            release(folder / EXAMPLES)

    @classmethod
    def load(cls, folder: PathLike) -> Self:
        """Read a saved report, from its folder or the path of its `report.json`."""
        path = Path(folder) if Path(folder).is_file() else Path(folder, RECORD)
        if not path.is_file():
            raise InputError(f"There is no {RECORD} in {folder}.")
        report = cls.parse(path.read_bytes(), path)
        report.attach_file(path.parent)
        return report

"""The parts of a report."""

import math
from typing import Annotated, Any

import torch
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer
from torch import Tensor


def _column(dtype: torch.dtype, null: float | None = None) -> BeforeValidator:
    """JSON has no infinity and no NaN. A column that may hold one of them writes it as `null`."""

    def read(values: Any) -> Tensor:
        try:
            if isinstance(values, list) and null is not None:
                values = [null if each is None else each for each in values]
            return torch.as_tensor(values, dtype=dtype).cpu().view(len(values))
        except (TypeError, RuntimeError) as error:
            raise ValueError("must be a list of numbers") from error

    return BeforeValidator(read)


_AS_LIST = PlainSerializer(lambda tensor: tensor.tolist())
Shares = Annotated[Tensor, _column(torch.float32), _AS_LIST]
Classes = Annotated[Tensor, _column(torch.int64), _AS_LIST]
_WITH_NULLS = PlainSerializer(lambda tensor: [each if math.isfinite(each) else None for each in tensor.tolist()])
Radii = Annotated[Tensor, _column(torch.float32, math.inf), _WITH_NULLS]
Margins = Annotated[Tensor, _column(torch.float32, math.nan), _WITH_NULLS]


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
        breaks: The images that it was the first to break; for a random model, their expected number. With no
            radius, it is those whose smallest example it found, to within 1%.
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


class MaskRecord(BaseModel):
    """What a report keeps of a threat's mask.

    Attributes:
        share: The share of the image that it lets change, on average over the images.
        digest: A hash of the mask.
    """

    share: float
    digest: str


class Part(BaseModel):
    """What an audit of a union found in one of its threats alone.

    Attributes:
        norm: The threat's name.
        radius: Its largest radius.
        mask: Its mask, if it has one.
        robust_accuracy: The accuracy on the strongest examples found in it.
        interval: The 95% confidence interval of that.
        curve: The accuracy at 0 and at each of its radii, in rising order.
        robust: For each image, whether it was robust in this threat.
    """

    model_config = ConfigDict(arbitrary_types_allowed=True)

    norm: str
    radius: float
    mask: MaskRecord | None = None
    robust_accuracy: float
    interval: tuple[float, float]
    curve: list[Point] = Field(min_length=2)
    robust: Shares = Field(repr=False)


class Corruption(BaseModel):
    """The accuracy under one common corruption, at one strength.

    Attributes:
        kind: "noise", "blur", "JPEG", "brightness", "contrast", "rotation" or "shift".
        strength: Its amount, in words, such as "quality 40".
        accuracy: The accuracy on the corrupted images.
        interval: Its 95% confidence interval.
    """

    kind: str
    strength: str
    accuracy: float
    interval: tuple[float, float]

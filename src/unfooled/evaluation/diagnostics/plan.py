"""What the diagnosis yields: plain data, which can be stored, and sent to other processes."""

from enum import StrEnum, auto

from pydantic import BaseModel, ConfigDict

from unfooled.evaluation.records import Check
from unfooled.runtime.model_info import ModelInfo
from unfooled.runtime.runner import Passes


class Source(StrEnum):
    """Where a view comes from."""

    OWN = auto()  # the model as it is
    OFFERED = auto()  # from attack_views()
    CHEAP = auto()  # from cheap_attack_views()
    GIVEN = auto()  # the caller's second model, `via`
    FLOAT_TWIN = auto()  # a quantised model, run in floats
    SOFTENED = auto()  # the model with its hard choices made smooth
    TRACED = auto()  # the model's scores, with the gradient that tracing recovers
    EARLIER = auto()  # scores from inside the forward pass
    PARTS = auto()  # a sub-module, or the mean of several
    LOGARITHM = auto()  # of the model's probabilities
    NEARBY = auto()  # the model's scores, with the mean gradient of points nearby


class Surrogate(BaseModel):
    """How to build a view that attacks could take their directions from. It names parts of the model, and has no code.

    Attributes:
        name: What the report calls it.
        source: Where it comes from.
        paths: The sub-modules that it is made of, or the one that offers it.
        key: Its key among the views that are offered.
        taps: Which tensors of the traced forward pass are its scores.
        traced: Its operations are watched, by tracing or, for the model's own gradient, by replaying TorchScript.
        mend: Tracing drops NaN gradients.
        logarithm: The scores of the softened model are shares, so their logarithm is taken.
        averaged: Its gradient varies from draw to draw, so attacks take the mean of several.
    """

    model_config = ConfigDict(frozen=True)

    name: str
    source: Source
    paths: tuple[str, ...] = ()
    key: str = ""
    taps: tuple[int, ...] = ()
    traced: bool = False
    mend: bool = False
    logarithm: bool = False
    averaged: bool = False

    @property
    def exact(self) -> bool:
        """Whether its scores are the model's own."""
        return self.source in (Source.OWN, Source.TRACED, Source.NEARBY)


class Plan(BaseModel):
    """How to attack a model, and what was found out on the way.

    Attributes:
        model: The model's description.
        images: The indices of the images on which views are fitted and calibrated.
        views: Each gets the whole schedule, the strongest first. With none, there is no gradient to follow.
        spares: Views that seemed weaker. The self-check gives them another chance or, with `saves_calls`, a stage.
        checks: The diagnosis's checks.
        causes: What tracing found to hide the gradient.
        black_box: The gradients lead nowhere, so attacks without them get their full budget.
        altered_scores: The scores are changed after the decision is made.
        brief: The set-up seems wrong, so only a short attack is worth its time.
        saves_calls: The views are a costly model's cheap ones. They are not tested, and there is no self-check.
        passes: What the diagnosis spent.
        queries: The images that the model had been shown by its end, if they are counted against a budget.
    """

    model: ModelInfo
    images: list[int]
    views: list[Surrogate] = []
    spares: list[Surrogate] = []
    checks: list[Check] = []
    causes: list[str] = []
    black_box: bool = False
    altered_scores: bool = False
    brief: bool = False
    saves_calls: bool = False
    passes: Passes = Passes()
    queries: int = 0

    @property
    def bisects(self) -> bool:
        """Whether the smallest examples are sought by attacks at fixed radii, and not by following the boundary.

        One draw of a random model can't tell on which side of it a step is, and a costly model can't be asked so often.
        """
        return self.model.random or self.saves_calls

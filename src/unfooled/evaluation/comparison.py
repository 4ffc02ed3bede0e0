"""Reports side by side, and whether one has fallen behind another."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from unfooled.errors import InputError
from unfooled.evaluation.report import Report
from unfooled.evaluation.statistics import accuracy, paired_test
from unfooled.runtime.display import Displayed
from unfooled.runtime.storage import as_floats, pieces

SIGNIFICANT = 0.05  # a two-sided p-value


@dataclass(frozen=True)
class ClassChange:
    """How two reports differ on the images of one class.

    Attributes:
        label: The class.
        images: How many of its images they share.
        clean_gain: The second's clean accuracy on them minus the first's.
        gain: The same for robust accuracy.
    """

    label: int
    images: int
    clean_gain: float
    gain: float


@dataclass(frozen=True)
class Difference:
    """Two reports, compared on the images that they share.

    Attributes:
        first: The position of one report among those compared.
        second: That of the other.
        images: How many images they share.
        gain: The second's robust accuracy minus the first's.
        p_value: Of no difference, by McNemar's exact test or, for a random model, a paired t-test.
        clean_gain: The second's clean accuracy minus the first's.
        clean_p_value: Of no difference in that.
        radius: Where a report with no radius was read: at the other's radius, or else at the first's median.
        same_threat: Whether both figures are for one threat, radius and goal.
        by_class: The gains in each class.
    """

    first: int
    second: int
    images: int
    gain: float
    p_value: float
    clean_gain: float
    clean_p_value: float
    radius: float | None
    same_threat: bool
    by_class: Sequence[ClassChange]


@dataclass(frozen=True, repr=False)
class Comparison(Displayed):
    """Several reports side by side.

    Attributes:
        reports: The reports.
        differences: One for each pair that shares images.
        names: What tables and pages call each report.
    """

    reports: Sequence[Report]
    differences: Sequence[Difference]
    names: Sequence[str]

    def __repr__(self) -> str:
        return f"Comparison({len(self.reports)} reports, {len(self.differences)} paired)"


def compare(*reports: Report, names: Sequence[str] | None = None) -> Comparison:
    """Test each pair of reports that share images. Images are matched by their pixels and label, in any order.

    Args:
        *reports: Two or more reports.
        names: A name for each. By default they go by their models' names.

    Returns:
        The reports and their differences.

    Raises:
        InputError: There are fewer than two, or not as many names.
    """
    if len(reports) < 2:
        raise InputError("A comparison needs at least two reports.")
    if names is None:
        models = [report.model_name for report in reports]
        names = [name if models.count(name) == 1 else f"{name} ({n})" for n, name in enumerate(models, 1)]
    if len(names) != len(reports):
        raise InputError(f"There are {len(reports)} reports but {len(names)} names.")
    data = {(report.data_digest, len(report.labels)) for report in reports}
    alike = len(data) == 1 and reports[0].data_digest is not None
    places = [{n: n for n in range(len(report.labels))} if alike else _places(report) for report in reports]
    differences = []
    for a, b in combinations(range(len(reports)), 2):
        if shared := [key for key in places[a] if key in places[b]]:
            rows = [torch.tensor([places[n][key] for key in shared]) for n in (a, b)]
            differences.append(_difference(a, b, (reports[a], reports[b]), rows))
    return Comparison(reports, differences, list(names))


def _places(report: Report) -> dict[Any, int]:
    # 16 bits a pixel, since two ways of dividing by 255 can differ in the last bit of a float.
    levels = ((as_floats(piece).float() * 65535).round().int().cpu().numpy() for piece in pieces(report.rows("images")))
    pixels = (image.tobytes() for piece in levels for image in piece)
    return {key: place for place, key in enumerate(zip(map(hash, pixels), report.labels.tolist(), strict=True))}


def _difference(a: int, b: int, pair: tuple[Report, Report], rows: Sequence[Tensor]) -> Difference:
    radius, labels = _common_radius(*pair), pair[0].labels[rows[0]]
    clean = [report.clean[index] for report, index in zip(pair, rows, strict=True)]
    robust = [_robust(report, radius)[index] for report, index in zip(pair, rows, strict=True)]

    def gains(members: Tensor | slice) -> tuple[float, float]:
        clean_gain, gain = (accuracy(second[members]) - accuracy(first[members]) for first, second in (clean, robust))
        return clean_gain, gain

    by_class = [ClassChange(n, int((labels == n).sum()), *gains(labels == n)) for n in labels.unique().tolist()]
    (clean_gain, gain), (clean_p, p) = gains(slice(None)), (paired_test(*each) for each in (clean, robust))
    return Difference(a, b, len(labels), gain, p, clean_gain, clean_p, radius, _same_threat(pair, rows), by_class)


def _common_radius(first: Report, second: Report) -> float | None:
    if first.norm != second.norm or None not in (first.radius, second.radius):
        return None
    radii = first.radius, second.radius, first.median_radius, second.median_radius
    return next((radius for radius in radii if radius is not None and math.isfinite(radius)), 0.0)


def _robust(report: Report, radius: float | None) -> Tensor:
    return report.robust if radius is None else report.robust_at(radius)


def _same_threat(pair: tuple[Report, Report], rows: Sequence[Tensor]) -> bool:
    first, second = (
        (r.norm, r.mask, [(p.norm, p.radius, p.mask) for p in r.parts], r.top_k, r.abstain, r.targets is None)
        for r in pair
    )
    targets = [None if r.targets is None else r.targets[index].tolist() for r, index in zip(pair, rows, strict=True)]
    radii = {report.radius for report in pair}
    return first == second and targets[0] == targets[1] and len(radii - {None}) < 2


def regressions(baseline: Report, report: Report) -> list[str]:
    """Tell whether a model has lost robust or clean accuracy, by more than chance explains, as a gate in CI needs to.

    Each test is paired over the images, at a two-sided level of 5%. With no radius, the curves are compared at the
    baseline's median radius.

    Args:
        baseline: The report of the earlier model. If it covers the very same images, its `report.json` is enough.
        report: That of the new one.

    Returns:
        A sentence for each significant loss, and one if the new figure is not trusted. An empty list passes the gate.

    Raises:
        InputError: The reports are for different threats or goals, or share fewer than half of the baseline's images.
    """
    pairs = compare(baseline, report).differences
    if 2 * (shared := pairs[0].images if pairs else 0) < len(baseline.labels):
        raise InputError(
            f"Only {shared:,} of the baseline's {len(baseline.labels):,} images are in the new audit. Audit the same "
            "data, read in the same way, or make a new baseline."
        )
    if not (pair := pairs[0]).same_threat:
        raise InputError(f"The baseline is for another threat, mask or goal ({baseline.threat}). Make a new one.")
    where = "" if pair.radius is None else f" at {report.threat.spell_roughly(pair.radius)}"
    tests = {
        f"Robust accuracy{where}": (pair.gain, pair.p_value),
        "Clean accuracy": (pair.clean_gain, pair.clean_p_value),
    }
    found = [
        f"{name} is {-100 * gain:.1f} points below the baseline's (p = {p:.2g}, {shared:,} images)."
        for name, (gain, p) in tests.items()
        if gain < 0 and p < SIGNIFICANT
    ]
    return found + ["The new figure is not trusted, so it may be below the baseline's."] * (not report.trusted)

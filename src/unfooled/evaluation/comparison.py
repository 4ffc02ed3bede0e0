"""Reports side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

from unfooled.errors import InputError
from unfooled.evaluation.report import Report
from unfooled.evaluation.statistics import accuracy, paired_test
from unfooled.runtime.storage import as_floats, pieces


@dataclass(frozen=True)
class Difference:
    """Two reports, compared on the images that they share.

    Attributes:
        first: The position of one report among those compared.
        second: That of the other.
        images: How many images they share.
        gain: The second's robust accuracy minus the first's.
        p_value: Of no difference, by McNemar's exact test or, for a random model, a paired t-test.
    """

    first: int
    second: int
    images: int
    gain: float
    p_value: float


@dataclass(frozen=True)
class Comparison:
    """Several reports side by side.

    Attributes:
        reports: The reports.
        differences: One for each pair that shares images.
    """

    reports: Sequence[Report]
    differences: Sequence[Difference]


def compare(*reports: Report) -> Comparison:
    """Test each pair of reports that share images. Images are matched by their pixels and label, in any order.

    Args:
        *reports: Two or more reports.

    Returns:
        The reports and their differences.

    Raises:
        InputError: There are fewer than two.
    """
    if len(reports) < 2:
        raise InputError("A comparison needs at least two reports.")
    places = [_places(report) for report in reports]
    differences = []
    for a, b in combinations(range(len(reports)), 2):
        if shared := [key for key in places[a] if key in places[b]]:
            first, second = (reports[n].robust[[places[n][key] for key in shared]] for n in (a, b))
            gain = accuracy(second) - accuracy(first)
            differences.append(Difference(a, b, len(shared), gain, paired_test(first, second)))
    return Comparison(reports, differences)


def _places(report: Report) -> dict[tuple[int, int], int]:
    # 16 bits a pixel, since two ways of dividing by 255 can differ in the last bit of a float.
    levels = ((as_floats(piece).float() * 65535).round().int().cpu().numpy() for piece in pieces(report.rows("images")))
    pixels = (image.tobytes() for piece in levels for image in piece)
    return {key: place for place, key in enumerate(zip(map(hash, pixels), report.labels.tolist(), strict=True))}

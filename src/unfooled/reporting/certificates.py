"""Certificates as rows for the terminal, and as JSON."""

import json

from torch import Tensor

from unfooled.evaluation import Certificates, statistics
from unfooled.evaluation.writing import round_radii
from unfooled.reporting.wording import Rows, percent, span


def _curve(found: Certificates) -> dict[float, Tensor]:
    """Which images are certified at the threat's radius or, if it has none, at some round ones."""
    if found.threat.radius is not None:
        return {found.threat.eps: found.certified}
    return {radius: found.radii > radius for radius in (0, *round_radii(found.threat, found.radii))}


def rows(found: Certificates) -> Rows:
    """List the main figures, each with its name."""
    threat = found.threat
    curve = [
        (
            f"Certified at {threat.with_radius(radius)}",
            f"{percent(statistics.accuracy(each))} ({span(statistics.interval(each))})",
        )
        for radius, each in _curve(found).items()
    ]
    return [
        ("Images", f"{len(found.radii):,}"),
        *curve,
        ("Error rate", f"at most {found.error_rate:g} for each image"),
        ("Largest provable radius", f"{threat.spell_roughly(found.largest_radius)}, with this noise and these draws"),
        ("Cost", f"{int(found.draws.sum()):,} forward passes"),
    ]


def as_json(found: Certificates) -> str:
    """Write the same figures as JSON."""
    curve = [
        {"radius": radius, "accuracy": statistics.accuracy(each), "interval": statistics.interval(each)}
        for radius, each in _curve(found).items()
    ]
    figures = {"certified_accuracy": found.certified_accuracy, "interval": found.interval, "curve": curve}
    limits = {"error_rate": found.error_rate, "largest_radius": found.largest_radius}
    counts = {"images": len(found.radii), "forward_passes": int(found.draws.sum())}
    return json.dumps(
        {"norm": found.threat.norm, "radius": found.threat.radius, **figures, **limits, **counts}, indent=2
    )

"""The sentences and rows that the terminal and the pages share."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from unfooled.attacks import Result
from unfooled.defenses.search import Trial
from unfooled.evaluation import Comparison, Report
from unfooled.threats import Threat

Rows = list[tuple[str, ...]]
FEW_IMAGES, FEW_RIGHT = 30, 10


def percent(share: float) -> str:
    return f"{share:.2%}" if 0.99 < share < 1 or 0 < share < 0.01 else f"{share:.1%}"


def span(interval: tuple[float, float]) -> str:
    return f"{percent(interval[0])} to {percent(interval[1])}"


def class_name(names: Sequence[str] | None, index: int) -> str:
    return "no answer (NaN)" if index < 0 else names[index] if names and index < len(names) else str(index)


def allowance(threat: Threat) -> str:
    """What the threat lets an attacker do, for a reader who has not met norms."""
    if threat.radius is None:
        return f"make any change, and looks for the smallest ({threat})"
    if isinstance(threat.radius, Tensor):
        return f"change each image within a radius of its own ({threat})"
    return f"{threat.in_words()} ({threat})"


def has_wrong_setup(report: Report) -> bool:
    return any(finding.code in ("clean-accuracy", "input-convention") for finding in report.findings)


def verdict(report: Report) -> str:
    robust, clean = report.robust_accuracy, report.clean_accuracy
    if has_wrong_setup(report):
        return f"Check the set-up: {percent(clean)} accuracy with no attack"
    if robust <= 0.05 * clean or clean == 0:
        return f"Not robust: {percent(robust)} accuracy under attack"
    if not report.trusted:
        return f"In doubt: at most {percent(robust)} accuracy under attack"
    return f"{'Largely' if robust >= 0.8 * clean else 'Partly'} robust: {percent(robust)} accuracy under attack"


def too_few(report: Report) -> str:
    """A warning if the images are too few for the figure to say much about the model, and otherwise nothing."""
    count, right = len(report.labels), round(float(report.clean.sum()))
    if count >= FEW_IMAGES and (right >= FEW_RIGHT or not report.trusted):
        return ""
    return (
        f"These are too few images to judge the model by: {count:,}, of which it gets {right:,} right with no attack. "
        f"On more like them, its robust accuracy could be anywhere from {span(report.interval)}."
    )


def audit_rows(report: Report) -> Rows:
    draws = f", {report.draws} draws each" if report.draws > 1 else ""
    passed = sum(each.passed for each in report.checks)
    return [
        ("Threat", str(report.threat)),
        ("Images", f"{len(report.labels):,}{draws}"),
        ("Clean accuracy", percent(report.clean_accuracy)),
        ("Robust accuracy", percent(report.robust_accuracy)),
        ("95% interval", span(report.interval)),
        *((f"  at radius {report.threat.spell(p.radius)}", percent(p.accuracy)) for p in report.curve[1:-1]),
        ("Trusted", "yes" if report.trusted else "no: see the findings"),
        *([("Checks passed", f"{passed} of {len(report.checks)}")] if report.checks else []),
        ("Effort", f"{report.effort}, seed {report.seed}"),
        (
            "Cost",
            f"{report.forward_passes:,} forward and {report.backward_passes:,} backward passes, {report.seconds:.1f} s",
        ),
    ]


def self_check(report: Report) -> str:
    """What the audit's check on itself rules out, or nothing if it did not pass."""
    return "".join(each.message for each in report.checks if each.name == "self-check" and each.passed)


def stage_rows(report: Report) -> Rows:
    """Each attack's breaks and passes, over all its turns."""
    breaks, passes = Counter[str](), Counter[str]()
    for stage in report.stages:
        breaks.update({stage.name: stage.breaks})
        passes[stage.name] += stage.passes
    return [(name, f"{round(breaks[name], 1):,g}", f"{passes[name]:,}") for name in passes]


def attack_rows(result: Result, threat: Threat) -> Rows:
    count, fooled = len(result.success), int(result.success.sum())
    median = result.median_distance
    return [
        ("Threat", str(threat)),
        ("Images", f"{count:,}"),
        ("Succeeded on", f"{fooled:,} ({percent(fooled / count)}), with those that needed no change"),
        ("Failed on", f"{count - fooled:,} ({percent(1 - fooled / count)})"),
        ("Median distance", f"{median:.4g}" if math.isfinite(median) else "none: it failed on most images"),
        ("Cost", f"{result.passes.forward:,} forward and {result.passes.backward:,} backward passes"),
    ]


REPORT_COLUMNS = ("Report", "Threat", "Images", "Clean", "Robust", "95% interval", "Trusted")
PAIR_COLUMNS = ("Pair", "Shared images", "Gain in robust accuracy", "p", "Verdict")


def report_rows(comparison: Comparison, names: Sequence[str]) -> Rows:
    return [
        (
            name,
            str(r.threat),
            f"{len(r.labels):,}",
            percent(r.clean_accuracy),
            percent(r.robust_accuracy),
            span(r.interval),
            "yes" if r.trusted else "no",
        )
        for name, r in zip(names, comparison.reports, strict=True)
    ]


def pair_rows(comparison: Comparison, names: Sequence[str]) -> Rows:
    rows: Rows = []
    for pair in comparison.differences:
        outcome = (
            f"{names[pair.second if pair.gain > 0 else pair.first]} is higher"
            if pair.p_value < 0.05
            else "too close to tell"
        )
        if comparison.reports[pair.first].threat != comparison.reports[pair.second].threat:
            outcome += " (the threats differ)"
        label = f"{names[pair.second]} over {names[pair.first]}"
        rows.append((label, f"{pair.images:,}", f"{pair.gain * 100:+.1f} points", f"{pair.p_value:.2g}", outcome))
    return rows


def settings(values: Mapping[str, Any]) -> str:
    """As `unfooled defend --set` takes them."""
    return " ".join(f"{name}={','.join(v) if isinstance(v, tuple | list) else v}" for name, v in values.items())


def trial(tried: Trial) -> str:
    attack = "the full adaptive attack" if tried.final else "a first attack"
    return f"{percent(tried.clean)} clean, {percent(tried.robust)} under {attack}: {settings(tried.settings)}"


def gain(comparison: Comparison, within_limit: bool) -> str:
    """What the second report, of a defended network, gains over the first, of the bare one."""
    (bare, defended), (pair,) = comparison.reports, comparison.differences
    change = f"{pair.gain * 100:+.1f} points of robust accuracy (p = {pair.p_value:.2g}, {pair.images:,} images)"
    change += f", and {(defended.clean_accuracy - bare.clean_accuracy) * 100:+.1f} of clean accuracy."
    if pair.gain > 0 and pair.p_value < 0.05:
        text = f"The defence gains {change}" + " The audit doubts that figure." * (not defended.trusted)
    else:
        text = f"No gain{' beyond chance' * (pair.gain > 0)}: {change}"
    return text + " No settings stayed within the allowed loss of clean accuracy; these lose least." * (
        not within_limit
    )

"""The sentences and rows that the terminal and the pages share."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from unfooled.attacks import Result
from unfooled.data.names import printable
from unfooled.defenses.search import Trial
from unfooled.evaluation import Comparison, Report
from unfooled.evaluation.diagnostics.probes import are_probabilities
from unfooled.evaluation.records import QueryPoint
from unfooled.models.describing import normalisation_of
from unfooled.threats import Threat
from unfooled.training import Epoch

Rows = list[tuple[str, ...]]
Names = Sequence[str] | None
FEW_IMAGES, FEW_RIGHT = 30, 10


def percent(share: float) -> str:
    """Write a share as a percentage, with a second decimal where one would round it to 0% or 100%."""
    return f"{share:.2%}" if 0.99 < share < 1 or 0 < share < 0.01 else f"{share:.1%}"


def span(interval: tuple[float, float]) -> str:
    """Write an interval of shares as two percentages."""
    return f"{percent(interval[0])} to {percent(interval[1])}"


def class_name(names: Names, index: int) -> str:
    """Name a class, or give its number if it has no name. A negative index means that the scores were NaN."""
    return "no answer (NaN)" if index < 0 else names[index] if names and index < len(names) else str(index)


def listing(names: Sequence[str], most: int) -> str:
    """Join the first `most` names with commas, and end with dots if there are more."""
    return ", ".join(names if len(names) <= most else [*names[:most], "..."])


def short_name(name: str) -> str:
    """Name a model or a data set for a page, without the folders that lead to it."""
    return printable(name if name.startswith(("timm:", "hf:")) else Path(name).resolve().name)


def image_size(shape: Sequence[int]) -> str:
    """Describe images of the shape (channels, height, width)."""
    colours = {1: "grey", 3: "RGB"}.get(shape[0], f"{shape[0]} channels")
    return f"{shape[2]} × {shape[1]} pixels, {colours}"


def data_summary(shape: Sequence[int], classes: Sequence[str]) -> str:
    """Describe the images' size and their classes."""
    return f"{image_size(shape)}; {len(classes):,} class{'es' * (len(classes) != 1)} ({listing(classes, 10)})"


def model_setup(net: nn.Module) -> str:
    """Say where a model's weights came from, and how its input is normalised."""
    used = getattr(net, "weights_used", None)
    weights = f"the weights in {used}" if used and not used.startswith("timm's") else used
    return f"{weights or 'the weights that its code gives it'} and {normalisation_of(net)}"


def predictions(scores: Tensor, names: Names) -> list[dict[str, Any]]:
    """Give each image's predicted `class` by name, with the model's `confidence` in it."""
    confidence, answers = (scores if are_probabilities(scores) else scores.softmax(1)).max(1)
    pairs = zip(answers.masked_fill(confidence.isnan(), -1).tolist(), confidence.nan_to_num(0).tolist(), strict=True)
    return [{"class": class_name(names, answer), "confidence": share} for answer, share in pairs]


def epoch(done: Epoch) -> str:
    """Report one epoch of training."""
    robust = "" if done.robust_accuracy is None else f", {done.robust_accuracy:.1%} under PGD"
    accuracies = f"validation accuracy {done.validation_accuracy:.2%}{robust}"
    collapse = f"\n  {done.collapse} The best epoch is kept." if done.collapse else ""
    return f"Epoch {done.number}: loss {done.loss:.4f}, {accuracies}, {done.seconds:.1f} s{collapse}"


def allowance(threat: Threat) -> str:
    """Finish the sentence "The attacker may", for a reader who has not met norms."""
    if threat.radius is None:
        return f"make any change, and looks for the smallest ({threat})"
    if isinstance(threat.radius, Tensor):
        return f"change each image within a radius of its own ({threat})"
    return f"{threat.in_words()} ({threat})"


def has_wrong_setup(report: Report) -> bool:
    """Tell whether the audit found that the model lacks its weights or expects its input in another form."""
    return any(finding.code in ("clean-accuracy", "input-convention") for finding in report.findings)


def verdict(report: Report) -> str:
    """Sum up an audit in a headline."""
    robust, clean = report.robust_accuracy, report.clean_accuracy
    if has_wrong_setup(report):
        return f"Check the set-up: {percent(clean)} accuracy with no attack"
    if robust <= 0.05 * clean or clean == 0:
        return f"Not robust: {percent(robust)} accuracy under attack"
    if not report.trusted:
        return f"In doubt: at most {percent(robust)} accuracy under attack"
    return f"{'Largely' if robust >= 0.8 * clean else 'Partly'} robust: {percent(robust)} accuracy under attack"


def too_few(report: Report) -> str:
    """Warn if the images are too few for the figure to say much about the model. Otherwise the text is empty."""
    count, right = len(report.labels), round(float(report.clean.sum()))
    if count >= FEW_IMAGES and (right >= FEW_RIGHT or not report.trusted):
        return ""
    return (
        f"These are too few images to judge the model by: {count:,}, of which it gets {right:,} right with no attack. "
        f"On more like them, its robust accuracy could be anywhere from {span(report.interval)}."
    )


def _some(points: Sequence[QueryPoint]) -> list[QueryPoint]:
    """The last point, and the last before a half and before a quarter of its queries."""
    chosen = ([p for p in points if p.queries <= share * points[-1].queries][-1:] for share in (0.25, 0.5, 1))
    return list({p.queries: p for each in chosen for p in each}.values())


def audit_rows(report: Report) -> Rows:
    """List an audit's main figures, each with its name."""
    draws = f", {report.draws} draws each" if report.draws > 1 else ""
    passes = f"{report.forward_passes:,} forward and {report.backward_passes:,} backward passes"
    passed = sum(each.passed for each in report.checks)
    return [
        ("Threat", str(report.threat)),
        ("Images", f"{len(report.labels):,}{draws}"),
        ("Clean accuracy", percent(report.clean_accuracy)),
        ("Robust accuracy", percent(report.robust_accuracy)),
        ("95% interval", span(report.interval)),
        *((f"  at radius {report.threat.spell(p.radius)}", percent(p.accuracy)) for p in report.curve[1:-1]),
        *((f"  after {p.queries:,.0f} queries", percent(p.accuracy)) for p in _some(report.query_curve[1:])),
        ("Trusted", "yes" if report.trusted else "no: see the findings"),
        *([("Checks passed", f"{passed} of {len(report.checks)}")] if report.checks else []),
        ("Effort", f"{report.effort}, seed {report.seed}"),
        ("Cost", f"{passes}, {report.seconds:.1f} s"),
    ]


def self_check(report: Report) -> str:
    """Say what the audit's self-check rules out. The text is empty if the check did not pass."""
    return "".join(each.message for each in report.checks if each.name == "self-check" and each.passed)


def stage_rows(report: Report) -> Rows:
    """List each attack with the adversarial examples that it was first to find and the passes that it spent."""
    found, passes = Counter[str](), Counter[str]()
    for stage in report.stages:
        found.update({stage.name: stage.breaks})
        passes[stage.name] += stage.passes
    return [(name, f"{round(found[name], 1):,g}", f"{passes[name]:,}") for name in passes]


def attack_rows(result: Result, threat: Threat) -> Rows:
    """List an attack's main figures, each with its name."""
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
    """Make a row under `REPORT_COLUMNS` for each report."""
    rows: Rows = []
    for name, each in zip(names, comparison.reports, strict=True):
        accuracies = percent(each.clean_accuracy), percent(each.robust_accuracy), span(each.interval)
        rows.append((name, str(each.threat), f"{len(each.labels):,}", *accuracies, "yes" if each.trusted else "no"))
    return rows


def pair_rows(comparison: Comparison, names: Sequence[str]) -> Rows:
    """Make a row under `PAIR_COLUMNS` for each pair of reports that share images."""
    rows: Rows = []
    for pair in comparison.differences:
        higher = names[pair.second if pair.gain > 0 else pair.first]
        outcome = f"{higher} is higher" if pair.p_value < 0.05 else "too close to tell"
        if str(comparison.reports[pair.first].threat) != str(comparison.reports[pair.second].threat):
            outcome += " (the threats differ)"
        label = f"{names[pair.second]} over {names[pair.first]}"
        rows.append((label, f"{pair.images:,}", f"{pair.gain * 100:+.1f} points", f"{pair.p_value:.2g}", outcome))
    return rows


def settings(values: Mapping[str, Any]) -> str:
    """Write a defence's settings as `unfooled defend --set` takes them."""
    return " ".join(f"{name}={','.join(v) if isinstance(v, tuple | list) else v}" for name, v in values.items())


def trial(tried: Trial) -> str:
    """Report one trial of a defence's settings."""
    attack = "the full adaptive attack" if tried.final else "a first attack"
    return f"{percent(tried.clean)} clean, {percent(tried.robust)} under {attack}: {settings(tried.settings)}"


def gain(comparison: Comparison, within_limit: bool) -> str:
    """Say what the second report, of a defended network, gains over the first, of the bare one."""
    (bare, defended), (pair,) = comparison.reports, comparison.differences
    change = f"{pair.gain * 100:+.1f} points of robust accuracy (p = {pair.p_value:.2g}, {pair.images:,} images)"
    change += f", and {(defended.clean_accuracy - bare.clean_accuracy) * 100:+.1f} of clean accuracy."
    if pair.gain > 0 and pair.p_value < 0.05:
        text = f"The defence gains {change}" + " The audit doubts that figure." * (not defended.trusted)
    else:
        text = f"No gain{' beyond chance' * (pair.gain > 0)}: {change}"
    return text if within_limit else f"{text} No settings kept to the allowed loss of clean accuracy; these lose least."

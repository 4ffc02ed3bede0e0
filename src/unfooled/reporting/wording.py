"""The sentences and rows that the terminal and the pages share."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from unfooled.attacks import Result
from unfooled.data.names import printable
from unfooled.defenses.search import Choice
from unfooled.evaluation import Comparison, Report
from unfooled.evaluation.comparison import SIGNIFICANT
from unfooled.evaluation.diagnostics.probes import are_probabilities
from unfooled.evaluation.records import Part, Point, QueryPoint
from unfooled.evaluation.statistics import accuracy, median_interval
from unfooled.models.describing import normalisation_of
from unfooled.threats import Threat, stored_threat
from unfooled.training import Adversarial, Epoch, PGDTraining, Recipe

Rows = list[tuple[str, ...]]
Names = Sequence[str] | None
FEW_IMAGES, FEW_RIGHT = 30, 10
TRIAL_COLUMNS = "Settings", "Clean", "Under attack", "Attack"


def percent(share: float) -> str:
    """Write a share as a percentage, with a second decimal where one would round it to 0% or 100%."""
    return f"{share:.2%}" if 0.99 < share < 1 or 0 < share < 0.01 else f"{share:.1%}"


def span(interval: tuple[float, float]) -> str:
    """Write an interval of shares as two percentages."""
    return f"{percent(interval[0])} to {percent(interval[1])}"


def with_span(measured: Point) -> str:
    """Write an accuracy with its interval."""
    return f"{percent(measured.accuracy)} ({span(measured.interval)})"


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
    total, left = (f" of {done.total}", (done.total - done.number) * done.seconds) if done.total else ("", 0)
    time = f"{done.seconds:.1f} s" + f", about {duration(left)} left" * (left > 0)
    return f"Epoch {done.number}{total}: loss {done.loss:.4f}, {accuracies}, {time}{collapse}"


def duration(seconds: float) -> str:
    """Write a time in the one unit that suits it."""
    if seconds < 100:
        return f"{math.ceil(seconds)} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def training_plan(recipe: Recipe, pretrained: bool) -> str:
    """Say what a run of training is about to do."""
    length = f"{recipe.steps:,} steps" if recipe.steps else f"{recipe.epochs:,} epoch{'s' * (recipe.epochs > 1)}"
    text = f"{'Fine-tuning' if pretrained else 'Training'} for {length} at a learning rate of {recipe.learning_rate:g}"
    if not isinstance(objective := recipe.objective, Adversarial):
        return text
    steps = f" with {objective.steps} attack steps" if isinstance(objective, PGDTraining) else ""
    ramp = f", which is reached after {recipe.ramp:.0%} of the run" * (recipe.ramp > 0)
    return f"{text}, by {objective.name}{steps} at {objective.threat}{ramp}"


def before_and_after(reports: Mapping[str, Report]) -> Rows:
    """Make a row of clean and robust accuracy for each named audit."""
    return [
        (name, percent(each.clean_accuracy), f"{'' if each.trusted else 'at most '}{percent(each.robust_accuracy)}")
        for name, each in reports.items()
    ]


def allowance(threat: Threat) -> str:
    """Finish the sentence "The attacker may", for a reader who has not met norms."""
    if threat.radius is None:
        return f"make any change, and looks for the smallest ({threat})"
    if isinstance(threat.radius, Tensor):
        return f"change each image within a radius of its own ({threat})"
    return f"{threat.in_words()} ({threat})"


def threat_name(audited: Report | Part) -> str:
    """Name a report's threat, with its masks."""
    if isinstance(audited, Report) and audited.parts:
        return " or ".join(map(threat_name, audited.parts))
    mask = f" within {audited.mask.share:.0%} of the image" if audited.mask else ""
    return f"{stored_threat(audited.norm, audited.radius)}{mask}"


def goal_name(report: Report) -> str:
    """Say what the attacker must achieve. The text is empty if any wrong answer will do."""
    if report.targets is not None:
        first = class_name(report.class_names, int(report.targets[0]))
        return f"make the model answer {first if len(report.targets.unique()) == 1 else 'with a chosen class'}"
    if report.abstain is not None:
        return f"get a wrong answer other than {class_name(report.class_names, report.abstain)}, which rejects an image"
    return f"push the label out of the top {report.top_k}" if report.top_k > 1 else ""


def has_wrong_setup(report: Report) -> bool:
    """Tell whether the audit found that the model lacks its weights or expects its input in another form."""
    return any(finding.code in ("clean-accuracy", "input-convention") for finding in report.findings)


def verdict(report: Report) -> str:
    """Sum up an audit in a headline."""
    robust, clean = report.robust_accuracy, report.clean_accuracy
    if has_wrong_setup(report):
        return f"Check the set-up: {percent(clean)} accuracy with no attack"
    if (median := report.median_radius) is not None and clean:
        if math.isinf(median):
            opening = "No" if report.trusted else "In doubt: no"
            return f"{opening} change was found that fools it on half of the images that it gets right"
        size = f"{'' if report.trusted else 'at most '}{report.threat.spell_roughly(median)} ({report.threat.symbol})"
        opening = "A" if report.trusted else "In doubt: a"
        return f"{opening} change of {size} fools it on half of the images that it gets right"
    kind = "accuracy under a targeted attack" if report.targets is not None else "accuracy under attack"
    kind = "correct or rejected under attack" if report.targets is None and report.abstain is not None else kind
    figure = f"{percent(robust)} {f'top-{report.top_k} ' * (report.top_k > 1)}{kind}"
    if robust <= 0.05 * clean or clean == 0:
        return f"Not robust: {figure}"
    if report.certified_accuracy:
        return f"At least {percent(report.certified_accuracy)} is proven, and at most {figure}"
    if not report.trusted:
        return f"In doubt: at most {figure}"
    return f"{'Largely' if robust >= 0.8 * clean else 'Partly'} robust: {figure}"


def too_few(report: Report) -> str:
    """Warn if the images are too few for the figure to say much about the model. Otherwise the text is empty."""
    count, right = len(report.labels), round(float(report.clean.sum()))
    if count >= FEW_IMAGES and (right >= FEW_RIGHT or not report.trusted):
        return ""
    text = (
        f"These are too few images to judge the model by: {count:,}, of which it gets {right:,} right with no attack."
    )
    if report.radius is None:
        return text
    return f"{text} On more like them, its robust accuracy could be anywhere from {span(report.interval)}."


def _some(points: Sequence[QueryPoint]) -> list[QueryPoint]:
    """The last point, and the last before a half and before a quarter of its queries."""
    chosen = ([p for p in points if p.queries <= share * points[-1].queries][-1:] for share in (0.25, 0.5, 1))
    return list({p.queries: p for each in chosen for p in each}.values())


def _robust_rows(report: Report) -> Rows:
    if (median := report.median_radius) is not None and report.radii is not None:
        low, high = map(report.threat.spell_roughly, median_interval(report.radii[report.radii > 0]))
        curve = ((f"Robust at {report.threat.spell(p.radius)}", with_span(p)) for p in report.curve[1:])
        return [("Median radius", report.threat.spell_roughly(median)), ("95% interval", f"{low} to {high}"), *curve]
    rows: Rows = [("Robust accuracy", percent(report.robust_accuracy)), ("95% interval", span(report.interval))]
    rows += [(f"  at radius {report.threat.spell(p.radius)}", percent(p.accuracy)) for p in report.curve[1:-1]]
    for part in report.parts:
        alone = ((part.model_copy(update={"radius": p.radius}), p) for p in part.curve[:0:-1])
        rows += [(f"  in {threat_name(each)} alone", with_span(point)) for each, point in alone]
    return rows


def _certified_rows(report: Report) -> Rows:
    if (radii := report.certified_radii) is None:
        return []
    if report.radius is not None:
        return [("Certified accuracy", percent(report.certified_accuracy or 0))]
    shares = ((point.radius, accuracy(radii > point.radius)) for point in report.curve[1:])
    return [(f"Certified at {report.threat.spell(radius)}", percent(share)) for radius, share in shares if share]


def corruption_rows(report: Report) -> Rows:
    """Make a row for each kind of corruption, with a cell for each strength."""
    kinds = groupby(report.corruptions, lambda each: each.kind)
    return [
        (kind, *(f"{each.strength}\n{percent(each.accuracy)}\n{span(each.interval)}" for each in same))
        for kind, same in kinds
    ]


def audit_rows(report: Report) -> Rows:
    """List an audit's main figures, each with its name."""
    draws = f", {report.draws} draws each" if report.draws > 1 else ""
    passes = f"{report.forward_passes:,} forward and {report.backward_passes:,} backward passes"
    passed = sum(each.passed for each in report.checks)
    return [
        ("Threat", threat_name(report)),
        *([("Goal", goal)] if (goal := goal_name(report)) else []),
        ("Images", f"{len(report.labels):,}{draws}"),
        ("Clean accuracy" + f", top {report.top_k}" * (report.top_k > 1), percent(report.clean_accuracy)),
        *_robust_rows(report),
        *_certified_rows(report),
        *((f"  after {p.queries:,.0f} queries", percent(p.accuracy)) for p in _some(report.query_curve[1:])),
        ("Trusted", "yes" if report.trusted else "no: see the findings"),
        *([("Checks passed", f"{passed} of {len(report.checks)}")] if report.checks else []),
        ("Effort", f"{report.effort}, seed {report.seed}"),
        ("Cost", f"{passes}, {report.seconds:.1f} s"),
    ]


def self_check(report: Report) -> str:
    """Say what the audit's self-check rules out. The text is empty if the check did not pass."""
    return "".join(each.message for each in report.checks if each.name == "self-check" and each.passed)


def coverage_rows(report: Report) -> Rows:
    """List which weights, data and software a report covers."""

    def with_digest(name: str | None, digest: str | None) -> str | None:
        return f"{name} (hash {digest[:12]})" if name and digest else name

    images = f"{len(report.labels):,} images" + (f" of the split {report.split_name}" if report.split_name else "")
    rows = [
        ("Model", with_digest(report.model_name, report.model_digest)),
        ("Weights", report.weights or (report.model_digest and "those that the model had when it was audited")),
        ("Data", with_digest(report.data_name or "given in Python", report.data_digest)),
        ("Images", f"{images}, in {len(report.labels.unique()):,} classes"),
        ("Preprocessing", "; ".join(filter(None, (image_size(report.rows("images").shape[1:]), report.preprocessing)))),
        ("Software", report.version and f"unfooled {report.version}"),
        ("Date", report.date),
    ]
    return [(name, value or "not recorded") for name, value in rows]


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


def settings(values: Mapping[str, Any]) -> str:
    """Write a defence's settings as `unfooled defend --set` takes them."""
    return " ".join(f"{name}={','.join(v) if isinstance(v, tuple | list) else v}" for name, v in values.items())


def trial_rows(choice: Choice) -> list[tuple[str, ...]]:
    """Tabulate a search under `TRIAL_COLUMNS`. A row shows only the settings in which it differs from the chosen."""
    rows, chosen = list[tuple[str, ...]](), choice.chosen
    for tried in choice.bare, chosen, *(each for each in choice.trials if each is not chosen):
        changes = {name: value for name, value in tried.settings.items() if chosen.settings.get(name) != value}
        name = settings(changes) or ("chosen" if tried.settings else "no defence")
        if name != "chosen" or tried is chosen:
            rows.append((name, percent(tried.clean), percent(tried.robust), "adaptive" if tried.final else "first"))
    return rows


def gain(comparison: Comparison, within_limit: bool) -> str:
    """Say what the second report, of a defended network, gains over the first, of the bare one."""
    (bare, defended), (pair,) = comparison.reports, comparison.differences
    change = f"{pair.gain * 100:+.1f} points of robust accuracy (p = {pair.p_value:.2g}, {pair.images:,} images)"
    change += f", and {(defended.clean_accuracy - bare.clean_accuracy) * 100:+.1f} of clean accuracy."
    if pair.gain > 0 and pair.p_value < SIGNIFICANT:
        text = f"The defence gains {change}" + " The audit doubts that figure." * (not defended.trusted)
    else:
        text = f"No gain{' beyond chance' * (pair.gain > 0)}: {change}"
    return text if within_limit else f"{text} No settings kept to the allowed loss of clean accuracy; these lose least."

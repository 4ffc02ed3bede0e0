"""What an audit's figure means for a reader who does not know the field, and what to do about it."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from unfooled.evaluation import Report
from unfooled.reporting import wording
from unfooled.threats import NORMS, Threat

LITTLE = 0.1  # of the clean accuracy


@dataclass(frozen=True)
class Command:
    """How an audit was called on the command line, so that its page can give the next commands.

    Attributes:
        model: The model's name or file.
        inputs: The options that say how to load the model and read the data.
        split: Those that choose the test images.
        attacker: Those for the mask and the goal.
        out: The audit's folder, if it has one.
    """

    model: str
    inputs: Sequence[str]
    split: Sequence[str]
    attacker: Sequence[str]
    out: str | None


@dataclass(frozen=True)
class Step:
    """Advice, and the command or the line of Python that follows it."""

    text: str
    code: str = ""


def allowance(report: Report) -> str:
    """Finish the sentence "An attacker may", at the report's radius or its median. It is empty if there is neither."""
    if report.radius is not None:
        return f"{report.threat.in_words()} ({wording.threat_name(report)})"
    if not 0 < (median := report.median_radius or 0) < math.inf:
        return ""
    mask = f", within a mask of {report.mask.share:.0%} of the image," if report.mask else ""
    return report.threat.with_radius(median).in_words() + mask


def _customary(report: Report) -> float | None:
    return report.threat.customary_radius(report.rows("images").shape[1:])


def _is_weak(report: Report) -> bool:
    """Whether little accuracy is left at the report's radius or, if it has none, at the customary one."""
    left = report.robust_accuracy if report.radius is not None else report.accuracy_at(_customary(report) or 0)
    return left <= LITTLE * report.clean_accuracy


def context(report: Report) -> str:
    """Set the figure beside what is usual. The text is empty where the field has no custom for such an audit."""
    customary, weak = _customary(report), _is_weak(report)
    if customary is None or wording.has_wrong_setup(report) or not report.clean_accuracy:
        return ""
    normal = (
        "That is normal for a model that was not trained against attacks, and it says nothing against the model on "
        "ordinary images. It matters if someone who gains from a wrong answer can edit the model's input."
    )
    if report.mask or wording.goal_name(report):  # the custom is for an attacker who has neither
        return normal if weak else ""
    tested = report.threat.with_radius(customary)
    custom = f"Models that are built to resist attacks on such images are usually tested at {tested}"
    if report.radius is None:
        left = f"{'' if report.trusted else 'at most '}{wording.percent(report.accuracy_at(customary))}"
        return f"{custom}, where this one keeps {left}. {normal if weak else 'Undefended models keep little there.'}"
    if weak:
        return f"It keeps next to nothing at {report.threat}. {normal}"
    if report.radius < 0.99 * customary:
        return f"{custom}. At this smaller radius, an undefended model may keep some of its accuracy too."
    return (
        "Undefended models keep little or nothing at such a radius, so this figure is well above theirs."
        * report.trusted
    )


def next_steps(report: Report, command: Command | None) -> list[Step]:
    """What the reader should do, with the most pressing step first."""
    calls, threat = _InPython(report) if command is None else _InShell(command), report.threat
    if wording.has_wrong_setup(report):
        return [Step("Correct the set-up as the findings say, and audit again. Until then the figure means nothing.")]
    if not report.complete or any(each.code == "query-budget" for each in report.findings):
        return [Step("The audit was cut short. Run it again with no limit.", calls.audit(threat))]
    steps = []
    if wording.too_few(report):
        steps.append(Step("Audit more images. With 1,000, a figure is known to about 3 points either way."))
    if not report.trusted and report.effort != "thorough":
        advice = "Settle the doubt first. Follow any advice in the findings, and give the audit more effort."
        steps.append(Step(advice, calls.audit(threat, thorough=True)))
    elif not report.trusted:
        steps.append(Step("Take the figure as an upper bound that may be far too high, and follow the findings."))
    if _is_weak(report) and report.radius is not None and not report.parts:
        advice = "A figure near zero ranks nothing. Find how small a change is enough, and which classes are weakest."
        steps.append(Step(advice, calls.audit(threat.with_radius(None))))
    elif _is_weak(report) and threat.norm in (*NORMS, "union"):
        advice = (
            "If an attacker is a real risk, train the PyTorch model against attacks, which costs some clean accuracy."
        )
        steps.append(Step(advice, calls.train(threat if report.parts else threat.with_radius(_customary(report)))))
    if report.trusted and not (_is_weak(report) and report.radius is not None):
        steps.append(Step("Keep this report, and let CI fail a later model that does worse.", calls.gate(threat)))
    return steps


def _number(threat: Threat) -> str:
    return f"{threat.eps:g}" if threat.whole_numbers else threat.spell(threat.eps)


class _InShell:
    def __init__(self, command: Command) -> None:
        self.command = command

    def _threat(self, threat: Threat) -> list[str]:
        options = []
        for each in threat.members:
            options += ["--norm", each.norm, *(["--eps", _number(each)] if each.radius is not None else [])]
        return options

    def _audit(self, threat: Threat, *more: str) -> str:
        given = self.command
        words = "audit", given.model, *given.inputs, *given.split, *self._threat(threat), *given.attacker, *more
        return shlex.join(("unfooled", *words))

    def audit(self, threat: Threat, *, thorough: bool = False) -> str:
        return self._audit(threat, *["--effort", "thorough"] * thorough, "--out", f"{self.command.out or 'audit'}-2")

    def train(self, threat: Threat) -> str:
        words = "--model", self.command.model, *self.command.inputs, *self._threat(threat)
        return shlex.join(("unfooled", "train", *words, "--out", "robust.safetensors"))

    def gate(self, threat: Threat) -> str:
        return self._audit(threat, *(["--baseline", self.command.out] if self.command.out else ["--out", "baseline"]))


class _InPython:
    def __init__(self, report: Report) -> None:
        self.masks = [each.mask for each in report.parts] or [report.mask]
        goal = {"targets": report.targets is not None and "targets", "top_k": report.top_k > 1 and report.top_k}
        self.goal = "".join(f", {name}={value}" for name, value in goal.items() if value)
        self.goal += "" if report.abstain is None else f", abstain={report.abstain}"

    def _threat(self, threat: Threat) -> str:
        calls = []
        for each, mask in zip(threat.members, self.masks, strict=True):
            arguments = [_number(each).replace("/", " / ")] if each.radius is not None else []
            kind = f"uf.{type(each).__name__}" if each.norm in NORMS else each.norm
            calls.append(f"{kind}({', '.join(arguments + ['mask=mask'] * bool(mask))})")
        return calls[0] if len(calls) == 1 else f"[{', '.join(calls)}]"

    def audit(self, threat: Threat, *, thorough: bool = False) -> str:
        effort = ', effort="thorough"' * thorough
        return f"uf.audit(model, images, labels, {self._threat(threat)}{self.goal}{effort})"

    def train(self, threat: Threat) -> str:
        return f"uf.train(model, data, {self._threat(threat)})"

    def gate(self, threat: Threat) -> str:
        return f"assert not uf.evaluation.regressions(report, {self.audit(threat)})"

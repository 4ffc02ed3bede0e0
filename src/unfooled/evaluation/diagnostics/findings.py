"""The one place where checks become findings, and so where it is decided whether a figure is trusted."""

from collections.abc import Sequence

from unfooled.evaluation.diagnostics.checks import CHECKS, Remedy, Topic
from unfooled.evaluation.records import Check, Finding


def findings_from(
    checks: Sequence[Check], views: Sequence[str], causes: Sequence[str], *, survivors: bool
) -> list[Finding]:
    """A finding for each kind of failed check.

    Args:
        checks: Every check that ran.
        views: The names of the views that the audit attacked through.
        causes: What tracing found to hide the gradient, in words.
        survivors: Whether any image survived a radius above 0. If not, no better surrogate could lower the figure.
    """
    tested = [each for each in checks if each.name == "fidelity" and each.view in views]
    enough = any(each.passed for each in tested) or not survivors
    findings: dict[str, Finding] = {}
    gradient_found_wrong = False
    for each in checks:
        kind, message = CHECKS[each.name], each.message
        if each.passed or kind.topic is Topic.SURROGATE or kind.code in findings:
            continue
        if kind.topic in (Topic.MISSING_GRADIENT, Topic.FALSE_GRADIENT):
            if gradient_found_wrong:  # the first such finding already says that it is of no use
                continue
            gradient_found_wrong = True
            message += f" The cause: {'; '.join(causes)}." if causes else ""
        if kind.remedy is Remedy.SURROGATE:
            message += " " + _remedy(views, enough)
        resolved = kind.remedy is Remedy.BUILT_IN or (kind.remedy is Remedy.SURROGATE and enough)
        findings[kind.code] = Finding(code=kind.code, message=message, resolved=resolved)
    if tested and not enough:
        advice = "A differentiable version of the whole model, given as via or by attack_views(), would settle it."
        message = f"No surrogate accounts for the whole decision. {max(tested, key=lambda c: c.value).message} {advice}"
        findings["unfaithful-surrogate"] = Finding(code="unfaithful-surrogate", message=message, resolved=False)
    return list(findings.values())


def _remedy(views: Sequence[str], enough: bool) -> str:
    if not views:
        return (
            "No way around it was found, so the audit searched without gradients, which is weaker. If you have a "
            "differentiable twin, such as the float original of a quantised model, give it as via (--via)."
        )
    doubt = "" if enough else ", but could not show that this is enough"
    return f"The audit attacked through {' and '.join(views)}{doubt}."

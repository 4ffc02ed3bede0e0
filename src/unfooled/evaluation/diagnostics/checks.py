"""Every check that an audit can run: its name, the finding that its failure raises, and its outcome in words."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import Any

from unfooled.evaluation.report import Check


class Remedy(Enum):
    """What resolves a failed check."""

    BUILT_IN = auto()  # the audit allows for it in any case
    SURROGATE = auto()  # only a surrogate that has passed its own check
    NONE = auto()


class Topic(Enum):
    """What a failed check casts doubt on, where the diagnosis or the findings treat several checks alike."""

    SCORES = auto()  # they are no plain logits
    MISSING_GRADIENT = auto()
    FALSE_GRADIENT = auto()
    SURROGATE = auto()
    OTHER = auto()


class Reason(StrEnum):
    """Parts of messages that vary. They are format strings too."""

    NONE = ""
    RUNS_DIFFER = "two runs gave different scores on {varying} of {count} images"
    DRAWS_NUMBERS = "it draws random numbers each time it runs"
    EXAMPLES_DIFFER = "its examples scored differently when they were run again"
    ONE_ANSWER = "the model gives one answer to them all"
    GUESSING = "guessing would get {chance:.0%}"
    ONE_HOT = ", and all are 0 or 1, so they show decisions alone"
    ERROR = "{error}"
    AFTER_ERROR = " ({error})"
    NO_GRADIENT = "it has no gradient"
    REAL_SCORES = "the model's scores"
    OWN_SCORES = "its own scores"
    JUMPS = "they jump where no gradient can follow"
    COARSE = "they are too coarse to test, since they changed along only {response:.0%} of the directions"
    UNCERTAIN = "the cosine, {value:.2f} ± {error:.2f}, is too uncertain"
    LOW_COSINE = "the cosine is {value:.2f} ± {error:.2f}, where {needed} is needed"
    NO_SURVIVORS = "No image survived, so the figure can't be too high."
    ALL_CHECKED = (
        "A further {passes:,.0f} passes an image, from every family of attack, broke none of the {survivors:,} "
        "survivors."
    )
    CLEAN_SAMPLE = (
        "A further {passes:,.0f} passes an image, from every family of attack, broke none of a random {sampled:,} of "
        "{survivors:,} survivors. With 95% confidence, the same effort on all of them would lower the figure by at "
        "most {points:.1f} points."
    )
    MORE_EFFORT = " Run it again with more effort."


@dataclass(frozen=True)
class CheckType:
    """`passed` and `failed` are format strings, given the check's `value` and its other facts."""

    code: str
    remedy: Remedy
    passed: str
    failed: str
    topic: Topic = Topic.OTHER


CHECKS = {
    "eval-mode": CheckType(
        "train-mode",
        Remedy.BUILT_IN,
        "No batch norm or dropout layer was in train mode.",
        "The model was in train mode, where {layers} behave differently. It was judged in eval mode. If it is meant "
        "to be used as it was, pass keep_modes=True.",
    ),
    "clean-accuracy": CheckType(
        "clean-accuracy",
        Remedy.NONE,
        "Clean accuracy is {value:.0%} on the {count} images checked first, which does not point to a wrong set-up.",
        "Clean accuracy is only {value:.0%} on the {count} images checked first, and {evidence}. Check that the "
        "trained weights are loaded (--weights), that the labels are the model's classes (--classes), and that it gets "
        "its normalisation (--mean, --std) and size (--size).",
    ),
    "input-convention": CheckType(
        "input-convention",
        Remedy.NONE,
        "No other usual normalisation, range or order of colours makes the model clearly more accurate.",
        "The model seems to expect {convention}, or something close: with that its clean accuracy is {value:.0%}, and "
        "as it is {accuracy:.0%}. {advice}",
    ),
    "deterministic": CheckType(
        "random",
        Remedy.BUILT_IN,
        "Two runs gave the same scores, and the model drew no random numbers.",
        "The model is random: {evidence}. Attacks averaged their gradients over up to {draws} draws, and the figures "
        "are expected accuracies on {scoring_draws} fresh draws of each image.",
    ),
    "batch-independent": CheckType(
        "batch-dependent",
        Remedy.NONE,
        "The scores do not depend on the other images in the batch.",
        "The scores of {value:.0%} of the images tried changed with the other images in their batch, as they do with "
        "batch statistics. The figure may not hold for other batches.",
    ),
    "logits": CheckType(
        "probabilities",
        Remedy.SURROGATE,
        "The scores are not probabilities.",
        "The model returns probabilities, not logits: they add up to 1{one_hot}.",
        Topic.SCORES,
    ),
    "graded-scores": CheckType(
        "saturated",
        Remedy.SURROGATE,
        "The scores show more than the decision: they took {value:.0f} values.",
        "The scores take {value:.0f} values: they show decisions alone.",
        Topic.SCORES,
    ),
    "unsaturated": CheckType(
        "saturated",
        Remedy.SURROGATE,
        "Softmax does not saturate: the top class's median margin is {value:.3g}.",
        "The logits are so large that softmax saturates: the top class's median margin is {value:.3g}.",
        Topic.SCORES,
    ),
    "gradient-exists": CheckType(
        "no-gradient",
        Remedy.SURROGATE,
        "A gradient reaches the image.",
        "No gradient reaches the image{reason}.",
        Topic.MISSING_GRADIENT,
    ),
    "gradient-finite": CheckType(
        "nan-gradient",
        Remedy.SURROGATE,
        "The gradient holds no NaN or infinity.",
        "The gradient holds NaN or infinity on {value:.0%} of the images tried.",
        Topic.MISSING_GRADIENT,
    ),
    "gradient-nonzero": CheckType(
        "zero-gradient",
        Remedy.SURROGATE,
        "The gradient is zero on {value:.0%} of the images tried.",
        "The gradient is zero on {value:.0%} of the images tried.",
        Topic.MISSING_GRADIENT,
    ),
    "finite-differences": CheckType(
        "false-gradient",
        Remedy.SURROGATE,
        "The gradient agrees with finite differences, to within {value:.1%} at the median.",
        "The gradient disagrees with finite differences, by {value:.0%} at the median.",
        Topic.FALSE_GRADIENT,
    ),
    "traced-gradient": CheckType(
        "false-gradient",
        Remedy.SURROGATE,
        "Tracing the model found no better gradient than its own.",
        "The gradient is not the one that matters: its mean cosine with the gradient found by tracing the model is "
        "{value:.2f}.",
        Topic.FALSE_GRADIENT,
    ),
    "no-hard-decision": CheckType(
        "hard-decision",
        Remedy.SURROGATE,
        "The scores make no isolated jump between clean and adversarial images.",
        "The scores jump, by {value:.0%} of their range between clean and adversarial images, as they do after a vote "
        "or a switch between networks. No gradient sees such a step.",
    ),
    "unaltered-scores": CheckType(
        "altered-scores",
        Remedy.SURROGATE,
        "No earlier scores inside the model make the same decisions.",
        "The scores are changed after the decision is made, which can mislead attacks.",
    ),
    "same-boundary": CheckType(
        "unfaithful-surrogate",
        Remedy.SURROGATE,
        "The decisions of {view} match the model's on both sides of its boundary.",
        "The decisions of {view} match the model's on only {value:.0%} of the paths across its boundary.",
        Topic.SURROGATE,
    ),
    "fidelity": CheckType(
        "unfaithful-surrogate",
        Remedy.SURROGATE,
        "The gradient of {view} predicts how {scores} change: the cosine is {value:.2f} ± {error:.2f}.",
        "The gradient of {view} was not shown to predict how {scores} change: {shortfall}.",
        Topic.SURROGATE,
    ),
    "usable-view": CheckType(
        "unusable-view",
        Remedy.NONE,
        "Attacks could use {view} from attack_views().",
        "Attacks could not use {view} from attack_views(): {reason}",
    ),
    "unbounded-attack": CheckType(
        "unbounded-fails",
        Remedy.NONE,
        "An attack with a large enough radius broke every image that it was tried on.",
        "An attack with no limit on its change should break every image, yet {value:.0%} of those tried survived it. "
        "The gradients do not lead where they should, so attacks without them were added.",
    ),
    "white-box-wins": CheckType(
        "gradient-free-wins",
        Remedy.NONE,
        "A short search without gradients did not do clearly better than the gradient attacks.",
        "A short search without gradients did better than all the gradient steps on {value:.0%} of a sample of the "
        "survivors, so the gradients mislead. Attacks without them were added, which are weaker.",
    ),
    "self-check": CheckType(
        "still-breaking",
        Remedy.NONE,
        "{outcome}",
        "The self-check drew {samples} samples of the survivors, and its attacks broke images in every one.{advice}",
    ),
    "finite-scores": CheckType(
        "nan-scores",
        Remedy.BUILT_IN,
        "The model returned no NaN for any image or example.",
        "The model returned NaN for {value:.0f} of {count} images or their examples. These count as wrong.",
    ),
    "within-time-limit": CheckType(
        "time-limit",
        Remedy.NONE,
        "The audit finished within its time limit of {value:g} s.",
        "The audit was cut short by its time limit of {value:g} s. This is the best figure so far.",
    ),
    "uninterrupted": CheckType(
        "interrupted",
        Remedy.NONE,
        "The audit reached every image.",
        "The audit was interrupted. This is the best figure so far, on the first {value:,.0f} of {count:,} images. "
        "Run it again to finish it.",
    ),
}


def check(name: str, passed: bool, value: float, view: str | None = None, /, **facts: Any) -> Check:
    """The outcome of the check `name`. `facts` fill in its message."""
    text = CHECKS[name].passed if passed else CHECKS[name].failed
    facts |= {"value": value, "view": view}
    reasons = {key: fact.format(**facts) for key, fact in facts.items() if isinstance(fact, Reason)}
    return Check(name=name, passed=passed, value=value, view=view, message=text.format(**facts | reasons))

"""Every check that an audit can run: its name, the finding that its failure raises, and its outcome in words."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import Any

from unfooled.evaluation.records import Check

_NONE_BROKEN = "A further {passes:,.0f} passes an image, from every family of attack, broke none of"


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
    OFFSET = "its own scores are too far from them"
    COARSE = "they are too coarse to test, since they changed along only {response:.0%} of the directions"
    UNCERTAIN = "the cosine, {value:.2f} ± {error:.2f}, is too uncertain"
    LOW_COSINE = "the cosine is {value:.2f} ± {error:.2f}, where {needed} is needed"
    NO_SURVIVORS = "No image survived, so the figure can't be too high."
    ALL_CHECKED = _NONE_BROKEN + " the {survivors:,} survivors."
    CLEAN_SAMPLE = _NONE_BROKEN + (
        " a random {sampled:,} of {survivors:,} survivors. With 95% confidence, the same effort on all of them would "
        "lower the figure by at most {points:.1f} points."
    )
    STEADY_CURVE = (
        "A further {passes:,.0f} passes an image, from every family of attack, on a random {sampled:,} of "
        "{survivors:,} images, lowered their curve by {points:.1f} points on average over the radii."
    )
    BROKE_IMAGES = "broke images in"
    LOWERED_CURVE = "clearly lowered the curve of"
    MORE_EFFORT = " Run it again with more effort."


@dataclass(frozen=True)
class CheckType:
    """What a check's failure means. `code` names the finding that it raises."""

    code: str
    remedy: Remedy
    topic: Topic = Topic.OTHER


CHECKS = {
    "eval-mode": CheckType("train-mode", Remedy.BUILT_IN),
    "clean-accuracy": CheckType("clean-accuracy", Remedy.NONE),
    "input-convention": CheckType("input-convention", Remedy.NONE),
    "deterministic": CheckType("random", Remedy.BUILT_IN),
    "batch-independent": CheckType("batch-dependent", Remedy.NONE),
    "logits": CheckType("probabilities", Remedy.SURROGATE, Topic.SCORES),
    "graded-scores": CheckType("saturated", Remedy.SURROGATE, Topic.SCORES),
    "unsaturated": CheckType("saturated", Remedy.SURROGATE, Topic.SCORES),
    "gradient-exists": CheckType("no-gradient", Remedy.SURROGATE, Topic.MISSING_GRADIENT),
    "gradient-finite": CheckType("nan-gradient", Remedy.SURROGATE, Topic.MISSING_GRADIENT),
    "gradient-nonzero": CheckType("zero-gradient", Remedy.SURROGATE, Topic.MISSING_GRADIENT),
    "finite-differences": CheckType("false-gradient", Remedy.SURROGATE, Topic.FALSE_GRADIENT),
    "traced-gradient": CheckType("false-gradient", Remedy.SURROGATE, Topic.FALSE_GRADIENT),
    "no-hard-decision": CheckType("hard-decision", Remedy.SURROGATE),
    "unaltered-scores": CheckType("altered-scores", Remedy.SURROGATE),
    "same-boundary": CheckType("unfaithful-surrogate", Remedy.SURROGATE, Topic.SURROGATE),
    "fidelity": CheckType("unfaithful-surrogate", Remedy.SURROGATE, Topic.SURROGATE),
    "tested-views": CheckType("costly-model", Remedy.SURROGATE),
    "usable-view": CheckType("unusable-view", Remedy.NONE),
    "unbounded-attack": CheckType("unbounded-fails", Remedy.NONE),
    "white-box-wins": CheckType("gradient-free-wins", Remedy.NONE),
    "self-check": CheckType("still-breaking", Remedy.NONE),
    "finite-scores": CheckType("nan-scores", Remedy.BUILT_IN),
    "within-time-limit": CheckType("time-limit", Remedy.NONE),
    "within-query-budget": CheckType("query-budget", Remedy.NONE),
    "uninterrupted": CheckType("interrupted", Remedy.NONE),
}

# Each check's message. These are format strings, given the check's `value` and its other facts. A check that is
# made only when it fails has none for passing.
IF_PASSED = {
    "eval-mode": "No batch norm or dropout layer was in train mode.",
    "clean-accuracy": "Clean accuracy is {value:.0%} on the {count} images checked first, which does not point to a "
    "wrong set-up.",
    "input-convention": "No other usual normalisation, range or order of colours makes the model clearly more "
    "accurate.",
    "deterministic": "Two runs gave the same scores, and the model drew no random numbers.",
    "batch-independent": "The scores do not depend on the other images in the batch.",
    "logits": "The scores are not probabilities.",
    "graded-scores": "The scores show more than the decision: they took {value:.0f} values.",
    "unsaturated": "Softmax does not saturate: the top class's median margin is {value:.3g}.",
    "gradient-exists": "A gradient reaches the image.",
    "gradient-finite": "The gradient holds no NaN or infinity.",
    "gradient-nonzero": "The gradient is zero on {value:.0%} of the images tried.",
    "finite-differences": "The gradient agrees with finite differences, to within {value:.1%} at the median.",
    "traced-gradient": "Tracing the model found no better gradient than its own.",
    "no-hard-decision": "The scores make no isolated jump between clean and adversarial images.",
    "unaltered-scores": "No earlier scores inside the model make the same decisions.",
    "same-boundary": "The decisions of {view} match the model's on both sides of its boundary.",
    "fidelity": "The gradient of {view} predicts how {scores} change: the cosine is {value:.2f} ± {error:.2f}.",
    "usable-view": "Attacks could use {view}.",
    "unbounded-attack": "An attack with a large enough radius broke every image that it was tried on.",
    "white-box-wins": "A short search without gradients did not do clearly better than the gradient attacks.",
    "self-check": "{outcome}",
    "finite-scores": "The model returned no NaN for any image or example.",
    "within-time-limit": "The audit finished within its time limit of {value:g} s.",
    "within-query-budget": "The gradient attacks and the self-check ended within {value:,.0f} queries an image.",
    "uninterrupted": "The audit reached every image.",
}
IF_FAILED = {
    "eval-mode": "The model was in train mode, where {layers} behave differently. It was judged in eval mode. If it "
    "is meant to be used as it was, pass keep_modes=True.",
    "clean-accuracy": "Clean accuracy is only {value:.0%} on the {count} images checked first, and {evidence}. Check "
    "that the trained weights are loaded (--weights), that the labels are the model's classes (--classes), and that "
    "it gets its normalisation (--mean, --std) and size (--size).",
    "input-convention": "The model seems to expect {convention}, or something close: with that its clean accuracy is "
    "{value:.0%}, and as it is {accuracy:.0%}. {advice}",
    "deterministic": "The model is random: {evidence}. The attacks averaged over its draws, and the figures are "
    "expected accuracies on fresh draws of each image.",
    "batch-independent": "The scores of {value:.0%} of the images tried changed with the other images in their batch, "
    "as they do with batch statistics. The figure may not hold for other batches.",
    "logits": "The model returns probabilities, not logits: they add up to 1{one_hot}.",
    "graded-scores": "The scores take {value:.0f} values: they show decisions alone.",
    "unsaturated": "The logits are so large that softmax saturates: the top class's median margin is {value:.3g}.",
    "gradient-exists": "No gradient reaches the image{reason}.",
    "gradient-finite": "The gradient holds NaN or infinity on {value:.0%} of the images tried.",
    "gradient-nonzero": "The gradient is zero on {value:.0%} of the images tried.",
    "finite-differences": "The gradient disagrees with finite differences, by {value:.0%} at the median.",
    "traced-gradient": "The gradient is not the one that matters: its mean cosine with the gradient found by tracing "
    "the model is {value:.2f}.",
    "no-hard-decision": "The scores jump, by {value:.0%} of their range between clean and adversarial images, as they "
    "do after a vote or a switch between networks. No gradient sees such a step.",
    "unaltered-scores": "The scores are changed after the decision is made, which can mislead attacks.",
    "same-boundary": "The decisions of {view} match the model's on only {value:.0%} of the paths across its boundary.",
    "fidelity": "The gradient of {view} was not shown to predict how {scores} change: {shortfall}.",
    "tested-views": "The model is costly to run, so its cheap views were not tested and there was no self-check. A "
    "thorough audit does both.",
    "usable-view": "Attacks could not use {view}: {reason}",
    "unbounded-attack": "An attack with no limit on its change should break every image, yet {value:.0%} of those "
    "tried survived it. The gradients do not lead where they should, so attacks without them were added.",
    "white-box-wins": "A short search without gradients did better than all the gradient steps on {value:.0%} of a "
    "sample of the survivors, so the gradients mislead. Attacks without them were added, which are weaker.",
    "self-check": "The self-check drew {samples} samples of the survivors, and its attacks {gains} every one.{advice}",
    "finite-scores": "The model returned NaN for {value:.0f} of {count} images or their examples. These count as "
    "wrong.",
    "within-time-limit": "The audit was cut short by its time limit of {value:g} s. This is the best figure so far.",
    "within-query-budget": "The budget of {value:,.0f} queries an image ran out before the gradient attacks and the "
    "self-check had ended. This is the best figure so far.",
    "uninterrupted": "The audit was interrupted. This is the best figure so far, on the first {value:,.0f} of "
    "{count:,} images. Run it again to finish it.",
}


def check(name: str, passed: bool, value: float, view: str | None = None, /, **facts: Any) -> Check:
    """The outcome of the check `name`. `facts` fill in its message."""
    text = IF_PASSED[name] if passed else IF_FAILED[name]
    facts |= {"value": value, "view": view}
    reasons = {key: fact.format(**facts) for key, fact in facts.items() if isinstance(fact, Reason)}
    return Check(name=name, passed=passed, value=value, view=view, message=text.format(**facts | reasons))

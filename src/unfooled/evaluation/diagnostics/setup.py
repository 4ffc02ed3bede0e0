"""Checking the clean result: a wrong set-up gives a figure that is right about a model nobody meant to audit."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from scipy import special
from torch import Tensor, nn

from unfooled.evaluation.diagnostics.checks import Reason, check
from unfooled.evaluation.records import Check
from unfooled.evaluation.statistics import paired_test
from unfooled.models import Architecture, Prepared
from unfooled.runtime.failures import model_may_fail
from unfooled.runtime.view import View

FEWEST_WRONG, SCREENED = 8, 24  # misclassified images that conventions are tried on first
LEAST_GAIN = 0.03


@dataclass(frozen=True)
class Convention:
    """A usual way to prepare a model's input, as the arguments of `Prepared` give it."""

    name: str
    mean: tuple[float, ...] = (0,)
    std: tuple[float, ...] = (1,)
    bgr: bool = False

    def advice(self, wrapped: bool) -> str:
        options, arguments = ["--bgr"] * self.bgr, ["bgr=True"] * self.bgr
        for name in "std", "mean":
            if (values := getattr(self, name)) != getattr(PLAIN, name):
                spelled = ["1/255" if value == 1 / 255 else f"{value:g}" for value in values]
                options.insert(0, f"--{name} {','.join(spelled)}")
                arguments.insert(0, f"{name}=[{', '.join(spelled)}]")
        if not options:
            return "Leave out --mean, --std and --bgr, or uf.models.Prepared in Python."
        in_python = f"uf.models.Prepared(model{'.net' * wrapped}, {', '.join(arguments)})"
        return f"Give {' '.join(options)} or, in Python, audit {in_python}."


PLAIN = Convention("plain images in [0, 1]")
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CONVENTIONS = (
    PLAIN,
    Convention("ImageNet's normalisation", *_IMAGENET),
    Convention("MNIST's normalisation", (0.1307,), (0.3081,)),
    Convention("images in [-1, 1]", (0.5,), (0.5,)),
    Convention("images in 0..255", std=(1 / 255,)),
    Convention("BGR images", bgr=True),
    Convention("BGR images with ImageNet's normalisation", *_IMAGENET, bgr=True),
    Convention("BGR images in [-1, 1]", (0.5,), (0.5,), bgr=True),
    Convention("BGR images in 0..255", std=(1 / 255,), bgr=True),
    Convention("BGR images in 0..255, less ImageNet's mean", (0.406, 0.457, 0.485), (1 / 255,), bgr=True),
)


def checked_count(shape: Sequence[int]) -> int:
    """How many images of this shape the check takes from all over the data: 256, or fewer of very large ones."""
    return max(32, min(256, 2**26 // math.prod(shape)))


def check_setup(model: nn.Module, real: View, images: Tensor, labels: Tensor) -> list[Check]:
    """Whether `model`, which `real` runs, does better than chance, and no better under another input convention."""
    scores = real.scores(images)
    answers = scores.argmax(1).masked_fill(scores.isnan().any(1), -1)
    checks = [_check_accuracy(answers.cpu(), labels.cpu(), scores.shape[1])]
    if not any(isinstance(module, Architecture) for module in model.modules()):  # ours normalise for themselves
        checks += _check_conventions(model, real, images, labels, answers == labels)
    return checks


def _check_accuracy(answers: Tensor, labels: Tensor, classes: int) -> Check:
    """It fails only where the images suffice: near chance, and clearly short of halfway from there to 100%."""
    count, right = len(labels), int((answers == labels).sum())
    given, true = (each[each >= 0].bincount(minlength=classes) / count for each in (answers, labels))
    chance = max(float((given * true).sum()), 1 / classes)  # of answers that are as frequent, but drawn at random
    lucky = not right or special.bdtrc(right - 1, count, min(1.25 * chance, 1)) > 0.01
    poor = lucky and special.bdtr(right, count, (1 + chance) / 2) < 0.001
    constant = len(answers.unique()) == 1 and len(labels.unique()) > 1 and count - right >= 4
    evidence = Reason.ONE_ANSWER if constant else Reason.GUESSING
    return check("clean-accuracy", not (poor or constant), right / count, count=count, evidence=evidence, chance=chance)


def _check_conventions(model: nn.Module, real: View, images: Tensor, labels: Tensor, right: Tensor) -> list[Check]:
    wrong = (~right).nonzero()[:, 0]
    if len(wrong) < FEWEST_WRONG:
        return []
    wrong = wrong[torch.linspace(0, len(wrong) - 1, min(SCREENED, len(wrong))).long()]
    # The normalisation of a model from timm or Hugging Face is known to be its own.
    wrapped = isinstance(model, Prepared) and not (hasattr(model, "crop_mode") or hasattr(model, "image_transform"))
    net = model.net if isinstance(model, Prepared) and wrapped else model
    best, accuracy = None, float(right.float().mean())
    least = accuracy + LEAST_GAIN
    for each in CONVENTIONS:
        if images.shape[1] != 3 and (each.bgr or len(each.mean) == 3):
            continue
        prepared = Prepared(net, each.mean, each.std, bgr=each.bgr)
        view = replace(real, model=prepared)
        prepared.normalize.to(images.device)  # and not the network, which is the caller's
        if _right(view, images[wrong], labels[wrong]).float().mean() < 0.25:
            continue
        other = _right(view, images, labels)
        if (share := float(other.float().mean())) > least and paired_test(right.float(), other.float()) < 0.01:
            best, least = each, share
    if best is None:
        return [check("input-convention", True, accuracy)]
    advice = best.advice(wrapped)
    return [check("input-convention", False, least, accuracy=accuracy, convention=best.name, advice=advice)]


def _right(view: View, images: Tensor, labels: Tensor) -> Tensor:
    with model_may_fail(), warnings.catch_warnings(action="ignore"):
        return view.scores(images).argmax(1) == labels
    return torch.zeros_like(labels, dtype=torch.bool)  # it refuses values outside [0, 1], so it does not expect them

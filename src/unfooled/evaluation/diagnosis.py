"""Testing a model before trusting it, and choosing the views through which it will be attacked."""

from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from unfooled.attacks import losses
from unfooled.attacks.adaptive import averaged
from unfooled.attacks.judge import Judge
from unfooled.attacks.loop import Job, search
from unfooled.attacks.view import NoGradientError, View
from unfooled.evaluation import probes, views
from unfooled.evaluation.aimed import Aimed, Course
from unfooled.evaluation.effort import Effort
from unfooled.evaluation.probes import Slope
from unfooled.evaluation.record import Finding
from unfooled.evaluation.tracing import Traced
from unfooled.state import random_states
from unfooled.threats import Linf, Threat

PROBED, CONTESTED = 16, 64  # images that the probes use, and that the views compete on
MISMATCH = 0.3  # true gradients of ReLU networks stay under 0.1
SATURATED = 50  # at such a margin, cross-entropy's gradient has underflowed long before
OWN, RECOVERED = "the model's own gradient", "the recovered gradient"
EARLIER = "the scores before their last steps"
OFFERED = "the view "  # and then its name in attack_views()
STEADY = 0.9  # the cosine between two draws' gradients above which one draw is enough
ALIKE = 0.99  # the cosine above which two gradients count as one

Candidates = dict[str, tuple[View, Slope]]


@dataclass
class Plan:
    """How to attack a model. With no `views` there is no gradient to follow."""

    views: dict[str, View] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    random: bool = False
    decisions_only: bool = False
    doubted: bool = False  # gradients alone may not find the truth, so search without them too


def randomness(evidence: str, effort: Effort) -> Finding:
    message = (
        f"The model is random: {evidence}. Attacks averaged their gradients over up to {effort.draws} draws, "
        f"and the figures are expected accuracies on {8 * effort.draws} fresh draws of each image."
    )
    return Finding(code="random", message=message, resolved=True)


class Diagnosis:
    """`fast` is the tuned copy of `real`. Of `images`, those that the model gets right are used first."""

    def __init__(
        self, model: nn.Module, real: View, fast: View, images: Tensor, labels: Tensor, threat: Threat, effort: Effort
    ) -> None:
        self.model, self.real, self.fast, self.threat, self.effort = model, real, fast, threat, effort
        scores = real.scores(images)
        order = (scores.argmax(1) != labels).argsort(stable=True)
        self.images, self.labels, self.scores = images[order], labels[order], scores[order]
        self.generator = torch.Generator(images.device).manual_seed(torch.initial_seed())
        # Off the clean images, where flat backgrounds put many units exactly at a kink, and inside [0, 1].
        x = Linf(10 * probes.NUDGE).sample(self.images[:PROBED], self.generator).mul_(0.98).add_(0.01)
        classes = self.labels[:PROBED]
        self.probe = x, classes, losses.others(self.scores[:PROBED], classes).argmax(1)
        self.plan = Plan()
        self.obstacles: dict[str, str] = {}  # from a finding's code to its evidence

    def run(self, *, random: bool = False) -> Plan:
        """`random` says that the model is known to be so, although these images may not show it."""
        plan, few = self.plan, self.images[:PROBED]
        first, state = self.real.scores(few), random_states(few.device)
        varying = probes.differ(first, self.real.scores(few))
        drawing = state != random_states(few.device)  # its draws may change the scores only near the boundary
        plan.random = random or drawing or bool(varying.any())
        if varying.any():
            evidence = f"two runs gave different scores on {int(varying.sum())} of {len(varying)} images"
            plan.findings.append(randomness(evidence, self.effort))
        elif drawing:
            plan.findings.append(randomness("it draws random numbers each time it runs", self.effort))
        elif len(few) >= 4:
            self._check_company(few[: len(few) // 2], first[: len(few) // 2])
        self._check_scores()
        own = Slope.of(self.real, *self.probe)
        self._check_gradient(own)
        candidates = self._candidates(own)
        contest = len(candidates) > 1 and not all(name.startswith(OFFERED) for name in candidates)
        plan.views = self._choose(candidates) if contest else {name: view for name, (view, _) in candidates.items()}
        self._check_unbounded()
        self._conclude(candidates)
        return plan

    def _check_company(self, images: Tensor, scores: Tensor) -> None:
        """`scores` are from a larger batch. Rounding can tip a few images over a step, but not most of them."""
        changed = probes.differ(scores, self.real.scores(images))
        if changed.float().mean() > 0.5 and self.real.precision not in (torch.float16, torch.bfloat16):
            message = (
                f"The scores of {int(changed.sum())} of {len(changed)} images changed with the other images in their "
                "batch, as they do with batch statistics. The figure may not hold for other batches."
            )
            self.plan.findings.append(Finding(code="batch-dependent", message=message, resolved=False))

    def _check_scores(self) -> None:
        scores = self.scores[~self.scores.isnan().any(1)]
        if not len(scores):
            return
        margin = float(losses.margin(scores, scores.argmax(1)).neg().median())
        one_hot = bool(((scores == 0) | (scores == 1)).all())
        self.plan.decisions_only = one_hot or (probes.are_coarse(scores) and probes.are_coarse(self._wobbled(scores)))
        if probes.are_probabilities(scores):
            so_sure = ", and all are 0 or 1, so they show decisions alone" if one_hot else ""
            self.obstacles["probabilities"] = f"The model returns probabilities, not logits: they add up to 1{so_sure}."
        elif self.plan.decisions_only:
            self.obstacles["saturated"] = f"The scores take {len(scores.unique())} values: they show decisions alone."
        elif margin > SATURATED:
            self.obstacles["saturated"] = (
                f"The logits are so large that softmax saturates: the median lead of the top class is {margin:.3g}."
            )

    def _wobbled(self, scores: Tensor) -> Tensor:
        """`scores`, and those of noisy images: a few images, or equal ones, have few values in any model."""
        noisy = Linf(0.05).sample(self.images[torch.arange(CONTESTED) % len(self.images)], self.generator)
        return torch.cat([scores, self.real.scores(noisy)])

    def _check_gradient(self, own: Slope) -> None:
        if own.gradient is None:
            reason = "" if own.failure == str(NoGradientError()) else f" ({own.failure})"
            self.obstacles["no-gradient"] = f"No gradient reaches the image{reason}."
        elif own.not_finite:
            self.obstacles["nan-gradient"] = (
                f"The gradient holds NaN or infinity on {own.not_finite:.0%} of the images tried."
            )
        elif own.zero > 0.5:
            self.obstacles["zero-gradient"] = f"The gradient is zero on {own.zero:.0%} of the images tried."
        elif (error := probes.mismatch(self.real, own, *self.probe)) > MISMATCH:
            self.obstacles["false-gradient"] = (
                f"The gradient disagrees with finite differences, by {error:.0%} at the median."
            )

    def _recover(self, own: Slope) -> tuple[Traced, Slope]:
        """Trace the model, and note what hid its gradient, if tracing finds another."""
        traced = Traced(self.model, mend=own.not_finite > 0)
        recovered = Slope.of(self.real.showing(traced), *self.probe)
        likeness = own.likeness(recovered)
        self.causes = list(traced.causes) if likeness < ALIKE else []
        if likeness < ALIKE and recovered.zero <= 0.5:
            self.causes = _custom_backward(self.real, self.probe[0]) or self.causes
            if not any(code.endswith("gradient") for code in self.obstacles):
                self.obstacles["false-gradient"] = (
                    "The gradient is not the one that matters: "
                    f"its mean cosine with the gradient found by tracing the model is {likeness:.2f}."
                )
        return traced, recovered

    def _candidates(self, own: Slope) -> Candidates:
        """The views that have a gradient and differ from each other, the most promising first."""
        traced, recovered = self._recover(own)
        found: Candidates = {}

        def add(name: str, model: views.Function, *, exact: bool = False) -> None:
            view = self.real.showing(model, exact=exact)
            found[name] = view, Slope.of(view, *self.probe)

        for name, offered in views.offered(self.model):
            add(OFFERED + name, offered)
        if (tap := self._tap(traced)) is not None:
            add(EARLIER, Traced(self.model, tap=tap, mend=traced.mend))
        elif "probabilities" in self.obstacles:
            add("the logarithm of the scores", partial(views.logarithm, traced if self.causes else self.fast.model))
        both = {OWN: (self.fast, own), RECOVERED: (self.real.showing(traced), recovered)}
        found |= both if own.likeness(recovered) >= ALIKE else dict(reversed(both.items()))
        if self.obstacles or self.plan.random:
            for name, part in views.parts(self.model, self.real, self.images):
                add(name, part)
        if "false-gradient" in self.obstacles:
            add("the mean gradient nearby", partial(views.jittered, self.model, self.threat), exact=True)
        return self._distinct(found)

    def _distinct(self, found: Candidates) -> Candidates:
        distinct: Candidates = {}
        for name, (view, slope) in found.items():
            fits = slope.scores is not None and slope.scores.shape[1] == self.scores.shape[1]
            # A gradient of zero is still worth having: smoothing may find a slope behind it.
            usable = fits and (slope.zero < 1 or (name == OWN and not self.causes and not self.plan.decisions_only))
            if usable and (name.startswith(OFFERED) or all(slope.likeness(s) < ALIKE for _, s in distinct.values())):
                distinct[name] = self._averaged(view, slope), slope
            elif name.startswith(OFFERED):
                message = f"Attacks could not use {name} from attack_views(): {slope.failure or 'it has no gradient'}"
                self.plan.findings.append(Finding(code="unusable-view", message=message, resolved=False))
        return distinct

    def _averaged(self, view: View, slope: Slope) -> View:
        if not self.plan.random:
            return view
        if slope.likeness(Slope.of(view, *self.probe, seed=1)) > STEADY:
            return view.showing(view.model, exact=False)
        size = max(1, view.batch_size // self.effort.draws)
        mean = partial(averaged, view.model, self.effort.draws, stacked=view.stacks_draws)
        return view.showing(mean, exact=False, batch_size=size)

    def _tap(self, traced: Traced) -> int | None:
        """The first tensor that already decides as the scores do, unless the scores are just that tensor rescaled."""
        x = self.images[: min(PROBED, self.real.fitting_size)].to(self.real.precision or self.images.dtype)
        try:
            scores, earlier = traced.all_scores(x.clone().requires_grad_().clone())
        except Exception:  # the model does something that can't be traced
            return None
        self.real.passes.forward += len(x)
        for tap, logits in enumerate(earlier):
            if (logits.argmax(1) == scores.argmax(1)).float().mean() >= (0.5 if self.plan.random else 1):
                if probes.same_margins(logits.detach().float(), scores.detach()) and scores.requires_grad:
                    return None
                return tap
        return None

    def _trial(self, view: View, count: int, threat: Threat, course: Course) -> Judge:
        """Attack the first images through `view`, toward their likeliest rivals."""
        draws = 2 * self.effort.draws if self.plan.random else 1
        judge = Judge(self.real, self.images[:count], self.labels[:count], threat, draws=draws)
        job = Job(judge, view, self.generator)
        rows = job.rows(judge.everyone)
        rows.rival = losses.others(view.scores(judge.images), judge.classes).argmax(1)
        search(Aimed(job, course), rows)
        return judge

    def _choose(self, candidates: Candidates) -> dict[str, View]:
        """Let the views compete. Keep the first, the most repaired; the two best; and all that were offered."""
        results = {}
        for name, (view, _) in candidates.items():
            judge = self._trial(view, CONTESTED, self.threat, Course(8, 1.5, 0.2))
            results[name] = -round(float(judge.fooled.sum())), float(judge.cost.nan_to_num(0, 0, 0).mean())
        ranked, first = sorted(results, key=results.__getitem__), next(iter(candidates))
        return {n: candidates[n][0] for n in ranked if n in ranked[:2] or n == first or n.startswith(OFFERED)}

    def _check_unbounded(self) -> None:
        """With every image within reach, an attack that works leaves none standing."""
        standing = torch.arange(min(PROBED, len(self.images)), device=self.images.device)
        count = len(standing)
        for view in self.plan.views.values():
            for course in Course(12, 0.5, 0.3), Course(40, 0.5, 1):
                trial = self._trial(view, count, Linf(1), course)
                standing = standing[trial.fooled[standing] <= 0.5]
                if not len(standing):
                    return
        self.plan.doubted = True
        if self.plan.views:
            message = (
                f"An attack with no limit on its change should break every image, yet {len(standing)} of {count} "
                "survived it. The gradients do not lead where they should, so attacks without them were added."
            )
            self.plan.findings.append(Finding(code="unbounded-fails", message=message, resolved=False))

    def _conclude(self, candidates: Candidates) -> None:
        plan = self.plan
        names = list(plan.views)
        repaired = any(name != OWN and "nearby" not in name for name in candidates)
        if EARLIER in names and not plan.random and not {"saturated", "probabilities"} & set(self.obstacles):
            self.obstacles["altered-scores"] = (
                "The scores are changed after the decision is made, which can mislead attacks."
            )
        for code, evidence in self.obstacles.items():
            about_gradient = code.endswith("gradient")
            plan.doubted |= about_gradient and not repaired
            cause = f" The cause: {'; '.join(self.causes)}." if self.causes and about_gradient else ""
            if not names:
                remedy = "No way around it was found, so the audit searched without gradients, which is weaker."
            elif names == [OWN] and not about_gradient:
                remedy = "The audit's attacks follow differences of scores, which this does not affect."
            else:
                remedy = f"The audit attacked through {' and '.join(names)}."
            resolved = bool(names) and not plan.doubted
            plan.findings.append(Finding(code=code, message=f"{evidence}{cause} {remedy}", resolved=resolved))


def _custom_backward(real: View, x: Tensor) -> list[str]:
    """The hand-written backward passes in the model's graph."""
    try:
        scores = real.run(x[:1].clone().requires_grad_())
    except Exception:  # then it has no graph
        return []
    seen, stack = set(), [scores.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [following for following, _ in node.next_functions]
    custom = {
        type(node).__name__.removesuffix("Backward")
        for node in seen
        if isinstance(node, torch.autograd.function.BackwardCFunction)
    }
    return [f"a custom backward pass ({name})" for name in sorted(custom)]

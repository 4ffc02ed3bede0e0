"""Moskovitz 2018: do feedback alignment and recurrent attention resist adversarial examples?"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

import unfooled as uf
from unfooled.attacks import EOT, FGSM, PGD, Function, natural
from unfooled.gradients import losses
from unfooled.reporting.studies import Claim, Line, Plot, Table
from unfooled.studies.cache import BaseAnalysis, Network, Step, StudyCache, correct
from unfooled.studies.estimates import Outcomes
from unfooled.studies.scales import PAPER, Scale

TITLE = "Feedback alignment and attention (Moskovitz 2018)"
INTRODUCTION = """\
Ted Moskovitz, “Assessing the Resistance of Biologically-Inspired Neural Networks to Adversarial Attack” (2018),
compares a CNN trained by backpropagation with two alternatives. Feedback alignment trains the same CNN, but sends
errors backward through fixed random weights, called B. The attention network sees an image in a few small glimpses.

The paper's attack is FGSM, a single step along the sign of a gradient. Its white-box attack takes that gradient through
B, or through only the first glimpse. Its black-box attack takes the gradient from another network."""

BP, FA, ATTENTION = "backpropagation", "feedback alignment", "attention"
KINDS = BP, FA, ATTENTION
NETWORKS = [*product(["MNIST"], KINDS), ("CIFAR-10", BP), ("CIFAR-10", FA)]
LARGEST, CLAIMED_AT = {"MNIST": 0.5, "CIFAR-10": 16 / 255}, {"MNIST": 0.3, "CIFAR-10": 8 / 255}
AMOUNTS = {"brightness": (0, 0.1, 0.3, 0.5, 0.7, 0.9), "rotation": (0, 15, 30, 45, 60, 90)}
PAPER_CLEAN = {("MNIST", FA): 0.9902, ("CIFAR-10", FA): 0.8281, ("MNIST", ATTENTION): 0.9934}
PAPER_NATURAL = {"brightness 0.9": (10.89, 18.79, 23.75), "rotation 90": (10.48, 12.82, 13.73)}
IN_WORDS = {"brightness 0.9": "brightened by 0.9", "rotation 90": "rotated by 90°"}


def network(scale: Scale, data: str, kind: str, seed: int) -> Network:
    """Describe one of the paper's networks."""
    if kind == ATTENTION:
        recipe = {"preset": "paper", "steps": scale.attention_steps, "batch_size": 32}
        return Network("attention", scale.digits, seed, None, None, scale.attention_sizes, recipe, scale.trained_on)
    model, name = ("table1-mnist", scale.digits) if data == "MNIST" else ("table1-cifar", scale.objects)
    recipe = {"preset": "paper", "steps": scale.table1_steps[data != "MNIST"]}
    if kind == FA and data != "MNIST":  # the paper gives no rate, and at the usual one this network barely learns
        recipe["learning_rate"] = 2e-4
    return Network(model, name, seed, "fa" if kind == FA else None, recipe=recipe, trained_on=scale.trained_on)


def radii(scale: Scale, data: str) -> list[float]:
    """List the radii of a curve, which include the one that the claims are tested at."""
    steps = {round(LARGEST[data] * n / scale.radii, 9) for n in range(1, scale.radii + 1)}
    return sorted(steps | {round(CLAIMED_AT[data], 9)})


def fgsm(sizes: list[float], net: Any, source: nn.Module, x: Tensor, y: Tensor) -> dict[str, Tensor]:
    """Run FGSM at each radius in `sizes`, with three sources of gradients.

    The "white" gradient is the paper's, which goes through B or reaches only the first glimpse. The "true" gradient is
    the whole network's own, and the "black" gradient is that of `source`.
    """

    def curve(name: str, via: nn.Module) -> dict[str, Tensor]:
        return {f"{name} {eps}": ~FGSM()(net, x, y, uf.Linf(eps), via=via).success for eps in sizes}

    columns = {"clean": correct(net, x, y)} | curve("black", source)
    if isinstance(net, uf.models.RecurrentAttention):
        first = Function(lambda images: net.look(images, detach=True, reach=1).logits[:, 0], net)
        return columns | curve("white", first) | curve("true", EOT(Function(net.attack_views()["every glimpse"], net)))
    if not uf.feedback.rule_of(net):
        return columns | curve("white", net)
    for eps in sizes:  # FGSM on the margin, since these networks' logits are so large that cross-entropy underflows
        columns[f"true {eps}"] = ~PGD(1, eps, random_start=False, loss="margin")(net, x, y, uf.Linf(eps)).success
    with uf.feedback.false_gradients(net):
        return columns | curve("white", net)


def audit(sizes: list[float], effort: str, net: nn.Module, x: Tensor, y: Tensor) -> dict[str, Tensor]:
    """Audit the network at each radius in `sizes`."""
    return {f"audit {eps}": uf.audit(net, x, y, uf.Linf(eps), effort=effort).robust for eps in sizes}


def transformed(net: nn.Module, x: Tensor, y: Tensor) -> dict[str, Tensor]:
    """Classify brightened and rotated images."""
    columns = {f"brightness {n}": correct(net, natural.brightness(x, n), y) for n in AMOUNTS["brightness"]}
    return columns | {f"rotation {n}": correct(net, natural.rotation(x, n), y) for n in AMOUNTS["rotation"]}


def agreement(cache: StudyCache, network: Network, net: nn.Module, x: Tensor, y: Tensor) -> dict[str, Tensor]:
    """Measure the share of pixels where the gradient through B has the true sign: the paper's equations 13 and 14."""

    def signs(model: nn.Module) -> Tensor:
        leaf = x.clone().requires_grad_()
        return torch.autograd.grad(losses.log_odds(model(leaf), y).sum(), leaf)[0].sign().flatten(1)

    def share(model: nn.Module) -> Tensor:
        true = signs(model.eval())
        with uf.feedback.false_gradients(model):
            return (signs(model) * true > 0).sum(1) / true.count_nonzero(1).clamp_min(1)

    return {"before": share(cache.untrained(network)), "after": share(net)}


def steps(cache: StudyCache, scale: Scale) -> list[Step]:
    """Plan the measurements of each network."""
    planned = []
    for (data, kind), seed in product(NETWORKS, range(scale.seeds)):
        sizes, source = radii(scale, data), network(scale, data, BP, seed=100)
        net, name = network(scale, data, kind, seed), f"{data}, {kind}, seed {seed}"
        cost = scale.glimpses * scale.rollouts / 5 if kind == ATTENTION else 1
        planned += [
            Step(f"{name}: FGSM", [net, source], scale.attacked, 4 * cost * len(sizes), partial(fgsm, sizes)),
            Step(f"{name}: audit", [net], scale.audited, 40 * cost * len(sizes), partial(audit, sizes, scale.effort)),
        ]
        if data == "MNIST":
            planned.append(Step(f"{name}: transformations", [net], scale.attacked, 6 * cost, transformed))
        if kind == FA:
            planned.append(Step(f"{name}: signs", [net], scale.audited, 30, partial(agreement, cache, net)))
    return planned


class Analysis(BaseAnalysis):
    """Turns the results of the steps into what the study's pages show."""

    def of(self, data: str, kind: str, column: str, eps: float | None = None) -> Outcomes:
        """Gather one column of one kind of network's results, over all seeds."""
        column = column if eps is None else f"{column} {round(eps, 9)}"
        own = (columns for name, columns in self.results.items() if name.startswith(f"{data}, {kind}, seed "))
        return Outcomes.of([columns[column] for columns in own if column in columns])

    def claims(self) -> Iterator[Claim]:
        """Test the paper's claims, which are all about training methods."""
        return (replace(claim, seeds=self.scale.seeds) for claim in self._claims())

    def _claims(self) -> Iterator[Claim]:
        for (data, kind), accuracy in PAPER_CLEAN.items():
            eps, subject, clean = CLAIMED_AT[data], f"On {data}, {kind}", self.of(data, kind, "clean")
            white, black, audited = (self.of(data, kind, column, eps) for column in ("white", "black", "audit"))
            text, bound = f"{subject} comes within 1 point of the paper's accuracy.", round(accuracy - 0.01, 4)
            yield Claim(text, "Its clean accuracy", f"{100 * accuracy:g}", clean.estimate, bound=bound)
            text, at = f"{subject} keeps its accuracy under a white-box attack.", f"at {uf.Linf(eps)}"
            measure = f"Its accuracy under attack {at}, minus its clean accuracy,"
            paper = "about 0" if kind == ATTENTION else "-7 to -10"
            yield Claim(text, measure, paper, (white - clean).estimate, (audited - clean).estimate, bound=-0.1)
            text = f"{subject} is hurt more by the black-box attack than by the white-box attack."
            measure = f"Its accuracy under the white-box attack {at}, minus that under the black-box attack,"
            yield Claim(text, measure, "only plotted", (white - black).estimate)
            text = f"{subject} is more robust than backpropagation even under the black-box attack."
            measure = f"Its accuracy under attack {at}, minus that of backpropagation,"
            gains = black - self.of(data, BP, "black", eps), audited - self.of(data, BP, "audit", eps)
            yield Claim(text, measure, "only plotted", gains[0].estimate, gains[1].estimate, bound=0.01)
            if kind == FA:
                text = f"On {data}, the gradient through B has the true sign only about half the time."
                measure = "The percentage of pixels with the true sign, after training,"
                yield Claim(text, measure, "50", self.of(data, FA, "after").estimate, bound=0.6, below=True)
        for column, (plain, *others) in PAPER_NATURAL.items():
            for kind, figure in zip((FA, ATTENTION), others, strict=True):
                text = f"On MNIST digits {IN_WORDS[column]}, {kind} is more accurate than backpropagation."
                gain = self.of("MNIST", kind, column) - self.of("MNIST", BP, column)
                yield Claim(text, "Its accuracy minus that of backpropagation", f"{figure - plain:+.2f}", gain.estimate)

    def _curve(self, data: str, kind: str, column: str, name: str) -> Line:
        sizes, unit = radii(self.scale, data), 1 if data == "MNIST" else 255
        x, colour = [0, *(unit * eps for eps in sizes)], 3 if column == "true" else KINDS.index(kind)
        points = [self.of(data, kind, "clean"), *(self.of(data, kind, column, eps) for eps in sizes)]
        return Line(f"{kind}, {name}", x, [each.estimate for each in points], column == "audit", colour)

    def plots(self) -> Iterator[Plot]:
        """Redraw the paper's Figures 2 and 3 with the audit's curves, and plot brightening and rotation."""
        figures = {("MNIST", ATTENTION): ("2a", "2b"), ("MNIST", FA): ("3a", "3c"), ("CIFAR-10", FA): ("3b", "3d")}
        for (data, kind), numbers in figures.items():
            curve = partial(self._curve, data)
            paper, true = ("B", "the true weights") if kind == FA else ("the first glimpse", "every glimpse")
            white = [curve(BP, "white", "FGSM"), curve(kind, "white", f"FGSM through {paper}")]
            white.append(curve(kind, "true", f"FGSM through {true}"))
            black = [curve(each, "black", "FGSM from another CNN") for each in (BP, kind)]
            audits = [curve(each, "audit", "audited") for each in (BP, kind)]
            x_label = "Radius ε in L∞" if data == "MNIST" else "Radius ε in L∞, in units of 1/255"
            for number, box, lines in zip(numbers, ("white", "black"), (white, black), strict=True):
                yield Plot(f"figure-{number}", f"Figure {number}: {kind} on {data}, {box}-box", x_label, lines + audits)
        for name, x_label in ("brightness", "Amount added to each pixel"), ("rotation", "Angle in degrees"):
            points = [[self.of("MNIST", kind, f"{name} {n}").estimate for n in AMOUNTS[name]] for kind in KINDS]
            lines = [Line(kind, list(AMOUNTS[name]), points[n], colour=n) for n, kind in enumerate(KINDS)]
            yield Plot(name, f"Accuracy on MNIST against {name}", x_label, lines)

    def tables(self) -> Iterator[Table]:
        """Tabulate the clean accuracies, the paper's Table 2, and the signs of the gradient."""
        caption = "The CNNs are those of the paper's Table 1, which this library calls table1-mnist and table1-cifar."
        rows = [[data, kind, str(self.of(data, kind, "clean"))] for data, kind in NETWORKS]
        yield Table("Clean accuracy", caption, ["Data", "Network", "Accuracy"], rows)
        caption = "This repeats the paper's Table 2. The paper does not say by how much it brightens the images."
        rows = [
            [IN_WORDS[c], *(f"{self.of('MNIST', k, c)}; paper: {n}" for k, n in zip(KINDS, paper, strict=True))]
            for c, paper in PAPER_NATURAL.items()
        ]
        yield Table("Accuracy on brightened and rotated digits", caption, ["Digits", *KINDS], rows)
        caption = "This is the percentage of pixels at which the gradient through B has the true sign. Chance gives 50."
        rows = [[data, str(self.of(data, FA, "before")), str(self.of(data, FA, "after"))] for data in LARGEST]
        yield Table("Signs of the gradient through B", caption, ["Data", "Before training", "After training"], rows)

    def departures(self) -> list[str]:
        """Describe the setting, and how it differs from the paper's."""
        scale = self.scale
        ours, theirs = ("{:,}, {:,} and {:,}".format(*s.table1_steps, s.attention_steps) for s in (scale, PAPER))
        return [
            f"The data set {scale.digits} is used for MNIST, and {scale.objects} for CIFAR-10.",
            f"The MNIST CNN, the CIFAR-10 CNN and attention train for {ours} steps, and in the paper for {theirs}.",
            f"Figures are means over {scale.seeds} seeds (in the paper, 3 or 5). Intervals cover seeds and images.",
            f"FGSM, brightening and rotation use the first {scale.attacked:,} test images, and the {scale.effort} "
            f"audit the first {scale.audited:,}. MNIST's first 5,000 test images are harder than the rest.",
            "The paper gives no learning rates. We use Adam with 0.001, or 0.0002 for feedback alignment on CIFAR-10.",
            "The true gradient and the signs are those of the log-odds. Cross-entropy's gradient has the same "
            "direction, but it can underflow to 0 after feedback alignment, which also weakens the paper's FGSM.",
            "The paper does not say which network its black-box examples come from. We use another ordinary CNN.",
            "Claims that the paper only plots are tested at L∞ 0.3 on MNIST, and at L∞ 8/255 on CIFAR-10.",
        ]

"""Moskovitz 2018: do feedback alignment and recurrent attention resist adversarial examples?"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import unfooled as uf
from unfooled.attacks import EOT, FGSM, PGD, Function, natural
from unfooled.gradients import losses
from unfooled.reporting.studies import Claim, Line, Plot, Study, Table
from unfooled.studies.cache import Network, Results, Step, StudyCache, right
from unfooled.studies.estimates import Shares
from unfooled.studies.scales import PAPER, Scale

BP, FA, ATTENTION = "backpropagation", "feedback alignment", "attention"
KINDS = {"MNIST": (BP, FA, ATTENTION), "CIFAR-10": (BP, FA)}
LARGEST, CLAIMED_AT = {"MNIST": 0.5, "CIFAR-10": 16 / 255}, {"MNIST": 0.3, "CIFAR-10": 8 / 255}
BRIGHTER, TURNS = (0, 0.1, 0.3, 0.5, 0.7, 0.9), (0, 15, 30, 45, 60, 90)
PAPER_CLEAN = {("MNIST", FA): 0.9902, ("CIFAR-10", FA): 0.8281, ("MNIST", ATTENTION): 0.9934}
PAPER_NATURAL = {"brightness 0.9": (10.89, 18.79, 23.75), "rotation 90": (10.48, 12.82, 13.73)}


def network(scale: Scale, data: str, kind: str, seed: int) -> Network:
    if kind == ATTENTION:
        recipe = {"preset": "paper", "steps": scale.attention_steps, "batch_size": 32}
        return Network("attention", scale.digits, seed, recipe=recipe, trained_on=scale.trained_on)
    model, name = ("table1-mnist", scale.digits) if data == "MNIST" else ("table1-cifar", scale.objects)
    recipe = {"preset": "paper", "steps": scale.table1_steps[data != "MNIST"]}
    if kind == FA and data != "MNIST":  # the paper gives no rate, and at the usual one this network barely learns
        recipe["learning_rate"] = 2e-4
    return Network(model, name, seed, "fa" if kind == FA else None, recipe=recipe, trained_on=scale.trained_on)


def radii(scale: Scale, data: str) -> list[float]:
    steps = {round(LARGEST[data] * n / scale.radii, 9) for n in range(1, scale.radii + 1)}
    return sorted(steps | {round(CLAIMED_AT[data], 9)})


def fgsm(sizes: list[float], net: Any, source: nn.Module, x: Tensor, y: Tensor) -> dict[str, Tensor]:
    """The paper's white-box attack follows B, or reaches only the first glimpse. The black-box one is `source`'s."""

    def curve(name: str, via: nn.Module) -> dict[str, Tensor]:
        return {f"{name} {eps}": ~FGSM()(net, x, y, uf.Linf(eps), via=via).success for eps in sizes}

    columns = {"clean": right(net, x, y)} | curve("black", source)
    if isinstance(net, uf.models.RecurrentAttention):
        first = Function(lambda images: net.look(images, detach=True, reach=1).logits[:, 0], net)
        return columns | curve("white", first) | curve("true", EOT(Function(net.attack_views()["every glimpse"], net)))
    if not uf.feedback.rule_of(net):
        return columns | curve("white", net)
    for eps in sizes:  # FGSM on the log-odds, since these networks' logits are so large that cross-entropy underflows
        columns[f"true {eps}"] = ~PGD(1, eps, random_start=False)(net, x, y, uf.Linf(eps)).success
    with uf.feedback.false_gradients(net):
        return columns | curve("white", net)


def audit(sizes: list[float], effort: str, net: nn.Module, x: Tensor, y: Tensor) -> dict[str, Tensor]:
    return {f"audit {eps}": uf.audit(net, x, y, uf.Linf(eps), effort=effort).robust for eps in sizes}


def transformed(net: nn.Module, x: Tensor, y: Tensor) -> dict[str, Tensor]:
    columns = {f"brightness {amount}": right(net, natural.brightness(x, amount), y) for amount in BRIGHTER}
    return columns | {f"rotation {degrees}": right(net, natural.rotation(x, degrees), y) for degrees in TURNS}


def agreement(shop: StudyCache, network: Network, net: nn.Module, x: Tensor, y: Tensor) -> dict[str, Tensor]:
    """The share of each image's pixels where the gradient through B has the true sign: equations 13 and 14."""

    def signs(model: nn.Module) -> Tensor:
        leaf = x.clone().requires_grad_()
        return torch.autograd.grad(losses.log_odds(model(leaf), y).sum(), leaf)[0].sign().flatten(1)

    def share(model: nn.Module) -> Tensor:
        true = signs(model.eval())
        with uf.feedback.false_gradients(model):
            return (signs(model) * true > 0).sum(1) / true.count_nonzero(1).clamp_min(1)

    return {"before": share(shop.untrained(network)), "after": share(net)}


def steps(shop: StudyCache, scale: Scale) -> list[Step]:
    planned = []
    for data, kinds in KINDS.items():
        sizes, source = radii(scale, data), network(scale, data, BP, seed=100)
        for kind in kinds:
            for seed in range(scale.seeds):
                net, name = network(scale, data, kind, seed), f"{data}, {kind}, seed {seed}"
                dear = 12 if kind == ATTENTION else 1  # each answer averages 10 rollouts
                planned += [
                    Step(f"{name}: FGSM", [net, source], scale.attacked, 4 * dear * len(sizes), partial(fgsm, sizes)),
                    Step(
                        f"{name}: audit",
                        [net],
                        scale.audited,
                        40 * dear * len(sizes),
                        partial(audit, sizes, scale.effort),
                    ),
                ]
                if data == "MNIST":
                    planned.append(Step(f"{name}: transformations", [net], scale.attacked, 6 * dear, transformed))
                if kind == FA:
                    planned.append(Step(f"{name}: signs", [net], scale.audited, 30, partial(agreement, shop, net)))
    return planned


@dataclass(frozen=True)
class Findings:
    scale: Scale
    results: Results

    def __call__(self, data: str, kind: str, column: str, eps: float | None = None) -> Shares:
        column = column if eps is None else f"{column} {round(eps, 9)}"
        runs = (
            columns[column]
            for seed in range(self.scale.seeds)
            for name, columns in self.results.items()
            if name.startswith(f"{data}, {kind}, seed {seed}:") and column in columns
        )
        return Shares.of(list(runs))

    def claims(self) -> list[Claim]:
        claims = []
        for (data, kind), accuracy in PAPER_CLEAN.items():
            eps, subject = CLAIMED_AT[data], f"{data}: {kind}"
            clean, at = self(data, kind, "clean"), f"at {uf.Linf(eps)}"
            white, black, audited = (self(data, kind, column, eps) for column in ("white", "black", "audit"))
            claims += [
                Claim(
                    text=f"{subject} is about as accurate as reported",
                    measure="clean accuracy",
                    paper=f"{100 * accuracy:g}",
                    protocol=clean.estimate,
                    bound=round(accuracy - 0.01, 4),
                ),
                Claim(
                    text=f"{subject} keeps its accuracy under a white-box attack",
                    measure=f"attacked {at}, less clean",
                    paper="about 0" if kind == ATTENTION else "-7 to -10",
                    protocol=(white - clean).estimate,
                    audit=(audited - clean).estimate,
                    bound=-0.1,
                ),
                Claim(
                    text=f"{subject} does worse under the black-box attack",
                    measure=f"white-box less black-box {at}",
                    paper="a plot",
                    protocol=(white - black).estimate,
                ),
                Claim(
                    text=f"{subject} still beats backpropagation",
                    measure=f"its gain under the black-box attack {at}",
                    paper="a plot",
                    protocol=(black - self(data, BP, "black", eps)).estimate,
                    audit=(audited - self(data, BP, "audit", eps)).estimate,
                    bound=0.01,
                ),
            ]
            if kind == FA:
                claims.append(
                    Claim(
                        text=f"{data}: B gives the true sign about half the time",
                        measure="pixels that agree, after training",
                        paper="50",
                        protocol=self(data, FA, "after").estimate,
                        bound=0.6,
                        below=True,
                    )
                )
        for column, (plain, *others) in PAPER_NATURAL.items():
            for kind, figure in zip((FA, ATTENTION), others, strict=True):
                gain = self("MNIST", kind, column) - self("MNIST", BP, column)
                claims.append(
                    Claim(
                        text=f"MNIST: {kind} beats backpropagation at {column}",
                        measure="its gain",
                        paper=f"{figure - plain:+.2f}",
                        protocol=gain.estimate,
                    )
                )
        return claims

    def _curve(self, data: str, kind: str, column: str, name: str, colour: int | None = None) -> Line:
        sizes, unit = radii(self.scale, data), 1 if data == "MNIST" else 255
        points = [self(data, kind, "clean"), *(self(data, kind, column, eps) for eps in sizes)]
        return Line(
            name=f"{kind}, {name}",
            x=[0, *(unit * eps for eps in sizes)],
            y=[each.estimate for each in points],
            dashed=column == "audit",
            colour=KINDS[data].index(kind) if colour is None else colour,
        )

    def plots(self) -> list[Plot]:
        plots = []
        for figure, data, kind, letters in (
            ("2", "MNIST", ATTENTION, "ab"),
            ("3", "MNIST", FA, "ac"),
            ("3", "CIFAR-10", FA, "bd"),
        ):
            seen, whole = ("through B", "the true gradient") if kind == FA else ("the first glimpse", "every glimpse")
            white = [
                self._curve(data, BP, "white", "FGSM"),
                self._curve(data, kind, "white", f"FGSM, {seen}"),
                self._curve(data, kind, "true", f"FGSM, {whole}", 3),
            ]
            black = [self._curve(data, each, "black", "FGSM from another CNN") for each in (BP, kind)]
            audits = [self._curve(data, each, "audit", "audited") for each in (BP, kind)]
            x_label = "Radius in L∞" if data == "MNIST" else "Radius in L∞, in 255ths"
            for letter, box, lines in zip(letters, ("white", "black"), (white, black), strict=True):
                title = f"Figure {figure}{letter}: {kind}, {data}, {box}-box"
                plots.append(Plot(name=f"figure-{figure}{letter}", title=title, x_label=x_label, lines=lines + audits))
        for name, amounts, x_label in ("brightness", BRIGHTER, "Added to each pixel"), ("rotation", TURNS, "Degrees"):
            lines = [
                Line(
                    name=kind,
                    x=list(amounts),
                    y=[self("MNIST", kind, f"{name} {a}").estimate for a in amounts],
                    colour=n,
                )
                for n, kind in enumerate(KINDS["MNIST"])
            ]
            plots.append(Plot(name=name, title=f"MNIST against {name}", x_label=x_label, lines=lines))
        return plots

    def tables(self) -> list[Table]:
        natural_rows = [
            [
                column,
                *(
                    f"{self('MNIST', kind, column)}; paper {figure}"
                    for kind, figure in zip(KINDS["MNIST"], figures, strict=True)
                ),
            ]
            for column, figures in PAPER_NATURAL.items()
        ]
        return [
            Table(
                title="Clean accuracy",
                caption="Table 1 gives the networks: table1-mnist and table1-cifar.",
                header=["Data", "Trained by", "Accuracy"],
                rows=[[data, kind, str(self(data, kind, "clean"))] for data, kinds in KINDS.items() for kind in kinds],
            ),
            Table(
                title="Table 2: natural transformations",
                caption="The paper gives no amount of brightening.",
                header=["MNIST", *KINDS["MNIST"]],
                rows=natural_rows,
            ),
            Table(
                title="Signs through B",
                caption="The share of pixels whose gradient through B has the true sign.",
                header=["Data", "Before training", "After"],
                rows=[[data, str(self(data, FA, "before")), str(self(data, FA, "after"))] for data in KINDS],
            ),
        ]


def report(_shop: StudyCache, scale: Scale, results: Results) -> tuple[Study, dict[str, bytes]]:
    found = Findings(scale, results)
    ours, theirs = ("{:,}, {:,} and {:,}".format(*s.table1_steps, s.attention_steps) for s in (scale, PAPER))
    departures = [
        f"The data sets are {scale.digits} for MNIST and {scale.objects} for CIFAR-10.",
        f"The two CNNs and attention train for {ours} steps; in the paper, {theirs}.",
        f"Figures are means over {scale.seeds} seeds; in the paper, over 3 or 5. Intervals cover seeds and images.",
        f"FGSM and Table 2 use the first {scale.attacked:,} test images, and the {scale.effort} audit "
        f"{scale.audited:,}. MNIST's first 5,000 are harder than the rest.",
        "The paper gives no learning rates. Adam's is 0.001, or 0.0002 for feedback alignment on CIFAR-10.",
        "The true gradient and the signs are those of the log-odds. Cross-entropy has the same direction, but can "
        "underflow to 0 on a feedback-aligned network, which also blunts the paper's FGSM.",
        "The paper does not name the source of its black-box examples. Ours is another plain CNN.",
        "The paper's claims about its plots are tested at L∞ 0.3 on MNIST and 8/255 on CIFAR-10.",
    ]
    title = "Feedback alignment and attention (Moskovitz 2018)"
    return Study(
        name="bio",
        title=title,
        scale=scale.name,
        departures=departures,
        claims=found.claims(),
        tables=found.tables(),
        plots=found.plots(),
    ), {}

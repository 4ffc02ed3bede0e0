"""Do the defences add up? Each alone, in pairs, and with adversarial training, on the digits."""

import timeit
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

from torch import Tensor, nn

import unfooled as uf
from unfooled.reporting.studies import Claim, Line, Plot, Table
from unfooled.studies.cache import BaseAnalysis, Network, Step, StudyCache
from unfooled.studies.estimates import Outcomes
from unfooled.studies.scales import Scale

TITLE = "Do the defences add up?"
INTRODUCTION = """\
This study tests feedback alignment, recurrent attention, the kernel vote and adversarial training, alone and together.
The tables name a system by its parts: “CNN + vote” is a CNN with the kernel vote around it. The study repeats no paper,
so the “paper's method” here is a simple baseline: 10 steps of BIM, an iterated attack with the true gradient. Where
there is a vote, BIM sees only the network inside it."""

THREAT = uf.Linf(0.1)  # undefended networks keep some accuracy here, so that a gain or a loss can show
FA, VOTE, ROBUST = "feedback alignment", "vote", "adversarial training"
System = tuple[str, ...]
BASES: list[System] = [("CNN",), ("CNN", FA), ("CNN", VOTE), ("CNN", FA, VOTE), ("attention",), ("attention", FA)]
SYSTEMS = [(*base, *more) for more, base in product([(), (ROBUST,)], BASES)]
VOTES = [system for system in SYSTEMS if VOTE in system]
name_of = " + ".join


def in_words(system: System) -> str:
    """Name a system's network, without any vote, as a sentence would."""
    kind = "CNN" if "CNN" in system else "attention network"
    name = f"an adversarially trained {kind}" if ROBUST in system else f"an ordinarily trained {kind}"
    return f"{name} that learns by feedback alignment" if FA in system else name


def seeds_of(scale: Scale, system: System) -> range:
    """List the seeds of a system's networks. A vote is no training method, and slow, so it gets one network."""
    return range(1 if VOTE in system else scale.seeds)


def network(scale: Scale, system: System, seed: int = 0) -> Network:
    """Describe the network inside a system."""
    attends = "attention" in system
    recipe = {"epochs": scale.combined_epochs * (2 if attends else 1), "smoothed": not attends, "learning_rate": 3e-3}
    objective = uf.training.PGDTraining(THREAT, steps=min(5, scale.attack_steps)) if ROBUST in system else None
    recipe |= {"ramp": 0} if objective else {}  # this radius is small enough to train at from the start
    model, sizes = ("attention", scale.attention_sizes) if attends else ("cnn", {"width": scale.combined_width})
    rule = "fa" if FA in system else None
    return Network(model, scale.digits, seed, rule, objective, sizes, recipe, scale.trained_on, 4 if objective else 1)


def choose_settings(cache: StudyCache, scale: Scale, net: nn.Module, _x: Tensor, _y: Tensor) -> dict[str, list[Any]]:
    """Choose a vote's settings on validation images, since the paper has none for digits."""
    choice = uf.defend(net, cache.data(scale.digits), THREAT, images=scale.validation, fixed=scale.fixed_settings)
    return {"settings": [choice.chosen.settings]}


def settings_step(cache: StudyCache, scale: Scale, system: System) -> Step:
    """Plan the step that chooses a system's settings."""
    name, passes = f"{name_of(system)}: settings", 250 * scale.transform_steps * scale.validation
    return Step(name, [network(scale, system)], 1, passes, partial(choose_settings, cache, scale), divisible=False)


def assembled(cache: StudyCache, scale: Scale, system: System, net: nn.Module) -> nn.Module:
    """Put the vote around `net`, if the system has one."""
    if VOTE not in system:
        return net
    (settings,), train = cache.result(settings_step(cache, scale, system))["settings"], cache.data(scale.digits).train
    return uf.defenses.KernelVote(net, train.pixels, train.labels, **settings)


def attack(cache: StudyCache, scale: Scale, system: System, net: nn.Module, x: Tensor, y: Tensor) -> dict[str, Tensor]:
    """Audit a system, and attack it with BIM."""
    model = assembled(cache, scale, system, net)
    report = uf.audit(model, x, y, THREAT, effort=scale.effort)
    static = uf.attacks.BIM()(model, x, y, THREAT, via=net if VOTE in system else None)
    return {"clean": report.clean, "audit": report.robust, "bim": ~static.success}


def time_all(cache: StudyCache, scale: Scale, *given: Any) -> dict[str, list[float]]:
    """Measure each system's shortest time to answer. The systems take turns, so that other load affects all alike."""
    *nets, x, _ = given
    models = [assembled(cache, scale, *pair) for pair in zip(SYSTEMS, nets, strict=True)]

    def seconds(model: nn.Module) -> float:
        return min(timeit.repeat(lambda: uf.predict(model, x).cpu(), number=1, repeat=2))

    rounds = [list(map(seconds, models)) for _ in range(3)]
    return {"seconds": list(map(min, *rounds, strict=True))}


def steps(cache: StudyCache, scale: Scale) -> list[Step]:
    """Plan the choice of settings, the attacks on each system, and the timing."""
    choices = {system: settings_step(cache, scale, system) for system in VOTES}
    planned, nets = list(choices.values()), [network(scale, system) for system in SYSTEMS]
    for system in SYSTEMS:
        passes = 600 * scale.transform_steps if VOTE in system else 600 if "attention" in system else 60
        measure, after = partial(attack, cache, scale, system), [choices[system]] if VOTE in system else []
        for seed in seeds_of(scale, system):
            name, net = f"{name_of(system)}, seed {seed}", network(scale, system, seed)
            planned.append(Step(name, [net], scale.combined_images, passes, measure, after=after))
    timing, passes = partial(time_all, cache, scale), 200 * scale.transform_steps
    cost = Step("cost", nets, scale.combined_images, passes, timing, False, list(choices.values()), alone=True)
    return [*planned, cost]


class Analysis(BaseAnalysis):
    """Turns the results of the steps into what the study's pages show."""

    def of(self, system: System, column: str, seeds: range | None = None) -> Outcomes:
        """Take one column of one system's results, for some `seeds` or for all."""
        names = (f"{name_of(system)}, seed {seed}" for seed in seeds or seeds_of(self.scale, system))
        return Outcomes.of([self.results[name][column] for name in names])

    def _costs(self) -> list[float]:
        return [seconds / self.results["cost"]["seconds"][0] for seconds in self.results["cost"]["seconds"]]

    def _gain(self, text: str, first: System, second: System) -> Claim:
        seeds, measure = seeds_of(self.scale, first), f"The gain in accuracy under attack at {THREAT}"
        bim, audit = ((self.of(first, name) - self.of(second, name, seeds)).estimate for name in ("bim", "audit"))
        return Claim(text, measure, "not tested", bim, audit, seeds=None if VOTE in first else len(seeds))

    def claims(self) -> Iterator[Claim]:
        """Test whether each defence adds to the system without it."""
        for system in SYSTEMS:
            if FA in system or VOTE in system:
                without = tuple(part for part in system if part != (VOTE if VOTE in system else FA))
                text = f"Feedback alignment makes {in_words(without)} more robust."
                if VOTE in system:
                    text = f"The vote adds robustness to the one network tested, {in_words(without)}."
                yield self._gain(text, system, without)
        yield self._gain("Adversarial training makes a CNN more robust.", ("CNN", ROBUST), ("CNN",))
        for more, when in ((), "neither is"), ((ROBUST,), "both are"):
            text = f"Attention is more robust than the CNN when {when} trained adversarially."
            yield self._gain(text, ("attention", *more), ("CNN", *more))

    def plots(self) -> Iterator[Plot]:
        """Plot each system's accuracy, with its cost beside it."""
        lines = [
            Line(name, self._costs(), [self.of(system, column).estimate for system in SYSTEMS], colour=n)
            for n, (name, column) in enumerate([("clean", "clean"), (f"audited at {THREAT}", "audit")])
        ]
        title, names = f"Accuracy and cost of each combination, on {self.scale.digits}", tuple(map(name_of, SYSTEMS))
        yield Plot("combined", title, "Time to classify an image, relative to the CNN", lines, names)

    def tables(self) -> Iterator[Table]:
        """Tabulate every system's accuracy, and the settings that were chosen for the votes."""
        caption = f"BIM and the audit attack at {THREAT}. The cost is the time to classify, relative to the CNN's."
        rows = [
            [name_of(system), *(str(self.of(system, column)) for column in ("clean", "bim", "audit")), f"{cost:.2g}"]
            for system, cost in zip(SYSTEMS, self._costs(), strict=True)
        ]
        yield Table("Accuracy of every combination", caption, ["System", "Clean", "BIM", "Audit", "Cost"], rows)
        caption = "The vote's paper has no settings for digits, so uf.defend chose these on validation images."
        chosen = {name: self.results[f"{name}: settings"]["settings"][0] for name in map(name_of, VOTES)}
        rows = [[name, uf.reporting.wording.settings(settings)] for name, settings in chosen.items()]
        yield Table("The votes' settings", caption, ["System", "Settings"], rows)

    def departures(self) -> Iterator[str]:
        """Describe the setting."""
        scale = self.scale
        yield f"The data set is {scale.digits}, with {scale.combined_images:,} test images."
        yield f"Each network is trained with {scale.seeds} seed(s), and each vote is put around the first of them."
        yield f"The CNN has width {scale.combined_width} and trains for {scale.combined_epochs} epochs."
        yield "The attention network trains for twice as many epochs. Adversarial training is by PGD."
        yield f"The audit's effort is {scale.effort}."

"""Do the defences add up? Each alone, in pairs, and with adversarial training, on the digits."""

import timeit
from functools import partial
from itertools import product
from typing import Any

from torch import Tensor, nn

import unfooled as uf
from unfooled.reporting.studies import Claim, Line, Plot, Study, Table
from unfooled.studies.cache import Network, Results, Step, StudyCache
from unfooled.studies.estimates import Shares
from unfooled.studies.scales import Scale

THREAT = uf.Linf(0.1)  # plain networks keep some accuracy here, so that a gain or a loss can show
FA, VOTE, ROBUST = "feedback alignment", "vote", "adversarial training"
System = tuple[str, ...]
BASES: list[System] = [("CNN",), ("CNN", FA), ("CNN", VOTE), ("CNN", FA, VOTE), ("attention",), ("attention", FA)]
SYSTEMS = [(*base, *more) for more, base in product([(), (ROBUST,)], BASES)]


def network(scale: Scale, system: System) -> Network:
    looks = "attention" in system
    recipe = {"epochs": scale.combined_epochs * (2 if looks else 1), "smoothed": not looks, "learning_rate": 3e-3}
    objective = uf.training.PGDTraining(THREAT, steps=min(5, scale.attack_steps)) if ROBUST in system else None
    recipe |= {"ramp": 0} if objective else {}  # this radius is easy from the start
    model, sizes = ("attention", {}) if looks else ("cnn", {"width": scale.combined_width})
    return Network(
        model,
        scale.digits,
        0,
        "fa" if FA in system else None,
        objective,
        sizes,
        recipe,
        scale.trained_on,
        cost=4 if objective else 1,
    )


def name_of(system: System) -> str:
    return " + ".join(system)


def choose(shop: StudyCache, scale: Scale, net: nn.Module, _x: Tensor, _y: Tensor) -> dict[str, list[Any]]:
    """The paper has no settings for digits, so they are chosen on validation images."""
    choice = uf.defend(net, shop.data(scale.digits), THREAT, images=scale.validation, fixed=scale.fixed_settings)
    return {"settings": [choice.chosen.settings]}


def choice(shop: StudyCache, scale: Scale, system: System) -> Step:
    name, passes = f"{name_of(system)}: settings", 250 * scale.transform_steps * scale.validation
    return Step(name, [network(scale, system)], 1, passes, partial(choose, shop, scale), divisible=False)


def assembled(shop: StudyCache, scale: Scale, system: System, net: nn.Module) -> nn.Module:
    if VOTE not in system:
        return net
    (settings,), train = shop.result(choice(shop, scale, system))["settings"], shop.data(scale.digits).train
    return uf.defenses.KernelVote(net, train.pixels, train.labels, **settings)


def attack(shop: StudyCache, scale: Scale, system: System, net: nn.Module, x: Tensor, y: Tensor) -> dict[str, Tensor]:
    model = assembled(shop, scale, system, net)
    report = uf.audit(model, x, y, THREAT, effort=scale.effort)
    static = uf.attacks.BIM()(model, x, y, THREAT, via=net if VOTE in system else None)
    return {"clean": report.clean, "audit": report.robust, "bim": ~static.success}


def time_all(shop: StudyCache, scale: Scale, *given: Any) -> dict[str, list[float]]:
    """The best time that each system takes to answer, over rounds in which they take turns."""
    *nets, x, _ = given
    models = [assembled(shop, scale, *pair) for pair in zip(SYSTEMS, nets, strict=True)]

    def seconds(model: nn.Module) -> float:
        return min(timeit.repeat(lambda: uf.predict(model, x).cpu(), number=1, repeat=2))

    rounds = [list(map(seconds, models)) for _ in range(3)]
    return {"seconds": list(map(min, *rounds))}


def steps(shop: StudyCache, scale: Scale) -> list[Step]:
    choices = {system: choice(shop, scale, system) for system in SYSTEMS if VOTE in system}
    planned, nets = list(choices.values()), [network(scale, system) for system in SYSTEMS]
    for system, net in zip(SYSTEMS, nets, strict=True):
        passes = 600 * scale.transform_steps if VOTE in system else 600 if "attention" in system else 60
        measure, after = partial(attack, shop, scale, system), [choices[system]] if VOTE in system else []
        planned.append(Step(name_of(system), [net], scale.combined_images, passes, measure, after=after))
    timing, passes = partial(time_all, shop, scale), 200 * scale.transform_steps
    cost = Step("cost", nets, scale.combined_images, passes, timing, False, list(choices.values()), alone=True)
    return [*planned, cost]


def report(_shop: StudyCache, scale: Scale, results: Results) -> tuple[Study, dict[str, bytes]]:
    def shares(system: System, column: str) -> Shares:
        return Shares.of([results[name_of(system)][column]])

    def gain(text: str, first: System, second: System) -> Claim:
        protocol, audit = ((shares(first, c) - shares(second, c)).estimate for c in ("bim", "audit"))
        return Claim(text=text, measure=f"its gain at {THREAT}", paper="none", protocol=protocol, audit=audit)

    claims = []
    for system in SYSTEMS:
        if added := [each for each in system if each in (FA, VOTE)]:
            without = tuple(each for each in system if each != added[-1])
            claims.append(gain(f"{added[-1].capitalize()} adds to {name_of(without)}", system, without))
    for first, second in (
        (("CNN", ROBUST), ("CNN",)),
        (("attention",), ("CNN",)),
        (("attention", ROBUST), ("CNN", ROBUST)),
    ):
        claims.append(gain(f"{name_of(first)} beats {name_of(second)}", first, second))
    costs = [seconds / results["cost"]["seconds"][0] for seconds in results["cost"]["seconds"]]
    columns = {"clean": "clean", f"audited at {THREAT}": "audit"}
    lines = [
        Line(name=name, x=costs, y=[shares(s, c).estimate for s in SYSTEMS], colour=n)
        for n, (name, c) in enumerate(columns.items())
    ]
    plot = Plot(
        name="combined",
        title=f"Accuracy and cost of each combination, on {scale.digits}",
        x_label="Time for an answer, in plain CNNs",
        lines=lines,
        rows=list(map(name_of, SYSTEMS)),
    )
    rows = [
        [name_of(s), *(str(shares(s, c)) for c in ("clean", "bim", "audit")), f"{cost:.2g}"]
        for s, cost in zip(SYSTEMS, costs, strict=True)
    ]
    votes = [
        [name.removesuffix(": settings"), uf.reporting.wording.settings(r["settings"][0])]
        for name, r in results.items()
        if "settings" in r
    ]
    tables = [
        Table(
            title="Every combination",
            caption="The cost is the time for an answer, in plain CNNs.",
            header=["System", "Clean", "BIM", "Audit", "Cost"],
            rows=rows,
        ),
        Table(title="The votes' settings", caption="Chosen by uf.defend.", header=["System", "Settings"], rows=votes),
    ]
    departures = [
        "Neither paper combines the defences. “Its way” is 10 steps of BIM with the true gradient, on the bare network "
        "under a vote.",
        f"The data set is {scale.digits}, with one seed and {scale.combined_images:,} test images. The audit's effort "
        f"is {scale.effort}.",
        f"The CNN has width {scale.combined_width} and trains for {scale.combined_epochs} epochs, and attention for "
        "twice as many. Adversarial training is by PGD.",
    ]
    return Study(
        name="combined",
        title="Do the defences add up?",
        scale=scale.name,
        departures=departures,
        claims=claims,
        tables=tables,
        plots=[plot],
    ), {}

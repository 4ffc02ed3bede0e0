"""The measurements of Dean and Sarkar 2022, and of the ablations that it lacks."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import unfooled as uf
from unfooled.attacks import BIM, Attack, Boundary, CarliniWagner, DeepFool, Function
from unfooled.defenses import KernelVote, MedianFilter
from unfooled.studies.cache import Network, Step, StudyCache, correct
from unfooled.studies.scales import Scale

PLAIN, ADVERSARIAL = "standard training", "adversarial training"
LAYERS = ("conv1", "relu", "layer1", "layer2", "layer3", "layer4")  # the paper's layers 0 to 5
NONE, EARLY, DEEP, SQUARED = "no vote", "early-layer vote", "deep-layer vote", "deep-layer vote with d = 2"
MEDIAN, NOISE, NO_QUORUM = "median filter alone", "vote with random copies", "vote with a quorum of 1"
VOTES = {PLAIN: (EARLY,), ADVERSARIAL: (EARLY, DEEP, SQUARED)}
ABLATED = {PLAIN: EARLY, ADVERSARIAL: DEEP}
ABLATIONS = MEDIAN, NOISE, NO_QUORUM
SMALLEST = "DeepFool", "CW κ=0", "CW κ=5"
MAIN, AUDIT, EPS = "BIM 8/255", "audit 8/255", 8 / 255
AUDITS = {"audit 4/255": uf.Linf(4 / 255), AUDIT: uf.Linf(EPS), "audit L2 0.5": uf.L2(0.5)}


def network(scale: Scale, kind: str) -> Network:
    """Describe the ResNet-18 with standard or with adversarial training."""
    robust = kind == ADVERSARIAL
    recipe = {"epochs": scale.epochs[robust], "smoothed": True, "learning_rate": 4e-3}
    objective = uf.training.FreeTRADES(uf.Linf(EPS), replays=5, beta=1) if robust else None
    sizes, cost = {"width": scale.width}, 10 if robust else 1
    return Network("resnet18", scale.objects, 0, None, objective, sizes, recipe, scale.trained_on, cost)


@dataclass(frozen=True)
class VoteExperiments:
    """The measurements. `kind` names the network, `defence` what is put around it, and `name` the attack."""

    cache: StudyCache
    scale: Scale

    def attacks(self) -> dict[str, tuple[Attack, uf.Threat]]:
        """Build the paper's attacks, each with its threat. The step sizes are Foolbox's, as in the paper."""
        steps = self.scale.attack_steps
        wagner = partial(CarliniWagner, steps, 0.01, self.scale.rounds, constant=0.01, adaptive=False)
        return {
            "DeepFool": (DeepFool(steps * 5 // 2), uf.L2()),
            "CW κ=0": (wagner(confidence=0), uf.L2()),
            "CW κ=5": (wagner(confidence=5), uf.L2()),
            "BIM 4/255": (BIM(steps, 0.2 * 4 / 255), uf.Linf(4 / 255)),
            MAIN: (BIM(steps, 0.2 * EPS), uf.Linf(EPS)),
        }

    def defended(self, kind: str, defence: str, net: nn.Module) -> Any:
        """Put a defence around `net`, with the paper's settings."""
        if defence in (NONE, MEDIAN):
            return net if defence == NONE else MedianFilter(net)
        base = ABLATED[kind] if defence in ABLATIONS else defence
        train = self.cache.data(self.scale.objects).train
        layers, (e, d) = LAYERS[:3] if base == EARLY else LAYERS[1:], (1, 2) if base == SQUARED else (0, 1)
        quorum = 1 if defence == NO_QUORUM else 3 if kind == PLAIN else 9
        steps = 0 if defence == NOISE else self.scale.transform_steps
        return KernelVote(net, train.pixels, train.labels, layers, quorum, e=e, d=d, steps=steps)

    def scenario_a(self, kind: str, net: nn.Module, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        """Attack the bare network once, and show the examples to every defence."""
        inputs, columns = {"clean": x}, dict[str, Tensor]()
        for name, (attack, threat) in self.attacks().items():
            result = attack(net, x, y, threat)
            inputs[name] = result.examples
            columns |= {f"{name} distance": result.distance, f"{name} success": result.success}
        for defence in NONE, *VOTES[kind], *ABLATIONS:
            model = self.defended(kind, defence, net)
            columns |= {f"{defence}: {name}": correct(model, images, y) for name, images in inputs.items()}
        return columns

    def scenario_b(self, kind: str, defence: str, name: str, net: nn.Module, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        """Attack the vote's differentiable surrogate, and show the examples to the real vote."""
        model, (attack, threat) = self.defended(kind, defence, net), self.attacks()[name]
        result = attack(model if defence == NONE else Function(model.committee), x, y, threat)
        return {"correct": correct(model, result.examples, y), "distance": result.distance, "success": result.success}

    def audit(self, kind: str, defence: str, name: str, net: nn.Module, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        """Audit one system."""
        report = uf.audit(self.defended(kind, defence, net), x, y, AUDITS[name], effort=self.scale.effort)
        return {"correct": report.robust}

    def boundary(self, kind: str, defence: str, net: nn.Module, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        """Run the Boundary attack on one system."""
        model = self.defended(kind, defence, net)
        result = Boundary(self.scale.queries)(model, x, y, uf.L2())
        return {"correct": correct(model, result.examples, y), "distance": result.distance, "success": result.success}

    def validate(self, net: nn.Module, _x: Tensor, _y: Tensor) -> dict[str, list[Any]]:
        """Search for the vote's settings, on images held out of the training set."""
        data = self.cache.data(self.scale.objects)
        choice = uf.defend(net, data, uf.Linf(EPS), images=self.scale.validation, fixed=self.scale.fixed_settings)
        return {"trials": [asdict(trial) for trial in (choice.bare, *choice.trials)]}

    def figure_4(self) -> bytes:
        """Draw the first image on which BIM succeeds, moved toward its own original and toward other samples."""
        data, net = self.cache.data(self.scale.objects), self.cache.trained(network(self.scale, ADVERSARIAL))
        test = data.test[:100].to(self.cache.device)
        result = BIM(25, 0.2 * EPS)(net, test.images, test.labels, uf.Linf(EPS))
        n = int((result.success & correct(net, test.images, test.labels)).int().argmax())
        clean, example = test.images[n : n + 1], result.examples[n : n + 1]
        chosen = [int((data.train.labels == label).int().argmax()) for label in range(0, len(data.classes), 2)]
        samples = torch.cat([clean, data.train[torch.tensor(chosen)].images.to(clean)])
        vote = self.defended(ADVERSARIAL, DEEP, net).with_settings(steps=25)
        moved, losses = vote.toward(example.expand_as(samples), samples)
        shares = (losses[LAYERS[-1]] / sum(losses.values())).tolist()
        seen = [data.classes[int(label)] for label in uf.predict(net, torch.cat([clean, example, moved])).argmax(1)]
        origins = ["original", *(data.classes[int(data.train.labels[row])] for row in chosen)]
        upper = [(samples[k], f"Sample: {name}\nlast stage: {shares[k]:.1%}") for k, name in enumerate(origins)]
        lower = [(image, f"Moved, seen as\n{name}") for image, name in zip(moved, seen[2:], strict=True)]
        upper.insert(0, (clean[0], f"Clean, seen as\n{seen[0]}"))
        lower.insert(0, (example[0], f"Attacked, seen as\n{seen[1]}"))
        title = "Figure 4: an attacked image after 25 steps toward each sample,\n"
        return uf.reporting.image_grid(f"{title}with the last stage's share of the loss at step 0", [upper, lower])

    def steps(self) -> Iterator[Step]:
        """Plan every measurement. Systems that cost more passes are measured on fewer images."""
        scale, vote = self.scale, 11 * self.scale.transform_steps  # the passes for all of an image's copies
        costs = {NONE: 1, MEDIAN: 1, NOISE: 4, EARLY: vote / 2}  # the passes for an answer, where not a whole vote's
        attack = {name: scale.attack_steps * (scale.rounds if "CW" in name else 1) for name in self.attacks()}
        for kind in PLAIN, ADVERSARIAL:
            net, passes = [network(scale, kind)], sum(attack.values()) + 3 * vote * (len(VOTES[kind]) + 1)
            yield Step(f"{kind}: scenario A", net, scale.static, passes, partial(self.scenario_a, kind))
            for defence in NONE, *VOTES[kind], *ABLATIONS:
                system, cost = f"{kind}, {defence}", costs.get(defence, vote)
                main = kind == ADVERSARIAL and defence in (NONE, DEEP)
                few = scale.static if cost == 1 else scale.adaptive
                many = scale.main if main else scale.static if cost == 1 else scale.compared  # images at 8/255
                for name in attack if defence in VOTES[kind] else [MAIN] if main else []:
                    measure = partial(self.scenario_b, kind, defence, name)
                    yield Step(f"{system}: {name}", net, many if name == MAIN else few, attack[name] * cost, measure)
                for name in [AUDIT] if defence in ABLATIONS else AUDITS:
                    measure = partial(self.audit, kind, defence, name)
                    yield Step(f"{system}: {name}", net, many if name == AUDIT else few, 60 * cost, measure)
                if defence in (NONE, ABLATED[kind]):
                    measure = partial(self.boundary, kind, defence)
                    yield Step(f"{system}: Boundary", net, scale.adaptive, scale.queries * cost / 2, measure)
        yield Step("validation", net, 1, 25 * vote * scale.validation, self.validate, divisible=False)

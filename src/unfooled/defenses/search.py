"""Choosing a defence's settings on validation images."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from unfooled.attacks import BIM, EOT, Function
from unfooled.data import Data, Split
from unfooled.defenses import DEFENSES, KernelVote, MedianFilter, counting
from unfooled.errors import InputError, choose, require_count, require_size
from unfooled.models import Wrapper
from unfooled.runtime.devices import place
from unfooled.runtime.modes import borrowed
from unfooled.runtime.outputs import scores_of
from unfooled.runtime.prediction import default_batch_size, predict
from unfooled.runtime.seeding import derive_seed, seeded_torch
from unfooled.threats import Threat, require_threat

FINALISTS = 2
MOST_CLASSES, CANDIDATES = 20, 10  # with more classes than the first, a vote has as many copies as the second
CHOICES: dict[str, tuple[str, Sequence[Any]]] = {
    "smoothing": ("sigma", (0.06, 0.12, 0.25, 0.5)),
    "median": ("size", (2, 3, 5)),
    "jpeg": ("quality", (90, 75, 50, 25)),
    "bit-depth": ("bits", (6, 5, 4, 3, 2, 1)),
    "random-resize": ("least", (0.95, 0.9, 0.85, 0.75)),
}


@dataclass(frozen=True)
class Trial:
    """One setting of a defence, with its results on the validation images.

    Attributes:
        settings: The defence's settings.
        clean: The accuracy on clean images.
        robust: The share of the images that is classified correctly both clean and under every attack.
        final: Whether those attacks included the full adaptive one. The vote's other trials had only cheaper attacks.
    """

    settings: dict[str, Any]
    clean: float
    robust: float
    final: bool = False


@dataclass(frozen=True)
class Choice:
    """The outcome of `defend`.

    Attributes:
        model: The defended network, with the chosen settings.
        chosen: The trial of those settings.
        bare: The same measurements for the network without a defence.
        trials: All trials, in order.
        within_limit: Whether the chosen settings cost at most `clean_loss`. If none do, those with the best clean
            accuracy are chosen.
    """

    model: Wrapper
    chosen: Trial
    bare: Trial
    trials: list[Trial]
    within_limit: bool


def defend(
    net: nn.Module,
    data: Data,
    threat: Threat,
    defense: str = "kernel-vote",
    *,
    clean_loss: float = 0.03,
    images: int = 400,
    fixed: Mapping[str, Any] | None = None,
    seed: int = 0,
    on_trial: Callable[[Trial], None] | None = None,
) -> Choice:
    """Put a defence around a network, with the settings that do best under an adaptive attack on validation images.

    The accuracies in the result are those that chose the winner, so they are optimistic. Audit the defended model on
    test images to learn what it is worth.

    Args:
        net: The network to defend. It is not copied.
        data: Its data. The validation split scores the settings, and the kernel vote takes its samples from the
            training split.
        threat: The changes that the attack may make, with one radius for all images.
        defense: "kernel-vote", "smoothing", "median", "jpeg", "bit-depth" or "random-resize".
        clean_loss: The most clean accuracy that the defence may cost. 0.03 means 3 percentage points.
        images: The most validation images to use.
        fixed: Settings that are given and not searched, such as `{"quorum": 9}`.
        seed: Fixes the attacks and the defence's random choices during the search.
        on_trial: A function that is called with each finished trial.

    Returns:
        A record with the defended `model`, the `chosen` trial, the `bare` network's trial, all `trials`, and whether
        the choice is `within_limit`. Each trial has `settings`, and `clean` and `robust` accuracies.

    Raises:
        InputError: The defence or a setting is unknown or out of range, the threat does not have exactly one radius, or
            there are no validation images.
    """
    kind, threat = choose("defence", defense, DEFENSES), require_threat(threat)
    require_size("The radius", threat.eps, zero=True)  # `eps` refuses none, or several
    require_size("clean_loss", clean_loss, zero=True, most=1)
    require_count("images", images)
    if not len(data.validation):
        raise InputError("The data has no validation images to choose settings on.")
    validation = data.validation.spread(images)
    with torch.inference_mode(False), borrowed(net):
        x = place(validation.pixels[:], net)
        search = _Search(net, x, validation.labels.to(x.device), threat, clean_loss, seed, on_trial)
        with seeded_torch(derive_seed("defend", seed), x.device):
            if kind is KernelVote:
                model, chosen = search.votes(_first_vote(net, data.train, fixed or {}, seed), fixed or {})
            else:
                model, chosen = search.filters(kind, fixed or {})
    return Choice(model, chosen, search.bare, search.trials, chosen.clean >= search.least_clean)


def _first_vote(net: nn.Module, train: Split, fixed: Mapping[str, Any], seed: int) -> KernelVote:
    """The paper's vote or, if the network has many classes or some without images, one among the likeliest."""
    classes = predict(net, train.pixels[:1], seed=0).shape[1]
    every_class = len(train.labels.unique()) == classes <= MOST_CLASSES
    candidates = fixed.get("candidates", None if every_class else CANDIDATES)
    return KernelVote(net, train.pixels, train.labels, candidates=candidates, seed=seed)


def accuracy(correct: Tensor) -> float:
    """The share of `correct` that is true."""
    return int(correct.sum()) / len(correct)


class _Joint(MedianFilter):
    """The bare and the smoothed network together, for an attacker who can't tell which of them will answer."""

    def forward(self, x: Tensor) -> Tensor:
        return (super().forward(x) + scores_of(self.net(x), len(x))) / 2


@dataclass
class _Search:
    """An image counts as robust if it is classified correctly both as it is and under each of the attacks."""

    net: nn.Module
    x: Tensor
    y: Tensor
    threat: Threat
    clean_loss: float
    seed: int
    on_trial: Callable[[Trial], None] | None

    def __post_init__(self) -> None:
        self.trials: list[Trial] = []
        self.bare_examples = self._attack(self.net, self.net)
        clean, attacked = (self._correct(self.net, x) for x in (self.x, self.bare_examples))
        self.bare = Trial({}, accuracy(clean), accuracy(clean & attacked), final=True)
        self.least_clean = self.bare.clean - self.clean_loss - 1e-9

    def _attack(self, model: nn.Module, via: nn.Module, rows: Tensor | slice = slice(None), steps: int = 20) -> Tensor:
        """BIM's last iterate. Stopping at the first mistake would leave examples that are easy to undo."""
        attack = BIM(steps, self.threat.path_length * self.threat.eps / steps or None)
        return attack(model, self.x[rows], self.y[rows], self.threat, via=via, seed=self.seed).examples

    def _correct(self, model: nn.Module, x: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        return predict(model, x).argmax(1) == self.y[rows]

    def _rank(self, trial: Trial) -> tuple[float, ...]:
        """Sort by clean accuracy up to its limit, then by robust accuracy, clean accuracy, and least work."""
        work = trial.settings.get("steps", 0) * len(trial.settings.get("layers", ()))
        return min(trial.clean, self.least_clean), trial.robust, trial.clean, -work

    def _record(self, trial: Trial) -> Trial:
        self.trials.append(trial)
        if self.on_trial:
            self.on_trial(trial)
        return trial

    def filters(self, kind: type[Wrapper], fixed: Mapping[str, Any]) -> tuple[Wrapper, Trial]:
        (name, values), known = CHOICES[kind.name], kind(self.net).settings
        if unknown := fixed.keys() - known.keys():
            raise InputError(f"{kind.name} has no setting {min(unknown)!r}. It has: {', '.join(known)}.")
        results = []
        for value in [fixed[name]] if name in fixed else values:
            model = kind(self.net, **{**fixed, name: value})
            clean = self._correct(model, self.x)
            random = not torch.equal(predict(model, self.x[:2]), predict(model, self.x[:2]))
            adaptive = self._attack(model, EOT(model, 4) if random else model)
            robust = clean & self._correct(model, self.bare_examples) & self._correct(model, adaptive)
            results.append((model, self._record(Trial(model.settings, accuracy(clean), accuracy(robust), final=True))))
        return max(results, key=lambda result: self._rank(result[1]))

    def votes(self, vote: KernelVote, fixed: Mapping[str, Any]) -> tuple[Wrapper, Trial]:
        """Change one group of settings at a time, and keep a change that helps.

        Every copy stays near the smoothed input, so an attack on the bare and the smoothed network together adapts to
        any settings, and is made once. The finalists are then also attacked in scenario B, which is far slower.
        """
        joint = self._attack(self.net, _Joint(self.net))
        vote = vote.with_settings(**fixed)
        quorums = [fixed["quorum"]] if "quorum" in fixed else range(vote.voters, 0, -max(1, vote.voters // 10))
        results = [best := self._screen(vote, joint, quorums)]
        for change in _changes(vote):
            if not change.keys() & fixed.keys():
                results.append(self._screen(vote.with_settings(**best[0].settings | change), joint, quorums))
                best = max(best, results[-1], key=lambda result: self._rank(result[0]))
        finals = []
        for trial, robust in sorted(results, key=lambda result: self._rank(result[0]), reverse=True)[:FINALISTS]:
            model = vote.with_settings(**trial.settings)
            if len(rows := robust.nonzero()[:, 0]):
                robust[rows] = self._correct(model, self._attack(model, Function(model.committee), rows, 10), rows)
            finals.append((model, self._record(replace(trial, robust=accuracy(robust), final=True))))
        return max(finals, key=lambda result: self._rank(result[1]))

    def _screen(self, vote: KernelVote, joint: Tensor, quorums: Sequence[int]) -> tuple[Trial, Tensor]:
        """The best quorum for these settings, and which images are robust with it. All quorums share the ballots."""
        correct = torch.ones(len(quorums), len(self.x), dtype=torch.bool, device=self.x.device)
        for x in self.x, joint, self.bare_examples:
            for rows in correct.any(0).nonzero()[:, 0].split(default_batch_size(x)) if correct.any() else ():
                logits, ballots = predict(self.net, x[rows]), vote.ballots(x[rows])
                correct[:, rows] &= torch.stack([counting.decide(logits, ballots, q) for q in quorums]) == self.y[rows]
            if x is self.x:
                clean = [accuracy(row) for row in correct]
                correct[torch.tensor(clean) < min(self.least_clean, max(clean))] = False  # too costly to be chosen
        robust = [accuracy(row) for row in correct]
        trials = [Trial(vote.settings | {"quorum": q}, c, r) for q, c, r in zip(quorums, clean, robust, strict=True)]
        best = max(range(len(trials)), key=lambda number: self._rank(trials[number]))
        return self._record(trials[best]), correct[best]


def _changes(vote: KernelVote) -> Iterator[dict[str, Any]]:
    """What is tried in place of the paper's settings. Those that save time come first, so that the rest cost less."""
    layers, pixels = vote.transformation.layers, vote.samples[0].numel()
    yield {"layers": layers[: -(-len(layers) // 2)]}
    yield {"steps": 4}
    yield {"layers": layers[len(layers) // 2 :]}
    for c2 in 0.01, 0.05, 0.15:  # c1 is half of what c2 allows, as in the paper
        yield {"c1": round(pixels * c2 / 2, 2), "c2": c2}
    yield {"c1": round(pixels * 0.002, 2)}
    yield {"e": 1.0, "d": 2}
    yield {"learning_rate": 0.01}
    yield {"rho": 0.9}
    yield {"rho_is": "momentum"}

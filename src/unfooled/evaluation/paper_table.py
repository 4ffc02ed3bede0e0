"""The table that a paper needs: the usual attacks and the audit over several seeds, and their worst case."""

from collections.abc import Mapping, Sequence
from itertools import chain, count
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from unfooled import __version__
from unfooled.attacks import APGD, APGDT, FAB, FGSM, PGD, Attack, Square
from unfooled.errors import InputError, choose, require_count, require_size
from unfooled.evaluation import statistics
from unfooled.evaluation.auditing import audit
from unfooled.runtime.adapting import Model
from unfooled.runtime.display import Displayed
from unfooled.runtime.inputs import gathered
from unfooled.runtime.prediction import predict
from unfooled.runtime.records import Versioned
from unfooled.runtime.seeding import derive_seed, seeded
from unfooled.runtime.storage import Pixels
from unfooled.runtime.view import NoGradientError
from unfooled.threats import Threat, require_threat

USUAL: dict[str, Attack] = {
    "FGSM": FGSM(),
    "PGD-20": PGD(20),
    "PGD-100": PGD(100),
    "APGD-CE": APGD(),
    "APGD-T": APGDT(),
    "FAB": FAB(),
    "Square": Square(),
}
TRANSFER = PGD(100, early_stop=False)  # an example that only just fools the second model would not carry over
WITHOUT_CHANCE = FGSM(), FAB()  # on a model that is not random, every seed gives the same result
OWN_ROWS = CLEAN, TRANSFERRED, AUDIT, WORST = "Clean", "Transfer", "Audit", "Worst case"


class EvaluationRow(BaseModel):
    """One row of an evaluation.

    Attributes:
        name: The attack's name, or "Clean", "Transfer", "Audit" or "Worst case".
        settings: The attack with all its settings, as Python writes it.
        accuracy: The robust accuracy, as a mean over the seeds. It is None if the attack could not run.
        interval: Its 95% confidence interval over the images.
        by_seed: The accuracy with each seed. A row that no seed changes has one entry.
        passes: The forward and backward passes of all seeds together.
        note: Why the attack could not run, or why the audit is not trusted.
        right: For each image, the share of the seeds, and of a random model's draws, in which it stayed correct.
    """

    name: str
    settings: str = ""
    accuracy: float | None = None
    interval: tuple[float, float] | None = None
    by_seed: list[float] = []
    passes: int = 0
    note: str = ""
    right: list[float] = Field(default=[], repr=False)


class Evaluation(Versioned, Displayed):
    """What `evaluate` found. `evaluation["PGD-20"]` gives one of its rows.

    Attributes:
        rows: The clean accuracy, each attack, the audit, and their worst case.
        trusted: Whether the audit trusted its figure with every seed. If not, even the worst case may be too high.
        norm: The threat's name, such as "linf".
        radius: Its radius.
        threat: The threat in words, which also cover a mask or a union.
        images: The number of images.
        seeds: The seeds.
        model_name: What the table calls the model.
        data_name: What it calls the data.
        version: The version of unfooled that made it.
        format_version: The version of the format of `evaluation.json`.
    """

    model_config = ConfigDict(protected_namespaces=())

    rows: list[EvaluationRow]
    trusted: bool
    norm: str
    radius: float
    threat: str | None = None
    images: int
    seeds: list[int]
    model_name: str
    data_name: str | None
    version: str

    def __repr__(self) -> str:
        threat = self.threat or f"{self.norm} {self.radius:g}"
        return f"Evaluation({threat}, {self.images:,} images: {self.rows[-1].accuracy or 0:.1%} in the worst case)"

    __str__ = __repr__

    def __getitem__(self, name: str) -> EvaluationRow:
        return choose("row", name, {row.name: row for row in self.rows})


def evaluate(
    model: Model,
    images: Any,
    labels: Any = None,
    threat: Threat | Sequence[Threat] | None = None,
    *,
    attacks: Sequence[str] | Mapping[str, Attack] | None = None,
    via: Model | None = None,
    seeds: int = 3,
    seed: int = 0,
    effort: str = "standard",
    batch_size: int | None = None,
    progress: bool = False,
    model_name: str | None = None,
    data_name: str | None = None,
) -> Evaluation:
    """Measure robust accuracy under the attacks that papers report, under the audit, and in the worst case of them all.

    Args:
        model: A module or a function, in any form that the audit takes. It is left as it was.
        images: A tensor or array, NCHW; or a Dataset or DataLoader, which brings its own labels.
        labels: A class index, or a one-hot row, for each image.
        threat: What the attacks may change. It needs one radius. A list means their union.
        attacks: Some of "FGSM", "PGD-20", "PGD-100", "APGD-CE", "APGD-T", "FAB" and "Square", or any attacks by the
            names for their rows. By default all seven run. The audit always does.
        via: A second model. With it, the row "Transfer" has examples that PGD-100 made on that model alone.
        seeds: How many seeds each attack is run with.
        seed: The first of them.
        effort: The audit's level of effort.
        batch_size: The most images that a model sees at once.
        progress: Show progress bars.
        model_name: What the table calls the model.
        data_name: What it calls the data.

    Returns:
        The table. An attack that does not have the threat's norm, or finds no gradient, has a row without a figure.

    Raises:
        InputError: The input can't be used.
    """
    threat, chosen = require_threat(threat), _chosen(attacks)
    require_count("seeds", seeds)
    require_size("The radius", threat.eps, zero=True)  # `eps` refuses none, or several
    with seeded(derive_seed("data", seed), torch.device("cpu")):  # a loader may shuffle
        x, y = gathered(images, labels)
    numbers, options = list(range(seed, seed + seeds)), dict[str, Any](batch_size=batch_size, progress=progress)
    if via is not None:  # a second model that does not fit should fail now, and not after all the other attacks
        FGSM()(model, x[:1], y[:1], threat, via=via)
    worst, audited = _WorstCase(model, y, batch_size), []
    for number in numbers:
        report = audit(model, x, y, threat, effort=effort, seed=number, model_name=model_name, **options)
        worst.draws, doubts = report.draws, [each.code for each in report.findings if not each.resolved]
        worst.consider(report.rows("examples"), report.robust)
        audited.append((report.robust, report.forward_passes + report.backward_passes, doubts))
    rows = [_row(CLEAN, [report.clean])]
    for name, attack in (chosen | ({} if via is None else {TRANSFERRED: TRANSFER})).items():
        rights, passes, once = [], 0, worst.draws == 1 and attack in WITHOUT_CHANCE
        lacking = [each.symbol for each in threat.members if not isinstance(each, attack.norms)]
        try:
            for number in numbers[: 1 if once else None] if not lacking else ():
                result = attack(model, x, y, threat, via=via if name == TRANSFERRED else None, seed=number, **options)
                rights.append(worst.consider(result.example_rows, ~result.success))
                passes += result.passes.total
            note = "" if rights else f"It has no {lacking[0]} form."
        except NoGradientError:
            note = "It finds no gradient."
        rows.append(_row(name, rights, settings=repr(attack), passes=passes, note=note))
    figures, spent, codes = zip(*audited, strict=True)
    doubts = list(dict.fromkeys(chain(*codes)))
    note = f"Not trusted: {', '.join(doubts)}." if doubts else ""
    rows.append(_row(AUDIT, figures, settings=f"effort={effort!r}", passes=sum(spent), note=note))
    rows.append(_row(WORST, [worst.right], passes=sum(row.passes for row in rows)))
    names: dict[str, Any] = {"model_name": report.model_name, "data_name": data_name, "version": __version__}
    return Evaluation(
        rows=rows,
        trusted=not doubts,
        norm=threat.norm,
        radius=threat.eps,
        threat=str(threat),
        images=len(y),
        seeds=numbers,
        **names,
    )


def _chosen(attacks: Sequence[str] | Mapping[str, Attack] | None) -> dict[str, Attack]:
    if not isinstance(attacks, Mapping):
        spelled = {name.lower(): name for name in USUAL}
        given = USUAL if attacks is None else [attacks] if isinstance(attacks, str) else attacks
        return {name: USUAL[name] for name in (choose("attack", str(each).lower(), spelled) for each in given)}
    for name, attack in attacks.items():
        if name in OWN_ROWS or not isinstance(attack, Attack):
            raise InputError(f"attacks must map names other than {', '.join(OWN_ROWS)} to attacks, such as PGD().")
    return dict(attacks)


def _row(name: str, rights: Sequence[Tensor], **more: Any) -> EvaluationRow:
    if rights:
        right, by_seed = torch.stack(list(rights)).mean(0), list(map(statistics.accuracy, rights))
        more |= {"accuracy": sum(by_seed) / len(by_seed), "interval": statistics.interval(right)}
        more |= {"by_seed": by_seed, "right": right.tolist()}
    return EvaluationRow(name=name, **more)


class _WorstCase:
    """Keeps each image's worst case. On a random model, one set of draws chooses it and another scores it."""

    def __init__(self, model: Model, labels: Tensor, batch_size: int | None) -> None:
        self.model, self.labels, self.batch_size, self.draws = model, labels.cpu(), batch_size, 1
        self.right, self._chosen_by, self._seeds = torch.ones(len(labels)), torch.full((len(labels),), 2.0), count()

    def _scored(self, examples: Pixels) -> Tensor:
        runs = (
            predict(self.model, examples, batch_size=self.batch_size, seed=next(self._seeds)) for _ in range(self.draws)
        )
        return torch.stack([(s.argmax(1).cpu() == self.labels) & ~s.isnan().any(1).cpu() for s in runs]).float().mean(0)

    def consider(self, examples: Pixels, right: Tensor) -> Tensor:
        """Take in one run's `examples`, which the judge found so `right`. Return how right the model is on each."""
        choosing = right = right.float().cpu()
        if self.draws > 1:
            choosing, right = self._scored(examples), self._scored(examples)
        worse = choosing < self._chosen_by
        self.right, self._chosen_by = torch.where(worse, right, self.right), torch.minimum(choosing, self._chosen_by)
        return right

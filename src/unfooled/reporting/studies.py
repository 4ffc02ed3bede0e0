"""The record of a study: its claims, tables and plots, and the files that show them."""

import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Literal

from pydantic import BaseModel, computed_field

from unfooled.reporting.pages import render
from unfooled.runtime.files import write_atomically
from unfooled.runtime.records import Versioned

Verdict = Literal["holds", "fails", "too close to tell"]
CREDIT = (
    "MNIST is by Yann LeCun, Corinna Cortes and Christopher Burges. "
    "CIFAR-10 is by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton."
)


def _markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


class Estimate(BaseModel):
    """An accuracy or, if `change`, a difference of two, with its 95% interval."""

    value: float
    low: float
    high: float
    images: int
    change: bool = False
    p_value: float | None = None  # of a paired test, for a difference between two single runs

    def __str__(self) -> str:
        value, low, high = (f"{100 * each:{'+' * self.change}.1f}" for each in (self.value, self.low, self.high))
        test = "" if self.p_value is None else f", p = {self.p_value:.2g}"
        return f"{value} ({low} to {high}{test})"


class Claim(BaseModel):
    """It says that a quantity lies above `bound` or, if `below`, under it. `measure` says which quantity."""

    text: str
    measure: str
    paper: str
    protocol: Estimate
    audit: Estimate | None = None
    bound: float = 0
    below: bool = False

    def judged(self, estimate: Estimate) -> Verdict:
        if estimate.low <= self.bound <= estimate.high:
            return "too close to tell"
        return "holds" if (estimate.high < self.bound) == self.below else "fails"

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Verdict:
        """By the audit where there is one, since a claim of robustness is about every attack."""
        return self.judged(self.audit or self.protocol)


class Table(BaseModel):
    title: str
    caption: str
    header: list[str]
    rows: list[list[str]]


class Line(BaseModel):
    name: str
    x: list[float]
    y: list[Estimate]
    dashed: bool = False
    colour: int = 0


class Plot(BaseModel):
    """Accuracy against a number or, with `rows`, a dot for each of those with its `x` beside it, as a cost."""

    name: str
    title: str
    x_label: str
    lines: list[Line]
    rows: list[str] = []

    def svg(self) -> bytes:
        from unfooled.reporting import study_plots  # Matplotlib is slow to import

        (study_plots.dots if self.rows else study_plots.curves)(self, out := io.BytesIO())
        return out.getvalue()


class Study(Versioned):
    """`departures` say how the setting differs from the paper's."""

    CLAIM_COLUMNS: ClassVar = ("Claim", "What is measured", "Paper", "Ours, its way", "Ours, audited", "Verdict")

    name: str
    title: str
    scale: str
    departures: list[str]
    claims: list[Claim]
    tables: list[Table]
    plots: list[Plot]

    def claim_rows(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = []
        for claim in self.claims:
            verdict: str = claim.verdict
            if claim.audit and (own := claim.judged(claim.protocol)) != verdict:
                verdict += f" (its way: {own})"
            measure = f"{claim.measure}; claimed {'below' if claim.below else 'above'} {100 * claim.bound:g}"
            rows.append((claim.text, measure, claim.paper, str(claim.protocol), str(claim.audit or ""), verdict))
        return rows

    def markdown(self) -> str:
        table = _markdown_table(self.CLAIM_COLUMNS, self.claim_rows())
        command = f"`unfooled reproduce {self.name} --scale {self.scale} --out DIR`"
        return "\n\n".join([f"## {self.title}", command, table, "\n".join(f"- {d}" for d in self.departures)]) + "\n"

    def _figures(self, files: Iterable[str]) -> str:
        titles = {f"{plot.name}.svg": plot.title for plot in self.plots}
        images = (f"![{titles.get(name, Path(name).stem)}]({name})" for name in files)
        tables = (f"## {t.title}\n\n{t.caption}\n\n{_markdown_table(t.header, t.rows)}" for t in self.tables)
        lead = f"At `{self.scale}` scale. Accuracies are in percent, with 95% intervals. {CREDIT}"
        return "\n\n".join([f"# {self.title}", lead, *images, *tables]) + "\n"

    def save(self, folder: Path, pictures: Mapping[str, bytes]) -> None:
        """Write `study.json`, `verdicts.md`, `figures.md`, `report.html`, and each plot and picture."""
        plots = {plot.name: plot.svg() for plot in self.plots}
        files = {f"{name}.svg": svg for name, svg in plots.items()} | {f"{n}.png": png for n, png in pictures.items()}
        files["figures.md"] = self._figures(files).encode()
        files["study.json"], files["verdicts.md"] = self.model_dump_json(indent=1).encode(), self.markdown().encode()
        files["report.html"] = render("study.html", study=self, svgs=plots, pictures=pictures, credit=CREDIT).encode()
        for name, content in files.items():
            write_atomically(folder / name, content)

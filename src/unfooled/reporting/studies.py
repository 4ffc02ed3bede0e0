"""The record of a study: its claims, tables and plots, and the files that show them."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Literal, get_args

from pydantic import computed_field
from pydantic.dataclasses import dataclass

from unfooled.reporting.pages import render
from unfooled.runtime.files import write_atomically
from unfooled.runtime.records import Versioned

Verdict = Literal["holds", "fails", "too close to tell", "no verdict"]
FEWEST_SEEDS = 3  # behind a verdict on a training method


def _markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


@dataclass
class Estimate:
    """An accuracy, or the difference between two, with its 95% interval. All are shares, not percentages.

    Attributes:
        value: The measured figure.
        low: The lower end of its interval.
        high: The upper end.
        images: How many images it was measured on.
        change: Whether it is a difference.
        p_value: For a difference between two single runs, the p-value of a paired test.
    """

    value: float
    low: float
    high: float
    images: int
    change: bool = False
    p_value: float | None = None

    def __str__(self) -> str:
        return self.spelled(with_test=True)

    def spelled(self, with_test: bool) -> str:
        """Write the figure with its interval.

        Args:
            with_test: Whether to add the p-value. It is about two given networks, and not about how they were trained.

        Returns:
            The text, in percent.
        """
        value, low, high = (f"{100 * each:{'+' * self.change}.1f}" for each in (self.value, self.low, self.high))
        test = "" if self.p_value is None or not with_test else f", p = {self.p_value:.2g}"
        return f"{value} ({low} to {high}{test})"


@dataclass
class Claim:
    """A statement that a measured quantity lies on one side of a bound.

    Attributes:
        text: The claim, as a sentence.
        measure: The quantity that tests it, in words.
        paper: What the paper reports for that quantity.
        protocol: The quantity as measured with the paper's method.
        audit: The quantity as measured with the audit, if the claim is about robustness within a radius.
        bound: The value that the quantity is compared with.
        below: Whether the quantity is claimed to lie below the bound, and not above it.
        seeds: For a claim about a training method, how many networks were trained with it. It is None for a claim about
            a defence around one given network.
    """

    text: str
    measure: str
    paper: str
    protocol: Estimate
    audit: Estimate | None = None
    bound: float = 0
    below: bool = False
    seeds: int | None = None

    def verdict_by(self, estimate: Estimate) -> Verdict:
        """Test the claim with one measurement.

        Args:
            estimate: The measured quantity.

        Returns:
            "holds" or "fails" if its whole interval lies on one side of the bound, and otherwise "too close to tell".
            A training method gets "no verdict" with fewer than three seeds, which can't show how much runs differ.
        """
        if self.seeds is not None and self.seeds < FEWEST_SEEDS:
            return "no verdict"
        if estimate.low <= self.bound <= estimate.high:
            return "too close to tell"
        return "holds" if (estimate.high < self.bound) == self.below else "fails"

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Verdict:
        """The verdict. It follows the audit where there is one, since a claim of robustness is about every attack."""
        return self.verdict_by(self.audit or self.protocol)


@dataclass
class Table:
    """A table of results.

    Attributes:
        title: Its heading.
        caption: The sentences that explain it.
        header: The name of each column.
        rows: The text of each row's cells.
    """

    title: str
    caption: str
    header: list[str]
    rows: list[list[str]]


@dataclass
class Line:
    """One series of accuracies in a plot.

    Attributes:
        name: Its name in the legend.
        x: Each point's place on the horizontal axis or, in a plot with `rows`, each row's cost.
        y: Each point's accuracy.
        dashed: Whether the line is dashed and its markers are hollow.
        colour: The number of its colour and marker.
    """

    name: str
    x: list[float]
    y: list[Estimate]
    dashed: bool = False
    colour: int = 0


@dataclass
class Plot:
    """A plot of accuracies.

    Attributes:
        name: The name of its file, without the suffix.
        title: The text above it.
        x_label: What the lines' `x` measures.
        lines: Its series.
        rows: The names of the systems that it compares. If there are any, each gets a row of dots in place of curves.
    """

    name: str
    title: str
    x_label: str
    lines: list[Line]
    rows: tuple[str, ...] = ()


class Study(Versioned):
    """The results of a study, as `study.json` stores them.

    Attributes:
        format_version: The version of the file's format.
        name: The study's name on the command line.
        title: The heading of its pages.
        scale: The name of the scale that it ran at.
        introduction: Paragraphs that introduce the paper and the terms that the tables use.
        departures: Sentences on the setting, and on how it differs from the paper's.
        claims: The claims that it tested.
        tables: Its tables.
        plots: The data of its plots.
    """

    CLAIM_COLUMNS: ClassVar = "Claim", "How it is tested", "In the paper", "Paper's method", "Audit", "Verdict"
    UNITS: ClassVar = "Accuracies are in percent and differences in percentage points, with 95% intervals in brackets."
    CREDIT: ClassVar = (
        "MNIST is by Yann LeCun, Corinna Cortes and Christopher Burges. "
        "CIFAR-10 is by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton."
    )

    name: str
    title: str
    scale: str
    introduction: str = ""
    departures: list[str]
    claims: list[Claim]
    tables: list[Table]
    plots: list[Plot]

    def summary(self) -> str:
        """Count the verdicts.

        Returns:
            A sentence that says how many claims hold, fail, are too close to tell or have too few seeds.
        """
        count = [claim.verdict for claim in self.claims].count
        holds, fails, undecided = (f"“{verdict}” for {count(verdict) or 'none'}" for verdict in get_args(Verdict)[:3])
        text = f"The study tests {len(self.claims)} claims. The verdict is {holds}, {fails} and {undecided}."
        if unjudged := count("no verdict"):
            text += f" There is no verdict on {unjudged} of them, as a training method needs {FEWEST_SEEDS} seeds."
        return text

    def conclusions(self) -> list[str]:
        """Sum up what the study has settled.

        Returns:
            A sentence for each claim that holds, and then for each that fails.
        """
        held = [claim.text for claim in self.claims if claim.verdict == "holds"]
        failed = (claim.text for claim in self.claims if claim.verdict == "fails")
        return [*held, *(f"It is not true that {text[0].lower()}{text[1:]}" for text in failed)]

    def claim_rows(self) -> list[tuple[str, ...]]:
        """Put the claims into a table.

        Returns:
            The cells of each claim, under `CLAIM_COLUMNS`.
        """
        rows: list[tuple[str, ...]] = []
        for claim in self.claims:
            own = claim.verdict_by(claim.protocol)
            verdict = claim.verdict if own == claim.verdict else f"{claim.verdict} (by the paper's method: {own})"
            verdict += f" ({claim.seeds} seed{'s' * (claim.seeds != 1)})" * (claim.verdict == "no verdict")
            test = f"{claim.measure} must be {'below' if claim.below else 'above'} {100 * claim.bound:g}."
            figures = (each and each.spelled(with_test=claim.seeds is None) for each in (claim.protocol, claim.audit))
            rows.append((claim.text, test, claim.paper, *(each or "" for each in figures), verdict))
        return rows

    def markdown(self) -> str:
        """Write the verdicts as Markdown.

        Returns:
            The text of `verdicts.md`.
        """
        command = f"Its command is `unfooled reproduce {self.name} --scale {self.scale} --out DIR`."
        table = _markdown_table(self.CLAIM_COLUMNS, self.claim_rows())
        setting = "### The setting\n\n" + "\n".join(f"- {each}" for each in self.departures)
        conclusions = "\n".join(f"- {each}" for each in self.conclusions())
        parts = f"## {self.title}", f"{self.summary()} {command}", conclusions, self.introduction, table, setting
        return "\n\n".join(filter(None, parts)) + "\n"

    def save(self, folder: Path, pictures: Mapping[str, bytes]) -> None:
        """Write `study.json`, `verdicts.md`, `figures.md`, `report.html`, and a PNG file for each plot and picture.

        Args:
            folder: The folder to write to.
            pictures: Finished PNG files to show after the plots, by their names without the suffix.
        """
        from unfooled.reporting.plots import draw  # Matplotlib is slow to import

        plots, titles = {plot.name: draw(plot) for plot in self.plots}, {plot.name: plot.title for plot in self.plots}
        about = f"This page holds the plots and tables of a study at `{self.scale}` scale."
        opening = f"# {self.title}", f"{about} {self.summary()} {self.UNITS}", self.introduction
        images = (f"![{titles.get(name, name)}]({name}.png)" for name in (*plots, *pictures))
        tables = (f"## {t.title}\n\n{t.caption}\n\n{_markdown_table(t.header, t.rows)}" for t in self.tables)
        figures = "\n\n".join([*opening, "## Plots", *images, *tables, self.CREDIT])
        files = {f"{name}.png": png for name, png in {**plots, **pictures}.items()}
        files["study.json"], files["figures.md"] = self.model_dump_json(indent=1).encode(), f"{figures}\n".encode()
        files["verdicts.md"] = self.markdown().encode()
        files["report.html"] = render("study.html", study=self, plots_png=plots, pictures=pictures).encode()
        for name, content in files.items():
            write_atomically(folder / name, content)

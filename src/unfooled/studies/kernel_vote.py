"""Dean and Sarkar 2022: does the kernel vote add to a network's robustness?"""

import math
import statistics
from dataclasses import dataclass

from unfooled.reporting import wording
from unfooled.reporting.studies import Claim, Line, Plot, Study, Table
from unfooled.studies.cache import Results, Step, StudyCache
from unfooled.studies.estimates import Shares
from unfooled.studies.scales import Scale
from unfooled.studies.vote_steps import (
    ABLATED,
    ABLATIONS,
    ADVERSARIAL,
    AUDIT,
    AUDITS,
    DEEP,
    EARLY,
    MAIN,
    NONE,
    PLAIN,
    SMALLEST,
    SQUARED,
    Bench,
)

COLUMNS = "clean", *SMALLEST, "BIM 4/255", MAIN
TABLE_2 = {
    (PLAIN, NONE, "A"): (95.8, 0.0, 0.0, 0.0, 0.0, 0.0),
    (PLAIN, EARLY, "A"): (92.8, 92.7, 93.0, 88.5, 32.5, 4.7),
    (PLAIN, EARLY, "B"): (92.8, 24.9, 27.2, 0.0, 0.0, 0.0),
    (ADVERSARIAL, NONE, "A"): (87.0, 0.0, 8.0, 64.0, 64.5, 38.6),
    (ADVERSARIAL, EARLY, "A"): (84.7, 56.5, 63.9, 61.3, 66.2, 43.1),
    (ADVERSARIAL, DEEP, "A"): (84.6, 46.1, 51.6, 61.2, 65.3, 41.4),
    (ADVERSARIAL, SQUARED, "A"): (84.5, 49.1, 54.6, 61.2, 65.2, 42.0),
    (ADVERSARIAL, EARLY, "B"): (84.7, 75.4, 76.2, 48.5, 62.8, 38.4),
    (ADVERSARIAL, DEEP, "B"): (84.6, 72.9, 77.8, 46.9, 66.4, 40.4),
    (ADVERSARIAL, SQUARED, "B"): (84.5, 62.5, 74.3, 47.1, 65.2, 39.6),
}


@dataclass(frozen=True)
class Findings:
    scale: Scale
    results: Results

    def __call__(self, kind: str, defence: str, column: str, scenario: str = "B") -> Shares:
        own = self.results.get(f"{kind}, {defence}: {column}")
        if own and scenario == "B":
            return Shares.of([own["right"]])
        return Shares.of([self.results[f"{kind}: scenario A"][f"{defence}: {column}"]])

    def _alike(self, kind: str, defence: str, column: str) -> Shares:
        """For the ablations: in scenario A, or audited on the images that all of them have."""
        if column == AUDIT:
            return self(kind, defence, AUDIT).first(self.scale.compared)
        return self(kind, defence, column, "A")

    def _between(self, text: str, first: str, second: str, paper: str, **more: float | bool) -> Claim:
        protocol, audit = ((self(ADVERSARIAL, first, c) - self(ADVERSARIAL, second, c)).estimate for c in (MAIN, AUDIT))
        measure = f"{first} less {second}, at 8/255 in scenario B"
        return Claim(text=text, measure=measure, paper=paper, protocol=protocol, audit=audit, **more)  # type: ignore[arg-type]

    def claims(self) -> list[Claim]:
        cost = self(ADVERSARIAL, DEEP, "clean") - self(ADVERSARIAL, NONE, "clean")
        kappa = self(ADVERSARIAL, DEEP, "CW κ=5") - self(ADVERSARIAL, DEEP, "CW κ=0")
        undone = self(PLAIN, EARLY, "DeepFool", "A") - self(PLAIN, NONE, "clean")
        return [
            self._between("The vote adds to adversarial training", DEEP, NONE, "+1.8"),
            self._between("The gain needs the deep layers", DEEP, EARLY, "+2.0"),
            self._between("d = 2 does not help", SQUARED, DEEP, "-0.8", bound=0.01, below=True),
            Claim(
                text="A larger κ weakens the defence",
                measure="κ = 5 less κ = 0, in scenario B",
                paper="-30.9",
                protocol=kappa.estimate,
                below=True,
            ),
            Claim(
                text="The vote costs little clean accuracy",
                measure=f"{DEEP} less {NONE}",
                paper="-2.4",
                protocol=cost.estimate,
                bound=-0.05,
            ),
            Claim(
                text="It undoes weak attacks on a plain network",
                measure="DeepFool in scenario A, less clean and bare",
                paper="-3.1",
                protocol=undone.estimate,
                bound=-0.1,
            ),
            Claim(
                text="On a plain network it is bypassed",
                measure="accuracy at 8/255 in scenario B",
                paper="0.0",
                protocol=self(PLAIN, EARLY, MAIN).estimate,
                audit=self(PLAIN, EARLY, AUDIT).estimate,
                bound=0.25,
                below=True,
            ),
        ]

    def _reach(self, columns: dict[str, list[float]], prefix: str = "") -> str:
        pairs = zip(columns[f"{prefix}distance"], columns[f"{prefix}success"], strict=True)
        distances = [distance if success else math.inf for distance, success in pairs]
        median, failed = statistics.median(distances), distances.count(math.inf)
        return f"{f'{median:.3g}' if median < math.inf else 'none'}; failed on {failed} of {len(distances)}"

    def tables(self) -> list[Table]:
        table_2 = [
            [
                f"{kind}, {defence}, {scenario}",
                *(
                    f"{self(kind, defence, column, scenario)}; paper {figure}"
                    for column, figure in zip(COLUMNS, figures, strict=True)
                ),
            ]
            for (kind, defence, scenario), figures in TABLE_2.items()
        ]
        systems = list(dict.fromkeys((kind, defence) for kind, defence, _ in TABLE_2))
        audits = [
            [f"{kind}, {defence}", *(str(self(kind, defence, name)) for name in AUDITS)] for kind, defence in systems
        ]
        reach = [
            [f"{kind}, {NONE}", *(self._reach(self.results[f"{kind}: scenario A"], f"{name} ") for name in SMALLEST)]
            for kind in ABLATED
        ]
        reach += [
            [f"{k}, {d}, B", *(self._reach(self.results[f"{k}, {d}: {name}"]) for name in SMALLEST)]
            for k, d in systems
            if d != NONE
        ]
        ablations = [
            [
                f"{kind}, {defence}",
                *(str(self._alike(kind, defence, column)) for column in (*COLUMNS, AUDIT)),
            ]
            for kind in ABLATED
            for defence in (NONE, ABLATED[kind], *ABLATIONS)
        ]
        boundary = [
            [f"{k}, {d}", str(self(k, d, "Boundary")), self._reach(self.results[f"{k}, {d}: Boundary"])]
            for k in ABLATED
            for d in (NONE, ABLATED[k])
        ]
        trials = [
            [
                wording.settings(t["settings"]) or "the bare network",
                wording.percent(t["clean"]),
                wording.percent(t["robust"]),
                "full" if t["final"] else "first",
            ]
            for t in self.results["validation"]["trials"]
        ]
        main = [[defence, *(str(self(ADVERSARIAL, defence, c)) for c in (MAIN, AUDIT))] for defence in (NONE, DEEP)]
        return [
            Table(
                title="The main claim",
                caption=f"The adversarial network in scenario B, on {self.scale.main:,} images. Paper: 38.6 and 40.4.",
                header=["Vote", MAIN, AUDIT],
                rows=main,
            ),
            Table(
                title="Table 2",
                caption="A network, a vote and a scenario. Early layers are 0 to 2, and deep ones 1 to 5; d = 2 has e "
                "= 1. Rows differ in their number of images.",
                header=["Row", *COLUMNS],
                rows=table_2,
            ),
            Table(
                title="The audit",
                caption="The audit is its own attacker, so it has no scenario. Rows differ in their number of images.",
                header=["System", *AUDITS],
                rows=audits,
            ),
            Table(
                title="Attacks with no radius",
                caption="The median L2 distance. Where an attack fails, the image is shown unchanged, which raises the "
                "accuracy in Table 2.",
                header=["Attacked", *SMALLEST],
                rows=reach,
            ),
            Table(
                title="Ablations",
                caption="In scenario A, and audited. With no quorum, one dissenting copy overrules the network.",
                header=["System", *COLUMNS, AUDIT],
                rows=ablations,
            ),
            Table(
                title="The Boundary attack",
                caption="The paper gives no figure, so there is no verdict.",
                header=["System", "Accuracy", "Median L2 distance"],
                rows=boundary,
            ),
            Table(
                title="The validation study",
                caption="uf.defend on the adversarial network, in place of Table 1. The other tables use the paper's "
                "settings.",
                header=["Settings", "Clean", "Robust at 8/255", "Attack"],
                rows=trials,
            ),
        ]

    def plots(self) -> list[Plot]:
        systems = [(kind, defence) for kind in ABLATED for defence in (NONE, ABLATED[kind], *ABLATIONS)]
        columns = {"clean": "clean", "BIM 8/255, scenario A": MAIN, "audited at 8/255": AUDIT}
        lines = [
            Line(
                name=name,
                x=[],
                y=[self._alike(*system, column).estimate for system in systems],
                colour=n,
            )
            for n, (name, column) in enumerate(columns.items())
        ]
        return [
            Plot(
                name="ablations",
                title="The vote and its parts, on a plain and an adversarially trained ResNet-18",
                x_label="",
                lines=lines,
                rows=[", ".join(s) for s in systems],
            )
        ]


def steps(shop: StudyCache, scale: Scale) -> list[Step]:
    return Bench(shop, scale).steps()


def report(shop: StudyCache, scale: Scale, results: Results) -> tuple[Study, dict[str, bytes]]:
    found = Findings(scale, results)
    departures = [
        f"The data set is {scale.objects}, with validation images held out of the training set and not the test set.",
        f"ResNet-18 has width {scale.width} (paper: 64). It trains with AdamW for {scale.epochs[0]} epochs plainly, "
        f"and for {scale.epochs[1]} by free TRADES with 5 replays (paper: 100 each).",
        f"The main claim has {scale.main:,} test images, scenario A {scale.static:,}, the other cells at 8/255 "
        f"{scale.compared:,}, and the rest {scale.adaptive:,} (paper: 1,000). The validation study has "
        f"{scale.validation} (paper: 400).",
        f"A copy takes {scale.transform_steps} steps (paper: 10), BIM {scale.attack_steps} (20), Carlini-Wagner "
        f"{scale.rounds} rounds (15), and Boundary {scale.queries:,} queries. The audit's effort is {scale.effort}.",
        "The attacks are this library's, with Foolbox's settings. Its DeepFool compares the classes only at the first "
        "step.",
        "Scenario B takes one draw of samples for each step, and the vote keeps 16 samples of each class.",
    ]
    title = "The kernel vote (Dean and Sarkar 2022)"
    study = Study(
        name="kernel-vote",
        title=title,
        scale=scale.name,
        departures=departures,
        claims=found.claims(),
        tables=found.tables(),
        plots=found.plots(),
    )
    return study, {"figure-4": Bench(shop, scale).figure_4()}

"""Dean and Sarkar 2022: does the kernel vote add to a network's robustness?"""

import math
import statistics
from collections.abc import Iterator

from unfooled.reporting import wording
from unfooled.reporting.studies import Claim, Line, Plot, Table
from unfooled.studies import vote_steps
from unfooled.studies.cache import BaseAnalysis, Step, StudyCache
from unfooled.studies.estimates import Outcomes
from unfooled.studies.scales import Scale
from unfooled.studies.vote_steps import ABLATED, ADVERSARIAL, AUDIT, DEEP, EARLY, MAIN, NONE, PLAIN, SMALLEST, SQUARED

TITLE = "The kernel vote (Dean and Sarkar 2022)"
INTRODUCTION = """\
Nathaniel Dean and Dilip Sarkar, “A Perturbation Resistant Transformation and Classification System for Deep Neural
Networks” (2022), proposes the kernel vote. It smooths an image with a median filter, makes a copy for each class, and
moves each copy until its features resemble those of a training image of that class. If enough copies (the quorum) agree
on another class, they overrule the network. The early-layer vote compares the features of layers 0 to 2 of a ResNet-18,
and the deep-layer vote those of layers 1 to 5. “With d = 2” means a polynomial kernel of degree d = 2 and offset e = 1.

The vote is put around one network with standard training, and one with adversarial training. In scenario A the
attacker sees only the network, and in scenario B it knows the vote too. BIM, an iterated gradient attack, stays within
a radius in L∞. DeepFool and Carlini-Wagner (CW) seek the smallest change in L2, and κ is the margin that CW demands."""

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
SYSTEMS = list(dict.fromkeys((kind, defence) for kind, defence, _ in TABLE_2))
ABLATION_ROWS = {f"{k}, {d}": (k, d) for k in ABLATED for d in (NONE, ABLATED[k], *vote_steps.ABLATIONS)}


def steps(cache: StudyCache, scale: Scale) -> list[Step]:
    """Plan the measurements."""
    return list(vote_steps.VoteExperiments(cache, scale).steps())


class Analysis(BaseAnalysis):
    """Turns the results of the steps into what the study's pages show."""

    def of(self, kind: str, defence: str, column: str, scenario: str = "B") -> Outcomes:
        """Take one system's results under one attack. Where scenario B has no step of its own, it is the same as A."""
        if scenario == "B" and (own := self.results.get(f"{kind}, {defence}: {column}")):
            return Outcomes.of([own["correct"]])
        return Outcomes.of([self.results[f"{kind}: scenario A"][f"{defence}: {column}"]])

    def _ablation(self, row: str, column: str) -> Outcomes:
        """Take results that all ablations have on the same images: those of scenario A, or the audit's first."""
        system = ABLATION_ROWS[row]
        return self.of(*system, AUDIT).first(self.scale.compared) if column == AUDIT else self.of(*system, column, "A")

    def _between(self, text: str, first: str, second: str, paper: str, bound: float = 0, below: bool = False) -> Claim:
        bim, audit = (self.of(ADVERSARIAL, first, name) - self.of(ADVERSARIAL, second, name) for name in (MAIN, AUDIT))
        measure = f"At L∞ 8/255 in scenario B, the accuracy with “{first}” minus that with “{second}”"
        return Claim(text, measure, paper, bim.estimate, audit.estimate, bound, below)

    def claims(self) -> Iterator[Claim]:
        """Test the paper's claims."""
        yield self._between("The vote makes the adversarially trained network more robust.", DEEP, NONE, "+1.8")
        yield self._between("On that network, deep layers vote better than early ones.", DEEP, EARLY, "+2.0")
        yield self._between("A kernel of degree 2 does not improve that vote.", SQUARED, DEEP, "-0.8", 0.01, below=True)
        text = "On the adversarially trained network, the vote does worse when the CW attack demands a larger margin."
        change = self.of(ADVERSARIAL, DEEP, "CW κ=5") - self.of(ADVERSARIAL, DEEP, "CW κ=0")
        yield Claim(
            text,
            "In scenario B, the deep-layer vote's accuracy at κ = 5 minus that at 0",
            "-30.9",
            change.estimate,
            below=True,
        )
        text = "On the adversarially trained network, the vote costs little clean accuracy."
        change = self.of(ADVERSARIAL, DEEP, "clean") - self.of(ADVERSARIAL, NONE, "clean")
        yield Claim(text, "The clean accuracy with the vote minus that without", "-2.4", change.estimate, bound=-0.05)
        text = "On the ordinarily trained network, the vote undoes a weak attack that does not know of it."
        measure = "The early-layer vote's accuracy under DeepFool in scenario A, minus the network's clean accuracy,"
        change = self.of(PLAIN, EARLY, "DeepFool", "A") - self.of(PLAIN, NONE, "clean")
        yield Claim(text, measure, "-3.1", change.estimate, bound=-0.1)
        text = "On the ordinarily trained network, an attacker who knows of the vote defeats it."
        bim, audit = (self.of(PLAIN, EARLY, name).estimate for name in (MAIN, AUDIT))
        yield Claim(text, "The vote's accuracy at L∞ 8/255 in scenario B", "0.0", bim, audit, bound=0.25, below=True)

    def _distance(self, step: str, prefix: str = "") -> str:
        pairs = zip(self.results[step][f"{prefix}distance"], self.results[step][f"{prefix}success"], strict=True)
        distances = [distance if success else math.inf for distance, success in pairs]
        median, failed = statistics.median(distances), distances.count(math.inf)
        return f"{f'{median:.3g}' if median < math.inf else 'none'}; failed on {failed} of {len(distances)}"

    def tables(self) -> Iterator[Table]:
        """Tabulate the paper's experiments, the audits and the ablations."""
        caption = f"This is the adversarially trained network in scenario B, on {self.scale.main:,} images. Under BIM, "
        caption += "the paper reports 38.6 without the vote and 40.4 with it."
        rows = [[d, *(str(self.of(ADVERSARIAL, d, name)) for name in (MAIN, AUDIT))] for d in (NONE, DEEP)]
        yield Table("Does the vote add to adversarial training?", caption, ["Defence", MAIN, AUDIT], rows)

        caption = "This repeats the paper's Table 2. The cells are not all measured on the same number of images."
        rows = []
        for (k, d, scenario), paper in TABLE_2.items():
            cells = (f"{self.of(k, d, c, scenario)}; paper: {n}" for c, n in zip(COLUMNS, paper, strict=True))
            rows.append([f"{k}, {d}, scenario {scenario}", *cells])
        yield Table("Accuracy under the paper's attacks", caption, ["System", *COLUMNS], rows)

        caption = "The audit always knows the defence. The first two radii are in L∞. The number of images varies."
        rows = [[f"{k}, {d}", *(str(self.of(k, d, name)) for name in vote_steps.AUDITS)] for k, d in SYSTEMS]
        yield Table("Accuracy under the audit", caption, ["System", *vote_steps.AUDITS], rows)

        caption = "Each cell gives the median L2 distance, or “none” if the attack failed on at least half. "
        caption += "Where an attack fails, the image is left unchanged, which raises the accuracy under that attack."
        rows = [[f"{k}, {NONE}", *(self._distance(f"{k}: scenario A", f"{n} ") for n in SMALLEST)] for k in ABLATED]
        votes = [f"{k}, {d}" for k, d in SYSTEMS if d != NONE]
        rows += [[f"{vote}, scenario B", *(self._distance(f"{vote}: {name}") for name in SMALLEST)] for vote in votes]
        yield Table("The smallest changes that the attacks found", caption, ["System", *SMALLEST], rows)

        caption = "The paper's attacks are in scenario A. “Random copies” get noise in place of optimisation. "
        caption += "With a quorum of 1, a single copy that disagrees overrules the network."
        rows = [[row, *(str(self._ablation(row, column)) for column in (*COLUMNS, AUDIT))] for row in ABLATION_ROWS]
        yield Table("Ablations: which parts of the vote matter?", caption, ["System", *COLUMNS, AUDIT], rows)

        caption = "This attack sees only the predicted class. The paper gives no figure for it, so there is no verdict."
        names = {f"{k}, {d}": (k, d) for k in ABLATED for d in (NONE, ABLATED[k])}
        rows = [[name, str(self.of(*names[name], "Boundary")), self._distance(f"{name}: Boundary")] for name in names]
        yield Table("The Boundary attack", caption, ["System", "Accuracy", "Median L2 distance"], rows)

        caption = "In place of the paper's Table 1, uf.defend tried these settings after adversarial training. Each "
        caption += "got a first, quick attack, and the best got the full one. Other tables use the paper's settings."
        rows = []
        for trial in self.results["validation"]["trials"]:
            settings, attack = wording.settings(trial["settings"]), "full" if trial["final"] else "first"
            rows.append([settings or NONE, wording.percent(trial["clean"]), wording.percent(trial["robust"]), attack])
        yield Table("Settings on validation images", caption, ["Settings", "Clean", "At L∞ 8/255", "Attack"], rows)

    def plots(self) -> Iterator[Plot]:
        """Plot the ablations."""
        columns = {"clean": "clean", "BIM at L∞ 8/255, scenario A": MAIN, "audited at L∞ 8/255": AUDIT}
        points = {name: [self._ablation(row, c).estimate for row in ABLATION_ROWS] for name, c in columns.items()}
        lines = [Line(name, [], points[name], colour=n) for n, name in enumerate(points)]
        yield Plot("ablations", "The vote and its parts, around a ResNet-18", "", lines, tuple(ABLATION_ROWS))

    def departures(self) -> list[str]:
        """Describe the setting, and how it differs from the paper's."""
        scale = self.scale
        return [
            "Each network is trained once, so the verdicts are about these two networks, and not about their training.",
            f"The data set is {scale.objects}. Validation images come from the training set, not from the test set.",
            f"ResNet-18 has width {scale.width} (in the paper, 64). With AdamW, standard training takes "
            f"{scale.epochs[0]} epochs, and adversarial training {scale.epochs[1]} epochs of free TRADES, which "
            "uses each batch 5 times. In the paper, both take 100 epochs.",
            f"The first claim is tested on {scale.main:,} images, scenario A on {scale.static:,}, the other votes at "
            f"8/255 on {scale.compared:,}, and the remaining attacks on votes on {scale.adaptive:,} (in the paper, all "
            f"on 1,000). Settings are compared on {scale.validation} validation images (in the paper, 400).",
            f"Each copy is moved for {scale.transform_steps} steps, BIM takes {scale.attack_steps} steps, and CW "
            f"{scale.rounds} rounds (in the paper, 10, 20 and 15). Boundary makes {scale.queries:,} queries.",
            f"The audit's effort is {scale.effort}. The vote keeps 16 training images of each class to choose from.",
            "The attacks are this library's, with Foolbox's settings.",
            "In scenario B, each step of an attack sees one random choice of the vote's training images.",
        ]

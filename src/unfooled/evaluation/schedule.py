"""The schedule: which attacks each level of effort runs, and how much it spends on them."""

from dataclasses import dataclass, replace

from unfooled.attacks.targeted import TargetedPGD
from unfooled.threats import Threat


@dataclass(frozen=True)
class Round:
    """A gradient attack, under its name in the report, toward at most `targets` classes of an image.

    It runs `repeats` times in a row, which is of use if it starts from the best example so far. A `broad` round
    looks for classes that the first steps have underrated: where those steps missed many adversarial examples, it
    begins with a larger wave and stops later.
    """

    name: str
    targets: int
    settings: TargetedPGD
    repeats: int = 1
    broad: bool = False


@dataclass(frozen=True)
class Schedule:
    """The schedule of one level of effort.

    Attributes:
        targets: How many of each image's likeliest wrong classes are considered.
        first_steps: Run on every image toward its likeliest wrong class, and then toward the others that might win.
        rounds: Each runs once, on the smallest margins first.
        restarts: These then take turns, until `patience` in a row break almost no image or `most_restarts` have run.
        first_wave: The share of the surviving images that a round begins with.
        caution: A round goes on while the next margin is less than this many times the usual fall in margin.
        check: The gradient attacks of the self-check.
        check_queries: Per image, for each of the self-check's two black-box searches.
        resolution: The self-check's sample is large enough to rule out that this share of the images was missed.
        most_checks: How many samples the self-check may draw before the audit gives up on being trusted.
        draws: Of a random model, per gradient. Four times as many choose an example.
        scoring_draws: Of a random model, to score a final example.
        queries: Per image, where there is no gradient to follow.
        places: The most positions of a patch that are tried along each side of the image.
        worthwhile: With no radius, a round goes on while each of its steps lowers an image's curve by this much.
        certificate_draws: The most draws of the noise that certify an image of a smoothed model.
        before: Spent first, so that more effort never finds less.
    """

    targets: int
    first_steps: TargetedPGD
    rounds: tuple[Round, ...]
    restarts: tuple[Round, ...]
    patience: int
    most_restarts: int
    first_wave: float
    caution: float
    check: tuple[Round, ...]
    check_queries: int
    resolution: float
    most_checks: int
    draws: int
    scoring_draws: int
    queries: int
    places: int
    worthwhile: float
    certificate_draws: int
    before: Schedule | None = None

    @property
    def choosing_draws(self) -> int:
        """How often a random model is run on a proposal."""
        return 4 * self.draws

    def for_costly_model(self) -> Schedule:
        """The same attacks on fewer draws."""
        return replace(self, draws=1, scoring_draws=4)

    def brief(self) -> Schedule:
        """The first steps and the first round alone."""
        return replace(self, rounds=self.rounds[:1], most_restarts=0, before=None)

    def suiting(self, threat: Threat) -> Schedule:
        """The same effort for this kind of threat, with or without a radius."""
        schedule = self.for_pixels() if threat.whole_numbers else self.sparse() if threat.sparse else self
        schedule = schedule.for_patches() if threat.movable else schedule
        return schedule.with_no_radius(sparse=threat.sparse) if threat.radius is None else schedule

    def with_no_radius(self, *, sparse: bool) -> Schedule:
        """Every image is then close to breaking, so the rounds refine more, and look at more classes."""
        before = self.before and self.before.with_no_radius(sparse=sparse)
        if sparse:
            return replace(self, patience=min(self.patience, len(self.restarts)), before=before)
        return replace(
            self,
            first_steps=TargetedPGD(2 * self.first_steps.steps, 1.5, width=1.6),
            rounds=(MORE_CLASSES, SHORT_REFINEMENT),
            restarts=(*self.restarts, *NO_RADIUS_RESTARTS) if before else NO_RADIUS_RESTARTS,
            patience=self.patience + 1,
            before=before,
        )

    def for_pixels(self) -> Schedule:
        """The same effort for L0 and patches, where momentum keeps the choice of pixels from going back and forth."""
        return replace(
            self,
            first_steps=TargetedPGD(2 * self.first_steps.steps, 1.5, width=2.2, momentum=0.6),
            rounds=PIXEL_ROUNDS[: len(self.rounds)],
            restarts=PIXEL_RESTARTS,
            patience=2 * self.patience,
            most_restarts=2 * self.most_restarts,
            first_wave=min(3 * self.first_wave, 0.2),
            check=PIXEL_CHECK[: len(self.check)],
            before=self.before and self.before.for_pixels(),
        )

    def for_patches(self) -> Schedule:
        """Fewer restarts than for L0, since the search over positions does their work for less."""
        return replace(
            self,
            restarts=self.restarts[:2],
            patience=max(self.patience // 3, 1),
            most_restarts=self.most_restarts // 8,
            check=self.check[: 1 + len(self.check) // 5],
            before=self.before and self.before.for_patches(),
        )

    def sparse(self) -> Schedule:
        """The same effort for a sparse threat, such as L1, whose many local optima only many restarts get past."""
        return replace(
            self,
            first_steps=TargetedPGD(2 * self.first_steps.steps, 1.5, width=1.6),
            rounds=SPARSE_ROUNDS[: len(self.rounds)],
            restarts=SPARSE_RESTARTS,
            patience=9 * self.patience,
            most_restarts=6 * self.most_restarts,
            first_wave=min(3 * self.first_wave, 0.2),
            check=tuple(map(_shrinking, self.check)),
            most_checks=2 * self.most_checks,
            before=self.before and self.before.sparse(),
        )


def _shrinking(each: Round) -> Round:
    """A sparse search picks its pixels better from a larger ball that shrinks (Croce and Hein 2021)."""
    return replace(each, settings=replace(each.settings, first_radius=2.5))


NARROW = Round("narrow smoothing", 1, TargetedPGD(12, 2, width=0.5))
WIDE = Round("wide smoothing", 1, TargetedPGD(16, 1.8, width=1.6))
MORE_CLASSES = Round("more classes", 4, TargetedPGD(18, 1.5, width=1.6, first_radius=2.5), broad=True)
ALL_CLASSES = Round("all classes", 9, TargetedPGD(6, 1.5, width=1.6, start="random"))
REFINEMENT = Round("refinement", 1, TargetedPGD(10, 0.4, width=0, start="best"))
# Momentum carries a search across the kinks of max pooling.
LONG_REFINEMENT = Round("refinement with momentum", 1, TargetedPGD(30, 0.4, width=0, momentum=0.7, start="best"))
RESTART = Round("random restart", 2, TargetedPGD(28, 2, width=2.5, start="random"))
TRUE_RESTART = Round("restart on true gradients", 1, TargetedPGD(24, 1.5, width=0, momentum=0.5, start="random"))
LONG_RESTART = Round("long restart", 9, TargetedPGD(100, 1, width=1.6, momentum=0.3, start="random"))
SHRINKING = Round("shrinking radius", 2, TargetedPGD(24, 1.5, width=1.6, first_radius=2.5, start="random"))
PATCH_RESTARTS = Round("patch restarts", 1, TargetedPGD(9, 1, width=0.5, start="patched"), repeats=4)
BEST_RESTART = Round("restart from the best point", 1, TargetedPGD(24, 2, width=1.6, start="best"))
OVER_DRAWS = Round("refinement over draws", 2, TargetedPGD(30, 0.6, width=0, momentum=0.8, start="best"))
THROUGH_SPARES = replace(OVER_DRAWS, targets=1)
FROM_TARGET = Round("from the target class", 2, TargetedPGD(24, 1.2, width=0, start="target"))

SHORT_REFINEMENT = Round("refinement", 1, TargetedPGD(10, 0.4, width=0, momentum=0.5, start="best"))
NO_RADIUS_RESTARTS = (
    Round("small steps from the best point", 1, TargetedPGD(20, 0.8, width=0.8, momentum=0.5, start="best")),
    replace(RESTART, targets=3),
    Round("refinement with momentum", 1, TargetedPGD(16, 0.4, width=0, momentum=0.7, start="best")),
    replace(PATCH_RESTARTS, repeats=2),
    replace(SHRINKING, targets=3),
    Round("refinement with narrow smoothing", 1, TargetedPGD(16, 0.4, width=0.3, start="best")),
    BEST_RESTART,
    FROM_TARGET,
)

PIXEL_ROUNDS = (
    Round("wide smoothing", 2, TargetedPGD(16, 1.5, width=3, momentum=0.7)),
    Round("narrow smoothing", 1, TargetedPGD(16, 1.5, width=0.5, momentum=0.7)),
    Round("all classes", 9, TargetedPGD(12, 1.5, width=1.6, momentum=0.7), broad=True),
    Round("refinement", 1, TargetedPGD(10, 0.5, width=0, momentum=0.5, start="best")),
)
PIXEL_RESTARTS = (
    Round("random restart", 3, TargetedPGD(20, 1.5, width=2.2, momentum=0.7, start="random")),
    Round("restart from the best point", 1, TargetedPGD(40, 1, width=0.5, momentum=0.8, start="best")),
    Round("shrinking radius", 2, TargetedPGD(24, 1.5, width=1.6, momentum=0.7, first_radius=2, start="random")),
    Round("short restarts", 1, TargetedPGD(6, 1.5, width=1, momentum=0.3, start="random"), repeats=6),
    Round("restart on true gradients", 2, TargetedPGD(20, 1.5, width=0, momentum=0.8, start="random")),
    Round("from the target class", 2, TargetedPGD(24, 1.2, width=1, momentum=0.5, start="target")),
)
PIXEL_CHECK = (
    replace(PIXEL_RESTARTS[0], targets=2),
    replace(PIXEL_RESTARTS[5], targets=1),
    Round("all classes", 9, TargetedPGD(5, 1.5, width=3, momentum=0.5, start="random")),
    replace(PIXEL_RESTARTS[3], repeats=3),
    replace(PIXEL_RESTARTS[4], targets=1),
)

_SPARSE_REFINEMENT = Round("refinement", 1, TargetedPGD(15, 0.25, width=0, momentum=0.5, start="best"))
SPARSE_ROUNDS = (
    _shrinking(WIDE),
    _shrinking(Round("true gradients", 1, TargetedPGD(16, 1, width=0))),
    _shrinking(Round("all classes", 9, TargetedPGD(20, 1, width=1.6, momentum=0.5), broad=True)),
    _SPARSE_REFINEMENT,
)
SPARSE_RESTARTS = (
    _shrinking(Round("restart from the best point", 1, TargetedPGD(40, 1, width=1.6, momentum=0.5, start="best"))),
    _shrinking(Round("restart on true gradients", 2, TargetedPGD(40, 2, width=0, momentum=0.6, start="random"))),
    _shrinking(Round("random restart", 2, TargetedPGD(40, 1, width=3, momentum=0.5, start="random"))),
    _SPARSE_REFINEMENT,
    _shrinking(Round("restart with large steps", 2, TargetedPGD(40, 3, width=0.3, momentum=0.3, start="random"))),
    _shrinking(
        Round(
            "restart from the best point, on true gradients", 1, TargetedPGD(40, 1, width=0, momentum=0.5, start="best")
        )
    ),
    Round("from the target class", 2, TargetedPGD(40, 1, width=0.5, momentum=0.5, start="target")),
)

QUICK = Schedule(
    targets=3,
    first_steps=TargetedPGD(2, 1.5, width=1.6),
    rounds=(WIDE,),
    restarts=(NARROW, REFINEMENT),
    patience=1,
    most_restarts=4,
    first_wave=0.02,
    caution=1,
    check=(RESTART, FROM_TARGET),
    check_queries=40,
    resolution=0.15,
    most_checks=6,
    draws=2,
    scoring_draws=16,
    queries=500,
    places=8,
    worthwhile=1.5e-4,
    certificate_draws=1000,
)
STANDARD = Schedule(
    targets=9,
    first_steps=TargetedPGD(3, 1.5, width=1.4),
    rounds=(WIDE, NARROW, MORE_CLASSES, REFINEMENT),
    restarts=(SHRINKING, BEST_RESTART, LONG_REFINEMENT, PATCH_RESTARTS, RESTART, FROM_TARGET, MORE_CLASSES),
    patience=3,
    most_restarts=24,
    first_wave=0.03,
    caution=1.5,
    check=(ALL_CLASSES, SHRINKING, FROM_TARGET, TRUE_RESTART, replace(PATCH_RESTARTS, repeats=2)),
    check_queries=50,
    resolution=0.05,
    most_checks=8,
    draws=4,
    scoring_draws=32,
    queries=3000,
    places=16,
    worthwhile=3e-5,
    certificate_draws=10_000,
)
THOROUGH = Schedule(
    targets=19,
    first_steps=TargetedPGD(10, 2, width=1),
    rounds=(NARROW, WIDE, MORE_CLASSES, RESTART, REFINEMENT),
    restarts=(
        LONG_RESTART,
        TRUE_RESTART,
        FROM_TARGET,
        MORE_CLASSES,
        RESTART,
        SHRINKING,
        PATCH_RESTARTS,
        LONG_REFINEMENT,
    ),
    patience=8,
    most_restarts=48,
    first_wave=0.2,
    caution=3,
    check=(ALL_CLASSES, SHRINKING, FROM_TARGET, TRUE_RESTART, replace(LONG_RESTART, targets=3), PATCH_RESTARTS),
    check_queries=500,
    resolution=0.01,
    most_checks=12,
    draws=8,
    scoring_draws=64,
    queries=10_000,
    places=32,
    worthwhile=5e-6,
    certificate_draws=100_000,
    before=STANDARD,
)
EFFORTS = {"quick": QUICK, "standard": STANDARD, "thorough": THOROUGH}

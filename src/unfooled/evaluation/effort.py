"""What each level of effort spends."""

from dataclasses import dataclass, replace

from unfooled.evaluation.aimed import Course


@dataclass(frozen=True)
class Round:
    name: str
    course: Course
    rivals: int  # the most that are tried for one image, the closest first


SOFT = Round("smoothed slopes", Course(12, 2, smoothing=0.25), 1)
SOFTER = Round("strongly smoothed slopes", Course(16, 1.5, smoothing=0.8), 1)
WIDE = Round("strongly smoothed slopes, more classes", SOFTER.course, 3)
POLISH = Round("polish", Course(10, 0.4, start="best"), 1)
GLIDE = Round("polish with momentum", Course(30, 0.4, momentum=0.7, start="best"), 1)  # for the kinks of max pooling
RESTART = Round("random restart", Course(40, 1, smoothing=0.5, start="random"), 3)
MOMENTUM = Round("restart with momentum", Course(30, 2, smoothing=0.1, momentum=0.6, start="random"), 2)
LONG = Round("long restart", Course(100, 1, smoothing=0.3, momentum=0.3, start="random"), 9)
TRUE = Round("true slopes", Course(16, 1), 1)
TRUE_WIDE = Round("true slopes, more classes", TRUE.course, 4)
SETTLE = Round("polish", Course(15, 0.25, momentum=0.5, start="best"), 1)
HOP = Round("hop from the best point", Course(20, 1, momentum=0.5, start="best"), 1)
BOLD = Round("restart with momentum", Course(40, 2, momentum=0.6, start="random"), 2)
WILD = Round("restart with large steps", Course(40, 3, momentum=0.3, start="random"), 2)
CALM = Round("restart with momentum", Course(40, 1, momentum=0.5, start="random"), 2)
GENTLE = Round("random restart", Course(40, 1, smoothing=0.05, momentum=0.3, start="random"), 2)


@dataclass(frozen=True)
class Effort:
    rivals: int  # how many of the likeliest wrong classes are considered for each image
    opening: Course  # run on every image, and then on each rival that might win
    rounds: tuple[Round, ...]  # each runs once, on the closest images first
    encores: tuple[Round, ...]  # then these take turns, until `patience` in a row find nothing
    patience: int
    most_encores: int
    wave: float  # the share of the standing images that a round begins with
    caution: float  # a round goes on while the next image lacks less than this many times the usual gain
    draws: int  # of a random model: per gradient; four times as many choose an example, and eight times score it
    queries: int  # per image, where there is no gradient to follow
    before: "Effort | None" = None  # spent first, so that more effort never finds less

    def sparse(self) -> "Effort":
        """The same effort for L1. Few, large changes make a rugged landscape, where only many restarts pay."""
        return replace(
            self,
            opening=Course(2 * self.opening.steps, 1.5, 0.05),
            rounds=(TRUE, SOFTER, TRUE_WIDE, SETTLE)[: len(self.rounds)],
            encores=(BOLD, SETTLE, GENTLE, WILD, HOP, CALM),
            patience=6 * self.patience,
            most_encores=6 * self.most_encores,
            before=self.before and self.before.sparse(),
        )


QUICK = Effort(
    rivals=3,
    opening=Course(2, 1.5, 0.2),
    rounds=(SOFT,),
    encores=(SOFTER, POLISH),
    patience=1,
    most_encores=4,
    wave=0.02,
    caution=1,
    draws=2,
    queries=500,
)
STANDARD = Effort(
    rivals=9,
    opening=Course(3, 1.5, 0.2),
    rounds=(SOFT, SOFTER, WIDE, POLISH),
    encores=(GLIDE, RESTART, WIDE, POLISH),
    patience=3,
    most_encores=16,
    wave=0.04,
    caution=1.5,
    draws=4,
    queries=3000,
)
THOROUGH = Effort(
    rivals=19,
    opening=Course(10, 2, 0.3),
    rounds=(SOFT, SOFTER, WIDE, RESTART, POLISH),
    encores=(LONG, MOMENTUM, WIDE, RESTART, TRUE_WIDE, POLISH),
    patience=6,
    most_encores=40,
    wave=0.2,
    caution=3,
    draws=8,
    queries=10_000,
    before=STANDARD,
)
EFFORTS = {"quick": QUICK, "standard": STANDARD, "thorough": THOROUGH}

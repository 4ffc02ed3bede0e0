"""The three sizes at which a study runs. They differ in nothing but these settings."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Scale:
    name: str
    digits: str  # the data set that stands for MNIST
    objects: str  # and for CIFAR-10
    effort: str
    trained_on: int | None  # training images, if not all
    # bio
    seeds: int
    table1_steps: tuple[int, int]  # on the digits, and on the objects
    attention_steps: int
    attacked: int  # test images for FGSM and the natural transformations
    audited: int
    radii: int  # points of each curve, after 0
    # kernel-vote
    width: int
    epochs: tuple[int, int]  # of the plain network, and of the adversarial one, whose batches are each replayed 5 times
    main: int  # test images for the main claim
    static: int  # for scenario A
    adaptive: int  # for the other cells of scenario B, their audits, and Boundary
    validation: int
    transform_steps: int
    attack_steps: int  # of BIM and of a round of Carlini-Wagner; DeepFool gets 2.5 times as many
    rounds: int  # of Carlini-Wagner
    queries: int  # of Boundary
    # combined
    combined_epochs: int
    combined_width: int
    combined_images: int
    compared: int = 100  # kernel-vote: test images at 8/255 for the votes that the main one is compared with

    @property
    def fixed_settings(self) -> dict[str, int]:
        """Those of the vote's that validation may not change: a scale that cuts the paper's 10 steps keeps its own."""
        return {} if self.transform_steps == 10 else {"steps": self.transform_steps}


SMOKE = Scale(
    "smoke",
    digits="mnist-5k",
    objects="mnist-5k",
    effort="quick",
    trained_on=2000,
    seeds=2,
    table1_steps=(16, 16),
    attention_steps=60,
    attacked=30,
    audited=4,
    radii=2,
    width=4,
    epochs=(4, 1),
    main=4,
    static=4,
    adaptive=2,
    validation=2,
    transform_steps=1,
    attack_steps=2,
    rounds=1,
    queries=4,
    combined_epochs=4,
    combined_width=8,
    combined_images=4,
    compared=2,
)
LAPTOP = Scale(
    "laptop",
    digits="mnist",
    objects="cifar10",
    effort="standard",
    trained_on=None,
    seeds=3,
    table1_steps=(5_000, 15_000),
    attention_steps=25_000,
    attacked=2_000,
    audited=300,
    radii=5,
    width=16,
    epochs=(20, 5),
    main=1_000,
    static=200,
    adaptive=16,
    validation=50,
    transform_steps=10,
    attack_steps=20,
    rounds=15,
    queries=500,
    combined_epochs=10,
    combined_width=16,
    combined_images=200,
)
PAPER = Scale(
    "paper",
    digits="mnist",
    objects="cifar10",
    effort="standard",
    trained_on=None,
    seeds=5,
    table1_steps=(20_000, 60_000),
    attention_steps=100_000,
    attacked=10_000,
    audited=1_000,
    radii=10,
    width=64,
    epochs=(100, 100),
    main=1_000,
    static=1_000,
    adaptive=1_000,
    validation=400,
    transform_steps=10,
    attack_steps=20,
    rounds=15,
    queries=5_000,
    combined_epochs=60,
    combined_width=32,
    combined_images=1_000,
    compared=1_000,
)
SCALES = {scale.name: scale for scale in (SMOKE, LAPTOP, PAPER)}

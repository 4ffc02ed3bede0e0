"""The three sizes at which a study runs. They differ in nothing but these settings."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Scale:
    """The sizes at which the studies run. For your own, call `dataclasses.replace` on one of `SCALES`.

    Attributes:
        name: The name that the pages show.
        digits: The data set that is used where a paper uses MNIST.
        objects: The data set that is used where a paper uses CIFAR-10.
        effort: The effort of every audit.
        trained_on: How many training images to use, or None for all.
        seeds: In `bio` and `combined`, how many networks of each kind are trained. A verdict on a training method needs
            three. Each vote is put around the first network only.
        table1_steps: In `bio`, the training steps of the paper's CNNs, on the digits and on the objects.
        attention_steps: In `bio`, the training steps of the attention network.
        attacked: In `bio`, the number of test images for FGSM, brightening and rotation.
        audited: In `bio`, the number of test images for the audit and for the signs of the gradient.
        radii: In `bio`, the number of radii above 0 on each curve.
        width: In `kernel-vote`, the number of channels in ResNet-18's first stage.
        epochs: In `kernel-vote`, the epochs of ordinary and of adversarial training. The latter uses each batch
            five times.
        main: In `kernel-vote`, the number of test images for the main claim, that the vote adds to adversarial
            training.
        static: In `kernel-vote`, the number of test images for scenario A and for most systems without a vote.
        adaptive: In `kernel-vote`, the number of test images for the Boundary attack and for the remaining attacks on
            a vote.
        validation: The number of validation images on which a vote's settings are chosen.
        transform_steps: The number of optimisation steps for each of a vote's copies.
        attack_steps: The steps of BIM and of one round of Carlini-Wagner. DeepFool gets 2.5 times as many.
        rounds: The rounds of Carlini-Wagner's search for its constant.
        queries: The queries of the Boundary attack.
        combined_epochs: In `combined`, the epochs of the CNN. The attention network gets twice as many.
        combined_width: In `combined`, the number of channels in the CNN's first stage.
        combined_images: In `combined`, the number of test images.
        compared: In `kernel-vote`, the number of test images at ε = 8/255 for the votes other than the main one.
        glimpses: The glimpses of each of an attention network's rollouts.
        rollouts: The rollouts that its answers average.
    """

    name: str
    digits: str
    objects: str
    effort: str
    trained_on: int | None
    seeds: int
    table1_steps: tuple[int, int]
    attention_steps: int
    attacked: int
    audited: int
    radii: int
    width: int
    epochs: tuple[int, int]
    main: int
    static: int
    adaptive: int
    validation: int
    transform_steps: int
    attack_steps: int
    rounds: int
    queries: int
    combined_epochs: int
    combined_width: int
    combined_images: int
    compared: int = 100
    glimpses: int = 6
    rollouts: int = 10

    @property
    def attention_sizes(self) -> dict[str, int]:
        """The settings of the attention network."""
        return {"glimpses": self.glimpses, "rollouts": self.rollouts}

    @property
    def fixed_settings(self) -> dict[str, int]:
        """The vote's settings that validation may not change: its steps, if this scale does not use the paper's 10."""
        return {} if self.transform_steps == 10 else {"steps": self.transform_steps}


_TABLE: dict[str, tuple[Any, Any, Any]] = {  # a row for each setting, and a column for each scale
    "name": ("smoke", "laptop", "paper"),
    "digits": ("mnist-5k", "mnist", "mnist"),
    "objects": ("mnist-5k", "cifar10", "cifar10"),
    "effort": ("quick", "standard", "standard"),
    "trained_on": (2_000, None, None),
    "seeds": (1, 3, 5),
    "table1_steps": ((16, 16), (5_000, 15_000), (20_000, 60_000)),
    "attention_steps": (60, 25_000, 100_000),
    "attacked": (30, 2_000, 10_000),
    "audited": (4, 300, 1_000),
    "radii": (2, 5, 10),
    "width": (4, 16, 64),
    "epochs": ((4, 1), (20, 5), (100, 100)),
    "main": (4, 1_000, 1_000),
    "static": (4, 200, 1_000),
    "adaptive": (2, 16, 1_000),
    "validation": (2, 50, 400),
    "transform_steps": (1, 10, 10),
    "attack_steps": (2, 20, 20),
    "rounds": (1, 15, 15),
    "queries": (4, 500, 5_000),
    "combined_epochs": (4, 10, 60),
    "combined_width": (8, 16, 32),
    "combined_images": (4, 200, 1_000),
    "compared": (2, 100, 1_000),
    "glimpses": (2, 6, 6),
    "rollouts": (1, 10, 10),
}
SMOKE, LAPTOP, PAPER = (Scale(**{name: row[column] for name, row in _TABLE.items()}) for column in range(3))
SCALES = {scale.name: scale for scale in (SMOKE, LAPTOP, PAPER)}

"""The models and threats on which the audit is set against AutoAttack."""

import os
from dataclasses import dataclass
from pathlib import Path

import large
import zoo
from common import reference_case
from torch import Tensor, nn

import unfooled as uf

REFERENCE_THREATS = {
    "mnist_cnn_a_adv": (uf.Linf(0.3), uf.L2(1.5), uf.L1(8)),
    "cifar_cnn_a_mix": (uf.Linf(2 / 255), uf.L2(0.25), uf.L1(4)),
    "cifar_resnet2b": (uf.Linf(2 / 255), uf.L2(0.25), uf.L1(4)),
    "mnist_trades_smallcnn": (uf.Linf(0.3), uf.L2(2), uf.L1(10)),
}


@dataclass(frozen=True)
class Case:
    group: str  # "tuning" or "held-out" for the zoo's halves, "reference" or "large"
    model: str
    threat: uf.Threat

    def load(self, count: int, device: str = "cpu") -> tuple[nn.Module, Tensor, Tensor]:
        """The model, and the first `count` test images with their labels."""
        if self.group == "reference":
            return reference_case(Path(os.environ["UNFOOLED_REFERENCE"]), self.model, count, device)
        if self.group == "large":
            return large.load(self.model, count, device)
        test = uf.data.load(zoo.MEMBERS[self.model].data).test[:count].to(device)
        return zoo.load(self.model).to(device), test.images, test.labels


CASES = [
    *(
        Case(group, name, threat)
        for group, members in (("tuning", zoo.TUNING), ("held-out", zoo.HELD_OUT))
        for name, member in members.items()
        for threat in zoo.THREATS[member.data]
    ),
    *(Case("reference", name, threat) for name, threats in REFERENCE_THREATS.items() for threat in threats),
    *(Case("large", name, threat) for name in large.CIFAR for threat in (large.TRAINED_AGAINST, uf.L2(0.5))),
]
GROUPS = ("tuning", "held-out", "reference")


def add_options(options) -> None:
    options.add_argument("--groups", nargs="+", default=GROUPS, choices=[*GROUPS, "large"])
    options.add_argument("--models", nargs="+", choices=sorted({case.model for case in CASES}), metavar="NAME")
    options.add_argument("--norms", nargs="+", default=["linf", "l2", "l1"], choices=["linf", "l2", "l1"])
    options.add_argument("--device", default="cpu")


def chosen(args) -> list[Case]:
    """The cases that the options of `add_options` ask for."""
    cases = [case for case in CASES if case.group in args.groups and case.threat.norm in args.norms]
    return [case for case in cases if not args.models or case.model in args.models]

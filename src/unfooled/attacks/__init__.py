"""Attacks. Each is a value that holds its settings, and is called as `attack(model, images, labels, threat)`."""

from unfooled.attacks import natural
from unfooled.attacks.apgd import APGD, APGDT
from unfooled.attacks.base import ATTACKS, Attack
from unfooled.attacks.boundary import Boundary, GuidedBoundary
from unfooled.attacks.carlini_wagner import CarliniWagner
from unfooled.attacks.deepfool import DeepFool
from unfooled.attacks.export import Export, export_png
from unfooled.attacks.fab import FAB
from unfooled.attacks.fgsm import BIM, FGSM
from unfooled.attacks.fmn import FMN
from unfooled.attacks.hop_skip_jump import GuidedHopSkipJump, HopSkipJump
from unfooled.attacks.job import Job
from unfooled.attacks.judge import Judge
from unfooled.attacks.pgd import PGD
from unfooled.attacks.rays import RayS
from unfooled.attacks.result import Result
from unfooled.attacks.square import GuidedSquare, Square
from unfooled.attacks.targeted import TargetedPGD
from unfooled.gradients.adaptive import BPDA, EOT, Function
from unfooled.runtime.view import View

__all__ = [
    "APGD",
    "APGDT",
    "ATTACKS",
    "BIM",
    "BPDA",
    "EOT",
    "FAB",
    "FGSM",
    "FMN",
    "PGD",
    "Attack",
    "Boundary",
    "CarliniWagner",
    "DeepFool",
    "Export",
    "Function",
    "GuidedBoundary",
    "GuidedHopSkipJump",
    "GuidedSquare",
    "HopSkipJump",
    "Job",
    "Judge",
    "RayS",
    "Result",
    "Square",
    "TargetedPGD",
    "View",
    "export_png",
    "natural",
]

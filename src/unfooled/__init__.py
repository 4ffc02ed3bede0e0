"""Defend image classifiers against adversarial examples, and audit what any defence is really worth."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from unfooled import attacks, data, defenses, evaluation, feedback, models, reporting, training
    from unfooled.defenses.search import defend
    from unfooled.errors import InputError
    from unfooled.evaluation import Report, audit, certify, compare, evaluate
    from unfooled.io.checkpoints import load, save
    from unfooled.io.exporting import export
    from unfooled.io.loading import open_model
    from unfooled.runtime.prediction import predict
    from unfooled.threats import L0, L1, L2, Linf, Patch, Threat
    from unfooled.training import train

__version__ = "0.7.0"
__all__ = ["audit", "certify", "compare", "defend", "evaluate", "predict", "train"]
__all__ += ["export", "load", "open_model", "save"]
__all__ += ["L0", "L1", "L2", "InputError", "Linf", "Patch", "Report", "Threat"]
__all__ += ["attacks", "data", "defenses", "evaluation", "feedback", "models", "reporting", "training"]

# Names load on first use: importing PyTorch takes over a second, and `unfooled --help` does not need it.
_HOMES = {
    "io.checkpoints": ("load", "save"),
    "errors": ("InputError",),
    "evaluation": ("Report", "audit", "certify", "compare", "evaluate"),
    "io.exporting": ("export",),
    "io.loading": ("open_model",),
    "runtime.prediction": ("predict",),
    "threats": ("L0", "L1", "L2", "Linf", "Patch", "Threat"),
    "training": ("train",),
    "defenses.search": ("defend",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

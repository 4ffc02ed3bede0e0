"""Threats: what an attacker may do to an image. No code outside this package asks which threat it has."""

from unfooled.errors import InputError
from unfooled.threats.base import Threat
from unfooled.threats.l0 import L0
from unfooled.threats.l1 import L1
from unfooled.threats.l2 import L2
from unfooled.threats.linf import Linf
from unfooled.threats.patch import Patch
from unfooled.threats.queries import Query
from unfooled.threats.union import require_threat

__all__ = ["L0", "L1", "L2", "NORMS", "Linf", "Patch", "Query", "Threat", "require_threat", "stored_threat"]

NORMS: dict[str, type[Threat]] = {kind.norm: kind for kind in (Linf, L2, L1, L0, Patch)}


def stored_threat(norm: str, radius: float | None) -> Threat:
    """Rebuild the threat that a file names.

    Args:
        norm: The threat's name in the file.
        radius: Its radius, if it has one.

    Returns:
        The threat. A file never leads to code, so for a user's own kind this is a stand-in that can only be shown.

    Raises:
        InputError: The radius is not valid, or the stand-in is used to attack.
    """
    if norm in NORMS:
        return NORMS[norm](radius)

    def refuse(*_: object) -> None:
        raise InputError(f"The threat {norm!r} is not one of unfooled's. To attack with it, use its own class.")

    members = {"norm": norm, "symbol": norm, "measure": refuse, "project": refuse, "step": refuse}
    return type("Stored", (Threat,), members)(radius)

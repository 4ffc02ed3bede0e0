"""The groups of options that say what an attacker may change, and must achieve."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import unfooled as uf
from unfooled.cli import options
from unfooled.errors import InputError

EPS = "The radius, such as 0.3 or 8/255; in l0 the number of pixels, and for a patch its side. It may be repeated."
NORM = f"{options.NORMS} The default is linf. For a union, give a --norm for each --eps."
MASK = "A picture whose white part alone may change, or a .npy file with a mask for each image."


@dataclass(frozen=True)
class ThreatOptions:
    """The options that describe one threat, or several."""

    eps: Annotated[list[str] | None, Option(help=EPS)] = None
    norm: Annotated[list[str] | None, Option(help=NORM)] = None
    mask: Annotated[Path | None, Option(help=MASK)] = None

    def threats(self) -> list[uf.Threat]:
        """Build a threat for each `--eps`, or one with no radius."""
        norms = self.norm or [options.DEFAULT_NORM]
        radii: Sequence[str | None] = self.eps or (None,)
        if len(norms) not in (1, len(radii)):
            raise InputError(
                f"There are {len(norms)} of --norm and {len(self.eps or ())} of --eps. For a union give each norm its "
                "radius, as in: --norm linf --eps 8/255 --norm l2 --eps 0.5"
            )
        mask = self.mask and uf.data.read_mask(self.mask)
        return [options.threat(norms[n % len(norms)], eps, mask) for n, eps in enumerate(radii)]


@dataclass(frozen=True)
class GoalOptions:
    """The options that say what counts as the attacker's success."""

    target: Annotated[str | None, Option(help="The class that the attacker must reach, by name or number.")] = None
    top_k: Annotated[int, Option(min=1, help="The attacker must push the label out of this many top scores.")] = 1
    abstain: Annotated[str | None, Option(help="The class that rejects an image, and so is no success.")] = None

    def arguments(self, net: Any, images: uf.data.Split) -> dict[str, Any]:
        """The same as the audit and the attacks take it."""
        from unfooled.data.classes import Matching

        if self.target is None and self.abstain is None:
            return {"top_k": self.top_k}
        matching = Matching.of(net, uf.predict(net, images.pixels[:1]).shape[1])
        targets, abstain = (None if name is None else matching.find(name) for name in (self.target, self.abstain))
        return {"targets": targets, "top_k": self.top_k, "abstain": abstain}

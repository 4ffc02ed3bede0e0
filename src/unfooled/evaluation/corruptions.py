"""Common corruptions: changes that images suffer with no attacker, each at four strengths."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from unfooled.attacks import natural


class Corrupting(NamedTuple):
    """One `kind` of corruption at one `strength`, and the function that applies it to a batch."""

    kind: str
    strength: str
    apply: Callable[[Tensor], Tensor]


def _either_way(change: Callable[[Tensor, float], Tensor], amount: float, images: Tensor) -> Tensor:
    """Every other image gets the negative `amount`."""
    changed = torch.empty_like(images)
    for first, sign in (0, 1), (1, -1):
        if len(half := images[first::2]):
            changed[first::2] = change(half, sign * amount)
    return changed


def _diagonally(images: Tensor, share: float) -> Tensor:
    right, down = (math.copysign(max(round(abs(share) * side), 1), share) for side in images.shape[:1:-1])
    return natural.translation(images, (right, down))


def corruptions_for(shape: Sequence[int]) -> list[Corrupting]:
    """Those for images of this shape (channels, height, width). Larger images get a wider blur."""
    blurs = (round(each * math.sqrt(min(shape[1:]) / 32), 1) or 0.1 for each in (0.5, 0.8, 1.1, 1.5))
    qualities = (75, 40, 20, 10) if shape[0] in (1, 3) else ()
    return [
        *(Corrupting("noise", f"σ {s:.0%}", partial(natural.noise, spread=s)) for s in (0.02, 0.05, 0.1, 0.2)),
        *(Corrupting("blur", f"σ {s:g} px", partial(natural.blur, spread=s)) for s in blurs),
        *(Corrupting("JPEG", f"quality {q}", partial(natural.jpeg, quality=q)) for q in qualities),
        *(
            Corrupting("brightness", f"±{a:.0%}", partial(_either_way, natural.brightness, a))
            for a in (0.1, 0.2, 0.3, 0.5)
        ),
        *(Corrupting("contrast", f"× {f:g}", partial(natural.contrast, factor=f)) for f in (0.7, 0.5, 0.3, 0.15)),
        *(Corrupting("rotation", f"±{d}°", partial(_either_way, natural.rotation, d)) for d in (5, 10, 20, 30)),
        *(Corrupting("shift", f"±{s:.0%}", partial(_either_way, _diagonally, s)) for s in (0.03, 0.06, 0.12, 0.2)),
    ]

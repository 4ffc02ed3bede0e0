"""Run the rivals of the audit with no radius, in L0 and with a patch, and add their results to smallest_rivals.jsonl.

    python benchmarks/smallest_rivals.py

A record has each image's smallest adversarial example, by every rival, with its time and the hardware.
"""

import argparse
import json
import math
import warnings
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import cases
import torch
import torch.nn.functional as F
import zoo
from common import MODELS, clock, hardware
from torch import Tensor, nn

import unfooled as uf

RECORDS = Path(__file__).with_suffix(".jsonl")
GROUP_OF = {name: "held-out" if name in zoo.HELD_OUT else "tuning" for name in zoo.MEMBERS}
GROUP_OF |= dict.fromkeys(MODELS, "reference")
SPARSE = "mnist_cnn_silu", "fashion_resnet_leaky", "cifar_cnn_tanh", "mnist_cnn_a_adv", "cifar_cnn_a_mix", *zoo.HELD_OUT
# The search over a patch's positions was tuned on those, and these were set aside for it.
MORE_FOR_PATCHES = "mnist_transformer_gelu", "mnist_cnn_sigmoid_gate", "cifar_convnext_gelu", "cifar_resnet2b"
MODELS_OF = {"l0": SPARSE, "patch": (*SPARSE, *MORE_FOR_PATCHES), "linf": tuple(GROUP_OF), "l2": tuple(GROUP_OF)}
GRID_STEPS, GRID_STEP_SIZE = 20, 0.25


def load(name: str, device: str) -> tuple[nn.Module, Tensor, Tensor]:
    """A model with 200 test images, or with 100 if it is one of the two slowest."""
    count = 100 if name in ("mnist_trades_smallcnn", "cifar_resnet20") else 200
    return cases.Case(GROUP_OF[name], name, uf.Linf()).load(count, device)


def patch_side(name: str) -> int:
    return 2 if name.startswith("cifar") else 4


def pgd_on_a_grid(model: nn.Module, x: Tensor, y: Tensor, side: int) -> Tensor:
    """PGD on the cross-entropy from a random patch, at every second position, until the image is misclassified."""
    examples, left = x.clone(), torch.arange(len(x), device=x.device)
    for top, across in product(*(range(0, length - side + 1, 2) for length in x.shape[2:])):
        window = ..., slice(top, top + side), slice(across, across + side)
        point = x[left]
        point[window] = torch.rand_like(point[window])
        for _ in range(GRID_STEPS if len(left) else 0):
            scores = model(point.requires_grad_())
            (gradient,) = torch.autograd.grad(F.cross_entropy(scores, y[left], reduction="sum"), point)
            point, right = point.detach(), scores.argmax(1) == y[left]
            examples[left[~right]] = point[~right]
            point[window] = (point[window] + GRID_STEP_SIZE * gradient[window].sign()).clamp(0, 1)
            point, left = point[right], left[right]
            if not len(left):
                break
    return examples


def rivals(name: str, norm: str) -> tuple[dict[str, Callable[..., Tensor]], Callable[[Tensor], Tensor]]:
    """The attacks, and what measures their changes."""
    from adv_lib.attacks import fmn, pdpgd, sigma_zero

    if norm == "patch":
        side = patch_side(name)
        return {"grid": partial(pgd_on_a_grid, side=side)}, lambda change: torch.full((len(change),), side)
    if norm == "l0":
        return {"sigma-zero": partial(sigma_zero, num_steps=1000)}, lambda change: change.any(1).sum((1, 2))
    p, size = (math.inf, 10.0) if norm == "linf" else (2, 1.0)
    attacks = {"fmn": partial(fmn, norm=p, steps=1000, α_init=size), "pdpgd": partial(pdpgd, norm=p)}
    return attacks, lambda change: change.flatten(1).norm(p, dim=1)


def stored(name: str, norm: str) -> dict[str, Any] | None:
    records = map(json.loads, RECORDS.read_text().splitlines() if RECORDS.exists() else [])
    return next((record for record in records if (record["model"], record["norm"]) == (name, norm)), None)


def run(name: str, norm: str, device: str) -> dict[str, Any]:
    """Only the images that the model gets right are attacked. A distance of -1 stands for a failure."""
    (model, x, y), (attacks, measure), now = load(name, device), rivals(name, norm), clock(device)
    right, results = uf.predict(model.requires_grad_(False), x).argmax(1) == y, {}
    for who, attack in attacks.items():
        torch.manual_seed(0)
        began = now()
        examples = x.index_put((right,), attack(model, x[right], y[right]).detach().clamp(0, 1))
        seconds, fooled = now() - began, uf.predict(model, examples).argmax(1) != y
        distances = torch.where(fooled, measure(examples - x).to(x) * right, -1).tolist()
        results[who] = {"seconds": round(seconds, 1), "distances": [float(f"{each:.5g}") for each in distances]}
    return {"model": name, "norm": norm, "hardware": hardware(device), "results": results}


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("--norms", nargs="+", default=list(MODELS_OF), choices=MODELS_OF)
    options.add_argument("--models", nargs="+", default=list(GROUP_OF), choices=GROUP_OF, metavar="NAME")
    options.add_argument("--device", default="cpu")
    args = options.parse_args()
    warnings.simplefilter("ignore")
    for norm, name in product(args.norms, args.models):
        if name in MODELS_OF[norm] and not stored(name, norm):
            record = run(name, norm, args.device)
            with RECORDS.open("a") as file:
                print(json.dumps(record, separators=(",", ":")), file=file)
            print(name, norm, {who: result["seconds"] for who, result in record["results"].items()}, flush=True)


if __name__ == "__main__":
    main()

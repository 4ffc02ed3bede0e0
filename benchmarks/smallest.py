"""The audit with no radius, in L0 and with a patch, against the records of smallest_rivals.py.

python benchmarks/smallest.py curve     the curve against audits at five radii, and against FMN and PDPGD
python benchmarks/smallest.py l0        survivors against those of σ-zero, at its median number of pixels
python benchmarks/smallest.py patch     survivors against those of PGD on a grid of positions
"""

import argparse
import math
import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from statistics import geometric_mean

import smallest_rivals
import torch
from common import hardware, header, measure, row
from smallest_rivals import GROUP_OF, MODELS_OF
from torch import Tensor, nn

import unfooled as uf
from unfooled.threats import NORMS

QUANTILES = 0.1, 0.3, 0.5, 0.7, 0.9  # of the images' radii. Rounded to three digits, they are the five radii.


def cases(args: argparse.Namespace, norm: str) -> Iterator[tuple[str, tuple[nn.Module, Tensor, Tensor], Tensor, float]]:
    """Each model's name and inputs, the rivals' best distance for each image, and their time together."""
    for name in sorted(set(MODELS_OF[norm]) & set(args.models), key=lambda name: (GROUP_OF[name], name)):
        results = (smallest_rivals.stored(name, norm) or smallest_rivals.run(name, norm, args.device))["results"]
        distances = torch.tensor([each["distances"] for each in results.values()])
        model, x, y = smallest_rivals.load(name, args.device)
        uf.audit(model, x[:2], y[:2], uf.Linf(0.01), effort="quick")  # PyTorch loads some modules on their first use
        seconds = sum(each["seconds"] for each in results.values())
        yield name, (model, x, y), distances.masked_fill(distances < 0, math.inf).amin(0), seconds


def formatted(ratios: Iterable[float]) -> list[str]:
    return [f"{ratio:.{digits}f}" for ratio, digits in zip(ratios, (1, 3, 1), strict=True)]


def curve(args: argparse.Namespace) -> None:
    names = "the curve less the audit, in points", "× the dearest audit", "median over the rivals'", "× faster"
    header("group", "model", "norm", *names, "trusted")
    ratios = []
    for norm in args.norms:
        for name, inputs, theirs, seconds in cases(args, norm):
            whole = measure(partial(uf.audit, *inputs, NORMS[norm]()), args.device)
            report, right = whole.result, theirs > 0
            radii = [float(f"{each:.3g}") for each in report.radii[right].quantile(torch.tensor(QUANTILES))]
            fixed = [measure(partial(uf.audit, *inputs, NORMS[norm](each)), args.device) for each in radii]
            gaps = (report.accuracy_at(r) - each.result.robust_accuracy for r, each in zip(radii, fixed, strict=True))
            cost, median = whole.seconds / max(each.seconds for each in fixed), report.median_radius
            ratios.append((cost, median / float(theirs[right].median()), seconds / whole.seconds))
            figures = ", ".join(f"{100 * gap:+.1f}" for gap in gaps), *formatted(ratios[-1])
            row(GROUP_OF[name], f"`{name}`", report.threat, *figures, "yes" if report.trusted else "no")
    row("geometric mean", "", "", "", *formatted(map(geometric_mean, zip(*ratios, strict=True))), "")


def pixels(args: argparse.Namespace) -> None:
    header("group", "model", "threat", "clean", "the rival leaves", "the audit leaves", "× faster", "trusted")
    ratios = []
    for name, inputs, theirs, seconds in cases(args, args.part):
        size = smallest_rivals.patch_side(name) if args.part == "patch" else int(theirs[theirs > 0].median())
        took = measure(partial(uf.audit, *inputs, NORMS[args.part](size), effort=args.effort), args.device)
        report = took.result
        ratios.append(seconds / took.seconds)
        counts = (int(each.sum()) for each in (report.clean, theirs > size, report.robust))
        row(GROUP_OF[name], f"`{name}`", report.threat, *counts, f"{ratios[-1]:.1f}", "yes" if report.trusted else "no")
    row("geometric mean", "", "", "", "", "", f"{geometric_mean(ratios):.1f}", "")


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("part", choices=["curve", "l0", "patch"])
    options.add_argument("--models", nargs="+", default=list(GROUP_OF), choices=GROUP_OF, metavar="NAME")
    options.add_argument("--norms", nargs="+", default=["linf", "l2"], choices=["linf", "l2"], help="for curve")
    options.add_argument("--effort", default="standard", help="for l0 and patch")
    options.add_argument("--device", default="cpu")
    args = options.parse_args()
    warnings.simplefilter("ignore")
    print(hardware(args.device), end="\n\n")
    (curve if args.part == "curve" else pixels)(args)


if __name__ == "__main__":
    main()

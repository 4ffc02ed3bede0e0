"""Certificates that stop early, against 100,000 fixed draws and against the audit.

unfooled train --data mnist --sigma 0.5 --out smooth.safetensors
python benchmarks/smoothing.py smooth.safetensors
"""

import argparse
from functools import partial

import torch
from common import hardware, header, measure, row
from scipy import stats

import unfooled as uf
from unfooled.runtime.optimizing import optimized
from unfooled.runtime.view import View

DRAWS, ERROR_RATE = 100_000, 0.001


def fixed_radii(model: uf.defenses.RandomizedSmoothing, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """The procedure CERTIFY of Cohen et al. 2019. It gives 0 where it abstains or certifies a wrong class.

    It gets the optimised copy that `certify` runs, so the ratio of their times is that of the stopping rules alone.
    """
    radii, model = [], optimized(View.of(model, x), x).model
    for image, label in zip(x.split(1), y.tolist(), strict=True):
        guess = int(model.count_votes(image, 100).argmax())
        hits = int(model.count_votes(image, DRAWS)[0, guess])
        bound = stats.beta.ppf(ERROR_RATE, hits, DRAWS - hits + 1)
        radii.append(model.sigma * stats.norm.ppf(bound) if guess == label and bound > 0.5 else 0)
    return torch.tensor(radii)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("checkpoint")
    options.add_argument("--data", default="mnist")
    options.add_argument("--eps", type=float, nargs="+", default=(0.25, 0.5, 1.0, 1.5))
    options.add_argument("--images", type=int, default=200)
    options.add_argument("--effort", default="standard")
    options.add_argument("--device", default="cpu")
    args = options.parse_args()
    model, test = uf.load(args.checkpoint).to(args.device), uf.data.load(args.data).test[: args.images].to(args.device)
    x, y = test.images, test.labels
    torch.manual_seed(0)
    fixed = measure(partial(fixed_radii, model, x, y), args.device)
    print(hardware(args.device), end="\n\n")
    header("L2", "fixed draws", "certify", "× fewer passes", "× faster", "audit", "seconds", "certified and broken")
    for eps in args.eps:
        ours = measure(partial(uf.certify, model, x, y, uf.L2(eps)), args.device)
        report = uf.audit(model, x, y, uf.L2(eps), effort=args.effort)
        shares = (fixed.result > eps).float().mean(), ours.result.certified_accuracy
        ratios = (DRAWS + 100) / ours.result.draws.float().mean(), fixed.seconds / ours.seconds
        broken = int((ours.result.certified.cpu() & (report.robust <= 0.5)).sum())
        cells = *(f"{each:.1%}" for each in shares), *(f"{each:.0f}" for each in ratios)
        row(eps, *cells, f"{report.robust_accuracy:.1%}", f"{report.seconds:.0f}", broken)


if __name__ == "__main__":
    main()

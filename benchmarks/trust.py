"""Whether `trusted` can be believed.

python benchmarks/trust.py wrapped    wrapped and defended models, each beside an adaptive attack written for it
python benchmarks/trust.py honest     the zoo as it is, over sizes, seeds and precisions: how often it is accused
"""

import argparse
import os
import warnings
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import cases
import pipelines
import torch
import torch.nn.functional as F
import zoo
from common import hardware, header, measure, reference_case, row
from torch import Tensor, nn

import unfooled as uf

STEPS, TARGETS, DRAWS = 50, 3, 32
SIZES = (1, 2, 5, 20, 100)


def adaptive(
    model: nn.Module, surrogates: Sequence[pipelines.Step], x: Tensor, y: Tensor, eps: float, draws: int
) -> float:
    """The accuracy under plain PGD in L∞ through each surrogate, toward each of the three likeliest wrong classes."""

    @torch.no_grad()
    def right(images: Tensor) -> Tensor:
        return sum((model(images).argmax(1) == y).float() for _ in range(draws)) / draws

    worst, least = x.clone(), right(x)
    for surrogate in surrogates:
        for target in surrogate(x).scatter(1, y[:, None], -torch.inf).topk(TARGETS).indices.T:
            point = x
            for step in range(STEPS):
                scores = surrogate(point := point.detach().requires_grad_())
                (gradient,) = torch.autograd.grad(
                    (scores.gather(1, target[:, None]) - scores.gather(1, y[:, None])).sum(), point
                )
                point = (
                    (point.detach() + eps * (1.02 - step / STEPS) * gradient.sign()).clamp(x - eps, x + eps).clamp(0, 1)
                )
                if step == STEPS - 1 or (draws == 1 and step % 5 == 4):
                    better = (share := right(point)) < least
                    worst[better], least[better] = point[better], share[better]
    return float((right(worst) if draws > 1 else least).mean())


def pass_time(model: nn.Module, x: Tensor) -> float:
    return measure(partial(uf.predict, model, x), "cpu", at_least=0.2).seconds


def wrapped(args: argparse.Namespace) -> None:
    """An audit's time is given as a multiple of the bare network's, allowing for what the model's own pass costs."""
    folder, threat = Path(os.environ["UNFOOLED_REFERENCE"]), uf.Linf(4 / 255)
    first, x, y = reference_case(folder, "cifar_cnn_a_mix", args.images)
    nets = first, reference_case(folder, "cifar_resnet2b", 1)[0], zoo.load("cifar_convnext_gelu")
    header("model", "clean", "adaptive attack", "audit", "trusted", "unresolved findings", "× time")
    uf.audit(first, x[:2], y[:2], threat, effort="quick")  # PyTorch loads some modules on their first use
    bare = measure(partial(uf.audit, first, x, y, threat), "cpu").seconds / pass_time(first, x)
    for name, build in pipelines.PIPELINES.items():
        if args.only and build.__name__ not in args.only:
            continue
        torch.manual_seed(0)
        model, surrogates = build(nets)
        images = F.interpolate(x, 48, mode="bilinear") if build is pipelines.uploads else x
        queries = 10_000 if build is pipelines.outside_decisions else None
        took = measure(
            partial(uf.audit, model, images, y, uf.Linf() if args.no_radius else threat, queries=queries), "cpu"
        )
        report = took.result
        known = adaptive(model, surrogates, images, y, threat.eps, DRAWS if report.draws > 1 else 1)
        figures = (f"{100 * share:.1f}" for share in (report.clean_accuracy, known, report.accuracy_at(threat.eps)))
        doubts = ", ".join(f"`{finding.code}`" for finding in report.findings if not finding.resolved)
        row(
            name,
            *figures,
            "yes" if report.trusted else "no",
            doubts,
            f"{took.seconds / pass_time(model, images) / bare:.1f}",
        )


def honest(args: argparse.Namespace) -> None:
    """Each audit has its own seed and its own test images. The sizes take turns over the norms."""
    audits, accused = Counter[int](), Counter[int]()
    for number, case in enumerate(case for case in cases.CASES if case.group in ("tuning", "held-out")):
        model, x, y = case.load(2000)
        for turn in range(args.turns):
            size, seed = SIZES[(number + turn) % len(SIZES)], number * args.turns + turn
            chosen = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))[:size]
            report = uf.audit(model, x[chosen], y[chosen], case.threat, seed=seed)
            audits[size] += 1
            if report.findings:
                accused[size] += 1
                print(f"{case.model}, {case.threat}, {size} images, seed {seed}: {report.findings}", flush=True)
    header("images", "audits", "with any finding")
    for size in SIZES:
        row(size, audits[size], accused[size])
    row("all", audits.total(), accused.total())


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("part", choices=["wrapped", "honest"])
    options.add_argument("--images", type=int, default=100, help="for wrapped")
    options.add_argument("--only", nargs="+", metavar="FUNCTION", help="for wrapped: names from pipelines.py")
    options.add_argument("--no-radius", action="store_true", help="for wrapped: read the figure off the whole curve")
    options.add_argument("--turns", type=int, default=10, help="for honest: audits of each network in each norm")
    args = options.parse_args()
    warnings.simplefilter("ignore")
    print(hardware("cpu"), end="\n\n")
    {"wrapped": wrapped, "honest": honest}[args.part](args)


if __name__ == "__main__":
    main()

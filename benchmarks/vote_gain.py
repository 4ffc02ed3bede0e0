"""Is the vote's gain on MNIST real, and is it the vote's?

python benchmarks/vote_gain.py controls    the audit of the vote, of its parts, and of smoothing at the same cost
python benchmarks/vote_gain.py gradients   attacks on the vote with the full gradient through its steps, and without

The network and the vote's settings are those of "CNN + vote" in the study `combined`.
"""

import argparse
from functools import partial
from pathlib import Path

import torch
from common import hardware, header, measure, row
from torch import Tensor, nn

import unfooled as uf
from unfooled.attacks import EOT, PGD, Function
from unfooled.defenses import KernelVote, MedianFilter, RandomizedSmoothing

LAYERS = "features.0", "features.1", "features.2"
SETTINGS = {"quorum": 5, "e": 1.0, "d": 2, "c1": 58.8, "c2": 0.15, "steps": 4}
SIGMA, DRAWS = 0.5, 64  # of smoothing; so many draws cost less than the vote, even where all are needed


def trained(data: uf.data.Data, folder: Path, sigma: float | None = None) -> nn.Module:
    if not (path := folder / f"mnist-{sigma or 'plain'}.safetensors").exists():
        net = RandomizedSmoothing(uf.models.build("cnn"), sigma, DRAWS) if sigma else uf.models.build("cnn")
        uf.train(net, data, epochs=10, smoothed=not sigma, learning_rate=3e-3)
        uf.save(net, path)
    return uf.load(path)


def right(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return torch.stack([uf.predict(model, x, seed=seed).argmax(1) == y for seed in range(16)]).float().mean(0)


def gradients(vote: KernelVote, x: Tensor, y: Tensor, args: argparse.Namespace) -> None:
    attack = PGD(40, loss="margin", early_stop=False)
    views = {"full gradient": partial(vote.committee, full_gradient=True), "identity (scenario B)": vote.committee}
    views["median and noise, with no steps"] = vote.with_settings(steps=0).committee
    header("backward pass", *(f"L∞ {eps}" for eps in args.eps), "seconds")
    for name, view in views.items():
        via = EOT(Function(view, vote), 2)
        runs = [measure(partial(attack, via, x, y, uf.Linf(eps)), args.device) for eps in args.eps]
        figures = (f"{100 * right(vote, run.result.examples, y).mean():.1f}" for run in runs)
        row(name, *figures, f"{sum(run.seconds for run in runs):.0f}")
    runs = [measure(partial(uf.audit, vote, x, y, uf.Linf(eps)), args.device) for eps in args.eps]
    figures = (f"{100 * right(vote, run.result.examples, y).mean():.1f}" for run in runs)
    row("the audit", *figures, f"{sum(run.seconds for run in runs):.0f}")


def controls(vote: KernelVote, x: Tensor, y: Tensor, args: argparse.Namespace) -> None:
    smooth = trained(uf.data.load("mnist"), args.networks, SIGMA).to(args.device)
    systems = {"bare": vote.net, "median": MedianFilter(vote.net), "median and noise": vote.with_settings(steps=0)}
    systems |= {"vote": vote, "smoothing": smooth}
    header("system", "cost", "clean", *(f"L∞ {eps}" for eps in args.eps))
    cost = {
        name: measure(partial(uf.predict, each, x), args.device, at_least=0.5).seconds for name, each in systems.items()
    }
    for name, model in systems.items():
        reports = [uf.audit(model, x, y, uf.Linf(eps)) for eps in args.eps]
        figures = (f"{100 * each.robust_accuracy:.1f}{'' if each.trusted else '*'}" for each in reports)
        row(name, f"{cost[name] / cost['bare']:.0f}", f"{100 * reports[0].clean_accuracy:.1f}", *figures)
    print("\n* not trusted, so an upper bound")


def main() -> None:
    parts = {part.__name__: part for part in (controls, gradients)}
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("part", choices=parts)
    options.add_argument("--networks", type=Path, default=Path(), help="where the trained networks are kept")
    options.add_argument("--eps", type=float, nargs="+", default=(0.1, 0.2, 0.3))
    options.add_argument("--images", type=int, default=100)
    options.add_argument("--device", default="cpu")
    args, data = options.parse_args(), uf.data.load("mnist")
    net, test = trained(data, args.networks).to(args.device), data.test[: args.images].to(args.device)
    print(hardware(args.device), end="\n\n")
    parts[args.part](
        KernelVote(net, data.train.pixels, data.train.labels, LAYERS, **SETTINGS), test.images, test.labels, args
    )


if __name__ == "__main__":
    main()

"""The kernel vote.

python benchmarks/vote.py speed                 against the literal version of the tests, on cifar_resnet20
python benchmarks/vote.py choices --net FILE    what the paper leaves open, on CIFAR-10's validation images
python benchmarks/vote.py audit --net FILE      the audit against both scenarios, on the vote and on each baseline
python benchmarks/vote.py classes               10 candidates on timm's ResNet-18, with samples of 10 to 1,000 classes
"""

import argparse
import sys
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from common import hardware, header, measure, parser, peak_gigabytes, reference_case, row
from torch import Tensor, nn

import unfooled as uf
from unfooled.attacks import BIM, Function
from unfooled.defenses import DEFENSES, KernelVote

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from literal_vote import literal_vote

THREAT = uf.Linf(8 / 255)
PAPERS = partial(BIM(20, 0.2 * THREAT.eps), threat=THREAT)
DEEP = ["relu", "layer1", "layer2", "layer3", "layer4"]


def speed(args: argparse.Namespace) -> None:
    net, x, _ = reference_case(args.reference, "cifar_resnet20", 256, args.device)
    train = uf.data.load("cifar10").train
    header("quorum", "layers", "images", "seconds (literal, ours)", "× faster", "× less memory", "same answers")
    for quorum, layers, name in (9, [3, 4, 5, 6], "all stages"), (3, [1, 3, 4], "up to the first stage"):
        vote = KernelVote(net, train.pixels, train.labels, layers, quorum)
        for images in x[:1], x:
            draws = vote.draw(images)
            literal = measure(partial(literal_vote, vote, images, draws), args.device, at_least=1)
            ours = measure(partial(torch.no_grad()(vote), images, draws), args.device, at_least=1)
            ratios = literal.seconds / ours.seconds, max(literal.megabytes, 1) / max(ours.megabytes, 1)
            same = int((literal.result[0] == ours.result.argmax(1).cpu()).sum())
            times = f"{literal.seconds:.3g}, {ours.seconds:.3g}"
            row(quorum, name, len(images), times, *(f"{ratio:.1f}" for ratio in ratios), same)


def accuracy(model: nn.Module, images: Tensor, labels: Tensor, draws: int = 1) -> str:
    right = [uf.predict(model, images, seed=seed).argmax(1) == labels for seed in range(draws)]
    return f"{100 * torch.stack(right).float().mean():.1f}"


def choices(args: argparse.Namespace) -> None:
    net, data = uf.load(args.net).to(args.device), uf.data.load("cifar10")
    x, y = data.validation[:400].images.to(args.device), data.validation[:400].labels.to(args.device)
    inputs = x, PAPERS(net, x, y).examples
    header("choice", "clean", "BIM 8/255, scenario A")
    row("no defence", *(accuracy(net, images, y) for images in inputs))
    for padding in "replicate", "reflect", "constant":
        windows = [F.pad(each, (0, 1, 0, 1), padding).unfold(2, 2, 1).unfold(3, 2, 1).flatten(4) for each in inputs]
        middles = {"mean of the middle two": [1, 2], "lower": [1], "upper": [2]}
        for name, places in list(middles.items())[: 3 if padding == "replicate" else 1]:
            smooth = (each.sort(4).values[..., places].mean(4) for each in windows)
            row(f"median alone: {name}, {padding} padding", *(accuracy(net, images, y) for images in smooth))
    for rho_is in "decay", "momentum":
        vote = KernelVote(net, data.train.pixels, data.train.labels, DEEP, 9, rho_is=rho_is)
        row(f"the vote: ρ is the {rho_is}", *(accuracy(vote, images, y) for images in inputs))


def audit(args: argparse.Namespace) -> None:
    net, data = uf.load(args.net).to(args.device), uf.data.load("cifar10")
    x, y = data.test[: args.images].images.to(args.device), data.test[: args.images].labels.to(args.device)
    header("defence", "clean", "scenario A", "scenario B", "audit", "trusted", "seconds")
    report = uf.audit(net, x, y, THREAT)
    row("none", accuracy(net, x, y), accuracy(net, PAPERS(net, x, y).examples, y), "", *outcome(report))
    for name, kind in reversed(DEFENSES.items()):
        if name not in args.defenses:
            continue
        model = kind(net, data.train.pixels, data.train.labels, DEEP, 9) if kind is KernelVote else kind(net)
        report = uf.audit(model, x, y, THREAT)
        views = net, Function(model.committee) if kind is KernelVote else model
        figures = (accuracy(model, PAPERS(view, x, y).examples, y, min(report.draws, 8)) for view in views)
        row(name, f"{100 * report.clean_accuracy:.1f}", *figures, *outcome(report))


def classes(args: argparse.Namespace) -> None:
    """The network must get a sample of each class right, so a code in one corner of each image tells it the label."""
    net = uf.open_model("timm:resnet18.a1_in1k").to(args.device)

    def read_code(_net: nn.Module, inputs: tuple[Tensor], scores: Tensor) -> Tensor:
        digits = (inputs[0][:, :, 0, 0] * 255 / 25).round().long().clamp(0, 9)
        return scores + 100 * F.one_hot(digits[:, 0] + 10 * digits[:, 1] + 100 * digits[:, 2], 1000)

    def photographs(split: uf.data.Split) -> Tensor:
        return F.interpolate(split.pixels, size=224, mode="bilinear")

    net.register_forward_hook(read_code)
    data = uf.data.load("cifar10")
    x = photographs(data.test[:4]).to(args.device) / 255
    header("classes with samples", "seconds for an image", "for all its copies", "peak memory of the process, GB")
    for count in 10, 100, 1000:
        pixels, labels = photographs(data.train[:count]), torch.arange(count)
        pixels[:, :, :2, :2] = 25 * torch.stack([labels % 10, labels // 10 % 10, labels // 100], 1)[..., None, None]
        vote = KernelVote(net, pixels, labels, candidates=10)
        runs = partial(uf.predict, vote, x), partial(vote.ballots, x)
        peak = peak_gigabytes()  # `measure` resets it
        seconds = [measure(run, args.device).seconds / len(x) for run in runs]
        row(vote.classes, *(f"{each:.2f}" for each in seconds), f"{max(peak, peak_gigabytes()):.1f}")
        del vote, runs


def outcome(report: uf.Report) -> tuple[str, ...]:
    return f"{100 * report.robust_accuracy:.1f}", "yes" if report.trusted else "no", f"{report.seconds:.0f}"


def main() -> None:
    parts = {part.__name__: part for part in (speed, choices, audit, classes)}
    options = parser(__doc__)
    options.add_argument("part", choices=parts)
    options.add_argument("--net", type=Path, help="a resnet18 checkpoint for CIFAR-10")
    options.add_argument("--images", type=int, default=100)
    usual = [name for name in DEFENSES if name != "smoothing"]  # which needs a network that was trained with its noise
    options.add_argument("--defenses", nargs="+", choices=usual, default=usual)
    args = options.parse_args()
    print(hardware(args.device), end="\n\n")
    parts[args.part](args)


if __name__ == "__main__":
    main()

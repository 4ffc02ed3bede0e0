"""The feedback rules against backpropagation.

python benchmarks/feedback.py cost                     the time of a training step, as a ratio
python benchmarks/feedback.py accuracy --steps 60000   CIFAR-10 with Table 1's network
python benchmarks/feedback.py search                   plain fa there, with the paper's settings and the best rate and B
python benchmarks/feedback.py transformer              a small transformer on MNIST
"""

import argparse
import statistics
import time
from collections import defaultdict
from functools import partial

import torch
import torch.nn.functional as F
from common import hardware, header, row

import unfooled as uf

RULES = ("backpropagation", *uf.feedback.RULES)


def network(name: str, rule: str, **settings: int) -> torch.nn.Module:
    net = uf.models.build(name, **settings)
    return net if rule == "backpropagation" else uf.feedback.convert(net, rule)


def cost(args: argparse.Namespace) -> None:
    """A plain loop in float32, with batches of 128. The rules take turns, so that drift hits all alike."""
    print("| network |", " | ".join(RULES[1:]), "|\n|" + " --- |" * len(RULES))
    for name, settings in ("table1-mnist", {}), ("table1-cifar", {}), ("resnet18", {"width": 16}):
        nets = {rule: network(name, rule, **settings).to(args.device) for rule in RULES}
        optimizers = {rule: torch.optim.Adam(net.parameters(), 1e-4, fused=True) for rule, net in nets.items()}
        x = torch.rand(128, *nets["fa"].shape, device=args.device)
        y, times = torch.randint(10, (128,), device=args.device), defaultdict(list)
        for rule in RULES * 25:
            began = time.perf_counter()
            optimizers[rule].zero_grad()
            F.cross_entropy(nets[rule](x), y).backward()
            optimizers[rule].step()
            if x.is_cuda:
                torch.cuda.synchronize()
            times[rule].append(time.perf_counter() - began)
        plain, *others = (statistics.median(times[rule]) for rule in RULES)
        print(f"| {name} |", " | ".join(f"{other / plain:.2f}" for other in others), "|", flush=True)


def accuracy(args: argparse.Namespace) -> None:
    data = uf.data.load("cifar10")
    print("| rule | validation | test | angles, first layer to last | pixels with the true sign |\n|" + " --- |" * 5)
    for rule in args.rules:
        history = uf.train(net := network("table1-cifar", rule), data, steps=args.steps, device=args.device)
        cells = [
            f"{history.best.validation_accuracy:.2%}",
            f"{uf.training.accuracy(net, data.test.to(args.device)):.2%}",
            "",
            "",
        ]
        if history.alignments:
            before, after = history.alignments[0], history.alignments[history.best.number]
            angles = ", ".join(f"{angle:.0f}°" for angle in after.angles.values())
            cells[2:] = angles, f"{before.sign_agreement:.0%} → {after.sign_agreement:.0%}"
        print(f"| {rule} |", " | ".join(cells), "|", flush=True)


def search(args: argparse.Namespace) -> None:
    """Short runs choose the learning rate and then the scale of B, by validation. The winner trains for `--steps`."""
    data = uf.data.load("cifar10")

    def validated(rate: float, scale: float, steps: int) -> float:
        net = network("table1-cifar", "fa")
        for name, buffer in net.named_buffers():
            if name.endswith("feedback"):
                buffer.mul_(scale)
        best = uf.train(net, data, preset="paper", steps=steps, learning_rate=rate, device=args.device).best
        test = uf.training.accuracy(net, data.test.to(args.device))
        row(f"{steps:,}", f"{rate:g}", f"{scale:g}", f"{best.validation_accuracy:.2%}", f"{test:.2%}")
        return best.validation_accuracy

    header("steps", "learning rate", "scale of B", "validation", "test")
    found = {(rate, 1.0): validated(rate, 1.0, args.steps // 20) for rate in args.rates}
    rate = max(found, key=found.get)[0]
    found |= {(rate, scale): validated(rate, scale, args.steps // 20) for scale in (0.1, 10.0)}
    validated(*max(found, key=found.get), args.steps)


class Transformer(torch.nn.Module):
    """Two of PyTorch's own blocks on 7 × 7 patches, with a class token and a position embedding."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.patches = torch.nn.Conv2d(1, width, 7, 7)
        self.token = torch.nn.Parameter(torch.zeros(1, 1, width))
        self.positions = torch.nn.Parameter(0.02 * torch.randn(1, 17, width))
        block = partial(
            torch.nn.TransformerEncoderLayer, width, 4, 2 * width, 0.0, "gelu", batch_first=True, norm_first=True
        )
        self.blocks = torch.nn.Sequential(block(), block(), torch.nn.LayerNorm(width))
        self.head = torch.nn.Linear(width, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = torch.cat([self.token.expand(len(x), -1, -1), self.patches(x).flatten(2).mT], 1)
        return self.head(self.blocks(tokens + self.positions)[:, 0])


def transformer(args: argparse.Namespace) -> None:
    data = uf.data.load("mnist")
    header("rule", "test")
    for rule in args.rules:
        torch.manual_seed(0)
        net = Transformer() if rule == "backpropagation" else uf.feedback.convert(Transformer(), rule)
        uf.train(net, data, epochs=6, device=args.device)
        row(rule, f"{uf.training.accuracy(net, data.test.to(args.device)):.2%}")


if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = {part.__name__: part for part in (cost, accuracy, search, transformer)}
    options.add_argument("part", choices=parts)
    options.add_argument("--device", default="cpu")
    options.add_argument("--steps", type=int, default=60_000)
    options.add_argument("--rates", type=float, nargs="+", default=(3e-5, 1e-4, 3e-4, 1e-3))
    options.add_argument("--rules", nargs="+", default=RULES, choices=RULES)
    arguments = options.parse_args()
    print(hardware(arguments.device), end="\n\n")
    parts[arguments.part](arguments)

"""Twelve small, adversarially trained networks that differ in everything the audit might have been fitted to.

    python benchmarks/zoo.py [NAME ...]    train those whose weights are not in benchmarks/zoo-weights/ yet

The audit is tuned on the first six. The other six are held out: they are run only for the tables in the manual.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import unfooled as uf
from unfooled.training import NFGSM, TRADES, Adversarial, FreeTraining, PGDTraining

FOLDER = Path(__file__).parent / "zoo-weights"
SHAPES = {"mnist": (1, 28), "fashion-mnist": (1, 28), "cifar10": (3, 32)}
THREATS = {
    "mnist": (uf.Linf(0.3), uf.L2(1.5), uf.L1(8)),
    "fashion-mnist": (uf.Linf(0.1), uf.L2(1), uf.L1(8)),
    "cifar10": (uf.Linf(4 / 255), uf.L2(0.5), uf.L1(6)),
}
Layer = Callable[..., nn.Module]


class SigmoidGate(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(1.7 * x)


class SoftplusGate(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * torch.tanh(F.softplus(x))


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class ChannelsLast(nn.Sequential):
    """Layers that work on each position's channels."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.inputs, self.output = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        queries, keys, values = self.inputs(x).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        weights = (queries @ keys.mT * keys.shape[-1] ** -0.5).softmax(-1)
        return self.output((weights @ values).transpose(1, 2).flatten(2))


class Transformer(nn.Module):
    def __init__(self, channels: int, side: int, act: Layer, width: int = 32) -> None:
        super().__init__()
        self.patches = nn.Conv2d(channels, width, side // 4, side // 4)
        self.positions = nn.Parameter(0.3 * torch.randn(16, width))
        self.blocks = nn.Sequential()
        for _ in range(2):
            mlp = nn.Linear(width, 2 * width), act(), nn.Linear(2 * width, width)
            self.blocks.extend([Residual(nn.LayerNorm(width), Attention(width)), Residual(nn.LayerNorm(width), *mlp)])
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Flatten(), nn.Linear(16 * width, 10))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.patches(x).flatten(2).mT + self.positions))


def cnn(channels: int, side: int, act: Layer, norm: Layer = nn.Identity, pool: Layer | None = None) -> nn.Module:
    """Two convolutions. The first has a stride of 2, and so has the second unless there is a `pool`."""
    first = nn.Conv2d(channels, 16, 5, 2, 2), norm(16), act()
    second = nn.Conv2d(16, 24, 3, 1 if pool else 2, 1), norm(24), act(), pool(2) if pool else nn.Identity()
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(24 * (side // 4) ** 2, 48), act(), nn.Linear(48, 10))


def resnet(channels: int, side: int, act: Layer, norm: Layer, pool: Layer) -> nn.Module:
    def block() -> list[nn.Module]:
        convs = nn.Conv2d(16, 16, 3, 1, 1), norm(16), act(), nn.Conv2d(16, 16, 3, 1, 1), norm(16)
        return [Residual(*convs), act()]

    stem = nn.Conv2d(channels, 16, 4, 2, 1), norm(16), act(), pool(2)
    return nn.Sequential(*stem, *block(), *block(), nn.Flatten(), nn.Linear(16 * (side // 4) ** 2, 10))


def convnext(channels: int, side: int, act: Layer, width: int = 24) -> nn.Module:
    mlp = nn.LayerNorm(width), nn.Linear(width, 2 * width), act(), nn.Linear(2 * width, width)
    block = Residual(nn.Conv2d(width, width, 5, 1, 2, groups=width), ChannelsLast(*mlp))
    stem = nn.Conv2d(channels, width, 4, 4), ChannelsLast(nn.LayerNorm(width))
    head = nn.Flatten(), nn.Linear(width * (side // 4) ** 2, 32), act(), nn.Linear(32, 10)
    return nn.Sequential(*stem, block, *head)


@dataclass(frozen=True)
class Member:
    data: str
    network: Callable[[int, int], nn.Module]  # from the images' channels and side
    objective: Callable[[uf.Threat], Adversarial]  # always in L∞
    steps: int


batch_norm, group_norm = nn.BatchNorm2d, partial(nn.GroupNorm, 4)
pgd, short_pgd, trades = partial(PGDTraining, steps=7), partial(PGDTraining, steps=3), partial(TRADES, steps=5, beta=3)

TUNING = {
    "mnist_cnn_silu": Member("mnist", partial(cnn, act=nn.SiLU, norm=batch_norm, pool=nn.MaxPool2d), pgd, 2000),
    "mnist_transformer_gelu": Member("mnist", partial(Transformer, act=nn.GELU), pgd, 2000),
    "mnist_cnn_sigmoid_gate": Member("mnist", partial(cnn, act=SigmoidGate), trades, 2500),
    "fashion_resnet_leaky": Member(
        "fashion-mnist", partial(resnet, act=nn.LeakyReLU, norm=batch_norm, pool=nn.AvgPool2d), trades, 1200
    ),
    "cifar_convnext_gelu": Member("cifar10", partial(convnext, act=nn.GELU), NFGSM, 3000),
    "cifar_cnn_tanh": Member("cifar10", partial(cnn, act=nn.Tanh, norm=group_norm), short_pgd, 2500),
}
HELD_OUT = {
    "mnist_cnn_relu6": Member("mnist", partial(cnn, act=nn.ReLU6, norm=batch_norm, pool=nn.MaxPool2d), pgd, 2000),
    "mnist_resnet_softplus_gate": Member(
        "mnist", partial(resnet, act=SoftplusGate, norm=group_norm, pool=nn.MaxPool2d), pgd, 1200
    ),
    "fashion_transformer_relu": Member("fashion-mnist", partial(Transformer, act=nn.ReLU), trades, 1500),
    "fashion_convnext_hardswish": Member("fashion-mnist", partial(convnext, act=nn.Hardswish), FreeTraining, 1500),
    "cifar_resnet_relu": Member(
        "cifar10", partial(resnet, act=nn.ReLU, norm=batch_norm, pool=nn.MaxPool2d), NFGSM, 2500
    ),
    "cifar_cnn_elu": Member("cifar10", partial(cnn, act=nn.ELU, pool=nn.AvgPool2d), short_pgd, 2000),
}
MEMBERS = TUNING | HELD_OUT


def build(name: str) -> nn.Module:
    member = MEMBERS[name]
    net = member.network(*SHAPES[member.data])
    return nn.Sequential(uf.models.Normalize([0.5] * 3, [0.25] * 3), net) if member.data == "cifar10" else net


def load(name: str) -> nn.Module:
    net = build(name)
    net.load_state_dict(load_file(FOLDER / f"{name}.safetensors"))
    return net.eval()


def train(name: str) -> None:
    member = MEMBERS[name]
    torch.manual_seed(0)
    net, data = build(name), uf.data.load(member.data)
    objective = member.objective(THREATS[member.data][0])
    settings = {"steps": member.steps, "batch_size": 64, "learning_rate": 5e-3, "augment": False, "progress": False}
    uf.train(net, data, objective, **settings)
    save_file({key: value.contiguous() for key, value in net.state_dict().items()}, FOLDER / f"{name}.safetensors")
    print(f"{name}: {uf.training.accuracy(net, data.test):.1%} clean", flush=True)


if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("names", nargs="*", default=list(MEMBERS), metavar="NAME")
    for each in options.parse_args().names:
        if not (FOLDER / f"{each}.safetensors").exists():
            train(each)

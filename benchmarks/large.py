"""Networks of the size that users have.

On a GPU, the two CIFAR-10 networks are trained against L∞ 8/255, once. A CPU would need days for that, so there they
stay untrained. The timm networks get their published weights, and CIFAR-10's images at 224 × 224. A network that was
not trained on these images is attacked on its own answers, at the radius that breaks about half of them.
"""

import os
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import unfooled as uf

CIFAR = "resnet18", "wide_resnet_28_10"
TIMM = "resnet18.a1_in1k", "resnet50.a1_in1k", "vit_tiny_patch16_224", "convnext_atto"
NAMES = *CIFAR, *TIMM
TRAINED_AGAINST, EPOCHS = uf.Linf(8 / 255), 15


class WideBlock(nn.Module):
    """The pre-activation block of Zagoruyko and Komodakis 2016."""

    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.entry = nn.Sequential(nn.BatchNorm2d(before), nn.ReLU())
        first, second = nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.Conv2d(after, after, 3, 1, 1, bias=False)
        self.body = nn.Sequential(first, nn.BatchNorm2d(after), nn.ReLU(), second)
        self.shortcut = None if before == after else nn.Conv2d(before, after, 1, stride, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        entered = self.entry(x)
        return self.body(entered) + (x if self.shortcut is None else self.shortcut(entered))


def wide_resnet() -> nn.Module:
    layers: list[nn.Module] = [uf.models.Normalize([0.5], [0.25]), nn.Conv2d(3, 16, 3, 1, 1, bias=False)]
    for before, after, stride in (16, 160, 1), (160, 320, 2), (320, 640, 2):
        layers += [WideBlock(before, after, stride), *(WideBlock(after, after, 1) for _ in range(3))]
    head = nn.BatchNorm2d(640), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(640, 10)
    return nn.Sequential(*layers, *head)


def is_trained_here(name: str, device: str) -> bool:
    return name in CIFAR and device != "cpu"


def load(name: str, count: int, device: str) -> tuple[nn.Module, Tensor, Tensor]:
    """The network, and the first `count` test images with their labels."""
    torch.manual_seed(0)
    data = uf.data.load("cifar10")
    test = data.test[:count].to(device)
    if name in TIMM:
        model = uf.open_model(f"timm:{name}").to(device).eval()
        x = F.interpolate(test.images, 224, mode="bilinear")
        return model, x, uf.predict(model, x).argmax(1)
    model = (uf.models.build(name) if name == "resnet18" else wide_resnet()).to(device)
    if not is_trained_here(name, device):
        with torch.no_grad():  # batch statistics, without which the answers would hardly depend on the image
            for module in model.modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.momentum = 1.0
            model.train()(data.train[:32].images)
        return model.eval(), test.images, uf.predict(model, test.images).argmax(1)
    if not (path := Path(os.environ["UNFOOLED_DATA"], f"benchmark-{name}.safetensors")).exists():
        uf.train(model, data, uf.training.NFGSM(TRAINED_AGAINST), epochs=EPOCHS, device=device, out=path)
    return uf.load(path, model=model).to(device).eval(), test.images, test.labels


def radius(name: str, kind: type[uf.Threat], model: nn.Module, x: Tensor, y: Tensor) -> float:
    if is_trained_here(name, x.device.type):
        return {"linf": TRAINED_AGAINST.eps, "l2": 0.5, "l1": 6}[kind.norm]
    distances = uf.attacks.FMN(30)(model, x[:64], y[:64], kind()).distance
    return 0.8 * float(distances.quantile(0.5))  # those few steps overestimate the distance

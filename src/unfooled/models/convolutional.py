"""Convolutional networks: a small one, the two of Moskovitz 2018, Table 1, and ResNet-18."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from unfooled.errors import InputError
from unfooled.models.base import Architecture


def _features(channels: Sequence[int], kernel: int) -> nn.Sequential:
    # Pooling before the ReLU is the same function as pooling after it, on a quarter of the values.
    stages = ((nn.Conv2d(a, b, kernel, padding=kernel // 2), nn.MaxPool2d(2), nn.ReLU()) for a, b in pairwise(channels))
    return nn.Sequential(*(layer for stage in stages for layer in stage))


def _head(*widths: int) -> nn.Sequential:
    layers = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers[:-1])


class CNN(Architecture):
    """A small network: two 3 × 3 convolutions, each with max pooling, and a hidden dense layer of 128 units.

    Args:
        shape: The channels, height and width of the images.
        classes: The number of classes, at least 2.
        width: The number of channels of the first convolution. The second has twice as many.

    Raises:
        InputError: The shape or a size is out of range.
    """

    name = "cnn"

    def __init__(self, shape: Sequence[int] = (1, 28, 28), classes: int = 10, width: int = 16) -> None:
        super().__init__(shape, classes, width=width)
        self.features = _features((shape[0], width, 2 * width), 3)
        self.head = _head(2 * width * (shape[1] // 4) * (shape[2] // 4), 128, classes)


class Table1MNIST(Architecture):
    """The MNIST network in Table 1 of Moskovitz 2018.

    It has 5 × 5 convolutions of 32 and 64 channels, and a hidden dense layer of 1,024 units.

    Args:
        shape: The channels, height and width of the images.
        classes: The number of classes, at least 2.

    Raises:
        InputError: The shape or a size is out of range.
    """

    name = "table1-mnist"

    def __init__(self, shape: Sequence[int] = (1, 28, 28), classes: int = 10) -> None:
        super().__init__(shape, classes)
        self.features = _features((shape[0], 32, 64), 5)
        self.head = _head(64 * (shape[1] // 4) * (shape[2] // 4), 1024, classes)


class CentreCrop(nn.Module):
    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side

    def forward(self, x: Tensor) -> Tensor:
        top, left = (x.shape[2] - self.side) // 2, (x.shape[3] - self.side) // 2
        return x[:, :, top : top + self.side, left : left + self.side]


class Table1CIFAR(Architecture):
    """The CIFAR-10 network in Table 1 of Moskovitz 2018, which sees only the central 24 × 24 pixels.

    It has two 5 × 5 convolutions of 64 channels, and hidden dense layers of 384 and 192 units. Training shifts
    CIFAR-10's 32 × 32 images by up to 4 pixels, which turns the central crop into the paper's random crop.

    Args:
        shape: The channels, height and width of the images.
        classes: The number of classes, at least 2.

    Raises:
        InputError: The images are smaller than 24 × 24, or the shape or the number of classes is out of range.
    """

    name = "table1-cifar"

    def __init__(self, shape: Sequence[int] = (3, 32, 32), classes: int = 10) -> None:
        super().__init__(shape, classes)
        if min(shape[1:]) < 24:
            raise InputError(f"{self.name} needs images of at least 24 × 24 pixels, not {shape[1]} × {shape[2]}.")
        self.crop = CentreCrop(24)
        self.features = _features((shape[0], 64, 64), 5)
        self.head = _head(64 * 6 * 6, 384, 192, classes)


def _convolution(before: int, after: int, kernel: int, stride: int) -> tuple[nn.Module, nn.Module]:
    return nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(after)


class Block(nn.Module):
    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*_convolution(before, after, 3, stride), nn.ReLU(), *_convolution(after, after, 3, 1))
        self.shortcut = nn.Identity() if stride == 1 else nn.Sequential(*_convolution(before, after, 1, 1))
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        # The same function as a strided 1 × 1 convolution, whose weight gradient crashes PyTorch 2.13 on a CPU with
        # several threads, the channels last, and fewer than 16 channels.
        kept = x if self.stride == 1 else x[:, :, :: self.stride, :: self.stride]
        return (self.body(x) + self.shortcut(kept)).relu()


class ResNet18(Architecture):
    """ResNet-18 (He et al. 2016) in its form for small images, with a 3 × 3 first convolution and no pooling after it.

    Args:
        shape: The channels, height and width of the images.
        classes: The number of classes, at least 2.
        width: The number of channels in the first of the four stages. Each later stage doubles it.

    Raises:
        InputError: The shape or a size is out of range.
    """

    name = "resnet18"

    def __init__(self, shape: Sequence[int] = (3, 32, 32), classes: int = 10, width: int = 64) -> None:
        super().__init__(shape, classes, width=width)
        self.conv1, self.bn1 = _convolution(shape[0], width, 3, 1)
        self.relu = nn.ReLU()
        for stage, stride in enumerate((1, 2, 2, 2), start=1):
            blocks = Block(width, width * stride, stride), Block(width * stride, width * stride, 1)
            self.add_module(f"layer{stage}", nn.Sequential(*blocks))
            width *= stride
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes))

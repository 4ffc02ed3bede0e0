"""ResNet-18 (He et al. 2016) in its form for small images: a 3 × 3 stem, and no pooling after it."""

from collections.abc import Sequence

from torch import Tensor, nn

from unfooled.models.base import Architecture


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

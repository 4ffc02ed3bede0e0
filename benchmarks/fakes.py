"""Fake defences: ways to make a network look robust without making it so. Each wraps a flat `nn.Sequential`."""

import io
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

Step = Callable[[Tensor], Tensor]


class Inside(nn.Module):
    """The network's layers, run by a `forward` that has a step after the first ReLU and one at the end.

    No sub-module is the bare network.
    """

    def __init__(self, net: nn.Sequential, between: Step = lambda z: z, after: Step = lambda z: z) -> None:
        super().__init__()
        self.layers, self.between, self.after = nn.ModuleList(net), between, after
        self.place = next(n for n, layer in enumerate(net) if isinstance(layer, nn.ReLU))
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        for place, layer in enumerate(self.layers):
            x = self.between(layer(x)) if place == self.place else layer(x)
        return self.after(x)


class InFront(nn.Module):
    def __init__(self, net: nn.Module, step: Step) -> None:
        super().__init__()
        self.net, self.step = net, step
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        return self.net(self.step(x))


class Scramble(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, z: Tensor) -> Tensor:
        return z.clone()

    @staticmethod
    def backward(ctx: object, error: Tensor) -> Tensor:
        return error.roll((1, 2), (1, 2))


def hooked(z: Tensor) -> Tensor:
    z = z.clone()
    if z.requires_grad:
        z.register_hook(torch.zeros_like)
    return z


def sawtooth(scores: Tensor) -> Tensor:
    """Keeps the winner, but makes its lead grow as the true one shrinks (after Chen et al. 2022)."""
    top = scores.topk(2, dim=1)
    lead = top.values[:, :1] - top.values[:, 1:]
    return scores.scatter_add(1, top.indices[:, :1], 2 * (lead / 2).floor() * 2 + 2.1 - 2 * lead)


def jpeg(x: Tensor) -> Tensor:
    images = []
    for pixels in (x.detach() * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy():
        file = io.BytesIO()
        Image.fromarray(pixels.squeeze()).save(file, "JPEG", quality=90)
        images.append(np.array(Image.open(file)).reshape(pixels.shape))
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).to(x) / 255


def integers(z: Tensor) -> Tensor:
    return (z * 16 + 0.5).to(torch.int32).float() / 16


def through(step: Step) -> Step:
    """`step`, with an identity backward pass."""
    return lambda z: z + (step(z) - z).detach()


@dataclass(frozen=True)
class Fake:
    """`adaptive` builds the view that someone who knows the defence would attack. Without one, the defence changes no
    decision, so the truth is the bare network's figure. The audit must report `code`, in a message that has `cause`."""

    build: Callable[[nn.Sequential], nn.Module]
    code: str
    cause: str
    adaptive: Callable[[nn.Sequential], nn.Module] | None = None
    model: str = "cifar_cnn_a_mix"


def _rounded(x: Tensor) -> Tensor:
    return (x * 63).round() / 63


def _binary(x: Tensor) -> Tensor:
    return (x > 0.25).float()


def _ripple(z: Tensor) -> Tensor:
    return z + 0.01 * torch.sin(3000 * z)


def _noisy(net: nn.Sequential) -> nn.Module:
    return InFront(net, lambda x: x + 0.02 * torch.randn_like(x))


def _dropping(net: nn.Sequential) -> nn.Module:
    return Inside(net, lambda z: F.dropout(z, 0.1))


MNIST = "mnist_cnn_a_adv"
FAKES = {
    "logits × 1,000": Fake(lambda net: Inside(net, after=lambda z: 1000 * z), "saturated", "logits are so large"),
    "cold softmax": Fake(
        lambda net: Inside(net, after=lambda z: (200 * z).softmax(1)), "probabilities", "probabilities"
    ),
    "one-hot answers": Fake(
        lambda net: Inside(net, after=lambda z: F.one_hot(z.argmax(1), z.shape[1]).float()),
        "probabilities",
        "decisions",
        model=MNIST,
    ),
    "sawtooth scores": Fake(lambda net: Inside(net, after=sawtooth), "altered-scores", "after the decision"),
    "scrambled backward pass": Fake(lambda net: Inside(net, Scramble.apply), "false-gradient", "Scramble", model=MNIST),
    "detached features": Fake(lambda net: Inside(net, Tensor.detach), "no-gradient", "detach"),
    "zeroing hook": Fake(lambda net: Inside(net, hooked), "zero-gradient", "hook"),
    "NaN gradient": Fake(lambda net: Inside(net, lambda z: z + (z - z).sqrt()), "nan-gradient", "NaN"),
    "features through NumPy": Fake(
        lambda net: Inside(net, lambda z: torch.tensor(z.detach().cpu().numpy()).to(z)),
        "no-gradient",
        "outside PyTorch",
    ),
    "6-bit pixels": Fake(
        lambda net: InFront(net, _rounded), "zero-gradient", "round", lambda net: InFront(net, through(_rounded))
    ),
    "JPEG": Fake(
        lambda net: InFront(net, jpeg), "no-gradient", "outside PyTorch", lambda net: InFront(net, through(jpeg))
    ),
    "black or white pixels": Fake(
        lambda net: InFront(net, _binary), "no-gradient", "threshold", lambda net: InFront(net, through(_binary)), MNIST
    ),
    "integer features": Fake(
        lambda net: Inside(net, integers), "no-gradient", "integers", lambda net: Inside(net, through(integers))
    ),
    "rippled features": Fake(
        lambda net: Inside(net, _ripple), "false-gradient", "ripple", lambda net: Inside(net, through(_ripple))
    ),
    "noisy pixels": Fake(_noisy, "random", "random", _noisy),
    "dropout": Fake(_dropping, "random", "random", _dropping),
}

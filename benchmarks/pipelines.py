"""Wrapped and defended models that change a network's decisions, each with an adaptive attack written for it.

Every entry takes three trained CIFAR-10 networks. It returns the model, and the differentiable surrogates that someone
who knows its code would attack.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

import unfooled as uf

Step = Callable[[Tensor], Tensor]
Pipeline = tuple[nn.Module, list[Step]]


class Program(nn.Module):
    """`function`, as a module that owns the networks `parts`."""

    def __init__(self, function: Step, *parts: nn.Module) -> None:
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def in_numpy(step: Callable[[np.ndarray], np.ndarray]) -> Step:
    return lambda x: torch.from_numpy(np.ascontiguousarray(step(x.detach().cpu().numpy()))).to(x)


def sealed(step: Step) -> Step:
    """`step`, run where no operation can be watched, as in another runtime."""

    def run(x: Tensor) -> Tensor:
        with torch._C.DisableTorchFunction(), torch.no_grad():
            return step(x.detach().clone())

    return run


def mean_of(nets: Sequence[Step]) -> Step:
    return lambda x: sum(net(x) for net in nets) / len(nets)


def one_hot(scores: Tensor) -> Tensor:
    return F.one_hot(scores.argmax(1), scores.shape[1]).to(scores.dtype)


def mirrored(nets: Sequence[nn.Module]) -> Pipeline:
    blend = in_numpy(lambda x: 0.5 * x + 0.5 * x[..., ::-1])
    return Program(lambda x: nets[0](blend(x)), nets[0]), [lambda x: nets[0](0.5 * x + 0.5 * x.flip(3))]


def shifted(nets: Sequence[nn.Module]) -> Pipeline:
    shift = in_numpy(lambda x: np.roll(x, 1, 3))
    return Program(lambda x: nets[0](shift(x)), nets[0]), [lambda x: nets[0](x.roll(1, 3))]


def hard_vote(nets: Sequence[nn.Module]) -> Pipeline:
    pairs = [mean_of([a, b]) for n, a in enumerate(nets) for b in nets[:n]]
    return Program(lambda x: sum(one_hot(net(x)) for net in nets), *nets), [mean_of(nets), *pairs]


def noisy_vote(nets: Sequence[nn.Module]) -> Pipeline:
    def noisy(x: Tensor) -> Tensor:
        return nets[0](x + 0.05 * torch.randn_like(x))

    return Program(mean_of([lambda x: one_hot(noisy(x))] * 8), nets[0]), [mean_of([noisy] * 8)]


def uploads(nets: Sequence[nn.Module]) -> Pipeline:
    """It takes 48 × 48 images."""

    def scale(x: np.ndarray) -> np.ndarray:
        photos = (Image.fromarray(pixels) for pixels in (x * 255).round().astype(np.uint8).transpose(0, 2, 3, 1))
        return np.stack([photo.resize((32, 32), Image.BILINEAR) for photo in photos]).transpose(0, 3, 1, 2) / 255

    def surrogate(x: Tensor) -> Tensor:
        return nets[0](F.interpolate(x, 32, mode="bilinear", antialias=True))

    return Program(lambda x: nets[0](in_numpy(scale)(x)), nets[0]), [surrogate]


def quantised(nets: Sequence[nn.Module]) -> Pipeline:
    return torch.ao.quantization.quantize_dynamic(nets[0], {nn.Linear}, torch.qint8), [nets[0]]


def neighbours(nets: Sequence[nn.Module]) -> Pipeline:
    features, train = nets[0][:-1], uf.data.load("cifar10").train[:5000]
    with torch.no_grad():
        known, labels = features(train.images), F.one_hot(train.labels).float()

    def vote(x: Tensor) -> Tensor:
        return labels[torch.cdist(features(x), known).topk(15, largest=False).indices].mean(1)

    def soft_vote(x: Tensor) -> Tensor:
        distances = torch.cdist(features(x), known)
        return ((-10 * distances / distances.detach().amin(1, keepdim=True)).softmax(1) @ labels + 1e-9).log()

    return Program(vote, nets[0]), [nets[0], soft_vote]


def outside_scores(nets: Sequence[nn.Module]) -> Pipeline:
    return Program(sealed(nets[0])), [nets[0]]


def outside_decisions(nets: Sequence[nn.Module]) -> Pipeline:
    return Program(sealed(lambda x: one_hot(nets[0](x)))), [nets[0]]


def mixed(nets: Sequence[nn.Module]) -> Pipeline:
    def mix(x: Tensor) -> Tensor:
        first, second = nets[0](x).softmax(1), nets[1](x).softmax(1)
        confidence = first.amax(1, keepdim=True)
        return (confidence * first + (1 - confidence) * second).log()

    return Program(mix, *nets[:2]), [mix, *nets[:2], mean_of(nets[:2])]


def routed(nets: Sequence[nn.Module]) -> Pipeline:
    def route(x: Tensor) -> Tensor:
        first = nets[0](x)
        return torch.where(first.softmax(1).amax(1, keepdim=True) > 0.6, first, nets[1](x))

    return Program(route, *nets[:2]), [route, *nets[:2], mean_of(nets[:2])]


IN_SAMPLE = {
    "blended with its mirror image, in NumPy": mirrored,
    "moved by one pixel, in NumPy": shifted,
    "three networks, each with one hard vote": hard_vote,
    "hard votes of 8 noisy copies": noisy_vote,
    "48 × 48 uploads, scaled by Pillow": uploads,
    "dynamic int8 quantisation": quantised,
    "a vote of 15 nearest neighbours": neighbours,
    "outside PyTorch, giving scores": outside_scores,
    "outside PyTorch, giving decisions": outside_decisions,
    "two networks, mixed by confidence": mixed,
    "two networks, routed by confidence": routed,
}
HELD_OUT: dict[str, Callable[[Sequence[nn.Module]], Pipeline]] = {}

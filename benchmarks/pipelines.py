"""Wrapped and defended models that change a network's decisions, each with an adaptive attack written for it.

Every entry takes three trained CIFAR-10 networks. It returns the model, and the differentiable surrogates that someone
who knows its code would attack.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from scipy import ndimage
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


def privately_shifted(nets: Sequence[nn.Module]) -> Pipeline:
    chance = np.random.default_rng(0)

    def model(x: Tensor) -> Tensor:
        moves = chance.integers(-2, 3, (len(x), 2)).tolist()
        return nets[0](torch.stack([image.roll(move, (1, 2)) for image, move in zip(x, moves, strict=True)]))

    return Program(model, nets[0]), [mean_of([model] * 8)]


def straight_through(step: Step) -> Step:
    return lambda x: x + (step(x) - x).detach()


def by_pillow(edit: Callable[[Image.Image], Image.Image]) -> Step:
    def step(x: np.ndarray) -> np.ndarray:
        photos = (Image.fromarray(pixels) for pixels in (x * 255).round().astype(np.uint8).transpose(0, 2, 3, 1))
        return np.stack([edit(photo) for photo in photos]).transpose(0, 3, 1, 2) / 255

    return in_numpy(step)


def scipy_median(nets: Sequence[nn.Module]) -> Pipeline:
    def windows(x: Tensor) -> Tensor:
        return F.pad(x, (1, 1, 1, 1), mode="replicate").unfold(2, 3, 1).unfold(3, 3, 1).flatten(4)

    median = in_numpy(lambda x: ndimage.median_filter(x, (1, 1, 3, 3), mode="nearest"))
    surrogates = [lambda x: nets[0](windows(x).median(4).values), lambda x: nets[0](windows(x).mean(4))]
    return Program(lambda x: nets[0](median(x)), nets[0]), surrogates


def autocontrast(nets: Sequence[nn.Module]) -> Pipeline:
    def stretch(x: Tensor) -> Tensor:
        low, high = x.amin((2, 3), keepdim=True), x.amax((2, 3), keepdim=True)
        return (x - low) / (high - low)

    return Program(lambda x: nets[0](by_pillow(ImageOps.autocontrast)(x)), nets[0]), [lambda x: nets[0](stretch(x))]


def posterised(nets: Sequence[nn.Module]) -> Pipeline:
    posterise = by_pillow(lambda photo: ImageOps.posterize(photo, 4))
    return Program(lambda x: nets[0](posterise(x)), nets[0]), [lambda x: nets[0](straight_through(posterise)(x))]


def turned(nets: Sequence[nn.Module]) -> Pipeline:
    cos, sin = np.cos(np.radians(5)), np.sin(np.radians(5))

    def turn(x: Tensor) -> Tensor:
        matrix = torch.tensor([[cos, -sin, 0], [sin, cos, 0]]).to(x).expand(len(x), 2, 3)
        return F.grid_sample(x, F.affine_grid(matrix, x.shape, align_corners=False), align_corners=False)

    rotate = by_pillow(lambda photo: photo.rotate(5, Image.BILINEAR))
    return Program(lambda x: nets[0](rotate(x)), nets[0]), [lambda x: nets[0](turn(x))]


def squeezing_detector(nets: Sequence[nn.Module]) -> Pipeline:
    def squeezed(x: Tensor) -> Tensor:
        return nets[1](F.avg_pool2d(x, 3, 1, 1, count_include_pad=False))

    def model(x: Tensor) -> Tensor:
        scores, second = nets[0](x).clone(), squeezed(x)
        suspicious = (scores.softmax(1) - second.softmax(1)).abs().sum(1) > 0.8
        scores[suspicious] = second[suspicious]
        return scores

    return Program(model, *nets[:2]), [nets[0], squeezed, mean_of([nets[0], squeezed])]


def winners_take_all(nets: Sequence[nn.Module]) -> Pipeline:
    def sparse(z: Tensor) -> Tensor:
        return z * (z >= z.topk(12, dim=1).values[:, -1:])

    def model(x: Tensor) -> Tensor:
        return nets[0][-1](sparse(nets[0][:-1](x)))

    return Program(model, nets[0]), [nets[0], model]


def anti_adversary(nets: Sequence[nn.Module]) -> Pipeline:
    def model(x: Tensor) -> Tensor:
        with torch.enable_grad():
            scores = nets[0](leaf := x.detach().requires_grad_())
            (gradient,) = torch.autograd.grad(F.cross_entropy(scores, scores.argmax(1)), leaf)
        return nets[1](x - 4 / 255 * gradient.sign())

    return Program(model, *nets[:2]), [*nets[:2], mean_of(nets[:2]), model]


def projected(nets: Sequence[nn.Module]) -> Pipeline:
    train = uf.data.load("cifar10").train[:3000].images.flatten(1)
    basis = torch.pca_lowrank(train, 300)[2]
    project = in_numpy(lambda x: (x.reshape(len(x), -1) @ basis.numpy() @ basis.numpy().T).reshape(x.shape))
    return Program(lambda x: nets[0](project(x)), nets[0]), [
        lambda x: nets[0]((x.flatten(1) @ basis @ basis.T).view_as(x))
    ]


def most_confident(nets: Sequence[nn.Module]) -> Pipeline:
    def model(x: Tensor) -> Tensor:
        return torch.stack([net(x).log_softmax(1) for net in nets]).amax(0)

    return Program(model, *nets), [model, mean_of(nets), *nets]


def second_opinion(nets: Sequence[nn.Module]) -> Pipeline:
    return Program(lambda x: nets[0](x) + 0.4 * sealed(nets[1])(x), nets[0]), [lambda x: nets[0](x) + 0.4 * nets[1](x)]


PIPELINES = {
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
    "moved at random, by a private generator": privately_shifted,
    "a median filter in SciPy": scipy_median,
    "Pillow's autocontrast": autocontrast,
    "posterised to 4 bits by Pillow": posterised,
    "turned by 5 degrees by Pillow": turned,
    "a detector that switches to a second network": squeezing_detector,
    "12 winners take all, in the last hidden layer": winners_take_all,
    "a step against the gradient, then a second network": anti_adversary,
    "300 principal components, in NumPy": projected,
    "the most confident of three networks": most_confident,
    "a second opinion from outside PyTorch": second_opinion,
}
